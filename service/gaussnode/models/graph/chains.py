"""One joint belief along a chain: a Gaussian one by block Cholesky, and a categorical one by forward-backward."""

import numpy as np

from gaussnode.beliefs.scalar import LOG_2PI
from gaussnode.engines.linear import outer
from gaussnode.engines.protocol import Array
from gaussnode.models.graph import chain_kernels
from gaussnode.models.graph.algebra import Algebra
from gaussnode.models.graph.blocks import Level
from gaussnode.models.graph.families import Categorical
from gaussnode.models.graph.gaussians import HalfPrecision, Spread, Vectors
from gaussnode.models.graph.model import Variable
from gaussnode.models.graph.named import Axes, Axis, Named, among, twins, union, without
from gaussnode.models.graph.products import Pair
from gaussnode.models.graph.tape import call


def _on_host(algebra: Algebra, values: Array) -> Array:
    return np.array(algebra.engine.download([values])[0], np.float64, order="C")


def _on_device(algebra: Algebra, values: Array, *groups: Axes) -> Named:
    return algebra.shaped(call(lambda each: algebra.engine.upload([each])[0], values), union(*groups))


class GaussianChain:
    def __init__(self, algebra: Algebra, level: Level, half: HalfPrecision, unknown: Vectors) -> None:
        """`unknown` is 0 at the entries that were seen."""
        (variable,), self.algebra = level.variables, algebra
        assert variable.chain is not None
        steps, entries = (variable.chain.along,), without(variable.axes, level.along)
        self.variable, self.groups = variable, (without(level.along, steps), steps, entries)
        pairs = [Pair(variable, variable, each) for each in (False, True)]
        matrices = (*self.groups, tuple(twins(entries).values()))
        self.mask = _on_host(algebra, algebra.grouped(unknown[variable], *self.groups)) if variable in unknown else None
        self.factors = call(
            _factorised, algebra, self.mask, *(algebra.grouped(half[each], *matrices) for each in pairs)
        )
        found = call(_inverted, self.mask, self.factors[0], self.factors[1])
        covariances = {pair: _on_device(algebra, found[at], *matrices) for at, pair in enumerate(pairs)}
        self.spread = Spread((), self.factors[2], half, covariances)

    def step(self, gradients: Vectors) -> Vectors:
        gradient = self.algebra.grouped(gradients[self.variable], *self.groups)
        step = call(_step, self.algebra, self.mask, self.factors[0], self.factors[1], gradient)
        return {self.variable: _on_device(self.algebra, step, *self.groups)}


def _factorised(algebra: Algebra, mask: Array | None, half: Array, lagged: Array) -> tuple[Array, Array, float]:
    """The results of `chain_kernels.factorise`, and the entropy."""
    own, links = _on_host(algebra, half), _on_host(algebra, lagged)
    inverses, count = np.add(own, own.mT, order="C"), float(own[..., 0].size)
    if mask is not None:
        inverses[...], count = np.where(outer(mask, mask) > 0, inverses, np.eye(mask.shape[-1])), mask.sum()
        links[:, 1:] *= outer(mask[:, 1:], mask[:, :-1])
    return inverses, links, float(0.5 * (LOG_2PI + 1) * count - chain_kernels.factorise(inverses, links))


def _inverted(mask: Array | None, inverses: Array, links: Array) -> tuple[Array, Array]:
    """The covariance of each step with itself, and with the one before."""
    covariance, lagged = np.zeros(links.shape), np.zeros(links.shape)
    chain_kernels.invert(inverses, links, covariance, lagged)
    return covariance if mask is None else covariance * outer(mask, mask), lagged


def _step(algebra: Algebra, mask: Array | None, inverses: Array, links: Array, gradient: Array) -> Array:
    vectors = _on_host(algebra, gradient)
    vectors *= -1.0 if mask is None else -mask
    chain_kernels.solve(inverses, links, vectors)
    return vectors


def categorical_chain(
    algebra: Algebra, variable: Variable, logs: Named, transitions: Named, before: Axis
) -> Categorical:
    """From each step's log-odds, and the logs of the `transitions`, whose axis `before` is the earlier step's value."""
    assert variable.chain is not None
    steps, over = (variable.chain.along,), variable.axes[-1:]
    series = without(variable.plates, steps)
    groups = (series if among(series, transitions.axes) else (), among(steps, transitions.axes), (before,), over)
    own = _on_host(algebra, algebra.grouped(logs, over, series, steps))
    pairs = _on_host(algebra, algebra.grouped(transitions, *groups))
    own -= own.max(axis=0)
    shares, counts = np.exp(own), np.zeros(pairs.shape)
    normaliser = chain_kernels.forward_backward(own, shares, np.exp(pairs), variable.chain.is_start(), counts)
    entropy = float(normaliser - np.vdot(shares, own) - np.vdot(counts, pairs))
    return Categorical(_on_device(algebra, shares, over, series, steps), entropy, _on_device(algebra, counts, *groups))
