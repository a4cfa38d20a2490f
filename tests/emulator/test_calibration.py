"""The emulator and its gate are right about code whose behaviour on Apple GPUs is known."""

import mlx.core as mx
import numpy as np
import pytest

from . import ORDERS, mlx_kernels, options

# Relative L2. The final cast alone costs 2e-4 in float16 and 1.7e-3 in bfloat16.
TOLERANCES = {mx.float32: 2e-6, mx.float16: 5e-4, mx.bfloat16: 4e-3}
every_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def random_qkv(queries, keys, dtype):
    rng = np.random.default_rng(0)
    shapes = (4, queries, 64), (2, keys, 64), (2, keys, 64)
    return [mx.array(rng.standard_normal(shape, np.float32)).astype(dtype) for shape in shapes]


def as_float64(array):
    return np.array(array.astype(mx.float32), np.float64)


def assert_is_attention(kernel, q, k, v, *, causal=False):
    q64, k64, v64 = as_float64(q), as_float64(k).repeat(2, 0), as_float64(v).repeat(2, 0)
    weights = np.exp(q64 @ k64.mT / np.sqrt(q.shape[2]))
    if causal:
        weights = np.tril(weights, k.shape[1] - q.shape[1])
    expected = weights @ v64 / weights.sum(-1, keepdims=True)
    for order in ORDERS:
        with options(order=order):
            error = np.linalg.norm(as_float64(kernel(q, k, v)) - expected)
        assert error / np.linalg.norm(expected) < TOLERANCES[q.dtype], order


@every_dtype
def test_the_one_pass_kernel_is_right(dtype):
    assert_is_attention(mlx_kernels.one_pass, *random_qkv(2, 301, dtype))


@every_dtype
def test_the_two_pass_kernel_is_right(dtype):
    assert_is_attention(
        lambda *qkv: mlx_kernels.two_pass(*qkv, splits=32), *random_qkv(2, 1001, dtype)
    )


@every_dtype
def test_the_matrix_kernel_is_right(dtype):
    assert_is_attention(mlx_kernels.steel_causal, *random_qkv(45, 107, dtype), causal=True)


KEY = np.arange(8192)
EVEN = KEY % 2 == 0
CANCELLING = np.select([EVEN & (KEY < 4096), ~EVEN & (KEY >= 4096)], [256, -256], 0.25)


@pytest.mark.parametrize("splits", [32, 128])
@pytest.mark.parametrize(
    ("dtype", "values", "right", "with_narrow_partials"),
    [
        pytest.param(mx.float16, np.full(8192, 32768), 32768, np.inf, id="overflow"),
        pytest.param(mx.float16, np.where(EVEN, 32768, -32768), 0, np.nan, id="both signs"),
        pytest.param(mx.bfloat16, CANCELLING, 0.125, 0, id="cancellation"),
    ],
)
def test_the_two_pass_kernel_shows_its_known_faults(
    dtype, values, right, with_narrow_partials, splits
):
    q, k = mx.zeros((2, 1, 64), dtype), mx.zeros((1, 8192, 64), dtype)
    v = k + mx.array(values[:, None]).astype(dtype)

    two_pass = as_float64(mlx_kernels.two_pass(q, k, v, splits))
    np.testing.assert_array_equal(two_pass, with_narrow_partials)
    # It has no partials, which shows that the fault lies in them and not in the emulator.
    np.testing.assert_array_equal(as_float64(mlx_kernels.one_pass(q, k, v)), right)
