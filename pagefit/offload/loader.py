"""Load pages from the spill folder into the pools between steps, through one staging buffer."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import takewhile
from operator import attrgetter

from pagefit.kv_cache.transfer import HostBuffer, Move
from pagefit.offload.entry import Entry, Place, stretches
from pagefit.offload.readers import READERS, Lanes, Read, Readers

_TASK_BYTES = 3 << 20  # so that several readers share the filling of the staging buffer

Targets = Mapping[int, Place]
"""Maps a pool's pages to their sources on disk. List them in disk order, so that reads coalesce."""


@dataclass(eq=False)
class Load:
    """A request to load pages from disk, and its status."""

    by_group: Mapping[int, Targets]
    entries: frozenset[Entry]  # files whose checksums are verified before any page is read
    done: bool = False
    failed: bool = False
    cancelled: bool = False  # its pages may have been reallocated, so nothing more is delivered


class Loader:
    """Runs each load as a generator that `poll` advances, so no step waits for the disk."""

    def __init__(self, lanes: Lanes, readers: Readers, buffer: HostBuffer) -> None:
        self._lanes = lanes
        self._readers = readers
        self._buffer = buffer
        self._work_of: dict[Load, Iterator[None]] = {}
        self._is_buffer_taken = False

    @property
    def busy(self) -> bool:
        return bool(self._work_of)

    def load(self, by_group: Mapping[int, Targets], verify: Iterable[Entry]) -> Load:
        """Queue a load, which first verifies the checksums of the entries in `verify`."""
        load = Load(by_group, frozenset(verify))
        self._work_of[load] = self._work(load)
        return load

    def poll(self) -> None:
        """Copy finished reads into the pools, and start the next ones."""
        for load, work in list(self._work_of.items()):
            next(work, None)
            if load.done:
                del self._work_of[load]

    def _work(self, load: Load) -> Iterator[None]:
        """Verify the files, then read and deliver the pages, yielding whenever it has to wait."""
        if (yield from self._verify(load)):
            while self._is_buffer_taken:
                yield
            self._is_buffer_taken = True
            for batch in self._batches(load):
                futures = self._readers.read([read for read, _, _ in batch], _TASK_BYTES)
                if not (yield from _finish(load, futures)):
                    break
                if not self._deliver(batch):
                    load.failed = True
                    break
            self._is_buffer_taken = False
        load.done = True

    def _deliver(self, batch: list[tuple[Read, list[int], int]]) -> bool:
        """Copy what was read into the pools. False if one has failed to grow that far."""
        moves = [
            Move(self._lanes.arrays(read.entry.run.group)[read.lane], pages, offset)
            for read, pages, offset in batch
        ]
        if fit := all(max(move.pages) < len(move.array) for move in moves):
            self._buffer.deliver(moves)
        return fit

    def _verify(self, load: Load) -> Generator[None, None, bool]:
        """Verify the load's checksums, and return whether it should continue.

        It uses all reader threads but one, so that a long history cannot block other reads. The
        earliest pages come first, since they are the first to be read.
        """
        entries, chains = sorted(load.entries, key=attrgetter("run.first")), READERS - 1

        def wanted(own: list[Entry]) -> Iterator[Entry]:
            return takewhile(lambda _: not load.cancelled, own)

        futures = [self._readers.verify(wanted(entries[at::chains])) for at in range(chains)]
        return (yield from _finish(load, futures))

    def _batches(self, load: Load) -> Iterator[list[tuple[Read, list[int], int]]]:
        """Yield batches of (read, pool pages, buffer offset) that each fit the staging buffer."""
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
    """Yield until the futures are done, and return whether the load should continue.

    A running read is awaited even after a cancellation, since it is still writing to the buffer.
    """
    while not all(future.done() for future in futures):
        for future in futures if load.cancelled else ():
            future.cancel()
        yield
    load.failed = any(future.cancelled() or future.exception() for future in futures)
    return not (load.failed or load.cancelled)
