"""The attention layer that takes the place of mlx-lm's in a loaded model."""

import mlx.core as mx
import mlx.nn as nn

from pagefit.attention.scoring import Scoring
from pagefit.attention.step import Step


class PagedAttention(nn.Module):
    """Keeps the stock layer's projections and norms, and attends through the step's pages."""

    def __init__(
        self, stock: nn.Module, layer: int, head_dim: int, rope: nn.Module, scoring: Scoring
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
        # RoPE takes one position per row only when each token is a batch of its own.
        q, k = (p(x).reshape(tokens, -1, 1, self.head_dim) for p in (stock.q_proj, stock.k_proj))
        v = stock.v_proj(x).reshape(tokens, -1, self.head_dim)
        if "q_norm" in stock:
            q, k = stock.q_norm(q), stock.k_norm(k)
        q, k = (self.rope(y, offset=cache.positions).squeeze(2) for y in (q, k))
        attended = cache.attend(self.layer, q, k, v, self.scoring)
        output: mx.array = stock.o_proj(attended.reshape(1, tokens, -1))
        return output
