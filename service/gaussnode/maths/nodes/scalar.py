"""The scalar node x ~ N(m, exp(−v)), over a batch: v is a log-precision."""

import math
from collections.abc import Collection
from typing import NamedTuple

from gaussnode.errors import Place
from gaussnode.maths import elementwise
from gaussnode.maths.arrays import any_true, refuse_items, with_batch
from gaussnode.maths.engine import Array, Engine, Results
from gaussnode.maths.rows import batch_length, map_items, map_rows, selected

# About as many arrays of a block are alive at once.
LIVE_ARRAYS = 4
# Multiplying residuals by this or by its inverse, which is exact, brings their squares into range.
RESCUE_SCALE = 2.0**540
# The results of `elementwise.costs` and of `elementwise.derivatives`, in order.
COSTS = ("cost_p", "cost_q", "cost", "weighted")
FIELDS = (
    *((name, field) for name in ("x", "mean", "log_precision") for field in ("mean", "variance")),
    ("log_precision", "mean_exp"),
)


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

    def arrays(self, engine: Engine) -> list[Array]:
        """As `elementwise.costs` takes them."""
        zero, mean_exp = engine.xp.zeros(1), self.log_precision.mean_exp
        moments = [zero if each is None else each for belief in self[:3] for each in belief[:2]]
        root = zero if mean_exp is None else engine.xp.sqrt(engine.xp.sqrt(mean_exp))
        return [*moments, root, zero + 1 if self.weights is None else self.weights]


def cost(engine: Engine, node: Node, outputs: Collection[str]) -> Results:
    kept = [index for index, name in enumerate(COSTS) if name in outputs]
    costs, sums = map_items(engine, elementwise.costs, node.arrays(engine), kept)
    results = {COSTS[index]: value for index, value in costs.items()}
    if "total" in outputs:
        own = sums[COSTS.index("cost_q")]
        if batch_length(node.x) == 1 and node.x.variance is not None:
            # cost_q counts once for each belief about x.
            own = elementwise.cost_q(engine.xp, node.x.variance)[0]
        results["total"] = sums[COSTS.index("weighted")] + own
    return {name: results[name] for name in outputs}


def gradients(engine: Engine, node: Node, outputs: Collection[str]) -> Results:
    """The derivative of `total` by each array of the node, named by its path in the request."""
    sent: dict[int, tuple[str, Array]] = {}
    for index, (name, field) in enumerate(FIELDS):
        belief = getattr(node, name)
        if name in outputs and (array := getattr(belief, field)) is not None:
            sent[index] = (name if belief.variance is None and belief.mean_exp is None else f"{name}/{field}", array)
    kept = [index for index, (_, array) in sent.items() if array.shape[0] != 1]
    each, sums = map_items(engine, elementwise.derivatives, node.arrays(engine), kept)
    results = {path: each[index] if index in each else sums[index : index + 1] for index, (path, _) in sent.items()}
    if "x" in outputs and node.x.variance is not None and batch_length(node.x) == 1:
        # cost_q counts once for each belief about x, and cost_p meets the two variances alike.
        results["x/variance"] = sums[FIELDS.index(("mean", "variance"))] - 0.5 / node.x.variance
    return results


def _posterior(engine: Engine, mean: Array, variance: Array, kl: Array) -> Results:
    if variance.shape[0] and not engine.xp.min(variance) > 0:
        reason = "The posterior is beyond the range of a double. Rescale the data, or use a less extreme prior."
        refuse_items(engine, ~(variance > 0), Place("/prior"), "out_of_range", reason)
    return {"posterior/mean": mean, "posterior/variance": variance, "kl": kl}


def update_mean(engine: Engine, node: Node, outputs: Collection[str]) -> Results:
    """Conjugate: the precisions add, and the means are averaged by them."""
    x, x_variance, prior_mean, prior_variance, *rest = node.arrays(engine)
    # Var x does not enter, but it may be all that has the batch.
    evidence = [with_batch(engine, x, batch_length((x, x_variance))), prior_mean, *rest]
    if batch_length(node.mean) == 1:
        sums = map_items(engine, elementwise.mean_evidence, evidence, ())[1]
        solved = engine.fuse(elementwise.mean_posterior)(prior_mean, prior_variance, sums[:1], sums[1:2], sums[2:])
    else:
        each = map_items(engine, elementwise.own_mean_posterior, [prior_variance, *evidence], range(3))[0]
        solved = (each[0], each[1], each[2])
    return selected(_posterior(engine, *solved), outputs)


def update_log_precision(engine: Engine, node: Node, outputs: Collection[str]) -> Results:
    xp, prior_is_shared = engine.xp, batch_length(node.log_precision) == 1

    def of_block(block: Node) -> Results:
        *residuals, prior_mean, prior_variance, _, weights = block.arrays(engine)

        def energy_and_weight(scale: float) -> tuple[Array, Array]:
            arrays = [*residuals, weights, xp.full(1, scale)]
            each, sums = map_items(engine, elementwise.energy, arrays, () if prior_is_shared else (0,))
            return (sums[:1], sums[1:]) if prior_is_shared else (each[0], weights)

        energy, weight = energy_and_weight(1.0)
        log_energy = xp.log(energy)
        for scale, out_of_range in ((RESCUE_SCALE, log_energy < -650.0), (1 / RESCUE_SCALE, log_energy > 700.0)):
            if any_true(engine, out_of_range):
                rescued = xp.log(energy_and_weight(scale)[0]) - 2 * math.log(scale)
                log_energy = xp.where(out_of_range, rescued, log_energy)
        solve = engine.fuse(elementwise.log_precision_posterior)
        mean, variance, kl = solve(prior_mean, prior_variance, weight, log_energy)
        results = _posterior(engine, mean, variance, kl)
        if "mean_exp" in outputs:
            results["mean_exp"] = xp.exp(mean + 0.5 * variance)
        return selected(results, outputs)

    return of_block(node) if prior_is_shared else map_rows(engine, of_block, [node], LIVE_ARRAYS)
