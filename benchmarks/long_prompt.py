"""One long prompt through HTTP, beside mlx-lm on the same random weights."""

import argparse
import json
import random
import sys
import time
from pathlib import Path

from benchmarks import client

QWEN_4B = Path(__file__).parent / "geometries" / "qwen3.5-4b"


def prompt(tokens: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(256), k=tokens)


def run_mlx_lm(model: str, tokens: int) -> float:
    from benchmarks.peer import stock_model  # which prepares the back end

    stock = stock_model(model)
    import mlx.core as mx
    from mlx_lm.generate import generate_step

    for seed in range(2):  # the first run compiles
        started = time.perf_counter()
        next(generate_step(mx.array(prompt(tokens, seed)), stock, max_tokens=1))
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=str(QWEN_4B), help="a folder with config.json")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument(
        "--peer-tokens",
        type=int,
        default=512,
        help="off Metal, mlx-lm takes minutes over a hybrid's long prompt, so it gets a short one",
    )
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        print(json.dumps(run_mlx_lm(options.model, options.peer_tokens)))
        return

    def report(name: str, tokens: int, seconds: float) -> None:
        print(f"{name:18} {tokens:7} tokens, first in {seconds:6.2f} s: {tokens / seconds:7.0f}/s")

    runs = ("first", options.tokens), ("again", options.tokens), ("short", options.peer_tokens)
    with client.server(options.model, "--random-weights") as url:
        for seed, (name, tokens) in enumerate(runs):  # new prompts, so that none is cached
            ((seconds,),) = client.token_times(url, [prompt(tokens, seed)], 1)
            report(f"pagefit, {name}", tokens, seconds)
    peer_seconds = client.run_peer("benchmarks.long_prompt", *sys.argv[1:])
    report("mlx-lm", options.peer_tokens, peer_seconds)
    print(f"At {options.peer_tokens} tokens: {peer_seconds / seconds:.1f} x mlx-lm")


if __name__ == "__main__":
    main()
