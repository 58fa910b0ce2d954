"""Making a series ready for the filter: its fill values, stuck runs, rounding step, centre and scale."""

import math
from typing import NamedTuple

import numpy as np

from gaussnode.engines.protocol import Array, Engine
from gaussnode.models.columns import MOST_FILL_VALUES, Tally, tally
from gaussnode.models.volatility.filter import GAP, NEW, REPEAT, STUCK

FEWEST_VALUES = 3
MOST_FILL_SHARE = 0.5
# Differences of readings keep the readings' rounding error. Within this share of the values' spread, two are equal.
SAME_MOVE = 1e-7
# A stuck run is at least this many times as long as any that is not.
CLEAR_RATIO = 3
# The median of a standard normal's size.
MEDIAN_SIZE = 0.6745


class Unfit(Exception):
    """The series has nothing to fit. The message says why."""


class Units(NamedTuple):
    """What is known of a series before its fit, in its own units. Each is (B, 1)."""

    centre: Array
    scale: Array
    rounding_step: Array
    stuck_run_length: Array


def run_lengths(y: Array, tolerance: Array | float, last_value: Array, last_length: Array) -> Array:
    """For each step of (B, T), how many equal values end there. A gap ends no run, and has the length before it."""
    present, values = ~np.isnan(y), latest(y, last_value)
    starts = present & ~(np.abs(y - values[:, :-1]) <= tolerance)
    count = np.cumsum(present, axis=1) + last_length
    result: Array = count - np.maximum.accumulate(np.where(starts, count - 1, 0), axis=1)
    return result


def latest(y: Array, first: Array) -> Array:
    """(B, 1 + T): `first`, and then at each step the latest value that is no gap."""
    y = np.concatenate([first, y], axis=1)
    steps = np.maximum.accumulate(np.where(np.isnan(y), 0, np.arange(y.shape[1])), axis=1)
    return np.take_along_axis(y, steps, axis=1)


def kinds_of(lengths: Array, present: Array, stuck: Array) -> Array:
    kinds: Array = np.where(present, np.where(stuck, STUCK, np.where(lengths > 1, REPEAT, NEW)), GAP)
    return kinds.astype(np.int8)


def prepare(engine: Engine, y: Array, stuck_run_length: int | None) -> tuple[Units, Array, Array, Array]:
    """Of one series (T): its units, and where it has stuck values, fill values, and values that the fit learns from.

    The last value is left out of all this, or a larger one could lower the forecast. It is taken in only if all the
    others are equal.
    """
    present = np.flatnonzero(~np.isnan(y))
    stuck, fill, used = np.zeros((3, len(y)), bool)
    for steps in (present[:-1], present) if len(present) >= FEWEST_VALUES else ():
        values = y[steps]
        counted = _merged(exact := tally(engine, values), resolution := _resolution(exact))
        lengths = np.diff(np.flatnonzero(np.concatenate([[True], np.abs(np.diff(values)) > resolution, [True]])))
        least_stuck = stuck_run_length or _least_stuck_run(counted, lengths)
        low, high = counted.without_fill_values(MOST_FILL_SHARE).bounds()
        stuck[steps] = np.repeat(lengths >= least_stuck, lengths)
        fill[steps] = (values < low - resolution) | (values > high)
        used[steps] = ~stuck[steps] & ~fill[steps]
        if not used[steps].all():
            counted = _merged(tally(engine, y[used]), resolution)
        if len(counted.values) > 1:
            centre, step = counted.quantile(0.5), _rounding_step(counted)
            scale = max(np.median(np.abs(y[used] - centre)) / MEDIAN_SIZE, step, counted.median_gap())
            units = np.array([centre, scale, step, min(least_stuck, 2**53)], float)
            return Units(*units[:, None, None]), stuck, fill, used
    raise Unfit(
        f"Of {len(y)} steps, {len(y) - len(present)} are gaps and {stuck.sum()} are stuck on one value. "
        f"A fit needs at least {FEWEST_VALUES} others that are not all equal. In a batch, each row is a series."
    )


def _resolution(counted: Tally) -> float:
    """The difference within which two values are equal. Neither glitches nor a majority of zeros set it."""
    values, quarter, sound = counted.values, len(counted.values) // 4, counted.without_fill_values(MOST_FILL_SHARE)
    low, middle, high = map(sound.quantile, (0.01, 0.5, 0.99))
    # The quartiles of a few distinct values could be fill values.
    between_quartiles = values[-1 - quarter] - values[quarter] if quarter > MOST_FILL_VALUES else 0.0
    return float(SAME_MOVE * max(between_quartiles, min(high - middle, middle - low)))


def _merged(counted: Tally, resolution: float) -> Tally:
    """With the values in each cell of this width counted as the largest of them."""
    if len(counted.values) < 2 or not resolution:
        return counted
    cells = np.round((counted.values - counted.quantile(0.5)) / resolution)
    last_of_cell = np.append((cells[1:] != cells[:-1]) | np.isinf(cells[1:]), True)
    return Tally(counted.engine, counted.values[last_of_cell], counted.cumulative[last_of_cell])


def _least_stuck_run(counted: Tally, lengths: Array) -> int:
    """The shortest run that is too long for chance, and stands well clear of the shorter runs.

    A value with a share p of T steps runs to a length L by chance unless p^(L − 1) < T⁻². But rounded values repeat far
    more in a quiet spell, and such runs come in every length.
    """
    count = counted.total
    share = min(max(counted.counts().max(), 2), count - 1) / count
    least = math.floor(2 - 2 * math.log(count) / math.log(share))
    for length in np.flatnonzero(np.bincount(lengths)).tolist():
        if length < least:
            least = max(least, CLEAR_RATIO * length)
    return least


def _rounding_step(counted: Tally) -> float:
    """The column's own, or the width of the cell that its commonest value must stand for, if that is wider.

    That cell reaches out to where it holds as many other values as there are repeats. This gives the typical step where
    the step varies, as in log returns of a price on a tick. It also keeps the zeros of idle days from passing for calm.
    """
    counts = counted.counts()
    if counts[commonest := counts.argmax()] < 3:
        return counted.rounding_step()
    distances = np.abs(counted.values - counted.values[commonest])
    order = np.argsort(distances)[1:]
    others = np.cumsum(counts[order])
    reach = distances[order[np.searchsorted(others, min(counts[commonest], others[-1] / 2))]]
    # On an even grid, the reach is one step and so is the nearest value.
    return float(max(counted.rounding_step(), 2 * reach - distances[order[0]]))
