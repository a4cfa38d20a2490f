"""How much an engine takes on: the size of its pool, its steps and its longest context."""

from bisect import bisect_right
from dataclasses import dataclass

from pagefit.attention.plan import PAGE_TOKENS, LayerGroup, pages_for
from pagefit.attention.policy import Gpu
from pagefit.engine.ledger import pages_held
from pagefit.engine.options import EngineOptions
from pagefit.errors import StartupError
from pagefit.models.geometry import Geometry

# Large enough to fill the matmuls, and short enough that streams keep moving beside a prompt.
_STEP_TOKENS = {"cuda": 2048, "metal": 1024, None: 256}
_MODEST_CONTEXTS, _MODEST_TOKENS = 4, 131_072
_GIB = 1 << 30


@dataclass(frozen=True)
class Capacity:
    max_context: int
    step_tokens: int
    max_running: int
    pages: tuple[int, ...]  # by layer group
    kv_bytes: int


def plan_capacity(
    geometry: Geometry, itemsize: int, gpu: Gpu | None, room_bytes: int, options: EngineOptions
) -> Capacity:
    """`room_bytes` is the most that the pool may take."""
    context = options.max_context or geometry.max_context
    if context > geometry.max_context:
        raise StartupError(
            f"--max-context is {context:,}, but the model's window is {geometry.max_context:,}."
        )
    step_tokens = options.prefill_step_size or _STEP_TOKENS[gpu]
    max_running = min(options.decode_concurrency, step_tokens)

    def group_pages(group: LayerGroup, tokens: int) -> int:
        """A windowed group holds a few sequences' windows, and more as the pool grows."""
        if group.window is None:
            return pages_for(tokens)
        reading, decoding = (pages_held(group, tokens, chunk) for chunk in (step_tokens, 1))
        wanted = max(reading + (_MODEST_CONTEXTS - 1) * decoding, pages_for(tokens) // 4)
        return min(wanted, max_running * reading, pages_for(tokens))

    def pool_bytes(tokens: int) -> int:
        return sum(
            group_pages(group, tokens) * PAGE_TOKENS * geometry.kv_bytes_per_token(group, itemsize)
            for group in geometry.groups
        )

    tokens = options.kv_cache_tokens
    if tokens is None:
        modest = max(min(_MODEST_CONTEXTS * context, _MODEST_TOKENS), options.max_context or 0)
        fitting = bisect_right(range(1, modest + 1), room_bytes, key=pool_bytes)
        tokens = max(fitting, options.max_context or 1)
    if pool_bytes(tokens) > room_bytes:
        raise StartupError(
            f"A KV cache of {tokens:,} tokens needs {pool_bytes(tokens) / _GIB:.1f} GiB, and the "
            f"device has {max(room_bytes, 0) / _GIB:.1f} GiB beside the weights and workspace. "
            "Lower --kv-cache-tokens and --max-context, or choose a smaller model."
        )
    if options.max_context and tokens < context:
        raise StartupError(
            f"--max-context is {context:,}, but --kv-cache-tokens holds only {tokens:,}."
        )
    pages = tuple(group_pages(group, tokens) for group in geometry.groups)
    return Capacity(min(context, tokens), step_tokens, max_running, pages, pool_bytes(tokens))
