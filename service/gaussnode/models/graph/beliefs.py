"""The data of a graph, and one state of the beliefs about its latent variables."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from operator import is_
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.engines.protocol import Array
from gaussnode.models.graph.algebra import Algebra, View
from gaussnode.models.graph.blocks import Block, Source
from gaussnode.models.graph.families import IMPOSSIBLE, Categorical, Conjugate, cost_of_data
from gaussnode.models.graph.gaussians import Spread, Vectors
from gaussnode.models.graph.model import Binding, GaussianFactor, Graph, Index, Reading, Variable
from gaussnode.models.graph.named import Axes, Axis, Named, longest_last
from gaussnode.models.graph.products import Covariance, Equal, Pair, Slot, variance_products
from gaussnode.models.graph.tape import Tape

T = TypeVar("T")


class Problem:
    """What every start of a fit shares."""

    def __init__(self, runner: Runner, graph: Graph, blocks: list[Block], fixed: Sequence[Source]) -> None:
        self.runner, self.graph, self.blocks, self.algebra = runner, graph, blocks, Algebra(runner.device)
        self.block_of = {variable: block for block in blocks for variable in block.variables}
        self.fixed = [self.uploaded_source(source) for source in fixed]
        self.products = cache(lambda terms, paired: list(variance_products(terms, paired, self.block_of)))
        self.data, self.moments, self.view = cache(self._data), cache(self._moments), cache(self._view)
        self.known, self.known_log = cache(self._known), cache(self._known_log)
        self.known_costs = {each: cost_of_data(each) for each in graph.variables}
        self.recordings = defaultdict[object, list[_Recording]](list)
        self.unknown: Vectors = {}
        for variable in (each for each in graph.variables if each.latent and each.data is not None):
            axes = variable.plates if variable.family == "categorical" else variable.axes
            self.unknown[variable] = self.uploaded(1.0 * unknown_entries(graph, variable), axes)

    def close(self) -> None:
        """Its caches refer back to it, so the data would otherwise stay until the garbage collector came by."""
        vars(self.algebra).clear()
        vars(self).clear()

    def uploaded(self, values: Array, axes: Axes) -> Named:
        order = longest_last(axes)
        laid = np.asarray(np.transpose(values, [axes.index(axis) for axis in order]), order="C")
        return Named(self.runner.to_device(laid), order, True)

    def uploaded_source(self, source: Source) -> Source:
        return source._replace(loadings={each: self.uploaded(*named[:2]) for each, named in source.loadings.items()})

    def _data(self, variable: Variable) -> Named:
        """With 0 for each null. A categorical's are indices."""
        values = 1.0 * variable.make() if variable.make else variable.data
        assert values is not None
        values = np.where(np.isnan(values), 0.0, values) if variable.has_nulls else values
        if variable.family == "input":
            # It mostly goes into matrix products, which take it as it lies.
            return Named(self.runner.to_device(np.asarray(values)), variable.axes, True)
        if variable.family == "categorical":
            return self.uploaded(values.astype(np.int64), variable.plates)
        return self.uploaded(values, variable.axes)

    def _moments(self, variable: Variable) -> tuple[Array, Array]:
        """The mean and variance of its data along the rows. Each other plate, and `over`, may have its own units."""
        assert variable.data is not None
        rows = self.graph.rows  # Pooled rows have an axis of their own, with the same name.
        along = [axis for axis in variable.plates if rows and axis.name == rows.name] or variable.plates
        dimensions, seen = tuple(map(variable.axes.index, along)), ~np.isnan(variable.data)

        def average(values: Array) -> Array:
            count = np.maximum(seen.sum(dimensions, keepdims=True), 1)
            result: Array = np.sum(values, dimensions, where=seen, keepdims=True) / count
            return result

        mean = average(variable.data)
        return mean, average((variable.data - mean) ** 2)

    def index(self, index: Index) -> Named:
        return self.algebra.positions(index) if isinstance(index, Axis) else self.known(index)

    def _view(self, binding: Binding, present: Axes) -> View:
        bound = {axis: to if isinstance(to, Axis) else self.known(to) for axis, to in binding if axis in present}
        return View(self.algebra, bound)

    def gather(self, named: Named, binding: Binding) -> Named:
        return self.view(binding, named.axes).gather(named)

    def diagonal(self, matrix: Named, variable: Variable, paired: Axis | None = None) -> Named:
        """Of a matrix between a variable's entries, along every axis but `paired`."""
        same = ((each, each if axis is paired else axis) for axis in variable.axes for each in (axis, axis.twin))
        return self.gather(matrix, tuple(same))

    def scatter(self, named: Named, binding: Binding) -> Named:
        return self.view(binding, tuple([axis for axis, _ in binding])).scatter(named)

    def _known(self, slot: Reading | Equal) -> Named:
        if isinstance(slot, Equal):
            return self.algebra.equal(*map(self.index, slot))._replace(constant=True)
        return self.gather(self.data(slot.variable), slot.binding)

    def _known_log(self, reading: Reading) -> Named:
        variable = reading.variable
        assert variable.data is not None
        if variable.family == "wishart":
            logs = self.uploaded(np.linalg.slogdet(variable.data)[1] / variable.axes[-1].size, variable.plates)
        else:
            logs = self.uploaded(np.where(variable.data > 0, np.log(variable.data), IMPOSSIBLE), variable.axes)
        return self.gather(logs, reading.binding)


def unknown_entries(graph: Graph, variable: Variable) -> Array:
    """The nulls that have a belief. The others are in rows that a mask integrates out."""
    assert variable.data is not None
    nulls: Array = np.isnan(variable.data)
    if variable.family == "gaussian" and not variable.chain:
        (factor,) = (each for each in graph.factors if each.variable is variable)
        for mask in factor.masks:
            assert mask.variable.data is not None
            nulls = nulls & (mask.variable.data[..., None] > 0)
    return nulls


class Beliefs:
    """A belief is never changed, only replaced. So a copy is cheap, and what was computed from one may be kept."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.algebra = problem, problem.algebra
        self.means: Vectors = {}
        self.spreads: dict[Block, Spread] = {}
        self.conjugates: dict[Variable, Conjugate] = {}
        self.categoricals: dict[Variable, Categorical] = {}
        self.assumed: dict[GaussianFactor, Named] = {}
        """At the start: squared errors that stand in for a factor's own."""
        self._kept: dict[object, tuple[list[object], Named]] = {}

    def copy(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = {name: value.copy() if type(value) is dict else value for name, value in vars(self).items()}
        return twin

    def planned(self, function: Callable[..., T], *arguments: Hashable) -> T:
        """`function(self, *arguments)`, from a recording of it on beliefs with the same axes."""
        if self.assumed:
            return function(self, *arguments)
        recordings = self.problem.recordings[function, arguments]
        for recording in recordings:
            if (inputs := recording.inputs_in(self)) is not None:
                break
        else:
            recorder = _Recorder(self)
            player = recorder.tape.player(function(recorder, *arguments))
            recordings.insert(0, recording := _Recording(recorder.reads, player))
            inputs = recorder.inputs
        result: T = recording.play(inputs)
        return result

    def kept(
        self, function: Callable[..., Named], subject: Hashable, variables: Sequence[Variable], means_only: bool = False
    ) -> Named:
        """`planned`, or its last result if the beliefs about these variables are the ones that it was made from."""
        held: list[object] = [*map(self.mean, variables)]
        if not means_only:
            held += map(self.spreads.get, map(self.problem.block_of.get, variables))  # type: ignore[arg-type]
        last = self._kept.get(key := (function, subject))
        if last is None or not all(map(is_, last[0], held)):
            last = self._kept[key] = held, self.planned(function, subject)
        return last[1]

    def mean(self, variable: Variable) -> Named:
        return self.means.get(variable) or (self.conjugates.get(variable) or self.categoricals[variable]).mean

    def log_mean(self, variable: Variable) -> Named:
        return self.conjugates[variable].log_mean

    def transitions(self, variable: Variable) -> Named | None:
        return self.categoricals[variable].transitions

    def covariance(self, pair: Pair) -> Named:
        block = self.problem.block_of[pair.first]
        spread = self.spreads[block]
        return spread.covariances.get(pair) or spread.covariance(self.algebra, pair, block.along[pair[:2]])

    def variance(self, variable: Variable, paired: Axis | None = None) -> Named:
        """Or its covariance along the `paired` axis."""
        return self.problem.diagonal(self.covariance(Pair(variable, variable)), variable, paired)

    def read(self, slot: Slot) -> Named:
        if isinstance(slot, Covariance):
            return self.problem.gather(self.covariance(slot.pair), slot.binding)
        if isinstance(slot, Equal) or not slot.variable.latent:
            return self.problem.known(slot)
        return self.problem.gather(self.mean(slot.variable), slot.binding)

    def read_log(self, reading: Reading) -> Named:
        if not reading.variable.latent:
            return self.problem.known_log(reading)
        return self.problem.gather(self.log_mean(reading.variable), reading.binding)


# A method of `Beliefs`, its arguments, and the axes of what it gave, or None if it gave nothing.
_Read = tuple[Callable[..., Named | None], tuple[Any, ...], Axes | None]


class _Recording(NamedTuple):
    reads: list[_Read]
    play: Callable[[Sequence[Array]], Any]

    def inputs_in(self, beliefs: Beliefs) -> list[Array] | None:
        """None if it was made for other axes: a covariance, for one, has none until its first update."""
        inputs = []
        for method, arguments, axes in self.reads:
            named = method(beliefs, *arguments)
            if (named and named.axes) != axes:
                return None
            if named:
                inputs.append(named.values)
        return inputs


class _Recorder(Beliefs):
    """Stands for some beliefs, and makes each array that is read from them an input of a tape."""

    def __init__(self, beliefs: Beliefs) -> None:
        self.problem, self.algebra, self.assumed = beliefs.problem, beliefs.algebra, {}
        self.beliefs, self.tape = beliefs, Tape()
        self.reads: list[_Read] = []
        self.inputs: list[Array] = []
        self._given: dict[object, Named | None] = {}

    def _input(self, method: Callable[..., Named | None], *arguments: object) -> Any:
        if (key := (method, *arguments[:2])) not in self._given:
            named = method(self.beliefs, *arguments)
            self.reads.append((method, arguments, named.axes if named else None))
            self.inputs += [named.values] if named else []
            self._given[key] = named and Named(self.tape.input(), named.axes)
        return self._given[key]

    def planned(self, function: Callable[..., T], *arguments: Hashable) -> T:
        return function(self, *arguments)

    def kept(
        self, function: Callable[..., Named], subject: Hashable, variables: Sequence[Variable], means_only: bool = False
    ) -> Named:
        if not variables:
            return self.beliefs.kept(function, subject, variables)
        return cast("Named", self._input(Beliefs.kept, function, subject, variables, means_only))

    def mean(self, variable: Variable) -> Named:
        return cast("Named", self._input(Beliefs.mean, variable))

    def log_mean(self, variable: Variable) -> Named:
        return cast("Named", self._input(Beliefs.log_mean, variable))

    def transitions(self, variable: Variable) -> Named | None:
        return cast("Named | None", self._input(Beliefs.transitions, variable))

    def covariance(self, pair: Pair) -> Named:
        return cast("Named", self._input(Beliefs.covariance, pair))
