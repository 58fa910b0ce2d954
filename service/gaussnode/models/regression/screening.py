"""Telling fill values and gross errors from data, before the fit. A far value is kept if the line accounts for it."""

import math
from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.engines.arrays import any_true
from gaussnode.engines.protocol import Array, Engine
from gaussnode.errors import refusal
from gaussnode.models.columns import Tally, tally
from gaussnode.models.regression.inputs import Extent, Range, extent_of, is_sparse, without_codes
from gaussnode.models.regression.line import ridge
from gaussnode.models.regression.rows import lower_root, moments

# A larger share of the rows is part of the data, however far it lies.
MOST_FILL_SHARE = 0.25
# An outlier is this many sds off the line, and `GAP` times as far as any other row. Skewed noise is rarely both.
OUTLIER_SDS, GAP = 30.0, 6.0
# Outliers bend a line towards them, so rows beyond a narrower gap are left out on trial.
TRIAL_GAP = 2.5
# A far y is a fill value if it is this many times as common as the average value.
REPEATS = 2.5
# A y this many widths out is in doubt, even if few other rows differ from the commonest value.
ABSURD_WIDTHS = 1e4
# Each round leaves out the rows beyond a gap, and so uncovers those that they hid.
MOST_ROUNDS = 5
# A far cell is a fill value only if trusting it puts the line more sds than this from y.
HARMFUL_SDS = 3.0
# Where no fill value was seen, a cell this many widths out is one: no line holds so far.
REMOTE_WIDTHS = 1e12
# Beyond this, sums of squares are no longer safe.
WIDEST_RANGE = 1e120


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
        self.cores = [each.without_fill_values(MOST_FILL_SHARE) for each in self.tallies]
        self.suspect = [index for index, each in enumerate(self.cores) if each is not self.tallies[index]]
        self.fences = np.full((2, rows.shape[1]), np.nan)
        self.extent = self.extent_of(self.cores)

    def extent_of(self, tallies: list[Tally]) -> Extent:
        extent = extent_of(tallies)
        unsafe = ~(np.maximum(extent.high - extent.low, extent.width) < WIDEST_RANGE) | (
            extent.width < 1 / WIDEST_RANGE
        )
        if unsafe.any():
            reason = (
                f"Column {unsafe.argmax()} spans too many or too few orders of magnitude to be squared. Rescale it."
            )
            raise refusal("out_of_range", reason, self.pointer)
        return extent

    def standardised(self) -> Array:
        centre, width = self.runner.device.upload([self.extent.centre[:, None], self.extent.width[:, None]])
        result: Array = self.cells - centre
        result /= width
        return result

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


class Verdict(NamedTuple):
    """For each row."""

    harmful: Array
    """Its far cells of x predict its y worse than missing ones would."""
    outlier: Array


def screen(runner: Runner, x: Columns, y: Columns, weights: Array) -> Verdict:
    """By least squares on the rows that are not in doubt. No y may be missing."""
    engine, xp = runner.device, runner.device.xp
    table = xp.concat([x.standardised(), y.standardised()])
    if any(each.total < y.tallies[0].total for each in x.tallies):
        table = xp.where(xp.isnan(table), 0.0, table)
    far_rows, plain = xp.zeros(weights.shape, dtype=xp.bool), xp.asarray(table, copy=True) if x.suspect else table
    excused = ~far_rows
    for index in x.suspect:
        far = xp.logical_or(*x.far(index))
        # A column that is mostly one value, such as a spline's bump, may have only its far cells to set its slope.
        excused = excused & (~far | ((xp.abs(table[index, :]) < REMOTE_WIDTHS) & is_sparse(x.cores[index])))
        far_rows, plain[index, :] = far_rows | far, xp.where(far, 0.0, table[index, :])
    # Where y is mostly one value, the other rows are all that there is to learn from.
    whole, target = y.tallies[0], table[-1, :]
    most = MOST_FILL_SHARE * (whole.total - float(xp.max(y.cores[0].counts())))
    sizes, far_y = xp.abs(target), xp.logical_or(*y.far(0))
    far_y = far_y & ((xp.sum(weights[far_y]) <= most) | (sizes > ABSURD_WIDTHS))
    most = max(most, float(xp.sum(weights[far_y])))
    far_y = doubted = far_y | _beyond_a_gap(engine, sizes, weights, TRIAL_GAP, most, TRIAL_GAP)
    rounding = y.cores[0].rounding_step() / float(y.extent.width[0])
    for _ in range(MOST_ROUNDS):
        trusted = xp.where(doubted | far_rows, 0.0, weights)
        if (count := float(xp.sum(trusted))) < 3:
            return Verdict(far_rows, far_y)
        line = (fit := ridge(moments(runner, plain.mT, trusted), count)).line
        fitted = line.values(runner, plain[:-1, :].mT)
        errors, harmful = xp.abs(target - fitted), far_rows
        sd = math.sqrt(float(trusted @ xp.where(doubted, 0.0, errors) ** 2) / count + rounding**2 / 12) + 1e-9
        if x.suspect:
            trusting = line.values(runner, table[:-1, :].mT)
            doubt = fit.dispersion * line._replace(root=lower_root(line.root)).variances(runner, table[:-1, :].mT)
            allowed = HARMFUL_SDS * xp.sqrt(sd**2 + xp.where(excused, doubt, 0.0))
            harmful = far_rows & ~(xp.abs(target - trusting) <= xp.maximum(errors, allowed))
            fitted = xp.where(harmful, fitted, trusting)
            errors = xp.abs(target - fitted)
        # Noise may grow with the mean, so a row that the line puts far out may miss it by as much.
        errors = xp.where(errors > xp.abs(fitted), errors, xp.clip(errors, max=sd))
        beyond = _beyond_a_gap(engine, errors, weights, sd, most, TRIAL_GAP) | (far_y & (errors > sd))
        if not any_true(engine, beyond != doubted):
            break
        doubted = beyond
    if not any_true(engine, beyond):
        return Verdict(harmful, beyond)
    outlier = _beyond_a_gap(engine, errors, weights, sd, most, GAP) & (errors > OUTLIER_SDS * sd)
    # Noise does not give the same far value again and again.
    core, (low, high) = y.cores[0], y.cores[0].bounds()
    is_common = whole.counts() >= REPEATS * core.total / core.values.shape[0] * (1 - 1e-9)
    repeated = whole.values[is_common & ((whole.values < low) | (whole.values > high))]
    outlier = outlier | (beyond & xp.any(y.cells.mT == repeated, axis=1))
    return Verdict(harmful, outlier)


def _beyond_a_gap(engine: Engine, errors: Array, weights: Array, sd: float, most: float, gap: float) -> Array:
    """The largest `errors`, of at most so many rows, that are all `gap` times the rest."""
    xp, large = engine.xp, errors > sd
    tail = tally(engine, errors[large], weights[large])
    if tail.total == 0:
        return large
    rest = xp.max(xp.where(large, 0.0, errors), keepdims=True)
    before, above = xp.concat([rest, tail.values[:-1]]), tail.total - tail.cumulative + tail.counts()
    result: Array = errors >= xp.min(xp.where((tail.values > gap * before) & (above <= most), tail.values, xp.inf)) * (
        1 - 1e-12
    )
    return result
