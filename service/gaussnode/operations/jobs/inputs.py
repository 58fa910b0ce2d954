"""Inputs as they were sent. `read` checks one and gives its belief, or refuses at its place in the request."""

import math
from typing import NamedTuple, TypeVar

from gaussnode.batching.status import Status, failing, overflowing, require
from gaussnode.beliefs import singular
from gaussnode.beliefs.covariance import checks, semidefinite
from gaussnode.beliefs.covariance.base import Definite
from gaussnode.beliefs.covariance.dense import Semidefinite
from gaussnode.beliefs.covariance.diagonal import Diagonal
from gaussnode.beliefs.forms import InputForm, from_form, from_low_rank
from gaussnode.beliefs.gaussian import Gaussian, marginal
from gaussnode.beliefs.precision import Gammas, PrecisionMoments, Wishart
from gaussnode.beliefs.shrunk import Shrunk, compounded
from gaussnode.beliefs.singular import Singular
from gaussnode.beliefs.summary import Summary
from gaussnode.beliefs.tails import Fitted
from gaussnode.engines.arrays import EPSILON, any_true, common_batch
from gaussnode.engines.linear import matvec
from gaussnode.engines.protocol import Array, Device
from gaussnode.errors import Place

T = TypeVar("T")

# A scatter may be indefinite by this share of its diagonal, from rounding in sums and merges.
SCATTER_ROUNDING = 1e-9


def accepted(device: Device, checked: tuple[T, Status], place: Place) -> T:
    """A formula's value, unless its status has a fault."""
    require(device, checked[1], place)
    return checked[0]


class GivenFitted(NamedTuple):
    """How a Gaussian was estimated. Each field is (B)."""

    rows: Array
    ddof: Array
    effective_rows: Array | None
    rows_place: Place
    ddof_place: Place
    shrinkage: Array | None = None
    gap_shrinkage: Array | None = None
    correlation: Array | None = None

    def named(self) -> dict[str, Array]:
        """The fields that were sent."""
        names = ("count", "ddof", "effective_count", "shrinkage", "gap_shrinkage", "correlation")
        values = (self.rows, self.ddof, self.effective_rows, self.shrinkage, self.gap_shrinkage, self.correlation)
        return {name: each for name, each in zip(names, values, strict=True) if each is not None}

    @property
    def is_shrunk(self) -> bool:
        return self.shrinkage is not None or self.gap_shrinkage is not None

    def shrunk(self, device: Device) -> Shrunk | None:
        if not self.is_shrunk:
            return None
        given = (self.shrinkage, self.gap_shrinkage, self.correlation)
        shrinkage, from_gaps, correlation = (device.xp.zeros(1) if each is None else each for each in given)
        return Shrunk(compounded(shrinkage, from_gaps), correlation)

    def read(self, device: Device) -> Fitted:
        status = failing(device, self.ddof >= self.rows, "out_of_range", "`ddof` must be below `count`.")
        require(device, status, self.ddof_place)
        worth = self.rows if self.effective_rows is None else self.effective_rows
        return Fitted(worth, self.ddof / self.rows * worth)


class GivenGaussian(NamedTuple):
    """The two fields of a form. `place` is that of the second."""

    form: InputForm
    vector: Array
    spread: Array
    place: Place
    fitted: GivenFitted | None = None
    order: Array | None = None
    """(1, D): the order in which to take the coordinates, if not as they were sent."""
    variance: Array | None = None
    """(B, D), beside a `covariance_factor`."""
    is_linear: bool = False
    """Whether a `covariance_factor` is read as `LowRank`. Otherwise it becomes a full matrix."""

    @property
    def dimension(self) -> int:
        return int(self.vector.shape[-1])

    @property
    def matrices(self) -> int:
        """How many covariances the batch has."""
        other = self.vector if self.form == "second_moment" else self.variance
        return int(self.spread.shape[0]) if other is None else common_batch(self.spread, other)

    @property
    def shared(self) -> bool:
        """Whether the whole batch has one covariance."""
        return self.matrices == 1

    @property
    def matrix_size(self) -> int:
        """The numbers that one covariance holds once read."""
        columns = 1 if self.form == "variance" else self.spread.shape[2]
        return self.dimension * (columns if self.is_linear or self.form == "variance" else max(columns, self.dimension))

    @property
    def width(self) -> int:
        """The numbers that a row holds once read."""
        if self.shared:
            return self.dimension
        # A low-rank factor is read where it lies, and little that is made of it is as large.
        return max(self.dimension, self.matrix_size // 4) if self.is_linear else self.matrix_size

    def read(self, device: Device) -> Gaussian:
        """A singular one is refused."""
        if self.fitted:
            self.fitted.read(device)
        if self.is_linear:
            return accepted(device, from_low_rank(device, self.vector, self.spread, self.variance), self.place)
        checked = from_form(device, self.form, self.vector, self.spread, self.variance)
        gaussian = accepted(device, checked, self.place)
        if self.form == "natural":
            require(device, overflowing(device, gaussian.mean), Place(self.place.pointer.removesuffix("2") + "1"))
        return gaussian if self.order is None else marginal(gaussian, self.order[0, :])

    def read_singular(self, device: Device) -> Singular:
        """In any form, and of any rank: `covariance` has `dense.entries` (B, D, D) and a `root` (B, D, K ≤ D)."""
        if self.fitted:
            self.fitted.read(device)
        checked = singular.from_form(device, self.form, self.vector, self.spread, self.variance)
        gaussian = accepted(device, checked, self.place)
        if self.form == "natural":
            require(device, overflowing(device, gaussian.mean), Place(self.place.pointer.removesuffix("2") + "1"))
        return gaussian if self.order is None else singular.marginal(gaussian, self.order[0, :])

    def read_mean(self, device: Device) -> Array:
        """With the checks of `read_singular`. Variances and factors need none, so they form no matrix."""
        if self.form not in ("variance", "covariance_factor"):
            return self.read_singular(device).mean
        if self.fitted:
            self.fitted.read(device)
        return self.vector

    def may_be_singular(self, device: Device) -> Array:
        """(B). It is false only for an item that is definite, or in a form that must be."""
        return singular.may_be_singular(device, self.form, self.vector, self.spread, self.variance)


class GivenNoise(NamedTuple):
    """Variances (B, M), or covariances (B, M, M)."""

    spread: Array
    place: Place

    @property
    def form(self) -> InputForm:
        return "variance" if self.spread.ndim == 2 else "covariance"

    @property
    def width(self) -> int:
        return 1 if self.spread.shape[0] == 1 else math.prod(self.spread.shape[1:])

    def read(self, device: Device) -> Definite | Semidefinite:
        """A singular one is refused."""
        checked = from_form(device, self.form, self.spread, self.spread)
        return accepted(device, checked, self.place).covariance

    def read_singular(self, device: Device) -> Diagonal | Semidefinite:
        if self.form == "variance":
            return Diagonal(device, self.spread)
        return accepted(device, semidefinite.from_entries(device, self.spread), self.place)

    def may_be_singular(self, device: Device) -> Array:
        return singular.may_be_singular(device, self.form, self.spread, self.spread)

    def without_nulls(self, device: Device, y: Array) -> "GivenNoise":
        """With unit noise in place of each null, which must belong to a reading in `y` (B, M) that is null too."""
        xp, nulls, missing = device.xp, device.xp.isnan(self.spread), device.xp.isnan(y)
        reason = "The noise of reading {coordinate} has a null, but that reading was made. Send a finite number."
        if self.form == "variance":
            require(device, failing(device, nulls & ~missing, "not_finite", reason), self.place)
            return self._replace(spread=xp.where(nulls, 1.0, self.spread))
        nulls = nulls | nulls.mT
        needed = matvec(device, xp.astype(nulls, xp.float64), xp.astype(~missing, xp.float64)) > 0
        require(device, failing(device, needed & ~missing, "not_finite", reason), self.place)
        unread = missing & xp.any(nulls, axis=-1)
        if nulls.shape[0] == 1:
            # A shared noise stays shared, unless a null is there for one reading in one item and another in the next.
            always = xp.all(unread, axis=0, keepdims=True)
            unread = unread if any_true(device, nulls & ~always[:, :, None] & ~always[:, None, :]) else always
        return self._replace(spread=xp.where(unread[:, :, None] | unread[:, None, :], xp.eye(y.shape[1]), self.spread))


class GivenSemidefinite(GivenNoise):
    def read(self, device: Device) -> Semidefinite:
        noise = self.read_singular(device)
        return semidefinite.from_variances(device, noise.entries) if isinstance(noise, Diagonal) else noise


class GivenSummary(NamedTuple):
    """With the `weight` (B) by which to scale it. `place` is the scatter's."""

    summary: Summary
    weight: Array
    place: Place
    effective_count: Array | None = None
    gap_shrinkage: Array | None = None

    @property
    def shared(self) -> bool:
        return bool(self.summary.scatter.shape[0] == 1)

    def read(self, device: Device) -> Summary:
        xp, (total, mean, scatter) = device.xp, self.summary
        scatter, status = checks.symmetric(device, scatter)
        diagonal = device.diagonal(scatter)
        slack = xp.where(diagonal == 0, 1e-300, SCATTER_ROUNDING * diagonal)
        indefinite = ~checks.definite_within(device, scatter, slack)
        reason = "The scatter has a direction of negative variance. Send a summary as `fit` returned it."
        require(device, status + failing(device, indefinite, "not_positive_definite", reason), self.place)
        weight = xp.where(total > 0, self.weight, 0.0)
        return Summary(weight * total, mean, weight[:, None, None] * scatter)


class GivenWishart(NamedTuple):
    dof: Array
    inverse_scale: Array
    place: Place
    dof_place: Place

    def read(self, device: Device) -> Wishart:
        least = self.inverse_scale.shape[-1] - 1
        reason = f"A Wishart needs `dof` above D − 1 = {least}."
        require(device, failing(device, self.dof <= least, "out_of_range", reason), self.dof_place)
        return Wishart(self.dof, accepted(device, checks.definite(device, self.inverse_scale), self.place))


class GivenPrecision(NamedTuple):
    """⟨Λ⟩, with ⟨ln|Λ|⟩ unless Λ is known exactly."""

    mean: Array
    place: Place
    mean_log_det: Array | None = None
    log_det_place: Place = Place("")

    @property
    def shared(self) -> bool:
        return bool(self.mean.shape[0] == 1)

    def read(self, device: Device) -> PrecisionMoments:
        precision = accepted(device, checks.definite(device, self.mean), self.place)
        if self.mean_log_det is None:
            return PrecisionMoments(precision.inverse, device.xp.zeros(1))
        gap = self.mean_log_det - 2 * precision.half_log_det()
        rounding = 1e-6 + 4 * EPSILON * precision.dimension * precision.largest_inflation()
        reason = (
            "mean_log_det is above the log-determinant of `mean`, which no distribution allows. Send ⟨ln|Λ|⟩ of "
            "the precision, or the matrix alone if it is known exactly."
        )
        require(device, failing(device, gap > rounding, "out_of_range", reason), self.log_det_place)
        return PrecisionMoments(precision.inverse, gap)


class MomentsOf(NamedTuple):
    """A distribution over a precision, of which only the moments are wanted."""

    belief: GivenWishart | Gammas

    def read(self, device: Device) -> PrecisionMoments:
        return self.belief.moments(device) if isinstance(self.belief, Gammas) else self.belief.read(device).moments()
