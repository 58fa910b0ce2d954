"""Filtering, smoothing and fitting whole series. All run on the CPU."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.items import batch_length
from gaussnode.batching.status import Fault, Status, failing, require
from gaussnode.beliefs.covariance import semidefinite
from gaussnode.beliefs.tails import log_tail
from gaussnode.engines.protocol import Array, Device
from gaussnode.errors import Place
from gaussnode.models.loop import Schedule
from gaussnode.models.series import fit as fitting
from gaussnode.models.series.chain import Moments, Plan, Solver, during
from gaussnode.models.series.collapse import lower_root
from gaussnode.models.series.likelihood import How, Likelihood
from gaussnode.models.series.system import NOISES, Field, chain_of, has_hidden_mode, roots, square
from gaussnode.operations.jobs.inputs import GivenGaussian

# The numbers in the covariances that are factorised at once.
PART_NUMBERS = 2**17


class GivenField(NamedTuple):
    """A field of the system: (items, steps, …), with one step if it does not vary."""

    name: str
    values: Array
    place: Place
    has_nulls: bool
    checkpoint: Callable[[], None] = lambda: None

    def parts(self) -> list[slice]:
        size = max(PART_NUMBERS // max(self.values[:, :1].size, 1), 1)
        return [slice(first, first + size) for first in range(0, self.values.shape[1], size)]

    def read(self, device: Device) -> Field:
        if self.name == "observation_variance":
            return lambda steps: np.sqrt(during(self.values, steps))
        if self.name not in NOISES:
            return partial(during, self.values)
        status: Status = ()
        for steps in self.parts():
            self.checkpoint()
            part = self._filled(steps)
            found, faults = semidefinite.from_entries(device, part.reshape(-1, *part.shape[2:]))
            status += tuple(self._of_items(each, part.shape[1], steps.start) for each in faults)
        require(device, status, self.place)
        if len(self.parts()) == 1 and not self.has_nulls:
            return partial(during, square(found.root).reshape(self.values.shape))
        # All the roots of a long series would be memory that grows with it.
        return lambda steps: roots(device, self._filled(steps)) + np.where(self.unread(steps)[..., None], np.nan, 0.0)

    def unread(self, steps: slice) -> Array:
        """Marks (items, steps, M) the readings whose variance is null."""
        values = during(self.values, steps)
        return np.isnan(values if values.ndim == 3 else values.diagonal(0, 2, 3))

    def _filled(self, steps: slice) -> Array:
        """With unit noise for those readings."""
        if not self.has_nulls:
            return self.values[:, steps]
        unread = self.unread(steps)
        return np.where(unread[..., None] | unread[..., None, :], np.eye(unread.shape[2]), during(self.values, steps))

    def check_nulls(self, device: Device, y: Array) -> None:
        """The noise of a reading that was not made may be null."""
        unread = self.unread(slice(None))
        wrong = np.zeros((batch_length((y, unread)), unread.shape[1]), bool)
        wrong[:, : y.shape[1]] = (unread[:, : y.shape[1]] & ~np.isnan(y)).any(axis=2)
        if self.values.ndim == 4:
            wrong |= (np.isnan(self.values) & ~unread[..., None] & ~unread[..., None, :]).any(axis=(2, 3))
        reason = "Step {coordinate} has a null. Send a number, unless the reading and its own variance are both null."
        require(device, failing(device, wrong, "not_finite", reason), self.place)

    def _of_items(self, fault: Fault, steps: int, first: int) -> Fault:
        """From a fault of some matrices to one of the items that they belong to."""
        size = fault.where[0].size

        def reason(item: int, index: int) -> str:
            step, entry = divmod(index, size)
            row, column = divmod(entry, fault.where.shape[-1])
            if callable(fault.reason):
                text = fault.reason(item * steps + step, entry)
            else:
                text = fault.reason.format(coordinate=entry, row=row, column=column)
            return f"At step {first + step}: {text}" if self.values.shape[1] > 1 else text

        return Fault(fault.where.reshape(len(self.values), -1), fault.code, reason)


class GivenTimes(NamedTuple):
    values: Array
    place: Place

    def read(self, device: Device) -> Array:
        def reason(_: int, step: int) -> str:
            return f"Entry [{step + 1}] is earlier than the one before it. Sort the readings by time."

        backward = self.values[:, 1:] < self.values[:, :-1]
        require(device, failing(device, backward, "out_of_range", reason), self.place)
        return self.values


class GivenInitial(NamedTuple):
    gaussian: GivenGaussian

    @property
    def shared(self) -> bool:
        return batch_length(self) == 1

    def read(self, device: Device) -> tuple[Array, Array]:
        mean, covariance = self.gaussian.read_singular(device)
        return mean, square(covariance.root)


class Given(NamedTuple):
    """What the three routes share."""

    y: Array
    place: Place
    times: GivenTimes | None
    initial: GivenInitial | None
    fields: tuple[GivenField, ...]
    plan: Plan

    def inputs(self, runner: Runner) -> list[object]:
        for each in self.fields:
            if each.has_nulls:
                each.check_nulls(runner.device, self.y)
        fields = (each._replace(checkpoint=runner.watch.checkpoint) for each in self.fields)
        return [self.y, self.times, self.initial, *fields]

    def window_numbers(self, steps: int) -> int:
        """What each item holds of the matrices of one window, with their temporaries."""
        varying = sum(each.values[:1, :1].size for each in self.fields if each.values.shape[1] > 1)
        return (
            min(steps, max(self.plan.window, self.plan.stretch(steps)))
            * 8
            * (varying + (self.times is not None) * self.plan.states**2)
        )


def _faults(device: Device, solver: Solver, fields: Mapping[str, Field]) -> Status:
    flat = np.maximum(solver.undetermined, solver.chain.initial is None and has_hidden_mode(fields))

    def contradicted(item: int, _: int) -> str:
        return (
            f"Step {solver.contradiction[item]} has a reading with no noise that differs from what was already known "
            "exactly. Correct it, or give it or the state some noise."
        )

    def undetermined(item: int, _: int) -> str:
        return (
            f"The readings leave {flat[item]} of the first state's {solver.plan.states} directions "
            "undetermined. Send `initial` or more readings, or drop a state that they do not show."
        )

    return (
        _overflow(device, solver)
        + failing(device, solver.contradiction >= 0, "out_of_range", contradicted)
        + failing(device, flat > 0, "degenerate_data", undetermined)
    )


def _overflow(device: Device, solver: Solver) -> Status:
    reason = "The state grows beyond the range of a double. Rescale the series, or check the transition."
    return failing(device, solver.overflowed, "out_of_range", reason)


def _next(solver: Solver) -> Results:
    mean, root = solver.state()
    lower = lower_root(root)
    signs = np.where(lower.diagonal(0, 1, 2) < 0, -1.0, 1.0)
    # Adding 0 turns −0 into 0.
    return {"next/mean": mean, "next/covariance_cholesky": lower * signs[:, None, :] + 0.0}


def _per_step(device: Device, moments: Moments, outputs: Collection[str]) -> Results:
    items, steps, states = moments.mean.shape
    results = {"mean": moments.mean, "variance": moments.variance}
    if "covariance" in outputs:
        results["covariance"] = moments.covariance.reshape(items, steps, states, states)
    results |= {"predicted/mean": moments.predicted_mean, "predicted/variance": moments.predicted_variance}
    if "log_tail_probability" in outputs:
        distance, freedom = moments.surprise[..., 0], moments.surprise[..., 1]
        tail = log_tail(device, distance, np.nan_to_num(freedom), None)
        results["log_tail_probability"] = np.where(
            np.isnan(freedom), np.nan, np.where(distance < np.inf, tail, -np.inf)
        )
    if "rejected" in outputs:
        results["rejected"] = moments.surprise[..., 2] != 0
    return {path: each for path, each in results.items() if path.partition("/")[0] in outputs}


def track(
    runner: Runner, given: Given, smooths: bool, horizon: int, gate: float | None, outputs: Collection[str]
) -> Results:
    device, (_, steps, readings) = runner.device, given.y.shape
    limits = np.append(np.inf, special.chdtri(np.arange(1, readings + 1), gate)) if gate else None
    parts = {"variance": "mean", "log_tail_probability": "surprise", "rejected": "surprise"}
    wanted = {parts.get(name, name) for name in outputs}
    smooths = smooths and bool(wanted & {"mean", "covariance"})

    def block(y: Array, times: Array | None, initial: tuple[Array, Array] | None, *read: Field) -> Results:
        fields = {each.name: field for each, field in zip(given.fields, read, strict=True)}
        solver = Solver(chain_of(device, y, fields, given.plan.states, times, initial), runner.watch.checkpoint, limits)
        moments = solver.smooth(wanted) if smooths else solver.filter(wanted)
        status, ahead = _faults(device, solver, fields), horizon * ("forecast" in outputs)
        results = {"log_likelihood": solver.log_likelihood} | _per_step(device, moments, outputs)
        # With regular steps, `next` is a step past the last reading.
        forecasts = [solver.forecast(1)] if ahead and times is None else []
        if "next" in outputs:
            if times is None and not ahead:
                solver.advance()
            results |= _next(solver)
        if ahead:
            forecasts.append(solver.forecast(ahead - len(forecasts)))
            results["forecast/mean"] = np.hstack([each.predicted_mean for each in forecasts])
            results["forecast/variance"] = np.hstack([each.predicted_variance for each in forecasts])
        require(device, status + _overflow(device, solver), given.place)
        return results

    inputs = given.inputs(runner)
    inputs[0] = np.broadcast_to(given.y, (batch_length(tuple(inputs)), steps, readings))
    width = given.plan.item_numbers(steps * smooths) + given.window_numbers(steps + horizon)
    width += (steps + horizon) * (given.plan.states + readings)
    return runner.map(block, inputs, width // 2, arrange=False)


def fit(runner: Runner, given: Given, learn: Mapping[str, How], schedule: Schedule) -> Results:
    device, inputs = runner.device, given.inputs(runner)
    y, times, initial, *read = runner.read(inputs)
    count, fields = batch_length(tuple(inputs)), Results()
    for each, field in zip(given.fields, read, strict=True):
        is_long = each.name in NOISES and len(each.parts()) > 1
        parts = [partial(field, steps) for steps in (each.parts() if is_long else [slice(None)])]
        fields[each.name] = np.hstack(list(runner.in_threads(parts))) if is_long else parts[0]()
    likelihood = Likelihood(runner, np.broadcast_to(y, (count, *y.shape[1:])), fields, times, initial, learn)
    items = np.arange(count)

    def check(items: Array, points: Array) -> Results:
        solver = likelihood.solver(items, points, runner.watch.checkpoint)
        solver.filter()
        too_few = likelihood.readings[items].sum(axis=1) <= given.plan.states * (initial is None)
        reason = "There are too few readings to learn from, once those that fix the first state are counted. Send more."
        status = _faults(device, solver, likelihood.fields_at(items, points))
        require(device, status + failing(device, too_few, "degenerate_data", reason), given.place)
        return {}

    runner.map(check, [items, fitting.with_every_noise(likelihood, items)], likelihood.item_numbers, arrange=False)
    points, is_exact, outcome = fitting.fit(likelihood, schedule, runner.watch)
    reason = "The model fits these readings with no noise at all, so the likelihood has no maximum. Fix one variance."
    status = failing(device, is_exact, "degenerate_data", reason)
    reason = "The likelihood at the start is beyond the range of a double. Start nearer to the scale of the data."
    require(device, status + failing(device, np.isinf(outcome.cost_trace[:, -1]), "out_of_range", reason), given.place)

    learned, results = likelihood.values(items, points), Results()
    for name, values, place, *_ in given.fields:
        if place.pointer.startswith("/system/"):
            value = learned[name] if name in learned else np.broadcast_to(values[:, 0], (count, *values.shape[2:]))
            if name in learned and name in NOISES:
                value = value**2 if name == "observation_variance" else value @ value.mT
            results[f"system/{name}"] = np.ascontiguousarray(value).reshape(count, *values.shape[2:])
    return results | {"log_likelihood": -outcome.cost_trace[:, -1]} | outcome.results()
