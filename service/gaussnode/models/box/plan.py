"""Preparing boxes for sampling: the order of the coordinates, and the tilt of each variable.

The coordinates are x = Lz for independent standard variables z, which are drawn one after another, each within the
interval that the earlier ones leave it (Genz, 1992). Each is drawn about a mean of its own, the *tilt*, chosen so that
the largest weight of a draw is least (Botev, 2017). No choice here can bias the estimate: a poor one only slows it.

This is a short chain of small steps with many branches, so it runs on the host, whichever engine then samples.
"""

import math
from functools import partial
from typing import NamedTuple, cast

import numpy as np
from numba import types
from numba.extending import register_jitable

from gaussnode.batching.items import map_leaves
from gaussnode.compiling import Function, compiled_for
from gaussnode.engines.protocol import Array
from gaussnode.models.box.interval import UNBOUNDED, Intervals

# A coordinate with less than this share of its sd left is fixed by the earlier ones, to within rounding.
DEPENDENT = 1e-12
# A coordinate with little sd left has bounds like walls, which stall Newton's method. So it first gets these in turn.
LEAST_SDS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
MOST_STEPS = 200
# A row whose earlier variables have this many times its own variance is a wall. The bounds before it may leave it only
# a sliver to cut off, so no number of draws is sure to have seen it.
WALL = 100.0
# The kernel holds an item's numbers for each row in one array, in the order of a `Plan`'s fields.
_LOWER, _UPPER, _WIDTH, _TILT, _EFFECT, _VISIBILITY, _PULL = range(7)


def _helper(function: Function, **options: object) -> Function:
    """A function that the kernel can call, as Python still can."""
    return cast("Function", register_jitable(error_model="numpy", **options)(function))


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
    pull: Array
    """λ, the slope of the log-probability as the row's mean moves. Its square says how much rounding counts."""

    def is_one_sided(self) -> Array:
        """(B): whether no row has two bounds."""
        return np.asarray(((self.intervals.width > UNBOUNDED / 2) | (self.variable < 0)).all(axis=1))

    def of_items(self, items: Array) -> "Plan":
        """For items that have the same `variable`, with no unused rows or variables."""
        variable = self.variable[items[0]]
        rows, rank = np.count_nonzero(variable >= 0), variable.max() + 1
        plan: Plan = map_leaves(lambda each: each[items, :rows], self)
        return plan._replace(factor=plan.factor[:, :, :rank], tilt=plan.tilt[:, :rank])


def planned(roots: Array, intervals: Intervals, used: Array) -> Plan:
    """From roots (B or 1, D, R) of the correlations, for the coordinates that are `used` (B, D)."""
    count, size = len(used), used.sum(axis=1).max()
    variable, factor, rows = np.full((count, size), -1), np.zeros((count, size, size)), np.zeros((count, 7, size))
    _plan_each(*map(np.ascontiguousarray, (roots, np.stack(intervals, 1), used)), variable, factor, rows)
    lower, upper, width, *others = rows.transpose(1, 0, 2)
    return Plan(variable, factor, Intervals(lower, upper, width), *others)


_SOURCE, _TARGET = types.Array(types.float64, 3, "C", readonly=True), types.float64[:, :, ::1]
_MASK = types.Array(types.boolean, 2, "C", readonly=True)


@compiled_for(
    types.void(_SOURCE, _SOURCE, _MASK, types.int64[:, ::1], _TARGET, _TARGET),
    runs_in_python=True,
    nogil=True,
    error_model="numpy",
)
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
        centres, pulls = np.zeros(count), rows[_PULL, :count]
        _order(residuals, rows, variable, factor, centres)
        _find_pulls(factor, variable, rows, centres, pulls)
        _finish(factor, variable, rows, pulls)


# Adding in any order lets the sum be vectorised.
@partial(_helper, fastmath={"reassoc", "contract"})
def _dot(left: Array, right: Array, count: int) -> float:
    total = 0.0
    for k in range(count):
        total += left[k] * right[k]
    return total


@_helper
def moments(rows: Array, i: int, centre: float, sd: float) -> tuple[float, float, float]:
    """The log of the mass, the mean and the variance of N(centre, sd²) in row i's interval: in sds, roughly."""
    lower, upper, width = (rows[_LOWER, i] - centre) / sd, (rows[_UPPER, i] - centre) / sd, rows[_WIDTH, i] / sd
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


@_helper
def _swap(i: int, j: int, residuals: Array, rows: Array, factor: Array, centres: Array) -> None:
    for matrix in (residuals, factor):
        for k in range(matrix.shape[1]):
            matrix[i, k], matrix[j, k] = matrix[j, k], matrix[i, k]
    for k in range(3):
        rows[k, i], rows[k, j] = rows[k, j], rows[k, i]
    centres[i], centres[j] = centres[j], centres[i]


@_helper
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
            log_mass, mean, _ = moments(rows, i, centres[i], sd)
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


@_helper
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


@_helper
def _find_pulls(factor: Array, variable: Array, rows: Array, centres: Array, pulls: Array) -> None:
    """Botev's saddle point. Let N(cᵢ, sᵢ²), with sᵢ the sd of row i given the earlier ones, have the mean cᵢ + sᵢ²λᵢ
    within its interval. At the saddle point those means are Σλ. So the *pulls* λ solve c = Kλ, for K = Σ − diag(s²).
    """
    count = len(pulls)
    coupling, own, sds, trial = np.zeros((count, count)), np.zeros(count), np.zeros(count), np.zeros(count)
    for i in range(count):
        is_first = i == 0 or variable[i] > variable[i - 1]
        own[i] = factor[i, variable[i]] if is_first else 0.0
        for j in range(i + 1):
            coupling[i, j] = coupling[j, i] = _dot(factor[i], factor[j], variable[j] + (j < i or not is_first))
    for least_sd in LEAST_SDS:
        is_final = True
        for i in range(count):
            sds[i] = max(own[i], least_sd)
            is_final &= own[i] >= least_sd
        if not _newton(coupling, rows, sds, centres, trial):
            return
        for i in range(count):
            pulls[i] = trial[i]
        if is_final:
            return


@_helper
def _newton(coupling: Array, rows: Array, sds: Array, centres: Array, pulls: Array) -> bool:
    """Move `centres` until c = Kλ, which minimises λᵀKλ/2 − cᵀλ + Σ ln(mass), a convex function of λ."""
    count, least, length = len(pulls), math.inf, 1.0
    jacobian = np.zeros((count, count))
    roots, misfits, solved, step = np.zeros(count), np.zeros(count), np.zeros(count), np.zeros(count)
    for _ in range(MOST_STEPS):
        value, is_solved = 0.0, True
        for i in range(count):
            log_mass, mean, variance = moments(rows, i, centres[i], sds[i])
            # The square of a root is −dλ/dc.
            pulls[i], roots[i] = mean / sds[i], math.sqrt(1 - variance) / sds[i]
            value += log_mass
        for i in range(count):
            misfits[i] = _dot(coupling[i], pulls, count) - centres[i]
            value += 0.5 * pulls[i] * (misfits[i] - centres[i])
            is_solved &= abs(misfits[i]) < 1e-3 * sds[i] + 1e-7 * abs(centres[i])
        if is_solved:
            return True
        # The allowance is for the error of `moments`.
        if not value < least + 1e-4 + 1e-10 * abs(least):
            length /= 2
            for i in range(count):
                centres[i] -= length * step[i]
            continue
        least, length = value, 1.0
        for i in range(count):
            solved[i] = roots[i] * misfits[i]
            for j in range(i + 1):
                jacobian[i, j] = roots[i] * coupling[i, j] * roots[j] + (i == j)
        _solve_in_place(jacobian, solved)
        for i in range(count):
            solved[i] *= roots[i]
        for i in range(count):
            step[i] = misfits[i] - _dot(coupling[i], solved, count)
            centres[i] += step[i]
    return False


@_helper
def _finish(factor: Array, variable: Array, rows: Array, pulls: Array) -> None:
    """Fill in the tilts, effects and visibilities, and scale each row to a last coefficient of 1."""
    means, spreads = np.zeros(len(pulls)), np.ones(len(pulls))
    for i in range(len(pulls)):
        for j in range(variable[i] + 1):
            means[j] += factor[i, j] * pulls[i]
            rows[_TILT, j] += factor[i, j] * pulls[i] * (j < variable[i])
    for i in range(len(pulls)):
        last = variable[i]
        own, centre, earlier = factor[i, last], rows[_TILT, last], 0.0
        for j in range(last + 1):
            factor[i, j] /= own
        for j in range(last):
            centre += factor[i, j] * means[j]
            earlier += factor[i, j] ** 2 * spreads[j]
        lower, upper = (rows[_LOWER, i], rows[_UPPER, i]) if own > 0 else (rows[_UPPER, i], rows[_LOWER, i])
        rows[_LOWER, i], rows[_UPPER, i] = max(lower / own, -UNBOUNDED), min(upper / own, UNBOUNDED)
        rows[_WIDTH, i] = min(rows[_WIDTH, i] / abs(own), UNBOUNDED)
        # A Gaussian that is cut to an interval has tails no heavier than one with this variance.
        spreads[last] = min(spreads[last], rows[_WIDTH, i] ** 2 / 4)
        # The nearer bound is z sds away. The earlier variables have this share of that variance.
        z = max(min(centre - rows[_LOWER, i], rows[_UPPER, i] - centre), 0.0) / math.sqrt(1 + earlier)
        share = earlier / (1 + earlier)
        rows[_EFFECT, i] = math.erfc(z / math.sqrt(2)) * (earlier > 0)
        rows[_VISIBILITY, i] = math.exp(-z * z * share / (1 + share)) / math.sqrt(1 + earlier) * (earlier < WALL)
