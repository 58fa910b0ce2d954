"""Finding the axes along which a graph's products stay the same if one side is multiplied by R and the other by R⁻ᵀ."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gaussnode.models.graph.blocks import Block
from gaussnode.models.graph.model import GaussianFactor, Graph, Variable, axes_of
from gaussnode.models.graph.named import Axis, without

# The search for R takes up to the fourth power of its size, which then outweighs the sweeps that it saves.
LARGEST_TURN = 128

Place = tuple[Variable, Axis]


class Turned(NamedTuple):
    """One variable's part in a symmetry. A sign of 1 is R, and −1 is R⁻ᵀ."""

    variable: Variable
    axis: Axis
    sign: int
    plate: Axis | None = None
    """A second axis, as a transition matrix has. The belief is independent along it, and stays so."""
    plate_sign: int = 0


def symmetries_of(graph: Graph, block_of: Mapping[Variable, Block]) -> Iterator[list[Turned]]:
    links: dict[Place, list[tuple[Place, int]]] = {}
    pinned: set[Place] = set()
    for factor in graph.gaussian_factors():
        for first, second, sign in _links(factor, pinned):
            links.setdefault(first, []).append((second, sign))
            links.setdefault(second, []).append((first, sign))
    visited: set[Place] = set()
    for origin in (each for each in links if each not in visited):
        signs, queue, holds = {origin: 1}, [origin], True
        for place in queue:
            for other, sign in links[place]:
                queue += [other] * (other not in signs)
                holds &= signs.setdefault(other, signs[place] * sign) == signs[place] * sign
        visited.update(signs)
        can_move = all(variable.free and variable.data is None for variable, _ in signs) and pinned.isdisjoint(signs)
        if holds and can_move and origin[1].size <= LARGEST_TURN and len(set(signs.values())) == 2:
            members = [_turned(graph, block_of[each], each, signs) for each in dict.fromkeys(dict(signs.keys()))]
            if all(members):
                yield [each for each in members if each]


def _links(factor: GaussianFactor, pinned: set[Place]) -> Iterator[tuple[Place, Place, int]]:
    """Axes that must turn alike (1), or oppositely (−1). Those that cannot turn are added to `pinned`."""
    for term in factor.log_precision.terms if factor.log_precision else ():
        pinned.update((each.variable, axis) for each in term.readings for axis in each.variable.axes)
    for term in factor.residual.terms[1:]:
        places: dict[Axis, list[Place]] = {axis: [] for axis in (*factor.axes, *term.summed)}
        for variable, binding in term.readings:
            pinned.update((variable, axis) for axis, index in binding if not isinstance(index, Axis))
            for axis, index in binding:
                for bound in axes_of(index):
                    places[bound].append((variable, axis))
        for axis, found in places.items():
            found += [(factor.variable, axis)] * (axis in factor.variable.axes)
            if len(found) == 2 and axis not in factor.choice:
                yield found[0], found[1], -1 if axis in term.summed else 1
            else:
                pinned.update(found)


def _turned(graph: Graph, block: Block, variable: Variable, signs: Mapping[Place, int]) -> Turned | None:
    """None if its belief or its prior has no form that turns."""
    axes = [axis for own, axis in signs if own is variable]
    full = without(axes, block.along[variable, variable])
    plates, factors = without(axes, full), [each for each in graph.gaussian_factors() if each.variable is variable]
    if len(full) != 1 or len(plates) > 1 or any(each.paired for each in factors):
        return None
    if not plates:
        return Turned(variable, full[0], signs[variable, full[0]])
    is_plain = all(
        not (each.known or each.selector or each.masks or without(each.precision_axes, tuple(axes))) for each in factors
    )
    return (
        Turned(variable, full[0], signs[variable, full[0]], plates[0], signs[variable, plates[0]]) if is_plain else None
    )
