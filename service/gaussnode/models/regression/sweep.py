"""The sweeps of a regression: y ~ N(x·w, exp(−v)) on the scalar node, with Student t tails where they pay."""

import math
from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.engines.protocol import Array, Namespace, fusable
from gaussnode.models import student
from gaussnode.models.loop import Fit
from gaussnode.models.regression import noise
from gaussnode.models.regression.inputs import Gaps
from gaussnode.models.regression.line import Ridge, left_out, ridge, sandwich
from gaussnode.models.regression.rows import Linear
from gaussnode.models.regression.shape import BINS, histogram
from gaussnode.nodes import scalar
from gaussnode.nodes.scalar import misfit, precision_root

DOFS = np.geomspace(student.FEWEST_DOF, student.MOST_DOF, 21)
STEP_LENGTHS = (1.0, 0.5, 0.2, 0.05)
# Rows are weighted by 1/(their variance + t·the mean squared residual), for the first of these t that is safe.
TEMPERINGS = (1e-10, 1e-2, 0.1, 1.0, 10.0)
# It is safe if it moves the line by less than this many standard errors of least squares, as in Hausman's test (1978).
MOST_ERRORS = 2.0
# A residual this many scales from the middle is in a tail, and tails differ if their counts do by so many sds.
TAIL_SCALES, SKEW_SDS = 2.5, 3.0
# The line is left alone once a step would gain less than this, in nats. That is well inside its error.
LEAST_GAIN = 0.5
# A noise step that would gain less than this, in nats a row, is not tried.
NO_GAIN = 1e-8
# The mean and the variance of ln χ²(1).
LOG_MEAN, LOG_VARIANCE = -1.27, math.pi**2 / 2
# A large fit starts from one to so many of its rows.
SAMPLED_ROWS = 5000


@fusable
def row_terms(
    xp: Namespace, residual: Array, variance: Array, v: Array, v_variance: Array, heaviness: Array
) -> tuple[Array, Array, Array, Array]:
    """1/⟨exp v⟩ and the node's misfit; and for `heaviness` = 1/ν, the factor and what stands for that misfit."""
    root = precision_root(xp, v, v_variance)
    plain = misfit(xp, root, residual, variance)
    tempered = xp.where(heaviness > 0, (1 + 1 / heaviness) * xp.log(1 + heaviness * plain), plain)
    return 1 / ((root * root) * (root * root)), plain, (1 + heaviness) / (1 + heaviness * plain), tempered


class Data(NamedTuple):
    """Standardised, and with every gap filled."""

    table: Array
    """(N, P + 1), with y last."""
    counts: Array
    features: Array
    """(Q, N). Those of the `ends` are added to them."""
    ends: Array | None
    """On the host: the least and the greatest y, and the variance that blurs each."""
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
    weights: Linear
    dof: float | None
    v: Array
    v_variances: Array
    noise_variances: Array
    misfit: Array
    factors: Array
    """The expected factor by which heavy tails multiply each row's precision."""
    cost: float


class Regression(Fit):
    def __init__(self, runner: Runner, data: Data, heavy_tails: bool | str) -> None:
        self.runner, self.engine, self.data, self.tails = runner, runner.device, data, student.candidates(heavy_tails)
        xp, self.x, self.y = self.engine.xp, data.table[:, :-1], data.table[:, -1]
        self.count, self.one_copy = float(xp.sum(data.counts)), xp.clip(data.counts, max=1.0)
        dofs, self.halves = runner.to_device(DOFS), 0.5 * data.counts
        constants = runner.to_host(student.tempered(self.engine, xp.zeros((1, 1)), dofs))[:, 0]
        costs = 0.5 * self.count * constants + student.prior_cost(dofs)
        self.tail_costs: dict[float | None, float] = {None: 0.0} | dict(zip(DOFS.tolist(), costs.tolist(), strict=True))
        self.plain = ridge(runner, data.table, data.counts, self.count)
        mean = self.mean_of(self.plain, self.plain.line, xp.ones(1), None)
        self.mean_square = float(data.counts @ mean.residuals**2) / self.count + data.floor
        self.allowance = MOST_ERRORS**2 * float(data.counts @ mean.variances)
        self.temperings, self.heavy_tails, self.has_moved = list(TEMPERINGS), heavy_tails, False
        self.state = self.first_state(mean)

    def first_state(self, mean: Mean) -> State:
        """From least squares on the logs of the squared residuals (Harvey, 1976), or from a fit to a sample."""
        xp, data, size = self.engine.xp, self.data, mean.features.shape[1]
        if (stride := self.y.shape[0] // SAMPLED_ROWS) >= 4 and data.gaps is None:
            columns = (xp.asarray(each[:, ::stride], copy=True) for each in (data.table.mT, data.features))
            sample = data._replace(table=next(columns).mT, features=next(columns), counts=data.counts[::stride])
            if float(xp.sum(sample.counts)) >= SAMPLED_ROWS:
                pilot = Regression(self.runner, sample, self.heavy_tails)
                while pilot.temperings and self.runner.watch.keep_going():
                    pilot.sweep(np.ones(1))
                return self.evaluate(mean, pilot.state.weights, pilot.state.dof)
        logs = xp.log(mean.residuals**2 + mean.variances + data.floor)
        nothing, curvatures = Linear(np.zeros(size), 0.0, 1.0, np.zeros(size), np.eye(size)), data.counts / LOG_VARIANCE
        weights = noise.newton(self.runner, nothing, mean.features, curvatures, curvatures * (LOG_MEAN - logs))[0]
        weights = weights._replace(root=weights.root * math.sqrt(2 / LOG_VARIANCE))
        return self.noise_step(self.evaluate(mean, weights, float(DOFS[6]) if True in self.tails else None))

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
            (low, high), blurs = data.ends.tolist()
            rooms = zip((fitted - low, high - fitted), blurs, strict=True)
            logs = [engine.fuse(noise.log_room)(room, variances + blur)[None, :] for room, blur in rooms]
            features = engine.xp.concat([features, *logs])
        gap_variances = data.gaps and data.gaps[0].variances(data.gaps[1], runner.to_device(line.slopes))
        divergence = noise.divergence_of(line, fit.slope_variances())
        return Mean(line, divergence, residuals, errors, variances, gap_variances, features.mT)

    def evaluate(self, mean: Mean, weights: Linear, dof: float | None) -> State:
        engine, xp, counts = self.engine, self.engine.xp, self.data.counts
        v, v_variances = weights.values(self.runner, mean.features), weights.variances(self.runner, mean.features)
        residuals, variances = mean.residuals, mean.variances + self.data.floor
        cost = mean.divergence + noise.divergence_of_weights(weights) + self.data.jacobian
        if mean.gap_variances is not None:
            # What a row's gaps add to x·w is one more Gaussian node, which takes its part of the residual.
            prior, precisions = (
                xp.clip(mean.gap_variances, min=1e-100),
                engine.fuse(precision_root)(v, v_variances) ** 4,
            )
            pull = precisions * residuals
            part, variance, divergences = engine.fuse(scalar.update_mean)(xp.zeros(1), prior, precisions, pull, pull)
            residuals, variances, cost = residuals - part, variances + variance, cost + float(counts @ divergences)
        heaviness = xp.full(1, 1 / dof if dof else 0.0)
        *terms, tempered = engine.fuse(row_terms)(residuals, variances, v, v_variances, heaviness)
        cost += self.count * float(scalar.cost_p(np, *(float(counts @ each) / self.count for each in (tempered, v))))
        return State(mean, weights, dof, v, v_variances, *terms, cost + self.tail_costs[dof])

    def sweep(self, active: Array) -> Array:
        before = self.state
        if self.temperings and (mean := self.mean_step(before)) is not None:
            trial = self.noise_step(self.evaluate(mean, before.weights, before.dof))
            self.state, self.has_moved = trial if trial.cost < before.cost else before, True
        if self.state is before:
            self.temperings, self.state = [], self.noise_step(before)
        return np.array([self.state.cost])

    def noise_step(self, state: State) -> State:
        """New tails, and then a damped Newton step in the noise weights. Each is kept if it lowers the cost."""
        if True in self.tails and (dof := self.best_dof(state)) != state.dof:
            level = state.weights.level + 2 * math.log(_breadth(dof) / _breadth(state.dof))
            trial = self.evaluate(state.mean, state.weights._replace(level=level), dof)
            state = trial if trial.cost < state.cost else state
        curvatures, slack = self.halves * state.factors * state.misfit, state.dof / (state.dof + 3) if state.dof else 1
        pulls = self.halves - curvatures
        target, gain = noise.newton(self.runner, state.weights, state.mean.features, curvatures, pulls, slack)
        for length in STEP_LENGTHS if gain > NO_GAIN * self.count else ():
            trial = self.evaluate(state.mean, noise.towards(state.weights, target, length), state.dof)
            if trial.cost < state.cost or gain < LEAST_GAIN:
                return trial if trial.cost < state.cost else state
        return state

    def best_dof(self, state: State) -> float | None:
        """Among `DOFS`, on a histogram. The scale moves with ν so as to keep `_breadth` times it as it is."""
        counts = histogram(self.runner, self.engine.xp.sqrt(state.misfit), self.data.counts)
        misfits, counts, breadths = (BINS[counts > 0] / _breadth(state.dof)) ** 2, counts[counts > 0], 1 + 1 / DOFS
        heavy = 0.5 * (DOFS + 1) * (np.log1p(np.outer(breadths**2 / DOFS, misfits)) @ counts) - self.count * np.log(
            breadths
        )
        costs = np.append(0.5 * misfits @ counts if False in self.tails else np.inf, heavy)
        return list(self.tail_costs)[np.argmin(costs + list(self.tail_costs.values()))]

    def mean_step(self, state: State) -> Mean | None:
        """Weight the rows by their precisions, as far as that leaves the line near the one of least squares.

        The two agree if the line is the truth. If it is not, quiet rows would pull it away from all the others.
        """
        runner, data, gaps = self.runner, self.data, state.mean.gap_variances
        spreads, expected = state.noise_variances / state.factors, state.noise_variances
        if gaps is not None:
            spreads, expected = spreads + gaps, expected + gaps
        scales = self.engine.xp.sqrt(expected)
        skew = self.skew(state.mean.residuals / scales, state.factors)
        while self.temperings:
            weights = 1 / (spreads + self.temperings[0] * self.mean_square)
            fit = ridge(runner, data.table, weights * data.counts, self.count)
            line = self.recentred(fit, weights * data.counts * scales, skew) if skew else fit.line
            if _distance(line, self.plain.line, self.plain) <= self.allowance:
                if self.has_moved and _distance(line, state.mean.line, fit) < 2 * LEAST_GAIN:
                    return None
                # Student t weights pull back as a residual grows, so the line is less firmly held than they suggest.
                stretch = 1.0 if state.dof is None else (state.dof + 3) / (state.dof + 1)
                return self.mean_of(fit, line, weights, expected, stretch)
            del self.temperings[0]
        return None

    def excess(self, line: Linear) -> float:
        """The average residual."""
        return self.plain.line.level - line.at(self.plain.line.centre)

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


def _distance(line: Linear, other: Linear, fit: Ridge) -> float:
    """The weighted sum of the squared differences between two lines, over the rows of a `fit`."""
    turn, centre = line.slopes - other.slopes, fit.line.centre
    return float(turn @ fit.sums.scatter[:-1, :-1] @ turn + fit.sums.total * (line.at(centre) - other.at(centre)) ** 2)


def _breadth(dof: float | None) -> float:
    """(ν + 1)/ν. The estimate of the scale times this is uncorrelated with that of ν."""
    return 1.0 if dof is None else 1 + 1 / dof
