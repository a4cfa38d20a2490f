"""Stream a long context's spilled pages through two prefetch buffers, layer by layer."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pagefit.core.span import PAGE_TOKENS, Indices, Span
from pagefit.kv_cache.prefetch import PrefetchBuffer
from pagefit.offload.entry import Place, stretches
from pagefit.offload.readers import Lanes, Read, Readers, spill_fault

_TASK_BYTES = 12 << 20  # with smaller ones, the readers mostly wait for the GIL


@dataclass(frozen=True)
class History:
    """One cache group's pages that come before those in a sequence's page table."""

    first: int  # the index in the sequence of the first that the step can see
    resident: Indices  # the earliest, which are still cached in the pool
    spilled: Sequence[Place]  # the rest, on disk


@dataclass(frozen=True)
class Prefetcher:
    """Double buffering: while the device reads one prefetch buffer, threads fill the other."""

    buffers: Sequence[PrefetchBuffer]
    lanes: Lanes
    readers: Readers
    folder: Path

    @property
    def pages(self) -> int:
        return self.buffers[0].pages


class Stream:
    """One step's pass over a sequence's history. Layers must ask in order, and each just once."""

    def __init__(
        self, prefetcher: Prefetcher, histories: Mapping[int, History], *, uses_logits: bool
    ) -> None:
        """From the last layer with a cache on, only the logits depend on the history.

        So in mid-prompt those layers do not read it.
        """
        self.read_bytes = 0
        self._prefetcher = prefetcher
        groups = prefetcher.lanes.groups
        last = max(layer for group in groups for layer in group.layers)
        self._layers = {
            layer: (history, group, groups[group].layers.index(source))
            for group, history in histories.items()
            for layer, source in groups[group].sources.items()
            if uses_logits or layer < last
        }
        self._unread = (
            (index, history.spilled[at : at + prefetcher.pages])
            for _, (history, _, index) in sorted(self._layers.items())
            for at in range(0, len(history.spilled), prefetcher.pages)
        )
        self._reading: deque[tuple[PrefetchBuffer, int, list[Future[None]]]] = deque()
        for buffer in prefetcher.buffers:
            self._read_ahead(buffer)

    def __contains__(self, layer: int) -> bool:
        return layer in self._layers

    def pieces(self, layer: int, latest: Span) -> Iterator[tuple[Any, Span]]:
        """Yield all keys before `latest`, a buffer at a time, with `latest`'s queries."""
        prefetcher, (history, group, _) = self._prefetcher, self._layers[layer]
        pool = prefetcher.lanes.pools[prefetcher.lanes.groups[group].sources[layer]]

        def span(first: int, pages: Indices) -> Span:
            start, end = first * PAGE_TOKENS, (first + len(pages)) * PAGE_TOKENS
            return replace(latest, key_start=start, key_end=end, pages=pages)

        for at in range(0, len(history.resident), prefetcher.pages):
            pages = history.resident[at : at + prefetcher.pages]
            yield pool, span(history.first + at, pages)
        for at in range(0, len(history.spilled), prefetcher.pages):
            buffer, count, futures = self._reading[0]
            try:
                for future in futures:
                    future.result()
            except OSError as error:
                raise spill_fault("read from", prefetcher.folder, error) from error
            first = history.first + len(history.resident) + at
            yield buffer.kv[group], span(first, np.arange(count, dtype=np.int32))
            self._read_ahead(self._reading.popleft()[0])

    def close(self) -> None:
        """Wait for reads that a failed step left running, since they still own their buffers."""
        wait([future for _, _, futures in self._reading for future in futures])

    def _read_ahead(self, buffer: PrefetchBuffer) -> None:
        layer_index, places = next(self._unread, (0, ()))
        reads = []
        for entry, index, which in stretches(places):
            for own, memory in enumerate(buffer.lanes):
                lane, flush = layer_index * len(buffer.lanes) + own, partial(buffer.flush, own)
                start, end = (page * entry.page_bytes(lane) for page in (which.start, which.stop))
                reads.append(Read(entry, lane, index, memory[start:end], start, flush))
                self.read_bytes += end - start
        if reads:
            futures = self._prefetcher.readers.read(reads, _TASK_BYTES)
            self._reading.append((buffer, len(places), futures))
