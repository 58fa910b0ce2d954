"""Scoring points under a mixture."""

from typing import NamedTuple

from gaussnode.batching.status import Status, failing
from gaussnode.beliefs import tails
from gaussnode.engines.protocol import Array, Engine
from gaussnode.models.student import log_gamma_ratio

# A tail is taken at no more than this squared distance, so that it stays finite.
FARTHEST = 1e200


class Student(NamedTuple):
    """Student t's (K) with `dof` degrees of freedom. The squared distance over that is a Gaussian's over `widening`."""

    dof: Array
    widening: Array

    def log_density(self, engine: Engine, seen: Array, distances: Array, log_volumes: Array) -> Array:
        """From the Gaussians' scores (N, K) on the coordinates `seen` (N)."""
        xp, half_seen, half_dof = engine.xp, 0.5 * seen[:, None], 0.5 * self.dof
        constant = log_gamma_ratio(engine, half_dof, half_seen) - half_seen * xp.log(0.5 * self.widening)
        result: Array = constant - log_volumes - (half_dof + half_seen) * xp.log1p(distances / self.widening)
        return result


class Posterior(NamedTuple):
    """What a Normal-Wishart (K) has beside its mean and expected precision."""

    mean_weight: Array
    dof: Array

    def predictive(self, dimension: int) -> Student:
        """Bishop, PRML, 10.81."""
        return Student(self.dof - (dimension - 1), self.dof * (1 + 1 / self.mean_weight))


def log_tails(engine: Engine, seen: Array, distances: Array, student: Student | None) -> Array:
    """The log of the chance (N, K) that a row of each component lies farther out."""
    if student is None:
        return tails.log_tail(engine, distances, seen[:, None], None)
    # A t on p coordinates is the prediction of a Gaussian that was fitted to dof + p rows.
    rows = student.dof + engine.xp.maximum(seen, 1.0)[:, None]
    fitted = tails.Fitted(rows, engine.xp.zeros(1))
    return tails.log_tail(engine, distances * ((rows + 1) / student.widening), seen[:, None], fitted)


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
