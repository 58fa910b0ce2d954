"""An elementwise formula as one Numba loop, as `cupy.fuse` makes it one GPU kernel."""

import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numba import types
from numba.extending import register_jitable

from gaussnode.engines.kernels import simd
from gaussnode.engines.kernels.compiled import OPTIONS, inlined, kernel
from gaussnode.engines.kernels.panels import AHEAD, store_lanes
from gaussnode.engines.kernels.vectors import (
    BYTES,
    LANES,
    Vector,
    address_of,
    doubled,
    halves,
    load_first,
    load_repeated,
    prefetch,
    store,
)
from gaussnode.engines.protocol import Array

# Four vectors go through a formula in step, each in the others' delays.
_STEP = 4 * LANES
_INPUT, _OUTPUT = types.Array(types.float64, 1, "C", readonly=True), types.Array(types.float64, 1, "C")


@cache
def _register(formula: Callable[..., Any]) -> frozenset[Path]:
    """Let a kernel call the formula and every function that it calls, and give the files that they are in."""
    register_jitable(forceinline=True, **OPTIONS)(formula)
    called = filter(inspect.isfunction, map(formula.__globals__.get, formula.__code__.co_names))
    return frozenset([Path(inspect.getfile(formula))]).union(*map(_register, called))


@inlined
def _read(numbers: Array, start: int) -> Vector:
    address, left = address_of(numbers) + 8 * start, len(numbers) - start
    if len(numbers) == 1:
        a = b = c = d = load_repeated(address_of(numbers))
    else:
        for line in range(4):
            prefetch(address + AHEAD + line * BYTES)
        a, b = load_first(address, left), load_first(address + BYTES, left - LANES)
        c, d = load_first(address + 2 * BYTES, left - 2 * LANES), load_first(address + 3 * BYTES, left - 3 * LANES)
    return doubled(doubled(a, b), doubled(c, d))


@inlined
def _write(values: Vector, numbers: Array, start: int) -> None:
    first, second = halves(values)
    quarters = halves(first) + halves(second)
    address, left = address_of(numbers) + 8 * start, len(numbers) - start
    # With a branch for each vector, LLVM would compute them one after another, at under half the speed.
    if left >= _STEP:
        for line in range(4):
            store(address + line * BYTES, quarters[line])
    else:
        for line in range(4):
            store_lanes(address + line * BYTES, left - line * LANES, quarters[line])


@cache
def fused(formula: Callable[..., Any]) -> Callable[..., Any]:
    count = formula.__code__.co_argcount - 1
    with np.errstate(all="ignore"):
        outputs = np.size(formula(np, *np.ones(count)))
    # Numba cannot build a tuple in a loop. So it reads the most that there may be, and drops the repeats.
    a, b, c, d, e, f, g, h, i = (min(index, count - 1) for index in range(9))

    def loop(x: tuple[Array, ...], targets: tuple[Array, ...]) -> None:
        for n in range(0, len(targets[0]), _STEP):
            first = (_read(x[a], n), _read(x[b], n), _read(x[c], n), _read(x[d], n), _read(x[e], n))
            rest = (_read(x[f], n), _read(x[g], n), _read(x[h], n), _read(x[i], n))
            values = formula(simd, *(first + rest)[:count])
            if outputs == 1:
                _write(values, targets[0], n)
            else:
                for row in range(outputs):
                    _write(values[row], targets[row], n)

    loop.__qualname__ = formula.__name__
    kinds = (types.UniTuple(_INPUT, count), types.UniTuple(_OUTPUT, outputs))
    compiled = kernel(types.void, *kinds, uses=sorted(_register(formula)))(loop)

    def call(*arrays: Array) -> Any:
        shape = np.broadcast(*arrays).shape
        flat = [(each if each.size == 1 or each.shape == shape else np.full(shape, each)).ravel() for each in arrays]
        results = [np.empty(shape) for _ in range(outputs)]
        compiled(tuple(flat), tuple([each.ravel() for each in results]))
        return results[0] if outputs == 1 else tuple(results)

    return call
