"""The layers of a BERT encoder in MLX operations, which run anywhere and are the reference."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from numpy.typing import NDArray

# Attention takes this many queries at a time. Short sequences share a call, under a mask.
_TILE_TOKENS = 512
# MLX frees an intermediate array only after a whole batch of work, so all of a layer's count.
_HIDDEN_ARRAYS, _INTERMEDIATE_ARRAYS, _SCORE_ARRAYS = 20, 7, 3


class Sizes(NamedTuple):
    """What the arithmetic of a layer depends on."""

    hidden: int
    heads: int
    intermediate: int
    epsilon: float


class Affine(NamedTuple):
    """A linear layer, whose weight is `[outputs, inputs]`, or a layer norm."""

    weight: mx.array
    bias: mx.array


class LayerWeights(NamedTuple):
    qkv: Affine
    out: Affine
    up: Affine
    down: Affine
    attention_norm: Affine
    output_norm: Affine


class PortableLayers:
    """An encoder's layers, which are added one at a time as their weights are read."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._layers: list[LayerWeights] = []

    @staticmethod
    def scratch_bytes(sizes: Sizes, tokens: int, longest: int) -> int:
        """For a step of `tokens`, in which no sequence has more than `longest`."""
        rows = _HIDDEN_ARRAYS * sizes.hidden + _INTERMEDIATE_ARRAYS * sizes.intermediate
        scores = sizes.heads * _TILE_TOKENS * (tokens + longest * (longest > _TILE_TOKENS))
        return 4 * (tokens * rows + _SCORE_ARRAYS * scores)

    def add(self, weights: LayerWeights) -> None:
        mx.eval(weights)
        self._layers.append(weights)

    def __call__(self, x: mx.array, ends: Sequence[int]) -> NDArray[np.float32]:
        """`x` is `[tokens, hidden]`, and `ends` has the row after each sequence's last."""
        epsilon = self._sizes.epsilon
        sequences = mx.array(np.repeat(np.arange(len(ends)), np.diff([0, *ends])), mx.int32)
        for layer in self._layers:
            mixed = self._attend(_linear(layer.qkv, x), ends, sequences)
            x = mx.fast.layer_norm(x + _linear(layer.out, mixed), *layer.attention_norm, epsilon)
            inner = nn.gelu(_linear(layer.up, x))
            x = mx.fast.layer_norm(x + _linear(layer.down, inner), *layer.output_norm, epsilon)
            del mixed, inner
            mx.eval(x)
            mx.synchronize()
        return np.asarray(x.astype(mx.float32))

    def rest(self) -> None:
        """Nothing is kept between steps."""

    def _attend(self, qkv: mx.array, ends: Sequence[int], sequences: mx.array) -> mx.array:
        heads, size = self._sizes.heads, self._sizes.hidden // self._sizes.heads
        q, k, v = qkv.reshape(1, -1, 3, heads, size).transpose(2, 0, 3, 1, 4)
        parts = []
        for start, end in _groups(ends):
            keys, values, own = k[:, :, start:end], v[:, :, start:end], sequences[start:end]
            is_long = end - start > _TILE_TOKENS  # and so a single sequence
            for first in range(start, end, _TILE_TOKENS):
                queries = q[:, :, first : min(first + _TILE_TOKENS, end)]
                mask = None if is_long else own[:, None] == own
                parts.append(
                    mx.fast.scaled_dot_product_attention(
                        queries, keys, values, scale=size**-0.5, mask=mask
                    )
                )
                if is_long:  # or the scores of all its tiles could exist at once
                    mx.eval(parts[-1])
                    mx.synchronize()
        return mx.concatenate(parts, axis=2).squeeze(0).transpose(1, 0, 2).reshape(len(qkv), -1)


def _linear(layer: Affine, x: mx.array) -> mx.array:
    return mx.addmm(layer.bias, x, layer.weight.T)


def _groups(ends: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The rows of consecutive sequences that fit one tile together, or of one that does not."""
    first = 0
    for start, end in pairwise([0, *ends]):
        if end - first > _TILE_TOKENS and start > first:
            yield first, start
            first = start
    yield first, ends[-1]
