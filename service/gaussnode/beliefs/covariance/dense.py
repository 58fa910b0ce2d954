"""Covariances that are held as full matrices or Cholesky factors. Each other view is computed on first use."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gaussnode.batching.items import redone, take_items
from gaussnode.beliefs.covariance.base import FAR_FROM_SINGULAR, Definite, row_norms, triangularised
from gaussnode.beliefs.lazy import once
from gaussnode.engines.arrays import all_true, joined
from gaussnode.engines.linear import take_coordinates, take_submatrices
from gaussnode.engines.protocol import Array, Engine, Norms

# Past this dimension, substitution is about as fast as a product with the inverse factor, which is slow to make.
LARGEST_INVERTED = 400
# More points than this repay inverting a factor for them.
FEW_POINTS = 64
# From this dimension, a few random vectors (probes) bound the inverse's diagonal far faster than it can be computed.
PROBING_PAYS = 200
# The chance that the mean of so many squared normal draws is under 1/PROBE_MARGIN is below 10⁻²¹.
PROBES, PROBE_MARGIN = 16, 1e3


class _Full(Definite):
    """Submatrices by way of the root, which loses no digits."""

    def select(self, indices: Array) -> Definite:
        return Spanned(self.engine, take_coordinates(self.engine, self.root(), indices))

    def without(self, missing: Array) -> Definite:
        xp, rows = self.engine.xp, missing[:, :, None]
        parts = [xp.where(rows, 0.0, self.root()), xp.where(rows, xp.eye(self.dimension), 0.0)]
        return Spanned(self.engine, joined(self.engine, parts, 2))


class Factored(_Full):
    """Known by its lower factor L."""

    def __init__(self, engine: Engine, lower: Array) -> None:
        self.engine, self._lower, (self.batch, self.dimension, _) = engine, lower, lower.shape

    @property
    def inverse(self) -> Definite:
        # A fresh view each time: a cycle would keep large factors alive until the collector ran.
        return Inverse(self)

    def root(self) -> Array:
        return self._lower

    @once
    def matrix(self) -> Array:
        return self.engine.gram(self.root(), "lower")

    def diagonal(self) -> Array:
        return self.engine.dot(self.root(), self.root())

    @once
    def half_log_det(self) -> Array:
        return self.engine.xp.sum(self.engine.xp.log(self.engine.diagonal(self.root())), axis=-1)

    @once
    def inverse_root(self) -> Array:
        """L⁻¹."""
        return self.engine.invert_lower(self.root())

    @once
    def inverse_matrix(self) -> Array:
        return self.engine.gram(self.inverse_root().mT, "upper")

    @once
    def inverse_diagonal(self) -> Array:
        return self.engine.dot(self.inverse_root().mT, self.inverse_root().mT)

    @once
    def inverse_diagonal_bound(self) -> Array:
        """For standard normal z, entry i of L⁻ᵀz has the variance A⁻¹ᵢᵢ. The draws are fixed, so answers repeat."""
        probes = self.engine.xp.asarray(np.random.default_rng(0).standard_normal((1, self.dimension, PROBES)))
        solved = self.engine.solve_lower(self.root(), probes, transposed=True)
        return PROBE_MARGIN / PROBES * self.engine.dot(solved, solved)

    def inverse_diagonal_passes(self, is_small: Callable[[Array], Array]) -> Array:
        """`is_small(inverse_diagonal())`, with no inverse if even a bound on it is small enough."""
        if self.dimension >= PROBING_PAYS and all_true(self.engine, passed := is_small(self.inverse_diagonal_bound())):
            return passed
        return is_small(self.inverse_diagonal())

    def has_inflations_below(self, limit: float) -> Array:
        """For each item (B)."""
        return self.inverse_diagonal_passes(lambda each: self.engine.xp.max(self.diagonal() * each, axis=-1) < limit)

    @once
    def inverse_cholesky(self) -> Array:
        return triangularised(self.engine, self.inverse_root().mT)

    @once
    def unexplained(self) -> Array:
        """Lᵢᵢ²/Aᵢᵢ (B, D): the share of each variance that is left once the earlier coordinates are known."""
        pivots = self.engine.diagonal(self.root())
        result: Array = pivots * pivots / self.diagonal()
        return result

    @once
    def norms(self) -> Norms:
        if self.dimension > LARGEST_INVERTED:
            return self.engine.squared_norms(self.root(), "inverse of lower")
        return self.engine.squared_norms(self.inverse_root(), "lower")

    @once
    def inverse_norms(self) -> Norms:
        return self.engine.squared_norms(self.root().mT, "upper")

    def whitened_norms(self, points: int) -> Norms | None:
        return self.norms() if points > min(self.dimension, FEW_POINTS) else None

    def is_worth_inverting(self, columns: Array) -> bool:
        """A product with the inverse factor is faster than substitution, once enough columns share it."""
        return bool(columns.shape[-1] * (columns.shape[0] if self.batch == 1 else 1) > min(self.dimension, FEW_POINTS))

    def whiten_columns(self, columns: Array) -> Array:
        if self.is_worth_inverting(columns):
            return self.engine.matmul(self.inverse_root(), columns, "lower")
        return self.engine.solve_lower(self.root(), columns)

    def colour_columns(self, columns: Array) -> Array:
        return self.engine.matmul(self.root(), columns, "lower")

    @once
    def is_far_from_singular(self) -> Array:
        # The determinant of the correlations needs no inverse, and no variance inflation is over its reciprocal.
        proved = self.engine.xp.prod(self.unexplained(), axis=-1) > 1 / FAR_FROM_SINGULAR
        return proved if all_true(self.engine, proved) else proved | self.has_inflations_below(FAR_FROM_SINGULAR)

    def take(self, items: Array) -> "Factored":
        return Factored(self.engine, take_items(self.engine, self.root(), items))


class Dense(Factored):
    """Known by its entries, which are exact. Where they are not positive definite, the factor has NaN."""

    def __init__(self, engine: Engine, entries: Array, lower: Array | None = None) -> None:
        self.engine, self.entries, self.lower, (self.batch, self.dimension, _) = engine, entries, lower, entries.shape
        self.batch = self.batch if lower is None else lower.shape[0]

    @once
    def root(self) -> Array:
        return self.engine.cholesky(self.entries) if self.lower is None else self.lower

    def matrix(self) -> Array:
        return self.entries

    def diagonal(self) -> Array:
        return self.engine.diagonal(self.entries)

    def take(self, items: Array) -> "Dense":
        return Dense(self.engine, *take_items(self.engine, (self.entries, self.root()), items))

    def select(self, indices: Array) -> Definite:
        part = Dense(self.engine, take_submatrices(self.engine, self.entries, indices))
        if all_true(self.engine, far := part.is_far_from_singular()):
            return part
        # In another order, a matrix that is nearly singular may not factorise.
        (lower,) = redone(self.engine, ~far, (part.root(),), lambda whole: (_Full.select(whole, indices).root(),), self)
        return Dense(self.engine, part.entries, lower)

    def without(self, missing: Array) -> Definite:
        xp, size = self.engine.xp, self.dimension
        # By arithmetic, which is three times as fast as `where` on a mask with no pattern.
        kept = xp.astype(~missing, xp.float64)
        matrix = self.entries * kept[:, :, None]
        matrix *= kept[:, None, :]
        cells = xp.reshape(matrix, (matrix.shape[0], size * size))
        cells[:, :: size + 1] += 1 - kept
        return Dense(self.engine, xp.reshape(cells, matrix.shape))


class Accepted(Dense):
    """Entries that are known to pass the checks on an input, and so can be written out as they are."""


class Semidefinite(NamedTuple):
    """Covariances root·rootᵀ that may have no inverse. What needs one in `dense` holds only for the items that do."""

    dense: Dense
    root: Array
    rounding: Array
    """(B): see `semidefinite.py`."""

    def scales(self) -> Array:
        return row_norms(self.dense.engine, self.root)


class Spanned(Factored):
    """span·spanᵀ + `noise`, for a `span` (B, D, M) of any rank. It may be singular: see `checks.full_rank`."""

    def __init__(self, engine: Engine, span: Array, noise: Semidefinite | None = None) -> None:
        self.engine, self.span, self.noise, (self.batch, self.dimension, _) = engine, span, noise, span.shape
        self.batch = noise.dense.batch if noise and self.batch == 1 else self.batch

    @once
    def root(self) -> Array:
        span = joined(self.engine, [self.span, self.noise.root], 2) if self.noise else self.span
        return triangularised(self.engine, span)

    @once
    def matrix(self) -> Array:
        return self.engine.gram(self.span) + self.noise.dense.entries if self.noise else self.engine.gram(self.span)

    def diagonal(self) -> Array:
        return self.engine.diagonal(self.matrix())

    def is_far_from_singular(self) -> Array:
        # The inverse is no larger than the noise's, which bounds the inflations with no need to factorise.
        engine, variances = self.engine, self.diagonal()
        if self.noise and all_true(
            engine, self.noise.dense.inverse_diagonal_passes(lambda each: variances * each < FAR_FROM_SINGULAR)
        ):
            return engine.xp.ones(1, dtype=engine.xp.bool)
        return Dense(engine, self.matrix()).is_far_from_singular()


class Inverse(_Full):
    """The inverse of a factored matrix."""

    root_triangle = "upper"

    def __init__(self, of: Factored) -> None:
        self.of, self.engine, self.batch, self.dimension = of, of.engine, of.batch, of.dimension

    @property
    def inverse(self) -> Definite:
        return self.of

    def root(self) -> Array:
        return self.of.inverse_root().mT

    def matrix(self) -> Array:
        return self.of.inverse_matrix()

    def cholesky(self) -> Array:
        return self.of.inverse_cholesky()

    def diagonal(self) -> Array:
        return self.of.inverse_diagonal()

    def half_log_det(self) -> Array:
        return -self.of.half_log_det()

    def whiten_columns(self, columns: Array) -> Array:
        return self.engine.matmul(self.of.root().mT, columns, "upper")

    def colour_columns(self, columns: Array) -> Array:
        if self.of.is_worth_inverting(columns):
            return self.engine.matmul(self.root(), columns, "upper")
        return self.engine.solve_lower(self.of.root(), columns, transposed=True)

    def whitened_norms(self, points: int) -> Norms | None:
        return self.of.inverse_norms()

    def take(self, items: Array) -> Definite:
        return Inverse(self.of.take(items))
