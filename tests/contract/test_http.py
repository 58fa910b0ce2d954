import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

ROUTE = "/v1/gaussian/log-density"
GOOD = '{"x": [1e20], "gaussian": {"mean": [0], "variance": [1]}}'


@pytest.mark.parametrize(
    ("method", "path", "headers", "body", "status", "code"),
    [
        ("POST", ROUTE, {}, "", 400, "malformed_body"),
        ("POST", ROUTE, {}, GOOD[:-1], 400, "malformed_body"),
        ("POST", ROUTE, {}, GOOD.replace("1e20", "NaN"), 400, "malformed_body"),
        ("POST", ROUTE, {}, b'{"x": "\xff"}', 400, "malformed_body"),
        ("POST", ROUTE, {"content-type": "application/msgpack"}, GOOD, 400, "malformed_body"),
        ("POST", ROUTE + "s", {}, GOOD, 404, "not_found"),
        ("GET", "/page/absent.js", {}, "", 404, "not_found"),
        ("GET", ROUTE, {}, "", 405, "method_not_allowed"),
        ("POST", "/v1/info", {}, "", 405, "method_not_allowed"),
        ("POST", ROUTE, {"accept": "application/x-ndjson, text/*"}, GOOD, 406, "not_acceptable"),
        ("POST", ROUTE, {}, "[" * 999, 413, "too_large"),
        ("POST", ROUTE, {"content-type": "application/x-www-form-urlencoded"}, GOOD, 415, "unsupported_media_type"),
        ("POST", ROUTE, {"content-encoding": "gzip"}, GOOD, 415, "unsupported_media_type"),
        ("POST", ROUTE, {}, "[]", 422, "invalid_request"),
        ("POST", ROUTE, {}, "null", 422, "invalid_request"),
        ("POST", ROUTE, {}, GOOD[:-1] + ', "x": [1]}', 422, "invalid_request"),
        ("POST", ROUTE, {}, GOOD[:-1] + ', "pairing": "all", "pairing": "all"}', 422, "invalid_request"),
        ("POST", ROUTE, {}, GOOD[:-1] + ', "\\ud800": 1}', 422, "invalid_request"),
        ("POST", ROUTE, {}, GOOD.replace("1e20", "1" + "0" * 5000), 422, "not_finite"),
    ],
)
def test_every_error_is_a_problem(http, method, path, headers, body, status, code):
    response = http.request(method, path, content=body, headers={"accept": "application/msgpack"} | headers)
    problem = response.json()
    assert (response.status_code, problem["status"], problem["code"]) == (status, status, code)
    assert response.headers["content-type"] == "application/problem+json"
    assert problem.keys() == {"type", "title", "status", "detail", "code", "pointer", "errors"}
    assert status != 405 or response.headers["allow"] == ("POST" if method == "GET" else "GET")


@pytest.mark.parametrize("query", ["engine=tpu", "pairing=all", "engine=cpu&engine=gpu"])
def test_a_query_that_would_be_ignored_is_refused(http, query):
    assert http.post(ROUTE, content=GOOD, params=query).json()["code"] == "invalid_request"


@pytest.mark.parametrize(
    "body",
    [
        "\ufeff" + GOOD,
        GOOD.replace("1e20", "100000000000000000000"),
        GOOD.replace(" ", " \r\n\t" * 300),
        GOOD[:-2] + ', "covariance": null}, "pairing": null, "outputs": null}',
    ],
)
def test_input_as_users_write_it(http, body):
    response = http.post(ROUTE, content=body.encode(), headers={"content-type": "Application/JSON; charset=UTF-8"})
    assert response.json() == {"log_density": -5e39}


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("*/*", "json"),
        ("application/msgpack", "msgpack"),
        ("application/json;q=0.5, application/vnd.msgpack", "vnd.msgpack"),
        ("text/html, */*;q=0.8", "json"),
    ],
)
def test_accept(http, accept, expected):
    assert (
        http.post(ROUTE, content=GOOD, headers={"accept": accept}).headers["content-type"] == f"application/{expected}"
    )


def test_a_log_density_past_the_range_saturates_in_json_and_is_infinite_packed(http, api):
    request = {"x": [[1e200]], "gaussian": {"mean": [0], "variance": [1]}, "outputs": ["log_density", "total"]}
    assert http.post(ROUTE, json=request).json() == {"log_density": [-sys.float_info.max], "total": -sys.float_info.max}
    assert api(ROUTE, **request)["log_density"][0] == -float("inf")


def test_up_to_a_hundred_offenders_are_listed(http):
    gaussian = {"mean": [0], "covariance": [[[-1.0 if item % 1000 == 7 else 1.0]] for item in range(150_000)]}
    problem = http.post(ROUTE, json={"x": [0], "gaussian": gaussian}).json()
    assert [each["pointer"] for each in problem["errors"]] == [
        f"/gaussian/covariance/{1000 * n + 7}" for n in range(100)
    ]


def test_the_engine_can_be_chosen_or_says_why_not(http):
    cupy = http.get("/v1/info").json()["engines"]["cupy"]
    assert http.post(ROUTE, content=GOOD, params={"engine": "cpu"}).headers["gaussnode-engine"] == "numpy"
    response = http.post(ROUTE, content=GOOD, params={"engine": "gpu"})
    assert (
        response.headers["gaussnode-engine"] == "cupy"
        if cupy["available"]
        else cupy["reason"] in response.json()["detail"]
    )


def test_a_fit_streams_its_progress(http, random):
    request, stream = {"x": random.normal(size=(200, 2)).tolist(), "components": 4}, {"accept": "application/x-ndjson"}
    response = http.post("/v1/mixture/fit", json=request, headers=stream)
    *progress, last = map(json.loads, response.text.splitlines())
    assert last == {"result": http.post("/v1/mixture/fit", json=request).json()}
    assert progress == [{"iteration": at + 1, "cost": cost} for at, cost in enumerate(last["result"]["cost_trace"])]
    assert "server-timing" not in response.headers
    assert (
        http.post("/v1/mixture/fit", json=request | {"x": [[1.0]] * 9}, headers=stream).json()["code"]
        == "degenerate_data"
    )


def test_concurrent_requests_do_not_disturb_each_other(api):
    def holds(scale):
        x = np.random.default_rng(scale).normal(size=(30_000, 3))
        gaussian = {"mean": np.zeros(3), "covariance": scale * np.eye(3)}
        result = api("gaussian/log-density", x=x, gaussian=gaussian, outputs=["mahalanobis_squared"])
        return np.allclose(result["mahalanobis_squared"], (x * x).sum(axis=1) / scale)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(holds, range(1, 41)))


def test_the_reference_page_needs_no_other_host(http):
    page = http.get("/docs").text
    assert "swagger" in page
    assert "://" not in page
    assert http.get("/health/live").json() == http.get("/health/ready").json() == {"status": "ok"}
