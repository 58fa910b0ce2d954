"""The beliefs about u given the whole series."""

import numpy as np
from numba import types

from gaussnode.batching.blocks import Runner
from gaussnode.engines.kernels.compiled import kernel, source, target
from gaussnode.engines.protocol import Array
from gaussnode.models.volatility.filter import Steps, filtered
from gaussnode.models.volatility.model import Parameters, State, stationary


@kernel(types.void, *[target(2)] * 2, *[source(2)] * 3, runs_in_python=True)
def _go_back(mean: Array, variance: Array, next_mean: Array, next_variance: Array, persistence: Array) -> None:
    """The recursion of Rauch, Tung and Striebel (1965), in place."""
    for item in range(len(mean)):
        for t in range(mean.shape[1] - 2, -1, -1):
            gain = persistence[item, 0] * variance[item, t] / next_variance[item, t]
            mean[item, t] += gain * (mean[item, t + 1] - next_mean[item, t])
            variance[item, t] += gain * gain * (variance[item, t + 1] - next_variance[item, t])


def smoothed(runner: Runner, steps: Steps, parameters: Parameters, path: State, last: Array) -> tuple[Array, ...]:
    """The mean and variance of u, and the chance of a glitch, each (B, T), from the filter's `path`.

    The filter weighed each value knowing only the earlier ones, so it runs once more with what the later ones say.
    The value at step `last` (B) is taken as real.
    """
    before_last = np.arange(path.mean.shape[1]) < last[:, None]

    def backward(forward: State) -> tuple[Array, Array]:
        mean = np.where(before_last, forward.mean, forward.mean_if_real)
        variance = np.where(before_last, forward.variance, forward.variance_if_real)
        _go_back(mean, variance, *parameters.ahead(mean, variance, 1), parameters.persistence)
        return mean, variance

    mean, variance = backward(path)
    precision = np.maximum(1 / variance - 1 / path.variance, 0.0)
    later = np.array([precision, precision * mean + (mean - path.mean) / path.variance]) * before_last
    again = filtered(runner, steps, parameters, stationary(parameters), later)
    return *backward(again), again.glitch_probability * before_last
