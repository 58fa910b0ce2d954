"""Primitives that an engine can make from its others."""

from gaussnode.maths.engine import Array, Engine


def squared_norms(engine: Engine, matrices: Array, triangle: str, centres: Array, rows: Array) -> Array:
    mapped = engine.matmul(matrices, (rows[None, ...] - centres[:, None, :]).mT, triangle).mT
    return engine.dot(mapped, mapped).mT
