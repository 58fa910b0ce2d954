"""Batches of matrices with too little arithmetic in each to repay a panel. Arrays are laid out as in `tiles.py`.

The loop over the batch is inside those over the matrix, so one item's chain of roots and divisions overlaps the next.
"""

import numpy as np
from numba import types

from gaussnode.engines.kernels import simd
from gaussnode.engines.kernels.compiled import kernel, source, target
from gaussnode.engines.kernels.panels import LOWER, UPPER, lanes_of, row_product
from gaussnode.engines.kernels.vectors import LANES, any_lane, first_lanes, lane_minimum, repeated, sqrt, where
from gaussnode.maths.engine import Array


@kernel(types.void, source(3), target(3))
def cholesky(matrices: Array, lower: Array) -> None:
    count, size, _ = lower.shape
    for i in range(size):
        for j in range(i + 1):
            for start in range(0, count, LANES):
                factor = lanes_of(lower, start)
                rest = lanes_of(matrices, start)[i, j] - row_product(factor, i, factor, j, 0, j)
                if j < i:
                    factor[i, j], factor[j, i] = rest / factor[j, j], repeated(0.0)
                else:
                    factor[i, i] = where(rest > 0, sqrt(rest), np.nan)


@kernel(types.void, source(3), source(3), target(3))
def solve_lower(lower: Array, vectors: Array, solutions: Array) -> None:
    """`vectors` and `solutions` are (B, 1, D)."""
    count, _, size = solutions.shape
    for i in range(size):
        for start in range(0, count, LANES):
            factor, x = lanes_of(lower, start), lanes_of(solutions, start)
            x[0, i] = (lanes_of(vectors, start)[0, i] - row_product(factor, i, x, 0, 0, i)) / factor[i, i]


@kernel(types.void, source(3), source(3), types.int64, target(3))
def paired_products(left: Array, right: Array, triangle: int, products: Array) -> None:
    """Each row of `left` times that row of `right`, or its only row, as (B, rows, 1). `triangle` is that of `left`."""
    _, rows, inner = left.shape
    for i in range(rows):
        begin, end = i if triangle == UPPER else 0, i + 1 if triangle == LOWER else inner
        j = min(i, right.shape[1] - 1)
        for start in range(0, len(products), LANES):
            lanes_of(products, start)[i, 0] = row_product(
                lanes_of(left, start), i, lanes_of(right, start), j, begin, end
            )


@kernel(types.void, source(3), target(3))
def log_diagonal_sums(matrices: Array, sums: Array) -> None:
    """As (B, 1, 1). Eight entries share a logarithm where their product is sure to be in range."""
    count, size, _ = matrices.shape
    for start in range(0, count, LANES):
        items, total = lanes_of(matrices, start), repeated(0.0)
        for first in range(0, size, 8):
            product, extreme = repeated(1.0), first_lanes(0)
            for i in range(first, min(first + 8, size)):
                entry = items[i, i]
                product, extreme = product * entry, extreme | (entry < 1e-38) | (entry > 1e38)
            logs = simd.log(product)
            if any_lane(extreme & first_lanes(count - start)):
                apart = repeated(0.0)
                for i in range(first, min(first + 8, size)):
                    apart += simd.log(items[i, i])
                logs = where(extreme, apart, logs)
            total += logs
        lanes_of(sums, start)[0, 0] = total


@kernel(types.float64, source(3), source(3), brief=True)
def least_determinant(lower: Array, matrices: Array) -> float:
    count, size, _ = lower.shape
    least = repeated(1.0)
    for start in range(0, count, LANES):
        factor, matrix, product = lanes_of(lower, start), lanes_of(matrices, start), repeated(1.0)
        for i in range(size):
            product *= factor[i, i] * factor[i, i] / matrix[i, i]
        least = simd.minimum(least, where(first_lanes(count - start), where(product > 0, product, 0.0), 1.0))
    return float(lane_minimum(least))
