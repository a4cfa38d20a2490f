"""Predicted workspace against the measured peak, at real geometries with random weights.

With no folder, each route alone. With one, whole requests through an engine of a few layers.
"""

import argparse
from functools import partial
from pathlib import Path

from pagefit.backend import prepare

prepare()

import mlx.core as mx
import numpy as np

from benchmarks.geometry import cut_to
from pagefit import device
from pagefit.attention import routes
from pagefit.attention.batch import SpanBatch
from pagefit.attention.scoring import Scoring
from pagefit.attention.workspace import RouteWorkspace
from pagefit.config.options import EngineOptions
from pagefit.config.sizes import MIB
from pagefit.core.request import Finished, InvalidRequest, Request, Sampling
from pagefit.core.span import Span, pages_for
from pagefit.core.target import Target
from pagefit.engine.engine import Engine
from pagefit.kv_cache.paged import PagedKV
from pagefit.models.loading.checkpoint import open_config
from pagefit.models.loading.loader import load_model
from pagefit.ops.selfcheck import Heads, expected_kernels
from tests.attention.problem import peak_of
from tests.engine.driver import generate

GPU = device.current_gpu()
EVERY_OPTION = Sampling(top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1.0})


def report(name: str, predicted: int, measured: int) -> None:
    print(f"{name:52}{predicted / MIB:9.1f}{measured / MIB:9.1f}{predicted / measured:7.2f}")


def routes_alone(queries: int, key_counts: list[int]) -> None:
    dtype = mx.bfloat16 if GPU else mx.float32
    for heads, kv_heads, dim in ((16, 4, 256), (32, 8, 128)):
        kernels = expected_kernels(GPU, Heads(heads, kv_heads, dim, dtype), None)
        target = Target(GPU, dtype.size, kernels, bool(GPU) and device.limits(GPU).hopper)
        layer, scoring = RouteWorkspace(target, heads, kv_heads, dim), Scoring(dim**-0.5)
        kv = PagedKV.allocate(pages_for(max(key_counts)), kv_heads, dim, dtype)
        cases = [("composed", 1, queries), ("tiled", 1, queries), ("decode", 32, 1)]
        cases += [("fused", 1, queries), ("fused", 1, queries // 16)] if kernels.fused else []
        for route, sequences, count in cases:
            for keys in key_counts:
                pages = np.arange(pages_for(keys), dtype=np.int32)
                batch = SpanBatch(
                    [Span(keys - count, count, 0, keys, pages)] * sequences, heads, kv_heads
                )
                q = mx.random.normal((sequences * count, heads, dim)).astype(dtype)
                mx.eval(q)
                attend = partial(routes.attend, route, q, kv, batch, scoring, kernels)
                report(
                    f"{heads}/{kv_heads} D{dim} {route}, {sequences} x {count} over {keys}",
                    layer.route_bytes(route, [(count, keys)] * sequences),
                    peak_of(lambda attend=attend: mx.eval(attend())),
                )


def whole_requests(folder: str, tokens: int, chosen: list[str]) -> None:
    with cut_to(
        folder, 6
    ) as scratch:  # enough for every kind of layer, and for one to follow another
        load = partial(load_model, open_config(scratch), random_weights=True)
        # Pools that grew during the request would count as its workspace.
        engine = Engine(
            load, EngineOptions(max_context=tokens, prefix_cache=False, preallocate=True)
        )
        engine.start()
    for route in chosen:
        # With an allowance of its own, a request is paced to its plan and not to the whole reserve.
        request = Request(
            [1] * (tokens - 4),
            4,
            EVERY_OPTION,
            top_logprobs=5,
            route=route,
            workspace_bytes=1 << 50,
        )
        mx.reset_peak_memory()
        resting = engine.baseline_bytes
        try:
            replies = generate(engine, request)
        except InvalidRequest as refusal:
            print(route, refusal)
            continue
        assert replies.endings == [Finished("length")], replies.endings
        plan = replies.ticket.plan(0)
        name = f"{Path(folder).name} {route}, {tokens} by {plan.chunk_tokens}"
        report(name, plan.workspace_bytes, mx.get_peak_memory() - resting)
    engine.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a folder with config.json")
    parser.add_argument("--tokens", type=int, default=8192, help="of the whole request")
    parser.add_argument("--queries", type=int, default=2048)
    parser.add_argument("--keys", type=int, nargs="+", default=[8192, 32768])
    parser.add_argument("--routes", nargs="+", default=["fused", "composed", "tiled"])
    options = parser.parse_args()
    print(f"{mx.device_info()['device_name'] + ', MiB':52}predicted measured  ratio")
    if options.model:
        whole_requests(options.model, options.tokens, options.routes)
    else:
        routes_alone(options.queries, options.keys)


if __name__ == "__main__":
    main()
