"""The one convergence loop: it owns the trace, tolerance, deadline, progress and cancellation."""

import operator
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Results
from gaussnode.batching.watch import Watch
from gaussnode.engines.protocol import Array, Device

# The share of a cost by which rounding might raise it in an exact update.
MOST_RISE = 1e-8


class Schedule(NamedTuple):
    max_iterations: int
    tolerance: float
    """The fall of the cost, per observation and sweep, below which a fit has converged. 0 runs every sweep."""


class Fit(ABC):
    """A batch of B fits in progress. `active` (B) marks those to move; the rest stay exactly as they are."""

    leap_period = 0
    """The sweeps from one leap to the next, or 0 for a fit that makes none."""

    @abstractmethod
    def sweep(self, active: Array) -> Array:
        """Update every factor once, and give the costs (B) as a host array. No cost may rise."""

    def leap(self, active: Array, keep_going: Callable[[], bool]) -> Array:
        """Try a move that sweeps make slowly or never, keep it where it lowers the cost, and give the costs."""
        raise NotImplementedError


class CostRose(RuntimeWarning):
    """An exact update cannot raise the cost, so this is a bug, or rounding far beyond the usual."""


def keeps_exact_step(before: Array | float, after: Array | float, observations: Array | float) -> Array:
    """Where to keep an update that minimises the cost exactly. At the optimum, rounding alone can raise the cost."""
    if np.count_nonzero(after - before > MOST_RISE * (np.abs(before) + observations)):
        warnings.warn("An exact update raised the cost, and was dropped.", CostRose, stacklevel=2)
    return np.asarray(after <= before)


class Outcome(NamedTuple):
    """For each of B problems: the candidate that won, and the least cost after each sweep."""

    winner: Array
    cost_trace: Array
    iterations: Array
    converged: Array

    def results(self) -> Results:
        return {
            "cost": self.cost_trace[:, -1],
            "cost_trace": self.cost_trace,
            "iterations": self.iterations,
            "converged": self.converged,
        }

    def single(self, engine: Device) -> Results:
        """The results of a batch of one, without that axis, to go beside others on the device."""
        results = self.results()
        return {name: value[0, ...] for name, value in zip(results, engine.upload([*results.values()]), strict=True)}


def converge(
    candidates: Sequence[Fit],
    observations: Array,
    schedule: Schedule,
    watch: Watch,
    progress: Callable[[Array, Array], Array] = operator.sub,
) -> Outcome:
    """Sweep rival `candidates` side by side, so that the least cost among them falls as any one does.

    There is always one sweep, so there is always a state to return. `progress` is what the tolerance is held to,
    from the costs before and after a sweep.
    """
    threshold = schedule.tolerance * observations if schedule.tolerance > 0 else -np.inf
    costs = np.full((len(candidates), len(observations)), np.inf)
    active, sweeps = np.ones(costs.shape, bool), np.zeros(costs.shape, np.int64)
    rivals = list(zip(candidates, costs, active, strict=True))
    trace: list[Array] = []
    while True:
        sweeps += active
        for fit, cost, moving in rivals:
            if not np.count_nonzero(moving) or (not watch.keep_going() and np.isfinite(costs).any()):
                continue
            after = fit.sweep(moving)
            stalled = moving & (progress(cost, after) < threshold)
            due = bool(fit.leap_period) and (len(trace) + 1) % fit.leap_period == 0
            if fit.leap_period and (due or np.count_nonzero(stalled)) and watch.keep_going():
                after = fit.leap(moving.copy() if due else stalled, watch.keep_going)
            # A leap that was cut short has not shown that there is nothing left to gain.
            if np.count_nonzero(stalled) and watch.keep_going():
                moving &= ~(stalled & (progress(cost, after) < threshold))
            cost[...] = after
        trace.append(np.minimum.reduce(costs))
        if watch.report:
            watch.report(len(trace), float(trace[-1].sum()))
        if not np.count_nonzero(active) or len(trace) == schedule.max_iterations or not watch.keep_going():
            break
    winner = costs.argmin(axis=0)
    return Outcome(winner, np.array(trace).T.copy(), sweeps.max(axis=0), ~active[winner, np.arange(len(winner))])
