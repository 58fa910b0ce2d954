"""A Gaussian over one number. These formulas are elementwise, on the namespace `xp`, so an engine can fuse them."""

import math

from gaussnode.engines.protocol import Array, Namespace, fusable

LOG_2, LOG_2PI = math.log(2), math.log(2 * math.pi)


@fusable
def ratio_excess(xp: Namespace, numerator: Array, denominator: Array) -> Array:
    """r − 1 − ln r for r = numerator/denominator, with all its digits near 1 and beyond the range of a double."""
    c = (numerator - denominator) / denominator
    series = c * c * (1 / 2 - c * (1 / 3 - c * (1 / 4 - c * (1 / 5 - c * (1 / 6)))))
    # A ratio that would underflow is taken 2¹¹⁰⁰ times as large.
    tiny = numerator * 1e290 < denominator
    ratio = xp.where(tiny, numerator * 2.0**600, numerator) / xp.where(tiny, denominator * 2.0**-500, denominator)
    logarithm = xp.log(xp.minimum(ratio, 1e308))
    plain = xp.where(tiny, (1100 * LOG_2 - 1) - logarithm, (ratio - 1) - logarithm)
    return xp.where(xp.abs(c) < 1e-3, series, plain)


def divergence(xp: Namespace, shift: Array, variance: Array, prior_variance: Array) -> Array:
    """KL(N(m₀ + shift, variance)‖N(m₀, prior_variance))."""
    return 0.5 * (ratio_excess(xp, variance, prior_variance) + shift * (shift / prior_variance))
