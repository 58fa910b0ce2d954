"""The components of a mixture: Normal-Wishart beliefs and Dirichlet weights (Bishop, PRML, 10.2)."""

import math
from typing import NamedTuple

from gaussnode.batching.blocks import Runner
from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.covariance.diagonal import Diagonal
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.lazy import once
from gaussnode.beliefs.precision import PrecisionMoments, Wishart
from gaussnode.beliefs.scalar import ratio_excess
from gaussnode.beliefs.summary import Summary, merge
from gaussnode.engines.linear import diagonal_matrix
from gaussnode.engines.protocol import Array, Engine
from gaussnode.nodes import vector
from gaussnode.nodes.grid import Grid

DEFAULT_CONCENTRATION = 1e-3
# The most that the prior mean may weigh. It is learned below this, or it would widen a tight, distant cluster.
DEFAULT_MEAN_WEIGHT = 0.01
# The mean squared coordinate, in sds, beyond which a component is an outlier.
REMOTE = 100.0


class Prior(NamedTuple):
    """Λ ~ Wishart and μ ~ N(`mean`, (`mean_weight`·Λ)⁻¹), each with a batch of one."""

    concentration: float
    mean: Array
    mean_weight: Array
    wishart: Wishart
    is_default: bool = False


def diagonal_prior(engine: Engine, mean_weight: Array, inverse_scale: Array) -> Prior:
    xp, dimension = engine.xp, inverse_scale.shape[-1]
    lower, matrix = (diagonal_matrix(engine, entries) for entries in (xp.sqrt(inverse_scale), inverse_scale))
    wishart = Wishart(xp.full(1, dimension + 2.0), Dense(engine, matrix, lower))
    return Prior(DEFAULT_CONCENTRATION, xp.zeros((1, dimension)), mean_weight, wishart, is_default=True)


class Components:
    """The posteriors of K components, given a `summary` of each one's share of the rows.

    Each row is a belief with the variance `point_variance` (D), which stops a component closing on one value.
    """

    def __init__(self, engine: Engine, prior: Prior, summary: Summary, point_variance: Array) -> None:
        self.engine, self.prior, self.counts, self.point_variance = engine, prior, summary.total, point_variance
        of_points = diagonal_matrix(engine, summary.total[:, None] * point_variance)
        # The default prior weighs less for an outlier, which it would otherwise stretch toward the origin.
        remoteness = engine.dot(summary.mean, summary.mean) / (REMOTE * summary.mean.shape[1])
        self.prior_share = 1 / engine.xp.maximum(remoteness, 1.0) if prior.is_default else engine.xp.ones(1)
        self.prior_weight = prior.mean_weight * self.prior_share
        before = Summary(self.prior_weight, prior.mean, prior.wishart.inverse_scale.matrix())
        of_rows = summary._replace(scatter=summary.scatter + of_points)
        self.mean_weight, self.mean, matrix = merge(engine, before, of_rows)
        self.wishart = Wishart(prior.wishart.dof + summary.total, Dense(engine, matrix))
        self.concentration = prior.concentration + summary.total

    @once
    def moments(self) -> PrecisionMoments:
        return self.wishart.moments()

    @property
    def gaussians(self) -> Gaussian:
        return Gaussian(self.mean, self.moments().noise)

    @once
    def distance_from_prior(self) -> Array:
        return self.moments().noise.distance_squared(self.mean - self.prior.mean)

    def log_weights(self, total_concentration: float) -> Array:
        """⟨ln π⟩."""
        digamma = self.engine.special.digamma
        return digamma(self.concentration) - digamma(self.engine.xp.full(1, total_concentration))

    def cost_at_mean(self, runner: Runner) -> Array:
        """cost_p of a row at its component's mean. That mean's covariance is (βΛ)⁻¹, which adds D/2β."""
        row = Gaussian(self.mean, Diagonal(self.engine, self.point_variance[None, :]))
        cost_p = vector.cost_p(Grid(runner), row, self.mean, self.moments())[:, 0]
        result: Array = cost_p + 0.5 * self.mean.shape[1] / self.mean_weight
        return result

    def divergence(self, size: int, total_concentration: float) -> Array:
        """KL from the prior, for a Dirichlet over `size` components. Those that are not here are at the prior."""
        engine, prior = self.engine, self.prior
        spread = self.mean.shape[1] * engine.fuse(ratio_excess)(self.prior_weight, self.mean_weight)
        means = 0.5 * (spread + self.prior_weight * self.distance_from_prior())
        weights = self.counts * self.log_weights(total_concentration) - self._log_weight_evidence()
        total: Array = engine.xp.sum(self.wishart.divergence_from(prior.wishart) + means + weights)
        return total + (math.lgamma(total_concentration) - math.lgamma(size * prior.concentration))

    def _log_weight_evidence(self) -> Array:
        return self.engine.special.gammaln(self.concentration) - math.lgamma(self.prior.concentration)

    def log_evidence(self) -> Array:
        """Of each component's rows, less the terms that are the same however the rows are grouped."""
        engine, xp, dimension = self.engine, self.engine.xp, self.mean.shape[1]

        def log_normaliser(wishart: Wishart, mean_weight: Array) -> Array:
            shapes = 0.5 * (wishart.dof[:, None] - xp.arange(dimension, dtype=xp.float64))
            gammas = xp.sum(engine.special.gammaln(shapes), axis=-1)
            scale = wishart.dof * wishart.inverse_scale.half_log_det()
            result: Array = gammas - scale - 0.5 * dimension * xp.log(mean_weight)
            return result

        before = log_normaliser(self.prior.wishart, self.prior_weight)
        result: Array = log_normaliser(self.wishart, self.mean_weight) - before + self._log_weight_evidence()
        return result

    def learned_prior(self) -> Prior:
        """The diagonal prior that these posteriors diverge least from."""
        xp, (count, dimension) = self.engine.xp, self.mean.shape
        precisions = xp.sum(self.moments().noise.inverse.diagonal(), axis=0, keepdims=True)
        offsets = xp.sum(self.prior_share * (dimension / self.mean_weight + self.distance_from_prior()), keepdims=True)
        mean_weight = xp.minimum(count * dimension / offsets, DEFAULT_MEAN_WEIGHT)
        return diagonal_prior(self.engine, mean_weight, count * self.prior.wishart.dof / precisions)
