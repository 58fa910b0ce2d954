"""Holding the GPU to the CPU before it takes requests. This also compiles its kernels."""

import copy
from typing import Any

import numpy as np

from gaussnode.batching.watch import Watch
from gaussnode.engines.protocol import Device
from gaussnode.engines.selfcheck import first_disagreement
from gaussnode.operations.catalogue import OPERATIONS
from gaussnode.settings import Limits

# Rounding can move the sweep at which a fit stops, so both engines run the same few.
_FEW_SWEEPS = {"max_iterations": 5, "tolerance": 0}


def first_difference(engine: Device, reference: Device) -> str | None:
    """The first primitive, or else the first route's example, on which the two engines differ."""
    if primitive := first_disagreement(engine, reference):
        return primitive
    # The defaults, since the service's own limits may be too low for an example.
    limits = Limits.model_construct()
    for operation in OPERATIONS.values():
        job = operation.plan(copy.deepcopy(operation.example) | (_FEW_SWEEPS if operation.streams else {}), limits)
        answers = (operation.run(job, each, Watch()) for each in (engine, reference))
        if not (operation.request.cpu_only or _agree(*answers)):
            return str(operation.path)
    return None


def _agree(got: Any, expected: Any) -> bool:
    if isinstance(expected, dict):
        return got.keys() == expected.keys() and all(_agree(got[name], expected[name]) for name in expected)
    if not hasattr(expected, "shape"):
        return bool(got == expected)
    return got.shape == expected.shape and np.allclose(got, expected, rtol=1e-7, atol=1e-10, equal_nan=True)
