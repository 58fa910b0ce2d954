import mpmath
import numpy as np
import pytest
from scipy import stats

from gaussnode.beliefs import tails
from gaussnode.operations.jobs import scores
from tests.support.gaussians import INPUT_FORMS, close, draw, exact, exact_log_density, given, raw, refused, with_fitted

OUTPUTS = ["log_density", "mahalanobis_squared", "log_tail_probability", "observed_count", "z_scores", "imputed"]


@pytest.fixture
def score(run):
    def scored(x, gaussian, outputs=("log_density",), all_pairs=False):
        x = np.atleast_2d(np.array(x, float))
        return run(scores.log_density, x, gaussian, all_pairs, bool(np.isnan(x).any()), outputs)

    return scored


def reference(x, mean, covariance):
    seen = ~np.isnan(x)
    z_scores, imputed = np.full(len(x), np.nan), np.where(seen, x, mean)
    if not seen.any():
        return 0.0, 0.0, 0.0, 0, z_scores, imputed
    deviation, block = (x - mean)[seen], covariance[np.ix_(seen, seen)]
    precision = np.linalg.inv(block)
    distance = deviation @ precision @ deviation
    z_scores[seen] = precision @ deviation / np.sqrt(precision.diagonal())
    imputed[~seen] += covariance[np.ix_(~seen, seen)] @ precision @ deviation
    log_density = -(distance + np.linalg.slogdet(2 * np.pi * block)[1]) / 2
    return log_density, distance, stats.chi2.logsf(distance, seen.sum()), seen.sum(), z_scores, imputed


@pytest.mark.parametrize("form", INPUT_FORMS)
@pytest.mark.parametrize("missing", [0.0, 0.3])
@pytest.mark.parametrize(("rows", "means", "matrices"), [(1, 1, 1), (70, 1, 1), (40, 40, 40), (40, 40, 1), (1, 20, 20)])
def test_every_output_elementwise(score, random, form, missing, rows, means, matrices):
    mean, covariance = draw(random, means, 5, form)
    x = np.where(random.uniform(size=(rows, 5)) < missing, np.nan, random.normal(size=(rows, 5)))
    x[3:4] = np.nan if missing else 0.0
    results = score(x, given(mean, covariance[:matrices], form), [*OUTPUTS, "total"])
    expected = [reference(x[i % rows], mean[i % means], covariance[i % matrices]) for i in range(max(rows, means))]
    for name, values in zip(OUTPUTS, zip(*expected, strict=True), strict=True):
        close(results[name], values, 1e-8, 1e-9)
    close(results["total"], results["log_density"].sum())


@pytest.mark.parametrize("form", ["covariance", "precision", "variance"])
@pytest.mark.parametrize("missing", [0.0, 0.3])
@pytest.mark.parametrize(("rows", "means", "matrices"), [(1, 1, 1), (70, 2, 2), (3, 20, 20), (20, 3, 1), (1, 4, 4)])
def test_every_output_for_all_pairs(score, random, form, missing, rows, means, matrices):
    mean, covariance = draw(random, means, 4, form)
    x = np.where(random.uniform(size=(rows, 4)) < missing, np.nan, random.normal(size=(rows, 4)))
    results = score(x, given(mean, covariance[:matrices], form), [*OUTPUTS, "total"], all_pairs=True)
    expected = [[reference(row, mean[k], covariance[k % matrices]) for k in range(means)] for row in x]
    for index, name in enumerate(OUTPUTS):
        close(results[name], [[pair[index] for pair in row] for row in expected], 1e-8, 1e-9)
    close(results["total"], results["log_density"].sum(axis=0))


@pytest.mark.parametrize("dimension", [1, 2, 13, 49, 130])
def test_against_scipy(score, random, dimension):
    (mean,), (covariance,) = draw(random, 1, dimension)
    x = random.normal(size=(300, dimension))
    for form in ("covariance", "precision"):
        for rows in (x, x[:2]):
            logs = score(rows, given(mean, covariance, form))["log_density"]
            close(logs, stats.multivariate_normal(mean, covariance).logpdf(rows), 1e-8)


def test_common_patterns_and_rare_ones_together(score, random):
    (mean,), (covariance,) = draw(random, 1, 12)
    x = np.where(random.uniform(size=(200, 12)) < 0.4, np.nan, random.normal(size=(200, 12)))
    x[::3] = np.where(np.arange(12) < 5, np.nan, random.normal(size=(67, 12)))
    results = score(x, given(mean, covariance), OUTPUTS)
    for name, values in zip(OUTPUTS, zip(*(reference(row, mean, covariance) for row in x), strict=True), strict=True):
        close(results[name], values, 1e-8, 1e-9)


@pytest.mark.parametrize("form", ["covariance", "covariance_cholesky"])
def test_dropping_a_nearly_duplicate_coordinate_loses_no_digits(score, random, form):
    lower = np.array([[1, 0, 0], [1, 1e-6, 0], [0.5, 0.3, 1]])
    x = random.normal(size=(50, 3))
    x[:, 0] = np.nan
    results = score(x, raw(form, np.zeros(3), lower @ lower.T if form == "covariance" else lower), OUTPUTS)
    expected = [reference(row, np.zeros(3), lower @ lower.T) for row in x]
    close(results["log_density"], [each[0] for each in expected], 1e-13)
    close(results["z_scores"], [each[4] for each in expected], 1e-12)


def test_far_from_the_origin_and_in_mixed_units(score, random):
    units = np.array([1e-3, 1e6, 1e-9])
    mean, covariance = np.array([6378137.0, -1e15, 2.0]), draw(random, 1, 3)[1][0] * np.outer(units, units)
    x = mean + random.normal(size=(30, 3)) * units
    expected = [exact_log_density(exact(row), exact(mean), exact(covariance)) for row in x]
    close(score(x, raw("covariance", mean, covariance))["log_density"], expected, 1e-13)


def test_overflow_is_infinite_and_never_nan(score):
    x = [[1e308, -1e308], [1e200, 0.0], [0.0, 0.0]]
    results = score(x, raw("covariance", [0, 0], [[1e-200, 0.5e-200], [0.5e-200, 1e-200]]), OUTPUTS)
    assert results["log_density"][:2].tolist() == results["log_tail_probability"][:2].tolist() == [-np.inf] * 2
    assert results["z_scores"][0].tolist() == [np.inf, -np.inf]
    close(results["z_scores"][1], np.array([2e300, -1e300]) / np.sqrt(3))


DISTANCES = [1e-12, 0.3, 5.0, 60.0, 1100.0, 1400.0, 1e4, 1e9, 1e250]


@pytest.mark.parametrize("seen", [1, 2, 7, 300])
def test_chi_squared_tails_against_mpmath(run, seen):
    logs = run(
        lambda runner, *a: {"": tails.log_tail(runner.device, *a, None)}, np.array(DISTANCES), np.array([float(seen)])
    )[""]
    lower = [mpmath.gammainc(seen / 2, 0, d / 2, regularized=True) if d < 10 else None for d in DISTANCES]
    expected = [
        mpmath.log(mpmath.gammainc(seen / 2, d / 2, regularized=True)) if below is None else mpmath.log1p(-below)
        for d, below in zip(DISTANCES, lower, strict=True)
    ]
    close(logs, np.array(expected, float), 1e-10, 1e-300)


@pytest.mark.parametrize(("seen", "rows"), [(1, 2), (20, 60), (3, 1000), (6, 1e5), (4, 1e12)])
def test_fitted_tails_against_mpmath(run, seen, rows):
    fitted = tails.Fitted(np.array([float(rows)]), np.ones(1))
    logs = run(
        lambda runner, *a: {"": tails.log_tail(runner.device, *a)}, np.array(DISTANCES), np.array([float(seen)]), fitted
    )[""]
    a, n = (mpmath.mpf(rows) - seen) / 2, mpmath.mpf(rows)
    for got, distance in zip(logs, DISTANCES, strict=True):
        ratio = distance * n / (n + 1) / (n - 1)
        w, v = 1 / (1 + ratio), ratio / (1 + ratio)
        if seen % 2:
            tail = mpmath.betainc(a, seen / 2, 0, w, regularized=True)
        else:  # A finite sum, which mpmath evaluates at any size.
            tail = w**a * sum(mpmath.rf(a, j) * v**j / mpmath.factorial(j) for j in range(seen // 2))
        close(got, float(mpmath.log(tail)), 1e-8, 1e-60)


def test_a_fitted_tail_needs_more_rows_than_coordinates(score):
    gaussian = with_fitted(given([0, 0], np.eye(2)), 2, 0)
    with refused("out_of_range", "/gaussian/fitted/count"):
        score([1, 1], gaussian, ["log_tail_probability"])
    close(score([1, np.nan], gaussian, OUTPUTS)["log_tail_probability"], [stats.f.logsf(1 / 3, 1, 1)])
