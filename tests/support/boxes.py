"""Probabilities of boxes, by other ways than the service's."""

import mpmath
import numpy as np
from scipy import special

NODES, WEIGHTS = np.polynomial.legendre.leggauss(16)


def one_factor(loadings):
    """xᵢ = fᵢ·t + √(1 − fᵢ²)·eᵢ."""
    covariance = np.outer(loadings, loadings)
    np.fill_diagonal(covariance, 1.0)
    return {"mean": np.zeros(len(loadings)), "covariance": covariance}


def equicorrelated(size, correlation=0.5):
    return one_factor(np.full(size, correlation**0.5))


def log_one_factor(loadings, lower, upper):
    """Given t the coordinates are independent. Panels are finer where a bound is sharp."""
    own, ends = np.sqrt((1 - loadings) * (1 + loadings)), [np.linspace(-60, 60, 361)]
    for bound in (lower, upper):
        sharp = (own < 0.3) & np.isfinite(bound)
        ends.append(((bound[sharp] + np.outer(np.linspace(-12, 12, 25), own[sharp])) / loadings[sharp]).ravel())
    ends = np.unique(np.concatenate(ends))
    halves = np.diff(ends)[:, None] / 2
    t = (ends[:-1, None] + halves * (NODES + 1)).reshape(-1, 1)
    low, high = (lower - t * loadings) / own, (upper - t * loadings) / own
    less, more = special.log_ndtr(np.minimum(low, -high)), special.log_ndtr(np.minimum(high, -low))
    logs = (more + np.log(-np.expm1(less - more))).sum(axis=1) - 0.5 * (t[:, 0] ** 2 + np.log(2 * np.pi))
    return special.logsumexp(logs, b=(halves * WEIGHTS).ravel())


def mass(lower, upper):
    return mpmath.ncdf(-lower) - mpmath.ncdf(-upper) if lower > 0 else mpmath.ncdf(upper) - mpmath.ncdf(lower)


def log_interval(lower, upper):
    with mpmath.workdps(120):
        return float(mpmath.log(mass(mpmath.mpf(lower), mpmath.mpf(upper))))


def log_rectangle(correlation, lower, upper):
    """Over x, on panels that shrink towards its bounds and towards where those of y cross the line y = ρx."""
    with mpmath.workdps(32):
        rho, (a, c), (b, d) = mpmath.mpf(correlation), map(mpmath.mpf, lower), map(mpmath.mpf, upper)
        s = mpmath.sqrt(1 - rho * rho)
        marks = [each for each in (a, b, c / rho, d / rho, c * rho, d * rho) if mpmath.isfinite(each)]
        a, b = max(a, min(marks) - 12), min(b, max(marks) + 12)
        steps = [0] + [sign * s * 4**power for power in range(-5, 14) for sign in (-1, 1)]
        ends = sorted({min(max(mark + step, a), b) for mark in marks for step in steps} | {a, b})

        def density(x):
            return mpmath.npdf(x) * mass((c - rho * x) / s, (d - rho * x) / s)

        heights = [density(each) for each in ends]
        panels = [i for i in range(len(ends) - 1) if max(heights[i : i + 2]) > 1e-22 * max(heights)]
        # The integrand is scaled, since mpmath's tolerance is absolute.
        top = max(heights)
        parts = (
            mpmath.quad(lambda x: density(x) / top, ends[i : i + 2], method="gauss-legendre", maxdegree=5)
            for i in panels
        )
        return float(mpmath.log(top * sum(parts)))
