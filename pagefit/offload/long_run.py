"""One sequence that is too long for the pool, from its start to its end.

Its tables hold only its latest pages, in room that is set apart for it. Earlier pages are written
to disk. Those at the very start stay in the pool too, as cached pages, until others need the room.
"""

import time
from collections.abc import Generator, Iterator
from collections.abc import Sequence as Items
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

import numpy as np

from pagefit.core.span import ABSENT, PAGE_TOKENS, pages_for
from pagefit.errors import RequestFault
from pagefit.memory.staging import disk_page_bytes, tail_pages
from pagefit.offload.entry import Entry, Place, Run
from pagefit.offload.readers import spill_fault
from pagefit.offload.store import Store
from pagefit.offload.stream import History
from pagefit.scheduler.checkpoints import Priority, StateCheckpoints
from pagefit.scheduler.pages import CachedPage, PagePool
from pagefit.scheduler.prefix_tree import deepest_start, extend_digests
from pagefit.scheduler.sequence import Chunk, Sequence

T = TypeVar("T")


class LongRun:
    """Moves one long sequence's pages. Its generators yield whenever they wait for the disk."""

    def __init__(
        self, sequence: Sequence, pools: Items[PagePool], store: Store, *, caches: bool
    ) -> None:
        self.sequence = sequence
        self._pools = pools
        self._store = store
        self._caches = caches
        self._specs = [pool.spec for pool in pools]
        self._spilling = [index for index, spec in enumerate(self._specs) if spec.spills]
        self._digests: list[bytes] = []
        self._places: dict[int, dict[int, Place]] = {group: {} for group in self._spilling}
        self._resident: dict[int, list[CachedPage]] = {group: [] for group in self._spilling}
        self._just_written: list[Entry] = []  # by the last spill
        self._spilled = 0  # the depth up to which pages are on disk, and no longer in the tables
        self._checkpoints = StateCheckpoints(sequence)
        self._needs_snapshots = caches and len(self._spilling) < len(self._specs)
        self._snapshot_depth = 0
        self._started_at = pools[0].clock

    def start(self) -> Iterator[None]:
        """Resume from the longest prefix on disk, and check that the disk has room for the rest."""
        sequence = self.sequence
        most = sequence.skippable // PAGE_TOKENS if self._caches else 0
        while not sequence.ended:
            if (yield from self._resume(most)):
                try:
                    return (yield from self._check_room())
                except RequestFault:
                    # A file that is used in part takes all of its room, so try without those.
                    runs = [entry.run for entry in self._entries()]
                    firsts = [r.first for r in runs if r.first + len(r.digests) > self._spilled]
                    if not firsts:
                        raise
                    most = min(firsts)
            self._release()

    def prepare(self, most_tokens: int) -> Generator[None, None, int]:
        """Make room for the next chunk and its guesses, and say how many known tokens it has."""
        sequence = self.sequence
        sequence.loading = False
        while not (sequence.readable(1) or sequence.ended):  # an image is being encoded
            yield
        count = min(sequence.uncomputed, sequence.plan.chunk_tokens, most_tokens)
        if image := sequence.next_image:  # only this one's rows are sure to stay while it waits
            count = min(sequence.readable(count), image.end - sequence.computed)
        if self._needs_snapshots:
            count = self._checkpoints.tokens_to_next(sequence.computed, count)
            if sequence.computed // PAGE_TOKENS in self._checkpoints:
                yield from self._save_snapshot()
        count = sequence.whole_tokens or sequence.unsplit(count)
        pages = pages_for(sequence.computed + count + len(sequence.draft)) - self._spilled
        if pages > tail_pages(sequence.plan.chunk_tokens):
            # The readers are idle during a spill, and a verified file spares later steps its hash.
            self._store.readers.verify(self._just_written)
            yield from self._spill()
        return count

    def histories(self, chunk: Chunk) -> dict[int, History]:
        """What the chunk must stream, by cache group. Valid until a page is next allocated."""
        histories = {}
        for group in self._spilling:
            first = self._specs[group].first_visible_page(chunk.position)
            if first < self._spilled:
                pages = [kept.page for kept in self._still_resident(group)[first:]]
                spilled = [self._places[group][i] for i in range(first + len(pages), self._spilled)]
                histories[group] = History(first, np.array(pages, np.int32), spilled)
        return histories

    def finish(self, *, sound: bool) -> Iterator[None]:
        """Release the sequence's pages. With the prefix cache on, sound ones are written first."""
        try:
            if sound and self._caches and not self.sequence.tainted:
                yield from self._spill()
                yield from self._save_snapshot()
        finally:
            self._store.touch(self._entries())
            self._release()

    def _resume(self, most_depth: int) -> Generator[None, None, bool]:
        """Adopt a prefix from disk. False if a file was damaged; the folder then drops it."""
        sequence, store = self.sequence, self._store
        digests = self._digests_to(most_depth)
        found = [[store.folder.find(g, d) for d in digests] for g in range(len(self._specs))]
        depth = deepest_start(self._specs, len(digests), lambda g, i: found[g][i] is not None)
        if not depth:
            return True
        self._spilled = self._snapshot_depth = depth
        targets: dict[int, dict[int, Place]] = {}
        for index, (spec, table) in enumerate(zip(self._specs, sequence.tables, strict=True)):
            first = spec.first_needed(depth)
            places = {i: place for i in range(first, depth) if (place := found[index][i])}
            if spec.spills:
                self._places[index] = places
                table.adopt(depth, [])
            else:
                table.adopt(first, [ABSENT] * len(places))
                targets[index] = dict(zip(table.fill_holes(), places.values(), strict=True))
        entries = self._entries()
        yield from self._required(store.writer.submit(lambda: store.folder.pin(entries)))
        used = entries | {entry for own in targets.values() for entry, _ in own.values()}
        # Snapshots are not pinned, so they must count as used before anything else is written. The
        # rest wait for `finish`: a touch moves the change time, and steps would hash them anew.
        store.touch(used - entries)
        load = store.loader.load(targets, verify=used)
        try:
            # Reads can check themselves against known block sums, so the pool is refilled while the
            # files are verified. If that fails, `_release` drops the pages again.
            if all(entry.block_sums for entry in entries):
                yield from self._refill_pools()
            while not load.done:
                load.cancelled = sequence.ended
                yield
        finally:
            load.cancelled |= not load.done
        if load.failed or load.cancelled:
            return False
        sequence.computed = depth * PAGE_TOKENS
        yield from self._refill_pools()
        return True

    def _check_room(self) -> Iterator[None]:
        lanes = [self._store.layout.lanes[group] for group in self._spilling]
        page_bytes = sum(disk_page_bytes(sum(own.values()), len(own)) for own in lanes)
        pages = self.sequence.known // PAGE_TOKENS - self._spilled
        check = partial(self._store.folder.check_room, pages * page_bytes)
        yield from self._required(self._store.writer.submit(check))

    def _refill_pools(self) -> Iterator[None]:
        for group in self._spilling:
            yield from self._bring_back(group)

    def _bring_back(self, group: int) -> Iterator[None]:
        """Load the earliest pages into the pool as cached pages, so that steps read less disk."""
        pool, resident, places = self._pools[group], self._resident[group], self._places[group]
        at_once = tail_pages(self.sequence.plan.chunk_tokens)
        while not self.sequence.ended and len(self._still_resident(group)) in places:
            first, room = len(resident), pool.size - pool.used - len(resident) - at_once
            indices = range(first, min(first + min(at_once, room), self._spilled))
            pages = [pool.take() for _ in indices]
            targets = {page: places[index] for page, index in zip(pages, indices, strict=True)}
            load = self._store.loader.load({group: targets}, verify=())
            try:
                while not load.done:
                    yield
                if not load.failed:
                    self._keep(group, first, pages)
            finally:
                load.cancelled = True
                for page in pages:
                    pool.release(page)
            if len(self._still_resident(group)) <= first:
                return

    def _spill(self) -> Iterator[None]:
        """Write all whole pages that the tables hold, and release them."""
        depth = min(self.sequence.computed, len(self.sequence.tokens)) // PAGE_TOKENS
        self._just_written = []
        for group in self._spilling:
            table = self.sequence.tables[group]
            first = max(self._spilled, table.first)
            pages = table.pages[first - table.first : max(depth - table.first, 0)].tolist()
            for written in (yield from self._write(group, first, pages, pin=True)):
                entry = yield from self._required(written)
                self._just_written.append(entry)
                for index in range(len(entry.run.digests)):
                    self._places[group][entry.run.first + index] = entry, index
            self._keep(group, first, pages)
            table.drop_before(depth)
        self._spilled = depth

    def _save_snapshot(self) -> Iterator[None]:
        """Write the states and short windows that a later prompt needs in order to resume here."""
        depth, beyond = divmod(self.sequence.computed, PAGE_TOKENS)
        if beyond or depth <= self._snapshot_depth:
            return
        self._snapshot_depth = depth
        for index, (spec, table) in enumerate(zip(self._specs, self.sequence.tables, strict=True)):
            if not spec.spills:
                first = spec.first_needed(depth)
                yield from self._write(
                    index, first, table.pages[first - depth :].tolist(), pin=False
                )

    def _write(
        self, group: int, first: int, pages: list[int], *, pin: bool
    ) -> Generator[None, None, list[Future[Entry]]]:
        writer, digests = self._store.writer, self._digests_to(first + len(pages))
        futures: list[Future[Entry]] = []
        while pages:
            while not (room := writer.room(group)):
                yield
            run = Run(group, first, tuple(digests[first : first + room]))
            futures.append(writer.write(run, pages[:room], time.time_ns(), pin=pin))
            first, pages = first + room, pages[room:]
        return futures

    def _keep(self, group: int, first: int, pages: list[int]) -> None:
        """Cache pages as if released when the run began, so that the deepest are evicted first."""
        pool = self._pools[group]
        if len(self._still_resident(group)) == first:
            priority = self._started_at + Priority.PROMPT - pool.clock
            self._resident[group] += [
                pool.keep(p, i + 1, priority) for i, p in enumerate(pages, first)
            ]

    def _still_resident(self, group: int) -> list[CachedPage]:
        resident = self._resident[group]
        gap = next((i for i, kept in enumerate(resident) if kept.page == ABSENT), len(resident))
        self._forget_from(group, gap)
        return resident

    def _forget_from(self, group: int, index: int) -> None:
        for kept in self._resident[group][index:]:
            self._pools[group].forget(kept)
        del self._resident[group][index:]

    def _release(self) -> None:
        for group in self._spilling:
            self._forget_from(group, 0)
            self._places[group] = {}
        self.sequence.rewind()
        self._spilled = self._snapshot_depth = 0
        self._store.writer.submit(partial(self._store.folder.unpin, discard=not self._caches))

    def _entries(self) -> set[Entry]:
        return {entry for places in self._places.values() for entry, _ in places.values()}

    def _digests_to(self, depth: int) -> list[bytes]:
        extend_digests(self._digests, self.sequence, depth)
        return self._digests[:depth]

    def _required(self, future: Future[T]) -> Generator[None, None, T]:
        while not future.done():
            yield
        try:
            return future.result()
        except OSError as error:
            raise spill_fault("written to", self._store.folder.path, error) from error
