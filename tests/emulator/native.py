"""Builds the runtime and the kernels as shared libraries, and calls into them."""

import ctypes
import threading
from functools import cache
from pathlib import Path

from . import gate, translate
from .toolchain import FEATURES, HERE, PRELUDE, TARGET, cached, zig

_KERNEL_FLAGS = (
    *("-x", "c++", "-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-nostdinc", "-w"),
    *("-fno-exceptions", "-fno-rtti", "-fno-strict-aliasing", "-fno-math-errno"),
    # Metal has no double, and half arithmetic rounds at every step.
    *("-Xclang", "-cl-single-precision-constant", "-ffp-contract=off"),
    *("-Xclang", "-ffloat16-excess-precision=none", "-Xclang", "-fbfloat16-excess-precision=none"),
    # A local that is read before it is written holds a NaN.
    "-ftrivial-auto-var-init=pattern",
    # runtime/faults.cpp has the handlers.
    "-fsanitize=array-bounds,signed-integer-overflow,integer-divide-by-zero",
    "-fno-sanitize-recover=all",
)

# Address space is free, and a wide guard also catches an index that is off by a whole head.
GUARD_BYTES = 1 << 30

# The runtime keeps its state in globals.
_one_launch_at_a_time = threading.Lock()


class Traffic(ctypes.Structure):
    _fields_ = (
        ("start", ctypes.c_void_p),
        ("size_bytes", ctypes.c_ulong),
        ("read_bytes", ctypes.c_ulong),
        ("written_bytes", ctypes.c_ulong),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("buffers", ctypes.POINTER(ctypes.c_void_p)),
        ("grid", ctypes.c_uint * 3),
        ("threadgroup", ctypes.c_uint * 3),
        ("order", ctypes.c_int),
        ("seed", ctypes.c_uint),
        ("threadgroup_limit_bytes", ctypes.c_uint),
        ("traffic", ctypes.POINTER(Traffic)),
        ("traffic_count", ctypes.c_uint),
        ("barriers", ctypes.POINTER(ctypes.c_ulong)),
    )


class Failure(ctypes.Structure):
    _fields_ = (
        ("message", ctypes.c_char * 256),
        ("line", ctypes.c_int),
        ("address", ctypes.c_void_p),
    )


def dispatch(launch: Launch) -> Failure | None:
    failure = Failure()
    with _one_launch_at_a_time:
        _runtime().dispatch(ctypes.byref(launch), ctypes.byref(failure))
    return failure if failure.message else None


def map_guarded(size_bytes: int) -> int:
    start = _runtime().map_guarded(size_bytes, GUARD_BYTES)
    if start is None:
        raise MemoryError(f"Could not map {size_bytes:,} bytes and their guards.")
    return start


def unmap_guarded(start: int, size_bytes: int) -> None:
    _runtime().unmap_guarded(start, size_bytes, GUARD_BYTES)


@cache
def _runtime() -> ctypes.CDLL:
    # Nothing is linked against system libraries, so kernels find libm in the process.
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
    library = ctypes.CDLL(str(_runtime_path()))
    library.map_guarded.restype = ctypes.c_void_p
    library.map_guarded.argtypes = (ctypes.c_size_t, ctypes.c_size_t)
    library.unmap_guarded.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
    return library


@cache
def load_kernel(name: str, source: str, counted: bool) -> int:
    """The address of the kernel's entry point. The source must pass the gate."""

    def build(library: Path) -> None:
        gate.check(source)
        code = translate.as_cpp(source) + translate.entry_point(name, source)
        compiled = library.with_suffix(".o")
        flags = (*TARGET, *FEATURES, *_KERNEL_FLAGS, "-include", PRELUDE)
        flags += ("-fsanitize=thread",) if counted else ()  # for runtime/traffic.cpp
        zig("clang", *flags, "-c", "-", "-o", compiled, source=code)
        zig("ld.lld", "-shared", compiled, _runtime_path(), "-o", library)

    _runtime()
    library = ctypes.CDLL(str(cached("counted.so" if counted else "kernel.so", source, build)))
    return ctypes.cast(library.entry, ctypes.c_void_p).value


def _runtime_path() -> Path:
    def build(library: Path) -> None:
        objects = []
        for file in sorted([*HERE.glob("runtime/*.cpp"), *HERE.glob("runtime/*.S")]):
            objects.append(library.with_name(f"{file.stem}.o"))
            language = ("-std=c++20", "-fno-exceptions") if file.suffix == ".cpp" else ()
            flags = (*TARGET, *FEATURES, *language, "-O2", "-fPIC", "-fno-stack-protector")
            # `zig cc` is clang with the C library's headers, which the machine may lack.
            zig("cc", *flags, "-c", file, "-o", objects[-1])
        zig("ld.lld", "-shared", "-Bsymbolic", *objects, "-o", library)

    return cached("runtime.so", "", build)
