"""What a covariance that has an inverse can do, however it is held.

The *variance inflation* of coordinate i is AᵢᵢA⁻¹ᵢᵢ: how many times its variance falls once the other coordinates are
known. The largest is within a factor D² of the condition number in the best units, and depends on no units.
"""

import math
from abc import ABC, abstractmethod

from gaussnode.batching.items import redone
from gaussnode.engines.arrays import any_true
from gaussnode.engines.linear import on_vectors
from gaussnode.engines.protocol import Array, Engine, Norms, Triangle

# With no variance inflation above this, a matrix passes every check, whatever the order of its coordinates.
FAR_FROM_SINGULAR = 1e8


class Definite(ABC):
    """A batch of positive definite matrices A (B, D, D): covariances, or precisions."""

    engine: Engine
    batch: int
    dimension: int
    root_triangle: Triangle = "lower"

    @property
    @abstractmethod
    def inverse(self) -> "Definite":
        """A view of the same factor. Nothing is inverted until its entries are asked for."""

    @abstractmethod
    def root(self) -> Array:
        """Triangular, with A = root rootᵀ. The root of the inverse is always root⁻ᵀ."""

    @abstractmethod
    def matrix(self) -> Array: ...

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

    @abstractmethod
    def select(self, indices: Array) -> "Definite":
        """The submatrix of these coordinates, in this order."""

    @abstractmethod
    def without(self, missing: Array) -> "Definite":
        """With the identity in place of the rows and columns that are `missing` (B, D)."""

    def cholesky(self) -> Array:
        return self.root()

    def whitened_norms(self, points: int) -> Norms | None:
        """The engine's way to `distance_between`, if it is the faster for so many points to each matrix."""
        return None

    def whiten(self, vectors: Array) -> Array:
        return on_vectors(self.engine, self.whiten_columns, self.batch, vectors)

    def colour(self, vectors: Array) -> Array:
        return on_vectors(self.engine, self.colour_columns, self.batch, vectors)

    def solve(self, vectors: Array) -> Array:
        return self.inverse.colour(self.whiten(vectors))

    def multiply(self, vectors: Array) -> Array:
        return self.inverse.solve(vectors)

    def inverse_scales(self) -> Array:
        return self.inverse.scales()

    def times_root(self, matrices: Array) -> Array:
        """matrices·root."""
        return self.engine.matmul(self.root().mT, matrices.mT, "upper" if self.root_triangle == "lower" else "lower").mT

    def distance_squared(self, vectors: Array) -> Array:
        """vᵀA⁻¹v, for (B, D) or all pairs (N, B, D). Past the range of a double it is infinite."""
        whitened, xp = self.whiten(vectors), self.engine.xp
        squared = self.engine.dot(whitened, whitened)
        # Finite inputs give NaN only by way of an overflow.
        overflowed = xp.isnan(squared)
        return xp.where(overflowed, math.inf, squared) if any_true(self.engine, overflowed) else squared

    def distance_between(self, points: Array, centres: Array) -> Array:
        """`distance_squared` of `points` − `centres`. Subtracting first keeps the digits far from the origin."""
        all_pairs = points.ndim == 3
        sharing = points.shape[0] * (centres.shape[0] if self.batch == 1 else 1)
        norms = self.whitened_norms(sharing) if all_pairs or self.batch == centres.shape[0] == 1 else None
        if norms is None:
            return self.distance_squared(points - centres)
        return norms(centres, points[:, 0, :]) if all_pairs else norms(centres, points)[:, 0]

    def scales(self) -> Array:
        """The square roots of the diagonal, also where a double cannot hold the diagonal itself."""
        engine = self.engine

        def rescaled(definite: Definite) -> tuple[Array]:
            return (row_norms(engine, definite.root()),)

        roots = engine.xp.sqrt(self.diagonal())
        return redone(engine, _too_extreme_to_square(engine, roots), (roots,), rescaled, self)[0]

    def inflation(self) -> Array:
        """(B, D). It is infinite or NaN where a diagonal is beyond the range of a double."""
        return self.diagonal() * self.inverse.diagonal()

    def largest_inflation(self) -> Array:
        return self.engine.xp.max(self.inflation(), axis=-1)

    def is_far_from_singular(self) -> Array:
        """For each item (B). A subclass may have a cheaper proof."""
        return self.largest_inflation() < FAR_FROM_SINGULAR


def triangularised(engine: Engine, span: Array) -> Array:
    """`engine.triangularise`, also for a factor whose squares a double cannot hold."""

    def rescaled(extreme: Array) -> tuple[Array]:
        sizes = _row_sizes(engine, extreme)
        return (sizes * engine.triangularise(extreme / sizes),)

    lower = engine.triangularise(span)
    return redone(engine, _too_extreme_to_square(engine, engine.diagonal(lower)), (lower,), rescaled, span)[0]


def row_norms(engine: Engine, rows: Array) -> Array:
    """Along the last axis, also for rows whose squares a double cannot hold."""
    xp = engine.xp
    norms = xp.sqrt(engine.dot(rows, rows))
    if not any_true(engine, extreme := ~((norms > 1e-140) & (norms < 1e140))):
        return norms
    sizes = _row_sizes(engine, rows)
    return xp.where(extreme, sizes[..., 0] * xp.sqrt(engine.dot(rows / sizes, rows / sizes)), norms)


def _too_extreme_to_square(engine: Engine, sizes: Array) -> Array:
    return ~engine.xp.all((sizes > 1e-140) & (sizes < 1e140), axis=-1)


def _row_sizes(engine: Engine, matrices: Array) -> Array:
    largest = engine.xp.max(engine.xp.abs(matrices), axis=-1, keepdims=True)
    return engine.xp.where(largest > 0, largest, 1.0)
