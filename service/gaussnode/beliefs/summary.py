"""The count, mean and scatter of data."""

from typing import NamedTuple

from gaussnode.engines.arrays import any_true, share_of
from gaussnode.engines.linear import outer
from gaussnode.engines.protocol import Array, Engine


class Summary(NamedTuple):
    """Σw (B), the weighted mean (B, D), and Σw(x − mean)(x − mean)ᵀ (B, D, D)."""

    total: Array
    mean: Array
    scatter: Array


def merge(engine: Engine, first: Summary, second: Summary) -> Summary:
    """Chan's update. It starts from the heavier mean, so an empty side changes nothing."""
    xp = engine.xp
    total = first.total + second.total
    share = share_of(engine, xp.minimum(first.total, second.total), total)[:, None]
    first_is_heavier = (first.total >= second.total)[:, None]
    gap = xp.where(first_is_heavier, second.mean - first.mean, first.mean - second.mean)
    mean = xp.where(first_is_heavier, first.mean, second.mean) + share * gap
    between = gap * xp.sqrt(share * xp.maximum(first.total, second.total)[:, None])
    return Summary(total, mean, first.scatter + second.scatter + outer(between, between))


def recentred(engine: Engine, total: Array, centre: Array, first: Array, second: Array) -> Summary:
    """From Σw d and Σw ddᵀ, with d = x − `centre`."""
    xp = engine.xp
    shift = share_of(engine, first, total[:, None])
    between = shift * xp.sqrt(total)[:, None]
    scatter = second - outer(between, between)
    # All that is left of a constant column is the rounding of this subtraction.
    if any_true(engine, constant := engine.diagonal(scatter) < 1e-12 * engine.diagonal(second)):
        scatter = xp.where(constant[:, :, None] | constant[:, None, :], 0.0, scatter)
    return Summary(total, centre + shift, scatter)
