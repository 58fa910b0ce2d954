"""Numba kernels for batches of small matrices, laid out (rows, columns, batch).

The innermost loop of each runs along the batch, so one SIMD lane works on one matrix. LAPACK spends
longer entering a call than on a matrix this small, and NumPy passes over memory once for each term.
"""

import numpy as np
from numba import types

from gaussnode.engines.compiled import inlined, kernel
from gaussnode.maths.engine import Array

_IN2, _IN3 = (types.Array(types.float64, rank, "C", readonly=True) for rank in (2, 3))
_OUT2, _OUT3 = (types.Array(types.float64, rank, "C") for rank in (2, 3))
FULL, LOWER, UPPER = 0, 1, 2
SHORT_ROW = 6
# The lanes whose intermediate values stay in the L1 cache together.
TILE = 128


@kernel(types.void, _IN2, _OUT2)
def transpose(source: Array, target: Array) -> None:
    rows, columns = source.shape
    # The rows of a block are read or written in order, unless they are so short that the loop would cost more.
    if rows >= columns > SHORT_ROW or columns > rows <= SHORT_ROW:
        for i in range(rows):
            for j in range(columns):
                target[j, i] = source[i, j]
    else:
        for j in range(columns):
            for i in range(rows):
                target[j, i] = source[i, j]


@inlined
def _add_products(total: Array, sign: float, left: Array, right: Array, start: int, stop: int) -> None:
    """total += sign·Σₖ left[k]·right[k], four terms to a pass over `total`."""
    k = start
    while k + 4 <= stop:
        for n in range(len(total)):
            total[n] += sign * (
                (left[k, n] * right[k, n] + left[k + 1, n] * right[k + 1, n])
                + (left[k + 2, n] * right[k + 2, n] + left[k + 3, n] * right[k + 3, n])
            )
        k += 4
    while k < stop:
        for n in range(len(total)):
            total[n] += sign * (left[k, n] * right[k, n])
        k += 1


@kernel(types.void, _IN3, _OUT3)
def cholesky(matrices: Array, lower: Array) -> None:
    size, _, lanes = matrices.shape
    total = np.empty(lanes)
    for i in range(size):
        for j in range(i + 1):
            for n in range(lanes):
                total[n] = matrices[i, j, n]
            _add_products(total, -1.0, lower[i], lower[j], 0, j)
            if j < i:
                for n in range(lanes):
                    lower[i, j, n] = total[n] / lower[j, j, n]
                for n in range(lanes):
                    lower[j, i, n] = 0.0
            else:
                for n in range(lanes):
                    lower[i, i, n] = np.sqrt(total[n]) if total[n] > 0 else np.nan


@kernel(types.void, _IN3, _OUT3)
def invert_lower(lower: Array, inverse_transposed: Array) -> None:
    size, _, lanes = lower.shape
    total = np.empty(lanes)
    for i in range(size):
        for n in range(lanes):
            inverse_transposed[i, i, n] = 1.0 / lower[i, i, n]
        for j in range(i):
            total[:] = 0.0
            _add_products(total, -1.0, lower[i], inverse_transposed[j], j, i)
            for n in range(lanes):
                inverse_transposed[j, i, n] = total[n] * inverse_transposed[i, i, n]
            for n in range(lanes):
                inverse_transposed[i, j, n] = 0.0


@kernel(types.void, _IN3, _IN3, types.boolean, _OUT3)
def solve_lower(lower: Array, vectors: Array, transposed: bool, solutions: Array) -> None:
    """`vectors` and `solutions` hold one right-hand side to a row."""
    count, size, lanes = vectors.shape
    total = np.empty(lanes)
    for c in range(count):
        for step in range(size):
            i = size - 1 - step if transposed else step
            for n in range(lanes):
                total[n] = vectors[c, i, n]
            if transposed:
                for k in range(i + 1, size):
                    for n in range(lanes):
                        total[n] -= lower[k, i, n] * solutions[c, k, n]
            else:
                _add_products(total, -1.0, lower[i], solutions[c], 0, i)
            for n in range(lanes):
                solutions[c, i, n] = total[n] / lower[i, i, n]


@kernel(types.void, _IN3, _IN3, types.int64, types.boolean, _OUT3)
def row_products(left: Array, right: Array, triangle: int, symmetric: bool, products: Array) -> None:
    """left rightᵀ. `triangle` is that of `left`; `symmetric` says that `right` is the same array."""
    rows, inner, lanes = left.shape
    total = np.empty(lanes)
    for i in range(rows):
        for j in range(i + 1 if symmetric else right.shape[0]):
            total[:] = 0.0
            stop = (j + 1 if symmetric else i + 1) if triangle == LOWER else inner
            _add_products(total, 1.0, left[i], right[j], i if triangle == UPPER else 0, stop)
            for n in range(lanes):
                products[i, j, n] = total[n]
            if symmetric:
                for n in range(lanes):
                    products[j, i, n] = total[n]


@kernel(types.void, _OUT3, _OUT3)
def triangularise(root: Array, lower: Array) -> None:
    """Modified Gram-Schmidt on the rows of `root`, which it overwrites. `lower` starts as zeros."""
    rows, inner, lanes = root.shape
    total = np.empty(lanes)
    for i in range(rows):
        total[:] = 0.0
        _add_products(total, 1.0, root[i], root[i], 0, inner)
        for n in range(lanes):
            lower[i, i, n] = np.sqrt(total[n])
            total[n] = 1.0 / lower[i, i, n] if total[n] > 0 else 0.0
        for k in range(inner):
            for n in range(lanes):
                root[i, k, n] *= total[n]
        for j in range(i + 1, rows):
            total[:] = 0.0
            _add_products(total, 1.0, root[j], root[i], 0, inner)
            for n in range(lanes):
                lower[j, i, n] = total[n]
            for k in range(inner):
                for n in range(lanes):
                    root[j, k, n] -= total[n] * root[i, k, n]


@kernel(types.void, _IN2, _OUT2)
def quadratic_features(columns: Array, features: Array) -> None:
    size, lanes = columns.shape
    features[0] = 1.0
    row = size + 1
    for i in range(size):
        for n in range(lanes):
            features[1 + i, n] = columns[i, n]
        for j in range(i + 1):
            for n in range(lanes):
                features[row, n] = columns[i, n] * columns[j, n]
            row += 1


@kernel(types.void, _IN3, types.int64, _IN2, _IN2, _OUT2)
def squared_norms(matrices: Array, triangle: int, centres: Array, columns: Array, norms: Array) -> None:
    """|Wₖ(x − cₖ)|² as (K, lanes), from `matrices` (K, D, D), `centres` (K, D) and `columns` (D, lanes)."""
    size, lanes = columns.shape
    # Rows of zeros let the inner product go four terms at a time to its end.
    deviations, total, weights = np.zeros((size + 3, TILE)), np.empty(TILE), np.zeros(size + 3)
    for start in range(0, lanes, TILE):
        for item in range(len(norms)):
            matrix, centre_of = matrices[item % len(matrices)], centres[item % len(centres)]
            sums = norms[item, start : start + TILE]
            count = len(sums)
            sums[:] = 0.0
            for k in range(size):
                line, centre = columns[k, start : start + TILE], centre_of[k]
                for n in range(count):
                    deviations[k, n] = line[n] - centre
            for i in range(size):
                for k in range(size):
                    weights[k] = matrix[i, k]
                for n in range(count):
                    total[n] = 0.0
                for k in range(i if triangle == UPPER else 0, i + 1 if triangle == LOWER else size, 4):
                    a, b, c, d = weights[k], weights[k + 1], weights[k + 2], weights[k + 3]
                    p, q, r, s = deviations[k], deviations[k + 1], deviations[k + 2], deviations[k + 3]
                    for n in range(count):
                        total[n] += (a * p[n] + b * q[n]) + (c * r[n] + d * s[n])
                for n in range(count):
                    sums[n] += total[n] * total[n]
