"""Decode steps that are replayed as CUDA graphs give what MLX's own operations do."""

import gc
import logging
import weakref
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from pagefit.core.batch import HiddenRows
from pagefit.core.request import Request, Sampling
from pagefit.kernels import cubins
from pagefit.kernels.upload import free_pinned_buffers
from pagefit.worker import head_runner, replay
from pagefit.worker.hidden_states import gather
from tests.checkpoints import KERNEL_SIZES, write_checkpoint
from tests.engine.driver import generate, greedy, running_engine
from tests.engine.test_drafts import PENALISED, ByHand
from tests.engine.test_engine import prompt
from tests.gpus import forget_kernels
from tests.spec_decode.test_mtp import with_head

pytestmark = pytest.mark.usefixtures("cuda")

Q4 = {"group_size": 64, "bits": 4}
DELTA = {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_hidden_layers": 2,
}
# On Hopper, MLX's own float32 matmul of 4-bit weights is wrong if a row is a single group.
WIDER = dict.fromkeys(
    ["hidden_size", "moe_intermediate_size", "shared_expert_intermediate_size"], 128
)
WIDER_LATENT = {"kv_lora_rank": 512, "q_lora_rank": 128, "qk_nope_head_dim": 128, "v_head_dim": 128}
WIDER_GEMMA = {"global_head_dim": 512, "hidden_size_per_layer_input": 128}
RANDOM = Sampling(temperature=0.7, top_k=20, top_p=0.95, seed=3)


@pytest.fixture(autouse=True)
def _pinned_buffers():
    yield
    free_pinned_buffers()


@pytest.fixture
def replays(monkeypatch):
    """The padded rows of each step that has been replayed."""
    seen, launch = [], replay.Replayer.launch

    def watched(*arguments):
        if step := launch(*arguments):
            seen.append(len(step._step.logits))
        return step

    monkeypatch.setattr(replay.Replayer, "launch", watched)
    return seen


def engine_for(folder, family="llama", dtype="bfloat16", options=None, **config):
    config = KERNEL_SIZES | (DELTA if family.startswith(("qwen3_5", "qwen3_next")) else {}) | config
    write_checkpoint(folder, family, stored_as=getattr(mx, dtype), **config)
    options = {"prefill_step_size": 80, "max_context": 256, "prefix_cache": False} | (options or {})
    return ByHand(folder, dtype, **options)


def forced(length, new_tokens):
    """A request whose reply is fixed, so that two runs score the same tokens however they round."""
    rules = Sampling(temperature=0, logit_bias={length: 100})
    return Request(prompt(length), new_tokens, rules, top_logprobs=0)


def logprobs(replies):
    return np.array([event.logprobs.logprob for reply in replies for event in reply])


def tokens(replies):
    return [[event.token for event in reply] for reply in replies]


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {}),
        (
            "qwen2",
            {"quantization": Q4, "dtype": "float16", "hidden_size": 128, "options": {"kv_bits": 8}},
        ),
        ("qwen3_5_moe", {"quantization": Q4, **WIDER}),
        ("qwen3_next", {}),
        ("gemma2", {"quantization": {"group_size": 32, "bits": 8}}),
        ("gemma3_text", {"dtype": "float16"}),
        ("gemma4_text", {"quantization": Q4, **WIDER, **WIDER_GEMMA}),
        ("lfm2_moe", {"quantization": Q4, **WIDER}),
        ("nemotron_h", {"quantization": Q4, **WIDER, "moe_shared_expert_intermediate_size": 128}),
        ("deepseek_v3", {"quantization": Q4, **WIDER, **WIDER_LATENT}),
        ("mistral", {}),
        ("phi3", {"hidden_size": 192}),
        ("gpt_oss", {"quantization": {"group_size": 32, "bits": 4, "mode": "mxfp4"}}),
    ],
)
def test_each_family_is_as_close_to_float32_as_mlx_is(tmp_path, replays, family, config):
    engine = engine_for(tmp_path, family, **config)
    stored = mx.load(str(tmp_path / "model.safetensors"))
    one_group = [name for name, x in stored.items() if name.endswith("scales") and x.shape[-1] == 1]
    assert not one_group, "on a real card the float32 reference would be wrong: see WIDER"
    requests = [forced(n, 3 + 2 * i) for i, n in enumerate((1, 3, 30, 70, 9))]
    replays.clear()
    ours = logprobs(engine.run(requests)[0])
    assert {1, 6} <= set(replays)
    exact = logprobs(ByHand(tmp_path, "float32", max_context=256).run(requests)[0])
    engine.runner.replayer = None
    plain = logprobs(engine.run(requests)[0])
    assert abs(ours - exact).mean() < 2 * abs(plain - exact).mean() < 0.1


def test_a_draw_is_the_same_on_the_device_and_through_mlx(tmp_path, replays):
    engine = engine_for(tmp_path, "qwen3_5", quantization=Q4)
    plain = [Request(prompt(n), 12, replace(RANDOM, seed=n)) for n in (2, 5, 20)]
    drawn = tokens(engine.run(plain)[0])
    assert len({token for reply in drawn for token in reply}) > 15
    assert tokens(engine.run([replace(r, top_logprobs=0) for r in plain])[0]) == drawn
    # A short neighbour with penalties sends some steps through MLX, and then no more.
    assert tokens(engine.run([*plain, Request([7], 5, PENALISED)])[0])[:3] == drawn


def test_a_sequence_may_have_up_to_eight_tokens_in_a_step(tmp_path, replays):
    engine = engine_for(tmp_path, "qwen3_5", quantization=Q4)
    requests = [forced(n, 20) for n in (2, 5, 8)]
    plain, plain_steps = engine.run(requests)
    replays.clear()
    guessed, steps = engine.run(requests, lambda index, done: tokens(plain)[index][: 7 - 3 * index])
    assert len(replays) == steps < plain_steps and max(replays) == 24
    assert logprobs(guessed) == pytest.approx(logprobs(plain), abs=0.03)


def test_moved_pools_and_new_shapes_compile_nothing(tmp_path, replays, monkeypatch):
    monkeypatch.setenv("MLX_PTX_CACHE_DIR", str(tmp_path / "cache"))
    forget_kernels()
    engine = engine_for(tmp_path, "qwen3_5_moe", quantization=Q4, options={"max_context": 1024})
    requests = [Request(prompt(n), 6, RANDOM) for n in (3, 9)]
    expected, pools = tokens(engine.run(requests)[0]), engine.runner.pools
    compiled = set(cubins._cache_folder().iterdir())
    old = [weakref.ref(array) for pool in pools.values() for array in pool.arrays]
    for layer, pool in pools.items():
        pools[layer] = pool.with_arrays([array + 0 for array in pool.arrays])
        mx.eval(pools[layer].arrays)
    del pool
    gc.disable()
    try:
        assert tokens(engine.run(requests)[0]) == expected
        assert not any(reference() is not None for reference in old)
    finally:
        gc.enable()
    engine.run([Request(prompt(n), 3, RANDOM) for n in (600, *range(1, 12))])
    assert set(cubins._cache_folder().iterdir()) == compiled


def test_the_buffers_give_way_to_a_prompt_that_needs_the_workspace(tmp_path, replays, monkeypatch):
    engine = engine_for(tmp_path)
    runner, requests = engine.runner, [Request(prompt(n), 6, RANDOM) for n in (3, 70, 75)]
    expected, held, hidden = tokens(engine.run(requests)[0]), [], runner._hidden

    def tight(batch, *rest):
        result = hidden(replace(batch, workspace_bytes=runner.replayer.held_bytes + 1), *rest)
        held.append(runner.replayer.held_bytes)
        return result

    monkeypatch.setattr(runner, "_hidden", tight)
    assert tokens(engine.run(requests)[0]) == expected
    assert set(held) == {0} and runner.replayer.held_bytes > 0


def test_replayed_pages_and_states_survive_the_disk(tmp_path):
    config = KERNEL_SIZES | DELTA | {"quantization": Q4}
    model = write_checkpoint(tmp_path / "model", "qwen3_5", stored_as=mx.bfloat16, **config)
    options = {"dtype": "bfloat16", "max_context": 256, "spill_dir": tmp_path / "spill"}
    with running_engine(model, **options) as engine:
        (reply,) = generate(engine, greedy(prompt(30), 40)).tokens
    with running_engine(model, **options) as engine:
        resumed = generate(engine, greedy(prompt(30) + reply[:35], 5))
    assert resumed.ticket.cached_tokens(0) == 64 and resumed.tokens == [reply[35:]]


def test_the_log_says_which_path_runs_and_why(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    engine_for(tmp_path / "a", quantization=Q4)
    assert "our kernels for 4 bits in groups of 64" in caplog.text and "replayed" in caplog.text
    engine = engine_for(tmp_path / "b", quantization={"group_size": 64, "bits": 6})
    assert "through MLX, since some weights are affine, with 6 bits" in caplog.text
    assert engine.runner.replayer is None and "self-check" not in caplog.text


@pytest.mark.parametrize("part", [0, 1], ids=["tokens", "positions"])
def test_a_replay_that_disagrees_is_turned_off(tmp_path, caplog, monkeypatch, part):
    write = replay.StepInputs.write

    def without_part(inputs, words):
        inputs.parts[part] = 0 * inputs.parts[part]
        write(inputs, words)

    monkeypatch.setattr(replay.StepInputs, "write", without_part)
    engine = engine_for(tmp_path)
    assert engine.runner.replayer is None
    assert "The replayed step failed its self-check" in caplog.text


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_draft_model_takes_turns_with_the_model(tmp_path, family):
    config = KERNEL_SIZES | (DELTA if family == "qwen3_5" else {}) | {"quantization": Q4}
    model = write_checkpoint(tmp_path, family, stored_as=mx.bfloat16, **config)
    options = {"dtype": "bfloat16", "max_context": 256, "prefill_step_size": 80}
    # With no top-k, whose edge moves as 16 bits round.
    requests = [Request(prompt(n), 20, Sampling(seed=n)) for n in (3, 25)]
    with running_engine(model, **options) as engine:
        plain = generate(engine, *requests).tokens
    with running_engine(model, draft=model, speculate="draft", **options) as engine:
        drafted = generate(engine, *requests)
        runners = engine._runner, *engine._runner._neighbours
        assert [runner.replayer.steps > 3 for runner in runners] == [True, True]
    assert drafted.tokens == plain
    assert drafted.ticket.guessed.accepted == drafted.ticket.guessed.drafted > 20


def test_a_round_of_an_mtp_head_is_replayed_and_guesses_as_a_plain_one(tmp_path, monkeypatch):
    folder = with_head(tmp_path, **KERNEL_SIZES | DELTA)
    options = {"dtype": "bfloat16", "max_context": 256, "prefill_step_size": 80}
    rules = Sampling(seed=1), replace(PENALISED, top_k=0)  # MLX samples beside the second
    requests = [Request(prompt(n), 18 - n, r) for n, r in zip((3, 9), rules, strict=True)]
    runs, collect = [], head_runner._Round._collect

    def watched(self):
        collect(self)
        rows = [HiddenRows(self._step.hidden, end - 1, end) for end in self._batch.ends]
        runs[-1].append(np.array(gather(rows, mx.bfloat16).astype(mx.float32)))

    monkeypatch.setattr(head_runner._Round, "_collect", watched)
    with running_engine(folder, speculate="mtp", prefix_cache=False, **options) as engine:
        (head,), replayer = engine._runner._neighbours, engine._runner.replayer
        for own in (head.replayer, None):
            head.replayer, plain_steps = own, engine.stats().steps - replayer.steps
            runs.append([])
            guessed = generate(engine, *requests).ticket.guessed
            assert 0 < guessed.accepted < guessed.drafted
            # The prompts' step alone, though after a miss only some rows get logits.
            assert engine.stats().steps - replayer.steps <= plain_steps + 1
            assert own is None or own.steps > 12
    replayed, plain = map(np.concatenate, runs)
    errors = np.linalg.norm(replayed - plain, axis=1) / np.linalg.norm(plain, axis=1)
    assert errors.max() < 0.1  # a row made from the wrong state is off by about 1


def test_steps_with_guesses_alternate_with_overlapped_ones(tmp_path, replays):
    config = KERNEL_SIZES | DELTA | {"quantization": Q4}
    model = write_checkpoint(tmp_path, "qwen3_5", stored_as=mx.bfloat16, **config)
    options = {"dtype": "bfloat16", "max_context": 256, "prefill_step_size": 80}
    request = Request(prompt(9), 40, Sampling(seed=1))
    with running_engine(model, **options) as engine:
        (plain,) = generate(engine, request).tokens
    replays.clear()
    with running_engine(model, speculate="lookup", **options) as engine:
        replies = generate(engine, replace(request, prediction=plain[5:12] + plain[25:32]))
    assert replies.tokens == [plain] and {1, 8} <= set(replays)
    assert 0 < replies.ticket.guessed.accepted < replies.ticket.guessed.drafted
