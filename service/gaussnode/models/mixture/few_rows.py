"""The pass of `assignment.py` as one step on the host, for rows so few that launching its parts would be the work."""

import numpy as np

from gaussnode.beliefs.summary import Summary
from gaussnode.engines.protocol import Array
from gaussnode.models.host import MATRICES, MATRIX, VECTOR, host_step
from gaussnode.models.mixture.assignment import Assignment

# The step is the faster up to about this many rows × components × columns, where a row has at least eight columns.
MOST_WORK, FEWEST_COLUMNS = 32_000, 8


def are_few(columns: Array, components: int) -> bool:
    return bool(columns.shape[1] * components * max(columns.shape[0], FEWEST_COLUMNS) <= MOST_WORK)


def assign_few(
    columns: Array, weights: Array | None, means: Array, whitening: Array, offsets: Array, background: Array
) -> Assignment:
    """As `assign`, for Gaussians whose covariances have the inverse Cholesky factors `whitening`."""
    weights = np.ones(len(background)) if weights is None else weights
    *summary, evidence, outlier = _assign(columns, weights, means, whitening, offsets, background)
    return Assignment(Summary(*summary), evidence, outlier)


@host_step(MATRIX, VECTOR, MATRIX, MATRICES, VECTOR, VECTOR)
def _assign(
    columns: Array, weights: Array, means: Array, whitening: Array, offsets: Array, background: Array
) -> tuple[Array, Array, Array, Array, Array]:
    (size, dimension), highest = means.shape, background
    logs, halves = np.empty((size, len(weights))), np.full(dimension, -0.5)
    for k in range(size):
        whitened = whitening[k] @ (columns - means[k].reshape(-1, 1))
        np.add(halves @ (whitened * whitened), offsets[k], logs[k])
        highest = np.maximum(highest, logs[k])
    # As `share_from_log`, this keeps clear of the subnormal numbers.
    shares, left_over = np.exp(np.maximum(logs - highest, -300.0)), np.exp(background - highest)
    claimed = np.ones(size) @ shares
    shares = shares * (shares > 1e-130) * (weights / (claimed + left_over))
    counts, scatters = shares @ np.ones(len(weights)), np.empty(whitening.shape)
    centres = shares @ columns.T / counts.reshape(-1, 1)
    for k in range(size):
        deviations = (columns - centres[k].reshape(-1, 1)) * np.sqrt(shares[k])
        np.dot(deviations, deviations.T, scatters[k])
    return counts, centres, scatters, weights @ (highest + np.log(claimed + left_over)), left_over > claimed
