"""What the app does when an engine fails, in process and with a stand-in for the GPU."""

import asyncio
import json
import logging

import httpx
import pytest

from gaussnode.api.app import create_app
from gaussnode.api.logs import JsonFormatter
from gaussnode.engines import choice
from gaussnode.engines.cpu import NumpyEngine
from gaussnode.models.mixture import fit as mixture
from gaussnode.operations.catalogue import OPERATIONS
from gaussnode.settings import Settings
from tests.support.strict_engine import StrictEngine


class Failing(StrictEngine):
    error, healthy, released = None, True, 0

    def cholesky(self, matrices):
        if self.error:
            raise self.error
        return StrictEngine.cholesky(matrices)

    def is_healthy(self):
        return self.healthy

    def release_memory(self):
        self.released += 1


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(choice, "GPU_LAUNCH", -1.0)
    return Failing()


@pytest.fixture
def send(gpu):
    transport = httpx.ASGITransport(create_app(Settings(access_log=False), choice.Engines(NumpyEngine(), gpu)))

    async def sent(path, **options):
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            if path in OPERATIONS:
                return await client.post(f"/v1/{path}", json=OPERATIONS[path].example, **options)
            return await client.get(path)

    return lambda path, **options: asyncio.run(sent(path, **options))


def test_the_header_says_which_engine_ran(send):
    engines = [send(path).headers["gaussnode-engine"] for path in ("gaussian/moments", "mixture/fit", "volatility/fit")]
    assert engines == ["cupy", "cupy", "numpy"]


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (MemoryError(), "overloaded"),
        (RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), "overloaded"),
        (OSError(), "internal_error"),
    ],
)
def test_any_device_error_falls_back_under_auto_alone(send, gpu, error, code):
    gpu.error = error
    response = send("gaussian/moments")
    assert (response.status_code, response.headers["gaussnode-engine"], gpu.released) == (200, "numpy", 1)
    assert send("gaussian/moments", params={"engine": "gpu"}).json()["code"] == code


def test_a_poisoned_context_fails_liveness(send, gpu):
    assert send("/health/live").status_code == 200
    gpu.healthy = False
    assert send("/health/live").status_code == send("/health/ready").status_code == 503


def test_a_bug_is_a_problem_and_its_text_stays_out_of_the_log(send, gpu, caplog):
    gpu.error = ValueError("the client's data")
    response = send("gaussian/moments", params={"engine": "gpu"})
    assert (response.status_code, response.json()["code"]) == (500, "internal_error")
    (line,) = (JsonFormatter().format(record) for record in caplog.records if record.levelno == logging.ERROR)
    assert json.loads(line)["request_id"] == response.headers["x-request-id"]
    assert "client's data" not in line + response.text


def test_an_error_after_progress_ends_the_stream(send, monkeypatch):
    monkeypatch.setattr(mixture, "_model", lambda *_: 1 / 0)
    first, *_, last = map(json.loads, send("mixture/fit", headers={"accept": "application/x-ndjson"}).text.splitlines())
    assert (first["iteration"], last["error"]["code"]) == (1, "internal_error")
