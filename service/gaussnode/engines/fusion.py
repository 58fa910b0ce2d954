"""An elementwise formula as one Numba loop, as `cupy.fuse` makes it one GPU kernel."""

import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numba import types
from numba.extending import register_jitable

from gaussnode.engines import simd
from gaussnode.engines.compiled import OPTIONS, kernel
from gaussnode.maths.engine import Array

_MOST_INPUTS = 6
_INPUTS = types.UniTuple(types.Array(types.float64, 1, "C", readonly=True), _MOST_INPUTS)
_OUTPUTS = types.Array(types.float64, 2, "C")


@cache
def _register(formula: Callable[..., Any]) -> None:
    """Let a kernel call the formula, and the others of its module that it calls."""
    register_jitable(forceinline=True, **OPTIONS)(formula)
    for name in formula.__code__.co_names:
        if inspect.isfunction(called := formula.__globals__.get(name)):
            _register(called)


@cache
def fused(formula: Callable[..., Any]) -> Callable[..., Any]:
    _register(formula)
    count = formula.__code__.co_argcount - 1
    with np.errstate(all="ignore"):
        outputs = np.size(formula(np, *np.ones(count)))
    # Numba keys its cache by this file and by what the loop closes over, and must also see these two change.
    sources = hashlib.sha256(b"".join(Path(inspect.getfile(each)).read_bytes() for each in (formula, simd))).hexdigest()

    @kernel(types.void, _INPUTS, _OUTPUTS)
    def loop(inputs: tuple[Array, ...], results: Array) -> None:
        _ = sources
        a, b, c, d, e, f = inputs
        for n in range(results.shape[1]):
            values = formula(simd, *(a[n], b[n], c[n], d[n], e[n], f[n])[:count])
            if outputs == 1:
                results[0, n] = values
            else:
                for row in range(outputs):
                    results[row, n] = values[row]

    def run(*arrays: Array) -> Any:
        shape = np.broadcast(*arrays).shape
        flat = [(each if each.shape == shape else np.full(shape, each)).ravel() for each in arrays]
        results = np.empty((outputs, *shape))
        loop((*flat, *flat[:1] * (_MOST_INPUTS - count)), results.reshape(outputs, len(flat[0])))
        return results[0] if outputs == 1 else tuple(results)

    return run
