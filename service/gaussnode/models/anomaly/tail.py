"""From a row's distances to its score, and from the score to the chance that a normal row has a larger one."""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import betaln, digamma

from gaussnode.engines.protocol import Array, Engine, Namespace

FEWEST_DOF, MOST_DOF = 1.0, 200.0
# The tail's degrees of freedom are fitted to about this many of the rows.
SAMPLED_ROWS = 2000
# The generalised Pareto is fitted to this share of the scores, and to no fewer than so many.
TOP_SHARE, FEWEST_TOP = 0.1, 10
# Scores are already logs of a tail, so a larger shape is a stray outlier's doing, and would hide gross faults.
MOST_SHAPE = 0.25
# The table of scores has up to so many entries, and ends at this rank: rarer ranks are mostly noise.
KNOTS, LAST_RANK = 48, 5


def component_scores(engine: Engine, distance_squared: Array, seen: Array, dof: Array, handicaps: Array) -> Array:
    """(N, K): minus the log of each component's tail, plus its handicap. A row's score is the least of them.

    A tail, unlike a distance or a density, means the same however many coordinates were `seen` (N).
    """
    return handicaps - _log_student_tail(engine.xp, distance_squared, engine.xp.maximum(seen, 1.0)[:, None], dof)


def _log_student_tail(xp: Namespace, distance_squared: Array, seen: Array, dof: Array) -> Array:
    """Under a Student t, d²/p over p coordinates is F(p, ν). This is the saddlepoint approximation to its tail.

    With the deviance r² and the standardised distance u from the middle, the nearer tail is exp(−r²/2)/(u√2π) far
    out (Lugannani and Rice 1980), and ½ at the middle, with a Gaussian's slope there. That is near enough for a score
    that is calibrated afterwards, and the exact tail would take most of a call.
    """
    growth = (dof + distance_squared) / (dof + seen)
    log_bound = 0.5 * (seen * xp.log(distance_squared / seen) - (dof + seen) * xp.log(growth))
    u_squared = ((distance_squared - seen) / growth) ** 2 * (0.5 * dof / (seen * (dof + seen)))
    slope = math.sqrt(8 / math.pi)
    log_nearer = log_bound - xp.log(
        slope * xp.sqrt(u_squared) + xp.sqrt(4 + (math.sqrt(2 * math.pi) - slope) ** 2 * u_squared)
    )
    return xp.where(distance_squared > seen, log_nearer, xp.log1p(-xp.exp(log_nearer)))


def handicaps(engine: Engine, weights: Array, half_log_dets: Array, dimension: Array, dof: Array) -> Array:
    """(K): what makes far rows rank as by their density, so that a wide or rare component excuses less.

    The log of a Student t's tail falls ν/(ν + D) times as fast as the log of its density.
    """
    sparseness = half_log_dets - engine.xp.log(weights)
    result: Array = (sparseness - engine.xp.min(sparseness)) * dof / (dof + dimension)
    return result


def fitted_student(distance_squared: Array, seen: Array) -> tuple[float, float]:
    """The degrees of freedom, and the factor on the scale matrices, under which these host distances are likeliest."""
    usable = np.flatnonzero((distance_squared > 0) & (seen > 0))
    usable = usable[:: 1 + len(usable) // SAMPLED_ROWS]
    if not len(usable):
        return MOST_DOF, 1.0
    typical = np.median(distance_squared[usable] / seen[usable])
    squares, shapes = distance_squared[usable] / typical, 0.5 * seen[usable]
    distinct, counts = np.unique(shapes, return_counts=True)

    def cost(logs: Array) -> tuple[float, Array]:
        """With its gradient. d²/(ν·factor) has a beta prime distribution, with shapes p/2 and ν/2."""
        half_dof, log_scale = 0.5 * math.exp(logs[0]), logs[0] + logs[1]
        ratios, powers = squares * math.exp(-log_scale), shapes + half_dof
        misfits = np.log1p(ratios)
        total = powers @ misfits + counts @ (betaln(distinct, half_dof) + distinct * log_scale)
        by_scale = counts @ distinct - powers @ (ratios / (1 + ratios))
        by_shape = half_dof * (misfits.sum() + counts @ (digamma(half_dof) - digamma(distinct + half_dof)))
        return float(total) / len(squares), np.array([by_scale + by_shape, by_scale]) / len(squares)

    bounds = [(math.log(FEWEST_DOF), math.log(MOST_DOF)), (-5.0, 5.0)]
    dof, factor = np.exp(minimize(cost, np.array([2.0, 0.0]), jac=True, bounds=bounds, tol=1e-12).x)
    return float(dof), float(factor * typical)


class Tail(NamedTuple):
    """The log of the chance that a normal row scores as high.

    It is linear between the entries of a table (Q), whose `scores` rise from 0. Beyond the last one it is a
    generalised Pareto's, with this `scale` and `shape`.
    """

    scores: Array
    log_probabilities: Array
    scale: Array
    shape: Array

    def at(self, engine: Engine, scores: Array) -> Array:
        xp, knots, logs = engine.xp, self.scores, self.log_probabilities
        slopes = xp.concat([(logs[1:] - logs[:-1]) / (knots[1:] - knots[:-1]), xp.zeros(1)])
        left = xp.maximum(xp.searchsorted(knots, scores, side="right") - 1, 0)
        within = xp.take(logs, left) + xp.take(slopes, left) * (scores - xp.take(knots, left))
        beyond = xp.maximum(scores - knots[-1], 0.0) / self.scale
        result: Array = within - xp.log1p(self.shape * beyond) / self.shape
        return result


def fitted_tail(held_out: Array) -> Tail:
    """From the host scores of normal rows that were each held out of the fit."""
    scores, count = np.sort(held_out), len(held_out)
    top = min(max(int(TOP_SHARE * count), FEWEST_TOP), count // 2)
    threshold = scores[-top - 1]
    excess = scores[-top:] - threshold + 1e-9
    # By probability-weighted moments (Hosking and Wallis 1987).
    weighted = excess @ (1 - (np.arange(top) + 0.65) / top) / top
    shape = float(np.clip(2 - excess.mean() / (excess.mean() - 2 * weighted), 0.0, MOST_SHAPE))
    # An exponential whose scale was estimated from k values predicts as a Pareto of shape 1/k.
    scale, shape = excess.mean() * (1 - shape), shape + 1 / top

    ranks = np.geomspace(min(LAST_RANK, top), count, KNOTS - 1).round().astype(int)
    knots = np.unique([0.0, *scores[-ranks]])
    by_rank = np.log((count - scores.searchsorted(knots) + (knots == 0)) / (count + 1))
    by_pareto = math.log((top + 1) / (count + 1)) - np.log1p(np.maximum(knots - threshold, 0) * shape / scale) / shape
    # The smooth curve steadies the rare ranks, and the ranks keep it from hiding a value that often repeats.
    logs = np.minimum.accumulate(np.where(knots > threshold, np.maximum(by_rank, by_pareto), by_rank))
    return Tail(knots, logs, np.array([scale + shape * (knots[-1] - threshold)]), np.array([shape]))
