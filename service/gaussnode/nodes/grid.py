"""How the items of a vector node are laid out, and how what they send is summed for a belief that several share.

The items form a grid (N, K). x has one belief to a row. With all pairs, a parent has one belief to a column.
Otherwise there is one column, and a parent has one belief to a row. Any belief may instead be shared by all.
"""

import math
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from gaussnode.batching.blocks import Runner
from gaussnode.batching.pairs import redo_pairs
from gaussnode.beliefs.covariance.base import Definite
from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.covariance.traces import relative_trace, traces_of_all_pairs
from gaussnode.engines.arrays import any_true, share_of
from gaussnode.engines.linear import weighted_gram
from gaussnode.engines.protocol import Array, Engine

# A trace from the entries is trusted where it is at least this share of the size of its terms.
LEAST_SHARE = 1e-5


class Grid(NamedTuple):
    runner: Runner
    all_pairs: bool = False

    def place_x(self, values: Array) -> Array:
        """Lay values (N, …) that belong to x on the grid."""
        return values[:, None, ...]

    def place_parent(self, values: Array) -> Array:
        return values[None, ...] if self.all_pairs else values[:, None, ...]

    def apply(self, parent_method: Callable[[Array], Array], vectors: Array) -> Array:
        """Apply a method of a parent's covariance to vectors (N, K, D)."""
        return parent_method(vectors) if self.all_pairs else self.place_x(parent_method(vectors[:, 0, :]))

    def relative_traces(self, x_covariance: Definite, noise: Definite) -> Array:
        """tr(noise⁻¹ Cov x) for each item. A shared `noise` makes it one product, redone where that cancels."""
        if not (self.all_pairs or (noise.batch == 1 and isinstance(x_covariance, Dense))):
            return self.place_x(relative_trace(x_covariance, noise))
        traces, size = traces_of_all_pairs(x_covariance, noise.inverse)
        cancelled = ~(traces > LEAST_SHARE * size)
        return redo_pairs(self.runner, traces, cancelled, relative_trace, x_covariance, noise, noise.dimension**2)


class Along(Enum):
    """Where a belief's batch lies. The value is the axis that is summed over: a row's belief sums its columns."""

    ROWS = 1
    COLUMNS = 0
    SHARED = None


class Receiver(NamedTuple):
    """A belief that messages go to. Each item's message counts by its weight in `weights` (N, K)."""

    engine: Engine
    weights: Array
    along: Along

    def total(self) -> Array:
        """Σw for each belief."""
        sums: Array = self.engine.xp.sum(self.weights, axis=self.along.value)
        return sums[None] if self.along is Along.SHARED else sums

    def without_weightless(self, vectors: Array) -> Array:
        """With zeros for the items of weight 0, whose squares might overflow."""
        weightless = self.weights[..., None] == 0
        return self.engine.xp.where(weightless, 0.0, vectors) if any_true(self.engine, weightless) else vectors

    def sum(self, values: Array) -> Array:
        """Σ w·values for each belief, from `values` (N or 1, K or 1, …). No temporary outgrows its inputs."""
        xp, weights = self.engine.xp, self.weights
        if self.along is Along.ROWS:
            weights, values = weights.mT, xp.permute_dims(values, (1, 0, *range(2, values.ndim)))
        # From here the first axis is summed over, and the second is kept.
        if values.shape[0] == 1:
            weights = xp.sum(weights, axis=0, keepdims=True)
        if self.along is Along.SHARED and values.shape[1] == 1:
            weights = xp.sum(weights, axis=1, keepdims=True)
        trailing = (None,) * (values.ndim - 2)
        if weights.shape[0] == 1:
            sums = weights[(0, slice(None), *trailing)] * values[0, ...]
        elif values.shape[1] == 1:
            flat = xp.reshape(values, (values.shape[0], math.prod(values.shape[2:])))
            sums = xp.reshape(weights.mT @ flat, (weights.shape[1], *values.shape[2:]))
        else:
            sums = xp.sum(weights[(..., *trailing)] * values, axis=0)
        return xp.sum(sums, axis=0, keepdims=True) if self.along is Along.SHARED else sums

    def sum_about_mean(self, vectors: Array) -> Array:
        """`sum` in two passes, for vectors so far from the origin that the rounding of one would pile up."""
        total = self.total()[:, None]
        mean = share_of(self.engine, self.sum(vectors), total)
        deviations = vectors - (mean[:, None, :] if self.along is Along.ROWS else mean[None, ...])
        result: Array = total * mean + self.sum(deviations)
        return result

    def sum_outer(self, vectors: Array) -> Array:
        """Σ w·vvᵀ for each belief, from `vectors` (N or 1, K or 1, D)."""
        engine, xp = self.engine, self.engine.xp
        order = (0, 2, 1) if self.along is Along.ROWS else (1, 2, 0)
        if vectors.shape[:2] != self.weights.shape:
            vectors = xp.broadcast_to(vectors, (*self.weights.shape, vectors.shape[2]))
        columns, weights = xp.permute_dims(vectors, order), xp.permute_dims(self.weights[..., None], order)
        if self.along is Along.SHARED and columns.shape[0] != 1:
            count = math.prod(self.weights.shape)
            columns = xp.reshape(xp.permute_dims(columns, (1, 0, 2)), (1, vectors.shape[2], count))
            weights = xp.reshape(weights, (1, 1, count))
        return weighted_gram(engine, columns, weights)
