"""The servers under test, each held to the first core, and a client that adds little of its own."""

import http.client
import os
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import orjson

from gaussnode.wire import packing
from gaussnode.wire.sendable import sendable
from tests.support.server import free_port, running, serving, with_kernels

PEERS = Path(__file__).with_name("peers")
CORES = sorted(os.sched_getaffinity(0))
SERVER_CORE, CLIENT_CORE = CORES[0], CORES[-1]
KEY = "benchmark"
JSON, PACKED = "application/json", packing.MEDIA_TYPE


def _on(cores):
    return ["taskset", "--cpu-list", ",".join(map(str, cores))]


def on_server_core():
    return _on([SERVER_CORE])


def gaussnode(cores=(SERVER_CORE,), **settings):
    return serving(_on(cores), **settings)


@contextmanager
def bare_gaussnode():
    port = free_port()
    command = [sys.executable, PEERS / "bare.py", "serve", "--port", str(port), "--access-log", "false"]
    with running([*on_server_core(), *command], port) as server:
        yield with_kernels(server)


def fastapi():
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "fastapi_scipy:app", "--port", str(port), "--no-access-log"]
    return running([*on_server_core(), *command, "--timeout-keep-alive", "600"], port, "/docs", cwd=PEERS)


@contextmanager
def mlserver():
    """In its fastest form: inference in the server's own process, and no access log, metrics or compression."""
    port = free_port()
    settings = {"host": "127.0.0.1", "http_port": port, "grpc_port": free_port(), "metrics_port": free_port()}
    settings |= {"parallel_workers": 0, "debug": False, "gzip_enabled": False, "metrics_endpoint": ""}
    program = PEERS.parents[1] / ".venv-mlserver/bin/mlserver"
    with TemporaryDirectory() as folder:
        variables = os.environ | {f"MLSERVER_{name.upper()}": str(value) for name, value in settings.items()}
        command = [*on_server_core(), program, "start", PEERS]
        with running(command, port, "/v2/models/density/ready", env=variables, cwd=folder) as server:
            yield server


def body_of(document, media_type):
    if media_type == PACKED:
        return b"".join(packing.encode(sendable(document)))
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY, default=lambda array: array.tolist())


@contextmanager
def poster(server, path, body, media_type=JSON):
    """A function that posts `body` and gives the milliseconds to the last byte, the compute time and the answer."""

    def post():
        started = time.perf_counter()
        connection.request("POST", path, body, {"Content-Type": media_type, "Accept": media_type})
        response = connection.getresponse()
        answer = response.read()
        taken = 1e3 * (time.perf_counter() - started)
        assert response.status == 200, answer[:500]
        timing = response.headers.get("server-timing", "compute;dur=0,")
        return taken, float(timing.partition("compute;dur=")[2].partition(",")[0]), answer

    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=300)) as connection:
        yield post
