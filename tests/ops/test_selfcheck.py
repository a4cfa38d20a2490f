import mlx.core as mx
import pytest

from pagefit.attention import decode
from pagefit.attention.merge import Partials, merge
from pagefit.core.target import Kernels
from pagefit.ops.selfcheck import Heads, check_fixed_m, choose_kernels
from tests.attention.problem import Problem, dtype_id
from tests.gpus import REAL_GPU, on_metal

SHAPE = Heads(heads=6, kv_heads=2, head_dim=64, dtype=mx.bfloat16)
SUFFIX = {"metal": ".metal", "cuda": ".cu"}


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16, mx.float32], ids=dtype_id)
def test_sound_kernels_are_chosen(gpu, dtype, caplog):
    fused = None if dtype == mx.float32 else gpu
    native = not (gpu or REAL_GPU) and dtype == mx.float32
    expected = Kernels(gpu, gpu, fused, decode_splits=3, rope=on_metal(gpu), native=native)
    assert choose_kernels(gpu, Heads(6, 2, 64, dtype), 3) == expected
    assert not caplog.text


def test_another_head_size_keeps_the_write_in_place(kernel_gpu):
    expected = Kernels(kernel_gpu, rope=on_metal(kernel_gpu))
    assert choose_kernels(kernel_gpu, Heads(4, 4, 80, mx.float16), None) == expected


@pytest.mark.parametrize(
    ("file", "old", "new", "failed"),
    [
        ("decode", "sums[at] = ", "sums[at] = 1 + ", "decode"),
        ("decode", "sums[at] = ", "does not compile ", "decode"),
        ("decode", "if (FINAL) {", "if (FINAL) {} else if (FINAL) {", "decode"),
        ("merge", "total += weight * sum;", "total += sum;", "decode fused"),
        ("prefill", "sums[at] = sum;", "sums[at] = 1;", "fused"),
        ("prefill", "sum == 0", "sum >= 0", "fused"),
        ("write", "token * new_values_strides", "token / 2 * new_values_strides", "write"),
    ],
)
def test_a_faulty_kernel_gives_way_and_the_log_says_so(
    kernel_gpu, plant, caplog, file, old, new, failed
):
    plant(file + SUFFIX[kernel_gpu], old, new)
    chosen = choose_kernels(kernel_gpu, SHAPE, None)
    for kernel in ("write", "decode", "fused"):
        warning = f"The {kernel_gpu} {kernel} kernel failed its self-check"
        assert (warning in caplog.text) == (kernel in failed)
        assert getattr(chosen, kernel) == (None if kernel in failed else kernel_gpu)
    assert ("self-check" in chosen.why_not_fused) == ("fused" in failed)


def test_the_fixed_m_check_notices_a_wrong_shift(kernel_gpu, plant):
    assert [check.failure for check in check_fixed_m(kernel_gpu, SHAPE)] == [None]
    plant("prefill" + SUFFIX[kernel_gpu], "? shifts[", "? -100 + shifts[")
    assert check_fixed_m(kernel_gpu, SHAPE)[0].failure


def test_source_with_another_buffer_contract_is_refused(kernel_gpu, plant):
    plant("decode" + SUFFIX[kernel_gpu], "entry decode_fp32partials_", "entry decode_")
    problem = Problem.random([(1, 5)])
    kv, spans = problem.paged()
    with pytest.raises(RuntimeError, match=r"launcher expects.*decode_fp32partials_split"):
        decode.attend(problem.queries, kv, problem.batch(spans), problem.scoring, kernel_gpu)


def test_narrow_partials_are_refused(kernel_gpu):
    narrow = Partials(mx.zeros((1, 8, 1, 64), mx.float16), mx.zeros((1, 8, 1)), mx.ones((1, 8, 1)))
    with pytest.raises(ValueError, match="outputs in float32"):
        merge(narrow, None, mx.float16, kernel_gpu)
