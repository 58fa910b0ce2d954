"""A linear Gaussian chain with readings: its filter, its smoother, and the gradient of its likelihood.

    x₀ ~ N(mean, root·rootᵀ), or flat
    xₜ₊₁ = matrix·xₜ + offset + noise·w      the transition
    yₜ = matrix·xₜ + offset + noise·e        the observation, with w and e standard normal

The time loops take a window of steps at a time. Between windows a caller may stop them, and matrices that vary are made
for one window only. A pass backward runs the filter again for each earlier window, so that it keeps one window's tape.
"""

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from gaussnode.engines.kernels.vectors import BYTES, LANES
from gaussnode.engines.protocol import Array
from gaussnode.models.series import layout
from gaussnode.models.series.backward import SMOOTH, Backward
from gaussnode.models.series.forward import FILTER, Forward
from gaussnode.models.series.layout import Sizes, Window, padded
from gaussnode.models.series.score import SCORE, Score

# The most that the tape of one window holds, and what the short series that are taped together hold: an L2 cache.
WINDOW_NUMBERS, GROUP_NUMBERS = 2**21, 2**17
_NOTHING = np.empty((1, 1, 0))


class Linear(NamedTuple):
    """matrix·x + offset + noise·w. Each starts with the axes (items, steps), and either may have length 1."""

    matrix: Array
    offset: Array
    noise: Array
    """A root (…, rows, any number of columns) of the covariance. An observation's may be independent sds (…, rows)."""

    def at(self, steps: slice) -> "Linear":
        return Linear(*(during(each, steps) for each in self))


def during(values: Array, steps: slice) -> Array:
    return values if values.shape[1] == 1 else values[:, steps]


class Chain(NamedTuple):
    y: Array
    """(B, T, M), with NaN for a gap."""
    states: int
    transition: Callable[[slice], Linear]
    """For these steps. Entry t leads from t to t + 1."""
    observation: Callable[[slice], Linear]
    initial: tuple[Array, Array] | None = None
    """The mean (B or 1, D) and a root (B or 1, D, D), or None for a flat prior."""


class Plan(NamedTuple):
    """How the memory of a chain is laid out, from its shapes alone."""

    states: int
    readings: int

    @property
    def capacity(self) -> int:
        """Spare columns let several steps share one compression, and lengthen every row."""
        return max(padded(self.states + LANES), 2 * self.states)

    @property
    def width(self) -> int:
        return padded(self.states + max(self.capacity, self.readings + 1))

    @property
    def slot(self) -> int:
        return (3 * self.states + 2 * self.readings + 3) * (self.width + LANES)

    def window(self, steps: int = 0) -> int:
        """The steps of a window. For a pass back over so many `steps`, the beliefs that are kept must be few too."""
        return max(WINDOW_NUMBERS // self.slot, math.isqrt(steps) // 2, 1)

    def item_numbers(self, steps: int = 0) -> int:
        """What is held for each item. `steps` are those of a pass backward."""
        windows = steps // self.window(steps)
        return ((self.states + 2) * (windows + 3) + (self.width + 1) * (steps > 0)) * (self.width + LANES)

    def shared_numbers(self, steps: int = 0) -> int:
        """What is held once."""
        tape = max((min(self.window(steps), steps) + 2) * self.slot, GROUP_NUMBERS)
        return tape + layout.work_numbers(self.states, self.readings, self.width)


class Moments(NamedTuple):
    """(B, steps, numbers), with NaN for what is undetermined. A matrix is flat, and what is unwanted has no numbers."""

    mean: Array
    variance: Array
    covariance: Array
    cross_covariance: Array
    """Cov(xₜ, xₜ₋₁), from the smoother. It is 0 at the first step."""
    predicted_mean: Array
    predicted_variance: Array
    surprise: Array


class Sums(NamedTuple):
    """The parts of the gradient for one equation, as `score.Score` describes them: (B, 1 or steps, numbers)."""

    values: Array
    noise: Array
    matrix: Array


def _aligned(*shape: int) -> Array:
    """Uninitialised, and starting at a whole register, since a load across two cache lines is slow."""
    memory = np.empty(math.prod(shape) + LANES)
    start = -memory.__array_interface__["data"][0] % BYTES // 8
    return memory[start : start + len(memory) - LANES].reshape(shape)


def _flat(values: Array) -> Array:
    """As a time loop takes it: (items, steps, adjacent doubles)."""
    values = values.reshape(*values.shape[:2], math.prod(values.shape[2:]))
    is_ready = values.dtype == np.float64 and values.strides[2] == 8
    return values if is_ready else np.ascontiguousarray(values, np.float64)


def _used_columns(root: Array) -> Array:
    used = root.any(axis=(0, 1, 2))
    return root if used.all() else root[..., used]


class Solver:
    """Runs along a chain from its start. `checkpoint` is called every few milliseconds, and may raise."""

    def __init__(self, chain: Chain, checkpoint: Callable[[], None], gate: Array | None = None) -> None:
        """`gate` (M + 1) has the squared distance past which a step is a gap, by its degrees of freedom."""
        self.chain, self.checkpoint, self.gate = chain, checkpoint, _NOTHING if gate is None else gate[None, None]
        (self.items, self.steps, readings), states = chain.y.shape, chain.states
        self.plan, self.step = Plan(states, readings), 0
        self.work = _aligned(1, 1, layout.work_numbers(states, readings, self.plan.width))
        self.totals = np.full((self.items, 1, 3), -1.0)
        self.totals[..., layout.LOG_LIKELIHOOD] = 0.0
        self.beliefs = self._zeros(states + 2)
        rows = self._rows(self.beliefs)
        rows[:, 0, LANES + layout.COUNT], rows[:, 0, LANES + layout.FLAT] = states, states * (chain.initial is None)
        mean, root = chain.initial or (0.0, np.eye(states))
        rows[:, :states, LANES : LANES + states], rows[:, -1, LANES : LANES + states] = root, mean

    @property
    def log_likelihood(self) -> Array:
        """(B): of the readings so far. Under a flat prior it is ln ∫ p(y | x₀) dx₀."""
        return self.totals[:, 0, layout.LOG_LIKELIHOOD].copy()

    @property
    def contradiction(self) -> Array:
        """(B): the first step at which a reading with no noise differed from what was known exactly, or −1."""
        return self.totals[:, 0, layout.CONTRADICTION].astype(int)

    @property
    def overflowed(self) -> Array:
        mean, factor = self.state()
        finite = np.isfinite(mean + np.vecdot(factor, factor)).all(axis=1)
        return np.asarray((self.totals[:, 0, layout.OVERFLOW] >= 0) | ~finite)

    @property
    def undetermined(self) -> Array:
        """(B): how many directions of the first state the readings so far leave flat."""
        return self._rows(self.beliefs)[:, 0, LANES + layout.FLAT].astype(int)

    def state(self) -> tuple[Array, Array]:
        """The mean (B, D) and a root (B, D, columns) at the last step that was run."""
        rows, states = self._rows(self.beliefs), self.plan.states
        counts = rows[:, :1, LANES + layout.COUNT, None]
        columns = np.arange(int(counts.max(initial=states)))
        held = np.where(columns < counts, rows[:, :-1, LANES : LANES + len(columns)], 0.0)
        return rows[:, -1, LANES : LANES + states] + np.vecdot(held[:, :-1], held[:, -1:]), held[:, :-1]

    def filter(self, wanted: Collection[str] = ()) -> Moments:
        """Run over all the readings. `wanted` may have "mean", "covariance", "predicted" and "surprise"."""
        moments = self._moments(wanted, self.steps)
        self._run_to(self.steps, moments)
        return moments

    def forecast(self, steps: int) -> Moments:
        """Run on past the readings, for the predicted moments of y."""
        moments = self._moments(["predicted"], steps)
        self._run_to(self.step + steps, moments)
        return moments

    def advance(self) -> None:
        """Make one transition past the readings, to a step that needs no observation."""
        self._run_to(self.step + 1, self._moments((), 1))

    def smooth(self, wanted: Collection[str] = ()) -> Moments:
        """As `filter`, but the state's moments are given all the readings. `wanted` may have "cross_covariance"."""
        moments, smooth = self._moments([*wanted, "mean"], self.steps), SMOOTH.loaded()
        carried = self._zeros(self.plan.width + 1)
        for sizes, window, tape in self._taped(Moments(_NOTHING, _NOTHING, _NOTHING, *moments[3:])):
            steps = slice(sizes.first_step, None)
            smooth(sizes, window, Backward(carried, tape, self.work, *(each[:, steps] for each in moments[:4])))
        return moments

    def score(self, transition: Sums, observation: Sums) -> None:
        """Run over all the readings, and add to these sums. Those of the transition may be step by step."""
        score, carried = SCORE.loaded(), self._zeros(self.plan.states)
        for sizes, window, tape in self._taped(Moments(*[_NOTHING] * len(Moments._fields))):
            moves = slice(max(sizes.first_step - 1, 0), None)
            sums = (*(during(each, moves) for each in transition), *observation)
            score(sizes, window, Score(carried, tape, self.work, *sums))

    def _zeros(self, rows: int) -> Array:
        memory = _aligned(self.items, 1, rows * (self.plan.width + LANES))
        memory.fill(0.0)
        return memory

    def _rows(self, memory: Array) -> Array:
        return memory.reshape(self.items, memory.shape[2] // (self.plan.width + LANES), self.plan.width + LANES)

    def _moments(self, wanted: Collection[str], steps: int) -> Moments:
        states, readings = self.plan
        vector, predicted = states * ("mean" in wanted or "covariance" in wanted), readings * ("predicted" in wanted)
        matrices = (states**2 * (name in wanted) for name in ("covariance", "cross_covariance"))
        numbers = (vector, vector, *matrices, predicted, predicted, 3 * ("surprise" in wanted))
        moments = Moments(*(np.empty((self.items, steps, each)) for each in numbers))
        moments.cross_covariance[:, :1] = 0.0
        return moments

    def _window(self, first: int, last: int, predicts: bool = False) -> tuple[Sizes, Window]:
        chain, plan, steps = self.chain, self.plan, slice(first, last)
        if last > 1:
            transition = chain.transition(slice(max(first - 1, 0), last - 1))
            transition = transition._replace(noise=_used_columns(transition.noise))
        else:
            transition = Linear(_NOTHING, _NOTHING, _NOTHING)
        has_readings = first < self.steps
        matrix, offset, noise = chain.observation(steps) if has_readings or predicts else [_NOTHING] * 3
        if noise.ndim == 4 and np.count_nonzero(noise) == np.count_nonzero(sds := noise.diagonal(0, 2, 3)):
            noise = np.abs(sds)
        is_correlated = noise.ndim == 4
        sources = np.count_nonzero(noise.any(axis=2) if is_correlated else noise, axis=2)
        is_exact = (sources < noise.shape[2]).any(axis=1)[:, None, None]
        y = chain.y[:, steps] if has_readings else np.full((1, 1, plan.readings), np.nan)
        noises = (transition.noise.shape[-1], noise.shape[-1] * is_correlated)
        capacity = max(padded(plan.states + LANES), plan.states + noises[0])
        sizes = Sizes(*plan, plan.width, capacity, *noises, 0, self.items, first, last - first)
        return sizes, Window(*map(_flat, (y, *transition, matrix, offset, noise, is_exact)))

    def _groups(self, sizes: Sizes, count: int) -> Iterator[Sizes]:
        """The items, so many at a time."""
        for first in range(0, self.items, count):
            self.checkpoint()
            yield sizes._replace(first_item=first, last_item=min(first + count, self.items))

    def _arrays(self, beliefs: Array, totals: Array, tape: Array, moments: Moments, skipped: int) -> Forward:
        results = (each[:, skipped:] for each in (*moments[:3], *moments[4:]))
        return Forward(beliefs, totals, tape, self.work, self.gate, *results)

    def _run_to(self, end: int, moments: Moments, length: int = 0, starts: list[Array] | None = None) -> None:
        """With no tape. `starts` gets the beliefs before each window."""
        run, start, length = FILTER.loaded(), self.step, length or self.plan.window()
        tape = _aligned(1, 2, self.plan.slot)
        for first in range(start, end, length):
            if starts is not None:
                starts.append(self.beliefs.copy())
            sizes, window = self._window(first, min(first + length, end), moments.predicted_mean.size > 0)
            arrays = self._arrays(self.beliefs, self.totals, tape, moments, first - start)
            for group in self._groups(sizes, length // sizes.steps):
                run(group, window, arrays)
        self.step = end

    def _taped(self, moments: Moments) -> Iterator[tuple[Sizes, Window, Array]]:
        """Filter all the readings, and give the tape of each window and group of items, last window first."""
        run, length, starts = FILTER.loaded(), self.plan.window(self.steps), list[Array]()
        firsts, slots = range(0, self.steps, length), min(length, self.steps) + 1
        count = max(min(GROUP_NUMBERS // (slots * self.plan.slot), self.items), 1)
        self._run_to(max(firsts, default=0), moments, length, starts)
        tape = _aligned(count, slots, self.plan.slot)
        for first in reversed(firsts):
            if first == firsts[-1]:
                arrays = self._arrays(self.beliefs, self.totals, tape, moments, first)
            else:
                arrays = self._arrays(starts.pop(), self.totals.copy(), tape, self._moments((), 0), 0)
            sizes, window = self._window(first, min(first + length, self.steps))
            for group in self._groups(sizes, count):
                run(group, window, arrays)
                yield group, window, tape
        self.step = self.steps
