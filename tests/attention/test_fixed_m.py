"""The fixed-m softmax is exact where its gate opens, and the gate fails closed."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from pagefit.attention import bounds, fixed_m, fused, scaled_dot_product_attention, tiled
from pagefit.attention.bounds import Bounds
from pagefit.attention.merge import join, merge
from tests.attention.problem import VIEWS, Problem, host, relative_l2, scorings, subsets_of
from tests.attention.test_prefill import DIMS, RAGGED, TOLERANCE, assert_matches, run

LOG2_E = 1 / np.log(2)


def fixed(problem, **options):
    return replace(problem.scoring, softmax="fixed", **options)


def ordinary(lengths=((70, 200),), dtype=mx.bfloat16, **shape):
    return Problem.random(lengths, dtype=dtype, **shape)


def passed(problem, gpu, scoring=None):
    """`[queries, heads]`"""
    kv, spans = problem.paged()
    arguments = problem.queries, kv, problem.batch(spans), scoring or fixed(problem)
    return np.array(fixed_m.shifts(*arguments, gpu).passed)


@pytest.fixture
def force_open(monkeypatch):
    gate = fixed_m.gate
    return lambda: monkeypatch.setattr(
        fixed_m, "gate", lambda known, scale, _: gate(known, scale, mx.ones_like)
    )


@pytest.mark.parametrize("dim", DIMS)
def test_it_is_as_exact_as_the_online_form(gpu, dim):
    problem = ordinary([*RAGGED, (12, 700)], dim=dim)
    assert passed(problem, gpu).all()
    assert_matches(problem, gpu, fixed(problem))


@pytest.mark.parametrize("option", ["scale 0.25", "unmasked", "window", "boolean"])
def test_float32_keeps_its_precision(option):
    problem = ordinary([(300, 1200)], mx.float32, heads=2, kv_heads=1)
    scoring = fixed(problem, **scorings(1, 2, 300, 1200, mx.float32)[option])
    assert passed(problem, None, scoring).all()
    assert_matches(problem, None, scoring)


@pytest.mark.parametrize("option", ["window", "two-sided window", "unmasked", "boolean"])
def test_masks_and_windows(gpu, option):
    problem = ordinary()
    scoring = fixed(problem, **scorings(1, 4, 70, 200, mx.bfloat16)[option])
    assert passed(problem, gpu, scoring).all()
    assert_matches(problem, gpu, scoring)


@pytest.mark.parametrize("option", ["additive", "sinks", "soft cap"])
def test_scores_that_the_bound_does_not_cover_stay_online(gpu, option, monkeypatch):
    problem = ordinary()
    monkeypatch.delattr(fixed_m, "gate")
    assert_matches(problem, gpu, fixed(problem, **scorings(1, 4, 70, 200, mx.bfloat16)[option]))


@pytest.mark.parametrize("view", VIEWS)
def test_the_kernel_measures_views_in_place(kernel_gpu, view):
    problem = ordinary([(9, 40)])
    kv, spans = problem.contiguous()
    kv = replace(kv, keys=VIEWS[view](kv.keys), values=VIEWS[view](kv.values))
    known = bounds.measure(problem.queries, kv, problem.batch(spans), problem.scoring, kernel_gpu)
    q, k, v = (host(x[0]) for x in (problem.q, problem.k, problem.v))
    centre = k[:32].mean(0)  # of the keys that all nine see
    assert known.anchored and known.squared
    assert np.allclose(host(known.key_norms), np.square(k - centre).sum(2).max(0))
    assert np.allclose(host(known.centre_norms), np.square(centre).sum(1))
    assert np.allclose(host(known.query_norms), np.square(q).sum(2))
    assert np.allclose(host(known.centre_products), (q * centre.repeat(2, 0)).sum(2), atol=1e-5)
    assert (host(known.value_peaks) == abs(v).max((0, 2))).all()


def huge_key(problem):
    problem.k[0][3, 1] = problem.k[0][3, 1] * 100


def outlier_in_v(problem):
    problem.v[0][3, 1, 5] = 2.0**60


def tiny_values(problem):
    """Under a bound that is wide, though not too wide for ordinary values."""
    problem.v[0][:, 1] = problem.v[0][:, 1] * 2.0**-100
    problem.k[0][3, 1, 0], problem.q[0][..., 0] = 100, 0


@pytest.mark.parametrize("spoil", [huge_key, outlier_in_v, tiny_values])
def test_a_hostile_head_stays_online_beside_ordinary_ones(gpu, spoil, force_open):
    problem = ordinary()
    spoil(problem)
    assert (passed(problem, gpu) == [True, True, False, False]).all()

    def errors():
        output, expected = run(problem, gpu, fixed(problem)), problem.reference()
        with np.errstate(invalid="ignore"):
            return [relative_l2(output[:, head], expected[:, head]) for head in range(4)]

    assert np.max(errors()) <= TOLERANCE[mx.bfloat16]
    force_open()
    assert not np.max(errors()) <= 0.5


def test_forcing_the_gate_open_really_overflows(gpu, force_open):
    problem = ordinary()
    outlier_in_v(problem)
    force_open()
    assert not np.isfinite(run(problem, gpu, fixed(problem))).all()


def test_only_the_block_of_a_huge_query_stays_online(gpu):
    problem = ordinary()
    problem.q[0][66, 2] = problem.q[0][66, 2] * 100
    expected = np.ones((70, 4), bool)
    expected[fixed_m.GATE_QUERIES :, 2] = False
    assert (passed(problem, gpu) == expected).all()
    assert_matches(problem, gpu, fixed(problem))


def test_keys_with_a_large_common_offset_pass_by_being_centred(gpu, monkeypatch):
    problem = ordinary()
    problem.k[0] = problem.k[0] + 100
    assert passed(problem, gpu).all()
    assert_matches(problem, gpu, fixed(problem))

    measure = bounds.measure

    def uncentred(*arguments):
        known = measure(*arguments)
        return replace(known, centre_products=mx.zeros_like(known.centre_products))

    monkeypatch.setattr(bounds, "measure", uncentred)
    assert not np.isfinite(run(problem, gpu, fixed(problem))).all()


def test_an_offset_so_large_that_rounding_matters_closes_the_gate(gpu):
    problem = ordinary()
    problem.k[0] = mx.zeros_like(problem.k[0]) + 2.0**30
    assert not passed(problem, gpu).any()


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("name", "qkv")
def test_anything_not_finite_closes_the_gate(gpu, name, poison):
    problem = ordinary([(20, 200)])
    getattr(problem, name)[0][7, -1, 3] = poison
    verdicts = passed(problem, gpu)
    assert verdicts[:, 0].all() and not verdicts[:, -1].any()


def along_one_dim(scores, value):
    """Nine queries for which the keys have these scores in log2 units, at a scale of ln 2."""
    k = np.zeros((len(scores), 1, 64), np.float32)
    k[:, 0, 0] = scores
    q = np.zeros((9, 1, 64), np.float32)
    q[:, 0, 0] = 1
    v = np.full_like(k, value)
    return Problem(*([mx.array(x).astype(mx.bfloat16)] for x in (q, k, v)))


def declared(keys, bound, **changes):
    """Bounds about the origin for nine unit queries of one head."""
    fields = {
        "query_norms": mx.ones((9, 1)),
        "key_norms": mx.array([float(bound)]),
        "centre_norms": mx.zeros(1),
        "centre_products": mx.zeros((9, 1)),
        "value_peaks": mx.ones(1),
        "squared": False,
    }
    return Bounds(**fields | {"kv_heads": 1, "key_count": keys} | changes)


def opens(known):
    return bool(fixed_m.gate(known, 1 / LOG2_E).passed.all())


def test_the_constants_follow_from_the_key_count():
    counts = (1, 256, 257, 1 << 15, 1 << 20)
    assert [fixed_m.ceiling(count) for count in counts] == [119, 111, 110, 104, 99]
    assert [fixed_m.room(count) for count in counts] == [221, 205, 203, 191, 181]


@pytest.mark.parametrize("keys", [256, 1 << 20])
def test_the_gate_closes_just_past_each_edge(keys):
    for anchored, edge in ((True, fixed_m.room(keys)), (False, fixed_m.room(keys) // 2)):
        assert opens(declared(keys, edge - 0.01, anchored=anchored))
        assert not opens(declared(keys, edge + 0.01, anchored=anchored))
    assert opens(declared(keys, 1, value_peaks=mx.array([256.0])))
    assert not opens(declared(keys, 1, value_peaks=mx.array([257.0])))


def test_the_largest_sums_do_not_overflow(gpu, monkeypatch):
    """Every score is at the bound and every value at its limit."""
    problem = along_one_dim([8] * 256, 256)
    known = declared(256, 8 - 1e-4, value_peaks=mx.array([256.0]))
    monkeypatch.setattr(bounds, "measure", lambda *_: known)
    scoring = fixed(problem, scale=1 / LOG2_E, causal=False)
    assert opens(known) and (run(problem, gpu, scoring) == 256).all()
    ceiling = fixed_m.ceiling
    monkeypatch.setattr(fixed_m, "ceiling", lambda count: ceiling(count) + 2)
    assert not np.isfinite(run(problem, gpu, scoring)).any()


def test_the_smallest_weights_are_not_flushed(gpu, monkeypatch, force_open):
    """Every score is at the far end of the widest bound that passes, and then of a wider one."""
    for beyond, exact in ((0, True), (40, False)):
        edge = fixed_m.room(256) // 2 + beyond
        problem = along_one_dim(np.arange(256) % 2 - edge, 1)
        problem.v[0][::2] = -1
        known = declared(256, edge - 1e-3)
        assert opens(known) == exact
        monkeypatch.setattr(bounds, "measure", lambda *_, known=known: known)
        if beyond:
            force_open()
        output = run(problem, gpu, fixed(problem, scale=1 / LOG2_E, causal=False))
        assert np.allclose(output, 1 / 3, rtol=4e-3) == exact


def test_a_centre_that_some_rows_do_not_see_halves_the_window(gpu):
    """The first rows see only keys far below the mean."""
    scores = np.where(np.arange(64) < 32, -150, 150)
    problem = along_one_dim(scores, 1)
    problem.q[0] = mx.tile(problem.q[0][:1], (64, 1, 1))
    causal, unmasked = (fixed(problem, scale=1 / LOG2_E, causal=c) for c in (True, False))
    assert passed(problem, gpu, unmasked).all() and not passed(problem, gpu, causal).any()
    masked = replace(unmasked, mask=mx.broadcast_to(mx.array(scores < 0), (1, 1, 64, 64)))
    for scoring in (causal, unmasked, masked):
        assert_matches(problem, gpu, scoring)


def test_partials_are_normalised_and_merge_with_online_ones(gpu):
    problem = ordinary([(40, 300)])
    kv, (span,) = problem.paged()
    parts = []
    for index, subset in enumerate(subsets_of(span)):
        scoring = problem.scoring if index == 1 else fixed(problem)
        arguments = problem.queries, kv, problem.batch([subset]), scoring
        parts.append(fused.partials(*arguments, gpu) if gpu else tiled.partials(*arguments))
    assert 0.99 < parts[0].sums.min() <= parts[0].sums.max() < 8
    merged = merge(join(parts), None, mx.bfloat16, gpu)
    assert relative_l2(host(merged), problem.reference()) <= TOLERANCE[mx.bfloat16]


def test_whether_norms_are_squared_must_be_declared():
    fields = {name: value for name, value in vars(declared(256, 1)).items() if name != "squared"}
    with pytest.raises(TypeError, match="squared"):
        Bounds(**fields)
    assert opens(declared(256, 900, squared=True)) and not opens(declared(256, 900))


def test_no_verdict_on_the_values_means_no():
    assert opens(declared(256, 1)) and not opens(declared(256, 1, value_peaks=None))


@pytest.mark.parametrize(
    ("name", "shape"),
    [("query_norms", (1, 1)), ("key_norms", ()), ("centre_norms", (2,)), ("value_peaks", (1, 1))],
)
def test_metadata_of_the_wrong_shape_is_refused(name, shape):
    with pytest.raises(ValueError, match=f"{name} needs the shape"):
        declared(256, 1, **{name: mx.ones(shape)})


def test_the_verdict_is_the_minimum_over_ranks(gpu):
    problem, elsewhere = ordinary(), mx.array([[1, 1, 1, 1], [0, 1, 1, 1]])
    huge_key(problem)
    scoring = fixed(problem, agree=lambda own: mx.minimum(own, elsewhere))
    assert passed(problem, gpu, scoring)[[0, -1]].tolist() == [[1, 1, 0, 0], [0, 1, 0, 0]]
    assert_matches(problem, gpu, scoring)


@pytest.mark.parametrize(("softmax", "gates"), [("fixed", 1), ("online", 0), ("auto", 0)])
def test_the_function_takes_the_softmax_that_it_is_asked_for(gpu, softmax, gates, monkeypatch):
    problem, gate, calls = ordinary(), fixed_m.gate, []
    monkeypatch.setattr(fixed_m, "gate", lambda *a: calls.append(a) or gate(*a))
    qkv = [x[0].swapaxes(0, 1)[None] for x in (problem.q, problem.k, problem.v)]
    output = scaled_dot_product_attention(*qkv, mask="causal", softmax=softmax)
    assert len(calls) == gates
    limit = TOLERANCE[mx.bfloat16] * (1 if gates else 2)  # MLX's own attention rounds more
    assert relative_l2(host(output[0].swapaxes(0, 1)), problem.reference()) <= limit


def test_auto_takes_it_where_the_policy_says_that_it_wins(kernel_gpu, monkeypatch):
    problem, gate, calls = ordinary(), fixed_m.gate, []
    monkeypatch.setattr(fixed_m, "gate", lambda *a: calls.append(a) or gate(*a))
    monkeypatch.setattr(fused, "fixed_m_wins", lambda *a: a[-1] == [(70, 200)])
    for options in ({"softmax": "online"}, {"window": 50}, {}):
        assert not calls
        assert_matches(problem, kernel_gpu, replace(problem.scoring, **options))
    assert len(calls) == 1


def test_float16_lacks_the_range():
    x = mx.ones((1, 1, 9, 64), mx.float16)
    with pytest.raises(ValueError, match="not float16"):
        scaled_dot_product_attention(x, x, x, softmax="fixed")


def test_it_can_be_mapped_and_differentiated():
    problem = ordinary([(12, 40)], mx.float32)
    q, k, v = (x[0].swapaxes(0, 1)[None] for x in (problem.q, problem.k, problem.v))
    results = []
    for softmax in ("fixed", "online"):

        def attend(q, k, softmax=softmax):
            return scaled_dot_product_attention(q, k, v, mask="causal", softmax=softmax)

        mapped = mx.vmap(attend, (0, None))(mx.stack([q, 2 * q]), k)
        results.append([mapped, *mx.vjp(attend, [q, k], [q])[1]])
    assert all(mx.allclose(ours, stock, atol=1e-4) for ours, stock in zip(*results, strict=True))
