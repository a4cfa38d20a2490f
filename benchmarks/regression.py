"""This checkout's speed through HTTP, beside the last release's or its own under other flags.

The two servers take turns on the device.
"""

import argparse
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from benchmarks.client import (
    ROOT,
    decode_rate,
    first_token_s,
    print_comparison,
    server_of,
    token_times,
)
from pagefit.commands.serving_benchmark.load import Load, prompt, step_s

LLAMA_8B = ROOT / "benchmarks" / "geometries" / "llama-3.1-8b"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a folder that holds another pagefit package")
    parser.add_argument("--model", type=Path, default=LLAMA_8B, help="a folder with config.json")
    parser.add_argument("--memory-budget", default="30GiB", help="for each of the two servers")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--long-tokens", type=int, default=Load.long_tokens, help="scales the mix")
    parser.add_argument("--other-flags", default="", help="such as --other-flags=--preallocate")
    options = parser.parse_args()
    load = Load(long_tokens=options.long_tokens)
    flags = [f"--model={options.model.resolve()}", f"--memory-budget={options.memory_budget}"]
    flags += ["--random-weights", "--no-prefix-cache", "--log-level=warning"]
    steps_ms, rates, firsts_s, long_steps_ms = (defaultdict(list) for _ in range(4))
    long_prompt = prompt(load.long_tokens)
    with ExitStack() as servers:
        urls = {}
        sides = {"other": (options.other, options.other_flags.split()), "this": (ROOT, [])}
        for name, (folder, own) in sides.items():
            urls[name] = servers.enter_context(server_of(folder, *flags, *own))
        for url in urls.values():  # so that pools have grown, and everything is compiled
            token_times(url, load.mixed_prompts(), load.new_tokens)
            first_token_s(url, long_prompt)
        for index in range(options.runs):
            for name, url in sorted(urls.items(), reverse=index % 2 == 1):
                (alone,) = token_times(url, [load.short_prompt()], load.new_tokens)
                mixed = token_times(url, load.mixed_prompts(), load.new_tokens)
                steps_ms[name].append(1e3 * step_s(alone))
                rates[name].append(decode_rate(mixed))
                (long,) = token_times(url, [long_prompt], load.new_tokens // 4)
                firsts_s[name].append(long[0])
                long_steps_ms[name].append(1e3 * step_s(long))
    print_comparison(
        {
            "One stream, ms a step": steps_ms,
            "32 mixed, tokens/s": rates,
            "The long prompt, s": firsts_s,
            "After it, ms a step": long_steps_ms,
        }
    )


if __name__ == "__main__":
    main()
