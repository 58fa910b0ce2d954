"""The best R of a symmetry (Luttinen and Ilin, Neurocomputing 73, 2010). Sweeps alone take thousands of steps to it.

R changes only the entropies and priors of the variables that turn, and those depend on small matrices, on the host.
"""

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
from gaussnode.models.graph.named import Axis, Named, among, size_of, without
from gaussnode.models.graph.symmetries import Turned
from gaussnode.models.graph.tape import call

NEWTON_STEPS, HALVINGS = 3, 6
# In nats: a smaller gain is left for a later sweep.
LEAST_GAIN = 1e-5
# Where the cost is nearly flat, its curvature is taken to be this, in nats. No step is longer than LONGEST_STEP.
LEAST_CURVATURE, LONGEST_STEP = 0.1, 0.7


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

    def at(self, turns: dict[int, Array]) -> tuple[float, Array, Array]:
        """The cost, with its gradient and rough curvature by E, for R ← exp(E)·R."""
        own, turn = self.turned, turns[self.turned.sign]
        spreads = turn @ self.spreads @ turn.T
        # For coordinate k: row k of the matrix that its precision weighs, and the diagonal of that matrix.
        whole = np.broadcast_to(spreads, (len(spreads), len(turn), *turn.shape))
        rows, diagonals = whole.diagonal(0, 1, 2).mT, whole.diagonal(0, 2, 3)
        squares = variances = rows.diagonal(0, 1, 2)
        if self.means is not None:
            across = turns[own.plate_sign]
            means = across @ self.means @ turn.T
            squares = (means * means).sum(axis=0) + across**2 @ variances
        cost, precisions = 0.5 * float((self.weights * squares).sum()), np.broadcast_to(self.weights, squares.shape)
        if self.rate is not None:
            shared = tuple(at for at, length in enumerate(self.weights.shape) if length == 1)
            pooled = self.rate + 0.5 * squares.sum(shared, keepdims=True)
            cost, precisions = float((self.weights * np.log(pooled)).sum()), precisions / pooled
        if self.means is None:
            gradient, curvature = precisions[0, :, None] * rows[0], precisions[0, :, None] * diagonals[0]
            return cost, *_signed(own.sign, gradient, curvature)
        weighted, sizes = precisions * means, (across**2).sum(axis=1)
        gradient = (weighted.mT @ means).sum(axis=0) + (((across**2).T @ precisions)[..., None] * rows).sum(axis=0)
        # A row's covariance becomes a mixture of the others', and its entropy grows about as its size does.
        entries = means.shape[0] * means.shape[2]
        by_across = across * (precisions @ variances.T - entries / sizes[:, None])
        plate_gradient = (weighted @ means.mT).sum(axis=0) + by_across @ across.T
        of_plate = _signed(own.plate_sign, plate_gradient, precisions @ squares.T)
        of_axis = _signed(own.sign, gradient, precisions.T @ squares)
        return cost - 0.5 * entries * float(np.log(sizes).sum()), of_axis[0] + of_plate[0], of_axis[1] + of_plate[1]


def _signed(sign: int, gradient: Array, curvature: Array) -> tuple[Array, Array]:
    """R⁻ᵀ moves by exp(−Eᵀ). Also gives how the two entries of a pair (i, j) and (j, i) interact."""
    both = np.stack([curvature, 0.5 * (gradient.diagonal()[:, None] + gradient.diagonal())])
    return (gradient, both) if sign > 0 else (-gradient.T, both.mT)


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


def best_turn(priors: list[Prior], members: list[Turned]) -> Array | None:
    """By Newton steps on each pair of entries, as in ICA (Ablin, Cardoso and Gramfort, 2018). None is no gain."""
    size = members[0].axis.size
    entropy_rate = sum(each.sign * size_of(each.variable.axes) // size for each in members)

    def at(turn: Array) -> tuple[float, Array, Array]:
        turns = {1: turn, -1: np.linalg.inv(turn).T}
        cost, gradient, curvature = map(sum, zip(*(each.at(turns) for each in priors), strict=True))
        return cost - entropy_rate * np.linalg.slogdet(turn)[1], gradient - entropy_rate * np.eye(size), curvature  # type: ignore[return-value]

    best, (cost, gradient, curvature) = None, at(np.eye(size))
    for _ in range(NEWTON_STEPS):
        step = _newton_step(gradient, *curvature)
        if not LEAST_GAIN < -(step * gradient).sum() < np.inf:
            break
        step *= min(1.0, LONGEST_STEP / np.abs(step * step.T).max() ** 0.5)
        for halving in range(HALVINGS):
            turn = expm(step / 2**halving) @ (np.eye(size) if best is None else best)
            if np.isfinite(np.linalg.slogdet(turn)[1]) and (trial := at(turn))[0] < cost:
                best, (cost, gradient, curvature) = turn, trial
                break
        else:
            break
    return best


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
    if not all(np.isfinite(each.spreads).all() for each in priors) or (turn := best_turn(priors, members)) is None:
        return False
    forward, backward = beliefs.algebra.engine.upload([turn, np.ascontiguousarray(np.linalg.inv(turn).T)])
    for each in members:
        gain = each.sign * size_of(without(each.variable.axes, (each.axis,))) * float(np.linalg.slogdet(turn)[1])
        _turn(beliefs, each, {1: forward, -1: backward}, gain)
    return True


def _turn(beliefs: Beliefs, own: Turned, turns: dict[int, Array], entropy_gain: float) -> None:
    algebra, variable, block = beliefs.algebra, own.variable, beliefs.problem.block_of[own.variable]

    def times(matrix: Array, named: Named, axis: Axis) -> Named:
        old = _weigher(own.axis).twin
        if axis not in named.axes:
            named = Named(algebra.whole(named, axes := (axis, *named.axes)), axes)
        return algebra.contract([Named(matrix, (axis, old)), named.renamed({axis: old})], named.axes)

    def turned(named: Named, axes: list[Axis], power: int = 1) -> Named:
        for axis in axes:
            named = times(turns[own.sign], named, axis)
        return times(turns[own.plate_sign] ** power, named, own.plate) if own.plate and axes else named

    before, mean = beliefs.spreads[block], beliefs.means[variable]
    beliefs.means[variable] = Named(algebra.laid(turned(mean, [own.axis]), mean.axes), mean.axes)
    sources = [
        Source(along, draws, {of: turned(each, [own.axis] * (of is variable)) for of, each in loadings.items()})
        for along, draws, loadings in before.sources
        if not own.plate
    ]
    covariances = {
        pair: turned(each, [own.axis] * (pair.first is variable) + [own.axis.twin] * (pair.second is variable), 2)
        for pair, each in before.covariances.items()
        if not sources
    }
    beliefs.spreads[block] = Spread(sources, before.entropy + entropy_gain, None, covariances)
