"""The probability of a rectangle under two correlated coordinates, with all its digits however small it is.

With y = ρx + s·e, where s = √(1 − ρ²), x and e are independent and the rectangle is a parallelogram. One of the two
is integrated exactly, and the other, t, by Gauss-Legendre quadrature. Nothing is subtracted, unlike in the usual
sum over four corners. t is x unless the sides would then be steep, which would make the integrand a step.
"""

from typing import NamedTuple

import numpy as np

from gaussnode.beliefs.scalar import LOG_2PI
from gaussnode.engines.arrays import EPSILON
from gaussnode.engines.protocol import Array, Engine, Namespace
from gaussnode.models.box.interval import UNBOUNDED, Intervals, log_mass, log_sum_exp

# What is this many nats below the largest density is lost in rounding.
NEGLIGIBLE = 40.0
# Enough for a panel over which a Gaussian or an exponential falls that far.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(28)
_RULE = np.stack([(_NODES + 1) / 2, np.log(_WEIGHTS / 2) - 0.5 * LOG_2PI])
# The numbers that an item has in one temporary, if it has the usual few panels.
WIDTH = 3 * len(_NODES)


class Region(NamedTuple):
    """The parallelogram. At t = `centre` + d, for d from −`left` to `right`, the other variable lies in the `fixed`
    interval, and in the `sliding` one less `slope`·d. `centre` is the t of the point nearest to the origin.
    """

    centre: Array
    left: Array
    right: Array
    slope: Array
    fixed: Intervals
    sliding: Intervals
    is_pointed: Array
    """Whether the two intervals cease to overlap at the ends of d."""


def log_probability(engine: Engine, x: Intervals, y: Intervals, correlation: Array, residual_sd: Array) -> Array:
    """All are (B). `residual_sd` is s, whose digits the correlation does not hold when it is near ±1."""
    xp = engine.xp
    y = _chosen(xp, correlation < 0, Intervals(-y.upper, -y.lower, y.width), y)
    x, y = _chosen(xp, x.width <= y.width, x, y), _chosen(xp, x.width <= y.width, y, x)
    region = _region(xp, x, y, xp.abs(correlation), xp.maximum(residual_sd, 1 / UNBOUNDED))
    logs = _integral(engine, region, _panel_ends(xp, region))
    if not xp.count_nonzero(residual_sd == 0):
        return logs
    lower, upper = xp.maximum(x.lower, y.lower), xp.minimum(x.upper, y.upper)
    # Intervals that overlap only by rounding touch.
    overlap = xp.where(upper - lower > 8 * EPSILON * xp.abs(lower), upper - lower, 0.0)
    width = xp.where((lower == x.lower) & (upper == x.upper), x.width, overlap)
    return xp.where(residual_sd == 0, engine.fuse(log_mass)(lower, upper, width), logs)


def _chosen(xp: Namespace, where: Array, first: Intervals, second: Intervals) -> Intervals:
    return Intervals(*(xp.where(where, one, other) for one, other in zip(first, second, strict=True)))


def _clipped(xp: Namespace, value: Array, lower: Array | float, upper: Array | float) -> Array:
    return xp.minimum(xp.maximum(value, lower), upper)


def _region(xp: Namespace, x: Intervals, y: Intervals, rho: Array, s: Array) -> Region:
    """For ρ ≥ 0, and an x that is no wider than y."""
    shortfall, zero = s * s / (1 + rho), xp.zeros_like(x.lower)

    def residual(y_value: Array, x_value: Array) -> Array:
        """e, by way of 1 − ρ. An unbounded y leaves it unbounded."""
        e = _clipped(xp, ((y_value - x_value) + shortfall * x_value) / s, -UNBOUNDED, UNBOUNDED)
        return xp.where(xp.abs(y_value) < UNBOUNDED, e, y_value)

    nearest_x = _clipped(xp, rho * _clipped(xp, zero, y.lower, y.upper), x.lower, x.upper)
    e = Intervals(residual(y.lower, nearest_x), residual(y.upper, nearest_x), xp.minimum(y.width / s, UNBOUNDED))
    nearest_e = _clipped(xp, zero, e.lower, e.upper)
    over_e = (rho > s) & (rho * x.width > s)

    left = xp.minimum(nearest_x - x.lower, x.width)
    right = xp.where(x.width < 1, x.width - left, x.upper - nearest_x)
    x_given_e = Intervals((y.lower - s * nearest_e) / rho, (y.upper - s * nearest_e) / rho, y.width / rho)
    return Region(
        xp.where(over_e, nearest_e, nearest_x),
        xp.where(over_e, nearest_e - residual(y.lower, x.upper), left),
        xp.where(over_e, residual(y.upper, x.lower) - nearest_e, right),
        xp.where(over_e, s / rho, rho / s),
        _chosen(xp, over_e, x, Intervals(zero - UNBOUNDED, zero + UNBOUNDED, zero + UNBOUNDED)),
        _chosen(xp, over_e, x_given_e, e),
        over_e,
    )


def _panel_ends(xp: Namespace, region: Region) -> Array:
    """The d (B, 7), ascending, between which the integrand is smooth and falls by no more than is negligible."""
    centre, left, right, slope, fixed, sliding, is_pointed = region
    fixed_distance = xp.maximum(xp.maximum(fixed.lower, -fixed.upper), 0.0)
    distance = xp.maximum(xp.maximum(sliding.lower, -sliding.upper), fixed_distance)

    # The region's extent within a circle about the origin. Each of three lines limits it, to the left and the right.
    sides = xp.asarray([-1.0, 1.0])[:, None, None]
    offsets = xp.stack([fixed_distance, sliding.lower, -sliding.upper])
    rates = sides * xp.stack([0 * slope, -slope, slope])
    square, linear = 1 + rates * rates, sides * centre + offsets * rates
    room = 2 * NEGLIGIBLE + (distance - offsets) * (distance + offsets)
    root = xp.sqrt(linear * linear + square * room)
    reach = xp.where(linear > 0, room / (root + linear), (root - linear) / square)
    reach = xp.min(xp.where((reach > 0) & (offsets + rates * reach >= 0), reach, UNBOUNDED), axis=1)
    first, last = -xp.minimum(reach[0, :], left), xp.minimum(reach[1, :], right)

    corners = [(sliding.lower - fixed.lower) / slope, (sliding.upper - fixed.upper) / slope]
    # Far out, the mass of an interval that opens from a point is all there within a short way.
    opening = NEGLIGIBLE / (slope * distance)
    is_sudden = is_pointed & (opening < last - first)
    openings = [xp.where(is_sudden, opening - left, 0.0), xp.where(is_sudden, right - opening, 0.0)]
    has_corners = [is_pointed & (fixed.lower > -UNBOUNDED), is_pointed & (fixed.upper < UNBOUNDED)]
    corners = [xp.where(has, corner, 0.0) for has, corner in zip(has_corners, corners, strict=True)]
    ends = xp.stack([first, last, 0 * first, *corners, *openings], axis=1)
    return xp.sort(_clipped(xp, ends, first[:, None], last[:, None]), axis=1)


def _integral(engine: Engine, region: Region, ends: Array) -> Array:
    xp, lengths = engine.xp, ends[:, 1:] - ends[:, :-1]
    is_panel, rule = lengths > 0, xp.asarray(_RULE)
    items, length = xp.nonzero(is_panel)[0], lengths[is_panel][:, None]
    # A pointed region's width is the distance from its nearer point, which keeps its digits there.
    left, right = (xp.where(region.is_pointed, each, xp.inf) for each in (region.left, region.right))
    widest = xp.minimum(region.fixed.width, region.sliding.width)
    columns = [region.centre, left, right, region.slope, widest, *region.fixed[:2], *region.sliding[:2]]
    taken = xp.take(xp.stack(columns), items, axis=1)
    centre, left, right, slope, widest, lower, upper, low, high = (taken[row, :, None] for row in range(len(columns)))

    d = ends[:, :-1][is_panel][:, None] + length * rule[0, :]
    t, slid = centre + d, slope * d
    width = xp.minimum(widest, xp.maximum(slope, 1e-300) * xp.minimum(left + d, right - d))
    inner = engine.fuse(log_mass)(xp.maximum(lower, low - slid), xp.minimum(upper, high - slid), width)
    panels = xp.full(lengths.shape, -xp.inf)
    panels[is_panel] = log_sum_exp(xp, inner - 0.5 * t * t + rule[1, :]) + xp.log(length[:, 0])
    return log_sum_exp(xp, panels)
