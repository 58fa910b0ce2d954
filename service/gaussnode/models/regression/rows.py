"""Moments of rows, and beliefs about linear functions of them. Rows go in blocks; small matrices stay on the host."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gaussnode.batching.blocks import Results, Runner
from gaussnode.beliefs.scalar import ratio_excess
from gaussnode.engines.protocol import Array
from gaussnode.errors import refusal
from gaussnode.models.host import host_of

# The prior variance of a level, in standardised units.
INTERCEPT_VARIANCE = 100.0
# The share of a sum that its rounding may reach.
ROUNDING = 1e-14


class Moments(NamedTuple):
    total: float
    mean: Array
    scatter: Array

    def plus(self, other: "Moments", weight: float) -> "Moments":
        """With the rows of the `other`, each times `weight`."""
        total, offset = self.total + weight * other.total, other.mean - self.mean
        share = weight * other.total / total
        scatter = self.scatter + weight * other.scatter + (self.total * share) * offset[:, None] * offset
        return Moments(total, self.mean + share * offset, scatter)


def moments(runner: Runner, rows: Array, weights: Array) -> Moments:
    """Of weighted rows (N, D) that lie about the origin. A weight of 0 removes any row."""
    engine, size = runner.device, rows.shape[1]
    origin = engine.xp.zeros((1, size))

    def of_block(block: Array, shares: Array) -> Results:
        return engine.centred_sums(block[None, ...], origin, shares[None, :], True)._asdict()

    sums = _over_rows(runner, of_block, rows, weights, summed=True)
    total, first, second = (each[0] for each in engine.download(list(sums.values())))
    mean = first / total if total > 0 else first
    if not np.isfinite(second).all():
        reason = (
            "The data or its weights span too many orders of magnitude to be squared. Send logarithms of such columns."
        )
        raise refusal("out_of_range", reason, "/x")
    # The subtraction cancels if a few rows far from the origin have nearly all the weight.
    return Moments(float(total), mean, second - first[:, None] * mean + np.diag(ROUNDING * first * mean))


class Linear(NamedTuple):
    """A Gaussian belief about f(x) = level + slopes·(x − centre), on the host.

    The level is independent of the slopes, whose covariance is root·rootᵀ.
    """

    centre: Array
    level: float
    level_variance: float
    slopes: Array
    root: Array

    def at(self, point: Array) -> float:
        return float(self.level + self.slopes @ (point - self.centre))

    def values(self, runner: Runner, rows: Array) -> Array:
        result: Array = rows @ runner.to_device(self.slopes)
        result += self.at(0 * self.centre)
        return result

    def variances(self, runner: Runner, rows: Array) -> Array:
        """The root must be lower triangular."""
        engine = runner.device
        upper, centre = engine.upload([self.root.T[None, ...], self.centre[None, :]])
        norms = engine.squared_norms(upper, "upper")
        return _over_rows(runner, lambda block: {"": norms(centre, block)[:, 0] + float(self.level_variance)}, rows)[""]

    def towards(self, other: "Linear", length: float) -> "Linear":
        pairs: Iterator[tuple[Any, Any]] = zip(self, other, strict=True)
        return Linear(*(own + length * (new - own) for own, new in pairs))

    def joint(self) -> tuple[Array, Array]:
        """The mean of (intercept, slopes), and a square root of their covariance."""
        span = np.zeros((len(self.slopes) + 1, self.root.shape[1] + 1))
        span[0, 1:], span[1:, 1:] = -self.centre @ self.root, self.root
        span[0, 0] = max(self.level_variance**0.5, ROUNDING * (np.abs(self.centre) @ np.abs(self.root)).max())
        return np.append(self.level - self.slopes @ self.centre, self.slopes), span


def divergence_of(runner: Runner, belief: Linear, prior_variances: Array) -> float:
    """KL from the prior. With a triangular root it is a sum over scalars, plus the root's other entries."""
    pivots = np.concatenate([belief.root.diagonal() ** 2, [belief.level_variance]])
    priors = np.concatenate([prior_variances, [INTERCEPT_VARIANCE]])
    others = (belief.slopes**2 + np.vecdot(belief.root, belief.root) - pivots[:-1]) @ (1 / prior_variances)
    spreads = host_of(runner.device).fuse(ratio_excess)(pivots, priors).sum()
    return 0.5 * float(spreads + others + belief.level**2 / INTERCEPT_VARIANCE)


def triangularised(runner: Runner, span: Array) -> Array:
    """The engine's `triangularise`, for one matrix on the host."""
    result: Array = host_of(runner.device).triangularise(span[None])[0]
    return result


def _over_rows(runner: Runner, formula: Callable[..., Results], *arrays: Array, summed: bool = False) -> Results:
    width = runner.device.points_width(1, arrays[0].shape[1])
    if arrays[0].shape[0] <= runner.device.rows_per_block(width):
        return formula(*arrays)
    return runner.map(formula, arrays, width, None if summed else (), arrange=False)
