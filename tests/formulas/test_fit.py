import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.stats import multivariate_normal
from sklearn.covariance import ledoit_wolf_shrinkage
from sklearn.datasets import load_breast_cancer

from gaussnode.beliefs.summary import Summary
from gaussnode.errors import Place
from gaussnode.models.gaussian import em
from gaussnode.operations.jobs import fitting
from gaussnode.operations.jobs.inputs import GivenSummary
from tests.support.gaussians import close, draw, refused


@pytest.fixture
def fitted(run):
    def fit_of(x=None, weights=None, summaries=(), ddof=0, shrinkage=None, floor=None, outputs=("gaussian", "summary")):
        x = None if x is None else np.array(x, float, ndmin=3)
        options = fitting.Options(
            np.array([ddof], float),
            None if shrinkage == "auto" else np.array([shrinkage or 0], float),
            None if floor is None else np.array(floor, float, ndmin=2),
            shrinkage is None,
        )
        weights = None if weights is None else np.array(weights, float, ndmin=2)
        missing = x is not None and bool(np.isnan(x).any())
        return run(fitting.fit, x, weights, tuple(summaries), options, Place("/x"), missing, "covariance", outputs)

    return fit_of


def summary_in(results, weight=1.0):
    parts = (results[f"summary/{name}"] for name in ("count", "mean", "scatter"))
    return GivenSummary(Summary(*parts), np.array([weight]), Place("/summaries/0/scatter"))


def rows_of(random, count, dimension, missing=0.0):
    (mean,), (covariance,) = draw(random, 1, dimension)
    x = random.multivariate_normal(mean, covariance, count)
    return np.where(random.uniform(size=x.shape) < missing, np.nan, x)


@pytest.mark.parametrize(("fits", "weightings"), [(1, 1), (20, 1), (1, 20), (20, 20)])
def test_against_numpy(fitted, random, fits, weightings):
    x, weights = random.normal(size=(fits, 50, 3)), random.integers(0, 4, size=(weightings, 50))
    results = fitted(x, weights, ddof=1)
    for item in range(max(fits, weightings)):
        rows, counts = x[item % fits], weights[item % weightings]
        close(results["gaussian/mean"][item], np.average(rows, 0, counts))
        close(results["gaussian/covariance"][item], np.cov(rows.T, fweights=counts))
        assert results["gaussian/fitted/count"][item] == counts.sum()


@pytest.mark.parametrize(("centre", "digits"), [(1.2, 13), (1000000.2, 9), (10000000.2, 8)])
def test_nist_numerical_accuracy_sets_whole_and_in_shards(fitted, centre, digits):
    # NumAcc2 to NumAcc4: the centre, then 500 pairs a tenth either side of it. The sd is exactly 0.1.
    x = np.array([centre] + [round(centre - 0.1, 1), round(centre + 0.1, 1)] * 500)[:, None]
    shards = [summary_in(fitted(part, outputs=["summary"])) for part in np.split(x, [0, 1, 3, 400])]
    for results in (fitted(x, ddof=1), fitted(summaries=shards, ddof=1)):
        close(results["gaussian/mean"], [[centre]], 1e-15, 0)
        close(np.sqrt(results["gaussian/covariance"]), [[[0.1]]], 10.0**-digits, 0)


def test_shards_merge_to_the_whole_and_forget_by_weight(fitted, random):
    x = rows_of(random, 90, 4) + 1e6
    old = summary_in(fitted(x[:2], outputs=["summary"]), weight=0.25)
    merged = fitted(x[40:], summaries=[old, summary_in(fitted(x[2:40]))])
    for name, expected in fitted(x, [0.25] * 2 + [1] * 88).items():
        close(merged[name], expected, 1e-8)


def test_shrinkage_and_floor(fitted, random):
    x = rows_of(random, 12, 20) * np.logspace(-5, 5, 20)
    results = fitted(x, shrinkage="auto", outputs=["gaussian", "shrinkage", "summary"])
    amount, covariance = ledoit_wolf_shrinkage((x - x.mean(0)) / x.std(0)), np.cov(x.T, ddof=0)
    close(results["shrinkage"], [amount])
    close(results["gaussian/covariance"][0], covariance * (1 - amount + amount * np.eye(20)), atol=0)
    close(results["summary/scatter"][0], 12 * covariance, atol=0)
    close(fitted([[1, 0.1], [3, 0.1], [5, 0.1]], floor=[0.5])["gaussian/covariance"], [[[8 / 3, 0], [0, 0.5]]])


@pytest.mark.parametrize("missing", [False, True])
def test_degenerate_data_names_the_columns_and_the_remedy(fitted, random, missing):
    x = rows_of(random, 3000, 4)
    gaps = np.where(random.uniform(size=x.shape) < 0.02 * missing, np.nan, 0.0)
    with refused("degenerate_data", "/x", "Columns [1, 3] do not vary"):
        fitted(np.where([0, 1, 0, 1], 0.1, x) + gaps)
    with refused("degenerate_data", says="olumn 3"):
        fitted(np.column_stack([x[:, :3], x[:, 0] - 2 * x[:, 2]]) + gaps)
    with refused("degenerate_data", says="shrinkage"):
        fitted(x[:3])
    with refused("degenerate_data", says="ddof"):
        fitted(x[:1], ddof=1)
    with refused("degenerate_data", says="Column 2 has no values"):
        fitted(np.where([0, 0, 1, 0], np.nan, x))


def test_em_reaches_a_stationary_point_of_the_likelihood(fitted, random):
    x, weights = rows_of(random, 60, 3, missing=0.25), random.uniform(0.5, 2, 60)
    results = fitted(x, weights)

    def log_likelihood(parameters):
        mean, lower = parameters[:3], parameters[3:].reshape(3, 3)
        total = 0.0
        for seen in {tuple(row) for row in ~np.isnan(x) if row.any()}:
            rows, seen = (~np.isnan(x) == seen).all(1), np.array(seen)
            marginal = multivariate_normal(mean[seen], (lower @ lower.T)[np.ix_(seen, seen)])
            total += np.sum(weights[rows] * marginal.logpdf(x[rows][:, seen]))
        return total

    best = np.concatenate([results["gaussian/mean"][0], np.linalg.cholesky(results["gaussian/covariance"][0]).ravel()])
    close(approx_fprime(best, log_likelihood), np.zeros(12), atol=1e-3)


def test_grouped_em_matches_the_plain_one(fitted, random, monkeypatch):
    x = np.stack([rows_of(random, 150, 6, missing=0.1) for _ in range(2)]) + 1e7
    x[:, :40, :4] = np.nan
    plain = fitted(x)
    monkeypatch.setattr(em, "SMALL_FIT", 0)
    for name, value in fitted(x).items():
        close(value, plain[name], 1e-7, 1e-7)


def test_a_summary_fills_the_gaps_of_few_new_rows(fitted, random):
    x = rows_of(random, 100, 3)
    x[-2:, 1] = np.nan
    merged = fitted(x[-2:], summaries=[summary_in(fitted(x[:-2]))])
    for name, expected in fitted(x).items():
        close(merged[name], expected, 1e-7, 1e-8)


def test_a_summary_can_be_had_from_too_few_rows_with_gaps(fitted, random):
    x = rows_of(random, 4, 6)
    x[0, 0] = x[1, 3] = np.nan
    results = fitted(x, outputs=["summary"])
    close(results["summary/mean"][0, [1, 2, 4, 5]], x[:, [1, 2, 4, 5]].mean(0))
    assert fitted(rows_of(random, 30, 6), summaries=[summary_in(results)])["summary/count"] == 34


def test_an_indefinite_scatter_is_refused(fitted):
    bad = {
        "summary/count": np.ones(1),
        "summary/mean": np.zeros((1, 2)),
        "summary/scatter": np.array([[[1, 2.0], [2, 1]]]),
    }
    with refused("not_positive_definite", "/summaries/0/scatter"):
        fitted(np.eye(2) * 100, summaries=[summary_in(bad)])


@pytest.mark.parametrize("offset", [0, 1e3, 1e6])
@pytest.mark.parametrize("printed", [False, True])
def test_collinear_columns_are_refused_after_rounding_to_float32(fitted, random, offset, printed):
    x = 3 * random.normal(size=(300, 4)) + offset
    noisy = np.column_stack([x, x[:, 0] + x[:, 2] + random.normal(size=300) * (1e-5 + 1e-6 * offset)])
    exact = np.column_stack([x, x[:, 0] + x[:, 2]])
    noisy, exact = (each.astype(np.float32).astype(str if printed else float).astype(float) for each in (noisy, exact))
    close(fitted(noisy)["gaussian/covariance"][0], np.cov(noisy.T, ddof=0))
    for rows in (exact, [noisy, exact], np.where(np.eye(300, 5), np.nan, exact)):
        with refused("degenerate_data", says="Column 4 is a linear combination of columns [0, 2]."):
            fitted(rows)
    assert fitted(exact, shrinkage=0.1)["gaussian/fitted/shrinkage"] == 0.1


def test_shares_worked_out_in_float32_are_collinear(fitted, random):
    parts = random.uniform(1, 2, size=(200, 10)).astype(np.float32)
    with refused("degenerate_data", says="Column 9 is a linear combination"):
        fitted(parts / parts.sum(axis=1, keepdims=True))


def test_exact_values_fit_however_near_to_float32_rounding(fitted, random):
    counts = random.integers(10**7, 10**7 + 10**4, size=500)
    near = np.column_stack([counts, counts + random.integers(2, size=500)])
    for x in (near, (near - 9 * 10**6) / 4, near + random.normal(size=(500, 1))):
        close(fitted(x)["gaussian/covariance"][0], np.cov(x.T, ddof=0))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_real_ill_conditioned_data_fits(post, dtype):
    x = load_breast_cancer().data.astype(dtype)
    gaussian = post("gaussian/fit", x=x)["gaussian"]
    close(post("gaussian/log-density", x=x, gaussian=gaussian, outputs=["total"])["total"], 18499.86507, 1e-7)
