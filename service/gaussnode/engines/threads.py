"""Sharing one request's tasks between its own thread and a pool of helpers."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")

# In seconds. Less work than this is over before a helper has repaid its waking.
SHORTEST_SHARED = 1e-3
# The task that is timed alone meets cold caches, which flatters the threads by about this much.
LEAST_GAIN = 1.3


class Helpers:
    def __init__(self, count: int) -> None:
        self.threads = count + 1
        self.pool = ThreadPoolExecutor(count, "gaussnode-block", partial(np.seterr, all="ignore"))

    def run_all(self, tasks: Sequence[Callable[[], T]]) -> Iterator[T]:
        """Many short calls lose more in passing the GIL than threads gain, so time one task alone and compare."""
        waiting, alone = deque(tasks), math.inf
        if len(waiting) > 4 * self.threads:
            started = time.perf_counter()
            yield waiting.popleft()()
            alone = time.perf_counter() - started
        if alone * len(waiting) > SHORTEST_SHARED:
            yield from self._share_while_it_pays(waiting, alone / LEAST_GAIN)
        yield from (task() for task in waiting)

    def _share_while_it_pays(self, waiting: deque[Callable[[], T]], allowance: float) -> Iterator[T]:
        """For as long as one is done in every `allowance` seconds."""
        offered: deque[_Offer[T]] = deque()
        started, finished, paying = time.perf_counter(), 0, True
        try:
            while offered or (waiting and paying):
                # A few tasks at a time: results do not pile up, and one long request cannot fill the queue.
                while waiting and paying and len(offered) < 2 * self.threads:
                    offered.append(_Offer(self.pool, waiting.popleft()))
                # Waking a thread takes as long as a small task, so this one works for as long as it can.
                if offered[0].future.done() or not any(offer.take_back() for offer in offered):
                    yield offered.popleft().future.result()
                    finished += 1
                    done = finished + sum(offer.future.done() for offer in offered)
                    paying &= time.perf_counter() - started < allowance * (done + self.threads / 2)
                while not paying and offered and offered[-1].future.cancel():
                    waiting.appendleft(offered.pop().task)
        finally:
            for offer in offered:
                offer.future.cancel()


class _Offer(Generic[T]):
    """A task in the pool's queue."""

    def __init__(self, pool: ThreadPoolExecutor, task: Callable[[], T]) -> None:
        self.task, self.future = task, pool.submit(task)

    def take_back(self) -> bool:
        """Run it here, unless a helper has begun."""
        if not self.future.cancel():
            return False
        self.future = Future()
        self.future.set_result(self.task())
        return True
