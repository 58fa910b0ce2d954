"""A chain from the named fields of a system."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

import numpy as np

from gaussnode.beliefs.covariance import semidefinite
from gaussnode.engines.protocol import Array, Engine
from gaussnode.models.series.chain import Chain, Linear
from gaussnode.models.series.continuous import discretised
from gaussnode.models.series.rows import ROUNDING

# A field during some steps: (items or 1, steps or 1, …). A noise is a root of its covariance, and a variance is an sd.
Field: TypeAlias = Callable[[slice], Array]
NOISES = ("transition_noise", "diffusion", "observation_noise", "observation_variance")


def square(root: Array) -> Array:
    """A root (B, n, up to n) with columns of zeros, up to n."""
    missing = root.shape[1] - root.shape[2]
    return np.pad(root, [(0, 0), (0, 0), (0, missing)]) if missing else root


def roots(engine: Engine, covariances: Array) -> Array:
    """Of semidefinite matrices (items, steps, n, n). One that has overflowed gives NaN."""
    matrices = covariances.reshape(-1, *covariances.shape[2:])
    finite = np.isfinite(matrices).all(axis=(1, 2), keepdims=True)
    found = semidefinite.from_entries(engine, np.where(finite, matrices, 0.0))[0].root
    return square(np.where(finite, found, np.nan)).reshape(covariances.shape)


def has_hidden_mode(fields: Mapping[str, Field]) -> Array:
    """(items or 1): a constant system has an eigenvector whose readings cancel, so they never determine the state.

    The filter alone can miss one that decays, since its rounding in the other directions outlives it.
    """
    moves, sensor = (fields.get("transition") or fields["drift"])(slice(2)), fields["observation"](slice(2))
    if moves.shape[1] != 1 or sensor.shape[1] != 1 or moves.shape[2] == 1:
        return np.zeros(1, bool)
    try:
        modes = np.linalg.eig(moves[:, 0]).eigenvectors
    except np.linalg.LinAlgError:  # Entries near the end of a double's range. The filter then decides alone.
        return np.zeros(1, bool)
    seen, terms = np.abs(sensor[:, 0] @ modes), np.abs(sensor[:, 0]) @ np.abs(modes)
    return np.asarray(((seen <= ROUNDING * terms).all(axis=1) & terms.any(axis=1)).any(axis=1))


def intervals_of(times: Array, steps: slice) -> Array:
    """From each of these steps to the next."""
    return np.diff(times[:, steps.start : steps.stop + 1], axis=1)


def offset_of(fields: Mapping[str, Field], name: str, steps: slice, rows: int) -> Array:
    return fields[name](steps) if name in fields else np.zeros((1, 1, rows))


def chain_of(
    engine: Engine,
    y: Array,
    fields: Mapping[str, Field],
    states: int,
    times: Array | None,
    initial: tuple[Array, Array] | None,
) -> Chain:
    def observation(steps: slice) -> Linear:
        noise = fields.get("observation_noise") or fields["observation_variance"]
        offset = offset_of(fields, "observation_offset", steps, y.shape[2])
        return Linear(fields["observation"](steps), offset, noise(steps))

    def transition(steps: slice) -> Linear:
        offset = offset_of(fields, "transition_offset", steps, states)
        return Linear(fields["transition"](steps), offset, fields["transition_noise"](steps))

    moves = transition if times is None else partial(_over_intervals, engine, fields, times)
    return Chain(y, states, moves, observation, initial)


def _over_intervals(engine: Engine, fields: Mapping[str, Field], times: Array, steps: slice) -> Linear:
    drift, root, intervals = fields["drift"](steps), fields["diffusion"](steps), intervals_of(times, steps)
    which: Array | slice = slice(None)
    if len(intervals) == drift.shape[1] == root.shape[1] == 1:
        # Most real series have a few distinct intervals.
        distinct, which = np.unique(intervals[0], return_inverse=True)
        intervals = distinct[None]
    step = discretised(drift, root @ root.mT, intervals)
    offset = offset_of(fields, "transition_offset", steps, drift.shape[-1])
    offset = np.matvec(step.integral[:, which], offset) if "transition_offset" in fields else offset
    return Linear(step.transition[:, which], offset, roots(engine, step.noise)[:, which])
