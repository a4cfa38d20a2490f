"""Spilled pages on their way through a fixed window, layer by layer."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pagefit.attention.plan import PAGE_TOKENS, Indices, Span
from pagefit.attention.pool import PagedKV
from pagefit.attention.streamed import Piece
from pagefit.attention.transfer import HostBuffer, Move, page_bytes
from pagefit.engine.disk.entry import Place, stretches
from pagefit.engine.disk.staging import Lanes, Read, Readers, spill_fault


@dataclass(frozen=True)
class History:
    """One layer group's pages before those in a sequence's table, from the first that it sees."""

    first: int
    resident: Indices  # in the pool
    spilled: Sequence[Place]  # after those


@dataclass(frozen=True)
class Window:
    """While the device works on one buffer's pages, the others are being filled."""

    kv: PagedKV
    buffers: Sequence[HostBuffer]
    lanes: Lanes
    readers: Readers
    folder: Path

    @property
    def pages(self) -> int:
        return self.kv.arrays[0].shape[0]

    def moves(self, count: int) -> list[Move]:
        size = page_bytes(self.kv.arrays[0])
        return [Move(a, range(count), i * self.pages * size) for i, a in enumerate(self.kv.arrays)]


class Stream:
    """One step's pass over a sequence's history. Layers must ask in order, and each just once."""

    def __init__(self, window: Window, histories: Mapping[int, History]) -> None:
        self.read_bytes = 0
        self._window = window
        groups = window.lanes.groups
        self._layers = {
            layer: (history, rank)
            for group, history in histories.items()
            for rank, layer in enumerate(groups[group].layers)
        }
        self._unread = (
            (rank, history.spilled[at : at + window.pages])
            for _, (history, rank) in sorted(self._layers.items())
            for at in range(0, len(history.spilled), window.pages)
        )
        self._reading: deque[tuple[HostBuffer, int, list[Future[None]]]] = deque()
        for buffer in window.buffers:
            self._read_ahead(buffer)

    def __contains__(self, layer: int) -> bool:
        return layer in self._layers

    def pieces(self, layer: int, latest: Span) -> Iterator[Piece]:
        """All keys before `latest`, for its queries."""
        window, (history, _) = self._window, self._layers[layer]

        def span(first: int, pages: Indices) -> Span:
            start, end = first * PAGE_TOKENS, (first + len(pages)) * PAGE_TOKENS
            return replace(latest, key_start=start, key_end=end, pages=pages)

        for at in range(0, len(history.resident), window.pages):
            pages = history.resident[at : at + window.pages]
            yield window.lanes.pools.kv[layer], span(history.first + at, pages)
        for at in range(0, len(history.spilled), window.pages):
            pages = np.arange(self._deliver(), dtype=np.int32)
            yield window.kv, span(history.first + len(history.resident) + at, pages)

    def close(self) -> None:
        """A step that broke off leaves reads that still own their buffers."""
        wait([future for _, _, futures in self._reading for future in futures])

    def _deliver(self) -> int:
        buffer, count, futures = self._reading[0]
        try:
            for future in futures:
                future.result()
        except OSError as error:
            raise spill_fault("read from", self._window.folder, error) from error
        buffer.deliver(self._window.moves(count))
        self._reading.popleft()
        self._read_ahead(buffer)
        return count

    def _read_ahead(self, buffer: HostBuffer) -> None:
        rank, places = next(self._unread, (0, ()))
        moves, reads = self._window.moves(len(places)), []
        for entry, index, which in stretches(places):
            for lane, move in enumerate(moves, rank * len(moves)):
                own, size = buffer.bytes[move.offset :], entry.page_bytes(lane)
                reads.append(Read(entry, lane, index, own[which.start * size : which.stop * size]))
        if reads:
            self.read_bytes += sum(len(read.target) for read in reads)
            self._reading.append((buffer, len(places), self._window.readers.read(reads)))
