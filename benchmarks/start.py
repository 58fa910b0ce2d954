"""Starting the service and the command, with an empty kernel cache as after installing, and with a full one."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np

from benchmarks.servers import on_server_core
from benchmarks.timing import elapsed, heading, require_same, row
from gaussnode.operations.catalogue import OPERATIONS
from tests.support.calls import call
from tests.support.server import eventually, starting

TARGET_SECONDS = 3
COMMAND = [*on_server_core(), sys.executable, "-c", "from gaussnode.cli import main; main()"]


def _against_target(seconds):
    return f"{seconds:.1f}" if seconds <= TARGET_SECONDS else f"**{seconds:.1f}** (missed)"


def _first_answer(engine, cache, path, field, waits=False):
    """The seconds to a right answer, or with `waits` to the last kernel."""
    example, started = OPERATIONS[path].example, time.perf_counter()
    with starting(on_server_core(), {"NUMBA_CACHE_DIR": cache}) as server, httpx.Client(trust_env=False) as http:
        answer = http.post(f"{server.url}/v1/{path}", json=example, timeout=120).json()[field]
        eventually(lambda: not (waits and http.get(f"{server.url}/v1/info").json()["compiling"]), 300)
        seconds = time.perf_counter() - started
    require_same(answer, call(engine, path, **example)[field], path)
    return seconds


def _cold(measure, *arguments):
    def once():
        with TemporaryDirectory() as cache:
            return measure(cache, *arguments)

    return statistics.median(once() for _ in range(3))


def _command(cache, *arguments):
    options = {"env": os.environ | {"NUMBA_CACHE_DIR": cache}, "check": True, "capture_output": True}
    return elapsed(lambda: subprocess.run([*COMMAND, *map(str, arguments)], **options)) / 1e3


def _file(cases, folder, count):
    x, path = cases.clusters(count, 5, 3), Path(folder, f"{count}.csv")
    y = np.exp(0.1 * x[:, 0]) * cases.normal(count)
    np.savetxt(path, np.column_stack([x, y]), "%.6g", ",", header="a,b,c,d,e,y", comments="")
    return path


def table(cases, engine):
    heading("From the start of the process (s)", "To", "empty cache", "full cache")
    with TemporaryDirectory() as full, TemporaryDirectory() as folder:
        density = ("gaussian/log-density", "log_density")
        to_last = [_first_answer(engine, full, *density, waits=True) for _ in range(2)]
        for route in (
            density,
            ("mixture/fit", "cost"),
            ("volatility/fit", "cost"),
            ("series/filter", "log_likelihood"),
        ):
            cold = _cold(lambda cache, route=route: _first_answer(engine, cache, *route))
            row(f"A first answer from `{route[0]}`", _against_target(cold), _first_answer(engine, full, *route))
        row("The last kernel", *to_last)
        small, large = _file(cases, folder, cases.between(200, 1000)), _file(cases, folder, 200_000)
        for kind in ("anomaly", "mixture", "regression", "volatility"):
            y = ["--y", "y"] * (kind in ("regression", "volatility"))
            for path, judged in ((small, _against_target), (large, float)):
                fit = ("fit", kind, path, *y)
                name = f"The end of `gaussnode fit {kind}`, {int(path.stem):,} rows"
                row(name, judged(_cold(_command, *fit)), _command(full, *fit))
