"""Products and quotients of Gaussians: natural parameters add, each times its power."""

from collections.abc import Sequence
from typing import NamedTuple

from gaussnode.batching.status import Status, failing, only_among, overflowing
from gaussnode.beliefs.covariance import checks
from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.update import Factor, sharpest_mean, total, update
from gaussnode.engines.arrays import EPSILON, all_true
from gaussnode.engines.linear import matvec
from gaussnode.engines.protocol import Array, Engine


class Natural(NamedTuple):
    """exp(φ₁·x + xᵀφ₂x), where φ₂ may be singular or indefinite. A message to a Gaussian is one of these."""

    phi1: Array
    phi2: Array

    def to_power(self, power: Array | None) -> "Natural":
        return self if power is None else Natural(power * self.phi1, power[..., None] * self.phi2)


def product(engine: Engine, factors: Sequence[Factor], naturals: Sequence[Natural]) -> tuple[Gaussian, Status]:
    """An item with a natural factor or a negative power has no square root of its evidence, so it cannot use QR."""
    xp, powers = engine.xp, [each.power for each in factors if each.power is not None]
    divides = xp.any(xp.concat(powers, axis=1) < 0, axis=1) if powers else None
    quotient, status = _by_sums(engine, factors, naturals, divides)
    if naturals or divides is None or all_true(engine, divides):
        return quotient, status
    others, their_status = update(engine, factors, factors[0].gaussian.mean)[:2]
    chosen, pair = divides[:, None, None], (quotient.precision, others.precision)
    entries, root = xp.where(chosen, *(p.matrix() for p in pair)), xp.where(chosen, *(p.root() for p in pair))
    precision = Dense(engine, entries, root)
    status = only_among(engine, status, divides) + only_among(engine, their_status, ~divides)
    return Gaussian(xp.where(divides[:, None], quotient.mean, others.mean), precision.inverse), status


def _by_sums(
    engine: Engine, factors: Sequence[Factor], naturals: Sequence[Natural], divides: Array | None
) -> tuple[Gaussian, Status]:
    xp, terms = engine.xp, [*(each.precision() for each in factors), *(-2.0 * each.phi2 for each in naturals)]
    precision, sizes = Dense(engine, total(terms)), total(xp.abs(engine.diagonal(term)) for term in terms)
    mean = sharpest_mean(engine, factors, precision.dimension)
    # The second step takes out what the rounding of the summed precision left in the first.
    for _ in range(2):
        pulls = [each.pull(mean) for each in factors]
        pulls += [phi1 + 2 * matvec(engine, phi2, mean) for phi1, phi2 in naturals]
        mean = mean + precision.solve(total(pulls))

    tolerance = checks.pivot_tolerance(precision.dimension) * sizes
    weak = ~(engine.diagonal(precision.root()) ** 2 > checks.RESULT_MARGIN * tolerance)
    reason = (
        "The precision of coordinate {coordinate} is lost in the rounding of much larger terms. Use "
        "`observe` for a sharp sensor, and do not divide by a factor that is nearly the whole."
    )
    shifted = 0.25 * EPSILON * sizes * precision.inverse.diagonal() > checks.TOLERABLE_SHIFT
    if status := failing(engine, weak | shifted, "ill_conditioned", reason):
        # A proper factor times semidefinite ones is proper, so there only rounding can be at fault.
        proper = checks.definite_within(engine, precision.entries, tolerance) & bool(factors)
        improper = weak & ~(proper if divides is None else proper & ~divides)[:, None]
        reason = (
            "The factors leave coordinate {coordinate} with no positive precision. Add a factor that "
            "constrains it, or ask for the natural form, which may be improper."
        )
        status = overflowing(engine, sizes) + failing(engine, improper, "not_positive_definite", reason) + status
    for each in naturals:
        status += _mean_survives_rounding(precision, each.phi1)
    return Gaussian(mean, precision.inverse), status


def natural_product(engine: Engine, naturals: Sequence[Natural]) -> tuple[Natural, Status]:
    """It may be improper, and then has no mean to lose."""
    phi1, phi2 = (total(parts) for parts in zip(*naturals, strict=True))
    precision = Dense(engine, -2.0 * phi2)
    proper = ~engine.xp.any(checks.weak_pivots(precision), axis=-1)
    return Natural(phi1, phi2), only_among(engine, _mean_survives_rounding(precision, phi1), proper)


def _mean_survives_rounding(precision: Dense, phi1: Array) -> Status:
    engine, xp, covariance = precision.engine, precision.engine.xp, precision.inverse
    moved = matvec(engine, xp.abs(covariance.matrix()), 0.5 * EPSILON * xp.abs(phi1))
    reason = (
        "Rounding in a natural factor moves the mean of coordinate {coordinate} by over a thousandth of an "
        "sd. Move the origin nearer to the mean, or use `observe`."
    )
    return failing(engine, moved > checks.TOLERABLE_SHIFT * xp.sqrt(covariance.diagonal()), "ill_conditioned", reason)
