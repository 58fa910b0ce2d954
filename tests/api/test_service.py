"""Servers with their own settings: keys, limits, admission, logs, metrics and shutdown."""

import json
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from gaussnode.client import Client, GaussnodeError
from tests.support.server import eventually, logged, serving
from tests.support.sockets import answer_on, begun

ROUTE = "/v1/gaussian/log-density"
GOOD = {"x": [271828.5], "gaussian": {"mean": [0], "variance": [1]}}
KEY = {"authorization": "Bearer second-secret"}
MIB = 2**20
MOST_OF_A_BODY = b" " * (MIB * 3 // 4)
ENDLESS = {
    "x": np.random.default_rng(0).normal(size=(20_000, 4)).tolist(),
    "components": 8,
    "tolerance": 0,
    "max_iterations": 100_000,
}


@pytest.fixture(scope="module")
def server():
    limits = {"max_body_bytes": 4 * MIB, "memory_budget_bytes": 4 * MIB, "max_queue": 1, "stall_seconds": 1.5}
    with serving(api_keys="first-secret, second-secret", **limits) as started:
        yield started


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer first-secre", "Basic first-secret", "first-secret"])
def test_v1_needs_a_key(server, authorization):
    for method, path in (("POST", ROUTE), ("GET", "/v1/info"), ("GET", "/v1/absent")):
        response = httpx.request(method, server.url + path, json=GOOD, headers={"authorization": authorization})
        assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")


def test_any_key_serves_and_the_rest_is_open(server):
    assert httpx.post(server.url + ROUTE, json=GOOD, headers={"authorization": "bearer first-secret"}).is_success
    assert httpx.get(server.url + "/v1/info", headers=KEY).json()["limits"]["max_body_bytes"] == 4 * MIB
    assert all(httpx.get(server.url + path).is_success for path in ("/", "/docs", "/metrics", "/health/ready"))


def test_logs_are_json_with_an_id_and_no_data(server):
    bad = GOOD | {"private-field": 1}
    kept = httpx.post(server.url + ROUTE, json=bad, headers=KEY | {"x-request-id": "trace-7"})
    replaced = httpx.get(server.url + "/private-path?private", headers={"x-request-id": 'private "id"'})
    assert kept.headers["x-request-id"] == "trace-7"
    assert eventually(lambda: logged(server, replaced.headers["x-request-id"]))[0]["route"] == "other"
    assert logged(server, "trace-7")[0].items() >= {"route": ROUTE, "status": 422, "code": "invalid_request"}.items()
    for text in (server.log.read_text(), httpx.get(server.url + "/metrics").text):
        assert not any(secret in text for secret in ("private", "secret", "271828"))


def test_a_body_past_the_limit_is_refused_before_it_is_read(server):
    with begun(server, ROUTE, KEY | {"content-length": 10**12}) as connection:
        assert answer_on(connection)[2]["code"] == "too_large"
    assert httpx.post(server.url + ROUTE, content=(b" " * MIB for _ in range(6)), headers=KEY).status_code == 413
    # This client reads nothing until it has sent everything, and asks for the connection to be closed.
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(
            urllib.request.Request(server.url + ROUTE, b" " * 40 * MIB, KEY | {"content-type": "application/json"})
        )
    with caught.value as response:
        assert response.status == 413


def test_a_body_cannot_both_declare_a_length_and_come_in_chunks(server):
    headers = KEY | {"content-length": 99, "transfer-encoding": "chunked"}
    with begun(server, ROUTE, headers, b"2\r\n{}\r\n0\r\n\r\n") as connection:
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_past_the_budget_and_queue_is_503_and_a_stalled_upload_frees_its_share(server):
    body = json.dumps(GOOD).encode().ljust(MIB)
    sized = KEY | {"content-length": MIB}
    with begun(server, ROUTE, sized, MOST_OF_A_BODY) as stalled, ThreadPoolExecutor(2) as pool:
        time.sleep(0.2)
        rivals = [pool.submit(httpx.post, server.url + ROUTE, content=body, headers=KEY, timeout=30) for _ in range(2)]
        assert httpx.post(server.url + ROUTE, json=GOOD, headers=KEY).is_success
        assert answer_on(stalled)[2]["code"] == "upload_timeout"
        queued, turned_away = sorted((each.result() for each in rivals), key=lambda each: each.status_code)
    assert (queued.status_code, turned_away.status_code, turned_away.headers["retry-after"]) == (200, 503, "1")


def test_the_client_sends_its_key_and_waits_out_a_503(server):
    sized, x = KEY | {"content-length": MIB}, np.zeros((100_000, 1))
    with begun(server, ROUTE, sized, MOST_OF_A_BODY), begun(server, ROUTE, sized, MOST_OF_A_BODY):
        time.sleep(0.2)
        with (
            Client(server.url, "first-secret", retries=0) as impatient,
            pytest.raises(GaussnodeError, match="overloaded"),
        ):
            impatient.post(ROUTE, **GOOD | {"x": x})
        with Client(server.url, "first-secret") as client:
            assert client.post(ROUTE, **GOOD | {"x": x})["log_density"].shape == (100_000,)


@pytest.mark.parametrize("accept", ["application/json", "application/x-ndjson"])
def test_a_fit_stops_when_its_client_leaves(server, accept):
    body, request_id = json.dumps(ENDLESS).encode(), f"leaver-{len(accept)}"
    with begun(
        server,
        "/v1/mixture/fit",
        KEY | {"content-length": len(body), "accept": accept, "x-request-id": request_id},
        body,
    ):
        time.sleep(0.5)
    assert eventually(lambda: logged(server, request_id))[0]["status"] == 499
    assert psutil.Process(server.process.pid).cpu_percent(0.3) < 30


def test_metrics_count_every_worker_and_sigterm_answers_a_running_fit():
    with serving(workers=2) as server, ThreadPoolExecutor(4) as pool:
        eventually(lambda: server.log.read_text().count("startup complete") == 2)
        for response in pool.map(lambda _: httpx.post(server.url + ROUTE, json=GOOD), range(60)):
            assert response.is_success
        labels = {"route": ROUTE, "engine": "numpy", "status": "200"}

        def counted():
            families = text_string_to_metric_families(httpx.get(server.url + "/metrics").text)
            return {each.name: each.value for family in families for each in family.samples if each.labels == labels}

        eventually(lambda: counted()["gaussnode_request_duration_seconds_count"] == 60)
        assert [counted()["gaussnode_requests_total"] for _ in range(6)] == [60] * 6

        with httpx.stream(
            "POST", server.url + "/v1/mixture/fit", json=ENDLESS, headers={"accept": "application/x-ndjson"}
        ) as fit:
            lines = fit.iter_lines()
            next(lines)
            server.process.terminate()
            result = json.loads(list(lines)[-1])["result"]
        assert result["converged"] is False
        assert result["model"]["version"] == 2
        server.process.wait(20)


@pytest.mark.parametrize("kind", ["application/json", "text/csv"])
def test_a_body_too_large_for_reused_memory(http, kind):
    if kind == "text/csv":
        answer = http.post("/v1/table", content=b"a\n" + (b" " * 99 + b"2\n") * 400_000, headers={"content-type": kind})
        assert answer.json() == {"columns": {"a": [2.0] * 400_000}}
    else:
        body = b'{"x": [[1.0],' + b" " * 40_000_000 + b'[3.0]], "sum": true}'
        assert http.post("/v1/gaussian/statistics", content=body, headers={"content-type": kind}).json()["u1"] == [4.0]
