"""Running part of a request in a thread, which takes turns with the others and stops when the client leaves."""

import asyncio
import math
import threading
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

from gaussnode.api.admission import Admission, Disconnected, Shares, overloaded

T = TypeVar("T")

TURN_SECONDS = 0.05


class RequestThread:
    def __init__(self, admission: Admission, shares: Shares) -> None:
        self.admission, self.shares, self.loop = admission, shares, asyncio.get_running_loop()
        self.abandoned = self.has_waited = False
        self._thread, self._turn_ends = 0, math.inf

    async def run(self, task: Callable[[], T], is_large: bool) -> T:
        """A large task counts double, so that such tasks alone cannot take every thread."""

        def begin() -> T:
            self._thread, self._turn_ends = threading.get_ident(), monotonic() + TURN_SECONDS
            self.checkpoint()
            return task()

        admission = self.admission
        await self.shares.hold(admission.new_tasks, 1 + is_large)
        try:
            # In no variable: a future that holds an error would keep this frame, and the request's body, alive.
            return await self._submitted(begin)
        except asyncio.CancelledError:
            self.abandoned = True
            raise
        finally:
            self.shares.shrink(admission.new_tasks)
            self.shares.shrink(admission.long_tasks)

    def _submitted(self, task: Callable[[], T]) -> asyncio.Future[T]:
        try:
            return self.loop.run_in_executor(self.admission.executor, task)
        except RuntimeError:
            # There is no memory for another thread.
            self.abandoned = True
            raise overloaded() from None

    def checkpoint(self) -> None:
        """The task calls this often, from its own thread or a helper's."""
        if self.abandoned or self.shares.closed.done():
            raise Disconnected
        if monotonic() > self._turn_ends and threading.get_ident() == self._thread:
            long_tasks = self.admission.long_tasks
            if long_tasks.waiting or self.shares not in long_tasks.held:
                asyncio.run_coroutine_threadsafe(self._next_turn(), self.loop).result()
            self._turn_ends = monotonic() + TURN_SECONDS

    async def _next_turn(self) -> None:
        long_tasks = self.admission.long_tasks
        self.shares.shrink(self.admission.new_tasks)
        self.shares.shrink(long_tasks)
        self.has_waited |= long_tasks.used == long_tasks.capacity
        await self.shares.hold(long_tasks, 1)
