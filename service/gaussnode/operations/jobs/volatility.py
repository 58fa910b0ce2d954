"""Fitting stochastic volatility, and scoring what came next. Both run on the CPU."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.items import batch_length, map_leaves
from gaussnode.batching.status import ItemRefusal, failing, require
from gaussnode.batching.watch import Watch
from gaussnode.engines.protocol import Array
from gaussnode.errors import Offender, Place
from gaussnode.models.loop import Schedule
from gaussnode.models.volatility import fit as fitting
from gaussnode.models.volatility import predictive, series
from gaussnode.models.volatility.filter import GAP, Steps, filtered
from gaussnode.models.volatility.model import LEVEL_PACE, Parameters, State, stationary
from gaussnode.models.volatility.smoother import smoothed

PER_STEP = ("log_precision/mean", "log_precision/variance", "std", "outlier", "ignored")
# In units of the scale. Its exponential is about the largest double.
LARGEST_LOG_PRECISION = 700.0


class Model(NamedTuple):
    """As it is sent, in the units of y. Each field is (B, 1)."""

    mean: Array
    scale: Array
    persistence: Array
    innovation_std: Array
    tail_dof: Array
    glitch_share: Array
    rounding_step: Array
    stuck_run_length: Array
    state: State
    last_value: Array
    run_length: Array

    def standardised(self) -> tuple[Parameters, State]:
        shift, rounding = 2 * np.log(self.scale), (self.rounding_step / self.scale) ** 2 / 12
        state, rest = _shifted(self.state, shift), (self.tail_dof, self.glitch_share, rounding)
        rate = LEVEL_PACE * (1 - self.persistence)
        return Parameters(0 * shift, state.level, self.persistence, self.innovation_std, *rest, rate), state

    def results(self) -> Results:
        fields = self._asdict()
        state = fields.pop("state")._asdict() | {name: fields.pop(name) for name in ("last_value", "run_length")}
        fields |= {f"state/{name}": each for name, each in state.items()}
        return {f"model/{name}": np.ascontiguousarray(each[:, -1]) for name, each in fields.items()}


def _shifted(state: State, shift: Array) -> State:
    return state._replace(mean=state.mean + shift, mean_if_real=state.mean_if_real + shift, level=state.level + shift)


def fit(
    runner: Runner,
    y: Array,
    place: Place,
    heavy_tails: bool | str,
    horizon: int,
    stuck_run_length: int | None,
    schedule: Schedule,
) -> Results:
    """`y` is (B, T), with NaN for a gap."""
    if not len(y):
        # The results of any series, with no items, have the right shapes.
        example = np.cos(np.arange(max(y.shape[1], 3)))[None]
        results = fit(runner._replace(watch=Watch()), example, place, False, horizon, None, Schedule(1, 0.0))
        return {name: each[:0, : y.shape[1]] if name in PER_STEP else each[:0] for name, each in results.items()}
    units, stuck, fill, used = _prepare_all(runner, y, stuck_run_length, place)
    present, none, rows = ~np.isnan(y), np.full((len(y), 1), np.nan), np.arange(len(y))
    lengths = series.run_lengths(y, series.SAME_MOVE * units.scale, none, np.zeros_like(none))
    last = y.shape[1] - 1 - present[:, ::-1].argmax(axis=1)
    stuck[rows, last] = lengths[rows, last] >= units.stuck_run_length[:, 0]
    steps = Steps.of((y - units.centre) / units.scale, series.kinds_of(lengths, present, stuck | fill))

    # The last value and fill values cost what glitches would, so that the cost covers every value that is not stuck.
    fitted = steps._replace(kinds=np.where(used, steps.kinds, GAP).astype(np.int8))
    unused = present & ~used & ~stuck
    fixed_cost = np.vecdot(unused, steps.glitch_costs) + (used | unused).sum(axis=1) * np.log(units.scale[:, 0])
    rounding = (units.rounding_step / units.scale) ** 2 / 12
    found, outcome = fitting.fit(runner, fitting.Data.of(fitted, rounding), fixed_cost, heavy_tails, schedule)

    path = filtered(runner, steps, found, stationary(found))
    (mean, variance, glitch), shift = smoothed(runner, steps, found, path, last), -2 * np.log(units.scale)
    model = Model(
        units.centre + units.scale * found.mean,
        units.scale,
        *found[2:6],
        units.rounding_step,
        units.stuck_run_length,
        _shifted(State(*(each[:, -1:] for each in path)), shift),
        y[rows, last, None],
        lengths,
    )
    ahead = found.ahead(path.mean_if_real[:, -1:], path.variance_if_real[:, -1:], np.arange(1, horizon + 1))
    results = model.results()
    return (
        {
            "log_precision/mean": mean + shift,
            "log_precision/variance": variance,
            "std": units.scale * found.std(mean, variance),
            "forecast_std": units.scale * found.std(*ahead),
            "outlier": ~stuck & (fill | present & (glitch > 0.5)),
            "ignored": stuck,
        }
        | {name: results[f"model/{name}"] for name in ("mean", "persistence", "innovation_std", "tail_dof")}
        | results
        | outcome.results()
    )


def _prepare_all(
    runner: Runner, y: Array, stuck_run_length: int | None, place: Place
) -> tuple[series.Units, Array, Array, Array]:
    prepared, offenders = [], []
    for item, values in enumerate(y):
        runner.watch.checkpoint()
        try:
            prepared.append(series.prepare(runner.device, values, stuck_run_length))
        except series.Unfit as unfit:
            offenders.append(Offender("degenerate_data", str(unfit), place, item if place.batched else None))
    if offenders:
        raise ItemRefusal(offenders, np.array([each.item for each in offenders]) if len(y) > 1 else None)
    units, stuck, fill, used = zip(*prepared, strict=True)
    return series.Units(*np.concatenate(units, axis=1)), np.array(stuck), np.array(fill), np.array(used)


def score(runner: Runner, model: Model, y: Array, level: float, outputs: Collection[str]) -> Results:
    _check(runner, model)
    width = len(predictive.POINTS) * max(y.shape[1], len(predictive.POINTS))
    return runner.map(partial(_score_block, runner, level, outputs), [model, y], width, arrange=False)


def _check(runner: Runner, model: Model) -> None:
    parameters, state = model.standardised()
    sizes = np.abs(np.broadcast_arrays(state.level, state.mean, state.mean_if_real))
    variances = np.array(np.broadcast_arrays(parameters.stationary_variance(), state.variance, state.variance_if_real))
    for wrong, field, reason in (
        (model.persistence >= 1, "/persistence", "It must be below 1."),
        (model.glitch_share >= 1, "/glitch_share", "It must be below 1."),
        ((model.tail_dof <= 2) | (model.tail_dof > 1e6), "/tail_dof", "It must be null, or above 2 and at most 1e6."),
        (
            (sizes > LARGEST_LOG_PRECISION).any(axis=0)
            | (variances > LARGEST_LOG_PRECISION**2).any(axis=0)
            | (parameters.rounding_variance > 1e100),
            "",
            "Its level, state or rounding step is out of all proportion to its scale. Send it as it was returned.",
        ),
    ):
        place = Place(f"/model{field}", bool(field) and len(wrong) > 1)
        require(runner.device, failing(runner.device, wrong, "out_of_range", reason), place)


def _score_block(runner: Runner, level: float, outputs: Collection[str], model: Model, y: Array) -> Results:
    (count,), engine = np.broadcast_shapes((batch_length(model),), y.shape[:1]), runner.device
    model, y = map_leaves(lambda each: np.broadcast_to(each, (count, each.shape[1])), (model, y))
    parts, size = [], engine.rows_per_block(len(predictive.POINTS))
    for first in range(0, max(y.shape[1], 1), size):
        part, model = _score_steps(runner, level, outputs, model, y[:, first : first + size])
        parts.append(part)
    return {name: np.concatenate([part[name] for part in parts], axis=1) for name in parts[0]} | model.results()


def _score_steps(
    runner: Runner, level: float, outputs: Collection[str], model: Model, y: Array
) -> tuple[Results, Model]:
    (parameters, start), engine, scale = model.standardised(), runner.device, model.scale
    lengths = series.run_lengths(y, series.SAME_MOVE * scale, model.last_value, model.run_length)
    values = np.clip((y - model.mean) / scale, -np.finfo(float).max, np.finfo(float).max)
    steps = Steps.of(values, series.kinds_of(lengths, ~np.isnan(y), lengths >= model.stuck_run_length))
    path = State(*map(np.hstack, zip(start, filtered(runner, steps, parameters, start), strict=True)))
    before = State(*(each[:, :-1] for each in path))
    belief = parameters._replace(level=before.level).ahead(before.mean_if_real, before.variance_if_real, 1)
    results = {"std": scale * parameters.std(*belief)}
    if "lower" in outputs or "upper" in outputs:
        width = scale * predictive.half_width(engine, parameters, *belief, level)
        results |= {"lower": model.mean - width, "upper": model.mean + width}
    if "log_density" in outputs:
        results["log_density"] = predictive.log_density(engine, parameters, *belief, values) - np.log(scale)
    if y.shape[1]:
        state = _shifted(State(*(each[:, -1:] for each in path)), -2 * np.log(scale))
        last_value = series.latest(y, model.last_value)[:, -1:]
        model = model._replace(state=state, last_value=last_value, run_length=lengths[:, -1:])
    return results, model
