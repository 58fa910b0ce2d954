"""The components of a mixture: Normal-Wishart beliefs and Dirichlet weights (Bishop, PRML, 10.2)."""

import math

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
from gaussnode.models.mixture.prior import Prior
from gaussnode.nodes import vector
from gaussnode.nodes.grid import Grid


class Components:
    """The posteriors of K components, given a `summary` of each one's share of the rows.

    Each row is a belief with the variance `point_variance` (D), which stops a component closing on one value.
    """

    def __init__(self, engine: Engine, prior: Prior, summary: Summary, point_variance: Array) -> None:
        self.engine, self.prior, self.counts, self.point_variance = engine, prior, summary.total, point_variance
        of_points = diagonal_matrix(engine, summary.total[:, None] * point_variance)
        before = Summary(prior.mean_weight, prior.mean, prior.wishart.inverse_scale.matrix())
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
        spread = self.mean.shape[1] * engine.fuse(ratio_excess)(prior.mean_weight, self.mean_weight)
        means = 0.5 * (spread + prior.mean_weight * self.moments().noise.distance_squared(self.mean - prior.mean))
        weights = self.counts * self.log_weights(total_concentration) - self._log_weight_evidence()
        total: Array = engine.xp.sum(self.wishart.divergence_from(prior.wishart) + means + weights)
        return total + (math.lgamma(total_concentration) - math.lgamma(size * prior.concentration))

    def _log_weight_evidence(self) -> Array:
        return self.engine.special.gammaln(self.concentration) - math.lgamma(self.prior.concentration)

    def log_evidence(self) -> Array:
        """Of each component's rows, but for the normaliser of the Dirichlet, which they all share."""
        engine, xp, dimension = self.engine, self.engine.xp, self.mean.shape[1]

        def log_normaliser(wishart: Wishart, mean_weight: Array) -> Array:
            shapes = 0.5 * (wishart.dof[:, None] - xp.arange(dimension, dtype=xp.float64))
            gammas = xp.sum(engine.special.gammaln(shapes), axis=-1)
            scale = wishart.dof * wishart.inverse_scale.half_log_det()
            result: Array = gammas - scale - 0.5 * dimension * xp.log(mean_weight)
            return result

        before = log_normaliser(self.prior.wishart, self.prior.mean_weight)
        rows = (
            log_normaliser(self.wishart, self.mean_weight) - before - 0.5 * dimension * math.log(math.pi) * self.counts
        )
        result: Array = rows + self._log_weight_evidence()
        return result
