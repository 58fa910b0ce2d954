"""A Gaussian that may be singular: reading it from its forms, writing it back, and what follows from it alone."""

from collections.abc import Callable
from typing import NamedTuple

from gaussnode.batching.status import OK, Status, failing, overflowing
from gaussnode.beliefs import forms
from gaussnode.beliefs.covariance import checks, semidefinite
from gaussnode.beliefs.covariance.base import row_norms
from gaussnode.beliefs.covariance.dense import Dense, Factored, Semidefinite
from gaussnode.beliefs.covariance.semidefinite import DETERMINED, ROOT_ROUNDING, Directions, directions
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.engines.arrays import EPSILON, all_true, joined, share_of
from gaussnode.engines.linear import diagonal_matrix, matvec, outer, take_coordinates
from gaussnode.engines.protocol import Array, Engine

# Below this a double is subnormal, and has too few digits to give a correlation.
LEAST_VARIANCE = 2.0**-1022
# A filter's spread may decay for ever. From here on its reciprocal nears overflow, and it is let go to 0.
DYING = 1e-300


class Singular(NamedTuple):
    """x = `mean` + Sz, for the root S of the `covariance` and a standard normal z."""

    mean: Array
    covariance: Semidefinite


# For a result: the items (B) whose entries would round away some spread that the inputs did determine.
Lost = Callable[[], Array]


def from_form(
    engine: Engine, form: forms.InputForm, vector: Array, spread: Array, variance: Array | None = None
) -> tuple[Singular, Status]:
    """As `forms.from_form`. Only a covariance form can be singular."""
    if form == "covariance":
        covariance, status = semidefinite.from_entries(engine, spread)
    elif form == "second_moment":
        covariance, status = _from_second_moment(engine, vector, spread)
    elif form == "variance":
        covariance, status = semidefinite.from_variances(engine, spread), OK
    elif form == "covariance_factor":
        covariance, status = semidefinite.from_factor(engine, spread, variance), OK
    elif form == "covariance_cholesky":
        covariance, status = semidefinite.from_factor(engine, spread, None), checks.triangular(engine, spread)
    else:
        (vector, definite), status = forms.from_form(engine, form, vector, spread)
        covariance = semidefinite.from_root(engine, definite.root())
    return Singular(vector, covariance), status


def may_be_singular(
    engine: Engine, form: forms.InputForm, vector: Array, spread: Array, variance: Array | None = None
) -> Array:
    """A quick test (B) on the fields of a form, which no singular Gaussian passes."""
    xp, size = engine.xp, spread.shape[1]
    if form == "covariance":
        return ~Dense(engine, spread).is_far_from_singular() | xp.any(engine.diagonal(spread) < DYING, axis=-1)
    if form == "second_moment":
        entries = spread - outer(vector, vector)
        rounding = checks.RESULT_MARGIN * checks.pivot_tolerance(size) * engine.diagonal(entries)
        return ~checks.definite_within(engine, entries, -rounding - 2 * size * EPSILON * vector * vector)
    if form == "covariance_factor" and variance is None:
        return xp.ones(1, dtype=xp.bool)
    if form in ("variance", "covariance_factor"):
        return xp.any((spread if variance is None else variance) == 0, axis=-1)
    return xp.any(engine.diagonal(spread) ** 2 < DYING, axis=-1) & (form == "covariance_cholesky")


def _from_second_moment(engine: Engine, mean: Array, moment: Array) -> tuple[Semidefinite, Status]:
    xp, (moment, lopsided) = engine.xp, checks.symmetric(engine, moment)
    entries, error = moment - outer(mean, mean), EPSILON * mean * mean
    variances = xp.abs(engine.diagonal(entries))
    # A variance of 0 cannot be told from one that the squared mean has rounded away.
    lost = failing(engine, error > semidefinite.EIGENVALUE_ROUNDING * variances, "ill_conditioned", forms.ROUNDED_AWAY)
    cancelled = 2 * xp.sum(share_of(engine, error, variances), axis=-1)
    covariance, status = semidefinite.from_entries(engine, xp.where(xp.isfinite(entries), entries, 0.0), cancelled)
    return covariance, lopsided + overflowing(engine, entries) + lost + status


def to_form(engine: Engine, gaussian: Singular, form: forms.Form, lost: Lost) -> tuple[Array, Array, Status]:
    """As `forms.to_form`."""
    xp, (mean, covariance) = engine.xp, gaussian
    if form in ("covariance", "second_moment"):
        reason = (
            "The covariance is so thin in some direction that its entries would round that spread away. Ask for the "
            "covariance_cholesky form."
        )
        status = overflowing(engine, covariance.dense.entries) + failing(engine, lost(), "ill_conditioned", reason)
        kept = covariance.dense.diagonal() >= LEAST_VARIANCE
        entries = xp.where(kept[:, :, None] & kept[:, None, :], covariance.dense.entries, 0.0)
        if form == "covariance":
            return mean, entries, status
        moment = entries + outer(mean, mean)
        return mean, moment, status + _from_second_moment(engine, mean, moment)[1]
    lower = semidefinite.cholesky(engine, covariance.root)
    if form == "covariance_cholesky":
        return mean, lower, overflowing(engine, lower)
    reason = (
        "The result is singular, since the earlier coordinates determine coordinate {coordinate}, and so it has no "
        "precision. Ask for the covariance or covariance_cholesky form, or add noise."
    )
    status = overflowing(engine, lower) + failing(engine, engine.diagonal(lower) == 0, "not_positive_definite", reason)
    vector, spread, unfaithful = forms.to_form(engine, Gaussian(mean, factored := Factored(engine, lower)), form)
    return vector, spread, status + checks.full_rank(factored) + unfaithful


def is_lost(result: Semidefinite, is_determined: Callable[[Directions], Array]) -> Array:
    """Whether (B) some direction that `is_determined` (B, k) is too thin for the entries to hold."""
    engine, xp = result.dense.engine, result.dense.engine.xp
    if all_true(engine, far := result.dense.is_far_from_singular()):
        return ~far
    found = directions(engine, result.root)
    thin = (found.values < semidefinite.entries_rounding(result.dense.dimension)) & is_determined(found)
    return xp.any(thin, axis=-1)


def is_lost_from(result: Semidefinite, sds: Array) -> Array:
    """`is_lost`, for a result whose coordinates had these `sds` (B, D) in the input."""
    engine, xp = result.dense.engine, result.dense.engine.xp
    if all_true(engine, result.rounding > 0):  # What came as entries was no finer than entries can hold.
        return xp.zeros(1, dtype=xp.bool)
    # Each row of a factor that was written out may be off by its rounding.
    terms, error = diagonal_matrix(engine, sds), DETERMINED * result.rounding[:, None] + ROOT_ROUNDING * sds.shape[1]
    thin = is_lost(result, lambda found: found.values > error * found.spread_of(engine, terms) + ROOT_ROUNDING)
    lost: Array = thin | (_underflows(result) & (result.rounding == 0))
    return lost


def _underflows(result: Semidefinite) -> Array:
    xp = result.dense.engine.xp
    return xp.any((result.dense.diagonal() < LEAST_VARIANCE) & xp.any(result.root != 0, axis=-1), axis=-1)


def as_sent(gaussian: Singular) -> Lost:
    """For a result that is the input, or a part of it."""
    return lambda: is_lost_from(gaussian.covariance, gaussian.covariance.scales())


def marginal(gaussian: Singular, indices: Array) -> Singular:
    mean, covariance = gaussian
    return Singular(take_coordinates(covariance.dense.engine, mean, indices), semidefinite.select(covariance, indices))


def mapped_root(covariance: Semidefinite, matrix: Array) -> tuple[Array, Array]:
    """AS, with zeros for each row that is only rounding; and the terms whose rounding that is: A times the sds."""
    engine, terms = covariance.dense.engine, matrix * covariance.scales()[:, None, :]
    root, error = engine.matmul(matrix, covariance.root), covariance.rounding[:, None] + ROOT_ROUNDING
    cancelled = row_norms(engine, root) < error * row_norms(engine, terms)
    return engine.xp.where(cancelled[:, :, None], 0.0, root), terms


def affine(
    gaussian: Singular, matrix: Array, offset: Array | None, noise: Semidefinite | None
) -> tuple[Singular, Lost]:
    """Ax + b + noise. What rounding leaves of AS in a direction that has no spread is taken out."""
    (mean, covariance), engine = gaussian, gaussian.covariance.dense.engine
    xp, rounding, (signal, terms) = engine.xp, covariance.rounding[:, None], mapped_root(covariance, matrix)
    found = directions(engine, signal, xp.where(xp.any(signal != 0, axis=-1), row_norms(engine, terms), 0.0))
    kept = found.values > rounding * found.spread_of(engine, terms) + ROOT_ROUNDING
    # Entries can give the spread that is left, but not the factor, whose columns show its rank.
    entries = engine.gram(signal)
    signal = engine.matmul(signal, xp.where(kept[:, None, :], found.right[:, : kept.shape[1], :].mT, 0.0))
    root = joined(engine, [signal, noise.root], 2) if noise else signal
    result = semidefinite.from_root(engine, root, None, entries + noise.dense.entries if noise else entries)

    def is_determined(thin: Directions) -> Array:
        sizes = xp.abs(thin.left.mT) * share_of(engine, found.sizes, thin.sizes)[:, None, :]
        error = DETERMINED * rounding * thin.spread_of(engine, terms) + ROOT_ROUNDING * xp.sum(sizes, axis=-1)
        if noise is None:
            return thin.spread_of(engine, signal) > error + ROOT_ROUNDING
        noise_terms = diagonal_matrix(engine, noise.scales())
        noise_error = DETERMINED * noise.rounding[:, None] * thin.spread_of(engine, noise_terms) + ROOT_ROUNDING
        # A vague prior must not hide the noise, even where the rounding of its own entries is the larger.
        from_noise = thin.spread_of(engine, noise.root) > noise_error + 0.5 * thin.values
        return from_noise | (thin.spread_of(engine, signal) > error + noise_error)

    shift = xp.zeros((1, 1)) if offset is None else offset
    sizes = matvec(engine, xp.abs(matrix), xp.abs(mean)) + xp.abs(shift)
    mean = without_residue(result, matvec(engine, matrix, mean) + shift, sizes)

    def lost() -> Array:
        variances = covariance.dense.diagonal()
        was_dying = xp.any((variances > 0) & (variances < DYING / EPSILON**2), axis=-1)
        either: Array = is_lost(result, is_determined) | (_underflows(result) & ~was_dying)
        return either

    return Singular(mean, result), lost


def without_residue(covariance: Semidefinite, mean: Array, sizes: Array) -> Array:
    """With 0 for each constant that is just the rounding of terms of these `sizes`, so that a reading of 0 agrees."""
    xp, rounding = covariance.dense.engine.xp, checks.pivot_tolerance(1) * sizes
    return xp.where((xp.abs(mean) < rounding) & xp.all(covariance.root == 0, axis=-1), 0.0, mean)


def draws(gaussian: Singular, standard: Array) -> Array:
    """As `gaussian.draws`."""
    engine = gaussian.covariance.dense.engine
    lower = semidefinite.cholesky(engine, gaussian.covariance.root)
    return engine.matmul(lower, standard.mT).mT + gaussian.mean[:, None, :]
