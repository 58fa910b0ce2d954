"""The cost of each factor, and what it tells the variables in it.

A Gaussian factor is the vector node or the scalar node of `nodes/`, summed over its plates with weights: masks, and
the probabilities of its latent selector. Its `spread` is their S or R. A categorical factor costs −⟨ln probability⟩.
"""

import math
from collections.abc import Sequence
from functools import partial

from gaussnode.engines.protocol import Array
from gaussnode.models.graph import sums
from gaussnode.models.graph.beliefs import Beliefs
from gaussnode.models.graph.blocks import Block
from gaussnode.models.graph.gaussians import identity
from gaussnode.models.graph.model import CategoricalFactor, Factor, GaussianFactor, Graph, Sum, Variable
from gaussnode.models.graph.named import Axes, Axis, Named, twins, without
from gaussnode.nodes import scalar

# Past this a precision would overflow, and give NaN beside a weight of 0.
MOST_LOG_PRECISION = 600.0


def weights(beliefs: Beliefs, factor: Factor) -> list[Named]:
    return [beliefs.read(each) for each in (*factor.masks, factor.selector) if each]


def log_precision_moments(beliefs: Beliefs, terms: Sum) -> tuple[Named, Named]:
    return sums.mean(beliefs, terms), beliefs.algebra.total(sums.variance(beliefs, terms, [], terms.axes))


def learned_precision(beliefs: Beliefs, factor: GaussianFactor) -> list[Named]:
    """⟨τ⟩, ⟨Λ⟩ or ⟨exp v⟩, if it has one."""
    if (terms := factor.log_precision) is None:
        return [beliefs.read(factor.precision)] if factor.precision else []
    return [beliefs.kept(_expected_exp, terms, terms.latents)]


def _expected_exp(beliefs: Beliefs, terms: Sum) -> Named:
    xp = beliefs.algebra.xp

    def expected(v: Array, variance: Array) -> Array:
        return xp.exp(xp.minimum(v + 0.5 * variance, MOST_LOG_PRECISION))

    return beliefs.algebra.apply(expected, *log_precision_moments(beliefs, terms))


def spread(beliefs: Beliefs, factor: GaussianFactor, given: Sequence[Named], keep: Axes, paired: Axis | None) -> Named:
    """Σ given·⟨residual²⟩, which along a `paired` axis is a matrix."""
    algebra, loop = beliefs.algebra, factor.axes
    if factor in beliefs.assumed:
        diagonal = [identity(algebra, paired)] if paired else []
        return algebra.contract([*given, beliefs.assumed[factor], *diagonal], keep, loop)
    error = sums.mean(beliefs, factor.residual)
    squares = algebra.contract([*given, error, error.renamed(twins([paired] if paired else []))], keep, loop)
    return algebra.total([squares, *sums.variance(beliefs, factor.residual, given, keep, loop, paired)])


def message_to_precision(beliefs: Beliefs, factor: GaussianFactor) -> tuple[Named, Named]:
    """The count of observations and their spread, on the axes of the learned part of the precision."""
    selectors = [factor.selector.variable] if factor.selector else []
    counts = beliefs.kept(_counts, factor, selectors)
    if factor in beliefs.assumed:
        return counts, _scatter(beliefs, factor)
    return counts, beliefs.kept(_scatter, factor, factor.residual.latents + selectors)


def _counts(beliefs: Beliefs, factor: GaussianFactor) -> Named:
    matrix = (factor.paired, factor.paired.twin) if factor.paired else ()
    return beliefs.algebra.contract(weights(beliefs, factor), factor.precision_axes, without(factor.axes, matrix))


def _scatter(beliefs: Beliefs, factor: GaussianFactor) -> Named:
    given = [*weights(beliefs, factor), *map(beliefs.read, factor.known)]
    found = spread(beliefs, factor, given, factor.precision_axes, factor.paired)
    return beliefs.algebra.contract([found], found.axes, (), factor.constant)


def _normaliser(beliefs: Beliefs, factor: GaussianFactor) -> Named:
    """`cost_p` of each entry, had it no misfit."""
    algebra, logs = beliefs.algebra, [beliefs.read_log(each) for each in (*factor.known, factor.precision) if each]
    logs += [sums.mean(beliefs, factor.log_precision)] if factor.log_precision else []
    logs += [algebra.number(math.log(factor.constant))] if factor.constant != 1 else []
    return algebra.apply(partial(scalar.cost_p, algebra.xp, 0.0), algebra.total(logs))  # type: ignore[arg-type]


def _categorical_operands(beliefs: Beliefs, factor: CategoricalFactor, but: Variable | None = None) -> list[Named]:
    """The expected count of each entry of its probabilities is the product of these."""
    own = factor.variable
    if factor.is_transition and (transitions := beliefs.transitions(own)):
        return [transitions]
    readings = [*factor.masks, factor.selector, own.whole if own.latent else None]
    return [beliefs.read(each) for each in readings if each and each.variable is not but]


def cost_of(beliefs: Beliefs, factor: GaussianFactor | CategoricalFactor) -> Named:
    algebra = beliefs.algebra
    if isinstance(factor, CategoricalFactor):
        logs = beliefs.read_log(factor.probabilities)
        return algebra.contract([*_categorical_operands(beliefs, factor), logs], (), (), -1)
    found = message_to_precision(beliefs, factor)[1]
    misfit = algebra.contract([found, *learned_precision(beliefs, factor)], (), factor.precision_axes, 0.5)
    rest = algebra.contract([*weights(beliefs, factor), _normaliser(beliefs, factor)], (), factor.axes)
    return algebra.total([misfit, rest])


def costs_of(beliefs: Beliefs, owner: Graph | Block) -> list[Array]:
    """Of each of its factors."""
    return [cost_of(beliefs, each).values for each in owner.factors]


def message_to_categorical(beliefs: Beliefs, factor: GaussianFactor | CategoricalFactor, to: Variable) -> Named:
    """Minus the factor's cost for each of its values."""
    algebra, reading = beliefs.algebra, to.whole if factor.variable is to else factor.selector
    assert reading is not None
    if isinstance(factor, CategoricalFactor):
        operands = [*_categorical_operands(beliefs, factor, but=to), beliefs.read_log(factor.probabilities)]
        return beliefs.problem.scatter(algebra.contract(operands, reading.axes), reading.binding)
    masks = [beliefs.read(each) for each in factor.masks]
    given = [*masks, *map(beliefs.read, factor.known), *learned_precision(beliefs, factor)]
    misfit = spread(beliefs, factor, given, reading.axes, factor.paired)
    rest = algebra.contract([*masks, _normaliser(beliefs, factor)], reading.axes, factor.axes)
    logs = algebra.apply(lambda a, b: (-0.5 * factor.constant) * a - b, misfit, rest)
    return beliefs.problem.scatter(logs, reading.binding)


def message_to_dirichlet(beliefs: Beliefs, factor: CategoricalFactor) -> Named:
    reading = factor.probabilities
    counts = beliefs.algebra.contract(_categorical_operands(beliefs, factor), reading.axes)
    return beliefs.problem.scatter(counts, reading.binding)


def pulls_on(beliefs: Beliefs, block: Block, factors: Sequence[GaussianFactor], wary: bool = False) -> list[sums.Pull]:
    """`wary` takes a log-precision to be at least as well known as it will be once it fits the errors."""
    algebra, pulls = beliefs.algebra, []
    for factor in factors:
        if not set(block.variables).isdisjoint(factor.residual.latents):
            given = [*weights(beliefs, factor), *map(beliefs.read, factor.known), *learned_precision(beliefs, factor)]
            error = sums.mean(beliefs, factor.residual).renamed(twins([factor.paired] if factor.paired else []))
            pulls.append(
                sums.Pull(factor.residual, [*given, error], given, factor.constant, factor.axes, factor.paired)
            )
        elif factor.log_precision:
            # The scalar node's gradients: (misfit − 1)/2 by ⟨v⟩, and misfit/4 by Var v.
            (counts, found), axes = message_to_precision(beliefs, factor), factor.precision_axes
            misfit = algebra.contract([found, *learned_precision(beliefs, factor)], axes)
            curvature = algebra.apply(algebra.xp.maximum, misfit, counts) if wary else misfit
            excess = algebra.apply(lambda a, b: a - b, misfit, counts)
            pulls.append(sums.Pull(factor.log_precision, [excess], [curvature], 0.5, axes))
    return pulls


def node_costs(beliefs: Beliefs) -> dict[Variable, float]:
    """Each variable's own factors, less its entropy. A block's entropy goes to its first free variable by name."""
    problem = beliefs.problem
    costs = dict(problem.known_costs)
    for factor, cost in zip(problem.graph.factors, beliefs.planned(costs_of, problem.graph), strict=True):
        costs[factor.variable] += float(cost)
    for block in (each for each in problem.blocks if each.free):
        costs[min(block.free, key=lambda each: each.name)] -= float(beliefs.spreads[block].entropy)
    for variable, categorical in beliefs.categoricals.items():
        costs[variable] -= float(categorical.entropy) if variable.free else 0.0
    for variable, belief in beliefs.conjugates.items():
        costs[variable] += float(belief.divergence()) if variable.free else 0.0
    return costs
