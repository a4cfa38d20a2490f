"""The attention layers that take the place of mlx-lm's in a loaded model."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn

from pagefit.attention.scoring import Scoring
from pagefit.attention.step import Step
from pagefit.models.rope import PackedRope


class Paced(nn.Module):
    """Waits for room before an attention or delta layer, and before the MLP that follows it."""

    def __init__(self, mixer: nn.Module) -> None:
        super().__init__()
        self.mixer = mixer

    def __call__(self, x: mx.array, mask: None, cache: Step) -> mx.array:
        cache.before_mixer(self.mixer.layer, x)
        output: mx.array = self.mixer(x, mask, cache)
        cache.before_mlp(output)
        return output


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
        q = self.stock.q_proj(x).reshape(x.shape[1], -1, self.head_dim)
        return self._project_out(self._attend(q, x, cache))

    def _attend(self, q: mx.array, x: mx.array, step: Step) -> mx.array:
        """`q` and the result are `[tokens, heads, D]`."""
        stock, by_head = self.stock, (x.shape[1], -1, self.head_dim)
        k, v = stock.k_proj(x).reshape(by_head), stock.v_proj(x).reshape(by_head)
        if "q_norm" in stock:
            q, k = stock.q_norm(q), stock.k_norm(k)
        q, k = self.rope(q, step.positions), self.rope(k, step.positions)
        return step.attend(self.layer, q, k, v, self.scoring)

    def _project_out(self, attended: mx.array) -> mx.array:
        output: mx.array = self.stock.o_proj(attended.reshape(1, attended.shape[0], -1))
        return output


class GatedAttention(PagedAttention):
    """Each head's query is projected together with a gate for its output."""

    def __call__(self, x: mx.array, mask: None, cache: Step) -> mx.array:
        both = self.stock.q_proj(x).reshape(x.shape[1], -1, 2 * self.head_dim)
        q, gate = mx.split(both, 2, axis=-1)
        return self._project_out(_gate(self._attend(q, x, cache), gate))


@partial(mx.compile, shapeless=True)
def _gate(attended: mx.array, gate: mx.array) -> mx.array:
    return attended * mx.sigmoid(gate)
