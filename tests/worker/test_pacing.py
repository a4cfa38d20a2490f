"""The pacer keeps MLX under a ceiling of memory, and the device busy."""

import mlx.core as mx
import pytest

from pagefit.device import pacing
from pagefit.device.pacing import Pacer
from tests.attention.problem import peak_of
from tests.checkpoints import KERNEL_SIZES, write_checkpoint
from tests.engine.driver import generate, greedy, running_engine
from tests.gpus import REAL_GPU


def test_the_pacer_keeps_a_long_chain_under_its_ceiling():
    x = mx.ones(1 << 20)
    mx.eval(x)

    def chain(ceiling_bytes):
        pacer, y = Pacer(mx.get_active_memory() + ceiling_bytes, runs_ahead=bool(REAL_GPU)), x
        for _ in range(30):
            pacer.make_room(2 * x.nbytes, y)
            y = mx.concatenate([y[1:], y[:1]]) + y
        pacer.launch(y)

    assert peak_of(lambda: chain(3 * x.nbytes + 4096)) <= 3 * x.nbytes + 4096


class Queue:
    """Stands in for MLX with a device that ends a launch only when it is waited for."""

    array = stop_gradient = staticmethod(lambda _: object())

    def __init__(self):
        self.launches, self.unlaunched_bytes, self.depths = {}, 0, []

    def get_active_memory(self):
        return sum(self.launches.values())

    def async_eval(self, built, marker):
        self.depths.append(len(self.launches))
        self.launches[marker], self.unlaunched_bytes = self.unlaunched_bytes, 0

    def eval(self, marker):
        del self.launches[marker]

    def synchronize(self):
        self.launches.clear()


@pytest.mark.parametrize(("room_blocks", "deepest"), [(3, 2), (100, 4)])
def test_the_pacer_neither_drains_the_device_nor_runs_far_ahead(monkeypatch, room_blocks, deepest):
    monkeypatch.setattr(pacing, "mx", queue := Queue())
    block_bytes = 300 << 20
    pacer = Pacer(room_blocks * block_bytes, runs_ahead=True)
    for _ in range(40):
        pacer.make_room(block_bytes)
        queue.unlaunched_bytes += block_bytes
        assert queue.get_active_memory() + queue.unlaunched_bytes <= pacer.ceiling_bytes
    assert len(queue.depths) == 39
    assert (min(queue.depths[1:]), max(queue.depths)) == (1, deepest)


def test_the_pacer_drains_the_device_when_it_has_no_launch_to_wait_for(monkeypatch):
    monkeypatch.setattr(pacing, "mx", queue := Queue())
    pacer, queue.unlaunched_bytes = Pacer(10, runs_ahead=True), 8
    pacer.launch(())
    pacer.forget_launches()
    monkeypatch.setattr(queue, "eval", lambda marker: queue.launches[marker] and 1 / 0)
    pacer.make_room(8)
    assert queue.get_active_memory() == 0


def test_a_steps_end_leaves_the_device_its_work_while_the_next_step_is_prepared(monkeypatch):
    monkeypatch.setattr(pacing, "mx", queue := Queue())
    pacer = Pacer(1 << 40, runs_ahead=True)
    for _ in range(3):
        for _ in range(10):
            pacer.launch(())
            assert len(queue.launches) <= 4
        layers = set(queue.launches)
        pacer.launch((), ends_step=True)
        pacer.launch((), ends_step=True)
        assert layers < set(queue.launches)


def test_steps_that_are_launched_whole_at_their_end_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(pacing, "mx", queue := Queue())
    pacer = Pacer(1 << 40, runs_ahead=True)
    for _ in range(20):
        pacer.launch((), ends_step=True)
    assert len(queue.launches) == 6


def test_a_prompts_logits_and_sampling_both_end_its_step(engine_kernels, tmp_path, monkeypatch):
    endings, launch = [], Pacer.launch

    def watched(pacer, built, *, ends_step=False):
        endings.append(ends_step)
        launch(pacer, built, ends_step=ends_step)

    with running_engine(write_checkpoint(tmp_path, **KERNEL_SIZES)) as engine:
        monkeypatch.setattr(Pacer, "launch", watched)
        generate(engine, greedy(list(range(40)), 1))
    assert endings[-2:] == [True, True] and sum(endings) == 2
