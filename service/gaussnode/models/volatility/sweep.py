"""The cost and the updates of the volatility model, for a batch of series at once.

yₜ ~ N(m, exp(−uₜ)), where u is a stationary AR(1) chain about a level, with persistence φ and
innovation precision τ. The belief about u is one Gaussian over the whole path: factorised over time,
it would fit the same innovation sd whatever the truth.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import special

from gaussnode.batching.items import arrays_in, map_leaves
from gaussnode.beliefs.scalar import LOG_2PI, divergence
from gaussnode.engines.protocol import Array, Engine
from gaussnode.models import student
from gaussnode.models.loop import HALVINGS, LEAP_LENGTHS, ROUNDING, keeps_exact_step
from gaussnode.models.volatility import outliers
from gaussnode.models.volatility.chain import Chain, stationary, whittle_information
from gaussnode.models.volatility.series import Series
from gaussnode.models.volatility.tails import Tails
from gaussnode.nodes import scalar

MEAN_VARIANCE = LEVEL_VARIANCE = 100.0
LOG_TAU_VARIANCE = 25.0
# (1 + φ)/2 has this Beta prior, as in Kim, Shephard and Chib (1998).
PERSISTENCE_PRIOR = (20.0, 1.5)
LEAST_PERSISTENCE, MOST_PERSISTENCE = 1e-3, 1 - 1e-6
FIRST_PERSISTENCE, FIRST_LOG_TAU = 0.9, 3.0
# The mean and variance of the log of a squared standard normal.
LOG_SQUARE_MEAN, LOG_SQUARE_VARIANCE = -1.27, math.pi**2 / 2
SCORING_LENGTHS, LONGEST_STEP, LEAST_INFORMATION = [1.0, 0.3], 1.0, 0.1

Tree = TypeVar("Tree", bound=tuple[Any, ...])


class Beliefs(NamedTuple):
    """`path` is ⟨u⟩ (B, T), with the precision `chain`. The others are (B)."""

    path: Array
    chain: Chain
    mean: Array
    mean_variance: Array
    level: Array
    persistence: Array
    log_tau: Array
    log_tau_variance: Array
    dof: Array | None
    outlier_share: Array | None

    @property
    def tau(self) -> Array:
        return np.exp(self.log_tau + 0.5 * self.log_tau_variance)


class Spread(NamedTuple):
    """What the chain gives: Var u and ⟨exp u⟩^¼ (B, T), Σ Cov(uₜ, uₜ₊₁) and ln|Q|/2 (B)."""

    variance: Array
    root: Array
    covariance: Array
    half_log_det: Array


class State(NamedTuple):
    beliefs: Beliefs
    spread: Spread
    misfit: Array
    inlier: Array
    """The chance that each value is seen and is no outlier."""
    cost: Array


def rows_of(tree: Tree, rows: Array) -> Tree:
    """These rows, ascending, of every array."""
    return tree if len(rows) == len(arrays_in(tree)[0]) else map_leaves(lambda values: values[rows], tree)


def with_rows(tree: Tree, rows: Array, parts: Tree) -> Tree:
    if len(rows) == len(arrays_in(tree)[0]):
        return parts
    if len(rows):
        tree = map_leaves(np.copy, tree)
        for values, part in zip(arrays_in(tree), arrays_in(parts), strict=True):
            values[rows] = part
    return tree


def start(engine: Engine, series: Series, heavy: bool) -> State:
    """The path starts as the linear smoother of −ln y², which copes with any range of levels."""
    count, steps = series.y.shape
    ones = np.ones(count)
    squares = series.y**2 + series.rounding_variance[:, None]
    noisy = (LOG_SQUARE_MEAN - np.log(squares)) * series.seen
    level = noisy.sum(axis=1) / series.observations
    prior = stationary(math.exp(FIRST_LOG_TAU) * ones, FIRST_PERSISTENCE * ones, steps)
    smoother = Chain(prior.coupling, prior.anchor + series.seen / LOG_SQUARE_VARIANCE)
    path = level[:, None] + smoother.solve((noisy - level[:, None]) * series.seen / LOG_SQUARE_VARIANCE)
    chain = Chain(prior.coupling, prior.anchor + 0.5 * series.seen)
    mean_variance = np.exp(-level) / series.observations
    tails = (student.FIRST_DOF * ones, outliers.FIRST_SHARE * ones) if heavy else (None, None)
    dynamics = (FIRST_PERSISTENCE * ones, FIRST_LOG_TAU * ones, ones / steps)
    beliefs = Beliefs(path, chain, 0 * ones, mean_variance, level, *dynamics, *tails)
    return evaluate(engine, series, beliefs)


def evaluate(engine: Engine, series: Series, beliefs: Beliefs, spread: Spread | None = None) -> State:
    if spread is None:
        variance, covariance, half_log_det = beliefs.chain.moments()
        spread = Spread(variance, engine.fuse(scalar.precision_root)(beliefs.path, variance), covariance, half_log_det)
    misfit, count, steps = _misfit(series, beliefs, spread), series.observations, series.y.shape[1]
    tails = Tails(engine, misfit, spread.variance, beliefs.dof)
    costs, inlier = scalar.cost_p(np, tails.tempered(), beliefs.path), series.seen
    data = count * np.log(series.scale) + student.prior_cost(beliefs.dof)
    if beliefs.outlier_share is not None:
        costs, inlier = outliers.mixed(costs, series.y, beliefs.outlier_share)
        inlier *= series.seen
        data += outliers.prior_cost(beliefs.outlier_share)
    data += np.vecdot(costs, series.seen)
    innovations = _innovations(_lag_sums(beliefs, spread), beliefs.persistence)
    chain = steps * scalar.cost_p(np, beliefs.tau * innovations / steps, beliefs.log_tau)
    own = spread.half_log_det - 0.5 * steps * (LOG_2PI + 1)
    parents = (
        divergence(np, beliefs.mean, beliefs.mean_variance, np.full(1, MEAN_VARIANCE))
        + divergence(np, beliefs.log_tau, beliefs.log_tau_variance, np.full(1, LOG_TAU_VARIANCE))
        + scalar.cost_p(np, beliefs.level**2 / LEVEL_VARIANCE, -np.log(np.full(1, LEVEL_VARIANCE)))
        + _persistence_cost(beliefs.persistence)
    )
    return State(beliefs, spread, misfit, inlier, data + chain + own + parents)


def _misfit(series: Series, beliefs: Beliefs, spread: Spread) -> Array:
    variance = (beliefs.mean_variance + series.rounding_variance)[:, None]
    return scalar.misfit(np, spread.root * series.seen, series.y - beliefs.mean[:, None], variance)


def _lag_sums(beliefs: Beliefs, spread: Spread) -> tuple[Array, Array, Array]:
    """With d = u − level: Σ⟨d²⟩, Σ⟨dₜdₜ₊₁⟩, and the first less its two ends."""
    d = beliefs.path - beliefs.level[:, None]
    squares = np.vecdot(d, d) + spread.variance.sum(axis=1)
    ends = (d[:, [0, -1]] ** 2 + spread.variance[:, [0, -1]]).sum(axis=1)
    return squares, np.vecdot(d[:, 1:], d[:, :-1]) + spread.covariance, squares - ends


def _innovations(sums: tuple[Array, Array, Array], persistence: Array) -> Array:
    squares, products, inner = sums
    result: Array = squares - persistence * (2 * products - persistence * inner)
    return result


def _persistence_cost(persistence: Array) -> Array:
    """−ln(1 − φ²)/2 from the chain's determinant, less the log of φ's prior density."""
    a, b = PERSISTENCE_PRIOR
    constant = special.betaln(a, b) + (a + b - 1) * math.log(2)
    result: Array = constant - (a - 0.5) * np.log1p(persistence) - (b - 0.5) * np.log1p(-persistence)
    return result


def _persistence_slope(sums: tuple[Array, Array, Array], tau: Array, phi: Array) -> Array:
    (_, products, inner), (a, b) = sums, PERSISTENCE_PRIOR
    result: Array = tau * (phi * inner - products) - (a - 0.5) / (1 + phi) + (b - 0.5) / (1 - phi)
    return result


def _best_persistence(sums: tuple[Array, Array, Array], tau: Array) -> Array:
    """The cost is convex in φ, so Newton steps inside a bracket find its minimum."""
    (_, products, inner), (a, b) = sums, PERSISTENCE_PRIOR
    low, high = np.full(len(tau), LEAST_PERSISTENCE), np.full(len(tau), MOST_PERSISTENCE)
    phi = np.clip(products / inner, 0.5, 0.999)
    for _ in range(40):
        slope = _persistence_slope(sums, tau, phi)
        low, high = np.where(slope < 0, phi, low), np.where(slope < 0, high, phi)
        step = -slope / (tau * inner + (a - 0.5) / (1 + phi) ** 2 + (b - 0.5) / (1 - phi) ** 2)
        phi = np.where((phi + step >= low) & (phi + step <= high), phi + step, 0.5 * (low + high))
        if not (np.minimum(np.abs(step), high - low) > 1e-9 * (1 - phi)).any():
            break
    return phi


def _search(
    engine: Engine,
    series: Series,
    state: State,
    lengths: list[float],
    propose: Callable[[float, Array], Beliefs],
    while_falling: bool,
) -> State:
    """Try each length on the series still searching: until the cost falls, or while it does."""
    rows = np.arange(len(state.cost))
    for length in lengths:
        beliefs = propose(length, rows)
        sound = np.flatnonzero(beliefs.chain.is_sound())
        rise = np.full(len(rows), np.inf)
        if len(sound):
            trial = evaluate(engine, rows_of(series, rows[sound]), rows_of(beliefs, sound))
            rise[sound] = trial.cost - state.cost[rows[sound]]
            lower = np.flatnonzero(rise[sound] <= 0)
            state = with_rows(state, rows[sound][lower], rows_of(trial, lower))
        rows = rows[rise < 0 if while_falling else ~(rise <= ROUNDING * series.y.shape[1])]
        if not len(rows):
            break
    return state


def sweep(engine: Engine, series: Series, state: State) -> State:
    state = _update_path(engine, series, state)
    state = _update_dynamics(engine, series, state)
    after = evaluate(engine, series, _update_parents(engine, series, state), state.spread)
    lower = np.flatnonzero(keeps_exact_step(state.cost, after.cost, series.observations))
    return with_rows(state, lower, rows_of(after, lower))


def _update_path(engine: Engine, series: Series, state: State) -> State:
    """The precision moves toward the prior's plus the curvature of each value's cost, and the mean by a Newton step."""
    target = _best_path(state.beliefs, *_parabolas(engine, state))

    def propose(length: float, rows: Array) -> Beliefs:
        now, aim = rows_of((state.beliefs, target), rows)
        if length == 1:
            return aim
        return now._replace(path=now.path + length * (aim.path - now.path), chain=now.chain.toward(aim.chain, length))

    return _search(engine, series, state, HALVINGS, propose, while_falling=False)


def _parabolas(engine: Engine, state: State) -> tuple[Array, Array]:
    """The slope and curvature of each value's cost by ⟨u⟩."""
    first, second = Tails(engine, state.misfit, state.spread.variance, state.beliefs.dof).derivatives()
    return 0.5 * state.inlier * (first - 1), 0.5 * state.inlier * second


def _best_path(beliefs: Beliefs, slope: Array, curvature: Array) -> Beliefs:
    """Under these dynamics, with each value's cost taken as a parabola about the present path."""
    prior = stationary(beliefs.tau, beliefs.persistence, curvature.shape[1])
    chain = Chain(prior.coupling, prior.anchor + curvature)
    step = chain.solve(-slope - prior.times(beliefs.path - beliefs.level[:, None]))
    return beliefs._replace(path=beliefs.path + step, chain=chain)


def _update_dynamics(engine: Engine, series: Series, state: State) -> State:
    """A scoring step in ln τ and ln(1 − φ), with the path following.

    With the path held, it pins them so tightly that a weak signal would take thousands of sweeps.
    """
    beliefs, (slope, curvature), steps = state.beliefs, _parabolas(engine, state), series.y.shape[1]
    tau, phi, sums = beliefs.tau, beliefs.persistence, _lag_sums(beliefs, state.spread)
    by_log_tau = 0.5 * (tau * _innovations(sums, phi) - steps) + beliefs.log_tau / LOG_TAU_VARIANCE
    gradient = np.stack([by_log_tau, (phi - 1) * _persistence_slope(sums, tau, phi)], axis=1)
    information = whittle_information(tau, phi, curvature.mean(axis=1), steps)
    information[:, 0, 0] += 1 / LOG_TAU_VARIANCE + LEAST_INFORMATION
    information[:, 1, 1] += PERSISTENCE_PRIOR[0] * (1 - phi) / 2 + LEAST_INFORMATION
    step = -np.linalg.solve(information, gradient[..., None])[..., 0]
    step /= np.maximum(np.abs(step).max(axis=1, keepdims=True) / LONGEST_STEP, 1.0)

    def propose(length: float, rows: Array) -> Beliefs:
        now, change, *data = rows_of((beliefs, length * step, slope, curvature), rows)
        moved = np.clip(1 - (1 - now.persistence) * np.exp(change[:, 1]), LEAST_PERSISTENCE, MOST_PERSISTENCE)
        return _best_path(now._replace(log_tau=now.log_tau + change[:, 0], persistence=moved), *data)

    return _search(engine, series, state, SCORING_LENGTHS, propose, while_falling=False)


def _update_parents(engine: Engine, series: Series, state: State) -> Beliefs:
    """Each in turn goes to its best value given the others."""
    beliefs, spread, misfit, inlier, _ = state
    steps, tau, phi = series.y.shape[1], beliefs.tau, beliefs.persistence
    tails = Tails(engine, misfit, spread.variance, beliefs.dof)
    if beliefs.dof is not None:
        share = outliers.best_share(series.observations - inlier.sum(axis=1), series.observations)
        beliefs = beliefs._replace(dof=tails.improved_dof(inlier), outlier_share=share)
    message = scalar.message_to_mean(np, series.y, np.zeros(1), spread.root, inlier * tails.point_weights())
    update = engine.fuse(scalar.update_mean)
    mean, mean_variance, _ = update(np.zeros(1), np.full(1, MEAN_VARIANCE), *(part.sum(axis=1) for part in message))
    anchor = stationary(tau, phi, steps).anchor
    level = np.vecdot(anchor, beliefs.path) / (1 / LEVEL_VARIANCE + anchor.sum(axis=1))
    beliefs = beliefs._replace(mean=mean, mean_variance=mean_variance, level=level)
    sums = _lag_sums(beliefs, spread)
    phi = _best_persistence(sums, tau)
    prior = (np.zeros(1), np.full(1, LOG_TAU_VARIANCE))
    log_message = np.log(0.5 * _innovations(sums, phi))
    solve = engine.fuse(scalar.update_log_precision)
    log_tau, log_tau_variance, _ = solve(*prior, np.full(1, float(steps)), log_message)
    return beliefs._replace(persistence=phi, log_tau=log_tau, log_tau_variance=log_tau_variance)


def leap(engine: Engine, series: Series, state: State, earlier: Beliefs) -> State:
    """A pattern search along the change since `earlier`, with all that is positive in logs."""

    def propose(length: float, rows: Array) -> Beliefs:
        now, then = rows_of((state.beliefs, earlier), rows)

        def onward(ours: Array, theirs: Array) -> Array:
            result: Array = ours + length * (ours - theirs)
            return result

        def grown(ours: Array, theirs: Array) -> Array:
            return ours * (ours / theirs) ** length

        return Beliefs(
            onward(now.path, then.path),
            Chain(*map(grown, now.chain, then.chain)),
            onward(now.mean, then.mean),
            grown(now.mean_variance, then.mean_variance),
            onward(now.level, then.level),
            np.clip(1 - grown(1 - now.persistence, 1 - then.persistence), LEAST_PERSISTENCE, MOST_PERSISTENCE),
            onward(now.log_tau, then.log_tau),
            grown(now.log_tau_variance, then.log_tau_variance),
            None if now.dof is None or then.dof is None else student.bounded(engine, grown(now.dof, then.dof)),
            now.outlier_share,
        )

    return _search(engine, series, state, LEAP_LENGTHS, propose, while_falling=True)
