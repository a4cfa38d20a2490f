"""Pure decisions: which route a chunk takes, and how decode divides its keys."""

from collections.abc import Sequence
from typing import Literal

from pagefit.attention.plan import PAGE_TOKENS, PrefillRoute, Route, Span, pages_for

Gpu = Literal["metal", "cuda"]

KERNEL_HEAD_DIMS = (64, 128, 256)
DECODE_MAX_QUERIES = 8

# Two for each of a Hopper card's cores, which is what they hold at once. More measured slower.
_TARGET_THREADGROUPS = 256
# Below this a threadgroup spends longer on its partial than on its keys.
_MIN_SPLIT_KEYS = 256
# Rows times splits. One long sequence in a crowd would otherwise set the size for everyone.
_MAX_PARTIALS = 1 << 16
_MAX_GRID_HEIGHT = 65535


def chunk_route(query_count: int, prefill: PrefillRoute) -> Route:
    """A prompt's short tail takes decode too, so nothing reaches MLX's own two-pass kernel."""
    return "decode" if query_count <= DECODE_MAX_QUERIES else prefill


def split_keys(spans: Sequence[Span], heads: int, kv_heads: int, splits: int | None) -> list[int]:
    """For each span, the keys in one decode split: whole pages, and at most `splits` splits."""
    counts = [max(span.key_count, 1) for span in spans]
    if splits is not None:
        return [_share(count, min(splits, _MAX_GRID_HEIGHT)) for count in counts]
    rows = heads * sum(span.query_count for span in spans)
    most_splits = max(_MAX_PARTIALS // rows, 1)
    size = max(
        _MIN_SPLIT_KEYS,
        sum(counts) * kv_heads // _TARGET_THREADGROUPS,
        -(-max(counts) // most_splits),
    )
    return [_share(count, -(-count // size)) for count in counts]


def _share(keys: int, splits: int) -> int:
    return pages_for(-(-keys // splits)) * PAGE_TOKENS
