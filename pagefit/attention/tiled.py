"""Attention in MLX operations over tiles of keys, in FP32. It runs anywhere, at any head size."""

from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx

from pagefit.attention.batch import Batch
from pagefit.attention.merge import LOWEST, Partials, fold, join
from pagefit.attention.plan import Span
from pagefit.attention.pool import PagedKV
from pagefit.attention.scoring import Scoring


def partials(
    q: mx.array, kv: PagedKV, batch: Batch, scoring: Scoring, tile_keys: list[int]
) -> Partials:
    """One part for `[queries, heads, D]`, with each span's keys taken `tile_keys` at a time."""
    results = []
    for index, (span, rows) in enumerate(batch.rows()):
        mask = None if scoring.mask is None else scoring.mask[index, :, : span.query_count]
        result = None
        for start, end in _tiles(span, kv.page_tokens, scoring, tile_keys[index]):
            # Without this order MLX would be free to hold every tile at once.
            source = kv if result is None else _after(kv, result)
            tile = attend_tile(q[rows], source, span, start, end, scoring, mask)
            result = tile if result is None else fold(join([result, tile]))
        results.append(result or _nothing(span.query_count, q.shape[1], kv.values.shape[-1]))
    return join(results, axis=0)


def attend_tile(
    q: mx.array,
    kv: PagedKV,
    span: Span,
    start: int,
    end: int,
    scoring: Scoring,
    mask: mx.array | None,
) -> Partials:
    """The span's queries over the keys at positions start to end."""
    queries, heads, head_dim = q.shape
    k, v = (array.astype(mx.float32) for array in kv.gather(span, start, end))
    grouped = q.astype(mx.float32).swapaxes(0, 1).reshape(kv.kv_heads, -1, head_dim)
    scores = (grouped @ k.swapaxes(1, 2)).reshape(heads, queries, -1) * scoring.scale
    if scoring.softcap is not None:
        scores = scoring.softcap * mx.tanh(scores / scoring.softcap)
    if mask is not None:
        part = mask[..., start:end]
        scores = mx.where(part, scores, -mx.inf) if part.dtype == mx.bool_ else scores + part
    if (in_reach := scoring.in_reach(span, start, end)) is not None:
        scores = mx.where(in_reach, scores, -mx.inf)
    maximum = mx.maximum(scores.max(-1, keepdims=True), LOWEST)
    weights = mx.exp(scores - maximum)
    output = (weights.reshape(kv.kv_heads, -1, end - start) @ v).reshape(heads, queries, 1, -1)
    by_head = output, maximum, weights.sum(-1, keepdims=True)
    return Partials(*(array.swapaxes(0, 1) for array in by_head))


def _tiles(span: Span, page_tokens: int, scoring: Scoring, size: int) -> Iterator[tuple[int, int]]:
    first, last = scoring.reach(span)
    for start, end in span.stretches(page_tokens):
        stop = min(end, last)
        yield from ((at, min(at + size, stop)) for at in range(max(start, first), stop, size))


def _after(kv: PagedKV, result: Partials) -> PagedKV:
    keys, values, receipt = mx.depends([kv.keys, kv.values, kv.receipt], list(result))
    return replace(kv, keys=keys, values=values, receipt=receipt)


def _nothing(queries: int, heads: int, head_dim: int) -> Partials:
    rows = (queries, heads, 1)
    return Partials(mx.zeros((*rows, head_dim)), mx.full(rows, LOWEST), mx.zeros(rows))
