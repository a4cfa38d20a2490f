"""The write puts each token's keys and values in its slot, however they are laid out."""

import mlx.core as mx
import numpy as np
import pytest

from pagefit.core.span import ABSENT, PAGE_TOKENS
from pagefit.kv_cache.paged import PagedKV
from tests.attention.problem import dtype_id

SLOTS, PAGES, HEADS = [70, 3, ABSENT, 31, 32], 3, 9


def layouts(draw, dim):
    tokens, width = len(SLOTS), HEADS * dim
    yield draw(tokens, HEADS, dim)
    for start in (8, 3):  # columns of a joined projection, aligned or not
        yield draw(tokens, width + 16)[:, start : start + width].reshape(tokens, HEADS, dim)
    for spare in (1, 4):
        yield draw(tokens, HEADS, dim + spare)[..., :dim]
    yield draw(tokens, HEADS, 2 * dim)[..., ::2]
    yield draw(HEADS, tokens, dim).swapaxes(0, 1)


def assert_writes_every_layout(gpu, dim, dtype):
    random = np.random.default_rng(0)
    arrays = list(layouts(lambda *shape: mx.array(random.normal(size=shape)).astype(dtype), dim))
    for k, v in zip(arrays, reversed(arrays), strict=True):
        kv = PagedKV.allocate(PAGES, HEADS, dim, dtype)
        kv.write_in_place(k, v, mx.array(SLOTS), gpu)
        mx.eval(kv.receipt)
        for pool, new in zip(kv.arrays, (k, v), strict=True):
            expected = np.zeros(pool.shape)
            for slot, rows in zip(SLOTS, np.array(new.astype(mx.float32)), strict=True):
                if slot != ABSENT:
                    expected[slot // PAGE_TOKENS, :, slot % PAGE_TOKENS] = rows
            assert np.array_equal(pool.astype(mx.float32), expected)


SIZES = pytest.mark.parametrize(
    ("dim", "dtype"), [(128, mx.bfloat16), (20, mx.float16), (20, mx.float32)], ids=dtype_id
)


@SIZES
def test_on_metal(metal, dim, dtype):
    assert_writes_every_layout(metal, dim, dtype)


@SIZES
def test_on_cuda(cuda, dim, dtype):
    assert_writes_every_layout("cuda", dim, dtype)
