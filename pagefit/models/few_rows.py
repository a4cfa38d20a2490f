"""On CUDA, a linear layer for a few tokens in one launch with its norm, SwiGLU or residual.

Such steps are bound by the host's time to launch kernels, and cuBLAS takes longest of all.
"""

import logging
from functools import cache

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from pagefit.attention import device
from pagefit.attention.kernels import Kernel
from pagefit.attention.selfcheck import Check, host, relative_error, run_check

log = logging.getLogger(__name__)

_PROJECT = Kernel(
    "few_rows",
    "project_few_rows",
    ("x", "weight", "gain", "epsilon", "bias", "residual"),
    contiguous=True,
)
MOST_TOKENS = 32
_TILE_TOKENS, _PAIRS, _WARPS, _DEPTH = 8, 16, 8, 2
_TOLERANCE = 6e-3


def suits(layer: nn.Module) -> bool:
    """Only bfloat16 has the range for inputs that get their norm's gain before its division."""
    if type(layer) is not nn.Linear or layer.weight.dtype != mx.bfloat16:
        return False
    rows, columns = layer.weight.shape
    return rows % 2 == 0 and columns % 64 == 0 and can_run() and _is_sound()


def can_run() -> bool:
    return device.current_gpu() == "cuda" and device.limits("cuda").has_matrices


def project(
    layer: nn.Linear,
    x: mx.array,
    *,
    norm: nn.Module | None = None,
    gated: bool = False,
    residual: mx.array | None = None,
) -> mx.array:
    """`layer(norm(x)) + residual`; or, if gated, SwiGLU of the two halves of `layer(norm(x))`."""
    if norm is not None and type(norm) is not nn.RMSNorm:
        x, norm = norm(x), None
    weight, tiles = layer.weight, -(-x.shape[-2] // _TILE_TOKENS)
    half = weight.shape[0] // 2
    flags = {"NORMED": norm is not None, "BIASED": "bias" in layer, "GATED": gated}
    (y,) = _PROJECT(
        "cuda",
        inputs={  # the weight stands in for those that are not read
            "x": x,
            "weight": weight,
            "gain": weight if norm is None else norm.weight,
            "epsilon": _epsilon(0 if norm is None else norm.eps),
            "bias": layer.get("bias", weight),
            "residual": weight if residual is None else residual,
        },
        outputs={"y": ((*x.shape[:-1], half if gated else 2 * half), x.dtype)},
        template={"TILES": tiles, "PAIRS": _PAIRS, "DEPTH": _DEPTH, "ADDED": residual is not None}
        | flags,
        threadgroups=(-(-half // _PAIRS), 1, 1),
        threads=32 * _WARPS,
        shared_bytes=_WARPS * tiles * _TILE_TOKENS * (8 * _PAIRS + 4),
    )
    return y


def check() -> Check:
    return run_check("few_rows", _error, _TOLERANCE)


@cache
def _is_sound() -> bool:
    if failure := check().failure:
        log.warning("The few_rows kernel failed its self-check (%s). MLX's take over.", failure)
    return not failure


@cache
def _epsilon(value: float) -> mx.array:
    """A scalar would share a page of managed memory with those that the host keeps writing."""
    return mx.array([value] * 8, mx.float32)


def _error() -> float:
    """The sizes end inside a tile of tokens, a block of rows and a round of the warps."""
    random, rows, columns = np.random.default_rng(0), 70, 1088

    def draw(*shape: int) -> mx.array:
        return mx.array(random.standard_normal(shape, np.float32)).astype(mx.bfloat16)

    layer, norm, errors = nn.Linear(columns, rows, bias=False), nn.RMSNorm(columns, 0.5), []
    layer.weight, norm.weight = draw(rows, columns) / 32, draw(columns)
    for tokens in range(3, MOST_TOKENS, _TILE_TOKENS):
        x, residual = draw(tokens, columns), draw(tokens, rows)
        scale = (np.square(host(x)).mean(-1, keepdims=True) + norm.eps) ** -0.5
        normed = host(x) * scale * host(norm.weight) @ host(layer.weight).T
        gate, up = np.split(normed, 2, axis=-1)
        for actual, expected in (
            (project(layer, x, norm=norm), normed),
            (project(layer, x, norm=norm, gated=True), gate / (1 + np.exp(-gate)) * up),
            (project(layer, x, residual=residual), host(x) @ host(layer.weight).T + host(residual)),
        ):
            errors.append(relative_error(host(actual), expected))
    return float(np.max(errors))
