"""Mistakes that a GPU may forgive on most days show on every run."""

import mlx.core as mx
import pytest

from . import ORDERS, KernelError, LimitError, metal_kernel, options, sparse_array
from .snippet import run

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
SIMD_BARRIER = "simdgroup_barrier(mem_flags::mem_threadgroup);"


def orders_that_go_wrong(source, expected, threads):
    wrong = []
    for order in ORDERS:
        with options(order=order):
            if run(source, threads=threads).tolist() != expected:
                wrong.append(order)
    return wrong


@pytest.mark.parametrize(("barrier", "threads"), [(BARRIER, 128), (SIMD_BARRIER, 32)])
@pytest.mark.parametrize(
    ("before_read", "before_reuse", "writer", "exposed_by"),
    [
        (True, True, "0", None),
        (False, True, "0", "reverse"),
        (False, True, "threads_per_grid.x - 1", "forward"),
        (True, False, "0", "forward"),
    ],
)
def test_a_deleted_barrier_changes_the_answer(
    barrier, threads, before_read, before_reuse, writer, exposed_by
):
    source = f"""
        threadgroup float shared;
        if (i == {writer}) shared = 1;
        {barrier * before_read}
        out[i] = shared;
        {barrier * before_reuse}
        if (i == {writer}) shared = 2;"""
    wrong = orders_that_go_wrong(source, [1] * threads, threads)
    assert exposed_by in wrong if exposed_by else not wrong


def test_a_simd_group_runs_ahead_through_its_own_operations():
    source = """
        threadgroup float shared;
        if (i == 32) shared = 1;
        for (int step = 0; step < 100; step++) out[i] = simd_sum(1);
        out[i] = shared;"""
    assert "forward" in orders_that_go_wrong(source, [1] * 64, 64)


def test_a_random_order_follows_its_seed():
    def arrivals(seed):
        with options(order="random", seed=seed):
            source = "out[i] = const_cast<device int*>(in)[0]++;"
            return run(source, mx.zeros(8, mx.int32), threads=128).tolist()

    assert sorted(arrivals(1)) == list(range(128))
    assert arrivals(1) == arrivals(1) != arrivals(2)


def test_an_unwritten_output_is_nan_unless_it_has_an_initial_value():
    source = "if (i != 5) out[i] = 0;"
    assert mx.isnan(run(source)).tolist() == [i == 5 for i in range(32)]
    assert run(source, init_value=3)[5] == 3


def test_threadgroup_memory_is_nan_in_each_new_threadgroup():
    source = "threadgroup float tile[32]; out[i] = tile[i % 32]; tile[i % 32] = 1;"
    assert mx.isnan(run(source, threads=64, group=32)).all()


@pytest.mark.parametrize(
    "source",
    [
        "float unset[2]; out[i] = unset[i % 2];",
        "if (i == 1) return; out[i] = simd_shuffle(1.0f, 1);",
        "out[i] = in[-1];",
    ],
)
def test_an_undefined_value_is_nan(source):
    assert mx.isnan(run(source, mx.zeros(32))).all()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("out[i] = in[i + 1];", "at byte 128 of `in`, which spans 128"),
        ("out[i] = in[-5000];", "at byte -20000 of `in`"),
        ("out[i + 1] = 0;", "at byte 128 of `out`"),
        ("out[i] = in_shape[1];", "of `in_shape`"),
        ("threadgroup float t[31]; out[i] = *(&t[0] + i);", "threadgroup variable `t`"),
        ("float own[31] = {}; out[i] = own[i];", r"index into an array\n\d+ \| float own"),
        ("out[i] = i * (1 << 27);", "product overflowed"),
        ("out[i] = 1 / i;", "division by zero"),
        (f"if (i < 16) {BARRIER}\nelse {BARRIER}", "SIMD group diverged"),
        ("if (i < 16) out[i] = simd_sum(1);\nout[i] = simd_sum(1);", "SIMD group diverged"),
        (
            "if (i == 3) return; simdgroup_float8x8 m; simdgroup_multiply_accumulate(m, m, m, m);",
            "lane 3 is gone",
        ),
    ],
)
def test_undefined_behaviour_is_an_error_and_the_next_launch_works(source, message):
    with pytest.raises(KernelError, match=message):
        run(source, mx.zeros(32))
    assert run("out[i] = simd_sum(1);").tolist() == [32] * 32


def test_a_sparse_array_has_guards_too():
    with pytest.raises(KernelError, match=f"at byte {1 << 30} of `in`"):
        run("out[i] = in[1 << 28];", sparse_array((1 << 28,), mx.float32))


def test_a_barrier_that_one_simd_group_skips_is_an_error():
    with pytest.raises(KernelError, match="threadgroup diverged"):
        run(f"if (i < 32) {BARRIER}\n{BARRIER}", threads=64)
    assert run(f"out[i] = 1; if (i >= 32) return; {BARRIER}", threads=64).sum() == 64


def test_threadgroup_memory_stops_at_32_kb():
    source = "threadgroup float a[4096]; threadgroup half b[2][4096]; out[i] = 1;"
    run(source)
    with pytest.raises(KernelError, match="32769 bytes and the limit is 32768"):
        run(f"{source} threadgroup bool c;")


def test_a_threadgroup_stops_at_256_threads_unless_the_limit_is_lifted():
    run("out[i] = 1;", threads=256)
    with pytest.raises(LimitError, match="257 threads"):
        run("out[i] = 1;", threads=257)
    with options(max_threads=1024):
        assert run("out[i] = 1;", threads=1024).sum() == 1024


def test_buffers_stop_at_31_and_shapes_count():
    def launch(source):
        kernel = metal_kernel("many", [f"in{i}" for i in range(30)], ["out"], source)
        one = (1, 1, 1)
        shapes = {"output_shapes": [(1,)], "output_dtypes": [mx.float32]}
        return kernel(inputs=[mx.ones(8)] * 30, grid=one, threadgroup=one, **shapes)

    assert launch("out[0] = in29[0];")[0].item() == 1
    with pytest.raises(LimitError, match="32 buffers"):
        launch("out[0] = in29_shape[0];")


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"shape": (2**31,)}, "int32"),
        ({"threads": 2**31, "group": 32, "shape": (1,)}, "int32"),
        ({"threads": 0, "group": 32}, "no threads"),
    ],
)
def test_dimensions_must_be_in_range(sizes, message):
    with pytest.raises(LimitError, match=message):
        run("", **sizes)
