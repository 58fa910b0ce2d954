"""Admission by memory and threads, with a bounded queue."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from gaussnode.errors import Refusal, refusal
from gaussnode.settings import Settings

T = TypeVar("T")


def overloaded() -> Refusal:
    return refusal("overloaded", "The service is at capacity. Try again after the time in Retry-After.")


class Pool:
    """Something that requests hold shares of. A share larger than the pool is granted when it is empty."""

    def __init__(self, admission: "Admission", capacity: int) -> None:
        self.admission, self.capacity, self.used = admission, capacity, 0
        self.waiting: dict[asyncio.Future[None], int] = {}

    def fits(self, amount: int, own: int = 0) -> bool:
        return self.used == own or self.used + amount <= self.capacity

    async def take(self, amount: int) -> None:
        if self.fits(amount):
            self.used += amount
            return
        admission = self.admission
        if admission.queued >= admission.settings.max_queue:
            raise overloaded()
        turn = asyncio.get_running_loop().create_future()
        self.waiting[turn] = amount
        try:
            await asyncio.wait([turn], timeout=admission.settings.queue_seconds)
        except asyncio.CancelledError:
            if turn.done():
                self.give_back(amount)
            raise
        finally:
            self.waiting.pop(turn, None)
        if not turn.done():
            raise overloaded()

    def give_back(self, amount: int) -> None:
        self.used -= amount
        for turn, wanted in list(self.waiting.items()):
            if self.fits(wanted):
                self.used += self.waiting.pop(turn)
                turn.set_result(None)


class Admission:
    """A request takes its shares in the order of these pools, so no two can wait on each other."""

    def __init__(self, settings: Settings, threads: int) -> None:
        self.settings = settings
        quarter = settings.memory_budget_bytes // 4
        self.bodies, self.inputs, self.work = Pool(self, quarter), Pool(self, quarter), Pool(self, 2 * quarter)
        # More than the CPUs, so that a short job need not wait for the end of a long one.
        self.threads = Pool(self, 2 * threads + 4)
        self._executor = ThreadPoolExecutor(self.threads.capacity, "gaussnode-request")

    @property
    def queued(self) -> int:
        return sum(len(pool.waiting) for pool in (self.bodies, self.inputs, self.work, self.threads))

    async def in_thread(self, task: Callable[[], T]) -> T:
        await self.threads.take(1)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, task)
        finally:
            self.threads.give_back(1)


class Shares:
    """What one request holds."""

    __slots__ = ("held",)

    def __init__(self) -> None:
        self.held: dict[Pool, int] = {}

    async def take(self, pool: Pool, amount: int) -> None:
        await pool.take(amount)
        self.held[pool] = amount

    def grow(self, pool: Pool, amount: int) -> None:
        """Hold at least `amount`, at once or not at all: waiting with a share in hand could deadlock."""
        own = self.held.get(pool, 0)
        if amount > own:
            if not pool.fits(amount - own, own):
                raise overloaded()
            pool.used += amount - own
            self.held[pool] = amount

    def shrink(self, pool: Pool, amount: int = 0) -> None:
        if self.held.get(pool, 0) > amount:
            pool.give_back(self.held[pool] - amount)
            self.held[pool] = amount

    def release(self) -> None:
        for pool in self.held:
            self.shrink(pool)
