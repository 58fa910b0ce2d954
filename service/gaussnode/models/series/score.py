"""The gradient of the log-likelihood, by the disturbance smoother of Durbin and Koopman.

Going back in time, r is the gradient by the predicted state's mean and N its variance; u and V are the same for the
readings. With x the smoothed state:

    ∂/∂transition_offset = r        ∂/∂transition_noise = (rrᵀ − N)/2       ∂/∂transition = rxᵀ − Cov(r, x)
    ∂/∂observation_offset = u       ∂/∂observation_noise = (uuᵀ − V)/2      ∂/∂observation = uxᵀ − Cov(u, x)

None needs the inverse of a noise. Each of r, u and x is held as rows whose entry 0 is the value, and whose others are
its loadings on independent standard normals. So N is in square-root form too, and a covariance is a dot product.
"""

import math
from typing import NamedTuple

from gaussnode.engines.kernels.portable import lane_sum, load, repeated, short_loops, store
from gaussnode.engines.kernels.vectors import BYTES, LANES, Address
from gaussnode.engines.protocol import Array
from gaussnode.models.series.layout import COUNT, INNOVATION, INVERSE_SD, Sizes, Window, time_loop
from gaussnode.models.series.noise import decorrelate, parts
from gaussnode.models.series.reading import was_used
from gaussnode.models.series.rows import (
    between,
    called,
    combine,
    copy,
    dot,
    entry,
    find_bands,
    inlined,
    keep_first,
    registers,
    subtract,
    triangularise,
    with_entry,
)


class Score(NamedTuple):
    """Each is (items, steps, numbers). A sum with one step is over the whole window; one with no numbers is unwanted.

    The sums for an equation with n rows are: `values`, of r or u (n); `noise`, of rrᵀ and then N, either whole or
    their diagonals; and `matrix`, of the gradient (n, D) and then the information Nᵢᵢxⱼ².
    """

    carried: Array
    """The rows of r from the window after this one. COUNT is the entries of each, or else 0."""
    tape: Array
    work: Array
    transition_values: Array
    transition_noise: Array
    transition_matrix: Array
    observation_values: Array
    observation_noise: Array
    observation_matrix: Array


@inlined
def most_columns(states: int, readings: int) -> int:
    """Of a row. Each reading adds one, and when they run out they are compressed."""
    return LANES * registers(states + readings + LANES)


@called
def _covariance(left: Address, right: Address, columns: int) -> float:
    short_loops()
    total = repeated(0.0)
    for k in range(registers(columns)):
        total += between(left, k, 1, columns) * load(right + BYTES * k)
    return float(lane_sum(total))


@called
def _add_noise(values: Address, sums: Address, numbers: int, r: Address, stride: int, rows: int, columns: int) -> None:
    short_loops()
    is_whole = numbers > 2 * rows
    for i in range(rows):
        row = r + i * stride
        values[i] += row[0]
        for j in range(0 if is_whole else i, rows if is_whole else i + 1):
            other, at = r + j * stride, i * rows + j if is_whole else i
            sums[at] += row[0] * other[0]
            sums[numbers // 2 + at] += _covariance(row, other, columns)


@called
def _add_matrix(sums: Address, r: Address, rows: int, x: Address, states: int, stride: int, columns: int) -> None:
    short_loops()
    for i in range(rows):
        row = r + i * stride
        variance = _covariance(row, row, columns)
        for j in range(states):
            state = x + j * stride
            sums[i * states + j] += row[0] * state[0] - _covariance(row, state, columns)
            sums[(rows + i) * states + j] += variance * state[0] * state[0]


@called
def _smoothed(
    x: Address, belief: Address, tape_stride: int, r: Address, stride: int, states: int, columns: int, row: Address
) -> None:
    """x = mean + factor·(shift + factorᵀr), for the filtered belief and the r of the later readings."""
    short_loops()
    count, shift = int(belief[COUNT]), belief + states * tape_stride
    keep_first(x, stride, states, 0, columns)
    for i in range(states):
        (x + i * stride)[0] = (shift + tape_stride)[i] + dot(belief + i * tape_stride, shift, count)
    for j in range(count):
        keep_first(row, 0, 1, 0, columns)
        for i in range(states):
            subtract(row, -(belief + i * tape_stride)[j], r + i * stride, columns)
        for i in range(states):
            subtract(x + i * stride, -(belief + i * tape_stride)[j], row, columns)


def _score(sizes: Sizes, window: Window, arrays: Score) -> None:
    short_loops()
    states, readings, width, _, _, reading_noises, first_step, first_item, last_item, begin, end = sizes
    tape_stride, stride = 8 * (width + LANES), 8 * (most_columns(states, readings) + LANES)
    at_observation, at_weights, mixed_stride = parts(reading_noises, states, readings)
    scratch = entry(arrays.work, 0, 0) + BYTES
    bands, x = scratch + stride, scratch + 3 * stride
    spare, u = x + states * stride, x + 2 * states * stride
    transposed = u + readings * stride
    mixed = transposed + states * stride
    sensor_varies = window.observation.shape[1] > 1 or window.observation_noise.shape[1] > 1
    wants_observation = arrays.observation_matrix.shape[2] > 0
    for item in range(first_item, last_item):
        carried = entry(arrays.carried, item, 0) + BYTES
        r, before, columns = spare, carried, int(carried[COUNT]) if carried[COUNT] else 1
        copy(r, carried, stride, states, columns)
        for step in range(end - 1, begin - 1, -1):
            belief = entry(arrays.tape, item - first_item, step - begin + 1) + BYTES
            records, observation = belief + (states + 3) * tape_stride, entry(window.observation, item, step)
            if reading_noises:
                y, noise = entry(window.y, item, step), entry(window.observation_noise, item, step)
                is_new = step == end - 1 or sensor_varies
                decorrelate(mixed, y, observation, noise, reading_noises, states, readings, is_new)
            if wants_observation:
                _smoothed(x, belief, tape_stride, r, stride, states, columns, scratch)
                keep_first(x, stride, states, columns, columns + readings)
            if registers(columns + readings) > registers(columns):
                keep_first(r, stride, states, columns, columns + readings)
            keep_first(u, stride, readings, 0, columns + readings)
            for i in range(readings - 1, -1, -1):
                record, own = records + 2 * i * tape_stride, u + i * stride
                if not was_used(record, tape_stride):
                    continue
                # u = innovation/variance − gain·r, and then r gains h·u.
                gain, inverse_sd, row = record + tape_stride, record[INVERSE_SD], mixed + i * mixed_stride
                h, columns = row + at_observation if reading_noises else observation + 8 * i * states, columns + 1
                combine(own, gain, 0, states, r, stride, columns)
                value = record[INNOVATION] * inverse_sd * inverse_sd - own[0]
                for k in range(registers(columns)):
                    values = with_entry(-load(own + BYTES * k), k, 0, value)
                    store(own + BYTES * k, with_entry(values, k, columns - 1, inverse_sd))
                for j in range(states):
                    if h[j] != 0:
                        subtract(r + j * stride, -h[j], own, columns)
                    if wants_observation and inverse_sd:
                        (x + j * stride)[columns - 1] = gain[j] / inverse_sd
            for i in range(readings if reading_noises else 0):
                # Back from the independent readings to those that were sent.
                weights = mixed + (i * mixed_stride + at_weights)
                for j in range(i if not math.isnan(entry(window.y, item, step)[i]) else 0):
                    subtract(u + j * stride, -weights[j], u + i * stride, columns)
            values_at, sums = entry(arrays.observation_values, item, step), entry(arrays.observation_noise, item, step)
            _add_noise(values_at, sums, arrays.observation_noise.shape[2], u, stride, readings, columns)
            if wants_observation:
                _add_matrix(entry(arrays.observation_matrix, item, step), u, readings, x, states, stride, columns)

            move = step - (first_step == 0)
            if move < 0:
                continue
            if columns + readings > most_columns(states, readings):
                triangularise(r, stride, states, 0, 1, columns, scratch, 0, x, False)
                columns = min(columns, states + 1)
            values_at, sums = entry(arrays.transition_values, item, move), entry(arrays.transition_noise, item, move)
            _add_noise(values_at, sums, arrays.transition_noise.shape[2], r, stride, states, columns)
            transition = entry(window.transition, item, move)
            if step == end - 1 or window.transition.shape[1] > 1:
                for i in range(states):
                    for j in range(states):
                        transposed[j * states + i] = transition[i * states + j]
                find_bands(bands, transposed, states)
            for i in range(states):
                first, last = int(bands[2 * i]), int(bands[2 * i + 1])
                combine(before + i * stride, transposed + 8 * i * states, first, last, r, stride, columns)
            if arrays.transition_matrix.shape[2]:
                earlier = entry(arrays.tape, item - first_item, step - begin) + BYTES
                _smoothed(x, earlier, tape_stride, before, stride, states, columns, scratch)
                _add_matrix(entry(arrays.transition_matrix, item, move), r, states, x, states, stride, columns)
            r, before = before, r
        copy(carried, r, stride, states, columns)
        carried[COUNT] = columns


SCORE = time_loop(_score, Score)
