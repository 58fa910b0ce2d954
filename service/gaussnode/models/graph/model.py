"""A graph that has passed its checks: variables, and for each the factor that is its density given its parents."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from gaussnode.engines.protocol import Array
from gaussnode.models.graph.named import Axes, Axis, union

Family: TypeAlias = Literal["input", "gaussian", "gamma", "wishart", "dirichlet", "categorical"]


@dataclass(eq=False)
class Variable:
    name: str
    family: Family
    plates: Axes
    over: Axis | None = None
    data: Array | None = None
    """On the host, with NaN for a null."""
    has_nulls: bool = False
    latent: bool = False
    """Whether it has a belief. With `data` too, that is about its nulls."""
    fixed: bool = False
    """Whether its belief was sent, and stays as it is."""
    prior: tuple[float, ...] = ()
    chain: "Chain | None" = None
    make: Callable[[], Array] | None = None
    """Gives the data of a variable that the request implies."""

    @cached_property
    def axes(self) -> Axes:
        if self.over is None:
            return self.plates
        return (*self.plates, self.over, self.over.twin) if self.family == "wishart" else (*self.plates, self.over)

    @property
    def is_uncertain(self) -> bool:
        return self.latent or self.has_nulls

    @property
    def free(self) -> bool:
        return self.latent and not self.fixed

    @property
    def whole(self) -> "Reading":
        return Reading(self, tuple(zip(self.axes, self.axes, strict=True)))


class Reading(NamedTuple):
    """A variable as a term sees it. Each of its axes is bound to an axis of the term, or to an observed index."""

    variable: Variable
    binding: "Binding"

    @property
    def axes(self) -> Axes:
        return bound_axes(self.binding)

    def at(self, axis: Axis) -> "Index":
        return dict(self.binding)[axis]

    def replaced(self, changes: "Mapping[Axis, Index]") -> "Reading":
        return Reading(self.variable, rebound(self.binding, changes))


Index: TypeAlias = Axis | Reading
Binding: TypeAlias = tuple[tuple[Axis, Index], ...]


def axes_of(index: Index) -> Axes:
    return (index,) if isinstance(index, Axis) else index.axes


def bound_axes(binding: Binding) -> Axes:
    return union(*[axes_of(index) for _, index in binding])


def rebound(binding: Binding, changes: Mapping[Axis, Index]) -> Binding:
    return tuple((axis, changes.get(to, to) if isinstance(to, Axis) else to.replaced(changes)) for axis, to in binding)


class Chain(NamedTuple):
    along: Axis
    starts: frozenset[int]
    """The steps that begin a sequence."""
    previous: Variable
    """The index of the step before each."""

    def is_start(self) -> Array:
        found = np.zeros(self.along.size, bool)
        found[list(self.starts)] = True
        return found

    def is_later(self) -> Array:
        return ~self.is_start()


class Term(NamedTuple):
    constant: float
    readings: tuple[Reading, ...]
    summed: Axes = ()
    """Axes of this term alone."""


@dataclass(eq=False)
class Sum:
    """Terms that are added up: a residual, or a log-precision."""

    terms: list[Term]

    @cached_property
    def axes(self) -> Axes:
        found = (axis for term in self.terms for each in term.readings for axis in each.axes if axis not in term.summed)
        return union(found)

    @cached_property
    def latents(self) -> list[Variable]:
        variables = (each.variable for term in self.terms for each in term.readings)
        return list(dict.fromkeys(each for each in variables if each.latent))


@dataclass(eq=False)
class Factor:
    """The density of a Gaussian or a categorical. A chain has two: for the starts of sequences, and for other steps."""

    variable: Variable
    masks: list[Reading]
    """Inputs that are 1 at the entries that count."""
    selector: Reading | None = None
    """The latent categorical that it reads. That one's `over` is bound to a new axis, the `choice`."""

    @cached_property
    def choice(self) -> Axes:
        return axes_of(self.selector.binding[-1][1]) if self.selector else ()


@dataclass(eq=False)
class GaussianFactor(Factor):
    residual: Sum = field(kw_only=True)
    """The variable, which is the first term, less its mean."""
    constant: float = 1.0
    known: list[Reading] = field(default_factory=list)
    """The inputs in its precision, which is the product of `constant`, these, and one of the next two."""
    precision: Reading | None = None
    """A Gamma or a Wishart."""
    log_precision: Sum | None = None

    @cached_property
    def axes(self) -> Axes:
        return self.variable.axes + self.choice

    @cached_property
    def paired(self) -> Axis | None:
        """The axis along which the precision is a full matrix."""
        return self.variable.over if self.precision and self.precision.variable.family == "wishart" else None

    @cached_property
    def precision_axes(self) -> Axes:
        return self.log_precision.axes if self.log_precision else self.precision.axes if self.precision else ()

    @cached_property
    def sums(self) -> list[Sum]:
        return [self.residual, self.log_precision] if self.log_precision else [self.residual]

    @cached_property
    def latents(self) -> list[Variable]:
        others = [each.variable for each in (self.selector, self.precision) if each and each.variable.latent]
        return [variable for each in self.sums for variable in each.latents] + others


@dataclass(eq=False)
class CategoricalFactor(Factor):
    probabilities: Reading = field(kw_only=True)

    @property
    def is_transition(self) -> bool:
        """Whether it selects by its own step before."""
        return self.selector is not None and self.selector.variable is self.variable

    @cached_property
    def latents(self) -> list[Variable]:
        variables = [self.variable, self.probabilities.variable] + ([self.selector.variable] if self.selector else [])
        return [each for each in dict.fromkeys(variables) if each.latent]


@dataclass(eq=False)
class Graph:
    variables: list[Variable]
    """Parents first."""
    factors: list[GaussianFactor | CategoricalFactor]
    """In that order, and none for a fixed variable."""
    rows: Axis | None

    @cached_property
    def factors_with(self) -> dict[Variable, list[GaussianFactor | CategoricalFactor]]:
        return {each: [factor for factor in self.factors if each in factor.latents] for each in self.variables}

    @cached_property
    def lasting(self) -> list[Variable]:
        """The variables of a stored state."""
        return [each for each in self.variables if each.latent and (each.fixed or not self.is_local(each))]

    def gaussian_factors(self) -> Iterator[GaussianFactor]:
        return (factor for factor in self.factors if isinstance(factor, GaussianFactor))

    def is_local(self, variable: Variable) -> bool:
        """Whether it belongs to these rows, and says nothing of new ones."""
        return variable.data is not None or self.rows in variable.axes
