"""How launches are run, and the `with` block that changes it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

ORDERS = ("forward", "reverse", "random")


@dataclass
class Counts:
    """What launches did. Bytes are those of device memory, by the buffer's name."""

    read_bytes: Counter[str] = field(default_factory=Counter)
    written_bytes: Counter[str] = field(default_factory=Counter)
    threadgroups: int = 0
    barriers: int = 0


@dataclass(frozen=True)
class Settings:
    order: str = "forward"
    """The order in which threadgroups, SIMD groups and lanes take their turns."""
    seed: int = 0
    """Picks among the random orders."""
    max_threads: int = 256
    """Per threadgroup. Metal's own limit is 1,024, but register pressure lowers it on M1 and M2."""
    sparse_bytes: int = 256 << 20
    """Larger buffers are neither copied nor poisoned, so only the pages in use cost anything."""
    counts: Counts | None = None

    def __post_init__(self) -> None:
        if self.order not in ORDERS:
            raise ValueError(f"order is {self.order!r} and must be one of {ORDERS}.")
        if self.max_threads > 1024:
            raise ValueError(f"max_threads is {self.max_threads} and Metal stops at 1,024.")


# Not per thread: a test sets it, and the engine launches from a thread of its own.
_current = Settings()


def current() -> Settings:
    return _current


@contextmanager
def options(**changes) -> Iterator[None]:
    """Change fields of `Settings` for all launches inside the block, on any thread."""
    global _current
    previous, _current = _current, replace(_current, **changes)
    try:
        yield
    finally:
        _current = previous


@contextmanager
def counting() -> Iterator[Counts]:
    """Add up all launches inside the block, which run several times slower."""
    with options(counts=(counts := Counts())):
        yield counts
