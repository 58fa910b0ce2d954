"""A covariance that is known by its diagonal. Nothing here is D by D unless a matrix is asked for."""

from gaussnode.batching.items import take_items
from gaussnode.beliefs.covariance.base import Definite
from gaussnode.beliefs.lazy import once
from gaussnode.engines.linear import diagonal_matrix
from gaussnode.engines.protocol import Array, Engine


class Diagonal(Definite):
    def __init__(self, engine: Engine, entries: Array) -> None:
        self.engine, self.entries = engine, entries
        self.batch, self.dimension = entries.shape

    @once
    def scales(self) -> Array:
        return self.engine.xp.sqrt(self.entries)

    @property
    def inverse(self) -> Definite:
        return Diagonal(self.engine, 1.0 / self.entries)

    def root(self) -> Array:
        return diagonal_matrix(self.engine, self.scales())

    def matrix(self) -> Array:
        return diagonal_matrix(self.engine, self.entries)

    def diagonal(self) -> Array:
        return self.entries

    def half_log_det(self) -> Array:
        return 0.5 * self.engine.xp.sum(self.engine.xp.log(self.entries), axis=-1)

    def whiten_columns(self, columns: Array) -> Array:
        return columns / self.scales()[..., None]

    def colour_columns(self, columns: Array) -> Array:
        return columns * self.scales()[..., None]

    def take(self, items: Array) -> Definite:
        return Diagonal(self.engine, take_items(self.engine, self.entries, items))

    def select(self, indices: Array) -> Definite:
        return Diagonal(self.engine, self.engine.xp.take(self.entries, indices, axis=1))

    def without(self, missing: Array) -> Definite:
        return Diagonal(self.engine, self.engine.xp.where(missing, 1.0, self.entries))
