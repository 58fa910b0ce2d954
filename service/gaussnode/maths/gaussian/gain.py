"""The Kalman gain form, for a covariance that is given and wanted as a matrix.

It has half the arithmetic of the other ways, but it subtracts from the prior. So each function gives None for a
block in which that could cost over two or three digits.
"""

import math

from gaussnode.maths.arrays import all_true
from gaussnode.maths.definite import Definite, Factored, matvec
from gaussnode.maths.engine import Array, Engine, Results
from gaussnode.maths.gaussian.forms import Gaussian

MOST_NARROWING = 100.0
# Clear of the subnormal numbers, which have few digits to lose.
LEAST_VARIANCE = 1e-290
# The prior's variance of a reading, in units of its noise.
MOST_SHARPNESS = 1e3
# A step of up to its root, in sds, keeps the digits of the mean.
MOST_MISFIT = 1e6


def applies_to(covariance: Definite) -> bool:
    return covariance.checked and covariance.is_far_from_singular()


def observed(engine: Engine, prior: Gaussian, linear: Array, innovation: Array) -> tuple[Results, Array] | None:
    """Given readings with unit noise, less their prior mean. Also minus their log-density, without its 2π."""
    xp, readings = engine.xp, linear.shape[1]
    # By the sizes of the terms, since it is their rounding that the unit noise must outweigh.
    if not all_true(engine, matvec(engine, linear * linear, prior.covariance.diagonal()) < MOST_SHARPNESS):
        return None
    crossed = engine.matmul(linear, prior.covariance.matrix())
    predicted = Factored(engine, engine.cholesky(engine.matmul(crossed, linear.mT) + xp.eye(readings)))
    updated = _updated(engine, prior, crossed, predicted, innovation)
    if updated is None:
        return None
    results, misfit = updated
    return results, 0.5 * misfit + predicted.half_log_det()


def multiplied(engine: Engine, first: Gaussian, second: Gaussian) -> Results | None:
    """The second is a reading of the vector itself. No inflation of the result is above the sum of theirs."""
    matrix = first.covariance.matrix()
    predicted = Factored(engine, engine.cholesky(matrix + second.covariance.matrix()))
    if not all_true(engine, engine.diagonal(predicted.lower) < math.inf):
        return None
    updated = _updated(engine, first, matrix, predicted, second.mean - first.mean)
    return None if updated is None else updated[0]


def _updated(
    engine: Engine, prior: Gaussian, crossed: Array, predicted: Factored, innovation: Array
) -> tuple[Results, Array] | None:
    """With `predicted` LLᵀ and G = L⁻¹·`crossed`, the mean gains GᵀL⁻¹·`innovation`, and the covariance loses GᵀG."""
    gain, whitened = engine.solve_lower(predicted.lower, crossed).mT, predicted.whiten(innovation)
    matrix, misfit = engine.add_gram(prior.covariance.matrix(), -1.0, gain), engine.dot(whitened, whitened)
    kept = engine.diagonal(matrix) * MOST_NARROWING > prior.covariance.diagonal() + LEAST_VARIANCE
    if not (all_true(engine, kept) and all_true(engine, misfit < MOST_MISFIT)):
        return None
    return {"gaussian/mean": prior.mean + matvec(engine, gain, whitened), "gaussian/covariance": matrix}, misfit
