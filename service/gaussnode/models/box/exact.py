"""The part of a box's probability that needs no sampling.

A coordinate with no bound drops out. One that is uncorrelated with all the other bounded ones is a factor of its own.
The rest are *coupled*: two of them have an exact answer, and more are sampled.
"""

from typing import NamedTuple

from gaussnode.batching.items import replaced, take_items
from gaussnode.engines.arrays import EPSILON, all_true, any_true, with_batch
from gaussnode.engines.protocol import Array, Engine, Namespace
from gaussnode.models.box import pair
from gaussnode.models.box.interval import UNBOUNDED, Intervals, log_mass


class Spread(NamedTuple):
    """A covariance, as the `sds` (B, D) and a root (B, D, R) of the correlations. A diagonal one has no root."""

    sds: Array
    root: Array | None = None
    entries: Array | None = None
    """The covariance itself, if that is what was sent, since a root has lost some of its digits."""
    rounding: Array | None = None
    """(B), beside `entries`: the share of an sd that their rounding could give to a direction that has none."""


class Exact(NamedTuple):
    """For each item (B). The probability of the coordinates that are `left` (B, D) is still to be multiplied in."""

    log_probability: Array
    relative_error: Array
    intervals: Intervals
    left: Array | None = None


def rounding_error(xp: Namespace, log_probability: Array) -> Array:
    """At z sds, rounding z moves a tail by z² times as large a share, and z² is about −2 ln p."""
    return xp.where(log_probability > -xp.inf, EPSILON * (128 - 16 * log_probability), 0.0)


def exact_part(engine: Engine, mean: Array, spread: Spread, lower: Array, upper: Array) -> Exact:
    """The bounds (B, D) are infinite where there are none."""
    xp = engine.xp
    intervals = _standardised(xp, mean, spread.sds, lower, upper)
    logs = engine.fuse(log_mass)(*intervals)
    if spread.root is None or logs.shape[1] == 1:
        total = xp.sum(logs, axis=1)
        return Exact(total, rounding_error(xp, total), intervals)
    is_bounded = (intervals.lower > -UNBOUNDED) | (intervals.upper < UNBOUNDED)
    is_coupled = _coupled(engine, spread.root, spread.entries, is_bounded & xp.all(logs > -xp.inf, axis=1)[:, None])
    total, coupled = xp.sum(xp.where(is_coupled, 0.0, logs), axis=1), xp.count_nonzero(is_coupled, axis=1)
    error, is_pair = rounding_error(xp, total), coupled == 2
    if all_true(engine, is_pair):
        more, more_error = _of_pairs(engine, spread, intervals, is_coupled)
        return Exact(total + more, error + more_error, intervals)
    if any_true(engine, is_pair):
        pairs = take_items(engine, (spread, intervals, is_coupled), xp.nonzero(is_pair)[0])
        more, more_error = (replaced(engine, xp.zeros(1), is_pair, each) for each in _of_pairs(engine, *pairs))
        total, error = total + more, error + more_error
    return Exact(total, error, intervals, is_coupled & ~is_pair[:, None] if any_true(engine, coupled > 2) else None)


def _standardised(xp: Namespace, mean: Array, sds: Array, lower: Array, upper: Array) -> Intervals:
    if lower.shape != upper.shape:
        lower, upper = xp.broadcast_arrays(lower, upper)
    low, high = (lower - mean) / sds, (upper - mean) / sds
    # A coordinate with no spread is in bounds if it is on one.
    low = xp.where((sds == 0) & (lower == mean), -UNBOUNDED, xp.minimum(xp.maximum(low, -UNBOUNDED), UNBOUNDED))
    high = xp.where((sds == 0) & (upper == mean), UNBOUNDED, xp.minimum(xp.maximum(high, -UNBOUNDED), UNBOUNDED))
    width = (upper - lower) / sds
    return Intervals(low, high, xp.where(width < UNBOUNDED, width, high - low))


def _coupled(engine: Engine, root: Array, entries: Array | None, is_bounded: Array) -> Array:
    xp = engine.xp
    is_linked = ((engine.gram(root) if entries is None else entries) != 0) & ~xp.eye(root.shape[1], dtype=xp.bool)
    if root.shape[1] == 2:
        return xp.broadcast_to(is_linked[:, 0, 1:] & is_bounded[:, :1] & is_bounded[:, 1:], is_bounded.shape)
    return is_bounded & xp.any(is_linked & is_bounded[:, None, :], axis=2)


def _of_pairs(engine: Engine, spread: Spread, intervals: Intervals, is_coupled: Array) -> tuple[Array, Array]:
    """The log-probability and its error, for items that have two coupled coordinates."""
    xp, (_, root, entries, rounding), (count, size) = engine.xp, spread, is_coupled.shape
    assert root is not None
    if size > 2:
        columns = xp.reshape(xp.nonzero(is_coupled)[1], (count, 2))
        intervals = Intervals(*(xp.take_along_axis(each, columns, axis=1) for each in intervals))
        root = _rows(engine, root, columns)
        entries = None if entries is None else _rows(engine, _rows(engine, entries, columns).mT, columns)
    correlation, residual_sd = _from_root(engine, root) if entries is None else _from_entries(xp, entries)
    if rounding is not None:
        # The thinner direction has a variance of 1 − |ρ|, which is s²/2 when it is small.
        residual_sd = xp.where(residual_sd > 2**0.5 * rounding, residual_sd, 0.0)
    x, y = (Intervals(*(each[:, column] for each in intervals)) for column in (0, 1))
    logs = pair.log_probability(engine, x, y, correlation, residual_sd)
    # Bounds are rounded in sds. That counts in residual sds, if the box holds only a sliver of its marginal's tail.
    distance = xp.maximum(xp.max(xp.maximum(intervals.lower, -intervals.upper), axis=1), 0.0)
    share = xp.exp(xp.minimum(logs + 0.5 * distance * distance, 0.0))
    return logs, rounding_error(xp, logs) / xp.where(residual_sd > 0, xp.maximum(residual_sd, share), 1.0)


def _rows(engine: Engine, matrices: Array, indices: Array) -> Array:
    xp, count = engine.xp, indices.shape[0]
    everywhere = xp.broadcast_to(indices[:, :, None], (count, 2, matrices.shape[2]))
    return xp.take_along_axis(with_batch(engine, matrices, count), everywhere, axis=1)


def _from_root(engine: Engine, root: Array) -> tuple[Array, Array]:
    """ρ and √(1 − ρ²)."""
    xp, first, second = engine.xp, root[:, 0, :], root[:, 1, :]
    correlation = xp.sum(first * second, axis=1)
    residual = second - correlation[:, None] * first
    residual_sd = xp.sqrt(xp.sum(residual * residual, axis=1))
    # A residual that is only the rounding of that subtraction is none.
    return correlation, xp.where(xp.any(xp.abs(residual) > 8 * EPSILON * xp.abs(second), axis=1), residual_sd, 0.0)


def _from_entries(xp: Namespace, entries: Array) -> tuple[Array, Array]:
    """Likewise, from the exact determinant."""
    # Powers of two bring the variances near 1, and round nothing.
    first, second = (2.0 ** -xp.floor(0.5 * xp.log2(entries[:, i, i])) for i in (0, 1))
    a, b, c = entries[:, 0, 0] * first * first, entries[:, 1, 1] * second * second, entries[:, 0, 1] * first * second
    determinant = (a * b - c * c) + (_lost_in_product(a, b) - _lost_in_product(c, c))
    return c / xp.sqrt(a * b), xp.sqrt(xp.maximum(determinant, 0.0) / (a * b))


def _lost_in_product(a: Array, b: Array) -> Array:
    """ab less its rounded value, from halves whose products are exact (Dekker, 1971)."""
    a_high, b_high = (each * (2**27 + 1) - (each * (2**27 + 1) - each) for each in (a, b))
    a_low, b_low = a - a_high, b - b_high
    result: Array = ((a_high * b_high - a * b) + a_high * b_low + a_low * b_high) + a_low * b_low
    return result
