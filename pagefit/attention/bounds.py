"""Measure the norms that the fixed-m gate needs to bound one span's scores.

Scores are bounded around a centre of the keys. The bound holds for any centre vector, so K never
has to be rewritten.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import mlx.core as mx

from pagefit import device
from pagefit.attention.batch import SpanBatch
from pagefit.attention.scoring import Scoring
from pagefit.attention.tiling import TILE_KEYS
from pagefit.core.span import ABSENT, Span
from pagefit.core.target import Gpu
from pagefit.device.pacing import evaluate_now
from pagefit.kernels import Kernel
from pagefit.kv_cache.paged import PagedKV

_BOUNDS = Kernel(
    "bounds", "bounds_of_span", ("queries", "keys", "values", "receipt", "table", "sample")
)
_SAMPLES, _WARPS = 32, 8  # as in the kernels
_LEAST_PART_KEYS, _PARTS_PER_CORE = 128, 4


@dataclass(frozen=True, kw_only=True)
class Bounds:
    """The gate's inputs for one span, in float32 and before the softmax scale.

    Shapes must match exactly: nothing is inferred or broadcast.
    """

    query_norms: mx.array  # [queries, heads]
    key_norms: mx.array  # [kv_heads]: the largest distance of a key from the centre
    centre_norms: mx.array  # [kv_heads]
    squared: bool  # whether the three norms above are squared
    centre_products: mx.array  # [queries, heads]: each query's dot product with the centre
    kv_heads: int
    key_count: int
    value_peaks: mx.array | None = None  # [kv_heads]: the largest |V|. None fails the gate
    anchored: bool = False  # the centre is a mean of keys that every query sees

    def __post_init__(self) -> None:
        rows = self.centre_products.shape
        if len(rows) != 2 or rows[1] % self.kv_heads:
            raise ValueError(
                f"centre_products needs the shape [queries, a multiple of {self.kv_heads} heads], "
                f"not {rows}."
            )
        by_head = dict.fromkeys(("key_norms", "centre_norms", "value_peaks"), (self.kv_heads,))
        for name, shape in {"centre_products": rows, "query_norms": rows, **by_head}.items():
            array = getattr(self, name)
            if array is not None and (array.shape, array.dtype) != (shape, mx.float32):
                raise ValueError(
                    f"{name} needs the shape {shape} in float32, not {array.shape} in "
                    f"{device.dtype_name(array.dtype)}."
                )


def measure(
    q: mx.array, kv: PagedKV, batch: SpanBatch, scoring: Scoring, gpu: Gpu | None
) -> Bounds:
    """Measure `q`, `[queries, heads, D]`, and the keys and values of a batch of one span.

    With `gpu` None, MLX operations take the place of the kernel.
    """
    (span,) = batch.spans
    central, anchored = _central_keys(span, scoring)
    if gpu:
        of_queries, of_keys = _in_kernel(q, kv, batch, central, gpu)
    else:
        of_queries, of_keys = _in_operations(q, kv, span, central)
    query_norms, centre_products = mx.unstack(of_queries)  # indexing would launch a gather each
    key_norms, centre_norms, value_peaks = mx.unstack(of_keys)
    return Bounds(
        query_norms=query_norms,
        centre_products=centre_products,
        key_norms=key_norms,
        centre_norms=centre_norms,
        value_peaks=value_peaks,
        squared=True,
        kv_heads=kv.kv_heads,
        key_count=span.key_count,
        anchored=anchored,
    )


def _central_keys(span: Span, scoring: Scoring) -> tuple[range, bool]:
    """Return the positions of the keys that define the centre, and whether all queries see them."""
    last_query = span.query_position + span.query_count - 1
    common = range(
        max(span.key_start, last_query - scoring.behind),
        min(span.key_end, span.query_position + scoring.ahead + 1),
    )
    if len(common) >= _SAMPLES and scoring.mask is None and ABSENT not in span.pages:
        return common, True
    return range(span.key_start, span.key_end), False


def _in_kernel(
    q: mx.array, kv: PagedKV, batch: SpanBatch, central: range, gpu: Gpu
) -> tuple[mx.array, mx.array]:
    """Measure with the bounds kernel, and return what `_in_operations` does.

    The centre is the mean of a sample of the keys, which saves a pass over them.
    """
    most_parts = -(-_PARTS_PER_CORE * device.cores() // kv.kv_heads)
    parts = min(batch.spans[0].key_count // _LEAST_PART_KEYS + 1, most_parts)
    step = max(len(central) // _SAMPLES, 1)
    first = central.start + step // 2
    sample = mx.arange(first, first + _SAMPLES * step, step)
    inputs = {"queries": q, "table": batch.grid(1, 1).table, "sample": sample}
    of_queries, of_keys = _BOUNDS(
        gpu,
        inputs=inputs | kv.kernel_inputs,
        outputs={
            "of_queries": ((2, *q.shape[:2]), mx.float32),
            "of_keys": ((3, kv.kv_heads, parts * _WARPS), mx.float32),
        },
        template={"T": q.dtype, "D": q.shape[2]},
        threadgroups=(kv.kv_heads, parts, 1),
        threads=32 * _WARPS,
    )
    return of_queries, of_keys.max(2)


def _in_operations(
    q: mx.array, kv: PagedKV, span: Span, central: range
) -> tuple[mx.array, mx.array]:
    """Measure with MLX operations, taking the mean of all `central` keys as the centre.

    Returns `[2, queries, heads]`: squared query norms, and dot products with the centre; and
    `[3, kv_heads]`: the largest squared distance of a key from the centre, the centre's squared
    norm, and the largest magnitude in V.
    """
    queries, heads, head_dim = q.shape
    total, count = mx.zeros((kv.kv_heads, 1, head_dim)), 0
    for k, _ in _tiles(kv, span, central):
        total, count = evaluate_now(total + k.sum(1, keepdims=True)), count + k.shape[1]
    centre = total / max(count, 1)
    farthest = peak = mx.zeros(kv.kv_heads)
    for k, v in _tiles(kv, span, range(span.key_start, span.key_end)):
        farthest = mx.maximum(farthest, mx.square(k - centre).sum(2).max(1))
        peak = mx.maximum(peak, mx.abs(v).max((1, 2)))
        evaluate_now([farthest, peak])
    rows = q.astype(mx.float32).reshape(queries, kv.kv_heads, -1, head_dim)
    of_queries = mx.stack([mx.square(rows).sum(3), (rows * centre).sum(3)])
    of_keys = mx.stack([farthest, mx.square(centre).sum((1, 2)), peak])
    return of_queries.reshape(2, queries, heads), of_keys


def _tiles(kv: PagedKV, span: Span, positions: range) -> Iterator[tuple[mx.array, mx.array]]:
    """Yield the present keys and values at `positions` in float32 tiles, `[kv_heads, keys, D]`."""
    for start, end in span.stretches(kv.page_tokens):
        stop = min(end, positions.stop)
        for at in range(max(start, positions.start), stop, TILE_KEYS):
            k, v = kv.gather(span, at, min(at + TILE_KEYS, stop))
            yield k.astype(mx.float32), v.astype(mx.float32)
