"""Throttle MLX's asynchronous execution so that its live buffers stay under a memory ceiling.

MLX allocates an operation's output when it launches the operation, and frees an intermediate only
when the device has finished a whole batch of work. Unthrottled, it holds the intermediates of
several layers at once.
"""

import os
from collections import deque
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TypeVar

import mlx.core as mx

from pagefit import device

T = TypeVar("T")

# Work is launched in parts, so that the device is busy with one while the host builds the next.
_PART_BYTES, _PARTS_AHEAD = 256 << 20, 4
_ENDING_LAUNCHES = 2  # a step's logits, and its sampling

_BUFFER_LIMIT, _NO_LIMIT_MB = "MLX_MAX_MB_PER_BUFFER", 1_000_000


class Pacer:
    """Launches pending work, and waits for it when necessary, to stay under `ceiling_bytes`.

    Call `make_room` before building each piece of the graph, with the most that the piece can
    allocate. Without `runs_ahead`, every launch is synchronous.
    """

    def __init__(self, ceiling_bytes: int, *, runs_ahead: bool) -> None:
        self.ceiling_bytes = ceiling_bytes
        self.is_decode = False  # whether the step has a few tokens of each sequence, and no chunk
        # A user's own limit wins. Not `mx.config.get`, which would store the default it is given.
        self._lifts_limit = device.current_gpu() == "metal" and _BUFFER_LIMIT not in os.environ
        self._runs_ahead = runs_ahead
        self._unlaunched_bytes = 0
        self._nothing = mx.array(0)
        self._markers: deque[mx.array] = deque()  # each is ready when a launch has ended

    def make_room(self, needed_bytes: int, built: object = ()) -> None:
        """Reserve `needed_bytes` for the next piece of work, waiting for earlier work if needed.

        `built` holds the output arrays of all the work so far: evaluating them runs it.
        """
        is_whole_part = self._runs_ahead and self._unlaunched_bytes >= _PART_BYTES
        if is_whole_part or not self._fits(self._unlaunched_bytes + needed_bytes):
            self.launch(built)
            # Wait for the oldest launches first: they free their buffers while the later ones keep
            # the device busy.
            while self._markers and not self._fits(needed_bytes):
                mx.eval(self._markers.popleft())
            if not self._fits(needed_bytes):
                mx.synchronize()
        self._unlaunched_bytes += needed_bytes

    def launch(self, built: object, *, ends_step: bool = False) -> None:
        """Start evaluating `built`, keeping at most `_PARTS_AHEAD` launches in flight.

        Those that end a step come on top. After a prompt's layers they are too short to keep the
        device busy while the host prepares the next step.
        """
        self._unlaunched_bytes = 0
        with self._command_buffer_limits():
            if not self._runs_ahead:
                mx.eval(built)
                return
            self._markers.append(mx.stop_gradient(self._nothing))  # needs no memory or kernel
            mx.async_eval(built, self._markers[-1])
        while len(self._markers) > _PARTS_AHEAD + _ENDING_LAUNCHES * ends_step:
            mx.eval(self._markers.popleft())

    def forget_launches(self) -> None:
        """Drop the launches in flight after a fault, so that no later step raises it again."""
        self._markers.clear()

    def _command_buffer_limits(self) -> AbstractContextManager[object]:
        """On Metal, let a decode step's command buffers end only by their number of launches.

        MLX also ends one by the size of the arrays that it binds, and a pool counts whole, so each
        layer would end two. Prompts keep that limit, since macOS kills a buffer that runs too long.
        """
        if self._lifts_limit and self.is_decode:
            return mx.config.scoped_update(**{_BUFFER_LIMIT: _NO_LIMIT_MB})
        return nullcontext()

    def _fits(self, more_bytes: int) -> bool:
        return mx.get_active_memory() + more_bytes <= self.ceiling_bytes


def evaluate_now(arrays: T) -> T:
    """Evaluate the arrays and wait for the device, so that their intermediates are freed."""
    with suppress(ValueError):  # under mx.compile or mx.vmap, nothing can be evaluated yet
        mx.eval(arrays)
        mx.synchronize()
    return arrays
