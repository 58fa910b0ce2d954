"""Coordinates that have names, and how two lists of names meet."""

from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gaussnode.errors import quoted, refusal
from gaussnode.operations.answers import Result
from gaussnode.operations.schema import Input
from gaussnode.operations.shapes import tensors_in
from gaussnode.wire.fields import invalid
from gaussnode.wire.names import as_list, loosely, positions

NAMES = Result(
    "(D): the names of the coordinates, if the data or a Gaussian that was sent had any.", "D", "none", item="Text"
)
# Looking for a near name takes a time that grows with their number and length.
_MOST_COMPARED, _LONGEST_COMPARED = 5000, 60


def _distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        repeated = Counter(names).most_common(1)[0][0]
        raise invalid(("invalid_request", f"{quoted(repeated)} is here more than once. Make each one different.", ()))
    return names


Names = Annotated[list[str], Field(fail_fast=True), BeforeValidator(as_list), AfterValidator(_distinct)]


class Named(Input):
    """A Gaussian, summary or model, whose axes D may have names."""

    names: Names | None = None
    """(D): distinct. A table or another Gaussian that has names then meets this by name, in any order."""

    @model_validator(mode="after")
    def _has_a_name_for_each(self) -> Self:
        if self.names is not None and len(self.names) != (count := self.named_count() or len(self.names) or 1):
            reason = f"There are {len(self.names)} names for {count} coordinates. Send one for each."
            raise invalid(("shape_mismatch", reason, ("names",)))
        return self

    def named_count(self) -> int:
        """0 if an empty batch does not show it."""
        return next((each.values.shape[-1] for _, each in tensors_in(self) if each.axes.endswith("D")), 0)

    def reorder(self, order: list[int]) -> None:
        """Make coordinate i what coordinate `order[i]` was."""
        for _, tensor in tensors_in(self):
            for axis, letter in enumerate(tensor.axes, 1):
                # An axis of the wrong length is left for `Shapes` to refuse.
                if letter == "D" and tensor.values.shape[axis] == len(order):
                    tensor.values = tensor.values.take(order, axis)


def matched(wanted: Sequence[str], offered: Sequence[str], pointer: str, noun: str, remedy: str) -> list[int]:
    """`positions`, or a refusal that offers the nearest name."""
    found = positions(wanted, offered)
    if None not in found:
        return [position for position in found if position is not None]
    name, taken = wanted[found.index(None)], set(found)
    spare = [each for position, each in enumerate(offered[:_MOST_COMPARED]) if position not in taken]
    if len(alike := [each for each in spare if loosely(each) == loosely(name)]) > 1:
        reason = f"{quoted(name)} could be {quoted(alike[0])} or {quoted(alike[1])}. Spell it exactly."
        raise refusal("shape_mismatch", reason, pointer)
    starts = {loosely(each)[:_LONGEST_COMPARED]: each for each in spare}
    near = get_close_matches(loosely(name)[:_LONGEST_COMPARED], starts, n=1, cutoff=0.5)
    hint = f"The nearest is {quoted(starts[near[0]])}. " if near else ""
    raise refusal("shape_mismatch", f"There is no {noun} named {quoted(name)}. {hint}{remedy}", pointer)


def met(parts: Sequence[tuple[str, Named]]) -> list[str] | None:
    """The names of the first of these parts, each with its pointer. The others are put in that order."""
    (source, first), *others = parts
    for pointer, other in others:
        assert first.names is not None
        assert other.names is not None
        if other.names != first.names:
            remedy = f"Give this the same names as {source}, or take a marginal of the two."
            order = matched(first.names, other.names, f"{pointer}/names", "coordinate", remedy)
            if len(order) < len(other.names):
                extra = other.names[min(set(range(len(other.names))).difference(order))]
                raise refusal("shape_mismatch", f"{source} has no {quoted(extra)}. {remedy}", f"{pointer}/names")
            other.reorder(order)
    return first.names
