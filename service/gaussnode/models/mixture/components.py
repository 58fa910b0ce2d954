"""The components of a mixture: Normal-Wishart beliefs and Dirichlet weights (Bishop, PRML, 10.2), on the host.

A fit updates them up to hundreds of times, and with few rows that is most of its work. So they are host steps, which
the tests hold to the vector node's cost and the Wishart's divergence.
"""

import math

import numpy as np

from gaussnode.beliefs.precision import LARGE_SHAPE
from gaussnode.beliefs.scalar import LOG_2PI
from gaussnode.beliefs.summary import Summary
from gaussnode.engines.kernels.compiled import inlined
from gaussnode.engines.protocol import Array, Engine
from gaussnode.models.host import INDICES, MATRICES, MATRIX, NUMBER, VECTOR, host_step
from gaussnode.models.mixture.prior import Prior


class Components:
    """The posteriors of K components, given a `summary` of each one's share of the rows.

    Each row is a belief with the variance `point_variance` (D), which stops a component closing on one value.
    `covariance` is ⟨Λ⟩⁻¹, and `root` is its Cholesky factor, with NaN if there is none.
    """

    def __init__(self, host: Engine, prior: Prior, summary: Summary, point_variance: Array) -> None:
        self.host, self.prior, self.counts, self.point_variance = host, prior, summary.total, point_variance
        before = (prior.mean_weight, prior.mean, prior.inverse_scale, prior.dof)
        self.mean, self.covariance = _updated(summary.total, summary.mean, summary.scatter, point_variance, *before)
        self.root = host.cholesky(self.covariance)

    def costs(self, all_concentration: float) -> tuple[Array, Array, float]:
        """The inverse of `root`, the log-odds (K) of a row at each component's mean, and the KL from the prior.

        `all_concentration` is the prior's, summed over all components. Those that are not here are at the prior.
        """
        prior, whitening = self.prior, np.ascontiguousarray(self.host.invert_lower(self.root))
        before = (prior.mean_weight, prior.mean, prior.root, prior.dof, prior.concentration, all_concentration)
        return whitening, *_costs(self.counts, self.mean, self.root.copy(), whitening, self.point_variance, *before)

    def log_evidence(self) -> Array:
        """Of each component's rows, but for the normaliser of the Dirichlet, which they all share."""
        prior, pivots = self.prior, self.root.diagonal(0, 1, 2).copy()
        return _log_evidences(self.counts, pivots, prior.mean_weight, prior.root, prior.dof, prior.concentration)


def only(summary: Summary, kept: Array) -> Summary:
    """The components that are marked."""
    return summary if np.count_nonzero(kept) == len(kept) else Summary(*(each[kept] for each in summary))


def merged(summary: Summary, first: Array, second: Array) -> Summary:
    """Of the rows of each pair of components."""
    return Summary(*_merged(*summary, first, second))


@inlined
def _joined(count: float, mean: Array, other_count: float, other_mean: Array) -> tuple[Array, Array]:
    """The mean of two groups, from the heavier one's, and what the gap between them adds to their scatters."""
    if other_count > count:
        count, mean, other_count, other_mean = other_count, other_mean, count, mean
    gap, share = other_mean - mean, other_count / (count + other_count)
    between = gap * math.sqrt(share * count)
    return mean + share * gap, np.outer(between, between)


@host_step(VECTOR, MATRIX, MATRICES, INDICES, INDICES)
def _merged(counts: Array, means: Array, scatters: Array, first: Array, second: Array) -> tuple[Array, Array, Array]:
    size, dimension = len(first), means.shape[1]
    totals, both, scatter = np.empty(size), np.empty((size, dimension)), np.empty((size, dimension, dimension))
    for pair in range(size):
        a, b = first[pair], second[pair]
        mean, between = _joined(counts[a], means[a], counts[b], means[b])
        totals[pair] = counts[a] + counts[b]
        np.add(mean, 0.0, both[pair])
        np.add(scatters[a] + scatters[b], between, scatter[pair])
    return totals, both, scatter


@host_step(VECTOR, MATRIX, MATRICES, VECTOR, NUMBER, VECTOR, MATRIX, NUMBER)
def _updated(
    counts: Array,
    means: Array,
    scatters: Array,
    point_variance: Array,
    mean_weight: float,
    prior_mean: Array,
    inverse_scale: Array,
    dof: float,
) -> tuple[Array, Array]:
    """The means and the covariances. The prior is so many more rows (10.60 to 10.63)."""
    believed, covariances, blur = np.empty(means.shape), np.empty(scatters.shape), np.diag(point_variance)
    for k, count in enumerate(counts):
        mean, between = _joined(count, means[k], mean_weight, prior_mean)
        np.add(mean, 0.0, believed[k])
        np.divide(scatters[k] + count * blur + inverse_scale + between, dof + count, covariances[k])
    return believed, covariances


@inlined
def _log_gap(shape: float, offset: float) -> float:
    """ψ(shape − offset) − ln(shape), by the asymptotic series, after ψ(a) = ψ(a + 1) − 1/a has made it exact."""
    a, steps, reciprocals = shape - offset, 0.0, 0.0
    while a < LARGE_SHAPE:
        a, steps, reciprocals = a + 1, steps + 1, reciprocals + 1 / a
    r = 1 / (a * a)
    series = -0.5 / a - r * (1 / 12 - r * (1 / 120 - r * (1 / 252 - r / 240)))
    return float(series - reciprocals + np.log1p((steps - offset) / shape))


@inlined
def _digamma(shape: float) -> float:
    return float(_log_gap(shape + 1, 0.0) + np.log(shape + 1) - 1 / shape)


@inlined
def _log_gamma_rest(shape: float, offset: float) -> float:
    """ln Γ(shape − offset) − shape·(ln(shape) − 1), which cancels as it stands once the shape is large."""
    a = shape - offset
    if a < LARGE_SHAPE:
        return float(math.lgamma(a) - shape * (np.log(shape) - 1))
    r = 1 / (a * a)
    stirling = 0.5 * LOG_2PI + (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r / 1680))) / a
    return float(stirling - (offset + 0.5) * np.log(a) + shape * np.log1p(-offset / shape) + offset)


@host_step(VECTOR, MATRIX, MATRICES, MATRICES, VECTOR, NUMBER, VECTOR, MATRIX, NUMBER, NUMBER, NUMBER)
def _costs(
    counts: Array,
    means: Array,
    roots: Array,
    whitening: Array,
    point_variance: Array,
    prior_weight: float,
    prior_mean: Array,
    prior_root: Array,
    prior_dof: float,
    concentration: float,
    all_concentration: float,
) -> tuple[Array, float]:
    """The KL is summed from terms that do not cancel, as in `Wishart.divergence_from`."""
    (size, dimension), total = means.shape, all_concentration + counts.sum()
    log_odds = np.empty(size)
    divergence, prior_rest = math.lgamma(total) - math.lgamma(all_concentration), 0.0
    for i in range(dimension):
        prior_rest += _log_gamma_rest(0.5 * prior_dof, 0.5 * i)
    for k, count in enumerate(counts):
        shape, weight, inverse = 0.5 * (prior_dof + count), prior_weight + count, whitening[k]
        change, shift = inverse @ (prior_root - roots[k]), inverse @ (means[k] - prior_mean)
        gap, rest, half_log_det, spread = 0.0, 0.0, 0.0, np.sum(change * change)
        for i in range(dimension):
            gap, rest = gap + _log_gap(shape, 0.5 * i), rest + _log_gamma_rest(shape, 0.5 * i)
            half_log_det, ratio = half_log_det + np.log(inverse[i, i]), prior_root[i, i] / roots[k, i, i]
            spread += 2 * (ratio - 1 - np.log(ratio))
        # The vector node's cost_p. The mean's covariance is (βΛ)⁻¹, which adds D/β to the trace.
        trace = np.sum((inverse * inverse) @ point_variance) + dimension / weight
        log_weight = _digamma(concentration + count) - _digamma(total)
        log_odds[k] = log_weight + half_log_det - 0.5 * (trace + dimension * LOG_2PI - gap)
        of_precision = max(0.5 * count * gap + prior_rest - rest, 0.0) + 0.5 * prior_dof * spread
        of_mean = dimension * (np.log(weight) - np.log(prior_weight) - count / weight) + prior_weight * (shift @ shift)
        of_weight = count * log_weight - math.lgamma(concentration + count) + math.lgamma(concentration)
        divergence += of_precision + 0.5 * of_mean + of_weight
    return log_odds, divergence


@inlined
def _log_normaliser(pivots: Array, mean_weight: float, dof: float, concentration: float) -> float:
    total = math.lgamma(concentration) - 0.5 * len(pivots) * (np.log(mean_weight) + dof * np.log(math.pi * dof))
    for i, pivot in enumerate(pivots):
        total += math.lgamma(0.5 * (dof - i)) - dof * np.log(pivot)
    return float(total)


@host_step(VECTOR, MATRIX, NUMBER, MATRIX, NUMBER, NUMBER)
def _log_evidences(
    counts: Array, pivots: Array, mean_weight: float, prior_root: Array, dof: float, concentration: float
) -> Array:
    before, found = _log_normaliser(np.diag(prior_root), mean_weight, dof, concentration), np.empty(len(counts))
    for k, count in enumerate(counts):
        found[k] = _log_normaliser(pivots[k], mean_weight + count, dof + count, concentration + count) - before
    return found
