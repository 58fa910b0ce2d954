"""What a graph's sweep will cost, from its plates alone."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gaussnode.errors import refusal
from gaussnode.models.graph.blocks import Block
from gaussnode.models.graph.model import CategoricalFactor, GaussianFactor, Graph, Variable, axes_of
from gaussnode.models.graph.named import Axes, Axis, among, size_of, twins, union, without
from gaussnode.models.graph.planning import steps_for
from gaussnode.models.graph.products import Covariance, Product, Slot, variance_products

MOST_PRODUCTS = 1000


class Size(NamedTuple):
    dimension: int
    """Of the largest matrix that is factorised."""
    work: int
    """The operations of one sweep."""
    held: int
    """The numbers in one state of the beliefs, with what is kept beside them."""
    widest: int
    """The numbers in the largest temporary."""
    contractions: int


def size_of_sweep(graph: Graph, blocks: list[Block]) -> Size:
    block_of = {variable: block for block in blocks for variable in block.variables}
    products = {
        factor: [each for terms in factor.sums for each in variance_products(terms, _paired(factor, terms), block_of)]
        for factor in graph.gaussian_factors()
    }
    if sum(map(len, products.values())) > MOST_PRODUCTS:
        reason = f"The variances of this graph's sums expand to over {MOST_PRODUCTS:,} products."
        raise refusal("too_large", f"{reason} Put nodes that are alike on one plate.", "/nodes")
    shared = {block: _shared_plates(block, products) for block in blocks}

    def held_axes(slot: Slot) -> Axes:
        if not isinstance(slot, Covariance):
            return slot.axes
        return union(*[axes_of(to) for axis, to in slot.binding if axis not in shared[block_of[slot.pair.first]]])

    # Each contraction: the axes of its operands and of its result. Messages repeat it about once for each operand.
    contractions: list[tuple[list[Axes], Axes]] = []
    held = sum(size_of(each.axes) for each in graph.variables if each.latent)
    for factor in graph.factors:
        weights = [each.axes for each in (*factor.masks, factor.selector) if each]
        if isinstance(factor, CategoricalFactor):
            own = [factor.variable.axes] * factor.variable.latent
            contractions.append(([*weights, *own, factor.probabilities.axes], ()))
            continue
        weights, errors = [*weights, *(each.axes for each in factor.known), factor.precision_axes], factor.residual.axes
        other = tuple(twins([factor.paired] if factor.paired else []).get(axis, axis) for axis in errors)
        contractions.append(([*weights, errors, other], ()))
        contractions += [
            ([one.axes for one in term.readings] or [()], each.axes) for each in factor.sums for term in each.terms
        ]
        contractions += [([*weights, *map(held_axes, each.slots)], ()) for each in products[factor]]
        held += size_of(errors) + 2 * size_of(factor.precision_axes)
    work = widest = dimension = 0
    for operands, keep in contractions:
        steps = steps_for(operands, keep)
        work += len(operands) * sum(2 * each.work + 20 * size_of(each.axes) for each in steps)
        widest = max(widest, *map(size_of, operands), *(size_of(each.axes) for each in steps))
    for block in blocks:
        held += sum(
            size_of(without(a.axes, shared[block]) + without(b.axes, along)) for (a, b), along in block.along.items()
        )
        for index, level in enumerate(block.levels):
            size, linked = level.entries.size, sum(each.entries.size for each in block.levels[index:])
            groups, dimension = size_of(without(level.along, shared[block])), max(dimension, size)
            work += groups * size * linked * (4 * linked + 200)
            held, widest = held + 2 * groups * size * linked, max(widest, groups * size * linked)
    for over in (each.axes[-1].size for each in graph.variables if each.family == "wishart"):
        dimension, work = max(dimension, over), work + 8 * over**3
    return Size(dimension, work, held, widest, 3 * len(contractions))


def _paired(factor: GaussianFactor, terms: object) -> Axis | None:
    return factor.paired if terms is factor.residual else None


def _shared_plates(block: Block, products: Mapping[GaussianFactor, Iterable[Product]]) -> Axes:
    """The plates along which a lone variable's precision is the same, so that one covariance serves them."""
    variable: Variable = block.variables[0]
    is_plain = variable.free and not variable.chain and variable.data is None
    if len(block.variables) > 1 or not (is_plain and block.is_conjugate):
        return ()
    plates = block.along[variable, variable]
    for factor in block.factors:
        readings = (*factor.masks, *factor.known, factor.selector)
        weights = union(factor.precision_axes, *[each.axes for each in readings if each])
        for slots in (each.slots for each in products[factor]):
            for own in (each for each in slots if isinstance(each, Covariance) and each.pair.first is variable):
                varying = union(weights, *[each.axes for each in slots if each is not own])
                plates = among(plates, tuple(axis for axis, to in own.binding if to is axis and axis not in varying))
    return plates
