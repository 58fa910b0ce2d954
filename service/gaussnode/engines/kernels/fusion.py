"""An elementwise formula as one Numba loop, as `cupy.fuse` makes it one GPU kernel."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numba import types
from numba.extending import register_jitable

from gaussnode.engines.kernels import simd
from gaussnode.engines.kernels.addresses import address_of
from gaussnode.engines.kernels.compiled import OPTIONS, inlined, kernel
from gaussnode.engines.kernels.panels import AHEAD, Panel, new_panel, release, store_lanes
from gaussnode.engines.kernels.vectors import (
    BYTES,
    LANES,
    Vector,
    doubled,
    first_lanes,
    halves,
    lane_sum,
    load_first,
    load_repeated,
    prefetch,
    repeated,
    where,
)
from gaussnode.maths.engine import Array

# Four vectors go through a formula in step, each in the others' delays.
_STEP = 4 * LANES
_INPUT, _OUTPUT = types.Array(types.float64, 1, "C", readonly=True), types.Array(types.float64, 1, "C")
_NOWHERE = np.empty(0)


@cache
def _register(formula: Callable[..., Any]) -> None:
    """Let a kernel call the formula, and the others of its module that it calls."""
    register_jitable(forceinline=True, **OPTIONS)(formula)
    for name in formula.__code__.co_names:
        if inspect.isfunction(called := formula.__globals__.get(name)):
            _register(called)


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
def _write(values: Vector, numbers: Array, start: int, left: int) -> Vector:
    """Store the first `left` values, unless `numbers` is empty, and give vectors whose lanes add up to their sum."""
    first, second = halves(values)
    quarters, total = halves(first) + halves(second), repeated(0.0)
    for line in range(4):
        if len(numbers):
            prefetch(address_of(numbers) + 8 * start + line * BYTES + AHEAD)
            store_lanes(address_of(numbers) + 8 * start + line * BYTES, left - line * LANES, quarters[line])
        total += where(first_lanes(left - line * LANES), quarters[line], 0.0)
    return total


@inlined
def _add(totals: Panel, column: int, value: Vector) -> None:
    """Knuth's two-sum: the second row gathers what rounding drops from the first."""
    before = totals[0, column]
    totals[0, column] = after = before + value
    taken = after - before
    totals[1, column] += (before - (after - taken)) + (value - taken)


class Fused:
    """`formula(xp, *arrays)`, compiled."""

    def __init__(self, formula: Callable[..., Any]) -> None:
        _register(formula)
        count = formula.__code__.co_argcount - 1
        with np.errstate(all="ignore"):
            self.outputs = outputs = np.size(formula(np, *np.ones(count)))
        # Numba cannot build a tuple in a loop. So it reads the most that there may be, and drops the repeats.
        a, b, c, d, e, f, g, h, i = (min(index, count - 1) for index in range(9))

        def loop(length: int, x: tuple[Array, ...], targets: tuple[Array, ...], sums: Array) -> None:
            totals, memory = new_panel(2, outputs)
            memory[:] = 0.0
            for n in range(0, length, _STEP):
                first = (_read(x[a], n), _read(x[b], n), _read(x[c], n), _read(x[d], n), _read(x[e], n))
                rest = (_read(x[f], n), _read(x[g], n), _read(x[h], n), _read(x[i], n))
                values = formula(simd, *(first + rest)[:count])
                if outputs == 1:
                    _add(totals, 0, _write(values, targets[0], n, length - n))
                else:
                    for row in range(outputs):
                        _add(totals, row, _write(values[row], targets[row], n, length - n))
            for row in range(outputs):
                dropped = totals[1, row]
                sums[row] = lane_sum(totals[0, row] + where(dropped == dropped, dropped, 0.0))
            release(memory)

        loop.__qualname__ = formula.__name__
        kinds = (types.int64, types.UniTuple(_INPUT, count), types.UniTuple(_OUTPUT, outputs), _OUTPUT)
        self.loop = kernel(types.void, *kinds)(loop)

    def __call__(self, *arrays: Array) -> Any:
        shape = np.broadcast(*arrays).shape
        flat = [(each if each.size == 1 or each.shape == shape else np.full(shape, each)).ravel() for each in arrays]
        results = [np.empty(shape) for _ in range(self.outputs)]
        self.loop(results[0].size, tuple(flat), tuple([each.ravel() for each in results]), np.empty(self.outputs))
        return results[0] if self.outputs == 1 else tuple(results)

    def into(self, length: int, arrays: Sequence[Array], targets: dict[int, Array]) -> Array:
        sums, chosen = np.empty(self.outputs), [targets.get(index, _NOWHERE) for index in range(self.outputs)]
        self.loop(length, tuple([each.ravel() for each in arrays]), tuple(chosen), sums)
        return sums


fused = cache(Fused)
