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
from gaussnode.models.graph import costs, sums
from gaussnode.models.graph.algebra import Algebra
from gaussnode.models.graph.beliefs import Beliefs
from gaussnode.models.graph.blocks import Source
from gaussnode.models.graph.gaussians import Spread
from gaussnode.models.graph.model import GaussianFactor, Variable
from gaussnode.models.graph.named import Axes, Axis, Named, among, size_of, union, without
from gaussnode.models.graph.symmetries import Turned
from gaussnode.models.graph.tape import Tape, call

NEWTON_STEPS, HALVINGS = 3, 6
# In nats: a smaller gain is left for a later sweep.
LEAST_GAIN = 1e-5
# Where the cost is nearly flat, its curvature is taken to be this, in nats. No step is longer than LONGEST_STEP.
LEAST_CURVATURE, LONGEST_STEP = 0.1, 0.7


# Of a cost by E, where a turn T becomes exp(E)·T: the sign of T, the gradient, and each entry's rough curvature.
_Slope = tuple[int, Array, Array]


class Prior(NamedTuple):
    """One factor of a variable that turns by T along its axis, and by U along its plate.

    Its squared errors are then Q = Σ(U·means·Tᵀ)² + U²·diag(T·spreads·Tᵀ), as (plate or 1, K).
    """

    turned: Turned
    means: Array | None
    spreads: Array
    """(plate or 1, K or 1, K, K), where the second axis says whose precision weighs it."""
    weights: Array
    """The cost is Σ weights·Q/2. With a `rate`, it is that of a Gamma at its best: Σ weights·ln(rate + Q/2)."""
    rate: float | None

    def at(self, turns: dict[int, Array]) -> tuple[float, list[_Slope]]:
        """The cost, and how it depends on each of T and U."""
        own, turn, precisions = self.turned, turns[self.turned.sign], self.weights
        spreads = turn @ self.spreads @ turn.T
        # For coordinate k: row k of the matrix that its precision weighs, and the diagonal of that matrix.
        rows, diagonals = spreads[:, 0] if spreads.shape[1] == 1 else spreads.diagonal(0, 1, 2).mT, spreads.diagonal(0, 2, 3)
        squares = variances = rows.diagonal(0, 1, 2)
        if self.means is not None:
            across = turns[own.plate_sign]
            means, mixing = across @ self.means @ turn.T, across * across
            squares = np.vecdot(means, means, axis=0) + mixing @ variances
        if self.rate is None:
            cost = 0.5 * (precisions * squares).sum()
        else:
            shared = tuple([at for at in (0, 1) if precisions.shape[at] < squares.shape[at]])
            pooled = self.rate + 0.5 * (squares.sum(shared, keepdims=True) if shared else squares)
            cost, precisions = np.vdot(precisions, np.log(pooled)), precisions / pooled
        if self.means is None:
            return cost, [(own.sign, precisions.T * rows[0], precisions.T * diagonals[0])]
        precisions, sizes = np.full(squares.shape, precisions), mixing.sum(axis=1)
        weighted, entries = precisions * means, means.shape[0] * means.shape[2]
        gradient = (weighted.mT @ means).sum(axis=0) + np.vecdot((mixing.T @ precisions)[..., None], rows, axis=0)
        # A row's covariance becomes a mixture of the others', and its entropy grows about as its size does.
        by_across = across * (precisions @ variances.T - entries / sizes[:, None])
        plate_gradient = (weighted @ means.mT).sum(axis=0) + by_across @ across.T
        slopes = [(own.sign, gradient, precisions.T @ squares), (own.plate_sign, plate_gradient, precisions @ squares.T)]
        return cost - 0.5 * entries * np.log(sizes).sum(), slopes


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
    spreads, weights, *means = beliefs.algebra.engine.download(parts)
    return Prior(turned, means[0] if means else None, spreads, weights, gamma.prior[1] if gamma else None)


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


def best_turn(priors: list[Prior], members: list[Turned]) -> tuple[dict[int, Array], float] | None:
    """R and R⁻ᵀ by their signs, and ln|R|, or None if there is no gain.

    It takes Newton steps on each pair of entries, as in ICA (Ablin, Cardoso and Gramfort, 2018).
    """
    size = members[0].axis.size
    entropy_rate, eye = sum(each.sign * size_of(each.variable.axes) // size for each in members), np.eye(size)

    def at(turns: dict[int, Array], log_det: float) -> tuple[float, list[_Slope]]:
        found = [each.at(turns) for each in priors]
        return sum([cost for cost, _ in found]) - entropy_rate * log_det, [one for _, slopes in found for one in slopes]

    first = turns, log_det = {1: eye, -1: eye}, 0.0
    cost, slopes = at(*first)
    for _ in range(NEWTON_STEPS):
        gradient, own, diagonal = -entropy_rate * eye, 0.0, 0.0
        for sign, slope, curvature in slopes:
            # R⁻ᵀ moves by exp(−Eᵀ).
            gradient, own = (gradient + slope, own + curvature) if sign > 0 else (gradient - slope.T, own + curvature.T)
            diagonal = diagonal + slope.diagonal()
        step = _newton_step(gradient, own, 0.5 * np.add.outer(diagonal, diagonal))
        if not LEAST_GAIN < -np.vdot(step, gradient) < np.inf:
            break
        step *= min(1.0, LONGEST_STEP / np.abs(step * step.T).max() ** 0.5)
        for _ in range(HALVINGS):
            moved = {1: expm(step) @ turns[1], -1: expm(-step.T) @ turns[-1]}, log_det + float(step.trace())
            if (trial := at(*moved))[0] < cost:
                (turns, log_det), (cost, slopes) = moved, trial
                break
            step /= 2
        else:
            break
    return None if turns is first[0] else (turns, log_det)


def _newton_step(gradient: Array, own: Array, shared: Array) -> Array:
    """Solves [[own, shared], [shared, ownᵀ]] for each pair, after adding what makes that safely positive definite."""
    least = 0.5 * (own + own.T - np.hypot(own - own.T, 2 * shared))
    own = own + np.maximum(LEAST_CURVATURE - least, 0.0)
    step: Array = (shared * gradient.T - own.T * gradient) / (own * own.T - shared * shared)
    return step


def rotate(beliefs: Beliefs, members: list[Turned]) -> bool:
    """Whether it did. A variable that turned along a plate must then be updated, to get its entropy."""
    pairs = product(members, beliefs.problem.graph.gaussian_factors())
    priors = [prior_of(beliefs, own, factor) for own, factor in pairs if factor.variable is own.variable]
    if (best := best_turn(priors, members)) is None:
        return False
    algebra, (turns, log_det) = beliefs.algebra, best
    forward, backward = algebra.engine.upload([turns[1], turns[-1]])
    for own in members:
        block, turned = beliefs.problem.block_of[own.variable], {1: forward, -1: backward}
        before, entries = beliefs.spreads[block], size_of(own.variable.axes) // own.axis.size
        turn = partial(_turned, algebra, own, turned)
        beliefs.means[own.variable] = turn(beliefs.means[own.variable], (own.axis,))
        sources = [
            Source(along, draws, {of: turn(each, (own.axis,) * (of is own.variable)) for of, each in loadings.items()})
            for along, draws, loadings in before.sources
            if not own.plate
        ]
        covariances = {
            pair: turn(each, (own.axis,) * (pair.first is own.variable) + (own.axis.twin,) * (pair.second is own.variable), 2)
            for pair, each in before.covariances.items()
        }
        beliefs.spreads[block] = Spread(sources, before.entropy + own.sign * entries * log_det, None, covariances)
    return True


def _turned(algebra: Algebra, own: Turned, turns: dict[int, Array], named: Named, axes: Axes, power: int = 1) -> Named:
    """Along these copies of its axis. Along a plate, a variance takes the `power` 2 of the turn."""
    if not axes:
        return named
    order, play = algebra.once(_turner, (own, named.axes, axes, power))
    return Named(play([named.values, turns[own.sign], turns[own.plate_sign or own.sign]]), order)


def _turner(algebra: Algebra, what: tuple[Turned, Axes, Axes, int]) -> tuple[Axes, Callable[[list[Array]], Array]]:
    (own, order, axes, power), tape = what, Tape()
    named, turn, across, old = Named(tape.input(), order), tape.input(), tape.input(), _weigher(own.axis).twin
    moves = [(turn, axis) for axis in axes] + ([(call(pow, across, power), own.plate)] if own.plate else [])
    order = union([axis for _, axis in moves if axis not in order], order)
    named = Named(algebra.whole(named, order), order)
    for matrix, axis in moves:
        named = algebra.contract([Named(matrix, (axis, old)), named.renamed({axis: old})], order)
    return order, tape.player(algebra.laid(named, order))
