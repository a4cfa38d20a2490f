"""Runs Metal kernels on Linux, through MLX's own launch code. See docs/emulator.md."""

from .buffers import host_view
from .errors import CompileError, EmulatorError, KernelError, LimitError
from .kernel import metal_kernel
from .settings import ORDERS, counting, options
from .sparse import sparse_array

__all__ = [
    "ORDERS",
    "CompileError",
    "EmulatorError",
    "KernelError",
    "LimitError",
    "counting",
    "host_view",
    "metal_kernel",
    "options",
    "sparse_array",
]
