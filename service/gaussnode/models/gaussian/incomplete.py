"""The summary of rows with nulls: exact where that is sound, and otherwise with the gaps filled cautiously."""

from functools import partial
from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.batching.items import batch_length, redone, take_items
from gaussnode.batching.status import Status, failing, overflowing
from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.summary import Summary, merge
from gaussnode.engines.arrays import any_true, count_true, share_of, with_batch
from gaussnode.engines.protocol import Array, Engine
from gaussnode.models.gaussian import em
from gaussnode.models.gaussian.collinear import combination, relation_among_gaps
from gaussnode.models.gaussian.estimate import regularised, summarise
from gaussnode.models.gaussian.shrinkage import best_for_new_rows, gap_shrinkage, share_decided

# EM gets fewer sweeps when there is a shrunk fit to fall back on.
MOST_SWEEPS, SWEEPS_BEFORE_FALLBACK = 500, 100
# With rows worth fewer than this to a column, simulated fits at a local maximum were often ten nats from the truth.
SOUND_ROWS = 3
# A fit that only guides a choice needs two digits.
ROUGH_SWEEPS, ROUGHLY_SETTLED = 12, 1e-4
# The choice of a shrinkage starts here, and is made again from the fit that it gives.
FIRST_SHRINKAGE, ROUNDS = 0.1, 3
# Little enough to leave collinear columns standing out.
REVEALING_SHRINKAGE = 1e-4
# Enough to fill the gaps in rows too few for a covariance of their own, when only a summary is wanted.
RESCUE_SHRINKAGE = 0.01


class Asked(NamedTuple):
    """The `shrinkage` (B) and `floor` of the request, and whether it leaves the shrinkage open."""

    shrinkage: Array
    floor: Array | None
    may_shrink: bool
    summary_alone: bool


class Completed(NamedTuple):
    """With the `shrinkage` (B) that its Gaussian is to have, and that of the covariance which `filled` the gaps."""

    summary: Summary
    shrinkage: Array
    filled: Array


class Worth(NamedTuple):
    """What nulls did to a summary (B): the complete rows that would pin it as well, and how far they shrank it."""

    rows: Array
    shrinkage: Array


def _rows_seen(engine: Engine, x: Array, weights: Array | None, power: Array | float) -> Array:
    """Σ w·(share of the row that is seen)^`power`."""
    share = count_true(engine, ~engine.xp.isnan(x)) / x.shape[-1]
    worth = engine.xp.where(share > 0, share**power, 0.0)
    return engine.xp.sum(worth if weights is None else weights * worth, axis=-1)


def _share_seen(engine: Engine, x: Array, weights: Array | None, total: Array) -> Array:
    """Of the cells in a summary of this `total`, which has rows `x` among others. A row of nulls is all gap."""
    every = x.shape[1] if weights is None else engine.xp.sum(weights, axis=-1)
    return 1 - share_of(engine, every - _rows_seen(engine, x, weights, 1.0), total)


def worth_of(engine: Engine, x: Array, weights: Array | None, scatter: Array, total: Array, filled: Array) -> Worth:
    """Of rows `x` in a summary, whose gaps were `filled` from its covariance with this shrinkage.

    Filling from the estimate feeds its errors back, so a row is worth a power of its share seen. The power is from
    simulation: 3 with no shrinkage, and falling fast with the share of the estimate that the data decides.
    """
    if not any_true(engine, filled > 0):
        return Worth(_rows_seen(engine, x, weights, 3.0), filled)
    from_gaps = gap_shrinkage(engine, filled, _share_seen(engine, x, weights, total))
    decided = share_decided(engine, scatter, filled, from_gaps)
    power = engine.xp.where(filled > 0, 0.5 + 2.5 * decided**7, 3.0)
    return Worth(_rows_seen(engine, x, weights, power[:, None]), from_gaps)


def fill_with_means(engine: Engine, x: Array, weights: Array, earlier: Summary | None) -> tuple[Array, Status]:
    """The rows (B, N, D) with each NaN replaced by the mean of what is seen of its column."""
    xp = engine.xp
    unseen = xp.isnan(x) | (weights == 0)[:, :, None]
    shares = xp.where(unseen, 0.0, weights[:, :, None])
    totals = xp.sum(shares, axis=1)
    covered = totals > 0 if earlier is None else (totals > 0) | (earlier.total > 0)[:, None]
    reason = "Column {coordinate} has no values. Drop it, or add rows or a summary in which it is seen."
    # Measuring from a value that was seen gives a constant column exactly its value.
    anchor = xp.where(totals > 0, xp.max(xp.where(unseen, -xp.inf, x), axis=1), 0.0)
    means = anchor + share_of(engine, xp.sum(xp.where(unseen, 0.0, x - anchor[:, None, :]) * shares, axis=1), totals)
    if earlier is not None:
        means = xp.where(totals > 0, means, earlier.mean)
    return xp.where(unseen, means[:, None, :], x), failing(engine, ~covered, "degenerate_data", reason)


def summarise_incomplete(
    runner: Runner, x: Array, filled: Array, weights: Array, earlier: Summary | None, asked: Asked
) -> tuple[Completed, Status]:
    """The expected summary of `x` (B, N, D), merged with an `earlier` one. `filled` has means in the gaps.

    An item with no sound maximum of its likelihood fills its gaps from a regularised covariance, if it may.
    """
    engine, xp, rows = runner.device, runner.device.xp, summarise(runner, filled, weights)
    start = rows if earlier is None else merge(engine, rows, earlier)
    plain = em.problem_of(engine, x, weights, rows.total, earlier, start)
    least = xp.maximum(asked.shrinkage, RESCUE_SHRINKAGE) if asked.summary_alone else asked.shrinkage
    problem = plain._replace(shrinkage=least, floor=asked.floor)
    count, may_shrink = batch_length(problem), asked.may_shrink and not asked.summary_alone

    def solved(where: Array, found: em.Solution, problem: em.Problem, sweeps: int) -> em.Solution:
        solve = partial(em.solve, runner, sweeps=sweeps)
        return em.Solution(*redone(engine, with_batch(engine, where, count), found, solve, problem))

    none_collapsed = xp.zeros((count, x.shape[-1]), dtype=xp.bool)
    found = em.Solution(xp.zeros_like(start.mean), start.scatter, none_collapsed, xp.full(count, xp.inf))
    can_shrink = (least > 0) | may_shrink
    unbounded, few = _scarcity(engine, x, weights, earlier)
    worth_trying = ~(unbounded & few & can_shrink)
    # A local maximum that takes long to reach is one that the data hardly fixes.
    impatient = (least > 0) | (unbounded & may_shrink)
    found = solved(worth_trying & (impatient | (asked.floor is not None)), found, plain, SWEEPS_BEFORE_FALLBACK)
    found = solved(~impatient & found.failed(engine), found, problem, MOST_SWEEPS)

    status, filling = overflowing(engine, start.scatter), xp.zeros(1)
    if any_true(engine, unsound := found.failed(engine) & can_shrink):
        if may_shrink:
            status += _collinear(runner, x, earlier, problem, start.total, unsound)
        # A summary alone may yet meet many more rows, so it is shrunk as little as will do.
        if not asked.summary_alone:
            (filling,) = redone(engine, unsound, (filling,), partial(_chosen_shrinkage, runner), problem, start.total)
        filling = xp.where(unsound, xp.maximum(filling, least), 0.0)
        found = solved(unsound, found, problem._replace(shrinkage=filling), MOST_SWEEPS)
    reason = (
        "The other columns determine column {coordinate} in every row that has them all, so no covariance "
        "fits best. Raise `shrinkage` or leave it out, drop that column, or add more complete rows."
    )
    status += failing(engine, found.collapsed, "degenerate_data", reason)
    reason = (
        "So much is missing that the estimate has not settled. Raise `shrinkage` or leave it out, drop the emptiest "
        "columns, or add more complete rows."
    )
    # A shrunk fit cannot collapse, so one that still creeps does so where the likelihood is flat.
    status += failing(engine, (found.change > em.NEARLY_SETTLED) & (filling == 0), "degenerate_data", reason)
    summary = Summary(start.total, start.mean + found.mean, found.scatter)
    return Completed(summary, filling if may_shrink else asked.shrinkage, filling), status


def _scarcity(engine: Engine, x: Array, weights: Array, earlier: Summary | None) -> tuple[Array, Array]:
    """Where too few rows are complete to bound the likelihood, and where too few are seen to trust a local maximum."""
    used, dimension = engine.xp.astype(weights > 0, engine.xp.float64), x.shape[-1]
    before = earlier.total if earlier else 0.0
    every, worth, complete = (before + _rows_seen(engine, x, used, power) for power in (0.0, 3.0, np.inf))
    return (complete <= dimension) & (complete < every), worth < SOUND_ROWS * dimension


def _chosen_shrinkage(runner: Runner, problem: em.Problem, total: Array) -> tuple[Array]:
    engine, xp, x, weights = runner.device, runner.device.xp, problem.x, problem.weights
    shrinkage, seen = xp.full(1, FIRST_SHRINKAGE), _share_seen(engine, x, weights, total)
    for _ in range(ROUNDS):
        scatter = em.solve(runner, problem._replace(shrinkage=shrinkage), ROUGH_SWEEPS, ROUGHLY_SETTLED).scatter
        worth = worth_of(engine, x, weights, scatter, total, shrinkage)
        in_all = best_for_new_rows(engine, scatter, worth.rows + (total - problem.total), worth.shrinkage)
        # The shrinkage that comes to this once the gaps have passed it on.
        shrinkage = in_all * seen / (1 - in_all * (1 - seen))
    return (shrinkage,)


def _collinear(
    runner: Runner, x: Array, earlier: Summary | None, problem: em.Problem, total: Array, among: Array
) -> Status:
    """Refuses the items, `among` these, that fail because their columns are truly collinear."""
    engine, xp, items = runner.device, runner.device.xp, np.flatnonzero(runner.to_host(among))
    problem, total = take_items(engine, (problem, total), runner.to_device(items))
    problem = problem._replace(shrinkage=xp.full(1, REVEALING_SHRINKAGE))
    scatter = em.solve(runner, problem, ROUGH_SWEEPS, ROUGHLY_SETTLED).scatter
    matrix = regularised(engine, scatter / total[:, None, None], problem.shrinkage, problem.floor)
    near = Dense(engine, xp.where(problem.constant, xp.eye(x.shape[-1]), matrix))
    reasons, refused = {}, np.zeros(among.shape, bool)
    for place, item in enumerate(items.tolist()):
        rows, before = take_items(engine, (x, earlier), xp.full(1, item))
        weights, guide = take_items(engine, (problem.weights, near), xp.full(1, place))
        if (columns := relation_among_gaps(runner, rows, weights, before, guide)) is not None:
            reasons[item], refused[item] = combination(int(columns[-1]), columns[:-1]), True
    return failing(engine, runner.to_device(refused), "degenerate_data", lambda item, _: reasons[item])
