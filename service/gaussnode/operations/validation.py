"""Pydantic's errors as offenders, each with its place and its remedy."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import islice
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from gaussnode.errors import MAX_OFFENDERS, Code, Offender, Place, Refusal, json_pointer
from gaussnode.wire.documents import Unreadable
from gaussnode.wire.fields import FAULT

_RANGE_ERRORS = ("greater_than", "greater_than_equal", "less_than", "less_than_equal")
_LONGEST_NAME = 100


def refusal_from(error: ValidationError, request: type[BaseModel]) -> Refusal:
    # A misspelt field comes first: it is the cause of the missing one beside it.
    details = sorted(error.errors(include_url=False), key=lambda each: each["type"] != "extra_forbidden")
    offenders = (offender for each in details for offender in _offenders(each, request))
    return Refusal(list(islice(offenders, MAX_OFFENDERS)))


def _offenders(error: ErrorDetails, request: type[BaseModel]) -> Iterator[Offender]:
    path = [step[:_LONGEST_NAME] if isinstance(step, str) else step for step in error["loc"]]
    if error["type"] == FAULT:
        for code, reason, below in error["ctx"]["faults"]:
            yield Offender(code, reason, Place(json_pointer([*path, *below])))
    else:
        yield Offender(*_explain(error, path, request), Place(json_pointer(path)))


def _explain(error: ErrorDetails, path: Sequence[str | int], request: type[BaseModel]) -> tuple[Code, str]:
    kind, given = error["type"], error["input"]
    if kind == "extra_forbidden":
        if len(path) > 1 and path[-1] == path[-2]:
            return "invalid_request", f"This is a whole result. Send only its `{path[-1]}`."
        return "invalid_request", unknown_field(str(path[-1]), _field_names(request, path[:-1]))
    if isinstance(given, Unreadable):
        return given.code, given.reason
    if kind == "missing":
        return "invalid_request", f"`{path[-1]}` is required. Add it."
    if kind == "model_type":
        return "invalid_request", f"Send an object with fields from: {', '.join(_field_names(request, path))}."
    code: Code = (
        "out_of_range" if kind in _RANGE_ERRORS else "not_finite" if kind == "finite_number" else "invalid_request"
    )
    return code, error["msg"].replace("Input should", "This must") + "."


def unknown_field(name: str, known: list[str]) -> str:
    near = get_close_matches(name[:_LONGEST_NAME], known, n=1)
    advice = f"Did you mean `{near[0]}`?" if near else f"The fields here are: {', '.join(known)}."
    return f"This field is unknown. {advice}"


def _field_names(model: type[BaseModel], path: Sequence[str | int]) -> list[str]:
    for step in path:
        if isinstance(step, str) and step in model.model_fields:
            model = next(_models_in(model.model_fields[step].annotation), model)
    return list(model.model_fields)


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for part in get_args(annotation):
        yield from _models_in(part)
