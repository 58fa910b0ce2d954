"""Calling an operation in process, with everything but the transport."""

import numpy as np

from gaussnode.batching.watch import Watch
from gaussnode.engines.cpu import NumpyEngine
from gaussnode.engines.plain import PlainEngine
from gaussnode.operations.catalogue import OPERATIONS
from gaussnode.settings import Limits

LIMITS = Limits()


def copied(value):
    """As a decoder would give it: fresh containers, and float64 arrays."""
    if isinstance(value, dict):
        return {name: copied(each) for name, each in value.items()}
    if isinstance(value, list):
        return [copied(each) for each in value]
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value, float) if value.ndim else value.item()
    return value


def call(engine, path, /, **request):
    operation = OPERATIONS[path]
    job = operation.plan(copied(request), LIMITS)
    return operation.run(
        job, NumpyEngine() if operation.request.cpu_only and not isinstance(engine, PlainEngine) else engine, Watch()
    )
