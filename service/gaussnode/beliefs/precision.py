"""Beliefs about a precision matrix: the Wishart, and Gammas on the diagonal."""

from typing import NamedTuple

from gaussnode.beliefs.covariance.base import Definite
from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.covariance.diagonal import Diagonal
from gaussnode.beliefs.divergence import spread_divergence
from gaussnode.beliefs.scalar import LOG_2PI, ratio_excess
from gaussnode.engines.protocol import Array, Engine

# From here on, the asymptotic series below are exact to rounding, and the plain forms cancel.
LARGE_SHAPE = 30.0


class PrecisionMoments(NamedTuple):
    """All that a node needs of a precision Λ: `noise` = ⟨Λ⟩⁻¹, and `log_det_gap` = ⟨ln|Λ|⟩ − ln|⟨Λ⟩| ≤ 0."""

    noise: Definite
    log_det_gap: Array

    def mean_log_det(self) -> Array:
        """⟨ln|Λ|⟩."""
        result: Array = self.log_det_gap - 2 * self.noise.half_log_det()
        return result


class Wishart(NamedTuple):
    """`dof` n (B) and `inverse_scale` V, with ⟨Λ⟩ = nV⁻¹."""

    dof: Array
    inverse_scale: Definite

    def moments(self) -> PrecisionMoments:
        """⟨ln|Λ|⟩ = Σ_{i<D} ψ((n − i)/2) + D ln 2 − ln|V|, which is ln|⟨Λ⟩| + Σ_{i<D} (ψ((n − i)/2) − ln(n/2))."""
        engine = self.inverse_scale.engine
        return PrecisionMoments(self.covariance(), engine.xp.sum(_log_gap(engine, *self._shapes()), axis=-1))

    def covariance(self) -> Dense:
        """⟨Λ⟩⁻¹."""
        engine, dof = self.inverse_scale.engine, self.dof[:, None, None]
        return Dense(engine, self.inverse_scale.matrix() / dof, self.inverse_scale.cholesky() / engine.xp.sqrt(dof))

    def divergence_from(self, prior: "Wishart") -> Array:
        """KL(self‖prior): the KL if their means agreed, plus (n₀/2)(tr R − D − ln|R|) for R = ⟨Λ⟩₀⁻¹⟨Λ⟩."""
        engine = self.inverse_scale.engine
        shape, offsets = self._shapes()
        shapes = engine.xp.sum(_shape_divergence(engine, shape, prior._shapes()[0], offsets), axis=-1)
        means = spread_divergence(prior.covariance(), self.covariance())
        return engine.xp.maximum(shapes, 0.0) + 0.5 * prior.dof * means

    def _shapes(self) -> tuple[Array, Array]:
        xp = self.inverse_scale.engine.xp
        return 0.5 * self.dof[:, None], 0.5 * xp.arange(self.inverse_scale.dimension, dtype=xp.float64)


class Gammas(NamedTuple):
    """Independent Gammas (B, D) on the diagonal, with ⟨λ⟩ = a/b and ⟨ln λ⟩ = ψ(a) − ln b."""

    concentration: Array
    rate: Array

    def moments(self, engine: Engine) -> PrecisionMoments:
        gap = engine.xp.sum(_log_gap(engine, self.concentration, 0.0), axis=-1)
        return PrecisionMoments(Diagonal(engine, self.rate / self.concentration), gap)

    def divergence_from(self, engine: Engine, prior: "Gammas") -> Array:
        shapes = _shape_divergence(engine, self.concentration, prior.concentration, 0.0)
        means = engine.fuse(ratio_excess)(self.concentration / self.rate, prior.concentration / prior.rate)
        return engine.xp.sum(engine.xp.maximum(shapes, 0.0) + prior.concentration * means, axis=-1)


def _log_gap(engine: Engine, shape: Array, offset: Array | float) -> Array:
    """ψ(shape − offset) − ln(shape)."""
    xp, a = engine.xp, shape - offset
    r = 1 / (a * a)
    series = -0.5 / a - r * (1 / 12 - r * (1 / 120 - r * (1 / 252 - r / 240))) + xp.log1p(-offset / shape)
    return xp.where(a > LARGE_SHAPE, series, engine.special.digamma(a) - xp.log(shape))


def _log_gamma_rest(engine: Engine, shape: Array, offset: Array | float) -> Array:
    """ln Γ(shape − offset) − shape·(ln(shape) − 1)."""
    xp, a = engine.xp, shape - offset
    r = 1 / (a * a)
    stirling = 0.5 * LOG_2PI + (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r / 1680))) / a
    series = stirling - (offset + 0.5) * xp.log(a) + shape * xp.log1p(-offset / shape) + offset
    return xp.where(a > LARGE_SHAPE, series, engine.special.gammaln(a) - shape * (xp.log(shape) - 1))


def _shape_divergence(engine: Engine, shape: Array, prior_shape: Array, offset: Array | float) -> Array:
    """The part of a Gamma or Wishart KL that is left when the two means agree."""
    rests = _log_gamma_rest(engine, prior_shape, offset) - _log_gamma_rest(engine, shape, offset)
    result: Array = (shape - prior_shape) * _log_gap(engine, shape, offset) + rests
    return result
