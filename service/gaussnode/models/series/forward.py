"""The Kalman filter, in square-root form.

Every step is a change of the coordinates z in x = mean + factor·z, and the tape records it:

- A transition multiplies the factor, and gives it a new column for each source of noise.
- Now and then the columns are compressed to D by reflections.
- The readings are taken one at a time, as in `reading.py`.

No covariance is formed and no matrix is inverted, so no variance is negative, and any of them may be singular.
"""

import math
from typing import NamedTuple

from gaussnode.engines.kernels.portable import absolute, load, repeated, short_loops, store, where
from gaussnode.engines.kernels.vectors import BYTES, LANES, Address
from gaussnode.engines.protocol import Array
from gaussnode.models.series.layout import (
    CONTRADICTION,
    COUNT,
    FLAT,
    INNOVATION,
    INVERSE_SD,
    LOG_LIKELIHOOD,
    NOISE_SD,
    REFLECTIONS,
    UNCOMPRESSED,
    Sizes,
    Window,
    time_loop,
)
from gaussnode.models.series.noise import VARIANCE, decorrelate, parts
from gaussnode.models.series.reading import absorb, drop_rounding, is_undetermined, mark_unused, was_used
from gaussnode.models.series.rows import (
    ROUNDING,
    between,
    called,
    combine,
    combined,
    copy,
    dot,
    entry,
    find_bands,
    keep_first,
    registers,
    triangularise,
)

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
# A reading with no noise contradicts what is known exactly if it differs by this share of the terms behind it.
CONTRADICTS = 1e-9
# In sds. A shift dies away, and below this it is dropped before it becomes a subnormal number, which is slow.
NEGLIGIBLE_SHIFT = 1e-100
# Scales are multiplied, and a logarithm is taken only once the product is this far from 1.
LARGEST_PRODUCT = 1e100


class Forward(NamedTuple):
    """Each is (items, steps, numbers). A result with no numbers is not wanted."""

    beliefs: Array
    """Before these steps, and then after them."""
    totals: Array
    tape: Array
    """A slot for the belief before these steps and one for each; or two slots, used in turn."""
    work: Array
    gate: Array
    """For 0 to M degrees of freedom, the squared distance past which a step is rejected."""
    mean: Array
    variance: Array
    covariance: Array
    predicted_mean: Array
    predicted_variance: Array
    surprise: Array
    """The squared distance, its degrees of freedom (NaN if all that was read was undetermined), and 1 if rejected."""


@called
def _move(
    belief: Address,
    before: Address,
    stride: int,
    states: int,
    transition: Address,
    bands: Address,
    offset: Address,
    root: Address,
    noises: int,
) -> None:
    """[factor] becomes [transition·factor, root]. Each row of `root` has a register of zeros on either side."""
    short_loops()
    count, mean, earlier_mean = int(before[COUNT]), belief + (states + 1) * stride, before + (states + 1) * stride
    held, needed = registers(count), registers(count + noises)
    for i in range(states):
        row, weights, total = belief + i * stride, transition + 8 * i * states, offset[i]
        first, last, noise = int(bands[2 * i]), int(bands[2 * i + 1]), root + (i * (stride + BYTES) - 8 * count)
        for k in range(needed):
            values = combined(weights, first, last, before + BYTES * k, stride) if k < held else repeated(0.0)
            store(row + BYTES * k, values + load(noise + BYTES * k) if k >= count >> 3 else values)
        for j in range(first, last):
            total += weights[j] * earlier_mean[j]
        mean[i] = total
    for k in range(needed):
        shift = between(before + states * stride, k, 0, count)
        store(belief + (states * stride + BYTES * k), where(absolute(shift) < NEGLIGIBLE_SHIFT, 0.0, shift))
    belief[FLAT], belief[COUNT] = before[FLAT], count + noises


@called
def _drop_residue(
    belief: Address, before: Address, stride: int, states: int, i: int, weights: Address, offset: float
) -> None:
    """If state i is known exactly, a mean that is only the rounding of its terms is 0, as an exact reading will say."""
    short_loops()
    mean, earlier, terms = belief + (states + 1) * stride, before + (states + 1) * stride, abs(offset)
    for j in range(states):
        terms += abs(weights[j] * earlier[j])
    if abs(mean[i]) <= ROUNDING * terms and dot(belief + i * stride, belief + i * stride, int(belief[COUNT])) == 0:
        mean[i] = 0.0


@called
def _compress(
    belief: Address, stride: int, states: int, most: int, reflectors: Address, work: Address, is_exact: bool, step: int
) -> None:
    """To D columns beside the flat ones, if there are more than `most`."""
    flat, count, made = int(belief[FLAT]), int(belief[COUNT]), 0
    # Turning may blur an exact 0, so it is not done in the first D steps, which usually determine the state.
    if flat == states or (flat > 1 and step > states):
        # Over a long wait for the readings that see them, the transition would bend the flat columns into one.
        made = triangularise(belief, stride, states, 0, 0, flat, reflectors, stride, work, True)
    if count > flat + most:
        made += triangularise(
            belief, stride, states, 1, flat, count, reflectors + made * stride, stride, work, is_exact
        )
        copy(belief + (states + 2) * stride, belief + states * stride, 0, 1, count)
        keep_first(belief + states * stride, 0, 1, flat + states, count)
        belief[COUNT] = flat + states
    belief[UNCOMPRESSED], belief[REFLECTIONS] = count, made


@called
def _moments(belief: Address, stride: int, states: int, h: Address, f: Address) -> tuple[float, float]:
    """The mean and variance of h·x."""
    short_loops()
    flat, count, mean = int(belief[FLAT]), int(belief[COUNT]), belief + (states + 1) * stride
    combine(f, h, 0, states, belief, stride, count)
    if flat:
        drop_rounding(f, h, 0, states, belief, stride, False)
    if is_undetermined(f, flat):
        return math.nan, math.nan
    total = dot(f, belief + states * stride, count)
    for i in range(states):
        total += h[i] * mean[i]
    return total, dot(f, f, count)


@called
def _write(
    belief: Address, stride: int, states: int, mean: Address, variance: Address, covariance: Address, rows: int
) -> None:
    """The state's moments, with so many `rows` of the covariance."""
    short_loops()
    flat, count, shift = int(belief[FLAT]), int(belief[COUNT]), belief + states * stride
    for i in range(states):
        row = belief + i * stride
        unknown = math.nan if is_undetermined(row, flat) else 0.0
        mean[i] = (shift + stride)[i] + dot(row, shift, count) + unknown
        variance[i] = dot(row, row, count) + unknown
    for i in range(rows):
        for j in range(i + 1):
            value = dot(belief + i * stride, belief + j * stride, count)
            value = math.nan if math.isnan(variance[i] + variance[j]) else value
            covariance[i * states + j] = covariance[j * states + i] = value


@called
def _repeats(
    y: Address, readings: int, states: int, records: Address, stride: int, rows: Address, noises: int, work: Address
) -> float:
    """What exact readings that repeat others take from a step's log-density, which is by the pseudo-determinant.

    That is ln|BBᵀ|/2, where B has the weights on y that make up their innovations. `rows` are those of the observation,
    or if `noises` is not 0, of `decorrelate`'s.
    """
    short_loops()
    at_observation, at_weights, wide = parts(noises, states, readings)
    row_stride, h, found = wide if noises else 8 * states, work, 0
    for i in range(readings):
        if math.isnan(y[i]) or was_used(records + 2 * i * stride, stride):
            continue
        found += 1
        weights = work + found * wide
        keep_first(weights, 0, 1, 0, readings)
        keep_first(h, 0, 1, 0, states)
        for j in range(i, -1, -1):
            record, weight = records + 2 * j * stride, 1.0 if j == i else 0.0
            if was_used(record, stride) and record[NOISE_SD] == 0:
                for d in range(states):
                    weight -= h[d] * (record + stride)[d]
            for d in range(states if weight else 0):
                h[d] += weight * (rows + (j * row_stride + at_observation))[d]
            for m in range(j if noises and weight else 0):
                weights[m] += weight * (rows + (j * row_stride + at_weights))[m]
            weights[j] += weight
    triangularise(work + wide, wide, found, 0, 0, readings, work, 0, work + (found + 1) * wide, False)
    total = 0.0
    for i in range(found):
        total += math.log(abs((work + (i + 1) * wide)[i]))
    return total


def _filter(sizes: Sizes, window: Window, arrays: Forward) -> None:
    short_loops()
    states, readings, width, capacity, noises, reading_noises, first_step, first_item, last_item, begin, end = sizes
    stride, rows, slots = 8 * (width + LANES), states + 2, arrays.tape.shape[1]
    at_observation, at_weights, mixed_stride = parts(reading_noises, states, readings)
    scratch = entry(arrays.work, 0, 0) + BYTES
    bands, ungated, root = scratch + 4 * stride, scratch + 6 * stride, scratch + (6 + rows) * stride
    mixed = root + states * (stride + BYTES)
    keep_first(root + -BYTES, 0, 1, 0, states * (width + 2 * LANES))
    gate, is_gated = entry(arrays.gate, 0, 0), arrays.gate.shape[2] > 0
    sensor_varies = window.observation.shape[1] > 1 or window.observation_noise.shape[1] > 1
    for item in range(first_item, last_item):
        totals, is_exact = entry(arrays.totals, item, 0), entry(window.is_exact, item, 0)[0] != 0
        tape = belief = entry(arrays.tape, item - first_item, 0) + BYTES
        slot, log_likelihood, product, has_moved = 0, 0.0, 1.0, False
        copy(belief, entry(arrays.beliefs, item, 0) + BYTES, stride, rows, width)
        for step in range(begin, end):
            slot = slot + 1 if slot + 1 < slots else 0
            before, belief = belief, tape + slot * arrays.tape.strides[1]
            records, move = belief + (rows + 1) * stride, step - (first_step == 0)
            if move < 0:
                copy(belief, before, stride, rows, width)
            else:
                transition = entry(window.transition, item, move)
                if not has_moved or window.transition.shape[1] > 1:
                    find_bands(bands, transition, states)
                if not has_moved or window.transition_noise.shape[1] > 1:
                    given = entry(window.transition_noise, item, move)
                    for i in range(states):
                        for j in range(noises):
                            (root + i * (stride + BYTES))[j] = given[i * noises + j]
                offset, has_moved = entry(window.transition_offset, item, move), True
                _move(belief, before, stride, states, transition, bands, offset, root, noises)
                for i in range(states if before[FLAT] or is_exact else 0):
                    first, last = int(bands[2 * i]), int(bands[2 * i + 1])
                    drop_rounding(
                        belief + i * stride, transition + 8 * i * states, first, last, before, stride, is_exact
                    )
                for i in range(states if is_exact else 0):
                    _drop_residue(belief, before, stride, states, i, transition + 8 * i * states, offset[i])
            # The next window may have more sources of noise, so there is always room for D.
            most = min(capacity - noises, width - states - int(belief[FLAT]))
            _compress(
                belief, stride, states, most, records + 2 * readings * stride, scratch, is_exact, first_step + step
            )

            y, observation = entry(window.y, item, step), entry(window.observation, item, step)
            noise, offset = entry(window.observation_noise, item, step), entry(window.observation_offset, item, step)
            for i in range(arrays.predicted_mean.shape[2]):
                expected, variance = _moments(belief, stride, states, observation + 8 * i * states, scratch)
                sources = reading_noises if reading_noises else 1
                for j in range(i * sources, (i + 1) * sources):
                    variance += noise[j] * noise[j]
                entry(arrays.predicted_mean, item, step)[i] = expected + offset[i]
                entry(arrays.predicted_variance, item, step)[i] = variance

            if is_gated:
                copy(ungated, belief, stride, rows, width)
            if reading_noises:
                is_new = step == begin or sensor_varies
                decorrelate(mixed, y, observation, noise, reading_noises, states, readings, is_new)
            log_density, scales, distance, freedom = 0.0, product, 0.0, 0
            flat, repeats, contradicts = belief[FLAT], False, False
            for i in range(readings):
                record = records + 2 * i * stride
                if math.isnan(y[i]):
                    mark_unused(record, stride)
                    continue
                h, sd, value, size = observation + 8 * i * states, noise[i], y[i] - offset[i], abs(y[i])
                if reading_noises:
                    row = mixed + i * mixed_stride
                    h, sd, weights = row + at_observation, math.sqrt(row[VARIANCE]), row + at_weights
                    for j in range(i):
                        if weights[j] != 0:
                            value, size = value + weights[j] * (y[j] - offset[j]), size + abs(weights[j] * y[j])
                scale = absorb(belief, stride, states, h, sd, value, record, scratch)
                if scale == 0:
                    for j in range(states):
                        size += abs(h[j] * (belief + (states + 1) * stride)[j])
                    repeats, contradicts = True, contradicts or abs(record[INNOVATION]) > CONTRADICTS * size
                    continue
                z_score, scales = record[INNOVATION] * record[INVERSE_SD], scales * scale
                distance, freedom = distance + z_score * z_score, freedom + (record[INVERSE_SD] != 0)
                if not 1 / LARGEST_PRODUCT < scales < LARGEST_PRODUCT:
                    log_density, scales = log_density - math.log(scales), 1.0
            if repeats:
                used, spare = mixed if reading_noises else observation, mixed + readings * mixed_stride
                log_density -= _repeats(y, readings, states, records, stride, used, reading_noises, spare)
            is_rejected = is_gated and (contradicts or distance > gate[freedom])
            if arrays.surprise.shape[2]:
                surprise = entry(arrays.surprise, item, step)
                surprise[0], surprise[2] = math.inf if contradicts else distance, is_rejected
                surprise[1] = math.nan if freedom == 0 and belief[FLAT] < flat and not contradicts else freedom
            if is_rejected:
                copy(belief, ungated, stride, rows, width)
                for i in range(readings):
                    mark_unused(records + 2 * i * stride, stride)
            else:
                log_likelihood, product = log_likelihood + log_density - HALF_LOG_2PI * freedom - 0.5 * distance, scales
                if contradicts and totals[CONTRADICTION] < 0:
                    totals[CONTRADICTION] = first_step + step
            if arrays.mean.shape[2]:
                means, variances = entry(arrays.mean, item, step), entry(arrays.variance, item, step)
                wanted = states if arrays.covariance.shape[2] else 0
                _write(belief, stride, states, means, variances, entry(arrays.covariance, item, step), wanted)
        totals[LOG_LIKELIHOOD] += log_likelihood - math.log(product)
        copy(entry(arrays.beliefs, item, 0) + BYTES, belief, stride, rows, width)


FILTER = time_loop(_filter, Forward)
