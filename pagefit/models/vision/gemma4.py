"""Gemma 4's encoder: every image is scaled to one area, and its patches are pooled 3 by 3."""

import math

import mlx.core as mx
import numpy as np

from pagefit.core.images import Pixels, Scaling, Size
from pagefit.errors import StartupError
from pagefit.models.loading.values import Config, count, number, require, section, size
from pagefit.models.vision.encoder import BICUBIC, Encoder, Encoding, Shapes, Tokenize
from pagefit.models.vision.tower import Rotation, Sizes, Tower, patches_of

_PATCHES, _POSITIONS = "patch_embedder.input_proj", "patch_embedder.position_embedding_table"
_PROJECTION = "embedding_projection"
_NORMS = "input", "post_attention", "pre_feedforward", "post_feedforward"
_BOUNDS = "input_min", "input_max", "output_min", "output_max"


class Gemma4(Encoder):
    prefixes = "vision_tower.", "embed_vision."
    result_closing = "<tool_response|>"

    def __init__(self, config: Config, processor: Config, hidden: int) -> None:
        own, text = section(config, "vision_config"), section(config, "text_config")
        heads, head_dim = size(own, "num_attention_heads", 12), size(own, "head_dim", 64)
        require(own, "hidden_activation", "gelu_pytorch_tanh")
        require(own, "num_key_value_heads", heads)
        if head_dim % 4:
            raise StartupError("head_dim in vision_config is not a multiple of 4.")
        layers, width = size(own, "num_hidden_layers", 16), size(own, "hidden_size", 768)
        self.sizes = Sizes(layers, width, heads, head_dim, size(own, "intermediate_size", 3072))
        self.patch, self._pool = size(own, "patch_size", 16), size(own, "pooling_kernel_size", 3)
        self._table_rows = size(own, "position_embedding_size", 10_240)
        self._epsilon, self._hidden = number(own, "rms_norm_eps") or 1e-6, hidden
        self._rope_base = number(section(own, "rope_parameters"), "rope_theta") or 100.0
        self._clips = bool(own.get("use_clipped_linears"))
        self._standardises = bool(own.get("standardize"))
        self._tokens = min(size(processor, "max_soft_tokens", 280), self._table_rows // self._pool)
        self._edges = size(config, "boi_token_id", 255_999), size(config, "eoi_token_id", 258_882)
        # An image's tokens take the per-layer inputs of the padding token.
        self._padding = count(text, "pad_token_id")

    def shapes(self) -> Shapes:
        layers, width, heads, head_dim, inner = self.sizes
        shapes: Shapes = {
            f"{_PATCHES}.weight": (width, 3 * self.patch**2),
            _POSITIONS: (2, self._table_rows, width),
            f"{_PROJECTION}.weight": (self._hidden, width),
        }
        shapes |= dict.fromkeys(("std_bias", "std_scale") if self._standardises else (), (width,))
        linears = {f"self_attn.{name}_proj": (heads * head_dim, width) for name in "qkv"}
        linears |= {"self_attn.o_proj": (width, heads * head_dim), "mlp.down_proj": (width, inner)}
        linears |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, width))
        for at in (f"encoder.layers.{index}" for index in range(layers)):
            shapes |= {f"{at}.{name}_layernorm.weight": (width,) for name in _NORMS}
            shapes |= {f"{at}.self_attn.{name}_norm.weight": (head_dim,) for name in "qk"}
            for name, shape in linears.items():
                shapes[f"{at}.{name}.linear.weight"] = shape
                shapes |= {f"{at}.{name}.{bound}": () for bound in _BOUNDS if self._clips}
        return shapes

    def scaling(self, size: Size, most_tokens: int) -> Scaling:
        most, side = self.largest(most_tokens)[0], self.patch * self._pool
        growth = math.sqrt(most * side**2 / math.prod(size))
        columns, rows = (min(max(math.floor(growth * length / side), 1), most) for length in size)
        return Scaling(((columns * side, rows * side),), BICUBIC, columns * rows)

    def largest(self, most_tokens: int) -> tuple[int, int]:
        tokens = min(most_tokens, self._tokens)
        return tokens, tokens * self._pool**2

    def prompt(self, scaling: Scaling, tokenize: Tokenize) -> tuple[list[int], list[range]]:
        start, end = self._edges
        return [start, *[self._padding] * scaling.tokens, end], [range(1, 1 + scaling.tokens)]

    def encode(self, tower: Tower, pixels: Pixels) -> Encoding:
        (image,), table = pixels, tower.weights[_POSITIONS]
        rows, columns = (length // self.patch for length in image.shape[:2])
        x = 2 * (patches_of(mx.array(image), self.patch).astype(mx.float32) / 255 - 0.5)
        places = (table[0, None, :columns] + table[1, :rows, None]).flatten(0, 1)
        yield (x := tower.linear(_PATCHES, x.astype(tower.dtype)) + places)
        del places
        # The first half of each head turns by the column, and the second by the row.
        pairs = self.sizes.head_dim // 4
        radians = self._rope_base ** -(np.arange(pairs, dtype=np.float32) / pairs)
        across = np.indices((rows, columns), np.float32)[::-1].reshape(2, -1).T
        rotate = tower.rotation(across[:, :, None] * radians)
        for at in (f"encoder.layers.{index}" for index in range(self.sizes.layers)):
            yield (x := x + self._attention(tower, at, x, rotate))
            yield (x := x + self._mlp(tower, at, x))
        # In float32, since the scaled means can overflow float16.
        blocks = patches_of(x.astype(mx.float32).reshape(rows, columns, -1), self._pool)
        x = blocks.reshape(len(blocks), self._pool**2, -1).mean(1) * self.sizes.hidden**0.5
        if self._standardises:
            x = (x - tower.weights["std_bias"]) * tower.weights["std_scale"]
        return tower.linear(_PROJECTION, self._norm(tower, None, x).astype(tower.dtype))

    def _attention(self, tower: Tower, at: str, x: mx.array, rotate: Rotation) -> mx.array:
        x, shape = self._norm(tower, f"{at}.input_layernorm", x), (len(x), self.sizes.heads, -1)

        def by_head(name: str) -> mx.array:
            y = self._linear(tower, f"{at}.self_attn.{name}_proj", x).reshape(shape)
            if name == "v":
                return self._norm(tower, None, y)
            y = self._norm(tower, f"{at}.self_attn.{name}_norm", y)
            return rotate(y.reshape(*shape[:2], 2, 2, -1)).reshape(shape)

        mixed = tower.attend(by_head("q"), by_head("k"), by_head("v"), 1.0)
        y = self._linear(tower, f"{at}.self_attn.o_proj", mixed)
        return self._norm(tower, f"{at}.post_attention_layernorm", y)

    def _mlp(self, tower: Tower, at: str, x: mx.array) -> mx.array:
        x = self._norm(tower, f"{at}.pre_feedforward_layernorm", x)
        gate, up = (self._linear(tower, f"{at}.mlp.{name}_proj", x) for name in ("gate", "up"))
        y = self._linear(tower, f"{at}.mlp.down_proj", tower.gelu(gate) * up)
        return self._norm(tower, f"{at}.post_feedforward_layernorm", y)

    def _norm(self, tower: Tower, name: str | None, x: mx.array) -> mx.array:
        return mx.fast.rms_norm(x, tower.weights[f"{name}.weight"] if name else None, self._epsilon)

    def _linear(self, tower: Tower, name: str, x: mx.array) -> mx.array:
        if not self._clips:
            return tower.linear(f"{name}.linear", x)
        bounds = [tower.weights[f"{name}.{bound}"] for bound in _BOUNDS]
        return mx.clip(tower.linear(f"{name}.linear", mx.clip(x, *bounds[:2])), *bounds[2:])
