"""Runs a few lines of Metal, for the emulator's own tests."""

import mlx.core as mx

from . import metal_kernel


def run(source, array=0, *, threads=32, group=None, shape=None, init_value=None, **keywords):
    """`source` sees `array` as `in`, its thread's number as `i`, and a float `out` per thread."""
    source = f"const int i = thread_position_in_grid.x;\n{source}"
    kernel = metal_kernel("snippet", ["in"], ["out"], source, **keywords)
    (output,) = kernel(
        inputs=[array],
        grid=(threads, 1, 1),
        threadgroup=(group or threads, 1, 1),
        output_shapes=[shape or (threads,)],
        output_dtypes=[mx.float32],
        init_value=init_value,
    )
    return output
