"""Arrays whose axes meet by name. An array that lacks an axis is the same all along it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gaussnode.engines.protocol import Array


@dataclass(eq=False)
class Axis:
    name: str
    size: int

    @cached_property
    def twin(self) -> "Axis":
        """The second copy of this axis, as in a covariance."""
        return Axis(self.name + "′", self.size)


Axes = tuple[Axis, ...]


class Named(NamedTuple):
    values: Array
    axes: Axes
    constant: bool = False
    """Whether it is data, so that what is computed from it alone may be kept."""

    def renamed(self, names: Mapping[Axis, Axis]) -> "Named":
        return Named(self.values, tuple([names.get(axis, axis) for axis in self.axes]), self.constant)


def size_of(axes: Iterable[Axis]) -> int:
    return math.prod([axis.size for axis in axes])


def shape_of(axes: Iterable[Axis]) -> tuple[int, ...]:
    return tuple([axis.size for axis in axes])


def union(*groups: Iterable[Axis]) -> Axes:
    return tuple(dict.fromkeys([axis for group in groups for axis in group]))


def without(axes: Iterable[Axis], others: Axes) -> Axes:
    return tuple([axis for axis in axes if axis not in others])


def among(axes: Iterable[Axis], others: Axes) -> Axes:
    return tuple([axis for axis in axes if axis in others])


def longest_last(axes: Iterable[Axis]) -> Axes:
    """The order in memory that gives elementwise work its longest inner loops."""
    return tuple(sorted(axes, key=lambda axis: axis.size))


def twins(axes: Iterable[Axis]) -> dict[Axis, Axis]:
    return {axis: axis.twin for axis in axes}
