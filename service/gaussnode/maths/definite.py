"""Batches of positive definite matrices, kept as factors. Each view is computed on first use."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from threading import RLock

from gaussnode.maths.arrays import (
    all_true,
    any_true,
    as_float,
    diagonal_matrix,
    joined,
    lazy,
    lazy_once,
    take_coordinates,
    take_items,
    take_submatrices,
)
from gaussnode.maths.engine import Array, Engine

FAR_FROM_SINGULAR = 1e8
LARGEST_INVERTED = 400
# More points than this repay making a factor ready for them.
FEW_POINTS = 64


class Definite(ABC):
    """A = root rootᵀ, (B, D, D). The root of the inverse is always root⁻ᵀ."""

    engine: Engine
    batch: int
    dimension: int
    checked: bool = False
    """Whether `matrix` is what was given, and has passed the checks on an input."""
    root_triangle = "lower"

    @property
    @abstractmethod
    def inverse(self) -> "Definite": ...

    @abstractmethod
    def root(self) -> Array: ...

    @abstractmethod
    def matrix(self) -> Array: ...

    @abstractmethod
    def cholesky(self) -> Array: ...

    @abstractmethod
    def diagonal(self) -> Array: ...

    @abstractmethod
    def half_log_det(self) -> Array: ...

    @abstractmethod
    def whiten_columns(self, columns: Array) -> Array:
        """root⁻¹ columns."""

    @abstractmethod
    def colour_columns(self, columns: Array) -> Array:
        """root columns."""

    @abstractmethod
    def take(self, items: Array) -> "Definite": ...

    def whiten(self, vectors: Array) -> Array:
        return on_vectors(self.engine, self.whiten_columns, self.batch, vectors)

    def colour(self, vectors: Array) -> Array:
        return on_vectors(self.engine, self.colour_columns, self.batch, vectors)

    def solve(self, vectors: Array) -> Array:
        return self.inverse.colour(self.whiten(vectors))

    def times(self, vectors: Array) -> Array:
        return self.inverse.solve(vectors)

    def times_root(self, matrices: Array) -> Array:
        """matrices·root."""
        return self.engine.matmul(self.root().mT, matrices.mT, "upper" if self.root_triangle == "lower" else "lower").mT

    def distance_squared(self, vectors: Array) -> Array:
        """vᵀA⁻¹v, for (B, D) or all pairs (N, B, D). Past the range of a double it is infinite."""
        whitened = self.whiten(vectors)
        return self._saturated(self.engine.dot(whitened, whitened))

    def distance_between(self, points: Array, centres: Array) -> Array:
        """`distance_squared` of `points` − `centres`. Subtracting first keeps the digits far from the origin."""
        all_pairs = points.ndim == 3
        sharing = points.shape[0] * (centres.shape[0] if self.batch == 1 else 1)
        whitener = self.whitener(sharing) if all_pairs or self.batch == centres.shape[0] == 1 else None
        if whitener is None:
            return self.distance_squared(points - centres)
        squared = self.engine.squared_norms(*whitener, centres, points[:, 0, :] if all_pairs else points)
        return squared if all_pairs else squared[:, 0]

    def whitener(self, points: int) -> tuple[Array, str] | None:
        """root⁻¹ as `squared_norms` takes it, if that is the fast way to whiten so many points."""
        return None

    def _saturated(self, squared: Array) -> Array:
        # Finite inputs give NaN only by way of an overflow.
        overflowed = self.engine.xp.isnan(squared)
        return self.engine.xp.where(overflowed, math.inf, squared) if any_true(self.engine, overflowed) else squared

    def is_far_from_singular(self) -> bool:
        """Whether no inflation is over a hundred million."""
        return self.has_inflation_below(FAR_FROM_SINGULAR)

    def scales(self) -> Array:
        """The square roots of the diagonal, also where a double cannot hold the diagonal itself."""
        engine = self.engine
        roots: Array = engine.xp.sqrt(self.diagonal())
        if _is_safe_to_square(engine, roots):
            return roots
        sizes = _row_sizes(engine, self.root())
        result: Array = sizes[..., 0] * engine.xp.sqrt(engine.dot(self.root() / sizes, self.root() / sizes))
        return result

    def inflation(self) -> Array:
        """AᵢᵢA⁻¹ᵢᵢ (B, D): how many times the other coordinates narrow each one's variance."""
        return self.diagonal() * self.inverse.diagonal()

    def has_inflation_below(self, limit: float) -> bool:
        """In every item. One whose diagonal, or whose inverse's, is beyond the range of a double has not."""
        return all_true(self.engine, self.inflation() < limit)

    def conditioning(self) -> Array:
        """The largest inflation: within a factor D² of the condition number in the best units."""
        worst: Array = self.engine.xp.max(self.inflation(), axis=-1)
        return worst

    def select(self, indices: Array) -> "Definite":
        """The submatrix of these coordinates, in this order."""
        engine = self.engine
        if self.checked:
            matrix = take_submatrices(engine, self.matrix(), indices)
            plain = Factored(engine, engine.cholesky(matrix), matrix=matrix)
            # In another order, a matrix that only just passed may not factorise.
            if plain.is_far_from_singular():
                plain.checked = True
                return plain
        span = take_coordinates(engine, self.root(), indices)
        return Factored(engine, span=span, matrix=matrix if self.checked else None)

    def without(self, missing: Array) -> "Definite":
        """The identity in place of the rows and columns that are `missing` (B, D)."""
        engine, xp = self.engine, self.engine.xp
        size = self.dimension
        if self.checked:
            # By arithmetic, which is three times as fast as `where` on a mask with no pattern.
            kept = as_float(engine, ~missing)
            matrix = self.matrix() * kept[:, :, None]
            matrix *= kept[:, None, :]
            cells = xp.reshape(matrix, (matrix.shape[0], size * size))
            cells[:, :: size + 1] += 1 - kept
            return Factored(engine, engine.cholesky(xp.reshape(cells, matrix.shape)))
        identity = xp.eye(size)
        seen = xp.where(missing[:, :, None], 0.0, self.root())
        return Factored(engine, span=joined(engine, [seen, xp.where(missing[:, :, None], identity, 0.0)], 2))


def on_vectors(engine: Engine, transform: Callable[[Array], Array], batch: int, vectors: Array) -> Array:
    """Apply a batch of linear maps to vectors, so that vectors which share a map meet it as one matrix."""
    if vectors.ndim == 3:
        permute = engine.xp.permute_dims
        mapped: Array = permute(transform(permute(vectors, (1, 2, 0))), (2, 0, 1))
        return mapped
    if batch == 1:
        return transform(vectors.mT[None, ...])[0, ...].mT
    return transform(vectors[..., None])[..., 0]


def matvec(engine: Engine, matrices: Array, vectors: Array, triangle: str = "") -> Array:
    return on_vectors(engine, lambda columns: engine.matmul(matrices, columns, triangle), matrices.shape[0], vectors)


def _is_safe_to_square(engine: Engine, sizes: Array) -> bool:
    return all_true(engine, (sizes > 1e-140) & (sizes < 1e140))


def _row_sizes(engine: Engine, matrices: Array) -> Array:
    largest = engine.xp.max(engine.xp.abs(matrices), axis=-1, keepdims=True)
    sizes: Array = engine.xp.where(largest > 0, largest, 1.0)
    return sizes


def triangularised(engine: Engine, span: Array) -> Array:
    """`engine.triangularise`, also for a factor whose squares a double cannot hold."""
    lower = engine.triangularise(span)
    if _is_safe_to_square(engine, engine.diagonal(lower)):
        return lower
    sizes = _row_sizes(engine, span)
    return sizes * engine.triangularise(span / sizes)


class Factored(Definite):
    """Known by its lower factor, or by any `span` (B, D, M) with A = span spanᵀ."""

    proved_far = False

    def __init__(
        self,
        engine: Engine,
        lower: Array | None = None,
        *,
        span: Array | None = None,
        matrix: Array | None = None,
        checked: bool = False,
    ) -> None:
        self.engine, self.checked = engine, checked
        self.span: Array = span if lower is None else lower  # type: ignore[assignment]
        self.triangle = "" if lower is None else "lower"
        self.batch, self.dimension = self.span.shape[:2]
        self.given_matrix, self.lock = matrix, RLock()
        self.whiteners: dict[str, Array] = {}

    @lazy
    def lower(self) -> Array:
        return self.span if self.triangle else triangularised(self.engine, self.span)

    @lazy_once
    def inverse_lower(self) -> Array:
        return self.engine.invert_lower(self.lower)

    @lazy
    def product(self) -> Array:
        return self.engine.gram(self.span, self.triangle) if self.given_matrix is None else self.given_matrix

    @lazy_once
    def inverse_product(self) -> Array:
        return self.engine.gram(self.inverse_lower.mT, "upper")

    @lazy
    def inverse_diagonal(self) -> Array:
        return self.engine.dot(self.inverse_lower.mT, self.inverse_lower.mT, "upper")

    @lazy
    def inflations(self) -> Array:
        return self.diagonal() * self.inverse_diagonal

    @lazy_once
    def cholesky_of_inverse(self) -> Array:
        return triangularised(self.engine, self.inverse_lower.mT)

    @lazy
    def log_pivot_sum(self) -> Array:
        return self.engine.log_diagonal_sums(self.lower)

    @lazy
    def least_determinant(self) -> float:
        """Of the correlations. No pivot's share of its variance is less, and no inflation is over its reciprocal."""
        return self.engine.least_determinant(self.lower, self.product)

    @property
    def inverse(self) -> Definite:
        # A fresh view each time: a cycle would keep large factors alive until the collector ran.
        return Inverse(self)

    def root(self) -> Array:
        return self.lower

    cholesky = root

    def matrix(self) -> Array:
        return self.product

    def diagonal(self) -> Array:
        if self.given_matrix is None:
            return self.engine.dot(self.span, self.span, self.triangle)
        return self.engine.diagonal(self.given_matrix)

    def inflation(self) -> Array:
        return self.inflations

    def half_log_det(self) -> Array:
        return self.log_pivot_sum

    def whiten_columns(self, columns: Array) -> Array:
        if self.worth_inverting(columns):
            return self.engine.matmul(self.inverse_lower, columns, "lower")
        return self.engine.solve_lower(self.lower, columns)

    def colour_columns(self, columns: Array) -> Array:
        return self.engine.matmul(self.lower, columns, "lower")

    def whitener(self, points: int) -> tuple[Array, str] | None:
        if points <= min(self.dimension, FEW_POINTS):
            return None
        # A large inverse takes as long to make as to use on some hundreds of points.
        solves = self.dimension > LARGEST_INVERTED and points < 16 * self.dimension
        return self.in_row_order(*((self.lower, "solve") if solves else (self.inverse_lower, "lower")))

    def in_row_order(self, factors: Array, triangle: str) -> tuple[Array, str]:
        """Copied once for all the blocks of points. Otherwise each entry of a row is in a cache line of its own."""
        with self.lock:
            if triangle not in self.whiteners:
                self.whiteners[triangle] = self.engine.xp.reshape(self.engine.xp.reshape(factors, (-1,)), factors.shape)
        return self.whiteners[triangle], triangle

    def is_far_from_singular(self) -> bool:
        self.proved_far = self.proved_far or (
            self.least_determinant > 1 / FAR_FROM_SINGULAR or super().is_far_from_singular()
        )
        return self.proved_far

    def given_leading(self, count: int) -> "Factored":
        """The Schur complement of the first coordinates. Knowing them raises no inflation."""
        rest = Factored(self.engine, self.lower[:, count:, count:])
        rest.proved_far = self.proved_far and all_true(self.engine, self.engine.diagonal(rest.lower) > 1e-140)
        return rest

    def worth_inverting(self, columns: Array) -> bool:
        """A product with the inverse factor is faster than substitution, once enough columns share it."""
        sharing = columns.shape[-1] * (columns.shape[0] if self.batch == 1 else 1)
        return bool(sharing > min(self.dimension, FEW_POINTS))

    def take(self, items: Array) -> "Factored":
        engine = self.engine
        matrix = take_items(engine, self.product, items) if self.checked else None
        return Factored(engine, take_items(engine, self.lower, items), matrix=matrix, checked=self.checked)


class Inverse(Definite):
    """The inverse of a factored matrix."""

    root_triangle = "upper"

    def __init__(self, of: Factored) -> None:
        self.of, self.engine, self.batch, self.dimension = of, of.engine, of.batch, of.dimension

    @property
    def inverse(self) -> Definite:
        return self.of

    def root(self) -> Array:
        return self.of.inverse_lower.mT

    def matrix(self) -> Array:
        return self.of.inverse_product

    def cholesky(self) -> Array:
        return self.of.cholesky_of_inverse

    def diagonal(self) -> Array:
        return self.of.inverse_diagonal

    def inflation(self) -> Array:
        return self.of.inflations

    def half_log_det(self) -> Array:
        return -self.of.log_pivot_sum

    def whiten_columns(self, columns: Array) -> Array:
        return self.engine.matmul(self.of.lower.mT, columns, "upper")

    def whitener(self, points: int) -> tuple[Array, str] | None:
        return self.of.in_row_order(self.of.lower.mT, "upper") if points > FEW_POINTS else (self.of.lower.mT, "upper")

    def colour_columns(self, columns: Array) -> Array:
        if self.of.worth_inverting(columns):
            return self.engine.matmul(self.root(), columns, "upper")
        return self.engine.solve_lower(self.of.lower, columns, transposed=True)

    def take(self, items: Array) -> Definite:
        return Inverse(self.of.take(items))


class Diagonal(Definite):
    """Known by its diagonal (B, D). Nothing here is D by D unless a matrix is asked for."""

    def __init__(self, engine: Engine, entries: Array) -> None:
        self.engine, self.entries = engine, entries
        self.batch, self.dimension = entries.shape

    @lazy
    def roots(self) -> Array:
        roots: Array = self.engine.xp.sqrt(self.entries)
        return roots

    def scales(self) -> Array:
        return self.roots

    @property
    def inverse(self) -> Definite:
        return Diagonal(self.engine, 1.0 / self.entries)

    def root(self) -> Array:
        return diagonal_matrix(self.engine, self.roots)

    cholesky = root

    def matrix(self) -> Array:
        return diagonal_matrix(self.engine, self.entries)

    def diagonal(self) -> Array:
        return self.entries

    def half_log_det(self) -> Array:
        half: Array = 0.5 * self.engine.xp.sum(self.engine.xp.log(self.entries), axis=-1)
        return half

    def whiten_columns(self, columns: Array) -> Array:
        return columns / self.roots[..., None]

    def colour_columns(self, columns: Array) -> Array:
        return columns * self.roots[..., None]

    def take(self, items: Array) -> Definite:
        return Diagonal(self.engine, take_items(self.engine, self.entries, items))

    def select(self, indices: Array) -> Definite:
        return Diagonal(self.engine, self.engine.xp.take(self.entries, indices, axis=1))

    def without(self, missing: Array) -> Definite:
        return Diagonal(self.engine, self.engine.xp.where(missing, 1.0, self.entries))
