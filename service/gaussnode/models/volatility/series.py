"""Making a series ready for the filter: its fill values, stuck runs, rounding step, centre and scale."""

import math
from typing import NamedTuple

import numpy as np

from gaussnode.engines.protocol import Array, Engine
from gaussnode.models.columns import Tally, tally
from gaussnode.models.volatility.filter import GAP, NEW, REPEAT, STUCK

FEWEST_VALUES = 3
MOST_FILL_SHARE = 0.25
# Differences of readings keep the readings' rounding error. Within this share of the values' span, two are equal.
SAME_MOVE = 1e-9
# The values on each side of a run that show whether repeats are common there.
NEIGHBOURS = 20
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
    present, steps = ~np.isnan(y), np.arange(y.shape[1])
    values = latest(y, last_value)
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

    The last value has no say in any of these for the others, or a larger one could lower the forecast.
    """
    present = np.flatnonzero(~np.isnan(y))
    stuck, fill, used = np.zeros((3, len(y)), bool)
    for steps in (present[:-1], present) if len(present) >= FEWEST_VALUES else ():
        values = y[steps]
        counted = _merged(tally(engine, values))
        low, high = counted.without_fill_values(MOST_FILL_SHARE).bounds()
        stuck[steps] = _stuck(counted, values, stuck_run_length)
        fill[steps] = (values < low) | (values > high)
        used[steps] = ~stuck[steps] & ~fill[steps]
        if not used[steps].all():
            counted = _merged(tally(engine, y[used]))
        if len(counted.values) > 1:
            return _units(counted, y[used], stuck_run_length), stuck, fill, used
    raise Unfit(
        f"Of {len(y)} steps, {len(y) - len(present)} are gaps and {stuck.sum()} are stuck on one value. "
        f"A fit needs at least {FEWEST_VALUES} others that are not all equal. In a batch, each row is a series."
    )


def _merged(counted: Tally) -> Tally:
    values = counted.values
    if len(values) < 2:
        return counted
    end = len(values) // 4
    last_of_value = np.append(np.diff(values) > SAME_MOVE * (values[-1 - end] - values[end]), True)
    return Tally(counted.engine, values[last_of_value], counted.cumulative[last_of_value])


def _too_long(share: Array, count: float) -> Array:
    """The least length L of a run that is no accident, for a value with this share p: p^(L − 1) < count⁻²."""
    result: Array = np.floor(2 + 2 * math.log(count) / np.log(1 / np.minimum(share, 1 - 1 / count)))
    return result


def _stuck(counted: Tally, values: Array, stuck_run_length: int | None) -> Array:
    codes = np.searchsorted(counted.values, values) if len(counted.values) < len(values) else np.arange(len(values))
    starts = np.flatnonzero(np.diff(codes, prepend=-1))
    lengths = np.diff(starts, append=len(values))
    if stuck_run_length:
        return np.repeat(lengths >= stuck_run_length, lengths)
    stuck = lengths >= _too_long(counted.counts()[codes[starts]] / len(values), len(values))
    # Rounded values repeat more in a quiet spell, and then they also do so beside the run.
    runs = np.flatnonzero(stuck)
    first, length, offsets = starts[runs, None], lengths[runs, None], np.arange(NEIGHBOURS)
    beside = np.concatenate([first - 1 - offsets, first + length + offsets], axis=1)
    inside = (beside >= 0) & (beside < len(values))
    equal = inside & (codes[np.where(inside, beside, 0)] == codes[first])
    stuck[runs] = lengths[runs] >= _too_long(equal.sum(axis=1) / np.maximum(inside.sum(axis=1), 1), len(values))
    return np.repeat(stuck, lengths)


def _units(counted: Tally, values: Array, stuck_run_length: int | None) -> Units:
    counts, centre = counted.counts(), counted.quantile(0.5)
    step, commonest = counted.rounding_step(), counts.argmax()
    if counts[commonest] >= 3:
        # A value stands for a cell about it, at least as wide as holds half as many others. This is the typical step
        # where that varies, as in the log returns of a price on a tick.
        distances = np.abs(counted.values - counted.values[commonest])
        order = np.argsort(distances)[1:]
        others = np.cumsum(counts[order])
        step = max(step, distances[order[np.searchsorted(others, 0.5 * min(counts[commonest], others[-1]))]])
    scale = max(np.median(np.abs(values - centre)) / MEDIAN_SIZE, step, counted.median_gap())
    length = stuck_run_length or _too_long(max(counts[commonest], 2) / counted.total, counted.total)
    return Units(*np.array([centre, scale, step, length], float)[:, None, None])
