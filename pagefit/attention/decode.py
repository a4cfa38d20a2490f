"""The decode route: a few queries per sequence, in two passes with FP32 partials between them."""

import mlx.core as mx

from pagefit.attention import tiled
from pagefit.attention.batch import Batch
from pagefit.attention.kernels import Kernel
from pagefit.attention.merge import Partials, merge
from pagefit.attention.policy import Gpu
from pagefit.attention.pool import PagedKV
from pagefit.attention.scoring import Scoring

_SPLIT = Kernel(
    "decode",
    "decode_fp32partials_split",
    ("queries", "keys", "values", "receipt", "table", "settings", "mask"),
)
_ROWS_PER_THREADGROUP = 8
_PORTABLE_TILE_KEYS = 4096


def attend(q: mx.array, kv: PagedKV, batch: Batch, scoring: Scoring, gpu: Gpu | None) -> mx.array:
    """`[queries, heads, D]` in and out. Without a GPU, the portable route."""
    return merge(partials(q, kv, batch, scoring, gpu), scoring.sinks, q.dtype, gpu)


def partials(q: mx.array, kv: PagedKV, batch: Batch, scoring: Scoring, gpu: Gpu | None) -> Partials:
    """Pass one alone, for keys that are only part of a sequence. Sinks are left to the merge."""
    if gpu is None:
        # Splits exist to occupy a GPU, so here they matter only when they were asked for.
        sizes = batch.split_keys if batch.forced else [_PORTABLE_TILE_KEYS] * len(batch.spans)
        return tiled.partials(q, kv, batch, scoring, [min(s, _PORTABLE_TILE_KEYS) for s in sizes])
    queries, heads, head_dim = q.shape
    group = heads // kv.kv_heads
    row_tiles = -(-batch.most_queries * group // _ROWS_PER_THREADGROUP)
    rows = (queries, heads, batch.splits)
    outputs = _SPLIT(
        gpu,
        inputs={"queries": q, "table": batch.table, **kv.kernel_inputs, **scoring.kernel_inputs},
        outputs={
            "outputs": ((*rows, head_dim), mx.float32),
            "maxima": (rows, mx.float32),
            "sums": (rows, mx.float32),
        },
        template={"T": q.dtype, "D": head_dim, **scoring.kernel_template},
        threadgroups=(kv.kv_heads * row_tiles, batch.splits, len(batch.spans)),
        threads=128,
    )
    return Partials(*outputs)
