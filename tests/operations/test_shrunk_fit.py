"""Fits that are shrunk, by request or because nulls leave no other sound one, and their tails."""

from functools import partial

import numpy as np
import pytest
from scipy import stats

from gaussnode.engines.cpu import NumpyEngine
from tests.support.calls import call
from tests.support.gaussians import close, refused

on_cpu = partial(call, NumpyEngine())
KINDS = ["independent", "factors", "chain"]


def covariance_of(random, kind, dimension):
    if kind == "factors":
        loadings = random.normal(size=(dimension, 3))
        return loadings @ loadings.T + np.diag(random.uniform(0.1, 1, dimension))
    return (0.9 * (kind == "chain")) ** np.abs(np.subtract.outer(range(dimension), range(dimension)))


def rows_of(random, covariance, *shape, missing=0.0):
    x = random.normal(size=(*shape, len(covariance))) @ np.linalg.cholesky(covariance).T
    return np.where(random.uniform(size=x.shape) < missing, np.nan, x)


def tails(post, gaussian, x, **options):
    name = "log_tail_probability"
    return post("gaussian/log-density", x=x, gaussian=gaussian, outputs=[name], **options)[name]


def flagged(gaussians, x):
    return np.mean(tails(on_cpu, gaussians, x, pairing="all") < np.log(0.01))


def item_of(gaussians, item):
    return {name: item_of(each, item) if name == "fitted" else each[item] for name, each in gaussians.items()}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [20, 45, 600])
def test_false_alarms_are_nominal_under_any_shrinkage(random, kind, count):
    truth = covariance_of(random, kind, 30)
    x, new = rows_of(random, truth, 30, count), rows_of(random, truth, 3000)
    for shrinkage in ("auto", 0.001, 0.1, 0.7, 1):
        assert 0.003 < flagged(on_cpu("gaussian/fit", x=x, shrinkage=shrinkage)["gaussian"], new) < 0.022, shrinkage


@pytest.mark.parametrize("kind", KINDS)
def test_shrinkage_catches_at_least_as_many_faults(random, kind):
    truth = covariance_of(random, kind, 50)
    x, faulty = rows_of(random, truth, 10, 75), rows_of(random, truth, 500)
    faulty += 10 * np.sqrt(truth.diagonal()) * np.eye(50)[random.integers(50, size=500)]
    plain, shrunk = (flagged(on_cpu("gaussian/fit", x=x, shrinkage=each)["gaussian"], faulty) for each in (0, "auto"))
    assert shrunk >= max(plain, 0.95)


def test_the_tail_tends_to_hotellings_and_is_his_with_no_shrinkage(post, random):
    x, new = random.normal(size=(12, 5)), 2 * random.normal(size=(9, 5))
    deviations = new - x.mean(0)
    distances = np.sum(deviations * np.linalg.solve(np.cov(x.T), deviations.T).T, axis=1)
    exact = stats.f(5, 7).logsf(distances * 12 * 7 / (5 * 13 * 11))
    got = tails(post, post("gaussian/fit", x=x, ddof=1, shrinkage=[0, 1e-9])["gaussian"], new, pairing="all")
    close(got[:, 0], exact)
    close(got[:, 1], exact, 1e-6, 1e-6)
    assert set(post("gaussian/fit", x=x, shrinkage=0)["gaussian"]["fitted"]) == {"count", "ddof"}


@pytest.mark.parametrize("shrinkage", [0.2, 1])
def test_nulls_marginals_forms_and_summaries_give_one_tail(post, random, shrinkage):
    truth = covariance_of(random, "factors", 24)
    x, new = rows_of(random, truth, 15) * np.logspace(-6, 6, 24), rows_of(random, truth, 40, missing=0.2)
    new = 1.5 * new * np.logspace(-6, 6, 24)
    new[0], new[1] = np.nan, x[0] * 3
    shards = [post("gaussian/fit", x=each, outputs=["summary"])["summary"] for each in (x[:4], x[4:])]
    gaussian = post("gaussian/fit", x=x, shrinkage=shrinkage)["gaussian"]
    together = tails(post, gaussian, new)
    assert together[0] == 0
    merged = post("gaussian/fit", summaries=shards, shrinkage=shrinkage)["gaussian"]
    close(tails(post, post("gaussian/convert", gaussian=merged, form="natural")["gaussian"], new), together, 1e-7)
    pair = post("gaussian/fit", x=x, shrinkage=[shrinkage, 0.5])["gaussian"]
    close(tails(post, pair, new[:5], pairing="all")[:, 0], together[:5], 1e-7)
    close(tails(post, pair, new[2])[0], together[2], 1e-7)
    for row, expected in zip(new[1:4], together[1:4], strict=True):
        (seen,) = np.nonzero(~np.isnan(row))
        part = post("gaussian/marginal", gaussian=gaussian, indices=seen.tolist())["gaussian"]
        close(tails(post, part, row[seen]), expected, 1e-7)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("count", "missing"), [(60, 0.05), (100, 0.1)])
def test_nulls_that_leave_no_sound_maximum_get_a_shrunk_fit(random, kind, count, missing):
    truth = covariance_of(random, kind, 30)
    x = rows_of(random, truth, 4, count, missing=missing)
    got = on_cpu("gaussian/fit", x=x, outputs=["gaussian", "shrinkage"])
    assert (got["shrinkage"] > 0).all()
    close(got["gaussian"]["fitted"]["shrinkage"], got["shrinkage"])
    assert 0.004 < flagged(got["gaussian"], rows_of(random, truth, 2000)) < 0.025
    # Nearer to the truth than the exact estimate from as many complete rows.
    exact = on_cpu("gaussian/fit", x=rows_of(random, truth, 4, count))["gaussian"]
    true = {"mean": np.zeros(30), "covariance": truth}
    ours, theirs = (on_cpu("gaussian/kl", p=true, q=each)["kl"].mean() for each in (got["gaussian"], exact))
    assert ours < theirs


def test_many_rows_that_em_cannot_settle_get_a_shrunk_fit(random):
    root = random.normal(size=(30, 32))
    gaussian = on_cpu("gaussian/fit", x=rows_of(random, root @ root.T, 500, missing=0.3))["gaussian"]
    assert 0 < gaussian["fitted"]["shrinkage"] < 0.1
    assert on_cpu("gaussian/kl", p={"mean": np.zeros(30), "covariance": root @ root.T}, q=gaussian)["kl"] < 6


def test_only_the_items_that_need_shrinkage_take_it_and_it_can_be_sent_again(post, random):
    x = rows_of(random, covariance_of(random, "chain", 6), 2, 14)
    x[0, 0, 0] = np.nan
    x[1, np.arange(12), np.arange(12) % 6] = np.nan
    got = post("gaussian/fit", x=x, outputs=["gaussian", "shrinkage", "summary"])
    assert got["shrinkage"][0] == 0 < got["shrinkage"][1]
    for item in range(2):
        again = post("gaussian/fit", x=x[item], shrinkage=got["shrinkage"][item])["gaussian"]
        close(again["covariance"], got["gaussian"]["covariance"][item], 1e-7)
        close(tails(post, again, np.ones(6)), tails(post, item_of(got["gaussian"], item), np.ones(6)), 1e-6)
    merged = post("gaussian/fit", summaries=[got["summary"]])["gaussian"]
    close(merged["covariance"], got["gaussian"]["covariance"], 0.1)
    with refused("degenerate_data", says="leave it out"):
        post("gaussian/fit", x=x[1], shrinkage=0)


@pytest.mark.parametrize(("count", "missing"), [(60, 0.05), (200, 0.3)])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_collinear_columns_are_named_among_nulls(random, count, missing, dtype):
    x = rows_of(random, covariance_of(random, "factors", 30), count) + 1000
    x[:, 21] = x[:, 3] - 2 * x[:, 17]
    x = np.where(random.uniform(size=x.shape) < missing, np.nan, x.astype(dtype))
    with refused("degenerate_data", says="Column 21 is a linear combination of columns [3, 17]."):
        on_cpu("gaussian/fit", x=x)
