"""A few points under one small covariance, as one kernel. Calling the usual formulas takes a fifth of such a request.

It answers only if none of their checks could object, and otherwise leaves the job to them.
"""

import math
from pathlib import Path

import numpy as np
from numba import types

from gaussnode.batching.blocks import Results
from gaussnode.beliefs.covariance import checks
from gaussnode.beliefs.covariance.checks import CLEAR_PIVOT
from gaussnode.beliefs.scalar import LOG_2PI
from gaussnode.engines.kernels.compiled import kernel, source, target
from gaussnode.engines.protocol import Array, Device
from gaussnode.operations.jobs.inputs import GivenGaussian

# Up to this many multiplications, plain loops are faster than calling the engine's kernels.
MOST_WORK = 2**14
OUTPUTS = frozenset(("log_density", "mahalanobis_squared"))


def scores(device: Device, x: Array, given: GivenGaussian) -> Results | None:
    """For complete points, and a Gaussian with no batch."""
    count, size = x.shape
    is_small = (3 * count + size) * size * size <= 6 * MOST_WORK
    if not (is_small and given.form == "covariance" and device.xp is np and _scored.is_loaded):
        return None
    logs, distances = np.empty(count), np.empty(count)
    if not _scored(x, given.vector, given.spread, logs, distances):
        return None
    if given.fitted:
        given.fitted.read(device)
    return {"log_density": logs, "mahalanobis_squared": distances}


@kernel(types.boolean, source(2), source(2), source(3), target(1), target(1), uses=[Path(checks.__file__)])
def _scored(x: Array, mean: Array, covariance: Array, logs: Array, distances: Array) -> bool:
    size = x.shape[1]
    lower, whitened, log_volume = np.empty((size, size)), np.empty(size), 0.5 * size * LOG_2PI
    for i in range(size):
        for j in range(i + 1):
            rest = covariance[0, i, j]
            if rest != covariance[0, j, i]:
                return False
            for k in range(j):
                rest -= lower[i, k] * lower[j, k]
            lower[i, j] = rest / lower[j, j] if j < i else math.sqrt(rest)
        if not lower[i, i] ** 2 / covariance[0, i, i] > CLEAR_PIVOT:
            return False
        log_volume += math.log(lower[i, i])
    for row in range(len(x)):
        distance = 0.0
        for i in range(size):
            rest = x[row, i] - mean[0, i]
            for k in range(i):
                rest -= lower[i, k] * whitened[k]
            whitened[i] = rest / lower[i, i]
            distance += whitened[i] ** 2
        if not distance < math.inf:
            return False
        logs[row], distances[row] = -0.5 * distance - log_volume, distance
    return True
