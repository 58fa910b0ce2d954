"""Admission: the memory, threads and event loop of a worker, shared so that no request starves the others."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import NamedTuple

from gaussnode.errors import Refusal, refusal
from gaussnode.settings import Settings

LONGEST_PASS_SECONDS = 0.002


class Disconnected(Exception):
    """The client has gone, or has stopped reading."""


def overloaded() -> Refusal:
    return refusal("overloaded", "The service is at capacity. Try again after the time in Retry-After.")


class _Claim(NamedTuple):
    holder: "Shares"
    amount: int
    eventually: int
    """What the holder will need before it can give anything back."""


class Pool:
    """Something that requests hold shares of, with a bounded queue.

    A share counts as at most half of the pool, and is granted only if half as much again is free. So a request of any
    size can run, and large ones never leave a much smaller one without room.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.largest_share, self.used = capacity, (capacity + 1) // 2, 0
        self.held: dict[Shares, int] = {}
        self.waiting: dict[asyncio.Future[None], _Claim] = {}

    def try_to_grant(self, claim: _Claim) -> bool:
        own, amount = self.held.get(claim.holder, 0), min(claim.amount, self.largest_share)
        to_come = min(claim.eventually, self.largest_share) - own
        # The largest holder may always grow. Otherwise partial uploads could all wait for each other.
        if amount > own and self.used + to_come * 3 // 2 > self.capacity and own < max(self.held.values()):
            return False
        self.used += amount - own
        self.held[claim.holder] = amount
        if not amount:
            del self.held[claim.holder]
        if amount < own:
            for turn, waiting in list(self.waiting.items()):
                if self.try_to_grant(waiting):
                    del self.waiting[turn]
                    turn.set_result(None)
        return True


class Shares:
    """What one request holds. `closed` is done once its client has gone."""

    __slots__ = ("closed", "pools", "settings")

    def __init__(self, settings: Settings, closed: asyncio.Future[None]) -> None:
        self.settings, self.closed = settings, closed
        self.pools: set[Pool] = set()

    async def hold(self, pool: Pool, amount: int, eventually: int = 0) -> None:
        """Hold `amount` in all, as soon as there is room for `eventually`."""
        self.pools.add(pool)
        claim = _Claim(self, amount, max(amount, eventually))
        if pool.try_to_grant(claim):
            return
        if len(pool.waiting) >= self.settings.max_queue:
            raise overloaded()
        turn = asyncio.get_running_loop().create_future()
        pool.waiting[turn] = claim
        try:
            await asyncio.wait([turn, self.closed], timeout=self.settings.queue_seconds, return_when="FIRST_COMPLETED")
        finally:
            pool.waiting.pop(turn, None)
        if self.closed.done():
            raise Disconnected
        if not turn.done():
            raise overloaded()

    def shrink(self, pool: Pool, amount: int = 0) -> None:
        if pool.held.get(self, 0) > amount:
            pool.try_to_grant(_Claim(self, amount, amount))

    def release(self) -> None:
        for pool in self.pools:
            self.shrink(pool)


class LoopTurns:
    """Puts a request off to a later pass of the event loop, if this one has already been long.

    The loop accepts one connection a pass. If a pass served every busy client, a health probe would wait for seconds.
    """

    def __init__(self) -> None:
        self._queue, self._pass_began = asyncio.Lock(), list[float]()

    async def take(self) -> None:
        if not self._pass_began:
            self._pass_began.append(monotonic())
            asyncio.get_running_loop().call_soon(self._pass_began.clear)
        if self._queue.locked() or monotonic() - self._pass_began[0] > LONGEST_PASS_SECONDS:
            async with self._queue:
                await asyncio.sleep(0)


class Admission:
    """A request takes its shares in the order of these pools, so no two can wait on each other."""

    def __init__(self, settings: Settings, threads: int) -> None:
        quarter = settings.memory_budget_bytes // 4
        self.bodies, self.inputs, self.work = Pool(quarter), Pool(quarter), Pool(2 * quarter)
        # A task runs as a new one until it has had one turn, and then takes further turns with the other long ones.
        self.new_tasks, self.long_tasks = Pool(4 * threads + 4), Pool(threads)
        self.executor = ThreadPoolExecutor(5 * threads + 4 + settings.max_queue, "gaussnode-request")
        self.loop_turns = LoopTurns()
