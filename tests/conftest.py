"""Fixtures that need only NumPy, SciPy and Numba, so the formulas' tests run where there is no HTTP stack."""

from functools import cache, partial

import numpy as np
import pytest

import gaussnode.operations.jobs.mixture
import gaussnode.operations.jobs.probability
import gaussnode.operations.jobs.scalar_node  # noqa: F401  These define the fusable formulas.
from gaussnode.batching.blocks import Runner
from gaussnode.compiling import KERNELS, Kernel
from gaussnode.engines.choice import Engines
from gaussnode.engines.cpu import NumpyEngine
from gaussnode.engines.plain import PlainEngine
from gaussnode.engines.selfcheck import first_disagreement


class SmallBlocks(NumpyEngine):
    """Makes test-sized inputs span many blocks and two threads."""

    def rows_per_block(self, width):
        return min(17, super().rows_per_block(width))


@cache
def found_engines():
    engines = Engines(NumpyEngine())
    engines.add_gpu(first_disagreement)
    return engines


@cache
def engine_named(name):
    if name == "strict":
        pytest.importorskip("array_api_strict")
        from tests.support.strict_engine import StrictEngine

        return StrictEngine()
    if name == "cupy":
        return found_engines().gpu
    return SmallBlocks(2) if name == "blocks" else PlainEngine() if name == "plain" else NumpyEngine()


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Run on the CuPy engine alone, and fail without one.")
    parser.addoption("--plain", action="store_true", help="Run as a worker does before its kernels are loaded.")
    parser.addoption("--url", help="Run the contract tests against this service, and start none.")


def pytest_generate_tests(metafunc):
    if "engine" in metafunc.fixturenames:
        names = ["numpy", "strict"] + ["blocks"] * (not metafunc.definition.get_closest_marker("whole_blocks"))
        names = ["cupy"] if metafunc.config.getoption("gpu") else names + ["cupy"] * bool(engine_named("cupy"))
        metafunc.parametrize("engine", ["plain"] if metafunc.config.getoption("plain") else names, indirect=True)


@pytest.fixture(scope="session", autouse=True)
def kernels_or_python(pytestconfig):
    """Left alone, a kernel would change from one to the other at a test that depends on the clock and the order."""
    is_plain = pytestconfig.getoption("plain")
    if is_plain:
        Kernel.__call__ = Kernel._call_unloaded
    for kernel in KERNELS:
        # These are used only once they are loaded.
        if not is_plain and kernel.function.__name__ in ("scan", "_fill", "_scored"):
            kernel.load()
        kernel.python_seconds_left *= 1000 * is_plain


@pytest.fixture
def engine(request):
    assert engine_named(request.param) is not None, found_engines().why_no_gpu
    return engine_named(request.param)


@pytest.fixture
def run(engine):
    """Run a job on the engine under test, from host arrays to host arrays."""
    return lambda formula, *arguments, **options: Runner(engine).compute(partial(formula, **options), arguments)


@pytest.fixture
def random():
    return np.random.default_rng(7)


@pytest.fixture
def post(engine):
    """Call an operation in process on the engine under test."""
    from tests.support.calls import call

    return partial(call, engine)


@pytest.fixture(scope="session")
def url(request):
    from tests.support.server import serving

    if given := request.config.getoption("url"):
        yield given.rstrip("/")
    else:
        with serving() as server:
            yield server.url


@pytest.fixture(scope="session")
def preference(request):
    return "gpu" if request.config.getoption("gpu") else "auto"


@pytest.fixture(scope="session")
def http(url, preference):
    import httpx

    with httpx.Client(base_url=url, params={"engine": preference}, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture(scope="session")
def api(url, preference):
    """Post to the running service through the Python client."""
    from gaussnode.client import Client

    with Client(url) as client:
        yield partial(client.post, engine=preference)
