"""Pure decisions: which route a chunk takes, and how a kernel's work is divided."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from pagefit.attention.plan import PAGE_TOKENS, PrefillRoute, Route, pages_for

Gpu = Literal["metal", "cuda"]
Lengths = Sequence[tuple[int, int]]  # queries and keys, for each sequence

KERNEL_HEAD_DIMS = (64, 128, 256)
DECODE_MAX_QUERIES = 8
DECODE_TILE_ROWS = 8
TILE_QUERIES, TILE_KEYS = 256, 1024  # of the tiled route
PORTABLE_DECODE_KEYS = 4096

# Two for each of a Hopper card's cores, which is what they hold at once. More measured slower.
_TARGET_THREADGROUPS = 256
# Below this a threadgroup spends longer on its partial than on its keys.
_MIN_SPLIT_KEYS = 256
# Rows times splits. One long sequence in a crowd would otherwise set the size for everyone.
MAX_PARTIALS = 1 << 15
_MAX_GRID_HEIGHT = 65535
# macOS ends a command buffer after about five seconds. By its rating, an M1 needs under one.
MAX_LAUNCH_FLOPS = {"metal": 1 << 39, "cuda": 1 << 43}


@dataclass(frozen=True)
class Kernels:
    """Where each job runs: on that GPU's kernel or, given None, in portable MLX operations."""

    write: Gpu | None = None
    decode: Gpu | None = None
    fused: Gpu | None = None
    recurrent: Gpu | None = None
    decode_splits: int | None = None
    why_not_fused: str = field(default="", compare=False)


@dataclass(frozen=True)
class Plan:
    """How one request's prompt is read."""

    route: PrefillRoute = "composed"
    chunk_tokens: int = 1 << 30  # a ceiling
    workspace_bytes: int = 0  # the most that a step takes when it holds this request alone
    reason: str = ""


def chunk_route(query_count: int, prefill: PrefillRoute) -> Route:
    """A prompt's short tail takes decode too, so nothing reaches MLX's own two-pass kernel."""
    return "decode" if query_count <= DECODE_MAX_QUERIES else prefill


def code_words(head_dim: int, kv_bits: int) -> int:
    """The 32-bit words that hold one quantised key or value, less its scale."""
    return -(-head_dim * kv_bits // 32)


def row_bytes(head_dim: int, itemsize: int, kv_bits: int | None) -> int:
    """What one head's key or value takes in a page."""
    return 4 * (code_words(head_dim, kv_bits) + 1) if kv_bits else head_dim * itemsize


@dataclass(frozen=True)
class FusedTile:
    """One threadgroup of the fused kernel. A row is one query of one head."""

    rows: int
    keys: int
    threads: int
    threadgroup_bytes: int


def fused_tile(gpu: Gpu, head_dim: int, hopper: bool) -> FusedTile:
    if gpu == "metal":  # queries, and keys or values, each row padded by eight elements
        rows, keys = 32, 16 if head_dim == 256 else 32
        return FusedTile(rows, keys, 128, 2 * (rows * (head_dim + 8) + head_dim * (keys + 8)))
    rows, keys = (128, 64) if hopper else (64, 32 if head_dim == 256 else 64)
    return FusedTile(rows, keys, 2 * rows, 2 * (rows + 4 * keys) * head_dim)


def launch_queries(gpu: Gpu, keys: int, heads: int, head_dim: int) -> int:
    """The most queries that one launch may take over this many keys."""
    return max(MAX_LAUNCH_FLOPS[gpu] // (4 * max(keys, 1) * heads * head_dim), 1)


def split_keys(
    lengths: Lengths, heads: int, kv_heads: int, tile_rows: int, splits: int | None
) -> list[int]:
    """For each sequence, the keys in one split: whole pages, and at most `splits` splits."""
    counts = [max(keys, 1) for _, keys in lengths]
    if splits is not None:
        return [_share(count, min(splits, _MAX_GRID_HEIGHT)) for count in counts]
    group = heads // kv_heads
    reads = sum(kv_heads * -(-queries * group // tile_rows) * keys for queries, keys in lengths)
    most = _most_chosen_splits(heads * sum(queries for queries, _ in lengths))
    size = max(_MIN_SPLIT_KEYS, -(-reads // _TARGET_THREADGROUPS), -(-max(counts) // most))
    return [_share(count, -(-count // size)) for count in counts]


def split_count(lengths: Lengths, sizes: Sequence[int]) -> int:
    return max(1, *(-(-keys // size) for (_, keys), size in zip(lengths, sizes, strict=True)))


def most_partials(rows: int, keys: int, splits: int | None) -> int:
    """A bound on rows times splits, for sequences of up to `keys` keys."""
    if splits is not None:
        return rows * min(splits, pages_for(keys))
    if _most_chosen_splits(rows) == 1:
        return rows
    return min(MAX_PARTIALS, rows * -(-keys // _MIN_SPLIT_KEYS))


def _most_chosen_splits(rows: int) -> int:
    return max(MAX_PARTIALS // rows, 1)


def _share(keys: int, splits: int) -> int:
    return pages_for(-(-keys // splits)) * PAGE_TOKENS
