"""How much an engine takes on: the size of its pool, its steps and its longest context."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from pagefit.attention.plan import LayerGroup, pages_for
from pagefit.attention.policy import Gpu
from pagefit.engine.ledger import pages_held
from pagefit.engine.options import EngineOptions
from pagefit.errors import StartupError
from pagefit.models.geometry import Geometry

# Large enough to fill the matmuls, and short enough that streams keep moving beside a prompt.
_STEP_TOKENS = {"cuda": 2048, "metal": 1024, None: 256}
_MODEST_CONTEXTS, _MODEST_TOKENS = 4, 131_072
# Windows and states grow with the number of sequences. Beyond the first, they get this much.
_CROWD_SHARE = 1 / 8
_GIB = 1 << 30


@dataclass(frozen=True)
class Capacity:
    max_context: int
    step_tokens: int
    max_running: int
    pages: tuple[int, ...]  # by layer group
    kv_bytes: int
    state_bytes: int


def plan_capacity(
    geometry: Geometry, itemsize: int, gpu: Gpu | None, room_bytes: int, options: EngineOptions
) -> Capacity:
    """`room_bytes` is the most that pages and states may take."""
    context = options.max_context or geometry.max_context
    if context > geometry.max_context:
        raise StartupError(
            f"--max-context is {context:,}, but the model's window is {geometry.max_context:,}."
        )
    step_tokens = options.prefill_step_size or _STEP_TOKENS[gpu]
    max_running = min(options.decode_concurrency, step_tokens)

    pool = _PoolSizes(geometry, itemsize, step_tokens)
    tokens = options.kv_cache_tokens
    modest = max(min(_MODEST_CONTEXTS * context, _MODEST_TOKENS), options.max_context or 0)
    required = tokens or options.max_context or 1

    def has_room_for(sequences: int) -> bool:
        crowd_bytes = pool.bytes(tokens or modest, sequences) - pool.bytes(tokens or modest, 1)
        fits = pool.bytes(required, sequences) <= room_bytes
        return fits and crowd_bytes <= room_bytes * _CROWD_SHARE

    sequences = _most(max_running, has_room_for)
    if tokens is None:
        tokens = max(_most(modest, lambda n: pool.bytes(n, sequences) <= room_bytes), required)
    needed_bytes = pool.bytes(tokens, sequences)
    if needed_bytes > room_bytes:
        raise StartupError(
            f"A KV cache of {tokens:,} tokens needs {needed_bytes / _GIB:.1f} GiB, and the "
            f"device has {max(room_bytes, 0) / _GIB:.1f} GiB beside the weights and workspace. "
            "Lower --kv-cache-tokens and --max-context, or choose a smaller model."
        )
    if options.max_context and tokens < context:
        raise StartupError(
            f"--max-context is {context:,}, but --kv-cache-tokens holds only {tokens:,}."
        )
    state_bytes = pool.bytes(0, sequences)
    return Capacity(
        max_context=min(context, tokens),
        step_tokens=step_tokens,
        max_running=sequences if state_bytes else max_running,
        pages=tuple(pool.pages(group, tokens, sequences) for group in geometry.groups),
        kv_bytes=needed_bytes - state_bytes,
        state_bytes=state_bytes,
    )


@dataclass(frozen=True)
class _PoolSizes:
    """What it takes to hold `tokens` in all, and the windows and states of `sequences`."""

    geometry: Geometry
    itemsize: int
    step_tokens: int

    def pages(self, group: LayerGroup, tokens: int, sequences: int) -> int:
        if group.recurrent:
            return sequences
        if group.window is None:
            return pages_for(tokens)
        reading, decoding = (pages_held(group, tokens, chunk) for chunk in (self.step_tokens, 1))
        # A few sequences' windows, and more as the pool grows.
        modest = max(reading + (_MODEST_CONTEXTS - 1) * decoding, pages_for(tokens) // 4)
        return min(modest, sequences * reading, pages_for(tokens))

    def bytes(self, tokens: int, sequences: int) -> int:
        return sum(
            self.pages(group, tokens, sequences) * self.geometry.page_bytes(group, self.itemsize)
            for group in self.geometry.groups
        )


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest count up to `limit` that fits, or 1 if none does."""
    return max(bisect_left(range(1, limit + 1), True, key=lambda count: not fits(count)), 1)
