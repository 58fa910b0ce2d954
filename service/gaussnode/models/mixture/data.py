"""A mixture's rows, standardised so that the default prior and the background follow their units and origin."""

from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.batching.patterns import Group, group_rows
from gaussnode.engines.arrays import any_true
from gaussnode.engines.protocol import Array
from gaussnode.errors import Place, refusal
from gaussnode.models.columns import Tally, tally

X = Place("/x")
# A far value in more than this share of the rows is a cluster, and no fill value.
MOST_FILLED = 0.25
# The least variance of a row, as a share of its column's.
POINT_VARIANCE = 1e-8
# Beyond this, sums of squares are no longer safe.
WIDEST_RANGE = 1e120
# The central ranges that may set a scale, with their lengths in a Gaussian's sds. The first that is not 0 does.
CENTRAL_RANGES = ((0.25, 1.349), (0.05, 3.29), (0.0, 6.0))


class Column(NamedTuple):
    """Values outside `low` to `high` are fill values."""

    centre: float
    scale: float
    low: float
    high: float
    step: float
    """The rounding step, in standardised units like the next."""
    point_variance: float


class Data(NamedTuple):
    """The rows that have weight and a value, as `columns` (D, N) in which NaN is a null or a fill value."""

    columns: Array
    weights: Array | None
    groups: list[Group]
    """The rows by their count of NaN. There are no groups if every row is complete."""
    total: float
    centre: Array
    """On the host, like the next three."""
    scale: Array
    steps: Array
    point_variance: Array
    jacobian: float
    """What standardising took off the cost."""
    kept: Array
    """For each row that was sent, whether it is here."""
    filled: Array
    """For each row that was sent, whether it has a fill value."""


def standardised(runner: Runner, x: Array, weights: Array | None, has_prior: bool) -> Data:
    """With a prior of the user's own, the rows are taken as they are: exact, and free of fill values."""
    engine, xp, (count, dimension) = runner.device, runner.device.xp, x.shape
    if count == 0 or (weights is not None and not any_true(engine, weights > 0)):
        raise refusal("degenerate_data", "There are no rows with any weight. Send some.", X.pointer)
    columns, step = xp.empty((dimension, count)), engine.rows_per_block(dimension)
    for rows in (slice(start, min(start + step, count)) for start in range(0, count, step)):
        columns[:, rows] = x[rows, :].mT
    described, fills, has_gaps, varies = [], xp.zeros(count), weights is not None, False
    for index in range(dimension):
        runner.watch.checkpoint()
        values = columns[index, :]
        every = tally(engine, values, weights)
        real = every if has_prior else every.without_fill_values(MOST_FILLED)
        described.append(column := _described(real, index))
        if real is not every or weights is not None:
            outside = (values < column.low) | (values > column.high)
            fills, values = fills + xp.astype(outside, xp.float64), xp.where(outside, xp.nan, values)
        columns[index, :] = (values - column.centre) / column.scale
        has_gaps |= real.total != count
        varies |= real.values.shape[0] > 1
    kept, filled, groups = xp.ones(count, dtype=xp.bool), fills > 0, list[Group]()
    if has_gaps:
        # Where half a row is fill values the rest may be too, in columns so wide that they do not stand out.
        kept = ~xp.all(xp.isnan(columns), axis=0) & (fills < dimension / 2)
        if weights is not None:
            kept, filled = kept & (weights > 0), filled & (weights > 0)
            weights = weights[kept]
        columns = xp.take(columns, xp.nonzero(kept)[0], axis=1)
        groups = group_rows(engine, missing) if any_true(engine, missing := xp.isnan(columns.mT)) else []
    total = float(columns.shape[1] if weights is None else xp.sum(weights))
    centre, scale, _, _, steps, variance = np.array(described).T.copy()
    if not has_prior:
        _require_a_scale(total, not varies)
    seen = np.full(dimension, total)
    if groups:
        shares = xp.ones(1) if weights is None else weights
        seen = runner.to_host(xp.sum(xp.where(xp.isnan(columns), 0.0, shares), axis=1))
    jacobian = float(seen @ np.log(scale))
    variance *= not has_prior
    return Data(columns, weights, groups, total, centre, scale, steps, variance, jacobian, kept, filled)


def _described(values: Tally, index: int) -> Column:
    if not (distinct := values.values.shape[0]):
        raise refusal("degenerate_data", f"Column {index} has only nulls. Drop it.", X.pointer)
    low, high = values.bounds()
    if distinct == 1:
        return Column(high, 1.0, low, high, 0.0, POINT_VARIANCE)
    if not 1 / WIDEST_RANGE < high - low < WIDEST_RANGE:
        reason = f"Column {index} spans too many or too few orders of magnitude to be squared. Rescale it."
        raise refusal("out_of_range", reason, X.pointer)

    def central_range(share: float) -> tuple[float, float]:
        # Ties go outward at both ends, so that a change of sign changes nothing else.
        return values.quantile(share - 1e-12), values.quantile(1 - share + 1e-12)

    spreads = ((top - bottom) / sds for share, sds in CENTRAL_RANGES for bottom, top in [central_range(share)])
    scale = max(next(filter(None, spreads)), (high - low) / WIDEST_RANGE, 1 / WIDEST_RANGE)
    step = values.rounding_step() / scale
    # The range that the values would cover at their usual spacing, which gaps between clusters do not widen.
    local_spread = min(values.median_gap() * distinct / scale, 1.0)
    variance = max(step**2 / 12, POINT_VARIANCE * local_spread**2, 1 / WIDEST_RANGE)
    return Column(sum(central_range(0.5)) / 2, scale, low, high, step, variance)


def _require_a_scale(total: float, constant: bool) -> None:
    if constant:
        reason = "Every row is the same, so the data has no scale. Send a `prior`."
        raise refusal("degenerate_data", reason, X.pointer)
    if total < 2:
        reason = f"The weights count rows, and add up to only {total:.3g}. Scale them to add up to the number of rows."
        raise refusal("degenerate_data", reason, "/weights")
