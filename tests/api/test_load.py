"""The service under load, on loopback. Each test is bounded, and wants the machine to itself."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from selectors import EVENT_READ, DefaultSelector

import httpx
import numpy as np
import orjson
import psutil
import pytest

from gaussnode.client import Client
from gaussnode.wire.documents import even_pieces
from tests.support.server import serving
from tests.support.sockets import begun, connected, head

pytestmark = pytest.mark.load
ROUTE = "/v1/gaussian/log-density"
UNIT = {"mean": [0], "variance": [1]}
MIB = 2**20


@pytest.fixture
def server():
    # The GPU's start-up check would import CuPy while memory and time are being measured.
    with serving(gpu=False) as started:
        yield started


def peak_memory(server):
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith("VmHWM")).split()[1])


@contextmanager
def probing(server, method, path, **options):
    """The times that a small request takes, asked again and again meanwhile."""
    times, done = [], threading.Event()

    def probe():
        with httpx.Client(base_url=server.url) as http:
            while not done.wait(0.02):
                times.append(http.request(method, path, **options).raise_for_status().elapsed.total_seconds())

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(probe)
        try:
            yield times
        finally:
            done.set()
            running.result()


@pytest.mark.parametrize(
    ("row", "chunked"), [(b"[1,2,3,4]", False), (b"[0.12345678901234567,null]", False), (b"[1]", True)]
)
def test_32_clients_each_send_60_mb(server, row, chunked):
    dimension = row.count(b",") + 1
    gaussian = json.dumps({"mean": [0] * dimension, "covariance": np.eye(dimension).tolist()}).encode()
    body = b'{"gaussian":' + gaussian + b',"x":[' + (row + b",") * (60_000_000 // (len(row) + 1)) + row + b"]}"
    headers = {} if chunked else {"content-length": str(len(body))}

    def send(_):
        with httpx.stream(
            "POST", server.url + ROUTE, content=even_pieces([body], MIB), headers=headers, timeout=120
        ) as response:
            assert sum(map(len, response.iter_raw())) == int(response.headers["content-length"])
            return response.status_code

    with probing(server, "GET", "/health/live") as times, ThreadPoolExecutor(32) as pool:
        statuses = list(pool.map(send, range(32)))
    print(
        f"\n{statuses.count(200)} answered, peak {peak_memory(server) / MIB:.0f} MiB, slowest probe {max(times):.3f} s"
    )
    assert statuses == [200] * 32
    assert peak_memory(server) < 2048 * MIB
    assert max(times) < 0.5


@pytest.mark.parametrize("route", ["mixture", "regression", "volatility"])
@pytest.mark.parametrize("rows", [300, 300_000])
def test_a_small_call_beside_a_long_fit(server, random, route, rows):
    x = random.normal(size=(rows, 6))
    data = {
        "mixture": {"x": x, "components": 12},
        "regression": {"x": x[:, 1:], "y": x[:, 0]},
        "volatility": {"y": x[:, 0]},
    }
    with probing(server, "POST", ROUTE, json={"x": [1], "gaussian": UNIT}) as times, Client(server.url) as client:
        result = client.post(f"{route}/fit", **data[route], tolerance=0, max_iterations=100_000, max_seconds=2)
    print(f"\nslowest small call {max(times):.3f} s")
    assert not result["converged"]
    assert max(times) < 0.1


def test_a_soak_of_good_and_bad_requests_with_disconnects(server):
    def visitor(seed):
        random = np.random.default_rng(seed)
        with httpx.Client(base_url=server.url, timeout=60) as http:
            for _ in range(250):
                x = random.normal(size=(random.choice([1, 100, 30_000]), 1))
                body = orjson.dumps({"x": x, "gaussian": UNIT}, option=orjson.OPT_SERIALIZE_NUMPY)
                match random.integers(5):
                    case 0:
                        with begun(server, ROUTE, {"content-length": len(body)}, body[: random.choice([9, len(body)])]):
                            pass
                    case 1:
                        at = random.integers(len(body))
                        assert http.post(ROUTE, content=body[:at] + b"]" + body[at:]).status_code in (400, 422)
                    case _:
                        got = orjson.loads(http.post(ROUTE, content=body).content)["log_density"]
                        np.testing.assert_allclose(got, -(x[:, 0] ** 2 + np.log(2 * np.pi)) / 2)

    sizes = []
    with ThreadPoolExecutor(6) as pool:
        for lap in range(3):
            list(pool.map(visitor, range(6 * lap, 6 * lap + 6)))
            sizes.append(psutil.Process(server.process.pid).memory_info().rss)
    print(f"\nresident MiB after each lap: {[size // MIB for size in sizes]}")
    assert sizes[-1] - sizes[0] < 24 * MIB
    assert '"level":"error"' not in server.log.read_text()
    assert 'status="500"' not in httpx.get(server.url + "/metrics").text


@pytest.mark.parametrize(
    "route", ["gaussian/log-density", "gaussian/observe", "gaussian/fit", "mixture/fit", "volatility/fit"]
)
def test_ten_times_the_size_costs_about_ten_times_as_much(server, random, route):
    def request(rows):
        x, prior = random.normal(size=(rows, 8)), {"mean": np.zeros(8), "covariance": np.eye(8)}
        gapped, sweeps = np.where(random.uniform(size=x.shape) < 0.1, np.nan, x), {"tolerance": 0, "max_iterations": 4}
        return {
            "gaussian/log-density": {"x": gapped, "gaussian": prior},
            "gaussian/observe": {"gaussian": prior, "matrix": x, "y": x[:, 0], "noise_variance": np.ones(rows)},
            "gaussian/fit": {"x": gapped},
            "mixture/fit": {"x": x, "components": 64, **sweeps},
            "volatility/fit": {"y": x[:, 0], **sweeps},
        }[route]

    def cpu_seconds(fields):
        """Not the kernel's share, which on a virtual machine is mostly the luck of page faults."""
        before = process.cpu_times().user
        client.post(route, **fields)
        return process.cpu_times().user - before

    process, idle = psutil.Process(server.process.pid), peak_memory(server)
    with Client(server.url) as client:
        usual = max(cpu_seconds(request(100_000)), 0.05), peak_memory(server) - idle
        larger = cpu_seconds(request(1_000_000)), peak_memory(server) - idle
    print(f"\n{usual[0]:.2f} to {larger[0]:.2f} s, {usual[1] / MIB:.0f} to {larger[1] / MIB:.0f} MiB")
    assert larger[0] < 20 * usual[0]
    # The smaller request partly fits in memory that start-up freed, so its growth can read too low.
    assert larger[1] < 12 * max(usual[1], 24 * MIB) + 64 * MIB
    # Responsibilities for every row would be 512 MB.
    assert route != "mixture/fit" or larger[1] < 256 * MIB


@contextmanager
def kept_busy(server, count, request):
    """So many connections, each sending its next request as soon as the last is answered, for at most 20 s."""
    done, deadline = threading.Event(), time.monotonic() + 20

    def run():
        with DefaultSelector() as selector, ExitStack() as stack:
            for _ in range(count):
                connection = stack.enter_context(connected(server))
                selector.register(connection, EVENT_READ)
                connection.sendall(request)
            while not done.is_set() and time.monotonic() < deadline:
                for key, _ in selector.select(0.1):
                    if key.fileobj.recv(2**20).endswith(b"}"):
                        key.fileobj.sendall(request)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        try:
            time.sleep(1)
            yield
        finally:
            done.set()
            running.result()


@pytest.mark.parametrize("rows", [1, 5000])
def test_a_health_probe_behind_200_busy_connections_and_150_new_ones(server, rows):
    body = json.dumps({"x": [[0.123456789]] * rows, "gaussian": UNIT}).encode()
    request = head(ROUTE, {"content-length": len(body)}) + body
    with kept_busy(server, 200, request), ExitStack() as stack:
        for _ in range(150):
            stack.enter_context(connected(server)).sendall(request)
        seconds = httpx.get(server.url + "/health/live").raise_for_status().elapsed.total_seconds()
    print(f"\nprobe {seconds:.3f} s")
    assert seconds < 1


@pytest.mark.parametrize("fits", [8, 48])
def test_a_packed_call_beside_endless_small_fits(server, random, fits):
    x = random.normal(size=(20, 2)).tolist()
    body = json.dumps({"x": x, "components": 3, "tolerance": 0, "max_iterations": 100_000}).encode()
    with (
        kept_busy(server, fits, head("/v1/mixture/fit", {"content-length": len(body)}) + body),
        Client(server.url) as client,
    ):
        for rows in (5000, 200_000):
            started = time.monotonic()
            client.post(ROUTE, x=np.ones((rows, 1)), gaussian=UNIT)
            print(f"\n{rows} rows: {time.monotonic() - started:.3f} s")
            assert time.monotonic() - started < 1


def test_a_repeated_bulk_call_reuses_its_memory(random):
    """Each fresh page is a fault, and on a virtual machine those can take longer than the arithmetic."""
    request = {"gaussian": {"mean": np.zeros((6000, 24)), "variance": random.uniform(1, 2, (6000, 24))}}
    with serving() as server, Client(server.url) as client:
        faults = []
        for _ in range(12):
            client.post("gaussian/moments", **request)
            faults.append(int(Path(f"/proc/{server.process.pid}/stat").read_text().split()[9]))
    assert np.median(np.diff(faults)) < 400
