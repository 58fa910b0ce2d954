"""Sharing one request's tasks with a pool of threads."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import TypeVar

import numpy as np

T = TypeVar("T")


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "gaussnode-block", partial(np.seterr, all="ignore"))


def in_order(tasks: Sequence[Callable[[], T]], threads: int) -> Iterator[T]:
    """The results of independent tasks. Only a few are queued at a time, so that results do not pile up."""
    if threads == 1 or len(tasks) == 1:
        yield from (task() for task in tasks)
        return
    queued: deque[Future[T]] = deque()
    try:
        for index, task in enumerate(tasks):
            queued.extend(map(_pool(threads).submit, tasks[index + len(queued) : index + 2 * threads]))
            # A task that no thread has begun runs here. So nothing waits for a pool that is busy, even in the pool.
            yield task() if (future := queued.popleft()).cancel() else future.result()
    finally:
        for future in queued:
            future.cancel()
