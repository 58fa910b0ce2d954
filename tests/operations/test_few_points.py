"""The kernel for a few points, against SciPy and against the formulas that it stands in for."""

from functools import partial

import numpy as np
import pytest
from scipy import stats

from gaussnode.engines.cpu import NumpyEngine
from gaussnode.operations.jobs import few_points, scores
from tests.support.calls import call
from tests.support.gaussians import close, refused

score = partial(call, NumpyEngine(), "gaussian/log-density")


@pytest.mark.parametrize(("count", "size"), [(1, 1), (1, 5), (90, 13), (1, 40)])
def test_it_answers_alone_in_any_units_and_far_from_the_origin(random, monkeypatch, count, size):
    root, units = random.normal(size=(size, 2 * size)), 10.0 ** random.integers(-60, 60, size)
    covariance, z = root @ root.T, random.integers(-999, 999, (count, size)) / 256
    units = 2.0 ** np.round(np.log2(units))
    gaussian = {"mean": 2.0**30 * units, "covariance": covariance * np.outer(units, units)}
    outputs = ["log_density", "log_tail_probability"]
    with monkeypatch.context() as patched:
        patched.delattr(scores, "Score")
        fast = score(x=(2.0**30 + z) * units, gaussian=gaussian, outputs=outputs)
    close(fast["log_density"], stats.multivariate_normal(cov=covariance).logpdf(z).reshape(-1) - np.log(units).sum())
    monkeypatch.setattr(few_points, "MOST_WORK", 0)
    plain = score(x=(2.0**30 + z) * units, gaussian=gaussian, outputs=outputs)
    close(fast["log_tail_probability"], plain["log_tail_probability"])


@pytest.mark.parametrize(
    ("code", "fields"),
    [
        ("not_symmetric", {"covariance": [[1, 0.5], [0, 1]]}),
        ("not_positive_definite", {"covariance": [[1, 2], [2, 1]]}),
        ("not_positive_definite", {"covariance": [[-1, 0], [0, 1]]}),
        ("not_positive_definite", {"covariance": [[1, 1], [1, 1 + 2**-52]]}),
        ("out_of_range", {"covariance": np.eye(2), "fitted": {"count": 3, "ddof": 3}}),
    ],
)
def test_it_leaves_every_refusal_standing(code, fields):
    with refused(code):
        score(x=[0.0, 0.0], gaussian={"mean": [0, 0], **fields})


def test_a_distance_that_overflows_is_infinite():
    assert score(x=[1e308, 1e308], gaussian={"mean": [-1e308, 0], "covariance": np.eye(2)})["log_density"] == -np.inf
