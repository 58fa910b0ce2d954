"""Standardising columns, so that default priors follow the data's units and origin."""

from collections.abc import Iterator
from typing import NamedTuple

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.status import failing, require
from gaussnode.engines.arrays import any_true
from gaussnode.engines.protocol import Array, Engine
from gaussnode.errors import Place

# One outlier would make all the rest look constant. So values this many sds out do not set the scale,
# if it is this much narrower without them. The second pair is for few rows or many fill values.
TRIMS = ((8.0, 0.5), (2.5, 1e-3))
MAX_TRIMS = 16
# Beyond this, sums of squares are no longer safe.
WIDEST_RANGE = 1e120

Bounds = tuple[Array, Array]


class Scaling(NamedTuple):
    """For each column (D). A constant column has a scale of 1."""

    centre: Array
    scale: Array
    constant: Array

    def apply(self, runner: Runner, x: Array) -> Array:
        """Standardise rows (N, D), and give them as columns (D, N)."""
        columns: Array = runner.device.xp.empty(x.shape[::-1])
        for rows, block in _blocks(runner, x):
            columns[:, rows] = ((block - self.centre) / self.scale).mT
        return columns


def scaling_of(runner: Runner, x: Array, weights: Array | None, place: Place) -> Scaling:
    """The mean and sd of the rows (N, D), less the values that lie far outside them. Weights are positive."""
    engine, xp = runner.device, runner.device.xp
    low, high = _extremes(runner, x)
    spread = high - low
    reason = "Column {coordinate} spans too many or too few orders of magnitude to be squared. Rescale it."
    unsafe = ~(spread < WIDEST_RANGE) | ((spread > 0) & (spread < 1 / WIDEST_RANGE))
    require(engine, failing(engine, unsafe[None, :], "out_of_range", reason), Place(place.pointer))

    centre, scale = _moments(runner, x, weights, low, None)
    top, bottom = high, low
    for reach, narrowing in TRIMS:
        for _ in range(MAX_TRIMS):
            if not any_true(engine, xp.maximum(top - centre, centre - bottom) > reach * scale):
                break
            kept_range = _extremes(runner, x, (centre - reach * scale, centre + reach * scale))
            # The range of the values that are kept shows cheaply where they are all equal, or not much narrower.
            kept_spread = kept_range[1] - kept_range[0]
            may_narrow = (kept_spread > 1 / WIDEST_RANGE) & (kept_spread < 32 * narrowing * scale)
            if not any_true(engine, may_narrow):
                break
            inner_centre, inner_scale = _moments(runner, x, weights, kept_range[0], kept_range)
            narrower = may_narrow & (inner_scale < narrowing * scale)
            if not any_true(engine, narrower):
                break
            changed = zip((inner_centre, inner_scale, *kept_range), (centre, scale, bottom, top), strict=True)
            centre, scale, bottom, top = (xp.where(narrower, new, old) for new, old in changed)
    constant = (spread == 0) | (scale == 0)
    return Scaling(xp.where(spread == 0, low, centre), xp.where(constant, 1.0, scale), constant)


def _moments(
    runner: Runner, x: Array, weights: Array | None, anchor: Array, within: Bounds | None
) -> tuple[Array, Array]:
    """The mean and sd of the values `within` bounds, in two passes from an `anchor` that is one of them."""
    engine, xp = runner.device, runner.device.xp

    def of_block(rows: Array, shares: Array | None) -> Results:
        deviations, kept = (rows - anchor).mT, xp.ones((1, rows.shape[0])) if shares is None else shares[None, :]
        if within is not None:
            kept = xp.where(((rows >= within[0]) & (rows <= within[1])).mT, kept, 0.0)
        first = deviations if shares is None and within is None else deviations * kept
        return {"n": xp.sum(kept, axis=1), "first": xp.sum(first, axis=1), "second": engine.dot(first, deviations)}

    for _ in range(2):
        sums = runner.sum(of_block, [x, weights], x.shape[1])
        shift = sums["first"] / sums["n"]
        anchor = anchor + shift
    return anchor, xp.sqrt(xp.maximum(sums["second"] / sums["n"] - shift * shift, 0.0))


def _blocks(runner: Runner, x: Array) -> Iterator[tuple[slice, Array]]:
    step = runner.device.rows_per_block(x.shape[1])
    for start in range(0, x.shape[0], step):
        rows = slice(start, min(start + step, x.shape[0]))
        yield rows, runner.device.arrange(x[rows, :])


def _extremes(runner: Runner, x: Array, within: Bounds | None = None) -> Bounds:
    xp = runner.device.xp
    low, high = xp.full(1, xp.inf), xp.full(1, -xp.inf)
    for _, block in _blocks(runner, x):
        above = block if within is None else xp.where(block >= within[0], block, xp.inf)
        below = block if within is None else xp.where(block <= within[1], block, -xp.inf)
        low, high = xp.minimum(low, xp.min(above, axis=0)), xp.maximum(high, xp.max(below, axis=0))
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
