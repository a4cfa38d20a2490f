"""Attention in which an image's tokens also see the later tokens of that image, as in Gemma 4.

The step attends causally as ever, and then the images' rows are computed again. An image has a few
hundred tokens and such layers have windows, so the scores of that are small.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import mlx.core as mx

from pagefit.attention.paged import StepAttention
from pagefit.attention.scoring import Scoring
from pagefit.core.span import PAGE_TOKENS, Span
from pagefit.kv_cache.paged import PagedKV

_SCORE_ARRAYS, _KEY_ARRAYS, _QUERY_ARRAYS = 3, 8, 4


def extra_bytes(tokens: int, heads: int, head_dim: int, window: int) -> int:
    """The most that an image of so many tokens adds to a layer's attention, in any dtype."""
    keys = window + tokens + 2 * PAGE_TOKENS
    vectors = (_KEY_ARRAYS * keys + _QUERY_ARRAYS * tokens) * head_dim
    return 4 * heads * (_SCORE_ARRAYS * tokens * keys + vectors)


class BothWaysAttention:
    """`images` are ranges of the step's rows. Each must reach to its image's end."""

    def __init__(
        self, causal: StepAttention, spans: Sequence[Span], images: Sequence[range]
    ) -> None:
        self.kernels, self._causal = causal.kernels, causal
        firsts = [0, *accumulate(span.query_count for span in spans)]
        owners = (bisect_right(firsts, rows.start) - 1 for rows in images)
        self._images = [
            (rows, spans[owner].some_queries(rows.start - firsts[owner], len(rows)))
            for rows, owner in zip(images, owners, strict=True)
        ]

    @property
    def slots(self) -> mx.array:
        return self._causal.slots

    def store(self, kv: PagedKV, k: mx.array, v: mx.array) -> None:
        self._causal.store(kv, k, v)

    def attend(self, kv: PagedKV, q: mx.array, scoring: Scoring) -> mx.array:
        assert scoring.window and scoring.softcap is None and scoring.sinks is None
        output = self._causal.attend(kv, q, scoring)
        for rows, span in self._images:
            start, end = scoring.reach(span)
            k, v = kv.gather(span, start, end)
            behind = mx.arange(span.query_position, span.query_end)[:, None] - mx.arange(start, end)
            own, scale = q[rows.start : rows.stop], scoring.scale
            if kv.quantiser:  # whose keys are rotated, and in float32
                own, scale = kv.quantiser.rotate(own), scale * kv.quantiser.block
            output[rows.start : rows.stop] = (
                mx.fast.scaled_dot_product_attention(
                    own.swapaxes(0, 1)[None],
                    k[None],
                    v[None],
                    scale=scale,
                    mask=behind < scoring.window,
                )
                .squeeze(0)
                .swapaxes(0, 1)
                .astype(q.dtype)
            )
            mx.eval(output)  # or all images' scores could exist at once
        return output
