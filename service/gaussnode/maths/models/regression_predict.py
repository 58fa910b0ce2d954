"""A regression's prediction of a new y, averaged over the log-precision by Gauss-Hermite quadrature."""

import math
from collections.abc import Collection

import numpy as np
from scipy import special

from gaussnode.errors import Place
from gaussnode.maths.arrays import LOG_2PI, any_true, joined, refuse_items
from gaussnode.maths.engine import Array, Engine, Results
from gaussnode.maths.gaussian.forms import Gaussian, GivenGaussian
from gaussnode.maths.models import student
from gaussnode.maths.rows import map_rows

MANY_NODES, FEW_NODES = (np.polynomial.hermite_e.hermegauss(count) for count in (16, 5))
# Up to this variance of the log-precision, the few nodes give the same interval to nine digits.
FEW_NODES_SUFFICE = 0.01
MAX_STEPS = 100
# A Newton step this short in ln(width) leaves an error of about its square.
LAST_STEP = 1e-5


class Noise:
    """A standard Gaussian, or a Student t with so many `dof`."""

    def __init__(self, engine: Engine, dof: float | None) -> None:
        self.engine, self.dof = engine, dof
        self.variance = 1.0 if dof is None else dof / (dof - 2)

    def log_density(self, t: Array) -> Array:
        if self.dof is None:
            result: Array = -0.5 * (t * t + LOG_2PI)
            return result
        xp = self.engine.xp
        constant = student.log_gamma_ratio(self.engine, xp.full(1, 0.5 * self.dof), 0.5) - 0.5 * math.log(
            math.pi * self.dof
        )
        logs: Array = constant - (self.dof + 1) * xp.log(xp.hypot(t / math.sqrt(self.dof), xp.ones(1)))
        return logs

    def beyond(self, t: Array) -> Array:
        """The chance of a value above t ≥ 0."""
        functions = self.engine.special
        tail: Array = (
            functions.ndtr(-t)
            if self.dof is None
            else 0.5 * functions.betainc(0.5 * self.dof, 0.5, self.dof / (self.dof + t * t))
        )
        return tail

    def quantile(self, tail: float) -> float:
        return -float(special.ndtri(tail) if self.dof is None else special.stdtrit(self.dof, tail))


def _predictor(engine: Engine, belief: Gaussian, rows: Array) -> tuple[Array, Array]:
    """The mean and variance of (1, x)·coefficients."""
    design = joined(engine, [engine.xp.ones((1, 1)), rows], 1)
    return design @ belief.mean[0, :], belief.precision.distance_between(design, engine.xp.zeros(belief.mean.shape))


def predict(
    engine: Engine,
    weights: GivenGaussian,
    noise_weights: GivenGaussian,
    dof: float | None,
    x: Array,
    z: Array,
    y: Array | None,
    noise_place: Place,
    level: float,
    outputs: Collection[str],
) -> Results:
    """At each node the noise has the scale √(exp(−v) + Var(x·w)/its variance), so the variance is exact."""
    xp, noise = engine.xp, Noise(engine, dof)
    many, few = (engine.upload([nodes[:, None], weights / weights.sum()]) for nodes, weights in (MANY_NODES, FEW_NODES))

    def of_block(w: Gaussian, b: Gaussian, inputs: Array, noise_inputs: Array, values: Array | None) -> Results:
        (mean, doubt), (v, v_variance) = _predictor(engine, w, inputs), _predictor(engine, b, noise_inputs)
        results = {"mean": mean, "variance": doubt + noise.variance * xp.exp(0.5 * v_variance - v)}
        if set(outputs) != {"mean"}:
            reason = "This is so far outside the data that its variance overflows. Ask for `mean` alone."
            refuse_items(engine, ~xp.isfinite(results["variance"]), noise_place, "out_of_range", reason)

        def scales_at(nodes: Array) -> Array:
            result: Array = xp.sqrt(doubt / noise.variance + xp.exp(nodes * xp.sqrt(v_variance) - v))
            return result

        if "lower" in outputs or "upper" in outputs:
            nodes, shares = many if level > 0.999 or any_true(engine, v_variance > FEW_NODES_SUFFICE) else few
            width = _half_width(engine, noise, scales_at(nodes), shares, 0.5 * (1 - level))
            results |= {"lower": mean - width, "upper": mean + width}
        if values is not None and "log_density" in outputs:
            scales, shares = scales_at(many[0]), many[1]
            logs = noise.log_density((values - mean) / scales) - xp.log(scales)
            highest = xp.maximum(xp.max(logs, axis=0), -1e308)
            results["log_density"] = highest + xp.log(shares @ xp.exp(logs - highest))
        return {name: results[name] for name in outputs}

    return map_rows(
        engine, of_block, [weights, noise_weights, x, z, y], max(len(MANY_NODES[0]), x.shape[1], z.shape[1])
    )


def _half_width(engine: Engine, noise: Noise, scales: Array, shares: Array, tail: float) -> Array:
    """Where the mixture over `scales` (nodes, N) has `tail` beyond it: Newton in logs, inside a bracket."""
    xp, quantile = engine.xp, noise.quantile(tail)
    if quantile <= 0:
        return 0.0 * scales[0, :]
    bounds = xp.log(quantile * scales)
    low, high, at = bounds[0, :], bounds[-1, :], shares @ bounds
    # To second order in the spread of the scales, which usually leaves one step to take.
    steepness = quantile**2 * (1 if noise.dof is None else (noise.dof + 1) / (noise.dof + quantile**2))
    at = xp.clip(at + 0.5 * (steepness - 1) * (shares @ (bounds - at) ** 2), low, high)
    for _ in range(MAX_STEPS):
        t = xp.exp(at) / scales
        beyond = shares @ noise.beyond(t)
        low, high = xp.where(beyond > tail, at, low), xp.where(beyond > tail, high, at)
        step = xp.log(beyond / tail) * beyond / (shares @ (t * xp.exp(noise.log_density(t))))
        inside = (xp.abs(step) <= LAST_STEP) | ((at + step > low) & (at + step < high))
        at = xp.where(inside, at + step, 0.5 * (low + high))
        if not any_true(engine, ~(xp.abs(step) <= LAST_STEP) & (high - low > 1e-12)):
            break
    width: Array = xp.exp(at)
    return width
