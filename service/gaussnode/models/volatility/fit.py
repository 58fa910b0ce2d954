"""Fitting stochastic volatility to a batch of series, on the CPU."""

from collections.abc import Callable
from functools import partial

import numpy as np

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.status import ItemRefusal
from gaussnode.batching.watch import Watch
from gaussnode.engines.protocol import Array, Engine
from gaussnode.errors import Offender, Place, Refusal
from gaussnode.models import student
from gaussnode.models.loop import LEAP_PERIOD, Fit, Schedule, converge
from gaussnode.models.volatility import sweep as steps
from gaussnode.models.volatility.series import Series, prepare
from gaussnode.models.volatility.sweep import State, rows_of, with_rows

PER_STEP = ("log_precision/mean", "log_precision/variance", "std", "outlier", "ignored")


class _Block:
    """Some series that are swept together, small enough to stay in cache."""

    def __init__(self, engine: Engine, series: Series, heavy: bool) -> None:
        self.engine, self.series = engine, series
        self.state = steps.start(engine, series, heavy)
        self.history = [self.state.beliefs]

    def sweep(self, rows: Array) -> None:
        self.history = [self.history[-1], self.state.beliefs]
        self.state = with_rows(self.state, rows, steps.sweep(self.engine, *rows_of((self.series, self.state), rows)))

    def leap(self, rows: Array) -> None:
        moved = steps.leap(self.engine, *rows_of((self.series, self.state, self.history[0]), rows))
        self.state = with_rows(self.state, rows, moved)


class Volatility(Fit):
    """The fit of every series with Gaussian noise, or with heavy tails."""

    leap_period = LEAP_PERIOD

    def __init__(self, runner: Runner, series: Series, heavy: bool) -> None:
        (count, length), engine, self.runner = series.y.shape, runner.device, runner
        self.members = np.split(np.arange(count), range(0, count, engine.rows_per_block(length))[1:])
        starts = [partial(_Block, engine, rows_of(series, rows), heavy) for rows in self.members]
        self.blocks = list(runner.in_threads(starts))

    def sweep(self, active: Array) -> Array:
        return self.move(_Block.sweep, active)

    def leap(self, active: Array, keep_going: Callable[[], bool]) -> Array:
        return self.move(_Block.leap, active)

    def move(self, how: Callable[[_Block, Array], None], active: Array) -> Array:
        chosen = [np.flatnonzero(active[members]) for members in self.members]
        moves = [partial(how, block, rows) for block, rows in zip(self.blocks, chosen, strict=True) if len(rows)]
        list(self.runner.in_threads(moves))
        return np.concatenate([block.state.cost for block in self.blocks])

    def results(self, horizon: int) -> Results:
        parts = [_results(block.series, block.state, horizon) for block in self.blocks]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _results(series: Series, state: State, horizon: int) -> Results:
    beliefs, variance = state.beliefs, state.spread.variance
    scale, level, phi = series.scale[:, None], beliefs.level[:, None], beliefs.persistence[:, None]
    tails = np.reshape(student.variance_factor(beliefs.dof), (-1, 1))

    def std(mean: Array, spread: Array) -> Array:
        result: Array = scale * np.sqrt(tails * np.exp(0.5 * spread - mean) + beliefs.mean_variance[:, None])
        return result

    decay = phi ** np.arange(1, horizon + 1)
    ahead = decay**2 * variance[:, -1:] + (1 - decay**2) / (beliefs.tau[:, None] * (1 - phi**2))
    return {
        "log_precision/mean": beliefs.path - 2 * np.log(scale),
        "log_precision/variance": variance,
        "std": std(beliefs.path, variance),
        "mean": series.centre + series.scale * beliefs.mean,
        "persistence": beliefs.persistence,
        "innovation_std": beliefs.tau**-0.5,
        "forecast_std": std(level + decay * (beliefs.path[:, -1:] - level), ahead),
        "outlier": state.inlier < 0.5 * series.seen,
        "tail_dof": np.full(len(scale), np.nan) if beliefs.dof is None else beliefs.dof,
    }


def fit(
    runner: Runner,
    y: Array,
    place: Place,
    heavy_tails: bool | str,
    horizon: int,
    stuck_run_length: int | None,
    schedule: Schedule,
) -> Results:
    """`y` is (B, T), with NaN for a gap. Each series converges by itself, as it would alone."""
    if not len(y):
        # The results of any series, with no items, have the right shapes.
        example = np.cos(np.arange(max(y.shape[1], 3)))[None]
        results = fit(runner._replace(watch=Watch()), example, place, False, horizon, None, Schedule(1, 0.0))
        return {name: each[:0, : y.shape[1]] if name in PER_STEP else each[:0] for name, each in results.items()}
    series, ignored = _prepare_all(runner, y, stuck_run_length, place)
    rivals = [Volatility(runner, series, heavy) for heavy in student.candidates(heavy_tails)]
    outcome = converge(rivals, series.observations, schedule, runner.watch)
    results, heavier = rivals[0].results(horizon), outcome.winner == 1
    if heavier.any():
        for name, values in rivals[1].results(horizon).items():
            results[name][heavier] = values[heavier]
    return results | {"ignored": ignored} | outcome.results()


def _prepare_all(runner: Runner, y: Array, stuck_run_length: int | None, place: Place) -> tuple[Series, Array]:
    prepared, offenders = [], []
    for item, values in enumerate(y):
        runner.watch.checkpoint()
        try:
            prepared.append(prepare(runner, values, stuck_run_length, place))
        except Refusal as refused:
            offenders.append(Offender(refused.code, str(refused), place, item if place.batched else None))
    if offenders:
        raise ItemRefusal(offenders, np.array([each.item for each in offenders]) if len(y) > 1 else None)
    each, ignored = zip(*prepared, strict=True)
    return Series(*map(np.concatenate, zip(*each, strict=True))), np.concatenate(ignored)
