"""A stand-in for `mx.fast.metal_kernel` that runs each launch at once, on the CPU."""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import compress

import mlx.core as mx
import numpy as np

from . import limits, native, settings
from .buffers import Buffer, host_view, write_back
from .capture import Dispatch, capture
from .errors import KernelError
from .sparse import sparse_array

# Taken before any test puts ours in its place.
_real_metal_kernel = mx.fast.metal_kernel

# All ones is a NaN in float16, bfloat16 and float32 alike.
_POISON = 0xFF


def metal_kernel(
    name: str, input_names: Sequence[str], output_names: Sequence[str], *rest, **keywords
) -> Callable[..., list[mx.array]]:
    real_kernel = _real_metal_kernel(name, input_names, output_names, *rest, **keywords)

    def launch(*, inputs: Sequence, **arguments) -> list[mx.array]:
        chosen = settings.current()
        limits.check_dimensions(
            arguments["grid"], arguments["threadgroup"], *arguments["output_shapes"]
        )
        arrays = [mx.asarray(value) for value in inputs]
        dispatch = capture(real_kernel, arrays, **arguments)
        outputs = [
            _new_output(shape, dtype, arguments.get("init_value"), chosen.sparse_bytes)
            for shape, dtype in dispatch.outputs
        ]
        views = [
            *_input_views(dispatch, input_names, arrays),
            *zip(output_names, map(host_view, outputs), strict=True),
        ]
        limits.check_dispatch(dispatch, len(views), chosen.max_threads)
        _run(dispatch, [Buffer(*view, chosen.sparse_bytes) for view in views], chosen)
        return outputs

    return launch


def _input_views(
    dispatch: Dispatch, names: Sequence[str], arrays: list[mx.array]
) -> Iterator[tuple[str, np.ndarray]]:
    """What MLX binds for the inputs, in its order."""
    for name, array, wanted in zip(names, arrays, dispatch.layouts_wanted, strict=True):
        view = host_view(array)
        strides = [stride // view.itemsize for stride in memoryview(array).strides]
        if dispatch.ensure_row_contiguous and not view.flags.c_contiguous:
            view = view.copy()
            strides = [stride // view.itemsize for stride in view.strides]
        yield name, view
        layouts = (
            (f"{name}_shape", np.array(view.shape, np.int32)),
            (f"{name}_strides", np.array(strides, np.int64)),
            (f"{name}_ndim", np.array(view.ndim, np.int32)),
        )
        if view.ndim > 0:
            yield from compress(layouts, wanted)


def _new_output(
    shape: tuple[int, ...], dtype: mx.Dtype, init_value: float | None, sparse_bytes: int
) -> mx.array:
    if not init_value and math.prod(shape) * dtype.size > sparse_bytes:
        return sparse_array(shape, dtype)
    output = mx.contiguous(mx.full(shape, init_value or 0, dtype))
    if init_value is None:
        host_view(output).reshape(-1).view(np.uint8).fill(_POISON)
    return output


def _run(dispatch: Dispatch, buffers: list[Buffer], chosen: settings.Settings) -> None:
    counts, barriers = chosen.counts, ctypes.c_ulong()
    watched = [(buffer.address, buffer.size_bytes) for buffer in buffers] if counts else []
    traffic = (native.Traffic * len(watched))(*watched)
    failure = native.dispatch(
        native.Launch(
            entry=native.load_kernel(dispatch.name, dispatch.source, counted=bool(counts)),
            buffers=(ctypes.c_void_p * len(buffers))(*(buffer.address for buffer in buffers)),
            grid=dispatch.grid,
            threadgroup=dispatch.threadgroup,
            order=settings.ORDERS.index(chosen.order),
            seed=chosen.seed,
            threadgroup_limit_bytes=limits.THREADGROUP_BYTES,
            traffic=traffic,
            traffic_count=len(traffic),
            barriers=ctypes.pointer(barriers),
        )
    )
    if failure:
        raise KernelError(_describe(failure, dispatch, buffers))
    write_back(buffers)
    if counts:
        sizes = zip(dispatch.grid, dispatch.threadgroup, strict=True)
        counts.threadgroups += math.prod(-(-threads // size) for threads, size in sizes)
        counts.barriers += barriers.value
        for buffer, seen in zip(buffers, traffic, strict=True):
            counts.read_bytes[buffer.name] += seen.read_bytes
            counts.written_bytes[buffer.name] += seen.written_bytes


def _describe(failure: native.Failure, dispatch: Dispatch, buffers: list[Buffer]) -> str:
    message = f"In {dispatch.name}: {failure.message.decode()}"
    if failure.address:
        nearest = min(buffers, key=lambda buffer: buffer.distance_to(failure.address))
        if nearest.distance_to(failure.address) <= native.GUARD_BYTES:
            offset = failure.address - nearest.address
            message += f" at byte {offset} of `{nearest.name}`, which spans {nearest.size_bytes}"
    lines = dispatch.source.split("\n")
    if 0 < failure.line <= len(lines):
        message += f"\n{failure.line} | {lines[failure.line - 1].strip()}"
    return message
