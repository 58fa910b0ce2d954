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
from gaussnode.models.graph.named import Axes, Named
from gaussnode.models.graph.tape import call
from gaussnode.nodes import vector

# Stands for ln 0. Its exp is 0, and so is its product with a probability of 0.
IMPOSSIBLE = -1e30
# Past this shape of a prior, the plain form of the KL from it would lose over 1e-12 nats, so the slower one is used.
SHARP_PRIOR = 1e3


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

    @staticmethod
    def message(algebra: Algebra, variable: Variable, counts: Named, spread: Named) -> tuple[Array, ...]:
        """So many observations, whose expected squared errors add up to `spread`, as `updated` takes them."""
        return (algebra.whole(counts, variable.axes),)

    @classmethod
    @abstractmethod
    def updated(cls, algebra: Algebra, variable: Variable, *message: Array) -> Self:
        """The prior, after that message."""

    @abstractmethod
    def divergence(self) -> Array:
        """KL from the prior."""

    def coordinates(self) -> list[Array]:
        """Numbers that give a valid belief whatever they are."""
        return [self.xp.log(each) for each in self.parameters]

    def at(self, coordinates: list[Array]) -> Self:
        return type(self)(self.algebra, self.variable, *map(self.xp.exp, coordinates))

    def sharpness(self) -> list[Array]:
        """For each of `coordinates`, about one over the change that would move the belief by its own spread."""
        return [self.xp.sqrt(self.parameters[0])] * len(self.parameters)


def _halved(algebra: Algebra, named: Named, sign: int, *groups: Axes) -> Array:
    return algebra.grouped(algebra.contract([named], named.axes, (), sign / 2), *groups)


class Gamma(Conjugate):
    fields = ("concentration", "rate")

    def _moments(self) -> tuple[Named, Named]:
        (a, b), axes = self.parameters, self.variable.axes
        self._digammas = self.engine.special.digamma(a)
        return Named(a / b, axes), Named(self._digammas - self.xp.log(b), axes)

    @staticmethod
    def message(algebra: Algebra, variable: Variable, counts: Named, spread: Named) -> tuple[Array, ...]:
        return _halved(algebra, counts, 1, *zip(variable.axes)), _halved(algebra, spread, 1, *zip(variable.axes))

    @classmethod
    def updated(cls, algebra: Algebra, variable: Variable, *message: Array) -> Self:
        return cls(algebra, variable, variable.prior[0] + message[0], variable.prior[1] + message[1])

    def divergence(self) -> Array:
        xp, (a, b), (shape, rate) = self.xp, self.parameters, self.variable.prior
        if shape > SHARP_PRIOR:
            prior = precision.Gammas(xp.full((1, 1), shape), xp.full((1, 1), rate))
            own = precision.Gammas(xp.reshape(a, (1, -1)), xp.reshape(b, (1, -1)))
            return own.divergence_from(self.engine, prior)[0, ...]
        of_shape = (a - shape) * self._digammas - self.engine.special.gammaln(a) - a
        total = self.algebra.sum(of_shape + (shape * xp.log(b) + rate * self.mean.values))
        return total + a.size * (math.lgamma(shape) - shape * math.log(rate))

    def noise(self) -> Named:
        """⟨1/τ⟩. That soars as the concentration nears 1, so it is held to twice 1/⟨τ⟩."""
        a, b = self.parameters
        return Named(b / self.xp.maximum(a - 1, a / 2), self.variable.axes)


class Wishart(Conjugate):
    fields = ("dof", "inverse_scale")

    def _moments(self) -> tuple[Named, Named]:
        algebra, engine, (dof, scale), variable = self.algebra, self.engine, self.parameters, self.variable
        size = scale.shape[-1]
        self._dof, self._scale = algebra.reshape(dof, (-1,)), algebra.reshape(scale, (-1, size, size))
        self._lower = engine.cholesky(self._scale)
        self._shapes = 0.5 * (self._dof[:, None] - algebra.once(_offsets, size))
        self._digammas, self._log_pivots = (
            engine.special.digamma(self._shapes),
            self.xp.log(engine.diagonal(self._lower)),
        )
        logs = algebra.sum(self._digammas - 2 * self._log_pivots, -1) / size + math.log(2)
        mean = self._dof[:, None, None] * engine.gram(engine.invert_lower(self._lower).mT, "upper")
        return algebra.shaped(mean, variable.axes), algebra.shaped(logs, variable.plates)

    @staticmethod
    def message(algebra: Algebra, variable: Variable, counts: Named, spread: Named) -> tuple[Array, ...]:
        scatter = _halved(algebra, spread, -1, *zip(variable.axes))
        return call(symmetrised, scatter), _halved(algebra, counts, 1, *zip(variable.plates))

    @classmethod
    def updated(cls, algebra: Algebra, variable: Variable, *message: Array) -> Self:
        prior = algebra.once(_wishart_prior, variable)
        dof, scale = vector.wishart_parameters(prior, vector.PrecisionMessage(*message))
        return cls(algebra, variable, algebra.reshape(dof, message[1].shape), algebra.reshape(scale, message[0].shape))

    def divergence(self) -> Array:
        algebra, (dof, scale), size = self.algebra, self.variable.prior, self._scale.shape[-1]
        if dof > 2 * SHARP_PRIOR:
            own = precision.Wishart(self._dof, Dense(self.engine, self._scale, self._lower))
            return self.xp.sum(own.divergence_from(algebra.once(_wishart_prior, self.variable)))
        halves, means = (
            0.5 * self._dof[:, None],
            self.engine.diagonal(algebra.reshape(self.mean.values, self._scale.shape)),
        )
        of_shape = (halves - dof / 2) * self._digammas - self.engine.special.gammaln(self._shapes) - halves
        before: float = sum(math.lgamma((dof - index) / 2) for index in range(size)) - 0.5 * dof * size * math.log(
            scale
        )
        return algebra.sum(of_shape + (dof * self._log_pivots + scale / 2 * means)) + self._dof.size * before

    def coordinates(self) -> list[Array]:
        return [self.xp.log(self._dof - (self._scale.shape[-1] - 1)), self._lower]

    def at(self, coordinates: list[Array]) -> Self:
        logs, lower = coordinates
        own = self.xp.exp(logs) + (lower.shape[-1] - 1), lower @ lower.mT
        shaped = (self.algebra.reshape(new, old.shape) for new, old in zip(own, self.parameters, strict=True))
        return type(self)(self.algebra, self.variable, *shaped)

    def sharpness(self) -> list[Array]:
        rows = self.xp.sqrt(self._dof[:, None] / self.engine.diagonal(self._scale))
        return [self.xp.sqrt(self._dof), rows[..., None] * self.xp.ones(rows.shape[-1])]

    def noise(self) -> Named:
        """⟨Λ⁻¹⟩, held as a Gamma's is."""
        dof, scale = self.parameters
        return Named(scale / self.xp.maximum(dof - scale.shape[-1] - 1, dof / 2)[..., None, None], self.variable.axes)


def _offsets(algebra: Algebra, size: int) -> Array:
    return algebra.xp.arange(size, dtype=algebra.xp.float64)


def _wishart_prior(algebra: Algebra, variable: Variable) -> precision.Wishart:
    xp, (dof, scale) = algebra.xp, variable.prior
    eye = xp.eye(variable.axes[-1].size)[None, ...]
    return precision.Wishart(xp.full(1, dof), Dense(algebra.engine, scale * eye, math.sqrt(scale) * eye))


class Dirichlet(Conjugate):
    fields = ("concentration",)

    def _moments(self) -> tuple[Named, Named]:
        (a,), digamma, axes = self.parameters, self.engine.special.digamma, self.variable.axes
        self._totals = total = self.algebra.sum(a, -1)[..., None]
        return Named(a / total, axes), Named(digamma(a) - digamma(total), axes)

    @classmethod
    def updated(cls, algebra: Algebra, variable: Variable, *message: Array) -> Self:
        return cls(algebra, variable, variable.prior[0] + message[0])

    def divergence(self) -> Array:
        (a,), (prior,), gammaln = self.parameters, self.variable.prior, self.engine.special.gammaln
        before = math.lgamma(prior * a.shape[-1]) * self._totals.size
        entries = (a - prior) * self.log_mean.values - (gammaln(a) - math.lgamma(prior))
        return self.algebra.sum(entries) + (self.algebra.sum(gammaln(self._totals)) - before)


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
    totals = algebra.sum(shares, 0)
    shares /= totals
    entropy = algebra.sum(xp.log(totals)) - algebra.sum(algebra.engine.dot(shares, values))
    return Categorical(algebra.shaped(shares, axes), entropy)
