"""Kernels over many points that meet the same few matrices: one point to each lane of a vector.

Points are (N, D), with either axis along memory. They are read once.
"""

import math

from numba import types

from gaussnode.engines.kernels.compiled import inlined, kernel, source, target
from gaussnode.engines.kernels.panels import (
    AHEAD,
    LOWER,
    TILE,
    UPPER,
    Four,
    Panel,
    along_rows,
    below,
    by_lane,
    four_from,
    get_four,
    load_lanes,
    load_square,
    new_panel,
    put_four,
    release,
    row_product,
    shared,
    store_lanes,
    tile_products,
    zeros,
)
from gaussnode.engines.kernels.vectors import (
    BYTES,
    LANES,
    Address,
    address_of,
    first_lanes,
    lane_sum,
    prefetch,
    repeated,
    store,
    where,
)
from gaussnode.engines.protocol import Array

# The vectors of points that `centred_sums` adds up in registers before it goes back to its totals.
RUN = 16
# The same for `wide_sums`, in points.
WIDE_RUN = 96
# As a triangle: W is the inverse of the lower one that is given.
SOLVE = -1
_GROUPS = (0, 1, 2, 3)


@inlined
def _gather(points: Array, start: int, address: Address, step: int) -> None:
    """Eight points from `start`, as a vector for each coordinate, `step` bytes apart."""
    (count, size), (point_bytes, coordinate_bytes) = points.shape, points.strides
    first = address_of(points) + start * point_bytes
    if point_bytes == 8:
        for k in range(size):
            store(address + k * step, load_lanes(first + k * coordinate_bytes, count - start))
        return
    for k in range(size):
        prefetch(first + max(AHEAD, LANES * point_bytes) + k * BYTES)
    for k in range(0, size, LANES):
        square = load_square(first + 8 * k, point_bytes, count - start, size - k)
        for each in range(LANES):
            if k + each < size:
                store(address + (k + each) * step, square[each])


@inlined
def _add_squares(sums: Four, values: Four) -> Four:
    a, b, c, d = values
    return sums[0] + a * a, sums[1] + b * b, sums[2] + c * c, sums[3] + d * d


@inlined
def _multiplied_norms(matrix: Panel, triangle: int, deviations: Panel, size: int) -> Four:
    sums = zeros()
    for row in range(0, size, TILE):
        begin, end = row if triangle == UPPER else 0, min(row + TILE, size) if triangle == LOWER else size
        mapped = tile_products(matrix, four_from(row, size), deviations, _GROUPS, begin, end)
        for each in range(TILE):
            if row + each < size:
                sums = _add_squares(sums, mapped[each])
    return sums


@inlined
def _solved_norms(lower: Panel, z: Panel, size: int) -> Four:
    """`z` holds the deviations, and is solved for in place."""
    sums = zeros()
    for row in range(0, size, TILE):
        known = tile_products(lower, four_from(row, size), z, _GROUPS, 0, row)
        for each in range(TILE):
            i = row + each
            if i < size:
                for group in range(TILE):
                    rest = z[group, i] - known[each][group] - row_product(lower, i, z, group, row, i)
                    z[group, i] = rest / lower[i, i]
                sums = _add_squares(sums, (z[0, i], z[1, i], z[2, i], z[3, i]))
    return sums


@kernel(types.void, source(3), types.int64, source(2), source(2), target(2))
def squared_norms(matrices: Array, triangle: int, centres: Array, points: Array, norms: Array) -> None:
    """|Wₖ(x − cₖ)|² as (K, N), from `matrices` (K, D, D) and `centres` (K, D)."""
    count, size = points.shape
    given, memory = new_panel(2 * TILE, size)
    deviations = below(given, TILE if len(norms) > 1 else 0)
    for start in range(0, count, TILE * LANES):
        # Past the end, the last vector of points is taken again.
        starts = four_from(start // LANES, -(-count // LANES))
        for group in range(TILE):
            _gather(points, LANES * starts[group], below(given, group).address, BYTES)
        for item in range(len(norms)):
            matrix = shared(matrices, item)
            for k in range(size):
                centre = centres[min(item, len(centres) - 1), k]
                for group in range(TILE):
                    deviations[group, k] = given[group, k] - centre
            if triangle == SOLVE:
                sums = _solved_norms(matrix, deviations, size)
            else:
                sums = _multiplied_norms(matrix, triangle, deviations, size)
            for group in range(TILE):
                first, total = LANES * starts[group], sums[group]
                address = address_of(norms) + item * norms.strides[0] + 8 * first
                store_lanes(address, count - first, where(total == total, total, math.inf))
    release(memory)


@inlined
def _plus(values: Four, more: Four) -> Four:
    return values[0] + more[0], values[1] + more[1], values[2] + more[2], values[3] + more[3]


@inlined
def _add_lower_products(totals: Panel, left: Panel, right: Panel, rows: int, inner: int) -> None:
    for row in range(0, rows, TILE):
        i = four_from(row, rows)
        for column in range(0, row + 1, TILE):
            j = four_from(column, rows)
            tile = tile_products(left, i, right, j, 0, inner)
            for each in range(TILE):
                if row + each < rows:
                    put_four(totals, row + each, j, _plus(get_four(totals, row + each, j), tile[each]))


@inlined
def _add_moments(totals: Panel, weighted: Panel, plain: Panel, rows: int, inner: int) -> None:
    for i in range(rows):
        first, second = totals[i, 0], totals[i, 1]
        for k in range(inner):
            first, second = first + weighted[i, k], second + weighted[i, k] * plain[i, k]
        totals[i, 0], totals[i, 1] = first, second


@inlined
def _centre(points: Array, centre: Array, weights: Array, start: int, plain: Panel, weighted: Panel) -> int:
    """Fill the panels with u and w·u for a run of points, and say how many vectors that took."""
    count, size = points.shape
    groups = min(RUN, -((start - count) // LANES))
    for group in range(groups):
        first = start + group * LANES
        _gather(points, first, below(plain, 1).address + group * BYTES, plain.row_bytes)
        share = where(first_lanes(count - first), 1.0, 0.0)
        if len(weights):
            prefetch(address_of(weights) + 8 * first + AHEAD)
            share = load_lanes(address_of(weights) + 8 * first, count - first)
        plain[0, group], weighted[0, group] = repeated(1.0), share
        for k in range(size):
            # A weight of 0 removes even a deviation that overflows.
            plain[k + 1, group] = deviation = where(share > 0, plain[k + 1, group] - centre[k], 0.0)
            weighted[k + 1, group] = share * deviation
    return groups


@kernel(types.void, source(3), source(2), source(2), types.boolean, target(3))
def centred_sums(points: Array, centres: Array, weights: Array, full: bool, sums: Array) -> None:
    """For each item, Σ w·uuᵀ with u = (1, x − c), or if not `full` its first row and its diagonal.

    `weights` lie along memory, and rows of none are all ones.
    """
    _, rows, columns = sums.shape
    totals, memory = new_panel(columns, rows)
    plain, more_memory = new_panel(2 * columns, RUN)
    weighted = below(plain, columns if weights.shape[1] else 0)
    for item in range(len(sums)):
        x, centre, shares = points[item % len(points)], centres[item % len(centres)], weights[item % len(weights)]
        memory[:] = 0.0
        for start in range(0, len(x), RUN * LANES):
            groups = _centre(x, centre, shares, start, plain, weighted)
            if full:
                _add_lower_products(totals, weighted, plain, columns, groups)
            else:
                _add_moments(totals, weighted, plain, columns, groups)
        for i in range(rows):
            for j in range(i + 1 if full else columns):
                sums[item, i, j] = total = lane_sum(totals[i, j] if full else totals[j, i])
                if full:
                    sums[item, j, i] = total
    release(memory)
    release(more_memory)


@kernel(types.void, source(2), source(1), source(1), target(2))
def wide_sums(points: Array, centre: Array, weights: Array, sums: Array) -> None:
    """Add Σ w·uuᵀ, with u = (x − c, 1), to the upper triangle of `sums`. No `weights` are all ones.

    With so many sums, a lane takes a coordinate and not a point. Rows lie along memory, and those of `sums` are
    padded to whole tiles.
    """
    (count, size), groups, totals = points.shape, len(sums) // LANES, along_rows(sums)
    run, memory = new_panel(groups, WIDE_RUN)
    for start in range(0, count, WIDE_RUN):
        length = min(WIDE_RUN, count - start)
        for k in range(length):
            root = math.sqrt(weights[start + k]) if len(weights) else 1.0
            x = address_of(points) + (start + k) * points.strides[0]
            for group in range(groups):
                at, left = group * BYTES, size - group * LANES
                prefetch(x + 2 * points.strides[0] + at)
                deviation = load_lanes(x + at, left) - load_lanes(address_of(centre) + at, left)
                run[group, k] = root * deviation if root > 0 else repeated(0.0)
            below(run, size // LANES).address[k * LANES + size % LANES] = root
        for group in range(0, groups, TILE):
            j = four_from(group, groups)
            for row in range(0, min(size + 1, (group + TILE) * LANES), TILE):
                for each in range(TILE * TILE):
                    prefetch(below(totals, row + each // TILE).address + (group + each % TILE) * BYTES)
                tile = tile_products(by_lane(run, row // LANES), four_from(row % LANES, LANES), run, j, 0, length)
                for each in range(TILE):
                    put_four(totals, row + each, j, _plus(get_four(totals, row + each, j), tile[each]))
    release(memory)


@kernel(types.void, types.Array(types.float64, 2, "C", readonly=True), types.Array(types.float64, 2, "C"))
def quadratic_features(columns: Array, features: Array) -> None:
    size, count = columns.shape
    features[0] = 1.0
    row = size + 1
    for i in range(size):
        for n in range(count):
            features[1 + i, n] = columns[i, n]
        for j in range(i + 1):
            for n in range(count):
                features[row, n] = columns[i, n] * columns[j, n]
            row += 1
