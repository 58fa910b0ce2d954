"""A linear Gaussian chain with readings: its filter, its smoother, and the gradient of its likelihood.

    x₀ ~ N(mean, root·rootᵀ), or flat
    xₜ₊₁ = matrix·xₜ + offset + noise·w      the transition
    yₜ = matrix·xₜ + offset + noise·e        the observation, with w and e standard normal

The time loops take a window of steps at a time. Between windows a caller may stop them, and matrices that vary are made
for one window only. A pass backward runs the filter again for each earlier stretch of steps, so that its tape is short.
"""

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from gaussnode.compiling import Kernel
from gaussnode.engines.kernels.vectors import BYTES, LANES
from gaussnode.engines.protocol import Array
from gaussnode.models.series import layout
from gaussnode.models.series.backward import SMOOTH, Backward
from gaussnode.models.series.collapse import Collapsed, collapsed
from gaussnode.models.series.forward import FILTER, Forward
from gaussnode.models.series.layout import Sizes, Window, padded
from gaussnode.models.series.score import SCORE, Score, most_columns

# The numbers in the matrices of a window, were they all to vary. It is a few milliseconds of work.
WINDOW_NUMBERS = 2**20
# The tape of one stretch of steps, or of several short series. What is used of it stays in an L2 cache.
TAPE_NUMBERS = 2**18
# A series of up to so many stretches is taped whole, since an L3 cache is still faster than filtering twice.
WHOLE_TAPES = 4
_NOTHING = np.empty((1, 1, 0))


class Linear(NamedTuple):
    """matrix·x + offset + noise·w. Each starts with the axes (items, steps), and either may have length 1."""

    matrix: Array
    offset: Array
    noise: Array
    """A root (…, rows, up to as many columns) of the covariance. An observation's may be independent sds (…, rows)."""

    def at(self, steps: slice) -> "Linear":
        return Linear(*(during(each, steps) for each in self))


_NO_EQUATION = Linear(_NOTHING, _NOTHING, _NOTHING)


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

    def capacity(self, noises: int) -> int:
        """Spare columns let several steps share one compression, and lengthen every row."""
        return max(padded(self.states + LANES), self.states + noises)

    @property
    def width(self) -> int:
        return padded(self.states + self.capacity(self.states))

    @property
    def slot(self) -> int:
        return (3 * self.states + 2 * self.readings + 3) * (self.width + LANES)

    @property
    def window(self) -> int:
        """In steps."""
        return max(WINDOW_NUMBERS // (self.states + self.readings + 2) ** 2, 1)

    def stretch(self, steps: int) -> int:
        """The steps that are taped at once. The belief before each stretch is kept, so they must not be too many."""
        if 0 < steps * self.slot <= WHOLE_TAPES * TAPE_NUMBERS:
            return steps
        return max(TAPE_NUMBERS // self.slot, math.isqrt(steps) // 4, 1)

    def item_numbers(self, steps: int = 0) -> int:
        """What is held for each item. `steps` are those of a pass backward."""
        stretches = 2 * steps // self.stretch(steps)
        return ((self.states + 2) * (stretches + 3) + (self.width + 1) * (steps > 0)) * (self.width + LANES)

    def shared_numbers(self, steps: int = 0) -> int:
        """What is held once."""
        tape = max((min(self.stretch(steps), steps) + 2) * self.slot, TAPE_NUMBERS)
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
    used = root.any(axis=tuple(range(root.ndim - 1)))
    return root if used.all() else root[..., used]


class Solver:
    """Runs along a chain from its start. `checkpoint` is called every few milliseconds, and may raise."""

    def __init__(self, chain: Chain, checkpoint: Callable[[], None], gate: Array | None = None) -> None:
        """`gate` (M + 1) has the squared distance past which a step is a gap, by its degrees of freedom."""
        self.chain, self.checkpoint, self.gate = chain, checkpoint, _NOTHING if gate is None else gate[None, None]
        (self.items, self.steps, readings), states = chain.y.shape, chain.states
        self.plan, self.step = Plan(states, readings), 0
        self.may_collapse, self.collapsed = False, list[Collapsed | None]()
        self.work = _aligned(1, 1, layout.work_numbers(states, readings, self.plan.width))
        self.totals = np.full((self.items, 1, 2), -1.0)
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
        return np.asarray(np.isnan(self.log_likelihood) | ~finite)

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
        moments, self.may_collapse = self._moments(wanted, self.steps), self._is_worth_collapsing(wanted)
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
        moments, carried = self._moments([*wanted, "mean"], self.steps), self._zeros(self.plan.width + 2)
        self.may_collapse = self._is_worth_collapsing(wanted)

        def arrays(first: int, tape: Array) -> Backward:
            return Backward(carried, tape, self.work, *(each[:, first:] for each in moments[:4]))

        self._run_back(SMOOTH, Moments(_NOTHING, _NOTHING, _NOTHING, *moments[3:]), arrays)
        return moments

    def score(self, transition: Sums, observation: Sums) -> None:
        """Run over all the readings, and add to these sums. Those of the transition may be step by step."""
        carried = np.zeros((self.items, 1, self.plan.states * (most_columns(*self.plan) + LANES)))

        def arrays(first: int, tape: Array) -> Score:
            moves = (during(each, slice(max(first - 1, 0), None)) for each in transition)
            return Score._make((carried, tape, self.work, *moves, *observation))

        self._run_back(SCORE, Moments(*[_NOTHING] * len(Moments._fields)), arrays)

    def _is_worth_collapsing(self, wanted: Collection[str]) -> bool:
        needs_each = self.gate.size or "predicted" in wanted or "surprise" in wanted
        return self.plan.readings >= 2 * self.plan.states + 2 and not needs_each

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

    def _window(self, first: int, last: int, predicts: bool = False) -> tuple[tuple[int, ...], Window, Array | float]:
        """With the first fields of its `Sizes`, and the part of the log-likelihood that its readings omit."""
        chain, plan, steps, has_readings = self.chain, self.plan, slice(first, last), first < self.steps
        transition = chain.transition(slice(max(first - 1, 0), last - 1)) if last > 1 else _NO_EQUATION
        matrix, offset, noise = chain.observation(steps) if has_readings or predicts else _NO_EQUATION
        if noise.ndim == 4 and np.count_nonzero(noise) == np.count_nonzero(sds := noise.diagonal(0, 2, 3)):
            noise = np.abs(sds)
        y = chain.y[:, steps] if has_readings else np.full((1, 1, plan.readings), np.nan)
        omitted: Array | float = 0.0
        if self.may_collapse and matrix.shape[:2] == noise.shape[:2] == (1, 1) and not np.isnan(y).any():
            # A window of one step looks constant even where the matrices vary.
            if not self.collapsed or y.shape[1] == 1:
                self.collapsed = [collapsed(matrix[0, 0], noise[0, 0])]
            if fewer := self.collapsed[0]:
                (y, omitted), matrix = fewer.readings(y - offset), fewer.matrix[None, None]
                offset, noise = np.zeros((1, 1, plan.states)), np.ones((1, 1, plan.states))
        is_correlated, root = noise.ndim == 4, _used_columns(transition.noise)
        sources = np.count_nonzero(noise.any(axis=2) if is_correlated else noise, axis=2)
        is_exact = (sources < noise.shape[2]).any(axis=1)[:, None, None]
        noises = (root.shape[-1], noise.shape[-1] * is_correlated)
        assert noises[0] <= plan.states, "The loops check no bounds."
        assert noises[1] <= plan.readings
        sizes = (plan.states, y.shape[2], plan.width, plan.capacity(noises[0]), *noises, first)
        return sizes, Window(*map(_flat, (y, *transition[:2], root, matrix, offset, noise, is_exact))), omitted

    def _arrays(self, beliefs: Array, totals: Array, tape: Array, moments: Moments, skipped: int) -> Forward:
        results = (each[:, skipped:] for each in (*moments[:3], *moments[4:]))
        return Forward(beliefs, totals, tape, self.work, self.gate, *results)

    def _groups(self, sizes: tuple[int, ...], count: int, begin: int, end: int) -> Iterator[Sizes]:
        """These steps of a window, for so many items at a time."""
        for first in range(0, self.items, count):
            self.checkpoint()
            yield Sizes._make((*sizes, first, min(first + count, self.items), begin, end))

    def _run_to(self, end: int, moments: Moments) -> None:
        """With no tape."""
        start, length, tape = self.step, self.plan.window, _aligned(1, 2, self.plan.slot)
        for first in range(start, end, length):
            steps = min(length, end - first)
            sizes, window, omitted = self._window(first, first + steps, moments.predicted_mean.size > 0)
            self.totals[:, 0, layout.LOG_LIKELIHOOD] += omitted
            arrays = self._arrays(self.beliefs, self.totals, tape, moments, first - start)
            for group in self._groups(sizes, length // steps, 0, steps):
                FILTER(group, window, arrays)
        self.step = end

    def _run_back(self, loop: Kernel, moments: Moments, arrays_for: Callable[[int, Array], object]) -> None:
        """Filter all the readings, and run `loop` on the tape of each stretch, last first.

        `arrays_for` gives its arrays, from the first step of a window and the tape.
        """
        plan = self.plan
        stretch = min(plan.stretch(self.steps), max(self.steps, 1))
        length, count = max(plan.window // stretch, 1) * stretch, max(TAPE_NUMBERS // (stretch * plan.slot), 1)
        tape, starts = _aligned(min(count, self.items), stretch + 1, plan.slot), list[Array]()
        windows = [(first, min(length, self.steps - first)) for first in range(0, self.steps, length)]
        for first, steps in windows:
            sizes, window, omitted = self._window(first, first + steps)
            self.totals[:, 0, layout.LOG_LIKELIHOOD] += omitted
            arrays = self._arrays(self.beliefs, self.totals, tape, moments, first)
            back = arrays_for(first, tape)
            for begin in range(0, steps, stretch):
                is_last = first + begin + stretch >= self.steps
                starts += [] if is_last else [self.beliefs.copy()]
                for group in self._groups(sizes, count, begin, min(begin + stretch, steps)):
                    FILTER(group, window, arrays)
                    if is_last:
                        loop(group, window, back)
        beliefs, totals = np.empty_like(self.beliefs), self.totals.copy()
        again = self._arrays(beliefs, totals, tape, self._moments((), 0), 0)
        for first, steps in reversed(windows if starts else []):
            if first != windows[-1][0]:
                (sizes, window, _), back = self._window(first, first + steps), arrays_for(first, tape)
            for begin in reversed(range(0, min(steps, self.steps - first - stretch), stretch)):
                beliefs[...] = starts.pop()
                for group in self._groups(sizes, count, begin, begin + stretch):
                    FILTER(group, window, again)
                    loop(group, window, back)
        self.step = self.steps
