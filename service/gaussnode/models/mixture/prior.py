"""The components' prior, and how the default one is learned from their summaries, on the host.

Each precision is Wishart about one shared covariance S. Its degrees of freedom ν say how alike the components are: with
many they all have S, which is what lets thin data in many columns be clustered at all.
"""

import math
from typing import NamedTuple

import numpy as np

from gaussnode.beliefs.summary import Summary
from gaussnode.engines.kernels.compiled import inlined
from gaussnode.engines.protocol import Array
from gaussnode.models.host import MATRICES, MATRIX, NUMBER, VECTOR, host_step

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
    """Λ ~ Wishart(`dof`, `inverse_scale`) and μ ~ N(`mean`, (`mean_weight`·Λ)⁻¹), on the host."""

    concentration: float
    mean: Array
    mean_weight: float
    dof: float
    inverse_scale: Array
    root: Array
    """The Cholesky factor of S = ⟨Λ⟩⁻¹."""
    most_dof: float = np.inf
    """What the rows support. A learned prior has seen them already, so a posterior's own `dof` can overstate it."""


def learned(summary: Summary, point_variance: Array, last: Prior | None) -> Prior:
    """A prior under which the summaries have nearly the most evidence."""
    counts, means, scatters = summary
    (size, dimension), rows = means.shape, min(float(counts.sum()), MOST_ROWS)
    thinning = rows / counts.sum()
    counts, scatters = thinning * counts, thinning * (scatters + counts[:, None, None] * np.diag(point_variance))
    if last is None:
        dof, root = dimension + 2.0, np.diag(np.sqrt(_typical_variances(counts, scatters)))
    else:
        dof, root = last.dof, last.root
    eigenvalues, vectors, along = _whitened(root, means, scatters)
    for _ in range(FIRST_TURNS if last is None else 1):
        root, support = _shrunk(_shared_covariance(root, dof, counts, eigenvalues, vectors), max(rows - size, 1.0))
        eigenvalues, vectors, along = _whitened(root, means, scatters)
        dof, factor = _best_dof(counts, eigenvalues, support)
        root, eigenvalues = root * factor**0.5, eigenvalues / factor
    distances = float(((dof + counts) @ (along * along / (dof + eigenvalues))).sum()) / factor
    mean_weight = size * dimension / max(distances, size * dimension / MOST_MEAN_WEIGHT)
    most_dof = dimension + 1 + support / thinning
    return Prior(CONCENTRATION, np.zeros(dimension), mean_weight, dof, dof * (root @ root.T), root, most_dof)


def _typical_variances(counts: Array, scatters: Array) -> Array:
    """The median over the rows of their component's variance, which one wild component does not move."""
    variances = scatters.diagonal(0, 1, 2) / counts[:, None]
    order = variances.argsort(axis=0)
    middle = (counts[order].cumsum(axis=0) < counts.sum() / 2).sum(axis=0)
    medians: Array = np.take_along_axis(variances, order, 0)[middle, np.arange(len(middle))]
    return medians


@host_step(MATRIX, MATRIX, MATRICES)
def _whitened(root: Array, means: Array, scatters: Array) -> tuple[Array, Array, Array]:
    """In the coordinates where S is the identity: the scatters' eigenvalues and vectors, and the means along those."""
    inverse = np.ascontiguousarray(np.linalg.inv(root))
    eigenvalues, vectors, along = np.empty(means.shape), np.empty(scatters.shape), np.empty(means.shape)
    for k in range(len(means)):
        values, axes = np.linalg.eigh(inverse @ scatters[k] @ inverse.T)
        np.add(values, 0.0, eigenvalues[k])
        np.add(axes, 0.0, vectors[k])
        np.dot(inverse @ means[k], vectors[k], along[k])
    return np.maximum(eigenvalues, 0.0), vectors, along


@host_step(MATRIX, NUMBER, VECTOR, MATRIX, MATRICES)
def _shared_covariance(root: Array, dof: float, counts: Array, eigenvalues: Array, vectors: Array) -> Array:
    """The next S. EM would take the inverse of the mean ⟨Λ⟩, which is mostly the last S if ν is large.

    Taking that part out has the same fixed point, and gets there in one step if the components are alike.
    """
    precision, size, rows = np.zeros(root.shape), len(counts), counts.sum()
    for k in range(size):
        precision = precision + (vectors[k] * ((dof + counts[k]) / (dof + eigenvalues[k]))) @ vectors[k].T
    summed, axes = np.linalg.eigh(precision)
    variances = ((size * dof + rows) / np.maximum(summed, 1e-16 * summed[-1]) - dof) * (size / rows)
    span = (root @ axes) * np.sqrt(np.maximum(variances, 1e-12))
    covariance: Array = span @ span.T
    return covariance


@inlined
def _log_evidence(dof: float, scale: float, counts: Array, eigenvalues: Array) -> float:
    """Of scatters with these eigenvalues (K, D), under the Wishart whose inverse scale is `scale`·I."""
    size, dimension = eigenvalues.shape
    total = -0.5 * dimension * counts.sum() * np.log(scale)
    for i in range(dimension):
        total -= size * math.lgamma(0.5 * (dof - i))
        for k in range(size):
            total += math.lgamma(0.5 * (dof - i + counts[k]))
            total -= 0.5 * (dof + counts[k]) * math.log1p(eigenvalues[k, i] / scale)
    return float(total)


@host_step(MATRIX, NUMBER)
def _shrunk(covariance: Array, free: float) -> tuple[Array, float]:
    """The Cholesky factor of a covariance of `free` rows with its correlations shrunk, and the rows it is then worth.

    The diagonal counts as so many more rows: the number under which the real ones have the most evidence.
    """
    variances, counts, most, best = np.diag(covariance), np.full(1, free), -np.inf, free
    eigenvalues = np.linalg.eigvalsh(covariance / np.outer(np.sqrt(variances), np.sqrt(variances)))
    eigenvalues = (free * np.maximum(eigenvalues, 0.0)).reshape(1, -1)
    for shrinkage in SHRINKAGES:
        evidence = _log_evidence(len(variances) + 1 + free * shrinkage, free * shrinkage, counts, eigenvalues)
        if evidence > most:
            most, best = evidence, free * shrinkage
    shrunk = (free * covariance + best * np.diag(variances)) / (free + best)
    return np.ascontiguousarray(np.linalg.cholesky(shrunk)), free + best


@host_step(VECTOR, MATRIX, NUMBER)
def _best_dof(counts: Array, eigenvalues: Array, support: float) -> tuple[float, float]:
    """ν, from D + 2 to so many that the components all have S; and the factor on S that goes with it.

    The two are chosen together, since a small ν wants a far smaller S than a large one does.
    """
    dimension, flat, most, best = eigenvalues.shape[1], eigenvalues.ravel(), -np.inf, (np.nan, np.nan)
    rows = np.repeat(counts, dimension)
    for power in DOF_POWERS:
        scale = dof = dimension + 1 + (TIED * support) ** power
        weights = dof + rows
        for _ in range(SCALE_STEPS):
            explained = weights @ (flat / (scale + flat))
            scale *= max(explained / (dimension * counts.sum()), 1e-3)
        evidence = _log_evidence(dof, scale, counts, eigenvalues)
        if evidence > most:
            most, best = evidence, (dof, scale / dof)
    return best
