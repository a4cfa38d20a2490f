"""Scratch is tested, not trusted: no step allocates more than its blocks say that it may."""

from typing import NamedTuple

import mlx.core as mx
import pytest

from pagefit.core.request import Finished, Request
from pagefit.device.pacing import evaluate_now
from pagefit.layers.attention import Attention
from pagefit.layers.experts import Experts
from pagefit.layers.gated_delta import GatedDelta
from pagefit.layers.mlp import GatedMlp
from pagefit.worker.context import Step, _LayerContext
from tests.checkpoints import DISTINCT, FAMILIES, write_checkpoint
from tests.engine.driver import generate, greedy, running_engine
from tests.engine.test_budget import DTYPE, EVERY_OPTION
from tests.engine.test_engine import prompt
from tests.gpus import REAL_GPU

# Wide enough for activations, and not the fixed slack, to decide the peak.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 128, "head_dim": 64}
# Each block is so much wider than the model that its own figure is most of its part's.
WIDE_BLOCKS = {
    "hidden_size": 256 if REAL_GPU else 64,
    "intermediate_size": 2048,
    "moe_intermediate_size": 1024,
    "num_attention_heads": 8,
    "head_dim": 64,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
FORMATS = {
    "plain": {},
    "quantised": {"quantization": {"bits": 4, "group_size": 64}},
    "mxfp4": {"quantization": {"bits": 4, "group_size": 32, "mode": "mxfp4"}},
}
ROUTES = ["composed", "tiled", "fused"]


@pytest.mark.parametrize(
    ("family", "weights"),
    [(f, name) for f in FAMILIES for name in (FORMATS if f in DISTINCT else ["quantised"])],
)
def test_the_peak_on_every_route_is_at_most_the_prediction(tmp_path, family, weights):
    folder = write_checkpoint(tmp_path, family, stored_as=mx.bfloat16, **SIZES, **FORMATS[weights])
    # The last chunk is short, and takes the decode route like the steps after it.
    tokens, chunk = (2000, 998) if REAL_GPU else (388, 192)
    with running_engine(folder, dtype=DTYPE, prefix_cache=False, prefill_step_size=chunk) as engine:
        for route in ROUTES:
            # With an allowance of its own, a request gets only as much room as its plan says.
            options = {"top_logprobs": 5, "route": route, "workspace_bytes": 1 << 40}
            mx.reset_peak_memory()
            replies = generate(engine, Request(prompt(tokens), 3, EVERY_OPTION, **options))
            assert replies.endings == [Finished("length")]
            predicted = replies.ticket.plan(0).workspace_bytes
            assert predicted / 10 < mx.get_peak_memory() - engine.baseline_bytes <= predicted, route


class Peak(NamedTuple):
    """What one block has allocated in one step, beyond what was alive as it began."""

    block: type
    tokens: int
    measured_bytes: int
    predicted_bytes: int


def block_peaks(folder, monkeypatch):
    """Run a prompt on every route, and wait for each block to end before the next begins."""
    run_layer, peaks, begun, ended = Step.run_layer, [], [], []

    def end_block(x):
        evaluate_now(x)
        if begun:
            active_bytes, predicted_bytes = begun.pop()
            ended.append((max(mx.get_peak_memory() - active_bytes, 0), predicted_bytes))

    def begin_block(context, index, x):
        end_block(x)
        mx.reset_peak_memory()
        begun.append((mx.get_active_memory(), context.block_bytes[index]))

    def measure_layer(step, layer, *arguments):
        end_block(output := run_layer(step, layer, *arguments))
        for part, sizes in zip(step._resident.geometry.layers[layer], ended, strict=True):
            peaks.append(Peak(type(part.block), step.rows, *sizes))
        ended.clear()
        return output

    # The short last chunk takes the decode route. A GPU's steps after it are compiled as a whole.
    chunk = 998 if REAL_GPU else 128
    with running_engine(folder, dtype=DTYPE, prefix_cache=False, prefill_step_size=chunk) as engine:
        engine._runner.replayer = None  # on CUDA, which would take that chunk as a whole too
        monkeypatch.setattr(_LayerContext, "begin_block", begin_block)
        monkeypatch.setattr(Step, "run_layer", measure_layer)
        for route in ROUTES if REAL_GPU else ROUTES[:2]:
            replies = generate(engine, greedy(prompt(chunk + 4), 2, route=route))
            assert replies.endings == [Finished("length")]
    assert {chunk, 4} <= {peak.tokens for peak in peaks}
    return peaks


def overruns(peaks):
    return [peak for peak in peaks if peak.measured_bytes > peak.predicted_bytes]


@pytest.mark.usefixtures("portable")  # which takes more than the CPU's kernels
@pytest.mark.parametrize("weights", FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_block_allocates_at_most_its_own_prediction(tmp_path, monkeypatch, family, weights):
    sizes = WIDE_BLOCKS | FORMATS[weights]
    if family in (
        "qwen2",
        "lfm2",
        "lfm2_moe",
        "phi3",
    ):  # mlx-lm gives them heads that add up to the hidden size
        sizes |= {"num_attention_heads": sizes["hidden_size"] // 64, "num_key_value_heads": 1}
    folder = write_checkpoint(tmp_path, family, stored_as=mx.bfloat16, **sizes)
    assert overruns(block_peaks(folder, monkeypatch)) == []


@pytest.mark.usefixtures("portable")
@pytest.mark.skipif(bool(REAL_GPU), reason="the room for a GPU's split matmuls hides these blocks")
@pytest.mark.parametrize(
    ("family", "block"),
    [("llama", Attention), ("llama", GatedMlp), ("qwen3_moe", Experts), ("qwen3_5", GatedDelta)],
)
def test_a_block_that_claims_no_scratch_is_caught(tmp_path, monkeypatch, family, block):
    monkeypatch.setattr(block, "scratch_bytes", lambda *_: 0)
    peaks = block_peaks(write_checkpoint(tmp_path, family, **WIDE_BLOCKS), monkeypatch)
    assert {peak.block for peak in overruns(peaks)} == {block}
