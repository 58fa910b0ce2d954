"""The Gaussian update: independent pieces of evidence about a vector, combined into a posterior.

Each piece is a quadratic penalty on x, so the posterior is a least-squares solution. An item is solved by the normal
equations, or by QR if its own numbers show that those would lose digits.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from gaussnode.batching.items import redone
from gaussnode.batching.status import OK, Status, only_among
from gaussnode.beliefs.covariance import checks
from gaussnode.beliefs.covariance.base import Definite
from gaussnode.beliefs.covariance.dense import Accepted, Dense, Factored
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.scalar import LOG_2PI
from gaussnode.engines.arrays import all_true, any_true, count_true, joined
from gaussnode.engines.linear import matvec
from gaussnode.engines.protocol import Array, Engine

# Up to this variance inflation, the normal equations keep twelve digits of the step to the mean.
MOST_INFLATION = 1e4
# So the step must also be short, in posterior sds, for the mean to be right to a billionth of one.
LONGEST_STEP = 1e3
# QR starts again from its own answer after a step this long, at most so many times.
RESTARTING_STEP, MOST_RESTARTS = 1e6, 24
# For the gain: how many times a variance may fall, and the prior's variance of a reading in units of its noise.
MOST_NARROWING, MOST_SHARPNESS = 100.0, 1e3
# Clear of the subnormal numbers, which have few digits to lose.
LEAST_VARIANCE = 1e-290


class Factor(NamedTuple):
    """A Gaussian over x itself, to a `power` (B, 1): the penalty power·(x − μ)ᵀΛ(x − μ)/2."""

    gaussian: Gaussian
    power: Array | None = None

    def precision(self) -> Array:
        matrix = self.gaussian.precision.matrix()
        return matrix if self.power is None else self.power[..., None] * matrix

    def pull(self, at: Array) -> Array:
        """Minus the gradient of the penalty."""
        mean, covariance = self.gaussian
        pull = covariance.engine.xp.zeros((1, covariance.dimension)) if at is mean else covariance.solve(mean - at)
        return pull if self.power is None else self.power * pull

    def root(self) -> Array:
        """R (B, D, M), where the penalty is |residual(x)|²/2 and residual(x + δ) = residual(x) − Rᵀδ."""
        root = self.gaussian.precision.root()
        return root if self.power is None else self.power[..., None] ** 0.5 * root

    def residual(self, at: Array) -> Array:
        residual = self.gaussian.covariance.whiten(self.gaussian.mean - at)
        return residual if self.power is None else self.power**0.5 * residual

    def suits_gain(self) -> bool:
        return self.power is None and isinstance(self.gaussian.covariance, Accepted)

    def is_mild_beside(self, prior: Definite) -> Array:
        """For which items the covariance of what the prior predicts can be factorised without losing digits."""
        own = self.gaussian.covariance
        return own.is_far_from_singular() & own.engine.xp.all(own.diagonal() + prior.diagonal() < math.inf, axis=-1)

    def predicted(self, prior: Gaussian) -> tuple[Array, Dense, Array]:
        """As a reading of x under the prior: its covariance with x, its own covariance, and its innovation."""
        (mean, own), matrix = self.gaussian, prior.covariance.matrix()
        return matrix, Dense(own.engine, matrix + own.matrix()), mean - prior.mean


class Readings(NamedTuple):
    """`values` = `matrix`·x + noise: the penalty |y − Ax|²/2, in units of the noise. Its methods are a `Factor`'s."""

    matrix: Array
    values: Array
    noise: Definite
    whitened_matrix: Array
    made: Array
    """The count of readings that are not null. The others have rows of zeros."""

    def precision(self) -> Array:
        return self.noise.engine.gram(self.root())

    def pull(self, at: Array) -> Array:
        return matvec(self.noise.engine, self.root(), self.residual(at))

    def root(self) -> Array:
        return self.whitened_matrix.mT

    def residual(self, at: Array) -> Array:
        return self.noise.whiten(self.values - matvec(self.noise.engine, self.matrix, at))

    def suits_gain(self) -> bool:
        return bool(self.matrix.shape[1] <= self.matrix.shape[2])

    def is_mild_beside(self, prior: Definite) -> Array:
        # By the sizes of the terms, since it is their rounding that the unit noise must outweigh.
        sharpness = matvec(prior.engine, self.whitened_matrix**2, prior.diagonal())
        return prior.engine.xp.all(sharpness < MOST_SHARPNESS, axis=-1)

    def predicted(self, prior: Gaussian) -> tuple[Array, Dense, Array]:
        engine = self.noise.engine
        crossed = engine.matmul(self.whitened_matrix, prior.covariance.matrix())
        own = engine.matmul(crossed, self.root()) + engine.xp.eye(self.matrix.shape[1])
        return crossed, Dense(engine, own), self.residual(prior.mean)


Evidence = Factor | Readings


class Posterior(NamedTuple):
    gaussian: Gaussian
    status: Status
    misfit: Callable[[], Array]
    """Twice the penalty that is left at the mean. For readings, their squared distance from what the prior predicts."""
    half_log_det: Callable[[], Array]
    """ln|Λ'|/2."""

    def cost(self) -> Array:
        result: Array = self.misfit() / 2 + self.half_log_det()
        return result


def total(terms: Iterable[Array]) -> Array:
    return reduce(operator.add, terms)


def update(engine: Engine, evidence: Sequence[Evidence], origin: Array) -> Posterior:
    """Precisions add, and the mean is where the pulls balance. It is found as a step from `origin` (B, D)."""
    xp, precision = engine.xp, Dense(engine, total(each.precision() for each in evidence))
    # An inflation is at least the reciprocal of its pivot's share. That can show, with no inverse, that all need QR.
    sound = precision.unexplained() * MOST_INFLATION > 1
    some_suit = all_true(engine, sound) or any_true(engine, xp.all(sound, axis=-1))
    step = precision.solve(total(each.pull(origin) for each in evidence)) if some_suit else xp.zeros(origin.shape)

    def misfit() -> Array:
        residuals = (each.residual(origin) - matvec(engine, each.root().mT, step) for each in evidence)
        return total(engine.dot(each, each) for each in residuals)

    is_short = xp.abs(step) * engine.diagonal(precision.root()) < LONGEST_STEP
    if all_true(engine, accurate := is_short & (precision.inflation() < MOST_INFLATION if some_suit else sound)):
        posterior = Gaussian(origin + step, precision.inverse)
        return Posterior(posterior, OK, misfit, precision.half_log_det)
    inexact, quick = ~xp.all(accurate, axis=-1), (origin + step, precision.root(), xp.zeros(1))
    mean, lower, qr_misfit = redone(engine, inexact, quick, partial(_by_qr, engine), *evidence)
    safe = Dense(engine, precision.entries, lower)
    left = qr_misfit if all_true(engine, inexact) else xp.where(inexact, qr_misfit, misfit())
    return Posterior(Gaussian(mean, safe.inverse), checks.full_rank(safe), lambda: left, safe.half_log_det)


def update_entries(engine: Engine, evidence: Sequence[Evidence], origin: Array) -> Posterior:
    """`update`, for a caller that wants only the entries of the covariance.

    Where a given covariance meets one more piece of evidence, the Kalman gain finds them with no inverse. It
    subtracts from the prior's, so an item for which that could cost over two or three digits goes to `update`.
    """
    xp, first, other = engine.xp, evidence[0], evidence[-1]
    if not (len(evidence) == 2 and isinstance(first, Factor) and first.suits_gain() and other.suits_gain()):
        return update(engine, evidence, origin)
    mean, prior = first.gaussian
    if not any_true(engine, trusted := prior.is_far_from_singular() & other.is_mild_beside(prior)):
        return update(engine, evidence, origin)
    crossed, predicted, innovation = other.predicted(first.gaussian)
    # With `predicted` LLᵀ and G = L⁻¹·crossed, the mean gains GᵀL⁻¹·innovation, and the covariance loses GᵀG.
    gain, whitened = engine.solve_lower(predicted.root(), crossed).mT, predicted.whiten(innovation)
    mean, entries = mean + matvec(engine, gain, whitened), prior.matrix() - engine.gram(gain)
    misfit = engine.dot(whitened, whitened)
    kept = engine.diagonal(entries) * MOST_NARROWING > prior.diagonal() + LEAST_VARIANCE

    def half_log_det() -> Array:
        result: Array = predicted.half_log_det() - prior.half_log_det()
        return result

    if all_true(engine, trusted := trusted & xp.all(kept, axis=-1) & (misfit < LONGEST_STEP**2)):
        return Posterior(Gaussian(mean, Accepted(engine, entries)), OK, lambda: misfit, half_log_det)
    plain = update(engine, evidence, origin)
    matrix, status = checks.writable_matrix(plain.gaussian.covariance, "covariance")
    mean = xp.where(trusted[:, None], mean, plain.gaussian.mean)
    entries = xp.where(trusted[:, None, None], entries, matrix)
    status = only_among(engine, plain.status + status, ~trusted)
    return Posterior(
        Gaussian(mean, Accepted(engine, entries)),
        status,
        lambda: xp.where(trusted, misfit, plain.misfit()),
        lambda: xp.where(trusted, half_log_det(), plain.half_log_det()),
    )


def sharpest_mean(engine: Engine, factors: Sequence[Factor], dimension: int) -> Array:
    """For each coordinate, the mean of the factor with the most precision. From there the largest terms are small."""
    xp = engine.xp
    origin, sharpest = xp.zeros((1, dimension)), xp.zeros((1, 1))
    for gaussian, power in factors:
        sharpness = gaussian.precision.diagonal() * (1.0 if power is None else power)
        origin, sharpest = xp.where(sharpness > sharpest, gaussian.mean, origin), xp.maximum(sharpness, sharpest)
    return origin


def _by_qr(engine: Engine, *evidence: Evidence) -> tuple[Array, Array, Array]:
    """The mean, the factor of the precision, and the misfit."""
    xp, design = engine.xp, joined(engine, [each.root() for each in evidence], 2)
    mean = sharpest_mean(engine, [each for each in evidence if isinstance(each, Factor)], design.shape[1])
    moving, misfit = xp.ones((1, 1), dtype=xp.bool), xp.zeros(1)
    for _ in range(MOST_RESTARTS):
        target = joined(engine, [each.residual(mean) for each in evidence], 1)
        step, lower, left = _least_squares(engine, design, target)
        mean, misfit = xp.where(moving, mean + step, mean), xp.where(moving[:, 0], left, misfit)
        # A long step to a small mean has rounded away that mean's digits. From there, the next step is short.
        long = (xp.abs(step) * engine.diagonal(lower) > RESTARTING_STEP) & (xp.abs(step) > 16 * xp.abs(mean))
        if not any_true(engine, moving := moving & xp.any(long, axis=-1, keepdims=True)):
            break
    return mean, lower, misfit


def _least_squares(engine: Engine, design: Array, target: Array) -> tuple[Array, Array, Array]:
    """The factor of [design; target] is [[P, 0], [cᵀ, misfit]], with PPᵀ the precision and Pᵀ·step = c."""
    dimension, terms = design.shape[1:]
    if design.shape[0] == 1 and target.shape[0] > terms:
        # Many targets share the design: solve for unit targets once, and combine the answers.
        lower = engine.triangularise(joined(engine, [design, engine.xp.eye(terms)[None, ...]], 1))
        projected = matvec(engine, lower[:, dimension:, :].mT, target)
    else:
        lower = engine.triangularise(joined(engine, [design, target[:, None, :]], 1))
        projected = lower[:, dimension, :]
    precision, rest = Factored(engine, lower[:, :dimension, :dimension]), projected[:, dimension:]
    return precision.inverse.colour(projected[:, :dimension]), precision.root(), engine.dot(rest, rest)


def readings_of(matrix: Array, y: Array, noise: Definite) -> Readings:
    """y = Ax + noise, where NaN is a reading that was not made."""
    engine, xp = noise.engine, noise.engine.xp
    if any_true(engine, missing := xp.isnan(y)):
        noise, y, matrix = noise.without(missing), xp.where(missing, 0.0, y), xp.where(missing[:, :, None], 0.0, matrix)
    return Readings(matrix, y, noise, noise.whiten_columns(matrix), count_true(engine, ~missing))


def log_evidence(prior: Gaussian, readings: Readings, posterior: Posterior) -> Array:
    """ln p(y) = −(misfit + ln|Λ'| + ln|Σ| + ln|N| + M ln 2π)/2, over the M readings that were made."""
    normalisers = 0.5 * LOG_2PI * readings.made + readings.noise.half_log_det()
    logs = -(posterior.cost() + prior.covariance.half_log_det()) - normalisers
    return readings.noise.engine.xp.where(readings.made > 0, logs, 0.0)
