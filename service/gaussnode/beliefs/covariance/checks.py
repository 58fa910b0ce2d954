"""Checks on matrices, going in and coming out. None depends on the units of a coordinate."""

import math

from gaussnode.batching.status import OK, Status, failing, only_among, overflowing
from gaussnode.beliefs.covariance.base import Definite
from gaussnode.beliefs.covariance.dense import Accepted, Factored
from gaussnode.engines.arrays import EPSILON, all_true
from gaussnode.engines.linear import diagonal_matrix, outer, symmetrised
from gaussnode.engines.protocol import Array, Engine
from gaussnode.errors import Code

ROUNDING_ASYMMETRY = 1e-6
# A result keeps clear of the limit on inputs, so that it passes on a replica that rounds otherwise.
RESULT_MARGIN = 2.0
# The most, in sds, by which rounding may move a mean or an sd.
TOLERABLE_SHIFT = 1e-3
# Rounding in a singular matrix leaves some pivot with less than this share of its variance, in any order.
CLEAR_PIVOT = 1e-7

NOT_DEFINITE = (
    "The matrix is not positive definite: coordinate {coordinate} has no spread left once the earlier ones "
    "are known. Check the signs and correlations, drop a redundant coordinate, or send a Cholesky factor "
    "if the matrix is only very ill-conditioned."
)


def pivot_tolerance(dimension: int) -> float:
    """The share of a variance that rounding alone could leave in a Cholesky pivot."""
    return 8 * dimension * EPSILON


def weak_pivots(factored: Factored, margin: float = 1.0) -> Array:
    """Marks (B, D) the coordinates that the earlier ones determine, to within rounding."""
    return ~(factored.unexplained() > margin * pivot_tolerance(factored.dimension))


def weak_if_last(factored: Factored) -> Array:
    """Marks (B, D) the coordinates that all the others determine. One order alone can hide that in rounding."""
    engine, clear = factored.engine, factored.unexplained() > CLEAR_PIVOT
    if all_true(engine, clear):
        return ~clear
    # On the correlations, since the inverse itself may overflow.
    correlations = Factored(engine, factored.root() / engine.xp.sqrt(factored.diagonal())[..., None])
    weak = pivot_tolerance(factored.dimension) * correlations.inflation() > 1
    return weak & ~engine.xp.all(clear, axis=-1, keepdims=True)


def weakest_pivots(factored: Factored) -> Array:
    """Marks (B, D), in each item, the coordinate that the earlier ones come nearest to determining."""
    xp, unexplained = factored.engine.xp, factored.unexplained()
    least = xp.min(xp.where(unexplained > 0, unexplained, 0.0), axis=-1, keepdims=True)
    return ~(unexplained > xp.maximum(least, 1e3 * EPSILON))


def symmetric(engine: Engine, matrices: Array) -> tuple[Array, Status]:
    """The matrices with their rounding asymmetry averaged out."""
    xp = engine.xp
    if engine.is_symmetric(matrices):
        return matrices, OK
    scales = xp.sqrt(xp.abs(engine.diagonal(matrices)))
    reason = (
        "Entries [{row}][{column}] and [{column}][{row}] differ by more than rounding. Send the whole "
        "symmetric matrix, or name a triangular factor as a Cholesky form."
    )
    lopsided = xp.abs(matrices - matrices.mT) > outer(ROUNDING_ASYMMETRY * scales, scales)
    return symmetrised(matrices), failing(engine, lopsided, "not_symmetric", reason)


def factorised(
    engine: Engine,
    matrices: Array,
    code: Code = "not_positive_definite",
    reason: str = NOT_DEFINITE,
    margin: float = 1.0,
) -> tuple[Accepted, Status]:
    """Symmetric matrices that should be positive definite."""
    accepted = Accepted(engine, matrices)
    weak = failing(engine, weak_pivots(accepted, margin), code, reason)
    return accepted, overflowing(engine, matrices) + weak if weak else OK


def definite(engine: Engine, matrices: Array, any_order: bool = False) -> tuple[Accepted, Status]:
    """With `any_order`, an item also fails if it would with its coordinates in another order."""
    matrices, lopsided = symmetric(engine, matrices)
    accepted = Accepted(engine, matrices)
    if all_true(engine, accepted.unexplained() > CLEAR_PIVOT):
        return accepted, lopsided
    weak = failing(engine, weak_pivots(accepted), "not_positive_definite", NOT_DEFINITE)
    weak += failing(engine, weak_if_last(accepted), "not_positive_definite", NOT_DEFINITE) if any_order else OK
    return accepted, lopsided + (overflowing(engine, matrices) + weak if weak else OK)


def triangular(engine: Engine, lower: Array) -> Status:
    reason = (
        "Entry [{row}][{column}] is above the diagonal and not 0. Send the lower factor L, with L Lᵀ the "
        "matrix: transpose an upper factor."
    )
    above = engine.xp.triu(engine.xp.ones(lower.shape[1:], dtype=engine.xp.bool), k=1)
    return failing(engine, (lower != 0) & above, "not_triangular", reason)


def cholesky_factor(engine: Engine, lower: Array) -> tuple[Factored, Status]:
    pivots, status = engine.diagonal(lower), triangular(engine, lower)
    if not all_true(engine, pivots > 0):
        reason = "The factor is singular: its diagonal is 0 at coordinate {coordinate}. Drop that coordinate."
        status += failing(engine, pivots == 0, "not_positive_definite", reason)
        # QR gives factors with either sign in a column, and L Lᵀ is the same.
        lower = lower * engine.xp.sign(pivots)[:, None, :]
    return Factored(engine, lower), status


def definite_within(engine: Engine, matrices: Array, slack: Array) -> Array:
    """Which items (B) would be positive definite with `slack` (B, D) more on the diagonal."""
    lower = engine.cholesky(matrices + diagonal_matrix(engine, slack))
    return engine.xp.all(engine.diagonal(lower) > 0, axis=-1)


def writable_matrix(result: Definite, name: str) -> tuple[Array, Status]:
    """The entries of a result. An item fails unless they would be valid input, with the coordinates in any order."""
    engine, matrix = result.engine, result.matrix()
    if isinstance(result, Accepted) or all_true(engine, result.is_far_from_singular()):
        return matrix, OK
    # An inflation is Aᵢᵢ/Lᵢᵢ² with coordinate i last. One order alone can hide a singular matrix in rounding.
    nearness = (RESULT_MARGIN * pivot_tolerance(result.dimension)) * result.inflation()
    diagonal = engine.diagonal(matrix)
    near = ~engine.xp.all((nearness < 1 / result.dimension) & (diagonal > 0) & (diagonal < math.inf), axis=-1)
    if all_true(engine, ~near):
        return matrix, OK
    reason = (
        f"The {name} is singular to rounding at coordinate {{coordinate}}. Ask for a Cholesky form, or "
        "drop a coordinate that the others determine."
    )
    rounded, status = factorised(engine, matrix, "ill_conditioned", reason, RESULT_MARGIN)
    # An infinite inflation beside a sound factor is the inverse overflowing, at the very edge of the range.
    status += failing(engine, ~(nearness < 1) & engine.xp.isfinite(rounded.inflation()), "ill_conditioned", reason)
    return matrix, only_among(engine, status, near)


def full_rank(computed: Factored) -> Status:
    """An item fails if the rounding of its factor is over a thousandth of some coordinate's sd given the others."""
    engine = computed.engine
    if all_true(engine, computed.is_far_from_singular()):
        return OK
    reason = (
        "The result is singular to rounding at coordinate {coordinate}, even as a Cholesky factor. Drop a "
        "coordinate that the others determine, add noise to it, or use a less vague prior."
    )
    lost = failing(engine, ~(computed.inflation() < (TOLERABLE_SHIFT / EPSILON) ** 2), "ill_conditioned", reason)
    no_pivot = failing(engine, ~(engine.diagonal(computed.root()) > 0), "ill_conditioned", reason)
    return overflowing(engine, computed.diagonal()) + no_pivot + lost if lost else OK
