"""`gaussian/probability` beside SciPy's `cdf`, at a tolerance that makes it at least as accurate."""

from functools import partial

import numpy as np
from scipy import stats

from benchmarks.survey.common import post

ROUTE = "gaussian/probability"
# The answers, over items and seeds, from which each side's error is measured.
ANSWERS = 12


def plan(cases, case):
    """Entries for `Cases.plan`. `case` is its class of results."""
    shared, per_item = (partial(probability, cases, case, per_item=each) for each in (False, True))
    for size in (1, 2, 3, cases.between(4, 7), cases.between(8, 14), cases.between(25, 40), cases.between(90, 110)):
        yield shared, (), size
    for size, count in ((1, 50_000), (2, 20_000), (3, 300), (cases.between(8, 14), 60)):
        yield shared, (cases.between(count, 2 * count),), size
    for size, count in ((2, 2000), (cases.between(4, 7), 150)):
        yield per_item, (cases.between(count, 2 * count),), size


def probability(cases, case, batch, size, per_item):
    mean, covariance = cases.gaussians(batch if per_item else (), size)
    # Bounds farther out with more coordinates keep the probability within reach of SciPy's absolute error.
    upper = mean + np.sqrt(covariance.diagonal(0, -2, -1)) * (0.5 * cases.normal(*batch, size) + np.log(size) / 2)
    request = {"gaussian": {"mean": mean, "covariance": covariance}, "upper": upper}
    ours = post(ROUTE, **request)["probability"]
    # SciPy is asked for no more than the route's default tolerance.
    cdf = partial(stats.multivariate_normal.cdf, abseps=1e-3 * np.median(ours))

    def peer():
        if per_item:
            return np.array([cdf(*item) for item in zip(upper, mean, covariance, strict=True)])
        return cdf(upper, mean, covariance)

    np.testing.assert_allclose(peer(), ours, rtol=1e-2, atol=1e-12)
    label = "per item" if per_item else "shared"
    if size > 2:
        seeds = range(max(2, ANSWERS // ours.size))
        # The error bound is some four to ten times the usual error.
        error = _spread([peer() for _ in seeds])
        request["tolerance"] = 16 * error
        while _spread([post(ROUTE, **request, seed=seed)["probability"] for seed in seeds]) > error:
            request["tolerance"] /= 2**0.5
        label += f", error {error:.0e}"
    return case(ROUTE, label, request, "probability" if size <= 2 else None, {"SciPy": peer})


def _spread(answers):
    """Both sides are unbiased, so this is their root mean square relative error."""
    return np.sqrt(np.mean(np.var(np.log(answers), axis=0, ddof=1)))
