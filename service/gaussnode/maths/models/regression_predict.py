"""A regression's prediction of a new y, averaged over the log-precision by quadrature."""

import math
from collections.abc import Collection
from functools import partial

import numpy as np
from scipy import special

from gaussnode.errors import Place
from gaussnode.maths import elementwise
from gaussnode.maths.arrays import LOG_2PI, any_true, joined, refine, refuse_items
from gaussnode.maths.engine import Array, Engine, Results
from gaussnode.maths.gaussian.forms import Gaussian, GivenGaussian
from gaussnode.maths.models import student
from gaussnode.maths.rows import map_rows

MANY_NODES, FEW_NODES = (np.polynomial.hermite_e.hermegauss(count) for count in (16, 5))
# Up to this variance of the log-precision, the few nodes give the same interval to nine digits.
FEW_NODES_SUFFICE, MANY_NODES_SUFFICE = 0.01, 0.5
# The trapezium rule, for a log-precision so uncertain that the integrand is nothing like a polynomial.
_EVEN_GRID = np.linspace(-9, 9, 145)
EVEN_NODES = (_EVEN_GRID, np.exp(-0.5 * _EVEN_GRID**2))
MAX_STEPS = 100
# A Newton step this short in ln(width) leaves an error of about its square.
LAST_STEP = 1e-4


class Noise:
    """A standard Gaussian, or a Student t with so many `dof`."""

    def __init__(self, engine: Engine, dof: float | None) -> None:
        self.engine, self.dof = engine, dof
        self.variance = student.variance_factor(dof)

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

    def scales(self, nodes: Array, doubt: Array, v: Array, v_variance: Array) -> Array:
        """At so many sds of the log-precision. `doubt` about the mean goes in so that the variance is exact."""
        xp = self.engine.xp
        result: Array = xp.sqrt(doubt / self.variance + xp.exp(nodes * xp.sqrt(v_variance) - v))
        return result

    def log_density_at(self, nodes: Array, residual: Array, *spread: Array) -> Array:
        scales = self.scales(nodes, *spread)
        result: Array = self.log_density(residual / scales) - self.engine.xp.log(scales)
        return result

    def beyond(self, t: Array) -> tuple[Array, Array]:
        """The chance of a value above t ≥ 0, and how fast that falls with ln t."""
        engine, dof = self.engine, self.dof
        if dof is None:
            return engine.fuse(elementwise.normal_tail)(t)
        return 0.5 * engine.special.betainc(0.5 * dof, 0.5, dof / (dof + t * t)), t * engine.xp.exp(self.log_density(t))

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
    xp, noise = engine.xp, Noise(engine, dof)
    many, few, even = (
        engine.upload([nodes[:, None], weights / weights.sum()])
        for nodes, weights in (MANY_NODES, FEW_NODES, EVEN_NODES)
    )

    def of_block(w: Gaussian, b: Gaussian, inputs: Array, noise_inputs: Array, values: Array | None) -> Results:
        (mean, doubt), (v, v_variance) = _predictor(engine, w, inputs), _predictor(engine, b, noise_inputs)
        results = {"mean": mean, "variance": doubt + noise.variance * xp.exp(0.5 * v_variance - v)}
        if set(outputs) != {"mean"}:
            reason = "This is so far outside the data that its variance overflows. Ask for `mean` alone."
            refuse_items(engine, ~xp.isfinite(results["variance"]), noise_place, "out_of_range", reason)

        if "lower" in outputs or "upper" in outputs:
            most = float(xp.max(v_variance)) if v_variance.shape[0] else 0.0
            nodes, shares = (
                even if most > MANY_NODES_SUFFICE else many if most > FEW_NODES_SUFFICE or level > 0.999 else few
            )
            width = _half_width(engine, noise, noise.scales(nodes, doubt, v, v_variance), shares, 0.5 * (1 - level))
            results |= {"lower": mean - width, "upper": mean + width}
        if values is not None and "log_density" in outputs:
            problem = (values - mean, doubt, v, v_variance)
            logs = _log_sum(engine, noise.log_density_at(many[0], *problem) + xp.log(many[1])[:, None])
            # Far out in a tail, the integrand's peak lies beyond the nodes.
            surprise = xp.minimum(problem[0] ** 2 / (doubt + xp.exp(-v)), math.inf if dof is None else dof + 1)
            doubtful = xp.sqrt(v_variance) * (2 + 0.5 * surprise) > 1.5
            results["log_density"] = refine(
                engine, logs, doubtful, partial(_log_density_about_peak, noise, even[0]), *problem
            )
        return {name: results[name] for name in outputs}

    return map_rows(
        engine, of_block, [weights, noise_weights, x, z, y], max(len(MANY_NODES[0]), x.shape[1], z.shape[1])
    )


def _log_sum(engine: Engine, logs: Array) -> Array:
    xp = engine.xp
    highest = xp.maximum(xp.max(logs, axis=0), -1e308)
    result: Array = highest + xp.log(xp.sum(xp.exp(logs - highest), axis=0))
    return result


def _log_density_about_peak(
    noise: Noise, grid: Array, residual: Array, doubt: Array, v: Array, v_variance: Array
) -> Array:
    """The trapezium rule on a `grid` moved to the integrand's peak, which two scans find."""
    engine, xp = noise.engine, noise.engine.xp

    def integrand(nodes: Array) -> Array:
        result: Array = noise.log_density_at(nodes, residual, doubt, v, v_variance) - 0.5 * (nodes * nodes + LOG_2PI)
        return result

    # The peak is no farther out than where the noise is as large as the residual.
    reach = xp.maximum((2 * xp.log(xp.abs(residual)) + v) / xp.sqrt(v_variance), 9.0)
    peak = xp.zeros(1)
    for span in (reach, reach / 64):
        nodes = peak + grid * (span / 9)
        logs = integrand(nodes)
        peak = xp.max(xp.where(logs == xp.max(logs, axis=0), nodes, -xp.inf), axis=0)
    return _log_sum(engine, integrand(peak + grid)) + math.log(_EVEN_GRID[1] - _EVEN_GRID[0])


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
        beyond, slope = (shares @ each for each in noise.beyond(xp.exp(at) / scales))
        low, high = xp.where(beyond > tail, at, low), xp.where(beyond > tail, high, at)
        step = xp.log(beyond / tail) * beyond / slope
        inside = (xp.abs(step) <= LAST_STEP) | ((at + step > low) & (at + step < high))
        at = xp.where(inside, at + step, 0.5 * (low + high))
        if not any_true(engine, ~(xp.abs(step) <= LAST_STEP) & (high - low > 1e-12)):
            break
    width: Array = xp.exp(at)
    return width
