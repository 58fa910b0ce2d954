"""The scalar node: x ~ N(m, exp(−v)), where the mean m and the log-precision v are themselves uncertain.

This is the Gaussian node of Bayes Blocks: Raiko, Valpola, Harva and Karhunen, "Building Blocks for Variational
Bayesian Learning of Latent Variable Models", JMLR 8 (2007). The beliefs about x, m and v are independent, and

    R      = ⟨(x − m)²⟩     = (⟨x⟩ − ⟨m⟩)² + Var m + Var x
    cost_p = −⟨ln p(x|m, v)⟩ = (⟨exp v⟩R − ⟨v⟩ + ln 2π)/2
    cost_q = ⟨ln q(x)⟩       = −ln(2πe Var x)/2, or 0 if x is observed

Every function is elementwise on the namespace `xp`, so that an engine can fuse it into one kernel. A kernel takes
only plain arrays, so a belief is passed as its mean and its variance, which is 0 for a value that is known.

⟨exp v⟩ can overflow while its product with R does not. So it is carried as `fourth_root` = ⟨exp v⟩^¼, and multiplied in
a factor at a time.
"""

from gaussnode.beliefs.scalar import LOG_2PI, divergence
from gaussnode.engines.protocol import Array, Namespace, fusable


def cost_p(xp: Namespace, misfit: Array, v: Array) -> Array:
    """(⟨exp v⟩R − ⟨v⟩ + ln 2π)/2, with `misfit` = ⟨exp v⟩R."""
    return 0.5 * (misfit + (LOG_2PI - v))


def cost_q(xp: Namespace, variance: Array) -> Array:
    """−ln(2πe Var x)/2."""
    return -0.5 * (xp.log(variance) + (LOG_2PI + 1))


@fusable
def misfit(xp: Namespace, fourth_root: Array, deviation: Array, variance: Array) -> Array:
    """⟨exp v⟩R, with `deviation` = ⟨x⟩ − ⟨m⟩ and `variance` = Var m + Var x."""
    scaled = fourth_root * (fourth_root * deviation)
    result: Array = scaled * scaled + times_precision(xp, fourth_root, variance)
    return result


@fusable
def precision_root(xp: Namespace, v: Array, v_variance: Array) -> Array:
    """⟨exp v⟩^¼. For a Gaussian belief, ⟨exp v⟩ = exp(⟨v⟩ + Var v/2). It is kept finite, so that R = 0 gives no NaN."""
    return xp.exp(xp.minimum(0.25 * v + 0.125 * v_variance, 700.0))


def times_precision(xp: Namespace, fourth_root: Array, value: Array | float) -> Array:
    """⟨exp v⟩·value."""
    return fourth_root * (fourth_root * (fourth_root * (fourth_root * value)))


def weighted(xp: Namespace, weight: Array, value: Array) -> Array:
    """A weight of 0 removes even an infinite value."""
    return xp.where(weight > 0, weight * value, 0.0)


@fusable
def costs(
    xp: Namespace, x: Array, x_variance: Array, m: Array, m_variance: Array, v: Array, fourth_root: Array, weight: Array
) -> tuple[Array, Array, Array, Array]:
    """cost_p, cost_q, their sum, and w·cost_p."""
    p_cost = cost_p(xp, misfit(xp, fourth_root, x - m, x_variance + m_variance), v)
    q_cost = xp.where(x_variance > 0, cost_q(xp, x_variance), 0.0)  # A variance of 0 means observed.
    return p_cost, q_cost, p_cost + q_cost, weighted(xp, weight, p_cost)


@fusable
def gradients(
    xp: Namespace, x: Array, x_variance: Array, m: Array, m_variance: Array, fourth_root: Array, weight: Array
) -> tuple[Array, Array, Array, Array, Array, Array, Array]:
    """Of w·cost_p + cost_q, by ⟨x⟩, Var x, ⟨m⟩ and Var m; by ⟨v⟩ and Var v of a Gaussian v; and by ⟨exp v⟩.

    In Bayes Blocks, these are the messages that a node sends.
    """
    deviation, variance = x - m, x_variance + m_variance
    by_x = weighted(xp, weight, times_precision(xp, fourth_root, deviation))
    by_variance = weighted(xp, weight, times_precision(xp, fourth_root, 0.5))
    scaled = misfit(xp, fourth_root, deviation, variance)
    return (
        by_x,
        by_variance - 0.5 / x_variance,
        0.0 - by_x,  # Negation would give −0.
        by_variance,
        weighted(xp, weight, 0.5 * scaled - 0.5),
        weighted(xp, weight, 0.25 * scaled),
        weighted(xp, weight, 0.5 * (deviation * deviation + variance)),
    )


@fusable
def message_to_mean(
    xp: Namespace, x: Array, prior_mean: Array, fourth_root: Array, weight: Array
) -> tuple[Array, Array, Array]:
    """w⟨exp v⟩ times 1, times ⟨x⟩, and times ⟨x⟩ − m₀. Items that share a mean add these up."""
    precision = weighted(xp, weight, times_precision(xp, fourth_root, 1.0))
    return precision, precision * x, precision * (x - prior_mean)


@fusable
def update_mean(
    xp: Namespace, prior_mean: Array, prior_variance: Array, precision: Array, weighted_x: Array, pull: Array
) -> tuple[Array, Array, Array]:
    """The posterior's mean and variance, and its KL from the prior, given that message. Precisions add."""
    variance = 1 / (1 / prior_variance + precision)
    shift, averaged = pull * variance, prior_mean * (variance / prior_variance) + weighted_x * variance
    # The shift has the more digits from a prior that is near, and the average from one that is far.
    mean = xp.where(xp.abs(shift) < 0.5 * xp.abs(averaged), prior_mean + shift, averaged)
    return mean, variance, divergence(xp, shift, variance, prior_variance)


@fusable
def message_to_log_precision(
    xp: Namespace, x: Array, x_variance: Array, m: Array, m_variance: Array, weight: Array, scale: Array
) -> Array:
    """wR/2, with x − m multiplied by `scale`. Items that share a log-precision add it up, and their weights."""
    deviation, variance = scale * (x - m), scale * (scale * (x_variance + m_variance))
    return weighted(xp, weight, 0.5 * (deviation * deviation + variance))


@fusable
def update_log_precision(
    xp: Namespace, prior_mean: Array, prior_variance: Array, weight: Array, log_message: Array
) -> tuple[Array, Array, Array]:
    """The mean μ, variance s and KL of the Gaussian v that minimises Σw·cost_p + KL, given ln E = ln(ΣwR/2) and Σw.

    That cost is E·exp(μ + s/2) − μΣw/2 + KL, so the update is not conjugate. With u = s₀E·exp(μ + s/2) and c = s₀/2,
    the minimum has ln u + u + cu/(1 + u) = K, where K = ln(s₀E) + μ₀ + c(Σw + 1). Four steps in t = ln u solve it.
    """
    c, log_scale = 0.5 * prior_variance, log_message + xp.log(prior_variance)
    # K − c, which keeps its digits for small u, and K, which keeps them for large u.
    k_less_c = xp.maximum(log_scale + prior_mean + c * weight, -700.0 - c)
    k = xp.maximum(log_scale + prior_mean + c * (weight + 1), -700.0)
    # To start, solve ln y + y = K + ln(1 + c) roughly, for y = (1 + c)u. At 0 its root is 0.57.
    spread = xp.log(1 + c)
    t = xp.where(k + spread < 0, k, xp.log(k + spread + 0.57) - spread)
    t = _quadratic_step(xp, _quadratic_step(xp, t, k_less_c, k), k_less_c, k)
    t = _halley_step(xp, _halley_step(xp, t, k_less_c, k, c), k_less_c, k, c)
    u = xp.exp(t)
    variance = prior_variance / (1 + u)
    # The first form of the mean cancels once u is large.
    shift, far_mean = c * weight - u, t - log_scale - 0.5 * variance
    kl = divergence(xp, xp.where(u < 1, shift, far_mean - prior_mean), variance, prior_variance)
    return xp.where(u < 1, prior_mean + shift, far_mean), variance, kl


def _quadratic_step(xp: Namespace, t: Array, k_less_c: Array, k: Array) -> Array:
    """Linearise only t = ln u, and solve the quadratic that is left, divided through by 1 + u to stay in range."""
    u = xp.exp(t)
    share, constant = 1 / (1 + u), k - t + 1
    linear = 1 - (k_less_c - t + 1) * (u * share)
    q = xp.abs(linear) + xp.sqrt(linear * linear + 4 * (u * share) * constant)
    return t + xp.log(xp.where(linear > 0, 2 * constant * share, q) / xp.where(linear > 0, q, 2 * u))


def _halley_step(xp: Namespace, t: Array, k_less_c: Array, k: Array, c: Array) -> Array:
    """Halley's method: from a t that is near, it cubes the error."""
    u = xp.exp(t)
    share = 1 / (1 + u)
    rest = u * share
    bend = c * share * (rest * share)
    excess = (t + u - (share * k + rest * k_less_c)) * share
    result: Array = t - excess * (1 + bend) / ((1 + bend) * (1 + bend) - 0.5 * excess * (rest + bend * (share - rest)))
    return result


def student_misfit(xp: Namespace, misfit: Array, dof: Array) -> Array:
    """What stands for the misfit in `cost_p`, up to a constant, if the noise is Student t: (ν + 1) ln(1 + misfit/ν).

    That is the node with its precision times a Gamma(ν/2, ν/2) factor, and the factor integrated out.
    """
    result: Array = (dof + 1) * xp.log(1 + misfit * (1 / dof))
    return result
