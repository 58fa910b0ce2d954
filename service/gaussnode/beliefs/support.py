"""Scores under a singular Gaussian: its density on its *support*, the flat set to which all its draws belong."""

from gaussnode.beliefs.covariance import checks, semidefinite
from gaussnode.beliefs.covariance.base import row_norms
from gaussnode.beliefs.covariance.diagonal import Diagonal
from gaussnode.beliefs.covariance.semidefinite import EIGENVALUE_ROUNDING
from gaussnode.beliefs.density import MaskedScore
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.lazy import once
from gaussnode.beliefs.scalar import LOG_2PI
from gaussnode.engines.arrays import count_true, nonzero_or_one
from gaussnode.engines.linear import matvec
from gaussnode.engines.protocol import Array, Engine

# Two numbers that should be equal may differ by this share, which is the rounding of thousands of steps of a filter.
VALUE_ROUNDING = 1e-11


def has_null_directions(engine: Engine, entries: Array) -> Array:
    """Whether (B) some eigenvalue of the correlations counts as 0."""
    return ~checks.definite_within(engine, entries, -EIGENVALUE_ROUNDING * entries.shape[-1] * engine.diagonal(entries))


def has_null_root(engine: Engine, root: Array) -> Array:
    """The same, from a root whose squares a double may not hold."""
    return has_null_directions(engine, engine.gram(root / nonzero_or_one(engine, row_norms(engine, root))[:, :, None]))


class Support:
    """The directions of a `root` (B, D, K) that have spread, over the coordinates that are `seen` (B, D)."""

    def __init__(self, engine: Engine, root: Array, seen: Array | None = None) -> None:
        xp, self.root = engine.xp, root
        count = xp.full(1, float(root.shape[1])) if seen is None else count_true(engine, seen)
        self.negligible = EIGENVALUE_ROUNDING * count[:, None]
        found = semidefinite.directions(engine, root if seen is None else xp.where(seen[:, :, None], root, 0.0))
        self.found = found.keeping(engine, kept := found.values**2 > self.negligible)
        self.rank, self.whitening = count_true(engine, kept), self.found.inverse_left(engine)
        self.log_volume = semidefinite.half_log_pseudo_det(engine, self.found.root(), kept) + 0.5 * LOG_2PI * self.rank


class _Scores:
    """The outputs of a `density.Score`, for points `x` (N, D) in which NaN is missing."""

    def __init__(self, engine: Engine, x: Array, mean: Array) -> None:
        self.engine, self.xp, self.x, self.mean, self.missing = engine, engine.xp, x, mean, engine.xp.isnan(x)
        self.deviations = self.xp.where(self.missing, 0.0, x - mean)

    def beyond_rounding(self) -> Array:
        return self.xp.abs(self.deviations) > VALUE_ROUNDING * self.xp.abs(self.mean)

    def off_by(self, misses: Array, is_off: Array) -> Array:
        """The z-score of a coordinate that the others determine."""
        xp = self.xp
        return xp.where(is_off, xp.sign(misses) * xp.inf, 0.0)


class SupportScore(_Scores):
    def __init__(self, engine: Engine, x: Array, mean: Array, support: Support) -> None:
        super().__init__(engine, x, mean)
        self.support, self.found = support, support.found
        self.whitened = matvec(engine, support.whitening, self.deviations)

    @once
    def misses(self) -> Array:
        """From the support to each point, in sds. A constant that has moved is infinitely far."""
        engine, xp, found = self.engine, self.xp, self.found
        scaled = xp.where(found.sizes > 0, self.deviations / nonzero_or_one(engine, found.sizes), 0.0)
        misses = scaled - matvec(engine, found.left, self.whitened * found.values)
        return xp.where(found.sizes > 0, misses, self.off_by(self.deviations, self.beyond_rounding()))

    @once
    def is_off(self) -> Array:
        return ~(self.engine.dot(self.misses(), self.misses()) <= self.support.negligible[:, 0])

    def mahalanobis_squared(self) -> Array:
        return self.xp.where(self.is_off(), self.xp.inf, self.engine.dot(self.whitened, self.whitened))

    def log_density(self) -> Array:
        return 0.0 - (0.5 * self.mahalanobis_squared() + self.support.log_volume)

    def rank(self) -> Array:
        return self.support.rank

    def z_scores(self) -> Array:
        engine, xp, found, misses = self.engine, self.xp, self.found, self.misses()
        weighted = found.left / nonzero_or_one(engine, found.values)[:, None, :]
        scores = matvec(engine, weighted, self.whitened) / xp.sqrt(engine.dot(weighted, weighted))
        # The directions with no spread share in each coordinate that the others determine.
        is_determined = 1 - engine.dot(found.left, found.left) > EIGENVALUE_ROUNDING
        determined = self.off_by(misses, self.is_off()[:, None] & (misses * misses > EIGENVALUE_ROUNDING))
        return xp.where(self.missing, xp.nan, xp.where(is_determined, determined, scores))

    def imputed(self) -> Array:
        z = matvec(self.engine, self.found.right[:, : self.whitened.shape[1], :].mT, self.whitened)
        return self.xp.where(self.missing, self.mean + matvec(self.engine, self.support.root, z), self.x)


class ConstantsScore(_Scores):
    """For independent coordinates, of which those with a variance of 0 are constants."""

    def __init__(self, engine: Engine, x: Array, mean: Array, variances: Array) -> None:
        super().__init__(engine, x, mean)
        self.is_constant, rest = variances == 0, Gaussian(mean, Diagonal(engine, nonzero_or_one(engine, variances)))
        self.rest = MaskedScore(engine, self.xp.where(self.is_constant, self.xp.nan, x), rest)
        self.has_moved = self.is_constant & self.beyond_rounding()

    def mahalanobis_squared(self) -> Array:
        return self.xp.where(self.xp.any(self.has_moved, axis=-1), self.xp.inf, self.rest.mahalanobis_squared())

    def log_density(self) -> Array:
        return 0.0 - (0.5 * self.mahalanobis_squared() + self.rest.log_volume())

    def rank(self) -> Array:
        return count_true(self.engine, ~self.rest.missing)

    def z_scores(self) -> Array:
        determined = self.off_by(self.deviations, self.has_moved)
        return self.xp.where(self.is_constant & ~self.missing, determined, self.rest.z_scores())

    def imputed(self) -> Array:
        return self.xp.where(self.missing, self.mean, self.x)
