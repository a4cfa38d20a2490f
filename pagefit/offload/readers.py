"""The threads that read spill files, and how a file's lanes map to the pools' arrays."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from pagefit.core.cache_spec import CacheGroup
from pagefit.errors import RequestFault
from pagefit.kv_cache.pools import Pools
from pagefit.kv_cache.transfer import page_bytes
from pagefit.offload.entry import Damaged, Entry, Layout

READERS = min(max((os.cpu_count() or 1) // 2, 2), 8)
"""One thread cannot copy from the system's file cache as fast as a GPU takes the bytes."""


@dataclass(frozen=True)
class Lanes:
    """The pools' arrays in the order in which files hold them. A lane is one array of one layer."""

    pools: Pools
    groups: tuple[CacheGroup, ...]

    def arrays(self, group: int) -> list[mx.array]:
        """A cache group's arrays. Do not keep them: on the CPU, each step replaces them."""
        return [a for layer in self.groups[group].layers for a in self.pools[layer].arrays]

    def layout(self, identity: str) -> Layout:
        return Layout(
            identity,
            tuple(
                {
                    f"layers.{layer}.{name}": page_bytes(array)
                    for layer in group.layers
                    for name, array in zip(
                        group.spec.array_names, self.pools[layer].arrays, strict=True
                    )
                }
                for group in self.groups
            ),
        )


class Read(NamedTuple):
    """Consecutive pages of one lane of a file, and the memory that they go to."""

    entry: Entry
    lane: int
    first: int  # the index of a page in the entry
    target: memoryview
    offset: int = 0  # where the target starts, in the buffer that `flush` belongs to
    flush: Callable[[int, int], None] | None = None  # takes the offset and size of what was read

    def cut(self, size_bytes: int) -> Iterator["Read"]:
        """The same in parts of `size_bytes`, rounded up to whole pages."""
        page_bytes = self.entry.page_bytes(self.lane)
        step = -(-size_bytes // page_bytes) * page_bytes
        for at in range(0, len(self.target), step):
            first, target = self.first + at // page_bytes, self.target[at : at + step]
            yield self._replace(first=first, target=target, offset=self.offset + at)


class Readers(ThreadPoolExecutor):
    def __init__(self, on_damage: Callable[[Entry, OSError], None]) -> None:
        super().__init__(READERS, "spill-reader")
        self._on_damage = on_damage

    def verify(self, entries: Iterable[Entry]) -> Future[None]:
        """Verify files on one thread. It goes on after a failure, to find every damaged file."""

        def verify() -> None:
            errors = []
            for entry in entries:
                try:
                    self._attempt(entry, entry.verify)
                except OSError as error:
                    errors.append(error)
            if errors:
                raise errors[0]

        return self.submit(verify)

    def read(self, reads: list[Read], task_bytes: int) -> list[Future[None]]:
        """Start the reads, in tasks of about `task_bytes`.

        Every task and every system call contends for the GIL, so the reads of one file share a task
        and an `open` if they fit. Only a read that is longer than a task is cut, since both parts
        must check the block at the cut.
        """
        tasks: list[list[Read]] = []
        left = 0
        for own in _by_file(reads):
            if sum(len(read.target) for read in own) > left:
                left = 0
            for part in (part for read in own for part in read.cut(task_bytes)):
                if left <= 0:
                    tasks.append([])
                    left = task_bytes
                tasks[-1].append(part)
                left -= len(part.target)
        return [self.submit(self._read, task) for task in tasks]

    def _read(self, reads: list[Read]) -> None:
        for own in _by_file(reads):
            entry, parts = own[0].entry, ((read.lane, read.first, read.target) for read in own)
            self._attempt(entry, entry.read, *parts)
            for read in own:
                if read.flush:
                    read.flush(read.offset, len(read.target))

    def _attempt(self, entry: Entry, action: Callable[..., None], *arguments: object) -> None:
        try:
            action(*arguments)
        except OSError as error:
            self._on_damage(entry, error)
            raise


def _by_file(reads: list[Read]) -> Iterator[list[Read]]:
    return (list(own) for _, own in groupby(reads, lambda read: read.entry))


def cause(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error)


def spill_fault(verb: str, folder: Path, error: OSError) -> RequestFault:
    advice = "Free some room there, raise --spill-limit, or choose another --spill-dir."
    if isinstance(error, Damaged | FileNotFoundError):
        advice = "Send the request again, and what is lost will be computed anew."
    return RequestFault(
        f"This context is too long for memory, and its KV cache cannot be {verb} {folder}: "
        f"{cause(error)}. {advice}"
    )
