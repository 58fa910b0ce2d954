"""A standard Gaussian on an interval: its probability, and draws from it. Both keep their digits however far out.

An interval is given by its two ends and its width, since the ends of a narrow one have lost the width's digits.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial.chebyshev import cheb2poly, chebpts1
from scipy.fft import dct
from scipy.special import erfcx, ndtri_exp

from gaussnode.beliefs.scalar import LOG_2, LOG_2PI
from gaussnode.engines.protocol import Array, Namespace, fusable

# So many sds stand for no bound. Unlike infinity, this can be subtracted from itself, and its square is a double.
UNBOUNDED = 1e150
# If the log-density changes by less than this across an interval, a series replaces the difference of two tails.
NARROW, NARROW_TERMS = 0.05, 9
# Adding this rounds a small double to an integer.
_ROUNDER = 1.5 * 2**52


class Intervals(NamedTuple):
    """In sds from the mean."""

    lower: Array
    upper: Array
    width: Array


def _series(function: Callable[[Array], Array], degree: int) -> tuple[float, ...]:
    """The polynomial for a function on (−1, 1), with the highest power first. NumPy's fits lose a digit."""
    coefficients = dct(function(-chebpts1(128)))[: degree + 1] / 128
    coefficients[0] /= 2
    return tuple(cheb2poly(coefficients)[::-1].tolist())


def _scaled_mills_ratio(u: Array) -> Array:
    t = 4 * (1 + u) / (1 - u)
    result: Array = (t + 4) * math.sqrt(math.pi / 2) * erfcx(t / math.sqrt(2))
    return result


# A tail is exp(−r²/2), so r is at least this for a tail of a half or less.
_LEAST_RADIUS = math.sqrt(2 * LOG_2)


def _quantile_remainder(u: Array) -> Array:
    """r(r − t) − ln r for the quantile t, at u = 2(r₀/r)^¼ − 1. Mills' ratio gives r² − t² with no cancellation."""
    r = _LEAST_RADIUS * (2 / (1 + u)) ** 4
    t = -ndtri_exp(-0.5 * r * r)
    result: Array = -2 * np.log(0.5 * erfcx(t / math.sqrt(2))) * r / (r + t) - np.log(r)
    return result


_MILLS_SERIES, _QUANTILE_SERIES = _series(_scaled_mills_ratio, 22), _series(_quantile_remainder, 27)
# The share by which the second of those may move an estimate.
DRAW_ERROR = 1e-10


def _mills_ratio(xp: Namespace, t: Array) -> Array:
    """The tail above any t ≥ 0 over the density there."""
    share = 1 / (t + 4)
    u = (t - 4) * share
    series = 0.0 * u
    for coefficient in _MILLS_SERIES:
        series = series * u + coefficient
    result: Array = series * share
    return result


def _quantile(xp: Namespace, log_tail: Array) -> Array:
    """The t ≥ 0 that has this tail above it."""
    r = xp.sqrt(-2 * log_tail)
    reciprocal = 1 / r
    u = 2 * xp.sqrt(xp.sqrt(_LEAST_RADIUS * reciprocal)) - 1
    series = 0.0 * u
    for coefficient in _QUANTILE_SERIES:
        series = series * u + coefficient
    result: Array = r - (series + xp.log(r)) * reciprocal
    return result


def _at_near_end(xp: Namespace, near: Array) -> tuple[Array, Array, Array]:
    """The log of a unit, and in that unit the density at an interval's lower end and the smaller tail from there.

    The unit is that density if the interval is all above 0, and otherwise 1.
    """
    log_density = -0.5 * (near * near + LOG_2PI)
    log_unit = xp.where(near > 0, log_density, 0.0)
    density = xp.exp(log_density - log_unit)
    return log_unit, density, density * _mills_ratio(xp, xp.abs(near))


def _parts(xp: Namespace, near: Array, far: Array, width: Array) -> tuple[Array, Array, Array, Array]:
    """For ends with |near| ≤ far: the log of the unit, and in it the interval's mass and the tails from its ends."""
    log_unit, density, near_tail = _at_near_end(xp, near)
    far_tail = density * xp.exp(-0.5 * width * (far + near)) * _mills_ratio(xp, far)
    # The density's Taylor series at `near`, integrated. Its terms are Hermite polynomials.
    slope, curvature = near * width, width * width
    earlier, term, series = 0.0 * width, width, width
    for k in range(1, NARROW_TERMS):
        earlier, term = term, (slope * term + curvature * earlier * ((k - 1) / k)) * (-1 / (k + 1))
        series = series + term
    difference = xp.where(near > 0, near_tail, 1 - near_tail) - far_tail
    mass = xp.where(width + xp.abs(slope) < NARROW, density * series, difference)
    return log_unit, mass, near_tail, far_tail


@fusable
def log_mass(xp: Namespace, lower: Array, upper: Array, width: Array) -> Array:
    """ln(Φ(upper) − Φ(lower)). It is −∞ if the width is not above 0."""
    near, far = xp.maximum(lower, -upper), xp.maximum(upper, -lower)
    log_unit, mass, near_tail, far_tail = _parts(xp, near, far, width)
    # What rounding took from a mass near 1 is all of its log's digits.
    lost = xp.where((near < 0) & (mass > 0.5), ((1 - mass) - (near_tail + far_tail)) / mass, 0.0)
    return _unless_empty(xp, width, log_unit + xp.log(mass) + lost)


@fusable
def tilted_draw(
    xp: Namespace, lower: Array, upper: Array, width: Array, shift: Array, tilt: Array, phase: Array, log_weight: Array
) -> tuple[Array, Array]:
    """A draw z from N(tilt, 1), cut to where z + shift is in the interval.

    The share of it below z rises from 0 to 1 as `phase` goes from 0 to ½, and falls back by 1. With z comes
    `log_weight` plus the log of N(0, 1)'s density over that distribution's.
    """
    low, high, share = lower - (shift + tilt), upper - (shift + tilt), _share(xp, phase)
    near, far, is_mirrored = xp.maximum(low, -high), xp.maximum(high, -low), low + high < 0
    log_unit, mass, near_tail, far_tail = _parts(xp, near, far, width)
    above = far_tail + mass * xp.where(is_mirrored, share, 1 - share)
    below = near_tail + mass * xp.where(is_mirrored, 1 - share, share)
    t = xp.minimum(_between(xp, near, log_unit, below, above), far)
    t = xp.where(is_mirrored, -t, t)
    log_weight = log_weight + _log_ratio(xp, log_unit, mass, tilt, t)
    return xp.where(width > 0, tilt + t, 0.0), _unless_empty(xp, width, log_weight)


@fusable
def one_sided_draw(
    xp: Namespace, bound: Array, side: Array, shift: Array, tilt: Array, phase: Array, log_weight: Array
) -> tuple[Array, Array]:
    """`tilted_draw` in two thirds of the time, for an interval above the bound if `side` is 1, or below it if −1."""
    near, share = side * (bound - (shift + tilt)), _share(xp, phase)
    log_unit, _, near_tail = _at_near_end(xp, near)
    mass = xp.where(near > 0, near_tail, 1 - near_tail)
    t = side * _between(xp, near, log_unit, near_tail + mass * (1 - share), mass * share)
    return tilt + t, log_weight + _log_ratio(xp, log_unit, mass, tilt, t)


def _unless_empty(xp: Namespace, width: Array, logs: Array) -> Array:
    """−∞ where the width is not above 0. It comes by overflow, since `cupy.fuse` cannot compile it as a constant."""
    finite = xp.where(width > 0, logs, -1e308)
    return xp.where(width > 0, finite, 2 * finite)


def _share(xp: Namespace, phase: Array) -> Array:
    result: Array = 2 * xp.abs(phase - ((phase + _ROUNDER) - _ROUNDER))
    return result


def _between(xp: Namespace, near: Array, log_unit: Array, below: Array, above: Array) -> Array:
    """The point beyond `near` that has these tails, from the smaller. `below` counts only if `near` is not above 0."""
    is_positive = (near > 0) | (above < below)
    t = _quantile(xp, log_unit + xp.log(xp.maximum(xp.where(is_positive, above, below), 1e-300)))
    return xp.maximum(xp.where(is_positive, t, -t), near)


def _log_ratio(xp: Namespace, log_unit: Array, mass: Array, tilt: Array, t: Array) -> Array:
    result: Array = log_unit + xp.log(mass) - tilt * (t + 0.5 * tilt)
    return result


def log_sum_exp(xp: Namespace, logs: Array) -> Array:
    """Over the last axis."""
    largest = xp.maximum(xp.max(logs, axis=-1), -1e308)
    result: Array = largest + xp.log(xp.sum(xp.exp(logs - largest[..., None]), axis=-1))
    return result
