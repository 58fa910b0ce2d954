import numpy as np
import pytest
from scipy.stats import multivariate_normal
from statsmodels.datasets import longley

from gaussnode.errors import Place
from gaussnode.operations.jobs import algebra, divergences, family, scores
from gaussnode.operations.jobs.inputs import GivenNoise, GivenSemidefinite
from tests.support.gaussians import (
    FORMS,
    INPUT_FORMS,
    close,
    draw,
    exact,
    exact_kl,
    exact_log_density,
    given,
    raw,
    refused,
    returned,
    rounded,
)

BOTH = ["gaussian", "log_evidence"]
NOISE = Place("/noise_covariance")


@pytest.fixture
def observe(run):
    def observed(prior, matrix, y, noise, form="covariance"):
        noise = GivenNoise(np.array(noise, float), NOISE)
        y = np.array(y, float)
        return run(algebra.observe, prior, np.array(matrix, float), y, noise, form, BOTH)

    return observed


@pytest.fixture
def log_density(run):
    return lambda x, gaussian: run(scores.log_density, x, gaussian, False, False, ["log_density"])["log_density"]


@pytest.mark.parametrize("form_p", INPUT_FORMS)
@pytest.mark.parametrize("form_q", ["covariance", "precision", "covariance_cholesky", "variance"])
def test_kl_against_mpmath(run, random, form_p, form_q):
    p, q = draw(random, 20, 3, form_p), draw(random, 20, 3, form_q)
    paired = run(divergences.kl, given(*p, form_p), given(*q, form_q))["kl"]
    close(paired[:4], [exact_kl(*(exact(part[i]) for part in (*p, *q))) for i in range(4)])
    pairs = run(divergences.kl_of_all_pairs, given(*p, form_p), given(*q, form_q))["kl"]
    close(pairs.diagonal(), paired)
    close(pairs[:, 2], run(divergences.kl, given(*p, form_p), given(q[0][2], q[1][2], form_q))["kl"])


@pytest.mark.parametrize("form", ["covariance", "precision", "covariance_cholesky", "precision_cholesky", "variance"])
@pytest.mark.parametrize("all_pairs", [False, True])
def test_kl_of_nearly_equal_gaussians_keeps_its_digits(run, random, form, all_pairs):
    def covariance_of(spread):
        matrix = exact(np.diag(spread) if form == "variance" else spread)
        matrix = matrix * matrix.T if "cholesky" in form else matrix
        return matrix**-1 if "precision" in form else matrix

    p = given(*draw(random, 1, 4, form), form)
    for step in (1e-2, 1e-4, 1e-5, 1e-8, 1e-12, 1e-15, 0.0):
        wobble = random.normal(size=(4, 4))
        q = p._replace(spread=p.spread * (1 + step * (wobble[0] if form == "variance" else wobble + wobble.T)))
        expected = exact_kl(
            exact(np.zeros(4)), covariance_of(p.spread[0]), exact(np.zeros(4)), covariance_of(q.spread[0])
        )
        close(
            run(divergences.kl_of_all_pairs if all_pairs else divergences.kl, p, q)["kl"].item(), expected, 1e-7, 1e-60
        )


def test_kl_past_the_range_of_a_double(run):
    narrow, wide = raw("covariance", [0], [[1e-300]]), raw("covariance", [0], [[1e300]])
    assert run(divergences.kl, wide, narrow)["kl"] == np.inf
    close(run(divergences.kl, narrow, wide)["kl"], [(600 * np.log(10) - 1) / 2])


@pytest.mark.parametrize("form", INPUT_FORMS)
@pytest.mark.parametrize("matrices", [1, 25])
def test_marginal_times_conditional_is_the_joint(run, log_density, random, form, matrices):
    mean, covariance = draw(random, 25, 5, form)
    joint, x = given(mean, covariance[:matrices], form), random.normal(size=(25, 5))
    known, rest = [3, 0], [1, 2, 4]
    for target in FORMS:
        marginal = returned(run(algebra.marginal, joint, np.array(known), target), target)
        results = run(algebra.condition, joint, np.array(known + rest), x[:, known], target, BOTH)
        close(results["log_evidence"], log_density(x[:, known], marginal))
        close(results["log_evidence"] + log_density(x[:, rest], returned(results, target)), log_density(x, joint), 1e-8)
    expected = [
        multivariate_normal.logpdf(x[i, known], mean[i, known], covariance[i % matrices][np.ix_(known, known)])
        for i in range(25)
    ]
    close(results["log_evidence"], expected)


@pytest.mark.parametrize("form", INPUT_FORMS)
@pytest.mark.parametrize(("priors", "designs"), [(1, 1), (30, 1), (30, 30)])
@pytest.mark.parametrize("correlated", [False, True])
def test_observe_is_affine_then_condition(run, observe, random, form, priors, designs, correlated):
    mean, covariance = draw(random, priors, 4, form)
    matrix, y = random.normal(size=(designs, 3, 4)), random.normal(size=(30, 3))
    noise = draw(random, designs, 3, "covariance" if correlated else "variance")[1]
    results = observe(given(mean, covariance, form), matrix, y, noise if correlated else noise.diagonal(0, 1, 2))

    stacked = np.concatenate([matrix, np.broadcast_to(np.eye(4), (designs, 4, 4))], axis=1)
    padded = GivenSemidefinite(np.pad(noise, [(0, 0), (0, 4), (0, 4)]), NOISE)
    joint = returned(run(algebra.affine, given(mean, covariance, form), stacked, None, padded, "covariance"))
    close(joint.spread, stacked @ covariance @ stacked.mT + padded.spread, 1e-8)
    for name, expected in run(algebra.condition, joint, np.arange(7), y, "covariance", BOTH).items():
        close(results[name], expected, 1e-7, 1e-9)


@pytest.mark.parametrize("correlated", [False, True])
def test_a_missing_reading_is_one_that_was_never_made(observe, random, correlated):
    prior, matrix, noise = given(*draw(random, 1, 3)), random.normal(size=(1, 4, 3)), draw(random, 1, 4)[1]
    y = np.array([[1.0, np.nan, 2.0, np.nan], [np.nan] * 4])
    results = observe(prior, matrix, y, noise if correlated else noise.diagonal(0, 1, 2))
    fewer = noise[:, ::2, ::2]
    for name, value in observe(
        prior, matrix[:, ::2], y[:1, ::2], fewer if correlated else fewer.diagonal(0, 1, 2)
    ).items():
        close(results[name][:1], value)
    close(results["gaussian/covariance"][1:], prior.spread)
    assert results["log_evidence"][1] == 0


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize("vague", [1e6, 1e12, 1e16])
@pytest.mark.parametrize(
    "matrix", [[[1, 1, 0]], [[0, 0, 1], [0, 0.6, 0.8]], [[1, 2, 3], [0, 1, -1], [2, 0, 1], [1, 1, 1]]]
)
def test_a_vague_prior_meets_a_sharp_sensor(observe, count, vague, matrix):
    y, noise = np.array(matrix) @ [6378137.0, -1234567.0, 42.0], np.full(len(matrix), 1e-6)
    prior = raw("covariance", np.zeros((count, 3)), np.tile(vague * np.eye(3), (count, 1, 1)))
    results = observe(prior, [matrix], [y], [noise], "covariance_cholesky")
    design, identity = exact(matrix), exact(np.eye(3))
    covariance = (identity / vague + design.T * design / noise[0]) ** -1
    lower, sd = results["gaussian/covariance_cholesky"][0], np.sqrt(rounded(covariance).diagonal())
    close(
        (results["gaussian/mean"][0] - rounded(covariance * design.T * exact(y) / noise[0])) / sd,
        np.zeros(3),
        atol=1e-4,
    )
    close(lower @ lower.T / np.outer(sd, sd), rounded(covariance) / np.outer(sd, sd), atol=1e-7)
    evidence = exact_log_density(exact(y), exact(0 * y), design * design.T * vague + exact(np.diag(noise)))
    close(results["log_evidence"][0], evidence, 1e-6)


def test_longley_to_nists_certified_digits(observe):
    data = longley.load_pandas()
    design = np.column_stack([np.ones(16), data.exog])
    results = observe(
        raw("variance", np.zeros(7), np.full(7, 1e24)), [design], [data.endog], [[304.854073561965**2] * 16]
    )
    coefficients = [-3482258.63459582, 15.0618722713733, -0.0358191792925910, -2.02022980381683, -1.03322686717359]
    close(results["gaussian/mean"][0], [*coefficients, -0.0511041056535807, 1829.15146461355], 1e-9, 0)
    close(np.sqrt(results["gaussian/covariance"][0].diagonal())[[0, 6]], [890420.383607373, 455.478499142212], 1e-9)


def test_observe_takes_many_readings(observe, random):
    design, y = random.normal(size=(30_000, 3)), random.normal(size=30_000)
    results = observe(raw("variance", np.zeros(3), np.ones(3)), [design], [y], [np.ones(30_000)])
    close(results["gaussian/mean"][0], np.linalg.solve(design.T @ design + np.eye(3), design.T @ y))


@pytest.mark.parametrize("form", ["precision", "natural", "precision_cholesky"])
def test_a_singular_image_has_no_precision(run, random, form):
    with refused("not_positive_definite", "/form"):
        run(algebra.affine, given(*draw(random, 1, 2)), random.normal(size=(1, 3, 2)), None, None, form)


@pytest.mark.parametrize("noise", [[[1, 2], [2, 1]], [[0, 1e-9], [1e-9, 1]], [[-1e-30, 0], [0, 1]]])
def test_indefinite_noise_is_refused(run, noise):
    noise = GivenSemidefinite(np.array([noise], float), NOISE)
    with refused("not_positive_definite", "/noise_covariance"):
        run(algebra.affine, given([0, 0], 100 * np.eye(2)), np.eye(2)[None], None, noise, "covariance")


@pytest.mark.parametrize("form", INPUT_FORMS)
@pytest.mark.parametrize("powers", [[1, 1, 1], [2, 0.5, 0], [1, 1, -0.001]])
def test_a_product_adds_natural_parameters(run, random, form, powers):
    parts = [draw(random, count, 3, each) for count, each in ((20, form), (1, "covariance"), (20, "precision"))]
    factors = tuple(given(*part, each) for part, each in zip(parts, (form, "covariance", "precision"), strict=True))
    precisions = [power * np.linalg.inv(part[1]) for power, part in zip(powers, parts, strict=True)]
    phi1 = sum(np.einsum("bij,bj->bi", precision, part[0]) for precision, part in zip(precisions, parts, strict=True))
    for target in ("covariance", "natural"):
        result = returned(run(algebra.multiply, factors, np.array([powers], float), target), target)
        first, second = run(family.convert, result, "natural").values()
        close(first, phi1, 1e-8, 1e-9)
        close(second, -sum(precisions) / 2, 1e-8, 1e-9)


def test_improper_products(run):
    line, whole = raw("natural", [3, 3], [[-0.5, -0.5], [-0.5, -0.5]]), given([1, 2], [[2, 0.3], [0.3, 1]])
    close(run(algebra.multiply, (line, line), np.ones((1, 2)), "natural")["gaussian/phi2"], -np.ones((1, 2, 2)))
    for factors, powers in (((line, line), [1, 1]), ((whole, whole), [1, -1]), ((whole, whole), [1, -2])):
        with refused("not_positive_definite", "/factors"):
            run(algebra.multiply, factors, np.array([powers], float), "covariance")
    with refused("ill_conditioned"):
        run(algebra.multiply, (line, given([0, 0], 1e18 * np.eye(2))), np.ones((1, 2)), "covariance_cholesky")
    with refused("ill_conditioned"):
        run(algebra.multiply, (given([0], [[1]]), given([0], [[1 + 2e-14]])), np.array([[1.0, -1.0]]), "covariance")


def test_division_undoes_a_product_far_from_the_origin(run, random):
    centre = np.array([6378137.0, -2e6, 3e6])
    first, second = (given(centre + 1e-3 * mean, 1e-6 * spread) for mean, spread in (draw(random, 5, 3) for _ in "ab"))
    both = returned(run(algebra.multiply, (first, second), np.ones((1, 2)), "covariance"))
    results = run(algebra.multiply, (both, second), np.array([[1.0, -1.0]]), "covariance")
    close(results["gaussian/mean"], first.vector, 0, 1e-6)
    close(results["gaussian/covariance"], first.spread, 1e-9, 1e-16)


@pytest.mark.parametrize("form", INPUT_FORMS)
@pytest.mark.parametrize("count", [1, 20])
def test_one_seed_gives_the_same_draws_from_every_form(run, random, form, count):
    mean, covariance = draw(random, count, 3, form)
    standard = np.random.Generator(np.random.SFC64(5)).standard_normal((count, 60, 3))
    x = run(algebra.sample, given(mean, covariance, form), 60, 5)["x"]
    close(x, mean[:, None] + standard @ np.linalg.cholesky(covariance).mT, 1e-8, 1e-9)
