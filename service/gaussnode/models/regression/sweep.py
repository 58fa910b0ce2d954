"""The sweeps of a regression: y ~ N(x·w, exp(−v)) on the scalar node, with Student t tails where they pay."""

import math
from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.engines.protocol import Array, Namespace, fusable
from gaussnode.models import student
from gaussnode.models.loop import Fit, Schedule, converge
from gaussnode.models.regression import noise
from gaussnode.models.regression.mean import LEAST_GAIN, Data, Mean, MeanSteps
from gaussnode.models.regression.rows import Linear, moments
from gaussnode.models.regression.shape import BINS, histogram
from gaussnode.nodes.scalar import cost_p, misfit, precision_root, update_mean

DOFS = np.geomspace(student.FEWEST_DOF, student.MOST_DOF, 21)
STEP_LENGTHS = (1.0, 0.5, 0.2, 0.05)
# A noise step that would gain less than this in nats a row, or than the tolerance, is not tried.
NO_GAIN = 1e-8
# The mean and the variance of ln χ²(1).
LOG_MEAN, LOG_VARIANCE = -1.27, math.pi**2 / 2
# A large fit starts from one to so many of its rows.
SAMPLED_ROWS, PILOT = 5000, Schedule(20, 1e-4)


@fusable
def row_terms(
    xp: Namespace, residual: Array, variance: Array, v: Array, v_variance: Array, heaviness: Array
) -> tuple[Array, Array, Array, Array]:
    """1/⟨exp v⟩ and the node's misfit. For `heaviness` = 1/ν, also `student`'s point weight and tempered misfit."""
    root = precision_root(xp, v, v_variance)
    plain = misfit(xp, root, residual, variance)
    tempered = xp.where(heaviness > 0, (1 + 1 / heaviness) * xp.log(1 + heaviness * plain), plain)
    return 1 / ((root * root) * (root * root)), plain, (1 + heaviness) / (1 + heaviness * plain), tempered


class State(NamedTuple):
    mean: Mean
    weights: Linear
    """Of the log-precision v."""
    dof: float | None
    v: Array
    v_variances: Array
    noise_variances: Array
    misfit: Array
    factors: Array
    """The expected factor by which heavy tails multiply each row's precision."""
    cost: float


class Regression(Fit):
    """Every step is a proposal, which is kept only if it lowers the cost."""

    def __init__(self, runner: Runner, data: Data, heavy_tails: bool | str, tolerance: float) -> None:
        self.runner, self.engine, self.data, self.heavy_tails = runner, runner.device, data, heavy_tails
        self.means, self.halves, self.is_settled = MeanSteps(runner, data), 0.5 * data.counts, False
        self.least_gain = max(NO_GAIN, tolerance) * self.means.count
        self.count, dofs = self.means.count, runner.to_device(DOFS)
        constants = runner.to_host(student.tempered(self.engine, self.engine.xp.zeros((1, 1)), dofs))[:, 0]
        costs = 0.5 * self.count * constants + student.prior_cost(dofs)
        # The part of the cost that depends on the tails alone.
        self.tail_costs: dict[float | None, float] = {None: 0.0} | dict(zip(DOFS.tolist(), costs.tolist(), strict=True))
        self.state = self.from_a_sample() or self.from_residuals()

    def from_a_sample(self) -> State | None:
        xp, data, stride = self.engine.xp, self.data, self.data.counts.shape[0] // SAMPLED_ROWS
        if stride < 4 or data.gaps or float(xp.sum(data.counts[::stride])) < SAMPLED_ROWS:
            return None
        table, features = (xp.asarray(each[:, ::stride], copy=True) for each in (data.table.mT, data.features))
        counts = xp.asarray(data.counts[::stride], copy=True)
        sums = moments(self.runner, table.mT, counts)
        sample = data._replace(table=table.mT, counts=counts, sums=sums, features=features)
        pilot = Regression(self.runner, sample, self.heavy_tails, PILOT.tolerance)
        converge([pilot], np.array([pilot.count]), PILOT, self.runner.watch._replace(report=None))
        state = self.evaluate(self.means.first, pilot.state.weights, pilot.state.dof)
        # A sample can miss what matters, such as the few noisy rows.
        return (
            state
            if state.cost - data.jacobian < self.count * (1 + (pilot.state.cost - data.jacobian) / pilot.count)
            else None
        )

    def from_residuals(self) -> State:
        """By least squares on the logs of their squares (Harvey, 1976)."""
        mean, curvatures = self.means.first, self.data.counts / LOG_VARIANCE
        logs, size = self.engine.xp.log(mean.residuals**2 + mean.variances + self.data.floor), mean.features.shape[1]
        nothing = Linear(np.zeros(size), 0.0, 1.0, np.zeros(size), np.eye(size))
        weights = noise.newton(self.runner, nothing, mean.features, curvatures, curvatures * (LOG_MEAN - logs))[0]
        weights = weights._replace(root=weights.root * math.sqrt(2 / LOG_VARIANCE))
        dof = float(DOFS[np.searchsorted(DOFS, student.FIRST_DOF)]) if self.heavy_tails else None
        return self.noise_step(self.evaluate(mean, weights, dof))

    def evaluate(self, mean: Mean, weights: Linear, dof: float | None) -> State:
        engine, xp, counts = self.engine, self.engine.xp, self.data.counts
        v, v_variances = weights.values(self.runner, mean.features), weights.variances(self.runner, mean.features)
        residuals, variances = mean.residuals, mean.variances + self.data.floor
        cost = mean.divergence + noise.divergence(self.runner, weights) + self.tail_costs[dof] + self.data.jacobian
        if mean.gap_variances is not None:
            # What a row's gaps add to x·w is one more Gaussian node, which takes its part of the residual.
            prior = xp.maximum(mean.gap_variances, 1e-100)
            precisions = (engine.fuse(precision_root)(v, v_variances) ** 2) ** 2
            pull = precisions * residuals
            part, variance, divergences = engine.fuse(update_mean)(xp.zeros(1), prior, precisions, pull, pull)
            residuals, variances, cost = residuals - part, variances + variance, cost + float(counts @ divergences)
        heaviness = xp.full(1, 1 / dof if dof else 0.0)
        spreads, misfits, factors, tempered = engine.fuse(row_terms)(residuals, variances, v, v_variances, heaviness)
        cost += self.count * float(cost_p(xp, counts @ tempered / self.count, counts @ v / self.count))
        return State(mean, weights, dof, v, v_variances, spreads, misfits, factors, cost)

    def sweep(self, active: Array) -> Array:
        now = self.state
        if not self.is_settled and (mean := self.means.step(now.mean, now.noise_variances, now.factors, now.dof)):
            trial = self.noise_step(self.evaluate(mean, now.weights, now.dof))
            self.state = trial if trial.cost < now.cost else now
        if self.state is now:
            self.state = self.noise_step(now)
            self.is_settled = self.is_settled or not now.cost - self.state.cost > LEAST_GAIN
        return np.array([self.state.cost])

    def noise_step(self, state: State) -> State:
        """New tails, and then a damped Newton step in the noise weights."""
        if not math.isfinite(state.cost):
            return state
        if self.heavy_tails and (dof := self.best_dof(state)) != state.dof:
            level = state.weights.level + 2 * math.log(_breadth(dof) / _breadth(state.dof))
            trial = self.evaluate(state.mean, state.weights._replace(level=level), dof)
            state = trial if trial.cost < state.cost else state
        curvatures, slack = self.halves * state.factors * state.misfit, state.dof / (state.dof + 3) if state.dof else 1
        pulls = self.halves - curvatures
        target, gain = noise.newton(self.runner, state.weights, state.mean.features, curvatures, pulls, slack)
        for length in STEP_LENGTHS if gain > self.least_gain else ():
            trial = self.evaluate(state.mean, state.weights.towards(target, length), state.dof)
            if trial.cost < state.cost or gain < LEAST_GAIN:
                return trial if trial.cost < state.cost else state
        return state

    def best_dof(self, state: State) -> float | None:
        """Among `DOFS`, on a histogram. The scale moves with ν so as to keep `_breadth` times it as it is."""
        counts = histogram(self.runner, self.engine.xp.sqrt(state.misfit), self.data.counts)
        misfits, counts, breadths = (BINS[counts > 0] / _breadth(state.dof)) ** 2, counts[counts > 0], 1 + 1 / DOFS
        heavy = 0.5 * (DOFS + 1) * (np.log1p(np.outer(breadths**2 / DOFS, misfits)) @ counts)
        light = 0.5 * misfits @ counts if self.heavy_tails == "auto" else np.inf
        costs = np.append(light, heavy - self.count * np.log(breadths)) + list(self.tail_costs.values())
        return list(self.tail_costs)[int(costs.argmin())]


def _breadth(dof: float | None) -> float:
    """(ν + 1)/ν. The estimate of the scale times this is uncorrelated with that of ν."""
    return 1.0 if dof is None else 1 + 1 / dof
