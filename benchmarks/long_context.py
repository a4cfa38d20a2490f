"""A context far beyond the pool through HTTP: beside the same in memory, and beside the disk.

With --against, the servers of two checkouts take turns on the device.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir
from itertools import pairwise
from pathlib import Path

from benchmarks import client
from benchmarks.long_prompt import QWEN_4B, prompt
from pagefit.config.sizes import GIB, MIB, parse_size
from pagefit.core.target import CUDA_DRIVER_BYTES

NEW_TOKENS = 9
_THREADS, _READ_BYTES = 8, 8 * MIB


def read_rates(folder: Path) -> dict[str, float]:
    """Bytes a second from the files to the device, with nothing computed on them."""
    from pagefit.backend import prepare

    prepare()
    import mlx.core as mx

    from pagefit import device
    from pagefit.kv_cache.paged import PagedKV
    from pagefit.kv_cache.prefetch import PrefetchBuffer

    files = sorted(folder.glob("*.safetensors"))
    parts = [(file, at) for file in files for at in range(0, file.stat().st_size, _READ_BYTES)]
    like = PagedKV(*[mx.zeros((1, _READ_BYTES), mx.uint8)] * 2)
    buffer = PrefetchBuffer({0: like}, _THREADS, device.current_gpu())

    def read_share(thread: int) -> None:
        offset = thread * _READ_BYTES
        for file, at in parts[thread::_THREADS]:
            with file.open("rb", buffering=0) as opened:
                count = os.preadv(opened.fileno(), [buffer.lanes[0][offset:][:_READ_BYTES]], at)
            buffer.flush(0, offset, count)

    def by_threads() -> None:
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(read_share, range(_THREADS)))

    def by_mlx() -> None:
        for file in files:
            mx.eval(mx.load(str(file)))

    rates = {}
    for name, way in ((f"{_THREADS} threads", by_threads), ("mx.load", by_mlx)):
        started = time.perf_counter()
        way()
        rates[name] = sum(file.stat().st_size for file in files) / (time.perf_counter() - started)
    return rates


def run_spilled(url: str, tokens: list[int]) -> dict[str, float]:
    """Send a prompt three times. The last two are cached, so they differ by decoding alone."""

    def read_bytes() -> int:
        time.sleep(0.1)  # for the last step to be counted
        return client.health(url)["disk_streamed_bytes"]

    read = [read_bytes()]
    first_s = client.first_token_s(url, tokens)
    read.append(read_bytes())
    again_s = client.first_token_s(url, tokens)
    read.append(read_bytes())
    (times,) = client.token_times(url, [tokens], NEW_TOKENS)
    read.append(read_bytes())
    first, short, long = (after - before for before, after in pairwise(read))
    if not first:
        sys.exit("Nothing was read from disk. Lower --room, or raise --context.")
    step_bytes = (long - short) / (NEW_TOKENS - 1)
    step_s = statistics.median(after - before for before, after in pairwise(times))
    return {
        "The first token, s": first_s,
        "  having read, GiB": first / GIB,
        "The same prompt again, s": (again_s + times[0]) / 2,
        "Each further token, s": step_s,
        "  which reads, GiB": step_bytes / GIB,
        "  at GB/s": step_bytes / step_s / 1e9,
    }


def budget_bytes(checkout: Path, model: str, room_bytes: int) -> int:
    """The budget that leaves a checkout's arrays `room_bytes` beside the weights."""
    driver_bytes = 0 if client.is_first_release(checkout) else CUDA_DRIVER_BYTES
    with chdir(checkout):
        plan = client.plan(model)
    return plan["weights_bytes"] + room_bytes + driver_bytes * (plan["device"] == "cuda")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, default=QWEN_4B, help="has a config.json")
    parser.add_argument("--context", type=int, default=262_144)
    parser.add_argument("--room", type=parse_size, default="2GiB", help="beside weights and driver")
    parser.add_argument("--against", type=Path, help="a folder that holds another pagefit package")
    parser.add_argument("--runs", type=int, default=2, help="each with a prompt of its own")
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:  # which is given the spill folder
        print(json.dumps(read_rates(options.model)))
        return

    model = str(options.model.resolve())
    common = [model, "--random-weights", f"--max-context={options.context}"]
    checkouts = {"this": client.ROOT} | ({"other": options.against} if options.against else {})
    figures = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as spill:
        with ExitStack() as servers:
            urls = {}
            for name, checkout in checkouts.items():
                flags = ["--long-context", f"--spill-dir={spill}/{name}"]
                flags += [f"--memory-budget={budget_bytes(checkout, model, options.room)}"]
                urls[name] = servers.enter_context(client.server_of(checkout, *common, *flags))
            for index in range(options.runs):
                tokens = prompt(options.context - NEW_TOKENS, index)
                for name, url in sorted(urls.items(), reverse=index % 2 == 1):
                    for title, figure in run_spilled(url, tokens).items():
                        figures[title][name].append(figure)
            for name, url in urls.items():
                figures["Arrays' peak, GiB"][name] = [client.health(url)["peak_memory_bytes"] / GIB]
        rates = client.run_peer("benchmarks.long_context", f"{spill}/this")
    for name, checkout in checkouts.items():
        with client.server_of(checkout, *common) as url:
            figures["In memory, first token, s"][name] = [client.first_token_s(url, tokens)]
    client.print_comparison(figures)
    for name, rate in rates.items():
        print(f"The same files by {name}: {rate / 1e9:.1f} GB/s. The file cache is warm.")


if __name__ == "__main__":
    main()
