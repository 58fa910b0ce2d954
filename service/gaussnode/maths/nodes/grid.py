"""The items of a node as a grid, and summing what they send to a belief that several share."""

import math
from enum import Enum

from gaussnode.maths import elementwise
from gaussnode.maths.arrays import weighted_gram
from gaussnode.maths.engine import Array, Engine
from gaussnode.maths.gaussian.summary import share_of


class Along(Enum):
    """Where a belief's batch lies: one to a row, one to a column, or one for every item."""

    ROWS = "rows"
    COLUMNS = "columns"
    ALL = "all"


class Grid:
    """`weights` (N, K) on a grid of items. Pairing is elementwise when there is only one column."""

    def __init__(self, engine: Engine, weights: Array, all_pairs: bool) -> None:
        self.engine, self.weights, self.all_pairs = engine, weights, all_pairs

    def by_row(self, values: Array) -> Array:
        """Place the batch of `x` on the grid."""
        return values[:, None, ...]

    def by_rest(self, values: Array) -> Array:
        """Place the batch of a belief that is paired with `x` on the grid."""
        return values[None, ...] if self.all_pairs else values[:, None, ...]

    def total(self, along: Along) -> Array:
        """Σw for each belief."""
        xp = self.engine.xp
        sums: Array = xp.sum(self.weights, axis=_SUMMED_AXES[along])
        return sums[None] if along is Along.ALL else sums

    def sum(self, values: Array, along: Along) -> Array:
        """Σ w·values for each belief, from `values` (N or 1, K or 1, …). No temporary outgrows its inputs."""
        xp, weights = self.engine.xp, self.weights
        if along is Along.ROWS:
            weights, values = weights.mT, xp.permute_dims(values, (1, 0, *range(2, values.ndim)))
        # From here the first axis is summed over, and the second is kept.
        if values.shape[0] == 1:
            weights = xp.sum(weights, axis=0, keepdims=True)
        if along is Along.ALL and values.shape[1] == 1:
            weights = xp.sum(weights, axis=1, keepdims=True)
        trailing = (None,) * (values.ndim - 2)
        if weights.shape[0] == 1:
            sums = weights[(0, slice(None), *trailing)] * values[0, ...]
        elif values.shape[1] == 1:
            flat = xp.reshape(values, (values.shape[0], math.prod(values.shape[2:])))
            sums = xp.reshape(weights.mT @ flat, (weights.shape[1], *values.shape[2:]))
        else:
            sums = xp.sum(weights[(..., *trailing)] * values, axis=0)
        total: Array = xp.sum(sums, axis=0, keepdims=True) if along is Along.ALL else sums
        return total

    def sum_about_mean(self, vectors: Array, along: Along) -> Array:
        """`sum` in two passes, for vectors so far from the origin that the rounding of one would pile up."""
        total = self.total(along)[:, None]
        mean = share_of(self.engine, self.sum(vectors, along), total)
        result: Array = total * mean + self.sum(
            vectors - (mean[:, None, :] if along is Along.ROWS else mean[None, ...]), along
        )
        return result

    def sum_outer(self, vectors: Array, along: Along) -> Array:
        """Σ w·vvᵀ for each belief, from `vectors` (N or 1, K or 1, D)."""
        engine, xp = self.engine, self.engine.xp
        order = (0, 2, 1) if along is Along.ROWS else (1, 2, 0)
        if vectors.shape[:2] != self.weights.shape:
            vectors = xp.broadcast_to(vectors, (*self.weights.shape, vectors.shape[2]))
        columns, weights = xp.permute_dims(vectors, order), xp.permute_dims(self.weights[..., None], order)
        if along is Along.ALL and columns.shape[0] != 1:
            count = math.prod(self.weights.shape)
            columns = xp.reshape(xp.permute_dims(columns, (1, 0, 2)), (1, vectors.shape[2], count))
            weights = xp.reshape(weights, (1, 1, count))
        return weighted_gram(engine, columns, weights)


_SUMMED_AXES = {Along.ROWS: 1, Along.COLUMNS: 0, Along.ALL: None}


def weighted(engine: Engine, weights: Array | None, costs: Array) -> Array:
    """w·cost, where a weight of 0 removes even an infinite cost."""
    return costs if weights is None else elementwise.weighted(engine.xp, weights, costs)
