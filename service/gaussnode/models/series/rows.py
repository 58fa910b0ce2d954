"""Small matrices for the time loops, held row by row.

A matrix is the address of its first row, and a `stride` in bytes leads to the next. A row is gone through a SIMD
register at a time, so it is padded to whole registers, with zeros after its `count` entries.
"""

import math
from typing import cast

from numba.extending import register_jitable

from gaussnode.compiling import Function
from gaussnode.engines.kernels.compiled import OPTIONS
from gaussnode.engines.kernels.portable import (
    absolute,
    address_of,
    first_lanes,
    lane_sum,
    load,
    repeated,
    short_loops,
    store,
    where,
)
from gaussnode.engines.kernels.vectors import BYTES, LANES, Address, Vector
from gaussnode.engines.protocol import Array

# A sum below this share of its terms is taken for rounding, wherever it matters whether the sum is exactly 0.
# It is 65,000 units of the last place, since the terms carry the rounding of earlier steps.
ROUNDING = 2.0**-36
# A reflection loses about as many digits as its pivot is smaller than its row. Below this share of the row's
# squared norm, the largest entry is the pivot instead.
WEAK_PIVOT = 1e-4
# A sum of squares below this has lost digits to underflow, and its reciprocal is about to overflow.
UNDERFLOW = 1e-300
# Each row has eight numbers of notes just before it. These are those of a reflector.
COLUMN, SWAPPED, WEIGHT = -1, -2, -3

# Unlike `njit`, `register_jitable` does not compile a function again for each constant that it is given.
_INNER = {"no_cfunc_wrapper": True, "_nrt": False, **OPTIONS}


def inlined(function: Function) -> Function:
    """Part of a time loop. Nothing there allocates, so no references are counted."""
    return cast("Function", register_jitable(forceinline=True, **_INNER)(function))


def called(function: Function) -> Function:
    """The same, for a part that is too long to compile again in each caller."""
    return cast("Function", register_jitable(**_INNER)(function))


@inlined
def entry(array: Array, item: int, step: int) -> Address:
    """The numbers of `array` (items, steps, numbers) for one item and step. An axis of length 1 is shared."""
    items, steps = array.shape[0] > 1, array.shape[1] > 1
    return address_of(array) + (items * item * array.strides[0] + steps * step * array.strides[1])


@inlined
def registers(count: int) -> int:
    """The registers that so many entries take."""
    return (count + LANES - 1) >> 3


@inlined
def between(row: Address, register: int, first: int, last: int) -> Vector:
    """One register of a row, with 0 for each entry that is not from `first` up to `last`."""
    inside = where(first_lanes(last - LANES * register), load(row + BYTES * register), 0.0)
    return where(first_lanes(first - LANES * register), 0.0, inside)


@inlined
def with_entry(values: Vector, register: int, index: int, value: float) -> Vector:
    """One register of a row, with `value` for the row's entry `index` if it lies there."""
    lane = index - LANES * register
    return where(first_lanes(lane), values, where(first_lanes(lane + 1), value, values))


@inlined
def dot(left: Address, right: Address, count: int) -> float:
    short_loops()
    total = load(left) * load(right)
    for k in range(1, registers(count)):
        total += load(left + BYTES * k) * load(right + BYTES * k)
    return float(lane_sum(total))


@inlined
def dots(target: Address, matrix: Address, stride: int, rows: int, other: Address, count: int) -> None:
    """Of each row with `other`. Two rows share each load of it."""
    short_loops()
    for pair in range((rows + 1) >> 1):
        i, j = 2 * pair, min(2 * pair + 1, rows - 1)
        upper, lower, values = matrix + i * stride, matrix + j * stride, load(other)
        one, two = load(upper) * values, load(lower) * values
        for k in range(1, registers(count)):
            values = load(other + BYTES * k)
            one += load(upper + BYTES * k) * values
            two += load(lower + BYTES * k) * values
        target[i], target[j] = lane_sum(one), lane_sum(two)


@inlined
def subtract(row: Address, weight: float, other: Address, count: int) -> None:
    short_loops()
    for k in range(registers(count)):
        store(row + BYTES * k, load(row + BYTES * k) - weight * load(other + BYTES * k))


@inlined
def difference(before: Vector, taken: Vector) -> Vector:
    """With 0 where only rounding is left."""
    return where(absolute(before - taken) <= ROUNDING * absolute(before), 0.0, before - taken)


@called
def keep_first(matrix: Address, stride: int, rows: int, kept: int, count: int) -> None:
    """Make the entries from `kept` up to `count` zeros, whatever was there."""
    short_loops()
    for i in range(rows):
        for k in range(kept >> 3, registers(count)):
            store(matrix + (i * stride + BYTES * k), between(matrix + i * stride, k, 0, kept))


@called
def copy(target: Address, source: Address, stride: int, rows: int, count: int) -> None:
    """With each row's notes."""
    short_loops()
    for i in range(rows):
        for k in range(-1, registers(count)):
            store(target + (i * stride + BYTES * k), load(source + (i * stride + BYTES * k)))


@inlined
def combined(weights: Address, first: int, last: int, column: Address, stride: int) -> Vector:
    """One register of Σ weights[j]·row j, for j from `first` up to `last`. `column` is that register of row 0."""
    short_loops()
    even = odd = repeated(0.0)
    while first + 1 < last:
        even += weights[first] * load(column + first * stride)
        odd += weights[first + 1] * load(column + (first + 1) * stride)
        first += 2
    if first < last:
        even += weights[first] * load(column + first * stride)
    return even + odd


@inlined
def combine(target: Address, weights: Address, first: int, last: int, matrix: Address, stride: int, count: int) -> None:
    short_loops()
    for k in range(registers(count)):
        store(target + BYTES * k, combined(weights, first, last, matrix + BYTES * k, stride))


@inlined
def largest(row: Address, first: int, last: int) -> int:
    """The index of the entry that is furthest from 0."""
    short_loops()
    found, size = first, 0.0
    for j in range(first, last):
        if abs(row[j]) > size:
            found, size = j, abs(row[j])
    return found


@inlined
def swap_columns(matrix: Address, stride: int, rows: int, one: int, other: int) -> None:
    short_loops()
    for i in range(rows):
        row = matrix + i * stride
        row[one], row[other] = row[other], row[one]


@called
def find_bands(bands: Address, matrix: Address, size: int) -> None:
    """For each row of a square with no padding: where its nonzero entries begin and end. A season has few."""
    short_loops()
    for i in range(size):
        first, last = 0, size
        while last > 0 and matrix[i * size + last - 1] == 0:
            last -= 1
        while first < last and matrix[i * size + first] == 0:
            first += 1
        bands[2 * i], bands[2 * i + 1] = first, last


@called
def triangularise(
    matrix: Address,
    stride: int,
    rows: int,
    carried: int,
    first: int,
    last: int,
    reflectors: Address,
    reflector_stride: int,
    work: Address,
    keeps_rank: bool,
) -> int:
    """Rotate the columns from `first` up to `last` until they are lower triangular, by Householder reflections.

    The `carried` rows that follow turn with them. Each reflection I − WEIGHT·uuᵀ, after a swap of COLUMN and SWAPPED,
    is written to `reflectors`, and their number is returned. With `keeps_rank`, rounding makes no new direction.
    With no rows carried, a row of zeros leaves its column to the next.
    """
    short_loops()
    made, end, skipped = 0, registers(last), 0
    for i in range(rows):
        column, row, reflector = first + i - skipped, matrix + i * stride, reflectors + made * reflector_stride
        if column >= last - 1:
            break
        start, swapped, left = column >> 3, column, rows + carried - i
        for k in range(start, end):
            store(reflector + BYTES * k, between(row, k, column, last))
        # All the products are taken before the norm is known, so that none waits for its square root.
        dots(work, row + BYTES * start, stride, left, reflector + BYTES * start, last - LANES * start)
        squared_norm, pivot = work[0], row[column]
        if squared_norm < UNDERFLOW:
            skipped += carried == 0 and row[largest(row, column, last)] == 0
            for j in range(column + 1, last):
                row[j] = 0.0
            continue
        if pivot * pivot < WEAK_PIVOT * squared_norm:
            swapped = largest(row, column, last)
            swap_columns(row, stride, left, column, swapped)
            reflector[swapped], pivot = pivot, row[column]
        norm = math.copysign(math.sqrt(squared_norm), pivot)
        weight = 1 / (squared_norm + norm * pivot)
        for j in range(1, left):
            work[j] = weight * (work[j] + norm * (row + j * stride)[column])
        for k in range(start, end):
            at, values = row + BYTES * k, load(reflector + BYTES * k)
            store(at, with_entry(load(at) - values, k, column, -norm))
            values = with_entry(values, k, column, pivot + norm)
            store(reflector + BYTES * k, values)
            for j in range(1, left):
                at = at + stride
                store(at, difference(load(at), work[j] * values) if keeps_rank else load(at) - work[j] * values)
        reflector[COLUMN], reflector[SWAPPED], reflector[WEIGHT] = column, swapped, weight
        made += 1
    return made
