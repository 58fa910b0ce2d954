"""Fitting the parameters of a batch of series, by the filter's likelihood and weak priors."""

from functools import partial
from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.batching.items import map_leaves
from gaussnode.engines.kernels.vectors import LANES
from gaussnode.engines.protocol import Array
from gaussnode.models import student
from gaussnode.models.loop import Fit, Outcome, Schedule, converge
from gaussnode.models.volatility import priors
from gaussnode.models.volatility.filter import GAP, Steps, costs
from gaussnode.models.volatility.model import GLITCH_WIDTH, Parameters, stationary
from gaussnode.models.volatility.priors import Noise

# Lane 0 is the point itself, and each next lane moves one coordinate by a finite difference.
SIZE, DIFFERENCE = len(priors.CURVATURE), 1e-6
PROBES, MOVED = np.eye(LANES, SIZE, -1), slice(1, 1 + SIZE)
# A step moves no coordinate further than this, and is shortened by these factors until the cost falls.
LONGEST_STEP, LENGTHS = 1.5, [0.3**power for power in range(8)]
# Volatility lasts, so the mean square of a series is worth about one independent value for so many steps.
STEPS_PER_SPELL = 50
# A series of over twice so many steps starts from so many sweeps over its first ones.
PILOT_STEPS, PILOT_SWEEPS = 8000, 6


class Data(NamedTuple):
    """The steps to learn from, and for each series (B, 1) their count, mean square and variance of rounding."""

    steps: Steps
    observations: Array
    mean_square: Array
    rounding_variance: Array

    @classmethod
    def of(cls, steps: Steps, rounding_variance: Array) -> "Data":
        seen = steps.kinds != GAP
        count = seen.sum(axis=1, keepdims=True)
        return cls(steps, count, np.vecdot(steps.values * seen, steps.values)[:, None] / count, rounding_variance)


class Point(NamedTuple):
    """Coordinates (B, 6), with the cost (B) there, its gradient, and a positive definite estimate of its Hessian."""

    coordinates: Array
    cost: Array
    gradient: Array
    curvature: Array


def evaluate(runner: Runner, noise: Noise, data: Data, coordinates: Array, differences: Array) -> Point:
    """The curvature is the sum of the steps' squared gradients (Berndt, Hall, Hall and Hausman, 1974)."""
    probes = coordinates[:, None] + PROBES * differences[:, None]
    variants = priors.parameters_at(probes, noise, data.rounding_variance)
    cost, changes, products = costs(runner, data.steps, variants, stationary(variants))
    excess = _excess_variance(data, variants)
    penalty, excess_changes = priors.cost(probes, noise) + 0.5 * excess**2, excess - excess[:, :1]
    changes += penalty - penalty[:, :1]
    products += excess_changes[:, :, None] * excess_changes[:, None]
    curvature = products[:, MOVED, MOVED] / (differences[:, :, None] * differences[:, None]) + priors.CURVATURE
    cost = np.where(np.isfinite(curvature).all(axis=(1, 2)), cost + penalty[:, 0], np.inf)
    return Point(coordinates, cost, changes[:, MOVED] / differences, curvature)


def _excess_variance(data: Data, model: Parameters) -> Array:
    """By how many sds the log of the long-run variance is above that of the series' mean square.

    The far tail of u sets the long-run variance, and the likelihood hardly sees it. With no check, a series that is
    mostly zeros gets forecasts far above anything that it has shown.
    """
    log_variance = np.log(model.variance_factor()) + 0.5 * model.stationary_variance() - model.level
    result: Array = np.maximum(log_variance - np.log(data.mean_square), 0) * np.sqrt(
        data.observations / STEPS_PER_SPELL
    )
    return result


class Search(Fit):
    """A quasi-Newton search for each series, with one kind of noise. `fixed_cost` is added to the costs."""

    def __init__(self, runner: Runner, noise: Noise, data: Data, start: Array, fixed_cost: Array | float) -> None:
        self.runner, self.noise, self.data, self.fixed_cost = runner, noise, data, fixed_cost
        self.point = self._at(np.arange(len(start)), start, np.full(start.shape, DIFFERENCE))
        self.at_rest = np.zeros(len(start), bool)

    def _at(self, rows: Array, coordinates: Array, differences: Array) -> Point:
        def of_block(part: slice) -> Point:
            is_all = len(rows[part]) == len(self.data.observations)
            data = self.data if is_all else map_leaves(lambda each: each[rows[part]], self.data)
            return evaluate(self.runner, self.noise, data, coordinates[part], differences[part])

        size = self.runner.device.rows_per_block(self.data.steps.values.shape[1] + LANES**2)
        blocks = [partial(of_block, slice(first, first + size)) for first in range(0, len(rows), size)]
        return Point(*map(np.concatenate, zip(*self.runner.in_threads(blocks), strict=True)))

    def sweep(self, active: Array) -> Array:
        rows, point = np.flatnonzero(active & ~self.at_rest), self.point
        step = _newton_step(point.gradient[rows], point.curvature[rows])
        # A very quiet spell fixes the mean so sharply that the usual difference would be too coarse.
        sharpness = point.curvature.diagonal(axis1=1, axis2=2) / self.data.observations
        differences = DIFFERENCE / np.sqrt(np.maximum(sharpness, 1.0))
        for length in LENGTHS:
            if not len(rows):
                break
            trial = self._at(rows, point.coordinates[rows] + length * step, differences[rows])
            curvature = _secant(trial.curvature, length * step, trial.gradient - point.gradient[rows])
            fell = trial.cost < point.cost[rows]
            for whole, part in zip(point, trial._replace(curvature=curvature), strict=True):
                whole[rows[fell]] = part[fell]
            rows, step = rows[~fell], step[~fell]
        self.at_rest[rows] = True
        result: Array = point.cost + self.fixed_cost
        return result


def _newton_step(gradient: Array, curvature: Array) -> Array:
    # A little more on the diagonal, so that rounding cannot make it singular.
    step: Array = -np.linalg.solve(curvature * (1 + 1e-9 * np.eye(SIZE)), gradient[..., None])[..., 0]
    step /= np.maximum(np.abs(step).max(axis=1, keepdims=True) / LONGEST_STEP, 1.0)
    return step


def _secant(curvature: Array, step: Array, change: Array) -> Array:
    """One BFGS update, damped as Powell's is, so that the curvature explains the gradient's change over the step."""
    expected = (curvature @ step[..., None])[..., 0]
    before, after = np.vecdot(step, expected)[:, None], np.vecdot(step, change)[:, None]
    change = expected + np.where(after < 0.2 * before, 0.8 * before / (before - after), 1.0) * (change - expected)
    gained, lost = change / np.sqrt(np.vecdot(step, change))[:, None], expected / np.sqrt(before)
    result: Array = curvature + gained[:, :, None] * gained[:, None] - lost[:, :, None] * lost[:, None]
    return result


def _start(runner: Runner, noise: Noise, data: Data) -> Array:
    steps = data.steps
    far = (np.abs(steps.values) > GLITCH_WIDTH) & (steps.kinds != GAP)
    start = priors.start(far.sum(axis=1), data.observations[:, 0])
    rows = np.flatnonzero(
        (data.observations[:, 0] > 2 * PILOT_STEPS) & (steps.kinds[:, :PILOT_STEPS] != GAP).any(axis=1)
    )
    if len(rows):
        opening = Data.of(Steps(*(each[rows, :PILOT_STEPS] for each in steps)), data.rounding_variance[rows])
        pilot = Search(runner, noise, opening._replace(mean_square=data.mean_square[rows]), start[rows], 0.0)
        for _ in range(PILOT_SWEEPS):
            pilot.sweep(np.ones(len(rows), bool))
        start[rows, : priors.GLITCH] = pilot.point.coordinates[:, : priors.GLITCH]
    return start


def fit(
    runner: Runner, data: Data, fixed_cost: Array, heavy_tails: bool | str, schedule: Schedule
) -> tuple[Parameters, Outcome]:
    """Each series converges by itself, as it would alone."""
    noises = [Noise(is_student, bool(heavy_tails)) for is_student in student.candidates(heavy_tails)]
    rivals = [Search(runner, noise, data, _start(runner, noise, data), fixed_cost) for noise in noises]
    outcome = converge(rivals, data.observations[:, 0], schedule, runner.watch)
    found = [
        priors.parameters_at(each.point.coordinates[:, None], each.noise, data.rounding_variance) for each in rivals
    ]
    return Parameters(*np.choose(outcome.winner[:, None], found)), outcome
