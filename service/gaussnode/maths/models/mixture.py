"""Fitting a variational Gaussian mixture that finds its own number of components."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gaussnode.errors import Place, refusal
from gaussnode.maths import checks
from gaussnode.maths.arrays import all_true, any_true, outer, to_device, to_host
from gaussnode.maths.definite import Factored
from gaussnode.maths.engine import Array, Engine, Results
from gaussnode.maths.gaussian.summary import Summary, merge, summarise
from gaussnode.maths.models import kmeans
from gaussnode.maths.models.assignment import assign
from gaussnode.maths.models.components import DEFAULT_MEAN_WEIGHT, Components, Prior, diagonal_prior
from gaussnode.maths.models.loop import Schedule, converge
from gaussnode.maths.models.scaling import Scaling, grain_of, scaling_of
from gaussnode.maths.nodes.precision import GivenWishart, Wishart
from gaussnode.maths.rows import map_arrays, map_rows
from gaussnode.maths.watch import Watch

X = Place("/x")
# The least variance of a row, as a share of its column's.
POINT_VARIANCE = 1e-8
# A component with less than this share of one row never recovers; one under half a row is not returned.
DEAD, EMPTY = 1e-6, 0.5
MERGE_PERIOD, MERGE_TRIALS, TRIAL_SWEEPS = 10, 3, 2
# Among many components, each is ranked against only so many of its nearest.
MERGE_NEIGHBOURS = 16


class GivenPrior(NamedTuple):
    concentration: float
    mean: Array
    mean_weight: Array
    wishart: GivenWishart

    def standardised(self, engine: Engine, scaling: Scaling) -> Prior:
        dof, scale = self.wishart.wishart(engine)
        lower, matrix = scale.cholesky() / scaling.scale[:, None], scale.matrix() / outer(scaling.scale, scaling.scale)
        wishart = Wishart(dof, Factored(engine, lower, matrix=matrix, checked=True))
        return Prior(self.concentration, (self.mean - scaling.centre) / scaling.scale, self.mean_weight, wishart)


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


class Mixture:
    """One start of the fit."""

    def __init__(
        self, engine: Engine, data: Data, size: int, prior: Prior | None, start: Callable[[], Summary], merges: bool
    ) -> None:
        self.engine, self.data, self.size, self.prior, self.start = engine, data, size, prior, start
        self.leap_period = MERGE_PERIOD * merges
        self.state: State | None = None

    def evaluate(self, prior: Prior, summary: Summary) -> State:
        engine, data = self.engine, self.data
        alive = summary.total > DEAD * min(1.0, data.total)
        if any_true(engine, ~alive):
            summary = map_arrays(lambda values: values[alive], summary)
        components = Components(engine, prior, summary, data.point_variance)
        concentration = self.size * prior.concentration + float(engine.xp.sum(summary.total))
        offsets = components.log_weights(concentration) - components.constant_cost()
        summary, evidence = assign(engine, data.columns, data.weights, components.gaussians, offsets)
        return State(
            components, summary, float(components.divergence(self.size, concentration) - evidence) + data.jacobian
        )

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
        # At the optimum, rounding alone can raise the cost.
        self.state = after if after.cost <= state.cost else state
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
            first, second, rest = (
                self.some(state.summary, to_device(self.engine, each)) for each in (pair[:1], pair[1:], others)
            )
            parts = zip(merge(self.engine, first, second), rest, strict=True)
            trial = self.evaluate(state.components.prior, Summary(*map(self.engine.xp.concat, parts)))
            for _ in range(TRIAL_SWEEPS):
                if trial.cost >= state.cost:
                    trial = self.step(trial)
            if trial.cost < state.cost:
                return trial
        return None

    def some(self, summary: Summary, items: Array) -> Summary:
        return Summary(*(self.engine.xp.take(values, items, axis=0) for values in summary))

    def ranked_pairs(self, state: State) -> Array:
        """Pairs of components (P, 2), by the evidence gained from summing their statistics."""
        engine, summary = self.engine, state.summary
        pairs = _neighbours(to_host(engine, summary.mean))
        if not len(pairs):
            return pairs

        def evidence(of: Summary) -> Array:
            return Components(engine, state.components.prior, of, self.data.point_variance).log_evidence()

        def gain(first: Array, second: Array) -> Results:
            together = evidence(merge(engine, self.some(summary, first), self.some(summary, second)))
            return {"gain": together - engine.xp.take(apart, first) - engine.xp.take(apart, second)}

        apart = evidence(summary)
        gains = map_rows(engine, gain, engine.upload(list(pairs.T.copy())), summary.mean.shape[1] ** 2)["gain"]
        return pairs[np.argsort(-to_host(engine, gains), kind="stable")]


def _neighbours(means: Array) -> Array:
    distances = (means * means).sum(axis=1) - 2 * means @ means.T
    nearest = np.argsort(distances, axis=1)[:, : MERGE_NEIGHBOURS + 1]
    pairs = np.sort([np.arange(len(means)).repeat(nearest.shape[1]), nearest.reshape(-1)], axis=0).T
    return np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0)


def fit(
    engine: Engine,
    x: Array,
    weights: Array | None,
    size: int,
    given_prior: GivenPrior | None,
    restarts: int,
    seed: int,
    schedule: Schedule,
    watch: Watch,
) -> Results:
    xp = engine.xp
    if weights is not None and any_true(engine, weights == 0):
        x, weights = x[weights > 0], weights[weights > 0]
    if x.shape[0] == 0:
        raise refusal("degenerate_data", "There are no rows with any weight. Send some.", X.pointer)
    scaling = scaling_of(engine, x, weights, X)
    data = _standardise(engine, x, weights, scaling, blurred=given_prior is None)
    prior = given_prior and given_prior.standardised(engine, scaling)
    host_weights = None if weights is None else to_host(engine, weights)

    def start(attempt: int) -> Summary:
        random = np.random.default_rng([seed, attempt])
        rows, shares = kmeans.sample_rows(x.shape[0], host_weights, random)
        sample = xp.take(data.columns, to_device(engine, rows), axis=1)
        labels = kmeans.cluster(to_host(engine, sample), shares, min(size, len(rows)), random, watch.keep_going)
        members = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
        each = [
            summarise(
                engine,
                xp.take(sample, to_device(engine, ours), axis=1).mT[None, ...],
                to_device(engine, shares[None, ours]),
            )
            for ours in members
        ]
        return Summary(*map(xp.concat, zip(*each, strict=True)))

    starts = [
        Mixture(engine, data, size, prior, partial(start, attempt), schedule.tolerance > 0)
        for attempt in range(restarts)
    ]
    outcome = converge(starts, np.array([data.total]), schedule, watch)
    best = starts[outcome.winner[0]].state
    assert best is not None
    return _model(engine, best.components, scaling, data) | outcome.single(engine)


def _standardise(engine: Engine, x: Array, weights: Array | None, scaling: Scaling, blurred: bool) -> Data:
    xp, columns = engine.xp, scaling.apply(engine, x)
    total = float(x.shape[0] if weights is None else xp.sum(weights))
    variances = np.zeros(x.shape[1])
    if blurred:
        if all_true(engine, scaling.constant):
            raise refusal(
                "degenerate_data", "Every row is the same, so the data has no scale. Send a `prior`.", X.pointer
            )
        if total < 2:
            reason = (
                f"The weights count rows, and add up to only {total:.3g}. Scale them to add up to the number of rows."
            )
            raise refusal("degenerate_data", reason, "/weights")
        for column in range(x.shape[1]):
            rounding, spread = grain_of(engine, columns[column, :], total)
            variances[column] = max(rounding, POINT_VARIANCE * min(spread or 1.0, 1.0) ** 2)
    return Data(columns, weights, total, to_device(engine, variances), total * float(xp.sum(xp.log(scaling.scale))))


def _model(engine: Engine, components: Components, scaling: Scaling, data: Data) -> Results:
    xp, counts = engine.xp, to_host(engine, components.counts)
    order = np.argsort(-counts, kind="stable")
    kept = to_device(engine, order[counts[order] >= min(EMPTY, counts.max())])
    mean, covariance = components.gaussians.take(kept)
    concentration = xp.take(components.concentration, kept)
    matrix = covariance.matrix() * outer(scaling.scale, scaling.scale)
    reason = "A component is singular to rounding in column {coordinate}. Drop a column that the others determine."
    checks.factorised(engine, matrix, X, "degenerate_data", reason, checks.RESULT_MARGIN)
    return {
        "model/weights": concentration / xp.sum(concentration),
        "model/gaussians/mean": scaling.centre + scaling.scale * mean,
        "model/gaussians/covariance": matrix,
        "model/posterior/concentration": concentration,
        "model/posterior/mean_weight": xp.take(components.mean_weight, kept),
        "model/posterior/dof": xp.take(components.wishart.dof, kept),
        "model/point_variance": data.point_variance * scaling.scale**2,
    }
