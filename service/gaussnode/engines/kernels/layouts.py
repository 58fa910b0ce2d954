"""Numba kernels that move a block between row order and batch-last, or look through it."""

from numba import types

from gaussnode.engines.kernels.compiled import kernel, source, target
from gaussnode.engines.kernels.panels import AHEAD, load_lanes, load_square, store_lanes
from gaussnode.engines.kernels.vectors import BYTES, LANES, address_of, any_lane, first_lanes, prefetch, repeated
from gaussnode.engines.protocol import Array


@kernel(types.void, source(2), target(2), types.boolean)
def transpose(matrix: Array, turned: Array, by_rows: bool) -> None:
    """Between arrays whose rows lie along memory.

    One of them is in main memory, and is gone through in order: `matrix` if `by_rows`.
    """
    (rows, columns), step, turned_step = matrix.shape, matrix.strides[0], turned.strides[0]
    far, far_step = (address_of(matrix), step) if by_rows else (address_of(turned), turned_step)
    for outer in range(0, rows if by_rows else columns, LANES):
        ahead = far + outer * far_step + max(AHEAD, LANES * far_step)
        for inner in range(0, columns if by_rows else rows, LANES):
            i, j = (outer, inner) if by_rows else (inner, outer)
            square = load_square(address_of(matrix) + i * step + 8 * j, step, rows - i, columns - j)
            for k in range(LANES):
                prefetch(ahead + (inner + k) * BYTES)
                if j + k < columns:
                    store_lanes(address_of(turned) + (j + k) * turned_step + 8 * i, rows - i, square[k])


@kernel(types.boolean, source(3))
def is_symmetric(matrices: Array) -> bool:
    """The batch lies along memory, or else the rows do."""
    (count, size, _), (item_step, row_step, column_step) = matrices.shape, matrices.strides
    first, differs = address_of(matrices), repeated(0.0) != 0
    if item_step == 8:
        for i in range(size):
            for j in range(i):
                lower, upper = first + i * row_step + j * column_step, first + j * row_step + i * column_step
                for start in range(0, count, LANES):
                    left = count - start
                    differs |= load_lanes(lower + 8 * start, left) != load_lanes(upper + 8 * start, left)
        return not any_lane(differs)
    for item in range(count):
        matrix = first + item * item_step
        for i in range(0, size, LANES):
            for j in range(0, i + 1, LANES):
                square = load_square(matrix + i * row_step + 8 * j, row_step, size - i, size - j)
                for k in range(LANES):
                    if j + k < size:
                        reflected = load_lanes(matrix + (j + k) * row_step + 8 * i, size - i)
                        differs |= (square[k] != reflected) & first_lanes(size - i)
    return not any_lane(differs)


@kernel(types.void, target(2))
def mirror_upper(matrix: Array) -> None:
    """Copy what is above the diagonal to below it, in squares that stay in cache."""
    for top in range(0, len(matrix), LANES):
        for i in range(top + 1, len(matrix)):
            for j in range(top, min(top + LANES, i)):
                matrix[i, j] = matrix[j, i]
