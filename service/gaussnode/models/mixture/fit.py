"""Fitting a variational Gaussian mixture that finds its own number of components."""

import math
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.status import require
from gaussnode.beliefs.covariance import checks
from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.summary import Summary
from gaussnode.engines.linear import symmetrised
from gaussnode.engines.protocol import Array, Engine
from gaussnode.errors import refusal
from gaussnode.models.host import host_of
from gaussnode.models.loop import Fit, Schedule, converge, keeps_exact_step
from gaussnode.models.mixture.assignment import Assignment
from gaussnode.models.mixture.background import WIDTH, Background, Share
from gaussnode.models.mixture.components import Components, only
from gaussnode.models.mixture.data import Data, X, standardised
from gaussnode.models.mixture.few_rows import are_few, assign_few
from gaussnode.models.mixture.incomplete import assign_all
from gaussnode.models.mixture.moves import Moves
from gaussnode.models.mixture.prior import Prior, learned
from gaussnode.models.mixture.start import MOST_STRAYS, first_summary

# A component with less than this share of one row never recovers; one under half a row is not returned.
DEAD, EMPTY = 1e-6, 0.5
# A starting group of up to MOST_STRAYS rows, and under this share of the usual group, is strays.
STRAY_SHARE = 0.25
LEAP_PERIOD, MOVES_TRIED, TRIAL_SWEEPS = 10, 3, 3
# A move must beat what so many more sweeps would gain without it, or it wins only because the fit has not settled.
HEAD_START = 8


class Problem(NamedTuple):
    """What every start shares. With no `prior`, one is learned, and the rows have the log-densities `background`."""

    data: Data
    size: int
    prior: Prior | None
    background: Array
    merges: bool


class State(NamedTuple):
    """The `cost` of these beliefs with the best responsibilities, which give the `summary` and `outlier`."""

    components: Components
    share: Share | None
    summary: Summary
    outlier: Array
    cost: float


class Mixture(Fit):
    """One start of the fit. Sweeps keep the prior and the components as they are, and leaps change them."""

    leap_period = LEAP_PERIOD

    def __init__(self, runner: Runner, problem: Problem, random: np.random.Generator) -> None:
        self.runner, self.engine, self.problem, self.random = runner, runner.device, problem, random
        self.data, self.host = problem.data, host_of(runner.device)
        self.state: State | None = None

    def share(self, summary: Summary) -> Share | None:
        """The background has whatever weight the components have not claimed."""
        claimed = sum(summary.total.tolist())
        return None if self.problem.prior else Share(max(self.data.total - claimed, 0.0), claimed)

    def evaluate(self, prior: Prior, summary: Summary) -> State:
        data, problem = self.data, self.problem
        components = Components(self.host, prior, summary, data.point_variance)
        whitening, offsets, divergence = components.costs(max(problem.size, len(summary.total)) * prior.concentration)
        share = self.share(summary)
        of_strays, of_others, of_share = share.costs() if share else (-math.inf, 0.0, 0.0)
        background = problem.background + (of_strays - of_others)
        summary, evidence, outlier = self.assigned(components, whitening, offsets, background)
        cost = divergence + of_share - float(evidence) - data.total * of_others + data.jacobian
        summary = only(summary, summary.total > DEAD * min(1.0, data.total))
        return State(components, share, summary, outlier, cost if len(summary.total) else math.nan)

    def assigned(self, components: Components, whitening: Array, offsets: Array, background: Array) -> Assignment:
        """The pass over the rows, with its summary on the host."""
        engine, data = self.engine, self.data
        if engine is self.host and not data.groups and are_few(data.columns, len(offsets)):
            return assign_few(data.columns, data.weights, components.mean, whitening, offsets, background)
        mean, covariance, root, offsets = engine.upload(
            [components.mean, components.covariance, components.root, offsets]
        )
        found = assign_all(self.runner, data, Gaussian(mean, Dense(engine, covariance, root)), offsets, background)
        return found._replace(summary=Summary(*map(np.ascontiguousarray, engine.download(found.summary))))

    def step(self, state: State) -> State:
        return self.evaluate(state.components.prior, state.summary)

    def relearned(self, summary: Summary, last: Prior | None) -> Prior:
        return self.problem.prior or learned(summary, self.data.point_variance, last)

    def moves(self, prior: Prior, summary: Summary) -> Moves:
        return Moves(self.runner, prior, summary, self.data.point_variance, self.share(summary))

    def first_state(self) -> State:
        """If it may merge, it starts with spare components, so that strays and a poor start cost no cluster its own."""
        problem = self.problem
        summary = first_summary(self.runner, self.data, problem.size, problem.merges, not problem.prior, self.random)
        if not problem.prior:
            most = min(MOST_STRAYS, STRAY_SHARE * self.data.total / summary.total.shape[0])
            summary = only(summary, summary.total > most)
        prior = self.relearned(summary, None)
        if not problem.prior:
            # A group of wild rows along one line has no covariance.
            components = Components(self.host, prior, summary, self.data.point_variance)
            precisions = np.square(self.host.invert_lower(components.root)).sum(axis=1)
            sound = (components.covariance.diagonal(0, 1, 2) * precisions).max(axis=1) < 1e13
            summary = only(summary, sound) if sound.any() else summary
        state = self.evaluate(prior, summary)
        if math.isfinite(state.cost) and summary.total.shape[0] > problem.size:
            state = self.without_spares(state)
        if not math.isfinite(state.cost):
            reason = "Some rows lie so far out along one line that no covariance holds them with the rest. Remove them."
            raise refusal("degenerate_data", reason, X.pointer)
        return state

    def without_spares(self, state: State) -> State:
        for _ in range(TRIAL_SWEEPS):
            if self.runner.watch.keep_going() and (after := self.step(state)).cost < state.cost:
                state = after
        summary, prior = state.summary, self.relearned(state.summary, state.components.prior)
        while summary.total.shape[0] > self.problem.size:
            self.runner.watch.checkpoint()
            ranked = (moves := self.moves(prior, summary)).ranked(untried=True)
            summary = moves.after(next(moves.allowed(ranked), ranked[0]))
        return self.evaluate(self.relearned(summary, prior), summary)

    def sweep(self, active: Array) -> Array:
        if self.state is None:
            self.state = self.first_state()
        elif keeps_exact_step(self.state.cost, (after := self.step(self.state)).cost, self.data.total):
            self.state = after
        return np.array([self.state.cost])

    def leap(self, active: Array, keep_going: Callable[[], bool]) -> Array:
        """Learn the prior again. Then drop components while the cost falls: sweeps leave one cluster among several."""
        state = self.state
        assert state is not None
        if not self.problem.prior:
            trial = self.evaluate(self.relearned(state.summary, state.components.prior), state.summary)
            state = trial if trial.cost < state.cost else state
        while self.problem.merges and (smaller := self.with_one_fewer(state, keep_going)):
            state = smaller
        self.state = state
        return np.array([state.cost])

    def with_one_fewer(self, state: State, keep_going: Callable[[], bool]) -> State | None:
        moves = self.moves(state.components.prior, state.summary)
        target = state.cost - HEAD_START * max(state.cost - self.step(state).cost, 0.0)
        for move in islice(moves.allowed(moves.ranked()), MOVES_TRIED):
            if not keep_going():
                break
            trial = self.evaluate(state.components.prior, moves.after(move))
            for sweep in range(TRIAL_SWEEPS):
                if not trial.cost >= target:
                    break
                before, prior = trial.cost, trial.components.prior
                trial = self.evaluate(prior if sweep else self.relearned(trial.summary, prior), trial.summary)
                # The gains shrink from sweep to sweep, so a trial that is so far behind will not catch up.
                if trial.cost - target > (TRIAL_SWEEPS - sweep) * (before - trial.cost):
                    break
            if trial.cost < target:
                return trial
        return None


def fit(
    runner: Runner,
    x: Array,
    weights: Array | None,
    size: int,
    given_prior: Prior | None,
    merge: bool,
    restarts: int,
    seed: int,
    schedule: Schedule,
) -> Results:
    engine, xp = runner.device, runner.device.xp
    data = standardised(runner, x, weights, given_prior is not None)
    background = Background(xp.ones(()), xp.zeros(1), xp.full(x.shape[1], WIDTH))

    def of_block(rows: Array) -> Results:
        return {"logs": background.log_density(engine, rows, bool(data.groups))}

    logs = runner.map(of_block, [data.columns.mT], x.shape[1])["logs"]
    prior = given_prior and _standardised_prior(host_of(engine), given_prior, data)
    problem = Problem(data, size, prior, logs, merge and schedule.tolerance > 0)
    starts = [Mixture(runner, problem, np.random.default_rng([seed, attempt])) for attempt in range(restarts)]
    outcome = converge(starts, np.array([data.total]), schedule, runner.watch)
    best = starts[outcome.winner[0]].state
    assert best is not None
    outlier = xp.zeros(x.shape[0], dtype=xp.bool)
    outlier[data.kept] = best.outlier
    return _model(runner, best, data) | {"outlier": outlier | data.filled} | outcome.single(engine)


def _standardised_prior(host: Engine, prior: Prior, data: Data) -> Prior:
    """It is factorised again as the posteriors will be, so that a very sure one has no KL from its own rounding."""
    inverse_scale = prior.inverse_scale / (data.scale[:, None] * data.scale)
    root = host.cholesky(inverse_scale[None] / prior.dof)[0].copy()
    return prior._replace(mean=(prior.mean - data.centre) / data.scale, inverse_scale=inverse_scale, root=root)


def _model(runner: Runner, state: State, data: Data) -> Results:
    engine, components, prior = runner.device, state.components, state.components.prior
    order = np.argsort(-components.counts, kind="stable")
    kept = order[components.counts[order] >= min(EMPTY, components.counts[order[0]])]
    counts = components.counts[kept]
    concentration = prior.concentration + counts
    covariance = components.covariance[kept] * (data.scale[:, None] * data.scale)
    model = {
        "model/weights": concentration / concentration.sum(),
        "model/gaussians/mean": data.centre + data.scale * components.mean[kept],
        "model/gaussians/covariance": symmetrised(covariance),
        "model/posterior/concentration": concentration,
        "model/posterior/mean_weight": prior.mean_weight + counts,
        "model/posterior/dof": np.minimum(prior.dof + counts, prior.most_dof),
        "model/point_variance": data.point_variance * data.scale**2,
    }
    if state.share:
        background = Background(np.array(state.share.mean()), data.centre, WIDTH * data.scale)
        model |= {f"model/background/{name}": value for name, value in background._asdict().items()}
    model = dict(zip(model, engine.upload([*model.values()]), strict=True))
    reason = "A component is singular to rounding in column {coordinate}. Drop a column that the others determine."
    matrix = model["model/gaussians/covariance"]
    require(engine, checks.factorised(engine, matrix, "degenerate_data", reason, checks.RESULT_MARGIN)[1], X)
    return model
