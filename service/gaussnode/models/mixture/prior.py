"""The components' prior, and how the default one is learned from their summaries, on the host.

Each precision is Wishart about one shared covariance S. Its degrees of freedom ν say how alike the components are: with
many they all have S, which is what lets thin data in many columns be clustered at all.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.precision import Wishart
from gaussnode.beliefs.summary import Summary
from gaussnode.engines.protocol import Array, Device

# Of the Dirichlet. Each component costs about −ln of this, which keeps a mere skew from counting as a cluster.
CONCENTRATION = 0.02
# The prior mean weighs at most a tenth of a row. It is learned below this, or it would widen a distant cluster.
MOST_MEAN_WEIGHT = 0.1
# More rows than this change the prior no further, and would leave its evidence no digits.
MOST_ROWS = 1e9
# The weights, for each row, that the diagonal may have in S; and the powers of its limit that ν − D − 1 may be.
SHRINKAGES, DOF_POWERS = np.logspace(-11, 2, 53), np.linspace(0, 1, 25)
# From nothing, S and ν take about this many turns to settle. From the last prior, they take one.
FIRST_TURNS = 2
# With ν this many times the rows, a component's own rows hardly move it from S.
TIED = 10.0
SCALE_STEPS = 4


class Prior(NamedTuple):
    """Λ ~ Wishart and μ ~ N(`mean`, (`mean_weight`·Λ)⁻¹), each with a batch of one."""

    concentration: float
    mean: Array
    mean_weight: Array
    wishart: Wishart
    most_dof: float = np.inf
    """What the rows support. A learned prior has seen them already, so a posterior's own `dof` can overstate it."""


def learned(engine: Device, summary: Summary, point_variance: Array, last: Prior | None) -> Prior:
    """A prior under which the summaries have nearly the most evidence."""
    counts, means, scatters, floor = engine.download([*summary, point_variance])
    size, dimension, thinning = *means.shape, min(1.0, MOST_ROWS / counts.sum())
    counts, scatters = thinning * counts, thinning * (scatters + counts[:, None, None] * np.diag(floor))
    if last is None:
        dof, root = dimension + 2.0, np.diag(np.sqrt(_typical_variances(counts, scatters)))
    else:
        dof = float(last.wishart.dof[0])
        root = engine.download([last.wishart.inverse_scale.cholesky()])[0][0] / dof**0.5
    eigenvalues, vectors = _whitened(root, scatters)
    for _ in range(FIRST_TURNS if last is None else 1):
        root, support = _shrunk(_shared_root(root, dof, counts, eigenvalues, vectors), counts.sum(), size)
        eigenvalues, vectors = _whitened(root, scatters)
        dof, factor = _best_dof(counts, eigenvalues, support)
        root, eigenvalues = root * factor**0.5, eigenvalues / factor
    whitened_means = (np.linalg.solve(root, means.T).T[:, None, :] @ vectors)[:, 0]
    distances = (whitened_means**2 * (dof + counts[:, None]) / (dof + eigenvalues)).sum()
    mean_weight = size * dimension / max(distances, size * dimension / MOST_MEAN_WEIGHT)
    mean, weight, dofs, lower = engine.upload(
        [np.zeros((1, dimension)), np.array([mean_weight]), np.array([dof]), dof**0.5 * root[None]]
    )
    wishart = Wishart(dofs, Dense(engine, engine.gram(lower), lower))
    return Prior(CONCENTRATION, mean, weight, wishart, dimension + 1 + support / thinning)


def _typical_variances(counts: Array, scatters: Array) -> Array:
    """The median over the rows of their component's variance, which one wild component does not move."""
    variances = scatters.diagonal(0, 1, 2) / counts[:, None]
    order = variances.argsort(axis=0)
    middle = (counts[order].cumsum(axis=0) < counts.sum() / 2).sum(axis=0)
    medians: Array = np.take_along_axis(variances, order, 0)[middle, np.arange(len(middle))]
    return medians


def _whitened(root: Array, scatters: Array) -> tuple[Array, Array]:
    """The eigenvalues and vectors of the scatters, in the coordinates where S is the identity."""
    inverse = np.linalg.inv(root)
    eigenvalues, vectors = np.linalg.eigh(inverse @ scatters @ inverse.T)
    return np.maximum(eigenvalues, 0.0), vectors


def _shared_root(root: Array, dof: float, counts: Array, eigenvalues: Array, vectors: Array) -> Array:
    """A root of the next S. EM would take the inverse of the mean ⟨Λ⟩, which is mostly the last S if ν is large.

    Taking that part out has the same fixed point, and gets there in one step if the components are alike.
    """
    precisions = (dof + counts[:, None]) / (dof + eigenvalues)
    summed, axes = np.linalg.eigh(((vectors * precisions[:, None, :]) @ vectors.mT).sum(axis=0))
    variances = ((dof + counts).sum() / np.maximum(summed, 1e-16 * summed[-1]) - dof) / counts.mean()
    result: Array = root @ (axes * np.sqrt(np.maximum(variances, 1e-12)))
    return result


def _log_evidences(dofs: Array, scales: Array, counts: Array, eigenvalues: Array) -> Array:
    """Of scatters with these eigenvalues (K, D), under each Wishart whose inverse scale is a multiple of I."""
    halves, dofs = 0.5 * (dofs[:, None, None] - np.arange(eigenvalues.shape[1])), dofs[:, None, None]
    counts, scales = counts[:, None], scales[:, None, None]
    volumes = (dofs + counts) * np.log1p(eigenvalues / scales) + counts * np.log(scales)
    result: Array = (gammaln(halves + 0.5 * counts) - gammaln(halves) - 0.5 * volumes).sum(axis=(1, 2))
    return result


def _shrunk(span: Array, rows: float, components: int) -> tuple[Array, float]:
    """The Cholesky factor of span·spanᵀ with its correlations shrunk, and the rows that it is then worth.

    The diagonal counts as so many more rows: the number under which the real ones have the most evidence.
    """
    scales = np.sqrt((span * span).sum(axis=1))
    correlations, free = (unit := span / scales[:, None]) @ unit.T, max(rows - components, 1.0)
    eigenvalues, extra = free * np.maximum(np.linalg.eigvalsh(correlations), 0.0), free * SHRINKAGES
    best = extra[_log_evidences(len(span) + 1 + extra, extra, np.array([free]), eigenvalues[None]).argmax()]
    shrunk = (free * correlations + best * np.eye(len(span))) / (free + best)
    return scales[:, None] * np.linalg.cholesky(shrunk), float(free + best)


def _best_dof(counts: Array, eigenvalues: Array, support: float) -> tuple[float, float]:
    """ν, from D + 2 to so many that the components all have S; and the factor on S that goes with it.

    The two are chosen together, since a small ν wants a far smaller S than a large one does.
    """
    scales = dofs = eigenvalues.shape[1] + 1 + (TIED * support) ** DOF_POWERS
    for _ in range(SCALE_STEPS):
        explained = (eigenvalues / (scales[:, None, None] + eigenvalues)).sum(axis=2) * (dofs[:, None] + counts)
        scales = scales * np.maximum(explained.sum(axis=1) / (eigenvalues.shape[1] * counts.sum()), 1e-3)
    best = _log_evidences(dofs, scales, counts, eigenvalues).argmax()
    return float(dofs[best]), float(scales[best] / dofs[best])
