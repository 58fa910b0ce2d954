"""Primitives that an engine can make from its others."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from gaussnode.maths.arrays import any_true, outer, weighted_gram, with_batch
from gaussnode.maths.engine import Array, Engine, Sums


def fuse_into(
    engine: Engine, formula: Callable[..., Any], length: int, arrays: Sequence[Array], targets: dict[int, Array]
) -> Array:
    results = engine.fuse(formula)(*(with_batch(engine, array, length) for array in arrays))
    for index, target in targets.items():
        target[...] = results[index]
    sums: Array = engine.xp.stack([engine.xp.sum(result) for result in results])
    return sums


def store_outer(engine: Engine, target: Array, vectors: Array) -> bool:
    return engine.store(target, outer(vectors, vectors))


def is_symmetric(engine: Engine, matrices: Array) -> bool:
    return not any_true(engine, matrices != matrices.mT)


def log_diagonal_sums(engine: Engine, matrices: Array) -> Array:
    sums: Array = engine.xp.sum(engine.xp.log(engine.diagonal(matrices)), axis=-1)
    return sums


def least_determinant(engine: Engine, lower: Array, matrices: Array) -> float:
    xp, pivots = engine.xp, engine.diagonal(lower)
    determinants = xp.prod(pivots * pivots / engine.diagonal(matrices), axis=-1)
    return float(xp.min(xp.where(determinants > 0, determinants, 0.0))) if determinants.shape[0] else 1.0


def add_gram(engine: Engine, base: Array, sign: float, root: Array) -> Array:
    return base + engine.gram(root) if sign > 0 else base - engine.gram(root)


def squared_norms(engine: Engine, matrices: Array, triangle: str, centres: Array, rows: Array) -> Array:
    columns = (rows[None, ...] - centres[:, None, :]).mT
    solves = triangle == "solve"
    mapped = (engine.solve_lower(matrices, columns) if solves else engine.matmul(matrices, columns, triangle)).mT
    norms = engine.dot(mapped, mapped).mT
    saturated: Array = engine.xp.where(engine.xp.isnan(norms), math.inf, norms)
    return saturated


def centred_sums(engine: Engine, rows: Array, centres: Array, weights: Array | None, full: bool) -> Sums:
    xp, deviations = engine.xp, rows.mT - centres[:, :, None]
    ones = xp.ones(rows.shape[1])
    if weights is None:
        total, first = xp.full(1, float(rows.shape[1])), engine.dot(deviations, ones)
        second = engine.gram(deviations) if full else engine.dot(deviations, deviations)[:, None, :]
    else:
        shares = weights[:, None, :]
        deviations = xp.where(shares > 0, deviations, 0.0)
        total, first = engine.dot(weights, ones), engine.dot(deviations, shares)
        second = (
            weighted_gram(engine, deviations, shares)
            if full
            else engine.dot(shares * deviations, deviations)[:, None, :]
        )
    return Sums(with_batch(engine, total, second.shape[0]), first, second)
