"""The Gaussian as an exponential family: ln N(x) = u(x)·φ + g + f, with u(x) = (x, xxᵀ)."""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from gaussnode.errors import Place
from gaussnode.maths import checks
from gaussnode.maths.arrays import LOG_2PI, mark_finite, symmetrised, with_batch
from gaussnode.maths.definite import Definite
from gaussnode.maths.engine import Array, Engine, Results
from gaussnode.maths.gaussian.forms import Form, Gaussian, GivenGaussian, write
from gaussnode.maths.rows import batch_length, map_rows, sum_rows


def entropy(covariance: Definite) -> Array:
    """ln|2πe Σ|/2."""
    return covariance.half_log_det() + 0.5 * covariance.dimension * (LOG_2PI + 1)


def moments(engine: Engine, given: GivenGaussian, outputs: Collection[str]) -> Results:
    """⟨u⟩ = (μ, μμᵀ + Σ), g = −μᵀΛμ/2 + ln|Λ|/2, and the entropy."""

    def of_block(gaussian: Gaussian) -> Results:
        mean, covariance = gaussian
        formulas: dict[str, Callable[[], Array]] = {
            "mean": lambda: mean,
            "covariance": lambda: checks.holdable_matrix(covariance, "covariance", Place("/gaussian")),
            "second_moment": lambda: engine.add_gram(covariance.matrix(), 1.0, mean[..., None]),
            "g": lambda: -0.5 * covariance.distance_squared(mean) - covariance.half_log_det(),
            "entropy": lambda: entropy(covariance),
        }
        return {name: formulas[name]() for name in outputs}

    matrices = "covariance" in outputs or "second_moment" in outputs
    return map_rows(engine, of_block, [given], given.vector.shape[-1] ** 2 if matrices else given.width)


def convert(engine: Engine, given: GivenGaussian, form: Form) -> Results:
    return map_rows(engine, partial(write, engine, form=form), [given], given.vector.shape[-1] ** 2)


def statistics(engine: Engine, x: Array, outputs: Collection[str]) -> Results:
    """u(x) and f = −(D/2) ln 2π of each point."""
    count, dimension = x.shape
    results = {"u1": x, "f": engine.xp.full(count, -0.5 * dimension * LOG_2PI)}
    if "u2" in outputs:
        results["u2"] = products = engine.xp.empty((count, dimension, dimension))

        def of_block(target: Array, points: Array) -> Results:
            return {"unproved": np.array(not engine.store_outer(target, points))}

        if not sum_rows(engine, of_block, [products, x], dimension**2 // 4, arrange=False)["unproved"]:
            mark_finite(products)
    return {name: results[name] for name in outputs}


def summed_statistics(engine: Engine, x: Array, weights: Array | None, outputs: Collection[str]) -> Results:
    xp, dimension = engine.xp, x.shape[-1]
    count = batch_length((x, weights))

    def of_block(points: Array, shares: Array | None) -> Results:
        weighted = points if shares is None else points * shares[:, None]
        sums = {"u1": xp.sum(weighted, axis=0)}
        if "u2" in outputs:
            sums["u2"] = xp.matmul(weighted.mT, points)
        return sums

    results = sum_rows(engine, of_block, [with_batch(engine, x, count), weights], dimension)
    if "u2" in outputs:
        results["u2"] = symmetrised(results["u2"])
    total = xp.asarray(float(count)) if weights is None else xp.sum(with_batch(engine, weights, count))
    results["f"] = -0.5 * dimension * LOG_2PI * total
    return {name: results[name] for name in outputs}
