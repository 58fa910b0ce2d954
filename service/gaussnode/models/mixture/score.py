"""Scoring points under a mixture."""

from typing import NamedTuple

from gaussnode.batching.status import Status, failing
from gaussnode.engines.protocol import Array, Engine
from gaussnode.models.student import log_gamma_ratio


class Posterior(NamedTuple):
    """What a Normal-Wishart (K) has beside its mean and expected precision."""

    mean_weight: Array
    dof: Array

    def log_density(self, engine: Engine, dimension: int, seen: Array, distances: Array, log_volumes: Array) -> Array:
        """Of each component's prediction, a Student t with ν − D + 1 degrees of freedom, from its Gaussian's scores."""
        xp, half_seen, half_dof = engine.xp, 0.5 * seen[:, None], 0.5 * (self.dof - (dimension - 1))
        # The t's squared distance over its degrees of freedom is the Gaussian's over this.
        widening = self.dof * (1 + 1 / self.mean_weight)
        constant = log_gamma_ratio(engine, half_dof, half_seen) - half_seen * xp.log(0.5 * widening)
        result: Array = constant - log_volumes - (half_dof + half_seen) * xp.log1p(distances / widening)
        return result


def mixed(engine: Engine, logs: Array) -> tuple[Array, Array, Array, Status]:
    """From ln(weight × density) (N, K): the log-density, and the responsibilities as numerators and their sum.

    The status is that of the responsibilities.
    """
    xp, highest = engine.xp, engine.xp.max(logs, axis=1)
    too_far = xp.isinf(highest)
    shares = xp.exp(logs - xp.where(too_far, 0.0, highest)[:, None])
    totals = xp.sum(shares, axis=1)
    reason = "The point is too far from every component to say which is nearest. Ask for log_density alone."
    return highest + xp.log(totals), shares, totals, failing(engine, too_far, "out_of_range", reason)
