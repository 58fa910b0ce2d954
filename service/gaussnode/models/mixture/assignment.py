"""One pass over a mixture's rows: their responsibilities, and the summary of each component's share.

With few columns, both halves are one matrix product against the features (1, x, xxᵀ). That form cancels for a
tight component far from the origin, so such components take centred differences instead.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.items import take_items
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.summary import Summary, recentred
from gaussnode.engines.protocol import Array, Device, Namespace, fusable

# The expanded form loses about 2⁻⁵² of this, so it keeps nine digits of a squared distance.
FARTHEST_EXPANDED = 1e6
# Features are worth it up to this many times the width of a block of centred differences.
FEATURES_PAY = 3
SUMMED = ("evidence", "features", "total", "first", "second")


@fusable
def share_from_log(xp: Namespace, log_share: Array) -> Array:
    """exp, but 0 where products with it would reach the slow subnormal numbers."""
    return xp.where(log_share < -300.0, 0.0, xp.exp(xp.maximum(log_share, -300.0)))


class Assignment(NamedTuple):
    """The `summary` (K) of each component's share, Σ w·logsumexp of the rows, and the background's rows (N)."""

    summary: Summary
    evidence: Array
    outlier: Array


def shared_out(engine: Device, logs: Array, background: Array, weights: Array | None) -> tuple[Array, Results]:
    """The weighted responsibilities (K, N), and the rows' `evidence` and `outlier`. It overwrites the log-odds."""
    xp, highest = engine.xp, engine.xp.maximum(engine.xp.max(logs, axis=0), background)
    logs -= highest
    responsibilities, left_over = (engine.fuse(share_from_log)(each) for each in (logs, background - highest))
    claimed = xp.sum(responsibilities, axis=0)
    totals = claimed + left_over
    responsibilities *= (1.0 if weights is None else weights) / totals
    evidence = highest + xp.log(totals)
    total = xp.sum(evidence if weights is None else weights * evidence)
    return responsibilities, {"evidence": total, "outlier": left_over > claimed}


def assign(
    runner: Runner, columns: Array, weights: Array | None, gaussians: Gaussian, offsets: Array, background: Array
) -> Assignment:
    """Of complete rows, as `columns` (D, N). The log-odds are `offsets` − d²/2 for each component, and `background`."""
    engine, xp, count = runner.device, runner.device.xp, gaussians.mean.shape[0]
    parts, order = _parts(runner, gaussians, offsets)

    def of_block(rows: Array, shares: Array | None, rival: Array) -> Results:
        prepared = [part.prepare(rows.mT) for part in parts]
        odds = [part.log_odds(each) for part, each in zip(parts, prepared, strict=True)]
        responsibilities, sums = shared_out(engine, odds[0] if len(odds) == 1 else xp.concat(odds), rival, shares)
        start = 0
        for part, each in zip(parts, prepared, strict=True):
            sums |= part.sums(each, responsibilities[start : (start := start + part.count), :])
        return sums

    width = max(count, *(part.width for part in parts))
    sums = runner.map(of_block, [columns.mT, weights, background], width, SUMMED)
    summary, *others = [part.summary(sums) for part in parts]
    if order is not None:
        summary = take_items(engine, Summary(*map(xp.concat, zip(summary, *others, strict=True))), order)
    return Assignment(summary, sums["evidence"], sums["outlier"])


def _parts(runner: Runner, gaussians: Gaussian, offsets: Array) -> tuple[list["_Expanded | _Centred"], Array | None]:
    """The components by their form, and the order that puts them back if there are both."""
    engine, xp, dimension = runner.device, runner.device.xp, gaussians.mean.shape[1]
    size = xp.abs(gaussians.mean) + xp.sqrt(gaussians.covariance.diagonal())
    reach = engine.dot(size, xp.sqrt(gaussians.precision.diagonal())) ** 2
    near = runner.to_host(reach < FARTHEST_EXPANDED)
    near &= (dimension + 1) * (dimension + 2) <= 2 * FEATURES_PAY * engine.points_width(int(near.sum()), dimension)
    if near.all() or not near.any():
        return [(_Expanded if near[0] else _Centred)(engine, gaussians, offsets)], None
    items = engine.upload([np.flatnonzero(near), np.flatnonzero(~near)])
    first, second = ((take_items(engine, gaussians, each), xp.take(offsets, each)) for each in items)
    return [_Expanded(engine, *first), _Centred(engine, *second)], xp.argsort(xp.concat(items))


@lru_cache(maxsize=8)
def _folding(dimension: int) -> list[Array]:
    """Where the products lie in a flat matrix, which product each of its cells is, and their share of −xᵀΛx/2."""
    rows, others = np.tril_indices(dimension)
    unfolded = np.empty((dimension, dimension), np.int64)
    unfolded[rows, others] = unfolded[others, rows] = np.arange(len(rows))
    return [rows * dimension + others, unfolded.reshape(-1), np.where(rows == others, -0.5, -1.0)]


class _Expanded:
    def __init__(self, engine: Device, gaussians: Gaussian, offsets: Array) -> None:
        xp = engine.xp
        self.engine, (self.count, self.dimension) = engine, gaussians.mean.shape
        cells, self.unfolded, halves = engine.upload(_folding(self.dimension))
        precision = gaussians.precision.matrix()
        quadratic = halves * xp.take(xp.reshape(precision, (self.count, -1)), cells, axis=1)
        linear = engine.dot(precision, gaussians.mean[:, None, :])
        constant = offsets - 0.5 * engine.dot(linear, gaussians.mean)
        self.coefficients = xp.concat([constant[:, None], linear, quadratic], axis=1)
        self.width = self.coefficients.shape[1]

    def prepare(self, columns: Array) -> Array:
        return self.engine.quadratic_features(columns)

    def log_odds(self, features: Array) -> Array:
        return self.coefficients @ features

    def sums(self, features: Array, responsibilities: Array) -> Results:
        return {"features": responsibilities @ features.mT}

    def summary(self, sums: Results) -> Summary:
        xp, dimension, moments = self.engine.xp, self.dimension, sums["features"]
        second = xp.reshape(xp.take(moments[:, 1 + dimension :], self.unfolded, axis=1), (-1, dimension, dimension))
        return recentred(self.engine, moments[:, 0], xp.zeros((1, dimension)), moments[:, 1 : 1 + dimension], second)


class _Centred:
    def __init__(self, engine: Device, gaussians: Gaussian, offsets: Array) -> None:
        self.engine, self.gaussians, self.offsets = engine, gaussians, offsets
        self.count, dimension = gaussians.mean.shape
        self.width = engine.points_width(self.count, dimension)

    def prepare(self, columns: Array) -> Array:
        return columns.mT

    def log_odds(self, rows: Array) -> Array:
        distances = self.gaussians.covariance.distance_between(rows[:, None, :], self.gaussians.mean)
        return self.offsets[:, None] - 0.5 * distances.mT

    def sums(self, rows: Array, responsibilities: Array) -> Results:
        return self.engine.centred_sums(rows[None, ...], self.gaussians.mean, responsibilities, True)._asdict()

    def summary(self, sums: Results) -> Summary:
        return recentred(self.engine, sums["total"], self.gaussians.mean, sums["first"], sums["second"])
