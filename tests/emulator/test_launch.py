"""A launch gives the kernel what MLX would give it on Metal, and computes as Metal does."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

from . import CompileError, counting, host_view, metal_kernel, options, sparse_array
from .snippet import run

GATHER = "out[i] = in[i / in_shape[1] * in_strides[0] + i % in_shape[1] * in_strides[1]];"
VIEWS = {
    "transposed": lambda table: table.T,
    "sliced": lambda table: table[1::2, 2:],
    "reversed": lambda table: table[::-1],
    "broadcast": lambda table: mx.broadcast_to(table[1], (4, 6)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_arrives_with_its_own_strides_or_as_a_copy(view):
    array = VIEWS[view](mx.arange(24.0).reshape(4, 6))
    expected = array.flatten().tolist()

    def read(source, contiguous):
        return run(source, array, threads=array.size, ensure_row_contiguous=contiguous).tolist()

    assert read(GATHER, contiguous=False) == expected
    assert read(GATHER, contiguous=True) == expected
    assert read("out[i] = in[i];", contiguous=True) == expected
    own_strides = [stride // 4 for stride in host_view(array).strides]
    assert read("out[i] = in_strides[i % 2];", contiguous=False)[:2] == own_strides


@pytest.mark.parametrize("sparse_bytes", [0, 1 << 20])
@pytest.mark.parametrize(("contiguous", "expected"), [(False, [7, 1, 7]), (True, [1, 1, 1])])
def test_a_write_to_an_input_lands_unless_the_input_was_copied(contiguous, expected, sparse_bytes):
    pool = mx.ones((64,), mx.bfloat16)
    source = "const_cast<device bfloat*>(in)[i * in_strides[0]] = bfloat(7);"
    with options(sparse_bytes=sparse_bytes):
        run(source, pool[::2], ensure_row_contiguous=contiguous)
    assert pool[:3].tolist() == expected


def test_writes_to_interleaved_views_of_one_array_all_land():
    pool = mx.zeros((8, 2))
    source = """const int at = 2 * thread_position_in_grid.x;
        const_cast<device float*>(keys)[at] = 1;
        const_cast<device float*>(values)[at] = 2;"""
    metal_kernel("write", ["keys", "values"], ["out"], source, ensure_row_contiguous=False)(
        inputs=[pool[:, 0], pool[:, 1]],
        grid=(8, 1, 1),
        threadgroup=(8, 1, 1),
        output_shapes=[(1,)],
        output_dtypes=[mx.int32],
    )
    assert pool.tolist() == [[1, 2]] * 8


def test_small_inputs_are_constant_and_scalars_are_references():
    source = "const device float* p = in; out[i] = p[0];"
    assert run(source, mx.ones(8))[0] == 1
    with pytest.raises(CompileError, match="__constant"):
        run(source, mx.ones(7))
    assert run("out[i] = in;", 2.5)[0] == 2.5


def test_the_last_threadgroup_of_a_grid_may_be_smaller():
    source = """out[i] = 1000 * threads_per_threadgroup.x + 100 * threadgroup_position_in_grid.x
        + simd_sum(1);"""
    assert run(source, threads=70, group=64).tolist() == [64032] * 64 + [6106] * 6


def test_simd_group_functions_exchange_values():
    source = """out[i] = simd_shuffle(in[i], (i + 1) % 32) + 100 * simd_shuffle_xor(in[i], 3)
        + 10000 * (simd_max(in[i]) + simd_any(i == 5) + 2 * simd_all(i < 40));"""
    lane = np.arange(32)
    first = (lane + 1) % 32 + 100 * (lane ^ 3)
    expected = [*(first + 10000 * (31 + 1 + 2)), *(first + 32 * 101 + 10000 * 63)]
    assert run(source, mx.arange(64.0), threads=64).tolist() == expected


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("bfloat(in[0] + 0x1p-8f)", 1),
        ("bfloat(in[0] + 0x3p-8f)", 1 + 2**-6),
        ("half(in[0]) + half(2048) - half(2048)", 0),
        ("in[0] + 1e-10 - 1.0", 0),
        ("in[0] * FLT_MIN * (in[0] / 2) * 0x1p100f", 0),
    ],
    ids=["tie down", "tie up", "half rounds each step", "no double", "subnormals flush"],
)
def test_arithmetic_is_no_wider_than_metals(expression, expected):
    assert run(f"out[i] = {expression};", mx.ones(8))[0].item() == expected
    assert np.float32(2**-126) / 2 > 0, "the launch left this thread flushing subnormals"


def test_buffers_may_pass_two_to_the_31_elements():
    shape = (3, 1 << 30)
    pool = sparse_array(shape, mx.float16)
    host_view(pool)[2, -32:] = np.arange(32)
    source = "int64_t at = 3 * in_strides[0] - 32 + i; out[at] = in[at];"
    output = run(source, pool, shape=shape)
    assert output[2, -32:].tolist() == list(range(32))


def test_launches_work_from_several_threads_at_once():
    def total(value):
        return run("out[i] = simd_sum(in);", float(value), threads=1 << 16, group=64)[-1].item()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(total, range(8))) == [32 * value for value in range(8)]


def test_bytes_and_barriers_are_counted():
    source = """
        const uint i = thread_position_in_grid.x;
        const Eight eight = reinterpret_cast<const device Eight*>(x)[i];
        threadgroup_barrier(mem_flags::mem_threadgroup);
        y[i] = eight.at[i % 8];
    """
    kernel = metal_kernel("count", ["x"], ["y"], source, "struct Eight { float at[8]; };")
    launch = {"grid": (96, 1, 1), "threadgroup": (32, 1, 1), "output_dtypes": [mx.float32]}
    with counting() as counts:
        kernel(inputs=[mx.zeros(96 * 8)], output_shapes=[(96,)], **launch)
    assert (+counts.read_bytes, +counts.written_bytes) == ({"x": 96 * 32}, {"y": 96 * 4})
    assert (counts.threadgroups, counts.barriers) == (3, 3)
