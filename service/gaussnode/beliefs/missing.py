"""Rows with missing coordinates under one Gaussian, at the cost of the missing block alone."""

from gaussnode.beliefs.covariance.base import Definite
from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.lazy import once
from gaussnode.engines.arrays import all_true, with_batch
from gaussnode.engines.protocol import Array, Engine

# A `Completion` goes by way of the precision matrix. Up to this variance inflation, it keeps eleven digits.
MOST_INFLATION = 1e5


class Completion:
    """Deviations from the mean (N, D) with each NaN replaced by its conditional mean.

    With m the missing coordinates and o the rest, dₘ = −Λₘₘ⁻¹Λₘₒdₒ, and Λₘₘ⁻¹ is their covariance.
    """

    def __init__(self, engine: Engine, covariance: Definite, deviations: Array, columns: Array) -> None:
        self.engine, self.covariance, self.given, self.columns = engine, covariance, deviations, columns
        self.complete = columns.shape[1] == 0

    @once
    def cells(self) -> Array:
        """Where the entries of Λₘₘ lie in a flattened (D, D)."""
        result: Array = self.columns[:, :, None] * self.covariance.dimension + self.columns[:, None, :]
        return result

    @once
    def missing_precision(self) -> Dense:
        xp = self.engine.xp
        entries = xp.take(xp.reshape(self.covariance.inverse.matrix(), (-1,)), xp.reshape(self.cells(), (-1,)))
        return Dense(self.engine, xp.reshape(entries, self.cells().shape))

    @once
    def deviations(self) -> Array:
        if self.complete:
            return self.given
        xp = self.engine.xp
        missing = xp.isnan(self.given)
        filled: Array = xp.where(missing, 0.0, self.given)
        pull = xp.matmul(filled, self.covariance.inverse.matrix()[0, ...])[missing]
        pull = xp.reshape(pull, (filled.shape[0], self.columns.shape[1]))
        filled[missing] = -xp.reshape(self.missing_precision().solve(pull), (-1,))
        return filled

    def half_log_det(self) -> Array:
        """ln|Σₒₒ|/2 = ln|Σ|/2 + ln|Λₘₘ|/2."""
        whole = self.covariance.half_log_det()
        return whole if self.complete else whole + self.missing_precision().half_log_det()

    def precision_diagonal(self) -> Array:
        """The diagonal of Σₒₒ⁻¹ = Λₒₒ − ΛₒₘΛₘₘ⁻¹Λₘₒ, as (N, D)."""
        xp, precision = self.engine.xp, self.covariance.inverse
        if self.complete:
            return precision.diagonal()
        crossed = xp.take(precision.matrix()[0, ...], xp.reshape(self.columns, (-1,)), axis=0)
        explained = self.missing_precision().whiten_columns(xp.reshape(crossed, (*self.columns.shape, -1))).mT
        return precision.diagonal() - self.engine.dot(explained, explained)

    def summed_uncertainty(self, weights: Array) -> Array:
        """Σ w Cov(x | seen) over the rows, (D, D)."""
        engine, xp, dimension = self.engine, self.engine.xp, self.covariance.dimension
        if self.complete:
            return xp.zeros((dimension, dimension))
        if self.columns.shape[0] == 1:
            weights = xp.sum(with_batch(engine, weights, self.given.shape[0]), keepdims=True)
        values = self.missing_precision().inverse.matrix() * weights[:, None, None]
        flat = engine.sum_by_index(xp.reshape(self.cells(), (-1,)), xp.reshape(values, (-1,)), dimension**2)
        return xp.reshape(flat, (dimension, dimension))


def suits_completion(covariance: Definite) -> bool:
    return all_true(covariance.engine, covariance.inflation() < MOST_INFLATION)
