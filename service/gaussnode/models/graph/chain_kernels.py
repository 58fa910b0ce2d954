"""The time loops of the two kinds of chain, on the host.

A Gaussian chain's transitions are uncertain, so what its messages give is a block tridiagonal precision.
"""

import numpy as np
from numba import types

from gaussnode.engines.kernels.compiled import kernel
from gaussnode.engines.protocol import Array

_THREE, _FOUR = (types.Array(types.float64, rank, "C") for rank in (3, 4))


@kernel(types.float64, _FOUR, _FOUR, runs_in_python=True)
def factorise(diagonal: Array, lagged: Array) -> float:
    """From the blocks Λₜₜ and Λₜ,ₜ₋₁ (B, T, D, D), in place: Lₜ⁻¹, and Λₜ,ₜ₋₁Lₜ₋₁⁻ᵀ. It gives ln|Λ|/2."""
    count, steps, size, _ = diagonal.shape
    half_log_det, lower = 0.0, np.empty((size, size))
    for b in range(count):
        for t in range(steps):
            own, link, before = diagonal[b, t], lagged[b, t], diagonal[b, max(t - 1, 0)]
            for i in range(size):
                for j in range(size - 1, -1, -1):
                    total = 0.0
                    for k in range(j + 1 if t else 0):
                        total += link[i, k] * before[j, k]
                    link[i, j] = total
                for j in range(i + 1):
                    total = own[i, j]
                    for k in range(size):
                        total -= link[i, k] * link[j, k]
                    for k in range(j):
                        total -= lower[i, k] * lower[j, k]
                    lower[i, j] = np.sqrt(total) if i == j else total / lower[j, j]
                half_log_det += np.log(lower[i, i])
            for i in range(size):
                for j in range(size):
                    total = 1.0 * (i == j)
                    for k in range(j, i):
                        total -= lower[i, k] * own[k, j]
                    own[i, j] = total / lower[i, i]
    return half_log_det


@kernel(types.void, _FOUR, _FOUR, _THREE, runs_in_python=True)
def solve(inverses: Array, links: Array, vectors: Array) -> None:
    """Λ⁻¹ times the `vectors` (B, T, D), in place, from the results of `factorise`."""
    count, steps, size = vectors.shape
    rest = np.empty(size)
    for b in range(count):
        x = vectors[b]
        for t in range(steps):
            for i in range(size):
                rest[i] = x[t, i]
                for k in range(size if t else 0):
                    rest[i] -= links[b, t, i, k] * x[t - 1, k]
                x[t, i] = 0.0
                for k in range(i + 1):
                    x[t, i] += inverses[b, t, i, k] * rest[k]
        for t in range(steps - 1, -1, -1):
            for i in range(size - 1, -1, -1):
                rest[i] = x[t, i]
                for k in range(size if t + 1 < steps else 0):
                    rest[i] -= links[b, t + 1, k, i] * x[t + 1, k]
                x[t, i] = 0.0
                for k in range(i, size):
                    x[t, i] += inverses[b, t, k, i] * rest[k]


@kernel(types.void, *[_FOUR] * 4, runs_in_python=True)
def invert(inverses: Array, links: Array, covariances: Array, lagged: Array) -> None:
    """The same blocks of Λ⁻¹, into arrays of zeros. Given the next step, xₜ moves by `gain` times it."""
    count, steps, size, _ = inverses.shape
    gain = np.empty((size, size))
    for b in range(count):
        for t in range(steps - 1, -1, -1):
            own, root = covariances[b, t], inverses[b, t]
            for k in range(size):
                for i in range(k + 1):
                    for j in range(k + 1):
                        own[i, j] += root[k, i] * root[k, j]
            if t + 1 == steps:
                continue
            link, after, cross = links[b, t + 1], covariances[b, t + 1], lagged[b, t + 1]
            for i in range(size):
                for j in range(size):
                    total = 0.0
                    for k in range(i, size):
                        total -= root[k, i] * link[j, k]
                    gain[i, j] = total
                for j in range(size):
                    total = 0.0
                    for k in range(size):
                        total += after[j, k] * gain[i, k]
                    cross[j, i] = total
                for j in range(i + 1):
                    total = own[i, j]
                    for k in range(size):
                        total += gain[j, k] * cross[k, i]
                    own[i, j] = own[j, i] = total


@kernel(types.float64, _THREE, _THREE, _FOUR, types.boolean[::1], _FOUR, runs_in_python=True)
def forward_backward(logs: Array, shares: Array, transitions: Array, starts: Array, counts: Array) -> float:
    """From log-odds (K, B, T) and `shares`, their exps, to probabilities in `shares`. It gives the log normaliser.

    `transitions` is (B or 1, T or 1, K before, K), and `counts` adds up the expected ones in the same shape.
    """
    size, count, steps = logs.shape
    normaliser, product, predicted = 0.0, 1.0, np.empty((steps, size))
    for b in range(count):
        series = b % len(transitions)
        for t in range(steps):
            step, total = t if transitions.shape[1] > 1 else 0, 0.0
            for j in range(size):
                chance = 1.0 * starts[t]
                for i in range(0 if starts[t] else size):
                    chance += shares[i, b, t - 1] * transitions[series, step, i, j]
                predicted[t, j] = chance if chance > 1e-280 else 0.0
                shares[j, b, t] *= predicted[t, j]
                total += shares[j, b, t]
            if not total > 1e-20:
                # The values that suit this step can hardly be reached, so the exps of the others may have underflowed.
                highest, total = -np.inf, 0.0
                for j in range(size):
                    highest = max(highest, logs[j, b, t]) if predicted[t, j] > 0 else highest
                for j in range(size):
                    shares[j, b, t] = predicted[t, j] * np.exp(logs[j, b, t] - highest) if predicted[t, j] > 0 else 0.0
                    total += shares[j, b, t]
                normaliser += highest + np.log(total)
            else:
                product *= total
            if not 1e-200 < product < 1e200:
                normaliser, product = normaliser + np.log(product), 1.0
            for j in range(size):
                shares[j, b, t] /= total
        for t in range(steps - 1, 0, -1):
            if starts[t]:
                continue
            step = t if transitions.shape[1] > 1 else 0
            for j in range(size):
                predicted[t, j] = shares[j, b, t] / predicted[t, j] if shares[j, b, t] > 0 else 0.0
            for i in range(size):
                before, total = shares[i, b, t - 1], 0.0
                for j in range(size):
                    both = before * transitions[series, step, i, j] * predicted[t, j]
                    counts[series, step, i, j] += both
                    total += both
                shares[i, b, t - 1] = total
    return float(normaliser + np.log(product))
