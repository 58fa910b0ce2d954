"""The sweeps of a regression: y ~ N(x·w, exp(−v)) on the scalar node, with Student t tails where they pay."""

import math
from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.engines.protocol import Array
from gaussnode.models import student
from gaussnode.models.loop import Fit
from gaussnode.models.regression import noise
from gaussnode.models.regression.inputs import Gaps
from gaussnode.models.regression.line import Ridge, left_out, ridge, sandwich
from gaussnode.models.regression.noise import NoiseWeights
from gaussnode.models.regression.rows import Linear
from gaussnode.models.regression.shape import BINS, histogram
from gaussnode.nodes import scalar

DOFS = np.geomspace(student.FEWEST_DOF, student.MOST_DOF, 21)
STEP_LENGTHS = (1.0, 0.5, 0.2, 0.05)
# Rows are weighted by 1/(their variance + t·the mean squared residual), for the first of these t that is safe.
TEMPERINGS = (1e-10, 1e-2, 0.1, 1.0, 10.0)
# It is safe if it moves the line by less than this many standard errors of least squares, as in Hausman's test (1978).
MOST_ERRORS = 2.0
# A residual this many scales from the middle is in a tail, and tails differ if their counts do by so many sds.
TAIL_SCALES, SKEW_SDS = 2.5, 3.0
# The line is left alone once a sweep that moves it gains less than this, in nats. That is well inside its error.
LEAST_GAIN = 0.5


class Data(NamedTuple):
    """Standardised, and with every gap filled."""

    table: Array
    """(N, P + 1), with y last."""
    counts: Array
    features: Array
    """(Q, N). If there are `ends`, the last two are left for the distances from them."""
    ends: tuple[float, float] | None
    floor: float
    """The variance of y's rounding."""
    gaps: tuple[Gaps, Gaussian] | None
    jacobian: float


class Mean(NamedTuple):
    """The belief about the line, and what it implies for each row."""

    line: Linear
    divergence: float
    residuals: Array
    left_out: Array
    variances: Array
    gap_variances: Array | None
    features: Array


class State(NamedTuple):
    mean: Mean
    weights: NoiseWeights
    dof: float | None
    v: Array
    v_variances: Array
    precisions: Array
    misfit: Array
    factors: Array
    """The expected factor by which heavy tails multiply each row's precision."""
    cost: float


class Regression(Fit):
    def __init__(self, runner: Runner, data: Data, heavy_tails: bool | str) -> None:
        self.runner, self.engine, self.data, self.tails = runner, runner.device, data, student.candidates(heavy_tails)
        xp, self.x, self.y = self.engine.xp, data.table[:, :-1], data.table[:, -1]
        self.count, self.one_copy = float(xp.sum(data.counts)), xp.clip(data.counts, max=1.0)
        self.plain = ridge(runner, data.table, data.counts, self.count)
        mean = self.mean_of(self.plain, self.plain.line, xp.ones(1), None)
        self.mean_square = float(data.counts @ mean.residuals**2) / self.count + data.floor
        self.allowance = MOST_ERRORS**2 * float(data.counts @ mean.variances)
        self.temperings = list(TEMPERINGS)
        size, level = mean.features.shape[1], -math.log(self.mean_square + self.allowance / MOST_ERRORS**2 / self.count)
        constant = Linear(np.zeros(size), level, 2 / self.count, np.zeros(size), np.eye(size) * 1e-3 / self.count**0.5)
        self.state = self.evaluate(
            mean, NoiseWeights(constant, 1.0), None if False in self.tails else student.FIRST_DOF
        )
        self.state = self.noise_step(self.state)

    def mean_of(self, fit: Ridge, line: Linear, weights: Array, expected: Array | None, stretch: float = 1.0) -> Mean:
        """The line was fitted with these `weights` for each copy of a row, whose residual² is `expected`."""
        runner, engine, data = self.runner, self.engine, self.data
        fitted = line.values(runner, self.x)
        residuals = self.y - fitted
        errors = left_out(runner, fit, self.x, residuals, weights * self.one_copy)[1]
        # One residual says little of its row's variance, so it is averaged with what the noise model expects.
        squares = errors * residuals + (fit.dispersion if expected is None else expected) + data.floor
        line = sandwich(runner, fit, line, self.x, (0.5 * stretch**2) * data.counts * (weights * weights) * squares)
        variances, features = line.variances(runner, self.x), data.features
        if data.ends is not None:
            rooms = (fitted - data.ends[0], data.ends[1] - fitted)
            logs = [engine.fuse(noise.log_room)(room, variances + data.floor)[None, :] for room in rooms]
            features = engine.xp.concat([features, *logs])
        gap_variances = data.gaps and data.gaps[0].variances(data.gaps[1], runner.to_device(line.slopes))
        divergence = noise.divergence_of(line, fit.slope_variances())
        return Mean(line, divergence, residuals, errors, variances, gap_variances, features.mT)

    def evaluate(self, mean: Mean, weights: NoiseWeights, dof: float | None) -> State:
        engine, xp, counts, belief = self.engine, self.engine.xp, self.data.counts, weights.belief
        v, v_variances = belief.values(self.runner, mean.features), belief.variances(self.runner, mean.features)
        root = engine.fuse(scalar.precision_root)(v, v_variances)
        precisions, residuals, variances = (root * root) ** 2, mean.residuals, mean.variances + self.data.floor
        cost = mean.divergence + weights.divergence() + self.data.jacobian
        if mean.gap_variances is not None:
            # What a row's gaps add to x·w is one more Gaussian node, which takes its part of the residual.
            prior = xp.clip(mean.gap_variances, min=1e-100)
            pull = precisions * residuals
            part, variance, divergences = engine.fuse(scalar.update_mean)(xp.zeros(1), prior, precisions, pull, pull)
            residuals, variances, cost = residuals - part, variances + variance, cost + float(counts @ divergences)
        misfit, dofs = engine.fuse(scalar.misfit)(root, residuals, variances), None if dof is None else xp.full(1, dof)
        tempered = float(student.tempered(engine, misfit[None, :], dofs)[0, :] @ counts)
        cost += self.count * float(scalar.cost_p(np, tempered / self.count, float(counts @ v) / self.count))
        factors = xp.ones(1) if dof is None else student.point_weights(misfit[None, :], dofs)[0, :]
        return State(mean, weights, dof, v, v_variances, precisions, misfit, factors, cost + student.prior_cost(dofs))

    def sweep(self, active: Array) -> Array:
        before = self.state
        if self.temperings and (mean := self.mean_step(before)) is not None:
            trial = self.noise_step(self.evaluate(mean, before.weights, before.dof))
            self.state = trial if trial.cost < before.cost else before
        if not before.cost - self.state.cost > LEAST_GAIN:
            self.temperings = []
            self.state = self.noise_step(self.state)
        return np.array([self.state.cost])

    def noise_step(self, state: State) -> State:
        """New tails, and then a damped Newton step in the noise weights. Each is kept if it lowers the cost."""
        if True in self.tails and (dof := self.best_dof(state)) != state.dof:
            belief = state.weights.belief
            shifted = belief._replace(level=belief.level + 2 * math.log(_breadth(dof) / _breadth(state.dof)))
            trial = self.evaluate(state.mean, state.weights._replace(belief=shifted), dof)
            state = trial if trial.cost < state.cost else state
        curvatures = (0.5 * self.data.counts) * (state.factors * state.misfit)
        slack = 1.0 if state.dof is None else state.dof / (state.dof + 3)
        target = noise.newton(self.runner, state.weights, state.mean.features, curvatures, self.data.counts, slack)
        for length in STEP_LENGTHS:
            trial = self.evaluate(state.mean, state.weights.towards(target, length), state.dof)
            if trial.cost <= state.cost + 1e-9 * self.count:
                return trial if trial.cost < state.cost else state
        return state

    def best_dof(self, state: State) -> float | None:
        """Among `DOFS`, on a histogram. The scale moves with ν so as to keep `_breadth` times it as it is."""
        engine, counts = self.engine, histogram(self.runner, self.engine.xp.sqrt(state.misfit), self.data.counts)
        misfits, counts = (BINS[counts > 0] / _breadth(state.dof)) ** 2, counts[counts > 0]
        breadths = 1 + 1 / DOFS
        misfit, dofs = engine.upload([misfits * breadths[:, None] ** 2, DOFS])
        costs = 0.5 * self.runner.to_host(student.tempered(engine, misfit, dofs)) @ counts - self.count * np.log(
            breadths
        )
        is_light = False in self.tails and 0.5 * misfits @ counts < costs.min() + student.prior_cost(dofs)
        return None if is_light else float(DOFS[costs.argmin()])

    def mean_step(self, state: State) -> Mean | None:
        """Weight the rows by their precisions, as far as that leaves the line near the one of least squares.

        The two agree if the line is the truth. If it is not, quiet rows would pull it away from all the others.
        """
        runner, data, gaps = self.runner, self.data, state.mean.gap_variances
        spreads = 1 / (state.precisions * state.factors) + (0.0 if gaps is None else gaps)
        expected = 1 / state.precisions + (0.0 if gaps is None else gaps)
        scales = self.engine.xp.sqrt(expected)
        skew = self.skew(state.mean.residuals / scales, state.factors)
        while self.temperings:
            weights = 1 / (spreads + self.temperings[0] * self.mean_square)
            fit = ridge(runner, data.table, weights * data.counts, self.count)
            line = self.recentred(fit, weights * data.counts * scales, skew) if skew else fit.line
            plain, (_, _, scatter) = self.plain.line, self.plain.sums
            turn, shift = line.slopes - plain.slopes, self.excess(line)
            if turn @ scatter[:-1, :-1] @ turn + self.count * shift**2 <= self.allowance:
                # Student t weights pull back as a residual grows, so the line is less firmly held than they suggest.
                stretch = 1.0 if state.dof is None else (state.dof + 3) / (state.dof + 1)
                return self.mean_of(fit, line, weights, expected, stretch)
            del self.temperings[0]
        return None

    def excess(self, line: Linear) -> float:
        """The average residual."""
        return float(self.plain.line.level - line.level - line.slopes @ (self.plain.line.centre - line.centre))

    def recentred(self, fit: Ridge, pulls: Array, share: float) -> Linear:
        """Weights that discount a long tail find the mode. The mean lies beyond it by a multiple of each row's scale."""
        line, pull = fit.line, float(self.engine.xp.sum(pulls))
        gradient = self.runner.to_host(pulls @ self.x) - pull * line.centre
        level, slopes = pull / fit.sums.total, line.root @ (gradient @ line.root)
        if (gain := level + slopes @ (self.plain.line.centre - line.centre)) < level:
            slopes, gain = 0 * slopes, level
        length = share * self.excess(line) / gain
        return line._replace(level=line.level + length * level, slopes=line.slopes + length * slopes)

    def skew(self, errors: Array, factors: Array) -> float:
        """From 0, if the two tails hold about equally many rows, to 1, if they clearly differ or one is empty."""
        xp, counts = self.engine.xp, self.data.counts
        errors = errors - float((factors * counts) @ errors) / float(xp.sum(factors * counts))
        below, above = (float(xp.sum(counts[side])) for side in (errors < -TAIL_SCALES, errors > TAIL_SCALES))
        both = below + above + 1
        return min(1.0, max(0.0, 2 * (abs(above - below) + 1) / min(both, SKEW_SDS * math.sqrt(both)) - 1))


def _breadth(dof: float | None) -> float:
    """(ν + 1)/ν. The estimate of the scale times this is uncorrelated with that of ν."""
    return 1.0 if dof is None else 1 + 1 / dof
