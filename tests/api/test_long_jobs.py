"""Long jobs stop when they should, and hold up no one. No test here depends on how fast the machine is."""

import json
import resource
import sys
import time
from contextlib import ExitStack

import httpx
import numpy as np
import psutil
import pytest

from gaussnode.client import Client, GaussnodeError
from gaussnode.wire import packing
from tests.support.server import eventually, logged, serving
from tests.support.sockets import answer_on, begun

MIB = 2**20
RANDOM = np.random.default_rng(0)
UNIT = {"mean": [0], "variance": [1]}
ENDLESS_FIT = {"x": RANDOM.normal(size=(20, 2)), "components": 3, "tolerance": 0, "max_iterations": 100_000}
GAPPY = np.where(RANDOM.uniform(size=(3000, 40)) < 0.4, np.nan, RANDOM.normal(size=(3000, 40)))
MANY = {"mean": np.zeros((200_000, 1)), "variance": [1]}
# Each takes many seconds.
LONG_JOBS = {
    "gaussian/log-density": {"x": np.ones((100_000, 1)), "gaussian": MANY, "pairing": "all", "outputs": ["total"]},
    "gaussian/fit": {"x": GAPPY, "weights": np.ones((40, 3000))},
}


@pytest.fixture(scope="module")
def server():
    with serving(gpu=False, threads=1, memory_budget_bytes=256 * MIB, queue_seconds=5) as started:
        yield started


def posted(server, route, request, **headers):
    body = b"".join(packing.encode(request))
    return begun(
        server, f"/v1/{route}", {"content-type": packing.MEDIA_TYPE, "content-length": len(body)} | headers, body
    )


def small_calls_succeed(server):
    with Client(server.url, retries=0) as client:
        assert client.post("mixture/fit", x=ENDLESS_FIT["x"][:8], components=3)["converged"]
        for rows in (5000, 300_000):
            assert len(client.post("gaussian/log-density", x=np.ones((rows, 1)), gaussian=UNIT)["log_density"]) == rows
    chunks = iter([json.dumps({"gaussian": UNIT}).encode(), b" " * MIB])
    assert httpx.post(server.url + "/v1/gaussian/moments", content=chunks).is_success


def test_endless_fits_leave_room_for_other_calls(server):
    with ExitStack() as stack:
        for _ in range(24):
            stack.enter_context(posted(server, "mixture/fit", ENDLESS_FIT))
        small_calls_succeed(server)


def test_slow_transfers_leave_room_for_other_calls(server):
    with ExitStack() as stack:
        for count in (6_000_000, 1_000_000):
            download = posted(server, "gaussian/sample", {"gaussian": UNIT, "count": count}, accept=packing.MEDIA_TYPE)
            assert stack.enter_context(download).recv(12) == b"HTTP/1.1 200"
        for _ in range(5):
            upload = stack.enter_context(begun(server, "/v1/gaussian/fit", {"content-length": 250 * MIB}, b"{"))
            time.sleep(0.1)
            upload.sendall(b" " * MIB)
        small_calls_succeed(server)


@pytest.mark.parametrize("route", LONG_JOBS)
def test_a_job_stops_when_its_client_leaves(server, route):
    with posted(server, route, LONG_JOBS[route], **{"x-request-id": route}):
        time.sleep(0.3)
    (line,) = eventually(lambda: logged(server, route))
    assert (line["status"], line["milliseconds"] < 5000) == (499, True)
    assert psutil.Process(server.process.pid).cpu_percent(0.3) < 30


def test_a_client_that_leaves_while_it_waits_for_memory_is_logged_so(server):
    request = {"gaussian": UNIT, "count": 10_000_000}
    with posted(server, "gaussian/sample", request, accept=packing.MEDIA_TYPE) as holder:
        assert holder.recv(12) == b"HTTP/1.1 200"
        with posted(server, "gaussian/sample", request, **{"x-request-id": "waiter"}):
            time.sleep(0.2)
        assert eventually(lambda: logged(server, "waiter"))[0]["status"] == 499


@pytest.mark.parametrize("shape", [(2**24, 0), (0, 2**24)])
def test_an_empty_array_cannot_claim_vast_axes(server, shape):
    request = {"x": [0], "mean": [], "precision": [[1]], "pairing": "all", "weights": np.empty(shape)}
    with posted(server, "vector-node/cost", request) as connection:
        assert answer_on(connection)[2]["code"] == "too_large"


def test_a_job_past_its_time_is_refused():
    with serving(gpu=False, max_fit_seconds=0.2) as server, Client(server.url) as client:
        for route, request in LONG_JOBS.items():
            with pytest.raises(GaussnodeError, match=r"too_large.*MAX_FIT_SECONDS"):
                client.post(route, **request)
        assert not client.post("mixture/fit", **ENDLESS_FIT)["converged"]


def test_a_job_that_outlasts_a_shutdown_gets_a_problem():
    route = "gaussian/log-density"
    with serving(gpu=False, shutdown_seconds=1) as server, posted(server, route, LONG_JOBS[route]) as connection:
        time.sleep(0.3)
        server.process.terminate()
        status, headers, problem = answer_on(connection)
        assert (status, headers["retry-after"], problem["code"]) == (503, "1", "overloaded")
        server.process.wait(10)
        assert '"status":503' in server.log.read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit another process")
def test_running_out_of_memory_is_a_503():
    request, path = {"gaussian": UNIT, "count": 20_000_000}, "/v1/gaussian/sample"
    with serving(gpu=False, threads=1) as server, httpx.Client(base_url=server.url, timeout=60) as http:
        assert http.post(path, json=request | {"count": 100_000}).is_success
        process = psutil.Process(server.process.pid)
        # The first is too little to compute it, and the second too little to write it out.
        for room in (100 * MIB, 400 * MIB):
            process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms + room, resource.RLIM_INFINITY))
            assert http.post(path, json=request).json()["code"] == "overloaded"
            assert http.post(path, json=request | {"count": 100_000}).is_success
