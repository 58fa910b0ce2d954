"""Elementwise formulas, most of them of the scalar node x ~ N(m, exp(−v)). Each can be fused into one kernel.

⟨exp v⟩ can overflow while its product with R = (⟨x⟩ − ⟨m⟩)² + Var m + Var x does not, and R can be 0.
So it is carried as its fourth root, `root`, and multiplied in a factor at a time.
"""

import math
from collections.abc import Callable

from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx

from gaussnode.maths.arrays import LOG_2PI
from gaussnode.maths.engine import Array, Namespace

LOG_2 = math.log(2)


def _mills_series() -> tuple[float, ...]:
    """(t + 4) times Mills' ratio, as a polynomial in (t − 4)/(t + 4) for t from 0 to 40. The highest power is first."""

    def scaled_ratio(u: Array) -> Array:
        t = 4 * (1 + u) / (1 - u)
        ratio: Array = (t + 4) * math.sqrt(math.pi / 2) * erfcx(t / math.sqrt(2))
        return ratio

    series = Chebyshev.interpolate(scaled_ratio, 21, (-1, 36 / 44))
    return tuple(series.convert(kind=Polynomial).coef[::-1].tolist())


MILLS_SERIES = _mills_series()


def normal_tail(xp: Namespace, t: Array) -> tuple[Array, Array]:
    """The chance of a standard Gaussian above t ≥ 0, and t times its density there. `ndtr` takes ten times as long."""
    near = xp.minimum(t, 40.0)
    share, density = 1 / (near + 4), xp.exp(-0.5 * (near * near + LOG_2PI))
    u = (near - 4) * share
    series = 0.0 * u
    for coefficient in MILLS_SERIES:
        series = series * u + coefficient
    return density * series * share, near * density


def ratio_excess(xp: Namespace, numerator: Array, denominator: Array) -> Array:
    """r − 1 − ln r for r = numerator/denominator, with all its digits near 1 and beyond the range of a double."""
    c = (numerator - denominator) / denominator
    series = c * c * (1 / 2 - c * (1 / 3 - c * (1 / 4 - c * (1 / 5 - c * (1 / 6)))))
    # A ratio that would underflow is taken 2¹¹⁰⁰ times as large.
    tiny = numerator * 1e290 < denominator
    ratio = xp.where(tiny, numerator * 2.0**600, numerator) / xp.where(tiny, denominator * 2.0**-500, denominator)
    logarithm = xp.log(xp.minimum(ratio, 1e308))
    plain = xp.where(tiny, (1100 * LOG_2 - 1) - logarithm, (ratio - 1) - logarithm)
    excess: Array = xp.where(xp.abs(c) < 1e-3, series, plain)
    return excess


def divergence(xp: Namespace, shift: Array, variance: Array, prior_variance: Array) -> Array:
    """KL(N(m₀ + shift, variance)‖N(m₀, prior_variance))."""
    return 0.5 * (ratio_excess(xp, variance, prior_variance) + shift * (shift / prior_variance))


def share_from_log(xp: Namespace, log_share: Array) -> Array:
    """exp, but 0 where products with it would reach the slow subnormal numbers."""
    share: Array = xp.where(log_share < -300.0, 0.0, xp.exp(xp.maximum(log_share, -300.0)))
    return share


def root_of_mean_exp(xp: Namespace, mean: Array, variance: Array) -> Array:
    root: Array = xp.exp(xp.minimum(0.25 * mean + 0.125 * variance, 700.0))
    return root


def times_precision(xp: Namespace, root: Array, value: Array | float) -> Array:
    result: Array = root * (root * (root * (root * value)))
    return result


def misfit(xp: Namespace, root: Array, deviation: Array, variance: Array) -> Array:
    """⟨exp v⟩R, with `variance` = Var m + Var x."""
    scaled = root * (root * deviation)
    result: Array = scaled * scaled + times_precision(xp, root, variance)
    return result


def cost_p(xp: Namespace, scaled_misfit: Array, mean_log_precision: Array) -> Array:
    """(⟨exp v⟩R − ⟨v⟩ + ln 2π)/2."""
    return 0.5 * (scaled_misfit + (LOG_2PI - mean_log_precision))


def cost_q(xp: Namespace, variance: Array) -> Array:
    """−ln(2πe Var x)/2."""
    cost: Array = -0.5 * (xp.log(variance) + (LOG_2PI + 1))
    return cost


def weighted(xp: Namespace, weight: Array, value: Array) -> Array:
    """A weight of 0 removes even an infinite value."""
    result: Array = xp.where(weight > 0, weight * value, 0.0)
    return result


def root_of(xp: Namespace, v: Array, v_variance: Array, given_root: Array) -> Array:
    """A `given_root` of 0 says that ⟨exp v⟩ was not sent."""
    root: Array = xp.where(given_root > 0, given_root, root_of_mean_exp(xp, v, v_variance))
    return root


def costs(
    xp: Namespace,
    x: Array,
    x_variance: Array,
    mean: Array,
    mean_variance: Array,
    v: Array,
    v_variance: Array,
    given_root: Array,
    weight: Array,
) -> tuple[Array, Array, Array, Array]:
    """cost_p, cost_q, their sum, and w·cost_p. An `x_variance` of 0 is an observation."""
    root = root_of(xp, v, v_variance, given_root)
    of_parents = cost_p(xp, misfit(xp, root, x - mean, x_variance + mean_variance), v)
    own = xp.where(x_variance > 0, cost_q(xp, x_variance), 0.0)
    return of_parents, own, of_parents + own, weighted(xp, weight, of_parents)


def derivatives(
    xp: Namespace,
    x: Array,
    x_variance: Array,
    mean: Array,
    mean_variance: Array,
    v: Array,
    v_variance: Array,
    given_root: Array,
    weight: Array,
) -> tuple[Array, Array, Array, Array, Array, Array, Array]:
    """Those of w·cost_p + cost_q by each of the first six arguments, and then by ⟨exp v⟩."""
    root, deviation, variance = root_of(xp, v, v_variance, given_root), x - mean, x_variance + mean_variance
    pull = weighted(xp, weight, times_precision(xp, root, deviation))
    by_variance = weighted(xp, weight, times_precision(xp, root, 0.5))
    by_spread = 0.25 * misfit(xp, root, deviation, variance)
    return (
        pull,
        by_variance - 0.5 / x_variance,
        0.0 - pull,
        by_variance,
        weighted(xp, weight, xp.where(given_root > 0, 0.0, 2 * by_spread) - 0.5),
        weighted(xp, weight, by_spread),
        weighted(xp, weight, 0.5 * (deviation * deviation + variance)),
    )


def mean_evidence(
    xp: Namespace, x: Array, prior_mean: Array, v: Array, v_variance: Array, given_root: Array, weight: Array
) -> tuple[Array, Array, Array]:
    """What `mean_posterior` takes the sums of."""
    precision = weighted(xp, weight, times_precision(xp, root_of(xp, v, v_variance, given_root), 1.0))
    return precision, precision * x, precision * (x - prior_mean)


def mean_posterior(
    xp: Namespace, prior_mean: Array, prior_variance: Array, precision: Array, x: Array, pull: Array
) -> tuple[Array, Array, Array]:
    """The mean, variance and KL, from the sums of w⟨exp v⟩ times 1, times ⟨x⟩, and times ⟨x⟩ − m₀."""
    variance = 1 / (1 / prior_variance + precision)
    shift, averaged = pull * variance, prior_mean * (variance / prior_variance) + x * variance
    # The shift has the more digits from a prior that is near, and the average from one that is far.
    mean = xp.where(xp.abs(shift) < 0.5 * xp.abs(averaged), prior_mean + shift, averaged)
    return mean, variance, divergence(xp, shift, variance, prior_variance)


def own_mean_posterior(
    xp: Namespace,
    prior_variance: Array,
    x: Array,
    prior_mean: Array,
    v: Array,
    v_variance: Array,
    given_root: Array,
    weight: Array,
) -> tuple[Array, Array, Array]:
    """For an item with a prior of its own."""
    precision, weighted_x, pull = mean_evidence(xp, x, prior_mean, v, v_variance, given_root, weight)
    return mean_posterior(xp, prior_mean, prior_variance, precision, weighted_x, pull)


def energy(
    xp: Namespace, x: Array, x_variance: Array, mean: Array, mean_variance: Array, weight: Array, scale: Array
) -> tuple[Array, Array]:
    """wR/2 with the residual multiplied by `scale`, and w."""
    deviation, variance = scale * (x - mean), scale * (scale * (x_variance + mean_variance))
    return weighted(xp, weight, 0.5 * (deviation * deviation + variance)), weight + 0.0


def better_guess(xp: Namespace, t: Array, small: Array, large: Array) -> Array:
    """Linearise only t = ln x, and solve the quadratic that is left, divided through by 1 + x to stay in range."""
    x = xp.exp(t)
    share, constant = 1 / (1 + x), large - t + 1
    linear = 1 - (small - t + 1) * (x * share)
    q = xp.abs(linear) + xp.sqrt(linear * linear + 4 * (x * share) * constant)
    nearer: Array = t + xp.log(xp.where(linear > 0, 2 * constant * share, q) / xp.where(linear > 0, q, 2 * x))
    return nearer


def halley_guess(xp: Namespace, t: Array, small: Array, large: Array, c: Array) -> Array:
    """From a t that is near, this cubes the error, with no logarithm or root."""
    x = xp.exp(t)
    share = 1 / (1 + x)
    rest = x * share
    bend = c * share * (rest * share)
    excess = (t + x - (share * large + rest * small)) * share
    nearer: Array = t - excess * (1 + bend) / ((1 + bend) * (1 + bend) - 0.5 * excess * (rest + bend * (share - rest)))
    return nearer


def log_precision_posterior(
    xp: Namespace, prior_mean: Array, prior_variance: Array, weight: Array, log_energy: Array
) -> tuple[Array, Array, Array]:
    """μ, s and the KL of the N(μ, s) that minimises −μΣw/2 + E exp(μ + s/2) + KL, with ln E = ln(ΣwR/2).

    With x = s₀E exp(μ + s/2) and c = s₀/2, the minimum has ln x + x + cx/(1 + x) = K. Four steps reach rounding.
    """
    c, log_scale = 0.5 * prior_variance, log_energy + xp.log(prior_variance)
    # K − c and K: one cancels for large x, the other for small.
    small = xp.maximum(log_scale + prior_mean + c * weight, -700.0 - c)
    large = xp.maximum(log_scale + prior_mean + c * (weight + 1), -700.0)
    # To start, solve ln y + y = K + ln(1 + c) roughly, for y = (1 + c)x. At 0 its root is 0.57.
    spread = xp.log(1 + c)
    t = xp.where(large + spread < 0, large, xp.log(large + spread + 0.57) - spread)
    t = better_guess(xp, better_guess(xp, t, small, large), small, large)
    t = halley_guess(xp, halley_guess(xp, t, small, large, c), small, large, c)
    x = xp.exp(t)
    variance = prior_variance / (1 + x)
    # The first form of the mean cancels once x is large.
    shift, far_mean = c * weight - x, t - log_scale - 0.5 * variance
    kl = divergence(xp, xp.where(x < 1, shift, far_mean - prior_mean), variance, prior_variance)
    return xp.where(x < 1, prior_mean + shift, far_mean), variance, kl


FUSED: tuple[Callable[..., object], ...] = (
    ratio_excess,
    normal_tail,
    share_from_log,
    root_of_mean_exp,
    misfit,
    costs,
    derivatives,
    mean_evidence,
    mean_posterior,
    own_mean_posterior,
    energy,
    log_precision_posterior,
)
