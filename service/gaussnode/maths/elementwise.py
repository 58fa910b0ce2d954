"""Elementwise formulas, most of them of the scalar node x ~ N(m, exp(−v)). Each can be fused into one kernel.

⟨exp v⟩ can overflow while its product with R = (⟨x⟩ − ⟨m⟩)² + Var m + Var x does not, and R can be 0.
So it is carried as its fourth root, `root`, and multiplied in a factor at a time.
"""

from collections.abc import Callable

from gaussnode.maths.arrays import LOG_2PI
from gaussnode.maths.engine import Array, Namespace


def ratio_excess(xp: Namespace, numerator: Array, denominator: Array) -> Array:
    """r − 1 − ln r for r = numerator/denominator, with all its digits near 1 and beyond the range of a double."""
    ratio, c = numerator / denominator, (numerator - denominator) / denominator
    series = c * c * (1 / 2 - c * (1 / 3 - c * (1 / 4 - c * (1 / 5 - c / 6))))
    far = c - (xp.log(numerator) - xp.log(denominator))
    excess: Array = xp.where(xp.abs(c) < 1e-3, series, xp.where(xp.abs(c) < 0.9, (ratio - 1) - xp.log(ratio), far))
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


def costs(
    xp: Namespace, x: Array, x_variance: Array, mean: Array, mean_variance: Array, v: Array, root: Array
) -> tuple[Array, Array, Array]:
    """cost_p, cost_q and their sum. An `x_variance` of 0 is an observation."""
    of_parents = cost_p(xp, misfit(xp, root, x - mean, x_variance + mean_variance), v)
    own = xp.where(x_variance > 0, cost_q(xp, x_variance), 0.0)
    return of_parents, own, of_parents + own


def derivatives(xp: Namespace, deviation: Array, variance: Array, root: Array) -> tuple[Array, Array, Array]:
    """Those of cost_p by ⟨x⟩, by Var x and by Var v."""
    return (
        times_precision(xp, root, deviation),
        times_precision(xp, root, 0.5),
        0.25 * misfit(xp, root, deviation, variance),
    )


def mean_posterior(
    xp: Namespace, prior_mean: Array, prior_variance: Array, precision: Array, x: Array, pull: Array
) -> tuple[Array, Array, Array]:
    """The mean, variance and KL, from the sums of w⟨exp v⟩ times 1, times ⟨x⟩, and times ⟨x⟩ − m₀."""
    variance = 1 / (1 / prior_variance + precision)
    shift, averaged = pull * variance, prior_mean * (variance / prior_variance) + x * variance
    # The shift has the more digits from a prior that is near, and the average from one that is far.
    mean = xp.where(xp.abs(shift) < 0.5 * xp.abs(averaged), prior_mean + shift, averaged)
    return mean, variance, divergence(xp, shift, variance, prior_variance)


def first_guess(
    xp: Namespace, prior_mean: Array, prior_variance: Array, weight: Array, log_energy: Array
) -> tuple[Array, Array, Array]:
    """Where `log_precision_posterior` starts ln x, then K − c and K: one cancels for large x, the other for small."""
    c = 0.5 * prior_variance
    base = log_energy + xp.log(prior_variance) + prior_mean
    small, large = xp.maximum(base + c * weight, -700.0 - c), xp.maximum(base + c * (weight + 1), -700.0)
    spread = xp.log1p(c)
    softplus = xp.maximum(large + spread, 0.0) + xp.log1p(xp.exp(-xp.abs(large + spread)))
    return xp.log(softplus * (1 - xp.log1p(softplus) / (2 + softplus))) - spread, small, large


def better_guess(xp: Namespace, t: Array, small: Array, large: Array) -> Array:
    """Linearise only t = ln x, and solve the quadratic that is left, divided through by 1 + x to stay in range."""
    x = xp.exp(t)
    share, constant = 1 / (1 + x), large - t + 1
    linear = 1 - (small - t + 1) * (x * share)
    q = xp.abs(linear) + xp.sqrt(linear * linear + 4 * (x * share) * constant)
    nearer: Array = t + xp.log(xp.where(linear > 0, 2 * constant * share, q) / xp.where(linear > 0, q, 2 * x))
    return nearer


def posterior_at(
    xp: Namespace, t: Array, prior_mean: Array, prior_variance: Array, weight: Array, log_energy: Array
) -> tuple[Array, Array, Array]:
    x = xp.exp(t)
    variance = prior_variance / (1 + x)
    # The first form of the mean cancels once x is large.
    shift, far_mean = 0.5 * prior_variance * weight - x, t - (log_energy + xp.log(prior_variance)) - 0.5 * variance
    kl = divergence(xp, xp.where(x < 1, shift, far_mean - prior_mean), variance, prior_variance)
    return xp.where(x < 1, prior_mean + shift, far_mean), variance, kl


FUSED: tuple[Callable[..., object], ...] = (
    ratio_excess,
    share_from_log,
    derivatives,
    mean_posterior,
    root_of_mean_exp,
    times_precision,
    misfit,
    costs,
    first_guess,
    better_guess,
    posterior_at,
)
