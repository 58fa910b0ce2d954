"""The posterior given linear readings with Gaussian noise."""

from collections.abc import Collection
from typing import NamedTuple

from gaussnode.errors import Place
from gaussnode.maths import checks
from gaussnode.maths.arrays import LOG_2PI, as_float
from gaussnode.maths.definite import Definite, Diagonal, matvec
from gaussnode.maths.engine import Array, Engine, Results
from gaussnode.maths.gaussian import gain
from gaussnode.maths.gaussian.evidence import Evidence, combine, evidence_of
from gaussnode.maths.gaussian.forms import Form, Gaussian, GivenGaussian, write
from gaussnode.maths.rows import map_rows, selected


class GivenNoise(NamedTuple):
    """Variances (B, M), or covariances (B, M, M) not yet checked."""

    spread: Array
    place: Place

    @property
    def shared(self) -> bool:
        return bool(self.spread.shape[0] == 1)

    def read(self, engine: Engine) -> Definite:
        if self.spread.ndim == 2:
            return Diagonal(engine, self.spread)
        return checks.read_definite(engine, self.spread, self.place)


def observe(
    engine: Engine,
    given: GivenGaussian,
    matrix: Array,
    y: Array,
    given_noise: GivenNoise,
    has_missing: bool,
    form: Form,
    outputs: Collection[str],
) -> Results:
    """The posterior given y = Ax + noise, and ln p(y) = −(misfit² + M ln 2π + ln|N| + ln|Σ| − ln|Σ'|)/2."""
    xp = engine.xp
    observations, dimension = matrix.shape[1:]

    def of_block(prior: Gaussian, linear: Array, values: Array, noise: Definite) -> Results:
        seen = xp.full(1, float(observations))
        if has_missing:
            missing = xp.isnan(values)
            noise, seen = noise.without(missing), as_float(engine, xp.count_nonzero(~missing, axis=-1))
            values, linear = xp.where(missing, 0.0, values), xp.where(missing[:, :, None], 0.0, linear)
        whitened = noise.whiten_columns(linear)

        def innovation(origin: Array) -> Array:
            return noise.whiten(values - matvec(engine, linear, origin))

        def by_least_squares() -> tuple[Results, Array]:
            posterior, misfit = combine(
                engine, prior.mean, lambda at: [evidence_of(prior, at), Evidence(whitened.mT, innovation(at))]
            )
            sharpening = prior.covariance.half_log_det() - posterior.covariance.half_log_det()
            return write(engine, posterior, form) if "gaussian" in outputs else {}, 0.5 * misfit() + sharpening

        by_gain = form == "covariance" and observations <= dimension and gain.applies_to(prior.covariance)
        quick = gain.observed(engine, prior, whitened, innovation(prior.mean)) if by_gain else None
        results, surprise = quick or by_least_squares()
        log_evidence = -surprise - (0.5 * LOG_2PI * seen + noise.half_log_det())
        results["log_evidence"] = xp.where(seen > 0, log_evidence, 0.0) if has_missing else log_evidence
        return selected(results, outputs)

    full_noise = given_noise.spread.ndim == 3 and (has_missing or not given_noise.shared)
    width = max(dimension * max(dimension, observations), observations**2 * full_noise)
    return map_rows(engine, of_block, [given, matrix, y, given_noise], width)
