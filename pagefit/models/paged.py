"""A loaded mlx-lm model, adapted to run packed steps over paged keys and values."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_reduce
from mlx_lm.models.rope_utils import initialize_rope

from pagefit.attention.scoring import Scoring
from pagefit.attention.step import Step
from pagefit.models import matvec
from pagefit.models.geometry import Geometry
from pagefit.models.layers import PagedAttention
from pagefit.models.rope import PackedRope


class PagedModel:
    """Takes `stock` over: its attention layers are replaced in this instance alone."""

    def __init__(self, stock: nn.Module, geometry: Geometry) -> None:
        self.geometry = geometry
        self.dtype: mx.Dtype = stock.model.norm.weight.dtype
        self.weights_bytes: int = tree_reduce(lambda n, w: n + w.nbytes, stock.parameters(), 0)
        matvec.replace_linears(stock)
        self._body = stock.model
        self._head = _head(stock)
        rope = PackedRope(_rope(stock.args, geometry))
        for index, layer in enumerate(stock.layers):
            scoring = Scoring(layer.self_attn.scale, window=geometry.window(index))
            layer.self_attn = PagedAttention(
                layer.self_attn, index, geometry.head_dim, rope, scoring
            )

    def hidden(self, tokens: mx.array, step: Step) -> mx.array:
        """`[tokens]` to the final `[tokens, hidden]`."""
        states: mx.array = self._body(tokens[None], cache=[step] * self.geometry.layers)
        return states.squeeze(0)

    def logits(self, hidden: mx.array) -> mx.array:
        """`[rows, hidden]` to `[rows, vocabulary]`."""
        logits: mx.array = self._head(hidden)
        return logits


def _head(stock: nn.Module) -> nn.Module:
    if "lm_head" in stock:
        return stock.lm_head
    tied = stock.model.embed_tokens
    return matvec.MatVecLinear(tied) if matvec.speeds_up(tied) else tied.as_linear


def _rope(args: Any, geometry: Geometry) -> nn.Module:
    """Built here, because mlx-lm's qwen3_moe ignores the scaling in its config."""
    traditional = getattr(args, "rope_traditional", False)
    rope: nn.Module = initialize_rope(
        geometry.head_dim, args.rope_theta, traditional, args.rope_scaling, geometry.max_context
    )
    return rope
