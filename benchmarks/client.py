"""The HTTP client of `pagefit bench`, re-exported, and helpers that only these scripts need."""

import json
import subprocess
import sys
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
    "decode_rate",
    "first_token_s",
    "health",
    "plan",
    "post",
    "run_peer",
    "server",
    "token_times",
]

_open = build_opener(ProxyHandler({})).open  # from Python 3.12, making one loads certificates


def plan(model: str, *flags: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "pagefit", "plan", model, "--json", *flags]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def post(url: str, fields: dict[str, Any]) -> Any:
    with _open(url, json.dumps(fields).encode()) as reply:
        return json.load(reply)


def run_peer(module: str, *arguments: str, env: dict[str, str] | None = None) -> Any:
    """Run `module --peer` in a subprocess, and return the JSON on its last line of output."""
    return run_module(module, *arguments, "--peer", env=env)
