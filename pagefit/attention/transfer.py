"""Whole pages between a pool and bytes that any thread of the host can read or fill."""

import ctypes
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from pagefit.attention.kernels import Kernel
from pagefit.attention.policy import Gpu

_MOVE = Kernel("move", "move_pages", ("pool", "order"))
_THREADS, _BYTES_PER_THREAD = 256, 64


class Move(NamedTuple):
    array: mx.array  # contiguous, with the page on axis 0
    pages: Sequence[int]
    offset: int  # in the buffer, where the pages lie one after another


class HostBuffer:
    """For the CPU and Metal, where the host can reach an array as it lies.

    Only `bytes` is for other threads. Both copies wait for the device before and after.
    """

    def __init__(self, size_bytes: int) -> None:
        rows = mx.zeros((-(-size_bytes // 4096), 4096), mx.uint8)  # so the allocator counts it
        self.bytes = np.asarray(rows).reshape(-1)[:size_bytes].data

    def fill(self, moves: Iterable[Move]) -> None:
        mx.synchronize()
        for move in moves:
            pool, own = self._views(move)
            np.take(pool, move.pages, axis=0, out=own, mode="clip")  # "raise" would buffer

    def deliver(self, moves: Iterable[Move]) -> None:
        mx.synchronize()
        for move in moves:
            pool, own = self._views(move)
            pool[move.pages] = own

    def _views(self, move: Move) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        pool = np.asarray(_as_bytes(move.array))
        own = np.frombuffer(self.bytes, np.uint8, len(move.pages) * pool.shape[1], move.offset)
        return pool, own.reshape(len(move.pages), -1)


class CudaHostBuffer(HostBuffer):
    """Page-locked memory, which a kernel reaches over the bus.

    MLX has none. What it makes on the host is managed memory, which moves a page fault at a time.
    """

    def __init__(self, size_bytes: int) -> None:
        mx.eval(mx.zeros(64))  # which gives this thread MLX's context
        driver, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        if status := driver.cuMemAllocHost_v2(ctypes.byref(pointer), ctypes.c_size_t(size_bytes)):
            raise MemoryError(f"CUDA cannot lock {size_bytes:,} bytes of memory (error {status}).")
        self._address = pointer.value or 0
        memory = (ctypes.c_uint8 * size_bytes).from_address(self._address)
        weakref.finalize(memory, driver.cuMemFreeHost, pointer).atexit = False
        self.bytes = memoryview(memory).cast("B")

    def fill(self, moves: Iterable[Move]) -> None:
        self._copy(moves, to_host=True)

    def deliver(self, moves: Iterable[Move]) -> None:
        self._copy(moves, to_host=False)

    def _copy(self, moves: Iterable[Move], *, to_host: bool) -> None:
        mx.synchronize()
        receipts = []
        for array, pages, offset in moves:
            pool = _as_bytes(array)
            order = mx.array([self._address + offset, int(to_host), *pages], mx.int64)
            receipts += _MOVE(
                "cuda",
                inputs={"pool": pool, "order": order},
                outputs={"receipt": ((8,), mx.int32)},
                template={},
                threadgroups=(len(pages), -(-pool.shape[1] // (_THREADS * _BYTES_PER_THREAD)), 1),
                threads=_THREADS,
            )
        mx.eval(receipts)


def host_buffer(size_bytes: int, gpu: Gpu | None) -> HostBuffer:
    return (CudaHostBuffer if gpu == "cuda" else HostBuffer)(size_bytes)


def page_bytes(array: mx.array) -> int:
    return array.nbytes // array.shape[0]


def _as_bytes(array: mx.array) -> mx.array:
    """`[pages, page_bytes]`, in the same memory."""
    return array.flatten(1).view(mx.uint8)
