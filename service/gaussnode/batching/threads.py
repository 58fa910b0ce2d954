"""Sharing one request's tasks with a pool of threads."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import TypeVar

import numpy as np

T = TypeVar("T")


@cache
def _pool(helpers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(helpers, "gaussnode-block", partial(np.seterr, all="ignore"))


def _run_here(task: Callable[[], T]) -> Future[T]:
    """A failure is kept until the task's turn, so that the first in order is the one that is reported."""
    done: Future[T] = Future()
    try:
        done.set_result(task())
    except Exception as error:
        done.set_exception(error)
    try:
        return done
    finally:
        # An error holds this frame. A cycle would keep the request's arrays alive until the collector ran.
        del done


def in_order(tasks: Sequence[Callable[[], T]], threads: int) -> Iterator[T]:
    """The results of independent tasks. Only a few are queued at a time, so that results do not pile up.

    The caller is one of the `threads`. If it only waited, each result would wake it to compete for a core and the GIL.
    """
    if threads == 1 or len(tasks) == 1:
        yield from (task() for task in tasks)
        return
    queued: deque[Future[T]] = deque()
    try:
        for index in range(len(tasks)):
            queued.extend(map(_pool(threads - 1).submit, tasks[index + len(queued) : index + 3 * threads]))
            # A task that no thread has begun runs here. So nothing waits for a pool that is busy, even in the pool.
            for ahead in range(len(queued)):
                if not queued[0].done() and queued[ahead].cancel():
                    queued[ahead] = _run_here(tasks[index + ahead])
            yield queued.popleft().result()
    finally:
        while queued:
            queued.pop().cancel()
