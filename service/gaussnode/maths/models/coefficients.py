"""A Gaussian belief about the coefficients of a linear predictor, under a learned prior."""

import math
from collections.abc import Callable

from gaussnode.maths.arrays import LOG_2PI, diagonal_matrix, weighted_gram
from gaussnode.maths.definite import Factored
from gaussnode.maths.engine import Array, Engine, Results
from gaussnode.maths.gaussian.family import entropy
from gaussnode.maths.gaussian.forms import Gaussian
from gaussnode.maths.models.scaling import Scaling
from gaussnode.maths.nodes.precision import Gammas
from gaussnode.maths.rows import map_rows, sum_rows

INTERCEPT_VARIANCE = 100.0
# The shape and rate of the Gamma on the precision that the slopes share.
SLOPE_PRIOR = 1e-3


class Coefficients:
    """A belief about the coefficients of a `design` (1 + P, N), and what it implies for each row."""

    def __init__(self, engine: Engine, design: Array, mean: Array, lower: Array) -> None:
        """`mean` is (1, 1 + P), and `lower` is the factor of the precision."""
        xp = engine.xp
        self.engine, self.design, self.mean, self.precision = engine, design, mean, Factored(engine, lower)

        origin = xp.zeros(mean.shape)

        def of_block(rows: Array) -> Results:
            return {"value": rows @ mean[0, :], "variance": self.precision.distance_between(rows, origin)}

        rows = map_rows(engine, of_block, [design.mT], design.shape[0])
        self.values, self.variances = rows["value"][None, :], rows["variance"][None, :]
        self.squares = mean * mean + self.precision.inverse.diagonal()
        self.slopes = design.shape[0] - 1
        self.slope_prior = Gammas(xp.full((1, 1), SLOPE_PRIOR), xp.full((1, 1), SLOPE_PRIOR))
        rate = SLOPE_PRIOR + 0.5 * xp.sum(self.squares[:, 1:], axis=1, keepdims=True)
        self.slope_precision = Gammas(xp.full((1, 1), SLOPE_PRIOR + 0.5 * self.slopes), rate)

    def prior_precisions(self) -> Array:
        xp, (shape, rate) = self.engine.xp, self.slope_precision
        precisions: Array = xp.where(xp.arange(1 + self.slopes) == 0, 1 / INTERCEPT_VARIANCE, shape / rate)
        return precisions

    def divergence(self) -> Array:
        """The cost of the coefficients and of the slopes' precision."""
        engine = self.engine
        log_det = self.slopes * self.slope_precision.read(engine).mean_log_det() - math.log(INTERCEPT_VARIANCE)
        cost_p = 0.5 * (engine.dot(self.prior_precisions(), self.squares) - log_det + (1 + self.slopes) * LOG_2PI)
        result: Array = (
            cost_p - entropy(self.precision.inverse) + self.slope_precision.divergence_from(engine, self.slope_prior)
        )
        return result

    def newton(self, curvatures: Array, pulls: Array) -> Callable[[float], "Coefficients"]:
        """A step of any length toward the precision prior + Σ c·xxᵀ, and the mean where Σ pull·x balances.

        The sums are taken where the present precision is the identity, which is as safe as QR and faster.
        """
        engine, xp, precision = self.engine, self.engine.xp, self.precision

        def of_block(rows: Array, curvature: Array, pull: Array) -> Results:
            whitened = precision.whiten(rows).mT
            return {
                "matrix": weighted_gram(engine, whitened[None, ...], curvature[None, None, :]),
                "pull": whitened @ pull,
            }

        sums = sum_rows(engine, of_block, [self.design.mT, curvatures[0, :], pulls[0, :]], self.design.shape[0])
        prior = self.prior_precisions()
        target = sums["matrix"] + engine.gram(precision.inverse_lower * xp.sqrt(prior)[:, None, :])
        gradient = sums["pull"] - precision.whiten(prior * self.mean)
        step = precision.inverse.colour(Factored(engine, engine.cholesky(target)).solve(gradient))

        def moved(length: float) -> Coefficients:
            change = engine.cholesky(length * target + (1 - length) * xp.eye(1 + self.slopes))
            return Coefficients(engine, self.design, self.mean + length * step, precision.colour_columns(change))

        return moved

    def extrapolated(self, earlier: "Coefficients", length: float) -> "Coefficients":
        """Go on by `length` times the change since `earlier`, with the factor's pivots in logs."""
        engine, now, then = self.engine, self.precision.lower, earlier.precision.lower
        growth = (engine.diagonal(now) / engine.diagonal(then))[:, None, :]
        lower = (now + length * (now - then * growth)) * growth**length
        return Coefficients(engine, self.design, self.mean + length * (self.mean - earlier.mean), lower)

    def in_units(self, scaling: Scaling, factor: Array | float, offset: Array) -> Gaussian:
        """For the columns as they were sent, with the linear predictor times `factor` plus `offset`."""
        engine, xp = self.engine, self.engine.xp
        first = xp.arange(1 + self.slopes) == 0
        gains = xp.concat([xp.ones(1), 1 / scaling.scale])
        shifts = xp.concat([xp.ones(1), -scaling.centre / scaling.scale])
        transform = factor * xp.where(first[:, None], shifts, diagonal_matrix(engine, gains[None, :]))
        mean = engine.matmul(transform, self.mean[:, :, None])[:, :, 0] + xp.where(first, offset, 0.0)
        return Gaussian(mean, Factored(engine, span=engine.matmul(transform, self.precision.inverse.root())))
