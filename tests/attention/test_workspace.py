"""Each route's stated bytes against the allocator's peak."""

import mlx.core as mx
import numpy as np
import pytest

from pagefit.attention import routes
from pagefit.attention.batch import SpanBatch
from pagefit.attention.scoring import Scoring
from pagefit.attention.workspace import RouteWorkspace
from pagefit.core.span import Span, pages_for
from pagefit.core.target import Target
from pagefit.kv_cache.paged import PagedKV, Slots
from pagefit.ops.selfcheck import Heads, expected_kernels
from tests.attention.problem import peak_of
from tests.gpus import REAL_GPU

ROUTES = ["composed", "tiled", pytest.param("fused", marks=pytest.mark.gpu)]


def assert_predicted(route, lengths, heads=2, dim=64, dtype=None, bits=None, **options):
    dtype = dtype or (mx.bfloat16 if REAL_GPU else mx.float32)
    kernels = expected_kernels(REAL_GPU, Heads(heads, 1, dim, dtype), None)
    kv = PagedKV.allocate(pages_for(max(keys for _, keys in lengths)), 1, dim, dtype, bits)
    spans = [Span(k - n, n, 0, k, np.arange(pages_for(k), dtype=np.int32)) for n, k in lengths]
    batch, scoring = SpanBatch(spans, heads, 1), Scoring(1.0, **options)
    q = mx.ones((batch.query_count, heads, dim), dtype)
    new, slots = q[:, :1], Slots(np.concatenate([span.written_slots() for span in spans]))
    mx.eval(q, new)
    target = Target(REAL_GPU, dtype.size, kernels, hopper=REAL_GPU == "cuda", kv_bits=bits)
    layer = RouteWorkspace(target, heads, 1, dim, "window" in options, "softcap" in options)

    def work():
        if bits:  # quantising has intermediates of its own
            kv.write(new, new, slots, kernels.write)
        mx.eval(routes.attend(route, q, kv, batch, scoring, kernels))

    measured = peak_of(work)
    assert q.nbytes <= measured <= layer.route_bytes(route, lengths)
    return measured


@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("route", ROUTES)
def test_a_full_chunk_over_32k_keys(route, dim):
    assert_predicted(route, [(2048, 32_768)], heads=1, dim=dim)


@pytest.mark.gpu
def test_a_chunk_for_which_fixed_m_is_chosen():
    assert_predicted("fused", [(2048, 131_072)], heads=16, dim=128)


@pytest.mark.parametrize("dtype", [None, mx.float16], ids=["default", "float16"])
@pytest.mark.parametrize("options", [{}, {"window": 3000}, {"softcap": 5.0}], ids=str)
@pytest.mark.parametrize("route", [*ROUTES, "decode"])
def test_ragged_batches_with_options(route, options, dtype):
    counts = (1, 8, 3, 1) if route == "decode" else (20, 300, 9, 40)
    lengths = list(zip(counts, (5000, 1500, 40, 40), strict=True))
    assert_predicted(route, lengths * (6 if route == "decode" else 1), dtype=dtype, **options)


@pytest.mark.parametrize(("dim", "bits"), [(128, 8), (64, 4), (80, 4)])
@pytest.mark.parametrize(
    ("route", "lengths"),
    [("decode", [(1, 40_000)]), ("tiled", [(9, 40_000)]), ("tiled", [(4000, 4000)])],
    ids=["decode", "long history", "long chunk"],
)
def test_quantised_pages_are_never_expanded_whole(route, lengths, dim, bits):
    measured = assert_predicted(route, lengths, heads=1, dim=dim, bits=bits)
    assert measured < 40_000 * dim * 2 * 2


def test_the_tiled_route_is_flat_in_the_key_count():
    short, long = (assert_predicted("tiled", [(256, keys)]) for keys in (3000, 30_000))
    assert long <= short * 1.1
