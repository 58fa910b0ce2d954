"""`POST /v1/table` is served as every other route is."""

import httpx
import jsonschema
import numpy as np
import pytest

from gaussnode.api import openapi
from gaussnode.cli.calls import Refused, call
from gaussnode.wire import packing
from tests.support.server import eventually, logged, serving

CSV = {"content-type": "text/csv"}


def test_its_example_fits_its_schema_and_is_a_table_for_other_routes(http):
    document = openapi.document()
    route = document["paths"]["/v1/table"]["post"]
    answer = http.post("/v1/table", content=route["requestBody"]["content"]["text/csv"]["example"], headers=CSV).json()
    assert answer == {"columns": {"site": ["north", "south"], "flow": [1.25, None], "temperature": [19.5, 21]}}
    schema = route["responses"]["200"]["content"]["application/json"]["schema"]
    jsonschema.validate(answer, schema | {"components": document["components"]})
    gaussian = {"names": ["Temperature"], "mean": [19.5], "variance": [1]}
    scored = http.post("/v1/gaussian/log-density", json={"x": answer["columns"], "gaussian": gaussian}).json()
    assert scored["log_density"] == pytest.approx(-0.5 * np.log(2 * np.pi) - np.array([0, 1.125]))


def test_a_long_file_in_both_encodings(http):
    rows = range(40_000)
    text = "n,word\n" + "".join(f"{row}.5,{f'w{row}' if row % 3 else ''}\n" for row in rows)
    expected = {"n": [row + 0.5 for row in rows], "word": [f"w{row}" if row % 3 else None for row in rows]}
    assert http.post("/v1/table", content=text, headers=CSV).json() == {"columns": expected}
    packed = http.post("/v1/table", content=text, headers=CSV | {"accept": packing.MEDIA_TYPE})
    columns = packing.decode_result(memoryview(packed.content))["columns"]
    assert {"n": columns["n"].tolist(), "word": columns["word"]} == expected


def test_a_body_is_never_taken_for_a_path(http, tmp_path):
    (path := tmp_path / "other.csv").write_text("a,b\n1,2\n")
    assert http.post("/v1/table", content=str(path), headers=CSV).status_code == 422
    assert http.post("/v1/table", content=f"a\n{path}", headers=CSV).json() == {"columns": {"a": [str(path)]}}


def test_only_this_route_takes_a_file(http):
    assert "text/csv" in http.post("/v1/table", json={}).json()["detail"]
    assert http.post("/v1/anomaly/fit", content="a\n1\n", headers=CSV).status_code == 415
    assert http.get("/v1/table").headers["allow"] == "POST"


def test_keys_limits_logs_and_metrics(monkeypatch):
    with (
        serving(api_keys="secret", max_body_bytes=100, max_fit_seconds=1e-9) as server,
        httpx.Client(base_url=server.url, headers=CSV, trust_env=False) as http,
    ):
        assert http.post("/v1/table", content="a\n1\n").status_code == 401
        http.headers["authorization"] = "Bearer secret"
        assert "MAX_BODY_BYTES" in http.post("/v1/table", content="a\n" + "1\n" * 100).json()["detail"]
        late = http.post("/v1/table", content="a\n1\n", headers={"x-request-id": "late"})
        assert "MAX_FIT_SECONDS" in late.json()["detail"]
        assert eventually(lambda: logged(server, "late"))[0]["route"] == "/v1/table"
        assert 'route="/v1/table"' in http.get("/metrics").text
        # The commands send the key, and so get as far as the limit.
        for key, says in (("wrong", "GAUSSNODE_API_KEY"), ("secret", "MAX_BODY_BYTES")):
            monkeypatch.setenv("GAUSSNODE_API_KEY", key)
            with pytest.raises(Refused, match=says):
                call(server.url, "volatility/fit", {"y": np.zeros(100)})
