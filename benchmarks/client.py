"""Start a server, and time streamed completions from outside it."""

import json
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from urllib.request import urlopen


@contextmanager
def server(*arguments: str) -> Iterator[str]:
    """Yields the URL."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # and take the server along
    command = [sys.executable, "-m", "pagefit", "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            urls = (re.search(r"http://[\d.]+:\d+", line) for line in process.stdout or ())
            found = next(filter(None, urls), None)
            if found is None:
                sys.exit("The server did not start.")
            yield found[0]
        finally:
            process.terminate()
    if process.returncode:
        sys.exit(f"The server ended with status {process.returncode}.")


def plan(model: str, *flags: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "pagefit", "plan", model, "--json", *flags]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def health(url: str) -> dict[str, Any]:
    with urlopen(f"{url}/health") as reply:
        return json.load(reply)


def token_times(
    url: str, prompts: list[list[int]], new_tokens: int, **fields: Any
) -> list[list[float]]:
    """Send all prompts at once. For each, the seconds until each of its tokens arrived."""
    started = time.perf_counter()

    def stream(prompt: list[int]) -> list[float]:
        body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        with urlopen(
            f"{url}/v1/completions", json.dumps(body | {"stream": True} | fields).encode()
        ) as reply:
            lines = [(time.perf_counter() - started, line) for line in reply]
        chunks = [(at, json.loads(line[6:])) for at, line in lines if line.startswith(b"data: {")]
        return [at for at, chunk in chunks if chunk["choices"][0]["text"]]

    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(stream, prompts))


def decode_rate(times: list[list[float]]) -> float:
    """Tokens a second, from the last stream's first token to the first stream's end."""
    start, end = max(stream[0] for stream in times), min(stream[-1] for stream in times)
    if end <= start:
        sys.exit("The streams never ran all together. Generate more tokens.")
    return sum(start < at <= end for stream in times for at in stream) / (end - start)


def run_peer(module: str, *arguments: str, env: dict[str, str] | None = None) -> Any:
    """Run `module --peer` in a process of its own, and read the JSON on its last line."""
    command = [sys.executable, "-m", module, *arguments, "--peer"]
    output = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])
