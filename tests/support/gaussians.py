"""Gaussians in every form, made with plain linear algebra, and exact answers from mpmath."""

from contextlib import contextmanager
from typing import get_args

import mpmath
import numpy as np
import pytest

from gaussnode.beliefs.forms import Form
from gaussnode.errors import Place, Refusal
from gaussnode.operations.jobs.inputs import GivenFitted, GivenGaussian
from gaussnode.operations.jobs.results import FIELDS

FORMS = get_args(Form)
INPUT_FORMS = (*FORMS, "variance")
SINGULAR_FORMS = ("covariance", "covariance_cholesky", "second_moment", "covariance_factor")
mpmath.mp.dps = 80


def draw(random, count, dimension, form="covariance"):
    """Means and covariances that `form` can hold."""
    root = random.normal(size=(count, dimension, dimension + 3))
    covariance = root @ root.mT / dimension
    return random.normal(size=(count, dimension)), covariance * np.eye(dimension) if form == "variance" else covariance


def fields(form, mean, covariance):
    precision = np.linalg.inv(covariance)
    precision = (precision + precision.mT) / 2
    vector = np.einsum("...ij,...j", precision, mean) if form == "natural" else mean
    spread = {
        "covariance": lambda: covariance,
        "precision": lambda: precision,
        "natural": lambda: -precision / 2,
        "second_moment": lambda: covariance + mean[..., :, None] * mean[..., None, :],
        "covariance_cholesky": lambda: np.linalg.cholesky(covariance),
        "precision_cholesky": lambda: np.linalg.cholesky(precision),
        "variance": lambda: covariance.diagonal(0, -2, -1).copy(),
    }[form]()
    return dict(zip(FIELDS[form], (vector, spread), strict=True))


def singular_fields(form, mean, root):
    """For the covariance root·rootᵀ, of any rank."""
    size = mean.shape[-1]
    lower = np.linalg.qr(np.concatenate([root, np.zeros((*root.shape[:-1], size))], axis=-1).mT, mode="r").mT
    spread = {
        "covariance": root @ root.mT,
        "covariance_cholesky": lower * np.where(lower.diagonal(0, -2, -1) < 0, -1, 1)[..., None, :],
        "second_moment": root @ root.mT + mean[..., :, None] * mean[..., None, :],
        "covariance_factor": root,
    }
    return {"mean": mean, form: spread[form]}


def raw(form, vector, spread):
    """A form's two fields as they stand, with a batch axis added where there is none."""
    vector, spread = np.array(vector, float), np.array(spread, float)
    batched = spread.ndim == (2 if form == "variance" else 3)
    place = Place(f"/gaussian/{FIELDS[form][1]}", batched)
    return GivenGaussian(form, np.atleast_2d(vector), spread if batched else spread[None], place)


def with_fitted(gaussian, rows, ddof):
    places = Place("/gaussian/fitted/count"), Place("/gaussian/fitted/ddof")
    return gaussian._replace(fitted=GivenFitted(np.array([rows], float), np.array([ddof], float), None, *places))


def given(mean, covariance, form="covariance"):
    return raw(form, *fields(form, np.array(mean, float), np.array(covariance, float)).values())


def returned(results, form="covariance", prefix="gaussian/"):
    return raw(form, *(results[prefix + name] for name in FIELDS[form]))


def close(got, expected, rtol=1e-9, atol=1e-11):
    assert np.shape(got) == np.shape(expected)
    np.testing.assert_allclose(got, expected, rtol=rtol, atol=atol)


@contextmanager
def refused(code, pointer=None, says=""):
    with pytest.raises(Refusal) as caught:
        yield caught
    assert caught.value.code == code, caught.value
    assert pointer in (None, caught.value.pointer)
    assert says in str(caught.value)


def exact(array):
    return mpmath.matrix(np.asarray(array, float).tolist())


def rounded(matrix):
    array = np.array(matrix.tolist(), float)
    return array[:, 0] if matrix.cols == 1 else array


def exact_log_density(x, mean, covariance):
    deviation = x - mean
    distance = (deviation.T * mpmath.lu_solve(covariance, deviation))[0]
    return float(-(distance + mpmath.log(mpmath.det(2 * mpmath.pi * covariance))) / 2)


def exact_kl(mean_p, covariance_p, mean_q, covariance_q):
    ratio, shift = covariance_q**-1 * covariance_p, mean_p - mean_q
    trace = sum(ratio[i, i] for i in range(ratio.rows))
    return float((trace - ratio.rows - mpmath.log(mpmath.det(ratio)) + (shift.T * covariance_q**-1 * shift)[0]) / 2)
