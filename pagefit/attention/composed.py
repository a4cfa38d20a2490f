"""The composed route: MLX's own attention on gathered pages, one sequence at a time."""

import mlx.core as mx

from pagefit.attention import tiled
from pagefit.attention.batch import SpanBatch
from pagefit.attention.merge import merge
from pagefit.attention.scoring import Scoring
from pagefit.core.span import Span
from pagefit.kv_cache.paged import PagedKV


def attend(
    q: mx.array, kv: PagedKV, batch: SpanBatch, scoring: Scoring, *, force_fused: bool = False
) -> mx.array:
    """Attend with `q`, `[queries, heads, D]`, and return the same shape.

    Spans must be causal, with the last query aligned to the last key. `force_fused` makes MLX
    use its fused kernel, and no score matrix, at a head size where it finds that slower.
    """
    if kv.quantiser:
        raise ValueError("The composed route would expand quantised pages. Use fused or tiled.")
    return mx.concatenate(
        [_attend(q[rows], kv, span, scoring, force_fused) for span, rows in batch.rows()]
    )


def _attend(q: mx.array, kv: PagedKV, span: Span, scoring: Scoring, force_fused: bool) -> mx.array:
    if scoring.softcap is not None:  # MLX has no soft cap: use one tile over all the keys
        whole = tiled.attend_tile(q, kv, span, *scoring.reach(span), scoring)
        return merge(whole, scoring.sinks, q.dtype, gpu=None)
    k, v = kv.gather(span, *scoring.reach(span))
    output = mx.fast.scaled_dot_product_attention(
        q.swapaxes(0, 1)[None],
        k[None],
        v[None],
        scale=scoring.scale,
        mask="causal",
        window_size=scoring.window or -1,
        sinks=scoring.sinks,
        force_fused=force_fused,
    )
    return output.squeeze(0).swapaxes(0, 1)
