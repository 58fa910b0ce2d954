"""The summary of rows with missing coordinates, by expectation maximisation."""

from collections.abc import Callable
from functools import partial

from gaussnode.errors import Place
from gaussnode.maths import checks
from gaussnode.maths.arrays import (
    any_true,
    as_float,
    common_batch,
    refuse_items,
    symmetrised,
    weighted_gram,
    with_batch,
)
from gaussnode.maths.definite import Factored
from gaussnode.maths.engine import Array, Engine, Results
from gaussnode.maths.gaussian.divergence import divergence
from gaussnode.maths.gaussian.forms import Gaussian
from gaussnode.maths.gaussian.missing import Completion, Group, group_rows, map_groups
from gaussnode.maths.gaussian.summary import Summary, merge, recentred, share_of, summarise
from gaussnode.maths.watch import Watch

# As a KL between successive estimates: the first is about nine digits, and the second five.
SETTLED, NEARLY_SETTLED = 1e-19, 1e-11
# Past this conditioning the likelihood is running off to infinity, as it does with too few complete rows.
COLLAPSED = 1e10
# A fit with fewer operations than this in each step costs less in a batch than grouped by pattern.
SMALL_FIT = 2**18

Expectation = Callable[[Gaussian], Results]


def is_small(rows: int, dimension: int) -> bool:
    return rows * dimension**3 <= SMALL_FIT


def effective_count(engine: Engine, x: Array, weights: Array | None) -> Array:
    """The complete rows that would pin a covariance as well, for tail probabilities: Σ w·(share seen)³.

    The cube is empirical. docs/formulas.md says how well it holds a threshold.
    """
    worth = (as_float(engine, engine.xp.count_nonzero(~engine.xp.isnan(x), axis=-1)) / x.shape[-1]) ** 3
    count: Array = engine.xp.sum(worth if weights is None else weights * worth, axis=-1)
    return count


def fill_with_means(engine: Engine, x: Array, weights: Array, earlier: Summary | None, place: Place) -> Array:
    """The rows (B, N, D) with each NaN replaced by the mean of what is seen of its column."""
    xp = engine.xp
    unseen = xp.isnan(x) | (weights == 0)[:, :, None]
    shares = xp.where(unseen, 0.0, weights[:, :, None])
    totals = xp.sum(shares, axis=1)
    covered = totals > 0 if earlier is None else (totals > 0) | (earlier.total > 0)[:, None]
    reason = "Column {coordinate} has no values. Drop it, or add rows or a summary in which it is seen."
    refuse_items(engine, ~covered, place, "degenerate_data", reason)
    # Measuring from a value that was seen gives a constant column exactly its value.
    anchor = xp.where(totals > 0, xp.max(xp.where(unseen, -xp.inf, x), axis=1), 0.0)
    means = anchor + share_of(engine, xp.sum(xp.where(unseen, 0.0, x - anchor[:, None, :]) * shares, axis=1), totals)
    if earlier is not None:
        means = xp.where(totals > 0, means, earlier.mean)
    filled: Array = xp.where(unseen, means[:, None, :], x)
    return filled


def summarise_incomplete(
    engine: Engine,
    x: Array,
    filled: Array,
    weights: Array,
    earlier: Summary | None,
    regularised: Callable[[Array], Array],
    cycles: int,
    place: Place,
    watch: Watch,
) -> Summary:
    """The expected summary of `x` (B, N, D), merged with an `earlier` one, at the fixed point of EM.

    The covariance that fills the gaps is `regularised` first.
    """
    xp = engine.xp

    def merged(summary: Summary) -> Summary:
        return summary if earlier is None else merge(engine, summary, earlier)

    rows = summarise(engine, filled, weights)
    start = merged(rows)
    constant = engine.diagonal(start.scatter) == 0
    idle = constant[:, :, None] | constant[:, None, :]
    identity = xp.eye(x.shape[-1])
    # Working near the origin lets the mean settle to more digits than a distant one holds.
    origin = start.mean
    earlier = None if earlier is None else earlier._replace(mean=earlier.mean - origin)
    centred = xp.where((weights == 0)[:, :, None], 0.0, x - origin[:, None, :])
    expect = _expectation(engine, centred, with_batch(engine, weights, centred.shape[0]))

    def gaussian_of(summary: Summary, change: Callable[[Array], Array] = regularised) -> Gaussian:
        matrix = change(summary.scatter / summary.total[:, None, None])
        return _gaussian(engine, summary.mean, xp.where(idle, identity, matrix))

    def step(estimate: Gaussian) -> tuple[Summary, Gaussian]:
        sums = expect(estimate)
        second = xp.where(idle, 0.0, symmetrised(sums["second"]))
        summary = merged(recentred(engine, rows.total, estimate.mean, sums["first"], second))
        estimate = gaussian_of(summary)
        _refuse_collapse(engine, estimate, limit, place)
        return summary, estimate

    # Columns that are nearly collinear before any gap is filled are so in truth, and that is no collapse.
    own = gaussian_of(start).covariance.conditioning()
    limit = xp.where(own < 100 * COLLAPSED, xp.maximum(10 * own, COLLAPSED), COLLAPSED)
    estimate = gaussian_of(start._replace(mean=xp.zeros_like(origin)), lambda matrix: identity * matrix)
    for cycle in range(cycles):
        once = step(estimate)[1]
        summary, twice = step(once)
        rounding = (1e-15 * x.shape[-1] * twice.covariance.conditioning()) ** 2
        change = divergence(engine, twice, once) - rounding
        if not any_true(engine, change > SETTLED):
            break
        watch.checkpoint()
        # An extrapolation can land off the slow direction, and one more step brings it back.
        estimate = step(_extrapolated(engine, estimate, once, twice, 2.0 ** min(cycle, 10)))[1]
    reason = (
        "So much is missing that the estimate has not settled. Add `shrinkage`, drop the emptiest columns, or "
        "add more complete rows."
    )
    refuse_items(engine, change > NEARLY_SETTLED, place, "degenerate_data", reason)
    return summary._replace(mean=origin + summary.mean)


def _gaussian(engine: Engine, mean: Array, matrix: Array) -> Gaussian:
    return Gaussian(mean, Factored(engine, engine.cholesky(matrix), matrix=matrix, checked=True))


def _extrapolated(engine: Engine, start: Gaussian, once: Gaussian, twice: Gaussian, longest: float) -> Gaussian:
    """Where two steps are heading (Varadhan and Roland's SQUAREM), for each fit in which that is a sane Gaussian."""
    xp, metric = engine.xp, twice.covariance

    def differences(first: Array, second: Array, third: Array) -> tuple[Array, Array]:
        return second - first, third - 2 * second + first

    def squared_size(vector: Array, matrix: Array) -> Array:
        whitened = metric.whiten_columns(metric.whiten_columns(matrix).mT)
        size: Array = metric.distance_squared(vector) + 0.5 * xp.sum(whitened * whitened, axis=(1, 2))
        return size

    means = differences(start.mean, once.mean, twice.mean)
    matrices = differences(*(each.covariance.matrix() for each in (start, once, twice)))
    pace, bend = (squared_size(*pair) for pair in zip(means, matrices, strict=True))
    length = xp.clip(xp.sqrt(share_of(engine, pace, bend)), 1.0, longest)[:, None]
    mean = start.mean + length * (2 * means[0] + length * means[1])
    matrix = start.covariance.matrix() + length[:, :, None] * (2 * matrices[0] + length[:, :, None] * matrices[1])
    sane = (divergence(engine, twice, _gaussian(engine, twice.mean, matrix)) < 1.0)[:, None]
    return _gaussian(engine, xp.where(sane, mean, twice.mean), xp.where(sane[:, :, None], matrix, metric.matrix()))


def _refuse_collapse(engine: Engine, estimate: Gaussian, limit: Array, place: Place) -> None:
    conditioning = estimate.covariance.conditioning()
    if any_true(engine, ~(conditioning < limit)):
        weakest = checks.weakest_pivots(estimate.covariance)
        reason = (
            "The other columns determine column {coordinate} in every row that has them all, so no covariance "
            "fits best. Add `shrinkage`, drop that column, or add more complete rows."
        )
        refuse_items(engine, weakest & ~(conditioning < limit)[:, None], place, "degenerate_data", reason)


def _expectation(engine: Engine, x: Array, weights: Array) -> Expectation:
    """A function that gives Σw⟨d⟩ and Σw⟨ddᵀ⟩ about a Gaussian's mean."""
    if is_small(*x.shape[1:]):
        return partial(expect_masked, engine, x, weights)
    rows = x[0, ...]
    return partial(expect_grouped, engine, rows, weights[0, ...], group_rows(engine, engine.xp.isnan(rows)))


def expect_masked(engine: Engine, x: Array, weights: Array, gaussian: Gaussian) -> Results:
    """The plain way, for a batch of small fits: each row factorises its own Λₘₘ, padded with the identity."""
    xp, (_, rows, dimension) = engine.xp, x.shape
    batch = common_batch(x, gaussian.mean, gaussian.covariance.cholesky())
    missing = with_batch(engine, xp.isnan(x), batch)
    precision = gaussian.precision.matrix()
    known = xp.where(missing, 0.0, x - gaussian.mean[:, None, :])
    pull = xp.where(missing, engine.matmul(known, precision), 0.0)
    both = missing[..., :, None] & missing[..., None, :]
    padded = xp.reshape(xp.where(both, precision[:, None, ...], xp.eye(dimension)), (-1, dimension, dimension))
    blocks = Factored(engine, engine.cholesky(padded))
    deviations = known - xp.reshape(blocks.solve(xp.reshape(pull, (-1, dimension))), (batch, rows, dimension))
    uncertainty = xp.where(both, xp.reshape(blocks.inverse.matrix(), both.shape), 0.0)
    weighted = deviations * weights[:, :, None]
    spread = xp.sum(uncertainty * weights[:, :, None, None], axis=1)
    return {"first": xp.sum(weighted, axis=1), "second": engine.matmul(weighted.mT, deviations) + spread}


def expect_grouped(engine: Engine, x: Array, weights: Array, groups: list[Group], gaussian: Gaussian) -> Results:
    """The fast way, for one fit of rows (N, D)."""
    xp = engine.xp

    def of_group(rows: Array, columns: Array) -> Results:
        shares = xp.take(weights, rows)
        completion = Completion(engine, gaussian.covariance, xp.take(x, rows, axis=0) - gaussian.mean, columns)
        deviations = completion.deviations
        second = weighted_gram(engine, deviations.mT[None, ...], shares[None, None, :])
        first = xp.matmul(shares[None, :], deviations)
        return {"first": first, "second": second + completion.summed_uncertainty(shares)}

    def width(group: Group) -> int:
        return int(max(x.shape[1], group.columns.shape[1] ** 2 * (group.columns.shape[0] > 1)))

    return map_groups(engine, of_group, groups, width, ("first", "second"))
