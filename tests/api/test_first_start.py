"""A worker with no kernel cache: what it answers while it compiles, and how it gets its kernels."""

import copy
import math
import subprocess
import sys

import httpx
import numpy as np
import psutil
import pytest
from numba import types

from gaussnode import compiling
from gaussnode.api import warm_up
from gaussnode.engines.choice import Engines
from gaussnode.engines.cpu import NumpyEngine
from gaussnode.engines.plain import PlainEngine
from gaussnode.operations.catalogue import OPERATIONS
from gaussnode.operations.rehearsal import first_difference
from tests.support.calls import call
from tests.support.gaussians import close
from tests.support.server import eventually, starting
from tests.support.spec import ROOT


def test_the_plain_engine_agrees_with_the_kernels_on_every_primitive_and_route():
    assert first_difference(PlainEngine(), NumpyEngine()) is None


def test_it_answers_while_it_compiles_and_ends_its_compiler(tmp_path, random):
    long = {"x": random.normal(size=(5000, 2)).tolist(), "gaussian": OPERATIONS["gaussian/kl"].example["p"]}
    requests = [("gaussian/log-density", "log_density", long)] + [
        (path, name, OPERATIONS[path].example)
        for path, name in (("gaussian/probability", "probability"), ("series/smooth", "variance"))
    ]
    with starting((), {"NUMBA_CACHE_DIR": str(tmp_path)}) as server, httpx.Client(trust_env=False) as http:
        for path, name, request in requests:
            answer = http.post(f"{server.url}/v1/{path}", json=request).json()
            close(answer[name], call(NumpyEngine(), path, **copy.deepcopy(request))[name])
        assert http.get(f"{server.url}/v1/info").json()["compiling"]
        (compiler,) = eventually(psutil.Process(server.process.pid).children)
    assert not compiler.is_running()


@pytest.mark.parametrize("kind", ["anomaly", "mixture", "regression"])
def test_a_small_file_is_fitted_with_no_kernel(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-c", "from gaussnode.cli import main; main()", "fit", kind, ROOT / "examples/engel.csv"]
    subprocess.run(command + ["--y", "food"] * (kind == "regression"), check=True, capture_output=True)
    assert not list(tmp_path.rglob("*.nbc"))


def add_roots(numbers):
    for index in range(len(numbers)):
        numbers[index] += math.sqrt(numbers[index])


@pytest.fixture
def new_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "KERNELS", [])
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    return lambda: compiling.Kernel(add_roots, types.void(types.float64[:]), runs_in_python=True)


def test_python_runs_a_small_job_and_leaves_a_nan_to_the_kernel(new_kernel):
    kernel, numbers = new_kernel(), np.array([4.0, 9.0])
    kernel(numbers)
    assert (numbers.tolist(), kernel.is_loaded) == ([6.0, 12.0], False)
    kernel(numbers := np.array([4.0, -1.0]))
    np.testing.assert_equal(numbers, [6.0, np.nan])


def test_a_kernel_is_taken_from_the_cache_only_if_it_is_there(new_kernel):
    assert not new_kernel().load_if_cached()
    new_kernel()(np.ones(compiling.PYTHON_NUMBERS + 1))
    assert new_kernel().load_if_cached()


def test_the_worker_compiles_for_itself_if_the_other_process_fails(new_kernel, monkeypatch):
    kernel, engines = new_kernel(), Engines(PlainEngine(3))
    monkeypatch.setattr(warm_up, "kernels_in_order", lambda: ([kernel], []))
    monkeypatch.setattr(sys, "executable", "false")
    warm_up.WarmUp(engines).run()
    assert kernel.is_loaded
    assert (type(engines.cpu), engines.cpu.threads) == (NumpyEngine, 3)
