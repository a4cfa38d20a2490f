"""Qwen3.5's encoder: a whole image at about its own size, with a token for each 2 by 2 patches."""

import math

import mlx.core as mx
import numpy as np

from pagefit.core.images import Pixels, Scaling, Size
from pagefit.errors import StartupError
from pagefit.models.loading.values import Config, require, section, size
from pagefit.models.vision.encoder import (
    BICUBIC,
    Colours,
    Encoder,
    Encoding,
    Shapes,
    Tokenize,
    affine,
    channels_last,
)
from pagefit.models.vision.tower import Rotation, Sizes, Tower, exact_gelu, patches_of

_EPSILON, _ROPE_BASE = 1e-6, 10_000.0
_TOKEN_IDS = {
    "vision_start_token_id": 248_053,
    "image_token_id": 248_056,
    "vision_end_token_id": 248_054,
}


class Qwen35(Encoder):
    prefixes = "visual.", "vision_tower.", "language_model.visual."
    has_3d_positions = True

    def __init__(self, config: Config, processor: Config, hidden: int) -> None:
        own = section(config, "vision_config")
        require(own, "hidden_act", "gelu_pytorch_tanh")
        require(own, "deepstack_visual_indexes", [])
        width, heads = size(own, "hidden_size", 1152), size(own, "num_heads", 16)
        layers, inner = size(own, "depth", 27), size(own, "intermediate_size", 4304)
        self.sizes = Sizes(layers, width, heads, width // heads, inner)
        self.patch, self._merge = size(own, "patch_size", 16), size(own, "spatial_merge_size", 2)
        self._table_side = math.isqrt(size(own, "num_position_embeddings", 2304))
        if width % (4 * heads):
            raise StartupError("the sizes in vision_config do not divide one another.")
        self._hidden, self._colours = hidden, Colours(processor)
        self._ids = [size(config, key, usual) for key, usual in _TOKEN_IDS.items()]
        self._token_side = self.patch * self._merge
        areas = section(processor, "size")  # whose keys say edges
        self._least_area = size(processor, "min_pixels", size(areas, "shortest_edge", 1 << 16))
        self._most_area = size(processor, "max_pixels", size(areas, "longest_edge", 1 << 24))

    def shapes(self) -> Shapes:
        layers, width, _, _, inner = self.sizes
        merged = width * self._merge**2
        shapes = affine("patch_embed.proj", width, 3 * self.patch**2) | affine("merger.norm", width)
        shapes |= affine("merger.linear_fc1", merged, merged)
        shapes |= affine("merger.linear_fc2", self._hidden, merged)
        shapes["pos_embed.weight"] = self._table_side**2, width
        for at in (f"blocks.{index}" for index in range(layers)):
            shapes |= affine(f"{at}.norm1", width) | affine(f"{at}.attn.qkv", 3 * width, width)
            shapes |= affine(f"{at}.norm2", width) | affine(f"{at}.attn.proj", width, width)
            shapes |= affine(f"{at}.mlp.linear_fc1", inner, width)
            shapes |= affine(f"{at}.mlp.linear_fc2", width, inner)
        return shapes

    def adapt(self, name: str, weight: mx.array) -> mx.array:
        """An image is a video of equal frames, so the frames' weights are added up."""
        if weight.ndim != 5:
            return weight
        return channels_last(weight).astype(mx.float32).sum(1).flatten(1)

    def scaling(self, size: Size, most_tokens: int) -> Scaling:
        side, area = self._token_side, math.prod(size)
        most = self.largest(most_tokens)[0]
        least_area = min(self._least_area, most * side**2)
        counts = [round(length / side) for length in size]
        if math.prod(counts) * side**2 < least_area:
            counts = [math.ceil(length * math.sqrt(least_area / area) / side) for length in size]
        if math.prod(counts) > most:
            shrink = math.sqrt(area / (most * side**2))
            counts = [min(max(math.floor(length / shrink / side), 1), most) for length in size]
        columns, rows = counts
        return Scaling(((columns * side, rows * side),), BICUBIC, columns * rows)

    def largest(self, most_tokens: int) -> tuple[int, int]:
        tokens = max(min(most_tokens, self._most_area // self._token_side**2), 1)
        return tokens, tokens * self._merge**2

    def prompt(self, scaling: Scaling, tokenize: Tokenize) -> tuple[list[int], list[range]]:
        start, pad, end = self._ids
        return [start, *[pad] * scaling.tokens, end], [range(1, 1 + scaling.tokens)]

    def columns(self, scaling: Scaling) -> int:
        return scaling.steps[-1][0] // self._token_side

    def encode(self, tower: Tower, pixels: Pixels) -> Encoding:
        (image,), merge = pixels, self._merge
        rows, columns = (length // self.patch for length in image.shape[:2])
        patches = patches_of(mx.array(image), self.patch, merge).reshape(-1, 3)
        x = self._colours.normalised(patches, tower.dtype).reshape(rows * columns, -1)
        x = tower.linear("patch_embed.proj", x)
        yield (x := x + patches_of(self._positions(tower, rows, columns), 1, merge))
        places = np.indices((rows, columns)).reshape(2, rows // merge, merge, -1, merge)
        places = places.transpose(1, 3, 2, 4, 0).reshape(-1, 2, 1).astype(np.float32)
        pairs = self.sizes.head_dim // 4  # for the row, and as many for the column
        radians = _ROPE_BASE ** -(np.arange(pairs, dtype=np.float32) / pairs)
        rotate = tower.rotation((places * radians).reshape(len(x), -1))
        for at in (f"blocks.{index}" for index in range(self.sizes.layers)):
            yield (x := x + self._attention(tower, at, x, rotate))
            yield (x := x + self._mlp(tower, at, x))
        x = tower.layer_norm("merger.norm", x, _EPSILON).reshape(len(x) // merge**2, -1)
        return tower.linear("merger.linear_fc2", exact_gelu(tower.linear("merger.linear_fc1", x)))

    def _positions(self, tower: Tower, rows: int, columns: int) -> mx.array:
        """The learnt table, resized bilinearly with its corners aligned."""
        side = self._table_side
        table = tower.weights["pos_embed.weight"].reshape(side, side, -1).astype(mx.float32)

        def resized(x: mx.array, count: int) -> mx.array:
            """Along the first axis, which then becomes the second."""
            distances = np.linspace(0, side - 1, count)[:, None] - np.arange(side)
            shares = mx.array(np.maximum(1 - abs(distances), 0), mx.float32)
            return (shares @ x.flatten(1)).reshape(count, *x.shape[1:]).swapaxes(0, 1)

        # The shorter side first, so that nothing between is much larger than the result.
        if rows <= columns:
            return resized(resized(table, rows), columns).astype(tower.dtype)
        whole = resized(resized(table.swapaxes(0, 1), columns), rows)
        return whole.swapaxes(0, 1).astype(tower.dtype)

    def _attention(self, tower: Tower, at: str, x: mx.array, rotate: Rotation) -> mx.array:
        heads, size = self.sizes.heads, self.sizes.head_dim
        qkv = tower.linear(f"{at}.attn.qkv", tower.layer_norm(f"{at}.norm1", x, _EPSILON))
        qk, v = mx.split(qkv.reshape(len(x), -1, 2, size // 2), [2 * heads], axis=1)
        q, k = mx.split(rotate(qk).flatten(2), 2, axis=1)
        return tower.linear(f"{at}.attn.proj", tower.attend(q, k, v.flatten(2), size**-0.5))

    def _mlp(self, tower: Tower, at: str, x: mx.array) -> mx.array:
        x = tower.linear(f"{at}.mlp.linear_fc1", tower.layer_norm(f"{at}.norm2", x, _EPSILON))
        return tower.linear(f"{at}.mlp.linear_fc2", tower.gelu(x))
