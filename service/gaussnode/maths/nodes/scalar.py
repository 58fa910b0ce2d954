"""The scalar node x ~ N(m, exp(−v)), over a batch: v is a log-precision."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from gaussnode.errors import Place
from gaussnode.maths import elementwise
from gaussnode.maths.arrays import any_true, lazy, refuse_items, with_batch
from gaussnode.maths.engine import Array, Engine, Results
from gaussnode.maths.nodes.grid import weighted
from gaussnode.maths.rows import batch_length, map_rows, selected

# About as many arrays of a block are alive at once.
LIVE_ARRAYS = 2
# Multiplying residuals by this or by its inverse, which is exact, brings their squares into range.
RESCUE_SCALE = 2.0**540


class Belief(NamedTuple):
    """A number (B) known exactly, a Gaussian, or for a log-precision ⟨v⟩ with ⟨exp v⟩."""

    mean: Array
    variance: Array | None = None
    mean_exp: Array | None = None


class Node(NamedTuple):
    """The belief that an update is for stands in as its prior."""

    x: Belief
    mean: Belief
    log_precision: Belief
    weights: Array | None

    def run(self, engine: Engine, formula: Callable[["Items"], Results], summed: Collection[str]) -> Results:
        def of_block(node: Node) -> Results:
            items = Items(engine, node)
            results = formula(items)
            return {name: items.total(value) if name in summed else value for name, value in results.items()}

        return map_rows(engine, of_block, [self], LIVE_ARRAYS, summed)


class Items:
    """A block of the node's items."""

    def __init__(self, engine: Engine, node: Node) -> None:
        self.engine, self.node = engine, node

    @lazy
    def root(self) -> Array:
        mean, variance, mean_exp = self.node.log_precision
        if mean_exp is not None:
            root: Array = mean_exp**0.25
            return root
        return self.engine.fuse(elementwise.root_of_mean_exp)(mean, self.or_zero(variance))

    @lazy
    def deviation(self) -> Array:
        return self.node.x.mean - self.node.mean.mean

    @lazy
    def variance(self) -> Array:
        own, parents = self.node.x.variance, self.node.mean.variance
        if own is None or parents is None:
            return self.or_zero(parents if own is None else own)
        return own + parents

    def or_zero(self, variance: Array | None) -> Array:
        return self.engine.xp.zeros(1) if variance is None else variance

    def weighted(self, values: Array) -> Array:
        return weighted(self.engine, self.node.weights, values)

    def weighted_precision(self, value: Array) -> Array:
        """w⟨exp v⟩·value."""
        return self.weighted(self.engine.fuse(elementwise.times_precision)(self.root, value))

    def total(self, values: Array) -> Array:
        """The sum over the block's items, as a batch of one."""
        total: Array = self.engine.xp.sum(with_batch(self.engine, values, batch_length(self.node)), keepdims=True)
        return total


def cost(engine: Engine, node: Node, outputs: Collection[str]) -> Results:
    xp, x_is_shared = engine.xp, batch_length(node.x) == 1

    def of_items(items: Items) -> Results:
        x, mean, log_precision, _ = items.node
        beliefs = (x.mean, items.or_zero(x.variance), mean.mean, items.or_zero(mean.variance), log_precision.mean)
        cost_p, cost_q, both = engine.fuse(elementwise.costs)(*beliefs, items.root)
        results = {"cost_p": cost_p, "cost_q": cost_q, "cost": both}
        if x_is_shared:
            results["total"] = items.weighted(cost_p)
        else:
            results["total"] = both if node.weights is None else items.weighted(cost_p) + cost_q
        return {name: results[name] for name in outputs}

    results = node.run(engine, of_items, ["total"])
    if "total" in outputs:
        once = elementwise.cost_q(xp, node.x.variance) if x_is_shared and node.x.variance is not None else 0.0
        results["total"] = (results["total"] + once)[0]
    return results


def gradients(engine: Engine, node: Node, outputs: Collection[str]) -> Results:
    """The derivative of `total` by each array of the node, named by its path in the request."""
    half = engine.xp.full(1, 0.5)
    x_is_shared = batch_length(node.x) == 1
    sent = {
        name if belief.variance is None and belief.mean_exp is None else f"{name}/{field}": (name, field, array)
        for name, belief in (("x", node.x), ("mean", node.mean), ("log_precision", node.log_precision))
        for field, array in belief._asdict().items()
        if array is not None and name in outputs
    }

    def of_items(items: Items) -> Results:
        pull, by_variance, by_spread = engine.fuse(elementwise.derivatives)(items.deviation, items.variance, items.root)
        pull, by_variance = items.weighted(pull), items.weighted(by_variance)
        derivatives: dict[tuple[str, str], Callable[[], Array]] = {
            ("x", "mean"): lambda: pull,
            ("mean", "mean"): lambda: 0.0 - pull,
            ("x", "variance"): lambda: (
                by_variance - (0.0 if x_is_shared else 0.5 / items.or_zero(items.node.x.variance))
            ),
            ("mean", "variance"): lambda: by_variance,
            ("log_precision", "mean"): lambda: items.weighted(
                2 * by_spread - 0.5 if node.log_precision.mean_exp is None else -half
            ),
            ("log_precision", "variance"): lambda: items.weighted(by_spread),
            ("log_precision", "mean_exp"): lambda: items.weighted(0.5 * (items.deviation**2 + items.variance)),
        }
        return {path: derivatives[name, field]() for path, (name, field, _) in sent.items()}

    results = node.run(engine, of_items, [path for path, (_, _, array) in sent.items() if array.shape[0] == 1])
    if x_is_shared and node.x.variance is not None and "x" in outputs:
        # cost_q counts once for each belief about x.
        results["x/variance"] = results["x/variance"] - 0.5 / node.x.variance
    return results


def _posterior(engine: Engine, mean: Array, variance: Array, kl: Array) -> Results:
    reason = "The posterior is beyond the range of a double. Rescale the data, or use a less extreme prior."
    refuse_items(engine, ~(variance > 0), Place("/prior"), "out_of_range", reason)
    return {"posterior/mean": mean, "posterior/variance": variance, "kl": kl}


def update_mean(engine: Engine, node: Node, outputs: Collection[str]) -> Results:
    """Conjugate: the precisions add, and the means are averaged by them."""
    one = engine.xp.ones(1)

    def sums(items: Items) -> Results:
        precision = items.weighted_precision(one)
        return {"precision": precision, "x": precision * items.node.x.mean, "pull": precision * items.deviation}

    def posteriors(prior: Belief, of: Results) -> Results:
        solved = engine.fuse(elementwise.mean_posterior)(
            prior.mean, prior.variance, of["precision"], of["x"], of["pull"]
        )
        return selected(_posterior(engine, *solved), outputs)

    if batch_length(node.mean) == 1:
        return posteriors(node.mean, node.run(engine, sums, ("precision", "x", "pull")))
    return node.run(engine, lambda items: posteriors(items.node.mean, sums(items)), ())


def log_precision_posterior(
    engine: Engine, prior_mean: Array, prior_variance: Array, weight: Array, log_energy: Array
) -> tuple[Array, Array, Array]:
    """μ, s and the KL of the N(μ, s) that minimises −μΣw/2 + E exp(μ + s/2) + KL, with ln E = ln(ΣwR/2).

    With x = s₀E exp(μ + s/2) and c = s₀/2, the minimum has ln x + x + cx/(1 + x) = K. Four steps reach rounding.
    """
    problem = (prior_mean, prior_variance, weight, log_energy)
    t, *constants = engine.fuse(elementwise.first_guess)(*problem)
    for _ in range(4):
        t = engine.fuse(elementwise.better_guess)(t, *constants)
    return engine.fuse(elementwise.posterior_at)(t, *problem)


def update_log_precision(engine: Engine, node: Node, outputs: Collection[str]) -> Results:
    xp = engine.xp
    summed = ("weight", "energy") if batch_length(node.log_precision) == 1 else ()

    def sums(scale: float) -> Results:
        def of_items(items: Items) -> Results:
            deviation, variance = scale * items.deviation, scale * (scale * items.variance)
            energy = items.weighted(0.5 * (deviation * deviation + variance))
            return {"weight": items.weighted(xp.ones(1)), "energy": energy}

        return node.run(engine, of_items, summed)

    plain = sums(1.0)
    log_energy = xp.log(plain["energy"])
    for scale, out_of_range in ((RESCUE_SCALE, log_energy < -650.0), (1 / RESCUE_SCALE, log_energy > 700.0)):
        if any_true(engine, out_of_range):
            log_energy = xp.where(out_of_range, xp.log(sums(scale)["energy"]) - 2 * math.log(scale), log_energy)

    def of_block(prior: Belief, weight: Array, log_energies: Array) -> Results:
        assert prior.variance is not None
        mean, variance, kl = log_precision_posterior(engine, prior.mean, prior.variance, weight, log_energies)
        results = _posterior(engine, mean, variance, kl)
        if "mean_exp" in outputs:
            results["mean_exp"] = xp.exp(mean + 0.5 * variance)
        return selected(results, outputs)

    return map_rows(engine, of_block, [node.log_precision, plain["weight"], log_energy], 2 * LIVE_ARRAYS)
