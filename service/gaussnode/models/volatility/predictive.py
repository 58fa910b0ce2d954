"""The distribution of the next value: the noise, with its log-precision drawn from a Gaussian belief."""

import numpy as np
from scipy import special

from gaussnode.engines.protocol import Array, Engine
from gaussnode.models.volatility.model import Parameters, glitch_cost
from gaussnode.nodes import scalar

POINTS, WEIGHTS = np.polynomial.hermite_e.hermegauss(24)
WEIGHTS /= WEIGHTS.sum()
# An interval's width is solved for at multiples of this sd of u, and is a cubic between them.
SD_SPACING = 0.05
NEWTON_STEPS = 60


def log_density(engine: Engine, parameters: Parameters, mean: Array, variance: Array, y: Array) -> Array:
    """Of y (B, T), glitches included, under beliefs (B, T) about u."""
    deviation, dof = y - parameters.mean, parameters.dof[..., None]
    u = mean[..., None] + np.sqrt(variance)[..., None] * POINTS
    misfit = np.exp(u + 2 * np.log(np.abs(deviation))[..., None])
    costs = scalar.cost_p(np, np.where(np.isnan(dof), misfit, scalar.student_misfit(np, misfit, dof)), u)
    least = np.minimum(costs.min(axis=-1), np.finfo(float).max)
    real = np.log(np.vecdot(np.exp(least[..., None] - costs), WEIGHTS)) - least - parameters.noise_constant(engine)
    share = parameters.glitch_share
    result: Array = np.logaddexp(real + np.log1p(-share), np.log(share) - glitch_cost(deviation))
    return result


def half_width(engine: Engine, parameters: Parameters, mean: Array, variance: Array, level: float) -> Array:
    """Of the central interval that holds this share of the values that are no glitch."""
    position = np.sqrt(variance) / SD_SPACING
    below, count = np.floor(position), len(mean)
    # Each knot of each series is solved once, however many steps use it.
    knots = np.abs(below[..., None] + np.arange(-1, 3)) * count + np.arange(count)[:, None, None]
    needed, places = np.unique(knots, return_inverse=True)
    knot, item = np.divmod(needed.astype(np.int64), count)
    own = Parameters(*(each[item] for each in parameters))
    a, b, c, d = np.moveaxis(_log_half_width(engine, own, SD_SPACING * knot[:, None], level)[places], -1, 0)
    x = position - below
    cubic = (x + 1) * (x - 2) * ((x - 1) * b - x * c) / 2 + x * (x - 1) * ((x + 1) * d - (x - 2) * a) / 6
    result: Array = np.exp(cubic - 0.5 * mean)
    return result


def _log_half_width(engine: Engine, parameters: Parameters, sd: Array, level: float) -> Array:
    """For u ~ N(0, sd²), by Newton's method on the log of the tail's share, against the log of the width."""
    dof, tail, u = parameters.dof, (1 - level) / 2, sd * POINTS
    is_gaussian, constant = np.isnan(dof), parameters.noise_constant(engine)
    # Any level this small has a width of almost 0.
    tail = min(tail, 0.5 - 1e-12)
    log_width = np.log(-np.where(is_gaussian, special.ndtri(tail), special.stdtrit(dof, tail)))
    moving = np.ones_like(is_gaussian)
    for _ in range(NEWTON_STEPS):
        z = np.exp(log_width + 0.5 * u)
        beyond = np.vecdot(np.where(is_gaussian, special.ndtr(-z), special.stdtr(dof, -z)), WEIGHTS)[:, None]
        costs = scalar.cost_p(np, np.where(is_gaussian, z * z, scalar.student_misfit(np, z * z, dof)), 0 * z) + constant
        step = np.log(beyond / tail) * beyond / np.vecdot(z * np.exp(-costs), WEIGHTS)[:, None]
        log_width += moving * np.clip(step, -1.0, 1.0)
        moving &= np.abs(step) > 1e-5
        if not moving.any():
            break
    result: Array = log_width[:, 0]
    return result
