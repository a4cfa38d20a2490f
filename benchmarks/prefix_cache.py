"""The time to the first token of a prompt through HTTP: cold, and then repeated."""

import argparse
import json
import statistics
import time
from pathlib import Path
from urllib.request import urlopen

from benchmarks import client
from benchmarks.long_prompt import prompt

MODELS = {
    "dense": ["HuggingFaceTB/SmolLM2-135M-Instruct"],
    # Qwen3.5-4B's head sizes and pattern of layers, in a narrower and shallower model.
    "hybrid": [str(Path(__file__).parent / "geometries" / "qwen3.5-small"), "--random-weights"],
}


def first_token_s(url: str, tokens: list[int]) -> float:
    """Not streamed, because a token that is part of a character sends no text."""
    body = json.dumps({"prompt": tokens, "max_tokens": 1, "temperature": 0}).encode()
    started = time.perf_counter()
    with urlopen(f"{url}/v1/completions", body) as reply:
        reply.read()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    # A whole number of pages is the worst case: all of the last one is computed again.
    parser.add_argument("--tokens", type=int, default=4096)
    options = parser.parse_args()
    for name, arguments in MODELS.items():
        with client.server(*arguments, "--max-context", str(options.tokens + 1)) as url:
            first_token_s(url, prompt(64, seed=1))  # so that the cold run pays for no compiling
            cold, *repeats = (first_token_s(url, prompt(options.tokens, seed=0)) for _ in range(4))
        again = statistics.median(repeats)
        print(f"{name:7} cold {cold:6.2f} s, repeated {again:5.2f} s: {cold / again:.0f} x sooner")


if __name__ == "__main__":
    main()
