"""A Gaussian over a vector, and the Gaussians that follow from it alone. All go by square roots of the covariance."""

from typing import NamedTuple

from gaussnode.beliefs.covariance.base import Definite
from gaussnode.beliefs.covariance.dense import Factored, Semidefinite, Spanned
from gaussnode.beliefs.covariance.diagonal import Diagonal
from gaussnode.beliefs.scalar import LOG_2PI
from gaussnode.engines.linear import matvec, take_coordinates
from gaussnode.engines.protocol import Array


class Gaussian(NamedTuple):
    mean: Array
    covariance: Definite

    @property
    def precision(self) -> Definite:
        return self.covariance.inverse

    @property
    def batch(self) -> int:
        return int(self.mean.shape[0]) if self.covariance.batch == 1 else self.covariance.batch


def entropy(gaussian: Gaussian) -> Array:
    """ln|2πe Σ|/2."""
    return gaussian.covariance.half_log_det() + 0.5 * gaussian.covariance.dimension * (LOG_2PI + 1)


def second_moment(gaussian: Gaussian) -> Array:
    """⟨xxᵀ⟩ = Σ + μμᵀ."""
    return gaussian.covariance.matrix() + gaussian.covariance.engine.gram(gaussian.mean[..., None])


def log_normaliser(gaussian: Gaussian) -> Array:
    """g = −μᵀΛμ/2 + ln|Λ|/2, in ln N(x) = u(x)·φ + g + f with u(x) = (x, xxᵀ)."""
    return -0.5 * gaussian.covariance.distance_squared(gaussian.mean) - gaussian.covariance.half_log_det()


def marginal(gaussian: Gaussian, indices: Array) -> Gaussian:
    mean, covariance = gaussian
    return Gaussian(take_coordinates(covariance.engine, mean, indices), covariance.select(indices))


class Partition(NamedTuple):
    """A covariance's factor [[A, 0], [B, C]], split after the first few coordinates."""

    leading: Factored
    crossed: Array
    rest: Factored


def partition(covariance: Definite, count: int) -> Partition:
    whole = covariance if isinstance(covariance, Factored) else Factored(covariance.engine, covariance.cholesky())
    leading = Factored(whole.engine, whole.root()[:, :count, :count])
    return Partition(leading, whole.root()[:, count:, :count], Factored(whole.engine, whole.root()[:, count:, count:]))


def conditional(mean: Array, parts: Partition, values: Array) -> Gaussian:
    """Given `values` of the leading coordinates, d from their mean: the mean moves by BA⁻¹d, and Σ is CCᵀ."""
    count = values.shape[-1]
    shift = matvec(parts.rest.engine, parts.crossed, parts.leading.whiten(values - mean[:, :count]))
    return Gaussian(mean[:, count:] + shift, parts.rest)


def affine(
    gaussian: Gaussian, matrix: Array, offset: Array | None, noise: Semidefinite | None
) -> tuple[Array, Spanned]:
    """The mean Aμ + b of Ax + b + noise, and its covariance AΣAᵀ + N, which may be singular."""
    engine = gaussian.covariance.engine
    mean = matvec(engine, matrix, gaussian.mean)
    return mean if offset is None else mean + offset, Spanned(engine, gaussian.covariance.times_root(matrix), noise)


def draws(gaussian: Gaussian, standard: Array) -> Array:
    """μ + Lz for `standard` normal z (B, N, D). L is the Cholesky factor of Σ, in whatever form Σ is held."""
    mean, covariance = gaussian
    if not isinstance(covariance, Factored | Diagonal):
        covariance = Factored(covariance.engine, covariance.cholesky())
    return covariance.colour_columns(standard.mT).mT + mean[:, None, :]
