"""The format of quantised pages, in MLX operations. kernels/*/quantised.* read the same."""

from dataclasses import dataclass

import mlx.core as mx

from pagefit.attention.plan import PAGE_TOKENS
from pagefit.attention.policy import code_words


@dataclass(frozen=True)
class Quantiser:
    """One head's page is uint32 words: each token's codes in turn, then each token's scale."""

    bits: int
    head_dim: int

    @property
    def row_words(self) -> int:
        return code_words(self.head_dim, self.bits)

    @property
    def page_words(self) -> int:
        return PAGE_TOKENS * (self.row_words + 1)

    def columns(self, offsets: mx.array) -> mx.array:
        """Where in a page the words of `encode` go, for tokens at these offsets."""
        codes = offsets[..., None] * self.row_words + mx.arange(self.row_words)
        return mx.concatenate([codes, offsets[..., None] + PAGE_TOKENS * self.row_words], -1)

    def encode(self, rows: mx.array) -> mx.array:
        """`[..., D]` as `[..., row_words + 1]`: the codes, then the scale."""
        rows, zero = rows.astype(mx.float32), 1 << self.bits - 1
        scales = mx.abs(rows).max(-1, keepdims=True) / (zero - 1)
        codes = (mx.round(rows / mx.maximum(scales, 1e-37)) + zero).astype(mx.uint32)
        shifted = codes.reshape(*rows.shape[:-1], self.row_words, -1) << self._shifts
        return mx.concatenate([shifted.sum(-1), scales.view(mx.uint32)], -1)

    def decode(self, pages: mx.array) -> mx.array:
        """`[..., page_words]` as `[..., PAGE_TOKENS, D]` in float32."""
        words, scales = mx.split(pages, [PAGE_TOKENS * self.row_words], -1)
        codes = words[..., None] >> self._shifts & (1 << self.bits) - 1
        rows = codes.astype(mx.float32).reshape(*scales.shape, -1) - (1 << self.bits - 1)
        return rows * scales.view(mx.float32)[..., None]

    @property
    def _shifts(self) -> mx.array:
        return mx.array(list(range(0, 32, self.bits)), mx.uint32)
