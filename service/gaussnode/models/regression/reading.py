"""Reading the columns of a fit: where each lies, and which of its cells may be fill values."""

from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.engines.arrays import any_true
from gaussnode.engines.protocol import Array, Engine
from gaussnode.errors import refusal
from gaussnode.models.columns import Tally, tally
from gaussnode.models.regression.inputs import FILL_CODES, Range, is_code

# A column's `width` is half the span between these quantiles, which is 1.6 sds if it is Gaussian.
TAIL_SHARE = 0.05
# A larger share of the rows is part of the data, however far it lies.
MOST_FILL_SHARE = 0.25
# Glitches need not repeat as fill values do. They lie this many times as far from the median as all the rest.
GLITCH_GAP = 10.0
# Where no fill value was seen, a cell this many widths out is one: no line holds so far.
REMOTE_WIDTHS = 1e12
# Beyond this, in the data's units or in widths, sums of squares are no longer safe.
WIDEST_RANGE, MOST_WIDTHS = 1e120, 1e30


def without_codes(engine: Engine, column: Array, weights: Array | None) -> tuple[Array, Tally]:
    """The column with NaN for each fill code, and its tally."""
    xp, whole = engine.xp, tally(engine, column, weights)
    if whole.total == 0 or not (float(whole.values[0]) in FILL_CODES or float(whole.values[-1]) in FILL_CODES):
        return column, whole
    readings = whole.values[~xp.any(whole.values[:, None] == xp.asarray(FILL_CODES), axis=1)]
    if not readings.shape[0]:
        return column, whole
    column = xp.where(is_code(engine, column, readings[:1], readings[-1:]), xp.nan, column)
    return column, tally(engine, column, weights)


class Extent(NamedTuple):
    """Where columns lie, on the host. A column with no spread has a width of its own size, or 1."""

    low: Array
    high: Array
    centre: Array
    width: Array


def extent_of(tallies: list[Tally]) -> Extent:
    def of_column(column: Tally) -> tuple[float, ...]:
        if column.total == 0:
            return 0.0, 0.0, 0.0, 1.0
        low, high = column.bounds()
        centre, span = (
            middle_quantile(column, 0.5),
            middle_quantile(column, 1 - TAIL_SHARE) - middle_quantile(column, TAIL_SHARE),
        )
        if column.values.shape[0] == 1:
            return low, high, centre, max(abs(centre), 1.0)
        # A column that is nearly always one value, such as a rare indicator, gets its width from its range.
        return low, high, centre, 0.5 * (high - low if is_sparse(column) or span == 0 else span)

    return Extent(*np.array([of_column(each) for each in tallies]).T)


def is_sparse(column: Tally) -> bool:
    """Whether most rows have one value."""
    middle = column.position(0.5)
    return (
        float(column.cumulative[middle]) - (float(column.cumulative[middle - 1]) if middle else 0.0)
        > 0.5 * column.total
    )


def middle_quantile(column: Tally, share: float) -> float:
    """Midway across a tie, so that it follows a change of sign."""
    return 0.5 * column.quantile(share - 1e-12) + 0.5 * column.quantile(share + 1e-12)


def core_of(column: Tally) -> Tally:
    """Less its fill values and its glitches."""
    core, xp = column.without_fill_values(MOST_FILL_SHARE), column.engine.xp
    if core.values.shape[0] < 3:
        return core
    inner = core.quantile(MOST_FILL_SHARE), core.quantile(1 - MOST_FILL_SHARE)
    middle, spread = 0.5 * (inner[0] + inner[1]), inner[1] - inner[0]
    if not 0 < GLITCH_GAP * spread < max(middle - float(core.values[0]), float(core.values[-1]) - middle):
        return core
    sizes = xp.maximum(xp.abs(core.values - middle), spread)
    below, above = (
        xp.nonzero(sizes[:-1] > GLITCH_GAP * sizes[1:])[0],
        xp.nonzero(sizes[1:] > GLITCH_GAP * sizes[:-1])[0],
    )
    if not below.shape[0] + above.shape[0]:
        return core
    first, end = int(below[-1]) + 1 if below.shape[0] else 0, int(above[0]) + 1 if above.shape[0] else sizes.shape[0]
    return Tally(
        core.engine, core.values[first:end], core.cumulative[first:end] - (core.cumulative[first - 1] if first else 0.0)
    )


class Columns:
    """Columns (D, N) with NaN for what is missing. A cell outside its column's `core` may be a fill value."""

    def __init__(self, runner: Runner, rows: Array, weights: Array | None, pointer: str) -> None:
        self.runner, self.weights, self.pointer, engine = runner, weights, pointer, runner.device
        self.cells: Array = engine.xp.empty(rows.shape[::-1])
        self.tallies: list[Tally] = []
        step = engine.rows_per_block(rows.shape[1])
        for start in range(0, rows.shape[0], step):
            block = slice(start, min(start + step, rows.shape[0]))
            self.cells[:, block] = engine.arrange(rows[block, :]).mT
        for index in range(rows.shape[1]):
            runner.watch.checkpoint()
            self.cells[index, :], counted = without_codes(engine, self.cells[index, :], weights)
            self.tallies.append(counted)
        self.cores = [core_of(each) for each in self.tallies]
        self.suspect = [index for index, each in enumerate(self.cores) if each is not self.tallies[index]]
        self.fences = np.full((2, rows.shape[1]), np.nan)
        self.extent = self.extent_of(self.cores)

    def extent_of(self, tallies: list[Tally]) -> Extent:
        extent = extent_of(tallies)
        size = np.maximum(extent.high - extent.low, extent.width)
        if (unsafe := ~(size < np.minimum(WIDEST_RANGE, MOST_WIDTHS * extent.width)) | (size < 1 / WIDEST_RANGE)).any():
            reason = "spans too many or too few orders of magnitude to be squared. Rescale it, or send its logarithm."
            raise refusal("out_of_range", f"Column {unsafe.argmax()} {reason}", self.pointer)
        return extent

    def standardised(self) -> Array:
        centre, width = self.runner.device.upload([self.extent.centre[:, None], self.extent.width[:, None]])
        result: Array = self.cells - centre
        result /= width
        return result

    def with_target(self, y: "Columns") -> Array:
        """Standardised, with y as one more row."""
        centre, width = np.append(self.extent.centre, y.extent.centre), np.append(self.extent.width, y.extent.width)
        centre, width = self.runner.device.upload([centre[:, None], width[:, None]])
        table = self.runner.device.xp.concat([self.cells, y.cells])
        table -= centre
        table /= width
        return table

    def has_gaps(self) -> bool:
        return any_true(self.runner.device, self.runner.device.xp.isnan(self.cells))

    def far(self, index: int) -> tuple[Array, Array]:
        """The cells of a column that lie below its core, and above."""
        low, high = self.cores[index].bounds()
        return self.cells[index, :] < low, self.cells[index, :] > high

    def drop_fill_values(self, harmful: Array | None) -> None:
        """Make missing a column's far cells from the nearest that is in a `harmful` row, or all if that is None."""
        engine, xp = self.runner.device, self.runner.device.xp
        for index in self.suspect:
            for side, far in enumerate(self.far(index)):
                cells, sign = self.cells[index, :], 2 * side - 1
                if any_true(engine, fills := far if harmful is None else far & harmful):
                    nearest = float(xp.min(sign * cells[fills]))
                    self.cells[index, :] = xp.where(sign * cells >= nearest, xp.nan, cells)
                    self.fences[side, index] = sign * nearest
            self.tallies[index] = tally(engine, self.cells[index, :], self.weights)
        self.extent = self.extent_of(self.tallies) if self.suspect else self.extent

    def range(self) -> Range:
        low, high, _, width = self.extent
        remote = np.stack([low - REMOTE_WIDTHS * width, high + REMOTE_WIDTHS * width])
        return Range(*self.runner.device.upload([low, high, *np.where(np.isnan(self.fences), remote, self.fences)]))
