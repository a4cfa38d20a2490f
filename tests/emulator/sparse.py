"""MLX arrays of any size that cost only the pages that are touched."""

import math

import mlx.core as mx

from . import native
from .buffers import host_view


def sparse_array(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """Zeros between guard pages. Fill a part with a kernel or through `host_view`.

    Slice it before any MLX operation, which would read all of it. It is never unmapped.
    """
    start = native.map_guarded(math.prod(shape) * dtype.size)
    # MLX will not wrap foreign memory, but a view may lie at any distance from its base.
    base = mx.zeros((2,), dtype)
    distance = (start - host_view(base).ctypes.data) % 2**64 // dtype.size
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    array = mx.as_strided(base, shape, strides, distance)
    mx.eval(array)
    return array
