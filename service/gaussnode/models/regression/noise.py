"""The level of the noise: a log-precision that is linear in features of the row, with a Gaussian on its weights."""

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.engines.protocol import Array, Namespace, fusable
from gaussnode.models.regression.rows import INTERCEPT_VARIANCE, Linear, divergence_of, moments, triangularised

# The prior variances that the slopes may share. With the least, the noise changes by a few percent over a column.
SLOPE_VARIANCES = np.geomspace(3e-3, 30, 21)


@fusable
def softened(xp: Namespace, x: Array) -> Array:
    """2·asinh(x/2): nearly x itself over the bulk of a standardised column, and its logarithm in a long tail."""
    size = 2 * xp.log(0.5 * xp.abs(x) + xp.sqrt(0.25 * x * x + 1))
    return xp.where(x < 0, 0.0 - size, size)


@fusable
def log_room(xp: Namespace, distance: Array, variance: Array) -> Array:
    """ln of the mean's `distance` from an end of y's range, blurred by its `variance`.

    The noise of counts, shares and amounts is a power of that distance.
    """
    room = xp.maximum(distance, 0.0)
    return 0.5 * xp.log(room * room + variance)


def divergence(runner: Runner, belief: Linear) -> float:
    """Under the prior variance that makes it least."""
    size = len(belief.slopes)
    variance = (belief.slopes @ belief.slopes + np.vdot(belief.root, belief.root)) / size
    return divergence_of(runner, belief, np.full(size, max(variance, SLOPE_VARIANCES[0])))


def newton(
    runner: Runner, belief: Linear, features: Array, curvatures: Array, pulls: Array, slack: float = 1.0
) -> tuple[Linear, float]:
    """The minimum of a quadratic cost, under the prior variance that makes it least, and what the mean's step gains.

    Each row's cost has the slope −`pull` in its log-precision. Its `curvature` sets the covariance. With heavy tails
    the true one is only `slack` times that on average, so the mean takes a longer step.
    """
    total, centre, scatter = moments(runner, features, curvatures)
    pull, gradient = float(runner.device.xp.sum(pulls)), runner.to_host(pulls @ features)
    strengths, axes = np.linalg.eigh(scatter)
    strengths, now = np.maximum(strengths, 0.0), belief.slopes @ axes
    natural = (gradient - pull * centre) @ axes + slack * strengths * now
    precisions = 1 / SLOPE_VARIANCES[:, None]
    stiffness = slack * strengths + precisions
    best = (np.log1p(strengths / precisions) - natural**2 / stiffness).sum(axis=1).argmin()
    slopes, level = natural / stiffness[best], belief.at(centre)
    step = (pull - level / INTERCEPT_VARIANCE) / (slack * total + 1 / INTERCEPT_VARIANCE)
    gain = 0.5 * float(slack * total * step**2 + stiffness[best] @ (slopes - now) ** 2)
    root = triangularised(runner, axes / np.sqrt(strengths + precisions[best]))
    return Linear(centre, level + step, 1 / (total + 1 / INTERCEPT_VARIANCE), axes @ slopes, root), gain
