"""What MLX would hand to Metal, recorded by tracing the real `mx.fast.metal_kernel`."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx


@dataclass(frozen=True)
class Dispatch:
    name: str
    source: str
    grid: tuple[int, int, int]
    threadgroup: tuple[int, int, int]
    layouts_wanted: list[tuple[bool, bool, bool]]
    """For each input, whether its shape, its strides and its rank are bound after it."""
    ensure_row_contiguous: bool
    outputs: list[tuple[tuple[int, ...], mx.Dtype]]


def capture(kernel: Callable, inputs: list[mx.array], **arguments) -> Dispatch:
    # Without a GPU, MLX builds a Metal kernel's node only while it exports a graph.
    records = []
    mx.export_function(records.append, lambda *traced: kernel(inputs=traced, **arguments), *inputs)
    (node,) = (record for record in records if record.get("name") == "CustomKernel")
    name, source, _source_hash, *sizes, layouts_wanted, contiguous = node["arguments"][:11]
    return Dispatch(
        name=name,
        source=source,
        grid=tuple(sizes[:3]),
        threadgroup=tuple(sizes[3:]),
        layouts_wanted=layouts_wanted,
        ensure_row_contiguous=contiguous,
        outputs=[(shape, dtype) for _, shape, dtype in node["outputs"]],
    )
