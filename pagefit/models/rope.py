"""Rotary positions for tokens of different sequences packed into one step."""

import mlx.core as mx
import mlx.nn as nn

_MOST_TOKENS_BY_MATRIX = 8


class PackedRope:
    """Wraps one of mlx-lm's RoPE layers. Attention layers with the same settings share it."""

    def __init__(self, stock: nn.Module) -> None:
        self._stock = stock
        self._matrices: tuple[mx.array, mx.array] | None = None  # with the positions they are for

    def __call__(self, x: mx.array, positions: mx.array) -> mx.array:
        """`x` is `[tokens, heads, D]` and `positions` is `[tokens]`."""
        tokens, _, dim = x.shape
        if tokens > _MOST_TOKENS_BY_MATRIX or x.dtype != mx.float32 or mx.is_available(mx.gpu):
            return self._rotate(x, positions)
        # On the CPU, MLX's RoPE is some twenty small operations. As a matrix that all layers
        # share, it is one.
        if self._matrices is None or self._matrices[0] is not positions:
            basis = mx.broadcast_to(mx.eye(dim), (tokens, dim, dim))
            self._matrices = positions, self._rotate(basis, positions)
        return x @ self._matrices[1]

    def _rotate(self, x: mx.array, positions: mx.array) -> mx.array:
        # MLX takes one position per row only when each token is a batch of its own.
        rotated: mx.array = self._stock(mx.expand_dims(x, 2), offset=positions)
        return rotated.squeeze(2)
