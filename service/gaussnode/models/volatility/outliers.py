"""Outliers, such as a sensor's glitches: a small share of the points come from a very broad density.

A Student t alone explains them only by making every other point heavy-tailed too, which flattens the path.
"""

import numpy as np

from gaussnode.engines.protocol import Array

# In sds of the series.
OUTLIER_SCALE = 20.0
# The share has a Beta(1, this) prior.
RARITY = 100.0
FIRST_SHARE, LEAST_SHARE = 1e-3, 1e-12


def mixed(inlier_costs: Array, y: Array, share: Array) -> tuple[Array, Array]:
    """Each point's cost (B, T) with the best belief about which it is, and the chance that it is no outlier."""
    # The outliers' density is 1/(2(s + |y|)(1 + ln(1 + |y|/s))²): nearly flat in ln|y|, so no size is too large for it.
    size = np.log1p(np.abs(y) / OUTLIER_SCALE)
    outlier_costs = size + 2 * np.log1p(size) + np.log(2 * OUTLIER_SCALE / share)[:, None]
    inlier_costs = inlier_costs - np.log1p(-share)[:, None]
    advantage = outlier_costs - inlier_costs
    odds = np.exp(-np.minimum(np.abs(advantage), 300.0))
    return np.minimum(inlier_costs, outlier_costs) - np.log1p(odds), np.where(advantage > 0, 1.0, odds) / (1 + odds)


def prior_cost(share: Array) -> Array:
    """Less its value at a share of 0, so that a series with no outliers pays nothing."""
    return -(RARITY - 1) * np.log1p(-share)


def best_share(outliers: Array, count: Array) -> Array:
    return np.maximum(outliers / (count + RARITY - 1), LEAST_SHARE)
