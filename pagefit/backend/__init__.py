"""Get the process ready for MLX. Whatever runs a model calls `prepare` before importing it."""

import functools
import importlib
import os

from pagefit.backend import blas, installation
from pagefit.errors import StartupError


@functools.cache
def prepare(*, for_peer: bool = False) -> None:
    """Load MLX with the libraries and switches it should run on, or say how to install it."""
    if installation.has_cuda() and not for_peer:
        # MLX ends a CUDA graph by the size of its inputs, and every layer has a whole pool as one.
        os.environ.setdefault("MLX_MAX_MB_PER_BUFFER", "1000000")
        os.environ.setdefault("MLX_MAX_OPS_PER_BUFFER", "60")
    # On CUDA, MLX raises once it has seen a few hundred distinct shapes, as any server soon does.
    # The other back ends do not read this.
    os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
    # Left on, GPUs round the operands of a float32 matmul to 10 bits, and FP32 partials with them.
    os.environ.setdefault("MLX_ENABLE_TF32", "0")
    if installation.is_installed("mlx-cpu"):
        blas.load_openblas()
    try:
        importlib.import_module("mlx.core")
    except ImportError as error:
        raise StartupError(installation.explain_failed_import(error)) from error
