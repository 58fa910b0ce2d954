"""Elementwise formulas of the scalar node x ~ N(m, exp(−v)). Each can be fused into one kernel.

⟨exp v⟩ can overflow while its product with R = (⟨x⟩ − ⟨m⟩)² + Var m + Var x does not, and R can be 0.
The careful formulas carry it as its fourth root, `root`, and multiply that in a factor at a time.
"""

from collections.abc import Callable

from gaussnode.maths.arrays import LOG_2PI
from gaussnode.maths.engine import Array, Namespace


def mean_exp(xp: Namespace, mean: Array, variance: Array) -> Array:
    """⟨exp v⟩ = exp(⟨v⟩ + Var v/2) for Gaussian v."""
    expected: Array = xp.exp(mean + 0.5 * variance)
    return expected


def plain_misfit(xp: Namespace, precision: Array, deviation: Array, variance: Array) -> Array:
    result: Array = precision * (deviation * deviation + variance)
    return result


def root_of_mean_exp(xp: Namespace, mean: Array, variance: Array) -> Array:
    root: Array = xp.exp(xp.minimum(0.25 * mean + 0.125 * variance, 700.0))
    return root


def times_precision(xp: Namespace, root: Array, value: Array) -> Array:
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


def log_precision_posterior(
    xp: Namespace, prior_mean: Array, prior_variance: Array, weight: Array, log_energy: Array
) -> tuple[Array, Array, Array]:
    """The N(μ, s) that minimises −μΣw/2 + E exp(μ + s/2) + KL from the prior, with ln E = ln(ΣwR/2).

    With x = s₀E exp(μ + s/2) and c = s₀/2, the minimum has ln x + x + cx/(1 + x) = K. Each step
    linearises only ln x and solves the quadratic that is left; four reach rounding from this start.
    Gives μ, s and μ − m₀, each in a form that does not cancel.
    """
    c = 0.5 * prior_variance
    base = log_energy + xp.log(prior_variance)
    # K and K − c: the first cancels for small x, and the second for large.
    small = xp.maximum(base + prior_mean + c * weight, -700.0 - c)
    large = xp.maximum(base + prior_mean + c * (weight + 1), -700.0)
    spread = xp.log1p(c)
    softplus = xp.maximum(large + spread, 0.0) + xp.log1p(xp.exp(-xp.abs(large + spread)))
    t = xp.log(softplus * (1 - xp.log1p(softplus) / (2 + softplus))) - spread
    for _ in range(4):
        x = xp.exp(t)
        # The quadratic is divided through by 1 + x, which keeps its terms in range.
        share, constant = 1 / (1 + x), large - t + 1
        linear = 1 - (small - t + 1) * (x * share)
        q = xp.abs(linear) + xp.sqrt(linear * linear + 4 * (x * share) * constant)
        t = t + xp.log(xp.where(linear > 0, 2 * constant * share / q, q / (2 * x)))
    x = xp.exp(t)
    variance = prior_variance / (1 + x)
    shift, far_mean = c * weight - x, t - base - 0.5 * variance
    # The first form of the shift cancels once x is large.
    near = x < 1
    return xp.where(near, prior_mean + shift, far_mean), variance, xp.where(near, shift, far_mean - prior_mean)


FUSED: tuple[Callable[..., object], ...] = (
    mean_exp,
    plain_misfit,
    root_of_mean_exp,
    times_precision,
    misfit,
    cost_p,
    cost_q,
    log_precision_posterior,
)
