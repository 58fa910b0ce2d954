"""Putting the columns on one scale, and finding the cells and rows of the training data that are not normal."""

import math
from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.engines.arrays import any_true
from gaussnode.engines.protocol import Array, Engine
from gaussnode.models.anomaly.gaps import outlier_threshold
from gaussnode.models.anomaly.rows import Rows, maximised, summary_of, unit_gaussian
from gaussnode.models.columns import SAME_READING, tally

# A separate group that holds more of the rows than this is normal too.
MOST_OUTLIERS = 0.25
# The sd of a Gaussian, over its median absolute deviation.
SD_PER_MAD = 1.4826
# A z-score is not an outlier's within this many sds, nor across a narrower gap than this ratio.
FAR_Z, Z_GAP = 4.0, 1.25
# A distance averages over the columns, so it varies less than a z-score, and a narrower gap counts.
DISTANCE_GAP = 1.1
CONCENTRATION_STEPS = 10
# Standardised values stop here, which keeps the sums of their squares finite.
LARGEST_Z = 1e50


class Scales(NamedTuple):
    """For each column (D). `scale` is 0 for a constant column, and both are NaN for one that had no values."""

    centre: Array
    scale: Array

    def standardised(self, engine: Engine, x: Array) -> Array:
        """A column that never varied is 0 wherever it has a value, or ±LARGEST_Z once it has moved."""
        xp, deviations = engine.xp, x - self.centre
        z = deviations / self.scale
        if any_true(engine, idle := ~(self.scale > 0)):
            moved = xp.abs(deviations) > 1e3 * SAME_READING * xp.abs(self.centre)
            z = xp.where(idle & ~moved, 0.0, z)
        return xp.clip(z, -LARGEST_Z, LARGEST_Z)


class Screened(NamedTuple):
    scales: Scales
    rounding_variance: Array
    """(D), standardised. It is 1 for a column that never varied."""
    z: Array
    """(N, D): the standardised rows, with NaN for each cell that was left out."""
    lost_cells: Array
    left_out: Array
    """(N): the rows that lost a cell, and those that are left out whole."""


def screen(runner: Runner, x: Array, random: np.random.Generator) -> Screened:
    """Cells first, column by column, and then rows."""
    engine, xp, (count, dimension) = runner.device, runner.device.xp, x.shape
    # Ties would look like clumps with gaps between, so the search sees each value moved within its rounding step.
    dither = runner.to_device(random.random((dimension, count)) - 0.5)
    found = [_screen_column(runner, x[:, column], dither[column, :]) for column in range(dimension)]
    centre, scale, step = runner.device.upload(list(np.array([each[1:] for each in found]).T))
    far = xp.stack([each[0] for each in found], axis=1)
    scales, step = Scales(centre, scale), xp.where(scale > 0, step / scale, 0.0)
    z = scales.standardised(engine, xp.where(far, xp.nan, x))
    variance = xp.where(scale > 0, step * step / 12, 1.0)
    left_out = _far_rows(Rows(runner, z + dither.mT * step), variance)
    return Screened(scales, variance, z, xp.any(far, axis=1), left_out)


def _screen_column(runner: Runner, column: Array, dither: Array) -> tuple[Array, float, float, float]:
    """The cells (N) beyond a gap, and the centre, scale and step of the others."""
    engine, xp = runner.device, runner.device.xp
    runner.watch.checkpoint()
    centre, scale, step = _measured(engine, column)
    count, z = int(xp.count_nonzero(~xp.isnan(column))), xp.clip((column - centre) / scale, -LARGEST_Z, LARGEST_Z)
    # In a column that is mostly one value, the plain sd is the smaller, and the better measure of what is far.
    plain_sd = xp.sqrt(xp.sum(xp.where(xp.isnan(z), 0.0, z * z)) / count)
    sizes = xp.abs(z + dither * step / scale) / xp.minimum(plain_sd, 1.0)
    if any_true(engine, far := sizes > FAR_Z):
        far = sizes > outlier_threshold(runner.to_host(sizes), int(MOST_OUTLIERS * count), Z_GAP, FAR_Z)
    return far, *(_measured(engine, column[~far]) if any_true(engine, far) else (centre, scale, step))


def _measured(engine: Engine, column: Array) -> tuple[float, float, float]:
    """The median, a robust sd, and the usual gap between values.

    The sd leaves out the values at the median, so that a column which is mostly one value still has one.
    """
    values, xp = tally(engine, column), engine.xp
    if values.values.shape[0] < 2:
        return (values.quantile(0.5), 0.0, 0.0) if values.total else (math.nan, math.nan, 0.0)
    centre = values.quantile(0.5)
    deviations = xp.abs(column - centre)
    deviations = xp.sort(deviations[deviations > SAME_READING * abs(centre)])
    return centre, SD_PER_MAD * float(deviations[deviations.shape[0] // 2]), values.median_gap()


def _far_rows(rows: Rows, rounding_variance: Array) -> Array:
    """The rows beyond a gap in their distance, or in their largest conditional z-score.

    Outliers would hide in a Gaussian that was fitted to them. So it is fitted again and again to the nearest three
    quarters of the rows: the concentration steps of Rousseeuw and Van Driessen (1999).
    """
    runner, engine, xp = rows.runner, rows.runner.device, rows.runner.device.xp
    most = int(MOST_OUTLIERS * int(xp.count_nonzero(rows.seen)))
    size = rows.count - most
    # This fades fast as rows are added, and keeps a fit to few of them from being flat.
    point_variance = rounding_variance + (rows.dimension / (size + rows.dimension)) ** 2
    gaussian, nearest = unit_gaussian(engine, xp.zeros(rows.dimension)), xp.zeros(rows.count, dtype=xp.bool)
    for step in range(CONCENTRATION_STEPS + 1):
        expected = rows.expected(gaussian)
        # As though each row had been left out of the fit, so that those that were have no handicap.
        inflation = xp.where(nearest, 1 / xp.maximum(1 - (expected.distance_squared + 1) / size, 1e-3), 1.0)
        sizes = xp.sqrt(inflation * expected.distance_squared / xp.maximum(rows.seen, 1.0))
        earlier, nearest = nearest, sizes <= xp.sort(sizes)[size - 1]
        if step == CONCENTRATION_STEPS or not any_true(engine, earlier != nearest):
            break
        summary = summary_of(runner, expected.rows, xp.astype(nearest, xp.float64))
        gaussian = maximised(engine, summary, expected.uncertainty, point_variance)
    far = sizes > outlier_threshold(runner.to_host(sizes), most, DISTANCE_GAP)

    precision = gaussian.precision.matrix()[0, ...] / gaussian.precision.scales()
    largest = inflation * xp.max(xp.abs(xp.matmul(expected.rows - gaussian.mean, precision)), axis=1)
    most -= int(xp.count_nonzero(far))
    return far | (largest > outlier_threshold(runner.to_host(largest[~far]), most, Z_GAP, FAR_Z))
