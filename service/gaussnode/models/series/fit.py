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

# A likelihood often has a maximum for each noise that could explain the data. So beside the start that was sent, there
# are starts at which the noises explain shares of the data that rise by these factors from the first to the last.
TILTS = (1.0, 1e4, 1e-4)
# The rounds that find the first of those starts, and each other one from it.
SHARING_ROUNDS, TILTING_ROUNDS = 4, 2
# There a drift changes a state by at most this share in a step, and the readings range over so many steps of noise.
MOST_DECAY, RANGE_IN_STEPS = 0.3, 10.0
# Two searches whose θ differ by less than this are on their way to the same maximum.
SAME_MAXIMUM = 1.5
# A sweep is so many steps that lower the cost, or at most so many tries.
STEPS, TRIES = 4, 30
# The most by which one step changes the θ of an sd, and one rescaling divides a variance.
LONGEST_STEP, MOST_SHRINKING = 2.0, 1e12
# Rescaling goes on while it gains so many nats. After that the quasi-Newton steps do better.
RESCALING_GAIN = 10.0
# Up to so many parameters, a leap measures the curvature, by differences of this size in θ and down to this value.
MOST_DIFFERENCED, DIFFERENCE, FLATTEST = 64, 1e-3, 1e-12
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


def off_plateaus(likelihood: Likelihood, items: Array, points: Array) -> Array:
    """Rescaled: the likelihood is flat where a drift forgets all within a step, or an observation sees nothing."""
    points = points.copy()
    for learned, part in zip(likelihood.learned, likelihood.parts, strict=True):
        if learned.name == "observation":
            # One that is all zeros has no scale. Unequal entries also tell its states apart.
            unequal = likelihood.is_free[items, part] / np.arange(1, part.stop - part.start + 1)
            points[:, part] = np.where(points[:, part].any(axis=1, keepdims=True), points[:, part], unequal)
    fields = likelihood.fields_at(items, points)

    def size_of(name: str) -> Array:
        values = fields[name](slice(0, 1))
        return np.asarray(np.abs(values).reshape(len(values), -1).max(axis=1, initial=0.0))

    times = likelihood.times
    interval = np.ones(1) if times is None else np.ptp(times, axis=1) / max(times.shape[1] - 1, 1)
    interval = np.broadcast_to(interval, len(likelihood.y))[items]
    for learned, part in zip(likelihood.learned, likelihood.parts, strict=True):
        if learned.name == "drift":
            factor = np.minimum(MOST_DECAY / (size_of("drift") * interval), 1.0)
        elif learned.name == "observation":
            y, noise = likelihood.y[items], size_of("transition_noise" if times is None else "diffusion")
            ranges = np.fmax.reduce(np.fmax.reduce(y, axis=1) - np.fmin.reduce(y, axis=1), axis=1)
            factor = ranges / (RANGE_IN_STEPS * size_of("observation") * noise * np.sqrt(interval))
        else:
            continue
        points[:, part] *= np.where((factor > 0) & (factor < np.inf), factor, 1.0)[:, None]
    return points


class Search(Fit):
    """It starts from what was sent if `tilt` is None, and otherwise as `TILTS` says. It joins the `rivals`."""

    # Units go stale as a search moves far.
    leap_period = 10

    def __init__(
        self, likelihood: Likelihood, tilt: float | None, rivals: list["Search"], tolerance: float, watch: Watch
    ) -> None:
        self.likelihood, self.tilt, self.rivals, self.watch, self.start = (
            likelihood,
            tilt,
            rivals,
            watch,
            likelihood.sent,
        )
        rivals.append(self)
        self.point, self.observations = likelihood.sent.copy(), likelihood.readings.sum(axis=1)
        count, size = self.point.shape
        self.least_gain = max(RESTING_SHARE * tolerance, COST_ROUNDING) * self.observations
        self.at = Evaluation._make((np.full(count, np.inf), *np.zeros((3, count, size)), np.zeros(count, bool)))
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
            if not self.likelihood.is_sd.all() and self.point.shape[1] <= MOST_DIFFERENCED:
                self._measure_curvature(self._movable(np.flatnonzero(active)))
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
        if self.tilt is None:
            # There must be one cost to return, however short the time.
            self._try(items, self.point, self.watch.checkpoint)
            return
        # The first of these starts has found the scale, for the others too.
        points, rounds = self.rivals[1].start, TILTING_ROUNDS
        if self is self.rivals[1]:
            points, rounds = (
                off_plateaus(self.likelihood, items, with_every_noise(self.likelihood, items)),
                SHARING_ROUNDS,
            )
        is_sd, ranks = self.likelihood.is_sd & self.likelihood.is_free, np.cumsum(self.likelihood.is_sd)
        shares = is_sd * self.tilt ** (ranks / ranks[-1])
        for _ in range(rounds):
            _, _, information, squares, _ = self.likelihood(items, points, self._checkpoint)
            # variance·information is the degrees of freedom that a noise takes, and `misfit` is the factor by which
            # all the variances are too small.
            variances = points**2 * is_sd
            misfit = np.maximum(np.vecdot(variances, squares) / np.vecdot(variances, information), MOST_SHRINKING**-2)
            wanted = np.sqrt(shares * (self.observations * misfit / shares.sum(axis=1))[:, None] / information)
            points = np.where(is_sd & np.isfinite(wanted), wanted, points)
        self.start = points
        self._try(items, points)

    def _movable(self, items: Array) -> Array:
        """A search that has come close to a rival with a lower cost would only follow it."""
        cost, point = self.at.cost[items], self.point[items]
        movable = np.isfinite(cost) & ~self.at.is_exact[items]
        for rival in self.rivals:
            if (is_ahead := rival.at.cost[items] < cost).any():
                unit = np.sqrt(rival.at.information[items])
                own, other = point * unit, rival.point[items] * unit
                sds = np.arcsinh(np.abs(own)) - np.arcsinh(np.abs(other))
                apart = np.abs(np.where(self.likelihood.is_sd, sds, own - other)).max(axis=1)
                movable &= ~(is_ahead & (apart < SAME_MAXIMUM))
        return np.asarray(items[movable])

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

    def _measure_curvature(self, items: Array) -> None:
        """By differences of the gradient. A search can stall in a narrow valley, as of a slope and an offset."""
        point, columns = self.point[items], []
        for step in DIFFERENCE * np.eye(point.shape[1]) if len(items) else ():
            ends = [self._moved(items, point, sign * step) for sign in (1, -1)]
            up, down = (self._slope(items, end, self.likelihood(items, end, self._checkpoint).gradient) for end in ends)
            columns.append((up - down) / (2 * DIFFERENCE))
        if columns:
            hessian = np.stack(columns, axis=1)
            known = np.isfinite(hessian).all(axis=(1, 2))
            values, vectors = np.linalg.eigh(0.5 * (hessian + hessian.mT)[known])
            self.inverse_hessian[items[known]] = vectors / np.maximum(np.abs(values), FLATTEST)[:, None] @ vectors.mT

    def _moved(self, items: Array, points: Array, step: Array) -> Array:
        """By a step in θ."""
        unit = self.unit[items]
        sds = unit * np.sinh(np.arcsinh(points / unit) + step)
        return np.where(self.likelihood.is_noise & (unit > 0), sds, points + unit * step)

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
            before, points = self.at.cost[items], self._moved(items, self.point[items], step)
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
        """BFGS: H becomes (I − syᵀ/sᵀy)·H·(I − ysᵀ/sᵀy) + ssᵀ/sᵀy, for the step s and the change y of the slope."""
        curvature, moved = np.vecdot(step, change)[:, None], np.matvec(self.inverse_hessian[items], change)
        other = (0.5 * (1 + np.vecdot(change, moved)[:, None] / curvature) * step - moved) / curvature
        half = step[:, :, None] * other[:, None, :]
        self.inverse_hessian[items] += half + half.mT


def fit(likelihood: Likelihood, schedule: Schedule, watch: Watch) -> tuple[Array, Array, Outcome]:
    """The best parameters (B, P), and where (B) they fit the readings exactly."""
    searches, sds = list[Search](), int((likelihood.is_sd & likelihood.is_free).any(axis=0).sum())
    has_plateau = any(each.name in ("drift", "observation") for each in likelihood.learned)
    for tilt in (None, *(TILTS if sds > 1 else TILTS[: sds or has_plateau])):
        Search(likelihood, tilt, searches, schedule.tolerance, watch)
    outcome = converge(searches, likelihood.readings.sum(axis=1), schedule, watch)
    points = np.array([each.point for each in searches])[outcome.winner, np.arange(len(outcome.winner))]
    return points, np.any([each.at.is_exact for each in searches], axis=0), outcome
