"""The arithmetic of a vision transformer, in MLX operations, and the most that it allocates."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from pagefit.attention.workspace import has_fused_mlx_kernel
from pagefit.config.sizes import MIB
from pagefit.core.target import Target
from pagefit.device.pacing import evaluate_now
from pagefit.ops.cpu import checks, encoder, rows
from pagefit.ops.cuda import rows as cuda_rows
from pagefit.ops.cuda.checks import check_rows
from pagefit.ops.cuda.matmul import activation_constants

# Where attention is composed of MLX operations, it takes as many queries at a time as have scores
# of this size. The scores exist before and after the softmax, and the scaled queries beside them.
_SCORES_BYTES, _SCORE_ARRAYS = 16 * MIB, 3
# MLX frees an intermediate array only after a whole batch of work, so all of a block's count.
_ATTENTION_ARRAYS, _MLP_HIDDEN_ARRAYS, _MLP_INNER_ARRAYS = 32, 8, 7
_LIBRARY_BYTES = 32 * MIB  # a matmul's or cuDNN's own workspace

Rotation = Callable[[mx.array], mx.array]


class Sizes(NamedTuple):
    layers: int
    hidden: int
    heads: int
    head_dim: int
    intermediate: int

    def scratch_bytes(self, patches: int, target: Target) -> int:
        """The most that one block allocates, its input included. It is linear in the patches."""
        attention = _ATTENTION_ARRAYS * max(self.hidden, self.heads * self.head_dim)
        mlp = _MLP_HIDDEN_ARRAYS * self.hidden + _MLP_INNER_ARRAYS * self.intermediate
        scores = _SCORE_ARRAYS * min(_SCORES_BYTES, 4 * self.heads * patches**2)
        library = _LIBRARY_BYTES if target.gpu else 0
        return patches * max(attention, mlp) * target.itemsize + scores + library


class Tower:
    """An encoder's weights, by name, and the operations on them."""

    def __init__(self, weights: Mapping[str, mx.array], dtype: mx.Dtype, target: Target) -> None:
        self.weights, self.dtype, self._target = weights, dtype, target
        self._is_native = not (target.gpu or checks.checked_obstacle(dtype))
        suits_cuda = target.gpu == "cuda" and dtype.size == 2
        self._has_cuda_rows = suits_cuda and not check_rows(dtype).failure

    def array(self, values: np.ndarray) -> mx.array:
        return mx.array(values.astype(np.float32, copy=False)).astype(self.dtype)

    def linear(self, name: str, x: mx.array) -> mx.array:
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        return x @ weight.T if bias is None else mx.addmm(bias, x, weight.T)

    def layer_norm(self, name: str, x: mx.array, epsilon: float) -> mx.array:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return mx.fast.layer_norm(x, weight, bias, epsilon)

    def gelu(self, x: mx.array) -> mx.array:
        """The tanh approximation. MLX's own would make the first image wait for a compiler."""
        if self._has_cuda_rows:
            operands = cuda_rows.Operation.ACTIVATE, x.reshape(1, -1), mx.ones((1, 1), x.dtype)
            flat: mx.array = cuda_rows.elementwise(
                *operands, constants=activation_constants("gelu")
            )
            return flat.reshape(x.shape)
        ones = mx.ones((len(x), 1))
        y: mx.array = rows.activate(x, ones, "gelu") if self._is_native else nn.gelu_approx(x)
        return y

    def rotation(self, angles: np.ndarray) -> Rotation:
        """RoPE for `[patches, heads, ..., 2, pairs]`, by angles of `[patches, ..., pairs]`."""
        by_half = angles[:, None, ..., None, :]
        cosines, sines = self.array(np.cos(by_half)), self.array(np.sin(by_half))
        signed = mx.concatenate([-sines, sines], axis=-2)
        return lambda halves: halves * cosines + halves[..., ::-1, :] * signed

    def attend(self, q: mx.array, k: mx.array, v: mx.array, scale: float) -> mx.array:
        """Every patch attends to all. `[patches, heads, size]` becomes `[patches, width]`."""
        patches, heads, size = q.shape
        if self._is_native and encoder.can_attend(patches):
            return encoder.attend(q * (scale * size**0.5), k, v)
        q, k, v = (x.swapaxes(0, 1)[None] for x in (q, k, v))
        if has_fused_mlx_kernel(self._target, size):
            whole = mx.fast.scaled_dot_product_attention(q, k, v, scale=scale)
        else:
            k, v = evaluate_now((mx.contiguous(k), mx.contiguous(v)))
            at_once = max(_SCORES_BYTES // (4 * heads * patches), 1)
            tiles = (q[:, :, first : first + at_once] for first in range(0, patches, at_once))
            each = (mx.fast.scaled_dot_product_attention(own, k, v, scale=scale) for own in tiles)
            whole = mx.concatenate(list(map(evaluate_now, each)), axis=2)
        return whole.squeeze(0).swapaxes(0, 1).reshape(patches, -1)


def exact_gelu(x: mx.array) -> mx.array:
    """In plain operations, which need no compiler."""
    return x * (1 + mx.erf(x * 0.5**0.5)) * 0.5


def patches_of(pixels: mx.array, side: int, block: int = 1) -> mx.array:
    """`[height, width, channels]` as a row for each square of `side`, in reading order.

    With `block`, the squares of each `block` by `block` of them come together.
    """
    height, width, channels = pixels.shape
    cut = pixels.reshape(height // side // block, block, side, -1, block, side, channels)
    return cut.transpose(0, 3, 1, 4, 2, 5, 6).reshape(height * width // side**2, -1)
