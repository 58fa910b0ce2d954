"""The shape of the noise: a few Gaussians with a mean of 0 in all, which may be skewed or heavy-tailed."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from gaussnode.batching.blocks import Runner
from gaussnode.beliefs.tails import normal_tail
from gaussnode.engines.arrays import all_true
from gaussnode.engines.protocol import Array, Engine, Namespace, fusable
from gaussnode.models.regression.noise import softened
from gaussnode.nodes import scalar

# Standardised residuals are counted in bins that are evenly spaced once `softened`, and reach 1e5.
BIN_WIDTH, HALF_BINS = 0.04, 600
BINS = 2 * np.sinh(0.5 * BIN_WIDTH * np.arange(-HALF_BINS, HALF_BINS + 1))
# The fit has this many more rows from a slightly wider Gaussian, lest a few real ones make a strange or narrow shape.
# Its variance is 1.4 + 8/N times theirs, which gave real tables their coverage, since few rows often understate it.
PRIOR_ROWS, PRIOR_VARIANCE, PRIOR_DOUBT = 10.0, 1.4, 8.0
EM_STEPS = 25
# N rows get N^¼ components, within these bounds. Fewer leave a skewed shape too much of its short tail.
FEWEST_COMPONENTS, MOST_COMPONENTS = 3, 7
# No component is narrower than this many sds times N^(−1/5), a quarter of a kernel's bandwidth (Silverman, 1986).
BANDWIDTH = 0.25
# A new row is farther out than all N before it with a chance of 1/(N + 1). That share goes to Gaussians that are so
# many times as wide as the rest, with weights that fall as the fourth power, like the tails of a Student t.
WIDENINGS = 2 * 8.0 ** np.arange(5)
# Newton's method takes one more step once a tail is within this share of its target.
SETTLED, MOST_STEPS = 1e-6, 100


class Shape(NamedTuple):
    """(K) each. The variances are in units of the squared scale of the noise."""

    weights: Array
    means: Array
    variances: Array

    def sides(self) -> tuple["Shape", "Shape"]:
        """Its mirror image, and itself."""
        return self._replace(means=-self.means), self


@fusable
def bin_of(xp: Namespace, value: Array) -> Array:
    """Its whole part is the index of the nearest of `BINS`."""
    return xp.minimum(xp.maximum(softened(xp, value) * (1 / BIN_WIDTH) + (HALF_BINS + 0.5), 0.0), 2.0 * HALF_BINS)


def histogram(runner: Runner, values: Array, counts: Array) -> Array:
    """The count in each of `BINS`, on the host."""
    engine, xp = runner.device, runner.device.xp
    places = engine.fuse(bin_of)(values)
    return runner.to_host(engine.sum_by_index(xp.astype(places, xp.int64), counts, len(BINS)))


def fit_shape(runner: Runner, errors: Array, counts: Array) -> Shape:
    """Of standardised `errors` (N), on the host."""
    xp = runner.device.xp
    # A Gaussian's sd is 1.25 times its mean deviation. An exact fit has none.
    sd = 1.25 * float(counts @ xp.minimum(xp.abs(errors), 10.0)) / float(xp.sum(counts)) + 1e-6
    weights, means, variances = _mixture_of(histogram(runner, errors / sd, counts))
    return Shape(weights, sd * means, sd**2 * variances)


def _mixture_of(counts: Array) -> Shape:
    """By EM on a histogram, from components that share out its rows by rank."""
    total = max(counts.sum(), 1.0)
    prior = np.exp(-0.5 * BINS**2 / (PRIOR_VARIANCE + PRIOR_DOUBT / total)) * np.hypot(BINS, 2)
    counts = counts + PRIOR_ROWS / prior.sum() * prior
    kept = counts > 1e-4
    points, counts = BINS[kept], counts[kept]
    powers = np.stack([np.ones(len(points)), points, points**2])
    ranks = (counts.cumsum() - 0.5 * counts) / counts.sum()
    size = min(max(int(total**0.25), FEWEST_COMPONENTS), MOST_COMPONENTS)
    shares = np.exp(-2 * (ranks * (size - 1) - np.arange(size)[:, None]) ** 2)
    least = (BANDWIDTH * total**-0.2) ** 2 + BIN_WIDTH**2 / 12
    for _ in range(EM_STEPS):
        sizes, first, second = powers @ (shares * (counts / shares.sum(axis=0))).T + 1e-100
        own = first / sizes
        spreads = np.maximum(second / sizes - own * own, least)
        # The mean must be 0. The widest components give way the most, since they place it least surely.
        means = own - spreads * (first.sum() / (sizes @ spreads))
        variances = spreads + (means - own) ** 2
        logs = np.log(sizes / np.sqrt(variances))[:, None] - (points - means[:, None]) ** 2 / (2 * variances)[:, None]
        shares = np.exp(logs - logs.max(axis=0))
    weights = sizes / sizes.sum()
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


def upper_quantile(shape: Shape, tail: float) -> float:
    """Of a shape on the host, as `blurred_quantile` finds it. For one row, plain floats are ten times as fast."""
    parts = list(zip(shape.weights.tolist(), shape.means.tolist(), np.sqrt(2 * shape.variances).tolist(), strict=True))
    own = shape.means - special.ndtri(tail) * np.sqrt(shape.variances)
    low, high, at = float(own.min()), float(own.max()), float(shape.weights @ own)
    for _ in range(MOST_STEPS):
        beyond = density = 1e-300
        for weight, mean, size in parts:
            t = (at - mean) / size
            beyond, density = beyond + 0.5 * weight * math.erfc(t), density + weight * math.exp(-t * t) / size
        low, high = (at, high) if beyond > tail else (low, at)
        excess = math.log(beyond / tail)
        moved = at + excess * beyond * math.sqrt(math.pi) / density
        if abs(excess) < SETTLED:
            return moved if low <= moved <= high else at
        at = moved if low < moved < high else 0.5 * (low + high)
    return at


def blurred_quantile(engine: Engine, shape: Shape, tail: float, blur: Array) -> Array:
    """With `tail` above it, for each `blur` (N). By Newton's method, between the components' own quantiles."""
    xp, means = engine.xp, shape.means[:, None]
    sds = xp.sqrt(shape.variances[:, None] + blur)
    own = means - float(special.ndtri(tail)) * sds
    low, high, at = xp.min(own, axis=0), xp.max(own, axis=0), shape.weights @ own
    for _ in range(MOST_STEPS):
        t = (at - means) / sds
        outer = engine.fuse(normal_tail)(xp.abs(t))[0]
        beyond = shape.weights @ xp.where(t > 0, outer, 1 - outer)
        density = shape.weights @ (xp.exp(-0.5 * t * t) / sds) / math.sqrt(2 * math.pi)
        low, high = xp.where(beyond > tail, at, low), xp.where(beyond > tail, high, at)
        excess = xp.log(beyond / tail)
        settled, moved = xp.abs(excess) < SETTLED, at + excess * beyond / density
        at = xp.where(settled | ((moved > low) & (moved < high)), moved, 0.5 * (low + high))
        if all_true(engine, settled):
            break
    return at
