"""The scheduler, ledger and pages with no model behind them."""

import random
from dataclasses import fields, replace

import pytest

from pagefit.attention.plan import ABSENT, PAGE_TOKENS, LayerGroup, pages_for
from pagefit.engine.capacity import Capacity
from pagefit.engine.pages import PagePool, new_table
from pagefit.engine.request import Finished, Request
from pagefit.engine.scheduler import Scheduler
from pagefit.engine.sequence import Sequence

FULL, WINDOWED = LayerGroup((0,)), LayerGroup((1,), window=50)
RECURRENT = LayerGroup((2,), recurrent=True)


def capacity(groups=(FULL,), kv_cache_tokens=16384, prefill_step_size=256, decode_concurrency=32):
    running = min(decode_concurrency, prefill_step_size)
    return Capacity(
        max_context=min(kv_cache_tokens, 4096),
        step_tokens=prefill_step_size,
        max_running=running,
        pages=tuple(running if g.recurrent else pages_for(kv_cache_tokens) for g in groups),
        **{f.name: 0 for f in fields(Capacity) if f.name.endswith("_bytes")},
    )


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


@pytest.mark.parametrize("seed", range(40))
def test_pages_are_neither_lost_nor_shared_and_every_request_ends(seed):
    chance = random.Random(seed)
    groups = [(FULL,), (FULL, WINDOWED), (WINDOWED,), (FULL, RECURRENT), (RECURRENT, FULL)][
        seed % 5
    ]
    limits = capacity(
        groups,
        kv_cache_tokens=chance.randint(200, 900),
        prefill_step_size=chance.choice([3, 40, 300]),
        decode_concurrency=chance.choice([1, 4, 64]),
    )
    if seed % 5 == 4:  # fewer slots than may run, as when some are held by snapshots
        limits = replace(limits, pages=(2, limits.pages[1]))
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
        if group.recurrent:
            state_is_of = written.get((index, span.source_slot))
            assert state_is_of == ((chunk.sequence, chunk.position) if chunk.position else None)
            written[index, span.destination_slot] = chunk.sequence, chunk.position + chunk.count
            continue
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


def test_a_shared_state_is_left_as_it_is():
    pool = PagePool(2)
    table = new_table(pool, RECURRENT)
    assert table.advance(0, 5).pages.tolist() == [ABSENT, 0]
    assert table.advance(5, 1).pages.tolist() == [0, 0]
    pool.share(0)
    assert table.advance(6, 1).pages.tolist() == [0, 1]
    assert table.advance(7, 1).pages.tolist() == [1, 1]
    pool.release(0)
    assert pool.used == 1
