"""Expectation maximisation (EM) of a Gaussian, for rows with missing coordinates."""

from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.batching.items import batch_length, replaced, take_items
from gaussnode.batching.patterns import group_rows
from gaussnode.batching.watch import Watch
from gaussnode.beliefs.covariance import checks
from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.divergence import divergence
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.summary import Summary, merge, recentred
from gaussnode.engines.arrays import any_true, share_of
from gaussnode.engines.linear import symmetrised
from gaussnode.engines.protocol import Array, Engine
from gaussnode.models.gaussian.estimate import regularised
from gaussnode.models.gaussian.expectation import expect_grouped, expect_masked
from gaussnode.models.loop import Fit, Schedule, converge

# As a KL between successive estimates: the first is about nine digits, and the second five.
SETTLED, NEARLY_SETTLED = 1e-19, 1e-11
# Past this variance inflation the likelihood is running off to infinity, as it does with too few complete rows.
COLLAPSED = 1e10
# A fit with fewer operations than this in each step costs less in a batch than grouped by pattern.
SMALL_FIT = 2**18


def is_small(rows: int, dimension: int) -> bool:
    return rows * dimension**3 <= SMALL_FIT


class Problem(NamedTuple):
    """B fits. The rows `x` (B, N, D) and the `earlier` summary are measured from near their mean."""

    x: Array
    weights: Array
    total: Array
    earlier: Summary | None
    constant: Array
    """(B, D, D): the entries in the row or column of a coordinate that does not vary."""
    variances: Array
    most_inflation: Array
    shrinkage: Array
    floor: Array | None


class Solution(NamedTuple):
    """The `mean` is measured as the problem's rows are."""

    mean: Array
    scatter: Array
    collapsed: Array
    """(B, D): the columns in which a fit collapsed."""
    change: Array
    """The KL of the last step."""

    def failed(self, engine: Engine) -> Array:
        return engine.xp.any(self.collapsed, axis=-1) | (self.change > NEARLY_SETTLED)


def problem_of(
    engine: Engine, x: Array, weights: Array, total: Array, earlier: Summary | None, start: Summary
) -> Problem:
    """With no shrinkage or floor. `start` is the summary of all the data, with the gaps filled by means."""
    xp = engine.xp
    constant = engine.diagonal(start.scatter) == 0
    constant = constant[:, :, None] | constant[:, None, :]
    first = Dense(engine, xp.where(constant, xp.eye(x.shape[-1]), start.scatter / start.total[:, None, None]))
    # Columns that are nearly collinear before any gap is filled are so in truth, and that is no collapse.
    own = first.largest_inflation()
    limit = xp.where(own < 100 * COLLAPSED, xp.maximum(10 * own, COLLAPSED), COLLAPSED)
    # Working near the origin lets the mean settle to more digits than a distant one holds.
    centred = xp.where((weights == 0)[:, :, None], 0.0, x - start.mean[:, None, :])
    earlier = earlier and earlier._replace(mean=earlier.mean - start.mean)
    return Problem(centred, weights, total, earlier, constant, first.diagonal(), limit, xp.zeros(1), None)


def solve(runner: Runner, problem: Problem, sweeps: int, tolerance: float = SETTLED) -> Solution:
    """The expected summary at EM's fixed point, with gaps filled from the covariance that the problem regularises."""
    fit, watch = _Em(runner, problem), Watch(runner.watch.checkpoint)
    converge([fit], np.ones(len(fit.moving)), Schedule(sweeps, tolerance), watch, lambda _, last_step: last_step)
    return Solution(*fit.results)


class _Em(Fit):
    """A sweep is an extrapolation and three steps of EM, on the fits that have not settled."""

    def __init__(self, runner: Runner, problem: Problem) -> None:
        engine, xp, (_, rows, dimension) = runner.device, runner.device.xp, problem.x.shape
        self.runner, self.problem, self.sweeps = runner, problem, 0
        self.groups = None if is_small(rows, dimension) else group_rows(engine, xp.isnan(problem.x[0, ...]))
        start = Gaussian(xp.zeros((1, dimension)), Dense(engine, xp.eye(dimension) * problem.variances[:, None, :]))
        self.path: tuple[Gaussian, ...] = (start,)
        self.moving = np.ones(batch_length(problem), bool)
        self.results: tuple[Array, ...] = ()

    def sweep(self, active: Array) -> Array:
        """Gives the KL of the last step in place of a cost, whose fall would be lost in rounding far sooner."""
        runner, engine, xp = self.runner, self.runner.device, self.runner.device.xp
        if (active != self.moving).any():
            kept = runner.to_device(np.flatnonzero(active[self.moving]))
            (self.problem, self.path), self.moving = take_items(engine, (self.problem, self.path), kept), active.copy()
        self.collapsed = xp.zeros(self.problem.variances.shape, dtype=xp.bool)
        # An extrapolation can land off the slow direction, and one more step brings it back.
        longest = 2.0 ** min(self.sweeps - 1, 10)
        start = self.step(_extrapolated(engine, longest, *self.path))[1] if self.sweeps else self.path[0]
        once = self.step(start)[1]
        summary, twice = self.step(once)
        rounding = (1e-15 * twice.covariance.dimension * twice.covariance.largest_inflation()) ** 2
        change = xp.where(xp.any(self.collapsed, axis=-1), 0.0, divergence(twice, once) - rounding)
        self.path, self.sweeps = (start, once, twice), self.sweeps + 1
        latest: tuple[Array, ...] = (summary.mean, summary.scatter, self.collapsed, change)
        if not active.all():
            mask = runner.to_device(active)
            latest = tuple(replaced(engine, old, mask, new) for old, new in zip(self.results, latest, strict=True))
        self.results = latest
        return runner.to_host(latest[-1])

    def step(self, estimate: Gaussian) -> tuple[Summary, Gaussian]:
        engine, xp, problem = self.runner.device, self.runner.device.xp, self.problem
        if self.groups is None:
            sums = expect_masked(engine, problem.x, problem.weights, estimate)
        else:
            sums = expect_grouped(self.runner, problem.x[0, ...], problem.weights[0, ...], self.groups, estimate)
        second = xp.where(problem.constant, 0.0, symmetrised(sums["second"]))
        summary = recentred(engine, problem.total, estimate.mean, sums["first"], second)
        summary = summary if problem.earlier is None else merge(engine, summary, problem.earlier)
        matrix = regularised(engine, summary.scatter / summary.total[:, None, None], problem.shrinkage, problem.floor)
        covariance = Dense(engine, xp.where(problem.constant, xp.eye(matrix.shape[-1]), matrix))
        if any_true(engine, collapsing := ~(covariance.largest_inflation() < problem.most_inflation)):
            first_time = collapsing & ~xp.any(self.collapsed, axis=-1)
            self.collapsed = self.collapsed | (checks.weakest_pivots(covariance) & first_time[:, None])
        return summary, Gaussian(summary.mean, covariance)


def _extrapolated(engine: Engine, longest: float, start: Gaussian, once: Gaussian, twice: Gaussian) -> Gaussian:
    """Where two steps are heading (Varadhan and Roland's SQUAREM), for each fit in which that is near."""
    xp, metric = engine.xp, twice.covariance

    def differences(first: Array, second: Array, third: Array) -> tuple[Array, Array]:
        return second - first, third - 2 * second + first

    def squared_size(vector: Array, matrix: Array) -> Array:
        whitened = metric.whiten_columns(metric.whiten_columns(matrix).mT)
        return metric.distance_squared(vector) + 0.5 * xp.sum(whitened * whitened, axis=(1, 2))

    means = differences(start.mean, once.mean, twice.mean)
    matrices = differences(*(each.covariance.matrix() for each in (start, once, twice)))
    pace, bend = (squared_size(*pair) for pair in zip(means, matrices, strict=True))
    length = xp.clip(xp.sqrt(share_of(engine, pace, bend)), 1.0, longest)[:, None]
    mean = start.mean + length * (2 * means[0] + length * means[1])
    matrix = start.covariance.matrix() + length[:, :, None] * (2 * matrices[0] + length[:, :, None] * matrices[1])
    near = (divergence(twice, Gaussian(twice.mean, Dense(engine, matrix))) < 1.0)[:, None]
    matrix = xp.where(near[:, :, None], matrix, metric.matrix())
    return Gaussian(xp.where(near, mean, twice.mean), Dense(engine, matrix))
