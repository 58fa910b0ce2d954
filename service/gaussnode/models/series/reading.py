"""Conditioning a belief on one reading, y = h·x + sd·e.

With f = h·factor, [z, e] is turned so that one coordinate alone makes up f·z + sd·e. The reading
fixes that coordinate, and the others go on. If the reading also sees flat coordinates, it is solved for one of those
instead, and the turned coordinate takes that column.

A reading's record is two rows: f, and the gain followed by the flat part of f.
"""

import math

from gaussnode.engines.kernels.portable import (
    absolute,
    first_lanes,
    lane_sum,
    load,
    load_first,
    repeated,
    short_loops,
    store,
    where,
)
from gaussnode.engines.kernels.vectors import BYTES, LANES, Address
from gaussnode.models.series.layout import (
    ALPHA,
    COUNT,
    FLAT,
    GAMMA,
    INNOVATION,
    INVERSE_SD,
    MOVE,
    NOISE_SD,
    PIVOT,
    SOLVED,
    SOLVED_MOVE,
    SOLVED_SD,
    SOLVED_SWAP,
)
from gaussnode.models.series.rows import (
    ROUNDING,
    UNDERFLOW,
    WEAK_PIVOT,
    between,
    called,
    combine,
    dot,
    dots,
    inlined,
    largest,
    registers,
    swap_columns,
    with_entry,
)

# Readings that barely tell the states apart, such as the first days of a yearly wave, leave some columns vast. Their
# rounding must reach neither the small columns nor the mean. So where the terms of h·gain add up to more than this, z
# is turned a column at a time, and the residual is deferred: it is taken as the mean of e, and so stays in the shift.
CANCELLING_GAIN = 100.0
# The rounding of one update, as a share of the mean.
LAST_PLACES = 2.0**-46


@called
def drop_rounding(
    row: Address, weights: Address, first: int, last: int, belief: Address, stride: int, is_exact: bool
) -> None:
    """`row` is a weighted sum of the factor's rows. Zero each flat entry that is only rounding beside its terms.

    If `is_exact`, do the same for the other entries as a whole.
    """
    short_loops()
    flat, count, excess = int(belief[FLAT]), int(belief[COUNT]), repeated(0.0)
    for k in range(registers(count if is_exact else flat)):
        values, limits = load(row + BYTES * k), repeated(0.0)
        for j in range(first, last):
            limits += absolute(ROUNDING * weights[j] * load(belief + (j * stride + BYTES * k)))
        is_flat = first_lanes(flat - LANES * k)
        excess += where(is_flat, 0.0, where(first_lanes(count - LANES * k), values * values - limits * limits, 0.0))
        store(row + BYTES * k, where(is_flat & (absolute(values) <= limits), 0.0, values))
    for j in range(flat, count if is_exact and lane_sum(excess) < 0 else flat):
        row[j] = 0.0


@inlined
def is_undetermined(row: Address, flat: int) -> bool:
    return flat > 0 and bool(row[largest(row, 0, flat)] != 0)


@called
def _set_aside_flat(belief: Address, stride: int, states: int, f: Address, gain: Address) -> None:
    """Move the flat part of f to the record's second row, and its largest entry to the last flat column."""
    short_loops()
    solved, part = int(belief[FLAT]) - 1, gain + BYTES * registers(states)
    swapped = largest(f, 0, solved + 1)
    swap_columns(belief, stride, states, swapped, solved)
    swap_columns(f, 0, 1, swapped, solved)
    for j in range(solved + 1):
        part[j], f[j] = f[j], 0.0
    for i in range(states):
        gain[i] = (belief + i * stride)[solved] / part[solved]
    gain[SOLVED], gain[SOLVED_SWAP] = solved, swapped


@called
def _solve_flat(belief: Address, stride: int, states: int, gain: Address, turned: Address, spread: float) -> None:
    """Eliminate a flat coordinate. `turned` is the column of the turned coordinate, over its sd `spread`."""
    short_loops()
    solved, part = int(gain[SOLVED]), gain + BYTES * registers(states)
    for i in range(states):
        row = belief + i * stride
        for j in range(solved + 1):
            before, scale = (row[j], 1.0) if j < solved else (turned[i], spread)
            after = before - gain[i] * (part[j] if j < solved else 1.0)
            row[j] = 0.0 if abs(after) <= ROUNDING * abs(before) else scale * after
    belief[FLAT] = solved


@called
def _squared_norms(norms: Address, belief: Address, stride: int, states: int, is_after: bool) -> None:
    """Of the factor's rows but for the flat part, before an exact reading. After it, rounding is not left as spread."""
    short_loops()
    flat, count = int(belief[FLAT]), int(belief[COUNT])
    for i in range(states):
        row, squares = belief + i * stride, repeated(0.0)
        for k in range(registers(count)):
            squares += between(row, k, flat, count) * load(row + BYTES * k)
        if not is_after:
            norms[i] = lane_sum(squares)
        elif lane_sum(squares) < ROUNDING**2 * norms[i]:
            for k in range(registers(count)):
                store(row + BYTES * k, between(row, k, 0, flat))


@inlined
def rotations(cosines: Address, sines: Address, f: Address, sd: float, first: int, last: int) -> None:
    """The Givens rotations that gather [f, sd] into one entry, from the last column to the first."""
    short_loops()
    for j in range(last - 1, first - 1, -1):
        norm = math.hypot(sd, f[j])
        cosines[j], sines[j] = (sd / norm, f[j] / norm) if norm > 0 else (1.0, 0.0)
        sd = norm


@called
def _rotate(belief: Address, stride: int, states: int, f: Address, noise_mean: float, work: Address) -> None:
    """As in Carlson's update, a column is mixed only with later ones, which are the smaller."""
    short_loops()
    flat, count, cosines, sines = int(belief[FLAT]), int(belief[COUNT]), work, work + stride
    rotations(cosines, sines, f, f[NOISE_SD], flat, count)
    for i in range(states + 1):
        row, gathered = belief + i * stride, noise_mean if i == states else 0.0
        for j in range(count - 1, flat - 1, -1):
            row[j], gathered = cosines[j] * row[j] - sines[j] * gathered, cosines[j] * gathered + sines[j] * row[j]


@called
def _reflect(belief: Address, stride: int, states: int, f: Address, seen: Address, variance: float) -> None:
    """Each row a loses t·f, for t = ALPHA·(a·f) + GAMMA·a[PIVOT], and a[PIVOT] becomes −t·sd. `seen` has each a·f."""
    short_loops()
    count, sd, spread, weights = int(belief[COUNT]), f[NOISE_SD], math.sqrt(variance), seen + stride
    pivot = count - 1 if sd * sd >= WEAK_PIVOT * variance else largest(f, 0, count)
    alpha = 1 / (variance + spread * abs(f[pivot]))
    gamma = math.copysign(alpha * spread, f[pivot])
    for i in range(states + 1):
        weights[i] = alpha * seen[i] + gamma * (belief + i * stride)[pivot]
    for k in range(registers(count)):
        column, kept = belief + BYTES * k, with_entry(repeated(1.0), k, pivot, 0.0)
        lost = with_entry(load(f + BYTES * k), k, pivot, sd)
        for i in range(states + 1):
            store(column, kept * load(column) - weights[i] * lost)
            column = column + stride
    f[PIVOT], f[ALPHA], f[GAMMA] = pivot, alpha, gamma


@called
def absorb(
    belief: Address, stride: int, states: int, h: Address, sd: float, y: float, record: Address, work: Address
) -> float:
    """Gives the scale of the reading's density: its sd, or its weight on the flat coordinate; 0 if it was known."""
    short_loops()
    flat, count = int(belief[FLAT]), int(belief[COUNT])
    shift, mean, f, gain = belief + states * stride, belief + (states + 1) * stride, record, record + stride
    seen, norms = work, work + 3 * stride
    combine(f, h, 0, states, belief, stride, count)
    record[PIVOT], gain[SOLVED], record[NOISE_SD], is_flat = -1, -1, sd, False
    if flat or sd == 0:
        drop_rounding(f, h, 0, states, belief, stride, sd == 0)
        is_flat = is_undetermined(f, flat)
        if is_flat:
            _set_aside_flat(belief, stride, states, f, gain)
        if sd == 0:
            _squared_norms(norms, belief, stride, states, False)
    squared_norm = dot(f, f, count)
    dots(seen, belief, stride, states + 1, f, count)
    variance, expected, terms = squared_norm + sd * sd, repeated(0.0), repeated(0.0)
    spread, precision = math.sqrt(variance), 0.0 if variance < UNDERFLOW else 1 / variance
    for k in range(registers(states)):
        at, left = BYTES * k, states - LANES * k
        weights = load_first(h + at, left)
        gains = load_first(gain + at, left) if is_flat else precision * load_first(seen + at, left)
        expected, terms = expected + weights * load_first(mean + at, left), terms + absolute(weights * gains)
        store(gain + at, gains)
    residual, cancels = y - lane_sum(expected), lane_sum(terms) > CANCELLING_GAIN
    record[INNOVATION], record[INVERSE_SD] = residual - seen[states], 0.0 if is_flat else spread * precision
    if variance < UNDERFLOW and not is_flat:
        return 0.0
    deferred = residual if cancels and sd > 0 else 0.0
    seen[states] -= deferred
    for k in range(registers(states)):
        at = BYTES * k
        before, move = load_first(mean + at, states - LANES * k), (residual - deferred) * load(gain + at)
        # After an exact reading of 0, rounding left in the mean would contradict the same reading again.
        store(
            mean + at, where(absolute(before + move) <= (sd == 0) * LAST_PLACES * absolute(before), 0.0, before + move)
        )
    if squared_norm > 0 and variance >= UNDERFLOW:
        record[MOVE] = precision * (residual - deferred)
        if is_flat or cancels:
            record[PIVOT], record[ALPHA] = flat, 0.0
            _rotate(belief, stride, states, f, -deferred / sd if deferred else 0.0, work + stride)
        else:
            _reflect(belief, stride, states, f, seen, variance)
        if sd == 0:
            _squared_norms(norms, belief, stride, states, True)
    if not is_flat:
        return spread
    for i in range(states):
        seen[i] *= precision
    _solve_flat(belief, stride, states, gain, seen, spread)
    shift[flat - 1] = seen[states] * precision * spread
    gain[SOLVED_SD], gain[SOLVED_MOVE] = spread, residual - deferred
    return float(abs((gain + BYTES * registers(states))[flat - 1]))


@inlined
def was_used(record: Address, stride: int) -> bool:
    """Whether a reading was made, and told anything."""
    return bool(record[INVERSE_SD] != 0 or (record + stride)[SOLVED] >= 0)


@inlined
def mark_unused(record: Address, stride: int) -> None:
    record[PIVOT], record[INVERSE_SD], (record + stride)[SOLVED] = -1, 0.0, -1
