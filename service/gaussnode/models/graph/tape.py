"""Recording array operations once, to run them again with no names to match and nothing to plan.

On small graphs, finding out what to compute takes several times as long as computing it.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from gaussnode.models.graph.named import Named

_UNKNOWN = object()


class Pending:
    """Stands for a value that a tape will compute. It is no array, so work that would go unrecorded fails."""

    __slots__ = ("place", "tape")

    def __init__(self, tape: "Tape", place: int) -> None:
        self.tape, self.place = tape, place

    def __getitem__(self, index: object) -> "Pending":
        return self.tape.add(operator.getitem, (self, index))


def call(function: Callable[..., Any], *values: Any) -> Any:
    """`function(*values)`, which is recorded if one of them is pending. It must depend on nothing else that changes."""
    for each in values:
        if type(each) is Pending:
            return each.tape.add(function, values)
    return function(*values)


def on_one_tape(values: list[Any]) -> list[Any]:
    """If one is pending, the others as constants of its tape."""
    for pending in values:
        if type(pending) is Pending:
            return [each if type(each) is Pending else pending.tape.constant(each) for each in values]
    return values


class Tape:
    def __init__(self) -> None:
        self._values: list[Any] = []
        """The constants, with `_UNKNOWN` in the place of each input and of what depends on one."""
        self._constants: dict[object, int] = {}
        self._inputs: list[int] = []
        self._steps: dict[tuple[Callable[..., Any], tuple[int, ...]], int] = {}
        """The place of each function's result, so that a repeated step is taken once."""

    def input(self) -> Any:
        self._inputs.append(place := self._place(_UNKNOWN))
        return Pending(self, place)

    def add(self, function: Callable[..., Any], values: Sequence[Any]) -> Pending:
        places = tuple([(each if type(each) is Pending else self.constant(each)).place for each in values])
        if (place := self._steps.get((function, places))) is None:
            known = [each for place in places if (each := self._values[place]) is not _UNKNOWN]
            result = function(*known) if len(known) == len(places) else _UNKNOWN
            place = self._steps[function, places] = self._place(result)
        return Pending(self, place)

    def constant(self, value: object) -> Any:
        """Steps that meet it are then seen to be the same, however it is laid out for them."""
        key = ("equal", type(value), value) if type(value) in (int, float) else id(value)
        if key not in self._constants:
            self._constants[key] = self._place(value)
        return Pending(self, self._constants[key])

    def _place(self, value: object) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def player(self, result: Any) -> Callable[[Sequence[Any]], Any]:
        """The function from the inputs to `result`, whose tuples, lists and dicts may hold pending values."""
        needed: set[int] = set()
        build, inputs, steps = _builder(result, needed), self._inputs, []
        for (function, places), target in reversed(self._steps.items()):
            if target in needed and self._values[target] is _UNKNOWN:
                # An array is let go after its last use.
                spent = [each for each in places if each not in needed]
                steps.append((function, operator.itemgetter(*places), len(places) > 1, target, spent))
                needed.update(places)
        steps.reverse()
        constants = [each if place in needed else None for place, each in enumerate(self._values)]

        def play(given: Sequence[Any]) -> Any:
            values = constants.copy()
            for place, each in zip(inputs, given, strict=True):
                values[place] = each
            for function, pick, has_several, target, spent in steps:
                values[target] = function(*pick(values)) if has_several else function(pick(values))
                for place in spent:
                    values[place] = None
            return build(values)

        return play


def _builder(result: Any, places: set[int]) -> Callable[[list[Any]], Any]:
    """From a tape's values to `result` with each pending one filled in. It adds their `places`."""
    if type(result) is Pending:
        places.add(result.place)
        return operator.itemgetter(result.place)
    if type(result) is Named:
        pick, axes = _builder(result.values, places), result.axes
        return lambda values: Named(pick(values), axes)
    if isinstance(result, dict):
        entries = [(key, _builder(each, places)) for key, each in result.items()]
        return lambda values: {key: build(values) for key, build in entries}
    if isinstance(result, list | tuple):
        make, parts = getattr(result, "_make", type(result)), [_builder(each, places) for each in result]
        return lambda values: make([build(values) for build in parts])
    return lambda _: result
