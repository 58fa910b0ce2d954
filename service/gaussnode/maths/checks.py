"""Checks on matrices, going in and coming out. None depends on the units of a coordinate."""

import math

from gaussnode.errors import Code, Place, Refusal
from gaussnode.maths.arrays import (
    EPSILON,
    any_true,
    diagonal_matrix,
    first_true,
    offenders_among,
    outer,
    refuse_items,
    symmetrised,
)
from gaussnode.maths.definite import Definite, Factored
from gaussnode.maths.engine import Array, Engine

ROUNDING_ASYMMETRY = 1e-6
# Where a result that its form cannot hold is reported.
FORM = Place("/form")
# A result keeps clear of the limit on inputs, so that it passes on a replica that rounds otherwise.
RESULT_MARGIN = 2.0

NOT_DEFINITE = (
    "The matrix is not positive definite: coordinate {coordinate} has no spread left once the earlier ones "
    "are known. Check the signs and correlations, drop a redundant coordinate, or send a Cholesky factor "
    "if the matrix is only very ill-conditioned."
)


def pivot_tolerance(dimension: int) -> float:
    return 8 * dimension * EPSILON


def symmetric(engine: Engine, matrices: Array, place: Place) -> Array:
    """The matrices with their rounding asymmetry averaged out."""
    xp = engine.xp
    if engine.is_symmetric(matrices):
        return matrices
    scales = xp.sqrt(xp.abs(engine.diagonal(matrices)))
    lopsided = xp.abs(matrices - matrices.mT) > outer(ROUNDING_ASYMMETRY * scales, scales)
    _refuse_entries(
        engine,
        lopsided,
        place,
        "not_symmetric",
        "Entries [{row}][{column}] and [{column}][{row}] differ by more than rounding. Send the whole "
        "symmetric matrix, or name a triangular factor as a Cholesky form.",
    )
    return symmetrised(matrices)


def weak_pivots(engine: Engine, lower: Array, diagonal: Array, margin: float = 1.0) -> Array:
    """Which coordinates (B, D) fail the test Lᵢᵢ² > 8·D·2⁻⁵²·aᵢᵢ."""
    pivots = engine.diagonal(lower)
    return ~(pivots * pivots > (margin * pivot_tolerance(lower.shape[-1])) * diagonal)


def weakest_pivots(definite: Definite) -> Array:
    """Marks (B, D), in each item, the coordinate that the earlier ones come nearest to determining."""
    engine, xp = definite.engine, definite.engine.xp
    unexplained = engine.diagonal(definite.cholesky()) ** 2 / definite.diagonal()
    least = xp.min(xp.where(unexplained > 0, unexplained, 0.0), axis=-1, keepdims=True)
    marks: Array = ~(unexplained > xp.maximum(least, 1e3 * EPSILON))
    return marks


def factorised(
    engine: Engine,
    matrices: Array,
    place: Place,
    code: Code = "not_positive_definite",
    reason: str = NOT_DEFINITE,
    margin: float = 1.0,
) -> Factored:
    """Factorise symmetric matrices, and refuse those that are not positive definite."""
    factored = Factored(engine, engine.cholesky(matrices), matrix=matrices, checked=True)
    if factored.least_determinant > 2 * margin * pivot_tolerance(factored.dimension):
        return factored
    weak = weak_pivots(engine, factored.lower, engine.diagonal(matrices), margin)
    if any_true(engine, weak):
        refuse_overflow(engine, matrices, place)
        refuse_items(engine, weak, place, code, reason)
    return factored


def read_definite(engine: Engine, matrices: Array, place: Place) -> Factored:
    try:
        matrices = symmetric(engine, matrices, place)
    except Refusal as lopsided:
        # An earlier item may have the other fault, and the first offender must come first.
        offenders = {each.item: each for each in lopsided.offenders}
        try:
            factorised(engine, symmetrised(matrices), place)
        except Refusal as indefinite:
            offenders = {each.item: each for each in indefinite.offenders} | offenders
        raise Refusal(sorted(offenders.values(), key=lambda each: each.item or 0)) from None
    return factorised(engine, matrices, place)


def read_cholesky(engine: Engine, lower: Array, place: Place) -> Factored:
    xp = engine.xp
    above = xp.triu(xp.ones(lower.shape[1:], dtype=xp.bool), k=1)
    _refuse_entries(
        engine,
        (lower != 0) & above,
        place,
        "not_triangular",
        "Entry [{row}][{column}] is above the diagonal and not 0. Send the lower factor L, with L Lᵀ the "
        "matrix: transpose an upper factor.",
    )
    pivots = engine.diagonal(lower)
    if any_true(engine, pivots <= 0):
        reason = "The factor is singular: its diagonal is 0 at coordinate {coordinate}. Drop that coordinate."
        refuse_items(engine, pivots == 0, place, "not_positive_definite", reason)
        # QR gives factors with either sign in a column, and L Lᵀ is the same.
        lower = lower * xp.sign(pivots)[:, None, :]
    return Factored(engine, lower)


def read_semidefinite(engine: Engine, matrices: Array, place: Place) -> Factored:
    """Symmetric matrices that may be singular. They are `checked` only if none is."""
    xp = engine.xp
    lower, diagonal = engine.cholesky(matrices), engine.diagonal(matrices)
    if not any_true(engine, weak_pivots(engine, lower, diagonal)):
        return Factored(engine, lower, matrix=matrices, checked=True)
    scales = xp.sqrt(xp.abs(diagonal))
    units = xp.where(scales > 0, scales, 1.0)
    correlations = xp.clip(matrices / units[:, :, None] / units[:, None, :], -2.0, 2.0)
    values, vectors = engine.eigh(correlations)
    noise = pivot_tolerance(matrices.shape[-1]) * values[:, -1:]
    covaries_with_nothing = xp.any((scales[:, :, None] == 0) & (matrices != 0), axis=-1)
    reason = "The matrix has a direction of negative variance. It may be singular, but not indefinite."
    refuse_items(engine, (values < -noise) | covaries_with_nothing, place, "not_positive_definite", reason)
    sizes = xp.sqrt(xp.where(values > noise, values, 0.0))
    return Factored(engine, span=scales[:, :, None] * vectors * sizes[:, None, :])


def definite_within(engine: Engine, matrices: Array, slack: Array) -> Array:
    """Which items (B) would be positive definite with `slack` (B, D) more on the diagonal."""
    lower = engine.cholesky(matrices + diagonal_matrix(engine, slack))
    holds: Array = engine.xp.all(engine.diagonal(lower) > 0, axis=-1)
    return holds


def holdable_matrix(definite: Definite, name: str, place: Place = FORM) -> Array:
    """The matrix of a result, if it would be valid input with its coordinates in any order."""
    engine, matrix = definite.engine, definite.matrix()
    if definite.checked:
        return matrix
    if isinstance(definite, Factored) and not definite.triangle:
        definite = Factored(engine, engine.cholesky(matrix), matrix=matrix)
    if definite.is_far_from_singular():
        return matrix
    # An inflation is aᵢᵢ/Lᵢᵢ² with coordinate i last. One order alone can hide a singular matrix in rounding.
    nearness = (RESULT_MARGIN * pivot_tolerance(definite.dimension)) * definite.inflation()
    diagonal = engine.diagonal(matrix)
    if any_true(engine, ~((nearness < 1 / definite.dimension) & (diagonal > 0) & (diagonal < math.inf))):
        reason = (
            f"The {name} is singular to rounding at coordinate {{coordinate}}. Ask for a Cholesky form, or "
            "drop a coordinate that the others determine."
        )
        rounded = factorised(engine, matrix, place, "ill_conditioned", reason, RESULT_MARGIN)
        # An infinite inflation beside a sound factor is the inverse overflowing, at the very edge of the range.
        refuse_items(
            engine, (nearness >= 1) & engine.xp.isfinite(rounded.inflation()), place, "ill_conditioned", reason
        )
    return matrix


def require_full_rank(computed: Factored, place: Place) -> None:
    """Refuse a factor whose rounding is over a thousandth of some coordinate's sd given the others."""
    engine = computed.engine
    if computed.is_far_from_singular():
        return
    lost = ~(computed.inflation() < (1e-3 / EPSILON) ** 2)
    if any_true(engine, lost):
        refuse_overflow(engine, computed.diagonal(), place)
        reason = (
            "The result is singular to rounding at coordinate {coordinate}, even as a Cholesky factor. Drop a "
            "coordinate that the others determine, add noise to it, or use a less vague prior."
        )
        refuse_items(engine, ~(engine.diagonal(computed.lower) > 0), place, "ill_conditioned", reason)
        refuse_items(engine, lost, place, "ill_conditioned", reason)


def refuse_overflow(engine: Engine, values: Array, place: Place) -> None:
    reason = "The result is beyond the range of a double. Rescale the inputs."
    refuse_items(engine, ~engine.xp.isfinite(values), place, "out_of_range", reason)


def _refuse_entries(engine: Engine, wrong: Array, place: Place, code: Code, reason: str) -> None:
    if not any_true(engine, wrong):
        return

    def explain(item: int) -> tuple[Code, str]:
        row, column = divmod(first_true(engine, wrong[item, ...]), wrong.shape[-1])
        return code, reason.format(row=row, column=column)

    raise Refusal(offenders_among(engine, wrong, place, explain))
