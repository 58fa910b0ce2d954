"""Products and quotients of Gaussians: natural parameters add, each times its power."""

from collections.abc import Sequence
from typing import NamedTuple

from gaussnode.errors import Code, Place, Refusal
from gaussnode.maths import checks
from gaussnode.maths.arrays import EPSILON, any_true, first_true, offenders_among, refuse_items
from gaussnode.maths.definite import Factored, matvec
from gaussnode.maths.engine import Array, Engine, Results
from gaussnode.maths.gaussian import gain
from gaussnode.maths.gaussian.evidence import Evidence, combine, evidence_of
from gaussnode.maths.gaussian.forms import TOLERABLE_DAMAGE, Form, Gaussian, GivenGaussian, write
from gaussnode.maths.rows import map_rows

FACTORS = Place("/factors")


class Natural(NamedTuple):
    """exp(φ₁·x − xᵀΛx/2), where Λ may be singular or indefinite."""

    phi1: Array
    precision: Array


class GivenFactor(NamedTuple):
    gaussian: GivenGaussian

    @property
    def shared(self) -> bool:
        return self.gaussian.shared

    def read(self, engine: Engine) -> Gaussian | Natural:
        form, vector, spread, place = self.gaussian
        if form == "natural":
            return Natural(vector, -2.0 * checks.symmetric(engine, spread, place))
        return self.gaussian.read(engine)


Factor = Gaussian | Natural


def product(engine: Engine, given: Sequence[GivenGaussian], powers: Array, form: Form) -> Results:
    """`powers` is (B, factors)."""
    multiplies = not any_true(engine, powers < 0)
    by_roots = multiplies and form != "natural" and all(each.form != "natural" for each in given)
    plain_pair = by_roots and len(given) == 2 and form == "covariance" and not any_true(engine, powers != 1)

    def of_block(exponents: Array, *factors: Factor) -> Results:
        terms = [(exponents[:, index : index + 1], factor) for index, factor in enumerate(factors)]
        if form == "natural":
            return _natural_sum(engine, terms)
        reason = "Every power is 0, so nothing is left. Give some factor a positive power."
        refuse_items(engine, engine.xp.all(exponents == 0, axis=1), FACTORS, "not_positive_definite", reason)
        pair = [factor for factor in factors if plain_pair and isinstance(factor, Gaussian)]
        if (
            pair
            and all(gain.applies_to(each.covariance) for each in pair)
            and (quick := gain.multiplied(engine, *pair))
        ):
            return quick
        return write(engine, _by_roots(engine, terms) if by_roots else _by_sums(engine, terms, multiplies), form)

    width = given[0].vector.shape[-1] ** 2 * -(-len(given) // 2)
    return map_rows(engine, of_block, [powers, *map(GivenFactor, given)], width)


def _origin(engine: Engine, terms: list[tuple[Array, Factor]]) -> Array:
    """For each coordinate the mean of the sharpest proper factor, so that the large terms stay small."""
    xp = engine.xp
    origin, sharpest = xp.zeros((1, terms[0][1][0].shape[-1])), xp.zeros((1, 1))
    for power, factor in terms:
        if isinstance(factor, Gaussian):
            sharpness = power * engine.diagonal(factor.precision.matrix())
            origin = xp.where(sharpness > sharpest, factor.mean, origin)
            sharpest = xp.maximum(sharpness, sharpest)
    result: Array = origin
    return result


def _by_roots(engine: Engine, terms: list[tuple[Array, Factor]]) -> Gaussian:
    def evidence_at(origin: Array) -> list[Evidence]:
        evidence = []
        for power, factor in terms:
            assert isinstance(factor, Gaussian)
            each = evidence_of(factor, origin)
            if power.shape[0] != 1 or any_true(engine, power != 1):
                weight = engine.xp.sqrt(power)
                each = Evidence(weight[..., None] * each.design, weight * each.target)
            evidence.append(each)
        return evidence

    return combine(engine, _origin(engine, terms), evidence_at)[0]


def _by_sums(engine: Engine, terms: list[tuple[Array, Factor]], multiplies: bool) -> Gaussian:
    xp = engine.xp
    matrix, magnitude = xp.zeros((1, 1, 1)), xp.zeros((1, 1))
    for power, factor in terms:
        term = power[..., None] * (factor.precision.matrix() if isinstance(factor, Gaussian) else factor.precision)
        matrix, magnitude = matrix + term, magnitude + xp.abs(engine.diagonal(term))
    has_proper_factor = any(isinstance(factor, Gaussian) for _, factor in terms)
    precision = _checked_sum(engine, matrix, magnitude, multiplies and has_proper_factor)

    def pull(at: Array) -> Array:
        """The gradient of the log of the product."""
        total: Array = xp.zeros((1, 1))
        for power, factor in terms:
            if isinstance(factor, Gaussian):
                total = total + power * factor.covariance.solve(factor.mean - at)
            else:
                total = total + power * (factor.phi1 - matvec(engine, factor.precision, at))
        return total

    mean = _origin(engine, terms)
    # The second step takes out what the rounding of the summed precision left in the first.
    for _ in range(2):
        mean = mean + precision.solve(pull(mean))
    for power, factor in terms:
        if isinstance(factor, Natural):
            _require_near_origin(engine, precision, EPSILON * xp.abs(power * factor.phi1))
    return Gaussian(mean, precision.inverse)


def _require_near_origin(engine: Engine, precision: Factored, rounding: Array) -> None:
    """Refuse a mean that the rounding of a factor's φ₁ alone could move by a thousandth of an sd."""
    xp, covariance = engine.xp, precision.inverse
    moved = matvec(engine, xp.abs(covariance.matrix()), 0.5 * rounding)
    reason = (
        "Rounding in a natural factor moves the mean of coordinate {coordinate} by over a thousandth of an "
        "sd. Move the origin nearer to the mean, or use `observe`."
    )
    damaged = moved > TOLERABLE_DAMAGE * xp.sqrt(covariance.diagonal())
    refuse_items(engine, damaged, FACTORS, "ill_conditioned", reason)


def _checked_sum(engine: Engine, matrix: Array, magnitude: Array, surely_definite: bool) -> Factored:
    """Factorise a sum of precisions whose terms have diagonals as large as `magnitude`."""
    checks.refuse_overflow(engine, magnitude, FACTORS)
    lower = engine.cholesky(matrix)
    precision = Factored(engine, lower, matrix=matrix, checked=True)
    weak = checks.weak_pivots(engine, lower, magnitude, checks.RESULT_MARGIN)
    damaged = 0.25 * EPSILON * magnitude * precision.inverse.diagonal() > TOLERABLE_DAMAGE
    if not any_true(engine, weak | damaged):
        return precision
    within_rounding = checks.definite_within(engine, matrix, checks.pivot_tolerance(matrix.shape[-1]) * magnitude)

    def explain(item: int) -> tuple[Code, str]:
        singular = any_true(engine, weak[item, ...])
        coordinate = first_true(engine, (weak if singular else damaged)[item, ...])
        if singular and not (surely_definite and bool(within_rounding[item])):
            return "not_positive_definite", (
                f"The factors leave coordinate {coordinate} with no positive precision. Add a factor that "
                "constrains it, or ask for the natural form, which may be improper."
            )
        return "ill_conditioned", (
            f"The precision of coordinate {coordinate} is lost in the rounding of much larger terms. Use "
            "`observe` for a sharp sensor, and do not divide by a factor that is nearly the whole."
        )

    raise Refusal(offenders_among(engine, weak | damaged, FACTORS, explain))


def _natural_sum(engine: Engine, terms: list[tuple[Array, Factor]]) -> Results:
    phi1, phi2 = engine.xp.zeros((1, 1)), engine.xp.zeros((1, 1, 1))
    for power, factor in terms:
        if isinstance(factor, Gaussian):
            first, second = write(engine, factor, "natural").values()
        else:
            first, second = factor.phi1, -0.5 * factor.precision
        phi1, phi2 = phi1 + power * first, phi2 + power[..., None] * second
    _require_mean_held(engine, phi1, -2.0 * phi2)
    return {"gaussian/phi1": phi1, "gaussian/phi2": phi2}


def _require_mean_held(engine: Engine, phi1: Array, matrix: Array) -> None:
    """Hold a proper result to the standard of any natural form. An improper one has no mean to lose."""
    lower = engine.cholesky(matrix)
    proper = ~engine.xp.any(checks.weak_pivots(engine, lower, engine.diagonal(matrix)), axis=-1, keepdims=True)
    _require_near_origin(engine, Factored(engine, lower), engine.xp.where(proper, EPSILON * engine.xp.abs(phi1), 0.0))
