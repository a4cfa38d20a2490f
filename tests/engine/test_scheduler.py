"""The scheduler, ledger and pages with no model behind them."""

import random

import pytest

from pagefit.attention.plan import PAGE_TOKENS, LayerGroup
from pagefit.engine.capacity import plan_capacity
from pagefit.engine.options import EngineOptions
from pagefit.engine.pages import PagePool
from pagefit.engine.request import Finished, Request
from pagefit.engine.scheduler import Scheduler
from pagefit.engine.sequence import Sequence
from pagefit.errors import StartupError
from pagefit.models.geometry import Geometry

FULL, WINDOWED = LayerGroup((0,)), LayerGroup((1,), window=50)
GIB = 1 << 30


def capacity(groups=(FULL,), window=4096, room_bytes=GIB, **options):
    geometry = Geometry("llama", len(groups), 8, 8, 128, 100, window, groups)
    return plan_capacity(geometry, 2, None, room_bytes, EngineOptions(**options))


def scheduler_with(*prompt_lengths, **options):
    scheduler = Scheduler((FULL,), capacity(**options))
    return scheduler, [add(scheduler, length, 1000) for length in prompt_lengths]


def add(scheduler, prompt_tokens, max_tokens, max_context=4096):
    sequence = Sequence(Request([0] * prompt_tokens, max_tokens), max_context)
    scheduler.add(sequence)
    return sequence


def accept(scheduler, chunks):
    for chunk in chunks:
        sequence = chunk.sequence
        if (
            chunk.draws
            and not sequence.ended
            and isinstance(sequence.accept(0, None)[-1], Finished)
        ):
            scheduler.remove(sequence)


def step(scheduler):
    chunks = scheduler.schedule()
    accept(scheduler, chunks)
    return {chunk.sequence: chunk.count for chunk in chunks}


def test_a_long_prompt_holds_up_neither_streams_nor_short_prompts():
    scheduler, (stream,) = scheduler_with(5, prefill_step_size=101)
    step(scheduler)
    long = add(scheduler, 3000, 1)
    assert step(scheduler) == {stream: 1, long: 100}
    short = add(scheduler, 30, 9)
    assert step(scheduler) == {stream: 1, long: 70, short: 30}


def test_short_prompts_cannot_starve_a_long_one():
    scheduler, (long, *_) = scheduler_with(3000, *[40] * 20, prefill_step_size=100)
    assert step(scheduler)[long] == 50


def test_max_tokens_is_not_reserved_in_full_and_the_youngest_gives_way():
    scheduler, (old, young) = scheduler_with(10, 10, kv_cache_tokens=1024)
    while len(step(scheduler)) == 2:
        pass
    assert (scheduler.running, list(scheduler.waiting)) == ([old], [young])
    assert len(young.tokens) == 513


@pytest.mark.parametrize("seed", range(30))
def test_pages_are_neither_lost_nor_shared_and_every_request_ends(seed):
    chance = random.Random(seed)
    groups = chance.choice([(FULL,), (FULL, WINDOWED), (WINDOWED,)])
    limits = capacity(
        groups,
        kv_cache_tokens=chance.randint(200, 900),
        prefill_step_size=chance.choice([3, 40, 300]),
        decode_concurrency=chance.choice([1, 4, 64]),
    )
    scheduler, sequences, in_flight = Scheduler(groups, limits), [], []
    written = {}
    while len(sequences) < 25 or scheduler.running or scheduler.waiting:
        if len(sequences) < 25 and chance.random() < 0.1:
            tokens = chance.randint(1, limits.max_context - 1)
            wanted = chance.choice([0, 1, 20, 300])
            sequences.append(add(scheduler, tokens, wanted, limits.max_context))
        if chance.random() < 0.003 and (live := [s for s in sequences if not s.ended]):
            scheduler.remove(chance.choice(live))
        chunks = scheduler.schedule()
        assert chunks or in_flight or not (scheduler.running or scheduler.waiting)
        assert sum(chunk.count for chunk in chunks) <= limits.step_tokens
        for chunk in chunks:
            check_reads_its_own_keys(chunk, groups, written)
        if seed % 2:  # as on a GPU, where tokens are read a step late
            chunks, in_flight = in_flight, chunks
        accept(scheduler, chunks)
        for index, pool in enumerate(scheduler.pools):
            assert pool.used == sum(len(s.tables[index].pages) for s in scheduler.running)
    assert all(sequence.ended for sequence in sequences)


def check_reads_its_own_keys(chunk, groups, written):
    for index, (span, group) in enumerate(zip(chunk.spans, groups, strict=True)):
        assert span.key_start <= max(chunk.position - (group.window or 10**9) + 1, 0)
        for at, page in enumerate(span.pages.tolist()):
            start = span.key_start + at * PAGE_TOKENS
            if start >= chunk.position:
                written[index, page] = chunk.sequence, start
            assert written[index, page] == (chunk.sequence, start)


def test_a_shared_page_is_free_after_its_last_holder():
    pool = PagePool(2)
    page = pool.take()
    pool.share(page)
    pool.release(page)
    assert pool.used == 1
    pool.release(page)
    assert pool.used == 0
    with pytest.raises(RuntimeError, match="twice"):
        pool.release(page)


@pytest.mark.parametrize(
    ("arguments", "pool_tokens", "max_context"),
    [
        ({}, 4 * 4096, 4096),
        ({"max_context": 1024}, 4096, 1024),
        ({"window": 262_144}, 131_072, 131_072),
        ({"window": 262_144, "max_context": 200_000}, 200_000, 200_000),
        ({"room_bytes": 4096 * 1024}, 1024, 1024),
    ],
)
def test_the_pool_stays_modest_and_inside_the_device(arguments, pool_tokens, max_context):
    limits = capacity(**arguments)
    assert (limits.pages[0] * PAGE_TOKENS, limits.max_context) == (pool_tokens, max_context)
    assert limits.kv_bytes == pool_tokens * 4096


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_context": 5000}, "5,000.*4,096"),
        ({"max_context": 500, "kv_cache_tokens": 400}, "500.*400"),
        ({"kv_cache_tokens": 1 << 19}, r"2\.0 GiB.*1\.0 GiB"),
        ({"room_bytes": -1}, "smaller model"),
    ],
)
def test_settings_that_cannot_fit_fail_with_both_numbers(arguments, message):
    with pytest.raises(StartupError, match=message):
        capacity(**arguments)
