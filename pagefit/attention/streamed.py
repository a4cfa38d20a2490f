"""Exact attention over keys that come a piece at a time, of which only one need be in memory."""

from collections.abc import Iterable

import mlx.core as mx

from pagefit.attention import routes
from pagefit.attention.batch import Batch
from pagefit.attention.merge import Partials, fold, join, merge
from pagefit.attention.pacing import settled
from pagefit.attention.plan import Route, Span
from pagefit.attention.policy import Kernels, launch_queries
from pagefit.attention.pool import PagedKV
from pagefit.attention.scoring import Scoring

Piece = tuple[PagedKV, Span]
"""One sequence's queries and a stretch of its keys. Its pages may change once the next is due."""


def attend(
    route: Route, q: mx.array, pieces: Iterable[Piece], scoring: Scoring, kernels: Kernels
) -> mx.array:
    """`[queries, heads, D]` in and out."""
    queries, heads, head_dim = q.shape
    gpu = kernels.fused if route == "fused" else None
    so_far: list[Partials] = []
    for kv, span in pieces:
        most = launch_queries(gpu, span.key_count, heads, head_dim) if gpu else queries
        batch = Batch([span], heads, kv.kv_heads, kernels.decode_splits)
        blocks = batch.blocks(most)
        parts = []
        for block in blocks:
            part = routes.partials(route, q[block.rows], kv, block.batch, scoring, kernels)
            parts.append(part if len(blocks) == 1 else settled(fold(part)))
        so_far = [fold(join([*so_far, join(parts, axis=0)]))]
        del part, parts  # or they would outlast the wait
        settled(so_far)
    return merge(so_far[0], scoring.sinks, q.dtype, kernels.decode)
