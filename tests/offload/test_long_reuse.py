"""A long context's files are used again, by later steps and turns, with no needless reading."""

import time
from concurrent.futures import wait
from contextlib import ExitStack

import pytest
from safetensors import safe_open

from pagefit.offload import entry, tier
from pagefit.offload.readers import Readers
from tests.checkpoints import write_checkpoint
from tests.engine.driver import Replies, generate, greedy, running_engine
from tests.engine.test_engine import prompt
from tests.offload.test_long_context import (
    SMALL_POOL,
    assert_same,
    entries,
    overwrite_data,
    scored,
    size_of,
    unbounded,
    wait_until_idle,
)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("dense"))


def first_page(file):
    with safe_open(file, "numpy") as opened:
        return int(opened.metadata()["first_page"])


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma3_text"])
def test_the_next_turn_of_a_long_context_starts_from_disk_after_a_restart(tmp_path, family):
    model = write_checkpoint(tmp_path / "model", family)
    first, second = scored(prompt(650), 2), scored([*prompt(650), *prompt(90)], 4)
    (expected,) = unbounded(model, second)
    for request in (first, second):
        with running_engine(model, spill_dir=tmp_path / "spill", **SMALL_POOL) as engine:
            replies = generate(engine, request)
    assert replies.ticket.cached_tokens(0) == 640
    assert_same(replies, expected)


@pytest.mark.parametrize("repeated", [False, True])
def test_what_the_pool_has_room_for_is_not_read_again(dense, tmp_path, repeated):
    with running_engine(
        dense, spill_dir=tmp_path, long_context=True, kv_cache_tokens=512, prefill_step_size=64
    ) as engine:
        if repeated:
            generate(engine, greedy(prompt(700), 1))
        replies = Replies(engine, [greedy(prompt(700), 10)])
        replies.wait(lambda: replies.events[0])
        before = engine.stats().disk_streamed_bytes
        replies.wait()
        wait_until_idle(engine)
        pages = (engine.stats().disk_streamed_bytes - before) / engine.capacity.page_bytes[0]
    assert 0 < pages <= 10 * (700 - 512) / 32


def test_a_hit_verifies_and_touches_each_file_and_its_steps_hash_nothing(
    dense, tmp_path, monkeypatch
):
    verified, verify, stream = [], entry.Entry.verify, tier.Stream

    def stream_without_a_hash(*arguments, **options):
        monkeypatch.setattr(entry, "_block_sum", None)
        return stream(*arguments, **options)

    def noted(self):
        verified.append(self.path)
        verify(self)

    with running_engine(dense, spill_dir=tmp_path, **SMALL_POOL) as engine:
        generate(engine, greedy(prompt(680), 1))
        wait_until_idle(engine)
        monkeypatch.setattr(entry, "_TICK_NS", 0)
        monkeypatch.setattr(entry.Entry, "verify", noted)
        monkeypatch.setattr(tier, "Stream", stream_without_a_hash)
        began_ns = time.time_ns()
        replies = generate(engine, greedy(prompt(680), 10))
    assert (replies.ticket.cached_tokens(0), len(replies.tokens[0])) == (672, 10)
    assert sorted(verified) == entries(tmp_path)
    assert all(file.stat().st_mtime_ns > began_ns for file in entries(tmp_path))


def test_a_prompt_hashes_a_file_only_in_the_step_after_it_is_written(dense, tmp_path, monkeypatch):
    hashed_in, steps, verifying = {}, [], []
    check, stream, verify = entry.Entry._check_untrusted, tier.Stream, Readers.verify

    def noted(self, *arguments):
        for offset in check(self, *arguments):
            hashed_in.setdefault(self, set()).add(len(steps))
            yield offset

    def after_the_readers(*arguments, **options):
        wait(verifying)
        steps.append(None)
        return stream(*arguments, **options)

    def submitted(self, files):
        verifying.append(verify(self, files))
        return verifying[-1]

    monkeypatch.setattr(Readers, "verify", submitted)
    monkeypatch.setattr(entry, "_TICK_NS", 0)
    monkeypatch.setattr(entry.Entry, "_check_untrusted", noted)
    monkeypatch.setattr(tier, "Stream", after_the_readers)
    unbounded(dense, greedy(prompt(680), 1), spill_dir=tmp_path, prefill_step_size=64, **SMALL_POOL)
    assert {len(own) for own in hashed_in.values()} == {1}


def test_after_a_restart_a_hit_verifies_each_file_once(dense, tmp_path, monkeypatch):
    options = {"spill_dir": tmp_path, "long_context": True, "kv_cache_tokens": 512}
    unbounded(dense, greedy(prompt(680), 1), prefill_step_size=64, **options)
    verified, verify = [], entry.Entry.verify

    def slowly(self):
        verified.append(self.path)
        time.sleep(0.02)
        verify(self)

    monkeypatch.setattr(entry.Entry, "verify", slowly)
    unbounded(dense, greedy(prompt(680), 1), prefill_step_size=64, **options)
    assert sorted(verified) == entries(tmp_path)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3_text"])
def test_refilling_the_pool_does_not_evict_the_snapshot_from_a_full_folder(tmp_path, family):
    model, spill = write_checkpoint(tmp_path / "model", family), tmp_path / "spill"
    options = {"spill_dir": spill, "long_context": True, "kv_cache_tokens": 512}
    older, newer = (greedy(prompt(1500, seed), 1) for seed in (0, 5))
    unbounded(model, older, newer, prefill_step_size=64, **options)
    limit = size_of(spill) + 4096 * len(entries(spill)) + 20_000
    with running_engine(model, spill_limit=limit, prefill_step_size=64, **options) as engine:
        for request in (older, newer):  # so that the server knows their files' block sums
            generate(engine, request)
        generate(engine, greedy(prompt(450, 1), 1))  # the refill evicts this, and it is written
        assert generate(engine, older).ticket.cached_tokens(0) == 1472


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("which", [0, -1], ids=["bound for the pool", "streamed"])
def test_a_file_damaged_between_turns_is_a_miss_from_there_on(dense, tmp_path, which, restarts):
    request = scored(prompt(700), 3)
    (expected,) = unbounded(dense, request)
    options = {"spill_dir": tmp_path, "long_context": True, "kv_cache_tokens": 512}
    with ExitStack() as stack:
        engine = stack.enter_context(running_engine(dense, prefill_step_size=64, **options))
        generate(engine, request)
        wait_until_idle(engine)
        if restarts:
            stack.close()
            engine = stack.enter_context(running_engine(dense, prefill_step_size=64, **options))
        overwrite_data(damaged := sorted(entries(tmp_path), key=first_page)[which])
        sound_tokens = 32 * first_page(damaged)
        replies = generate(engine, request)
        wait_until_idle(engine)
    assert replies.ticket.cached_tokens(0) == sound_tokens
    assert_same(replies, expected)
