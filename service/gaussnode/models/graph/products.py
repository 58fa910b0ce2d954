"""The variance of a sum of products of Gaussians, written out as products of means and covariances.

For independent x and w, Var(xw) = Var x·Var w + Var x·⟨w⟩² + ⟨x⟩²·Var w: each belief that two terms share gives its
covariance or its means, and at least one gives its covariance. Nothing is subtracted, so no digits are lost far from
the origin. Each product is linear in each slot, so a message is the same product with that slot left out.
"""

from collections.abc import Iterator, Mapping
from itertools import combinations, combinations_with_replacement
from typing import NamedTuple

from gaussnode.models.graph.blocks import Block
from gaussnode.models.graph.model import Binding, Index, Reading, Sum, Term, Variable, axes_of, bound_axes
from gaussnode.models.graph.named import Axes, Axis, twins, without


class Pair(NamedTuple):
    """Names a covariance. It has the axes of `first`, and twins of those of `second` that are not only diagonal."""

    first: Variable
    second: Variable
    lagged: bool = False
    """In a chain: between each step and the one before."""


class Covariance(NamedTuple):
    pair: Pair
    binding: Binding

    @property
    def axes(self) -> Axes:
        return bound_axes(self.binding)


class Equal(NamedTuple):
    """1 where two indices agree. Elsewhere they pick entries that are independent."""

    first: Index
    second: Index

    @property
    def axes(self) -> Axes:
        return tuple(dict.fromkeys(axes_of(self.first) + axes_of(self.second)))


Slot = Reading | Covariance | Equal


class Product(NamedTuple):
    constant: float
    slots: list[Slot]
    summed: Axes
    mirrored: int = 0
    """If a term meets itself: how many means come first. Their copies follow, and have the same gradients."""


def variance_products(terms: Sum, paired: Axis | None, block_of: Mapping[Variable, Block]) -> Iterator[Product]:
    """With a `paired` axis they give a matrix, whose symmetric part is the covariance along it."""
    for (index, first), (other, second) in combinations_with_replacement(enumerate(terms.terms), 2):
        copies = twins([*second.summed, *([paired] if paired else [])])
        readings = tuple(each.replaced(copies) for each in second.readings)
        second = Term(second.constant * (1 + (index != other)), readings, tuple(copies[each] for each in second.summed))
        shared = [
            (at, len(first.readings) + other_at)
            for at, a in enumerate(first.readings)
            for other_at, b in enumerate(readings)
            if a.variable.latent and block_of[a.variable] is block_of.get(b.variable)
        ]
        for count in range(1, len(shared) + 1):
            for chosen in combinations(shared, count):
                yield _product(first, second, chosen, block_of)._replace(
                    mirrored=(len(readings) - count) * (index == other)
                )


def _product(
    first: Term, second: Term, chosen: tuple[tuple[int, int], ...], block_of: Mapping[Variable, Block]
) -> Product:
    """The `chosen` pairs of readings, by their places in both terms, give covariances."""
    readings, summed = [*first.readings, *second.readings], first.summed + second.summed

    def oriented(places: tuple[int, int]) -> tuple[Reading, Reading, Axes]:
        a, b = (readings[at] for at in places)
        along = block_of[a.variable].along
        if (a.variable, b.variable) not in along or (_is_lagged(a, b) and _is_delayed(a)):
            a, b = b, a
        return a, b, along[a.variable, b.variable]

    # Along a diagonal, a sum over one index of the pair leaves only the entry where it equals the other.
    for places in chosen:
        for axis in oriented(places)[2]:
            indices = [readings[at].at(axis) for at in places]
            for old, new in (indices[::-1], indices):
                if isinstance(old, Axis) and old in summed and old not in axes_of(new):
                    readings, summed = [each.replaced({old: new}) for each in readings], without(summed, (old,))
                    break
    slots: list[Slot] = [each for at, each in enumerate(readings) if all(at not in places for places in chosen)]
    for a, b, along in map(oriented, chosen):
        others = tuple((axis.twin, index) for axis, index in b.binding if axis not in along)
        slots.append(Covariance(Pair(a.variable, b.variable, is_lagged := _is_lagged(a, b)), a.binding + others))
        steps = a.variable.chain.along if a.variable.chain and is_lagged else None
        slots += [Equal(a.at(axis), b.at(axis)) for axis in along if a.at(axis) != b.at(axis) and axis is not steps]
    return Product(first.constant * second.constant, slots, summed)


def _is_delayed(reading: Reading) -> bool:
    chain = reading.variable.chain
    return chain is not None and getattr(reading.at(chain.along), "variable", None) is chain.previous


def _is_lagged(first: Reading, second: Reading) -> bool:
    return _is_delayed(first) != _is_delayed(second)
