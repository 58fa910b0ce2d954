"""The scalar node's routes: the formulas of `nodes/scalar.py`, over a batch."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.items import arrays_in, batch_length
from gaussnode.batching.status import failing, require
from gaussnode.engines.arrays import any_true, with_batch
from gaussnode.engines.protocol import Array, Device
from gaussnode.errors import Place
from gaussnode.nodes import scalar
from gaussnode.operations.jobs.results import selected

# About this many temporaries for each item are alive at once, which sets the size of a block.
WIDTH = 4
# Multiplying residuals by this or by its inverse, which is exact, brings their squares into range.
RESCUE_SCALE = 2.0**540
# The results of `scalar.gradients`, in order.
GRADIENTS = (
    *(f"{name}/{field}" for name in ("x", "mean", "log_precision") for field in ("mean", "variance")),
    "log_precision/mean_exp",
)


class GivenScalar(NamedTuple):
    """A number (B) known exactly, a Gaussian, or for a log-precision ⟨v⟩ with ⟨exp v⟩."""

    mean: Array
    variance: Array | None = None
    mean_exp: Array | None = None


class Moments(NamedTuple):
    """The arrays that the node's formulas take."""

    x: Array
    x_variance: Array
    m: Array
    m_variance: Array
    v: Array
    v_variance: Array
    mean_exp: Array | None
    weight: Array

    def precision_root(self, device: Device) -> Array:
        if self.mean_exp is None:
            return device.fuse(scalar.precision_root)(self.v, self.v_variance)
        return self.mean_exp**0.25


class Node(NamedTuple):
    """x and its parents, as sent. In an update, the place of the parent that is updated holds its prior."""

    x: GivenScalar
    mean: GivenScalar
    log_precision: GivenScalar
    weights: Array | None
    mean_exp_place: Place = Place("")

    def read(self, device: Device) -> Moments:
        xp, (v, _, mean_exp) = device.xp, self.log_precision
        if mean_exp is not None:
            # By Jensen's inequality ⟨exp v⟩ ≥ exp⟨v⟩. The slack is for values that went through float32.
            possible = xp.log(mean_exp) >= v - 2e-7 * (1 + xp.abs(v))
            reason = "`mean_exp` is below exp(mean), which no distribution allows. Send ⟨exp v⟩, or `variance` instead."
            require(device, failing(device, ~possible, "out_of_range", reason), self.mean_exp_place)
        x_variance, m_variance, v_variance = (
            xp.zeros(1) if each.variance is None else each.variance for each in (self.x, self.mean, self.log_precision)
        )
        # Each result has every item, even if it is only Var x that has the batch.
        x, weight = with_batch(device, self.x.mean, batch_length(self)), self.weights
        weight = xp.ones(1) if weight is None else weight
        return Moments(x, x_variance, self.mean.mean, m_variance, v, v_variance, mean_exp, weight)


def _summed(runner: Runner, node: Node, message: Callable[[Moments], Sequence[Array]]) -> Iterable[Array]:
    """The parts of a message, each summed over the items to a batch of one."""

    def of_block(at: Moments) -> Results:
        return {str(index): runner.device.xp.sum(part, keepdims=True) for index, part in enumerate(message(at))}

    return runner.sum(of_block, [node], WIDTH).values()


def cost(runner: Runner, node: Node, outputs: Collection[str]) -> Results:
    device, xp, x_is_shared = runner.device, runner.device.xp, batch_length(node.x) == 1

    def of_block(at: Moments) -> Results:
        formula, fourth_root = device.fuse(scalar.costs), at.precision_root(device)
        cost_p, cost_q, both, weighted = formula(at.x, at.x_variance, at.m, at.m_variance, at.v, fourth_root, at.weight)
        results = {"cost_p": cost_p, "cost_q": cost_q, "cost": both}
        if "total" in outputs:
            results["total"] = xp.sum(weighted) if x_is_shared else xp.sum(weighted) + xp.sum(cost_q)
        return {name: results[name] for name in outputs}

    results = runner.map(of_block, [node], WIDTH, ["total"])  # `Node.read` makes each block's `Moments`.
    if "total" in outputs and x_is_shared and node.x.variance is not None:
        # cost_q counts once for each belief about x.
        results["total"] = results["total"] + scalar.cost_q(xp, node.x.variance)[0]
    return results


def gradients(runner: Runner, node: Node, outputs: Collection[str]) -> Results:
    """The derivative of `total` by each array of the node, named by its path in the request."""
    device, arrays = runner.device, zip(GRADIENTS, (*node.x[:2], *node.mean[:2], *node.log_precision), strict=True)
    sent = {path: array for path, array in arrays if array is not None and path.partition("/")[0] in outputs}
    x_is_shared, summed = batch_length(node.x) == 1, [path for path, array in sent.items() if array.shape[0] == 1]

    def of_block(at: Moments) -> Results:
        formula, fourth_root = device.fuse(scalar.gradients), at.precision_root(device)
        slopes = formula(at.x, at.x_variance, at.m, at.m_variance, fourth_root, at.weight)
        by = dict(zip(GRADIENTS, slopes, strict=True))
        if at.mean_exp is not None:
            # With ⟨exp v⟩ sent apart, ⟨v⟩ is left only in the term −⟨v⟩/2.
            by["log_precision/mean"] = with_batch(device, -0.5 * at.weight, at.x.shape[0])
        if x_is_shared:
            # cost_q counts only once, below. What is left is ∂cost_p/∂Var x = ∂cost_p/∂Var m.
            by["x/variance"] = by["mean/variance"]
        return {path: device.xp.sum(by[path], keepdims=True) if path in summed else by[path] for path in sent}

    results = runner.map(of_block, [node], WIDTH, summed)
    if x_is_shared and "x/variance" in sent:
        results["x/variance"] = results["x/variance"] - 0.5 / sent["x/variance"]
    sent_as_numbers = {f"{name}/mean": name for name in outputs if len(arrays_in(getattr(node, name))) == 1}
    return {sent_as_numbers.get(path, path): value for path, value in results.items()}


def _posterior(device: Device, solved: tuple[Array, Array, Array], outputs: Collection[str]) -> Results:
    mean, variance, kl = solved
    reason = "The posterior is beyond the range of a double. Rescale the data, or use a less extreme prior."
    require(device, failing(device, ~(variance > 0), "out_of_range", reason), Place("/prior"))
    results = selected({"posterior/mean": mean, "posterior/variance": variance, "kl": kl}, outputs)
    return results | ({"mean_exp": device.xp.exp(mean + 0.5 * variance)} if "mean_exp" in outputs else {})


def update_mean(runner: Runner, node: Node, outputs: Collection[str]) -> Results:
    device = runner.device

    def message(at: Moments) -> Sequence[Array]:
        return device.fuse(scalar.message_to_mean)(at.x, at.m, at.precision_root(device), at.weight)

    def posterior(prior: Sequence[Array | None], received: Iterable[Array]) -> Results:
        return _posterior(device, device.fuse(scalar.update_mean)(*prior, *received), outputs)

    if batch_length(node.mean) == 1:
        return posterior((node.mean.mean, node.mean.variance), _summed(runner, node, message))
    return runner.map(lambda at: posterior((at.m, at.m_variance), message(at)), [node], WIDTH)


def update_log_precision(runner: Runner, node: Node, outputs: Collection[str]) -> Results:
    device, xp = runner.device, runner.device.xp

    def message(scale: float, at: Moments) -> Sequence[Array]:
        formula = device.fuse(scalar.message_to_log_precision)
        spread = formula(at.x, at.x_variance, at.m, at.m_variance, at.weight, xp.full(1, scale))
        return spread, with_batch(device, at.weight, spread.shape[0])

    def posterior(prior: Sequence[Array | None], received: Callable[[float], Iterable[Array]]) -> Results:
        spread, weight = received(1.0)
        logs = xp.log(spread)
        for scale, out_of_range in ((RESCUE_SCALE, logs < -650.0), (1 / RESCUE_SCALE, logs > 700.0)):
            if any_true(device, out_of_range):
                spread, _ = received(scale)
                logs = xp.where(out_of_range, xp.log(spread) - 2 * math.log(scale), logs)
        return _posterior(device, device.fuse(scalar.update_log_precision)(*prior, weight, logs), outputs)

    if batch_length(node.log_precision) == 1:
        prior = (node.log_precision.mean, node.log_precision.variance)
        return posterior(prior, lambda scale: _summed(runner, node, partial(message, scale)))
    return runner.map(lambda at: posterior((at.v, at.v_variance), partial(message, at=at)), [node], WIDTH)
