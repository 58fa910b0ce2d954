"""Fitting the parameters of a batch of series, by the filter's likelihood and weak priors."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from gaussnode.batching.blocks import Runner
from gaussnode.engines.kernels.vectors import LANES
from gaussnode.engines.protocol import Array
from gaussnode.models import student
from gaussnode.models.loop import Fit, Outcome, Schedule, converge
from gaussnode.models.volatility import filter as filtering
from gaussnode.models.volatility.filter import GAP, Steps
from gaussnode.models.volatility.model import Parameters, stationary
from gaussnode.nodes import scalar

# The search is over coordinates with no bounds: the mean, the level, logit φ, ln σ, ln(ν − 2), and the glitch logit.
MEAN, LEVEL, PERSISTENCE, INNOVATION, DOF, GLITCH = range(6)
# The Gaussian priors of the four that are not shares. σ is about 0.2 and ν about 10 in daily returns.
GAUSSIAN = [MEAN, LEVEL, INNOVATION, DOF]
PRIOR_MEANS, PRIOR_SDS = np.array([0.0, 0.0, math.log(0.15), math.log(8)]), np.array([10.0, 10.0, 1.0, 1.5])
# (1 + φ)/2 has this Beta prior, as in Kim, Shephard and Chib (1998).
PERSISTENCE_PRIOR = (20.0, 1.5)
# The share of glitches has a Beta(1, this) prior.
GLITCH_PRIOR = (0.1, 100.0)
START = np.array([0.0, 0.0, special.logit(0.95), math.log(0.2), math.log(8), special.logit(1e-3)])

# Lane 0 is the point itself, and each next lane moves one coordinate by a finite difference.
DIFFERENCE = 1e-6
PROBES = DIFFERENCE * np.eye(LANES, len(START), -1)
MOVED = slice(1, 1 + len(START))
# A step moves no coordinate further than this, and is shortened by these factors until the cost falls.
LONGEST_STEP, LENGTHS = 1.5, [0.3**power for power in range(8)]


class Noise(NamedTuple):
    is_student: bool
    has_glitches: bool


class Point(NamedTuple):
    """Coordinates (B, 6), with the cost (B) there, its gradient, and a positive definite estimate of its Hessian."""

    coordinates: Array
    cost: Array
    gradient: Array
    curvature: Array


def parameters_at(coordinates: Array, noise: Noise, rounding_variance: Array) -> Parameters:
    """Of coordinates (B, K, 6)."""
    mean, level, persistence, innovation, dof, glitch = np.moveaxis(coordinates, -1, 0)
    return Parameters(
        mean,
        level,
        special.expit(persistence),
        np.exp(innovation),
        2 + np.exp(dof) if noise.is_student else np.full_like(dof, np.nan),
        special.expit(glitch) * noise.has_glitches,
        rounding_variance,
        0 * level,
    )


def prior_cost(coordinates: Array, noise: Noise) -> Array:
    """−ln of the prior density of the coordinates (…, 6), less its least value in those that this noise lacks."""
    scores, (a, b) = (coordinates[..., GAUSSIAN] - PRIOR_MEANS) / PRIOR_SDS, PERSISTENCE_PRIOR
    gaussians = scalar.cost_p(np, scores**2, -2 * np.log(PRIOR_SDS))
    logit, glitch = coordinates[..., PERSISTENCE], coordinates[..., GLITCH]
    cost: Array = gaussians[..., : 3 + noise.is_student].sum(axis=-1)
    cost += special.betaln(a, b) + (a + b - 1) * math.log(2) - (a - 1) * np.log1p(special.expit(logit))
    cost -= (b - 1) * special.log_expit(-logit)
    if noise.has_glitches:
        cost -= GLITCH_PRIOR[0] * special.log_expit(glitch) + GLITCH_PRIOR[1] * special.log_expit(-glitch) - special.betaln(*GLITCH_PRIOR)
    return cost


# Roughly the priors' curvature, which keeps a step short in a coordinate of which the data say nothing.
PRIOR_CURVATURE = np.diag([0.01, 0.01, 0.5, 1.0, 1.5**-2, 0.1])


class Search(Fit):
    """A quasi-Newton search for each series, with one kind of noise. `fixed_cost` (B) is added to the costs."""

    def __init__(self, runner: Runner, steps: Steps, rounding_variance: Array, fixed_cost: Array, noise: Noise) -> None:
        self.runner, self.steps, self.noise = runner, steps, noise
        self.rounding_variance, self.fixed_cost = rounding_variance, fixed_cost
        count = len(fixed_cost)
        self.point = self.evaluate(np.arange(count), np.tile(START, (count, 1)))
        self.at_rest = np.zeros(count, bool)

    def evaluate(self, rows: Array, coordinates: Array) -> Point:
        size = self.runner.device.rows_per_block(self.steps.values.shape[1] + LANES**2)
        blocks = [slice(first, first + size) for first in range(0, len(rows), size)]
        parts = list(self.runner.in_threads([partial(self._block, rows[each], coordinates[each]) for each in blocks]))
        return Point(*map(np.concatenate, zip(*parts, strict=True)))

    def _block(self, rows: Array, coordinates: Array) -> Point:
        """The curvature is the sum of the steps' squared gradients (Berndt, Hall, Hall and Hausman, 1974)."""
        probes = coordinates[:, None] + PROBES
        variants, prior = parameters_at(probes, self.noise, self.rounding_variance[rows]), prior_cost(probes, self.noise)
        steps = self.steps if len(rows) == len(self.fixed_cost) else Steps(*(each[rows] for each in self.steps))
        cost, differences, products = filtering.costs(self.runner, steps, variants, stationary(variants))
        gradient = (differences + prior - prior[:, :1])[:, MOVED] / DIFFERENCE
        curvature = products[:, MOVED, MOVED] / DIFFERENCE**2 + PRIOR_CURVATURE
        is_sound = np.isfinite(curvature).all(axis=(1, 2))
        return Point(coordinates, np.where(is_sound, cost + prior[:, 0], np.inf), gradient, curvature)

    def sweep(self, active: Array) -> Array:
        rows, point = np.flatnonzero(active & ~self.at_rest), self.point
        step = _newton_step(point.gradient[rows], point.curvature[rows])
        for length in LENGTHS:
            if not len(rows):
                break
            trial = self.evaluate(rows, point.coordinates[rows] + length * step)
            fell = trial.cost < point.cost[rows]
            trial = trial._replace(curvature=_secant(trial.curvature, length * step, trial.gradient - point.gradient[rows]))
            for whole, part in zip(point, trial, strict=True):
                whole[rows[fell]] = part[fell]
            rows, step = rows[~fell], step[~fell]
        self.at_rest[rows] = True
        result: Array = point.cost + self.fixed_cost
        return result

    def parameters(self) -> Parameters:
        return parameters_at(self.point.coordinates[:, None], self.noise, self.rounding_variance)


def _newton_step(gradient: Array, curvature: Array) -> Array:
    # A little more on the diagonal, so that rounding cannot make it singular.
    step: Array = -np.linalg.solve(curvature * (1 + 1e-9 * np.eye(len(START))), gradient[..., None])[..., 0]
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


def fit(
    runner: Runner, steps: Steps, rounding_variance: Array, fixed_cost: Array, heavy_tails: bool | str, schedule: Schedule
) -> tuple[Parameters, Outcome]:
    """Each series converges by itself, as it would alone."""
    noises = [Noise(is_student, bool(heavy_tails)) for is_student in student.candidates(heavy_tails)]
    rivals = [Search(runner, steps, rounding_variance, fixed_cost, noise) for noise in noises]
    outcome = converge(rivals, np.count_nonzero(steps.kinds != GAP, axis=1), schedule, runner.watch)
    found = np.array([rival.parameters() for rival in rivals])
    return Parameters(*found[outcome.winner, :, np.arange(len(fixed_cost))].swapaxes(0, 1)), outcome
