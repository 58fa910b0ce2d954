"""The exact steps of dx = (drift·x + offset) dt + noise of covariance diffusion·dt.

Over a time h, with F(s) = exp(drift·s): the transition is F(h), the offset is ∫F(s) ds times the rate, and the noise
is ∫F(s)·diffusion·F(s)ᵀ ds. Each is a Taylor series over a short time, which is then doubled. Van Loan's one large
exponential is not used, since it holds exp(−drift·h), which overflows over a long gap.
"""

from typing import NamedTuple

import numpy as np

from gaussnode.engines.protocol import Array

# Terms of each series, beyond the 2D that it may take for noise to reach every entry. 1/18! is below rounding.
TERMS = 18


class Step(NamedTuple):
    """Each is (items, steps, D, D)."""

    transition: Array
    integral: Array
    noise: Array


def discretised(drift: Array, diffusion: Array, intervals: Array) -> Step:
    """`intervals` is (items, steps), and the matrices have those axes too. Any of them may have length 1."""
    size, intervals = drift.shape[-1], intervals[..., None, None]
    # The spectral radius of |drift| is its least norm over all choices of the states' units.
    rate = np.abs(np.linalg.eigvals(np.nan_to_num(np.abs(drift.real)))).max(axis=-1)[..., None, None]
    doublings = np.maximum(np.frexp(2 * rate * intervals)[1], 0)
    short = np.ldexp(intervals, -doublings)
    # Steps that share a drift share its powers, taken over the longest of their times.
    unit = short if drift.shape[1] > 1 else short.max(axis=1, keepdims=True, initial=0.0)
    unit = unit.max(axis=0, keepdims=True, initial=0.0) if len(drift) == 1 else unit
    scaled, share = drift * unit, short / np.where(unit > 0, unit, 1.0)
    power, spread, weight = np.eye(size), diffusion, short
    integral, noise = weight * power, weight * spread
    for order in range(2, 2 * size + TERMS):
        power, moved, weight = scaled @ power / order, scaled @ spread / order, weight * share
        spread = moved + moved.mT
        integral, noise = integral + weight * power, noise + weight * spread
        if not (power.any() or spread.any()):
            break
    # F − I, in which a slow mode beside a fast one keeps its digits.
    growth = drift @ integral
    for done in range(int(doublings.max(initial=0))):
        transition, again = growth + np.eye(size), doublings > done
        noise = np.where(again, noise + transition @ noise @ transition.mT, noise)
        integral = np.where(again, integral + transition @ integral, integral)
        growth = np.where(again, 2 * growth + growth @ growth, growth)
    return Step(growth + np.eye(size), integral, 0.5 * (noise + noise.mT))
