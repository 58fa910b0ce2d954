"""What the beliefs say of each variable: its own moments, and for a null that was integrated out, its parents'."""

from operator import mul, sub

import numpy as np

from gaussnode.models.graph import costs, sums
from gaussnode.models.graph.beliefs import Beliefs
from gaussnode.models.graph.families import Gamma, Wishart
from gaussnode.models.graph.gaussians import identity
from gaussnode.models.graph.model import CategoricalFactor, GaussianFactor, Graph, Variable
from gaussnode.models.graph.named import Axis, Named, twins

# The noise of a vague log-precision is held finite while it is weighted. Past this, it has overflowed.
VAST = 1e230


def gaussian_moments(
    beliefs: Beliefs, graph: Graph, variable: Variable, paired: Axis | None = None
) -> tuple[Named, Named]:
    """Its mean, and its variance or its covariance along the `paired` axis. A seen entry is its data, with none.

    `graph` has all its rows, where that of the beliefs may have pooled them.
    """
    algebra = beliefs.algebra
    mean, spread = (
        beliefs.read(variable.whole),
        beliefs.variance(variable, paired) if variable.latent else algebra.number(0),
    )
    factors = [each for each in graph.gaussian_factors() if each.variable is variable and not variable.chain]
    if not (factors and factors[0].masks):
        return mean, spread
    predicted, seen = _predicted(beliefs, factors[0], paired), beliefs.read(factors[0].masks[0])
    either = algebra.apply(algebra.xp.maximum, seen, seen.renamed(twins([paired] if paired else [])))

    def chosen(mask: Named, own: Named, other: Named) -> Named:
        return algebra.apply(lambda a, b, c: algebra.xp.where(a > 0, b, c), mask, own, other)

    return chosen(seen, mean, predicted[0]), chosen(either, spread, predicted[1])


def _predicted(beliefs: Beliefs, factor: GaussianFactor, paired: Axis | None) -> tuple[Named, Named]:
    """From its parents. Under a selector it is a mixture, whose variance includes that of its components' means."""
    algebra, axes, copies = beliefs.algebra, factor.variable.axes, twins([paired] if paired else [])
    shares, keep = [beliefs.read(factor.selector)] if factor.selector else [], (*axes, *copies.values())
    # Where it is integrated out, the variable itself is 0 in the residual.
    errors = sums.mean(beliefs, factor.residual)
    average = algebra.contract([*shares, errors], axes)
    apart = algebra.apply(sub, errors, average)
    parts = sums.variance(beliefs, factor.residual, shares, keep, factor.axes, paired)
    parts.append(algebra.contract([*shares, apart, apart.renamed(copies)], keep))
    parts.append(algebra.contract([*shares, *_noise(beliefs, factor, paired)], keep, (), 1 / factor.constant))
    spread = algebra.apply(lambda each: algebra.xp.where(each > VAST, algebra.xp.inf, each), algebra.total(parts))
    if paired:
        spread = algebra.apply(
            lambda a, b: (a + b) / 2, spread, spread.renamed({paired: paired.twin, paired.twin: paired})
        )
    return algebra.apply(sub, beliefs.read(factor.variable.whole), average), spread


def _noise(beliefs: Beliefs, factor: GaussianFactor, paired: Axis | None) -> list[Named]:
    """The expected inverse of the precision is the product of these, over its constant."""
    algebra, problem, xp = beliefs.algebra, beliefs.problem, beliefs.algebra.xp
    parts = [algebra.apply(lambda each: 1 / each, beliefs.read(each)) for each in factor.known]
    parts += [identity(algebra, paired)] if paired and not factor.paired else []
    if factor.log_precision:
        moments = costs.log_precision_moments(beliefs, factor.log_precision)
        parts.append(
            algebra.apply(
                lambda v, variance: xp.exp(xp.minimum(0.5 * variance - v, costs.MOST_LOG_PRECISION)), *moments
            )
        )
    if reading := factor.precision:
        own, belief = reading.variable, beliefs.conjugates.get(reading.variable)
        if isinstance(belief, Gamma | Wishart):
            noise = belief.noise()
        else:
            assert own.data is not None
            noise = problem.uploaded(np.linalg.inv(own.data) if factor.paired else 1 / own.data, own.axes)
        diagonal = {factor.paired.twin: factor.paired} if factor.paired and not paired else {}
        parts.append(problem.gather(noise, reading.replaced(diagonal).binding))
    return parts


def probabilities(beliefs: Beliefs, variable: Variable) -> Named:
    if variable.latent:
        return beliefs.mean(variable)
    algebra, problem, over = beliefs.algebra, beliefs.problem, variable.axes[-1]
    (factor,) = (each for each in problem.graph.factors if each.variable is variable)
    assert isinstance(factor, CategoricalFactor)
    reading = factor.probabilities
    unpicked = reading._replace(binding=tuple((axis, over if axis is over else to) for axis, to in reading.binding))
    predicted = algebra.contract([beliefs.read(each) for each in (unpicked, factor.selector) if each], variable.axes)
    seen, own = beliefs.read(factor.masks[0]), algebra.equal(problem.data(variable), algebra.positions(over))
    return algebra.total([algebra.apply(mul, seen, own), algebra.apply(lambda a, b: (1 - a) * b, seen, predicted)])
