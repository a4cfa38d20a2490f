"""Decode on Metal without our kernel: MLX's own attention on gathered pages, in float32.

MLX's two-pass kernel keeps its partial outputs in the input's dtype, where float16 can overflow and
bfloat16 loses what cancels. It may be picked at any length, so the inputs are always widened.
"""

import mlx.core as mx

from pagefit.attention import decode
from pagefit.attention.batch import SpanBatch
from pagefit.attention.scoring import Scoring
from pagefit.attention.tiling import MOST_GATHERED_KEYS, MOST_GATHERED_SPANS
from pagefit.core.span import Span
from pagefit.device.pacing import evaluate_now
from pagefit.kv_cache.paged import PagedKV


def applies(kv: PagedKV, batch: SpanBatch, scoring: Scoring) -> bool:
    """MLX's attention has no soft cap, no quantised keys and no way to ask for a split count."""
    return scoring.softcap is None and not kv.quantiser and not batch.splits


def attend(q: mx.array, kv: PagedKV, batch: SpanBatch, scoring: Scoring) -> mx.array:
    """Attend with `q`, `[queries, heads, D]`, and return the same shape.

    Spans must be causal, with the last query aligned to the last key. To bound the copies, a span
    that is too long goes a tile at a time, and the device is waited for between groups of spans.
    """
    outputs: list[mx.array] = []
    pending_spans = pending_keys = 0
    for span, rows in batch.rows():
        start, end = scoring.reach(span)
        is_full = pending_keys + end - start > MOST_GATHERED_KEYS
        if pending_spans and (is_full or pending_spans == MOST_GATHERED_SPANS):
            evaluate_now(outputs[-pending_spans:])
            pending_spans = pending_keys = 0
        if end - start > MOST_GATHERED_KEYS:
            alone = SpanBatch([span], batch.heads, batch.kv_heads)
            outputs.append(decode.attend(q[rows], kv, alone, scoring, gpu=None))
        else:
            outputs.append(_attend(q[rows], kv, span, scoring))
        pending_spans, pending_keys = pending_spans + 1, pending_keys + end - start
    return mx.concatenate(outputs)


def _attend(q: mx.array, kv: PagedKV, span: Span, scoring: Scoring) -> mx.array:
    arrays = q.swapaxes(0, 1), *kv.gather(span, *scoring.reach(span))
    output = mx.fast.scaled_dot_product_attention(
        *(array.astype(mx.float32)[None] for array in arrays),
        scale=scoring.scale,
        mask="causal",
        window_size=scoring.window or -1,
        sinks=None if scoring.sinks is None else scoring.sinks.astype(mx.float32),
    )
    return output.squeeze(0).swapaxes(0, 1).astype(q.dtype)
