"""Log-densities of points, and what an anomaly score needs beside them."""

from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.lazy import once
from gaussnode.beliefs.missing import Completion
from gaussnode.beliefs.scalar import LOG_2PI
from gaussnode.beliefs.shrunk import inverse_traces, inverse_traces_of_seen
from gaussnode.engines.arrays import any_true, count_true, with_batch
from gaussnode.engines.protocol import Array, Engine

# Scaling by this is exact, and brings any finite z-score's intermediate values into range.
RESCUE_SCALE = 2.0**-600


class Score:
    """Complete points `x` (N, D), or (N, 1, D) to meet each of K Gaussians."""

    def __init__(self, engine: Engine, x: Array, gaussian: Gaussian) -> None:
        self.engine, self.xp, self.x = engine, engine.xp, x
        self.gaussian, self.covariance = gaussian, gaussian.covariance

    @once
    def log_density(self) -> Array:
        """−(d² + p ln 2π + ln|Σ|)/2 over the p coordinates seen."""
        return -0.5 * self.mahalanobis_squared() - self.log_volume()

    def total(self) -> Array:
        return self.xp.sum(self.log_density(), axis=0)

    @once
    def mahalanobis_squared(self) -> Array:
        return self.covariance.distance_between(self.x, self.gaussian.mean)

    def log_volume(self) -> Array:
        """ln|2πΣ|/2."""
        logs = self.covariance.half_log_det() + 0.5 * self.covariance.dimension * LOG_2PI
        return logs if self.x.ndim == 2 else with_batch(self.engine, logs, self.gaussian.batch)[None, :]

    def z_scores(self) -> Array:
        """(Λd)ᵢ/√Λᵢᵢ: how far each coordinate is from what the others predict. NaN if missing, or out of range."""
        xp, scales, deviations, missing = self.xp, self.precision_scales(), self.deviations(), self.xp.isnan(self.x)
        scores = self.covariance.solve(deviations) / scales
        if any_true(self.engine, overflowed := ~xp.isfinite(scores) & ~missing):
            rescued = self.covariance.solve(RESCUE_SCALE * deviations) / scales / RESCUE_SCALE
            scores = xp.where(overflowed, rescued, scores)
        return xp.where(missing, xp.nan, scores) if any_true(self.engine, missing) else scores

    def imputed(self) -> Array:
        x = self.x
        return x if x.ndim == 2 else self.xp.broadcast_to(x, (x.shape[0], self.gaussian.batch, x.shape[2]))

    def inverse_traces(self) -> Array:
        """What the tail after a shrunk fit needs of the coordinates seen."""
        return inverse_traces(self.covariance)

    def deviations(self) -> Array:
        return self.x - self.gaussian.mean

    def precision_scales(self) -> Array:
        return self.covariance.inverse_scales()


class MaskedScore(Score):
    """Points (N, D) in which NaN is marginalised out, the plain way: each row's own covariance is factorised.

    Rows that all lack the same coordinates can give that `pattern` (1, D), and share one factor.
    """

    def __init__(self, engine: Engine, x: Array, gaussian: Gaussian, pattern: Array | None = None) -> None:
        super().__init__(engine, x, gaussian)
        self.missing = engine.xp.isnan(x)
        self.covariance = gaussian.covariance.without(self.missing if pattern is None else pattern)

    @once
    def mahalanobis_squared(self) -> Array:
        return self.covariance.distance_squared(self.deviations())

    def log_volume(self) -> Array:
        # Nothing seen has a density of exactly 1, whatever the determinants round to.
        seen = count_true(self.engine, ~self.missing)
        return self.xp.where(seen > 0, self.half_log_det() + 0.5 * LOG_2PI * seen, 0.0)

    def imputed(self) -> Array:
        return self.xp.where(self.missing, self.gaussian.mean + self.expected_deviations(), self.x)

    def inverse_traces(self) -> Array:
        # Each missing coordinate is padded with a variance of 1.
        return inverse_traces(self.covariance) - count_true(self.engine, self.missing)[:, None]

    @once
    def deviations(self) -> Array:
        return self.xp.where(self.missing, 0.0, self.x - self.gaussian.mean)

    def half_log_det(self) -> Array:
        return self.covariance.half_log_det()

    def expected_deviations(self) -> Array:
        """Right wherever a coordinate is missing."""
        return self.gaussian.covariance.multiply(self.covariance.solve(self.deviations()))


class CompletedScore(MaskedScore):
    """The fast way, for rows that share a well-conditioned covariance and lack equally many `columns`."""

    def __init__(self, engine: Engine, x: Array, gaussian: Gaussian, columns: Array) -> None:
        Score.__init__(self, engine, x, gaussian)
        self.missing = engine.xp.isnan(x)
        self.completion = Completion(engine, self.covariance, x - gaussian.mean, columns)

    def deviations(self) -> Array:
        return self.completion.deviations()

    expected_deviations = deviations

    def inverse_traces(self) -> Array:
        return inverse_traces_of_seen(self.completion)

    def half_log_det(self) -> Array:
        return self.completion.half_log_det()

    def precision_scales(self) -> Array:
        return self.xp.sqrt(self.completion.precision_diagonal())
