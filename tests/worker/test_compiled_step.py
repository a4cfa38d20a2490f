"""Steps that are padded and compiled give what plain ones do."""

import gc

import mlx.core as mx
import pytest

from pagefit.worker import padded, runner
from tests.checkpoints import KERNEL_SIZES, write_checkpoint
from tests.engine.driver import generate, running_engine
from tests.engine.test_engine import prompt
from tests.offload.test_long_context import assert_same, scored

# The smallest for which MLX has a kernel of the delta rule on every GPU.
DELTA = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_hidden_layers": 2,
}


def test_shapes_are_few_and_never_much_too_large():
    assert sorted({padded.bucket(n) for n in range(1, 33)}) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]
    assert all(n <= padded.bucket(n) < padded.MOST_PADDING * n for n in range(1, 5000))


@pytest.mark.parametrize(
    ("family", "bits"),
    [
        ("gemma3_text", None),
        ("qwen3_5", None),
        ("gemma4_text", None),
        ("nemotron_h", None),
        pytest.param("qwen3_moe", 8, marks=pytest.mark.gpu),
    ],
)
def test_padded_steps_give_what_plain_ones_do(
    engine_kernels, tmp_path, monkeypatch, caplog, family, bits
):
    model = write_checkpoint(
        tmp_path, family, **KERNEL_SIZES, **(DELTA if family == "qwen3_5" else {})
    )
    requests = [scored(prompt(n), 6 + i) for i, n in enumerate((1, 3, 30, 60, 9))]
    rows, run = set(), padded.PaddedStep.run_layer

    def watched(step, *arguments):
        rows.add(step.rows)
        return run(step, *arguments)

    monkeypatch.setattr(padded.PaddedStep, "run_layer", watched)
    options = {"kv_bits": bits, "prefill_step_size": 32, "prefix_cache": False}
    with running_engine(model, **options) as engine:
        rows.clear()
        replies = generate(engine, *requests)
        assert rows >= {1, 6} and "self-check" not in caplog.text
        monkeypatch.setattr(runner, "can_pad", lambda *_: False)
        assert_same(replies, generate(engine, *requests), 0.01 if bits else 1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_no_step_leaves_an_array_for_the_garbage_collector(engine_kernels, tmp_path, family):
    """It would stay in the budget until a full collection, which comes seldom."""
    model = write_checkpoint(tmp_path, family, stored_as=mx.bfloat16, **KERNEL_SIZES)
    with running_engine(model, dtype="bfloat16", prefill_route="fused") as engine:
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            generate(engine, scored(prompt(40), 3), scored(prompt(3), 3))
            gc.collect()
        finally:
            gc.set_debug(0)
    garbage, gc.garbage[:] = gc.garbage[:], []
    assert not [held for held in gc.get_referents(*garbage) if isinstance(held, mx.array)]
