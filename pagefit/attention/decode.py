"""The decode route: a few queries per sequence, in two passes with FP32 partials between them."""

import mlx.core as mx

from pagefit.attention import tiled
from pagefit.attention.batch import Batch
from pagefit.attention.kernels import Kernel
from pagefit.attention.merge import Partials, merge
from pagefit.attention.policy import DECODE_TILE_ROWS, PORTABLE_DECODE_KEYS, Gpu
from pagefit.attention.pool import PagedKV
from pagefit.attention.scoring import Scoring

_SPLIT = Kernel(
    "decode",
    "decode_fp32partials_split",
    ("queries", "keys", "values", "receipt", "table", "settings", "mask"),
)


def attend(q: mx.array, kv: PagedKV, batch: Batch, scoring: Scoring, gpu: Gpu | None) -> mx.array:
    """`[queries, heads, D]` in and out. Without a GPU, the portable route."""
    return merge(partials(q, kv, batch, scoring, gpu), scoring.sinks, q.dtype, gpu)


def partials(q: mx.array, kv: PagedKV, batch: Batch, scoring: Scoring, gpu: Gpu | None) -> Partials:
    """Pass one alone, for keys that are only part of a sequence. Sinks are left to the merge."""
    grid = batch.grid(DECODE_TILE_ROWS, batch.splits)
    if gpu is None:
        # Splits exist to occupy a GPU, so here they matter only when they were asked for.
        split_keys = grid.split_keys if batch.splits else ()
        return tiled.partials(q, kv, batch, scoring, PORTABLE_DECODE_KEYS, split_keys)
    queries, heads, head_dim = q.shape
    rows = (queries, heads, grid.splits)
    outputs = _SPLIT(
        gpu,
        inputs={"queries": q, "table": grid.table, **kv.kernel_inputs, **scoring.kernel_inputs},
        outputs={
            "outputs": ((*rows, head_dim), mx.float32),
            "maxima": (rows, mx.float32),
            "sums": (rows, mx.float32),
        },
        template={"T": q.dtype, "D": head_dim, **kv.kernel_template, **scoring.kernel_template},
        threadgroups=grid.threadgroups,
        threads=128,
    )
    return Partials(*outputs)
