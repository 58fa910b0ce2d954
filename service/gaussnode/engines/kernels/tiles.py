"""Factorising, solving and multiplying batches of matrices, eight at a time: one to each lane of a vector.

Arrays are (batch, rows, columns), and the batch lies along memory or is one shared item. Each eight are copied to
a panel, which stays in the nearest cache, and worked on in tiles, which stay in registers.
"""

import numpy as np
from numba import types

from gaussnode.engines.kernels.compiled import inlined, kernel, source, target
from gaussnode.engines.kernels.panels import (
    FULL,
    LOWER,
    TILE,
    UPPER,
    Four,
    Panel,
    below,
    four_from,
    get_four,
    lanes_of,
    new_panel,
    put_four,
    release,
    row_product,
    tile_products,
)
from gaussnode.engines.kernels.vectors import LANES, Vector, repeated, sqrt, where
from gaussnode.engines.protocol import Array

# The lower triangle, and its reflection above the diagonal.
MIRRORED = 3


@inlined
def _gather(matrices: Array, start: int, triangle: int, panel: Panel) -> None:
    """Copy the items from `start`: of a triangle, only the tiles that it touches."""
    (_, rows, columns), items = matrices.shape, lanes_of(matrices, start)
    for i in range(rows):
        first = i // TILE * TILE
        for j in range(first if triangle == UPPER else 0, min(first + TILE, columns) if triangle == LOWER else columns):
            panel[i, j] = items[i, j]


@inlined
def _scatter(panel: Panel, triangle: int, matrices: Array, start: int) -> None:
    (_, rows, columns), items = matrices.shape, lanes_of(matrices, start)
    for i in range(rows):
        for j in range(columns if triangle == FULL else i + 1):
            if triangle == MIRRORED:
                items[j, i] = items[i, j] = panel[i, j]
            elif triangle == UPPER:
                items[i, j], items[j, i] = repeated(0.0), panel[j, i]
            elif triangle == LOWER:
                items[j, i], items[i, j] = repeated(0.0), panel[i, j]
            else:
                items[i, j] = panel[i, j]


@inlined
def _less(values: Four, sums: Four) -> Four:
    return values[0] - sums[0], values[1] - sums[1], values[2] - sums[2], values[3] - sums[3]


@inlined
def _subtract_known(x: Panel, first: int, stop: int, lower: Panel, column: int, size: int, is_upper: bool) -> None:
    """In solving x lowerᵀ = b, take what the earlier columns explain out of the next four, in some rows."""
    j = four_from(column, size)
    for row in range(first, stop if column else 0, TILE):
        i = four_from(row, stop)
        sums = tile_products(x, i, lower, j, row if is_upper else 0, column)
        a, b = _less(get_four(x, i[0], j), sums[0]), _less(get_four(x, i[1], j), sums[1])
        c, d = _less(get_four(x, i[2], j), sums[2]), _less(get_four(x, i[3], j), sums[3])
        put_four(x, i[0], j, a)
        put_four(x, i[1], j, b)
        put_four(x, i[2], j, c)
        put_four(x, i[3], j, d)


@inlined
def _over(value: Vector, pivot: Vector, is_reciprocal: bool) -> Vector:
    return value * pivot if is_reciprocal else value / pivot


@inlined
def _substitute(
    x: Panel, first: int, stop: int, lower: Panel, j: int, size: int, pivots: Panel, inverted: bool
) -> None:
    """Finish those four columns. The first row of `pivots` has their diagonal, or its reciprocals if `inverted`."""
    for i in range(first, stop):
        x[i, j] = a = _over(x[i, j], pivots[0, 0], inverted)
        if j + 1 < size:
            x[i, j + 1] = b = _over(x[i, j + 1] - a * lower[j + 1, j], pivots[0, 1], inverted)
            if j + 2 < size:
                rest = x[i, j + 2] - a * lower[j + 2, j] - b * lower[j + 2, j + 1]
                x[i, j + 2] = c = _over(rest, pivots[0, 2], inverted)
                if j + 3 < size:
                    rest = x[i, j + 3] - a * lower[j + 3, j] - b * lower[j + 3, j + 1] - c * lower[j + 3, j + 2]
                    x[i, j + 3] = _over(rest, pivots[0, 3], inverted)


@kernel(types.void, source(3), target(3))
def cholesky(matrices: Array, lower: Array) -> None:
    count, size, _ = lower.shape
    a, memory = new_panel(size + 1, size)
    reciprocals = below(a, size)
    for start in range(0, count, LANES):
        _gather(matrices, start, LOWER, a)
        for first in range(0, size, TILE):
            stop = min(first + TILE, size)
            _subtract_known(a, first, size, a, first, size, False)
            for j in range(first, stop):
                pivot = a[j, j]
                a[j, j] = root = where(pivot > 0, sqrt(pivot), np.nan)
                if j + 1 < size:
                    reciprocals[0, j - first] = reciprocal = 1 / root
                    for i in range(j + 1, stop):
                        a[i, j] = entry = a[i, j] * reciprocal
                        for k in range(j + 1, i + 1):
                            a[i, k] -= entry * a[k, j]
            _substitute(a, stop, size, a, first, size, reciprocals, True)
        _scatter(a, LOWER, lower, start)
    release(memory)


@kernel(types.void, source(3), target(3))
def invert_lower(lower: Array, inverse_transposed: Array) -> None:
    count, size, _ = inverse_transposed.shape
    factor, memory = new_panel(2 * size + 1, size)
    x, reciprocals = below(factor, size), below(factor, 2 * size)
    for start in range(0, count, LANES):
        _gather(lower, start, LOWER, factor)
        for first in range(0, size, TILE):
            stop = min(first + TILE, size)
            for j in range(first, stop):
                reciprocals[0, j - first] = 1 / factor[j, j]
                for i in range(stop):
                    x[i, j] = repeated(1.0 if i == j else 0.0)
            _subtract_known(x, 0, first, factor, first, size, True)
            _substitute(x, 0, stop, factor, first, size, reciprocals, True)
        _scatter(x, UPPER, inverse_transposed, start)
    release(memory)


@kernel(types.void, source(3), source(3), target(3))
def solve_lower(lower: Array, vectors: Array, solutions: Array) -> None:
    """`vectors` and `solutions` hold one right-hand side to a row. It divides: a given pivot may have no reciprocal."""
    count, rows, size = solutions.shape
    factor, memory = new_panel(size + rows + 1, size)
    x, pivots = below(factor, size), below(factor, size + rows)
    for start in range(0, count, LANES):
        if start == 0 or len(lower) > 1:
            _gather(lower, start, LOWER, factor)
        _gather(vectors, start, FULL, x)
        for first in range(0, size, TILE):
            for j in range(first, min(first + TILE, size)):
                pivots[0, j - first] = factor[j, j]
            _subtract_known(x, 0, rows, factor, first, size, False)
            _substitute(x, 0, rows, factor, first, size, pivots, False)
        _scatter(x, FULL, solutions, start)
    release(memory)


@kernel(types.void, source(3), source(3), types.int64, types.boolean, target(3))
def row_products(left: Array, right: Array, triangle: int, symmetric: bool, products: Array) -> None:
    """left rightᵀ. `triangle` is that of `left`; `symmetric` says that `right` is the same array."""
    (count, rows, columns), inner = products.shape, left.shape[2]
    a, memory = new_panel(rows if symmetric else rows + columns, inner)
    b = below(a, 0 if symmetric else rows)
    sums, more_memory = new_panel(rows, columns)
    for start in range(0, count, LANES):
        if start == 0 or len(left) > 1:
            _gather(left, start, triangle, a)
        if not symmetric and (start == 0 or len(right) > 1):
            _gather(right, start, FULL, b)
        for row in range(0, rows, TILE):
            i, begin = four_from(row, rows), row if triangle == UPPER else 0
            for column in range(0, row + 1 if symmetric else columns, TILE):
                end = min((column if symmetric else row) + TILE, inner) if triangle == LOWER else inner
                j = four_from(column, columns)
                tile = tile_products(a, i, b, j, begin, end)
                put_four(sums, i[0], j, tile[0])
                put_four(sums, i[1], j, tile[1])
                put_four(sums, i[2], j, tile[2])
                put_four(sums, i[3], j, tile[3])
        _scatter(sums, MIRRORED if symmetric else FULL, products, start)
    release(memory)
    release(more_memory)


@kernel(types.void, source(3), target(3))
def triangularise(root: Array, lower: Array) -> None:
    """Modified Gram-Schmidt on the rows of `root`."""
    count, (_, rows, inner) = len(lower), root.shape
    a, memory = new_panel(rows, inner)
    factor, more_memory = new_panel(rows, rows)
    for start in range(0, count, LANES):
        _gather(root, start, FULL, a)
        for i in range(rows):
            square = row_product(a, i, a, i, 0, inner)
            factor[i, i] = norm = sqrt(square)
            reciprocal = where(square > 0, 1 / norm, 0.0)
            for k in range(inner):
                a[i, k] *= reciprocal
            for j in range(i + 1, rows):
                factor[j, i] = overlap = row_product(a, j, a, i, 0, inner)
                for k in range(inner):
                    a[j, k] -= overlap * a[i, k]
        _scatter(factor, LOWER, lower, start)
    release(memory)
    release(more_memory)
