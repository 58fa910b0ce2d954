"""Pydantic field types for arrays: one field is one ndarray, checked as a whole."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, GetCoreSchemaHandler, GetJsonSchemaHandler, ValidationInfo
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, PydanticCustomError, core_schema

from gaussnode.errors import MAX_OFFENDERS, Code, Place
from gaussnode.wire.documents import Array, Unreadable, owned
from gaussnode.wire.lists import array_from_lists

FAULT = "gaussnode"
# Axes that count rows of data: they may be empty, and a pointer goes down to them.
ROW_AXES = "NT"
_NOWHERE = Place("")

Fault = tuple[Code, str, tuple[str | int, ...]]


def invalid(*faults: Fault) -> PydanticCustomError:
    """An error for a validator to raise. Each fault has a code, a reason and a path below the field."""
    return PydanticCustomError(FAULT, "invalid", {"faults": faults})


class Rows(NamedTuple):
    """What a table has become: an array (N, D), and the names of the table's columns that went into it."""

    values: Array
    names: list[str]
    categories: dict[str, list[str]] | None = None
    """The values of each text column. It has a column of the array for each."""


@dataclass(slots=True)
class Tensor:
    """An array of a request. `values` always has a batch axis, and `batch_axes` says if it was sent with any."""

    values: Array
    axes: str
    batch_axes: int
    has_missing: bool
    place: Place = _NOWHERE
    flaws: Sequence[Fault] = ()
    flawed_items: Array | None = None
    """If the request skips bad items, marks those (B) that had a forbidden number. `flaws` explains some."""
    kept: Array | None = None
    """If `values` has only some of the items that were sent, which."""
    table: Rows | None = None
    """If it was sent as one."""
    order: Array | None = None
    """For a Cholesky factor, which cannot be permuted: the order (1, D) in which to take its Gaussian's coordinates."""


@dataclass(frozen=True)
class Numbers:
    """An array whose `axes` are named by letters, after up to `batch_axes` others."""

    axes: str = ""
    batch_axes: int = 1
    missing: bool = False
    sign: Literal["any", "positive", "not_negative", "fraction"] = "any"
    table: bool = False
    """Whether it is rows of data, which may be sent as a table."""

    def __get_pydantic_core_schema__(self, source: object, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.with_info_plain_validator_function(self.validate)

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        return self.json_schema()

    def json_schema(self) -> JsonSchemaValue:
        ranks = list(range(len(self.axes), len(self.axes) + self.batch_axes + 1))
        return {"x-array": {"ranks": ranks, "item": "MaybeNumber" if self.missing else "Number", "table": self.table}}

    def validate(self, value: Any, info: ValidationInfo) -> Tensor:
        """The `context` of the validation is true if the request skips bad items."""
        table, values = None, value
        if type(value) is not np.ndarray:
            table, value = (value, value.values) if type(value) is Rows else (None, value)
            values = value if type(value) in (np.ndarray, Unreadable) else array_from_lists(value)
            if isinstance(values, Unreadable):
                raise invalid((values.code, values.reason, self._item(values.index, values.rank)))
        values = owned(values)
        batch_axes = values.ndim - len(self.axes)
        if not (values.size and 0 <= batch_axes <= self.batch_axes):
            values = self._with_axes(values)
            batch_axes = values.ndim - len(self.axes)
        finite = is_finite(values)
        has_missing = not finite and self.missing and bool(np.isnan(values).any())
        tensor = Tensor(values if batch_axes else values[None], self.axes, batch_axes, has_missing, table=table)
        if finite and self.sign == "any":
            return tensor
        for wrong, code, remedy in self._forbidden(values, finite):
            if not np.count_nonzero(wrong):
                continue
            tensor.flaws = [*tensor.flaws, *self._faults(values, wrong, code, remedy)]
            if not (info.context and len(tensor.values) > 1):
                raise invalid(*tensor.flaws)
            items = np.count_nonzero(wrong.reshape(len(wrong), -1), axis=1) > 0
            tensor.flawed_items = items if tensor.flawed_items is None else items | tensor.flawed_items
            values[wrong] = 1.0  # Harmless, for the checks that come before the item is dropped.
        return tensor

    def _forbidden(self, values: Array, finite: bool) -> Iterator[tuple[Array, Code, str]]:
        if not finite:
            advice = "a finite number or null" if self.missing else "a finite number: nothing may be missing here"
            yield np.isinf(values) if self.missing else ~np.isfinite(values), "not_finite", f"Send {advice}."
        if self.sign == "positive":
            yield values <= 0, "not_positive", "It must be above 0."
        elif self.sign == "not_negative":
            yield values < 0, "not_positive", "It must be 0 or more."
        elif self.sign == "fraction":
            yield (values < 0) | (values > 1), "out_of_range", "It must be from 0 to 1."

    def _with_axes(self, values: Array) -> Array:
        rank = len(self.axes)
        if values.shape == (0,) and rank:
            # No rows, or else an empty batch. The other fields will say how long its other axes are.
            batched = self.batch_axes > 0 and self.axes[0] not in ROW_AXES
            return values.reshape((0,) * (rank + batched))
        if not rank <= values.ndim <= rank + self.batch_axes:
            shapes = [self.axes, "B" + self.axes, "NK" + self.axes][: self.batch_axes + 1]
            wanted = " or ".join(map(describe_shape, shapes))
            reason = f"This is {describe_shape(values.shape)}. Send {wanted}; nothing is reshaped or squeezed."
            raise invalid(("shape_mismatch", reason, ()))
        return values

    def _item(self, index: tuple[int, ...], rank: int) -> tuple[int, ...]:
        return index[: max(0, rank - len(self.axes) + (self.axes[:1] in tuple(ROW_AXES)))]

    def _faults(self, values: Array, wrong: Array, code: Code, remedy: str) -> Iterator[Fault]:
        """The first wrong entry of each item that has one."""
        depth = len(self._item(values.shape, values.ndim))
        by_item = wrong.reshape(math.prod(values.shape[:depth]), -1)
        for item in np.flatnonzero(by_item.any(axis=1))[:MAX_OFFENDERS]:
            index = tuple(map(int, np.unravel_index(item * by_item.shape[1] + by_item[item].argmax(), values.shape)))
            where = "Entry " + "".join(f"[{step}]" for step in index) if index else "This"
            found = "null" if np.isnan(values[index]) else f"{values[index]:g}"
            yield code, f"{where} is {found}. {remedy}", index[:depth]


def is_finite(values: Array) -> bool:
    # A sum of squares is one fast pass with no temporary. It can overflow, so a failure proves nothing.
    flat = values if values.flags.c_contiguous else values.T
    if flat.flags.c_contiguous and math.isfinite(np.vdot(flat, flat)):
        return True
    return bool(np.isfinite(values).all())


def describe_shape(shape: str | tuple[int, ...]) -> str:
    return f"an array of shape ({', '.join(map(str, shape))})" if shape else "a number"


@dataclass(frozen=True)
class NumbersOr:
    """An array, or an object that is a `model`."""

    numbers: Numbers
    model: type[BaseModel]

    def __get_pydantic_core_schema__(self, source: object, handler: GetCoreSchemaHandler) -> CoreSchema:
        def either(value: Any, as_model: Callable[[Any], BaseModel], info: ValidationInfo) -> Tensor | BaseModel:
            return as_model(value) if type(value) is dict else self.numbers.validate(value, info)

        return core_schema.with_info_wrap_validator_function(either, handler.generate_schema(self.model))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        return {"anyOf": [self.numbers.json_schema(), handler(schema)]}
