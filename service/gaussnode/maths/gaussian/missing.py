"""Rows with missing coordinates under one Gaussian, at the cost of the missing block alone."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from gaussnode.maths.arrays import lazy, with_batch
from gaussnode.maths.definite import Definite, Factored
from gaussnode.maths.engine import Array, Engine, Results
from gaussnode.maths.rows import map_rows

# A pattern gets a group of its own when it has this many rows, and its block is worth sharing.
COMMON_PATTERN_ROWS = 32
WORTH_SHARING = 4


class Group(NamedTuple):
    """`rows` (N) that lack equally many coordinates: `columns`, (N, m) or shared (1, m), ascending."""

    rows: Array
    columns: Array


def group_rows(engine: Engine, missing: Array) -> list[Group]:
    """Split the rows of `missing` (N, D) into groups that can each be handled as one batch."""
    xp = engine.xp
    counts = xp.count_nonzero(missing, axis=1)
    groups: list[Group] = []
    for count in engine.download([xp.unique_values(counts)])[0].tolist():
        rows = xp.nonzero(counts == count)[0]
        columns = xp.reshape(xp.nonzero(xp.take(missing, rows, axis=0))[1], (rows.shape[0], count))
        groups += _split_off_common(engine, Group(rows, columns))
    return groups


def _split_off_common(engine: Engine, group: Group) -> Iterator[Group]:
    rows, columns = group
    while columns.shape[1] >= WORTH_SHARING and rows.shape[0]:
        alike = engine.xp.all(columns == columns[:1, :], axis=1)
        if int(engine.xp.count_nonzero(alike)) < max(COMMON_PATTERN_ROWS, rows.shape[0] // 64):
            break
        yield Group(rows[alike], columns[:1, :])
        rows, columns = rows[~alike], columns[~alike]
    if rows.shape[0]:
        yield Group(rows, columns)


def map_groups(
    engine: Engine,
    formula: Callable[[Array, Array], Results],
    groups: list[Group],
    width: Callable[[Group], int],
    summed: Collection[str] = (),
) -> Results:
    """`map_rows` of `formula(rows, columns)` over each group, with the rows back in their order."""
    xp = engine.xp
    parts = [map_rows(engine, formula, group, width(group), summed) for group in groups]
    results: Results = {}
    order = None
    for name in parts[0]:
        pieces = [part[name] for part in parts]
        if name in summed:
            results[name] = sum(pieces[1:], pieces[0])
            continue
        if order is None:
            order = xp.argsort(xp.concat([group.rows for group in groups]))
        results[name] = xp.take(xp.concat(pieces), order, axis=0)
    return results


class Completion:
    """Deviations from the mean (N, D) with each NaN replaced by its conditional mean.

    With m the missing coordinates and o the rest, dₘ = −Λₘₘ⁻¹Λₘₒdₒ, and Λₘₘ⁻¹ is their covariance.
    """

    def __init__(self, engine: Engine, covariance: Definite, deviations: Array, columns: Array) -> None:
        self.engine, self.covariance, self.given, self.columns = engine, covariance, deviations, columns
        self.complete = columns.shape[1] == 0

    @lazy
    def cells(self) -> Array:
        """Where the entries of Λₘₘ lie in a flattened (D, D)."""
        result: Array = self.columns[:, :, None] * self.covariance.dimension + self.columns[:, None, :]
        return result

    @lazy
    def missing_precision(self) -> Factored:
        xp = self.engine.xp
        entries = xp.take(xp.reshape(self.covariance.inverse.matrix(), (-1,)), xp.reshape(self.cells, (-1,)))
        return Factored(self.engine, self.engine.cholesky(xp.reshape(entries, self.cells.shape)))

    @lazy
    def deviations(self) -> Array:
        if self.complete:
            return self.given
        xp = self.engine.xp
        missing = xp.isnan(self.given)
        filled: Array = xp.where(missing, 0.0, self.given)
        pull = xp.matmul(filled, self.covariance.inverse.matrix()[0, ...])[missing]
        pull = xp.reshape(pull, (filled.shape[0], self.columns.shape[1]))
        filled[missing] = -xp.reshape(self.missing_precision.solve(pull), (-1,))
        return filled

    def half_log_det(self) -> Array:
        """ln|Σₒₒ|/2 = ln|Σ|/2 + ln|Λₘₘ|/2."""
        whole = self.covariance.half_log_det()
        return whole if self.complete else whole + self.missing_precision.half_log_det()

    def precision_diagonal(self) -> Array:
        """The diagonal of Σₒₒ⁻¹ = Λₒₒ − ΛₒₘΛₘₘ⁻¹Λₘₒ, as (N, D)."""
        xp, precision = self.engine.xp, self.covariance.inverse
        if self.complete:
            return precision.diagonal()
        crossed = xp.take(precision.matrix()[0, ...], xp.reshape(self.columns, (-1,)), axis=0)
        explained = self.missing_precision.whiten_columns(xp.reshape(crossed, (*self.columns.shape, -1))).mT
        return precision.diagonal() - self.engine.dot(explained, explained)

    def summed_uncertainty(self, weights: Array) -> Array:
        """Σ w Cov(x | seen) over the rows, (D, D)."""
        engine, xp, dimension = self.engine, self.engine.xp, self.covariance.dimension
        if self.complete:
            nothing: Array = xp.zeros((dimension, dimension))
            return nothing
        if self.columns.shape[0] == 1:
            weights = xp.sum(with_batch(engine, weights, self.given.shape[0]), keepdims=True)
        values = self.missing_precision.inverse.matrix() * weights[:, None, None]
        flat = engine.sum_by_index(xp.reshape(self.cells, (-1,)), xp.reshape(values, (-1,)), dimension**2)
        summed: Array = xp.reshape(flat, (dimension, dimension))
        return summed


def is_well_conditioned(covariance: Definite) -> bool:
    """Whether a `Completion`, which goes by way of the precision matrix, keeps eleven digits."""
    return covariance.has_inflation_below(1e5)
