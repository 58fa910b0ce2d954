"""Describing what a route answers, for the OpenAPI document and for `outputs`. No answer is validated against it."""

from typing import Literal, NamedTuple


class Result(NamedTuple):
    """One field: an array whose `axes` are named by letters, or an object with these `fields`."""

    description: str
    axes: str = ""
    batch: Literal["request", "none", "own", "any"] = "request"
    """Whether it has the batch axes of the request, none, that of one input, or as many as a node has plates."""
    unbounded: bool = False
    """A log-probability, distance, divergence or cost, which saturates and is no error when it overflows."""
    item: Literal["Number", "MaybeNumber", "Integer", "Boolean", "Text", "Categories"] = "Number"
    fields: "Fields | None" = None
    or_fields: "Fields | None" = None
    """It is an array or an object, as what was sent is."""
    always: bool = False
    default: bool = True
    """Whether it comes when `outputs` is not sent."""
    constant: str | int | None = None
    """Its value in every answer, if it has only one. No job returns it."""
    by_name: bool = False
    """It is an object with one of these under each of the user's names."""


class Fields:
    """An object. `name` is that of its OpenAPI schema."""

    def __init__(self, name: str, description: str = "", /, **fields: Result) -> None:
        self.name, self.description, self.fields = name, description, fields

    def at(self, path: str) -> Result:
        first, _, rest = path.partition("/")
        rest = rest.partition("/")[2] if self.fields[first].by_name else rest
        inner = self.fields[first].fields or self.fields[first].or_fields
        return inner.at(rest) if inner and rest else self.fields[first]

    def leaves(self, prefix: str = "") -> dict[str, Result]:
        """Every field that is not an object, by its path."""
        found: dict[str, Result] = {}
        for name, each in ((name, each) for name, each in self.fields.items() if not each.by_name):
            found |= each.fields.leaves(f"{prefix}{name}/") if each.fields else {prefix + name: each}
        return found


COST_RESULT = Fields(
    "CostResult",
    "Minus the evidence lower bound, in nats, with every constant kept.",
    cost_p=Result("−⟨ln p(x | parents)⟩ of each item.", unbounded=True),
    cost_q=Result("⟨ln q(x)⟩ of each item; 0 if x is observed.", unbounded=True),
    cost=Result("The sum of those two, unweighted.", unbounded=True),
    total=Result(
        "The weighted sum of `cost_p`, plus `cost_q` once for each belief about x.", batch="none", unbounded=True
    ),
)
