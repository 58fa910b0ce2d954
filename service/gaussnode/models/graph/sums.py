"""A sum of terms: its moments forward, and the gradients of a cost back through them, which are its messages."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gaussnode.models.graph.beliefs import Beliefs
from gaussnode.models.graph.blocks import Block
from gaussnode.models.graph.model import Reading, Sum, Variable
from gaussnode.models.graph.named import Axes, Axis, Named
from gaussnode.models.graph.products import Covariance, Pair


def mean(beliefs: Beliefs, terms: Sum) -> Named:
    return beliefs.kept(_mean, terms, terms.latents, means_only=True)


def _mean(beliefs: Beliefs, terms: Sum) -> Named:
    parts = (([*map(beliefs.read, each.readings)], terms.axes, each.summed, each.constant) for each in terms.terms)
    return beliefs.algebra.total([beliefs.algebra.contract(*each) for each in parts])


def variance(
    beliefs: Beliefs, terms: Sum, weights: Sequence[Named], keep: Axes, loop: Axes = (), paired: Axis | None = None
) -> list[Named]:
    """The parts of Σ weights·Var, summed over the axes of `loop` that are not in `keep`."""
    return [
        beliefs.algebra.contract([*weights, *map(beliefs.read, slots)], keep, loop + summed, constant)
        for constant, slots, summed, _ in beliefs.problem.products(terms, paired)
    ]


class Pull(NamedTuple):
    """How a cost depends on a sum. Each gradient is `scale` times a product of arrays, for each entry of `loop`."""

    terms: Sum
    by_mean: Sequence[Named]
    by_twice_variance: Sequence[Named]
    scale: float
    loop: Axes
    paired: Axis | None = None


def gradients(beliefs: Beliefs, block: Block, pulls: Sequence[Pull]) -> dict[Variable, Named]:
    """Of the cost, by the mean of each free variable."""
    problem, parts = beliefs.problem, defaultdict[Variable, list[Named]](list)
    for terms, by_mean, by_variance, scale, loop, paired in pulls:
        of_mean = [(by_mean, scale * each.constant, each.readings, each.summed, 0) for each in terms.terms]
        of_variance = [(by_variance, scale * each[0] / 2, *each[1:]) for each in problem.products(terms, paired)]
        for weights, constant, slots, summed, mirrored in of_mean + of_variance:
            constant *= 2 if mirrored else 1
            for index, slot in enumerate(slots[: mirrored or None]):
                if isinstance(slot, Reading) and slot.variable in block.free:
                    others = [beliefs.read(each) for at, each in enumerate(slots) if at != index]
                    gradient = beliefs.algebra.contract([*weights, *others], slot.axes, loop + summed, constant)
                    parts[slot.variable].append(problem.scatter(gradient, slot.binding))
    return {variable: beliefs.algebra.total(parts[variable]) for variable in block.free}


def half_precision(beliefs: Beliefs, block: Block, pulls: Sequence[Pull]) -> dict[Pair, Named]:
    """The gradients of the cost by the block's covariances."""
    problem, parts = beliefs.problem, defaultdict[Pair, list[Named]](list)
    for terms, _, weights, scale, loop, paired in pulls:
        for constant, slots, summed, _ in problem.products(terms, paired):
            for slot in slots:
                if isinstance(slot, Covariance) and slot.pair.first in block.variables:
                    others = [beliefs.read(each) for each in slots if each is not slot]
                    part = beliefs.algebra.contract([*weights, *others], slot.axes, loop + summed, scale * constant / 2)
                    parts[slot.pair].append(problem.scatter(part, slot.binding))
    return {pair: beliefs.algebra.total(each) for pair, each in parts.items()}
