"""Where a CUDA card's time goes in a long prompt and in decoding, kernel by kernel.

It needs PyTorch, whose profiler sees every kernel of the process.
"""

import argparse
import re
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pagefit.backend import prepare

prepare()

from torch.profiler import DeviceType, ProfilerActivity, profile

from pagefit.commands.race.load import prompt
from pagefit.engine.engine import Engine
from pagefit.engine.options import EngineOptions
from pagefit.models.checkpoint import open_config
from pagefit.models.loader import load_model
from tests.engine.driver import generate, greedy

LLAMA_8B = Path(__file__).parent / "geometries" / "llama-3.1-8b"


def kernels_of(work: Callable[[], object]) -> list[tuple[float, float, str]]:
    """Each one's start and end in microseconds, and its name, in order."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
        time.sleep(0.05)
    events = profiler.profiler.kineto_results.events()
    on_card = [event for event in events if event.device_type() == DeviceType.CUDA]
    origin = min(event.start_ns() for event in on_card)
    return sorted(
        ((e.start_ns() - origin) / 1e3, (e.start_ns() + e.duration_ns() - origin) / 1e3, e.name())
        for e in on_card
    )


def report(title: str, kernels: list[tuple[float, float, str]], rows: int = 12) -> None:
    """Where kernels overlap, the time goes to the one that started first."""
    spent, calls, reached = Counter[str](), Counter[str](), kernels[0][0]
    for start, end, name in kernels:
        name = re.sub(
            r"void |mlx::core::|cu::|custom_kernel_|_[0-9a-f]{8}_sm_\w+?(?=_)|\(.*", "", name
        )
        spent["idle"] += max(start - reached, 0)
        spent[name] += max(end - max(start, reached), 0)
        calls[name] += 1
        reached = max(reached, end)
    print(f"\n{title}: {spent.total() / 1e3:.1f} ms on the card")
    for name, us in spent.most_common(rows):
        print(f"{us / 1e3:9.1f} ms {us / spent.total():6.1%} {calls[name]:7} x {name[:70]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=str(LLAMA_8B), help="a folder with config.json")
    parser.add_argument("--tokens", type=int, default=32768)
    options = parser.parse_args()
    load = partial(load_model, open_config(options.model), random_weights=True)
    engine = Engine(load, EngineOptions(prefix_cache=False))
    engine.start()
    for title, request in {
        f"A prompt of {options.tokens:,} tokens": greedy(prompt(options.tokens), 1),
        "100 steps of one stream": greedy(prompt(1), 100),
    }.items():
        generate(engine, request)
        report(title, kernels_of(partial(generate, engine, request)))
    engine.stop()


if __name__ == "__main__":
    main()
