"""Ranks as threads of this process: all of the real code but the ring, and far cheaper."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import mlx.core as mx
import numpy as np

from pagefit.engine.engine import Engine
from pagefit.engine.options import EngineOptions
from pagefit.engine.ranks.follower import follow
from pagefit.link import Link
from pagefit.models.checkpoint import open_checkpoint
from pagefit.models.loader import load_rank

PATIENCE_S = 60


class ThreadLink(Link):
    def __init__(self, rank, barrier, table):
        self.rank, self.size, self.failure = rank, barrier.parties, None
        self._timeout_s, self._barrier, self._table = PATIENCE_S, barrier, table

    def _collect(self, operation, x):
        combine = {
            mx.distributed.all_sum: partial(np.sum, axis=0),
            mx.distributed.all_min: partial(np.min, axis=0),
            mx.distributed.all_gather: np.concatenate,
        }[operation]
        self._table[self.rank] = np.array(x.astype(mx.float32) if x.dtype == mx.bfloat16 else x)
        try:
            self._barrier.wait(PATIENCE_S)
            result = combine(self._table)
            self._barrier.wait(PATIENCE_S)
        except threading.BrokenBarrierError:
            raise self.sever("A rank has gone.") from None
        return mx.array(result).astype(x.dtype)


def links(ranks):
    barrier, table = threading.Barrier(ranks), [None] * ranks
    return barrier, [ThreadLink(rank, barrier, table) for rank in range(ranks)]


@contextmanager
def ranked_engine(folder, ranks, parallel, *, adapter=None, last_rank=None, **options):
    """`last_rank` has options that differ on that rank."""
    checkpoint = open_checkpoint(str(folder), adapter_path=adapter)
    barrier, (first, *others) = links(ranks)

    def load(link):
        return load_rank(link, parallel, checkpoint, dtype="float32")

    def run(link):
        own = options | ((last_rank or {}) if link.rank == ranks - 1 else {})
        try:
            follow(load(link), EngineOptions(**own))
        except BaseException:
            barrier.abort()
            raise
        finally:
            mx.clear_streams()

    engine = Engine(partial(load, first), EngineOptions(**options), on_failure=barrier.abort)
    with ThreadPoolExecutor(ranks) as threads:
        followers = [threads.submit(run, link) for link in others]
        try:
            engine.start()
        except BaseException:
            barrier.abort()
            raise
        try:
            yield engine
        finally:
            engine.stop()
    for follower in followers:
        assert bool(follower.exception()) == bool(engine.failure), follower.exception()
