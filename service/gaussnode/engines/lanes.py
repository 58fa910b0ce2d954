"""Numba kernels for batches of small matrices, laid out (rows, columns, batch).

The innermost loop of each runs along the batch, so one SIMD lane works on one matrix. LAPACK spends
longer entering a call than on a matrix this small, and NumPy passes over memory once for each term.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import types

from gaussnode.maths.engine import Array

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

_IN2, _IN3 = (types.Array(types.float64, rank, "C", readonly=True) for rank in (2, 3))
_OUT2, _OUT3 = (types.Array(types.float64, rank, "C") for rank in (2, 3))
FULL, LOWER, UPPER = 0, 1, 2


def _kernel(*arguments: object) -> Callable[[Kernel], Kernel]:
    """Compile at import, so that no request waits for it. Only fused multiply-adds may alter rounding."""
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}

    def compiled(function: Kernel) -> Kernel:
        try:
            return cast("Kernel", numba.njit(types.void(*arguments), cache=True, **options)(function))
        except RuntimeError:
            # Numba refuses to cache where no folder is writable, as on a read-only file system.
            return cast("Kernel", numba.njit(types.void(*arguments), **options)(function))

    return compiled


@_kernel(_IN2, _OUT2)
def transpose(source: Array, target: Array) -> None:
    rows, columns = source.shape
    # Tiles keep both sides in cache; within one, the long side is the inner loop.
    if rows >= columns:
        for start in range(0, rows, 128):
            tile = source[start : start + 128]
            for j in range(columns):
                line = target[j, start : start + 128]
                for i in range(len(line)):
                    line[i] = tile[i, j]
    else:
        for start in range(0, columns, 128):
            tile = target[start : start + 128]
            for i in range(rows):
                line = source[i, start : start + 128]
                for j in range(len(line)):
                    tile[j, i] = line[j]


@numba.njit(inline="always", error_model="numpy", fastmath={"contract"})  # type: ignore[untyped-decorator]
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


@_kernel(_IN3, _OUT3)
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


@_kernel(_IN3, _OUT3)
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


@_kernel(_IN3, _IN3, types.boolean, _OUT3)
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


@_kernel(_IN3, _IN3, types.int64, types.boolean, _OUT3)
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


@_kernel(_OUT3, _OUT3)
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


@_kernel(_IN2, _OUT2)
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
