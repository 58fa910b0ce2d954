"""The cost of a system, −ln p(y), and its gradient, as functions of the numbers that are learned."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from gaussnode.batching.blocks import Results, Runner
from gaussnode.engines.protocol import Array
from gaussnode.models.series.chain import Plan, Solver, Sums, during
from gaussnode.models.series.collapse import lower_root
from gaussnode.models.series.continuous import discretised
from gaussnode.models.series.system import NOISES, Field, chain_of, intervals_of, offset_of

How = Literal["full", "diagonal", "scale"]
# A reading that is predicted to within this share of its size is predicted exactly, but for rounding.
EXACT_SHARE = 1e-14
# The imaginary step of a complex-step derivative, which has no cancellation and so can be as small as one likes.
IMAGINARY_STEP = 1e-60


class Learned(NamedTuple):
    """A field that is learned. Its parameters are some of its entries, or one multiple. A noise's are its root's."""

    name: str
    how: How
    sent: Array
    """(B, rows, columns). A vector is a column."""

    @property
    def is_noise(self) -> bool:
        return self.name in NOISES

    @property
    def entries(self) -> tuple[Array, Array]:
        rows, columns = np.meshgrid(*map(np.arange, self.sent.shape[1:]), indexing="ij")
        if self.how == "diagonal" and not self.name.endswith(("offset", "variance")):
            chosen = rows == columns
        else:
            chosen = (rows >= columns) | (not self.is_noise)
        return rows[chosen], columns[chosen]

    def start(self) -> tuple[Array, Array, Array]:
        """The parameters (B, P) as sent, which of them may move, and which (P) are sds."""
        if self.how == "scale":
            return (
                np.ones((len(self.sent), 1)),
                np.reshape(self.sent.any(axis=(1, 2)), (-1, 1)),
                np.array([self.is_noise]),
            )
        (rows, columns), sent = self.entries, self.sent
        if self.is_noise and (self.how == "diagonal" or sent.shape[2] == 1):
            values = np.linalg.norm(sent, axis=2)
        else:
            values = (lower_root(sent) if self.is_noise else sent)[:, rows, columns]
        is_sd = ((rows == columns) | (sent.shape[2] == 1)) & self.is_noise
        return values, (values != 0) | (self.how == "full"), is_sd

    def value(self, items: Array, parameters: Array) -> Array:
        if self.how == "scale":
            return np.asarray(parameters[:, :, None] * self.sent[items])
        value = np.zeros((len(items), *self.sent.shape[1:]))
        value[:, *self.entries] = parameters
        return value

    def projected(self, items: Array, gradient: Array) -> Array:
        """From a gradient by the field's entries to one by the parameters."""
        if self.how == "scale":
            return np.asarray((gradient * self.sent[items]).sum(axis=(1, 2))[:, None])
        return gradient[:, *self.entries]

    def along(self, items: Array, matrix: Array) -> Array:
        """For a noise: vᵀ·matrix·v, summed over the columns v by which each parameter moves the root."""
        if self.how == "scale":
            return self.projected(items, _times(matrix, self.sent[items]))
        return (matrix if matrix.ndim == 2 else matrix.diagonal(0, 1, 2))[:, self.entries[0]]


def _times(matrix: Array, root: Array) -> Array:
    """`matrix` may be only its diagonal."""
    return np.asarray(matrix[:, :, None] * root if matrix.ndim == 2 else matrix @ root)


class Evaluation(NamedTuple):
    """The cost (B), which is infinite where it cannot be had, and three arrays (B, P)."""

    cost: Array
    gradient: Array
    information: Array
    """About the cost's curvature. For an sd, the sum of the N of `score.py`."""
    squares: Array
    """For an sd, the sum of r². The cost falls as the sd grows where this is above `information`."""
    is_exact: Array
    """(B): the readings are fitted with no noise at all, so the cost has no minimum."""


class _Equation(NamedTuple):
    """The sums of `score.py` over all the steps."""

    values: Array
    squares: Array
    information: Array
    matrix: Array
    matrix_information: Array

    @classmethod
    def of(cls, sums: Sums) -> "_Equation":
        """It keeps the axis of steps."""
        items, steps, rows = sums.values.shape
        noise = sums.noise.reshape(items, steps, 2, rows, *[rows] * (sums.noise.shape[2] > 2 * rows))
        matrix = sums.matrix.reshape(items, steps, 2, rows, sums.matrix.shape[2] // (2 * rows))
        return cls(sums.values, noise[:, :, 0], noise[:, :, 1], matrix[:, :, 0], matrix[:, :, 1])

    def total(self) -> "_Equation":
        return _Equation(*(each.sum(axis=1) for each in self))


def _diagonal(matrix: Array) -> Array:
    return matrix if matrix.ndim == 2 else matrix.diagonal(0, 1, 2)


class Likelihood:
    """Of B series. The `fields` are as in `system.py`, but for all the steps at once."""

    def __init__(
        self,
        runner: Runner,
        y: Array,
        fields: Mapping[str, Array],
        times: Array | None,
        initial: tuple[Array, Array] | None,
        learn: Mapping[str, How],
    ) -> None:
        self.runner, self.y, self.fields, self.times, self.initial = runner, y, fields, times, initial
        self.plan, self.learned = Plan(fields["observation"].shape[-1], y.shape[2]), list[Learned]()
        for name, how in learn.items():
            sent = np.atleast_3d(fields[name][:, 0])
            self.learned.append(Learned(name, how, np.broadcast_to(sent, (len(y), *sent.shape[1:]))))
        starts = [each.start() for each in self.learned]
        self.sent, self.is_free, self.is_sd = (np.concatenate(each, axis=-1) for each in zip(*starts, strict=True))
        counts = [len(each[2]) for each in starts]
        self.is_noise = np.repeat([each.is_noise for each in self.learned], counts)
        self.parts = [slice(end - count, end) for count, end in zip(counts, np.cumsum(counts).tolist(), strict=True)]
        self.readings = np.count_nonzero(~np.isnan(y), axis=1)
        sizes = np.fmax.reduce(np.abs(y), axis=1, initial=0.0)
        self.rounding = EXACT_SHARE * np.where(sizes > 0, sizes, 1.0)
        # The covariances between rows cost more than all the rest, and only some ways of learning need them.
        self.crossed = {each.name for each in self.learned if each.is_noise and _has_covariances(each)}

    def values(self, items: Array, points: Array) -> dict[str, Array]:
        """The learned fields, each (items, rows, columns)."""
        return {
            each.name: each.value(items, points[:, part]) for each, part in zip(self.learned, self.parts, strict=True)
        }

    def solver(self, items: Array, points: Array, checkpoint: Callable[[], None]) -> Solver:
        def taken(array: Array) -> Array:
            return array if len(array) == 1 else array[items]

        fields = self.fields_at(items, points)
        times = None if self.times is None else taken(self.times)
        initial = self.initial and (taken(self.initial[0]), taken(self.initial[1]))
        return Solver(chain_of(self.runner.device, self.y[items], fields, self.plan.states, times, initial), checkpoint)

    def fields_at(self, items: Array, points: Array) -> dict[str, Field]:
        fields = {name: each if len(each) == 1 else each[items] for name, each in self.fields.items()}
        for name, value in self.values(items, points).items():
            fields[name] = value.reshape(len(items), *fields[name].shape[1:])
        return {name: partial(during, each) for name, each in fields.items()}

    @property
    def item_numbers(self) -> int:
        """What one evaluation holds for each series."""
        steps, (states, readings) = self.y.shape[1], self.plan
        by_step = 0 if self.times is None else 8 * steps * states**2
        return int(self.plan.item_numbers(steps) + steps * readings + by_step + 4 * (states + readings) ** 2)

    def __call__(self, items: Array, points: Array, checkpoint: Callable[[], None]) -> Evaluation:
        formula = partial(self._evaluate, checkpoint)
        return Evaluation(**self.runner.map(formula, [items, points], self.item_numbers // 4, arrange=False))

    def _evaluate(self, checkpoint: Callable[[], None], items: Array, points: Array) -> Results:
        (states, readings), names = self.plan, {each.name for each in self.learned}
        solver, is_continuous = self.solver(items, points, checkpoint), self.times is not None

        def sums(steps: int, rows: int, is_crossed: bool, has_matrix: bool) -> Sums:
            numbers = (rows, 2 * rows ** (1 + is_crossed), 2 * rows * states * has_matrix)
            return Sums(*(np.zeros((len(items), steps, each)) for each in numbers))

        steps = max(self.y.shape[1] - 1, 0) if is_continuous else 1
        moves = sums(
            steps, states, is_continuous or "transition_noise" in self.crossed, bool({"transition", "drift"} & names)
        )
        reads = sums(1, readings, "observation_noise" in self.crossed, "observation" in names)
        solver.score(moves, reads)
        observation, values = _Equation.of(reads).total(), self.values(items, points)
        transition = self._by_rates(items, points, moves, checkpoint) if is_continuous else _Equation.of(moves).total()
        parts = [
            _slopes(each, items, values[each.name], observation if each.name.startswith("observation") else transition)
            for each in self.learned
        ]
        gradient, information, squares = (np.hstack(each) * self.is_free[items] for each in zip(*parts, strict=True))
        cost = -solver.log_likelihood
        is_sound = np.isfinite(cost + (gradient + information + squares).sum(axis=1)) & (solver.contradiction < 0)
        # The sd with which the others predict a reading, and the size of its errors, are both rounding.
        precision, rounding = _diagonal(observation.information), self.rounding[items]
        errors = np.sqrt(_diagonal(observation.squares) * self.readings[items]) / precision
        is_exact = ((precision * rounding**2 > self.readings[items]) & (errors < rounding)).any(axis=1)
        cost = np.where(is_sound & ~solver.overflowed, cost, np.inf)
        return Evaluation(cost, -gradient, information, squares, is_exact)._asdict()

    def _by_rates(self, items: Array, points: Array, moves: Sums, checkpoint: Callable[[], None]) -> _Equation:
        """From the gradients by each step's transition to those by the drift, the diffusion and the offset's rate."""
        assert self.times is not None
        states, times = self.plan.states, self.times if len(self.times) == 1 else self.times[items]
        fields = self.fields_at(items, points)
        drifts = [each for each in self.learned if each.name == "drift"]
        count, steps = moves.values.shape[:2]
        total = _Equation(np.zeros((count, states)), *np.zeros((4, count, states, states)))
        for first in range(0, steps, self.plan.window):
            checkpoint()
            window = slice(first, min(first + self.plan.window, steps))
            part, intervals = _Equation.of(Sums(*(each[:, window] for each in moves))), intervals_of(times, window)
            drift, root = fields["drift"](window), fields["diffusion"](window)
            squares, information = (each.reshape(count, -1, states, states) for each in part[1:3])
            # A step's noise is linear in the diffusion. The adjoint is the same integral for the transposed drift.
            adjoint = discretised(drift.mT, squares, intervals)
            total.values[...] += np.matvec(adjoint.integral, part.values).sum(axis=1)
            total.squares[...] += adjoint.noise.sum(axis=1)
            total.information[...] += discretised(drift.mT, information, intervals).noise.sum(axis=1)
            for row, column in zip(*drifts[0].entries, strict=True) if drifts else ():
                checkpoint()
                moved = drift.astype(complex)
                moved[..., row, column] += IMAGINARY_STEP * 1j
                step = discretised(moved, root @ root.mT, intervals)
                offset = np.matvec(step.integral.imag, offset_of(fields, "transition_offset", window, states))
                change = part.matrix * step.transition.imag + 0.5 * (squares - information) * step.noise.imag
                change = change.sum(axis=(1, 2, 3)) + (part.values * offset).sum(axis=(1, 2))
                total.matrix[:, row, column] += change / IMAGINARY_STEP
                reach = (step.transition.imag / IMAGINARY_STEP) ** 2
                total.matrix_information[:, row, column] += (part.matrix_information * reach).sum(axis=(1, 2, 3))
        return total


def _has_covariances(noise: Learned) -> bool:
    if noise.sent.shape[2] == 1 or noise.how != "scale":
        return noise.how == "full"
    return bool((np.count_nonzero(noise.sent, axis=1) > 1).any())


def _slopes(learned: Learned, items: Array, value: Array, sums: _Equation) -> tuple[Array, Array, Array]:
    """The gradient of the log-likelihood by a field's parameters, their information, and their squares."""
    if learned.is_noise:
        gradient = learned.projected(items, _times(sums.squares - sums.information, value))
        return gradient, learned.along(items, sums.information), learned.along(items, sums.squares)
    if learned.name.endswith("offset"):
        gradient, information = sums.values[:, :, None], _diagonal(sums.information)[:, :, None]
    else:
        gradient, information = sums.matrix, sums.matrix_information
    information = learned.projected(items, information * learned.sent[items] if learned.how == "scale" else information)
    return learned.projected(items, gradient), information, information
