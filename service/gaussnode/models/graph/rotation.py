"""The best R of a symmetry (Luttinen and Ilin, Neurocomputing 73, 2010). Sweeps alone take thousands of steps to it.

R changes only the entropies and priors of the variables that turn, and those depend on small matrices, on the host.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.linalg import expm

from gaussnode.engines.linear import symmetrised
from gaussnode.engines.protocol import Array
from gaussnode.models.graph import costs, rotation_kernels, sums
from gaussnode.models.graph.algebra import Algebra
from gaussnode.models.graph.beliefs import Beliefs
from gaussnode.models.graph.blocks import Source
from gaussnode.models.graph.gaussians import Spread
from gaussnode.models.graph.model import GaussianFactor, Variable
from gaussnode.models.graph.named import Axes, Axis, Named, among, size_of, union, without
from gaussnode.models.graph.symmetries import Turned
from gaussnode.models.graph.tape import Tape, call

NEWTON_STEPS, HALVINGS = 30, 6
# A gain of less than this many nats, or than this share of the gain so far, is left for a later sweep.
LEAST_GAIN, LEAST_SHARE = 1e-5, 1e-3


class Prior(NamedTuple):
    """One factor of a variable that turns by T along its axis, and by U along its plate.

    Its squared errors are then Q = Σ(U·means·Tᵀ)² + U²·diag(T·spreads·Tᵀ), as (plate or 1, K).
    """

    turned: Turned
    spreads: Array
    """(plate or 1, K or 1, K, K), where the second axis says whose precision weighs it."""
    weights: Array
    """The cost is Σ weights·Q/2. With a `rate`, it is that of a Gamma at its best: Σ weights·ln(rate + Q/2)."""
    rate: float
    means: Array | None = None

    def at(self, turns: Array, slopes: Array) -> float:
        """The cost, which adds to the `slopes`."""
        given = turns, slopes, _side(self.turned.sign), self.spreads, self.weights, self.rate
        if self.means is None:
            return float(rotation_kernels.add_prior(*given))
        return float(rotation_kernels.add_matrix_prior(*given, _side(self.turned.plate_sign), self.means))


def _side(sign: int) -> int:
    return int(sign < 0)


def _prior_parts(beliefs: Beliefs, turned: Turned, factor: GaussianFactor) -> list[Array]:
    """The arrays of a `Prior`, on the device: its spreads, its weights but for a Gamma's, and its means if any."""
    algebra, axis, plate = beliefs.algebra, turned.axis, (turned.plate,) if turned.plate else ()
    weigher = _weigher(axis)
    learned = [] if _own_gamma(beliefs, turned, factor) else costs.learned_precision(beliefs, factor)
    if plate:
        others, pairs = without(factor.axes, (axis, *plate)), (*plate, axis, axis.twin)
        errors = algebra.contract([sums.mean(beliefs, factor.residual)], factor.axes, (), factor.constant**0.5)
        means = [algebra.grouped(errors, others, plate, (axis,))]
        spread = algebra.total(sums.variance(beliefs, factor.residual, [], pairs, factor.axes, axis))
    else:
        given = [*costs.weights(beliefs, factor), *map(beliefs.read, factor.known), *learned]
        given, means, learned = [each.renamed({axis: weigher}) for each in given], [], []
        spread = costs.spread(beliefs, factor, given, (weigher, axis, axis.twin), axis)
    spread = algebra.contract([spread], spread.axes, (), factor.constant)
    spreads = algebra.grouped(spread, plate, among((weigher,), spread.axes), (axis,), (axis.twin,))
    return [call(symmetrised, spreads), _weights(algebra, turned, learned[0] if learned else algebra.number(1)), *means]


def _weights(algebra: Algebra, turned: Turned, named: Named) -> Array:
    plate = (turned.plate,) if turned.plate else ()
    return algebra.grouped(named, among(plate, named.axes), among((turned.axis,), named.axes))


def prior_of(beliefs: Beliefs, turned: Turned, factor: GaussianFactor) -> Prior:
    parts = beliefs.planned(_prior_parts, turned, factor)
    if gamma := _own_gamma(beliefs, turned, factor):
        parts[1] = _weights(beliefs.algebra, turned, Named(beliefs.conjugates[gamma].parameters[0], gamma.axes))
    spreads, weights, *means = (np.array(each, order="C") for each in beliefs.algebra.engine.download(parts))
    return Prior(turned, spreads, weights, gamma.prior[1] if gamma else 0.0, *means)


def _weigher(axis: Axis) -> Axis:
    """A third copy of the axis, along which the precision stays as it is while the errors turn."""
    return axis.twin.twin


def _own_gamma(beliefs: Beliefs, turned: Turned, factor: GaussianFactor) -> Variable | None:
    """The factor's Gamma, if that follows it alone and has only the axes that turn."""
    axes = (turned.axis, turned.plate) if turned.plate else (turned.axis,)
    if (reading := factor.precision) and reading == reading.variable.whole and not without(reading.axes, axes):
        is_alone = reading.variable.free and len(beliefs.problem.graph.factors_with[reading.variable]) == 1
        return reading.variable if is_alone else None
    return None


def best_turn(priors: list[Prior], members: list[Turned]) -> tuple[Array, float] | None:
    """R and R⁻ᵀ, and ln|R|, or None if there is no gain.

    It takes Newton steps on each pair of entries, as in ICA (Ablin, Cardoso and Gramfort, 2018).
    """
    size = members[0].axis.size
    entropy_rate = float(sum(each.sign * size_of(each.variable.axes) // size for each in members))

    def at(turns: Array, log_det: float) -> tuple[float, Array]:
        slopes = np.zeros((2, 2, size, size))
        return sum([each.at(turns, slopes) for each in priors]) - entropy_rate * log_det, slopes

    turns, log_det, step = np.array([np.eye(size)] * 2), 0.0, np.zeros((size, size))
    first, slopes = at(turns, log_det)
    cost = first
    for _ in range(NEWTON_STEPS):
        gain = rotation_kernels.newton_step(slopes, entropy_rate, step)
        if not max(LEAST_GAIN, LEAST_SHARE * (first - cost)) < gain < np.inf:
            break
        for _ in range(HALVINGS):
            moved = expm(np.array([step, -step.T])) @ turns, log_det + float(step.trace())
            if (trial := at(*moved))[0] < cost:
                (turns, log_det), (cost, slopes) = moved, trial
                break
            step /= 2
        else:
            break
    return (turns, log_det) if cost < first else None


def rotate(beliefs: Beliefs, members: list[Turned]) -> bool:
    """Whether it did. A variable that turned along a plate must then be updated, to get its entropy."""
    pairs = product(members, beliefs.problem.graph.gaussian_factors())
    priors = [prior_of(beliefs, own, factor) for own, factor in pairs if factor.variable is own.variable]
    if (best := best_turn(priors, members)) is None:
        return False
    algebra, (turns, log_det) = beliefs.algebra, best
    on_device = algebra.engine.upload([*turns])
    for own in members:
        block = beliefs.problem.block_of[own.variable]
        before, entries = beliefs.spreads[block], size_of(own.variable.axes) // own.axis.size
        turn = partial(_turned, algebra, own, on_device)
        beliefs.means[own.variable] = turn(beliefs.means[own.variable], (own.axis,))
        sources = [
            Source(along, draws, {of: turn(each, (own.axis,) * (of is own.variable)) for of, each in loadings.items()})
            for along, draws, loadings in before.sources
            if not own.plate
        ]
        covariances = {
            pair: turn(
                each, (own.axis,) * (pair.first is own.variable) + (own.axis.twin,) * (pair.second is own.variable), 2
            )
            for pair, each in before.covariances.items()
        }
        beliefs.spreads[block] = Spread(sources, before.entropy + own.sign * entries * log_det, None, covariances)
    return True


def _turned(algebra: Algebra, own: Turned, turns: list[Array], named: Named, axes: Axes, power: int = 1) -> Named:
    """Along these copies of its axis. Along a plate, a variance takes the `power` 2 of the turn."""
    if not axes:
        return named
    order, play = algebra.once(_turner, (own, named.axes, axes, power))
    return Named(play([named.values, turns[_side(own.sign)], turns[_side(own.plate_sign)]]), order)


def _turner(algebra: Algebra, what: tuple[Turned, Axes, Axes, int]) -> tuple[Axes, Callable[[list[Array]], Array]]:
    (own, order, axes, power), tape = what, Tape()
    named, turn, across, old = Named(tape.input(), order), tape.input(), tape.input(), _weigher(own.axis).twin
    moves = [(turn, axis) for axis in axes] + ([(call(pow, across, power), own.plate)] if own.plate else [])
    order = union([axis for _, axis in moves if axis not in order], order)
    named = Named(algebra.whole(named, order), order)
    for matrix, axis in moves:
        named = algebra.contract([Named(matrix, (axis, old)), named.renamed({axis: old})], order)
    return order, tape.player(algebra.laid(named, order))
