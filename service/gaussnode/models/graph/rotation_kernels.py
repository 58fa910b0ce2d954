"""The steps of the search for a rotation, on the host. Its matrices are so small that NumPy's calls would outweigh it.

`turns` (2, K, K) holds R and R⁻ᵀ. When one of them, T, becomes exp(E)·T, its `slopes` (2, 2, K, K) are the gradient of
the cost by E and the rough curvature of each entry.
"""

import numpy as np
from numba import types
from numba.extending import register_jitable

from gaussnode.engines.kernels.compiled import kernel
from gaussnode.engines.protocol import Array

# Where the cost is nearly flat, its curvature is taken to be this, in nats. No step is longer than LONGEST_STEP.
LEAST_CURVATURE, LONGEST_STEP = 0.1, 0.7
_NUMBER, _INDEX = types.float64, types.int64
_TWO, _THREE, _FOUR = (types.Array(_NUMBER, rank, "C") for rank in (2, 3, 4))


@register_jitable  # type: ignore[untyped-decorator]
def _turned(left: Array, matrix: Array, right: Array) -> Array:
    result: Array = np.dot(np.dot(left, matrix), right.T)
    return result


@register_jitable  # type: ignore[untyped-decorator]
def _weighed(squares: Array, weights: Array, rate: float) -> tuple[float, Array]:
    """The cost of the squared errors, and twice its gradient by them, which is their precisions."""
    (rows, size), (height, width) = squares.shape, weights.shape
    cost, pooled, precisions = 0.0, np.zeros((height, width)), np.zeros((rows, size))
    for p in range(rows):
        for k in range(size):
            pooled[p % height, k % width] += 0.5 * squares[p, k]
    for p in range(rows):
        for k in range(size):
            weight, own = weights[p % height, k % width], pooled[p % height, k % width]
            precisions[p, k] = weight / (rate + own) if rate else weight
            if p < height and k < width:
                cost += weight * (np.log(rate + own) if rate else own)
    return cost, precisions


@kernel(_NUMBER, _THREE, _FOUR, _INDEX, _FOUR, _TWO, _NUMBER, runs_in_python=True)
def add_prior(turns: Array, slopes: Array, side: int, spreads: Array, weights: Array, rate: float) -> float:
    """The cost of a `Prior` with no means, which adds to the `slopes`."""
    turn, size, count = turns[side], len(turns[0]), spreads.shape[1]
    # For coordinate k: row k of the matrix that its precision weighs, and the diagonal of that matrix.
    rows, diagonals, squares = np.zeros((size, size)), np.zeros((size, size)), np.zeros((1, size))
    for weigher in range(count):
        spread = _turned(turn, spreads[0, weigher], turn)
        for k in range(weigher, size, count):
            squares[0, k] = spread[k, k]
            for j in range(size):
                rows[k, j], diagonals[k, j] = spread[k, j], spread[j, j]
    cost, precisions = _weighed(squares, weights, rate)
    for k in range(size):
        for j in range(size):
            slopes[side, 0, k, j] += precisions[0, k] * rows[k, j]
            slopes[side, 1, k, j] += precisions[0, k] * diagonals[k, j]
    return float(cost)


@kernel(_NUMBER, _THREE, _FOUR, _INDEX, _FOUR, _TWO, _NUMBER, _INDEX, _THREE, runs_in_python=True)
def add_matrix_prior(
    turns: Array, slopes: Array, side: int, spreads: Array, weights: Array, rate: float, plate_side: int, means: Array
) -> float:
    """The same, for one that turns along its plate too."""
    turn, across, size = turns[side], turns[plate_side], len(turns[0])
    moved, rows, squares = np.zeros(means.shape), np.zeros((size, size, size)), np.zeros((size, size))
    for m in range(len(means)):
        mean = _turned(across, means[m], turn)
        for p in range(size):
            for k in range(size):
                moved[m, p, k] = mean[p, k]
                squares[p, k] += mean[p, k] ** 2
    for q in range(size):
        spread = _turned(turn, spreads[q, 0], turn)
        for k in range(size):
            for j in range(size):
                rows[q, k, j] = spread[k, j]
                squares[j, k] += across[j, q] ** 2 * spread[k, k]
    cost, precisions = _weighed(squares, weights, rate)
    entries, mixed = len(means) * size, np.zeros((size, size))
    for p in range(size):
        # A row's covariance becomes a mixture of the others', and its entropy grows about as its size does.
        length = 0.0
        for q in range(size):
            length += across[p, q] ** 2
        cost -= 0.5 * entries * np.log(length)
        for q in range(size):
            by_square = -entries / length
            for k in range(size):
                by_square += precisions[p, k] * rows[q, k, k]
                mixed[q, k] += across[p, q] ** 2 * precisions[p, k]
                slopes[side, 1, q, k] += precisions[p, q] * squares[p, k]
                slopes[plate_side, 1, p, q] += precisions[p, k] * squares[q, k]
                for m in range(len(means)):
                    slopes[side, 0, q, k] += precisions[p, q] * moved[m, p, q] * moved[m, p, k]
                    slopes[plate_side, 0, p, q] += precisions[p, k] * moved[m, p, k] * moved[m, q, k]
            for j in range(size):
                slopes[plate_side, 0, p, j] += by_square * across[p, q] * across[j, q]
    for q in range(size):
        for k in range(size):
            for j in range(size):
                slopes[side, 0, k, j] += mixed[q, k] * rows[q, k, j]
    return float(cost)


@kernel(_NUMBER, _FOUR, _NUMBER, _TWO, runs_in_python=True)
def newton_step(slopes: Array, entropy_rate: float, step: Array) -> float:
    """E for R, from a 2 × 2 system for each pair of entries (i, j) and (j, i). It gives the gain to first order."""
    size, gain, longest = len(step), 0.0, LONGEST_STEP
    for i in range(size):
        for j in range(i + 1):
            # R⁻ᵀ moves by exp(−Eᵀ).
            first = slopes[0, 0, i, j] - slopes[1, 0, j, i] - entropy_rate * (i == j)
            second = slopes[0, 0, j, i] - slopes[1, 0, i, j] - entropy_rate * (i == j)
            a, b = slopes[0, 1, i, j] + slopes[1, 1, j, i], slopes[0, 1, j, i] + slopes[1, 1, i, j]
            shared = 0.5 * (slopes[0, 0, i, i] + slopes[1, 0, i, i] + slopes[0, 0, j, j] + slopes[1, 0, j, j])
            added = max(LEAST_CURVATURE - 0.5 * (a + b - np.hypot(a - b, 2 * shared)), 0.0)
            a, b = a + added, b + added
            step[i, j] = (shared * second - b * first) / (a * b - shared * shared)
            step[j, i] = (shared * first - a * second) / (a * b - shared * shared)
            gain -= step[i, j] * first + step[j, i] * second * (i != j)
            longest = max(longest, np.sqrt(abs(step[i, j] * step[j, i])))
    for i in range(size):
        for j in range(size):
            step[i, j] *= LONGEST_STEP / longest
    return gain
