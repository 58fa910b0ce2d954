"""Beliefs about a Gamma, a Wishart, a Dirichlet and a categorical, on named axes."""

import math
from abc import ABC, abstractmethod
from typing import Self

import numpy as np
from scipy.special import multigammaln

from gaussnode.beliefs import precision
from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.engines.linear import symmetrised
from gaussnode.engines.protocol import Array
from gaussnode.models.graph.algebra import Algebra
from gaussnode.models.graph.model import Variable
from gaussnode.models.graph.named import Named, shape_of, size_of
from gaussnode.nodes import vector

# Stands for ln 0. Its exp is 0, and so is its product with a probability of 0.
IMPOSSIBLE = -1e30


class Conjugate(ABC):
    """`parameters` are the fields of its posterior, in the order of the variable's axes."""

    fields: tuple[str, ...]
    mean: Named
    log_mean: Named
    """⟨ln⟩ of each entry. For a Wishart, each coordinate's share of ⟨ln|Λ|⟩."""

    def __init__(self, algebra: Algebra, variable: Variable, *parameters: Array) -> None:
        self.algebra, self.engine, self.xp = algebra, algebra.engine, algebra.xp
        self.variable, self.parameters = variable, parameters
        self.mean, self.log_mean = self._moments()

    @abstractmethod
    def _moments(self) -> tuple[Named, Named]: ...

    @classmethod
    @abstractmethod
    def updated(cls, algebra: Algebra, variable: Variable, counts: Named, spread: Named) -> Self:
        """The prior, after so many observations whose expected squared errors add up to `spread`."""

    @abstractmethod
    def divergence(self) -> Array:
        """KL from the prior."""

    def coordinates(self) -> list[Array]:
        """Numbers that give a valid belief whatever they are."""
        return [self.xp.log(each) for each in self.parameters]

    def at(self, coordinates: list[Array]) -> Self:
        return type(self)(self.algebra, self.variable, *(self.xp.exp(each) for each in coordinates))

    def sharpness(self) -> list[Array]:
        """For each of `coordinates`, about one over the change that would move the belief by its own spread."""
        return [self.xp.sqrt(self.parameters[0])] * len(self.parameters)


class Gamma(Conjugate):
    fields = ("concentration", "rate")

    def _moments(self) -> tuple[Named, Named]:
        (a, b), axes = self.parameters, self.variable.axes
        return Named(a / b, axes), Named(self.engine.special.digamma(a) - self.xp.log(b), axes)

    @classmethod
    def updated(cls, algebra: Algebra, variable: Variable, counts: Named, spread: Named) -> Self:
        added = (0.5 * algebra.whole(each, variable.axes) for each in (counts, spread))
        return cls(algebra, variable, *(prior + each for prior, each in zip(variable.prior, added, strict=True)))

    def divergence(self) -> Array:
        own = precision.Gammas(*(self.xp.reshape(each, (1, -1)) for each in self.parameters))
        prior = precision.Gammas(*(self.xp.full((1, 1), each) for each in self.variable.prior))
        return own.divergence_from(self.engine, prior)[0, ...]

    def noise(self) -> Named:
        """⟨1/τ⟩. That soars as the concentration nears 1, so it is held to twice 1/⟨τ⟩."""
        a, b = self.parameters
        return Named(b / self.xp.maximum(a - 1, a / 2), self.variable.axes)


class Wishart(Conjugate):
    fields = ("dof", "inverse_scale")

    def _moments(self) -> tuple[Named, Named]:
        xp, (dof, scale), variable = self.xp, self.parameters, self.variable
        size = variable.axes[-1].size
        self.batch = precision.Wishart(xp.reshape(dof, (-1,)), Dense(self.engine, xp.reshape(scale, (-1, size, size))))
        moments = self.batch.moments()
        mean, logs = moments.noise.inverse.matrix(), moments.mean_log_det() / size
        return Named(xp.reshape(mean, scale.shape), variable.axes), Named(xp.reshape(logs, dof.shape), variable.plates)

    @staticmethod
    def _prior(algebra: Algebra, variable: Variable) -> precision.Wishart:
        xp, (dof, scale) = algebra.xp, variable.prior
        eye = xp.eye(variable.axes[-1].size)[None, ...]
        return precision.Wishart(xp.full(1, dof), Dense(algebra.engine, scale * eye, math.sqrt(scale) * eye))

    @classmethod
    def updated(cls, algebra: Algebra, variable: Variable, counts: Named, spread: Named) -> Self:
        scatter, rows = algebra.whole(spread, variable.axes), algebra.whole(counts, variable.plates)
        message = vector.PrecisionMessage(-0.5 * symmetrised(scatter), 0.5 * rows)
        scale = variable.prior[1] * algebra.xp.eye(scatter.shape[-1]) - 2 * message.phi1
        return cls(algebra, variable, variable.prior[0] + 2 * message.phi2, scale)

    def divergence(self) -> Array:
        return self.xp.sum(self.batch.divergence_from(self._prior(self.algebra, self.variable)))

    def coordinates(self) -> list[Array]:
        excess = self.batch.dof - (self.batch.inverse_scale.dimension - 1)
        return [self.xp.log(excess), self.batch.inverse_scale.cholesky()]

    def at(self, coordinates: list[Array]) -> Self:
        xp, (logs, lower) = self.xp, coordinates
        own = xp.exp(logs) + (lower.shape[-1] - 1), self.engine.gram(lower)
        shaped = (xp.reshape(new, old.shape) for new, old in zip(own, self.parameters, strict=True))
        return type(self)(self.algebra, self.variable, *shaped)

    def sharpness(self) -> list[Array]:
        root = self.xp.sqrt(self.batch.dof)
        return [root, (root[:, None] / self.xp.sqrt(self.batch.inverse_scale.diagonal()))[..., None]]

    def noise(self) -> Named:
        """⟨Λ⁻¹⟩, held as a Gamma's is."""
        dof, scale = self.parameters
        return Named(scale / self.xp.maximum(dof - scale.shape[-1] - 1, dof / 2)[..., None, None], self.variable.axes)


class Dirichlet(Conjugate):
    fields = ("concentration",)

    def _moments(self) -> tuple[Named, Named]:
        (a,), digamma, axes = self.parameters, self.engine.special.digamma, self.variable.axes
        total = self.xp.sum(a, axis=-1, keepdims=True)
        return Named(a / total, axes), Named(digamma(a) - digamma(total), axes)

    @classmethod
    def updated(cls, algebra: Algebra, variable: Variable, counts: Named, spread: Named) -> Self:
        return cls(algebra, variable, variable.prior[0] + algebra.whole(counts, variable.axes))

    def divergence(self) -> Array:
        xp, (a,), (prior,), gammaln = self.xp, self.parameters, self.variable.prior, self.engine.special.gammaln
        before = math.lgamma(prior * a.shape[-1]) * size_of(self.variable.plates)
        entries = (a - prior) * self.log_mean.values - (gammaln(a) - math.lgamma(prior))
        return xp.sum(entries) + (xp.sum(gammaln(xp.sum(a, axis=-1))) - before)


CONJUGATES: dict[str, type[Conjugate]] = {"gamma": Gamma, "wishart": Wishart, "dirichlet": Dirichlet}


def cost_of_data(variable: Variable) -> float:
    """−ln p of an observed Gamma, Wishart or Dirichlet, and otherwise 0."""
    if (x := variable.data) is None or variable.family not in CONJUGATES:
        return 0.0
    if variable.family == "gamma":
        a, b = variable.prior
        return float(np.sum(b * x - (a - 1) * np.log(x) + (math.lgamma(a) - a * math.log(b))))
    size = x.shape[-1]
    if variable.family == "dirichlet":
        (a,) = variable.prior
        return float(np.sum(size * math.lgamma(a) - math.lgamma(size * a) - (a - 1) * np.log(x).sum(axis=-1)))
    dof, scale = variable.prior
    normaliser = multigammaln(dof / 2, size) - 0.5 * dof * size * math.log(scale / 2)
    return float(np.sum(0.5 * (scale * np.linalg.trace(x) - (dof - size - 1) * np.linalg.slogdet(x)[1]) + normaliser))


class Categorical:
    """`mean` is the probabilities. A chain also has `transitions`, the expected count of each pair of steps."""

    def __init__(self, mean: Named, entropy: Array | float = math.nan, transitions: Named | None = None) -> None:
        self.mean, self.entropy, self.transitions = mean, entropy, transitions


def from_log_odds(algebra: Algebra, variable: Variable, logs: Named) -> Categorical:
    xp, axes = algebra.xp, (variable.axes[-1], *variable.plates)
    values = algebra.grouped(logs, axes[:1], axes[1:])
    values = values - xp.max(values, axis=0)
    # Products with a smaller share would reach the subnormal numbers, which are slow.
    shares = xp.exp(xp.maximum(values, xp.full((), -300.0))) * xp.astype(values > -300.0, xp.float64)
    totals = xp.sum(shares, axis=0)
    shares /= totals
    entropy = xp.sum(xp.log(totals)) - xp.sum(algebra.engine.dot(shares, values))
    return Categorical(Named(xp.reshape(shares, shape_of(axes)), axes), entropy)
