"""The Gaussian update where the prior or the noise may be singular.

The prior is x = μ + Sz for a standard normal z. Readings with no noise are *constraints*: they fix some directions of
z, and leave the others as they were. The noisy readings then update z, which is definite, as in `update.py`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gaussnode.batching.status import OK, Status, failing, overflowing
from gaussnode.beliefs import singular, update
from gaussnode.beliefs.covariance import semidefinite
from gaussnode.beliefs.covariance.base import row_norms
from gaussnode.beliefs.covariance.dense import Semidefinite
from gaussnode.beliefs.covariance.diagonal import Diagonal
from gaussnode.beliefs.covariance.semidefinite import DETERMINED, ROOT_ROUNDING, directions, entries_rounding
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.product import Natural, product
from gaussnode.beliefs.scalar import LOG_2PI
from gaussnode.beliefs.singular import Lost, Singular
from gaussnode.beliefs.support import VALUE_ROUNDING
from gaussnode.engines.arrays import any_true, count_true, joined, nonzero_or_one, share_of
from gaussnode.engines.linear import matvec
from gaussnode.engines.protocol import Array, Engine


class Rows(NamedTuple):
    """Readings `values` (B, M) of `matrix`·x (B, M, D). A row of zeros is no reading."""

    matrix: Array
    values: Array


class Constraints(NamedTuple):
    """Exact readings. Each of the other fields is (B, M), in their units."""

    rows: Rows
    sizes: Array
    """Of the terms that make up each row's spread under the prior."""
    matrix_error: Array
    """The spread that rounding could give to each row, where it is a combination of the readings that were sent."""
    value_error: Array


class Posterior(NamedTuple):
    gaussian: Singular
    lost: Lost
    misfit: Array
    """The squared distance of the readings from what the prior predicts, in sds."""
    log_evidence: Array
    """By the pseudo-determinant, where some readings just repeat others."""
    contradicted: Status
    too_sharp: Status


def observe(
    prior: Singular, matrix: Array, y: Array, offset: Array | None, noise: Semidefinite | Diagonal
) -> Posterior:
    """y = Ax + b + noise, where NaN is a reading that was not made."""
    engine, xp = prior.covariance.dense.engine, prior.covariance.dense.engine.xp
    seen, shift = xp.ones((1, y.shape[1]), dtype=xp.bool), xp.zeros((1, 1)) if offset is None else offset
    if any_true(engine, xp.isnan(y)):
        seen = ~xp.isnan(y)
        matrix, y, shift = xp.where(seen[:, :, None], matrix, 0.0), xp.where(seen, y, 0.0), xp.where(seen, shift, 0.0)
    value_error = VALUE_ROUNDING * (xp.abs(y) + xp.abs(shift) + matvec(engine, xp.abs(matrix), xp.abs(prior.mean)))
    sizes = row_norms(engine, matrix * prior.covariance.scales()[:, None, :])
    sent = Constraints(Rows(matrix, y - shift), sizes, xp.zeros((1, 1)), value_error)
    split: _Independent | _Correlated
    if isinstance(noise, Diagonal):
        split = _Independent(engine, sent, seen, noise)
    else:
        split = _Correlated(sent, seen, noise, xp.abs(sent.rows.values - matvec(engine, matrix, prior.mean)))

    if any_true(engine, split.is_exact):
        fixed, spanned, distance, contradicted = _constrain(prior, split.exact())
    else:
        fixed, spanned, distance, contradicted = prior, xp.zeros((1, y.shape[1], 1)), xp.zeros(1), OK
    (mean, root), is_sharp, misfit, cost, too_sharp = _weigh(fixed, split.noisy())
    rounding = prior.covariance.rounding
    if isinstance(noise, Semidefinite):  # Its rounding shows only in directions in which it is itself thin.
        rounding = xp.where(noise.dense.is_far_from_singular(), rounding, xp.maximum(rounding, noise.rounding))
    covariance = semidefinite.from_root(engine, root, rounding)

    used = xp.any(spanned != 0, axis=1)
    rank = count_true(engine, used) + count_true(engine, split.is_noisy)
    log_evidence = 0.0 - (0.5 * (distance + LOG_2PI * rank) + cost + split.half_log_det(spanned, used))

    def lost() -> Array:
        return is_sharp | singular.is_lost_from(covariance, prior.covariance.scales())

    return Posterior(Singular(mean, covariance), lost, distance + misfit, log_evidence, contradicted, too_sharp)


class _Independent:
    """Readings with independent noise, as constraints and as readings with unit noise."""

    def __init__(self, engine: Engine, sent: Constraints, seen: Array, noise: Diagonal) -> None:
        self.engine, self.sent, self.sds = engine, sent, nonzero_or_one(engine, noise.scales())
        self.is_noisy, self.is_exact = seen & (noise.entries > 0), seen & (noise.entries == 0)

    def _scaled(self, scales: Array) -> Rows:
        return Rows(self.sent.rows.matrix * scales[:, :, None], self.sent.rows.values * scales)

    def exact(self) -> Constraints:
        kept = self.engine.xp.astype(self.is_exact, self.engine.xp.float64)
        return self.sent._replace(rows=self._scaled(kept), sizes=self.sent.sizes * kept)

    def noisy(self) -> Rows:
        return self._scaled(self.engine.xp.where(self.is_noisy, 1 / self.sds, 0.0))

    def half_log_det(self, spanned: Array, used: Array) -> Array:
        """Of the noise beside the root that the constraints have under the prior, which is `spanned`."""
        xp = self.engine.xp
        own = xp.sum(xp.log(xp.where(self.is_noisy, self.sds, 1.0)), axis=-1)
        return own + semidefinite.half_log_pseudo_det(self.engine, spanned, used)


class _Correlated:
    """The same for any noise. In its sds, the constraints are the part of the readings outside the span of its root."""

    def __init__(self, sent: Constraints, seen: Array, noise: Semidefinite, surprise: Array) -> None:
        """`surprise` (B, M) is the size of each innovation."""
        self.engine = engine = noise.dense.engine
        self.surprise = surprise
        found = directions(engine, engine.xp.where(seen[:, :, None], noise.root, 0.0))
        self.is_noisy = found.values > noise.rounding[:, None] + ROOT_ROUNDING
        self.sent, self.noise, self.found = sent, noise, found.keeping(engine, self.is_noisy)
        self.is_exact = count_true(engine, self.is_noisy) < count_true(engine, seen)
        self.units = nonzero_or_one(engine, found.sizes)

    def _mapped(self, transform: Array) -> Rows:
        matrix, values = self.sent.rows
        return Rows(self.engine.matmul(transform, matrix), matvec(self.engine, transform, values))

    def exact(self) -> Constraints:
        engine, xp, sent, count = self.engine, self.engine.xp, self.sent, self.units.shape[1]
        outside = xp.where(self.is_exact[:, None, None], xp.eye(count) - engine.gram(self.found.left), 0.0)
        # A reading with no noise at all stays as it was sent. The others are mixed, with some rounding.
        is_mixed = (self.found.sizes > 0) & self.is_exact[:, None]
        outside = xp.where(xp.abs(outside) > ROOT_ROUNDING, outside, 0.0)
        transform = outside / self.units[:, None, :]
        sizes = matvec(engine, xp.abs(transform), sent.sizes)
        matrix_error = xp.where(is_mixed, self.noise.rounding[:, None] * sizes, 0.0)
        slack = xp.where(is_mixed, _slack(engine, self.noise.rounding, count)[:, None], 0.0)
        mixed = xp.where(is_mixed, self.noise.rounding[:, None] * matvec(engine, xp.abs(transform), self.surprise), 0.0)
        value_error = matvec(engine, xp.abs(transform), sent.value_error) + slack + mixed
        return Constraints(self._mapped(transform), sizes, matrix_error, value_error)

    def noisy(self) -> Rows:
        return self._mapped(self.found.inverse_left(self.engine))

    def half_log_det(self, spanned: Array, used: Array) -> Array:
        columns = joined(self.engine, [self.found.root(), self.units[:, :, None] * spanned], 2)
        return semidefinite.half_log_pseudo_det(self.engine, columns, joined(self.engine, [self.is_noisy, used], 1))


def _slack(engine: Engine, rounding: Array, dimension: int) -> Array:
    """How many sds (B) from the support of a covariance with this `rounding` a reading may be, and still agree."""
    least, most = entries_rounding(dimension), (semidefinite.EIGENVALUE_ROUNDING * dimension) ** 0.5
    return engine.xp.minimum(DETERMINED * engine.xp.maximum(rounding, least), most)


def _constrain(prior: Singular, given: Constraints) -> tuple[Singular, Array, Array, Status]:
    """The posterior, the root of the constraints under the prior, their squared distance, and whether they agree."""
    (mean, covariance), (matrix, values), engine = prior, given.rows, prior.covariance.dense.engine
    xp, root, sds, rounding = engine.xp, covariance.root, covariance.scales(), covariance.rounding[:, None]
    terms, units = matrix * sds[:, None, :], nonzero_or_one(engine, given.sizes)
    found = directions(engine, engine.matmul(matrix, root), given.sizes)
    mixing = row_norms(engine, found.left.mT * (given.matrix_error / units)[:, None, :])
    kept = found.values > rounding * found.spread_of(engine, terms) + mixing + ROOT_ROUNDING
    found, count = found.keeping(engine, kept), kept.shape[1]

    innovation, whitening = values - matvec(engine, matrix, mean), found.inverse_left(engine)
    whitened, turned = matvec(engine, whitening, innovation), engine.matmul(root, found.right.mT)
    gain, moved = engine.matmul(turned[:, :, :count], whitening), mean + matvec(engine, turned[:, :, :count], whitened)
    # A second step brings the constraints to the rounding of the new mean, however far away the old one was.
    moved = moved + matvec(engine, gain, values - matvec(engine, matrix, moved))

    is_free = xp.concat([~kept, xp.ones((kept.shape[0], root.shape[2] - count), dtype=xp.bool)], axis=1)
    root = xp.where(is_free[:, None, :], turned, 0.0)
    # The prior's rounding reaches the posterior by way of I − gain·A.
    carried = row_norms(engine, (xp.eye(sds.shape[1]) - engine.matmul(gain, matrix)) * sds[:, None, :])
    is_known = row_norms(engine, root) < rounding * xp.minimum(carried, sds) + ROOT_ROUNDING * sds
    root = semidefinite.without_empty_columns(engine, xp.where(is_known[:, :, None], 0.0, root))
    posterior = semidefinite.from_root(engine, root, covariance.rounding)
    sizes = matvec(engine, xp.abs(gain), xp.abs(values) + matvec(engine, xp.abs(matrix), xp.abs(moved)))
    first_step = xp.abs(mean) + sds * row_norms(engine, whitened)[:, None]
    moved = singular.without_residue(posterior, moved, sizes + ROOT_ROUNDING * first_step)

    # What the prior cannot explain is itself a combination of the constraints, and is held to that one's rounding.
    is_constant, spanned = given.sizes == 0, found.root()
    scaled = xp.where(is_constant, 0.0, innovation / units)
    miss = scaled - matvec(engine, found.left, matvec(engine, found.left.mT, scaled))
    length = row_norms(engine, miss)
    along = share_of(engine, miss, length[:, None]) / units
    allowed = _slack(engine, covariance.rounding, sds.shape[1]) * row_norms(engine, matvec(engine, terms.mT, along))
    allowed = allowed + engine.dot(xp.abs(along), given.value_error)
    allowed = allowed + ROOT_ROUNDING * row_norms(engine, scaled)
    contradicted = (length > allowed) | xp.any(is_constant & (xp.abs(innovation) > given.value_error), axis=-1)
    reason = (
        "These values contradict each other, or what the Gaussian knows exactly. Check them, or give them some noise."
    )
    status = overflowing(engine, given.sizes) + failing(engine, contradicted, "out_of_range", reason)
    return Singular(moved, posterior), spanned, engine.dot(whitened, whitened), status


def _standard_normal(engine: Engine, dimension: int) -> Gaussian:
    return Gaussian(engine.xp.zeros((1, dimension)), Diagonal(engine, engine.xp.ones((1, dimension))))


def _moved(prior: Singular, z: Gaussian) -> tuple[Array, Array]:
    """The mean and root of x = μ + Sz."""
    root = prior.covariance.root
    return prior.mean + matvec(z.covariance.engine, root, z.mean), z.covariance.times_root(root)


def _weigh(prior: Singular, rows: Rows) -> tuple[tuple[Array, Array], Array, Array, Array, Status]:
    """For readings with unit noise: the mean and root, whether entries would lose a reading, the misfit and cost."""
    covariance, engine = prior.covariance, prior.covariance.dense.engine
    xp, (signal, terms) = engine.xp, singular.mapped_root(covariance, rows.matrix)
    innovation = rows.values - matvec(engine, rows.matrix, prior.mean)
    noise, z = _standard_normal(engine, signal.shape[1]), _standard_normal(engine, signal.shape[2])
    readings = update.Readings(signal, innovation, noise.covariance, signal, xp.zeros(1))
    posterior = update.update(engine, [update.Factor(z), readings], z.mean)
    mean, root = _moved(prior, posterior.gaussian)

    resolution = entries_rounding(root.shape[1])
    before, after = row_norms(engine, signal), row_norms(engine, posterior.gaussian.covariance.times_root(signal))
    was_held = before > 4 * resolution * row_norms(engine, terms)
    is_held = after >= resolution * row_norms(engine, rows.matrix * row_norms(engine, root)[:, None, :])
    reason = "The readings are too sharp beside the prior, even for a Cholesky factor. Use a less vague prior."
    status = tuple(
        each._replace(reason=reason) if each.code == "ill_conditioned" else each for each in posterior.status
    )
    return (mean, root), xp.any(was_held & ~is_held, axis=-1), posterior.misfit(), posterior.cost(), status


def multiply(
    engine: Engine, factors: Sequence[tuple[Singular, Array | None]], naturals: Sequence[Natural]
) -> tuple[Singular, Lost, Status, Status]:
    """Each factor to its power (B, 1). The statuses are those of the factors, and of the form.

    The first factor with a positive power is the prior, and each later one is a reading of x with its own covariance
    for noise. A factor with a negative power must be definite, and joins the `naturals`.
    """
    xp, size = engine.xp, factors[0][0].mean.shape[1]
    mean, root, rounding = xp.zeros((1, size)), xp.zeros((1, size, size)), xp.zeros(1)
    started, later, divisors, faults = xp.zeros((1, 1), dtype=xp.bool), [], [], OK
    for (own_mean, own), exponent in factors:
        subnormal = (own.dense.diagonal() > 0) & (own.dense.diagonal() < singular.LEAST_VARIANCE)
        reason = "The precision of coordinate {coordinate} is beyond the range of a double. Rescale it."
        faults += failing(engine, subnormal, "out_of_range", reason)
        power = xp.ones((1, 1)) if exponent is None else exponent
        scaled = own.root / xp.sqrt(xp.where(power > 0, power, 1.0))[:, :, None]
        if any_true(engine, is_first := (power > 0) & ~started):
            padded = joined(engine, [scaled, xp.zeros((1, size, size - scaled.shape[2]))], 2)
            mean, root = xp.where(is_first, own_mean, mean), xp.where(is_first[:, :, None], padded, root)
            rounding = xp.where(is_first[:, 0], own.rounding, rounding)
        if any_true(engine, is_later := (power > 0) & started):
            later.append((xp.where(is_later, own_mean, xp.nan), semidefinite.from_root(engine, scaled, own.rounding)))
        if any_true(engine, power < 0):
            divisors.append((Singular(own_mean, own), xp.minimum(power, 0.0)))
        started = started | (power > 0)
    reason = "A singular factor needs a positive power, or another factor that has one and is not in the natural form."
    faults += failing(engine, ~started, "not_positive_definite", reason)

    result = Singular(mean, semidefinite.from_root(engine, semidefinite.without_empty_columns(engine, root), rounding))
    losses, too_sharp = [] if later else [singular.as_sent(result)], OK
    for values, noise in later:
        posterior = observe(result, xp.eye(size)[None, ...], values, None, noise)
        result, losses = posterior.gaussian, [*losses, posterior.lost]
        faults, too_sharp = faults + posterior.contradicted, too_sharp + posterior.too_sharp
    if divisors or naturals:
        result, status = _times_naturals(result, divisors, naturals)
        faults += status
    return result, lambda: xp.any(joined(engine, [each()[:, None] for each in losses], 1), axis=1), faults, too_sharp


def _times_naturals(
    prior: Singular, divisors: Sequence[tuple[Singular, Array]], naturals: Sequence[Natural]
) -> tuple[Singular, Status]:
    """Each is restricted to the support of the prior, where it is a natural factor of z."""
    (mean, covariance), engine = prior, prior.covariance.dense.engine
    root, status, restricted = covariance.root, OK, []
    for phi1, phi2 in naturals:
        pull = matvec(engine, root.mT, phi1 + 2 * matvec(engine, phi2, mean))
        restricted.append(Natural(pull, engine.matmul(root.mT, engine.matmul(phi2, root))))
    for (own_mean, own), power in divisors:
        found = directions(engine, own.root)
        found = found.keeping(engine, found.values > own.rounding[:, None] + ROOT_ROUNDING)
        is_singular = count_true(engine, found.values > 0) < mean.shape[1]
        reason = "A singular factor has no precision to divide by. Give it a power of 0 or more."
        status += failing(engine, is_singular & (power[:, 0] < 0), "not_positive_definite", reason)
        whitening = found.inverse_left(engine)
        signal = engine.matmul(whitening, root).mT
        pull = matvec(engine, signal, matvec(engine, whitening, own_mean - mean))
        restricted.append(Natural(pull, -0.5 * engine.gram(signal)).to_power(power))
    standard = update.Factor(_standard_normal(engine, root.shape[2]))
    z, improper = product(engine, [standard], restricted)
    mean, root = _moved(prior, z)
    return Singular(mean, semidefinite.from_root(engine, root, covariance.rounding)), status + improper
