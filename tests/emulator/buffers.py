"""The memory that a kernel is given in place of Metal buffers."""

import ctypes
import weakref

import mlx.core as mx
import numpy as np
from numpy.lib.array_utils import byte_bounds

from . import native


def host_view(array: mx.array) -> np.ndarray:
    """The array's own memory, writable. NumPy has no bfloat16, so that comes as uint16 bits."""
    return np.asarray(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array)


class Buffer:
    """The bytes of `view`, from its first element to its last, where a kernel can reach them.

    MLX's allocations have no guards, so the kernel works on a copy that has. A view of more
    than `sparse_bytes` is used where it lies.
    """

    def __init__(self, name: str, view: np.ndarray, sparse_bytes: int) -> None:
        self.name = name
        self._view = view  # Keeps the memory alive.
        low, high = byte_bounds(view) if view.size else (view.ctypes.data,) * 2
        self.size_bytes = high - low
        self._start = low
        if self.size_bytes <= sparse_bytes:
            self._start = native.map_guarded(self.size_bytes)
            weakref.finalize(self, native.unmap_guarded, self._start, self.size_bytes)
        self.address = self._start + view.ctypes.data - low
        copied_bytes = 0 if self._start == low else self.size_bytes
        self.original = _bytes_at(low, copied_bytes)
        self.copy = _bytes_at(self._start, copied_bytes)
        self.copy[:] = self.original

    def distance_to(self, address: int) -> int:
        return max(self._start - address, address - (self._start + self.size_bytes - 1), 0)


def write_back(buffers: list[Buffer]) -> None:
    """Carry the kernel's writes over to the arrays themselves."""
    # Views may overlap, so all changes are found before any is made, and only they are copied.
    changes = [buffer.copy != buffer.original for buffer in buffers]
    for buffer, changed in zip(buffers, changes, strict=True):
        if changed.any():
            np.copyto(buffer.original, buffer.copy, where=changed)


def _bytes_at(address: int, count: int) -> np.ndarray:
    return np.frombuffer((ctypes.c_uint8 * count).from_address(address), np.uint8)
