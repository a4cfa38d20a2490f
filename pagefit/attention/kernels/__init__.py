"""Launch the kernels in metal/ and cuda/ through MLX.

MLX writes a kernel's signature itself and takes the rest as a header and a body. In our files
the line `// entry NAME(inputs) -> (outputs)` stands between the two.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

import mlx.core as mx

from pagefit.attention.policy import Gpu

_SUFFIXES = {"metal": ".metal", "cuda": ".cu"}
_ENTRY = re.compile(r"^// entry (\w+)\(([\w, ]*)\) -> \(([\w, ]*)\)$", re.MULTILINE)
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_PARTIAL_BUFFERS = ("outputs", "maxima", "sums")


@dataclass(frozen=True)
class Source:
    entry: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    header: str
    body: str


def read_file(gpu: Gpu, name: str) -> str:
    return resources.files(__package__).joinpath(gpu, name).read_text("ascii")


def read_source(gpu: Gpu, file: str) -> Source:
    """A kernel with its includes written out, since neither compiler can reach our files."""
    text = _INCLUDE.sub(lambda m: read_file(gpu, m[1]), read_file(gpu, file + _SUFFIXES[gpu]))
    header, entry, inputs, outputs, body = _ENTRY.split(text)
    return Source(entry, tuple(inputs.split(", ")), tuple(outputs.split(", ")), header, body)


@dataclass(frozen=True)
class Kernel:
    """One entry, written once for each GPU. Inputs keep their strides and are never copied."""

    file: str
    entry: str
    inputs: tuple[str, ...]

    def __call__(
        self,
        gpu: Gpu,
        *,
        inputs: Mapping[str, mx.array],
        outputs: Mapping[str, tuple[tuple[int, ...], mx.Dtype]],
        template: Mapping[str, mx.Dtype | int],
        threadgroups: tuple[int, int, int],
        threads: int,
        shared_bytes: int = 0,
    ) -> list[mx.array]:
        if "_fp32partials_" in self.entry:
            for name in _PARTIAL_BUFFERS:
                dtype = outputs[name][1] if name in outputs else inputs[name].dtype
                if dtype != mx.float32:
                    raise ValueError(f"{self.entry} needs its {name} in float32, not {dtype}.")
        results: list[mx.array] = build(self, gpu, tuple(outputs), shared_bytes)(
            inputs=[inputs[name] for name in self.inputs],
            template=list(template.items()),
            grid=(threadgroups[0] * threads, *threadgroups[1:]),
            threadgroup=(threads, 1, 1),
            output_shapes=[shape for shape, _ in outputs.values()],
            output_dtypes=[dtype for _, dtype in outputs.values()],
        )
        return results


@cache
def build(kernel: Kernel, gpu: Gpu, outputs: tuple[str, ...], shared_bytes: int) -> Any:
    source = read_source(gpu, kernel.file)
    declared = source.entry, source.inputs, source.outputs
    if declared != (expected := (kernel.entry, kernel.inputs, outputs)):
        raise RuntimeError(
            f"The {gpu} source of {kernel.file} declares {declared}, but its launcher expects "
            f"{expected}. Reinstall pagefit."
        )
    # Shader caches go by name, so other source must mean another name.
    digest = hashlib.sha256((source.header + source.body).encode()).hexdigest()[:8]
    arguments = f"{source.entry}_{digest}", source.inputs, outputs, source.body, source.header
    if gpu == "metal":
        return mx.fast.metal_kernel(*arguments, ensure_row_contiguous=False)
    return mx.fast.cuda_kernel(*arguments, ensure_row_contiguous=False, shared_memory=shared_bytes)
