"""Turning readings whose noise is correlated into independent ones, so that they can be taken one at a time."""

import math

from gaussnode.engines.kernels.portable import load, short_loops, store
from gaussnode.engines.kernels.vectors import BYTES, LANES, Address
from gaussnode.models.series.rows import ROUNDING, called, difference, dot, inlined, keep_first, registers

# The notes of a row: the variance of its noise, and 1 if its reading was seen.
VARIANCE, SEEN = -1, -2


@inlined
def parts(noises: int, states: int, readings: int) -> tuple[int, int, int]:
    """In bytes: where a row has its part of the observation, where its weights on y, and the stride."""
    observation = BYTES * registers(noises)
    weights = observation + BYTES * registers(states)
    return observation, weights, weights + BYTES * (registers(readings) + 1)


@called
def decorrelate(
    mixed: Address,
    y: Address,
    observation: Address,
    root: Address,
    noises: int,
    states: int,
    readings: int,
    is_new: bool,
) -> None:
    """Take from each seen row of [root, observation, I] the earlier ones' noise, by modified Gram-Schmidt.

    Unless the matrices are new, what is in `mixed` is kept if it is for the same gaps.
    """
    short_loops()
    at_observation, at_weights, stride = parts(noises, states, readings)
    for i in range(readings):
        is_new |= (mixed + i * stride)[SEEN] != (not math.isnan(y[i]))
    for i in range(readings if is_new else 0):
        row = mixed + i * stride
        row[SEEN], row[VARIANCE] = not math.isnan(y[i]), 0.0
        if math.isnan(y[i]):
            continue
        keep_first(row, 0, 1, 0, stride // 8 - LANES)
        for j in range(noises):
            row[j] = root[i * noises + j]
        for j in range(states):
            (row + at_observation)[j] = observation[i * states + j]
        (row + at_weights)[i] = 1.0
        whole = dot(row, row, noises)
        for j in range(i):
            earlier = mixed + j * stride
            shared = dot(row, earlier, noises) if earlier[VARIANCE] > 0 else 0.0
            if shared != 0:
                weight = shared / earlier[VARIANCE]
                for k in range(registers(at_weights // 8 + j + 1)):
                    store(row + BYTES * k, difference(load(row + BYTES * k), weight * load(earlier + BYTES * k)))
        left = dot(row, row, noises)
        row[VARIANCE] = 0.0 if left <= ROUNDING**2 * whole else left
