"""What a regression knows of its inputs: each column's range, and what to expect of a missing cell."""

from functools import partial
from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.patterns import group_rows, map_groups
from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.missing import Completion
from gaussnode.engines.arrays import any_true
from gaussnode.engines.protocol import Array, Engine
from gaussnode.models.gaussian.expectation import expect_grouped
from gaussnode.models.regression.rows import moments

# The customary codes for "missing". Those nearer to 0, such as 99, are too often real.
FILL_CODES = (
    -999.0,
    -999.9,
    -999.99,
    -32768.0,
    *(sign * (10.0**nines - 1) for nines in range(4, 10) for sign in (-1, 1)),
)
NEAREST_CODES = max(code for code in FILL_CODES if code < 0), min(code for code in FILL_CODES if code > 0)
# The Gaussian only fills gaps, so it need not have converged.
EM_STEPS = 8
# Added to the correlations' diagonal at least, to keep the variance inflation within what a `Completion` takes.
LEAST_RIDGE = 1e-5


class Range(NamedTuple):
    """For each column: the least and greatest value fitted, and the values at or beyond which a cell is missing."""

    low: Array
    high: Array
    fill_below: Array
    fill_above: Array

    def clamped(self, engine: Engine, rows: Array) -> Array:
        return engine.xp.minimum(engine.xp.maximum(rows, self.low), self.high)

    def without_fill_values(self, engine: Engine, rows: Array, outside: Array) -> Array:
        """With NaN for each, given which cells lie `outside` the range."""
        xp = engine.xp
        # Picking out cells is slow, and most that lie outside come nowhere near a fill value.
        least, most = xp.maximum(self.fill_below, NEAREST_CODES[0]), xp.minimum(self.fill_above, NEAREST_CODES[1])
        if not any_true(engine, outside := outside & ((rows <= least) | (rows >= most))):
            return rows
        cells, columns = rows[outside], xp.nonzero(outside)[1]
        low, high, below, above = (xp.take(each, columns) for each in self)
        is_fill = (cells <= below) | (cells >= above) | is_code(engine, cells, low, high)
        if any_true(engine, is_fill):
            rows = xp.asarray(rows, copy=True)
            rows[outside] = xp.where(is_fill, xp.nan, cells)
        return rows


def is_code(engine: Engine, cells: Array, low: Array, high: Array) -> Array:
    """A code counts only if no reading, from `low` to `high`, comes halfway to it."""
    xp = engine.xp
    result: Array = ((cells < 0) & (cells < 2 * low)) | ((cells > 0) & (cells > 2 * high))
    if any_true(engine, result):
        result[xp.asarray(result, copy=True)] = xp.any(cells[result][:, None] == xp.asarray(FILL_CODES), axis=1)
    return result


class Gaps:
    """The missing cells of standardised rows (N, P), under a Gaussian over such rows."""

    def __init__(self, runner: Runner, rows: Array) -> None:
        self.runner, self.rows, xp = runner, rows, runner.device.xp
        missing = xp.isnan(rows)
        self.incomplete = xp.any(missing, axis=1)
        self.given = rows[self.incomplete]
        self.groups = group_rows(runner.device, missing[self.incomplete])

    def expected(self, gaussian: Gaussian, slopes: Array | None = None) -> Array:
        """The incomplete rows, each gap at its conditional mean. With `slopes` w, the variance wᵀCw of each instead."""
        engine, xp = self.runner.device, self.runner.device.xp

        def of_group(rows: Array, columns: Array) -> Results:
            deviations = xp.take(self.given, rows, axis=0) - gaussian.mean
            completion = Completion(engine, gaussian.covariance, deviations, columns)
            if slopes is None:
                return {"value": completion.deviations() + gaussian.mean}
            own = xp.reshape(xp.take(slopes, xp.reshape(columns, (-1,))), columns.shape)
            return {"value": completion.missing_precision().distance_squared(own) + xp.zeros(rows.shape)}

        size = self.rows.shape[1]
        return map_groups(self.runner, of_group, self.groups, lambda each: size + each.columns.shape[1] ** 2)["value"]

    def filled(self, gaussian: Gaussian) -> Array:
        rows: Array = self.runner.device.xp.asarray(self.rows, copy=True)
        rows[self.incomplete] = self.expected(gaussian)
        return rows

    def variances(self, gaussian: Gaussian, slopes: Array) -> Array:
        """What the gaps of each row (N) add to the variance of slopes·x."""
        result: Array = self.runner.device.xp.zeros(self.incomplete.shape)
        result[self.incomplete] = self.expected(gaussian, slopes)
        return result


def gaussian_from(runner: Runner, total: float, mean: Array, scatter: Array) -> Gaussian:
    """With one more row's worth of variance on the diagonal, so that it has an inverse for any N."""
    variances = np.where(scatter.diagonal() > 0, scatter.diagonal(), total)
    matrix = (0.5 * (scatter + scatter.T) + np.diag(max(1 / total, LEAST_RIDGE) * variances)) / total
    mean, matrix = runner.device.upload([mean[None, :], matrix[None, ...]])
    return Gaussian(mean, Dense(runner.device, matrix))


def gaussian_by_em(runner: Runner, rows: Array, weights: Array, gaps: Gaps) -> Gaussian:
    engine, xp, size = runner.device, runner.device.xp, rows.shape[1]
    estimate = partial(gaussian_from, runner, total := float(xp.sum(weights)))
    gaussian = estimate(*moments(runner, xp.where(xp.isnan(rows), 0.0, rows), weights)[1:])
    whole = moments(runner, rows, xp.where(gaps.incomplete, 0.0, weights))
    for _ in range(EM_STEPS):
        sums = expect_grouped(runner, gaps.given, weights[gaps.incomplete], gaps.groups, gaussian)
        first, second, mean = engine.download([sums["first"], sums["second"], gaussian.mean])
        offset = whole.mean - mean[0]
        shift = (first[0] + whole.total * offset) / total
        second = second.reshape(size, size) + whole.scatter + whole.total * np.outer(offset, offset)
        gaussian = estimate(mean[0] + shift, second - total * np.outer(shift, shift))
        runner.watch.checkpoint()
    return gaussian
