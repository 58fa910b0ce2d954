"""Beliefs about a precision matrix, and the divergences between them."""

from typing import NamedTuple

from gaussnode.errors import Place
from gaussnode.maths import checks
from gaussnode.maths.arrays import EPSILON, LOG_2PI, refuse_items
from gaussnode.maths.definite import Definite, Diagonal, Factored
from gaussnode.maths.engine import Array, Engine
from gaussnode.maths.gaussian.divergence import ratio_excess, spread_divergence

# From here on, the asymptotic series below are exact to rounding, and the plain forms cancel.
LARGE_SHAPE = 30.0


class Expected(NamedTuple):
    """All that a node needs of a precision: ⟨Λ⟩⁻¹, and `gap` = ⟨ln|Λ|⟩ − ln|⟨Λ⟩|, which is at most 0."""

    covariance: Definite
    gap: Array

    def mean_log_det(self) -> Array:
        result: Array = self.gap - 2 * self.covariance.half_log_det()
        return result


class Wishart(NamedTuple):
    """`dof` n (B) and V, with ⟨Λ⟩ = nV⁻¹."""

    dof: Array
    inverse_scale: Definite

    def expected(self) -> Expected:
        """⟨ln|Λ|⟩ = Σ_{i<D} ψ((n − i)/2) + D ln 2 − ln|V|."""
        engine = self.inverse_scale.engine
        return Expected(self.covariance(), engine.xp.sum(_log_gap(engine, *self._shapes()), axis=-1))

    def covariance(self) -> Factored:
        """⟨Λ⟩⁻¹."""
        engine, dof = self.inverse_scale.engine, self.dof[:, None, None]
        lower = self.inverse_scale.cholesky() / engine.xp.sqrt(dof)
        return Factored(engine, lower, matrix=self.inverse_scale.matrix() / dof, checked=True)

    def divergence_from(self, prior: "Wishart") -> Array:
        """That of two Wisharts with the same mean, plus (n₀/2)(tr R − D − ln|R|) for R = ⟨Λ⟩₀⁻¹⟨Λ⟩."""
        engine = self.inverse_scale.engine
        shape, offsets = self._shapes()
        shapes = engine.xp.sum(_shape_divergence(engine, shape, prior._shapes()[0], offsets), axis=-1)
        means = spread_divergence(engine, prior.covariance(), self.covariance())
        total: Array = engine.xp.maximum(shapes, 0.0) + 0.5 * prior.dof * means
        return total

    def _shapes(self) -> tuple[Array, Array]:
        xp = self.inverse_scale.engine.xp
        return 0.5 * self.dof[:, None], 0.5 * xp.arange(self.inverse_scale.dimension, dtype=xp.float64)


class Gammas(NamedTuple):
    """Independent Gammas (B, D) on the diagonal, with ⟨λ⟩ = a/b and ⟨ln λ⟩ = ψ(a) − ln b."""

    concentration: Array
    rate: Array

    @property
    def shared(self) -> bool:
        return bool(self.concentration.shape[0] == self.rate.shape[0] == 1)

    def read(self, engine: Engine) -> Expected:
        gap = engine.xp.sum(_log_gap(engine, self.concentration, 0.0), axis=-1)
        return Expected(Diagonal(engine, self.rate / self.concentration), gap)

    def divergence_from(self, engine: Engine, prior: "Gammas") -> Array:
        shapes = _shape_divergence(engine, self.concentration, prior.concentration, 0.0)
        means = ratio_excess(engine, self.concentration / self.rate, prior.concentration / prior.rate)
        total: Array = engine.xp.sum(engine.xp.maximum(shapes, 0.0) + prior.concentration * means, axis=-1)
        return total


class GivenWishart(NamedTuple):
    dof: Array
    inverse_scale: Array
    place: Place

    @property
    def shared(self) -> bool:
        return bool(self.dof.shape[0] == self.inverse_scale.shape[0] == 1)

    def wishart(self, engine: Engine) -> Wishart:
        return Wishart(self.dof, checks.read_definite(engine, self.inverse_scale, self.place))

    def read(self, engine: Engine) -> Expected:
        return self.wishart(engine).expected()


class GivenPrecision(NamedTuple):
    """⟨Λ⟩, with ⟨ln|Λ|⟩ unless it is known exactly."""

    mean: Array
    place: Place
    mean_log_det: Array | None = None
    log_det_place: Place = Place("")

    @property
    def shared(self) -> bool:
        return bool(self.mean.shape[0] == 1)

    def read(self, engine: Engine) -> Expected:
        xp = engine.xp
        precision = checks.read_definite(engine, self.mean, self.place)
        if self.mean_log_det is None:
            return Expected(precision.inverse, xp.zeros(1))
        gap = self.mean_log_det - 2 * precision.half_log_det()
        rounding = 1e-6 + 4 * EPSILON * precision.dimension * precision.conditioning()
        reason = (
            "mean_log_det is above the log-determinant of `mean`, which no distribution allows. Send ⟨ln|Λ|⟩ of "
            "the precision, or the matrix alone if it is known exactly."
        )
        refuse_items(engine, gap > rounding, self.log_det_place, "out_of_range", reason)
        return Expected(precision.inverse, gap)


def _log_gap(engine: Engine, shape: Array, offset: Array | float) -> Array:
    """ψ(shape − offset) − ln(shape)."""
    xp, a = engine.xp, shape - offset
    r = 1 / (a * a)
    series = -0.5 / a - r * (1 / 12 - r * (1 / 120 - r * (1 / 252 - r / 240))) + xp.log1p(-offset / shape)
    gap: Array = xp.where(a > LARGE_SHAPE, series, engine.special.digamma(a) - xp.log(shape))
    return gap


def _log_gamma_rest(engine: Engine, shape: Array, offset: Array | float) -> Array:
    """ln Γ(shape − offset) − shape·(ln(shape) − 1)."""
    xp, a = engine.xp, shape - offset
    r = 1 / (a * a)
    stirling = 0.5 * LOG_2PI + (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r / 1680))) / a
    series = stirling - (offset + 0.5) * xp.log(a) + shape * xp.log1p(-offset / shape) + offset
    rest: Array = xp.where(a > LARGE_SHAPE, series, engine.special.gammaln(a) - shape * (xp.log(shape) - 1))
    return rest


def _shape_divergence(engine: Engine, shape: Array, prior_shape: Array, offset: Array | float) -> Array:
    """The part of a Gamma or Wishart KL that is left when the two means agree."""
    rests = _log_gamma_rest(engine, prior_shape, offset) - _log_gamma_rest(engine, shape, offset)
    result: Array = (shape - prior_shape) * _log_gap(engine, shape, offset) + rests
    return result
