"""The nodes of a graph, as a request writes them."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, GetCoreSchemaHandler, GetJsonSchemaHandler, ValidationInfo, WithJsonSchema, model_validator
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, core_schema

from gaussnode.operations.schema import Input
from gaussnode.operations.validation import unknown_field
from gaussnode.wire.fields import Numbers, Tensor, invalid

MOST_NODES, MOST_PLATES, MOST_TERMS, MOST_FACTORS = 100, 5, 16, 6

# A name goes into pointers and into the paths of results. Generators would not type a map whose keys have a pattern.
Name = Annotated[str, Field(pattern=r"^[^/~\x00-\x1f]{1,64}$"), WithJsonSchema({"type": "string"})]
Plates = Annotated[list[Name], Field(max_length=MOST_PLATES)]
Positive = Annotated[float, Field(ge=1e-100, le=1e100)]
AnyArray = Annotated[Tensor, Numbers(batch_axes=MOST_PLATES + 2)]
Data = Annotated[Tensor, Numbers(batch_axes=MOST_PLATES + 2, missing=True)]


class Part(Input):
    """It lies under a name of the user's, so only it can say which fields it has."""

    @model_validator(mode="before")
    @classmethod
    def _has_no_other_field(cls, data: Any) -> Any:
        if type(data) is not dict:
            number = ' A number is {"constant": 3}, and a node is {"nodes": ["name"]}.' * (
                "constant" in cls.model_fields
            )
            raise invalid(
                ("invalid_request", f"Send an object with fields from: {', '.join(cls.model_fields)}.{number}", ())
            )
        if unknown := [name for name in data if name not in cls.model_fields]:
            raise invalid(("invalid_request", unknown_field(unknown[0], list(cls.model_fields)), (unknown[0][:100],)))
        return data


class GraphTerm(Part):
    """The product of `constant` and `nodes`, summed over some plates."""

    constant: Annotated[float, Field(ge=-1e100, le=1e100)] = 1.0
    """A number."""
    nodes: Annotated[list[Name], Field(max_length=MOST_FACTORS)] = []
    """Their axes meet by name."""
    sum_over: Plates = []
    """The plates that the product is summed over."""
    select: Plates = []
    """Categoricals. Each picks along its own `over`: a group index if it is observed, and a mixture if not."""


Terms = Annotated[list[GraphTerm], Field(max_length=MOST_TERMS)]


class GaussianInputs(Part):
    """A mean, and one of the two ways to give the noise."""

    mean: Terms = []
    """Terms, added."""
    precision: GraphTerm | None = None
    """A positive constant, times inputs, times at most one Gamma or Wishart."""
    log_precision: Terms | None = None
    """Terms, added, in place of `precision`."""

    @model_validator(mode="after")
    def _has_one_precision(self) -> Self:
        self.one_of(("precision",), ("log_precision",), among=("precision", "log_precision"))
        return self


class CategoricalInputs(Part):
    """The chance of each value."""

    probabilities: GraphTerm
    """One Dirichlet or input."""


class Plated(Part):
    plates: Plates = []
    """The axes along which it repeats."""


class InputNode(Plated):
    """Known numbers, in `data`."""

    type: Literal["input"]
    """Which kind of node it is."""


class GaussianNode(GaussianInputs, Plated):
    """The vector node if it has `over`, and otherwise the scalar node."""

    type: Literal["gaussian"]
    """Which kind of node it is."""
    over: Name | None = None
    """Its last axis, along which it has a full covariance."""
    first: GaussianInputs | None = None
    """In a chain: its inputs at each start."""


class GammaNode(Plated):
    """A precision."""

    type: Literal["gamma"]
    """Which kind of node it is."""
    concentration: Positive
    """a, with a mean of a/b."""
    rate: Positive
    """b."""


class WishartNode(Plated):
    """A precision matrix."""

    type: Literal["wishart"]
    """Which kind of node it is."""
    over: Name
    """Its last two axes."""
    dof: Positive
    """n, above D − 1."""
    inverse_scale: Positive
    """V is this times I, with a mean of nV⁻¹."""


class DirichletNode(Plated):
    """Probabilities."""

    type: Literal["dirichlet"]
    """Which kind of node it is."""
    over: Name
    """The axis along which they add up to 1."""
    concentration: Annotated[float, Field(ge=1e-12, le=1e12)]
    """The same for each."""


class CategoricalNode(Plated):
    """One value out of several. Its data are 0-based indices."""

    type: Literal["categorical"]
    """Which kind of node it is."""
    over: Name
    """The plate that it picks from."""
    probabilities: GraphTerm | None = None
    """One Dirichlet or input. Without it, the node is a known group index."""
    first: CategoricalInputs | None = None
    """In a chain: its inputs at each start."""


class DelayNode(Part):
    """Another node, one step earlier. That node reads this, and so is a chain."""

    type: Literal["delay"]
    """Which kind of node it is."""
    of: Name
    """A Gaussian or a categorical."""
    along: Name
    """The plate of its steps."""
    over: Name | None = None
    """Another name for that node's `over`."""
    starts: Annotated[Tensor, Numbers("S", batch_axes=0)] | None = None
    """The steps at which sequences begin. By default, only step 0."""


AnyNode = InputNode | GaussianNode | GammaNode | WishartNode | DirichletNode | CategoricalNode | DelayNode
_BY_TYPE = {get_args(each.model_fields["type"].annotation)[0]: each for each in get_args(AnyNode)}


class _ByType:
    """A union on `type`. Pydantic's own would put the type into each pointer."""

    def __get_pydantic_core_schema__(self, source: object, handler: GetCoreSchemaHandler) -> CoreSchema:
        def validate(value: Any, _: object, info: ValidationInfo) -> Any:
            if type(value) is dict and type(kind := value.get("type")) is str and kind in _BY_TYPE:
                return _BY_TYPE[kind].model_validate(value, context=info.context)
            raise invalid(
                ("invalid_request", f"A node is an object whose `type` is one of: {', '.join(_BY_TYPE)}.", ())
            )

        return core_schema.with_info_wrap_validator_function(validate, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        return {"oneOf": handler(schema)["anyOf"]}


Node = Annotated[AnyNode, _ByType()]
