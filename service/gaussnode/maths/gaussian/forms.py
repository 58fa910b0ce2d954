"""A Gaussian, and the forms in which it is read and written."""

from typing import Literal, NamedTuple

from gaussnode.errors import Code, Place, Refusal
from gaussnode.maths import checks
from gaussnode.maths.arrays import EPSILON, any_true, first_true, offenders_among, outer, refuse_items, take_items
from gaussnode.maths.definite import Definite, Diagonal, Factored, matvec
from gaussnode.maths.engine import Array, Engine, Results

Form = Literal["covariance", "precision", "natural", "second_moment", "covariance_cholesky", "precision_cholesky"]
InputForm = Form | Literal["variance"]

FIELDS: dict[InputForm, tuple[str, str]] = {
    "covariance": ("mean", "covariance"),
    "precision": ("mean", "precision"),
    "natural": ("phi1", "phi2"),
    "second_moment": ("mean", "second_moment"),
    "covariance_cholesky": ("mean", "covariance_cholesky"),
    "precision_cholesky": ("mean", "precision_cholesky"),
    "variance": ("mean", "variance"),
}

# The most, in sds, by which a form's rounding may move a mean or an sd.
TOLERABLE_DAMAGE = 1e-3


class Gaussian(NamedTuple):
    mean: Array
    covariance: Definite

    @property
    def precision(self) -> Definite:
        return self.covariance.inverse

    @property
    def batch(self) -> int:
        return int(self.mean.shape[0]) if self.covariance.batch == 1 else self.covariance.batch

    def take(self, items: Array) -> "Gaussian":
        return Gaussian(take_items(self.covariance.engine, self.mean, items), self.covariance.take(items))


class GivenGaussian(NamedTuple):
    """The two fields of a form, not yet checked. `place` is that of the second."""

    form: InputForm
    vector: Array
    spread: Array
    place: Place

    @property
    def shared(self) -> bool:
        """Whether the whole batch has one covariance."""
        return bool(self.spread.shape[0] == 1 and (self.form != "second_moment" or self.vector.shape[0] == 1))

    @property
    def width(self) -> int:
        """The numbers that a row holds once read."""
        dimension = int(self.vector.shape[-1])
        return dimension if self.shared or self.form == "variance" else dimension**2

    def read(self, engine: Engine) -> Gaussian:
        form, vector, spread, place = self
        match form:
            case "covariance":
                return Gaussian(vector, checks.read_definite(engine, spread, place))
            case "precision":
                return Gaussian(vector, checks.read_definite(engine, spread, place).inverse)
            case "covariance_cholesky":
                return Gaussian(vector, checks.read_cholesky(engine, spread, place))
            case "precision_cholesky":
                return Gaussian(vector, checks.read_cholesky(engine, spread, place).inverse)
            case "variance":
                return Gaussian(vector, Diagonal(engine, spread))
            case "natural":
                reason = "phi2 is minus half the precision, so -2·phi2 is checked. " + checks.NOT_DEFINITE
                matrix = -2.0 * checks.symmetric(engine, spread, place)
                precision = checks.factorised(engine, matrix, place, reason=reason)
                mean = precision.solve(vector)
                checks.refuse_overflow(engine, mean, Place(place.pointer.removesuffix("2") + "1"))
                return Gaussian(mean, precision.inverse)
            case "second_moment":
                return _from_second_moment(engine, vector, checks.symmetric(engine, spread, place), place)


def write(engine: Engine, gaussian: Gaussian, form: Form, prefix: str = "gaussian/") -> Results:
    """The fields of `form`, or a refusal if they would not read back as this Gaussian."""
    vector, spread = _fields(engine, gaussian, form)
    vector_name, spread_name = FIELDS[form]
    return {prefix + vector_name: vector, prefix + spread_name: spread}


def _fields(engine: Engine, gaussian: Gaussian, form: Form) -> tuple[Array, Array]:
    mean, covariance = gaussian
    match form:
        case "covariance":
            return mean, checks.holdable_matrix(covariance, "covariance")
        case "precision":
            return mean, checks.holdable_matrix(gaussian.precision, "precision")
        case "covariance_cholesky" | "precision_cholesky":
            lower = (covariance if form == "covariance_cholesky" else gaussian.precision).cholesky()
            reason = "The spread of coordinate {coordinate} is beyond the range of a double. Rescale it."
            refuse_items(engine, ~(engine.diagonal(lower) > 0), checks.FORM, "out_of_range", reason)
            return mean, lower
        case "natural":
            precision = checks.holdable_matrix(gaussian.precision, "precision")
            phi1 = matvec(engine, precision, mean)
            _require_faithful(engine, gaussian, GivenGaussian(form, phi1, -0.5 * precision, checks.FORM))
            return phi1, -0.5 * precision
        case "second_moment":
            moment = checks.holdable_matrix(covariance, "covariance") + outer(mean, mean)
            _require_faithful(engine, gaussian, GivenGaussian(form, mean, moment, checks.FORM))
            return mean, moment


def _require_faithful(engine: Engine, gaussian: Gaussian, written: GivenGaussian) -> None:
    xp = engine.xp
    checks.refuse_overflow(engine, written.vector, checks.FORM)
    again = written.read(engine)
    sd = xp.sqrt(gaussian.covariance.diagonal())
    moved = xp.maximum(xp.abs(again.mean - gaussian.mean), xp.abs(xp.sqrt(again.covariance.diagonal()) - sd))
    reason = (
        f"In the {written.form} form, rounding moves the mean or sd of coordinate {{coordinate}} by over a "
        "thousandth of an sd. Ask for a Cholesky form, or move the origin nearer to the mean."
    )
    refuse_items(engine, moved > TOLERABLE_DAMAGE * sd, checks.FORM, "ill_conditioned", reason)


def _from_second_moment(engine: Engine, mean: Array, moment: Array, place: Place) -> Gaussian:
    matrix = moment - outer(mean, mean)
    lower = engine.cholesky(matrix)
    covariance = Factored(engine, lower, matrix=matrix, checked=True)
    weak = checks.weak_pivots(engine, lower, engine.diagonal(matrix))
    # An sd moves by half the share by which its variance does, and rounding is at most half a unit.
    rounding = EPSILON * mean * mean
    damaged = 0.25 * rounding * covariance.inverse.diagonal() > TOLERABLE_DAMAGE
    if not any_true(engine, weak | damaged):
        return Gaussian(mean, covariance)
    # A matrix that is singular or worse by more than rounding is wrong, not merely damaged.
    slack = 4 * mean.shape[-1] * rounding
    explained = checks.definite_within(engine, matrix, slack) | (place is checks.FORM)

    def explain(item: int) -> tuple[Code, str]:
        if bool(explained[item]):
            return "ill_conditioned", (
                f"Rounding in second_moment has lost the variance of coordinate "
                f"{first_true(engine, (weak | damaged)[item, ...])} beside its squared mean. Use the "
                "covariance or a Cholesky form, or move the origin nearer to the mean."
            )
        reason = checks.NOT_DEFINITE.format(coordinate=first_true(engine, weak[item, ...]))
        return "not_positive_definite", "second_moment less mean·meanᵀ is checked. " + reason

    raise Refusal(offenders_among(engine, weak | damaged, place, explain))
