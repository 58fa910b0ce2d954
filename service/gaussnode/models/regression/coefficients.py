"""A Gaussian belief about the coefficients of a linear predictor, under a learned prior."""

from collections.abc import Callable

from gaussnode.batching.blocks import Results, Runner
from gaussnode.beliefs.covariance.dense import Dense, Factored, Spanned
from gaussnode.beliefs.covariance.diagonal import Diagonal
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.precision import Gammas, PrecisionMoments
from gaussnode.engines.linear import diagonal_matrix, weighted_gram
from gaussnode.engines.protocol import Array
from gaussnode.models.scaling import Scaling
from gaussnode.nodes import vector
from gaussnode.nodes.grid import Grid

INTERCEPT_VARIANCE = 100.0
# The shape and rate of the Gamma on the precision that the slopes share.
SLOPE_PRIOR = 1e-3


class Coefficients:
    """A belief about the coefficients of a `design` (1 + P, N), and what it implies for each row."""

    def __init__(self, runner: Runner, design: Array, mean: Array, lower: Array) -> None:
        """`mean` is (1, 1 + P), and `lower` is the factor of the precision."""
        self.runner, self.engine, self.design, self.mean = runner, runner.device, design, mean
        xp, self.precision = self.engine.xp, Factored(self.engine, lower)
        origin = xp.zeros(mean.shape)

        def of_block(rows: Array) -> Results:
            return {"value": rows @ mean[0, :], "variance": self.precision.distance_between(rows, origin)}

        rows = runner.map(of_block, [design.mT], design.shape[0])
        self.values, self.variances = rows["value"][None, :], rows["variance"][None, :]
        squares = mean * mean + self.precision.inverse.diagonal()
        self.slopes = design.shape[0] - 1
        self.slope_prior = Gammas(xp.full((1, 1), SLOPE_PRIOR), xp.full((1, 1), SLOPE_PRIOR))
        rate = SLOPE_PRIOR + 0.5 * xp.sum(squares[:, 1:], axis=1, keepdims=True)
        self.slope_precision = Gammas(xp.full((1, 1), SLOPE_PRIOR + 0.5 * self.slopes), rate)

    def prior_precisions(self) -> Array:
        xp, (shape, rate) = self.engine.xp, self.slope_precision
        return xp.where(xp.arange(1 + self.slopes) == 0, 1 / INTERCEPT_VARIANCE, shape / rate)

    def divergence(self) -> Array:
        """The cost of the coefficients, a vector node with a mean of 0, and of the slopes' precision."""
        engine, belief = self.engine, Gaussian(self.mean, self.precision.inverse)
        gap = self.slopes * self.slope_precision.moments(engine).log_det_gap
        prior = PrecisionMoments(Diagonal(engine, 1 / self.prior_precisions()), gap)
        cost_p = vector.cost_p(Grid(self.runner), belief, engine.xp.zeros((1, 1)), prior)[0, :]
        cost = cost_p + vector.cost_q(engine, belief)
        result: Array = cost + self.slope_precision.divergence_from(engine, self.slope_prior)
        return result

    def newton(self, curvatures: Array, pulls: Array) -> Callable[[float], "Coefficients"]:
        """A step of any length toward the precision prior + Σ c·xxᵀ, and the mean where Σ pull·x balances.

        The sums are taken where the present precision is the identity, which is as safe as QR and faster.
        """
        engine, xp, precision = self.engine, self.engine.xp, self.precision

        def of_block(rows: Array, curvature: Array, pull: Array) -> Results:
            whitened = precision.whiten(rows).mT
            matrix = weighted_gram(engine, whitened[None, ...], curvature[None, None, :])
            return {"matrix": matrix, "pull": whitened @ pull}

        sums = self.runner.sum(of_block, [self.design.mT, curvatures[0, :], pulls[0, :]], self.design.shape[0])
        prior = self.prior_precisions()
        target = sums["matrix"] + engine.gram(precision.inverse_root() * xp.sqrt(prior)[:, None, :])
        gradient = sums["pull"] - precision.whiten(prior * self.mean)
        step = precision.inverse.colour(Dense(engine, target).solve(gradient))

        def moved(length: float) -> Coefficients:
            change = engine.cholesky(length * target + (1 - length) * xp.eye(1 + self.slopes))
            return Coefficients(self.runner, self.design, self.mean + length * step, precision.colour_columns(change))

        return moved

    def extrapolated(self, earlier: "Coefficients", length: float) -> "Coefficients":
        """Go on by `length` times the change since `earlier`, with the factor's pivots in logs."""
        engine, now, then = self.engine, self.precision.root(), earlier.precision.root()
        growth = (engine.diagonal(now) / engine.diagonal(then))[:, None, :]
        lower = (now + length * (now - then * growth)) * growth**length
        return Coefficients(self.runner, self.design, self.mean + length * (self.mean - earlier.mean), lower)

    def in_units(self, scaling: Scaling, factor: Array | float, offset: Array) -> Gaussian:
        """For the columns as they were sent, with the linear predictor times `factor` plus `offset`."""
        engine, xp = self.engine, self.engine.xp
        first = xp.arange(1 + self.slopes) == 0
        gains = xp.concat([xp.ones(1), 1 / scaling.scale])
        shifts = xp.concat([xp.ones(1), -scaling.centre / scaling.scale])
        transform = factor * xp.where(first[:, None], shifts, diagonal_matrix(engine, gains[None, :]))
        mean = engine.matmul(transform, self.mean[:, :, None])[:, :, 0] + xp.where(first, offset, 0.0)
        return Gaussian(mean, Spanned(engine, engine.matmul(transform, self.precision.inverse.root())))
