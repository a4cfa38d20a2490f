"""Without a GPU the CUDA kernels cannot run, but NVRTC still compiles them as MLX would."""

import ctypes
import re
import sys
from functools import cache
from importlib import metadata

import pytest

from pagefit.attention.kernels import read_source
from pagefit.attention.policy import fused_tile

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC runs on Linux")

PRELUDE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
template <typename T> struct Layout { T at[10]; T operator[](int i) const { return at[i]; } };
"""
TYPES = {"table": "int", "receipt": "int", "slots": "int", "mask": "bool"}
TYPES |= dict.fromkeys(["settings", "outputs", "maxima", "sums", "sinks"], "float")


def installed(package, name):
    return next(file.locate() for file in metadata.files(package) if file.name == name)


@cache
def nvrtc():
    files = [
        f for f in metadata.files("nvidia-cuda-nvrtc") if ".so" in f.name and "alt" not in f.name
    ]
    builtins, library = sorted(files, key=lambda file: "builtins" not in file.name)
    ctypes.CDLL(builtins.locate())
    return ctypes.CDLL(library.locate())


def compile_kernel(file, architecture, dtype, **constants):
    """Returns NVRTC's log, with the assembler's account of registers."""
    source = read_source("cuda", file)
    constants = {"BITS": 0} | constants
    types = TYPES | (dict.fromkeys(["keys", "values"], "unsigned") if constants["BITS"] else {})
    parameters = []
    for name in source.inputs:
        parameters.append(f"const {types.get(name, dtype)}* {name}")
        for suffix, kind in (("_shape", "int"), ("_strides", "long long")):
            if name + suffix in source.body:
                parameters.append(f"const __grid_constant__ Layout<{kind}> {name}{suffix}")
    types |= {"outputs": dtype} if file == "prefill" else {}
    parameters += [f"{types.get(name, dtype)}* {name}" for name in source.outputs]
    definitions = "".join(f"constexpr auto {name} = {value};" for name, value in constants.items())
    text = (
        f"{PRELUDE}{source.header}__global__ void entry({', '.join(parameters)}) "
        f"{{ using T = {dtype}; using O = T; using M = bool; {definitions}{source.body}}}"
    )
    options = [
        "--device-as-default-execution-space",
        f"--gpu-architecture={architecture}",
        "--ptxas-options=-v",
        f"--include-path={installed('nvidia-cuda-runtime', 'cuda_fp16.h').parent}",
    ]
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc().nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernel.cu", 0, None, None)
    encoded = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    status = nvrtc().nvrtcCompileProgram(program, len(options), encoded)
    nvrtc().nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc().nvrtcGetProgramLog(program, log)
    nvrtc().nvrtcDestroyProgram(ctypes.byref(program))
    assert status == 0, log.value.decode()
    return log.value.decode()


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", ["__half", "__nv_bfloat16", "float"])
@pytest.mark.parametrize("file", ["write", "decode", "merge"])
def test_kernels_compile_for_old_and_new_cards(file, dtype, architecture):
    assert "Used" in compile_kernel(file, architecture, dtype, D=64, MASKED="true")


@pytest.mark.parametrize(
    ("architecture", "dtype", "bits"),
    [("sm_75", "__half", 4), ("sm_80", "__half", 8), ("sm_90a", "float", 8)],
)
@pytest.mark.parametrize(("file", "dim"), [("write_quantised", 80), ("decode", 64)])
def test_quantised_kernels_compile_for_old_and_new_cards(file, dim, architecture, dtype, bits):
    assert "Used" in compile_kernel(file, architecture, dtype, D=dim, BITS=bits, MASKED="true")


@pytest.mark.parametrize(("dim", "bits"), [(128, 0), (256, 0), (256, 8)])
def test_decode_keeps_its_tiles_in_registers(dim, bits):
    log = compile_kernel("decode", "sm_90a", "__nv_bfloat16", D=dim, BITS=bits, MASKED="false")
    smallest_tile_bytes = 128
    assert int(re.search(r"(\d+) bytes stack frame", log)[1]) < smallest_tile_bytes


@pytest.mark.parametrize(
    ("architecture", "dtype"), [("sm_80", "__half"), ("sm_90a", "__nv_bfloat16")]
)
@pytest.mark.parametrize(("dim", "bits"), [(64, 0), (128, 0), (256, 0), (256, 8)])
def test_prefill_keeps_its_tiles_in_registers(dim, bits, architecture, dtype):
    hopper = architecture == "sm_90a"
    tile = fused_tile("cuda", dim, hopper)
    constants = {
        "ROWS": tile.rows,
        "KEYS": tile.keys,
        "HOPPER": int(hopper),
        "MASKED": 0,
        "FINAL": 1,
    }
    log = compile_kernel("prefill", architecture, dtype, D=dim, BITS=bits, **constants)
    assert int(re.search(r"(\d+) bytes stack frame", log)[1]) < 128
    assert "Performance Loss" not in log
