"""A change to a spill file is noticed, whichever part of the file a read takes."""

import os
import random
import time
from itertools import combinations, pairwise
from types import SimpleNamespace

import pytest

from pagefit.offload import entry
from pagefit.offload.entry import Damaged, Layout, Run, open_entry, seal
from pagefit.offload.readers import Read, Readers

PAGES, SIZES = 5, {"keys": 96, "values": 40}
LAYOUT = Layout("model", (SIZES,))
DATA = random.Random(0).randbytes(PAGES * sum(SIZES.values()))


@pytest.fixture(params=["written", "found"])
def file(request, tmp_path, monkeypatch):
    """An entry whose checked blocks begin and end inside pages."""
    monkeypatch.setattr(entry, "_BLOCK_BYTES", 128)
    run = Run(0, 0, tuple(bytes([page]) * 16 for page in range(PAGES)))
    sealed, header = seal(tmp_path / "file", LAYOUT, run, memoryview(DATA))
    sealed.path.write_bytes(header + DATA)
    return sealed if request.param == "written" else open_entry(sealed.path, LAYOUT)


def every_read(file):
    """Each run of pages in each lane: its part for `read`, and its bytes' offsets."""
    for lane, size in enumerate(SIZES.values()):
        for first, end in combinations(range(PAGES + 1), 2):
            start, target = file.lane_starts[lane], memoryview(bytearray((end - first) * size))
            yield (lane, first, target), range(start + first * size, start + end * size)


def test_any_pages_are_read_as_written_until_one_bit_of_them_changes(file):
    content = file.path.read_bytes()
    for part, offsets in every_read(file):
        file.path.write_bytes(content)
        file.read(part)
        assert part[-1] == content[offsets.start : offsets.stop]
        for at in (offsets[0], offsets[len(offsets) // 2], offsets[-1]):
            file.path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
            with pytest.raises(Damaged, match="has changed"):
                file.read(part)


@pytest.mark.parametrize("task_bytes", [1, 100, 250, 10_000])
def test_reads_of_several_lanes_are_whole_and_checked_however_they_are_shared_out(file, task_bytes):
    def read_all():
        memory, flushed = memoryview(bytearray(len(DATA))), bytearray(len(DATA))

        def flush(offset, size):
            flushed[offset : offset + size] = memory[offset : offset + size]

        lanes = enumerate(pairwise(at - file.lane_starts[0] for at in file.lane_starts))
        reads = [Read(file, lane, 0, memory[low:high], low, flush) for lane, (low, high) in lanes]
        with Readers(lambda *_: None) as readers:
            for future in readers.read(reads, task_bytes):
                future.result()
        return flushed

    assert read_all() == DATA
    file.path.write_bytes(file.path.read_bytes()[:-1] + bytes([DATA[-1] ^ 1]))
    with pytest.raises(Damaged, match="has changed"):
        read_all()


def test_a_file_that_changed_before_its_first_read_is_refused(file):
    file.path.write_bytes(file.path.read_bytes()[: -len(DATA)] + DATA[::-1])
    with pytest.raises(Damaged):
        file.read(next(every_read(file))[0])


def stop_clocks(monkeypatch, changed_ns, age_ns):
    """Every file seems to have changed last at `changed_ns`, whatever happens to it."""
    status = SimpleNamespace(st_ino=1, st_ctime_ns=changed_ns)
    monkeypatch.setattr(entry, "os", SimpleNamespace(**vars(os) | {"fstat": lambda _: status}))
    monkeypatch.setattr(entry, "time", SimpleNamespace(time_ns=lambda: changed_ns + age_ns))


@pytest.mark.parametrize(
    ("changed_ns", "age_ns"), [(10**9 + 1, 10**7), (10**9, 19 * 10**8)], ids=["ticks", "seconds"]
)
def test_a_change_is_seen_though_the_file_system_keeps_coarse_times(
    file, monkeypatch, changed_ns, age_ns
):
    stop_clocks(monkeypatch, changed_ns, age_ns)
    part, _ = next(every_read(file))
    file.verify()
    file.read(part)
    file.path.write_bytes(file.path.read_bytes()[: -len(DATA)] + DATA[::-1])
    with pytest.raises(Damaged, match="has changed"):
        file.read(part)


def test_a_write_that_is_still_under_way_leaves_no_block_trusted(file, monkeypatch):
    file.verify()
    stop_clocks(monkeypatch, 1, 10**9)  # the write began a second ago
    *_, (last_page, _) = every_read(file)
    file.read(last_page)
    file.path.write_bytes(file.path.read_bytes()[: -len(DATA)] + DATA[::-1])
    with pytest.raises(Damaged, match="has changed"):
        file.read(last_page)


def test_verifying_finds_what_the_disk_has_silently_corrupted_in_a_trusted_file(file, monkeypatch):
    stop_clocks(monkeypatch, 1, 10**10)
    file.verify()
    file.path.write_bytes(file.path.read_bytes()[:-1] + bytes([DATA[-1] ^ 1]))
    with pytest.raises(Damaged, match="checksum is wrong"):
        file.verify()
    with pytest.raises(Damaged, match="has changed"):
        file.read(list(every_read(file))[-1][0])


@pytest.mark.parametrize("first", ["read", "verify"])
def test_a_settled_file_is_hashed_once_until_it_changes_by_stealth(file, monkeypatch, first):
    part, offsets = next(every_read(file))
    monkeypatch.setattr(entry, "_SETTLED_NS" if first == "read" else "_TICK_NS", 20_000_000)
    time.sleep(0.03)
    file.read(part) if first == "read" else file.verify()
    with monkeypatch.context() as patch:
        patch.setattr(entry, "_block_sum", None)
        file.read(part)
    before = file.path.stat()
    with file.path.open("r+b") as opened:
        os.pwrite(opened.fileno(), bytes([DATA[0] ^ 1]), offsets[0])
    os.utime(file.path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(Damaged, match="has changed"):
        file.read(part)
