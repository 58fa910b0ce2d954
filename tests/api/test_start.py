"""The start of a worker, and its choice of engine, with a stand-in for the GPU."""

import asyncio
import threading

import httpx
import numpy as np
import pytest

from gaussnode.api.app import create_app
from gaussnode.engines import choice
from gaussnode.engines.cpu import NumpyEngine
from gaussnode.operations.catalogue import OPERATIONS
from gaussnode.operations.rehearsal import first_difference
from gaussnode.settings import Settings
from tests.support.calls import LIMITS, copied
from tests.support.strict_engine import Namespace, StrictEngine


def while_running(visit, **settings):
    async def run():
        app = create_app(Settings(access_log=False, **settings))
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
        async with app.site.router.lifespan_context(app.site), client:
            await visit(client)

    asyncio.run(run())


@pytest.mark.parametrize(
    ("settings", "warns"),
    [({}, False), ({"host": "::1"}, False), ({"host": "0.0.0.0"}, True), ({"host": "0.0.0.0", "api_keys": "k"}, False)],
)
def test_listening_beyond_loopback_with_no_keys_is_logged(caplog, settings, warns):
    while_running(lambda client: client.get("/health/live"), gpu=False, **settings)
    assert ("beyond loopback with no keys" in caplog.text) == warns


def test_the_cpu_serves_while_the_gpu_is_checked(monkeypatch):
    may_start = threading.Event()
    monkeypatch.setattr(choice, "_start_gpu", lambda: may_start.wait(20) and StrictEngine())
    monkeypatch.setattr(choice, "GPU_LAUNCH", -1.0)

    async def visit(client):
        async def engine_for(preference):
            example = OPERATIONS["gaussian/kl"].example
            return (await client.post(f"/v1/gaussian/kl?engine={preference}", json=example)).headers["gaussnode-engine"]

        waiting = asyncio.create_task(engine_for("gpu"))
        assert await engine_for("auto") == "numpy"
        may_start.set()
        assert [await waiting, await engine_for("auto")] == ["cupy", "cupy"]

    while_running(visit)


def test_the_examples_find_a_fault_that_no_primitive_shows():
    class Wrong(StrictEngine):
        xp = Namespace()
        xp.mean = StrictEngine.xp.max

    assert first_difference(Wrong(), NumpyEngine()) == "anomaly/fit"


def unit(size, batch=()):
    return {"mean": np.zeros((*batch, size)), "covariance": np.eye(size)}


def ones(*shape):
    return np.broadcast_to(1.0, shape)


JOBS = [
    (
        "cupy",
        "gaussian/log-density",
        {"x": ones(200_000, 64), "gaussian": unit(64, [256]), "pairing": "all", "outputs": ["total"]},
    ),
    ("cupy", "gaussian/convert", {"gaussian": unit(4000), "form": "precision"}),
    ("cupy", "mixture/fit", {"x": ones(1_000_000, 16), "components": 32}),
    ("numpy", "gaussian/log-density", {"x": ones(1_000_000, 4), "gaussian": unit(4)}),
    ("numpy", "gaussian/kl", {"p": unit(3), "q": unit(3)}),
    ("numpy", "gaussian/product", {"factors": [unit(3)] * 300}),
    ("numpy", "gaussian/fit", {"x": np.where(np.eye(2000, 8), np.nan, 1.0)}),
    ("numpy", "mixture/fit", {"x": ones(300, 2), "components": 10, "restarts": 8}),
    ("numpy", "regression/fit", {"x": ones(2000, 5), "y": ones(2000)}),
]


@pytest.mark.parametrize(("expected", "path", "request_"), JOBS)
def test_auto_gives_the_gpu_arithmetic_and_keeps_many_small_launches_from_it(expected, path, request_):
    estimate, cpu = OPERATIONS[path].plan(copied(request_), LIMITS).estimate, NumpyEngine()
    for cpu.threads in (1, 2, 16, 64):
        engines = choice.Engines(cpu, StrictEngine())
        chosen = engines.choose("auto", estimate.work, estimate.inputs + estimate.results, estimate.launches)
        assert chosen.name == expected, cpu.threads
