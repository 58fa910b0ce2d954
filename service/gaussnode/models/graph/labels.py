"""Where a latent selector starts. With all its values alike it would never leave that point."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from gaussnode.engines.protocol import Array
from gaussnode.models import kmeans
from gaussnode.models.graph.beliefs import Problem
from gaussnode.models.graph.beneath import data_beneath
from gaussnode.models.graph.model import Variable
from gaussnode.models.graph.named import Named, among, shape_of, size_of

KMEANS_RUNS = 5
# A value that starts from a few random entries gets this many, or in a chain this many steps.
SEED_ENTRIES, SEED_STEPS = 4, 15


def first_probabilities(problem: Problem, selector: Variable, attempt: int, random: np.random.Generator) -> Named:
    """One value for each entry, or none. Every other start is random: k-means misses classes that overlap."""
    count, size = size_of(selector.plates), selector.axes[-1].size
    seen = np.full(count, -1) if selector.data is None else np.nan_to_num(selector.data, nan=-1).astype(int).ravel()
    labels = np.full(count, -1)
    if len(np.unique(seen[seen >= 0])) < size:
        if attempt % 2 == 0 and (points := _features(problem, selector)) is not None:
            runs = 1 if attempt else KMEANS_RUNS
            # An entry with a null would seem to lie between clusters. In the first start it waits, if most are whole.
            is_whole = ~np.isnan(points).any(axis=1)
            used = is_whole if is_whole.mean() > 0.5 and not attempt else np.ones(count, bool)
            points, keep_going = np.nan_to_num(points[used]), problem.runner.watch.keep_going
            labels[used] = kmeans.nearest_centres(points, size, random, keep_going, runs)
            if (known := used & (seen >= 0)).any():
                agreement = np.bincount(labels[known] * size + seen[known], minlength=size**2).reshape(size, size)
                labels[used] = linear_sum_assignment(agreement, maximize=True)[1][labels[used]]
        else:
            labels = _seeded(selector, random)
    shares = 1.0 * (np.where(seen >= 0, seen, labels)[:, None] == np.arange(size))
    return problem.uploaded(shares.reshape(shape_of(selector.axes)), selector.axes)._replace(constant=False)


def _seeded(selector: Variable, random: np.random.Generator) -> Array:
    """A few entries for each value, and −1 for the rest. In a chain they are neighbours, which tend to be alike."""
    count, size = size_of(selector.plates), selector.axes[-1].size
    length = max(1, min(count // size, SEED_STEPS if selector.chain else SEED_ENTRIES))
    entries, labels = np.arange(count).reshape(shape_of(selector.plates)), np.full(count, -1)
    if selector.chain:
        entries = np.moveaxis(entries, selector.plates.index(selector.chain.along), -1).ravel()
    else:
        entries = random.permutation(count)
    for value, run in enumerate(random.permutation(count // length)[:size]):
        labels[entries[run * length : (run + 1) * length]] = value
    return labels


def _features(problem: Problem, selector: Variable) -> Array | None:
    for factor in problem.graph.gaussian_factors():
        if factor.selector and factor.selector.variable is selector:
            points = data_beneath(problem, factor.variable, factor.selector.binding[:-1])
            if points is not None:
                # Classes that share their mean differ in the size of their errors.
                return points if among(factor.choice, factor.residual.axes) else np.abs(points)
    return None
