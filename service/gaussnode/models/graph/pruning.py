"""Simpler states to try once sweeps have stalled: two values of a selector as one, or a product less a factor."""

from collections.abc import Iterator

import numpy as np

from gaussnode.models.graph.beliefs import Beliefs
from gaussnode.models.graph.families import Categorical
from gaussnode.models.graph.model import Variable
from gaussnode.models.graph.named import Named, twins
from gaussnode.models.graph.symmetries import Turned

MERGES_TRIED = 3
# A value with fewer entries than this is gone already, as is a factor whose means are this small beside their sds.
EMPTY, FAINT = 0.5, 1e-3


def merged(beliefs: Beliefs, selector: Variable) -> Iterator[Beliefs]:
    """The pairs of values whose probabilities overlap most."""
    algebra, runner, shares = beliefs.algebra, beliefs.problem.runner, beliefs.mean(selector)
    over = selector.axes[-1]
    other = shares.renamed(twins([over]))
    overlaps = runner.to_host(algebra.laid(algebra.contract([shares, other], (over, over.twin)), (over, over.twin)))
    counts = overlaps.sum(axis=1)
    live = np.flatnonzero(counts > EMPTY)
    first, second = (live[each] for each in np.triu_indices(len(live), 1))
    closeness = overlaps[first, second] / np.minimum(counts[first], counts[second])
    for pair in np.argsort(-closeness, kind="stable")[:MERGES_TRIED]:
        kept, gone = sorted((first[pair], second[pair]), key=lambda each: -counts[each])
        moves, trial = np.eye(over.size), beliefs.copy()
        moves[:, gone] = moves[:, kept]
        joined = algebra.contract([Named(runner.to_device(moves), (over, over.twin)), other], shares.axes)
        trial.categoricals[selector] = Categorical(joined)
        yield trial


def thinned(beliefs: Beliefs, members: list[Turned]) -> Iterator[Beliefs]:
    """With the means of the weakest factor at 0."""
    algebra, runner, size = beliefs.algebra, beliefs.problem.runner, members[0].axis.size
    strengths = np.full(size, np.inf)
    for own in (each for each in members if each.plate is None):
        mean, axes = beliefs.means[own.variable], own.variable.axes
        parts = (algebra.contract(each, (own.axis,), axes) for each in ([mean, mean], [beliefs.variance(own.variable)]))
        signal, doubt = (runner.to_host(algebra.whole(each, (own.axis,))) for each in parts)
        strengths = np.minimum(strengths, signal / doubt)
    if (live := strengths > FAINT).any():
        trial, kept = (
            beliefs.copy(),
            runner.to_device(1.0 * (np.arange(size) != np.where(live, strengths, np.inf).argmin())),
        )
        for variable, axis in ((each.variable, axis) for each in members for axis in (each.axis, each.plate) if axis):
            trial.means[variable] = algebra.apply(lambda a, b: a * b, trial.means[variable], Named(kept, (axis,)))
        yield trial
