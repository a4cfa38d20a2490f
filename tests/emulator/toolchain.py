"""The clang and lld inside the `ziglang` wheel, and a cache of what they build."""

import fcntl
import hashlib
import os
import platform
import subprocess
from collections.abc import Callable
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from .errors import CompileError

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build" / "emulator"
PRELUDE = HERE / "include" / "prelude.h"

TARGET = ("-target", f"{platform.machine()}-linux-gnu")
# Without these, every half conversion and every fma is a library call.
FEATURES = ("-mavx2", "-mfma", "-mf16c") if platform.machine() == "x86_64" else ()


def zig(*arguments: str | Path, source: str = "") -> subprocess.CompletedProcess[str]:
    """Run one of the wheel's tools, with `source` as its input."""
    result = subprocess.run(
        [distribution("ziglang").locate_file("ziglang/zig"), *arguments],
        input=source,
        capture_output=True,
        text=True,
        env=os.environ | dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(CACHE)),
    )
    if result.returncode != 0:
        raise CompileError(result.stderr)
    return result


def cached(name: str, content: str, make: Callable[[Path], object]) -> Path:
    """The file that `make` writes for `content`. Of several processes, only one makes it."""
    digest = hashlib.sha256((_fingerprint() + content).encode()).hexdigest()[:24]
    path = CACHE / digest / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with (path.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            unfinished = path.with_suffix(".partial")
            make(unfinished)
            unfinished.rename(path)
    return path


@cache
def _fingerprint() -> str:
    """Changes with anything, other than a kernel's source, that could change a build."""
    modules = ("gate", "native", "syntax_tree", "toolchain", "translate")
    recipes = [HERE / f"{name}.py" for name in modules]
    files = sorted([*HERE.glob("include/*"), *HERE.glob("runtime/*"), *recipes])
    tools = f"{distribution('ziglang').version} {TARGET} {CACHE}"
    return tools + "".join(file.read_text() for file in files)
