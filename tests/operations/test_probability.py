"""The probability of a box, against mpmath, SciPy and closed forms."""

import itertools
from functools import cache, partial

import numpy as np
import pytest
from scipy import special, stats

from gaussnode.batching.watch import Watch
from gaussnode.engines.cpu import NumpyEngine
from gaussnode.errors import Refusal, refusal
from gaussnode.models.box import estimate
from gaussnode.operations.catalogue import OPERATIONS
from tests.support.boxes import equicorrelated, log_interval, log_one_factor, log_rectangle, one_factor
from tests.support.calls import LIMITS, call, copied

PATH, INF = "gaussian/probability", np.inf
on_cpu = partial(call, NumpyEngine(), PATH)


@pytest.fixture
def ask(post):
    return partial(post, PATH)


def error_of(result, log_probability):
    return np.abs(np.expm1(result["log_probability"] - log_probability))


def is_within_its_bound(result, log_probability, tolerance=1e-3):
    return np.all(
        (error_of(result, log_probability) <= result["relative_error"]) & (result["relative_error"] <= tolerance)
    )


def pairs(correlations):
    covariance = np.ones((len(correlations), 2, 2))
    covariance[:, 0, 1] = covariance[:, 1, 0] = correlations
    return {"mean": [0, 0], "covariance": covariance}


INTERVALS = [
    *((-INF, end) for end in (-1e4, -38.0, -7.0, 0.0, 0.3, 9.0, 15.0)),
    *((start, start + width) for start in (-0.02, 0.0, 1.0, -6.0, 45.0) for width in (1e-13, 1e-5, 0.024, 0.051, 2.0)),
    (-12.0, 11.0),
]


def test_an_interval_keeps_its_digits_in_a_tail_when_narrow_and_near_1(ask):
    lower, upper = np.array(INTERVALS).T[:, :, None]
    result, logs = (
        ask(gaussian={"mean": [0], "covariance": [[1]]}, lower=lower, upper=upper),
        [log_interval(*each) for each in INTERVALS],
    )
    np.testing.assert_allclose(result["log_probability"], logs, rtol=3e-14)
    np.testing.assert_allclose(result["probability"], np.exp(logs), rtol=1e-12)
    assert is_within_its_bound(result, logs, 1e-6)


RECTANGLES = [
    (0.3, (-1.0, -0.5), (2.0, 0.7)),
    (-0.9, (-INF, -INF), (0.4, 1.1)),
    (0.5, (9.0, 11.0), (INF, INF)),
    (-0.6, (30.0, 25.0), (INF, INF)),
    (0.8, (30.0, 29.0), (34.0, 30.0)),
    (0.99, (3.0, -INF), (INF, 1.0)),
    (0.7, (1.0, 2.0), (1.0 + 1e-11, 2.0 + 1e-9)),
    (-0.999, (5.0, -INF), (5.0 + 1e-9, -5.1)),
    (1 - 1e-12, (1.0, -INF), (INF, 1.0)),
    (1e-13 - 1, (-0.5, -2.0), (1.0, 0.25)),
]


@cache
def rectangle_logs():
    return np.array([log_rectangle(*each) for each in RECTANGLES])


def test_a_rectangle_keeps_its_digits_in_a_tail_when_narrow_and_when_nearly_singular(ask):
    correlations, lower, upper = map(np.array, zip(*RECTANGLES, strict=True))
    result = ask(gaussian=pairs(correlations), lower=lower, upper=upper)
    np.testing.assert_allclose(result["log_probability"], rectangle_logs(), rtol=5e-15, atol=5e-15)
    assert is_within_its_bound(result, rectangle_logs(), 1e-6)


def test_quadrants_follow_sheppards_formula_in_any_units(ask):
    correlations = np.array([1e-14 - 1, -0.999999, -0.7072, -0.2, 0, 1e-200, 0.707, 0.95, 1 - 1e-13])
    sds, gaussian = np.array([2.0**-400, 2.0**300]), pairs(correlations)
    result = ask(gaussian=gaussian | {"covariance": gaussian["covariance"] * np.outer(sds, sds)}, upper=[0, 0])
    np.testing.assert_allclose(result["probability"], np.arccos(-correlations) / (2 * np.pi), rtol=2e-14)


def test_any_rectangle_is_the_sum_of_its_two_parts(random):
    count = 4000
    correlations = random.choice([-1, 1], count) * (1 - 10 ** -random.exponential(2, count).clip(1e-3, 13))
    cut = random.normal(size=(count, 2)) * 10 ** random.uniform(-1, 2, (count, 1))
    cut[::2, 1] = (correlations * cut[:, 0] + 3 * np.sqrt(1 - correlations**2) * random.normal(size=count))[::2]
    below, above = np.where(random.random((2, count, 2)) < 0.3, INF, 10 ** random.uniform(-9, 1, (2, count, 2)))
    lower, upper, is_first = cut - below, cut + above, np.array([True, False])

    def logs(lower, upper):
        return on_cpu(gaussian=pairs(correlations), lower=lower, upper=upper)["log_probability"]

    parts = logs(lower, np.where(is_first, cut, upper)), logs(np.where(is_first, cut, lower), upper)
    np.testing.assert_allclose(np.logaddexp(*parts), logs(lower, upper), rtol=1e-14, atol=1e-14)


@pytest.mark.parametrize("form", ["variance", "covariance", "precision"])
def test_independent_coordinates_are_exact_in_any_number(ask, random, form):
    mean, upper, variance = random.normal(size=150), random.normal(size=150) - 4, random.uniform(0.5, 2, 150)
    spread = {"variance": variance, "covariance": np.diag(variance), "precision": np.diag(1 / variance)}[form]
    result = ask(gaussian={"mean": mean, form: spread}, upper=upper)
    assert is_within_its_bound(result, special.log_ndtr((upper - mean) / variance**0.5).sum(), 1e-10)
    assert result["probability"] == 0


def test_unbounded_coordinates_are_dropped_for_each_box(ask):
    upper = np.full((4, 40), np.nan)
    upper[1, 7] = upper[2, [3, 30]] = upper[3, [0, 9, 39]] = 0
    result = ask(gaussian=equicorrelated(40), upper=upper)
    assert is_within_its_bound(result, -np.log([1, 2, 3, 4]))
    assert result["relative_error"][:3].max() < 1e-12
    assert ask(gaussian=equicorrelated(3))["probability"] == 1


def test_null_infinity_and_the_largest_double_are_all_no_bound(ask):
    answers = [ask(gaussian=equicorrelated(3), lower=[0, each, 0]) for each in (None, -INF, -np.finfo(float).max)]
    np.testing.assert_allclose([each["probability"] for each in answers], 1 / 3, rtol=1e-14)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("form", ["precision", "natural", "second_moment", "covariance_cholesky", "precision_cholesky"])
def test_every_form_gives_the_same_answer(post, ask, random, form, size):
    root = random.normal(size=(size, 6))
    gaussian, upper = {"mean": random.normal(size=size), "covariance": root @ root.T}, random.normal(size=size)
    result = ask(gaussian=post("gaussian/convert", gaussian=gaussian, form=form)["gaussian"], upper=upper)
    np.testing.assert_allclose(result["probability"], on_cpu(gaussian=gaussian, upper=upper)["probability"], rtol=1e-8)


def test_many_gaussians_agree_with_scipy(ask, random):
    roots, means, lower = random.normal(size=(3, 5, 8)), random.normal(size=(3, 5)), random.normal(size=5) - 2
    result = ask(gaussian={"mean": means, "covariance": roots @ roots.mT}, lower=lower, upper=lower + 5)
    for mean, root, got in zip(means, roots, result["probability"], strict=True):
        expected = stats.multivariate_normal(mean, root @ root.T, seed=0).cdf(lower + 5, lower_limit=lower)
        assert got == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("size", "start", "width"), [(10, 6, INF), (30, 3, INF), (4, 45, INF), (5, 2, 1e-4)])
def test_tails_and_narrow_boxes_keep_their_relative_accuracy(ask, size, start, width):
    loadings, lower = np.full(size, 0.5**0.5), np.full(size, float(start))
    result = ask(gaussian=one_factor(loadings), lower=lower, upper=lower + width, tolerance=5e-3)
    assert is_within_its_bound(result, log_one_factor(loadings, lower, lower + width), 5e-3)


def test_a_tiny_box_is_its_volume_times_the_density(ask):
    gaussian, corner, side = equicorrelated(4), np.array([1.0, -3.0, 0.0, 2.0]), 2.0**-45
    expected = stats.multivariate_normal(cov=gaussian["covariance"]).logpdf(corner) + 4 * np.log(side)
    assert error_of(ask(gaussian=gaussian, lower=corner, upper=corner + side), expected) < 1e-9


def test_a_hundred_coordinates_and_a_tight_tolerance():
    assert is_within_its_bound(
        on_cpu(gaussian=equicorrelated(100), upper=np.zeros(100), tolerance=5e-3), -np.log(101), 5e-3
    )
    assert is_within_its_bound(on_cpu(gaussian=equicorrelated(3), upper=np.zeros(3), tolerance=1e-6), -np.log(4), 1e-6)


def test_looking_ahead_cuts_the_error_of_a_hard_box(ask, random, monkeypatch):
    loadings, bound = random.uniform(0.9, 0.99, 30) * random.choice([-1, 1], 30), np.zeros(30)
    monkeypatch.setattr(estimate, "ROUND_SIZES", estimate.ROUND_SIZES[: estimate.TRIAL_ROUND + 1])
    monkeypatch.setattr(estimate, "HARD_ERROR", 0.0)
    result = ask(gaussian=one_factor(loadings), upper=bound, tolerance=1e-5)
    assert is_within_its_bound(result, log_one_factor(loadings, bound - INF, bound))
    monkeypatch.setattr(estimate, "HARD_ERROR", INF)
    assert (
        on_cpu(gaussian=one_factor(loadings), upper=bound, tolerance=1e-5)["relative_error"]
        > 2 * result["relative_error"]
    )


def random_box(kind, size, random):
    loadings, lower, upper = random.uniform(-0.95, 0.95, size), np.full(size, -INF), random.normal(1, 1, size)
    if kind == "two sides":
        lower = upper - random.uniform(0.5, 4, size)
    elif kind == "tail":
        loadings, upper = np.abs(loadings), upper - 6
    elif kind == "nearly certain":
        loadings, upper = random.uniform(0.8, 0.999, size), random.normal(4, 0.3, size)
    elif kind == "nearly singular":
        loadings[::2], upper[:] = 1 - 10 ** random.uniform(-9, -2, len(loadings[::2])), upper[0]
    elif kind == "wedge":
        loadings, upper[:] = (1 - 10 ** random.uniform(-8, -1)) * (-1) ** np.arange(size), 0
    return loadings, lower, upper


@pytest.mark.parametrize("kind", ["one side", "two sides", "tail", "nearly certain", "nearly singular", "wedge"])
def test_the_error_bound_holds_99_times_in_100_and_is_not_vast(kind, random):
    shares, seeds = [], itertools.count()
    for size in (3, 3, 3, 4, 4, 5, 6, 8):
        loadings, lower, upper = random_box(kind, size, random)
        truth = log_one_factor(loadings, lower, upper)
        for seed in itertools.islice(seeds, 25):
            result = on_cpu(gaussian=one_factor(loadings), lower=lower, upper=upper, seed=seed)
            assert result["relative_error"] <= 1e-3
            shares.append(error_of(result, truth) / result["relative_error"])
    assert np.mean(np.array(shares) > 1) <= 0.01
    assert max(shares) > 0.1


def run_for(checks, **request):
    """With a clock that runs out after so many checkpoints, which then refuse as the service's do."""
    calls = itertools.count()
    left = [checks]

    def checkpoint():
        left[0] = checks - next(calls)
        if left[0] <= 0:
            raise refusal("too_large", "Out of time.")

    operation = OPERATIONS[PATH]
    return operation.run(operation.plan(copied(request), LIMITS), NumpyEngine(), Watch(checkpoint, lambda: left[0] > 0))


def test_when_time_runs_out_each_box_has_the_error_that_it_reached():
    request = {"gaussian": equicorrelated(12), "upper": np.zeros((3, 12)), "tolerance": 1e-9}
    early, late = (run_for(checks, **request) for checks in (2, 30))
    assert is_within_its_bound(early, -np.log(13), 0.1)
    assert is_within_its_bound(late, -np.log(13), 0.1)
    assert 1e-9 < late["relative_error"].min() <= late["relative_error"].max() < early["relative_error"].min()
    with pytest.raises(Refusal, match="Out of time"):
        run_for(1, **request)


def test_one_seed_gives_one_answer_whatever_the_neighbours(ask, random):
    upper = np.where(random.random((24, 5)) < 0.3, np.nan, random.normal(size=(24, 5)))
    request = {"gaussian": equicorrelated(5), "tolerance": 3e-3}
    together = ask(**request, upper=upper)
    for item in range(0, 24, 3):
        assert ask(**request, upper=upper[item]) == {name: values[item] for name, values in together.items()}
    assert (ask(**request, upper=upper, seed=1)["probability"] != together["probability"]).any()


@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_box_with_no_width_has_no_probability(ask, size):
    lower, upper = np.zeros((3, size)), np.ones((3, size))
    lower[:, -1] = upper[:, -1] = 0.5, INF, -INF
    result = ask(gaussian=equicorrelated(size), lower=lower, upper=upper)
    assert [each.tolist() for each in result.values()] == [[0] * 3, [-INF] * 3, [0] * 3]


def test_a_reversed_box_is_refused_or_skipped(ask):
    request = {"gaussian": equicorrelated(3), "lower": [[0, 0, 0], [0, 10, 0], [0, 0, None]], "upper": [9, 9, 9]}
    with pytest.raises(Refusal, match="above `upper` at coordinate 1") as refused:
        ask(**request)
    assert (refused.value.code, refused.value.pointer) == ("out_of_range", "/lower/1")
    result = ask(**request, on_error="skip")
    assert result["failed"].tolist() == [1]
    np.testing.assert_allclose(result["probability"], [1 / 4, np.nan, 1 / 3], rtol=1e-3)


def test_an_empty_batch(ask):
    assert ask(gaussian=equicorrelated(3), upper=[])["probability"].shape == (0,)


def test_bounds_of_any_size_give_a_probability(random):
    for size in (1, 2, 3):
        ends = np.sort(
            random.choice([-1, 1], (2, 150, size))
            * 10.0 ** random.choice([-320, -150, -20, 0, 3, 9, 100, 149, 200, 308], (2, 150, size)),
            axis=0,
        )
        result = on_cpu(gaussian=equicorrelated(size, 0.9), lower=ends[0], upper=ends[1], tolerance=1)
        alone = on_cpu(gaussian=equicorrelated(1), lower=ends[0, :, :1], upper=ends[1, :, :1])["log_probability"]
        assert (result["log_probability"] <= alone * (1 - 1e-9) + result["relative_error"]).all()


def singular_forms(factor):
    mean, covariance = np.zeros(len(factor)), factor @ factor.T
    triangle = np.linalg.qr(np.pad(factor, [(0, 0), (0, len(factor))]).T, mode="r").T
    fields = {"covariance": covariance, "covariance_factor": factor, "covariance_cholesky": triangle}
    return [{"mean": mean, name: value} for name, value in fields.items()]


@pytest.mark.parametrize("size", [2, 5])
def test_a_gaussian_of_rank_one_is_an_interval(ask, size):
    factor = np.array([[0.1], [-0.3], [7.0], [-1e-5], [1e4]])[:size]
    lower, upper = np.full((2, 4, size), np.nan)
    lower[:, 0], upper[:, 0] = [0.05, 3.0, 0.05, 0.0], [0.4, 4.0, 0.4, 1.0]
    lower[:, 1] = [-0.6, -9.3, 0.3, 0.0]
    lower[:, 2::2] = -1e6
    for gaussian in singular_forms(factor):
        result = ask(gaussian=gaussian, lower=lower, upper=upper)
        expected = [log_interval(0.5, 2), log_interval(30, 31), -INF, -INF]
        np.testing.assert_allclose(result["log_probability"], expected, rtol=1e-13)
        assert result["relative_error"].max() < 1e-10


@pytest.mark.parametrize("start", [-0.5, 12.0])
def test_a_cloned_state_is_bounded_by_both_of_its_copies(ask, start):
    root = np.linalg.cholesky(equicorrelated(3)["covariance"])
    lower, upper = (
        np.array([start, start, -INF, -INF, start - 1, start]),
        np.array([INF, INF, INF, start + 1, INF, INF]),
    )
    expected = log_one_factor(np.full(3, 0.5**0.5), np.full(3, start), np.array([start + 1, INF, INF]))
    for gaussian in singular_forms(np.vstack([root, root])):
        assert is_within_its_bound(ask(gaussian=gaussian, lower=lower, upper=upper), expected)


def test_a_polygon_in_a_plane_and_a_box_that_misses_the_plane(ask):
    angles = np.array([0.0, 0.4, 1.1, 1.5])
    for gaussian in singular_forms(np.column_stack([np.cos(angles), np.sin(angles)])):
        assert is_within_its_bound(ask(gaussian=gaussian, lower=np.zeros(4)), np.log((np.pi - 1.5) / (2 * np.pi)))
        missed = ask(gaussian=gaussian, lower=[[1, None, None, 1], [0, None, None, 0]], upper=[None, 0, None, None])
        assert missed["probability"].tolist() == missed["relative_error"].tolist() == [0, 0]


@pytest.mark.parametrize("form", ["variance", "covariance"])
def test_a_constant_is_inside_a_box_that_it_touches(ask, form):
    gaussian = {"mean": [0, 3], form: [1, 0] if form == "variance" else np.diag([1, 0])}
    result = ask(
        gaussian=gaussian,
        lower=[[0, 3], [0, 2], [0, None], [0, 3.5]],
        upper=[[None, 3], [None, 3], [None, 2], [None, 4]],
    )
    np.testing.assert_allclose(result["probability"], [0.5, 0.5, 0, 0], rtol=1e-14)


def test_a_singular_covariance_in_single_precision_and_an_indefinite_one(ask):
    factor = np.array([[0.1], [0.7], [0.3]])
    rounded = (factor @ factor.T).astype(np.float32)
    indefinite = [[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]]
    gaussian = {"mean": np.zeros(3), "covariance": np.array([rounded, indefinite])}
    result = ask(gaussian=gaussian, upper=[0.1, 1.4, 0.9], on_error="skip")
    np.testing.assert_allclose(result["probability"], [special.ndtr(1), np.nan], rtol=1e-3)
    assert result["errors"][0]["code"] == "not_positive_definite"


def test_a_low_rank_gaussian_may_be_vast_if_few_coordinates_are_bounded(ask, random):
    loadings, upper, chosen = random.uniform(-0.9, 0.9, 20_000), np.full(20_000, np.nan), [5, 77, 9000, 19_999]
    upper[chosen] = -2
    gaussian = {"mean": np.zeros(20_000), "covariance_factor": loadings[:, None], "variance": 1 - loadings**2}
    expected = log_one_factor(loadings[chosen], np.full(4, -INF), upper[chosen])
    assert is_within_its_bound(ask(gaussian=gaussian, upper=upper), expected)
    assert ask(gaussian=gaussian)["probability"] == 1


def test_too_many_correlated_bounds_are_refused():
    with pytest.raises(Refusal, match="1,025 correlated coordinates") as refused:
        on_cpu(gaussian=equicorrelated(1025), upper=np.zeros(1025))
    assert refused.value.code == "too_large"


def test_the_bound_allows_for_a_sliver_that_no_draw_has_met():
    loadings, sds = np.array([-0.45, -0.41, 0.71]), np.array([0.13, 0.0023, 0.015])
    gaussian = {"mean": np.zeros(3), "covariance": np.outer(loadings, loadings) + np.diag(sds**2)}
    lower, factor = np.array([0.21, -0.22, -1.15]), np.linspace(-9, 9, 400_001)
    chances = stats.norm.pdf(factor) * special.ndtr((factor[:, None] * loadings - lower) / sds).prod(axis=1)
    for seed in range(10):
        got = call(NumpyEngine(), "gaussian/probability", gaussian=gaussian, lower=lower, seed=seed)
        assert is_within_its_bound(got, np.log(np.trapezoid(chances, factor)))
