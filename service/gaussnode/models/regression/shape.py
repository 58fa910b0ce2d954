"""The shape of the noise: a few Gaussians with a mean of 0 in all, which may be skewed or heavy-tailed."""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from gaussnode.batching.blocks import Runner
from gaussnode.beliefs.tails import normal_tail
from gaussnode.engines.arrays import all_true
from gaussnode.engines.protocol import Array, Engine
from gaussnode.models.regression.noise import softened
from gaussnode.nodes import scalar

# Standardised residuals are counted in bins that are evenly spaced once `softened`, and reach 1e5.
BIN_WIDTH, HALF_BINS = 0.04, 600
BINS = 2 * np.sinh(0.5 * BIN_WIDTH * np.arange(-HALF_BINS, HALF_BINS + 1))
# The fit has this many more rows that are Gaussian, so that a few real ones cannot make a strange shape.
PRIOR_ROWS = 10.0
EM_STEPS = 25
COMPONENTS, BANDWIDTH = 3, 0.4
# A new row is farther out than all N before it with a chance of 1/(N + 1). That share goes to Gaussians that are so
# many times as wide as the rest, with weights that fall as the fourth power, like the tails of a Student t.
WIDENINGS = 2 * 6.0 ** np.arange(4)
MOST_STEPS = 100


class Shape(NamedTuple):
    """(K) each. The variances are in units of the squared scale of the noise."""

    weights: Array
    means: Array
    variances: Array


def histogram(runner: Runner, values: Array, counts: Array) -> Array:
    """The count in each of `BINS`, on the host."""
    engine, xp = runner.device, runner.device.xp
    places = xp.clip(engine.fuse(softened)(values) * (1 / BIN_WIDTH) + (HALF_BINS + 0.5), 0.0, 2.0 * HALF_BINS)
    return runner.to_host(engine.sum_by_index(xp.astype(places, xp.int64), counts, len(BINS)))


def fit_shape(counts: Array) -> Shape:
    """By EM on a histogram, from components that share out its rows by rank."""
    total = counts.sum()
    spread = float(counts @ np.minimum(np.abs(BINS), 10)) / total * math.sqrt(math.pi / 2) + BIN_WIDTH
    prior = np.exp(-0.5 * (BINS / spread) ** 2) * np.hypot(BINS, 2)
    counts = counts + PRIOR_ROWS / prior.sum() * prior
    kept = counts > 1e-4
    points, counts = BINS[kept], counts[kept]
    powers = np.stack([np.ones(len(points)), points, points**2])
    ranks = (counts.cumsum() - 0.5 * counts) / counts.sum()
    shares = np.exp(-2 * (ranks * (COMPONENTS - 1) - np.arange(COMPONENTS)[:, None]) ** 2)
    # A kernel's bandwidth shrinks as N^(−1/5), and no component may be narrower than it.
    least = (BANDWIDTH * spread * total**-0.2) ** 2
    for _ in range(EM_STEPS):
        sizes, first, second = powers @ (shares * (counts / shares.sum(axis=0))).T + 1e-100
        means = first / sizes
        variances = np.maximum(second / sizes - means * means, least)
        logs = np.log(sizes / np.sqrt(variances))[:, None] - (points - means[:, None]) ** 2 / (2 * variances)[:, None]
        shares = np.exp(logs - logs.max(axis=0))
    weights = sizes / sizes.sum()
    means = means - weights @ means
    wide, rare = WIDENINGS**2 * (weights @ (variances + means**2)), WIDENINGS**-4 / (WIDENINGS**-4).sum()
    return Shape(np.append(weights * total, rare) / (total + 1), np.append(means, 0 * rare), np.append(variances, wide))


def log_density(engine: Engine, shape: Shape, residuals: Array, blur: Array) -> Array:
    """Of standardised `residuals` (N), where a Gaussian of variance `blur` (N or 1) is added to the noise."""
    xp, variances = engine.xp, shape.variances[:, None] + blur
    costs = scalar.cost_p(xp, (residuals - shape.means[:, None]) ** 2 / variances, -xp.log(variances))
    return log_sum(engine, xp.log(shape.weights)[:, None] - costs)


def log_sum(engine: Engine, logs: Array) -> Array:
    xp = engine.xp
    highest = xp.maximum(xp.max(logs, axis=0), -1e308)
    return highest + xp.log(xp.sum(xp.exp(logs - highest), axis=0))


def central_interval(shape: Shape, tail: float) -> tuple[float, float]:
    """With `tail` beyond each end, for a shape on the host. Plain floats are ten times as fast as arrays here."""
    parts = list(zip(shape.weights.tolist(), shape.means.tolist(), np.sqrt(2 * shape.variances).tolist(), strict=True))

    def end(sign: int) -> float:
        def excess(at: float) -> float:
            return 0.5 * sum([weight * math.erfc((at - sign * mean) / size) for weight, mean, size in parts]) - tail

        reach, least = max(abs(mean) + 10 * size for _, mean, size in parts), min(size for *_, size in parts)
        found = optimize.brentq(
            lambda at: excess(least * math.sinh(at)), -math.asinh(reach / least), math.asinh(reach / least)
        )
        return sign * least * math.sinh(found)

    return end(-1), end(1)


def lower_quantile(runner: Runner, shape: Shape, tail: float, blur: Array) -> Array:
    """For each `blur` (N), by Newton's method inside a bracket. The components' own quantiles are the first one."""
    engine, xp, means = runner.device, runner.device.xp, shape.means[:, None]
    sds = xp.sqrt(shape.variances[:, None] + blur)
    own = means + float(special.ndtri(tail)) * sds
    low, high, at = xp.min(own, axis=0), xp.max(own, axis=0), shape.weights @ own
    for _ in range(MOST_STEPS):
        t = (at - means) / sds
        beyond = engine.fuse(normal_tail)(xp.abs(t))[0]
        below = shape.weights @ xp.where(t < 0, beyond, 1 - beyond)
        density = shape.weights @ (xp.exp(-0.5 * t * t) / sds) / math.sqrt(2 * math.pi)
        low, high = xp.where(below < tail, at, low), xp.where(below < tail, high, at)
        excess = xp.log(below / tail)
        settled, moved = xp.abs(excess) < 1e-6, at - excess * below / density
        at = xp.where(settled | ((moved > low) & (moved < high)), moved, 0.5 * (low + high))
        if all_true(engine, settled):
            break
    return at
