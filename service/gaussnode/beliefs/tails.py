"""The log of the chance that a normal point lies farther out than a given one."""

import math
from functools import partial
from typing import NamedTuple

from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx

from gaussnode.batching.items import refine
from gaussnode.batching.status import Status, failing
from gaussnode.beliefs.scalar import LOG_2PI
from gaussnode.engines.protocol import Array, Engine, Namespace, fusable

# Below this a tail is near underflow, and its continued fraction converges within FRACTION_DEPTH.
FAR_TAIL = 1e-250
FRACTION_DEPTH = 40
# Above this, the log of the tail needs the digits of its complement.
NEAR_ONE = 0.9
# Past this many rows, 1/(1 + r) is too near 1 to carry r.
VAST_COUNT = 1e8


class Fitted(NamedTuple):
    """A Gaussian was estimated from so many `rows`, with the divisor `rows` − `ddof`."""

    rows: Array
    ddof: Array


def log_tail(engine: Engine, distance_squared: Array, seen: Array, fitted: Fitted | None) -> Array:
    """d² over p `seen` coordinates is χ²(p); after a fit, d²·n(n − p)/(p(n + 1)(n − ddof)) is F(p, n − p)."""
    xp = engine.xp
    # With nothing seen the distance is 0, so any positive shape gives the right answer.
    shape = 0.5 * xp.maximum(seen, 1.0)
    if fitted is None:
        return _log_upper_gamma(engine, shape, 0.5 * distance_squared)
    count, ddof = fitted
    ratio = distance_squared * (count / (count + 1) / (count - ddof))
    rest = 0.5 * count - shape

    def asymptotic(a: Array, b: Array, r: Array) -> Array:
        return _log_upper_gamma(engine, b, (a + 0.5 * (b - 1)) * xp.log1p(r))

    tail = log_lower_beta(engine, rest, shape, ratio)
    return refine(engine, tail, xp.broadcast_to(count > VAST_COUNT, tail.shape), asymptotic, rest, shape, ratio)


def enough_rows(engine: Engine, fitted: Fitted, most_seen: Array) -> Status:
    reason = (
        "log_tail_probability after a fit needs at least one more fitted row than coordinates seen. Fit on more "
        "rows, with weights that count them (not ones that add up to 1), or drop `fitted`."
    )
    return failing(engine, fitted.rows < most_seen + (1 - 1e-9), "out_of_range", reason)


def _log_upper_gamma(engine: Engine, a: Array, x: Array) -> Array:
    """ln Q(a, x)."""
    xp, special = engine.xp, engine.special
    tail = special.gammaincc(a, x)
    logs = refine(engine, xp.log(tail), tail > NEAR_ONE, lambda a, x: xp.log1p(-special.gammainc(a, x)), a, x)
    return refine(engine, logs, ~(tail > FAR_TAIL), partial(_far_gamma, engine), a, x)


def _far_gamma(engine: Engine, a: Array, x: Array) -> Array:
    xp = engine.xp
    fraction = x + (2 * FRACTION_DEPTH + 1) - a
    for term in range(FRACTION_DEPTH, 0, -1):
        fraction = x + (2 * term - 1) - a - term * (term - a) / fraction
    logs = a * xp.log(x) - x - engine.special.gammaln(a) - xp.log(fraction)
    return xp.where(xp.isinf(x), -xp.inf, logs)


def log_lower_beta(engine: Engine, a: Array, b: Array, ratio: Array) -> Array:
    """ln I_w(a, b) at w = 1/(1 + ratio)."""
    xp, special = engine.xp, engine.special

    def from_complement(a: Array, b: Array, r: Array) -> Array:
        return xp.log1p(-special.betainc(b, a, r / (1 + r)))

    tail = special.betainc(a, b, 1 / (1 + ratio))
    logs = refine(engine, xp.log(tail), (tail > NEAR_ONE) & (ratio < 1), from_complement, a, b, ratio)
    return refine(engine, logs, ~(tail > FAR_TAIL), partial(_far_beta, engine), a, b, ratio)


def _far_beta(engine: Engine, a: Array, b: Array, ratio: Array) -> Array:
    xp = engine.xp
    w = 1 / (1 + ratio)
    fraction = xp.ones_like(w)
    for m in range(FRACTION_DEPTH, 0, -1):
        fraction = 1 + m * (b - m) * w / ((a + 2 * m - 1) * (a + 2 * m)) / fraction
        fraction = 1 - (a + m - 1) * (a + b + m - 1) * w / ((a + 2 * m - 2) * (a + 2 * m - 1)) / fraction
    powers = -a * xp.log1p(ratio) - b * xp.log1p(1 / ratio)
    result: Array = powers - xp.log(a * fraction) - engine.special.betaln(a, b)
    return result


def _mills_series() -> tuple[float, ...]:
    """(t + 4) times Mills' ratio, as a polynomial in (t − 4)/(t + 4) for t from 0 to 40. The highest power is first."""

    def scaled_ratio(u: Array) -> Array:
        t = 4 * (1 + u) / (1 - u)
        result: Array = (t + 4) * math.sqrt(math.pi / 2) * erfcx(t / math.sqrt(2))
        return result

    series = Chebyshev.interpolate(scaled_ratio, 21, (-1, 36 / 44))
    return tuple(series.convert(kind=Polynomial).coef[::-1].tolist())


MILLS_SERIES = _mills_series()


@fusable
def normal_tail(xp: Namespace, t: Array) -> tuple[Array, Array]:
    """The chance of a standard Gaussian above t ≥ 0, and t times its density there. `ndtr` takes ten times as long."""
    near = xp.minimum(t, 40.0)
    share, density = 1 / (near + 4), xp.exp(-0.5 * (near * near + LOG_2PI))
    u = (near - 4) * share
    series = 0.0 * u
    for coefficient in MILLS_SERIES:
        series = series * u + coefficient
    return density * series * share, near * density
