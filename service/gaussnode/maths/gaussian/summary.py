"""The count, mean and scatter of data: taking them from rows, and merging them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gaussnode.errors import Place
from gaussnode.maths import checks
from gaussnode.maths.arrays import any_true, outer, refuse_items
from gaussnode.maths.engine import Array, Engine, Results, Sums
from gaussnode.maths.rows import sum_rows

# A scatter may be indefinite by this share of its diagonal, from rounding in sums and merges.
SCATTER_ROUNDING = 1e-9
SAMPLE_ROWS = 128
# Each pass brings a centre fifteen digits nearer, so this many reach any mean whose squares a double holds.
MOST_PASSES = 24


class Summary(NamedTuple):
    """Σw (B), the weighted mean (B, D), and Σw(x − mean)(x − mean)ᵀ (B, D, D)."""

    total: Array
    mean: Array
    scatter: Array


class GivenSummary(NamedTuple):
    """A summary not yet checked, and the `weight` (B) by which to scale it. `place` is the scatter's."""

    summary: Summary
    weight: Array
    place: Place
    effective_count: Array | None = None

    @property
    def shared(self) -> bool:
        return bool(self.summary.scatter.shape[0] == 1)

    def read(self, engine: Engine) -> Summary:
        xp, (total, mean, scatter) = engine.xp, self.summary
        scatter = checks.symmetric(engine, scatter, self.place)
        diagonal = engine.diagonal(scatter)
        slack = xp.where(diagonal == 0, 1e-300, SCATTER_ROUNDING * diagonal)
        reason = "The scatter has a direction of negative variance. Send a summary as `fit` returned it."
        indefinite = ~checks.definite_within(engine, scatter, slack)
        refuse_items(engine, indefinite, self.place, "not_positive_definite", reason)
        weight = xp.where(total > 0, self.weight, 0.0)
        return Summary(weight * total, mean, weight[:, None, None] * scatter)


def share_of(engine: Engine, part: Array, whole: Array) -> Array:
    """part/whole, and 0 of nothing."""
    share: Array = part / engine.xp.where(whole > 0, whole, 1.0)
    return share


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


def sum_over_rows(
    engine: Engine, formula: Callable[[Array, Array | None], Results], x: Array, weights: Array | None, width: int
) -> Results:
    """Add up `formula` over blocks of the rows of `x` (B, N, D) and `weights` (B, N), left as they lie."""
    if x.shape[1] <= engine.rows_per_block(width):
        return formula(x, weights)
    swap = partial(engine.xp.permute_dims, axes=(1, 0, 2))

    def of_block(rows: Array, shares: Array | None) -> Results:
        return formula(swap(rows), None if shares is None else shares.mT)

    return sum_rows(engine, of_block, [swap(x), None if weights is None else weights.mT], width, arrange=False)


def pool(engine: Engine, x: Array, weights: Array | None, full: bool = True) -> tuple[Array, Sums]:
    """A centre within an sd of the mean of the rows (B, N, D), and their sums about it, so that little cancels.

    The mean of a few rows is nearly always near enough, which saves the first of the usual two passes.
    """
    xp, step = engine.xp, max(x.shape[1] // SAMPLE_ROWS, 1)
    sample = x[:, ::step, :], xp.zeros((1, x.shape[2])), None if weights is None else weights[:, ::step]
    total, first, _ = engine.centred_sums(*sample, False)
    centre = share_of(engine, first, total[:, None])
    width = engine.points_width(centre.shape[0], x.shape[2])

    def about_centre(rows: Array, shares: Array | None) -> Results:
        return engine.centred_sums(rows, centre, shares, full)._asdict()

    for passes_left in reversed(range(MOST_PASSES)):
        total, first, second = sums = Sums(**sum_over_rows(engine, about_centre, x, weights, width))
        shift = share_of(engine, first, total[:, None])
        far = 2 * first * shift >= (engine.diagonal(second) if full else second[:, 0, :])
        if not (passes_left and any_true(engine, far) and any_true(engine, far & (centre + shift != centre))):
            break
        centre = xp.where(far, centre + shift, centre)
    return centre, sums


def summarise(engine: Engine, x: Array, weights: Array | None) -> Summary:
    """Complete rows (B, N, D)."""
    centre, (total, first, second) = pool(engine, x, weights)
    return recentred(engine, total, centre, first, second)


def recentred(engine: Engine, total: Array, centre: Array, first: Array, second: Array) -> Summary:
    """From Σw d and Σw ddᵀ, with d = x − `centre`."""
    xp = engine.xp
    shift = share_of(engine, first, total[:, None])
    scatter = second - total[:, None, None] * outer(shift, shift)
    # All that is left of a constant column is the rounding of this subtraction.
    constant = engine.diagonal(scatter) < 1e-12 * engine.diagonal(second)
    return Summary(total, centre + shift, xp.where(constant[:, :, None] | constant[:, None, :], 0.0, scatter))


def regularised(engine: Engine, matrices: Array, shrinkage: Array, floor: Array | None) -> Array:
    """Each off-diagonal entry times 1 − `shrinkage` (B), and each variance at least `floor` (B, D or 1)."""
    xp = engine.xp
    if floor is None and not any_true(engine, shrinkage > 0):
        return matrices
    variances = matrices if floor is None else xp.maximum(matrices, floor[:, :, None])
    changed: Array = xp.where(
        xp.eye(matrices.shape[-1], dtype=xp.bool), variances, (1 - shrinkage[:, None, None]) * matrices
    )
    return changed


def ledoit_wolf(engine: Engine, x: Array, weights: Array | None, summary: Summary) -> Array:
    """Ledoit and Wolf's shrinkage of the correlations R toward I: min(1, b²/|R − I|²).

    b² = (⟨|z|⁴⟩ − |R|²)/n over the standardised rows z is the sampling variance of R.
    """
    xp, (total, mean, scatter) = engine.xp, summary
    variances = share_of(engine, engine.diagonal(scatter), total[:, None])
    scales = xp.where(variances > 0, 1 / xp.sqrt(variances), 0.0)

    def fourth_moment(rows: Array, shares: Array | None) -> Results:
        standard = (rows - mean[:, None, :]) * scales[:, None, :]
        norms = engine.dot(standard, standard)
        if shares is not None:
            norms = xp.where(shares > 0, norms * xp.sqrt(shares), 0.0)
        return {"sum": engine.dot(norms, norms)}

    squares = share_of(engine, scatter * scales[:, :, None] * scales[:, None, :], total[:, None, None]) ** 2
    off_diagonal = xp.sum(xp.where(xp.eye(x.shape[-1], dtype=xp.bool), 0.0, squares), axis=(1, 2))
    fourth = share_of(engine, sum_over_rows(engine, fourth_moment, x, weights, mean.size)["sum"], total)
    noise = share_of(engine, fourth - xp.sum(squares, axis=(1, 2)), total)
    shrinkage: Array = xp.clip(share_of(engine, noise, off_diagonal), 0.0, 1.0)
    return shrinkage
