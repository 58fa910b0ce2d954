"""The vector node's routes: the formulas of `nodes/vector.py`, over a batch."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.items import batch_length, is_shared
from gaussnode.batching.status import overflowing, require
from gaussnode.batching.sums import centred_sums
from gaussnode.beliefs.covariance import checks
from gaussnode.beliefs.divergence import divergence
from gaussnode.beliefs.forms import Form
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.precision import Gammas, PrecisionMoments, Wishart
from gaussnode.engines.arrays import share_of, with_batch
from gaussnode.engines.protocol import Array
from gaussnode.errors import Place
from gaussnode.nodes import vector
from gaussnode.nodes.grid import Along, Grid, Receiver
from gaussnode.nodes.scalar import weighted
from gaussnode.nodes.vector import Belief, Pooled, PrecisionMessage
from gaussnode.operations.jobs.inputs import GivenGaussian, GivenPrecision, GivenWishart, MomentsOf, accepted
from gaussnode.operations.jobs.results import FORM, written

GivenBelief = Array | GivenGaussian
GivenMoments = GivenPrecision | MomentsOf

PRIOR = Place("/prior")


class Node(NamedTuple):
    """`weights` is (N or 1, K or 1), with one column unless `all_pairs`. `parent_count` is the parents' batch."""

    x: GivenBelief | Pooled
    weights: Array | None
    all_pairs: bool
    parent_count: int
    dimension: int

    def along(self, parent: object) -> Along:
        return Along.SHARED if batch_length(parent) == 1 else Along.COLUMNS if self.all_pairs else Along.ROWS

    @property
    def x_along(self) -> Along:
        return Along.SHARED if batch_length(self.x) == 1 else Along.ROWS

    def pooled(self, runner: Runner, parents: tuple[object, ...], full: bool) -> "Node":
        """Observed rows that share all their parents, as one item. `full` keeps their whole scatter matrix."""
        x, weights = self.x, self.weights
        if isinstance(x, GivenGaussian | Pooled) or x.shape[0] < 2 or batch_length(parents) != 1:
            return self
        if weights is not None:
            by_row = weights if weights.shape[1] == 1 else runner.device.xp.sum(weights, axis=1, keepdims=True)
            weights = with_batch(runner.device, by_row, x.shape[0]).mT
        rows = Pooled(*centred_sums(runner, x[None, ...], weights, full))
        return Node(rows, rows.sums.total[:, None], False, 1, self.dimension)

    def run(
        self,
        runner: Runner,
        formula: Callable[..., Results],
        parents: tuple[object, ...],
        targets: dict[str, Along],
        sends_matrices: bool = False,
    ) -> Results:
        """Run `formula(grid, weights, x, *parents)` on each block's beliefs. `targets` says where each result goes."""
        device, grid = runner.device, Grid(runner, self.all_pairs)
        if self.all_pairs:
            by_row: list[object] = [self.x]
            by_column = [runner.read_whole(parent) for parent in parents]
            rows, columns = batch_length((self.weights, self.x)), self.parent_count
        else:
            by_row, by_column = [self.x, *parents], []
            rows, columns = 1 if isinstance(self.x, Pooled) else self.parent_count, 1
        weights = with_batch(device, device.xp.ones((1, 1)) if self.weights is None else self.weights, rows)

        def of_block(row_weights: Array, *beliefs: object) -> Results:
            item_weights = device.xp.broadcast_to(row_weights, (row_weights.shape[0], columns))
            return formula(grid, item_weights, *beliefs, *by_column)

        row_has_matrix = sends_matrices and (Along.ROWS in targets.values() or isinstance(self.x, GivenGaussian))
        row_has_matrix = row_has_matrix or any(matrices_in(each) > 1 for each in by_row)
        summed = [name for name, along in targets.items() if along is not Along.ROWS]
        width = self.dimension * max(columns, self.dimension * row_has_matrix)
        return runner.map(of_block, [weights, *by_row], width, summed)


def matrices_in(given: Any) -> int:
    """How many matrices reading this input factorises."""
    inner = given.belief if isinstance(given, MomentsOf) else given
    if not isinstance(inner, GivenGaussian | GivenPrecision | GivenWishart) or getattr(inner, "form", "") == "variance":
        return 0
    return 1 if is_shared(inner) else batch_length(inner)


def cost(runner: Runner, node: Node, mean: GivenBelief, precision: GivenMoments, outputs: Collection[str]) -> Results:
    """The costs of the items, and `total` = Σ w·cost_p + cost_q once for each belief about x."""
    device, xp = runner.device, runner.device.xp

    def of_items(grid: Grid, weights: Array, x: Belief, mean: Belief, precision: PrecisionMoments) -> Results:
        cost_p = xp.broadcast_to(vector.cost_p(grid, x, mean, precision), weights.shape)
        cost_q_by_row = with_batch(device, vector.cost_q(device, x), weights.shape[0])
        cost_q = xp.broadcast_to(cost_q_by_row[:, None], weights.shape)
        results = {"cost_p": cost_p, "cost_q": cost_q} | ({"cost": cost_p + cost_q} if "cost" in outputs else {})
        results = {name: each if node.all_pairs else each[:, 0] for name, each in results.items() if name in outputs}
        if "total" in outputs:
            total = xp.sum(cost_p if node.weights is None else weighted(xp, weights, cost_p))
            results["total"] = total + xp.sum(cost_q_by_row) if node.x_along is Along.ROWS else total
        return results

    results = node.run(runner, of_items, (mean, precision), {"total": Along.SHARED})
    if "total" in outputs and node.x_along is Along.SHARED and isinstance(node.x, GivenGaussian):
        # A shared x has one cost_q, which is added after the blocks so that it counts once.
        results["total"] = results["total"] + vector.cost_q(device, node.x.read(device))[0]
    return results


def messages(
    runner: Runner, node: Node, mean: GivenBelief, precision: GivenMoments, outputs: Collection[str]
) -> Results:
    if "to_x" not in outputs:
        node = node.pooled(runner, (mean, precision), "to_precision" in outputs)
    along = {"to_mean": node.along(mean), "to_precision": node.along(precision), "to_x": node.x_along}

    def of_items(grid: Grid, weights: Array, x: Belief, mean: Belief, precision: PrecisionMoments) -> Results:
        formulas: dict[str, Callable[[Receiver], tuple[Array, Array]]] = {
            "to_mean": lambda to: vector.message_to_mean(grid, to, x, precision),
            "to_precision": lambda to: vector.message_to_precision(grid, to, x, mean),
            "to_x": lambda to: vector.message_to_x(grid, to, mean, precision),
        }
        sent = {name: formulas[name](Receiver(runner.device, weights, along[name])) for name in outputs}
        return {f"{name}/phi{index}": part for name, message in sent.items() for index, part in enumerate(message, 1)}

    targets = {f"{name}/{part}": along[name] for name in outputs for part in ("phi1", "phi2")}
    return node.run(runner, of_items, (mean, precision), targets, sends_matrices=True)


def update_mean(
    runner: Runner, node: Node, precision: GivenMoments, prior: GivenGaussian, form: Form, outputs: Collection[str]
) -> Results:
    device, along, node = runner.device, node.along(prior), node.pooled(runner, (precision, prior), False)

    def sums(grid: Grid, weights: Array, x: Belief, precision: PrecisionMoments) -> Results:
        to = Receiver(device, weights, along)
        matrix = vector.summed_precision(grid, to, precision)
        return {"weight": to.total(), "x": to.sum(grid.place_x(vector.mean_of(x))), "precision": matrix}

    def pulls(grid: Grid, weights: Array, x: Belief, precision: PrecisionMoments, centre: Array) -> Results:
        return {"pull": vector.summed_pull(grid, Receiver(device, weights, along), x, precision, centre)}

    def posteriors(before: Gaussian, weight: Array, matrix: Array, centre: Array, pull: Array) -> Results:
        require(device, overflowing(device, matrix), Place("/precision"))
        after = accepted(device, vector.update_mean(device, before, weight, matrix, centre, pull), FORM)
        results = written(device, after, form, "posterior") if "posterior" in outputs else {}
        if "kl" in outputs:
            results["kl"] = device.xp.where(weight > 0, divergence(after, before), 0.0)
        return results

    data = node.run(runner, sums, (precision,), dict.fromkeys(("weight", "x", "precision"), along), True)
    # Far from the origin, rounding can put the first pass off by many sds. So a second sums about its result.
    centre = share_of(device, data["x"], data["weight"][:, None])
    pull = node.run(runner, pulls, (precision, centre), {"pull": along})["pull"]
    return runner.map(posteriors, [prior, data["weight"], data["precision"], centre, pull], 2 * node.dimension**2)


def update_precision(
    runner: Runner, node: Node, mean: GivenBelief, prior: GivenWishart | Gammas, outputs: Collection[str]
) -> Results:
    device, along, is_diagonal = runner.device, node.along(prior), isinstance(prior, Gammas)
    node = node.pooled(runner, (mean, prior), not is_diagonal)

    def sums(grid: Grid, weights: Array, x: Belief, mean: Belief) -> Results:
        send = vector.message_to_gammas if is_diagonal else vector.message_to_precision
        return send(grid, Receiver(device, weights, along), x, mean)._asdict()

    def posteriors(before: Wishart | Gammas, message: PrecisionMessage) -> Results:
        require(device, overflowing(device, message.phi1), Place("/x"))
        if isinstance(before, Gammas):
            gammas = vector.update_gammas(before, message)
            fields, moments, kl = gammas._asdict(), gammas.moments(device), gammas.divergence_from(device, before)
        else:
            wishart = accepted(device, vector.update_wishart(before, message), PRIOR)
            fields = {"dof": wishart.dof, "inverse_scale": wishart.inverse_scale.matrix()}
            moments, kl = wishart.moments(), wishart.divergence_from(before)
        results = {f"posterior/{name}": value for name, value in fields.items() if "posterior" in outputs}
        if "moments" in outputs:
            mean_precision = checks.writable_matrix(moments.noise.inverse, "precision")
            results["moments/mean"] = accepted(device, mean_precision, PRIOR)
            results["moments/mean_log_det"] = moments.mean_log_det()
        return results | ({"kl": kl} if "kl" in outputs else {})

    message = PrecisionMessage(**node.run(runner, sums, (mean,), {"phi1": along, "phi2": along}, not is_diagonal))
    width = node.dimension if is_diagonal and "moments" not in outputs else node.dimension**2
    return runner.map(posteriors, [prior, message], width)
