"""How far new rows lie from a Gaussian whose correlations were shrunk.

With R the correlations of the n = m + 1 fitted rows, the estimate's are C = (1 − s)R + sI. A new row's squared distance
is a weighted sum of χ², and Stein's identity gives the cumulants of that sum from the first three moments of the
eigenvalues of RC⁻¹, whatever the true covariance is. They hold to leading order in m. A shifted F is matched to them,
which at s = 0 is Hotelling's exact one.
"""

from typing import NamedTuple

from gaussnode.beliefs.covariance.base import Definite
from gaussnode.beliefs.lazy import once
from gaussnode.beliefs.missing import Completion
from gaussnode.beliefs.tails import Fitted, log_lower_beta
from gaussnode.engines.arrays import EPSILON
from gaussnode.engines.protocol import Array, Engine

# Past this shrinkage, too few digits of R are left in C.
DIAGONAL_SHRINKAGE = 0.999
# A moment is believed when it is this many times its rounding.
ROUNDING_MARGIN = 30.0


class Shrunk(NamedTuple):
    """The shrinkage s in all, and the root mean square of the true correlations, for when C has lost them."""

    amount: Array
    correlation: Array


def compounded(first: Array, second: Array) -> Array:
    """One shrinkage after another."""
    result: Array = first + second * (1 - first)
    return result


@once
def _inverse_powers(covariance: Definite) -> tuple[Array, Array]:
    """P = C⁻¹ and P², each (B, D, D)."""
    engine = covariance.engine
    inverse = engine.gram(covariance.inverse.root() * covariance.scales()[:, :, None])
    return inverse, engine.gram(inverse)


@once
def _higher_powers(covariance: Definite) -> tuple[Array, Array]:
    first, second = _inverse_powers(covariance)
    return covariance.engine.matmul(first, second), covariance.engine.gram(second)


def inverse_traces(covariance: Definite) -> Array:
    """The traces (B, 3) of P, P² and P³."""
    engine, xp, (first, second) = covariance.engine, covariance.engine.xp, _inverse_powers(covariance)
    diagonals = engine.diagonal(first), engine.diagonal(second), engine.dot(first, second)
    return xp.stack([xp.sum(each, axis=-1) for each in diagonals], axis=-1)


def inverse_traces_of_seen(completion: Completion) -> Array:
    """The same for the seen coordinates, from the missing block alone: their inverse is P − P·ₘPₘₘ⁻¹Pₘ·."""
    engine, xp, covariance = completion.engine, completion.engine.xp, completion.covariance
    cells, columns = completion.cells(), completion.columns

    def picked(values: Array, at: Array) -> Array:
        return xp.reshape(xp.take(xp.reshape(values, (-1,)), xp.reshape(at, (-1,))), at.shape)

    def trace(left: Array, right: Array) -> Array:
        return xp.sum(left * right, axis=(1, 2))

    scales = picked(covariance.scales(), columns)
    inverse = completion.missing_precision().inverse.matrix() / scales[:, :, None] / scales[:, None, :]
    second, third, fourth = (
        picked(each, cells) for each in (_inverse_powers(covariance)[1], *_higher_powers(covariance))
    )
    product = engine.matmul(inverse, second)
    between = engine.matmul(product, inverse)
    losses = (
        trace(inverse, second),
        2 * trace(inverse, third) - trace(between, second),
        3 * trace(inverse, fourth) - 3 * trace(between, third) + trace(engine.matmul(product, between), second),
    )
    return inverse_traces(covariance) - xp.stack(losses, axis=-1)


def _freedom_left(engine: Engine, total: Array, seen: Array, m: Array, s: Array) -> Array:
    """The share of the m degrees of freedom that the fit leaves, with `total` = tr RC⁻¹. The bound is Jensen's."""
    return engine.xp.maximum(1 - (1 - s) * total / m, s * m / (s * m + (1 - s) * seen))


def mean_distance(engine: Engine, total: Array, seen: Array, rows: Array, s: Array) -> Array:
    """The mean squared distance of a new row, for an estimate that was divided by `rows`."""
    left = _freedom_left(engine, total, seen, rows - 1, s)
    result: Array = (rows + 1) * total / ((rows - 1) * left)
    return result


def _moments(engine: Engine, traces: Array | None, p: Array, m: Array, shrunk: Shrunk) -> tuple[Array, Array, Array]:
    """The sum of the m eigenvalues of RC⁻¹, and the sums of the squares and cubes of their deviations."""
    xp, (s, r) = engine.xp, shrunk
    # Equal correlations have the heaviest tail of any with their mean square.
    pairs = p * (p - 1) * r * r
    diagonal = p, p + pairs, p + pairs * (3 + (p - 2) * r)
    if traces is None:
        return diagonal
    q1, q2, q3 = (s ** (power + 1) * traces[..., power] for power in range(3))
    t1, t2, t3 = (p - q1) / (1 - s), (p - 2 * q1 + q2) / (1 - s) ** 2, (p - 3 * q1 + 3 * q2 - q3) / (1 - s) ** 3
    full = t1, t2 - t1 * t1 / m, t3 - 3 * t1 * t2 / m + 2 * t1**3 / m**2
    total, squares, cubes = (xp.where(s > DIAGONAL_SHRINKAGE, *pair) for pair in zip(diagonal, full, strict=True))
    return total, squares, cubes


def log_tail(
    engine: Engine, distance_squared: Array, seen: Array, traces: Array | None, fitted: Fitted, shrunk: Shrunk
) -> Array:
    """`traces` are the `inverse_traces` of the coordinates seen, or None for a diagonal covariance."""
    xp, p, (rows, ddof), s = engine.xp, engine.xp.maximum(seen, 1.0), fitted, shrunk.amount
    m = rows - 1
    total, squares, cubes = _moments(engine, traces, p, m, shrunk)
    total = xp.clip(total, xp.minimum(p, m) / p, p)
    left = _freedom_left(engine, total, p, m, s)

    # For F(1/a, 1/b), `spread` is a + b and `skew` is a + 2b. With fewer rows than columns and a tiny s,
    # rounding hides the skew and then the spread, for which there is then only the width of the unexplored space.
    rounding = ROUNDING_MARGIN * EPSILON * p * (1.0 if traces is None else xp.maximum(traces[..., 0], 1.0))
    unexplored = 1 / xp.minimum(m, xp.abs(p - m) + 1)
    spread = xp.where(xp.abs(squares) > rounding, squares / (total * left) ** 2, unexplored)
    spread = xp.clip(spread, 0.5 / p, 1 / left)
    skew = cubes / (spread * (total * left) ** 3) + 3 * (1 - s) * spread * total / m
    skew = xp.where(xp.abs(cubes) > rounding, skew, 0.0)

    # The two terms of the next order: from the error of the correlations, and from that of the variances.
    from_correlations = xp.clip((1 - s) * spread * total * left, 0.0, 1.0)
    from_variances = 2 * s * total / (p * m * left)
    spread, skew = xp.clip(spread * (1 + from_variances), 1 / p, None), skew * (1 + 2 * from_variances)
    # The denominator takes the share of the spread that is the estimate's error, and a shift takes the skew left over.
    share = xp.clip((1 - left) * from_correlations + 0.5 * from_variances, 0.0, 0.99)
    varying = xp.minimum(xp.maximum(spread * (1 + share) / xp.maximum(skew, spread), xp.sqrt(spread)), 1.0)
    a, b = spread * (1 - share) / varying**2, xp.maximum(spread * share / varying**2, 1e-7)
    b = b / (1 + b * from_correlations)
    free = m * left
    divisor = free * (1 - from_variances) - from_correlations + 2 * b * varying * (free + from_correlations)
    unit = total / xp.maximum(divisor, 0.25 * free) * ((rows + 1) / rows * (rows - ddof))
    f = xp.maximum(distance_squared / unit - (1 - varying), 0.0) / varying
    return log_lower_beta(engine, 0.5 / b, 0.5 / a, f * b / a)
