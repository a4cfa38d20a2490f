"""Read and write one spill file of KV pages. docs/long-context.md describes the format.

Files are safetensors, but that library would copy the data when writing and map it when reading,
both outside the memory budget. So only the header is built here, and the data goes straight between
the file and the caller's buffer.

The header has one checksum, of the whole file. A long context reads small parts of a file at every
step, and the file may change at any time. So an entry also keeps a checksum of each block in
memory. Hashing at every read would slow a step by half, so a block that has been checked is
trusted for as long as the file's change time, which no program can set, stays the same.
"""

import json
import os
import time
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from pagefit.scheduler.prefix_tree import DIGEST_BYTES

FORMAT, VERSION = "pagefit-pages", "1"
_MOST_HEADER_BYTES = 1 << 24
# Large enough that reader threads seldom contend for the GIL, and small enough that checking part
# of a file reads little else.
_BLOCK_BYTES = 1 << 20
# For this long after a file's change time, its data may change and leave that time as it is. A long
# write may still be under way, and some file systems keep only even seconds.
_SETTLED_NS = 2 * 10**9
# A read of the whole file sees any write that is under way. So where times are finer than seconds,
# it need only allow for the tick of the kernel's clock.
_TICK_NS = 10**8


class Damaged(OSError):
    """A spill file is truncated, corrupt or from another model."""

    pass


@dataclass(frozen=True)
class Layout:
    """The model identity and tensor layout that a spill file must match to be used.

    A lane is one array of one layer, such as its keys or its values.
    """

    identity: str  # a hash of the weights, the dtype and the KV format
    lanes: tuple[Mapping[str, int], ...]  # for each cache group: bytes per page, by lane name

    def page_bytes(self, group: int) -> int:
        return sum(self.lanes[group].values())


@dataclass(frozen=True)
class Run:
    """Consecutive pages of one sequence in one cache group."""

    group: int
    first: int  # the index of the run's first page in the sequence
    digests: tuple[bytes, ...]  # each page's prefix hash, over all tokens up to its end


Part = tuple[int, int, memoryview]
"""Consecutive pages of one lane: the lane, the first one's index in the run, and where they go."""


class Version(NamedTuple):
    inode: int
    changed_ns: int


@dataclass(frozen=True, eq=False)
class Entry:
    """One spill file, which holds a run of pages lane after lane."""

    path: Path
    run: Run
    lane_starts: tuple[int, ...]  # each lane's byte offset in the file, then the file's size
    checksum: str
    # By lane, the checksum of each block. Empty until the data has been written or verified.
    block_sums: list["array[int]"] = field(default_factory=list, repr=False)
    # By a block's offset, the version of the file in which it last proved right.
    checked: dict[int, Version] = field(default_factory=dict, repr=False)

    def page_bytes(self, lane: int) -> int:
        return (self.lane_starts[lane + 1] - self.lane_starts[lane]) // len(self.run.digests)

    def read(self, *parts: Part) -> None:
        """Fill each part's target. Raises `Damaged` unless they get the bytes that were written."""
        if not self.block_sums:
            self.verify()
        with _opened(self.path) as file:
            began_ns = time.time_ns()
            for lane, index, target in parts:
                _fill(file, target, self._start(lane, index))
            version = _version(file)
            for part in parts:
                for low in self._check_untrusted(file, version, *part):
                    if version.changed_ns + _SETTLED_NS < began_ns:
                        self.checked[low] = version

    def verify(self) -> None:
        """Read and hash all the data, trusted or not, and raise `Damaged` if any is wrong."""
        buffer = memoryview(bytearray(_BLOCK_BYTES))
        with _opened(self.path) as file:

            def data(low: int, high: int) -> memoryview:
                _fill(file, buffer[: high - low], low)
                return buffer[: high - low]

            began_ns = time.time_ns()
            if block_sums := self.block_sums:
                checksum = _checksum(self.run, self.lane_starts, data)
            else:
                checksum, block_sums = _checksums(self.run, self.lane_starts, data)
            version = _version(file)
        if checksum != self.checksum:
            self.checked.clear()
            raise Damaged("its checksum is wrong")
        self.block_sums[:] = block_sums
        wait_ns = _TICK_NS if version.changed_ns % 10**9 else _SETTLED_NS
        if version.changed_ns + wait_ns < began_ns:
            for lane in pairwise(self.lane_starts):
                self.checked.update({low: version for low, _ in _blocks(*lane)})

    def _start(self, lane: int, index: int) -> int:
        return self.lane_starts[lane] + index * self.page_bytes(lane)

    def _check_untrusted(
        self, file: int, version: Version, lane: int, index: int, target: memoryview
    ) -> Iterator[int]:
        """Hash a part's blocks that are not trusted in this version, and yield their offsets."""
        lane_start, lane_end = self.lane_starts[lane : lane + 2]
        start = self._start(lane, index)
        end, skipped = start + len(target), (start - lane_start) // _BLOCK_BYTES
        blocks = _blocks(lane_start + skipped * _BLOCK_BYTES, lane_end)
        for (low, high), expected in zip(blocks, self.block_sums[lane][skipped:], strict=True):
            if low >= end:
                break
            if self.checked.get(low) == version:
                continue
            wanted = target[max(low - start, 0) : high - start]
            # The first and the last block may reach beyond the pages that are asked for.
            before = os.pread(file, start - low, low) if low < start else b""
            after = os.pread(file, high - end, end) if high > end else b""
            if _block_sum(before, wanted, after) != expected:
                raise Damaged("a file has changed since it was written")
            yield low


Place = tuple[Entry, int]
"""A page's location on disk: its entry, and its index in that entry's run."""


def stretches(places: Sequence[Place]) -> Iterator[tuple[Entry, int, slice]]:
    """Group places that are consecutive in one file, so that they can be read together.

    Yields each group's entry, the index of its first page there, and its slice of `places`.
    """
    start = 0
    for end in range(1, len(places) + 1):
        entry, index = places[start]
        if end == len(places) or places[end] != (entry, index + end - start):
            yield entry, index, slice(start, end)
            start = end


def seal(path: Path, layout: Layout, run: Run, data: memoryview) -> tuple[Entry, bytes]:
    """Checksum `data`, laid out lane after lane, and return its entry and the file's header."""
    checksum, block_sums = _checksums(run, _offsets(layout, run), lambda low, high: data[low:high])
    text = json.dumps(_header(layout, run, checksum), separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    starts = tuple(8 + len(text) + offset for offset in _offsets(layout, run))
    return Entry(path, run, starts, checksum, block_sums), len(text).to_bytes(8, "little") + text


def open_entry(path: Path, layout: Layout) -> Entry | None:
    """Parse and validate a file's header, without reading its data.

    Returns None for another version of the format, such as a later release's. Raises `Damaged` if
    the header or the file's size is wrong.
    """
    with _opened(path) as file:
        length = int.from_bytes(os.pread(file, 8, 0), "little")
        text = os.pread(file, min(length, _MOST_HEADER_BYTES), 8)
        size = os.fstat(file).st_size
    try:
        header = json.loads(text)
        found = header["__metadata__"]
        if found["format"] == FORMAT and found["version"] != VERSION:
            return None
        run = Run(int(found["group"]), int(found["first_page"]), _split(found["digests"]))
        expected = _header(layout, run, found["checksum"])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise Damaged("its header cannot be read") from None
    starts = tuple(8 + length + offset for offset in _offsets(layout, run))
    if header != expected or size != starts[-1] or not run.digests:
        raise Damaged("it is cut short, or is not of this model")
    return Entry(path, run, starts, found["checksum"])


def _header(layout: Layout, run: Run, checksum: str) -> dict[str, Any]:
    metadata = {
        "format": FORMAT,
        "version": VERSION,
        "identity": layout.identity,
        "group": str(run.group),
        "first_page": str(run.first),
        "digests": b"".join(run.digests).hex(),
        "checksum": checksum,
    }
    offsets = _offsets(layout, run)
    return {"__metadata__": metadata} | {
        name: {"dtype": "U8", "shape": [len(run.digests), size], "data_offsets": offsets[i : i + 2]}
        for i, (name, size) in enumerate(layout.lanes[run.group].items())
    }


def _offsets(layout: Layout, run: Run) -> list[int]:
    sizes = (size * len(run.digests) for size in layout.lanes[run.group].values())
    return list(accumulate(sizes, initial=0))


def _split(digits: str) -> tuple[bytes, ...]:
    joined = bytes.fromhex(digits)
    return tuple(joined[at : at + DIGEST_BYTES] for at in range(0, len(joined), DIGEST_BYTES))


def _checksum(run: Run, lane_starts: Sequence[int], data: Callable[[int, int], memoryview]) -> str:
    """The checksum of a whole file. `data` gives a range of its bytes."""
    whole = xxhash.xxh3_128(b"".join(run.digests))
    for low, high in _blocks(lane_starts[0], lane_starts[-1]):
        whole.update(data(low, high))
    return whole.hexdigest()


def _checksums(
    run: Run, lane_starts: Sequence[int], data: Callable[[int, int], memoryview]
) -> tuple[str, list["array[int]"]]:
    """That checksum, and from the same pass those of the file's blocks."""
    whole, block_sums = xxhash.xxh3_128(b"".join(run.digests)), []
    for lane in pairwise(lane_starts):
        block_sums.append(array("Q"))
        for low, high in _blocks(*lane):
            whole.update(block := data(low, high))
            block_sums[-1].append(_block_sum(block))
    return whole.hexdigest(), block_sums


def _blocks(start: int, end: int) -> Iterator[tuple[int, int]]:
    return ((at, min(at + _BLOCK_BYTES, end)) for at in range(start, end, _BLOCK_BYTES))


def _block_sum(*parts: bytes | memoryview) -> int:
    digest = xxhash.xxh3_64()
    for part in filter(len, parts):
        digest.update(part)  # which lets other threads run, unlike the one-shot functions
    return digest.intdigest()


def _version(file: int) -> Version:
    """Ask after reading, since a write sets the time before the data."""
    status = os.fstat(file)
    return Version(status.st_ino, status.st_ctime_ns)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        yield file
    finally:
        os.close(file)


def _fill(file: int, target: memoryview, at: int) -> None:
    while target:
        if not (count := os.preadv(file, [target], at)):
            raise Damaged("it is cut short")
        target, at = target[count:], at + count


def write_all(file: int, parts: Sequence[bytes | memoryview]) -> None:
    for part in parts:
        while part:
            part = part[os.write(file, part) :]
