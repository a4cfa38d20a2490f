"""From the folder into the pools, a buffer at a time, between steps."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from pagefit.attention.transfer import HostBuffer, Move
from pagefit.engine.disk.entry import Entry, Place, stretches
from pagefit.engine.disk.staging import Lanes, Read, Readers

Targets = Mapping[int, Place]
"""By page of one pool, what it is to hold. Neighbours on disk should be neighbours here."""


@dataclass(eq=False)
class Load:
    by_group: Mapping[int, Targets]
    entries: frozenset[Entry]  # to verify first
    done: bool = False
    failed: bool = False
    cancelled: bool = False  # its pages may be someone else's by now


class Loader:
    def __init__(self, lanes: Lanes, readers: Readers, buffer: HostBuffer) -> None:
        self._lanes = lanes
        self._readers = readers
        self._buffer = buffer
        self._queue: deque[tuple[Load, Iterator[None]]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    def load(self, by_group: Mapping[int, Targets], verify: Iterable[Entry]) -> Load:
        load = Load(by_group, frozenset(verify))
        self._queue.append((load, self._work(load)))
        return load

    def poll(self) -> None:
        """Deliver what has been read, and start the next read."""
        if self._queue:
            load, work = self._queue[0]
            next(work, None)
            if load.done:
                self._queue.popleft()

    def _work(self, load: Load) -> Iterator[None]:
        if (yield from _finish(load, self._readers.verify(load.entries))):
            for batch in self._batches(load):
                if not (yield from _finish(load, self._readers.read([b[0] for b in batch]))):
                    break
                self._buffer.deliver(
                    Move(self._lanes.arrays(read.entry.run.group)[read.lane], pages, offset)
                    for read, pages, offset in batch
                )
        load.done = True

    def _batches(self, load: Load) -> Iterator[list[tuple[Read, list[int], int]]]:
        """Each fills the buffer: reads, with their pages and their places in it."""
        buffer, filled = self._buffer.bytes, 0
        batch: list[tuple[Read, list[int], int]] = []
        for targets in load.by_group.values():
            pages = list(targets)
            for entry, index, which in stretches(list(targets.values())):
                for lane in range(len(entry.lane_starts) - 1):
                    size = entry.page_bytes(lane)
                    for at in range(which.start, which.stop, len(buffer) // size):
                        part = pages[at : min(at + len(buffer) // size, which.stop)]
                        if filled + len(part) * size > len(buffer):
                            yield batch
                            batch, filled = [], 0
                        target = buffer[filled : filled + len(part) * size]
                        read = Read(entry, lane, index + at - which.start, target)
                        batch.append((read, part, filled))
                        filled += len(target)
        yield batch


def _finish(load: Load, futures: list[Future[None]]) -> Generator[None, None, bool]:
    """Whether to go on. A running read is always awaited, since the buffer is its until then."""
    while not all(future.done() for future in futures):
        for future in futures if load.cancelled else ():
            future.cancel()
        yield
    load.failed = any(future.cancelled() or future.exception() for future in futures)
    return not (load.failed or load.cancelled)
