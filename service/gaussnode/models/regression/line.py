"""The mean of a regression: weighted ridge regression, with the ridge that has the most evidence (MacKay, 1992)."""

from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.engines.protocol import Array, Namespace, fusable
from gaussnode.models.regression.rows import Linear, Moments, moments, triangularised

# The ridges that are tried, on the correlations. The least is just above their rounding.
RIDGES = np.geomspace(1e-13, 1e3, 75)
# Where a line could pass through every row, it may use only this share of their degrees of freedom.
MOST_USED = 0.75
# A row of leverage 1 has no leave-one-out residual of its own.
MOST_LEVERAGE = 0.99


class Ridge(NamedTuple):
    """A weighted fit. `line` has the covariance that it would have if each weight were its row's precision."""

    line: Linear
    sums: Moments
    penalties: Array
    """What the ridge adds to the diagonal of the scatter."""
    dispersion: float
    """The factor by which the weights overstate the precisions."""
    seen: Array
    """For each column of the line's root, whether the rows vary along it by more than rounding."""

    def slope_variances(self) -> Array:
        """Under the prior."""
        return self.dispersion / self.penalties


def ridge(sums: Moments, count: float) -> Ridge:
    """From the weighted moments of (x, y), over `count` rows."""
    total, mean, scatter = sums
    squares = scatter.diagonal()[:-1]
    # A column that does not vary among these rows leaves only rounding in its scatter.
    scales = np.sqrt(np.where(squares > 1e-13 * total * mean[:-1] ** 2 + 1e-200 * total, squares, total))
    strengths, axes = np.linalg.eigh(scatter[:-1, :-1] / scales / scales[:, None])
    strengths, axes = np.maximum(strengths, 0.0), axes / scales[:, None]
    pulls, spread = scatter[-1, :-1] @ axes, max(float(scatter[-1, -1]), 1e-30 * total)
    # The prior lets each slope explain at least as much as chance would, so that none is held to be exactly 0.
    ridges = RIDGES[: np.searchsorted(RIDGES, len(scales) * 1.001)]
    damped = strengths + ridges[:, None]
    unexplained = np.maximum(spread - (1 / damped) @ (pulls * pulls), 1e-15 * spread)
    costs = (count - 1) * np.log(unexplained) + np.log(damped / ridges[:, None]).sum(axis=1)
    # Where no column varies, all ridges fit alike, and the greatest is wanted.
    costs -= 1e-9 * np.log(ridges)
    used = (strengths / damped).sum(axis=1)
    best = np.argmin(np.where((used[0] < count - 1.5) | (used < MOST_USED * (count - 1)), costs, np.inf))
    slopes, root = axes @ (pulls / damped[best]), axes / np.sqrt(damped[best])
    line = Linear(mean[:-1], float(mean[-1]), 1 / total, slopes, root)
    return Ridge(
        line, sums, ridges[best] * scales**2, float(unexplained[best]) / (count - 1), strengths > 10 * RIDGES[0]
    )


@fusable
def left_out(
    xp: Namespace, residual: Array, variance: Array, weight: Array, count: Array, expected: Array
) -> tuple[Array, Array]:
    """A row's residual had it been left out, and its squared pull for `sandwich`.

    Each of its `count` copies had this `weight` in a `Ridge`, whose line has this `variance` there.
    """
    error = residual / (1 - xp.minimum(weight * xp.minimum(count, 1.0) * variance, MOST_LEVERAGE))
    # One residual says little of its row's variance, so it is averaged with the one that the noise model expects.
    return error, 0.5 * weight * weight * count * (error * residual + expected)


def sandwich(runner: Runner, fit: Ridge, line: Linear, x: Array, squared_pulls: Array, stretch: float) -> Linear:
    """`line` with the covariance A⁻¹BA⁻¹ (White, 1980), which holds whether or not the weights are the precisions.

    A is the weighted scatter and B the sum of (weight·residual)²·xxᵀ, each with the prior's part. The pulls are
    taken `stretch` times as large.
    """
    total, mean, scatter = moments(runner, x, squared_pulls)
    total, scatter = stretch**2 * total, stretch**2 * scatter
    root, offset = fit.line.root, mean - fit.line.centre
    middle = (root * fit.seen).T @ (scatter + total * offset[:, None] * offset) @ (root * fit.seen)
    middle += (root.T * (fit.dispersion * fit.penalties)) @ root
    strengths, axes = np.linalg.eigh(middle)
    spread = np.sqrt(np.maximum(strengths, 1e-14 * strengths[-1]))
    level_variance = total / fit.sums.total**2
    return line._replace(level_variance=level_variance, root=triangularised(runner, root @ (axes * spread)))
