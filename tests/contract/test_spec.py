"""The running service against openapi.yaml. `--url` points these tests at any deployment."""

import jsonschema
import msgspec
import numpy as np
import pytest
import schemathesis
import yaml
from hypothesis import HealthCheck, given, settings
from schemathesis.specs.openapi import checks

from gaussnode.wire import packing
from tests.support import spec

DOCUMENT = yaml.safe_load(spec.FILE.read_text(encoding="utf-8"))
# /v1/table takes a file, and tests/files holds it to the document.
PATHS = {path: item for path, item in DOCUMENT["paths"].items() if path != "/v1/table"}
POSTS = {path: item["post"] for path, item in PATHS.items() if "post" in item}
JSON, PACKED = "application/json", "application/vnd.msgpack"
# What a schema cannot express: shapes, definiteness, one form at a time, and sizes.
BEYOND_A_SCHEMA = {
    "too_large", "invalid_request", "shape_mismatch", "not_finite", "not_positive", "not_symmetric", "not_triangular",
    "not_positive_definite", "ill_conditioned", "out_of_range", "degenerate_data", "engine_unavailable",
}  # fmt: skip


def validate(document, schema):
    jsonschema.validate(document, schema | {"components": DOCUMENT["components"]})


def test_the_file_is_current(http):
    assert spec.FILE.read_text(encoding="utf-8") == spec.text(), "Run `make openapi`."
    assert http.get("/openapi.json").json() == DOCUMENT


def test_everything_is_named_and_described():
    operations = [each for item in DOCUMENT["paths"].values() for each in item.values()]
    assert len({each["operationId"] for each in operations}) == len(operations)
    for name, schema in DOCUMENT["components"]["schemas"].items():
        for field, described in schema["properties"].items():
            assert described.get("description"), (name, field)


def with_bytes_as_text(value):
    if isinstance(value, dict):
        return {name: with_bytes_as_text(each) for name, each in value.items()}
    return "" if isinstance(value, bytes) else value


@pytest.mark.parametrize("path", POSTS)
def test_each_example_gives_a_200_that_fits_its_schema_in_both_encodings(http, api, path):
    sent, answers = POSTS[path]["requestBody"]["content"][JSON], POSTS[path]["responses"]["200"]["content"]
    validate(sent["example"], sent["schema"])
    response = http.post(path, json=sent["example"])
    assert (response.status_code, response.headers["content-type"]) == (200, JSON), response.text
    assert response.headers["gaussnode-engine"] in ("numpy", "cupy")
    assert [part.split(";dur=")[0] for part in response.headers["server-timing"].split(", ")] == [
        "decode",
        "compute",
        "encode",
    ]
    validate(response.json(), answers[JSON]["schema"])

    packed = http.post(
        path, content=b"".join(packing.encode(sent["example"])), headers={"content-type": PACKED, "accept": PACKED}
    )
    validate(with_bytes_as_text(msgspec.msgpack.decode(packed.content)), answers[PACKED]["schema"])

    def same(got, expected):
        if isinstance(expected, dict):
            return list(got) == list(expected) and all(same(got[name], expected[name]) for name in got)
        if isinstance(expected, str):
            return got == expected
        return np.allclose(got, np.array(expected, float), rtol=1e-9, atol=1e-12, equal_nan=True)

    assert same(api(path, **sent["example"]), response.json())


def json_only():
    """Schemathesis cannot write MessagePack."""
    paths = {}
    for path, post in POSTS.items():
        body = post["requestBody"] | {"content": {JSON: post["requestBody"]["content"][JSON]}}
        paths[path] = {"post": post | {"requestBody": body}}
    return schemathesis.openapi.from_dict(DOCUMENT | {"paths": DOCUMENT["paths"] | paths})


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
@pytest.mark.parametrize("path", PATHS)
def test_schemathesis(url, path, mode):
    (operation,) = json_only()[path].values()
    if path not in POSTS and mode is schemathesis.GenerationMode.NEGATIVE:
        return
    conformance = [
        schemathesis.checks.not_a_server_error,
        checks.status_code_conformance,
        checks.content_type_conformance,
        checks.response_headers_conformance,
        checks.response_schema_conformance,
    ]

    @settings(max_examples=8, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
    @given(operation.as_strategy(generation_mode=mode))
    def conforms(case):
        response = case.call_and_validate(base_url=url, checks=conformance)
        if mode is schemathesis.GenerationMode.POSITIVE and response.status_code != 200:
            assert response.json()["code"] in BEYOND_A_SCHEMA

    conforms()
