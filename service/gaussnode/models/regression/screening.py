"""Telling fill values and gross errors from data, before the fit. A far value is kept if the line accounts for it."""

import math
from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.engines.arrays import any_true
from gaussnode.engines.protocol import Array, Engine
from gaussnode.models.columns import tally
from gaussnode.models.regression.line import Ridge, ridge
from gaussnode.models.regression.reading import MOST_FILL_SHARE, REMOTE_WIDTHS, Columns, is_sparse
from gaussnode.models.regression.rows import moments, triangularised

# An outlier is this many sds off the line, and `GAP` times as far as any other row. Skewed noise is rarely both.
OUTLIER_SDS, GAP = 30.0, 6.0
# More rows than this share are a group in the data, unless they repeat one value.
MOST_ERROR_SHARE = 0.125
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
# It accounts for a far y if trusting it leaves less than this share of the error.
VOUCHING = 0.9
# In widths. Less than this may be rounding.
LEAST_DEPARTURE = 1e-3


class Verdict(NamedTuple):
    """For each row."""

    harmful: Array
    """Its far cells of x predict its y worse than missing ones would."""
    outlier: Array


def screen(runner: Runner, x: Columns, y: Columns, weights: Array) -> Verdict:
    """By least squares on the rows that are not in doubt. No y may be missing."""
    engine, xp = runner.device, runner.device.xp
    table = x.with_target(y)
    if any_true(engine, missing := xp.isnan(table)):
        table = xp.where(missing, 0.0, table)
    far_rows, plain = xp.zeros(weights.shape, dtype=xp.bool), xp.asarray(table, copy=True) if x.suspect else table
    excused, copied = ~far_rows, far_rows
    for index in x.suspect:
        far = xp.logical_or(*x.far(index))
        # A column that is mostly one value, such as a spline's bump, may have only its far cells to set its slope.
        excused = excused & (~far | ((xp.abs(table[index, :]) < REMOTE_WIDTHS) & is_sparse(x.cores[index])))
        # The same far value in x and in y fills the row, even if it happens to lie near the line.
        copied = copied | (far & (x.cells[index, :] == y.cells[0, :]))
        far_rows, plain[index, :] = far_rows | far, xp.where(far, 0.0, table[index, :])
    # Where y is mostly one value, the other rows are all that there is to learn from.
    whole, target = y.tallies[0], table[-1, :]
    varied = whole.total - float(xp.max(y.cores[0].counts()))
    far_y = xp.logical_or(*y.far(0))
    far_y = doubted = far_y & ((xp.sum(weights[far_y]) <= MOST_FILL_SHARE * varied) | (xp.abs(target) > ABSURD_WIDTHS))
    most = max(1.0, MOST_ERROR_SHARE * varied, min(MOST_ERROR_SHARE * whole.total, float(xp.sum(weights[far_y]))))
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
            doubt = fit.dispersion * line._replace(root=triangularised(runner, line.root)).variances(
                runner, table[:-1, :].mT
            )
            allowed = HARMFUL_SDS * xp.sqrt(sd**2 + xp.where(excused, doubt, 0.0))
            missed = xp.abs(target - trusting)
            harmful = copied | (far_rows & ~(missed <= xp.maximum(errors, allowed)))
            # Far cells of x that point towards a far y vouch for it.
            errors = xp.where(harmful, errors, xp.where(far_rows & (missed < VOUCHING * errors), 0.0, missed))
            fitted = xp.where(harmful, fitted, trusting)
        # Noise may grow with the mean, so a row that the line puts far out may miss it by as much.
        errors = xp.where(errors > xp.abs(fitted), errors, xp.minimum(errors, sd))
        if count > plain.shape[0] and not fit.seen.all():
            # The line has no say on a group that it has not seen, such as a category whose rows are all in doubt.
            is_new = _departs(runner, fit, plain[:-1, :].mT) & ~copied & (xp.abs(target) < ABSURD_WIDTHS)
            errors, harmful = xp.where(is_new, 0.0, errors), harmful & ~is_new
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


def _departs(runner: Runner, fit: Ridge, x: Array) -> Array:
    """The rows that lie off the fitted ones, in a direction along which those do not vary."""
    directions = fit.line.root[:, ~fit.seen]
    directions /= np.linalg.norm(directions, axis=0)
    offsets, directions = runner.device.upload([fit.line.centre @ directions, directions])
    result: Array = runner.device.xp.any(runner.device.xp.abs(x @ directions - offsets) > LEAST_DEPARTURE, axis=1)
    return result


def _beyond_a_gap(engine: Engine, errors: Array, weights: Array, sd: float, most: float, gap: float) -> Array:
    """The largest `errors`, of at most so many rows, that are all `gap` times the rest."""
    xp, large = engine.xp, errors > sd
    # Weights make the sort five times as slow, and seldom is there any gap to weigh.
    ordered = xp.sort(xp.concat([xp.max(xp.where(large, 0.0, errors), keepdims=True), errors[large]]))
    if not any_true(engine, ordered[1:] > gap * ordered[:-1]):
        return xp.zeros(errors.shape, dtype=xp.bool)
    tail = tally(engine, errors[large], weights[large])
    before, above = xp.concat([ordered[:1], tail.values[:-1]]), tail.total - tail.cumulative + tail.counts()
    least = xp.min(xp.where((tail.values > gap * before) & (above <= most), tail.values, xp.inf))
    result: Array = errors > least / gap**0.5
    return result
