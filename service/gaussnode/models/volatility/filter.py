"""The filter of the log-precision u. Each step needs the one before, so it is a CPU kernel.

This is assumed-density filtering. A Gaussian belief about u is weighed by the scalar node's likelihood at Gauss-Hermite
points, and replaced by the Gaussian with the same ⟨u⟩ and ⟨exp −u⟩. A larger move shifts the weights toward lower u,
whatever the points, so it lowers the first and raises the second. Hence it raises every forecast.

Each SIMD lane runs its own variant of the parameters, so one pass gives a cost and its finite differences.
"""

from collections.abc import Callable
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
POINT_COSTS, COUNT = -np.log(WEIGHTS / WEIGHTS.sum()), len(POINTS)
# In units of the scale. It keeps a square in range, far past where the belief stops moving.
LARGEST_MOVE = 1e100
# A weight below exp(−this) of another is as good as 0, and would be slow to compute as a subnormal number.
NEGLIGIBLE = 300.0
# A very far value puts all the weight on one point. This keeps the belief's precision finite.
LEAST_VARIANCE = 1e-6
STEPS_BETWEEN_CHECKPOINTS = 2**17
# The rows of what the kernel is given about a series. FLOOR is the part of the noise's squared scale that is rounding.
MEAN, PERSISTENCE, INNOVATION, LEVEL_RATE, DOF, ROUNDING, FLOOR, REAL_COST, GLITCH_COST = range(9)
_NONE = np.empty((0, 0, 0))

_cost_p: Callable[..., Vector] = inlined(scalar.cost_p)
_student_misfit: Callable[..., Vector] = inlined(scalar.student_misfit)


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
def _row(rows: Array, index: int) -> Vector:
    return load(address_of(rows) + index * BYTES)


@inlined
def _set_row(rows: Array, index: int, value: Vector) -> None:
    store(address_of(rows) + index * BYTES, value)


@inlined
def _weigh(given: Array, y: float, mean: Vector, variance: Vector, scratch: Array) -> tuple[Vector, ...]:
    """The likelihood of y as `total`·exp(−`least`), and the posterior ⟨d⟩ and ⟨exp −d⟩ of d = u − `mean`."""
    is_student, is_rounded = not np.isnan(given[DOF, 0]), given[FLOOR, 0] > 0
    deviation, dof, floor = y - _row(given, MEAN), _row(given, DOF), _row(given, FLOOR)
    square, sd, typical = deviation * deviation + _row(given, ROUNDING), simd.sqrt(variance), simd.exp(mean)
    # The first rows of the scratch hold exp d at each point, and the others its cost. The points come in ± pairs.
    for k in range(COUNT // 2):
        factor = simd.exp(sd * POINTS[k])
        _set_row(scratch, k, factor)
        _set_row(scratch, COUNT - 1 - k, 1 / factor)
    least = repeated(np.inf)
    for k in range(COUNT):
        precision, log_precision = typical * _row(scratch, k), mean + sd * POINTS[k]
        if is_rounded:
            precision = precision / (1 + floor * precision)
            log_precision = simd.log(precision)
        misfit = _student_misfit(simd, precision * square, dof) if is_student else precision * square
        cost = _cost_p(simd, misfit, log_precision) + POINT_COSTS[k]
        _set_row(scratch, COUNT + k, cost)
        least = simd.minimum(least, cost)
    total = shift = growth = repeated(0.0)
    for k in range(COUNT):
        weight = simd.exp(simd.maximum(least - _row(scratch, COUNT + k), -NEGLIGIBLE))
        total += weight
        shift += weight * POINTS[k]
        growth += weight * _row(scratch, COUNT - 1 - k)
    return least, total, sd * shift / total, growth / total


@inlined
def _mixed(least: Vector, total: Vector, glitch_cost: Vector) -> tuple[Vector, Vector]:
    """The cost of a value that is real or a glitch, and the chance that it is a glitch."""
    odds, is_far = simd.exp(simd.maximum(-simd.abs(least - glitch_cost), -NEGLIGIBLE)), least > glitch_cost
    real, glitch = total * simd.where(is_far, odds, 1.0), simd.where(is_far, 1.0, odds)
    return simd.minimum(least, glitch_cost) - simd.log(real + glitch), glitch / (real + glitch)


@inlined
def _matched(mean: Vector, shift: Vector, growth: Vector) -> tuple[Vector, Vector]:
    """The Gaussian over `mean` + d with these ⟨d⟩ and ⟨exp −d⟩."""
    return mean + shift, simd.maximum(2 * (simd.log(growth) + shift), LEAST_VARIANCE)


@inlined
def _times(mean: Vector, variance: Vector, precision: float, information: float) -> tuple[Vector, Vector]:
    """A Gaussian times exp(information·u − precision·u²/2)."""
    variance = variance / (1 + precision * variance)
    return mean + variance * (information - precision * mean), variance


@inlined
def _add_cost(cost: Vector, sums: Array, scratch: Array) -> None:
    """Add a step's cost to row 0 of `sums`, its difference d from the first lane's to row 1, and ddᵀ to the rest."""
    _set_row(scratch, 0, cost)
    difference = cost - scratch[0, 0]
    _set_row(scratch, 0, difference)
    _set_row(sums, 0, _row(sums, 0) + cost)
    _set_row(sums, 1, _row(sums, 1) + difference)
    for lane in range(LANES):
        _set_row(sums, 2 + lane, _row(sums, 2 + lane) + difference * scratch[0, lane])


_LANES = types.Array(types.float64, 3, "C")
_STEPS = (source(2), types.Array(types.int8, 2, "A", readonly=True), source(2))


@kernel(types.void, *_STEPS, source(3), _LANES, _LANES, _LANES, target(3), uses=[Path(scalar.__file__)])
def _filter(
    y: Array, kinds: Array, glitch_costs: Array, later: Array, givens: Array, states: Array, sums: Array, path: Array
) -> None:
    """Move `states` on, and add to `sums`. Unless it is empty, `path` gets the first lane's state after each step."""
    scratch = np.empty((2 * COUNT, LANES))
    for item in range(len(y)):
        given, state, own_sums = givens[item], states[item], sums[item]
        phi, innovation = _row(given, PERSISTENCE), _row(given, INNOVATION)
        mean, variance, real_mean, real_variance = _row(state, 0), _row(state, 1), _row(state, 2), _row(state, 3)
        glitch, level = _row(state, 4), _row(state, 5)
        for t in range(y.shape[1]):
            kind = kinds[item, t]
            mean, variance = level + phi * (mean - level), phi * phi * variance + innovation
            real_mean, real_variance = level + phi * (real_mean - level), phi * phi * real_variance + innovation
            if kind != GAP:
                level += _row(given, LEVEL_RATE) * (mean - level)
                prior_mean, prior_variance = mean, variance
                if later.size:
                    prior_mean, prior_variance = _times(mean, variance, later[0, item, t], later[1, item, t])
                least, total, shift, growth = _weigh(given, y[item, t], prior_mean, prior_variance, scratch)
                if path.size:
                    real_mean, real_variance = _matched(prior_mean, shift, growth)
            if kind in (NEW, REPEAT):
                # Glitches come alone, or as one value repeated. Different far values in a row are a change of level.
                alone = 1 - glitch if kind == NEW else repeated(1.0)
                as_glitch = glitch_costs[item, t] + _row(given, GLITCH_COST)
                cost, glitch = _mixed(least + _row(given, REAL_COST), total, as_glitch)
                _add_cost(cost, own_sums, scratch)
                growth += alone * glitch * (simd.exp(0.5 * prior_variance) - growth)
                mean, variance = _matched(prior_mean, (1 - alone * glitch) * shift, growth)
                if later.size:
                    variance = simd.minimum(variance, prior_variance)
                    mean, variance = _times(mean, variance, -later[0, item, t], -later[1, item, t])
            if path.size or t == y.shape[1] - 1:
                for index, part in enumerate((mean, variance, real_mean, real_variance, glitch, level)):
                    _set_row(state, index, part)
                    if path.size:
                        path[index, item, t] = state[index, 0]


def _run(runner: Runner, steps: Steps, model: Parameters, start: State, later: Array, path: Array) -> Array:
    given = (
        model.mean,
        model.persistence,
        model.innovation_std**2,
        model.level_rate,
        model.dof,
        model.rounding_variance,
        model.rounding_variance / model.variance_factor(),
        model.noise_constant(runner.device) - np.log1p(-model.glitch_share),
        -np.log(model.glitch_share),
    )
    count, length = steps.values.shape
    givens, states, sums = _in_lanes(given, count), _in_lanes(start, count), np.zeros((count, 2 + LANES, LANES))
    for first in range(0, length, STEPS_BETWEEN_CHECKPOINTS):
        runner.watch.checkpoint()
        part = slice(first, first + STEPS_BETWEEN_CHECKPOINTS)
        y, kinds, glitch_costs = (each[:, part] for each in steps)
        _filter(y, kinds, glitch_costs, later[..., part], givens, states, sums, path[..., part])
    return sums


def _in_lanes(fields: tuple[Array | float, ...], count: int) -> Array:
    packed = np.empty((count, len(fields), LANES))
    for index, field in enumerate(fields):
        packed[:, index] = field
    return packed


def costs(runner: Runner, steps: Steps, variants: Parameters, start: State) -> tuple[Array, Array, Array]:
    """For a variant in each lane: the first's cost (B), and over the steps the sums of d (B, 8) and ddᵀ (B, 8, 8).

    Here d is each variant's cost of a step, less the first's.
    """
    sums = _run(runner, steps, variants, start, _NONE, _NONE)
    return sums[:, 0, 0], sums[:, 1], sums[:, 2:]


def filtered(runner: Runner, steps: Steps, parameters: Parameters, start: State, later: Array = _NONE) -> State:
    """The state after each step, (B, T), under parameters (B, 1).

    `later` (2, B, T) is the precision and information that later steps give about each u. With it, each value is
    weighed in view of all the others, as in expectation propagation (Minka, 2001).
    """
    path = np.empty((len(start), *steps.values.shape))
    _run(runner, steps, parameters, start, later, path)
    return State(*path)
