"""The layers that take the place of mlx-lm's in a loaded model."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.activations import swiglu

from pagefit.attention.scoring import Scoring
from pagefit.attention.step import Step
from pagefit.models.rope import PackedRope


class SteppedLayer(nn.Module):
    """A decoder layer that the step calls, so that it can call a compiled one in its place."""

    def __init__(self, stock: nn.Module, layer: int) -> None:
        super().__init__()
        self.stock = stock
        self.layer = layer
        # mlx-lm's models read these to choose a mask.
        self.is_linear = getattr(stock, "is_linear", False)
        self.use_sliding = getattr(stock, "use_sliding", False)

    def __call__(self, x: mx.array, mask: None, cache: Step) -> mx.array:
        return cache.run(self.layer, self.stock, x)


class GatedMlp(nn.Module):
    def __init__(self, stock: nn.Module, *, is_gemma: bool) -> None:
        super().__init__()
        self.stock = stock
        self._activate = _geglu if is_gemma else swiglu

    def __call__(self, x: mx.array) -> mx.array:
        output: mx.array = self.stock.down_proj(self._activate(*self.stock.projections(x)))
        return output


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
        q, k, v = self.stock.projections(x)
        return self._project_out(self._attend(q, k, v, cache))

    def _attend(self, q: mx.array, k: mx.array, v: mx.array, step: Step) -> mx.array:
        """The result is `[tokens, heads, D]`."""
        stock, by_head = self.stock, (k.shape[1], -1, self.head_dim)
        q, k, v = (x.reshape(by_head) for x in (q, k, v))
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
        both, k, v = self.stock.projections(x)
        q, gate = mx.split(both.reshape(x.shape[1], -1, 2 * self.head_dim), 2, axis=-1)
        return self._project_out(_gate(self._attend(q, k, v, cache), gate))


def _geglu(gate: mx.array, up: mx.array) -> mx.array:
    activated: mx.array = nn.gelu_approx(gate)
    return activated * up


@partial(mx.compile, shapeless=True)
def _gate(attended: mx.array, gate: mx.array) -> mx.array:
    return attended * mx.sigmoid(gate)
