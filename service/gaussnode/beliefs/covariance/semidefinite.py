"""Covariances that may be singular. Each is held with a root S (B, D, K) of any rank, where SSᵀ is the covariance.

Rank is decided with each row of the root in units of its own sd, and against the *rounding* of what was sent: the sd,
in those units, that rounding alone could give to a direction that has none.
"""

from typing import NamedTuple

from gaussnode.batching.items import redone
from gaussnode.batching.status import Status, failing
from gaussnode.beliefs.covariance import checks
from gaussnode.beliefs.covariance.base import row_norms, triangularised
from gaussnode.beliefs.covariance.dense import Dense, Semidefinite
from gaussnode.engines.arrays import EPSILON, all_true, joined, nonzero_or_one
from gaussnode.engines.linear import diagonal_matrix, matvec, take_coordinates, take_submatrices
from gaussnode.engines.protocol import Array, Engine

# For each coordinate, how far below 0 an eigenvalue of the correlations may be. Single precision stays within it.
EIGENVALUE_ROUNDING = 1e-6
# The share of a row that arithmetic on a root may leave behind. `checks.full_rank` trusts nothing thinner.
ROOT_ROUNDING = EPSILON / checks.TOLERABLE_SHIFT
# The inputs determine a spread that is this many times their rounding.
DETERMINED = 1 / checks.TOLERABLE_SHIFT
# The rows that `cholesky` takes out of all the others at once.
PANEL = 64


def entries_rounding(dimension: int) -> float:
    """The rounding of a matrix of doubles. A factor has none, since it holds sds and not their squares."""
    return float((checks.RESULT_MARGIN * checks.pivot_tolerance(dimension)) ** 0.5)


def from_entries(engine: Engine, matrices: Array, cancelled: Array | None = None) -> tuple[Semidefinite, Status]:
    """An item near to singular gets its root from the eigenvectors of its correlations.

    `cancelled` (B) is the error that a subtraction left in the correlations, if the entries came from one.
    """
    xp, (matrices, lopsided), size = engine.xp, checks.symmetric(engine, matrices), matrices.shape[-1]
    rounding = xp.sqrt(entries_rounding(size) ** 2 + (xp.zeros(1) if cancelled is None else cancelled))
    dense = Dense(engine, matrices)
    if all_true(engine, clear := dense.unexplained() > checks.CLEAR_PIVOT) and cancelled is None:
        return Semidefinite(dense, dense.root(), rounding), lopsided

    def by_eigenvectors(entries: Array, least: Array) -> tuple[Array, Array, Array, Array]:
        scales = xp.sqrt(xp.abs(engine.diagonal(entries)))
        units = nonzero_or_one(engine, scales)
        values, vectors = engine.eigh(xp.clip(entries / units[:, :, None] / units[:, None, :], -2.0, 2.0))
        root = scales[:, :, None] * vectors * xp.sqrt(xp.where(values > least[:, None] ** 2, values, 0.0))[:, None, :]
        # A negative eigenvalue shows how coarsely the entries were rounded, and is taken out of them.
        shown = xp.sqrt(xp.maximum(-values[:, 0], 0.0))
        if not all_true(engine, sound := shown <= least):
            entries = xp.where(sound[:, None, None], entries, engine.gram(root))
        return entries, root, xp.maximum(least, shown), values[:, 0] < -EIGENVALUE_ROUNDING * size

    plain = (matrices, dense.root(), rounding, xp.zeros(1, dtype=xp.bool))
    entries, root, rounding, negative = redone(
        engine, ~xp.all(clear, axis=-1) | (cancelled is not None), plain, by_eigenvectors, matrices, rounding
    )
    constant_yet_covarying = xp.any((engine.diagonal(matrices) == 0)[:, :, None] & (matrices != 0), axis=(1, 2))
    reason = (
        "The matrix has a direction of negative variance, beyond rounding. It may be singular, but not indefinite: "
        "check the signs and correlations."
    )
    status = failing(engine, negative | constant_yet_covarying, "not_positive_definite", reason)
    return Semidefinite(Dense(engine, entries), without_empty_columns(engine, root), rounding), lopsided + status


def from_root(engine: Engine, root: Array, rounding: Array | None = None, entries: Array | None = None) -> Semidefinite:
    xp, entries = engine.xp, engine.gram(root) if entries is None else entries
    return Semidefinite(Dense(engine, entries), root, xp.zeros(1) if rounding is None else rounding)


def from_variances(engine: Engine, variances: Array) -> Semidefinite:
    root = diagonal_matrix(engine, engine.xp.sqrt(variances))
    return Semidefinite(Dense(engine, diagonal_matrix(engine, variances), root), root, engine.xp.zeros(1))


def from_factor(engine: Engine, factor: Array, variances: Array | None) -> Semidefinite:
    """WWᵀ + diag(`variances`)."""
    entries = engine.gram(factor)
    if variances is not None:
        own = from_variances(engine, variances)
        entries, factor = entries + own.dense.entries, joined(engine, [factor, own.root], 2)
    root = without_empty_columns(engine, factor)
    return from_root(engine, triangularised(engine, root) if root.shape[2] > root.shape[1] else root, None, entries)


def without_empty_columns(engine: Engine, root: Array) -> Array:
    """Less the columns that are 0 in every item, so that the work goes by the rank. One is always left."""
    xp = engine.xp
    used = xp.nonzero(xp.any(root != 0, axis=(0, 1)))[0]
    return root if used.shape[0] == root.shape[2] else xp.take(root, used, axis=2) if used.shape[0] else root[:, :, :1]


def select(covariance: Semidefinite, indices: Array) -> Semidefinite:
    engine, (dense, root, rounding) = covariance.dense.engine, covariance
    entries = take_submatrices(engine, dense.entries, indices)
    return from_root(engine, take_coordinates(engine, root, indices), rounding, entries)


class Directions(NamedTuple):
    """The singular value decomposition of a root whose rows were divided by their `sizes` (B, M).

    `left` is (B, M, k), `values` (B, k) falls, and `right` is (B, K, K). A row of size 0 is 0 in `left`.
    """

    sizes: Array
    left: Array
    values: Array
    right: Array

    def spread_of(self, engine: Engine, other: Array) -> Array:
        """The sd (B, k) that an `other` root (B, M, …) gives to each direction, in the units of `values`."""
        return row_norms(engine, engine.matmul(self.left.mT, other / nonzero_or_one(engine, self.sizes)[:, :, None]))

    def keeping(self, engine: Engine, kept: Array) -> "Directions":
        """With zeros in `left` and `values` for the directions that are not `kept` (B, k)."""
        xp = engine.xp
        return self._replace(left=xp.where(kept[:, None, :], self.left, 0.0), values=xp.where(kept, self.values, 0.0))

    def root(self) -> Array:
        """In the original units, with a column for each direction."""
        result: Array = self.sizes[:, :, None] * self.left * self.values[:, None, :]
        return result

    def inverse_left(self, engine: Engine) -> Array:
        """(B, k, M): from a deviation within the span of the root, to its distance in sds along each direction."""
        sizes, values = nonzero_or_one(engine, self.sizes), nonzero_or_one(engine, self.values)
        result: Array = self.left.mT / values[:, :, None] / sizes[:, None, :]
        return result


def directions(engine: Engine, root: Array, sizes: Array | None = None) -> Directions:
    """By default, the size of a row is its own norm."""
    xp, sizes = engine.xp, row_norms(engine, root) if sizes is None else sizes
    scaled = root / nonzero_or_one(engine, sizes)[:, :, None]
    # An overflow would stop the decomposition. It is still in `sizes`, and so is found in the results.
    left, values, right = engine.svd(xp.where(xp.isfinite(scaled), scaled, 0.0))
    return Directions(sizes, xp.where(sizes[:, :, None] > 0, left, 0.0), values, right)


def half_log_pseudo_det(engine: Engine, columns: Array, used: Array) -> Array:
    """Half the log of the product of the nonzero eigenvalues of CCᵀ, where the columns not `used` (B, k) are 0."""
    xp = engine.xp
    pivots = engine.diagonal(triangularised(engine, columns.mT))
    return xp.sum(xp.log(xp.where(used, pivots, 1.0)), axis=-1)


def cholesky(engine: Engine, root: Array) -> Array:
    """Lower L with LLᵀ = root·rootᵀ, and a column of zeros for each coordinate that the earlier ones determine.

    This is block Gram-Schmidt on the rows. `engine.triangularise` would fill such a column from rounding.
    """
    xp, (count, size, width), sizes = engine.xp, root.shape, row_norms(engine, root)
    rest, lower = root / nonzero_or_one(engine, sizes)[:, :, None], xp.zeros((count, size, size))
    for start in range(0, size, PANEL):
        basis = xp.zeros((count, rows := min(PANEL, size - start), width))
        for index in range(rows):
            row = rest[:, index, :]
            for _ in range(2 * bool(index)):  # The second pass takes out the rounding of the first.
                row = row - matvec(engine, basis.mT, matvec(engine, basis, row))
            norm = xp.sqrt(engine.dot(row, row))[:, None]
            basis[:, index, :] = xp.where(norm > ROOT_ROUNDING, row / norm, 0.0)
        lower[:, start:, start : start + rows] = overlaps = engine.matmul(rest, basis.mT)
        if start + rows < size:
            rest = rest[:, rows:, :] - engine.matmul(overlaps[:, rows:, :], basis)
    result: Array = sizes[:, :, None] * xp.tril(lower) + 0.0
    return result
