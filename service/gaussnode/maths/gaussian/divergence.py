"""KL(p‖q) = (tr(Λ_q Σ_p) − D − ln|Λ_q Σ_p| + dᵀΛ_q d)/2, without the cancellation in that form."""

from gaussnode.maths import elementwise
from gaussnode.maths.arrays import any_true
from gaussnode.maths.definite import Definite, Diagonal, Inverse
from gaussnode.maths.engine import Array, Engine, Results
from gaussnode.maths.gaussian.forms import Gaussian, GivenGaussian
from gaussnode.maths.rows import map_rows, read_whole

# Below this, rounding in the two factors shows, and three terms of the series are exact enough.
NEARLY_EQUAL = 1e-8
# The expanded form stands where it is this many times the size of its terms' rounding.
EXPANDED_FORM_HOLDS = 1e-4


def ratio_excess(engine: Engine, numerator: Array, denominator: Array) -> Array:
    return engine.fuse(elementwise.ratio_excess)(numerator, denominator)


def spread_divergence(engine: Engine, p: Definite, q: Definite) -> Array:
    """tr(q⁻¹p) − D − ln|q⁻¹p|, as a sum of terms that are never negative."""
    xp = engine.xp
    if isinstance(p, Diagonal) and isinstance(q, Diagonal):
        total: Array = xp.sum(ratio_excess(engine, p.entries, q.entries), axis=-1)
        return total
    if isinstance(p, Inverse) and isinstance(q, Inverse):
        return spread_divergence(engine, q.inverse, p.inverse)
    lower_p, lower_q = p.cholesky(), q.cholesky()
    # With M = L_q⁻¹L_p triangular, this is Σ_{i>j} Mᵢⱼ² + Σᵢ (Mᵢᵢ² − 1 − ln Mᵢᵢ²).
    change = engine.solve_lower(lower_q, lower_p - lower_q)
    rows = engine.dot(change, change)
    pivots_p, pivots_q = engine.diagonal(lower_p), engine.diagonal(lower_q)
    total = xp.sum(rows + 2 * ratio_excess(engine, pivots_p, pivots_q), axis=-1)
    total = xp.where(xp.isnan(total), xp.inf, total)
    close = total < NEARLY_EQUAL
    if _is_exact(p) and _is_exact(q) and any_true(engine, close):
        total = xp.where(close, _series(engine, p, q), total)
    result: Array = total
    return result


def _is_exact(definite: Definite) -> bool:
    return definite.checked or isinstance(definite, Diagonal)


def _series(engine: Engine, p: Definite, q: Definite) -> Array:
    """tr(E²/2 − E³/3 + E⁴/4) with E = L_q⁻¹(p − q)L_q⁻ᵀ. The difference of close doubles is exact."""
    error = q.whiten_columns(q.whiten_columns(p.matrix() - q.matrix()).mT)
    square = engine.matmul(error, error)
    terms = error * (error / 2 - square / 3) + square * square / 4
    total: Array = engine.xp.sum(terms, axis=(1, 2))
    return total


def divergence(engine: Engine, p: Gaussian, q: Gaussian) -> Array:
    shift = q.covariance.distance_squared(p.mean - q.mean)
    result: Array = 0.5 * (spread_divergence(engine, p.covariance, q.covariance) + shift)
    return result


def kl(engine: Engine, p: GivenGaussian, q: GivenGaussian, all_pairs: bool) -> Results:
    dimension = p.vector.shape[-1]
    diagonal = p.form == q.form == "variance"
    if not all_pairs:
        width = dimension if diagonal or (p.shared and q.shared) else dimension**2
        return map_rows(engine, lambda *pair: {"kl": divergence(engine, *pair)}, [p, q], width)
    others = read_whole(engine, q)

    def of_rows(rows: Gaussian) -> Results:
        shift = others.covariance.distance_squared(rows.mean[:, None, :] - others.mean)
        return {"kl": 0.5 * (_all_spread_divergences(engine, rows.covariance, others.covariance) + shift)}

    return map_rows(engine, of_rows, [p], max(others.batch * dimension, p.width))


def all_traces(engine: Engine, rows: Definite, columns: Definite) -> tuple[Array, Array]:
    """tr(AₙBₖ) for all pairs (N, K) as one matrix product, and a bound on the size of its terms."""
    xp, dimension = engine.xp, rows.dimension
    bound = xp.matmul(rows.diagonal(), columns.diagonal().mT)
    if isinstance(rows, Diagonal) or isinstance(columns, Diagonal):
        return bound, bound
    left, right = (xp.reshape(side.matrix(), (side.batch, dimension**2)) for side in (rows, columns))
    return xp.matmul(left, right.mT), bound


def _all_spread_divergences(engine: Engine, p: Definite, q: Definite) -> Array:
    xp = engine.xp
    traces, bound = all_traces(engine, p, q.inverse)
    log_p, log_q = 2 * p.half_log_det()[:, None], 2 * q.half_log_det()
    totals: Array = traces - (log_p + p.dimension) + log_q
    doubtful = ~(totals > EXPANDED_FORM_HOLDS * (bound + xp.abs(log_p) + xp.abs(log_q)))
    if any_true(engine, doubtful):

        def exactly(rows: Array, columns: Array) -> Results:
            return {"total": spread_divergence(engine, p.take(rows), q.take(columns))}

        width = p.dimension if isinstance(p, Diagonal) and isinstance(q, Diagonal) else p.dimension**2
        totals[doubtful] = map_rows(engine, exactly, xp.nonzero(doubtful), width)["total"]
    return totals
