"""The order in which to multiply named arrays and sum over their axes, two at a time."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from gaussnode.models.graph.named import Axes, among, size_of, union


class Step(NamedTuple):
    """Operand `first` times operand `second`, if there is one, summed down to `axes`. It is the next operand."""

    first: int
    second: int | None
    axes: Axes
    work: int


def steps_for(operands: Sequence[Axes], keep: Axes) -> list[Step]:
    """Greedily by the smallest result, so rows become sufficient statistics before they meet anything wide."""
    left, steps = dict(enumerate(operands)), list[Step]()

    def step(first: int, second: int | None = None) -> Step:
        own = left[first] if second is None else union(left[first], left[second])
        needed = union(keep, *[axes for index, axes in left.items() if index not in (first, second)])
        return Step(first, second, among(own, needed), size_of(own))

    def take(chosen: Step) -> None:
        del left[chosen.first]
        if chosen.second is not None:
            del left[chosen.second]
        left[len(operands) + len(steps)] = chosen.axes
        steps.append(chosen)

    for index in list(left):
        if len((alone := step(index)).axes) < len(left[index]):
            take(alone)
    while len(left) > 1:
        take(min((step(*pair) for pair in combinations(left, 2)), key=lambda each: (size_of(each.axes), each.work)))
    return steps
