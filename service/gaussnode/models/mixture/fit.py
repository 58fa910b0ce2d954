"""Fitting a variational Gaussian mixture that finds its own number of components."""

import math
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.items import map_leaves, take_items
from gaussnode.batching.status import require
from gaussnode.beliefs.covariance import checks
from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.precision import Wishart
from gaussnode.beliefs.summary import Summary
from gaussnode.engines.arrays import any_true
from gaussnode.engines.linear import outer
from gaussnode.engines.protocol import Array
from gaussnode.errors import refusal
from gaussnode.models.loop import Fit, Schedule, converge, keeps_exact_step
from gaussnode.models.mixture.background import WIDTH, Background, Share
from gaussnode.models.mixture.components import Components
from gaussnode.models.mixture.data import Data, X, standardised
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
        self.data = problem.data
        self.state: State | None = None

    def share(self, claimed: float) -> Share | None:
        """The background has whatever weight the components have not `claimed`."""
        return None if self.problem.prior else Share(max(self.data.total - claimed, 0.0), claimed)

    def evaluate(self, prior: Prior, summary: Summary) -> State:
        engine, data, problem = self.engine, self.data, self.problem
        components = Components(engine, prior, summary, data.point_variance)
        share = self.share(claimed := float(engine.xp.sum(summary.total)))
        of_strays, of_others = share.logs() if share else (-math.inf, 0.0)
        size = max(problem.size, summary.total.shape[0])
        concentration = size * prior.concentration + claimed
        offsets = components.log_weights(concentration) - components.cost_at_mean(self.runner) + float(of_others)
        background = problem.background + float(of_strays)
        summary, evidence, outlier = assign_all(self.runner, data, components.gaussians, offsets, background)
        cost = float(components.divergence(size, concentration) - evidence) + data.jacobian
        cost += share.divergence() if share else 0.0
        if any_true(engine, dead := ~(summary.total > DEAD * min(1.0, data.total))):
            summary = map_leaves(lambda values: values[~dead], summary)
        return State(components, share, summary, outlier, cost if summary.total.shape[0] else math.nan)

    def step(self, state: State) -> State:
        return self.evaluate(state.components.prior, state.summary)

    def relearned(self, summary: Summary, last: Prior | None) -> Prior:
        return self.problem.prior or learned(self.engine, summary, self.data.point_variance, last)

    def moves(self, prior: Prior, summary: Summary) -> Moves:
        share = self.share(float(self.engine.xp.sum(summary.total)))
        return Moves(self.runner, prior, summary, self.data.point_variance, share)

    def first_state(self) -> State:
        """If it may merge, it starts with spare components, so that strays and a poor start cost no cluster its own."""
        problem = self.problem
        summary = first_summary(self.runner, self.data, problem.size, problem.merges, not problem.prior, self.random)
        if not problem.prior:
            most = min(MOST_STRAYS, STRAY_SHARE * self.data.total / summary.total.shape[0])
            kept = summary.total > most
            summary = map_leaves(lambda values: values[kept], summary)
        prior = self.relearned(summary, None)
        if not problem.prior:
            # A group of wild rows along one line has no covariance.
            scale = Components(self.engine, prior, summary, self.data.point_variance).wishart.inverse_scale
            if any_true(self.engine, sound := scale.largest_inflation() < 1e13):
                summary = map_leaves(lambda values: values[sound], summary)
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
                if trial.cost >= target:
                    prior = trial.components.prior
                    trial = self.evaluate(prior if sweep else self.relearned(trial.summary, prior), trial.summary)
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
    prior = given_prior and _standardised_prior(given_prior, data)
    problem = Problem(data, size, prior, logs, merge and schedule.tolerance > 0)
    starts = [Mixture(runner, problem, np.random.default_rng([seed, attempt])) for attempt in range(restarts)]
    outcome = converge(starts, np.array([data.total]), schedule, runner.watch)
    best = starts[outcome.winner[0]].state
    assert best is not None
    outlier = xp.zeros(x.shape[0], dtype=xp.bool)
    outlier[data.kept] = best.outlier
    return _model(runner, best, data) | {"outlier": outlier | data.filled} | outcome.single(engine)


def _standardised_prior(prior: Prior, data: Data) -> Prior:
    dof, scale = prior.wishart
    lower, matrix = scale.cholesky() / data.scale[:, None], scale.matrix() / outer(data.scale, data.scale)
    wishart = Wishart(dof, Dense(scale.engine, matrix, lower))
    return prior._replace(mean=(prior.mean - data.centre) / data.scale, wishart=wishart)


def _model(runner: Runner, state: State, data: Data) -> Results:
    engine, xp, components = runner.device, runner.device.xp, state.components
    counts = runner.to_host(components.counts)
    order = np.argsort(-counts, kind="stable")
    kept = runner.to_device(order[counts[order] >= min(EMPTY, counts.max())])
    mean, covariance = take_items(engine, components.gaussians, kept)
    concentration = xp.take(components.concentration, kept)
    matrix = covariance.matrix() * outer(data.scale, data.scale)
    reason = "A component is singular to rounding in column {coordinate}. Drop a column that the others determine."
    require(engine, checks.factorised(engine, matrix, "degenerate_data", reason, checks.RESULT_MARGIN)[1], X)
    model = {
        "model/weights": concentration / xp.sum(concentration),
        "model/gaussians/mean": data.centre + data.scale * mean,
        "model/gaussians/covariance": matrix,
        "model/posterior/concentration": concentration,
        "model/posterior/mean_weight": xp.take(components.mean_weight, kept),
        "model/posterior/dof": xp.minimum(xp.take(components.wishart.dof, kept), components.prior.most_dof),
        "model/point_variance": data.point_variance * data.scale**2,
    }
    if state.share:
        background = Background(xp.full((), state.share.mean()), data.centre, WIDTH * data.scale)
        model |= {f"model/background/{name}": value for name, value in background._asdict().items()}
    return model
