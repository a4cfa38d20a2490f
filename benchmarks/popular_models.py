"""Decode steps and a long prompt on the models that people run, through HTTP, beside mlx-lm.

Weights are random, in the published geometries. All servers start together, and then take turns
on the device; after them mlx-lm's processes do the same. So the device must hold all the models.
Any other model than the usual five is timed with one stream, and no long prompt.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.client import decode_rate, first_token_s, server, token_times
from benchmarks.geometry import GEOMETRIES, cut_to
from pagefit.backend.installation import has_cuda
from pagefit.commands.serving_benchmark.load import prompt

STREAMS = {  # by model, the batches to time
    "llama-3.1-8b-4bit": [1, 8],
    "qwen3.8-27b-4bit": [1, 8, 32],
    "qwen3.6-35b-a3b-4bit": [1, 32],
    "qwen3.5-4b-4bit": [1],
    "qwen3-0.6b": [1],
}
SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.95}
PROMPT_TOKENS, PEER_NEW_TOKENS = 128, 32
LONG = "long prompt, s"
# The best run of the long prompt counts. mlx-lm starts no other once it has taken so many seconds.
LONG_RUNS, PEER_LONG_S = 3, 10

Figures = dict[str, float]


def prompts(count: int) -> list[list[int]]:
    return [prompt(PROMPT_TOKENS, seed) for seed in range(count)]


def measure(url: str, model: Path, streams: list[int], options: argparse.Namespace) -> Figures:
    """The first run at each size has the pauses in which pools grow, and the second is timed."""
    figures, stall_s = {}, 0.0
    for count in streams:
        first, timed = (
            token_times(url, prompts(count), options.new_tokens, **SAMPLING) for _ in range(2)
        )
        stall_s = max(stall_s, *(b - a for times in first for a, b in pairwise([0, *times])))
        figures[f"{count} at once, ms"] = 1e3 * count / decode_rate(timed)
    if model.name not in STREAMS:
        return figures
    long_s = [first_token_s(url, prompt(options.long_tokens, seed)) for seed in range(LONG_RUNS)]
    return figures | {LONG: min(long_s), "longest wait, s": max(stall_s, long_s[0] - min(long_s))}


def ours(models: dict[Path, list[int]], options: argparse.Namespace) -> list[Figures]:
    def flags(model: Path) -> list[str]:
        # Room for just this load, so that all the servers fit on the device together.
        tokens = options.long_tokens + max(models[model]) * (PROMPT_TOKENS + options.new_tokens)
        limits = f"--kv-cache-tokens={tokens}", f"--decode-concurrency={max(models[model])}"
        return [
            f"--model={model}",
            "--random-weights",
            "--no-prefix-cache",
            "--memory-budget=90%",
            "--log-level=warning",
            *limits,
        ]

    with ExitStack() as servers, ThreadPoolExecutor(len(models)) as threads:
        urls = list(threads.map(lambda m: servers.enter_context(server(*flags(m))), models))
        return [
            measure(url, model, models[model], options)
            for model, url in zip(models, urls, strict=True)
        ]


def peers(
    models: dict[Path, list[int]], long_tokens: int, settings: dict[str, str]
) -> list[Figures]:
    """Each process compiles and loads its model, and then waits for its turn."""
    with ExitStack() as stack:
        processes = []
        for model, streams in models.items():
            question = json.dumps([str(model), streams, long_tokens])
            command = [sys.executable, "-m", __spec__.name, "--peer", question]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes.append(
                stack.enter_context(subprocess.Popen(command, env=os.environ | settings, **pipes))
            )
        for process in processes:
            process.stdout.readline()
        answers = []
        for process in processes:
            answers.append(json.loads(process.communicate("\n")[0] or "{}"))
            print(settings, answers[-1], file=sys.stderr)
        return answers


def peer(folder: str, streams: list[int], long_tokens: int) -> None:
    from benchmarks.peer import stock_model  # noqa: I001  (it must load MLX first)

    import mlx.core as mx
    from mlx_lm.generate import BatchGenerator, generate_step
    from mlx_lm.sample_utils import make_sampler

    sampler = make_sampler(SAMPLING["temperature"], SAMPLING["top_p"], top_k=SAMPLING["top_k"])
    has_long_prompt = Path(folder).name in STREAMS

    def step_ms(model: Any, count: int, tokens: int) -> float:
        """One stream takes mlx-lm's plain loop, which is its faster."""
        if count == 1:
            steps = generate_step(
                mx.array(prompts(1)[0]), model, max_tokens=tokens, sampler=sampler
            )
            return 1e3 / decode_rate([[time.perf_counter() for _ in steps]])
        generator = BatchGenerator(
            model, max_tokens=tokens, sampler=sampler, prefill_batch_size=count
        )
        times = {uid: [] for uid in generator.insert(prompts(count))}
        while responses := generator.next_generated():
            for response in responses:
                times[response.uid].append(time.perf_counter())
        generator.close()
        return 1e3 * count / decode_rate(list(times.values()))

    def steps(model: Any, tokens: int) -> Figures:
        return {f"{count} at once, ms": step_ms(model, count, tokens) for count in streams}

    def long_prompt_s(model: Any) -> float:
        started = time.perf_counter()
        next(generate_step(mx.array(prompt(long_tokens)), model, max_tokens=1))
        return time.perf_counter() - started

    def limit_memory(share: float) -> None:
        """MLX would fill the whole card with its cache, and the others' weights are on it."""
        if free_bytes := mx.device_info().get("free_memory"):
            mx.set_memory_limit(mx.get_active_memory() + int(free_bytes * share))

    def compile_kernels() -> None:
        """A few layers need the same kernels as all, and read a long prompt much sooner."""
        with cut_to(folder, 4) as shorter:
            model = stock_model(shorter)
        limit_memory(1 / 8)
        steps(model, 4)
        long_prompt_s(model)

    if has_long_prompt:
        compile_kernels()
        mx.clear_cache()
    limit_memory(3 / 4)
    model = stock_model(folder)
    mx.clear_cache()
    print("ready", flush=True)
    sys.stdin.readline()
    limit_memory(3 / 4)
    steps(model, 4)
    figures, long_s = steps(model, PEER_NEW_TOKENS), []
    while has_long_prompt and len(long_s) < LONG_RUNS and sum(long_s) < PEER_LONG_S:
        long_s.append(long_prompt_s(model))
        figures[LONG] = min(long_s)
    print(json.dumps(figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(STREAMS), help="names, or folders")
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--long-tokens", type=int, default=8192)
    parser.add_argument("--alone", action="store_true", help="leave mlx-lm out")
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        peer(*json.loads(options.peer))
        return
    models = {GEOMETRIES / name: STREAMS.get(name, [1]) for name in options.models}
    own = ours(models, options)
    print(json.dumps(own), file=sys.stderr)
    # Whether CUDA graphs help mlx-lm depends on the figure and the host, so its best one counts.
    settings = [{"MLX_USE_CUDA_GRAPHS": on} for on in "01"] if has_cuda() else [{}]
    others = [peers(models, options.long_tokens, each) for each in settings if not options.alone]
    print(f"{'':42}{'pagefit':>9}{'mlx-lm':>9}{'ratio':>7}")
    for model, figures, *theirs in zip(models, own, *others, strict=True):
        for name, value in figures.items():
            best = min((run[name] for run in theirs if name in run), default=None)
            beside = f"{best:9.2f}{best / value:7.2f}" if best else ""
            print(f"{model.name:24}{name:18}{value:9.2f}{beside}")


if __name__ == "__main__":
    main()
