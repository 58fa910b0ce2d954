import numpy as np
import pytest
from scipy.stats import multivariate_normal

from gaussnode.operations.jobs import family
from tests.support.gaussians import FORMS, INPUT_FORMS, close, draw, fields, given, raw, refused, returned

MOMENTS = ["mean", "covariance", "second_moment", "g", "entropy"]
SIZES = [(1, 1), (1, 3), (40, 4), (9, 20), (2, 60)]


@pytest.mark.parametrize("source", INPUT_FORMS)
@pytest.mark.parametrize("target", FORMS)
def test_every_form_converts_to_every_other(run, random, source, target):
    for count, dimension in SIZES:
        mean, covariance = draw(random, count, dimension, source)
        results = run(family.convert, given(mean, covariance, source), target)
        for name, expected in fields(target, mean, covariance).items():
            close(results[f"gaussian/{name}"], expected, 1e-7, 1e-8)
        run(family.convert, returned(results, target), "covariance")


@pytest.mark.parametrize("form", INPUT_FORMS)
def test_moments_match_their_definitions(run, random, form):
    for count, dimension in SIZES:
        mean, covariance = draw(random, count, dimension, form)
        results = run(family.moments, given(mean, covariance, form), MOMENTS)
        phi1, phi2 = fields("natural", mean, covariance).values()
        quadratic = np.einsum("bi,bij,bj->b", phi1, np.linalg.inv(phi2), phi1)
        close(results["mean"], mean, 1e-8, 1e-9)
        close(results["covariance"], covariance, 1e-8)
        close(results["second_moment"], covariance + mean[:, :, None] * mean[:, None], 1e-8, 1e-9)
        close(results["g"], quadratic / 4 + np.linalg.slogdet(-2 * phi2)[1] / 2, 1e-8)
        close(results["entropy"], [multivariate_normal(cov=each).entropy() for each in covariance])
        assert (results["covariance"] == results["covariance"].mT).all()


@pytest.mark.parametrize("form", INPUT_FORMS)
def test_the_exponential_family_identity(run, random, form):
    mean, covariance = draw(random, 30, 3, form)
    x, gaussian = random.normal(size=(30, 3)), given(mean, covariance, form)
    u = run(family.statistics, x, ["u1", "u2", "f"])
    phi1, phi2 = run(family.convert, gaussian, "natural").values()
    logs = (u["u1"] * phi1).sum(1) + (u["u2"] * phi2).sum((1, 2)) + run(family.moments, gaussian, ["g"])["g"] + u["f"]
    close(logs, [multivariate_normal.logpdf(*each) for each in zip(x, mean, covariance, strict=True)])


def test_summed_statistics(run, random):
    x, weights = random.normal(size=(50, 3)), random.uniform(size=50)
    for shares in (weights, None, weights[:1]):
        results = run(family.summed_statistics, x, shares, ["u1", "u2", "f"])
        for name, each in run(family.statistics, x, ["u1", "u2", "f"]).items():
            close(results[name][0], np.tensordot(np.broadcast_to(1 if shares is None else shares, 50), each, 1))


@pytest.mark.parametrize("dimension", [3, 20, 60])
def test_each_bad_item_is_named_with_its_coordinate(run, random, dimension):
    mean, covariance = draw(random, 60, dimension)
    covariance[[5, 41], 2], covariance[[5, 41], :, 2] = covariance[[5, 41], 1], covariance[[5, 41], 1]
    covariance[[5, 41], 2, 2] = covariance[[5, 41], 1, 1]
    covariance[59, 0, 0] = -1
    with refused("not_positive_definite", "/gaussian/covariance/5", "coordinate 2") as caught:
        run(family.moments, raw("covariance", mean, covariance), ["entropy"])
    assert [each.item for each in caught.value.offenders] == [5, 41, 59]
    assert "coordinate 0" in caught.value.offenders[2].detail


@pytest.mark.parametrize("units", [[1, 1], [1e-100, 1e100], [1e150, 1e150], [1e-150, 1e-150]])
def test_matrix_checks_do_not_depend_on_units(run, units):
    def entropy(matrix):
        return run(family.moments, raw("covariance", [0, 0], np.outer(units, units) * matrix), ["entropy"])["entropy"]

    close(entropy([[1, 0.5 + 4e-7], [0.5 - 4e-7, 1]]), entropy([[1, 0.5], [0.5, 1]]), 1e-13)
    assert np.isfinite(entropy([[1, 1 - 1e-13], [1 - 1e-13, 1]]))
    with refused("not_symmetric", "/gaussian/covariance"):
        entropy([[1, 0.5 + 2e-6], [0.5, 1]])
    with refused("not_positive_definite"):
        entropy([[1, 1 - 1e-15], [1 - 1e-15, 1]])


def test_cholesky_inputs(run):
    flipped = run(family.convert, raw("covariance_cholesky", [0, 0], [[-2, 0], [1, 3]]), "covariance_cholesky")
    close(flipped["gaussian/covariance_cholesky"], [[[2, 0], [-1, 3]]])
    with refused("not_triangular", says="[0][1]"):
        run(family.convert, raw("precision_cholesky", [0, 0], [[2, 1], [0, 3]]), "covariance")
    with refused("not_positive_definite", says="coordinate 1"):
        run(family.convert, raw("covariance_cholesky", [0, 0], [[2, 0], [1, 0]]), "precision")


def test_a_form_that_cannot_hold_the_result_is_refused(run):
    thin = raw("covariance_cholesky", [0, 0], [[1, 0], [1, 1e-9]])
    for form in ("covariance", "precision", "natural", "second_moment"):
        with refused("ill_conditioned", "/form", "Cholesky"):
            run(family.convert, thin, form)
    close(run(family.convert, thin, "precision_cholesky")["gaussian/precision_cholesky"], [[[1e9, 0], [-1e9, 1]]], 1e-6)
    with refused("ill_conditioned", says="origin"):
        run(family.convert, given([6378137.0], [[1e-6]]), "second_moment")
    with refused("ill_conditioned", says="origin"):
        run(family.convert, given([1e11 / 3, 2e11 / 7], [[1, 1 - 1e-7], [1 - 1e-7, 1]]), "natural")
    with refused("out_of_range"):
        run(family.convert, raw("covariance_cholesky", [0], [[1e200]]), "covariance")


def test_a_second_moment_that_is_damaged_is_told_from_one_that_is_wrong(run):
    for variance in (1e-6, 0.05):
        with refused("ill_conditioned", "/gaussian/second_moment"):
            run(family.moments, given([6378137.0], [[variance]], "second_moment"), ["entropy"])
    with refused("not_positive_definite"):
        run(family.moments, raw("second_moment", [3.0], [[4.0]]), ["entropy"])
    close(run(family.moments, given([1e4], [[1.0]], "second_moment"), ["covariance"])["covariance"], [[[1.0]]])
