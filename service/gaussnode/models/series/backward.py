"""The smoother, which undoes the filter's changes of coordinates, last first.

Given all the readings, the coordinates z of a step's belief are N(centre, WWᵀ). Each change is undone on the rows of W,
and a coordinate that compression dropped comes back as it was, since no later reading saw it. As nothing is inverted
or subtracted from a covariance, the smoother needs no test of rank, and is as accurate as the filter.
"""

from typing import NamedTuple

from gaussnode.engines.kernels.portable import load, repeated, short_loops, store
from gaussnode.engines.kernels.vectors import BYTES, LANES, Address, Vector
from gaussnode.engines.protocol import Array
from gaussnode.models.series.layout import (
    ALPHA,
    COUNT,
    FLAT,
    GAMMA,
    INVERSE_SD,
    MOVE,
    NOISE_SD,
    PIVOT,
    REFLECTIONS,
    SOLVED,
    SOLVED_MOVE,
    SOLVED_SD,
    SOLVED_SWAP,
    UNCOMPRESSED,
    Sizes,
    Window,
    time_loop,
)
from gaussnode.models.series.reading import rotations
from gaussnode.models.series.rows import (
    COLUMN,
    SWAPPED,
    WEIGHT,
    between,
    called,
    dot,
    entry,
    inlined,
    keep_first,
    registers,
    triangularise,
    with_entry,
)


class Backward(NamedTuple):
    """Each is (items, steps, numbers). A result with no numbers is not wanted."""

    carried: Array
    """From the window after this one: the centre, whose COUNT is the columns of W or else 0, and then W."""
    tape: Array
    work: Array
    mean: Array
    variance: Array
    covariance: Array
    cross_covariance: Array
    """Cov(xₜ, xₜ₋₁), for each step but the very first."""


@inlined
def _combined_pair(weights: Address, first: int, last: int, column: Address, stride: int) -> tuple[Vector, Vector]:
    """Two registers of Σ weights[j]·row j. The second may lie past the columns of W, where nothing reads it."""
    short_loops()
    left, right, at = repeated(0.0), repeated(0.0), column + first * stride
    for j in range(first, last):
        left, right, at = left + weights[j] * load(at), right + weights[j] * load(at + BYTES), at + stride
    return left, right


@inlined
def _reflect(
    root: Address, stride: int, columns: int, u: Address, first: int, last: int, weight: float, pivot: int, own: float
) -> None:
    """With τ = uᵀW over the rows from `first` up to `last`: row j loses weight·u[j]·τ, but row `pivot` is own·τ."""
    short_loops()
    for pair in range((registers(columns) + 1) >> 1):
        column = root + 2 * BYTES * pair
        left, right = _combined_pair(u, first, last, column, stride)
        at, left_step, right_step = column + first * stride, weight * left, weight * right
        for j in range(first, last):
            entry_of_u = u[j]
            store(at, load(at) - entry_of_u * left_step)
            store(at + BYTES, load(at + BYTES) - entry_of_u * right_step)
            at = at + stride
        if pivot >= 0:
            store(column + pivot * stride, own * left)
            store(column + (pivot * stride + BYTES), own * right)


@called
def _swap_rows(centre: Address, stride: int, columns: int, one: int, other: int) -> None:
    short_loops()
    centre[one], centre[other] = centre[other], centre[one]
    for k in range(registers(columns)):
        upper, lower = centre + ((one + 1) * stride + BYTES * k), centre + ((other + 1) * stride + BYTES * k)
        values = load(upper)
        store(upper, load(lower))
        store(lower, values)


@called
def _undo_reading(centre: Address, stride: int, count: int, columns: int, f: Address) -> None:
    """The transpose of a reading's reflection. It spends the record."""
    short_loops()
    pivot, alpha, move = int(f[PIVOT]), f[ALPHA], f[MOVE]
    own, own_move = -(alpha * f[pivot] + f[GAMMA]), move * f[pivot]
    store(f + BYTES * (pivot >> 3), with_entry(load(f + BYTES * (pivot >> 3)), pivot >> 3, pivot, f[NOISE_SD]))
    total = dot(f, centre, count)
    for k in range(registers(count)):
        values = load(centre + BYTES * k) + (move - alpha * total) * load(f + BYTES * k)
        store(centre + BYTES * k, with_entry(values, k, pivot, own * total + own_move))
    _reflect(centre + stride, stride, columns, f, 0, count, alpha, pivot, own)


@called
def _undo_rotations(centre: Address, stride: int, count: int, columns: int, f: Address, work: Address) -> None:
    """The coordinate that they gathered is known, or else has the place of the flat one that was solved for."""
    short_loops()
    first, solved, cosines, sines = int(f[PIVOT]), int((f + stride)[SOLVED]), work, work + stride
    rotations(cosines, sines, f, f[NOISE_SD], first, count)
    mean = centre[solved] if solved >= 0 else f[MOVE] / f[INVERSE_SD]
    for j in range(first, count):
        centre[j], mean = cosines[j] * centre[j] + sines[j] * mean, cosines[j] * mean - sines[j] * centre[j]
    for k in range(registers(columns)):
        column = centre + (stride + BYTES * k)
        gathered = load(column + solved * stride) if solved >= 0 else repeated(0.0)
        for j in range(first, count):
            values = load(column + j * stride)
            store(column + j * stride, cosines[j] * values + sines[j] * gathered)
            gathered = cosines[j] * gathered - sines[j] * values


@called
def _undo_solving(centre: Address, stride: int, states: int, columns: int, gain: Address) -> None:
    """The flat coordinate is what is left of the residual, over its weight."""
    short_loops()
    solved, part = int(gain[SOLVED]), gain + BYTES * registers(states)
    weight, total = part[solved], gain[SOLVED_MOVE]
    part[solved] = gain[SOLVED_SD]
    for j in range(solved + 1):
        total -= part[j] * centre[j]
    centre[solved] = total / weight
    _reflect(centre + stride, stride, columns, part, 0, solved + 1, 0.0, solved, -1 / weight)
    _swap_rows(centre, stride, columns, solved, int(gain[SOLVED_SWAP]))


@called
def _undo_reflection(centre: Address, stride: int, last: int, columns: int, u: Address) -> None:
    short_loops()
    first = int(u[COLUMN])
    skipped = BYTES * (first >> 3)
    step = u[WEIGHT] * dot(u + skipped, centre + skipped, last - skipped // 8)
    for k in range(first >> 3, registers(last)):
        store(centre + BYTES * k, load(centre + BYTES * k) - step * load(u + BYTES * k))
    _reflect(centre + stride, stride, columns, u, first, last, u[WEIGHT], -1, 0.0)
    if u[SWAPPED] != first:
        _swap_rows(centre, stride, columns, first, int(u[SWAPPED]))


@called
def _add_unseen(centre: Address, stride: int, count: int, columns: int, added: int, shift: Address) -> None:
    """Add so many coordinates that are still N(shift, I), each with a column of its own."""
    short_loops()
    keep_first(centre + stride, stride, count, columns, columns + added)
    for j in range(count, count + added):
        for k in range(registers(columns + added)):
            row = centre + (j + 1) * stride
            store(row + BYTES * k, with_entry(between(row, k, 0, 0), k, columns + j - count, 1.0))
    for k in range(count >> 3, registers(count + added)):
        store(centre + BYTES * k, between(centre, k, 0, count) + between(shift, k, count, count + added))


@called
def _times_root(target: Address, belief: Address, root: Address, stride: int, states: int, columns: int) -> None:
    """factor·W, which is a root of the state's covariance."""
    short_loops()
    for i in range(states):
        for pair in range((registers(columns) + 1) >> 1):
            left, right = _combined_pair(belief + i * stride, 0, int(belief[COUNT]), root + 2 * BYTES * pair, stride)
            store(target + (i * stride + 2 * BYTES * pair), left)
            store(target + (i * stride + 2 * BYTES * pair + BYTES), right)


def _smooth(sizes: Sizes, window: Window, arrays: Backward) -> None:
    short_loops()
    states, readings, width, _, _, _, first_step, first_item, last_item, begin, end = sizes
    stride, scratch = 8 * (width + LANES), entry(arrays.work, 0, 0) + BYTES
    spread, earlier = scratch + 2 * stride, scratch + (states + 2) * stride
    for item in range(first_item, last_item):
        centre = entry(arrays.carried, item, 0) + BYTES
        root, columns = centre + stride, int(centre[COUNT])
        for step in range(end - 1, begin - 1, -1):
            belief = entry(arrays.tape, item - first_item, step - begin + 1) + BYTES
            shift, records = belief + states * stride, belief + (states + 3) * stride
            count, uncompressed = int(belief[COUNT]), int(belief[UNCOMPRESSED])
            if columns == 0:
                _add_unseen(centre, stride, 0, 0, count, shift)
                columns = count
            store(centre + BYTES * (count >> 3), between(centre, count >> 3, 0, count))
            if columns > count < uncompressed:
                triangularise(root, stride, count, 0, 0, columns, scratch, 0, scratch + stride, False)
                columns = count

            _times_root(spread, belief, root, stride, states, columns)
            means, variances = entry(arrays.mean, item, step), entry(arrays.variance, item, step)
            for i in range(states):
                means[i] = (shift + stride)[i] + dot(belief + i * stride, centre, count)
                variances[i] = dot(spread + i * stride, spread + i * stride, columns)
            for i in range(states if arrays.covariance.shape[2] else 0):
                covariance = entry(arrays.covariance, item, step)
                for j in range(i + 1):
                    value = dot(spread + i * stride, spread + j * stride, columns)
                    covariance[i * states + j] = covariance[j * states + i] = value

            flat, spread_columns = int(belief[FLAT]), columns
            for i in range(readings - 1, -1, -1):
                record = records + 2 * i * stride
                solved = int((record + stride)[SOLVED])
                if record[PIVOT] >= 0 and record[ALPHA] == 0:
                    _undo_rotations(centre, stride, count, columns, record, scratch)
                elif record[PIVOT] >= 0:
                    _undo_reading(centre, stride, count, columns, record)
                if solved >= 0:
                    _undo_solving(centre, stride, states, columns, record + stride)
                    flat += 1
            if uncompressed > count:
                _add_unseen(centre, stride, count, columns, uncompressed - count, records + -stride)
                columns += uncompressed - count
            for i in range(int(belief[REFLECTIONS]) - 1, -1, -1):
                u = records + (2 * readings + i) * stride
                _undo_reflection(centre, stride, flat if u[COLUMN] < flat else uncompressed, columns, u)

            if arrays.cross_covariance.shape[2] and first_step + step:
                before = entry(arrays.tape, item - first_item, step - begin) + BYTES
                _times_root(earlier, before, root, stride, states, columns)
                cross = entry(arrays.cross_covariance, item, step)
                for i in range(states):
                    for j in range(states):
                        cross[i * states + j] = dot(spread + i * stride, earlier + j * stride, spread_columns)
        centre[COUNT] = columns


SMOOTH = time_loop(_smooth, Backward)
