"""The Kalman filter, in square-root form.

Every step is a change of the coordinates z in x = mean + factor·z, and the tape records it:

- A transition multiplies the factor, and gives it a new column for each source of noise.
- Now and then the columns are compressed to D by reflections.
- A reading reflects z and its own noise so that one coordinate is the innovation, which is then known.
- A reading that sees a flat coordinate is solved for it. This is the exact diffuse start.

No covariance is formed and no matrix is inverted, so no variance is negative, and any of them may be singular.
"""

import math
from typing import NamedTuple

from gaussnode.engines.kernels.vectors import (
    BYTES,
    LANES,
    Address,
    absolute,
    first_lanes,
    lane_sum,
    load,
    repeated,
    store,
    where,
)
from gaussnode.engines.protocol import Array
from gaussnode.models.series.layout import (
    ALPHA,
    CONTRADICTION,
    COUNT,
    FLAT,
    GAMMA,
    INNOVATION,
    INVERSE_SD,
    LOG_LIKELIHOOD,
    MOVE,
    NOISE_SD,
    OVERFLOW,
    PIVOT,
    REFLECTIONS,
    SWAPPED_PIVOT,
    UNCOMPRESSED,
    Loop,
    Sizes,
    Window,
)
from gaussnode.models.series.noise import VARIANCE, decorrelate, parts
from gaussnode.models.series.rows import (
    ROUNDING,
    UNDERFLOW,
    WEAK_PIVOT,
    between,
    called,
    combine,
    combined,
    copy,
    dot,
    entry,
    find_bands,
    inlined,
    keep_first,
    largest,
    registers,
    swap_columns,
    triangularise,
    with_entry,
)

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
# A reading with no noise contradicts what is known exactly if it differs by this share of the terms behind it.
CONTRADICTS = 1e-9
# A gain whose terms in h·gain add up to more than this moves the shift and not the mean. See `absorb`.
CANCELLING_GAIN = 100.0
# In sds. A shift dies away, and below this it is dropped before it becomes a subnormal number, which is slow.
NEGLIGIBLE_SHIFT = 1e-100


class Forward(NamedTuple):
    """Each is (items, steps, numbers). A result with no numbers is not wanted."""

    beliefs: Array
    """Before the window, and then after it."""
    totals: Array
    tape: Array
    """A slot for the belief before the window and one for each step; or two slots, used in turn."""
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
def _drop_rounding(row: Address, sizes: Address, flat: int, count: int, is_exact: bool) -> None:
    """Zero each flat entry that is rounding beside its terms, of these `sizes`; if `is_exact`, the rest as a whole."""
    excess = repeated(0.0)
    for k in range(flat >> 3, registers(count) if is_exact else 0):
        values, limits = between(row, k, flat, count), ROUNDING * between(sizes, k, flat, count)
        excess += values * values - limits * limits
    is_rounding = lane_sum(excess) < 0
    for k in range(registers(count if is_rounding else flat)):
        values = load(row + BYTES * k)
        flat_values = where(absolute(values) <= ROUNDING * load(sizes + BYTES * k), 0.0, values)
        others = repeated(0.0) if is_rounding else values
        store(row + BYTES * k, where(first_lanes(flat - LANES * k), flat_values, others))


@called
def _drop_rounding_of_sum(
    row: Address, weights: Address, first: int, last: int, belief: Address, stride: int, sizes: Address, is_exact: bool
) -> None:
    """For a `row` that is a weighted sum of rows of the belief's factor."""
    flat, count = int(belief[FLAT]), int(belief[COUNT])
    for k in range(registers(count if is_exact else flat)):
        size = repeated(0.0)
        for j in range(first, last):
            size += absolute(weights[j] * load(belief + (j * stride + BYTES * k)))
        store(sizes + BYTES * k, size)
    _drop_rounding(row, sizes, flat, count, is_exact)


@inlined
def _is_undetermined(row: Address, flat: int) -> bool:
    return flat > 0 and bool(row[largest(row, 0, flat)] != 0)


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
    sizes: Address,
    is_exact: bool,
) -> None:
    """[factor] becomes [transition·factor, root]. Each row of `root` has a register of zeros on either side."""
    flat, count = int(before[FLAT]), int(before[COUNT])
    mean, earlier_mean = belief + (states + 1) * stride, before + (states + 1) * stride
    held, needed = registers(count), registers(count + noises)
    for i in range(states):
        row, weights = belief + i * stride, transition + 8 * i * states
        first, last, noise = int(bands[2 * i]), int(bands[2 * i + 1]), root + (i * (stride + BYTES) - 8 * count)
        for k in range(needed):
            values = combined(weights, first, last, before + BYTES * k, stride) if k < held else repeated(0.0)
            store(row + BYTES * k, values + load(noise + BYTES * k) if k >= count >> 3 else values)
        if flat or is_exact:
            keep_first(row, 0, 1, count, count)
            _drop_rounding_of_sum(row, weights, first, last, before, stride, sizes, is_exact)
            for j in range(count, count + noises):
                row[j] = noise[j]
        total = offset[i]
        for j in range(first, last):
            total += weights[j] * earlier_mean[j]
        mean[i] = total
    for k in range(needed):
        shift = between(before + states * stride, k, 0, count)
        store(belief + (states * stride + BYTES * k), where(absolute(shift) < NEGLIGIBLE_SHIFT, 0.0, shift))
    belief[FLAT], belief[COUNT] = flat, count + noises


@called
def absorb(
    belief: Address, stride: int, states: int, h: Address, sd: float, y: float, record: Address, sizes: Address
) -> tuple[float, float]:
    """Condition on y = h·x + sd·e. Gives its log-density, and its z-score, which is NaN if it has none.

    With f = h·factor, each row a of the factor loses t·f, for t = ALPHA·(a·f) + GAMMA·a[PIVOT], and a[PIVOT] becomes
    −t·sd. That is a Householder reflection of [f, sd] onto the pivot. If the pivot is flat, ALPHA is 0, and it is an
    elimination. The `record` gets f, and in its next row the gain.
    """
    flat, count = int(belief[FLAT]), int(belief[COUNT])
    shift, mean, f, gain = belief + states * stride, belief + (states + 1) * stride, record, record + stride
    combine(f, h, 0, states, belief, stride, count)
    if flat or sd == 0:
        _drop_rounding_of_sum(f, h, 0, states, belief, stride, sizes, sd == 0)
    residual = y
    for i in range(states):
        residual -= h[i] * mean[i]
    seen_shift = dot(f, shift, count)
    innovation, is_flat = residual - seen_shift, _is_undetermined(f, flat)
    if is_flat:
        # The noise e takes the place of the last flat coordinate.
        flat, swapped = flat - 1, largest(f, 0, flat)
        swap_columns(belief, stride, states, swapped, flat)
        swap_columns(f, 0, 1, swapped, flat)
        pivot, belief[FLAT] = flat, flat
        alpha, gamma, precision, inverse_sd = 0.0, 1 / f[pivot], 0.0, 0.0
        log_density, z_score = -math.log(abs(f[pivot])), math.nan
    else:
        variance = dot(f, f, count) + sd * sd
        if variance < UNDERFLOW:
            record[PIVOT], record[INNOVATION] = -1, innovation
            return 0.0, math.nan
        pivot = swapped = count - 1 if sd * sd >= WEAK_PIVOT * variance else largest(f, flat, count)
        spread, precision = math.sqrt(variance), 1 / variance
        alpha, inverse_sd = 1 / (variance + spread * abs(f[pivot])), spread * precision
        gamma, z_score = math.copysign(alpha * spread, f[pivot]), innovation * inverse_sd
        log_density = -HALF_LOG_2PI - math.log(spread) - 0.5 * z_score * z_score
    terms = 0.0
    for i in range(states):
        row = belief + i * stride
        seen = dot(row, f, count)
        t = alpha * seen + gamma * row[pivot]
        gain[i] = t if is_flat else precision * seen
        terms += abs(h[i] * gain[i])
        for k in range(registers(count)):
            values = load(row + BYTES * k)
            store(sizes + BYTES * k, with_entry(absolute(values), k, pivot, 0.0))
            store(row + BYTES * k, with_entry(values - t * load(f + BYTES * k), k, pivot, -t * sd))
        if is_flat or sd == 0:
            _drop_rounding(row, sizes, flat, count, sd == 0)
    # Readings that barely tell the states apart, such as the first days of a yearly wave, would throw the mean far out
    # and lose its digits for good. Such a residual is taken as the mean of e instead, which leaves it in the shift.
    deferred = residual if terms > CANCELLING_GAIN and sd > 0 else 0.0
    t = alpha * (seen_shift - deferred) + gamma * shift[pivot]
    noise_mean = -deferred / sd if deferred else 0.0
    for k in range(registers(count)):
        values = load(shift + BYTES * k) - t * load(f + BYTES * k)
        store(shift + BYTES * k, with_entry(values, k, pivot, noise_mean - t * sd))
    for i in range(states):
        mean[i] += gain[i] * (residual - deferred)
    record[PIVOT], record[SWAPPED_PIVOT], record[ALPHA], record[GAMMA] = pivot, swapped, alpha, gamma
    record[NOISE_SD], record[INVERSE_SD], record[INNOVATION] = sd, inverse_sd, innovation
    record[MOVE] = (gamma if is_flat else precision) * (residual - deferred)
    return log_density, z_score


@called
def _moments(belief: Address, stride: int, states: int, h: Address, f: Address, sizes: Address) -> tuple[float, float]:
    """The mean and variance of h·x."""
    flat, count, mean = int(belief[FLAT]), int(belief[COUNT]), belief + (states + 1) * stride
    combine(f, h, 0, states, belief, stride, count)
    if flat:
        _drop_rounding_of_sum(f, h, 0, states, belief, stride, sizes, False)
    if _is_undetermined(f, flat):
        return math.nan, math.nan
    total = dot(f, belief + states * stride, count)
    for i in range(states):
        total += h[i] * mean[i]
    return total, dot(f, f, count)


def _filter(sizes: Sizes, window: Window, arrays: Forward) -> None:
    states, readings, width, capacity, noises, reading_noises, first_item, last_item, first_step, steps = sizes
    stride, rows, slots = 8 * (width + LANES), states + 2, arrays.tape.shape[1]
    at_observation, at_weights, mixed_stride = parts(reading_noises, states, readings)
    scratch = entry(arrays.work, 0, 0) + BYTES
    projected, bands, ungated = scratch + stride, scratch + 2 * stride, scratch + 4 * stride
    root = ungated + rows * stride
    mixed = root + states * (stride + BYTES)
    keep_first(root + -BYTES, 0, 1, 0, states * (width + 2 * LANES))
    gate, is_gated = entry(arrays.gate, 0, 0), arrays.gate.shape[2] > 0
    sensor_varies = max(window.observation.shape[1], window.observation_noise.shape[1]) > 1
    for item in range(first_item, last_item):
        totals, is_exact = entry(arrays.totals, item, 0), entry(window.is_exact, item, 0)[0] != 0
        belief, slot = entry(arrays.tape, item - first_item, 0) + BYTES, 0
        copy(belief, entry(arrays.beliefs, item, 0) + BYTES, stride, rows, width)
        for step in range(steps):
            slot = slot + 1 if slot + 1 < slots else 0
            before, belief = belief, entry(arrays.tape, item - first_item, slot) + BYTES
            records, move = belief + (rows + 1) * stride, step - (first_step == 0)
            if move < 0:
                copy(belief, before, stride, rows, width)
            else:
                transition = entry(window.transition, item, move)
                if move == 0 or window.transition.shape[1] > 1:
                    find_bands(bands, transition, states)
                if move == 0 or window.transition_noise.shape[1] > 1:
                    given = entry(window.transition_noise, item, move)
                    for i in range(states):
                        for j in range(noises):
                            (root + i * (stride + BYTES))[j] = given[i * noises + j]
                offset = entry(window.transition_offset, item, move)
                _move(belief, before, stride, states, transition, bands, offset, root, noises, scratch, is_exact)

            flat, count, reflectors, made = int(belief[FLAT]), int(belief[COUNT]), records + 2 * readings * stride, 0
            belief[UNCOMPRESSED] = count
            if flat == states:
                # Over a long wait for the first reading, the transition would bend the flat columns into one.
                made = triangularise(belief, stride, states, 0, 0, flat, reflectors, stride, True)
            if count + noises > flat + capacity:
                reflectors = reflectors + made * stride
                made += triangularise(belief, stride, states, 1, flat, count, reflectors, stride, is_exact)
                copy(records + -stride, belief + states * stride, 0, 1, count)
                keep_first(belief + states * stride, 0, 1, flat + states, count)
                belief[COUNT] = flat + states
            belief[REFLECTIONS] = made

            y, observation = entry(window.y, item, step), entry(window.observation, item, step)
            noise, offset = entry(window.observation_noise, item, step), entry(window.observation_offset, item, step)
            for i in range(arrays.predicted_mean.shape[2]):
                expected, variance = _moments(belief, stride, states, observation + 8 * i * states, projected, scratch)
                for j in range(i * max(reading_noises, 1), (i + 1) * max(reading_noises, 1)):
                    variance += noise[j] * noise[j]
                entry(arrays.predicted_mean, item, step)[i] = expected + offset[i]
                entry(arrays.predicted_variance, item, step)[i] = variance

            if is_gated:
                copy(ungated, belief, stride, rows, max(count, states))
            if reading_noises:
                decorrelate(mixed, y, observation, noise, reading_noises, states, readings, step == 0 or sensor_varies)
            log_density, distance, freedom, contradicts = 0.0, 0.0, 0, False
            for i in range(readings):
                record = records + 2 * i * stride
                if math.isnan(y[i]):
                    record[PIVOT] = -1
                    continue
                h, sd, value, size = observation + 8 * i * states, noise[i], y[i] - offset[i], abs(y[i])
                if reading_noises:
                    row = mixed + i * mixed_stride
                    h, sd, weights = row + at_observation, math.sqrt(row[VARIANCE]), row + at_weights
                    for j in range(i):
                        if weights[j] != 0:
                            value, size = value + weights[j] * (y[j] - offset[j]), size + abs(weights[j] * y[j])
                density, z_score = absorb(belief, stride, states, h, sd, value, record, scratch)
                log_density += density
                if record[PIVOT] < 0:
                    for j in range(states):
                        size += abs(h[j] * (belief + (states + 1) * stride)[j])
                    contradicts |= abs(record[INNOVATION]) > CONTRADICTS * size
                elif not math.isnan(z_score):
                    distance, freedom = distance + z_score * z_score, freedom + 1
                if record[PIVOT] >= 0 and not math.isfinite(record[INNOVATION] + 1 / record[GAMMA]):
                    log_density = math.nan
            is_rejected = is_gated and (contradicts or distance > gate[freedom])
            if arrays.surprise.shape[2]:
                surprise = entry(arrays.surprise, item, step)
                surprise[0], surprise[2] = math.inf if contradicts else distance, is_rejected
                surprise[1] = math.nan if freedom == 0 and belief[FLAT] < flat and not contradicts else freedom
            if math.isnan(log_density) and totals[OVERFLOW] < 0:
                totals[OVERFLOW] = first_step + step
            if is_rejected:
                copy(belief, ungated, stride, rows, max(count, states))
                for i in range(readings):
                    (records + 2 * i * stride)[PIVOT] = -1
            else:
                totals[LOG_LIKELIHOOD] += log_density
                if contradicts and totals[CONTRADICTION] < 0:
                    totals[CONTRADICTION] = first_step + step

            flat, count, shift = int(belief[FLAT]), int(belief[COUNT]), belief + states * stride
            for i in range(arrays.mean.shape[2]):
                row = belief + i * stride
                unknown = math.nan if _is_undetermined(row, flat) else 0.0
                entry(arrays.mean, item, step)[i] = (shift + stride)[i] + dot(row, shift, count) + unknown
                variances, covariance = entry(arrays.variance, item, step), entry(arrays.covariance, item, step)
                variances[i] = dot(row, row, count) + unknown
                for j in range(i + 1 if arrays.covariance.shape[2] else 0):
                    both = math.nan if math.isnan(variances[j]) else unknown
                    covariance[i * states + j] = covariance[j * states + i] = (
                        dot(row, belief + j * stride, count) + both
                    )
        copy(entry(arrays.beliefs, item, 0) + BYTES, belief, stride, rows, width)


FILTER = Loop(_filter, Forward)
