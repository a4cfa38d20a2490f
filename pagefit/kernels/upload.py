"""Copy a step's small arrays between the host and the device.

On CUDA, creating or reading an array on the host costs hundreds of microseconds, and MLX's buffer
cache then reuses its managed memory, which slows the kernels that receive it. So the engine's
thread copies through rings of pinned (page-locked) staging buffers. On other devices and threads
these are plain conversions.
"""

import threading
from collections import deque
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from pagefit.device.cuda_driver import PinnedMemory
from pagefit.kernels import Kernel

_POST = Kernel("post", "post_words", ("box", "outgoing"))
_BUFFER_WORDS, _HEADER_WORDS, _THREADS = 1 << 15, 2, 256
# Enough for several steps, so that a buffer's last copy has finished by the time it is reused.
_UP_BUFFERS, _DOWN_BUFFERS = 48, 4

_local = threading.local()


class _StagingBuffer:
    """A slice of pinned memory: a header of word count and direction, then the int32 payload."""

    def __init__(self, memory: PinnedMemory, index: int) -> None:
        offset = 4 * _BUFFER_WORDS * index
        self._words = np.frombuffer(memory.bytes, np.int32, _BUFFER_WORDS, offset)
        self._address = mx.array([memory.address + offset], mx.int64)
        self._unused = mx.array([0], mx.int32)
        self._last = self._unused

    def post(self, words: NDArray[np.int32] | mx.array) -> mx.array:
        """Queue a copy through this buffer, once its previous copy has finished.

        A NumPy array is uploaded into the returned array. An MLX array is downloaded into
        `contents`, which is valid once the returned array has been evaluated.
        """
        mx.eval(self._last)
        if is_outgoing := isinstance(words, mx.array):
            outgoing = words
        else:
            outgoing, self.contents(words.size)[:] = self._unused, words
        self._words[:_HEADER_WORDS] = words.size, is_outgoing
        (self._last,) = _POST(
            "cuda",
            inputs={"box": self._address, "outgoing": outgoing},
            outputs={"incoming": ((words.size,), mx.int32)},
            template={},
            threadgroups=(-(-words.size // _THREADS), 1, 1),
            threads=_THREADS,
        )
        return self._last

    def launch(self) -> None:
        """Start the latest copy, unless work that needs it has already done so."""
        mx.async_eval(self._last)

    def contents(self, count: int) -> NDArray[np.int32]:
        return self._words[_HEADER_WORDS : _HEADER_WORDS + count]


def allocate_pinned_buffers() -> None:
    """Give this thread its staging buffers. It must then not call `upload` inside `mx.compile`."""
    memory = PinnedMemory(4 * _BUFFER_WORDS * (_UP_BUFFERS + _DOWN_BUFFERS))
    buffers = [_StagingBuffer(memory, index) for index in range(_UP_BUFFERS + _DOWN_BUFFERS)]
    _local.up, _local.down = deque(buffers[:_UP_BUFFERS]), deque(buffers[_UP_BUFFERS:])


def free_pinned_buffers() -> None:
    vars(_local).clear()


def upload(values: NDArray[Any]) -> mx.array:
    """Copy a NumPy array to the device, through a staging buffer if there is one that fits."""
    if not (buffer := _next_buffer("up", values.nbytes)):
        return mx.array(values)
    # Start any upload that is still pending half a ring later. MLX is lazy, so one that nothing
    # reads would otherwise start when its buffer is reused, and that wait would drain the device.
    _local.up[_UP_BUFFERS // 2].launch()
    words = buffer.post(np.ascontiguousarray(values).reshape(-1).view(np.int32))
    return words.view(getattr(mx, values.dtype.name)).reshape(values.shape)


class Download:
    """An asynchronous copy of a contiguous int32 array to the host.

    Launch `work`, then call `read` within a step or two, before the staging buffer is reused.
    """

    def __init__(self, array: mx.array) -> None:
        self._buffer = _next_buffer("down", array.nbytes)
        # On CUDA a host read migrates the array, so the host reads a copy that no later step uses.
        self.work = self._buffer.post(array) if self._buffer else array + 0

    def read(self) -> list[int]:
        mx.eval(self.work)
        values = self._buffer.contents(self.work.size) if self._buffer else np.array(self.work)
        numbers: list[int] = values.tolist()
        return numbers


def _next_buffer(direction: str, size_bytes: int) -> _StagingBuffer | None:
    """Take the next buffer of this thread's ring, or None if it has none for this size."""
    ring: deque[_StagingBuffer] | None = getattr(_local, direction, None)
    if not ring or size_bytes % 4 or not 0 < size_bytes // 4 <= _BUFFER_WORDS - _HEADER_WORDS:
        return None
    ring.rotate()
    return ring[0]
