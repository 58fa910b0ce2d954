"""The level of the noise: a log-precision that is linear in features of the row, with a Gaussian on its weights."""

from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.beliefs.scalar import divergence
from gaussnode.engines.protocol import Array, Namespace, fusable
from gaussnode.models.regression.rows import Linear, lower_root, moments

# The prior variance of an intercept, in standardised units.
INTERCEPT_VARIANCE = 100.0
# The prior variances that the slopes may share. With the least, the noise changes by a few percent over a column.
SLOPE_VARIANCES = np.geomspace(3e-3, 30, 21)


@fusable
def softened(xp: Namespace, x: Array) -> Array:
    """asinh x: x itself within a column's width, and its logarithm in a long tail."""
    size = xp.log(xp.abs(x) + xp.sqrt(x * x + 1))
    return xp.where(x < 0, 0.0 - size, size)


@fusable
def log_room(xp: Namespace, distance: Array, variance: Array) -> Array:
    """ln of the mean's `distance` from an end of y's range, blurred by its `variance`.

    The noise of counts, shares and amounts is a power of that distance.
    """
    room = xp.maximum(distance, 0.0)
    return 0.5 * xp.log(room * room + variance)


class NoiseWeights(NamedTuple):
    """The belief, and the prior variance of each slope. Its level is at the features' average."""

    belief: Linear
    prior_variance: float

    def divergence(self) -> float:
        return divergence_of(self.belief, np.full(len(self.belief.slopes), self.prior_variance))

    def towards(self, target: "NoiseWeights", length: float) -> "NoiseWeights":
        """Part of the way, along which the cost falls at first."""
        own, other = self.belief, target.belief
        level = own.level + own.slopes @ (other.centre - own.centre)
        slopes = own.slopes + length * (other.slopes - own.slopes)
        return target._replace(belief=other._replace(level=level + length * (other.level - level), slopes=slopes))


def divergence_of(belief: Linear, prior_variances: Array) -> float:
    """KL from the prior. With a triangular root it is a sum over scalars, plus the root's other entries."""
    pivots = np.append(belief.root.diagonal() ** 2, belief.level_variance)
    shifts, priors = np.append(belief.slopes, belief.level), np.append(prior_variances, INTERCEPT_VARIANCE)
    others = ((belief.root**2).sum(axis=1) - pivots[:-1]) @ (1 / prior_variances)
    return float(divergence(np, shifts, pivots, priors).sum() + 0.5 * others)


def newton(
    runner: Runner, now: NoiseWeights, features: Array, curvatures: Array, counts: Array, slack: float
) -> NoiseWeights:
    """The minimum of the cost's quadratic approximation, under the prior variance that makes it least.

    Each row's cost has the slope `curvature` − count/2 in its log-precision. Its true curvature is only `slack` times
    `curvature` on average, so the mean takes a longer step than the covariance would suggest.
    """
    total, centre, scatter = moments(runner, features, curvatures)
    pulls = 0.5 * counts - curvatures
    pull, gradient = float(runner.device.xp.sum(pulls)), runner.to_host(pulls @ features)
    strengths, axes = np.linalg.eigh(scatter)
    strengths, belief = np.maximum(strengths, 0.0), now.belief
    natural = (gradient - pull * centre) @ axes + slack * strengths * (belief.slopes @ axes)
    precisions = 1 / SLOPE_VARIANCES[:, None]
    costs = np.log1p(strengths / precisions) - natural**2 / (slack * strengths + precisions)
    best = np.argmin(costs.sum(axis=1))
    slopes = axes @ (natural / (slack * strengths + precisions[best]))
    level = belief.level + belief.slopes @ (centre - belief.centre)
    level += (pull - level / INTERCEPT_VARIANCE) / (slack * total + 1 / INTERCEPT_VARIANCE)
    root = lower_root(axes / np.sqrt(strengths + precisions[best]))
    return NoiseWeights(
        Linear(centre, level, 1 / (total + 1 / INTERCEPT_VARIANCE), slopes, root), SLOPE_VARIANCES[best]
    )
