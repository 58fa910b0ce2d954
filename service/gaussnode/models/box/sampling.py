"""The weights of a plan's draws at the points of a shifted lattice. Their mean is the probability of the box."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from gaussnode.engines.protocol import Array, Engine, Namespace
from gaussnode.models.box.interval import Intervals, log_mass, log_sum_exp, one_sided_draw, tilted_draw
from gaussnode.models.box.lookahead import Warp
from gaussnode.models.box.plan import DEPENDENT

# So many variables get what the earlier ones contribute from one matrix product, which reads those once.
PANEL = 12


class Points(NamedTuple):
    """k·generator/size + offset, mod 1, for the k from `start` to `stop` and each of the `offsets` (variables, S)."""

    generator: Array
    size: int
    start: int
    stop: int
    offsets: Array


def log_weight_sums(
    engine: Engine,
    factor: Array,
    intervals: Intervals,
    tilt: Array,
    sides: Array | None,
    warp: Warp | None,
    first_rows: Sequence[int],
    points: Points,
) -> Array:
    """(B, S), for items whose variable j has the rows from `first_rows`[j] to the next. The last is not drawn.

    If each variable has one row with one bound, `sides` is 1 for a lower bound and −1 for an upper one.
    """
    xp, count, drawn = engine.xp, factor.shape[0], len(first_rows) - 2
    generator, size, start, stop, offsets = points
    lattice = xp.astype(generator[:, None] * xp.arange(start, stop) % size, xp.float64) / size
    shape = (count, offsets.shape[1], stop - start)
    draws, log_weight = xp.empty((count, drawn, shape[1] * shape[2])), xp.zeros((1, 1))
    shifts = from_earlier = xp.zeros((1, first_rows[1], 1))
    bounds = intervals.lower if sides is None else xp.where(sides > 0, intervals.lower, intervals.upper)
    for j, (first, end) in enumerate(pairwise(first_rows)):
        panel = j - j % PANEL
        if j > panel:
            shifts = engine.matmul(factor[:, first:end, panel:j], draws[:, panel:j, :])
        elif j:
            rows = slice(first, first_rows[min(j + PANEL, drawn + 1)])
            from_earlier = engine.matmul(factor[:, rows, :j], draws[:, :j, :])
        if panel:
            part = from_earlier[:, first - first_rows[panel] : end - first_rows[panel], :]
            shifts = shifts + part if j > panel else part
        lower, upper, width, shift = _intersection(xp, [each[:, first:end] for each in intervals], shifts)
        if j == drawn:
            log_weight = log_weight + engine.fuse(log_mass)(lower - shift, upper - shift, width)
        else:
            phase = xp.reshape(lattice[j, :] + offsets[j, :, None], (1, -1))
            rest = (shift, tilt[:, j : j + 1], phase, log_weight)
            if sides is None:
                draws[:, j, :], log_weight = engine.fuse(tilted_draw)(lower, upper, width, *rest)
            else:
                side = sides[:, j : j + 1]
                draws[:, j, :], log_weight = engine.fuse(one_sided_draw)(bounds[:, j : j + 1], side, *rest)
    if warp:
        z = engine.matmul(warp.matrix, draws, "lower") + warp.offset
        log_det = xp.sum(xp.log(engine.diagonal(warp.matrix)))
        log_weight = log_weight + (log_det + 0.5 * (engine.dot(draws.mT, draws.mT) - engine.dot(z.mT, z.mT)))
    return log_sum_exp(xp, xp.reshape(log_weight, shape) if drawn else xp.broadcast_to(log_weight[..., None], shape))


def _intersection(xp: Namespace, bounds: list[Array], shifts: Array) -> tuple[Array, Array, Array, Array]:
    """One variable's interval and shift, from those of its rows: (B, rows) and (B, rows, S·N)."""
    lower, upper, width = bounds
    if lower.shape[1] == 1:
        return lower, upper, width, shifts[:, 0, :]
    lows, highs = lower[:, :, None] - shifts, upper[:, :, None] - shifts
    low, high = xp.max(lows, axis=1), xp.min(highs, axis=1)
    # What the other rows cut from a row's own width, which keeps the digits of a narrow one.
    rest = width[:, :, None] - (low[:, None, :] - lows) - (highs - high[:, None, :])
    narrow = xp.min(xp.where(width[:, :, None] < 1, rest, xp.inf), axis=1)
    left = xp.where(narrow < 1, narrow, high - low)
    # Intervals that overlap only by rounding touch.
    least = xp.minimum(0.5 * xp.min(width, axis=1, keepdims=True), DEPENDENT)
    return low, high, xp.where(left > least, left, 0.0), xp.zeros((1, 1))
