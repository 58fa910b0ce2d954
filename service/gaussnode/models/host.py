"""Small steps of a fit, which run on the host whatever the engine, and whose time in NumPy is mostly overhead.

Each is NumPy code that Numba can also compile. Its loops are short, so Python runs it well enough until then.
A row is filled by `np.add(values, 0.0, row)`, since Numba takes seconds to compile `row[...] = values`.
"""

from collections.abc import Callable
from functools import cache
from typing import cast

import numpy as np
from numba import types

from gaussnode.compiling import Function, Kernel
from gaussnode.engines.kernels.compiled import OPTIONS
from gaussnode.engines.plain import PlainEngine
from gaussnode.engines.protocol import Device

NUMBER, WHOLE, INDICES = types.float64, types.int64, types.int64[::1]
# Arrays in row order, which a step only reads.
VECTOR, MATRIX, MATRICES = (types.Array(types.float64, rank, "C", readonly=True) for rank in (1, 2, 3))
# Compiling a step takes about this long, so it is not worth it until Python has spent as much on that step.
COMPILING_SECONDS = 3.0


def host_step(*arguments: object) -> Callable[[Function], Function]:
    """Declares a step by the types of its arguments. No job counts as too large for Python."""

    def declared(function: Function) -> Function:
        step = Kernel(function, arguments, runs_in_python=lambda *_: 0, **OPTIONS)
        step.python_seconds_left = COMPILING_SECONDS
        return cast("Function", step)

    return declared


_plain_engine = cache(PlainEngine)


def host_of(engine: Device) -> Device:
    """An engine for arrays on the host."""
    return engine if engine.xp is np else _plain_engine()
