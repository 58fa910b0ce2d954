"""What the request models have in common."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from gaussnode.engines.protocol import Array
from gaussnode.wire.fields import Numbers, Tensor, invalid


class Schema(BaseModel):
    """The docstring under a field is its description in the OpenAPI document."""

    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True, allow_inf_nan=False)


class Input(Schema):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        if type(data) is dict:
            for name, value in tuple(data.items()):
                if value is None and name in cls.model_fields and not cls.model_fields[name].is_required():
                    del data[name]
        return data

    def one_of(self, *choices: tuple[str, ...], among: tuple[str, ...]) -> tuple[str, ...]:
        """Which of these sets of fields was sent. Any other mix of the fields `among` them is refused."""
        sent = self.__pydantic_fields_set__.intersection(among)
        for choice in choices:
            if len(sent) == len(choice) and sent.issuperset(choice):
                return choice
        wanted = "; ".join(" and ".join(choice) for choice in choices)
        found = ", ".join(sorted(sent)) or "none of them"
        raise invalid(("invalid_request", f"Send exactly one of these: {wanted}. This has {found}.", ()))

    def refuse_unused(self, name: str, why: str) -> None:
        if name in self.model_fields_set:
            raise invalid(("invalid_request", f"`{name}` would be ignored {why}", (name,)))


def _whole_number(value: Any) -> Any:
    return int(value) if type(value) is float and value.is_integer() else value


WHOLE = BeforeValidator(_whole_number)
Seed = Annotated[int, Field(ge=0, lt=2**53), WHOLE]

Number = Annotated[Tensor, Numbers()]
Positive = Annotated[Tensor, Numbers(sign="positive")]
NotNegative = Annotated[Tensor, Numbers(sign="not_negative")]
Vector = Annotated[Tensor, Numbers("D")]
PositiveVector = Annotated[Tensor, Numbers("D", sign="positive")]
Variances = Annotated[Tensor, Numbers("D", sign="not_negative")]
Matrix = Annotated[Tensor, Numbers("DD")]


def values_of(tensor: Tensor | None) -> Array | None:
    return None if tensor is None else tensor.values
