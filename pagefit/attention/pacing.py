"""Keep MLX from running so far ahead that its buffers pass a ceiling.

MLX allocates an operation's output when it launches the operation, and frees an intermediate only
when the device has finished a whole batch of work. Left alone, it holds several layers at once.
"""

from contextlib import suppress
from typing import TypeVar

import mlx.core as mx

T = TypeVar("T")


class Pacer:
    """Work is announced before it is built, with the most that it can allocate."""

    def __init__(self, ceiling_bytes: int, *, runs_ahead: bool) -> None:
        self.ceiling_bytes = ceiling_bytes
        self._evaluate = mx.async_eval if runs_ahead else mx.eval
        self._unlaunched_bytes = 0

    def make_room(self, needed_bytes: int, built: object = ()) -> None:
        """`built` holds the arrays to which all the work announced so far leads."""
        if not self._fits(self._unlaunched_bytes + needed_bytes):
            self.launch(built)
            if not self._fits(needed_bytes):
                mx.synchronize()
        self._unlaunched_bytes += needed_bytes

    def launch(self, built: object) -> None:
        self._evaluate(built)
        self._unlaunched_bytes = 0

    def _fits(self, more_bytes: int) -> bool:
        return mx.get_active_memory() + more_bytes <= self.ceiling_bytes


def settled(arrays: T) -> T:
    """Compute the arrays now, and let go of everything that went into them."""
    with suppress(ValueError):  # under mx.compile or mx.vmap, nothing can be evaluated yet
        mx.eval(arrays)
        mx.synchronize()
    return arrays
