"""32 mixed requests through HTTP, beside mlx-lm's BatchGenerator on the same random weights."""

import argparse
import json
import os
import random
import sys
import time
from pathlib import Path

from benchmarks import client

LLAMA_8B = Path(__file__).parent / "geometries" / "llama-3.1-8b"
GIB = 1 << 30


def mixed_prompts() -> list[list[int]]:
    chance = random.Random(0)
    lengths = [chance.choice([128, 256, 512, 1024, 4096]) for _ in range(32)]
    return [[chance.randrange(256) for _ in range(length)] for length in lengths]


def run_mlx_lm(model: str, new_tokens: int) -> dict[str, float]:
    from benchmarks.peer import stock_model  # which prepares the back end

    stock = stock_model(model)
    import mlx.core as mx
    from mlx_lm.generate import BatchGenerator

    generator = BatchGenerator(stock, max_tokens=new_tokens)
    times: dict[int, list[float]] = {uid: [] for uid in generator.insert(mixed_prompts())}
    while responses := generator.next_generated():
        for response in responses:
            times[response.uid].append(time.perf_counter())
    return {"rate": client.decode_rate(list(times.values())), "peak": mx.get_peak_memory()}


def run_pagefit(model: str, new_tokens: int, share: float) -> dict[str, float]:
    """In a budget of the weights and `share` times the requests' keys and values."""
    tokens = sum(len(prompt) + new_tokens for prompt in mixed_prompts())
    sizes = client.plan(model, "--context", "1024")
    kv_bytes = sizes["kv_bytes"] // 1024 * tokens
    budget = int(sizes["weights_bytes"] + share * kv_bytes)
    with client.server(model, "--random-weights", "--memory-budget", str(budget)) as url:
        times = client.token_times(url, mixed_prompts(), new_tokens)
        health = client.health(url)
    assert all(len(stream) == new_tokens for stream in times)
    print(
        f"Weights {sizes['weights_bytes'] / GIB:.2f} GiB, KV {kv_bytes / GIB:.2f} GiB, budget "
        f"{budget / GIB:.2f} GiB. Requests were set aside {health['set_aside']} times."
    )
    return {"rate": client.decode_rate(times), "peak": health["peak_memory_bytes"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=str(LLAMA_8B), help="a folder with config.json")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--share", type=float, default=1.3, help="of the KV, beside the weights")
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        print(json.dumps(run_mlx_lm(options.model, options.new_tokens)))
        return

    def report(name: str, result: dict[str, float]) -> float:
        rate, peak = result["rate"], result["peak"] / GIB
        print(f"{name:32} {rate:6.0f} tokens/s {32e3 / rate:6.1f} ms a step, peak {peak:.2f} GiB")
        return rate

    ours, peers = (
        report("pagefit", run_pagefit(options.model, options.new_tokens, options.share)),
        [],
    )
    for graphs in "10":
        env = os.environ | {"MLX_USE_CUDA_GRAPHS": graphs}
        peer = client.run_peer("benchmarks.serving", *sys.argv[1:], env=env)
        peers.append(report(f"mlx-lm, MLX_USE_CUDA_GRAPHS={graphs}", peer))
    print(f"Decode throughput: {ours / max(peers):.2f} x mlx-lm's best")


if __name__ == "__main__":
    main()
