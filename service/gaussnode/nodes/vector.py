"""The vector node: x ~ N(μ, Λ⁻¹), where the mean μ and the precision Λ are themselves uncertain.

This is the multivariate normal of BayesPy: Luttinen, "BayesPy: Variational Bayesian Inference in Python", JMLR 17
(2016). The beliefs about x, μ and Λ are independent, and with d = ⟨x⟩ − ⟨μ⟩,

    S      = ⟨(x − μ)(x − μ)ᵀ⟩ = ddᵀ + Cov x + Cov μ
    cost_p = −⟨ln p(x|μ, Λ)⟩   = (tr(⟨Λ⟩S) − ⟨ln|Λ|⟩ + D ln 2π)/2
    cost_q = ⟨ln q(x)⟩         = −ln|2πe Cov x|/2, or 0 if x is observed

BayesPy writes S as ⟨xxᵀ⟩ − ⟨x⟩⟨μ⟩ᵀ − ⟨μ⟩⟨x⟩ᵀ + ⟨μμᵀ⟩. That is the same matrix, but cancels far from the origin.
Its lower bound is minus the sum of the costs. `grid.py` says which beliefs meet, and sums the messages.
"""

from collections.abc import Callable
from typing import NamedTuple

from gaussnode.batching.status import Status
from gaussnode.beliefs import gaussian, update
from gaussnode.beliefs.covariance import checks
from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.covariance.traces import relative_trace
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.precision import Gammas, PrecisionMoments, Wishart
from gaussnode.beliefs.product import Natural
from gaussnode.beliefs.scalar import LOG_2PI
from gaussnode.engines.arrays import all_true
from gaussnode.engines.linear import outer, symmetrised
from gaussnode.engines.protocol import Array, Engine, Sums
from gaussnode.nodes.grid import Along, Grid, Receiver


class Pooled(NamedTuple):
    """Observed rows that share all their parents, as one item at `mean` with their `sums` about it."""

    mean: Array
    sums: Sums


class PrecisionMessage(NamedTuple):
    """Natural parameters for a precision: `phi1` pairs with Λ, and `phi2` with ln|Λ|."""

    phi1: Array
    phi2: Array


# An array is a value that is known exactly.
Belief = Array | Gaussian


def mean_of(belief: Belief | Pooled) -> Array:
    return belief.mean if isinstance(belief, Gaussian | Pooled) else belief


def cost_p(grid: Grid, x: Belief, mean: Belief, precision: PrecisionMoments) -> Array:
    """(tr(⟨Λ⟩S) − ⟨ln|Λ|⟩ + D ln 2π)/2 for each item (N, K). The trace has a term for each part of S."""
    noise = precision.noise  # ⟨Λ⟩ is held as its inverse, the covariance of the noise.
    d = grid.place_x(mean_of(x)) - grid.place_parent(mean_of(mean))
    trace = grid.apply(noise.distance_squared, d)  # dᵀ⟨Λ⟩d
    if isinstance(x, Gaussian):
        trace = trace + grid.relative_traces(x.covariance, noise)  # tr(⟨Λ⟩ Cov x)
    if isinstance(mean, Gaussian):
        trace = trace + grid.place_parent(relative_trace(mean.covariance, noise))  # tr(⟨Λ⟩ Cov μ)
    cost: Array = 0.5 * (trace + grid.place_parent(noise.dimension * LOG_2PI - precision.mean_log_det()))
    return cost


def cost_q(engine: Engine, x: Belief) -> Array:
    """Minus the entropy of each belief about x."""
    return -gaussian.entropy(x) if isinstance(x, Gaussian) else engine.xp.zeros(1)


def message_to_mean(grid: Grid, to: Receiver, x: Belief | Pooled, precision: PrecisionMoments) -> Natural:
    """Σ w·(⟨Λ⟩⟨x⟩, −⟨Λ⟩/2)."""
    return Natural(summed_pull(grid, to, x, precision), -0.5 * summed_precision(grid, to, precision))


def message_to_x(grid: Grid, to: Receiver, mean: Belief, precision: PrecisionMoments) -> Natural:
    """Σ w·(⟨Λ⟩⟨μ⟩, −⟨Λ⟩/2)."""
    phi1 = _summed_products(grid, to, precision, grid.place_parent(mean_of(mean)), to.sum_about_mean)
    return Natural(phi1, -0.5 * summed_precision(grid, to, precision))


def message_to_precision(grid: Grid, to: Receiver, x: Belief | Pooled, mean: Belief) -> PrecisionMessage:
    """Σ w·(−S/2, 1/2)."""
    deviations = to.without_weightless(grid.place_x(mean_of(x)) - grid.place_parent(mean_of(mean)))
    spread = to.sum_outer(deviations)
    if isinstance(x, Pooled):
        spread = spread + (x.sums.second + 2 * outer(x.sums.first, deviations[:, 0, :]))
    for belief, place in ((x, grid.place_x), (mean, grid.place_parent)):
        if isinstance(belief, Gaussian):
            spread = spread + to.sum(place(belief.covariance.matrix()))
    return PrecisionMessage(-0.5 * symmetrised(spread), 0.5 * to.total())


def message_to_gammas(grid: Grid, to: Receiver, x: Belief | Pooled, mean: Belief) -> PrecisionMessage:
    """That message for a diagonal precision, which needs only the diagonal of S."""
    deviations = to.without_weightless(grid.place_x(mean_of(x)) - grid.place_parent(mean_of(mean)))
    spread = to.sum(deviations * deviations)
    if isinstance(x, Pooled):
        spread = spread + (x.sums.second[:, 0, :] + 2 * x.sums.first * deviations[:, 0, :])
    for belief, place in ((x, grid.place_x), (mean, grid.place_parent)):
        if isinstance(belief, Gaussian):
            spread = spread + to.sum(place(belief.covariance.diagonal()))
    return PrecisionMessage(-0.5 * spread, 0.5 * to.total())


def summed_precision(grid: Grid, to: Receiver, precision: PrecisionMoments) -> Array:
    """Σ w⟨Λ⟩."""
    return symmetrised(to.sum(grid.place_parent(precision.noise.inverse.matrix())))


def summed_pull(
    grid: Grid, to: Receiver, x: Belief | Pooled, precision: PrecisionMoments, centre: Array | None = None
) -> Array:
    """Σ w⟨Λ⟩(⟨x⟩ − centre): minus the gradient of the cost by a mean that is at `centre`."""
    points = grid.place_x(mean_of(x)) if centre is None else grid.place_x(mean_of(x)) - grid.place_parent(centre)
    if isinstance(x, Pooled):
        return precision.noise.solve(to.sum(points) + x.sums.first)
    return _summed_products(grid, to, precision, points, to.sum_about_mean if centre is None else to.sum)


def _summed_products(
    grid: Grid, to: Receiver, precision: PrecisionMoments, vectors: Array, add: Callable[[Array], Array]
) -> Array:
    """Σ w⟨Λ⟩v. If the items of each sum share their ⟨Λ⟩, it multiplies only once."""
    noise = precision.noise
    if noise.batch == 1 or to.along is Along.COLUMNS:
        return noise.solve(add(vectors))
    return add(grid.apply(noise.solve, vectors))


def update_mean(
    engine: Engine, prior: Gaussian, weight: Array, precision: Array, centre: Array, pull: Array
) -> tuple[Gaussian, Status]:
    """The prior times the message, from Σw, Σw⟨Λ⟩, and Σw⟨Λ⟩(⟨x⟩ − centre) for a `centre` near the data."""
    xp, power = engine.xp, None
    if not all_true(engine, weight > 0):
        power = xp.astype(weight > 0, xp.float64)[:, None]
        precision = xp.where(power[..., None] > 0, precision, xp.eye(precision.shape[-1]))
    of_data = Dense(engine, precision)
    factors = [update.Factor(prior), update.Factor(Gaussian(centre + of_data.solve(pull), of_data.inverse), power)]
    return update.update(engine, factors, update.sharpest_mean(engine, factors, of_data.dimension))[:2]


def wishart_parameters(prior: Wishart, message: PrecisionMessage) -> tuple[Array, Array]:
    """n + Σw and V + ΣwS."""
    return prior.dof + 2 * message.phi2, prior.inverse_scale.matrix() - 2 * message.phi1


def update_wishart(prior: Wishart, message: PrecisionMessage) -> tuple[Wishart, Status]:
    """The Wishart with those parameters, which fails where it is singular to rounding."""
    reason = (
        "The posterior's inverse_scale is singular to rounding at coordinate {coordinate}. Use a prior "
        "nearer to the scale of the data, or drop a coordinate that the others determine."
    )
    engine, (dof, matrix) = prior.inverse_scale.engine, wishart_parameters(prior, message)
    inverse_scale, status = checks.factorised(engine, matrix, "ill_conditioned", reason, checks.RESULT_MARGIN)
    return Wishart(dof, inverse_scale), status


def update_gammas(prior: Gammas, message: PrecisionMessage) -> Gammas:
    """a + Σw/2 and b + ΣwSᵢᵢ/2."""
    return Gammas(prior.concentration + message.phi2[:, None], prior.rate - message.phi1)
