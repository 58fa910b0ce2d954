"""`covariance_factor`, against the full matrix, mpmath, and its promise of memory that is linear in D."""

import tracemalloc

import numpy as np
import pytest

from gaussnode.batching.watch import Watch
from gaussnode.engines.cpu import NumpyEngine
from gaussnode.operations.catalogue import OPERATIONS
from tests.support.calls import LIMITS, call, copied
from tests.support.gaussians import close, exact, exact_kl, exact_log_density, refused, rounded

SCORES = ["log_density", "total", "mahalanobis_squared", "log_tail_probability", "z_scores", "imputed"]


def factored(random, batch, size, rank, zeros=0):
    variance = random.uniform(0.5, 2, (*batch, size))
    variance.reshape(-1, size)[::2, :zeros] = 0
    return {
        "mean": random.normal(size=(*batch, size)),
        "covariance_factor": random.normal(size=(*batch, size, rank)),
        "variance": variance,
    }


def in_full(gaussian):
    factor, variance = gaussian["covariance_factor"], gaussian["variance"]
    return {
        "mean": gaussian["mean"],
        "covariance": factor @ factor.mT + variance[..., None] * np.eye(variance.shape[-1]),
    }


def exactly(gaussian):
    factor = exact(gaussian["covariance_factor"])
    return exact(gaussian["mean"]), factor * factor.T + exact(np.diag(gaussian["variance"]))


def same(got, expected):
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        same(got[name], value) if isinstance(value, dict) else close(got[name], value, 1e-8, 1e-9)


@pytest.mark.parametrize(("count", "pairing"), [(1, "elementwise"), (70, "elementwise"), (2, "all"), (5, "all")])
@pytest.mark.parametrize(("rank", "zeros"), [(2, 0), (2, 2), (9, 3)])
@pytest.mark.parametrize("gaps", [0, 0.3])
def test_scores_are_those_of_the_full_matrix(post, random, count, pairing, rank, zeros, gaps):
    gaussian = factored(random, (count,), 7, rank, zeros)
    x = np.where(random.uniform(size=(70, 7)) < gaps, np.nan, random.normal(size=(70, 7)))
    x[0] = np.nan if gaps else x[0]
    same(
        *(
            post("gaussian/log-density", x=x, gaussian=each, pairing=pairing, outputs=SCORES)
            for each in (gaussian, in_full(gaussian))
        )
    )


@pytest.mark.parametrize("variance", [[1e-12] * 6, [0, 1, 1e-30, 2, 3, 4], [1e-8, 1e-8, 1e-8, 1e-8, 1e-5, 1]])
@pytest.mark.parametrize("units", [1.0, 10.0 ** np.array([-60, 0, 60, 5, -5, 0])])
def test_tiny_variances_against_mpmath(post, random, variance, units):
    factor, variance = random.normal(size=(6, 2)), np.array(variance, float)
    factor[:3, 1] *= variance[0] != 1e-8  # The sharpest coordinates then all tell of one column.
    x = (factor @ random.normal(size=2) + variance**0.5 * random.normal(size=6)) * units
    gaussian = {"mean": np.zeros(6), "covariance_factor": (factor.T * units).T, "variance": variance * units**2}
    got = post("gaussian/log-density", x=x, gaussian=gaussian, outputs=["log_density", "z_scores"])
    mean, covariance = exactly({"mean": np.zeros(6), "covariance_factor": factor, "variance": variance})
    close(got["log_density"], exact_log_density(exact(x / units), mean, covariance), 1e-9)
    precision = covariance**-1
    close(got["z_scores"], rounded(precision * exact(x / units)) / rounded(precision).diagonal() ** 0.5, 1e-7, 1e-8)


@pytest.mark.parametrize("zeros", [0, 1])
def test_kl_and_entropy_are_those_of_the_full_matrix(post, random, zeros):
    p, q = factored(random, (20,), 7, 2, zeros), factored(random, (20,), 7, 3, zeros)
    independent = {"mean": q["mean"], "variance": q["variance"] + 1}
    for pairing in ("elementwise", "all"):
        expected = post("gaussian/kl", p=in_full(p), q=in_full(q), pairing=pairing)
        for pair in ((p, q), (p, in_full(q)), (in_full(p), q)):
            same(post("gaussian/kl", p=pair[0], q=pair[1], pairing=pairing), expected)
        same(*(post("gaussian/kl", p=each, q=independent, pairing=pairing) for each in (p, in_full(p))))
        same(*(post("gaussian/kl", p=independent, q=each, pairing=pairing) for each in (p, in_full(p))))
    same(*(post("gaussian/moments", gaussian=each, outputs=["mean", "g", "entropy"]) for each in (p, in_full(p))))


@pytest.mark.parametrize("step", [1e-2, 1e-4, 1e-6, 1e-10, 0.0])
def test_kl_of_nearly_equal_gaussians_keeps_its_leading_digits(post, random, step):
    p = factored(random, (), 6, 2)
    q = {name: each * (1 + step * random.normal(size=each.shape)) for name, each in p.items()}
    close(post("gaussian/kl", p=p, q=q)["kl"], exact_kl(*exactly(p), *exactly(q)), 1e-4 if step < 1e-6 else 1e-7, 1e-60)


@pytest.mark.parametrize("has_variance", [False, True])
@pytest.mark.parametrize("count", [1, 20])
def test_draws_have_the_covariance(post, random, has_variance, count):
    gaussian = factored(random, (count,), 4, 2)
    sent = gaussian if has_variance else gaussian | {"variance": None}
    x = post("gaussian/sample", gaussian=sent, count=2000, seed=1)["x"] - gaussian["mean"][:, None]
    expected = in_full(gaussian | {"variance": gaussian["variance"] * has_variance})["covariance"]
    sds = expected.diagonal(0, 1, 2) ** 0.5
    assert np.abs((x.mT @ x / 2000 - expected) / sds[:, :, None] / sds[:, None]).max() < 0.13
    assert (np.linalg.matrix_rank(x, 1e-9) == 2 + 2 * has_variance).all()


@pytest.mark.parametrize(
    ("path", "field", "fields"),
    [
        ("gaussian/moments", "gaussian", {}),
        ("gaussian/convert", "gaussian", {"form": "natural"}),
        ("gaussian/marginal", "gaussian", {"indices": [2, 0], "form": "precision"}),
        ("gaussian/condition", "gaussian", {"indices": [2, 0], "values": [1, 2]}),
        ("gaussian/affine", "gaussian", {"matrix": [[1, 2, 3]], "noise_variance": [2]}),
        ("gaussian/observe", "gaussian", {"matrix": [[1, 2, 3]], "y": [1], "noise_variance": [2]}),
        ("gaussian/product", "factors", {}),
        ("vector-node/cost", "x", {"mean": [0, 0, 0], "precision": np.eye(3)}),
        ("vector-node/messages", "mean", {"x": [0, 0, 0], "precision": np.eye(3)}),
        ("vector-node/update-mean", "prior", {"x": [0, 0, 0], "precision": np.eye(3)}),
        ("mixture/score", "model", {"x": [[1, 2, 3], [1, None, 0]]}),
    ],
)
@pytest.mark.parametrize("batched", ["covariance_factor", "variance"])
def test_every_other_route_takes_a_factor(post, random, path, field, fields, batched):
    gaussian = factored(random, (), 3, 1) | {batched: factored(random, (20,), 3, 1, 1)[batched]}
    wrap = {"factors": lambda each: [each, each], "model": lambda each: {"weights": [1] * 20, "gaussians": each}}
    same(*(post(path, **fields, **{field: wrap.get(field, dict)(each)}) for each in (gaussian, in_full(gaussian))))


def test_names_reorder_the_rows_of_a_factor(post, random):
    p = factored(random, (), 4, 2)
    q = {name: each[::-1] for name, each in p.items()} | {"names": list("dcba")}
    assert post("gaussian/kl", p=p | {"names": list("abcd")}, q=q)["kl"] == 0
    part = post("gaussian/marginal", gaussian=q, indices=["a"])["gaussian"]
    close(part["covariance"], in_full(p)["covariance"][:1, :1])


def test_a_singular_item_is_skipped_or_scored_on_its_support(post, random):
    gaussian = factored(random, (20,), 5, 2)
    gaussian["variance"][3, :3], gaussian["variance"][18, :2], gaussian["covariance_factor"][18, :2] = 0, 0, 1
    request = {"x": gaussian["mean"], "gaussian": gaussian}
    assert post("gaussian/log-density", **request, on_error="skip")["failed"].tolist() == [3, 18]
    with refused("not_positive_definite", "/gaussian/covariance_factor/3", "allow_singular"):
        post("gaussian/log-density", **request)
    same(
        *(
            post("gaussian/log-density", **request | each, allow_singular=True)
            for each in ({}, {"gaussian": in_full(gaussian)})
        )
    )


def wide(rank=3, has_variance=True, size=100_000):
    gaussian = factored(np.random.default_rng(rank), (), size, rank)
    return gaussian if has_variance else gaussian | {"variance": None}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("log-density", lambda: {"x": np.where(np.eye(3, 100_000), np.nan, 1), "gaussian": wide(), "outputs": SCORES}),
        ("log-density", lambda: {"x": np.ones(100_000), "gaussian": wide(3, False), "allow_singular": True}),
        ("log-density", lambda: {"x": np.ones(100_000), "gaussian": wide(), "allow_singular": True}),
        ("kl", lambda: {"p": wide(), "q": wide()}),
        ("kl", lambda: {"p": wide(2, False), "q": wide() | {"covariance_factor": None}, "pairing": "all"}),
        ("moments", lambda: {"gaussian": wide(), "outputs": ["entropy", "g"]}),
        ("moments", lambda: {"gaussian": wide(3, False), "outputs": ["mean"]}),
        ("marginal", lambda: {"gaussian": wide(2, False), "indices": [5, 99_999, 7]}),
        ("sample", lambda: {"gaussian": wide(), "count": 3}),
    ],
)
def test_memory_is_linear_in_the_dimension_and_within_the_estimate(path, fields):
    operation = OPERATIONS[f"gaussian/{path}"]
    job, engine = operation.plan(copied(fields()), LIMITS), NumpyEngine()
    tracemalloc.start()
    try:
        operation.run(job, engine, Watch())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < min(job.estimate.memory(33) + 16 * 2**20, 100 * 2**20)


def test_each_limit_on_the_dimension():
    with refused("too_large", says="GAUSSNODE_MAX_DIMENSION"):
        call(NumpyEngine(), "gaussian/convert", gaussian=wide(size=5000))
    limits = LIMITS.model_copy(update={"max_low_rank_dimension": 4999})
    with refused("too_large", says="GAUSSNODE_MAX_LOW_RANK_DIMENSION"):
        OPERATIONS["gaussian/sample"].plan(copied({"gaussian": wide(size=5000), "count": 1}), limits)
