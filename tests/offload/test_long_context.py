"""Contexts beyond the pool: the same answer as in memory, inside the budget, beside others."""

import errno
import os
import time
from contextlib import suppress
from dataclasses import replace
from itertools import cycle

import mlx.core as mx
import pytest

from pagefit.config.sizes import MIB
from pagefit.core.request import ContextTooLong, Failed, Finished, InvalidRequest
from pagefit.errors import StartupError
from pagefit.offload import entry, folder
from pagefit.ops.portable import PortableBackend
from pagefit.worker.runner import Launched, Runner
from tests.checkpoints import DISTINCT, KERNEL_SIZES, write_checkpoint
from tests.engine.driver import Replies, generate, greedy, running_engine
from tests.engine.test_budget import DTYPE, held_to, smallest_budget
from tests.engine.test_engine import prompt
from tests.gpus import REAL_GPU

SMALL_POOL = {"long_context": True, "kv_cache_tokens": 128}


def entries(path):
    return sorted(path.glob("pagefit-*.safetensors"))


def size_of(path):
    """While a server is deleting files."""
    total = 0
    for file in entries(path):
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def scored(tokens, max_tokens, **fields):
    return greedy(tokens, max_tokens, top_logprobs=0, **fields)


def assert_same(replies, expected, tolerance=1e-4):
    """A random model soon repeats itself, so the scores say more than the tokens."""
    assert replies.endings == expected.endings
    assert replies.tokens == expected.tokens
    for own, theirs in zip(replies.events, expected.events, strict=True):
        ours, others = ([e.logprobs.logprob for e in events[:-1]] for events in (own, theirs))
        assert ours == pytest.approx(others, abs=tolerance)


def unbounded(model, *requests, **options):
    with running_engine(model, **options) as engine:
        return [generate(engine, request) for request in requests]


def wait_until_idle(engine):
    deadline = time.monotonic() + 30
    while (stats := engine.stats()).pages_used or stats.disk_queued_bytes:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("dense"))


@pytest.mark.parametrize("family", DISTINCT)
def test_every_family_answers_as_it_would_in_memory(tmp_path, family):
    model, request = write_checkpoint(tmp_path / "model", family), scored(prompt(700), 6)
    (expected,) = unbounded(model, request)
    with running_engine(model, spill_dir=tmp_path / "spill", **SMALL_POOL) as engine:
        assert_same(generate(engine, request), expected)
        wait_until_idle(engine)
        assert engine.stats().disk_streamed_bytes


def test_the_last_layers_history_is_read_only_for_logits_that_are_used(dense, tmp_path):
    requests = [scored(prompt(900), 1, prompt_logprobs=asked) for asked in (True, False)]
    (expected,), read_bytes = unbounded(dense, requests[0]), [0]
    with running_engine(dense, spill_dir=tmp_path, prefix_cache=False, **SMALL_POOL) as engine:
        replies = []
        for request in requests:
            replies.append(generate(engine, request))
            wait_until_idle(engine)
            read_bytes.append(engine.stats().disk_streamed_bytes - read_bytes[-1])
    ours, theirs = ([s.logprob for s in r.events[0][0].logprobs] for r in (replies[0], expected))
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert 0.5 < read_bytes[2] / read_bytes[1] < 0.7  # of two layers


@pytest.mark.usefixtures("portable")
def test_values_that_are_not_finite_never_reach_the_folder(dense, tmp_path, monkeypatch):
    request, store, calls = scored(prompt(700), 3), PortableBackend.rope_and_store, cycle([0, 1])
    (expected,) = unbounded(dense, request)

    def spoilt(ops, rope, q, k, v, context, *norms):
        is_spoilt = (context.positions == 300) & (next(calls) == 1)  # in the second layer
        v = mx.where(is_spoilt[:, None, None], mx.nan, v)
        return store(ops, rope, q, k, v, context, *norms)

    with running_engine(dense, spill_dir=tmp_path, **SMALL_POOL) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(PortableBackend, "rope_and_store", spoilt)
            assert "not finite" in generate(engine, request).endings[0].message
        assert_same(generate(engine, request), expected)


def test_a_long_window_is_spilled_and_slides(tmp_path):
    model = write_checkpoint(tmp_path / "model", "gemma3_text", sliding_window=1100)
    requests = scored(prompt(1500), 4), scored([*prompt(1500), *prompt(200)], 4)
    with running_engine(model, spill_dir=tmp_path / "spill", **SMALL_POOL) as engine:
        for request, expected in zip(requests, unbounded(model, *requests), strict=True):
            assert_same(replies := generate(engine, request), expected)
    assert replies.ticket.cached_tokens(0) == 1472


@pytest.mark.parametrize(
    ("family", "bits"), [("llama", None), ("qwen3_5", None), ("llama", 8), ("qwen3_5", 4)]
)
def test_eight_times_the_room_stays_inside_the_budget(tmp_path, family, bits):
    sizes = {"head_dim": 64, "num_attention_heads": 2, "max_position_embeddings": 8192}
    model = write_checkpoint(tmp_path / "model", family, stored_as=mx.bfloat16, **sizes)
    options = {"long_context": True, "spill_dir": tmp_path / "spill", "kv_bits": bits}
    with held_to(
        smallest_budget(model, max_context=8192, **options), model, **options, max_context=8192
    ) as engine:
        request = scored(prompt(8 * 32 * engine.capacity.pages[0]), 4)
        replies = generate(engine, request)
    (expected,) = unbounded(model, request, dtype=DTYPE, kv_bits=bits)
    # Rounding to few bits turns the last bit of a float into a whole step.
    assert_same(replies, expected, 0.05 if REAL_GPU or bits else 1e-4)


def test_a_request_that_fits_never_touches_the_disk(dense, tmp_path):
    with running_engine(dense, spill_dir=tmp_path, **SMALL_POOL) as engine:
        replies = Replies(engine, [greedy(prompt(60), 30)]).wait()
        assert replies.endings == [Finished("length")]
        assert not entries(tmp_path)


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma3_text"])
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_reply_goes_on_when_it_outgrows_the_pool(tmp_path, family, prefix_cache):
    model, request = write_checkpoint(tmp_path / "model", family), scored(prompt(110), 190)
    (expected,) = unbounded(model, request)
    options = SMALL_POOL | {"spill_dir": tmp_path / "spill", "prefix_cache": prefix_cache}
    with running_engine(model, **options) as engine:
        assert_same(generate(engine, request), expected)
    assert bool(entries(tmp_path / "spill")) == prefix_cache


def test_others_are_served_while_a_long_one_runs(tmp_path):
    model = write_checkpoint(tmp_path / "model", "qwen3_5")
    requests = [scored(prompt(1200), 40), *(scored(prompt(100, seed), 5) for seed in range(3))]
    expected = unbounded(model, *requests)
    with running_engine(model, spill_dir=tmp_path / "spill", **SMALL_POOL) as engine:
        long = Replies(engine, requests[:1])
        for request, alone in zip(requests[1:], expected[1:], strict=True):
            assert_same(generate(engine, request), alone)
        assert not long.ended()
        assert_same(long.wait(), expected[0])


def test_a_cancelled_long_request_leaves_its_work_and_no_pages(dense, tmp_path):
    request = scored(prompt(1900), 2)
    (expected,) = unbounded(dense, request)
    with running_engine(dense, spill_dir=tmp_path, **SMALL_POOL) as engine:
        running, queued = Replies(engine, [request]), Replies(engine, [request])
        while not engine.stats().disk_streamed_bytes:
            time.sleep(0.001)
        queued.ticket.cancel()
        running.ticket.cancel()
        replies = generate(engine, request)
        wait_until_idle(engine)
    assert not running.ended()
    assert replies.ticket.cached_tokens(0) >= 256
    assert_same(replies, expected)


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("place", "name", "verb"), [(folder, "write_all", "written to"), (entry, "_fill", "read from")]
)
def test_a_failing_disk_fails_only_the_request_that_needed_it(
    dense, tmp_path, monkeypatch, place, name, verb
):
    long, short = scored(prompt(700), 3), scored(prompt(20), 100)
    expected = unbounded(dense, long, short)
    with running_engine(dense, spill_dir=tmp_path, **SMALL_POOL) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(place, name, no_space)
            beside = Replies(engine, [short])
            (ending,) = generate(engine, long).endings
            assert_same(beside.wait(), expected[1])
            wait_until_idle(engine)
        assert isinstance(ending, Failed)
        assert f"cannot be {verb} {tmp_path}: No space left on device" in ending.message
        assert not list(tmp_path.glob("*.partial"))
        assert_same(generate(engine, long), expected[0])


def shrink_disk(monkeypatch, path, total_bytes):
    """Make `path` look like a disk of that size, which holds only the spill files."""
    real = folder.shutil.disk_usage(path)

    def usage(_):
        return real._replace(total=total_bytes, free=total_bytes - size_of(path))

    monkeypatch.setattr(folder.shutil, "disk_usage", usage)


def test_a_prompt_too_long_for_the_disk_is_refused_with_both_sizes(
    dense, tmp_path, monkeypatch, caplog
):
    shrink_disk(monkeypatch, tmp_path, MIB // 2)
    with running_engine(dense, spill_dir=tmp_path, **SMALL_POOL) as engine:
        assert "has room for 0.5 MiB, which holds 736 of the 2,048 tokens" in caplog.text
        for seed in range(2):  # the files of an earlier context count as room
            assert generate(engine, greedy(prompt(735, seed), 1)).endings == [Finished("length")]
            wait_until_idle(engine)
        with pytest.raises(InvalidRequest, match=r"1,000 tokens need 0\.7 MiB .* for 0\.5 MiB"):
            engine.submit([greedy(prompt(1000), 1)], print)


@pytest.mark.parametrize(
    ("disk_bytes", "prompt_tokens", "max_tokens", "longest"),
    [(MIB // 2, 700, None, 736), (MIB // 2, 700, 1000, 736), (0, 100, None, 128)],
)
def test_a_reply_ends_by_length_where_the_disk_would_be_full(
    dense, tmp_path, monkeypatch, disk_bytes, prompt_tokens, max_tokens, longest
):
    shrink_disk(monkeypatch, tmp_path, disk_bytes)
    with running_engine(dense, spill_dir=tmp_path, **SMALL_POOL) as engine:
        replies = generate(engine, greedy(prompt(prompt_tokens), max_tokens))
    assert replies.endings == [Finished("length")]
    assert prompt_tokens + len(replies.tokens[0]) == longest


def test_a_disk_that_fills_after_admission_fails_the_request_before_it_starts(
    dense, tmp_path, monkeypatch
):
    shrink_disk(monkeypatch, tmp_path, 100_000)
    monkeypatch.setattr(folder.Folder, "room_bytes", lambda _: 100 * MIB)
    with running_engine(dense, spill_dir=tmp_path, **SMALL_POOL) as engine:
        (ending,) = generate(engine, greedy(prompt(1000), 1)).endings
        assert "the disk is 0.6 MiB short" in ending.message
        assert engine.stats().steps == 0


def test_the_limit_bounds_the_context_and_the_folder(dense, tmp_path):
    with running_engine(dense, spill_dir=tmp_path, spill_limit=MIB // 2, **SMALL_POOL) as engine:
        longest = engine.max_context
        assert 512 < longest < 1024
        for seed in range(3):
            replies = generate(engine, greedy(prompt(longest - 1, seed), 1))
            assert replies.endings == [Finished("length")]
            assert MIB // 8 < size_of(tmp_path) <= MIB // 2
        with pytest.raises(ContextTooLong, match=r"--spill-limit 0\.7MiB"):
            generate(engine, greedy(prompt(1000), 1))


def test_a_refusal_names_long_context_where_it_would_serve(tmp_path):
    model = write_checkpoint(tmp_path, max_position_embeddings=1 << 20)
    refused = pytest.raises(ContextTooLong, match="or with --long-context")
    with held_to(smallest_budget(model) + 8 * MIB, model) as engine, refused:
        generate(engine, greedy(prompt(200_000), 1))


def test_the_composed_route_is_refused_by_name(dense, tmp_path):
    with running_engine(dense, spill_dir=tmp_path, **SMALL_POOL) as engine:
        request = greedy(prompt(120), 20, route="composed")
        assert generate(engine, request).endings == [Finished("length")]
        with pytest.raises(InvalidRequest, match="composed route cannot run: it needs all keys"):
            generate(engine, replace(request, prompt=prompt(500)))
    starting = running_engine(dense, kv_bits=8, prefill_route="composed")
    with pytest.raises(StartupError, match="would expand the whole"), starting:
        pass


def test_a_folder_that_cannot_be_made_stops_start_up(dense, tmp_path):
    (tmp_path / "file").touch()
    starting = running_engine(dense, spill_dir=tmp_path / "file" / "spill", **SMALL_POOL)
    with (
        pytest.raises(StartupError, match=r"Not a directory\. Choose another --spill-dir"),
        starting,
    ):
        pass


def test_the_longest_context_is_served_after_another_that_shares_a_little_of_it(dense, tmp_path):
    options = {"long_context": True, "kv_cache_tokens": 512, "spill_limit": 800_000}
    with running_engine(dense, spill_dir=tmp_path, **options) as engine:
        first = prompt(engine.max_context - 2)
        for tokens in (first, [*first[:40], *prompt(len(first) - 40, seed=1)]):
            assert generate(engine, greedy(tokens, 1)).endings == [Finished("length")]


def test_a_small_limit_matters_only_if_the_context_would_spill(dense, tmp_path):
    options = {"spill_dir": tmp_path, "spill_limit": 100_000, "max_context": 2000}
    with running_engine(dense, long_context=True, **options) as engine:
        assert engine.max_context == 2000
    with (
        pytest.raises(StartupError, match="on disk"),
        running_engine(dense, **options, **SMALL_POOL),
    ):
        pass


def test_anothers_failed_step_in_flight_leaves_a_long_request_alone(dense, tmp_path, monkeypatch):
    read = Launched.read

    def read_or_fail(draw):
        if any(row.transcript.prompt_tokens == 7 for row in draw.rows):
            raise RuntimeError("planted")
        return read(draw)

    monkeypatch.setattr(Runner, "overlaps", True)
    monkeypatch.setattr(Launched, "read", read_or_fail)
    with running_engine(dense, spill_dir=tmp_path, **SMALL_POOL) as engine:
        long = Replies(engine, [greedy(prompt(300), 30)])
        for _ in range(10_000):
            assert "planted" in generate(engine, greedy(prompt(7), 1)).endings[0].message
            if long.ended():
                break
        assert long.endings == [Finished("length")]


def test_spilled_pages_go_through_the_kernels(engine_kernels, tmp_path):
    model, request = write_checkpoint(tmp_path / "model", **KERNEL_SIZES), scored(prompt(170), 3)
    options = {"dtype": "float16", "prefill_route": "fused", "prefill_step_size": 32}
    with running_engine(
        model, long_context=True, kv_cache_tokens=64, spill_dir=tmp_path, **options
    ) as engine:
        assert_same(generate(engine, request), *unbounded(model, request, **options), 0.01)
        assert engine.stats().disk_streamed_bytes


def overwrite_data(path):
    """Put other finite numbers in a spill file, and keep its header, length and times."""
    status, content = path.stat(), path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(len(content) - start))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("resumed", [False, True], ids=["just written", "found at start-up"])
def test_a_file_overwritten_in_mid_stream_fails_the_request_and_nothing_wrong_is_kept(
    dense, tmp_path, monkeypatch, resumed
):
    request, launch = scored(prompt(700), 80), Runner.launch
    (expected,) = unbounded(dense, request)
    next_turn = scored([*request.prompt, *expected.tokens[0]], 3)

    def overwrite_once(runner, batch, *rest):
        if batch.positions[0] == 705:
            for path in entries(tmp_path):
                overwrite_data(path)
        return launch(runner, batch, *rest)

    if resumed:
        unbounded(dense, scored(prompt(700), 1), spill_dir=tmp_path, **SMALL_POOL)
    with running_engine(dense, spill_dir=tmp_path, **SMALL_POOL) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(Runner, "launch", overwrite_once)
            replies = generate(engine, request)
        assert isinstance(replies.endings[0], Failed)
        assert "has changed since it was written. Send the request again" in (
            replies.endings[0].message
        )
        assert replies.tokens[0] == expected.tokens[0][: len(replies.tokens[0])]
        assert_same(generate(engine, next_turn), *unbounded(dense, next_turn))
