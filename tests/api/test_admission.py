"""The pools, with no server around them."""

import asyncio

import pytest

from gaussnode.api.admission import Pool, Shares
from gaussnode.errors import Refusal
from gaussnode.settings import Settings


def shares():
    return Shares(Settings(queue_seconds=0.5), asyncio.Future())


@pytest.mark.parametrize("size", [30, 100, 333, 500, 10**6])
def test_requests_of_one_size_leave_room_for_a_smaller_one(size):
    async def run():
        pool = Pool(1000)

        async def fill():
            while True:
                await Shares(Settings(max_queue=0), asyncio.Future()).hold(pool, size)

        with pytest.raises(Refusal):
            await fill()
        await shares().hold(pool, min(size, 500) // 3)
        assert pool.used <= 1000

    asyncio.run(run())


@pytest.mark.parametrize("knows_its_length", [False, True])
def test_uploads_that_together_outgrow_the_pool_all_finish(random, knows_its_length):
    async def upload(pool, length):
        mine = shares()
        for size in range(10, length, 10):
            await mine.hold(pool, size, length * knows_its_length)
            assert pool.used <= pool.capacity + pool.largest_share
            await asyncio.sleep(0)
        mine.release()

    async def run():
        pool = Pool(1000)
        await asyncio.gather(*(upload(pool, length) for length in random.integers(50, 900, 30).tolist()))
        assert (pool.used, pool.held, pool.waiting) == (0, {}, {})

    asyncio.run(run())
