import threading
import time
from functools import partial

import pytest

from gaussnode.batching.threads import in_order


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
    assert len(set(threads)) > 1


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
