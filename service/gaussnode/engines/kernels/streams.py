"""Batches of matrices with too little arithmetic in each to repay a panel. Arrays are laid out as in `tiles.py`.

The loop over the batch is inside those over the matrix, so one item's chain of roots and divisions overlaps the next.
"""

import numpy as np
from numba import types

from gaussnode.engines.kernels.compiled import kernel, source, target
from gaussnode.engines.kernels.panels import lanes_of, row_product
from gaussnode.engines.kernels.vectors import LANES, repeated, sqrt, where
from gaussnode.engines.protocol import Array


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


@kernel(types.void, source(3), source(3), target(3))
def times_vectors(left: Array, right: Array, products: Array) -> None:
    """Each row of `left` times the one row of `right`, as (B, rows, 1)."""
    _, rows, inner = left.shape
    for i in range(rows):
        for start in range(0, len(products), LANES):
            lanes_of(products, start)[i, 0] = row_product(lanes_of(left, start), i, lanes_of(right, start), 0, 0, inner)
