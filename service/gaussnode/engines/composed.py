"""Primitives that an engine can make from its others."""

import math

from gaussnode.engines.arrays import with_batch
from gaussnode.engines.linear import weighted_gram
from gaussnode.engines.protocol import Array, Engine, LinearMap, Norms, Sums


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
