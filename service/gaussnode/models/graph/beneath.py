"""The data beneath a latent variable, from which it can start."""

import numpy as np

from gaussnode.engines.protocol import Array
from gaussnode.models.graph.beliefs import Problem
from gaussnode.models.graph.model import Binding, Variable, bound_axes
from gaussnode.models.graph.named import shape_of, size_of, twins, without

# A chain's start looks at so many columns for each coordinate of its state, and at no more than MOST_COLUMNS.
COLUMNS_EACH, MOST_COLUMNS = 4, 512


def data_beneath(problem: Problem, top: Variable, binding: Binding) -> Array | None:
    """The data of `top` or its nearest observed descendant, as (entries, columns).

    It is averaged for each entry and standardised, with NaN where an entry has none.
    """
    algebra, plates, beneath = problem.algebra, tuple(axis for axis, _ in binding), [top]
    for variable in beneath:
        if variable.data is None or variable.family != "gaussian" or without(bound_axes(binding), variable.axes):
            beneath += [each.variable for each in problem.graph.factors_with[variable] if each.variable not in beneath]
            continue
        columns = twins(without(variable.axes, bound_axes(binding)))
        whole = binding + tuple((twin, axis) for axis, twin in columns.items())
        seen = problem.uploaded(1.0 * ~np.isnan(variable.data), variable.axes)
        parts = (problem.scatter(each, whole) for each in (problem.data(variable), seen))
        sums, counts = algebra.engine.download([algebra.grouped(each, plates, (*columns.values(),)) for each in parts])
        points = np.where(counts > 0, sums / counts - sums.sum(axis=0) / counts.sum(axis=0), 0.0)
        return np.where(counts > 0, points / np.maximum(points.std(axis=0), 1e-300), np.nan)
    return None


def first_states(problem: Problem, chain: Variable, random: np.random.Generator) -> Array | None:
    """The principal components of a window of readings, scaled so that their own steps have unit noise.

    One reading alone would not show a state with more coordinates than it has, such as a cycle's.
    """
    assert chain.chain is not None
    steps, size = chain.plates.index(chain.chain.along), size_of(chain.axes[len(chain.plates) :])
    points = data_beneath(problem, chain, chain.whole.binding[: len(chain.plates)])
    if points is None or max(points.shape[1], COLUMNS_EACH * size) > MOST_COLUMNS:
        return None
    readings, lags = (
        np.nan_to_num(points).reshape(*shape_of(chain.plates), -1),
        -(-COLUMNS_EACH * size // points.shape[1]),
    )
    window = np.concatenate([np.roll(readings, lag - lags // 2, steps) for lag in range(lags)], axis=-1)
    flat = window.reshape(len(points), -1)
    # A little noise keeps the coordinates that the data does not need from being exactly 0, or alike.
    states = window @ np.linalg.eigh(flat.T @ flat)[1][:, : -size - 1 : -1]
    states += 0.01 * random.normal(size=states.shape)
    now, before = (each.reshape(-1, size) for each in (states, np.roll(states, 1, steps)))
    noise = now - before @ np.linalg.lstsq(before, now)[0]
    strengths, axes = np.linalg.eigh(noise.T @ noise / len(noise))
    whitened: Array = states @ (axes / np.sqrt(np.maximum(strengths, 1e-4)))
    return whitened.reshape(shape_of(chain.axes))
