"""Standardising columns, so that default priors follow the data's units and origin."""

from collections.abc import Iterator
from typing import NamedTuple

from gaussnode.errors import Place
from gaussnode.maths.arrays import any_true, refuse_items
from gaussnode.maths.engine import Array, Engine, Results
from gaussnode.maths.rows import sum_rows

# Values this many sds out do not set the scale: one wild value would make all the rest look constant.
FAR_OUT = 8.0
MAX_TRIMS = 8
# Beyond this, sums of squares are no longer safe.
WIDEST_RANGE = 1e120


class Scaling(NamedTuple):
    """For each column (D). A constant column has a scale of 1."""

    centre: Array
    scale: Array
    constant: Array

    def apply(self, engine: Engine, x: Array) -> Array:
        """Standardise rows (N, D), and give them as columns (D, N)."""
        columns: Array = engine.xp.empty(x.shape[::-1])
        for rows, block in _blocks(engine, x):
            columns[:, rows] = ((block - self.centre) / self.scale).mT
        return columns


def scaling_of(engine: Engine, x: Array, weights: Array | None, place: Place) -> Scaling:
    """The mean and sd of the rows (N, D), less the values that lie far outside them. Weights are positive."""
    xp = engine.xp
    low, high = _extremes(engine, x)
    spread = high - low
    reason = "Column {coordinate} spans too many or too few orders of magnitude to be squared. Rescale it."
    unsafe = ~(spread < WIDEST_RANGE) | ((spread > 0) & (spread < 1 / WIDEST_RANGE))
    refuse_items(engine, unsafe[None, :], Place(place.pointer), "out_of_range", reason)

    def moments(centre: Array, reach: Array | None) -> tuple[Array, Array]:
        def of_block(rows: Array, shares: Array | None) -> Results:
            deviations = (rows - centre).mT
            kept = xp.ones((1, rows.shape[0])) if shares is None else shares[None, :]
            if reach is not None:
                kept = xp.where(xp.abs(deviations) <= reach[:, None], kept, 0.0)
            first = deviations if shares is None and reach is None else deviations * kept
            return {"n": xp.sum(kept, axis=1), "first": xp.sum(first, axis=1), "second": engine.dot(first, deviations)}

        sums = sum_rows(engine, of_block, [x, weights], x.shape[1])
        shift = sums["first"] / sums["n"]
        return centre + shift, xp.sqrt(xp.maximum(sums["second"] / sums["n"] - shift * shift, 0.0))

    centre, scale = moments(moments(low, None)[0], None)
    for _ in range(MAX_TRIMS):
        reach = FAR_OUT * scale
        if not any_true(engine, xp.maximum(high - centre, centre - low) > reach):
            break
        rough = moments(centre, reach)[0]
        inner_centre, inner_scale = moments(rough, reach)
        # Only a much narrower bulk counts, and one that is all a single value is no bulk.
        narrower = (inner_scale < 0.5 * scale) & (inner_scale > 1e-14 * xp.abs(rough)) & (inner_scale > 1e-60 * scale)
        if not any_true(engine, narrower):
            break
        centre, scale = xp.where(narrower, inner_centre, centre), xp.where(narrower, inner_scale, scale)
    constant = (spread == 0) | (scale == 0)
    return Scaling(xp.where(spread == 0, low, centre), xp.where(constant, 1.0, scale), constant)


def _blocks(engine: Engine, x: Array) -> Iterator[tuple[slice, Array]]:
    step = engine.rows_per_block(x.shape[1])
    for start in range(0, x.shape[0], step):
        rows = slice(start, min(start + step, x.shape[0]))
        yield rows, engine.arrange(x[rows, :])


def _extremes(engine: Engine, x: Array) -> tuple[Array, Array]:
    xp = engine.xp
    low = high = x[0, :]
    for _, block in _blocks(engine, x):
        low, high = xp.minimum(low, xp.min(block, axis=0)), xp.maximum(high, xp.max(block, axis=0))
    return low, high


class Grain(NamedTuple):
    """How finely a column was recorded."""

    rounding_variance: float
    """δ²/12 if at most half the values are distinct, with δ the smallest gap between them; else 0."""
    local_spread: float
    """The range that the values would cover at their usual spacing. Outliers and gaps do not widen it."""


def grain_of(engine: Engine, values: Array, count: float) -> Grain:
    """`count` is the number of observations that the `values` (N) stand for."""
    xp = engine.xp
    ordered = xp.sort(values)
    gaps = (ordered[1:] - ordered[:-1]) if values.shape[0] > 1 else ordered - ordered
    # Values that differ only in their last bits are one reading, computed in two ways.
    gaps = gaps[gaps > 1e-15 * xp.abs(ordered[: gaps.shape[0]])]
    distinct = gaps.shape[0] + 1
    if distinct == 1:
        return Grain(0.0, 0.0)
    typical = xp.sort(gaps[:: 1 + distinct // 2048])
    rounded = distinct <= count / 2
    return Grain(rounded * float(xp.min(gaps)) ** 2 / 12, float(typical[typical.shape[0] // 2]) * distinct)
