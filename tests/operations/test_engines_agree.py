"""Every route's example on each engine, which under `make test-gpu` is the GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gaussnode.engines.cpu import NumpyEngine
from gaussnode.operations.catalogue import OPERATIONS
from gaussnode.operations.rehearsal import first_difference


def test_every_route_agrees_with_numpy(engine):
    assert first_difference(engine, NumpyEngine()) is None


def test_concurrent_requests_do_not_disturb_each_other(post):
    def answer(path):
        return post(path, **OPERATIONS[path].example | ({"max_iterations": 3} if OPERATIONS[path].streams else {}))

    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_equal([*pool.map(answer, OPERATIONS)], [*map(answer, OPERATIONS)])
