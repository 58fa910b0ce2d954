"""The system of greatest likelihood, by a quasi-Newton (BFGS) search for each series, from several starts.

EM is not used, since it crawls where a variance is near 0, which is where many end. An sd is searched as unit·sinh θ,
where the unit is the least sd that the data could notice. That is logarithmic for a large one, and lets a small one
reach 0. Every scale comes from the score, so nothing depends on units or on how wrong the start is.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from gaussnode.batching.watch import Watch
from gaussnode.engines.protocol import Array
from gaussnode.models.loop import Fit, Outcome, Schedule, converge
from gaussnode.models.series.likelihood import Evaluation, Likelihood

# The rounds in which a start gives each noise its share of the data.
SHARING_ROUNDS = 4
# Each start but the one that was sent weighs the shares by this, to the power of a noise's rank in the system.
TILTS = (1.0,)
# A sweep is so many steps that lower the cost, or at most so many tries.
STEPS, TRIES = 4, 30
# The most by which one step changes the θ of an sd, and one rescaling divides a variance.
LONGEST_STEP, MOST_SHRINKING = 2.0, 1e12
# Rescaling goes on while it gains so many nats. After that the quasi-Newton steps do better.
RESCALING_GAIN = 2.0
# A search rests once its next step promises less than this share of the tolerance, or than rounding in the cost.
RESTING_SHARE, COST_ROUNDING = 1e-4, 1e-14


class _OutOfTime(Exception):
    pass


def with_every_noise(likelihood: Likelihood, items: Array) -> Array:
    """The parameters as sent, but with no correlations, and no 0 among the sds that are learned."""
    points, is_sd = likelihood.sent[items], likelihood.is_sd & likelihood.is_free[items]
    largest = np.abs(points * is_sd).max(axis=1, keepdims=True)
    points = np.where(is_sd & (points == 0), np.where(largest > 0, largest, 1.0), points)
    return np.where(likelihood.is_noise & ~likelihood.is_sd, 0.0, points)


class Search(Fit):
    """`shares` (P) is the start: what share of the data each sd explains. With None, it is what was sent."""

    # Units go stale as a search moves far.
    leap_period = 10

    def __init__(self, likelihood: Likelihood, shares: Array | None, tolerance: float, watch: Watch) -> None:
        self.likelihood, self.shares, self.watch = likelihood, shares, watch
        self.point, self.observations = likelihood.sent.copy(), likelihood.readings.sum(axis=1)
        count, size = self.point.shape
        self.least_gain = max(RESTING_SHARE * tolerance, COST_ROUNDING) * self.observations
        self.at = Evaluation(np.full(count, np.inf), *np.zeros((3, count, size)), np.zeros(count, bool))
        self.unit, self.inverse_hessian = np.zeros((count, size)), np.zeros((count, size, size))
        self.reach, self.has_started = np.ones(count), False

    def sweep(self, active: Array) -> Array:
        items = np.flatnonzero(active)
        with suppress(_OutOfTime):
            if not self.has_started:
                self.has_started = True
                self._start(items)
                self._restart(items)
            self._descend(items)
        return self.at.cost.copy()

    def leap(self, active: Array, keep_going: Callable[[], bool]) -> Array:
        with suppress(_OutOfTime):
            self._restart(np.flatnonzero(active))
            self._descend(np.flatnonzero(active))
        return self.at.cost.copy()

    def _checkpoint(self) -> None:
        if not self.watch.keep_going():
            raise _OutOfTime

    def _try(self, items: Array, points: Array, checkpoint: Callable[[], None] | None = None) -> Evaluation:
        """Move to each point that is better."""
        found = self.likelihood(items, points, checkpoint or self._checkpoint)
        better = found.cost < self.at.cost[items]
        for kept, new in zip((self.point, *self.at), (points, *found), strict=True):
            kept[items[better]] = new[better]
        return found

    def _start(self, items: Array) -> None:
        likelihood = self.likelihood
        if self.shares is None:
            # There must be one cost to return, however short the time.
            self._try(items, self.point[items], self.watch.checkpoint)
            return
        points, is_sd = with_every_noise(likelihood, items), likelihood.is_sd & likelihood.is_free[items]
        shares = self.shares * is_sd / (self.shares * is_sd).sum(axis=1, keepdims=True)
        for _ in range(SHARING_ROUNDS):
            _, _, information, squares, _ = self.likelihood(items, points, self._checkpoint)
            # variance·information is the degrees of freedom that a noise takes, and `misfit` is the factor by which
            # all the variances are too small.
            variances = points**2 * is_sd
            misfit = np.maximum(
                np.vecdot(variances, squares) / np.vecdot(variances, information), 1 / MOST_SHRINKING**2
            )
            wanted = np.sqrt(shares * (self.observations[items] * misfit)[:, None] / information)
            points = np.where(is_sd & np.isfinite(wanted), wanted, points)
        self._try(items, points)

    def _movable(self, items: Array) -> Array:
        return np.asarray(items[np.isfinite(self.at.cost[items]) & ~self.at.is_exact[items]])

    def _restart(self, items: Array) -> None:
        """Rescale the sds while that pays, and start the search afresh in the units of where it then is."""
        likelihood, moving = self.likelihood, self._movable(items)
        while len(moving) and likelihood.is_sd.any():
            before, point, information = self.at.cost[moving], self.point[moving], self.at.information[moving]
            # MacKay's update multiplies a variance by this ratio. One too small to matter grows from where it would.
            ratio, variance = np.maximum(self.at.squares[moving] / information, 1 / MOST_SHRINKING), point**2
            grown = variance + (ratio - 1) * np.maximum(variance, 1 / information)
            wanted = np.copysign(np.sqrt(np.where(ratio > 1, grown, variance * ratio)), point)
            self._try(moving, np.where(likelihood.is_sd & (information > 0), wanted, point))
            moving = self._movable(moving[self.at.cost[moving] < before - RESCALING_GAIN])
        information = self.at.information[items]
        self.unit[items] = np.where(information > 0, information, np.inf) ** -0.5
        curvature = 1 + 2 * likelihood.is_noise * self.point[items] ** 2 * information
        self.inverse_hessian[items] = np.eye(curvature.shape[1]) / curvature[:, :, None]
        self.reach[items] = 1.0

    def _slope(self, items: Array, points: Array, gradient: Array) -> Array:
        """The gradient by θ."""
        unit = self.unit[items]
        return np.asarray(gradient * np.where(self.likelihood.is_noise & (unit > 0), np.hypot(unit, points), unit))

    def _descend(self, items: Array) -> None:
        """Each round tries one step for every series, so none waits for another's line search."""
        is_noise, taken = self.likelihood.is_noise, np.zeros(len(self.point), int)
        for _ in range(TRIES):
            items = self._movable(items[taken[items] < STEPS])
            slope = self._slope(items, self.point[items], self.at.gradient[items])
            step = -self.reach[items, None] * np.matvec(self.inverse_hessian[items], slope)
            step /= np.maximum(np.abs(step * is_noise).max(axis=1, keepdims=True) / LONGEST_STEP, 1.0)
            promised = -np.vecdot(slope, step)
            going = promised > self.least_gain[items]
            items, slope, step, promised = items[going], slope[going], step[going], promised[going]
            if not len(items):
                return
            before, point, unit = self.at.cost[items], self.point[items], self.unit[items]
            sds = unit * np.sinh(np.arcsinh(point / unit) + step)
            points = np.where(is_noise & (unit > 0), sds, point + unit * step)
            found = self._try(items, points)
            gained, change = before - found.cost, self._slope(items, points, found.gradient) - slope
            curvature, is_better = np.vecdot(step, change), gained > 0
            taken[items] += is_better
            # A step that failed is cut to the minimum of a parabola. One that met no curvature is made longer.
            cut = np.clip(np.nan_to_num(0.5 * promised / (promised - gained)), 0.05, 0.5)
            learns = is_better & (curvature > 1e-3 * promised)
            longer = np.where(learns, 1.0, np.minimum(4 * self.reach[items], 1e12))
            self.reach[items] = np.where(is_better, longer, cut * promised / self._whole_promise(items, slope))
            self._update(items[learns], step[learns], change[learns])

    def _whole_promise(self, items: Array, slope: Array) -> Array:
        return np.asarray(np.vecdot(slope, np.matvec(self.inverse_hessian[items], slope)))

    def _update(self, items: Array, step: Array, change: Array) -> None:
        """BFGS (Nocedal and Wright, 2006, equation 6.17)."""
        curvature, moved = np.vecdot(step, change)[:, None], np.matvec(self.inverse_hessian[items], change)
        other = (0.5 * (1 + np.vecdot(change, moved)[:, None] / curvature) * step - moved) / curvature
        half = step[:, :, None] * other[:, None, :]
        self.inverse_hessian[items] += half + half.mT


def fit(likelihood: Likelihood, schedule: Schedule, watch: Watch) -> tuple[Array, Array, Outcome]:
    """The best parameters (B, P), and where (B) they fit the readings exactly."""
    ranks = np.cumsum(likelihood.is_sd) * likelihood.is_sd
    starts = [None, *(tilt**ranks for tilt in TILTS if likelihood.is_sd.any())]
    searches = [Search(likelihood, shares, schedule.tolerance, watch) for shares in starts]
    outcome = converge(searches, likelihood.readings.sum(axis=1), schedule, watch)
    points = np.array([each.point for each in searches])[outcome.winner, np.arange(len(outcome.winner))]
    return points, np.any([each.at.is_exact for each in searches], axis=0), outcome
