"""Heavy tails: each point's precision has its own Gamma(ν/2, ν/2) factor, which makes the noise Student t.

`misfit` is the scalar node's ⟨exp v⟩R, (B, N). `dof` is ν (B), or None for Gaussian noise.
"""

import math
from typing import TypeVar

from gaussnode.engines.protocol import Array, Engine

FEWEST_DOF, MOST_DOF, FIRST_DOF = 2.1, 200.0, 8.0

Dof = TypeVar("Dof", float, Array)


def log_gamma_ratio(engine: Engine, shape: Array, step: Array | float) -> Array:
    """ln Γ(shape + step) − ln Γ(shape), which cancels as it stands once the shape is large."""
    xp, gammaln = engine.xp, engine.special.gammaln
    stirling = (shape - 0.5) * xp.log1p(step / shape) + step * (xp.log(shape + step) - 1)
    series = stirling - step / (12 * shape * (shape + step))
    return xp.where(shape > 1e4, series, gammaln(shape + step) - gammaln(shape))


def tempered(engine: Engine, misfit: Array, dof: Array | None) -> Array:
    """What stands for the misfit in the node's cost, with the best belief about each point's factor."""
    if dof is None:
        return misfit
    xp, dof = engine.xp, dof[:, None]
    constant = xp.log(0.5 * dof) - 2 * log_gamma_ratio(engine, 0.5 * dof, 0.5)
    result: Array = (dof + 1) * xp.log1p(misfit / dof) + constant
    return result


def prior_cost(dof: Array | None) -> float:
    """ν's prior is uniform in ln ν. This is what heavy tails must earn to be kept."""
    return 0.0 if dof is None else math.log(math.log(MOST_DOF / FEWEST_DOF))


def variance_factor(dof: Dof | None) -> Dof | float:
    return 1.0 if dof is None else dof / (dof - 2)


def candidates(heavy_tails: bool | str) -> list[bool]:
    return [False, True] if heavy_tails == "auto" else [bool(heavy_tails)]
