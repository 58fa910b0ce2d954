"""A Gaussian from the two arrays of each of its forms, and back."""

from typing import Literal

from gaussnode.batching.status import OK, Status, failing, overflowing
from gaussnode.beliefs.covariance import checks, semidefinite
from gaussnode.beliefs.covariance.dense import Accepted, Spanned
from gaussnode.beliefs.covariance.diagonal import Diagonal
from gaussnode.beliefs.covariance.low_rank import low_rank
from gaussnode.beliefs.gaussian import Gaussian, second_moment
from gaussnode.engines.arrays import EPSILON, all_true, count_true
from gaussnode.engines.linear import matvec, outer
from gaussnode.engines.protocol import Array, Engine

Form = Literal["covariance", "precision", "natural", "second_moment", "covariance_cholesky", "precision_cholesky"]
InputForm = Form | Literal["variance", "covariance_factor"]

ROUNDED_AWAY = (
    "Rounding in second_moment has lost the variance of coordinate {coordinate} beside its squared mean. Use the "
    "covariance or a Cholesky form, or move the origin nearer to the mean."
)
SINGULAR_FACTOR = (
    "The covariance is singular: some coordinate has no spread left once the others are known. Send a `variance` "
    "above 0 beside the factor."
)


def from_form(
    engine: Engine,
    form: InputForm,
    vector: Array,
    spread: Array,
    variance: Array | None = None,
) -> tuple[Gaussian, Status]:
    """The status is that of the `spread`. A mean from natural parameters may also have overflowed.

    `variance` is the one beside a `covariance_factor`.
    """
    if form == "variance":
        reason = "The variance of coordinate {coordinate} is 0. It must be above 0."
        return Gaussian(vector, Diagonal(engine, spread)), failing(engine, spread == 0, "not_positive", reason)
    if form == "covariance_factor":
        spanned, status = _from_factor(engine, spread, variance)
        return Gaussian(vector, spanned), status
    if form not in ("natural", "second_moment"):
        if form.endswith("cholesky"):
            factored, status = checks.cholesky_factor(engine, spread)
        else:
            factored, status = checks.definite(engine, spread, any_order=form == "covariance")
        return Gaussian(vector, factored.inverse if form.startswith("precision") else factored), status
    spread, lopsided = checks.symmetric(engine, spread)
    if form == "natural":
        reason = "phi2 is minus half the precision, so -2·phi2 is checked. " + checks.NOT_DEFINITE
        precision, weak = checks.factorised(engine, -2.0 * spread, reason=reason)
        return Gaussian(precision.solve(vector), precision.inverse), lopsided + weak
    covariance, lost = _less_squared_mean(engine, vector, spread)
    lost += failing(engine, checks.weak_if_last(covariance), "ill_conditioned", ROUNDED_AWAY)
    if lost:
        # A matrix that is singular or worse by more than rounding is wrong, and not merely rounded away.
        rounded = checks.definite_within(engine, covariance.entries, 4 * vector.shape[-1] * EPSILON * vector * vector)
        reason = "second_moment less mean·meanᵀ is checked. " + checks.NOT_DEFINITE
        wrong = checks.weak_pivots(covariance) & ~rounded[:, None]
        lost = failing(engine, wrong, "not_positive_definite", reason) + lost
    return Gaussian(vector, covariance), lopsided + lost


def _less_squared_mean(engine: Engine, mean: Array, moment: Array) -> tuple[Accepted, Status]:
    covariance = Accepted(engine, moment - outer(mean, mean))
    # An sd moves by half the share by which its variance does, and rounding is at most half a unit.
    shift = 0.25 * EPSILON * mean * mean * covariance.inverse.diagonal()
    lost = checks.weak_pivots(covariance) | (shift > checks.TOLERABLE_SHIFT)
    return covariance, failing(engine, lost, "ill_conditioned", ROUNDED_AWAY)


def _from_factor(engine: Engine, factor: Array, variance: Array | None) -> tuple[Spanned, Status]:
    """As a full matrix."""
    xp, variance = engine.xp, engine.xp.zeros((1, factor.shape[1])) if variance is None else variance
    spanned = Spanned(engine, factor, semidefinite.from_variances(engine, variance))
    if all_true(engine, variance > 0):
        return spanned, OK
    dependent = ~(engine.diagonal(spanned.root()) > semidefinite.ROOT_ROUNDING * spanned.scales())
    singular = xp.any(dependent, axis=-1) | (count_true(engine, variance == 0) > factor.shape[2])
    return spanned, failing(engine, singular & xp.any(variance == 0, axis=-1), "not_positive_definite", SINGULAR_FACTOR)


def from_low_rank(engine: Engine, mean: Array, factor: Array, variance: Array | None) -> tuple[Gaussian, Status]:
    """The `covariance_factor` form, with no full matrix."""
    covariance = low_rank(engine, factor, engine.xp.zeros((1, factor.shape[1])) if variance is None else variance)
    return Gaussian(mean, covariance), failing(
        engine, covariance.is_singular(), "not_positive_definite", SINGULAR_FACTOR
    )


def to_form(engine: Engine, gaussian: Gaussian, form: Form) -> tuple[Array, Array, Status]:
    """The two arrays. An item fails if they would not read back as its Gaussian."""
    name = "precision" if form.startswith(("precision", "natural")) else "covariance"
    mean, held = gaussian.mean, gaussian.precision if name == "precision" else gaussian.covariance
    if form.endswith("cholesky"):
        reason = "The spread of coordinate {coordinate} is beyond the range of a double. Rescale it."
        return mean, held.cholesky(), failing(engine, ~(engine.diagonal(held.cholesky()) > 0), "out_of_range", reason)
    matrix, status = checks.writable_matrix(held, name)
    if form == name:
        return mean, matrix, status
    if form == "natural":
        vector, spread = matvec(engine, matrix, mean), -0.5 * matrix
        again, lost = from_form(engine, form, vector, spread)
    else:
        vector, spread = mean, second_moment(gaussian)
        covariance, lost = _less_squared_mean(engine, mean, spread)
        again = Gaussian(mean, covariance)
    xp, sd = engine.xp, engine.xp.sqrt(gaussian.covariance.diagonal())
    moved = xp.maximum(xp.abs(again.mean - mean), xp.abs(xp.sqrt(again.covariance.diagonal()) - sd))
    reason = (
        f"In the {form} form, rounding moves the mean or sd of coordinate {{coordinate}} by over a "
        "thousandth of an sd. Ask for a Cholesky form, or move the origin nearer to the mean."
    )
    unfaithful = failing(engine, moved > checks.TOLERABLE_SHIFT * sd, "ill_conditioned", reason)
    return vector, spread, status + overflowing(engine, vector) + lost + overflowing(engine, again.mean) + unfaithful
