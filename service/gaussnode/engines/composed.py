"""Primitives that an engine can make from its others."""

import math

from gaussnode.engines.arrays import with_batch
from gaussnode.engines.linear import weighted_gram
from gaussnode.engines.protocol import Array, Engine, LinearMap, Norms, Sums, Triangle


def squared_norms(engine: Engine, matrices: Array, kind: LinearMap) -> Norms:
    def of_rows(centres: Array, rows: Array) -> Array:
        columns = (rows[None, ...] - centres[:, None, :]).mT
        mapped = (engine.solve_lower if kind == "inverse of lower" else engine.matmul)(matrices, columns)
        norms = engine.dot(mapped.mT, mapped.mT).mT
        return engine.xp.where(engine.xp.isnan(norms), math.inf, norms)

    return of_rows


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
        if full:
            second = weighted_gram(engine, deviations, shares)
        else:
            second = engine.dot(shares * deviations, deviations)[:, None, :]
    return Sums(with_batch(engine, total, second.shape[0]), first, second)


def gram(engine: Engine, root: Array, triangle: Triangle = "") -> Array:
    product, index = engine.matmul(root, root.mT), engine.xp.arange(root.shape[1])
    return engine.xp.where(index[:, None] >= index, product, product.mT)


def gram_schmidt(engine: Engine, root: Array) -> Array:
    """`triangularise`, with all the items in step."""
    xp, (count, size, _) = engine.xp, root.shape
    lower, rest = xp.zeros((count, size, size)), root
    for row in range(size):
        first, rest = rest[:, :1], rest[:, 1:]
        norm = xp.sqrt(engine.dot(first, first))
        unit = first * xp.where(norm > 0, 1 / norm, 0.0)[..., None]
        overlap = engine.dot(rest, unit)
        lower[:, row:, row] = xp.concat([norm, overlap], axis=1)
        rest = rest - overlap[..., None] * unit
    return lower


def quadratic_features(engine: Engine, columns: Array) -> Array:
    products = [columns[row] * columns[: row + 1] for row in range(len(columns))]
    return engine.xp.concat([engine.xp.ones((1, columns.shape[1])), columns, *products])
