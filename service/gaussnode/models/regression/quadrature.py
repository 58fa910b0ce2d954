"""Gaussian or Student t noise, averaged over its uncertain log-precision by quadrature."""

import math
from functools import partial

import numpy as np
from scipy import special

from gaussnode.batching.items import redone, refine
from gaussnode.beliefs.scalar import LOG_2PI
from gaussnode.beliefs.tails import normal_tail
from gaussnode.engines.arrays import any_true
from gaussnode.engines.protocol import Array, Device, Engine
from gaussnode.models import student
from gaussnode.models.regression.shape import log_sum

MANY_NODES, FEW_NODES = (np.polynomial.hermite_e.hermegauss(count) for count in (16, 5))
# Up to this variance of the log-precision, the few nodes give the same interval to nine digits.
FEW_NODES_SUFFICE, MANY_NODES_SUFFICE = 0.01, 0.5
# The trapezium rule, for a log-precision so uncertain that the integrand is nothing like a polynomial.
_EVEN_GRID = np.linspace(-9, 9, 145)
EVEN_NODES = (_EVEN_GRID, np.exp(-0.5 * _EVEN_GRID**2))
MAX_STEPS = 100
# A Newton step this short in ln(width) leaves an error of about its square.
LAST_STEP = 1e-4
# The nodes (n, 1) and the weights (n) of a quadrature.
Rule = list[Array]


class Noise:
    """A standard Gaussian, or a Student t with so many `dof`, and the `level` of its interval."""

    def __init__(self, engine: Device, dof: float | None, level: float) -> None:
        self.engine, self.dof, self.level = engine, dof, level
        rules = (FEW_NODES, MANY_NODES, EVEN_NODES)
        self.few, self.many, self.even = (engine.upload([nodes[:, None], each / each.sum()]) for nodes, each in rules)
        self.variance = student.variance_factor(dof)

    def log_density(self, t: Array) -> Array:
        if self.dof is None:
            result: Array = -0.5 * (t * t + LOG_2PI)
            return result
        xp = self.engine.xp
        gammas = student.log_gamma_ratio(self.engine, xp.full(1, 0.5 * self.dof), 0.5)
        constant = gammas - 0.5 * math.log(math.pi * self.dof)
        return constant - (self.dof + 1) * xp.log(xp.hypot(t / math.sqrt(self.dof), xp.ones(1)))

    def scales(self, nodes: Array, mean_variance: Array, v: Array, v_variance: Array) -> Array:
        """At so many sds of the log-precision. `mean_variance` goes in so that the variance is exact."""
        xp = self.engine.xp
        return xp.sqrt(mean_variance / self.variance + xp.exp(nodes * xp.sqrt(v_variance) - v))

    def log_density_at(self, nodes: Array, residual: Array, *spread: Array) -> Array:
        scales = self.scales(nodes, *spread)
        return self.log_density(residual / scales) - self.engine.xp.log(scales)

    def beyond(self, t: Array) -> tuple[Array, Array]:
        """The chance of a value above t ≥ 0, and how fast that falls with ln t."""
        engine, dof = self.engine, self.dof
        if dof is None:
            return engine.fuse(normal_tail)(t)
        return 0.5 * engine.special.betainc(0.5 * dof, 0.5, dof / (dof + t * t)), t * engine.xp.exp(self.log_density(t))

    def quantile(self, tail: float) -> float:
        return -float(special.ndtri(tail) if self.dof is None else special.stdtrit(self.dof, tail))


class Averaged:
    """The error of each row. Its mean is uncertain by `mean_variance`, and its log-precision v by `v_variance`."""

    def __init__(self, noise: Noise, mean_variance: Array, v: Array, v_variance: Array) -> None:
        self.engine, self.noise, self.spread = noise.engine, noise, (mean_variance, v, v_variance)
        self.variance = mean_variance + noise.variance * self.engine.xp.exp(0.5 * v_variance - v)

    def interval(self) -> tuple[Array, Array]:
        """The central interval. Each row takes the quadrature that its own log-precision needs."""
        engine, noise, level, v_variance = self.engine, self.noise, self.noise.level, self.spread[2]

        def by_rule(rule: Rule, *spread: Array) -> tuple[Array]:
            return (_half_width(engine, noise, noise.scales(rule[0], *spread), rule[1], 0.5 * (1 - level)),)

        few, even = (v_variance <= FEW_NODES_SUFFICE) & (level <= 0.999), v_variance > MANY_NODES_SUFFICE
        widths: tuple[Array, ...] = (engine.xp.zeros(v_variance.shape),)
        for rows, rule in ((few, noise.few), (~few & ~even, noise.many), (even, noise.even)):
            widths = redone(engine, rows, widths, partial(by_rule, rule), *self.spread)
        return -widths[0], widths[0]

    def log_density(self, residual: Array) -> Array:
        engine, xp, noise, (mean_variance, v, v_variance) = self.engine, self.engine.xp, self.noise, self.spread
        nodes, shares = noise.many
        logs = log_sum(engine, noise.log_density_at(nodes, residual, *self.spread) + xp.log(shares)[:, None])
        # Far out in a tail, the integrand's peak lies beyond the nodes.
        most = math.inf if noise.dof is None else noise.dof + 1
        surprise = xp.minimum(residual**2 / (mean_variance + xp.exp(-v)), most)
        beyond_nodes = xp.sqrt(v_variance) * (2 + 0.5 * surprise) > 1.5
        about_peak = partial(_log_density_about_peak, noise, noise.even[0])
        return refine(engine, logs, beyond_nodes, about_peak, residual, *self.spread)


def _log_density_about_peak(
    noise: Noise, grid: Array, residual: Array, mean_variance: Array, v: Array, v_variance: Array
) -> Array:
    """The trapezium rule on a `grid` moved to the integrand's peak, which two scans find."""
    engine, xp = noise.engine, noise.engine.xp

    def integrand(nodes: Array) -> Array:
        logs = noise.log_density_at(nodes, residual, mean_variance, v, v_variance)
        result: Array = logs - 0.5 * (nodes * nodes + LOG_2PI)
        return result

    # The peak is no farther out than where the noise is as large as the residual.
    reach = xp.maximum((2 * xp.log(xp.abs(residual)) + v) / xp.sqrt(v_variance), 9.0)
    peak = xp.zeros(1)
    for span in (reach, reach / 64):
        nodes = peak + grid * (span / 9)
        logs = integrand(nodes)
        peak = xp.max(xp.where(logs == xp.max(logs, axis=0), nodes, -xp.inf), axis=0)
    return log_sum(engine, integrand(peak + grid)) + math.log(_EVEN_GRID[1] - _EVEN_GRID[0])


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
    return xp.exp(at)
