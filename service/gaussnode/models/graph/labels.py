"""Where a latent selector starts. With all its values alike it would never leave that point."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from gaussnode.engines.protocol import Array
from gaussnode.models import kmeans
from gaussnode.models.graph.beliefs import Problem
from gaussnode.models.graph.model import GaussianFactor, Variable, bound_axes
from gaussnode.models.graph.named import Named, among, shape_of, size_of, twins, without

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
            labels = kmeans.nearest_centres(points, size, random, problem.runner.watch.keep_going, runs)
            if (known := seen >= 0).any():
                agreement = np.bincount(labels[known] * size + seen[known], minlength=size**2).reshape(size, size)
                labels = linear_sum_assignment(agreement, maximize=True)[1][labels]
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
    """(entries, columns): the standardised data of the nearest observed Gaussian beneath each entry."""
    algebra, graph = problem.algebra, problem.graph
    for factor in (each for each in graph.gaussian_factors() if each.selector and each.selector.variable is selector):
        assert factor.selector is not None
        binding, beneath = factor.selector.binding[:-1], [factor.variable]
        for variable in beneath:
            if variable.data is None or without(bound_axes(binding), variable.axes):
                beneath += [each.variable for each in graph.factors_with[variable] if each.variable not in beneath]
                continue
            columns = twins(without(variable.axes, bound_axes(binding)))
            whole = binding + tuple((twin, axis) for axis, twin in columns.items())
            seen = problem.uploaded(1.0 * ~np.isnan(variable.data), variable.axes)
            sums, counts = (
                problem.runner.to_host(
                    algebra.grouped(problem.scatter(each, whole), selector.plates, (*columns.values(),))
                )
                for each in (problem.data(variable), seen)
            )
            points = np.where(counts > 0, sums / counts - sums.sum(axis=0) / counts.sum(axis=0), 0.0)
            points /= np.maximum(points.std(axis=0), 1e-300)
            return points if _selects_a_mean(factor) else np.abs(points)
    return None


def _selects_a_mean(factor: GaussianFactor) -> bool:
    return bool(among(factor.choice, factor.residual.axes))
