"""One layer's attention over spread pages, on each implementation of the kernels."""

import threading

import mlx.core as mx
import numpy as np

from pagefit.attention.plan import LayerGroup, Span, StepPlan, pages_for
from pagefit.attention.policy import Kernels
from pagefit.attention.pool import PagedKV
from pagefit.attention.spread import SpreadStep
from pagefit.attention.step import Pools
from tests.attention.problem import Problem, host, relative_l2
from tests.attention.test_prefill import TOLERANCE
from tests.ranks.threads import on_every_rank

RANKS = 3
PAGES = np.array([4, 0, 3, 1, 6], np.int32)  # of which rank 2 has none
CHUNKS = [(0, 70), (70, 130), (130, 131)]


def attend_in_chunks(problem, gpu):
    """Every rank's output for all of the problem's tokens."""
    mx.eval(problem.q, problem.k, problem.v)
    kernels, turn = Kernels(gpu, gpu, gpu), threading.Lock()

    def work(link):
        collect = link._collect

        def out_of_turn(operation, x):
            mx.eval(x)
            turn.release()
            try:
                return collect(operation, x)
            finally:
                turn.acquire()

        link._collect, outputs = out_of_turn, []
        with turn:  # the emulator runs one kernel at a time
            pools = Pools({0: PagedKV.allocate(3, 2, 64, mx.bfloat16)}, {})
            for start, end in CHUNKS:
                route = "decode" if end - start == 1 else "fused" if gpu else "tiled"
                span = Span(start, end - start, 0, end, PAGES[: pages_for(end)])
                plan = StepPlan((route,), ((span,),))
                step = SpreadStep(plan, [LayerGroup((0,))], pools, 4, kernels, None, link)
                q, k, v = (x[0][start:end] for x in (problem.q, problem.k, problem.v))
                outputs.append(host(step.attend(0, q, k, v, problem.scoring)))
        return np.concatenate(outputs)

    return on_every_rank(RANKS, work)


def test_all_ranks_get_the_same_right_answer(gpu):
    problem = Problem.random([(131, 131)], dtype=mx.bfloat16)
    first, *others = attend_in_chunks(problem, gpu)
    assert relative_l2(first, problem.reference()) <= TOLERANCE[mx.bfloat16]
    assert all(np.array_equal(first, other) for other in others)
