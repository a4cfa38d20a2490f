"""The HTTP client of `pagefit bench`, re-exported, and helpers that only these scripts need."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

from pagefit.commands.serving_benchmark.client import (
    first_token_s,
    health,
    run_module,
    server,
    token_times,
)
from pagefit.commands.serving_benchmark.load import decode_rate

__all__ = [
    "ROOT",
    "decode_rate",
    "first_token_s",
    "health",
    "is_first_release",
    "plan",
    "post",
    "print_comparison",
    "run_peer",
    "server",
    "server_of",
    "token_times",
]

ROOT = Path(__file__).parents[1]

_open = build_opener(ProxyHandler({})).open  # from Python 3.12, making one loads certificates


def is_first_release(checkout: Path) -> bool:
    """That release does not speculate, and leaves the CUDA driver's share out of its budget."""
    if not (checkout / "pagefit" / "__init__.py").exists():  # Python would take the installed one
        sys.exit(f"{checkout} holds no pagefit package.")
    return not (checkout / "pagefit" / "spec_decode").exists()


@contextmanager
def server_of(checkout: Path, *arguments: str) -> Iterator[str]:
    """Like `server`, with the pagefit package in another folder. Paths must be absolute."""
    speculate = None if is_first_release(checkout) else "off"
    with ExitStack() as stack:
        with chdir(checkout):  # `python -m pagefit` takes the package in its own folder
            url = stack.enter_context(server(*arguments, speculate=speculate))
        yield url


def print_comparison(figures: Mapping[str, Mapping[str, list[float]]]) -> None:
    """Print the median of each figure's runs for "this" and, if it ran, for "other".

    A ratio is the median of the rounds' own, which a machine whose speed drifts affects less.
    """
    has_other = any("other" in runs for runs in figures.values())
    print(f"{'':28}{'this':>10}" + f"{'other':>10}{'this / other':>14}" * has_other)
    for title, runs in figures.items():
        line = f"{title:28}{statistics.median(runs['this']):10.2f}"
        if has_other:
            ratios = (a / b for a, b in zip(runs["this"], runs["other"], strict=True))
            line += f"{statistics.median(runs['other']):10.2f}{statistics.median(ratios):14.3f}"
        print(line)


def plan(model: str, *flags: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "pagefit", "plan", model, "--json", *flags]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def post(url: str, fields: dict[str, Any]) -> Any:
    with _open(url, json.dumps(fields).encode()) as reply:
        return json.load(reply)


def run_peer(module: str, *arguments: str, env: dict[str, str] | None = None) -> Any:
    """Run `module --peer` in a subprocess, and return the JSON on its last line of output."""
    return run_module(module, *arguments, "--peer", env=env)
