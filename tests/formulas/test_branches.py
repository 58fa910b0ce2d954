"""Each fast branch runs, each bound on one is needed, and no item's branch depends on its neighbours."""

import math
from functools import partial

import mpmath
import numpy as np
import pytest

from gaussnode.beliefs import divergence, missing, update
from gaussnode.beliefs.covariance import base, dense
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.models.mixture import assignment
from gaussnode.nodes import grid
from gaussnode.operations.jobs import divergences, scores
from tests.support.gaussians import close, draw, exact, exact_kl, exact_log_density, refused, rounded


@pytest.fixture
def forbid(monkeypatch):
    """Make a slow way fail the test."""
    return lambda owner, name: monkeypatch.setattr(owner, name, lambda *_: pytest.fail(f"{name} was called."))


@pytest.fixture
def needs(monkeypatch):
    """`error()` is within the tolerance, and over ten times that once `name` is `off` in each of its owners."""

    def check(error, tolerance, name, off, *owners):
        assert error() < tolerance
        for owner in owners:
            monkeypatch.setattr(owner, name, off)
        assert not error() < 10 * tolerance

    return check


def gaussian(mean, covariance):
    return {"mean": np.array(mean, float), "covariance": np.array(covariance, float)}


def error_in_sds(got, mean, covariance):
    sd = np.sqrt(rounded(covariance).reshape(mean.rows, -1).diagonal())
    of_covariance = np.abs(got["covariance"] - rounded(covariance)) / sd / sd[:, None]
    return np.max([np.abs(got["mean"] - rounded(mean)) / sd, *of_covariance])


def exact_posterior(prior, matrix, y, noise):
    before, weighted = exact(prior["covariance"]) ** -1, exact(matrix).T * exact(noise) ** -1
    covariance = (before + weighted * exact(matrix)) ** -1
    return covariance * (before * exact(prior["mean"]) + weighted * exact(y)), covariance


def observe_error(post, prior, matrix, y, noise):
    noise = np.full(len(y), noise)
    got = post("gaussian/observe", gaussian=prior, matrix=matrix, y=y, noise_variance=noise)["gaussian"]
    return error_in_sds(got, *exact_posterior(prior, matrix, y, np.diag(noise)))


def product_error(post, first, second):
    got = post("gaussian/product", factors=[first, second])["gaussian"]
    return error_in_sds(got, *exact_posterior(first, np.eye(len(first["mean"])), *second.values()))


def one(random, size):
    return gaussian(*(part[0] for part in draw(random, 1, size)))


def chained(size, link):
    """A factor whose matrix is exact, with pivots that leave 1/link² of a variance, but inflations far over link²."""
    return np.eye(size) - link * np.eye(size, k=-1)


# The update.


def test_the_gain_alone_answers_mild_evidence(post, forbid, random):
    forbid(update, "update")
    assert observe_error(post, one(random, 4), random.normal(size=(2, 4)), random.normal(size=2), 0.5) < 1e-13
    assert product_error(post, one(random, 4), one(random, 4)) < 1e-13


def test_the_normal_equations_alone_answer_many_readings(post, forbid, random):
    forbid(update, "_by_qr")
    forbid(update.Readings, "predicted")
    assert observe_error(post, one(random, 3), random.normal(size=(8, 3)), random.normal(size=8), 0.5) < 1e-13


def test_qr_does_not_restart_after_a_short_step(post, monkeypatch, random):
    calls, solve = [], update._least_squares
    monkeypatch.setattr(update, "_least_squares", lambda *each: calls.append(each) or solve(*each))
    assert observe_error(post, one(random, 3), random.normal(size=(1, 3)), np.ones(1), 1e-6) < 1e-11
    assert len(calls) == 1


def test_the_normal_equations_need_their_bound_on_inflation(post, needs, random):
    prior, matrix = one(random, 3), random.normal(size=(1, 3))
    error = partial(observe_error, post, prior, matrix, matrix @ prior["mean"], 1e-11)
    needs(error, 1e-9, "MOST_INFLATION", math.inf, update)


@pytest.mark.parametrize("bound", ["LONGEST_STEP", "RESTARTING_STEP"])
def test_a_long_step_needs_qr_and_a_restart(post, needs, random, bound):
    prior = gaussian(1e13 * random.normal(size=3), 1e30 * np.eye(3))
    error = partial(observe_error, post, prior, random.normal(size=(6, 3)), random.normal(size=6), 1.0)
    needs(error, 1e-12, bound, math.inf, update)


def test_the_gain_needs_its_bound_on_narrowing(post, needs, random):
    first, second = one(random, 3), one(random, 3)
    second["covariance"] *= 1e-11
    needs(partial(product_error, post, first, second), 1e-9, "MOST_NARROWING", math.inf, update)


def test_the_gain_needs_its_bound_on_sharpness(post, needs, random):
    """Two sharp readings of nearly the same sum narrow no coordinate much."""
    prior, matrix = one(random, 5), 1 + 1e-6 * random.normal(size=(2, 5))
    error = partial(observe_error, post, prior, matrix, matrix @ prior["mean"], 1e-12)
    needs(error, 1e-8, "MOST_SHARPNESS", math.inf, update)


def test_the_gain_needs_its_bound_on_the_misfit_for_the_last_digits_of_a_mean(post, needs, random):
    first, second = gaussian(1e10 * random.normal(size=8), np.eye(8)), gaussian(np.zeros(8), np.eye(8) / 90)
    expected = rounded(exact_posterior(first, np.eye(8), *second.values())[0])

    def error():
        return np.abs(post("gaussian/product", factors=[first, second])["gaussian"]["mean"] / expected - 1).max()

    needs(error, 1e-15, "LONGEST_STEP", math.inf, update)


def test_the_gain_needs_its_least_variance_to_refuse_subnormal_ones(post, monkeypatch, random):
    first, second = (gaussian(np.zeros(3), 1e-320 * covariance) for covariance in draw(random, 2, 3)[1])
    with refused("out_of_range"):
        product_error(post, first, second)
    monkeypatch.setattr(update, "LEAST_VARIANCE", 0.0)
    assert product_error(post, first, second) > 1e-5


# The conditioning of a result.


def test_results_that_are_far_from_singular_are_not_checked(post, forbid, random):
    given, matrix, noise = one(random, 4), random.normal(size=(3, 4)), one(random, 3)["covariance"]
    mean, covariance = exact(given["mean"]), exact(given["covariance"])
    forbid(base.Definite, "inflation")
    forbid(dense, "triangularised")
    got, picks = post("gaussian/marginal", gaussian=given, indices=[3, 0])["gaussian"], exact(np.eye(4)[[3, 0]])
    assert error_in_sds(got, picks * mean, picks * covariance * picks.T) == 0
    forbid(dense.Dense, "is_far_from_singular")
    got, linear = post("gaussian/affine", gaussian=given, matrix=matrix, noise_covariance=noise), exact(matrix)
    assert error_in_sds(got["gaussian"], linear * mean, linear * covariance * linear.T + exact(noise)) < 1e-14


def test_probes_alone_clear_large_matrices_that_are_far_from_singular(post, forbid, random):
    size = 2 * dense.PROBING_PAYS
    first, second, x = one(random, size), one(random, size), random.normal(size=(2 * size, size))
    (a, b), kept = (each["covariance"] for each in (first, second)), list(range(0, size, 2))
    forbid(dense.Factored, "inverse_root")
    for route, request, expected in (
        ("marginal", {"gaussian": first, "indices": kept}, a[::2, ::2]),
        ("affine", {"gaussian": first, "matrix": np.eye(size), "noise_covariance": b}, a + b),
        ("product", {"factors": [first, second]}, a @ np.linalg.solve(a + b, b)),
        ("fit", {"x": x}, np.cov(x.T, ddof=0)),
    ):
        close(post(f"gaussian/{route}", **request)["gaussian"]["covariance"], expected)


def test_probes_need_their_margin_to_find_each_inflation_that_is_just_over_a_limit(run, monkeypatch, random):
    size = dense.PROBING_PAYS
    lower = np.tile(np.eye(size), (12, 1, 1))
    lower[np.arange(12), np.arange(12) + 100, np.arange(12)] = 1e3
    lower *= 10.0 ** random.uniform(-100, 100, (12, size, 1))

    def passing(limit):
        def job(runner, factor):
            return {"": dense.Factored(runner.device, factor).has_inflations_below(limit)}

        return sum(run(job, each[None])[""].item() for each in lower)

    assert (passing(0.99e6), passing(1.01e6)) == (0, 12)
    monkeypatch.setattr(dense, "PROBE_MARGIN", 1.0)
    assert passing(0.99e6) > 0


def test_a_wide_fit_refuses_a_column_that_the_others_determine(post, random):
    x = random.normal(size=(500, dense.PROBING_PAYS))
    x[:, 7] = x[:, 150] - x[:, 3]
    for rows in (x, x.astype(np.float32).astype(float)):
        with refused("degenerate_data", says="Column 150 is a linear combination of columns"):
            post("gaussian/fit", x=rows)


def test_a_reordered_marginal_needs_its_bound(post, needs):
    lower = chained(3, 1001)
    given = gaussian(np.zeros(3), lower @ lower.T)
    expected = rounded(mpmath.cholesky(exact(given["covariance"][::-1, ::-1]))).diagonal()

    def error():
        got = post("gaussian/marginal", gaussian=given, indices=[2, 1, 0], form="covariance_cholesky")["gaussian"]
        return np.abs(got["covariance_cholesky"].diagonal() / expected - 1).max()

    needs(error, 1e-9, "FAR_FROM_SINGULAR", math.inf, base, dense)


def test_marginal_needs_its_bound_to_refuse_a_result_that_is_singular_to_rounding(post, monkeypatch):
    request = {"gaussian": {"mean": np.zeros(3), "covariance_cholesky": chained(3, 6001)}, "indices": [2, 1, 0]}
    with refused("ill_conditioned"):
        post("gaussian/marginal", **request)
    monkeypatch.setattr(dense, "FAR_FROM_SINGULAR", math.inf)
    unchecked = post("gaussian/marginal", **request)["gaussian"]
    with refused("not_positive_definite"):
        post("gaussian/convert", gaussian=unchecked, form="precision")


def test_affine_needs_its_bound_to_refuse_a_result_that_rounds_to_singular(post, monkeypatch):
    request = {"gaussian": gaussian([0], [[1e20]]), "matrix": [[1], [1]], "noise_covariance": np.eye(2)}
    with refused("ill_conditioned"):
        post("gaussian/affine", **request)
    monkeypatch.setattr(dense, "FAR_FROM_SINGULAR", math.inf)
    assert mpmath.det(exact(post("gaussian/affine", **request)["gaussian"]["covariance"])) == 0


# Divergences.


def wobbled(random, covariance, step, count):
    wobble = random.normal(size=(count, *covariance.shape))
    return covariance * (1 + step * (wobble + wobble.mT))


def kl_error(post, p, q, pairing="all"):
    """The largest relative one, between batches of covariances."""
    mean = np.zeros(p.shape[-1])
    got = post("gaussian/kl", p=gaussian(mean, p), q=gaussian(mean, q), pairing=pairing)["kl"]
    expected = np.array([[exact_kl(exact(mean), exact(a), exact(mean), exact(b)) for b in q] for a in p])
    return np.abs(got / (expected if pairing == "all" else expected.diagonal()) - 1).max()


def test_distinct_covariances_need_no_series_and_all_pairs_no_factors(post, forbid, random):
    p, q = draw(random, 3, 3)[1], draw(random, 3, 3)[1]
    forbid(divergence, "_by_series")
    assert kl_error(post, p, q, "elementwise") < 1e-13
    forbid(divergences, "spread_divergence")
    assert kl_error(post, p, q) < 1e-13


@pytest.mark.parametrize("pairing", ["elementwise", "all"])
def test_nearly_equal_covariances_need_the_series(post, needs, random, pairing):
    p, q = np.split(wobbled(random, one(random, 3)["covariance"], 1e-13, 6), 2)
    needs(partial(kl_error, post, p, q, pairing), 1e-12, "NEARLY_EQUAL", 0.0, divergence)


def test_all_pairs_need_their_bound_on_cancellation(post, needs, random):
    p, q = np.split(wobbled(random, one(random, 3)["covariance"], 1e-6, 6), 2)
    needs(partial(kl_error, post, p, q), 1e-12, "LEAST_SHARE", 0.0, divergence)


@pytest.mark.parametrize("step", [1e-3, 1e-5, 1e-9, 1e-14])
def test_all_pairs_in_a_nearly_equal_group_are_not_factorised(post, forbid, random, step):
    p, q = np.split(wobbled(random, one(random, 3)["covariance"], step, 12), [3])
    forbid(divergences, "spread_divergence")
    assert kl_error(post, p, q) < 1e-10


def test_a_group_needs_its_bound_for_a_pair_far_nearer_than_the_rest(post, needs, random):
    q = wobbled(random, one(random, 3)["covariance"], 1e-3, 9)
    p, bounded = wobbled(random, q[5], 1e-9, 2), divergence.NearlyEqual.spread_divergences

    def trusting(group, rows):
        totals, inexact = bounded(group, rows)
        return totals, inexact & False

    needs(partial(kl_error, post, p, q), 1e-10, "spread_divergences", trusting, divergence.NearlyEqual)


# Traces on the grid of a vector node.


def trace_error(run, spreads, noises, all_pairs):
    """Of tr(noise⁻¹ spread), from the factors of both."""

    def traces(runner, lower, noise):
        of_x = dense.Dense(runner.device, runner.device.gram(lower), lower)
        return {"": grid.Grid(runner, all_pairs).relative_traces(of_x, dense.Factored(runner.device, noise))}

    expected = [[float(mpmath.mnorm(exact(b) ** -1 * exact(a), "f") ** 2) for b in noises] for a in spreads]
    return np.abs(run(traces, spreads, noises)[""] / expected - 1).max()


@pytest.mark.parametrize("columns", [1, 3])
def test_traces_under_a_shared_noise_come_from_the_entries(run, forbid, random, columns):
    spreads, noises = (np.linalg.cholesky(draw(random, count, 3)[1]) for count in (4, columns))
    forbid(grid, "relative_trace")
    assert trace_error(run, spreads, noises, columns > 1) < 1e-13


@pytest.mark.parametrize("columns", [1, 3])
def test_traces_from_the_entries_need_their_bound(run, needs, random, columns):
    thin = np.array([[1, 0], [0.7, 1e-6]])
    spreads, noises = (thin @ np.linalg.cholesky(draw(random, count, 2)[1]) for count in (4, columns))
    needs(partial(trace_error, run, spreads, noises, columns > 1), 1e-8, "LEAST_SHARE", -math.inf, grid)


# Rows with nulls.


def completion_error(post, random_rows, covariance):
    """Of the log density of rows that lack their last two coordinates, and are enough to be grouped."""
    x, mean = np.where([True, True, False, False], random_rows, np.nan), np.zeros(4)
    got = post("gaussian/log-density", x=x, gaussian=gaussian([mean], covariance), pairing="all")["log_density"]
    expected = [exact_log_density(exact(row[:2]), exact(mean[:2]), exact(covariance[:2, :2])) for row in x[:4]]
    return np.abs(got[:4, 0] - expected).max()


def test_rows_with_nulls_are_completed(post, forbid, random):
    forbid(scores, "MaskedScore")
    assert completion_error(post, random.normal(size=(40, 4)), one(random, 4)["covariance"]) < 1e-12


def test_completion_needs_its_bound(post, needs, random):
    lower = np.linalg.cholesky(one(random, 4)["covariance"])
    lower[3, 3] = 1e-6
    error = partial(completion_error, post, random.normal(size=(40, 4)), lower @ lower.T)
    needs(error, 1e-12, "MOST_INFLATION", math.inf, missing)


# The responsibilities of a mixture.


def assignment_error(run, x, means, covariances):
    """Of the evidence for each row, and of each component's summary in its sds."""

    def assigned(runner, columns, mean, covariance, offsets):
        gaussians = Gaussian(mean, dense.Dense(runner.device, covariance))
        no_background = runner.device.xp.full(columns.shape[1], -math.inf)
        summary, evidence, _ = assignment.assign(runner, columns, None, gaussians, offsets, no_background)
        return summary._asdict() | {"evidence": evidence}

    got, rows = run(assigned, x.T.copy(), means, covariances, np.zeros(len(means))), [exact(row) for row in x]
    odds = [
        [mpmath.exp(-(d.T * exact(covariance) ** -1 * d)[0] / 2) for d in (row - exact(mean) for row in rows)]
        for mean, covariance in zip(means, covariances, strict=True)
    ]
    totals = [sum(each) for each in zip(*odds, strict=True)]
    errors = [abs(got["evidence"] - float(sum(map(mpmath.log, totals)))) / len(x)]
    for item, own in enumerate(odds):
        shares = [(each / total, row) for each, total, row in zip(own, totals, rows, strict=True)]
        count = sum(share for share, _ in shares)
        mean = sum(share * row for share, row in shares) / count
        scatter = sum(share * (row - mean) * (row - mean).T for share, row in shares)
        fitted = gaussian(got["mean"][item], got["scatter"][item] / got["total"][item])
        errors.append(error_in_sds(fitted, mean, scatter / count))
    return np.max(errors)


def test_components_near_the_origin_are_expanded(run, forbid, random):
    forbid(assignment, "_Centred")
    assert assignment_error(run, random.normal(size=(20, 2)), *draw(random, 3, 2)) < 1e-12


def test_expanding_needs_its_bound_for_a_tight_far_component(run, needs, random):
    x, (means, covariances) = random.normal(size=(20, 2)), draw(random, 3, 2)
    x[:8], means[0], covariances[0] = 3 + 1e-6 * x[:8], 3.0, 1e-12 * covariances[0]
    error = partial(assignment_error, run, x, means, covariances)
    needs(error, 1e-8, "FARTHEST_EXPANDED", math.inf, assignment)


# Neighbours.

EXTREMES = {
    "vague": lambda mean, covariance: (mean, 1e9 * covariance),
    "tiny": lambda mean, covariance: (mean, 1e-295 * covariance),
    "far": lambda mean, covariance: (1e12 * mean, covariance),
    "thin": lambda mean, covariance: (mean, 1 + 1e-10 * covariance),
}


def same_bits(got, expected, items):
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, dict):
            same_bits(got[name], value, items)
        else:
            np.testing.assert_array_equal(got[name][items], value[items], name)


@pytest.mark.parametrize("route", ["observe", "product", "marginal", "affine"])
@pytest.mark.parametrize(("count", "size"), [(20, 3), (4, 14)])
def test_an_item_keeps_its_bits_among_extreme_neighbours(post, random, route, count, size):
    (mean, covariance), matrix = draw(random, count, size), random.normal(size=(2, size))
    # The second item is too wide for the gain, but suits the normal equations.
    covariance[1] *= 300
    request = {
        "observe": {"matrix": matrix, "y": random.normal(size=(count, 2)), "noise_variance": np.ones(2)},
        "product": gaussian(*draw(random, count, size)),
        "marginal": {"indices": [2, 0]},
        "affine": {"matrix": matrix, "noise_covariance": np.eye(2)},
    }[route]

    def answer(form, *parts):
        given = gaussian(*parts)
        fields = {"factors": [given, request]} if route == "product" else {"gaussian": given} | request
        return post(f"gaussian/{route}", form=form, **fields)

    for form in ("covariance", "precision", "covariance_cholesky"):
        expected = answer(form, mean, covariance)
        for extreme in EXTREMES.values():
            for kept in ([0], [1], np.arange(count - 1)):
                parts = [part.copy() for part in extreme(mean, covariance)]
                parts[0][kept], parts[1][kept] = mean[kept], covariance[kept]
                same_bits(answer(form, *parts), expected, kept)


@pytest.mark.parametrize(("count", "shrinkage"), [(3, 0.1), (20, 0.0)])
def test_a_fit_with_nulls_keeps_its_answer_among_extreme_neighbours(post, random, count, shrinkage):
    x = random.normal(size=(count, 30, 3)) @ random.normal(size=(3, 3))
    x[:, :6][random.uniform(size=(count, 6, 3)) < 0.3] = np.nan
    others = x.copy()
    others[1::3, 12:, 0] = np.nan
    others[2::3] = 1e100 * (others[2::3] + 1e6)
    got, expected = (post("gaussian/fit", x=each, shrinkage=shrinkage) for each in (others, x))
    # Not to the last bit: fits that have settled leave the batch, and the engine picks its kernels by batch size.
    for name in ("mean", "covariance"):
        np.testing.assert_allclose(got["gaussian"][name][::3], expected["gaussian"][name][::3], rtol=1e-13, atol=1e-14)
