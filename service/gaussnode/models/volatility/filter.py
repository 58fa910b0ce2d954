"""The filter and the smoother of the log-precision u. Each step needs the one before, so they are CPU kernels.

This is assumed-density filtering. A Gaussian belief about u is weighed by the scalar node's likelihood at Gauss-Hermite
points, and replaced by the Gaussian with the same ⟨u⟩ and ⟨exp −u⟩. A larger move shifts the weights toward lower u,
whatever the points, so it lowers the first and raises the second. Hence it raises every forecast.

Each SIMD lane runs its own variant of the parameters, so one pass gives a cost and its finite differences.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numba import types

from gaussnode.batching.blocks import Runner
from gaussnode.engines.kernels import simd
from gaussnode.engines.kernels.compiled import inlined, kernel, source, target
from gaussnode.engines.kernels.vectors import BYTES, LANES, Vector, address_of, load, repeated, store
from gaussnode.engines.protocol import Array
from gaussnode.models.volatility.model import Parameters, State, glitch_cost
from gaussnode.nodes import scalar

# What a step holds. A repeat equals the value before it, and a stuck value is a repeat that teaches nothing.
GAP, NEW, REPEAT, STUCK = range(4)
# The outermost lie 4.9 sds out, which is the furthest that one value can move the belief.
POINTS, WEIGHTS = np.polynomial.hermite_e.hermegauss(10)
POINT_COSTS, PAIRS = -np.log(WEIGHTS / WEIGHTS.sum()), len(POINTS) // 2
# In units of the scale. It keeps a square in range, far past where the belief stops moving.
LARGEST_MOVE = 1e100
# A weight below exp(−this) of another is as good as 0, and would be slow to compute as a subnormal number.
NEGLIGIBLE = 300.0
STEPS_BETWEEN_CHECKPOINTS = 2**17

_cost_p, _student_misfit = inlined(scalar.cost_p), inlined(scalar.student_misfit)


class Steps(NamedTuple):
    """(B, T): standardised values, what each step holds, and what each value would cost as a glitch."""

    values: Array
    kinds: Array
    glitch_costs: Array

    @classmethod
    def of(cls, values: Array, kinds: Array) -> "Steps":
        values = np.where(kinds == GAP, 0.0, np.clip(values, -LARGEST_MOVE, LARGEST_MOVE))
        return cls(values, kinds, glitch_cost(values))


@inlined
def _weigh(
    mean: Vector, variance: Vector, square: Vector, dof: Vector, floor: Vector, is_student: bool, is_rounded: bool, scratch: Array
) -> tuple[Vector, Vector, Vector, Vector]:
    """The value's likelihood as `total`·exp(−`least`), and the posterior ⟨d⟩ and ⟨exp −d⟩ of d = u − `mean`."""
    sd, typical = simd.sqrt(variance), simd.exp(mean)
    factors, costs = address_of(scratch), address_of(scratch) + 2 * PAIRS * BYTES
    for k in range(PAIRS):
        factor = simd.exp(sd * POINTS[k])
        store(factors + k * BYTES, factor)
        store(factors + (2 * PAIRS - 1 - k) * BYTES, 1 / factor)
    least = repeated(np.inf)
    for k in range(2 * PAIRS):
        precision, log_precision = typical * load(factors + k * BYTES), mean + sd * POINTS[k]
        if is_rounded:
            precision = precision / (1 + floor * precision)
            log_precision = simd.log(precision)
        misfit = _student_misfit(simd, precision * square, dof) if is_student else precision * square
        cost = _cost_p(simd, misfit, log_precision) + POINT_COSTS[k]
        store(costs + k * BYTES, cost)
        least = simd.minimum(least, cost)
    total = shift = growth = repeated(0.0)
    for k in range(2 * PAIRS):
        weight = simd.exp(simd.maximum(least - load(costs + k * BYTES), -NEGLIGIBLE))
        total += weight
        shift += weight * POINTS[k]
        growth += weight * load(factors + (2 * PAIRS - 1 - k) * BYTES)
    return least, total, sd * shift / total, growth / total


@inlined
def _matched(mean: Vector, shift: Vector, growth: Vector) -> tuple[Vector, Vector]:
    """The Gaussian over `mean` + d with these ⟨d⟩ and ⟨exp −d⟩."""
    return mean + shift, simd.maximum(2 * (simd.log(growth) + shift), 0.0)


@inlined
def _row(rows: Array, index: int) -> Vector:
    return load(address_of(rows) + index * BYTES)


@inlined
def _add_cost(cost: Vector, sums: Array, scratch: Array) -> None:
    """Add a step's cost to row 0 of `sums`, its difference d from the first lane's to row 1, and ddᵀ to the rest."""
    store(address_of(scratch), cost)
    difference = cost - scratch[0, 0]
    store(address_of(scratch), difference)
    store(address_of(sums), _row(sums, 0) + cost)
    store(address_of(sums) + BYTES, _row(sums, 1) + difference)
    for lane in range(LANES):
        store(address_of(sums) + (2 + lane) * BYTES, _row(sums, 2 + lane) + difference * scratch[0, lane])


_LANES = types.Array(types.float64, 3, "C")
_KINDS = types.Array(types.int8, 2, "A", readonly=True)


@kernel(types.void, source(2), _KINDS, source(2), _LANES, _LANES, _LANES, target(3), uses=[Path(scalar.__file__)])
def _filter(values: Array, kinds: Array, glitch_costs: Array, given: Array, states: Array, sums: Array, path: Array) -> None:
    """Move `states` on and add to `sums`. If `path` has steps, it gets the first lane's state after each."""
    scratch, records = np.empty((4 * PAIRS, LANES)), path.shape[2] > 0
    for item in range(len(values)):
        own, state, into = given[item], states[item], sums[item]
        centre, level, persistence, innovation = _row(own, 0), _row(own, 1), _row(own, 2), _row(own, 3)
        dof, rounding, floor, real_cost, share_cost = _row(own, 4), _row(own, 5), _row(own, 6), _row(own, 7), _row(own, 8)
        is_student, is_rounded = not np.isnan(own[4, 0]), own[6, 0] > 0
        mean, variance, real_mean, real_variance = _row(state, 0), _row(state, 1), _row(state, 2), _row(state, 3)
        glitch = _row(state, 4)
        for t in range(values.shape[1]):
            kind = kinds[item, t]
            mean, variance = level + persistence * (mean - level), persistence * persistence * variance + innovation
            if kind == GAP:
                real_mean = level + persistence * (real_mean - level)
                real_variance = persistence * persistence * real_variance + innovation
            else:
                square = (values[item, t] - centre) * (values[item, t] - centre) + rounding
                least, total, shift, growth = _weigh(mean, variance, square, dof, floor, is_student, is_rounded, scratch)
                if records:
                    real_mean, real_variance = _matched(mean, shift, growth)
                if kind != STUCK:
                    as_real, as_glitch = least + real_cost, glitch_costs[item, t] + share_cost
                    least = simd.minimum(as_real, as_glitch)
                    odds = simd.exp(simd.maximum(-simd.abs(as_real - as_glitch), -NEGLIGIBLE))
                    real, false = total * simd.where(as_real > least, odds, 1.0), simd.where(as_real > least, 1.0, odds)
                    _add_cost(least - simd.log(real + false), into, scratch)
                    # Glitches come alone, or as one value repeated. Far values in a row are a change of level.
                    alone = 1 - glitch if kind == NEW else repeated(1.0)
                    glitch = false / (real + false)
                    left_out = glitch * alone
                    growth += left_out * (simd.exp(0.5 * variance) - growth)
                    mean, variance = _matched(mean, (1 - left_out) * shift, growth)
            if records or t == values.shape[1] - 1:
                for index, part in enumerate((mean, variance, real_mean, real_variance, glitch)):
                    store(address_of(state) + index * BYTES, part)
                    if records:
                        path[index, item, t] = state[index, 0]


def _run(runner: Runner, steps: Steps, parameters: Parameters, start: State, path: Array) -> Array:
    p, count = parameters, len(steps.values)
    floor = p.rounding_variance / p.variance_factor()
    real_cost = p.noise_constant(runner.device) - np.log1p(-p.glitch_share)
    fields = (*p[:3], p.innovation_std**2, p.dof, p.rounding_variance, floor, real_cost, -np.log(p.glitch_share))
    given, states, sums = _in_lanes(fields, count), _in_lanes(start, count), np.zeros((count, 2 + LANES, LANES))
    for first in range(0, steps.values.shape[1], STEPS_BETWEEN_CHECKPOINTS):
        runner.watch.checkpoint()
        part = slice(first, first + STEPS_BETWEEN_CHECKPOINTS)
        _filter(*(each[:, part] for each in steps), given, states, sums, path[..., part])
    return sums


def _in_lanes(fields: tuple[Array, ...], count: int) -> Array:
    packed = np.empty((count, len(fields), LANES))
    for index, field in enumerate(fields):
        packed[:, index] = field
    return packed


def costs(runner: Runner, steps: Steps, variants: Parameters, start: State) -> tuple[Array, Array, Array]:
    """For a variant in each lane: the first's cost (B), and over the steps the sums of d (B, 8) and ddᵀ (B, 8, 8).

    Here d is each variant's cost of a step, less the first's.
    """
    sums = _run(runner, steps, variants, start, np.empty((0, 0, 0)))
    return sums[:, 0, 0], sums[:, 1], sums[:, 2:]


def filtered(runner: Runner, steps: Steps, parameters: Parameters, start: State) -> State:
    """The state after each step, (B, T), under parameters (B, 1)."""
    path = np.empty((len(start), *steps.values.shape))
    _run(runner, steps, parameters, start, path)
    return State(*path)


@kernel(types.void, *[target(2)] * 2, *[source(2)] * 3)
def _smooth(mean: Array, variance: Array, next_mean: Array, next_variance: Array, persistence: Array) -> None:
    for item in range(len(mean)):
        for t in range(mean.shape[1] - 2, -1, -1):
            gain = persistence[item, 0] * variance[item, t] / next_variance[item, t]
            mean[item, t] += gain * (mean[item, t + 1] - next_mean[item, t])
            variance[item, t] += gain * gain * (variance[item, t + 1] - next_variance[item, t])


def smoothed(parameters: Parameters, mean: Array, variance: Array) -> tuple[Array, Array]:
    """The beliefs given every step, from the filter's (B, T), by the recursion of Rauch, Tung and Striebel (1965)."""
    path = mean.copy(), variance.copy()
    _smooth(*path, *parameters.ahead(mean, variance, 1), parameters.persistence)
    return path
