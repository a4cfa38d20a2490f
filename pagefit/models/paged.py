"""A loaded mlx-lm model, adapted to run packed steps over paged keys and values."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.rope_utils import initialize_rope

from pagefit.attention.padded import PaddedStep
from pagefit.attention.scoring import Scoring
from pagefit.attention.step import Step
from pagefit.models import matvec
from pagefit.models.config import Config, number
from pagefit.models.delta import PagedDelta
from pagefit.models.families import LINEAR
from pagefit.models.geometry import Geometry
from pagefit.models.layers import GatedAttention, GatedMlp, Paced, PagedAttention, SteppedLayer
from pagefit.models.projections import Projections
from pagefit.models.rope import PackedRope
from pagefit.models.unread import UnreadWeights


class PagedModel:
    """Takes `stock` over: its attention layers are replaced in this instance alone.

    Scales, caps, windows and rotations come from `config`, of which mlx-lm ignores some.
    """

    def __init__(
        self, stock: nn.Module, unread: UnreadWeights, geometry: Geometry, config: Config
    ) -> None:
        self.geometry = geometry
        self.sizes = unread.sizes
        self.fingerprint = unread.fingerprint
        self._stock = stock.get("language_model", stock)
        self._body = self._stock.model
        self.dtype: mx.Dtype = self._body.norm.weight.dtype
        self._unread = unread
        self._config = config
        self._logit_cap = number(config, "final_logit_softcapping")

    def read_weights(self) -> None:
        self._unread.read()
        for module in self._stock.modules():
            if isinstance(module, Projections):
                module.cut()
        matvec.replace_linears(self._stock)
        self._head = _head(self._stock)
        self._replace_layers(self._body.layers, self._config)

    def hidden(self, tokens: mx.array, step: Step | PaddedStep) -> mx.array:
        """`[tokens]` to the final `[tokens, hidden]`."""
        states: mx.array = self._body(tokens[None], cache=[step] * self.geometry.layers)
        return states.squeeze(0)

    def logits(self, hidden: mx.array) -> mx.array:
        """`[rows, hidden]` to `[rows, vocabulary]`."""
        logits: mx.array = self._head(hidden)
        return logits if self._logit_cap is None else _cap(logits, self._logit_cap)

    def _replace_layers(self, layers: list[nn.Module], config: Config) -> None:
        geometry = self.geometry
        attention = GatedAttention if geometry.gated else PagedAttention
        scale = (number(config, "query_pre_attn_scalar") or geometry.head_dim) ** -0.5
        ropes = {kind: _rope(config, kind, geometry) for kind in config["rope_parameters"]}
        for index, (layer, kind) in enumerate(zip(layers, config["layer_types"], strict=True)):
            layers[index] = SteppedLayer(layer, index)
            owner, name = (
                (layer.mlp, "shared_expert") if "switch_mlp" in layer.mlp else (layer, "mlp")
            )
            if name in owner:
                owner[name] = GatedMlp(owner[name], is_gemma=geometry.family.startswith("gemma"))
            if geometry.delta and kind == LINEAR:
                layer.linear_attn = Paced(PagedDelta(layer.linear_attn, index, geometry.delta))
                continue
            scoring = Scoring(scale, window=geometry.window(index), softcap=geometry.softcap)
            layer.self_attn = Paced(
                attention(layer.self_attn, index, geometry.head_dim, ropes[kind], scoring)
            )


def _head(stock: nn.Module) -> nn.Module:
    if "lm_head" in stock:
        return stock.lm_head
    tied = stock.model.embed_tokens
    return matvec.MatVecLinear(tied) if matvec.speeds_up(tied) else tied.as_linear


@partial(mx.compile, shapeless=True)
def _cap(logits: mx.array, cap: float) -> mx.array:
    return mx.tanh(logits.astype(mx.float32) / cap) * cap


def _rope(config: Config, kind: str, geometry: Geometry) -> PackedRope:
    rope = config["rope_parameters"][kind]
    dims = int(geometry.head_dim * rope["partial_rotary_factor"])
    traditional = config.get("rope_traditional", False)
    stock = initialize_rope(dims, rope["rope_theta"], traditional, rope, geometry.max_context)
    return PackedRope(stock, dims)
