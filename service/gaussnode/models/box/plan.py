"""Preparing boxes for sampling: the order of the coordinates, and the tilt of each variable.

The coordinates are x = Lz for independent standard variables z, which are drawn one after another, each within the
interval that the earlier ones leave it (Genz, 1992). Each is drawn about a mean of its own, the *tilt*, chosen so that
the largest weight of a draw is least (Botev, 2017). No choice here can bias the estimate: a poor one only slows it.

This is a short chain of small steps with many branches, so it runs on the host, whichever engine then samples.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import types
from numba.extending import register_jitable

from gaussnode.batching.items import map_leaves
from gaussnode.compiling import compiled_for
from gaussnode.engines.protocol import Array
from gaussnode.models.box.interval import UNBOUNDED, Intervals

# A coordinate with less than this share of its sd left is fixed by the earlier ones, to within rounding.
DEPENDENT = 1e-12
# The tilt is found as if each coordinate had at least this share left. If Newton's method fails, the next is tried.
LEAST_SHARES = (1e-5, 1e-3, 3e-2, 0.3)
NEWTON_STEPS = 40
# Sums may be taken in any order, which lets them be vectorised.
_OPTIONS = {"error_model": "numpy", "fastmath": {"reassoc", "contract"}}


class Plan(NamedTuple):
    """A row for each coordinate (B, D), in the order of drawing. Row i keeps `factor`[i]·z within its interval."""

    variable: Array
    """The last variable that the row depends on, whose coefficient is 1. It is −1 for the unused rows at the end.
    Only a singular Gaussian has several rows for one variable."""
    factor: Array
    intervals: Intervals
    tilt: Array
    """For each variable."""
    effect: Array
    """About the share of draws that the row's bounds turn away."""
    visibility: Array
    """About the share of draws that would show that effect."""

    def of_items(self, items: Array) -> "Plan":
        plan: Plan = map_leaves(lambda each: each[items], self)
        return plan


def planned(roots: Array, intervals: Intervals, used: Array) -> Plan:
    """From roots (B or 1, D, R) of the correlations, for the coordinates that are `used` (B, D)."""
    count, size = used.shape
    variable, factor, rows = np.full((count, size), -1), np.zeros((count, size, size)), np.zeros((count, 6, size))
    _kernel()(np.ascontiguousarray(roots), np.stack(intervals, 1), np.ascontiguousarray(used), variable, factor, rows)
    return Plan(variable, factor, Intervals(rows[:, 0], rows[:, 1], rows[:, 2]), rows[:, 3], rows[:, 4], rows[:, 5])


@cache
def _kernel() -> Callable[..., None]:
    """Compiled or loaded on first use, so that the service starts no later for it."""
    source, target = types.Array(types.float64, 3, "C", readonly=True), types.float64[:, :, ::1]
    mask = types.Array(types.boolean, 2, "C", readonly=True)
    signature = types.void(source, source, mask, types.int64[:, ::1], target, target)
    return compiled_for(signature, nogil=True, **_OPTIONS)(_plan_each)


def _plan_each(roots: Array, bounds: Array, used: Array, variables: Array, factors: Array, results: Array) -> None:
    for item in range(len(used)):
        root, variable, factor, rows = roots[item % len(roots)], variables[item], factors[item], results[item]
        residuals, count = np.empty(root.shape), 0
        for i in range(len(root)):
            if used[item, i]:
                for k in range(root.shape[1]):
                    residuals[count, k] = root[i, k]
                for k in range(3):
                    rows[k, count] = bounds[item, k, i]
                count += 1
        centres, pulls = np.zeros(count), np.zeros(count)
        _order(residuals, rows, variable, factor, centres)
        for least_share in LEAST_SHARES:
            if _solve_pulls(factor, variable, rows, centres, least_share, pulls):
                break
        _finish(factor, variable, rows, pulls)


@register_jitable(**_OPTIONS)  # type: ignore[untyped-decorator]
def _dot(left: Array, right: Array, count: int) -> float:
    total = 0.0
    for k in range(count):
        total += left[k] * right[k]
    return total


@register_jitable(error_model="numpy")  # type: ignore[untyped-decorator]
def _moments(lower: float, upper: float, width: float) -> tuple[float, float, float]:
    """The log of the mass, the mean and the variance of a standard Gaussian in an interval, to a few digits."""
    sign, near, far = (1.0, lower, upper) if lower + upper >= 0 else (-1.0, -upper, -lower)
    if near > 30 or width < 1e-2:
        # The density is as good as an exponential.
        rate = near + (2 / near if near > 30 else width / 2)
        fall, log_density = rate * width, -0.5 * (near * near + math.log(2 * math.pi))
        if fall < 1e-2:
            return log_density + math.log(width), sign * (near + width * (0.5 - fall / 12)), width * width / 12
        kept = -math.expm1(-fall)
        cut = width * math.exp(-fall) / kept
        return log_density + math.log(kept / rate), sign * (near + 1 / rate - cut), 1 / rate**2 - cut * width / kept
    mass = 0.5 * (math.erfc(near / math.sqrt(2)) - math.erfc(far / math.sqrt(2)))
    scale = 1 / (math.sqrt(2 * math.pi) * mass)
    at_near, at_far = scale * math.exp(-0.5 * near * near), scale * math.exp(-0.5 * far * far)
    mean = at_near - at_far
    return math.log(mass), sign * mean, min(max(1 + (near - mean) * at_near - (far - mean) * at_far, 1e-9), 1.0)


@register_jitable(error_model="numpy")  # type: ignore[untyped-decorator]
def _row_moments(rows: Array, i: int, centre: float, sd: float) -> tuple[float, float, float]:
    result: tuple[float, float, float] = _moments((rows[0, i] - centre) / sd, (rows[1, i] - centre) / sd, rows[2, i] / sd)
    return result


@register_jitable(**_OPTIONS)  # type: ignore[untyped-decorator]
def _swap(i: int, j: int, residuals: Array, rows: Array, factor: Array, centres: Array) -> None:
    for matrix in (residuals, factor):
        for k in range(matrix.shape[1]):
            matrix[i, k], matrix[j, k] = matrix[j, k], matrix[i, k]
    for k in range(3):
        rows[k, i], rows[k, j] = rows[k, j], rows[k, i]
    centres[i], centres[j] = centres[j], centres[i]


@register_jitable(**_OPTIONS)  # type: ignore[untyped-decorator]
def _order(residuals: Array, rows: Array, variable: Array, factor: Array, centres: Array) -> None:
    """Gram-Schmidt, taking next the coordinate that is least likely to be in bounds when the earlier ones are at their
    means (Gibson, Glasbey and Elston, 1994). `centres` gets the mean of each, given those.
    """
    count, length, rank = len(centres), residuals.shape[1], 0
    for row in range(count):
        best, least, best_sd, best_mean = row, math.inf, 1.0, 0.0
        for i in range(row, count):
            sd = math.sqrt(_dot(residuals[i], residuals[i], length))
            if sd <= DEPENDENT:
                best, best_sd = i, 0.0
                break
            log_mass, mean, _ = _row_moments(rows, i, centres[i], sd)
            # The first of those that tie, so that rounding does not choose.
            if i == row or log_mass < least * (1 + 1e-9) - 1e-14:
                best, least, best_sd, best_mean = i, log_mass, sd, mean
        _swap(row, best, residuals, rows, factor, centres)
        if best_sd > 0:
            factor[row, rank], pivot = best_sd, residuals[row]
            for i in range(row + 1, count):
                other = residuals[i]
                factor[i, rank] = overlap = _dot(other, pivot, length) / best_sd
                centres[i] += overlap * best_mean
                overlap /= best_sd
                for k in range(length):
                    other[k] -= overlap * pivot[k]
            rank += 1
        variable[row] = rank - 1


@register_jitable(**_OPTIONS)  # type: ignore[untyped-decorator]
def _solve_in_place(matrix: Array, vector: Array) -> None:
    """By the Cholesky factor, from the lower triangle."""
    for i in range(len(vector)):
        for j in range(i + 1):
            rest = matrix[i, j] - _dot(matrix[i], matrix[j], j)
            matrix[i, j] = rest / matrix[j, j] if j < i else math.sqrt(rest)
        vector[i] = (vector[i] - _dot(matrix[i], vector, i)) / matrix[i, i]
    for i in range(len(vector) - 1, -1, -1):
        vector[i] /= matrix[i, i]
        for j in range(i):
            vector[j] -= matrix[i, j] * vector[i]


@register_jitable(**_OPTIONS)  # type: ignore[untyped-decorator]
def _solve_pulls(factor: Array, variable: Array, rows: Array, start: Array, least_share: float, pulls: Array) -> bool:
    """Botev's saddle point, by Newton's method. If that fails, `pulls` is left at 0.

    Let N(cᵢ, sᵢ²), with sᵢ the sd of row i given the earlier ones, have the mean cᵢ + sᵢ²λᵢ within its interval. At the
    saddle point those means are Σλ. So the *pulls* λ solve c + Aλ(c) = Σλ(c), with A = diag(s²).
    """
    count = len(pulls)
    coupling, jacobian = np.empty((count, count)), np.empty((count, count))
    work = np.zeros((7, count))
    sds, centres, trial, roots, misfits, step, variances = work[0], work[1], work[2], work[3], work[4], work[5], work[6]
    for i in range(count):
        own = factor[i, variable[i]] if i == 0 or variable[i] > variable[i - 1] else 0.0
        sds[i], centres[i] = max(own, least_share), start[i]
        for j in range(i):
            coupling[i, j] = coupling[j, i] = _dot(factor[i], factor[j], variable[j] + 1)
        coupling[i, i] = _dot(factor[i], factor[i], variable[i] + (own == 0))
    for _ in range(NEWTON_STEPS):
        for i in range(count):
            _, mean, variances[i] = _row_moments(rows, i, centres[i], sds[i])
            trial[i], roots[i] = mean / sds[i], math.sqrt(1 - variances[i]) / sds[i]
        is_solved = True
        for i in range(count):
            misfits[i] = _dot(coupling[i], trial, count) - centres[i]
            is_solved &= abs(misfits[i]) < 1e-3 * sds[i] + 1e-7 * abs(centres[i])
            step[i] = roots[i] * misfits[i]
            for j in range(i + 1):
                jacobian[i, j] = roots[i] * coupling[i, j] * roots[j]
            jacobian[i, i] += 1
        if is_solved:
            for i in range(count):
                pulls[i] = trial[i]
            return True
        _solve_in_place(jacobian, step)
        for i in range(count):
            step[i] *= roots[i]
        for i in range(count):
            centres[i] += misfits[i] - _dot(coupling[i], step, count)
    return False


@register_jitable(error_model="numpy")  # type: ignore[untyped-decorator]
def _finish(factor: Array, variable: Array, rows: Array, pulls: Array) -> None:
    """Fill in the tilts, effects and visibilities, and scale each row to a last coefficient of 1."""
    means, spreads = np.zeros(len(pulls)), np.ones(len(pulls))
    for i in range(len(pulls)):
        for j in range(variable[i] + 1):
            means[j] += factor[i, j] * pulls[i]
            rows[3, j] += factor[i, j] * pulls[i] * (j < variable[i])
    for i in range(len(pulls)):
        last = variable[i]
        own, centre, earlier = factor[i, last], rows[3, last], 0.0
        for j in range(last + 1):
            factor[i, j] /= own
        for j in range(last):
            centre += factor[i, j] * means[j]
            earlier += factor[i, j] ** 2 * spreads[j]
        lower, upper = (rows[0, i], rows[1, i]) if own > 0 else (rows[1, i], rows[0, i])
        rows[0, i], rows[1, i] = max(lower / own, -UNBOUNDED), min(upper / own, UNBOUNDED)
        rows[2, i] = min(rows[2, i] / abs(own), UNBOUNDED)
        # A Gaussian that is cut to an interval has tails no heavier than one with this variance.
        spreads[last] = min(spreads[last], rows[2, i] ** 2 / 4)
        # The nearer bound is z sds away. The earlier variables have this share of that variance.
        z = max(min(centre - rows[0, i], rows[1, i] - centre), 0.0) / math.sqrt(1 + earlier)
        share = earlier / (1 + earlier)
        rows[4, i] = math.erfc(z / math.sqrt(2)) * (earlier > 0)
        rows[5, i] = math.exp(-z * z * share / (1 + share)) / math.sqrt(1 + earlier)
