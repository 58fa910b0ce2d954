"""The background: a wide multivariate Cauchy that takes the rows of no cluster. Only its share of them is learned."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import digamma

from gaussnode.beliefs.scalar import LOG_2PI
from gaussnode.engines.arrays import count_true
from gaussnode.engines.protocol import Array, Engine
from gaussnode.models.mixture.score import Student

# Its scale, in each column's sds. Any narrower, and it competes with the clusters for their own rows in wide data.
WIDTH = 4.0
# The Beta prior of its share expects one row in twenty.
PRIOR_STRAYS, PRIOR_OTHERS = 1.0, 19.0


class Background(NamedTuple):
    """Its `weight` (), and its `centre` and `scale` (D)."""

    weight: Array
    centre: Array
    scale: Array

    def log_density(self, engine: Engine, rows: Array, has_missing: bool) -> Array:
        """Of rows (N, D), over the coordinates that are not NaN, and without the weight."""
        xp, deviations = engine.xp, (rows - self.centre) / self.scale
        seen, logs = xp.full(1, float(rows.shape[1])), xp.log(self.scale)
        if not has_missing:
            return log_cauchy(engine, seen, engine.dot(deviations, deviations), xp.sum(logs))
        missing = xp.isnan(rows)
        deviations, log_scales = xp.where(missing, 0.0, deviations), xp.sum(xp.where(missing, 0.0, logs), axis=1)
        return log_cauchy(engine, count_true(engine, ~missing), engine.dot(deviations, deviations), log_scales)


def log_cauchy(engine: Engine, seen: Array, distances: Array, log_scales: Array | float) -> Array:
    one, log_volumes = engine.xp.ones(1), 0.5 * LOG_2PI * seen + log_scales
    return Student(one, one).log_density(engine, seen, distances[:, None], log_volumes[:, None])[:, 0]


def log_standard_density(dimension: int, squared_norms: Array) -> Array:
    """On the host, of complete standardised rows."""
    half = 0.5 * (dimension + 1)
    constant = math.lgamma(half) - half * math.log(math.pi) - dimension * math.log(WIDTH)
    result: Array = constant - half * np.log1p(squared_norms / WIDTH**2)
    return result


class Share(NamedTuple):
    """The Beta belief about the background's share, given the weight of its rows and of the others."""

    strays: float
    others: float

    def _shapes(self) -> tuple[float, float]:
        return PRIOR_STRAYS + self.strays, PRIOR_OTHERS + self.others

    def mean(self) -> float:
        return self._shapes()[0] / sum(self._shapes())

    def log_evidence(self) -> float:
        return _log_beta(*self._shapes()) - _log_beta(PRIOR_STRAYS, PRIOR_OTHERS)

    def costs(self) -> tuple[float, float, float]:
        """⟨ln share⟩, ⟨ln(1 − share)⟩, and the KL from the prior."""
        a, b = self._shapes()
        of_strays, of_others, of_both = digamma((a, b, a + b)).tolist()
        of_strays, of_others = of_strays - of_both, of_others - of_both
        return of_strays, of_others, self.strays * of_strays + self.others * of_others - self.log_evidence()


def _log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
