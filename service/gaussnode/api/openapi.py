"""The OpenAPI document, generated from the operations' models.

A result is described once for each number of batch axes and each encoding, so that a caller who knows
what it sent names one type and meets no union inside it.
"""

import json
import re
from importlib.metadata import version
from typing import Any, get_args

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from gaussnode.api import problems
from gaussnode.api.negotiation import CSV, JSON, NDJSON, PACKED
from gaussnode.api.status import Health, Info
from gaussnode.engines.choice import Preference
from gaussnode.operations.answers import Fields, Result
from gaussnode.operations.catalogue import OPERATIONS
from gaussnode.operations.file_table import FileTable
from gaussnode.operations.operation import Operation

JsonSchema = dict[str, Any]
_SCHEMAS = "#/components/schemas/"
_ITEMS: dict[str, JsonSchema] = {
    "Number": {"type": "number", "format": "double"},
    "MaybeNumber": {"type": ["number", "null"], "format": "double"},
    "Integer": {"type": "integer", "format": "int64"},
    "Boolean": {"type": "boolean"},
    "Text": {"type": "string"},
    "Categories": {"type": "object", "additionalProperties": {"type": "array", "items": {"type": "string"}}},
    "MaybeInteger": {"type": ["integer", "null"], "format": "int64"},
    "MaybeBoolean": {"type": ["boolean", "null"]},
}
_BATCH_NAMES = ("Single", "Batch", "Pairs", "Skipped")
# In place of a number of batch axes: one, along which any item may be null.
_SKIPPED = 3
_PACKED_ARRAY = {
    "type": "object",
    "description": "An array in MessagePack. NaN stands for null.",
    "required": ["shape", "dtype", "data"],
    "additionalProperties": False,
    "properties": {
        "shape": {
            "type": "array",
            "items": {"type": "integer", "minimum": 0},
            "description": "The length of each axis.",
        },
        "dtype": {"type": "string", "enum": ["float64", "float32"], "description": "Results are float64."},
        "data": {"type": "string", "format": "binary", "description": "A bin: little-endian, row-major."},
    },
}
_CELL = {"type": ["number", "string", "boolean", "null"]}
_FAILURES = {
    "failed": {"type": "array", "items": _ITEMS["Integer"], "description": "If items are skipped: which, ascending."},
    "errors": {
        "type": "array",
        "items": {"$ref": _SCHEMAS + "ProblemOffender"},
        "description": "Why, for the first 100.",
    },
}
_ERRORS = {
    "400": "The body is not JSON or MessagePack, or a file is not CSV.",
    "401": "Keys are on, and no valid one was sent.",
    "406": "The route cannot answer in any type that `Accept` names.",
    "408": "The headers or the body stalled.",
    "413": "The body, dimension, result, work or time is past a limit, which `detail` names.",
    "415": "The body's type is not one that the route reads.",
    "422": "The request is well formed but wrong. `pointer` says where, and `detail` how to mend it.",
    "431": "The URL and headers are too long.",
    "503": "The service is at capacity. Wait for the time in `Retry-After`.",
}
_DESCRIPTION = """\
Gaussian inference over HTTP. Each route takes one document and answers with one.

A field has the shape in its description, and may carry one batch axis in front. Batch lengths that pair
up are equal, or 1. A result has a batch axis if an input had one: its schema is then the `Batch` one, or
the `Pairs` one for `"pairing": "all"` with a batch on both sides. With `"on_error": "skip"` it is the
`Skipped` one, in which any item may be null.

In MessagePack any array may be packed, and every float array of a result is.
"""


def _ref(name: str) -> JsonSchema:
    return {"$ref": _SCHEMAS + name}


def _either(choices: list[JsonSchema]) -> JsonSchema:
    distinct = [choice for index, choice in enumerate(choices) if choice not in choices[:index]]
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def _nested(item: str, rank: int) -> JsonSchema:
    return {"type": "array", "items": _nested(item, rank - 1)} if rank else dict(_ITEMS[item])


def _tables(packed: bool) -> list[JsonSchema]:
    column = _either([{"type": "array", "items": _CELL}] + [_ref("PackedArray")] * packed)
    record = {"type": "object", "additionalProperties": _CELL}
    return [
        {"type": "object", "description": "A table, as columns by name.", "additionalProperties": column},
        {"type": "array", "description": "A table, as records.", "items": record, "minItems": 1},
    ]


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: JsonSchema, parent_key: str | None = None) -> JsonSchema:
        return value


class _Components:
    """Turns the models' schemas into the variants that routes refer to."""

    def __init__(self) -> None:
        models = [each.request for each in OPERATIONS.values()]
        inputs = [(model, "validation") for model in (*models, problems.Problem, Health, Info)]
        _, whole = models_json_schema(inputs, ref_template=_SCHEMAS + "{model}", schema_generator=_Generator)  # type: ignore[arg-type]
        self.models: dict[str, JsonSchema] = whole["$defs"]
        self.schemas: dict[str, JsonSchema] = {"PackedArray": _PACKED_ARRAY}

    def describe(self, answer: Fields, more: JsonSchema | None = None) -> JsonSchema:
        """Add an object of an answer to the models, and refer to it."""

        def field(each: Result) -> JsonSchema:
            if each.constant is not None:
                kind = "string" if isinstance(each.constant, str) else "integer"
                return {"type": kind, "enum": [each.constant], "description": each.description}
            array = {"x-result": {"rank": len(each.axes), "batch": each.batch, "item": each.item}}
            either = {"anyOf": [array, self.describe(each.or_fields)]} if each.or_fields else array
            own = self.describe(each.fields) if each.fields else either
            return ({"type": "object", "additionalProperties": own} if each.by_name else own) | {
                "description": each.description
            }

        properties = {name: field(each) for name, each in answer.fields.items()} | (more or {})
        schema = {"type": "object", "description": answer.description, "properties": properties}
        schema["required"] = [name for name, each in answer.fields.items() if each.always]
        self.models[answer.name] = {key: value for key, value in schema.items() if value}
        self.models[answer.name]["additionalProperties"] = False
        return _ref(answer.name)

    def variant(self, name: str, packed: bool = False, batch: int | None = None) -> JsonSchema:
        """A reference to a model. `batch` is the number of batch axes of a result, and None for a request."""
        model = {key: value for key, value in self.models[name].items() if key != "title"}
        schema = self.expand(model, packed, batch)
        # A variant has its own name only where it differs.
        if batch is not None and schema != self.expand(model, packed, 0 if batch else 1):
            name += _BATCH_NAMES[batch]
        if packed and schema != self.expand(model, False, batch):
            name = "Packed" + name
        self.schemas[name] = schema
        return _ref(name)

    def expand(self, node: Any, packed: bool, batch: int | None) -> Any:
        if isinstance(node, list):
            return [self.expand(each, packed, batch) for each in node]
        if not isinstance(node, dict):
            return node
        schema = {key: self.expand(value, packed, batch) for key, value in node.items() if key != "default"}
        if node.get("default") not in (None, []):
            # In words: generators take a field that has a `default` for one that is required.
            schema["description"] = f"{node.get('description', '')} Default: `{json.dumps(node['default'])}`.".strip()
        if "$ref" in node:
            schema |= self.variant(node["$ref"].removeprefix(_SCHEMAS), packed, batch)
        if array := schema.pop("x-array", None):
            shapes = [_nested(array["item"], rank) for rank in array["ranks"]]
            schema |= _either(shapes + [_ref("PackedArray")] * packed + _tables(packed) * array["table"])
        if result := schema.pop("x-result", None):
            extra = {
                "request": [1 if batch == _SKIPPED else batch or 0],
                "none": [0],
                "own": [0, 1],
                "any": list(range(8)),
            }
            ranks = [result["rank"] + axes for axes in extra[result["batch"]]]
            packs, item = packed and result["item"].endswith("Number"), result["item"]
            item = "Maybe" + item.removeprefix("Maybe") if batch == _SKIPPED and result["batch"] != "none" else item
            schema |= _either([_ref("PackedArray") if packs and rank else _nested(item, rank) for rank in ranks])
        if "anyOf" in schema:
            choices = [leaf for each in schema.pop("anyOf") for leaf in each.get("anyOf", [each])]
            schema |= _either([each for each in choices if batch is None or each != {"type": "null"}])
        return schema


def _post(operation: Operation, components: _Components) -> JsonSchema:
    group, name = operation.path.split("/")
    first, *others = f"{group}-{name}".split("-")
    components.describe(operation.result, _FAILURES if operation.can_skip else None)

    def result(packed: bool) -> JsonSchema:
        batches = [*range(operation.request.batch_axes + 1), *[_SKIPPED] * operation.can_skip]
        return _either([components.variant(operation.result.name, packed, batch) for batch in batches])

    requests = {JSON: {"schema": components.variant(operation.request.__name__), "example": operation.example}}
    requests[PACKED[0]] = {"schema": components.variant(operation.request.__name__, packed=True)}
    answers = {JSON: {"schema": result(False)}, PACKED[0]: {"schema": result(True)}}
    if operation.streams:
        lines = 'Lines of {"iteration", "cost"}, and then one of {"result"} or {"error"}.'
        answers[NDJSON] = {"schema": {"type": "string", "description": lines}}
    return _route(first + "".join(word.title() for word in others), operation.request.summary, group, requests, answers)


def _post_file(components: _Components) -> JsonSchema:
    def result(name: str, numbers: JsonSchema) -> JsonSchema:
        column = _either([numbers, {"type": "array", "items": {"type": ["string", "null"]}}])
        description = "By name, in the file's order. Each is numbers or text, with null for a gap. Valid as `x`."
        columns = {"type": "object", "description": description, "additionalProperties": column}
        components.schemas[name] = {"type": "object", "properties": {"columns": columns}, "required": ["columns"]}
        return {"schema": _ref(name)}

    requests = {CSV: {"schema": {"type": "string"}, "example": FileTable.example}}
    answers = {
        JSON: result("TableResult", _nested("MaybeNumber", 1)),
        PACKED[0]: result("PackedTableResult", _ref("PackedArray")),
    }
    return _route(FileTable.path, FileTable.summary, FileTable.path, requests, answers)


def _route(operation_id: str, summary: str, group: str, requests: JsonSchema, answers: JsonSchema) -> JsonSchema:
    headers = {name: {"$ref": f"#/components/headers/{name}"} for name in ("Gaussnode-Engine", "Server-Timing")}
    return {
        "operationId": operation_id,
        "summary": summary,
        "tags": [group],
        "parameters": [{"$ref": "#/components/parameters/engine"}],
        "requestBody": {"required": True, "content": requests},
        "responses": {"200": {"description": summary + ".", "headers": headers, "content": answers}}
        | _errors(*_ERRORS),
    }


def _errors(*statuses: str) -> JsonSchema:
    return {status: {"$ref": f"#/components/responses/Error{status}"} for status in statuses}


def _get(operation_id: str, summary: str, media_type: str, schema: JsonSchema, *errors: str) -> JsonSchema:
    answer = {"200": {"description": summary + ".", "content": {media_type: {"schema": schema}}}}
    route = {
        "operationId": operation_id,
        "summary": summary,
        "tags": ["service"],
        "responses": answer | _errors(*errors),
    }
    return {"get": route if "401" in errors else route | {"security": []}}


def document() -> JsonSchema:
    components = _Components()
    health, problem = components.variant("Health"), components.variant("Problem")
    paths = {f"/v1/{path}": {"post": _post(operation, components)} for path, operation in OPERATIONS.items()} | {
        f"/v1/{FileTable.path}": {"post": _post_file(components)},
        "/v1/info": _get("info", "Version, engines and limits", JSON, components.variant("Info"), "401"),
        "/health/live": _get("live", "Whether the process works", JSON, health, "503"),
        "/health/ready": _get("ready", "Whether it takes requests", JSON, health, "503"),
        "/metrics": _get("metrics", "Prometheus metrics", "text/plain", {"type": "string"}),
    }
    content = {problems.MEDIA_TYPE.decode(): {"schema": problem}}
    engine = {"type": "string", "enum": list(get_args(Preference)), "default": "auto"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "gaussnode", "version": version("gaussnode"), "description": _DESCRIPTION},
        "security": [{}, {"bearer": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer", "description": "If keys are on."}},
            "parameters": {
                "engine": {
                    "name": "engine",
                    "in": "query",
                    "description": "`auto` chooses by estimated work.",
                    "schema": engine,
                }
            },
            "headers": {
                "Gaussnode-Engine": {
                    "description": "What computed it.",
                    "schema": {"type": "string", "enum": ["numpy", "cupy"]},
                },
                "Server-Timing": {"description": "decode, compute and encode, in ms.", "schema": {"type": "string"}},
            },
            "responses": {
                f"Error{status}": {"description": text, "content": content} for status, text in _ERRORS.items()
            },
            "schemas": _reachable(components.schemas, [paths, problem]),
        },
    }


def _reachable(schemas: dict[str, JsonSchema], roots: Any) -> dict[str, JsonSchema]:
    found: dict[str, JsonSchema] = {}
    pending = [roots]
    while pending:
        for name in re.findall(_SCHEMAS + r"(\w+)", json.dumps(pending.pop())):
            if name not in found:
                found[name] = schemas[name]
                pending.append(schemas[name])
    return dict(sorted(found.items()))
