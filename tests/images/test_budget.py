"""The encoder's part of the budget: taken at the first image, never exceeded, and given back."""

import json
import threading
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.geometry import GEOMETRIES
from pagefit.commands.plan import plan
from pagefit.config.settings import Settings
from pagefit.config.sizes import GIB, MIB, Budget
from pagefit.core.images import InputImage
from pagefit.core.request import ContextTooLong, InvalidRequest, Request
from pagefit.core.target import Kernels, Target
from pagefit.device.pacing import evaluate_now
from pagefit.engine import elastic
from pagefit.engine.sketch import Sketch
from pagefit.errors import StartupError
from pagefit.models.loading.checkpoint import open_config
from pagefit.models.loading.loader import load_model
from pagefit.models.vision.files import ENCODERS, Vision
from pagefit.models.vision.tower import Tower
from pagefit.server.opening import start_engine
from tests.engine.driver import Replies, generate, greedy, running_engine
from tests.images.oracle import CONVERSATIONS, MODELS, write_model
from tests.images.test_families import assert_as_the_oracle, encoded_images, request
from tests.offload.test_long_context import assert_same, scored
from tests.server.harness import wait_until


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return write_model(folder, "qwen3_5", max_position_embeddings=1 << 17)


def planned(model, context=None, images=0, **settings):
    return plan(Settings(model=str(model), **settings), context, "cpu", images=images)


def test_plans_for_text_do_not_change_and_images_are_counted_when_asked_for(model):
    text, seeing = (planned(model, 500, images, memory_budget="48MiB") for images in (0, 3))
    assert text == planned(model, 500, memory_budget="48MiB", max_image_tokens=0)
    assert (text.encoder_bytes, seeing.image_tokens, seeing.context) == (0, 300, 800)
    assert seeing.peak_bytes > text.peak_bytes + seeing.encoder_bytes > text.peak_bytes
    assert seeing.max_context < text.max_context and seeing.most_bytes <= 48 * MIB
    assert "no room for images" in planned(model, 100, 1, memory_budget="12MiB").reason
    with pytest.raises(StartupError, match="reads only text"):
        planned(model, 500, 1, max_image_tokens=0)


@pytest.mark.parametrize("more", [{}, {"long_context": True}], ids=["resident", "long"])
def test_the_pools_make_room_at_the_first_image_and_get_it_back_when_idle(model, more, tmp_path):
    options = {"memory_budget": Budget(48 * MIB), "preallocate": True, "shrink_after": 0.3}
    options |= more and more | {"spill_dir": tmp_path}
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    with running_engine(model, **options) as engine:
        for_text, leases = engine.stats().pages_total, engine._runner.arena.leases
        assert not leases.get("encoder")
        resting_bytes = engine.baseline_bytes
        assert_as_the_oracle(engine, model, "qwen3_5")
        assert leases["encoder"] and engine.stats().pages_total < for_text
        wait_until(lambda: engine.stats().pages_total == for_text)
        assert not leases["encoder"]
        wait_until(lambda: engine.baseline_bytes == pytest.approx(resting_bytes, abs=20_000))
        assert_as_the_oracle(engine, model, "qwen3_5", ["one"])
        assert mx.get_peak_memory() - before <= 48 * MIB


@pytest.mark.parametrize(
    "options", [{}, {"memory_budget": Budget(96 * MIB)}], ids=["room to spare", "pools give room"]
)
def test_the_first_image_waits_for_nobody_and_keeps_the_prefix_cache(model, options, monkeypatch):
    monkeypatch.setattr("pagefit.memory.arena.LEAST_POOL_BYTES", 5 * MIB)
    text = scored(list(range(200)), 4)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    with running_engine(model, **options) as engine:
        expected, for_text = generate(engine, text), engine.stats()
        stream = Replies(engine, [greedy([5] * 40, 50_000)])
        stream.wait(lambda: stream.events[0])
        assert_as_the_oracle(engine, model, "qwen3_5", ["one"])
        # The pools' arrays have become smaller too, with pages in use.
        assert (engine.stats().pages_total < for_text.pages_total) == bool(options)
        assert (engine.stats().pages_allocated < for_text.pages_allocated) == bool(options)
        assert_same(again := generate(engine, text), expected)
        assert again.ticket.cached_tokens(0) == 192
        assert not stream.ended() and not engine.stats().preemptions
    assert mx.get_peak_memory() - before <= 96 * MIB


def test_a_queue_of_text_leaves_the_encoder_alone_if_no_more_would_run_without(model, monkeypatch):
    monkeypatch.setattr(elastic, "_STRETCH_LINGERS_S", 0)
    with running_engine(model, decode_concurrency=2) as engine:
        assert_as_the_oracle(engine, model, "qwen3_5", ["one"])
        generate(engine, *(greedy([token] * 9, 4) for token in range(5)))
        assert engine._runner.arena.leases["encoder"]


def test_with_several_models_the_first_image_waits_for_nobody(model, tmp_path):
    other = write_model(tmp_path, "idefics3")
    settings = Settings(model=str(model), models=[{"model": str(other)}], speculate="off")
    host, catalog = start_engine(settings, load_model)
    try:
        engine = catalog.for_chat(None).engine
        stream = Replies(engine, [greedy([5] * 40, 8000)])
        stream.wait(lambda: stream.events[0])
        assert_as_the_oracle(engine, model, "qwen3_5", ["one"])
        assert not stream.ended()
    finally:
        host.stop()


def test_requests_take_turns_at_the_encoder_and_one_that_leaves_gives_up_its_turn(model):
    decoded, gate = [], threading.Event()

    def asking(name, *seeds):
        def pixels(image):
            decoded.append(name)
            assert gate.wait(60)
            return image.pixels()

        own = request(model, [(seed, 40, 40) for seed in seeds], 1)
        return replace(own, images=tuple(replace(i, pixels=partial(pixels, i)) for i in own.images))

    with running_engine(model, prefix_cache=False) as engine:
        gone = Replies(engine, [asking("gone", 9)])
        wait_until(lambda: decoded)
        gone.ticket.cancel()
        both = Replies(engine, [asking("many", 1, 2, 3), asking("one", 4)])
        wait_until(lambda: engine.stats().running == 2)
        gate.set()
        both.wait(both.ended)
        assert decoded == ["gone", "many", "one", "many", "many"]
        assert encoded_images(engine) == 4


@pytest.mark.parametrize(("letters", "steps"), [(40, 1), (300, 2)])
def test_only_a_long_text_is_read_while_the_image_behind_it_is_encoded(
    model, letters, steps, monkeypatch
):
    monkeypatch.setattr("pagefit.engine.images._TURN_S", 0)
    with running_engine(model, prefix_cache=False, prefill_step_size=512) as engine:
        launch = Mock(wraps=engine._runner.launch)
        monkeypatch.setattr(engine._runner, "launch", launch)
        generate(engine, request(model, ["x" * letters, (1, 40, 40), "?"], 1))
    assert launch.call_count == steps


def test_a_text_request_does_not_wait_for_the_image_of_one_that_shares_its_prefix(model):
    gate, seeing = threading.Event(), request(model, ["s" * 150, (1, 40, 40), "?"], 1)
    (image,) = seeing.images
    held = replace(image, pixels=lambda: gate.wait(60) and image.pixels())
    with running_engine(model) as engine:
        first = Replies(engine, [replace(seeing, images=(held,))])
        wait_until(lambda: engine.stats().running)
        text = generate(engine, request(model, ["s" * 150 + " Hello"], 1))
        assert text.ticket.cached_tokens(0) and not first.ended()
        gate.set()


def test_a_stream_goes_on_while_an_image_is_encoded(model, monkeypatch):
    monkeypatch.setattr("pagefit.engine.images._TURN_S", 0)
    counts, attend = [], Tower.attend

    def counting(*arguments):
        counts.append(len(stream.events[0]))
        return attend(*arguments)

    monkeypatch.setattr(Tower, "attend", counting)
    with running_engine(model, speculate="off") as engine:
        stream = Replies(engine, [greedy([5] * 40, 50_000)])
        stream.wait(lambda: stream.events[0])
        assert_as_the_oracle(engine, model, "qwen3_5", ["one"])
    assert counts[0] < counts[1]


@pytest.mark.parametrize("options", [{}, {"long_context": True}], ids=["resident", "long"])
@pytest.mark.parametrize("gib", [16, 17, 22])
def test_the_longest_context_with_images_has_chunks_that_hold_a_whole_one(gib, options, tmp_path):
    """Gemma 4 26B-A4B on Metal, whose images see both ways."""
    text = json.loads((GEOMETRIES / "gemma-4-26b-a4b-4bit" / "config.json").read_text())
    config = {"model_type": "gemma4", "quantization": text["quantization"]}
    config["text_config"] = text | {"use_bidirectional_attention": "vision"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"vision_config": {"head_dim": 72}}))
    settings = Settings(model=str(tmp_path), random_weights=True, **options)
    sketch = Sketch.of(settings, open_config(str(tmp_path)), "metal")
    admission = sketch.admission(gib * GIB, gib * GIB)
    image, longest = (
        InputImage((range(5, 285),), b"", list, is_whole=True),
        admission.images.max_context,
    )
    for tokens in (300, longest - 1):
        sequence = admission.sequence(Request([1] * tokens, None, images=(image,)))
        plans = [planner(tokens) for planner in sequence.planners.values()]
        assert all(plan.chunk_tokens >= 280 for plan in filter(None, [*plans, sequence.long_plan]))
        assert sequence.final_length == longest


def test_what_cannot_fit_beside_the_encoder_is_refused_with_the_way_out(model):
    asked = request(model, CONVERSATIONS["one"])
    refused = pytest.raises(InvalidRequest, match=r"no room for images.*--max-image-tokens")
    with running_engine(model, memory_budget=Budget(12 * MIB)) as engine, refused:
        generate(engine, asked)
    with running_engine(model, memory_budget=Budget(48 * MIB)) as engine:
        long = replace(asked, prompt=[*asked.prompt, *[5] * engine.image_room.max_context])
        with pytest.raises(ContextTooLong, match="with images"):
            generate(engine, long)


def test_old_images_rows_give_way_and_are_never_counted_as_a_steps_workspace(model):
    with running_engine(model, prefix_cache=False) as engine:
        held = []
        for seed in range(12):
            generate(engine, request(model, [(seed, 80, 80)], 1))
            held.append(engine.baseline_bytes)
    # Each has 100 tokens of 64 floats, and four are kept.
    assert np.diff(held).tolist() == pytest.approx([25_600] * 3 + [0] * 8, abs=2048)


def test_an_encoder_that_fails_ends_only_its_own_requests(model):
    asked = request(model, CONVERSATIONS["one"])
    broken = replace(asked, images=(replace(asked.images[0], digest=b"", pixels=list),))
    with running_engine(model) as engine:
        assert "failed" in generate(engine, broken).endings[0].message
        assert_as_the_oracle(engine, model, "qwen3_5")


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "gemma4"])
def test_an_encoder_allocates_no_more_than_is_predicted(name, is_native, request):
    if not is_native:
        request.getfixturevalue("portable")
    config = json.loads(json.dumps(MODELS[name]["config"]))
    config["vision_config"] |= {"hidden_size": 128, "intermediate_size": 512, "image_size": 160}
    config["vision_config"] |= {"head_dim": 64}
    encoder, target = ENCODERS[name](config, {}, 64), Target(None, 4, Kernels())
    vision, most = Vision(encoder, 64, None, {}), 600
    scaling = encoder.scaling((900, 700), most)
    pixels = [np.zeros((*scaling.steps[-1][::-1], 3), np.uint8)]
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    tower = finished(vision.read(mx.float32, target))
    mx.eval(finished(encoder.encode(tower, pixels)))
    predicted = vision.weights_bytes(target) + vision.scratch_bytes(most, target)
    assert predicted / 8 < mx.get_peak_memory() - before <= predicted


def finished(work):
    try:
        while True:
            evaluate_now(next(work))
    except StopIteration as end:
        return end.value
