import threading
import time
from functools import partial

import pytest

from gaussnode.engines.threads import Helpers


def slept(value, seconds=0.002):
    time.sleep(seconds)
    return value


def test_results_come_in_order_from_the_caller_and_a_helper(random):
    def task(index, seconds):
        return slept((index, threading.get_ident()), seconds)

    tasks = [partial(task, index, seconds) for index, seconds in enumerate(random.uniform(0.001, 0.01, 8))]
    order, threads = zip(*Helpers(1).run_all(tasks), strict=True)
    assert order == tuple(range(8))
    assert threading.get_ident() in threads
    assert len(set(threads)) == 2


def test_each_task_runs_once_when_threads_stop_paying():
    ran, lock = [], threading.Lock()

    def task(index):
        with lock:
            ran.append(slept(index, 0.001 if index == 0 else 0.004))
        return index, threading.get_ident()

    order, threads = zip(*Helpers(2).run_all([partial(task, index) for index in range(40)]), strict=True)
    assert list(order) == sorted(ran) == list(range(40))
    assert set(threads[30:]) == {threading.get_ident()}


def test_a_task_may_share_tasks_of_its_own():
    helpers = Helpers(1)
    inner = [partial(slept, index) for index in range(4)]
    assert list(helpers.run_all([lambda: sum(helpers.run_all(inner))] * 5)) == [6] * 5


@pytest.mark.parametrize("failing", range(4))
def test_a_failure_reaches_the_caller_and_the_rest_are_dropped(failing):
    started = []

    def task(index):
        started.append(index)
        return 1 / slept(index - failing)

    with pytest.raises(ZeroDivisionError):
        list(Helpers(1).run_all([partial(task, index) for index in range(40)]))
    assert len(started) < 10
