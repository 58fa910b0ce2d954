"""The parameters and the state of a volatility model, in units of the series' scale, and what they forecast."""

from typing import NamedTuple

import numpy as np

from gaussnode.engines.protocol import Array, Engine
from gaussnode.models import student

# A glitch's density is flat out to about this many times the series' scale.
GLITCH_WIDTH = 20.0
# Past the fitted steps, the level follows u at this share of the pace at which u reverts to it. Real series drift, and
# one that is held to its old level loses to GARCH. On real returns any pace from 0.1 to 0.3 does about as well.
LEVEL_PACE = 0.2


class Parameters(NamedTuple):
    """Each is (B, K), for K variants of the model of each series."""

    mean: Array
    level: Array
    persistence: Array
    innovation_std: Array
    dof: Array
    """NaN for Gaussian noise."""
    glitch_share: Array
    rounding_variance: Array
    level_rate: Array
    """The share of its distance from u that the level moves at each value."""

    def variance_factor(self) -> Array:
        """The variance of the noise."""
        return np.where(np.isnan(self.dof), 1.0, student.variance_factor(self.dof))

    def noise_constant(self, engine: Engine) -> Array:
        """What a Student t adds to the node's cost of a value, whatever the value."""
        half = 0.5 * self.dof
        return np.where(np.isnan(half), 0.0, 0.5 * np.log(half) - student.log_gamma_ratio(engine, half, 0.5))

    def stationary_variance(self) -> Array:
        result: Array = self.innovation_std**2 / ((1 - self.persistence) * (1 + self.persistence))
        return result

    def ahead(self, mean: Array, variance: Array, steps: Array | int) -> tuple[Array, Array]:
        """A belief about u, moved on by so many steps with no values seen."""
        decay = self.persistence**steps
        return (
            self.level + decay * (mean - self.level),
            decay**2 * variance + (1 - decay**2) * self.stationary_variance(),
        )

    def std(self, mean: Array, variance: Array) -> Array:
        """The sd of y under a belief about u, for which ⟨exp −u⟩ = exp(Var u/2 − ⟨u⟩)."""
        result: Array = np.sqrt(self.variance_factor()) * np.exp(0.25 * variance - 0.5 * mean)
        return result


class State(NamedTuple):
    """Two Gaussian beliefs about u after a step. They differ in how they take the latest value.

    Until the next value comes, nothing tells a glitch from the first move of a storm. So forecasts take the latest
    value as real, and the filter goes on from the belief that allows for both.
    """

    mean: Array
    variance: Array
    mean_if_real: Array
    variance_if_real: Array
    glitch_probability: Array
    level: Array
    """What u reverts to."""


def stationary(parameters: Parameters) -> State:
    """Before any value."""
    level, variance = parameters.level, parameters.stationary_variance()
    return State(level, variance, level, variance, np.zeros_like(level), level)


def glitch_cost(deviation: Array) -> Array:
    """−ln of 1/(2(w + |y|)(1 + ln(1 + |y|/w))²), a density so nearly flat in ln|y| that no size is too large for it."""
    size = np.log1p(np.abs(deviation) / GLITCH_WIDTH)
    result: Array = size + 2 * np.log1p(size) + np.log(2 * GLITCH_WIDTH)
    return result
