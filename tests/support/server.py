"""A real server process on loopback."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def running(command, port, ready="/health/ready", **options):
    """Start a command that serves HTTP on `port`, and stop it afterwards."""
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log, **options) as process:
        server = Server(f"http://127.0.0.1:{port}", process, Path(log.name))
        try:
            deadline = time.monotonic() + 120
            while not _answers(server.url + ready):
                assert process.poll() is None, server.log.read_text()
                assert time.monotonic() < deadline, server.log.read_text()
                time.sleep(0.02)
            yield server
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()


def _answers(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


@contextmanager
def serving(prefix=(), **settings):
    """`gaussnode serve`, with these settings as GAUSSNODE_* variables, once each worker has its kernels."""
    with starting(prefix, {f"GAUSSNODE_{name.upper()}": str(value) for name, value in settings.items()}) as server:
        yield with_kernels(server, settings.get("workers", 1))


def with_kernels(server, workers=1):
    eventually(lambda: server.log.read_text().count("The kernels are loaded") >= workers, 300)
    return server


def starting(prefix, variables):
    port = free_port()
    command = [*prefix, sys.executable, "-c", "from gaussnode.cli import main; main()", "serve", "--port", str(port)]
    return running(command, port, env=os.environ | variables)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def logged(server, request_id):
    return [
        line for line in map(json.loads, server.log.read_text().splitlines()) if line.get("request_id") == request_id
    ]
