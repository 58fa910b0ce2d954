"""KL(p‖q) = (tr(Λ_q Σ_p) − D − ln|Λ_q Σ_p| + dᵀΛ_q d)/2, without the cancellation in that form."""

from gaussnode.batching.items import redone
from gaussnode.beliefs.covariance import low_rank
from gaussnode.beliefs.covariance.base import Definite
from gaussnode.beliefs.covariance.dense import Dense, Inverse
from gaussnode.beliefs.covariance.diagonal import Diagonal
from gaussnode.beliefs.covariance.traces import traces_of_all_pairs
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.scalar import ratio_excess
from gaussnode.engines.protocol import Array

# Below this, rounding in the two factors shows, and three terms of the series are exact enough.
NEARLY_EQUAL = 1e-8
# A sum is trusted where it is at least this share of the size of its terms, and so has lost at most four digits.
LEAST_SHARE = 1e-4


def divergence(p: Gaussian, q: Gaussian) -> Array:
    spread = spread_divergence(p.covariance, q.covariance)
    result: Array = 0.5 * (spread + q.covariance.distance_squared(p.mean - q.mean))
    return result


def spread_divergence(p: Definite, q: Definite) -> Array:
    """tr(q⁻¹p) − D − ln|q⁻¹p|, as a sum of terms that are never negative."""
    engine, xp, excess = p.engine, p.engine.xp, p.engine.fuse(ratio_excess)
    if isinstance(p, Diagonal) and isinstance(q, Diagonal):
        return xp.sum(excess(p.entries, q.entries), axis=-1)
    if isinstance(p, low_rank.LowRank) and isinstance(q, low_rank.LowRank):
        return low_rank.spread_divergence(p, q)
    if isinstance(p, Inverse) and isinstance(q, Inverse):
        return spread_divergence(q.inverse, p.inverse)
    lower_p, lower_q = p.cholesky(), q.cholesky()
    # With M = L_q⁻¹L_p triangular, this is Σ_{i>j} Mᵢⱼ² + Σᵢ (Mᵢᵢ² − 1 − ln Mᵢᵢ²).
    change = engine.solve_lower(lower_q, lower_p - lower_q)
    total = xp.sum(engine.dot(change, change) + 2 * excess(engine.diagonal(lower_p), engine.diagonal(lower_q)), axis=-1)
    total = xp.where(xp.isnan(total), xp.inf, total)
    return redone(engine, (total < NEARLY_EQUAL) & _have_exact_entries(p, q), (total,), _by_series, p, q)[0]


def _have_exact_entries(*matrices: Definite) -> bool:
    return all(isinstance(each, Dense | Diagonal) for each in matrices)


def _by_series(p: Definite, q: Definite) -> tuple[Array]:
    """tr(E²/2 − E³/3 + E⁴/4), with E the relative change from q to p."""
    change = _relative_change(p, q)
    square = p.engine.matmul(change, change)
    return (p.engine.xp.sum(change * (change / 2 - square / 3) + square * square / 4, axis=(1, 2)),)


def _relative_change(p: Definite, q: Definite) -> Array:
    """R⁻¹(p − q)R⁻ᵀ for the root R of q. It subtracts what was given, since a difference of close doubles is exact."""
    if isinstance(p, Inverse) and isinstance(q, Inverse):
        return _change_of_inverse(p.of, q.of)
    if _have_exact_entries(p, q) or isinstance(q, Inverse):
        return q.whiten_columns(q.whiten_columns(p.matrix() - q.matrix()).mT)
    change = q.whiten_columns(p.cholesky() - q.cholesky())
    result: Array = change + change.mT + q.engine.gram(change)
    return result


def _change_of_inverse(p: Definite, q: Definite) -> Array:
    """(I + E)⁻¹ − I, with E the relative change from q to p."""
    change = _relative_change(p, q)
    grown = Dense(q.engine, change + q.engine.xp.eye(q.dimension))
    return -grown.inverse.colour_columns(grown.whiten_columns(change))


def spread_divergences_of_all_pairs(p: Definite, q: Definite) -> tuple[Array, Array]:
    """As (N, K), by one matrix product. Also which of them cancel too much to be trusted."""
    xp, (traces, size) = p.engine.xp, traces_of_all_pairs(p, q.inverse)
    log_p, log_q = 2 * p.half_log_det()[:, None], 2 * q.half_log_det()
    totals = traces - (log_p + p.dimension) + log_q
    return totals, ~(totals > LEAST_SHARE * (size + xp.abs(log_p) + xp.abs(log_q)))


class NearlyEqual:
    """Covariances q (K) that are all near one `reference` r, made ready to meet others that are near it too.

    By the three-point identity, div(p, q) = div(p, r) + div(r, q) + tr((q⁻¹ − r⁻¹)(p − r)). Those terms are all
    small, so they cancel only where p is far nearer to q than to r, and the last is again one matrix product.
    """

    def __init__(self, q: Definite, reference: Definite) -> None:
        self.reference, self.from_reference = reference, spread_divergence(reference, q)
        self.changes = q.engine.xp.reshape(_change_of_inverse(q, reference), (-1, q.dimension**2))

    def spread_divergences(self, p: Definite) -> tuple[Array, Array]:
        """As `spread_divergences_of_all_pairs`."""
        changes = p.engine.xp.reshape(_relative_change(p, self.reference), (-1, p.dimension**2))
        size = spread_divergence(p, self.reference)[:, None] + self.from_reference
        totals = size + changes @ self.changes.mT
        # These terms have themselves lost up to four digits.
        return totals, ~(totals >= LEAST_SHARE**0.5 * size)
