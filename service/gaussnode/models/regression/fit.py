"""Regression whose noise changes: y ~ N(x·w, exp(−z·b)), with full-covariance Gaussians on w and b."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.engines.protocol import Array, Engine
from gaussnode.errors import Place, refusal
from gaussnode.models import student
from gaussnode.models.loop import (
    HALVINGS,
    LEAP_LENGTHS,
    LEAP_PERIOD,
    ROUNDING,
    Fit,
    Outcome,
    Schedule,
    converge,
    keeps_exact_step,
)
from gaussnode.models.regression.coefficients import Coefficients
from gaussnode.models.scaling import Scaling, grain_of, scaling_of
from gaussnode.nodes import scalar

# Added to each squared residual, as a share of the variance of y: an exact fit has no noise to settle on.
LEAST_NOISE = 1e-18
# A fitted sd this many times the range of y means that the noise model has run away.
RUNAWAY = 1e3
# The heavy-tailed fit starts as though no y were more sds out than this.
FIRST_CLIP = 5.0
Y = Place("/y")


class Model(NamedTuple):
    """In the data's units, with each intercept first."""

    weights: Gaussian
    noise_weights: Gaussian
    tail_dof: Array | None


class State(NamedTuple):
    weights: Coefficients
    noise: Coefficients
    dof: Array | None
    root: Array
    misfit: Array
    cost: float


class Regression(Fit):
    """The fit with Gaussian noise, or the one with heavy tails."""

    leap_period = LEAP_PERIOD

    def __init__(
        self, runner: Runner, x: Array, z: Array, y: Array, floor: float, jacobian: float, heavy: bool
    ) -> None:
        engine, xp = runner.device, runner.device.xp
        self.engine, self.y, self.floor, self.jacobian, self.count = engine, y, floor, jacobian, y.shape[1]

        def vague(design: Array) -> Coefficients:
            size = design.shape[0]
            return Coefficients(runner, design, xp.zeros((1, size)), xp.eye(size)[None, ...])

        # Least squares under unit noise, and a noise level as sure as so many rows make it.
        ones = xp.ones(y.shape)
        clipped = xp.clip(y, -FIRST_CLIP, FIRST_CLIP) if heavy else y
        weights, noise = vague(x).newton(ones, clipped)(1.0), vague(z).newton(0.5 * ones + 1.0, 0 * ones)(1.0)
        self.state = self.evaluate(weights, noise, xp.full(1, student.FIRST_DOF) if heavy else None)
        self.history = [self.state]

    def evaluate(self, weights: Coefficients, noise: Coefficients, dof: Array | None) -> State:
        engine = self.engine
        root = engine.fuse(scalar.precision_root)(noise.values, noise.variances)
        misfit = engine.fuse(scalar.misfit)(root, self.y - weights.values, weights.variances + self.floor)
        mean_misfit = engine.xp.mean(student.tempered(engine, misfit, dof), axis=1)
        data = self.count * scalar.cost_p(engine.xp, mean_misfit, engine.xp.mean(noise.values, axis=1))
        cost = float((data + weights.divergence() + noise.divergence())[0]) + self.jacobian + student.prior_cost(dof)
        return State(weights, noise, dof, root, misfit, cost)

    def accept(self, weights: Coefficients, noise: Coefficients, dof: Array | None) -> bool:
        trial = self.evaluate(weights, noise, dof)
        lower = trial.cost <= self.state.cost
        self.state = trial if lower else self.state
        return lower

    def sweep(self, active: Array) -> Array:
        self.history = [self.history[-1], self.state]
        # Given the noise, the weights are conjugate.
        weights, noise, dof, root, misfit, cost = self.state
        precisions = student.point_weights(misfit, dof) * (root * root) ** 2
        trial = self.evaluate(weights.newton(precisions, precisions * (self.y - weights.values))(1.0), noise, dof)
        self.state = trial if keeps_exact_step(cost, trial.cost, self.count) else self.state

        weights, noise, dof, _, misfit, cost = self.state
        curvatures = 0.5 * student.point_weights(misfit, dof) * misfit
        moved = noise.newton(curvatures, 0.5 - curvatures)
        for length in HALVINGS:
            trial = self.evaluate(weights, moved(length), dof)
            if trial.cost <= cost:
                self.state = trial
            if trial.cost <= cost + ROUNDING * self.count:
                break

        if dof is not None:
            dof = student.improved_dof(self.engine, self.state.misfit, self.engine.xp.ones(self.y.shape), dof)
            self.accept(weights, self.state.noise, dof)
        return np.array([self.state.cost])

    def leap(self, active: Array, keep_going: Callable[[], bool]) -> Array:
        now, then = self.state, self.history[0]
        for length in LEAP_LENGTHS:
            dof = now.dof
            if dof is not None and then.dof is not None:
                dof = student.bounded(self.engine, dof * (dof / then.dof) ** length)
            beliefs = (now.weights.extrapolated(then.weights, length), now.noise.extrapolated(then.noise, length))
            if not (self.accept(*beliefs, dof) and keep_going()):
                break
        return np.array([self.state.cost])


def fit(
    runner: Runner, x: Array, y: Array, z: Array | None, heavy_tails: bool | str, schedule: Schedule
) -> tuple[Model, Outcome]:
    """`x` is (N, P), `y` (N) and `z` (N, Q)."""
    engine, xp, count = runner.device, runner.device.xp, y.shape[0]
    if count < 3:
        raise refusal("degenerate_data", "A level and its noise need at least 3 rows. Send more.", Y.pointer)

    def design_of(rows: Array, pointer: str) -> tuple[Scaling, Array]:
        scaling = scaling_of(runner, rows, None, Place(pointer))
        return scaling, xp.concat([xp.ones((1, count)), scaling.apply(runner, rows)])

    x_scaling, x_design = design_of(x, "/x")
    z_scaling, z_design = (x_scaling, x_design) if z is None else design_of(z, "/z")
    y_scaling = scaling_of(runner, y[:, None], None, Y)
    target, log_scale = y_scaling.apply(runner, y[:, None]), xp.log(y_scaling.scale)
    floor = _noise_floor(engine, target[0, :])
    jacobian = count * float(log_scale[0])
    tails = student.candidates(heavy_tails)
    rivals = [Regression(runner, x_design, z_design, target, floor, jacobian, heavy) for heavy in tails]
    outcome = converge(rivals, np.array([count]), schedule, runner.watch)
    best = rivals[outcome.winner[0]].state
    widest = float(xp.max(0.5 * best.noise.variances - best.noise.values))
    if not (math.isfinite(best.cost) and widest < 2 * math.log(RUNAWAY * float(xp.max(target) - xp.min(target)))):
        reason = (
            "The noise vanishes over some rows and runs away over others. Drop the rows where y is stuck or "
            "exact, or the far outliers of z, or send a `z` with fewer columns."
        )
        raise refusal("degenerate_data", reason, Y.pointer)
    weights = best.weights.in_units(x_scaling, y_scaling.scale, y_scaling.centre)
    return Model(weights, best.noise.in_units(z_scaling, 1.0, -2 * log_scale), best.dof), outcome


def _noise_floor(engine: Engine, y: Array) -> float:
    xp, count = engine.xp, y.shape[0]
    rounding = grain_of(engine, y, count).rounding_variance
    commonest = int(xp.count_nonzero(y == xp.sort(y)[count // 2]))
    # Coarse values such as counts may well be mostly equal: their rounding keeps the noise from vanishing.
    if commonest > count / 2 and rounding < 1e-3:
        reason = (
            f"{commonest} of the {count} values of y are equal, so the best noise is none at all. Fit the rows "
            "where y varies, and model apart whether it does."
        )
        raise refusal("degenerate_data", reason, Y.pointer)
    return max(rounding, LEAST_NOISE)
