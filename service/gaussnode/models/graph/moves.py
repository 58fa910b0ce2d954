"""States that sweeps do not reach: two values of a selector as one, a product less a factor, or new choices."""

from collections.abc import Iterator
from operator import sub

import numpy as np

from gaussnode.models.graph import costs
from gaussnode.models.graph.beliefs import Beliefs
from gaussnode.models.graph.families import Categorical, from_log_odds
from gaussnode.models.graph.gaussians import identity
from gaussnode.models.graph.model import GaussianFactor, Graph, Variable, bound_axes
from gaussnode.models.graph.named import Named, among, shape_of, size_of, twins, without
from gaussnode.models.graph.symmetries import Turned
from gaussnode.models.graph.updates import log_odds, update

MERGES_TRIED = 3
# Log-odds are multiplied by this, since nulls that follow a blend of values suit none of them.
DECISIVE = 100.0
# A value with fewer entries than this is gone already, as is a factor whose means are this small beside their sds.
EMPTY, FAINT = 0.5, 1e-3
# A factor whose squared means are so many times their variances is needed.
STRONG = 20.0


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


def choosing_with_nulls(graph: Graph) -> Iterator[GaussianFactor]:
    """The mixtures of vectors whose nulls are latent."""
    for factor in graph.gaussian_factors():
        own, is_chosen = factor.variable, factor.selector and factor.selector.variable.free
        if is_chosen and own.latent and own.has_nulls and own.over and not own.chain:
            yield factor


def rechosen(beliefs: Beliefs, factor: GaussianFactor) -> Beliefs:
    """Each entry takes the value of its selector that suits it best once its nulls have followed that value.

    Sweeps cannot: the nulls are filled to suit the present value, and then speak for it.
    """
    assert factor.selector is not None
    problem, algebra, xp = beliefs.problem, beliefs.algebra, beliefs.algebra.xp
    own, (selector, binding), block = factor.variable, factor.selector, problem.block_of[factor.variable]
    over, values = selector.axes[-1], algebra.positions(selector.axes[-1])
    # The entropy of the nulls, but for a constant: a seen coordinate counts as a variance of 1.
    seen = algebra.apply(
        lambda unknown, same: (1 - unknown) * same, problem.unknown[own], identity(algebra, own.axes[-1])
    )
    logs = [log_odds(beliefs, selector, but=factor)]
    for value in range(over.size):
        trial, chosen = beliefs.copy(), algebra.apply(lambda each, at=value: xp.astype(each == at, xp.float64), values)
        trial.categoricals[selector] = Categorical(Named(algebra.whole(chosen, selector.axes), selector.axes))
        update(trial, block)
        matrices = algebra.grouped(
            algebra.total([trial.variance(own, own.over), seen]), own.plates, own.axes[-1:], (own.axes[-1].twin,)
        )
        halves = xp.sum(xp.log(algebra.engine.diagonal(algebra.engine.cholesky(matrices))), axis=-1)
        entropy = algebra.contract(
            [Named(xp.reshape(halves, shape_of(own.plates)), own.plates)], bound_axes(binding[:-1])
        )
        gains = algebra.total(
            [costs.message_to_categorical(trial, factor, selector), problem.scatter(entropy, binding[:-1])]
        )
        logs.append(algebra.contract([gains, chosen], selector.axes))
    total = algebra.total(logs)
    trial = beliefs.copy()
    trial.categoricals[selector] = from_log_odds(algebra, selector, Named(DECISIVE * total.values, total.axes))
    update(trial, block)
    return trial


def centred(beliefs: Beliefs, members: list[Turned]) -> Iterator[Beliefs]:
    """With the mean of one side of a product at 0, if something that is added to the product can take that up."""
    algebra, problem, turned = beliefs.algebra, beliefs.problem, [each.variable for each in members]
    for own in (each for each in turned if each.plates):
        children = (each for each in problem.block_of[own].factors if each.variable is not own)
        added = (each for factor in children for each in factor.residual.latents if each.free and each not in turned)
        offsets = dict.fromkeys(problem.block_of[each] for each in added if not among(each.axes, own.plates))
        if offsets:
            trial, mean = beliefs.copy(), beliefs.means[own]
            average = algebra.contract([mean], without(own.axes, own.plates), (), 1 / size_of(own.plates))
            trial.means[own] = algebra.apply(sub, mean, average)
            for block in offsets:
                update(trial, block)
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
    if (live := (strengths > FAINT) & (strengths < STRONG)).any():
        trial, kept = (
            beliefs.copy(),
            runner.to_device(1.0 * (np.arange(size) != np.where(live, strengths, np.inf).argmin())),
        )
        for variable, axis in ((each.variable, axis) for each in members for axis in (each.axis, each.plate) if axis):
            trial.means[variable] = algebra.apply(lambda a, b: a * b, trial.means[variable], Named(kept, (axis,)))
        yield trial
