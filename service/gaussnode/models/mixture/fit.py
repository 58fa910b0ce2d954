"""Fitting a variational Gaussian mixture that finds its own number of components."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.items import map_leaves, take_items
from gaussnode.batching.status import require
from gaussnode.beliefs.covariance import checks
from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.precision import Wishart
from gaussnode.beliefs.summary import Summary, merge
from gaussnode.engines.arrays import all_true, any_true
from gaussnode.engines.linear import outer
from gaussnode.engines.protocol import Array
from gaussnode.errors import Place, refusal
from gaussnode.models.gaussian.estimate import summarise
from gaussnode.models.loop import Fit, Schedule, converge, keeps_exact_step
from gaussnode.models.mixture import kmeans
from gaussnode.models.mixture.assignment import assign
from gaussnode.models.mixture.components import DEFAULT_MEAN_WEIGHT, Components, Prior, diagonal_prior
from gaussnode.models.scaling import Scaling, grain_of, scaling_of

X = Place("/x")
# The least variance of a row, as a share of its column's.
POINT_VARIANCE = 1e-8
# A component with less than this share of one row never recovers; one under half a row is not returned.
DEAD, EMPTY = 1e-6, 0.5
MERGE_PERIOD, MERGE_TRIALS, TRIAL_SWEEPS = 10, 3, 2
# Among many components, each is ranked against only so many of its nearest.
MERGE_NEIGHBOURS = 16


def _standardised_prior(prior: Prior, scaling: Scaling) -> Prior:
    dof, scale = prior.wishart
    lower, matrix = scale.cholesky() / scaling.scale[:, None], scale.matrix() / outer(scaling.scale, scaling.scale)
    wishart = Wishart(dof, Dense(scale.engine, matrix, lower))
    return prior._replace(mean=(prior.mean - scaling.centre) / scaling.scale, wishart=wishart)


class Data(NamedTuple):
    """Standardised rows as `columns` (D, N). `jacobian` is what that took off the cost."""

    columns: Array
    weights: Array | None
    total: float
    point_variance: Array
    jacobian: float


class State(NamedTuple):
    """The `cost` of these components with the best responsibilities, which give the `summary`."""

    components: Components
    summary: Summary
    cost: float


class Mixture(Fit):
    """One start of the fit."""

    def __init__(
        self, runner: Runner, data: Data, size: int, prior: Prior | None, start: Callable[[], Summary], merges: bool
    ) -> None:
        self.runner, self.engine, self.data = runner, runner.device, data
        self.size, self.prior, self.start = size, prior, start
        self.leap_period = MERGE_PERIOD * merges
        self.state: State | None = None

    def evaluate(self, prior: Prior, summary: Summary) -> State:
        engine, data = self.engine, self.data
        alive = summary.total > DEAD * min(1.0, data.total)
        if any_true(engine, ~alive):
            summary = map_leaves(lambda values: values[alive], summary)
        components = Components(engine, prior, summary, data.point_variance)
        concentration = self.size * prior.concentration + float(engine.xp.sum(summary.total))
        offsets = components.log_weights(concentration) - components.cost_at_mean(self.runner)
        summary, evidence = assign(self.runner, data.columns, data.weights, components.gaussians, offsets)
        cost = float(components.divergence(self.size, concentration) - evidence) + data.jacobian
        return State(components, summary, cost)

    def step(self, state: State) -> State:
        return self.evaluate(self.prior or state.components.learned_prior(), state.summary)

    def first_state(self) -> State:
        xp, summary, dimension = self.engine.xp, self.start(), self.data.columns.shape[0]
        mean_weight = xp.full(1, DEFAULT_MEAN_WEIGHT)
        width = xp.full((1, dimension), summary.total.shape[0] ** (-2 / dimension))
        state = self.evaluate(self.prior or diagonal_prior(self.engine, mean_weight, width), summary)
        if not math.isfinite(state.cost):
            reason = "Some rows lie so far out along one line that no covariance holds them with the rest. Remove them."
            raise refusal("degenerate_data", reason, X.pointer)
        return state

    def sweep(self, active: Array) -> Array:
        state = self.state or self.first_state()
        after = self.step(state)
        self.state = after if keeps_exact_step(state.cost, after.cost, self.data.total) else state
        return np.array([self.state.cost])

    def leap(self, active: Array, keep_going: Callable[[], bool]) -> Array:
        """Merge components while that lowers the cost: sweeps alone leave one cluster split among several."""
        assert self.state is not None
        while merged := self.best_merge(self.state, keep_going):
            self.state = merged
        return np.array([self.state.cost])

    def best_merge(self, state: State, keep_going: Callable[[], bool]) -> State | None:
        for pair in self.ranked_pairs(state)[:MERGE_TRIALS]:
            if not keep_going():
                break
            others = np.delete(np.arange(state.summary.total.shape[0]), pair)
            groups = self.engine.upload([pair[:1], pair[1:], others])
            first, second, rest = (take_items(self.engine, state.summary, each) for each in groups)
            parts = zip(merge(self.engine, first, second), rest, strict=True)
            trial = self.evaluate(state.components.prior, Summary(*map(self.engine.xp.concat, parts)))
            for _ in range(TRIAL_SWEEPS):
                if trial.cost >= state.cost:
                    trial = self.step(trial)
            if trial.cost < state.cost:
                return trial
        return None

    def ranked_pairs(self, state: State) -> Array:
        """Pairs of components (P, 2), by the evidence gained from summing their statistics."""
        engine, summary = self.engine, state.summary
        pairs = _neighbours(self.runner.to_host(summary.mean))
        if not len(pairs):
            return pairs

        def evidence(of: Summary) -> Array:
            return Components(engine, state.components.prior, of, self.data.point_variance).log_evidence()

        def gain(first: Array, second: Array) -> Results:
            together = evidence(merge(engine, take_items(engine, summary, first), take_items(engine, summary, second)))
            return {"gain": together - engine.xp.take(apart, first) - engine.xp.take(apart, second)}

        apart = evidence(summary)
        gains = self.runner.map(gain, engine.upload(list(pairs.T.copy())), summary.mean.shape[1] ** 2)["gain"]
        return pairs[np.argsort(-self.runner.to_host(gains), kind="stable")]


def _neighbours(means: Array) -> Array:
    distances = (means * means).sum(axis=1) - 2 * means @ means.T
    nearest = np.argsort(distances, axis=1)[:, : MERGE_NEIGHBOURS + 1]
    pairs = np.sort([np.arange(len(means)).repeat(nearest.shape[1]), nearest.reshape(-1)], axis=0).T
    return np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0)


def fit(
    runner: Runner,
    x: Array,
    weights: Array | None,
    size: int,
    given_prior: Prior | None,
    restarts: int,
    seed: int,
    schedule: Schedule,
) -> Results:
    engine, xp, watch = runner.device, runner.device.xp, runner.watch
    if weights is not None and any_true(engine, weights == 0):
        x, weights = x[weights > 0], weights[weights > 0]
    if x.shape[0] == 0:
        raise refusal("degenerate_data", "There are no rows with any weight. Send some.", X.pointer)
    scaling = scaling_of(runner, x, weights, X)
    data = _standardise(runner, x, weights, scaling, adds_point_variance=given_prior is None)
    prior = given_prior and _standardised_prior(given_prior, scaling)
    host_weights = None if weights is None else runner.to_host(weights)

    def start(attempt: int) -> Summary:
        random = np.random.default_rng([seed, attempt])
        rows, shares = kmeans.sample_rows(x.shape[0], host_weights, random)
        sample = xp.take(data.columns, runner.to_device(rows), axis=1)
        labels = kmeans.cluster(runner.to_host(sample), shares, min(size, len(rows)), random, watch.keep_going)
        members = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
        clusters = (engine.upload([ours, shares[None, ours]]) for ours in members)
        each = [summarise(runner, xp.take(sample, ours, axis=1).mT[None, ...], worth) for ours, worth in clusters]
        return Summary(*map(xp.concat, zip(*each, strict=True)))

    merges = schedule.tolerance > 0
    starts = [Mixture(runner, data, size, prior, partial(start, attempt), merges) for attempt in range(restarts)]
    outcome = converge(starts, np.array([data.total]), schedule, watch)
    best = starts[outcome.winner[0]].state
    assert best is not None
    return _model(runner, best.components, scaling, data) | outcome.single(engine)


def _standardise(runner: Runner, x: Array, weights: Array | None, scaling: Scaling, adds_point_variance: bool) -> Data:
    engine, xp, columns = runner.device, runner.device.xp, scaling.apply(runner, x)
    total = float(x.shape[0] if weights is None else xp.sum(weights))
    variances = np.zeros(x.shape[1])
    if adds_point_variance:
        if all_true(engine, scaling.constant):
            reason = "Every row is the same, so the data has no scale. Send a `prior`."
            raise refusal("degenerate_data", reason, X.pointer)
        if total < 2:
            reason = (
                f"The weights count rows, and add up to only {total:.3g}. Scale them to add up to the number of rows."
            )
            raise refusal("degenerate_data", reason, "/weights")
        for column in range(x.shape[1]):
            rounding, spread = grain_of(engine, columns[column, :], total)
            variances[column] = max(rounding, POINT_VARIANCE * min(spread or 1.0, 1.0) ** 2)
    return Data(columns, weights, total, runner.to_device(variances), total * float(xp.sum(xp.log(scaling.scale))))


def _model(runner: Runner, components: Components, scaling: Scaling, data: Data) -> Results:
    engine, xp, counts = runner.device, runner.device.xp, runner.to_host(components.counts)
    order = np.argsort(-counts, kind="stable")
    kept = runner.to_device(order[counts[order] >= min(EMPTY, counts.max())])
    mean, covariance = take_items(engine, components.gaussians, kept)
    concentration = xp.take(components.concentration, kept)
    matrix = covariance.matrix() * outer(scaling.scale, scaling.scale)
    reason = "A component is singular to rounding in column {coordinate}. Drop a column that the others determine."
    require(engine, checks.factorised(engine, matrix, "degenerate_data", reason, checks.RESULT_MARGIN)[1], X)
    return {
        "model/weights": concentration / xp.sum(concentration),
        "model/gaussians/mean": scaling.centre + scaling.scale * mean,
        "model/gaussians/covariance": matrix,
        "model/posterior/concentration": concentration,
        "model/posterior/mean_weight": xp.take(components.mean_weight, kept),
        "model/posterior/dof": xp.take(components.wishart.dof, kept),
        "model/point_variance": data.point_variance * scaling.scale**2,
    }
