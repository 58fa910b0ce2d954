import gc
import threading
import time
import weakref
from functools import partial

import pytest

from gaussnode.batching.threads import _pool, in_order


def slept(value, seconds=0.002):
    time.sleep(seconds)
    return value


def test_each_task_runs_once_and_results_come_in_order_from_several_threads(random):
    ran = []

    def task(index, seconds):
        ran.append(index)
        return slept((index, threading.get_ident()), seconds)

    tasks = [partial(task, index, seconds) for index, seconds in enumerate(random.uniform(0.001, 0.01, 20))]
    order, threads = zip(*in_order(tasks, 2), strict=True)
    assert list(order) == sorted(ran) == list(range(20))
    assert len(set(threads)) == 2
    assert threading.get_ident() in threads


def test_a_task_may_share_tasks_of_its_own():
    inner = [partial(slept, index) for index in range(4)]
    assert list(in_order([lambda: sum(in_order(inner, 2))] * 5, 2)) == [6] * 5


@pytest.mark.parametrize("failing", range(4))
def test_a_failure_reaches_the_caller_and_the_rest_are_dropped(failing):
    started = []

    def task(index):
        started.append(index)
        return 1 / slept(index - failing)

    with pytest.raises(ZeroDivisionError):
        list(in_order([partial(task, index) for index in range(40)], 2))
    assert len(started) < 10


def test_the_first_failure_in_order_is_reported_and_keeps_nothing_alive():
    def task(held, index):
        if index:
            raise ValueError(slept(index, 0.03 if index == 1 else 0))
        time.sleep(0.01)

    held = set()
    is_alive, tasks = weakref.ref(held), [partial(task, held, index) for index in range(5)]
    gc.disable()
    try:
        with pytest.raises(ValueError, match="1"):
            list(in_order(tasks, 2))
        del held, tasks
        # The helper drops its cancelled tasks only when it comes to them.
        _pool(1).submit(int).result()
        assert is_alive() is None
    finally:
        gc.enable()
