"""One joint belief along a chain: a Gaussian one by block Cholesky, and a categorical one by forward-backward."""

import numpy as np

from gaussnode.beliefs.scalar import LOG_2PI
from gaussnode.engines.protocol import Array
from gaussnode.models.graph import chain_kernels
from gaussnode.models.graph.algebra import Algebra
from gaussnode.models.graph.blocks import Level
from gaussnode.models.graph.families import Categorical
from gaussnode.models.graph.gaussians import HalfPrecision, Spread, Vectors
from gaussnode.models.graph.model import Variable
from gaussnode.models.graph.named import Axes, Axis, Named, among, shape_of, twins, union, without
from gaussnode.models.graph.products import Pair


def _on_host(algebra: Algebra, named: Named, *groups: Axes) -> Array:
    return np.array(algebra.engine.download([algebra.grouped(named, *groups)])[0], np.float64, order="C")


def _on_device(algebra: Algebra, values: Array, *groups: Axes) -> Named:
    axes = union(*groups)
    return Named(algebra.engine.upload([values.reshape(shape_of(axes))])[0], axes)


class GaussianChain:
    def __init__(self, algebra: Algebra, level: Level, half: HalfPrecision, unknown: Vectors) -> None:
        """`unknown` is 0 at the entries that were seen."""
        (variable,), self.algebra = level.variables, algebra
        assert variable.chain is not None
        steps, entries = (variable.chain.along,), without(variable.axes, level.along)
        self.variable, self.groups = variable, (without(level.along, steps), steps, entries)
        pairs, matrices = (
            [Pair(variable, variable, each) for each in (False, True)],
            (*self.groups, tuple(twins(entries).values())),
        )
        own, self.links = (_on_host(algebra, half[pair], *matrices) for pair in pairs)
        self.inverses, count = own + own.mT, float(own[..., 0].size)
        self.unknown = _on_host(algebra, unknown[variable], *self.groups) if variable in unknown else None
        if (mask := self.unknown) is not None:
            both, count = mask[..., None] * mask[..., None, :], mask.sum()
            self.inverses = np.where(both > 0, self.inverses, np.eye(mask.shape[-1]))
            self.links[:, 1:] *= mask[:, 1:, :, None] * mask[:, :-1, None, :]
        entropy = 0.5 * (LOG_2PI + 1) * count - chain_kernels.factorise(self.inverses, self.links)
        covariance, lagged = np.zeros(own.shape), np.zeros(own.shape)
        chain_kernels.invert(self.inverses, self.links, covariance, lagged)
        found = (covariance if mask is None else covariance * both, lagged)
        covariances = {pair: _on_device(algebra, each, *matrices) for pair, each in zip(pairs, found, strict=True)}
        self.spread = Spread((), float(entropy), half, covariances)

    def step(self, gradients: Vectors) -> Vectors:
        vectors = _on_host(self.algebra, gradients[self.variable], *self.groups)
        vectors *= -1.0 if self.unknown is None else -self.unknown
        chain_kernels.solve(self.inverses, self.links, vectors)
        return {self.variable: _on_device(self.algebra, vectors, *self.groups)}


def categorical_chain(
    algebra: Algebra, variable: Variable, logs: Named, transitions: Named, before: Axis
) -> Categorical:
    """From each step's log-odds, and the logs of the `transitions`, whose axis `before` is the earlier step's value."""
    assert variable.chain is not None
    steps, over = (variable.chain.along,), variable.axes[-1:]
    series = without(variable.plates, steps)
    groups = (series if among(series, transitions.axes) else (), among(steps, transitions.axes), (before,), over)
    own, pairs = _on_host(algebra, logs, series, steps, over), _on_host(algebra, transitions, *groups)
    own -= own.max(axis=-1, keepdims=True)
    shares, counts = own.copy(), np.zeros(pairs.shape)
    normaliser = chain_kernels.forward_backward(shares, np.exp(pairs), variable.chain.is_start(), counts)
    entropy = float(normaliser - np.vdot(shares, own) - np.vdot(counts, pairs))
    mean = _on_device(algebra, np.ascontiguousarray(shares.transpose(2, 0, 1)), over, series, steps)
    return Categorical(mean, entropy, _on_device(algebra, counts, *groups))
