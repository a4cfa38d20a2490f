"""The attention layer that takes the place of mlx-lm's in a loaded model."""

import mlx.core as mx
import mlx.nn as nn

from pagefit.attention.scoring import Scoring
from pagefit.attention.step import Step
from pagefit.models.rope import PackedRope


class PagedAttention(nn.Module):
    """Keeps the stock layer's projections and norms, and attends through the step's pages."""

    def __init__(
        self, stock: nn.Module, layer: int, head_dim: int, rope: PackedRope, scoring: Scoring
    ) -> None:
        super().__init__()
        self.stock = stock
        self.layer = layer
        self.head_dim = head_dim
        self.rope = rope
        self.scoring = scoring

    def __call__(self, x: mx.array, mask: None, cache: Step) -> mx.array:
        """`[1, tokens, hidden]` in and out."""
        stock, tokens = self.stock, x.shape[1]
        projections = stock.q_proj, stock.k_proj, stock.v_proj
        q, k, v = (project(x).reshape(tokens, -1, self.head_dim) for project in projections)
        if "q_norm" in stock:
            q, k = stock.q_norm(q), stock.k_norm(k)
        q, k = self.rope(q, cache.positions), self.rope(k, cache.positions)
        attended = cache.attend(self.layer, q, k, v, self.scoring)
        output: mx.array = stock.o_proj(attended.reshape(1, tokens, -1))
        return output
