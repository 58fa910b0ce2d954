"""Standing a few weighted rows in for many, so that sweeps take no longer for more data.

Where nothing latent lies along the rows, a factor's cost is quadratic in each row's numbers, its columns. It then
depends only on their count, mean and covariance in each cell: the rows that share all their observed indices. The
sigma points of the unscented transform, two for each column, have the same three.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numba import types
from numba.extending import register_jitable

from gaussnode.engines.kernels.compiled import kernel, source, target
from gaussnode.engines.linear import outer
from gaussnode.engines.protocol import Array
from gaussnode.models.graph.blocks import Block
from gaussnode.models.graph.model import GaussianFactor, Graph, Index, Reading, Sum, Variable, axes_of
from gaussnode.models.graph.named import Axis, shape_of, size_of, without

# Fewer rows, more columns, or a smaller ratio of rows to points would not repay the pass over the data.
FEWEST_ROWS, MOST_COLUMNS, LEAST_RATIO = 2000, 128, 4
# How much a sum of squared errors may magnify the rounding of the points.
MOST_MAGNIFICATION = 1e6
# So many rows of a cell are gathered, and then multiplied together.
TILE = 64
_TABLE = types.Array(types.float64, 2, "C", readonly=True)
# The sums over a tile are vectorised only if they may be added in any order.
_ANY_ORDER: dict[str, Any] = {"fastmath": {"contract", "reassoc"}}


def pooled(graph: Graph, blocks: list[Block]) -> tuple[Graph, list[Block]]:
    """With the same latent variables, and the same cost for any beliefs about them."""
    new = {old: own for old in graph.gaussian_factors() if graph.rows and (own := _pooled(old, graph.rows))}
    observed = {old.variable: own.variable for old, own in new.items()}
    variables = [observed.get(each, each) for each in graph.variables]
    factors = [new.get(each, each) if isinstance(each, GaussianFactor) else each for each in graph.factors]
    blocks = [replace(block, factors=[new.get(each, each) for each in block.factors]) for block in blocks]
    return Graph(variables, factors, graph.rows), blocks


def _pooled(factor: GaussianFactor, rows: Axis) -> GaussianFactor | None:
    if rows.size < FEWEST_ROWS or not (found := _columns_and_indices(factor, rows)):
        return None
    columns, indices = found
    widths, sizes = [size_of(each.axes) // rows.size for each in columns], [each.axes[-1] for each in indices]
    cells, each_has = size_of(sizes), 2 * sum(widths)
    if sum(widths) > MOST_COLUMNS or LEAST_RATIO * cells * each_has > rows.size:
        return None
    tables = [np.moveaxis(_data(each), each.axes.index(rows), 0).reshape(rows.size, -1) for each in columns]
    counts, means, scatters = _moments(tables, _cells_of(factor, indices, rows), cells)
    if (points := _sigma_points(counts, means, scatters, widths[0])) is None:
        return None
    pool, standing = Axis(rows.name, cells * each_has), dict[Variable, Variable]()
    for own, part in zip(columns, np.split(points, np.cumsum(widths)[:-1], axis=1), strict=True):
        data = np.moveaxis(part.reshape(-1, *shape_of(without(own.axes, (rows,)))), 0, own.axes.index(rows))
        standing[own] = replace(
            own, plates=tuple(pool if axis is rows else axis for axis in own.plates), data=data, has_nulls=False
        )
    for own, values in zip(indices, np.indices(shape_of(sizes)), strict=True):
        standing[own] = replace(own, plates=(pool,), data=np.repeat(1.0 * values, each_has))

    moved = partial(_moved, rows, pool, standing)
    weights = Variable(factor.variable.name, "input", (pool,), data=np.repeat(counts / each_has, each_has))
    return replace(
        factor,
        variable=standing[factor.variable],
        masks=[weights.whole],
        residual=Sum([term._replace(readings=tuple(map(moved, term.readings))) for term in factor.residual.terms]),
        known=[*map(moved, factor.known)],
        precision=factor.precision and moved(factor.precision),
    )


def _moved(rows: Axis, pool: Axis, standing: dict[Variable, Variable], reading: Reading) -> Reading:
    """Along the pool in place of the rows, where it reads what stands in for its variable."""

    def bound(axis: Axis, index: Index) -> tuple[Axis, Index]:
        if isinstance(index, Reading):
            return axis, _moved(rows, pool, standing, index)
        return (pool, pool) if index is rows else (axis, index)

    variable = standing[reading.variable] if _is_along(reading, rows) else reading.variable
    return Reading(variable, tuple(bound(*each) for each in reading.binding))


def _is_along(reading: Reading, rows: Axis) -> bool:
    return any(index is rows for _, index in reading.binding)


def _columns_and_indices(factor: GaussianFactor, rows: Axis) -> tuple[list[Variable], list[Variable]] | None:
    """The data that differs among the rows, its own variable first. None unless the cost is quadratic in that."""
    if factor.selector or factor.log_precision or factor.variable.chain or rows not in factor.variable.plates:
        return None
    precisions = [*factor.known, *filter(None, [factor.precision])]
    in_terms = [[each for each in term.readings if _is_along(each, rows)] for term in factor.residual.terms]
    if any(len(each) > 1 for each in in_terms) or any(_is_along(each, rows) for each in precisions):
        return None
    columns = [each for term in in_terms for each in term]
    pickers = [each for term in factor.residual.terms for each in term.readings] + precisions
    for reading in pickers:
        pickers += [index for _, index in reading.binding if isinstance(index, Reading)]
    indices = [each for each in pickers if each.variable.family == "categorical" and _is_along(each, rows)]

    def is_plain(reading: Reading) -> bool:
        own, bound = reading.variable, [axis for axis, index in reading.binding if rows in axes_of(index)]
        return bound == [rows] and rows in own.plates and not own.latent

    if not all(map(is_plain, columns + indices)) or any(each.axes != (rows,) for each in factor.masks):
        return None
    if any(each.variable.plates != (rows,) for each in indices):
        return None
    return [*dict.fromkeys(each.variable for each in columns)], [*dict.fromkeys(each.variable for each in indices)]


def _data(variable: Variable) -> Array:
    assert variable.data is not None
    return variable.data


def _cells_of(factor: GaussianFactor, indices: list[Variable], rows: Axis) -> Array:
    """For each row, or −1 for a null. They are whole numbers, as doubles."""
    cells = _data(indices[0]) if indices else np.broadcast_to(0.0, rows.size)
    for each in indices[1:]:
        cells = cells * each.axes[-1].size + _data(each)
    for mask in factor.masks:
        cells = np.where(_data(mask.variable) > 0, cells, -1.0)
    return cells


def _moments(tables: list[Array], cells: Array, count: int) -> tuple[Array, Array, Array]:
    """Each cell's count, its means, and its sums of products about them."""
    size = sum(each.shape[1] for each in tables)
    rest = tables[1] if len(tables) == 2 else np.hstack([np.empty((len(cells), 0)), *tables[1:]])
    counts, origins, sums = np.zeros(count), np.zeros((count, size)), np.zeros((count, size + 1, size))
    _add_rows(np.ascontiguousarray(tables[0]), np.ascontiguousarray(rest), cells, counts, origins, sums)
    products, totals = sums[:, :-1] + np.tril(sums[:, :-1], -1).mT, sums[:, -1]
    shifts = totals / np.maximum(counts, 1)[:, None]
    return counts, origins + shifts, products - outer(shifts, totals)


def _sigma_points(counts: Array, means: Array, scatters: Array, explained: int) -> Array | None:
    """As rows, cell by cell. None if rounding would show in the errors of the first `explained` columns.

    Those errors are small differences of large numbers if the other columns explain nearly all, or if a column lies
    many sds from 0.
    """
    size, scales = means.shape[1], np.sqrt(np.maximum(scatters.diagonal(0, 1, 2), 0.0))
    sds, divisors = scales / np.sqrt(np.maximum(counts, 1))[:, None], np.where(scales > 0, scales, np.inf)
    correlations = scatters / divisors[:, :, None] / divisors[:, None, :]
    correlations[:, range(size), range(size)] = 1.0
    strengths, axes = np.linalg.eigh(correlations)
    inverses = 1 / np.maximum(strengths, np.finfo(float).eps)[:, None, :]
    # For each column's regression on the others: its squared coefficients over the variance that it leaves.
    shares = axes[:, :explained] ** 2 * inverses
    cancelling = ((shares * inverses).sum(axis=2) / shares.sum(axis=2)).max(axis=1)
    distances = np.abs(means / np.where(sds > 0, sds, np.inf)).max(axis=1)
    # A cell with hardly more rows than columns fits any data, and weighs little.
    if not (cancelling + distances * np.sqrt(cancelling) < MOST_MAGNIFICATION)[counts > 2 * size].all():
        return None
    offsets = (sds[:, :, None] * axes * np.sqrt(size * np.maximum(strengths, 0.0))[:, None, :]).mT
    points: Array = means[:, None, :] + np.concatenate([offsets, -offsets], axis=1)
    return points.reshape(-1, size)


@register_jitable(**_ANY_ORDER)  # type: ignore[untyped-decorator]
def _add_tile(tiles: Array, origins: Array, sums: Array, cell: int) -> None:
    size = origins.shape[1]
    for i in range(size):
        origin, total = origins[cell, i], 0.0
        for row in range(TILE):
            tiles[cell, i, row] -= origin
            total += tiles[cell, i, row]
        sums[cell, size, i] += total
        for j in range(i + 1):
            total = 0.0
            for row in range(TILE):
                total += tiles[cell, i, row] * tiles[cell, j, row]
            sums[cell, i, j] += total


@kernel(types.void, _TABLE, _TABLE, source(1), target(1), target(2), target(3), runs_in_python=True, **_ANY_ORDER)
def _add_rows(first: Array, second: Array, cells: Array, counts: Array, origins: Array, sums: Array) -> None:
    """The lower triangle of Σvvᵀ, with Σv below it. v is a row of both tables less its origin: its cell's first row."""
    count, size = origins.shape
    width, tiles, seen = first.shape[1], np.zeros((count, size, TILE)), np.zeros(count, np.int64)
    for row in range(len(cells)):
        if cells[row] < 0:
            continue
        # Unsigned indices spare Numba the test for negative ones.
        cell = np.uint32(cells[row])
        place = np.uint32(seen[cell] % TILE)
        for i in range(width):
            tiles[cell, i, place] = first[row, i]
        for i in range(size - width):
            tiles[cell, np.uint32(width + i), place] = second[row, i]
        if seen[cell] == 0:
            for i in range(size):
                origins[cell, i] = tiles[cell, i, 0]
        seen[cell] += 1
        if place == TILE - 1:
            _add_tile(tiles, origins, sums, np.int64(cell))
    for each in range(count):
        counts[each] = seen[each]
        for i in range(size):
            for rest in range(seen[each] % TILE, TILE):
                tiles[each, i, rest] = origins[each, i]
        _add_tile(tiles, origins, sums, each)
