"""A second plan for a box that tilting leaves hard: each variable is drawn with an eye to the bounds still to come.

Expectation propagation replaces each row's bounds by a Gaussian factor, its *site* (Cunningham, Hennig and
Lacoste-Julien, 2011). A variable is drawn given the earlier ones and the later rows' sites, so its mean follows the
earlier draws and its sd narrows. Unlike a tilt, that can make the weights worse, so the two plans must be compared.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from gaussnode.engines.protocol import Array
from gaussnode.models.box.interval import Intervals
from gaussnode.models.box.plan import Plan, moments

MOST_SWEEPS = 60
# Each sweep moves all sites together, so only this share of the way.
DAMPING = 0.5
# In sds. Sites need not be exact, since they cannot bias the estimate.
SETTLED = 0.02
# No site narrows a variance to less than this share, which keeps their sum well conditioned.
NARROWEST = 1e-6
# Sites keep this share of their precision. With all of it, draws are too narrow, and rare ones have vast weights.
TEMPERING = 0.5


class Warp(NamedTuple):
    """A plan draws t, and the standard variables that it has drawn are `matrix`·t + `offset`: (1, R, R), (1, R, 1)."""

    matrix: Array
    offset: Array


def looking_ahead(plan: Plan, keep_going: Callable[[], bool]) -> tuple[Plan, Warp] | None:
    """For a plan of one item. None if the sites cannot be found."""
    variable, factor, bounds = plan.variable[0], plan.factor[0], np.concatenate(plan.intervals)
    if (sites := _sites(factor, bounds, keep_going)) is None:
        return None
    matrix, offset = _warp(factor, variable, *sites)
    sds, shift = np.diagonal(matrix)[variable], factor @ offset
    intervals = Intervals(*(each[None] / sds for each in (bounds[0] - shift, bounds[1] - shift, bounds[2])))
    warped = (factor @ matrix / sds[:, None])[None]
    # The last variable is not drawn, and no row comes after it.
    warp = Warp(matrix[None, :-1, :-1].copy(), offset[None, :-1, None])
    return plan._replace(factor=warped, intervals=intervals, tilt=np.zeros_like(plan.tilt)), warp


def _sites(factor: Array, bounds: Array, keep_going: Callable[[], bool]) -> tuple[Array, Array] | None:
    """Each row's site, exp(pull·x − precision·x²/2), tempered so that the approximation keeps its mean."""
    precision, pull = np.zeros((2, len(factor)))
    for _ in range(MOST_SWEEPS):
        try:
            root = np.linalg.cholesky(np.eye(factor.shape[1]) + factor.T * precision @ factor)
        except np.linalg.LinAlgError:
            return None
        whitened = np.linalg.solve(root, factor.T)
        mean, variance = whitened.T @ (whitened @ pull), np.vecdot(whitened.T, whitened.T)
        # The cavity is the approximation without the row's own site.
        cavity_variance = variance / (1 - precision * variance)
        cavity_mean, cavity_sd = mean + cavity_variance * (precision * mean - pull), np.sqrt(cavity_variance)
        if not (np.isfinite(cavity_mean).all() and (bounds[2] / cavity_sd > 0).all() and keep_going()):
            return None
        _, moved, kept = np.transpose([moments(bounds, i, cavity_mean[i], cavity_sd[i]) for i in range(len(factor))])
        new_mean, new_variance = cavity_mean + cavity_sd * moved, cavity_variance * np.maximum(kept, NARROWEST)
        if (np.hypot(new_mean - mean, np.sqrt(new_variance) - np.sqrt(variance)) < SETTLED * np.sqrt(variance)).all():
            break
        precision += DAMPING * (1 / new_variance - 1 / cavity_variance - precision)
        pull += DAMPING * (new_mean / new_variance - cavity_mean / cavity_variance - pull)
    return TEMPERING * precision, pull - (1 - TEMPERING) * precision * mean


def _warp(factor: Array, variable: Array, precision: Array, pull: Array) -> tuple[Array, Array]:
    """Integrate out the variables from the last. What the later rows say of the rest is exp(hᵀz − zᵀPz/2)."""
    rank = factor.shape[1]
    # Variable j is drawn by way of t = `inverse`[j]·z − `centre`[j].
    inverse, centre, p, h = np.zeros((rank, rank)), np.zeros(rank), np.zeros((rank, rank)), np.zeros(rank)
    for j in range(rank - 1, -1, -1):
        root = np.sqrt(1 + max(p[j, j], 0.0))
        inverse[j, :j], inverse[j, j], centre[j] = p[j, :j] / root, root, h[j] / root
        own = variable == j
        rows = factor[own, : j + 1]
        p, h = p + rows.T * precision[own] @ rows, h + pull[own] @ rows
        gain = p[j, :j] / (1 + p[j, j])
        p, h = p[:j, :j] - np.outer(gain, p[j, :j]), h[:j] - gain * h[j]
    matrix = solve_triangular(inverse, np.eye(rank), lower=True, check_finite=False)
    return matrix, matrix @ centre
