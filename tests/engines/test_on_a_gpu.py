"""What only a real GPU can show. `make test-gpu` runs it."""

import asyncio

import httpx
import pytest

from gaussnode.api.app import create_app
from gaussnode.engines import choice
from gaussnode.engines.cpu import NumpyEngine
from gaussnode.operations.catalogue import OPERATIONS
from gaussnode.settings import Settings
from tests.conftest import engine_named

GPU = engine_named("cupy")
pytestmark = pytest.mark.skipif(GPU is None, reason="there is no GPU")


def test_running_out_of_device_memory_is_survived(monkeypatch):
    monkeypatch.setattr(choice, "GPU_LAUNCH", -1.0)
    transport = httpx.ASGITransport(create_app(Settings(access_log=False), choice.Engines(NumpyEngine(), GPU)))

    async def engine_for(count):
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            request = OPERATIONS["gaussian/sample"].example | {"count": count}
            return (await client.post("/v1/gaussian/sample", json=request)).headers["gaussnode-engine"]

    pool = GPU.xp.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + 2**22)
    try:
        assert [asyncio.run(engine_for(count)) for count in (1_000_000, 10)] == ["numpy", "cupy"]
    finally:
        pool.set_limit(size=0)
