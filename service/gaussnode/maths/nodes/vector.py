"""The vector node x ~ N(mean, precision⁻¹). With d = ⟨x⟩ − ⟨μ⟩, S = ddᵀ + Cov x + Cov μ."""

from collections.abc import Callable, Collection
from typing import NamedTuple, TypeGuard

from gaussnode.errors import Place
from gaussnode.maths import checks
from gaussnode.maths.arrays import LOG_2PI, all_true, any_true, lazy, outer, symmetrised, with_batch
from gaussnode.maths.definite import Definite, Diagonal, Factored
from gaussnode.maths.engine import Array, Engine, Results, Sums
from gaussnode.maths.gaussian.divergence import all_traces, divergence
from gaussnode.maths.gaussian.evidence import Evidence, combine, evidence_of
from gaussnode.maths.gaussian.family import entropy
from gaussnode.maths.gaussian.forms import Form, Gaussian, GivenGaussian, write
from gaussnode.maths.gaussian.summary import pool, share_of
from gaussnode.maths.nodes.grid import Along, Grid, weighted
from gaussnode.maths.nodes.precision import Expected, Gammas, GivenPrecision, GivenWishart, Wishart
from gaussnode.maths.rows import batch_length, map_rows, read_whole

GivenBelief = Array | GivenGaussian
Belief = Array | Gaussian
GivenExpected = GivenPrecision | GivenWishart | Gammas

PRIOR = Place("/prior")
# A trace by way of full matrices stands where it is this many times the size of its terms.
TRACE_HOLDS = 1e-5
COLUMN_PAYS = 2**12


class Node(NamedTuple):
    """`weights` is (N or 1, K or 1), with one column unless `all_pairs`. `rest` is the batch of the parents."""

    x: GivenBelief
    weights: Array | None
    all_pairs: bool
    rest: int
    dimension: int
    within: Sums | None = None
    """If `x` stands for many rows, their sums about it."""

    def pooled(self, engine: Engine, parents: tuple[object, ...], full: bool) -> "Node":
        """Observed rows that share all their parents, as one item. Every sum over them is then the same."""
        x, weights = self.x, self.weights
        if isinstance(x, GivenGaussian) or x.shape[0] < 2 or batch_length(parents) != 1:
            return self
        shares = None if weights is None else with_batch(engine, _row_weights(engine, weights), x.shape[0]).mT
        centre, sums = pool(engine, x[None, ...], shares, full)
        return Node(centre, sums.total[:, None], False, 1, self.dimension, sums)

    def along(self, parent: object) -> Along:
        if batch_length(parent) == 1:
            return Along.ALL
        return Along.COLUMNS if self.all_pairs else Along.ROWS

    @property
    def x_along(self) -> Along:
        return Along.ALL if batch_length(self.x) == 1 else Along.ROWS

    def run(
        self,
        engine: Engine,
        formula: Callable[..., Results],
        parents: tuple[object, ...],
        targets: dict[str, Along],
        sends_matrices: bool = False,
    ) -> Results:
        """Run `formula(items, *parents)` over blocks of rows. `targets` says where each result goes."""
        dimension, columns = self.dimension, self.rest if self.all_pairs else 1
        xp, by_row = engine.xp, (self.x,) if self.all_pairs else (self.x, *parents)
        fixed = [read_whole(engine, parent) for parent in parents] if self.all_pairs else []
        rows = batch_length((self.weights, *by_row))
        if rows == 1 and not self.all_pairs:
            rows = self.rest
        weights = with_batch(engine, xp.ones((1, 1)) if self.weights is None else self.weights, rows)

        def of_block(shares: Array, x: Belief, *paired: object) -> Results:
            grid = Grid(engine, with_batch(engine, shares.mT, columns).mT, self.all_pairs)
            return formula(Items(grid, x, self.weights is not None, self.within), *paired, *fixed)

        per_row = sends_matrices and (Along.ROWS in targets.values() or isinstance(self.x, GivenGaussian))
        square = per_row or any(holds_matrices(given) and not given.shared for given in by_row)
        summed = [name for name, along in targets.items() if along is not Along.ROWS]
        width = dimension * max(columns, dimension * square)
        return map_rows(engine, of_block, [weights, *by_row], width, summed)


def _row_weights(engine: Engine, weights: Array) -> Array:
    return weights if weights.shape[1] == 1 else engine.xp.sum(weights, axis=1, keepdims=True)


def holds_matrices(given: object) -> TypeGuard[GivenGaussian | GivenPrecision | GivenWishart]:
    return (
        given.form != "variance"
        if isinstance(given, GivenGaussian)
        else isinstance(given, GivenPrecision | GivenWishart)
    )


def _mean(belief: Belief) -> Array:
    return belief.mean if isinstance(belief, Gaussian) else belief


class Items:
    """A block of the node's items."""

    def __init__(self, grid: Grid, x: Belief, is_weighted: bool, within: Sums | None) -> None:
        self.engine, self.grid, self.x, self.is_weighted, self.within = grid.engine, grid, x, is_weighted, within

    @lazy
    def points(self) -> Array:
        return self.grid.by_row(_mean(self.x))

    def deviations(self, mean: Array) -> Array:
        return self.points - self.grid.by_rest(mean)

    def on_grid(self, transform: Callable[[Array], Array], vectors: Array) -> Array:
        """Apply the maps of a parent to `vectors` that lie on the grid."""
        return transform(vectors) if self.grid.all_pairs else transform(vectors[:, 0, :])[:, None, ...]

    def cost_p(self, mean: Belief, precision: Expected) -> Array:
        """(tr(⟨Λ⟩S) − ⟨ln|Λ|⟩ + D ln 2π)/2."""
        grid, noise = self.grid, precision.covariance
        misfit = self.on_grid(noise.distance_squared, self.deviations(_mean(mean)))
        constant = noise.dimension * LOG_2PI - precision.mean_log_det()
        if isinstance(mean, Gaussian):
            constant = constant + trace(self.engine, mean.covariance, noise)
        if isinstance(self.x, Gaussian):
            spread = self.x.covariance
            # Given matrices against one precision are a column of pairs, which is the faster unless there is little.
            column = spread.checked and noise.batch == 1 and spread.batch * spread.dimension**3 > COLUMN_PAYS
            as_pairs = grid.all_pairs or column
            pairs = _all_traces if as_pairs else lambda *arguments: trace(*arguments)[:, None]
            misfit = misfit + pairs(self.engine, spread, noise)
        result: Array = 0.5 * (misfit + grid.by_rest(constant))
        return result

    def summed_precision(self, precision: Expected, along: Along) -> Array:
        return symmetrised(self.grid.sum(self.grid.by_rest(precision.covariance.inverse.matrix()), along))

    def summed_pull(self, precision: Expected, vectors: Array, along: Along, far: bool = False) -> Array:
        """Σ w⟨Λ⟩v. `far` if the vectors may lie far from the origin."""
        noise, add = precision.covariance, self.grid.sum_about_mean if far else self.grid.sum
        if noise.batch == 1 or (self.grid.all_pairs and along is Along.COLUMNS):
            return noise.solve(add(vectors, along))
        return add(self.on_grid(noise.solve, vectors), along)

    def summed_pull_of_x(self, precision: Expected, origins: Array | None, along: Along) -> Array:
        """Σ w⟨Λ⟩(x − origin)."""
        vectors = self.points if origins is None else self.deviations(origins)
        if self.within is None:
            return self.summed_pull(precision, vectors, along, far=origins is None)
        return precision.covariance.solve(self.grid.sum(vectors, along) + self.within.first)

    def summed_spread(self, mean: Belief, along: Along, diagonal: bool = False) -> Array:
        """Σ wS, or its diagonal alone."""
        grid, deviations = self.grid, self.deviations(_mean(mean))
        if self.is_weighted and any_true(self.engine, grid.weights == 0):
            deviations = self.engine.xp.where(grid.weights[..., None] > 0, deviations, 0.0)
        total = grid.sum(deviations * deviations, along) if diagonal else grid.sum_outer(deviations, along)
        if self.within is not None:
            (_, first, second), gap = self.within, deviations[:, 0, :]
            total = total + (second[:, 0, :] + 2 * first * gap if diagonal else second + 2 * outer(first, gap))
        for belief, place in ((self.x, grid.by_row), (mean, grid.by_rest)):
            if isinstance(belief, Gaussian):
                spread = belief.covariance.diagonal() if diagonal else belief.covariance.matrix()
                total = total + grid.sum(place(spread), along)
        return total if diagonal else symmetrised(total)


def trace(engine: Engine, spread: Definite, noise: Definite) -> Array:
    """tr(noise⁻¹ spread), as a sum of squares."""
    if isinstance(spread, Diagonal) or isinstance(noise, Diagonal):
        return engine.dot(spread.diagonal(), noise.inverse.diagonal())
    whitened = noise.whiten_columns(spread.root())
    total: Array = engine.xp.sum(engine.dot(whitened, whitened), axis=-1)
    return total


def _all_traces(engine: Engine, spread: Definite, noise: Definite) -> Array:
    traces, bound = all_traces(engine, spread, noise.inverse)
    # Strictly, so that a precision that overflows is doubtful too.
    doubtful = ~(traces > TRACE_HOLDS * bound)
    if any_true(engine, doubtful):

        def exactly(rows: Array, columns: Array) -> Results:
            return {"trace": trace(engine, spread.take(rows), noise.take(columns))}

        traces[doubtful] = map_rows(engine, exactly, engine.xp.nonzero(doubtful), spread.dimension**2)["trace"]
    return traces


def cost(engine: Engine, node: Node, mean: GivenBelief, precision: GivenExpected, outputs: Collection[str]) -> Results:
    """The costs of the items (N, K), and `total` = Σ w·cost_p + cost_q once for each belief about x."""
    xp = engine.xp

    def of_items(items: Items, centre: Belief, expected: Expected) -> Results:
        cost_p = xp.broadcast_to(items.cost_p(centre, expected), items.grid.weights.shape)
        own = -entropy(items.x.covariance) if isinstance(items.x, Gaussian) else xp.zeros(1)
        cost_q = xp.broadcast_to(own[:, None], cost_p.shape)
        formulas: dict[str, Callable[[], Array]] = {
            "cost_p": lambda: cost_p,
            "cost_q": lambda: cost_q,
            "cost": lambda: cost_p + cost_q,
        }
        results = {name: formula() for name, formula in formulas.items() if name in outputs}
        if "total" in outputs:
            total = xp.sum(weighted(engine, items.grid.weights if items.is_weighted else None, cost_p))
            per_row = node.x_along is Along.ROWS
            results["total"] = total + xp.sum(with_batch(engine, own, cost_p.shape[0])) if per_row else total
        return results

    results = node.run(engine, of_items, (mean, precision), {"total": Along.ALL})
    if "total" in outputs and node.x_along is Along.ALL and isinstance(node.x, GivenGaussian):
        results["total"] = results["total"] - entropy(node.x.read(engine).covariance)[0]
    return results


def messages(
    engine: Engine, node: Node, mean: GivenBelief, precision: GivenExpected, outputs: Collection[str]
) -> Results:
    """to_mean = (⟨Λ⟩⟨x⟩, −⟨Λ⟩/2), to_x = (⟨Λ⟩⟨μ⟩, −⟨Λ⟩/2) and to_precision = (−S/2, 1/2), summed."""
    if "to_x" not in outputs:
        node = node.pooled(engine, (mean, precision), "to_precision" in outputs)
    along = {"to_mean": node.along(mean), "to_precision": node.along(precision), "to_x": node.x_along}

    def of_items(items: Items, centre: Belief, expected: Expected) -> Results:
        results: Results = {}
        for name in outputs:
            if name == "to_precision":
                phi1, phi2 = -0.5 * items.summed_spread(centre, along[name]), 0.5 * items.grid.total(along[name])
            else:
                if name == "to_mean":
                    phi1 = items.summed_pull_of_x(expected, None, along[name])
                else:
                    phi1 = items.summed_pull(expected, items.grid.by_rest(_mean(centre)), along[name], far=True)
                phi2 = -0.5 * items.summed_precision(expected, along[name])
            results |= {f"{name}/phi1": phi1, f"{name}/phi2": phi2}
        return results

    targets = {f"{name}/{part}": along[name] for name in outputs for part in ("phi1", "phi2")}
    return node.run(engine, of_items, (mean, precision), targets, sends_matrices=True)


def update_mean(
    engine: Engine, node: Node, precision: GivenExpected, prior: GivenGaussian, form: Form, outputs: Collection[str]
) -> Results:
    """The prior times the summed messages, with the data measured from their own centre."""
    xp, along, node = engine.xp, node.along(prior), node.pooled(engine, (precision, prior), False)

    def sums(items: Items, expected: Expected) -> Results:
        grid = items.grid
        precisions = items.summed_precision(expected, along)
        return {"weight": grid.total(along), "x": grid.sum(items.points, along), "precision": precisions}

    data = node.run(engine, sums, (precision,), dict.fromkeys(("weight", "x", "precision"), along), True)
    centre = share_of(engine, data["x"], data["weight"][:, None])

    def pull(items: Items, expected: Expected, centres: Array) -> Results:
        return {"pull": items.summed_pull_of_x(expected, centres, along)}

    # Measuring from that centre also takes out its rounding, which far from the origin is many sds.
    pulls = node.run(engine, pull, (precision, centre), {"pull": along})["pull"]

    def posteriors(before: Gaussian, weight: Array, matrix: Array, centres: Array, pulled: Array) -> Results:
        seen = (weight > 0)[:, None, None]
        checks.refuse_overflow(engine, matrix, Place("/precision"))
        all_seen = all_true(engine, seen)
        proper = matrix if all_seen else xp.where(seen, matrix, xp.eye(node.dimension))
        observed = Factored(engine, engine.cholesky(proper), matrix=proper)
        sharper = engine.diagonal(matrix) > engine.diagonal(before.precision.matrix())

        def evidence_at(origin: Array) -> list[Evidence]:
            target = observed.inverse.whiten(centres - origin) + observed.whiten(pulled)
            if all_seen:
                return [evidence_of(before, origin), Evidence(observed.root(), target, observed)]
            of_data = Evidence(xp.where(seen, observed.root(), 0.0), xp.where(seen[:, 0, :], target, 0.0))
            return [evidence_of(before, origin), of_data]

        after = combine(engine, xp.where(sharper, centres, before.mean), evidence_at)[0]
        results = write(engine, after, form, "posterior/") if "posterior" in outputs else {}
        if "kl" in outputs:
            results["kl"] = xp.where(weight > 0, divergence(engine, after, before), 0.0)
        return results

    inputs = [prior, data["weight"], data["precision"], centre, pulls]
    return map_rows(engine, posteriors, inputs, 2 * node.dimension**2)


def update_precision(
    engine: Engine, node: Node, mean: GivenBelief, prior: GivenWishart | Gammas, outputs: Collection[str]
) -> Results:
    """Wishart: n + Σw and V + ΣwS. Gammas: a + Σw/2 and b + ΣwSᵢᵢ/2."""
    along, diagonal = node.along(prior), isinstance(prior, Gammas)
    node = node.pooled(engine, (mean, prior), not diagonal)

    def sums(items: Items, centre: Belief) -> Results:
        return {"weight": items.grid.total(along), "spread": items.summed_spread(centre, along, diagonal)}

    data = node.run(engine, sums, (mean,), {"weight": along, "spread": along}, not diagonal)

    def posteriors(first: Array, second: Array, weight: Array, spread: Array) -> Results:
        checks.refuse_overflow(engine, spread, Place("/x"))
        if isinstance(prior, Gammas):
            gammas = Gammas(first + 0.5 * weight[:, None], second + 0.5 * spread)
            fields = {"concentration": gammas.concentration, "rate": gammas.rate}
            expected, kl = gammas.read(engine), gammas.divergence_from(engine, Gammas(first, second))
        else:
            before = GivenWishart(first, second, prior.place).wishart(engine)
            matrix = before.inverse_scale.matrix() + spread
            reason = (
                "The posterior's inverse_scale is singular to rounding at coordinate {coordinate}. Use a prior "
                "nearer to the scale of the data, or drop a coordinate that the others determine."
            )
            scale = checks.factorised(engine, matrix, PRIOR, "ill_conditioned", reason, checks.RESULT_MARGIN)
            wishart = Wishart(first + weight, scale)
            fields = {"dof": wishart.dof, "inverse_scale": matrix}
            expected, kl = wishart.expected(), wishart.divergence_from(before)
        results = {f"posterior/{name}": value for name, value in fields.items() if "posterior" in outputs}
        if "moments" in outputs:
            results["moments/mean"] = checks.holdable_matrix(expected.covariance.inverse, "precision", PRIOR)
            results["moments/mean_log_det"] = expected.mean_log_det()
        return results | ({"kl": kl} if "kl" in outputs else {})

    width = node.dimension if diagonal and "moments" not in outputs else node.dimension**2
    return map_rows(engine, posteriors, [prior[0], prior[1], data["weight"], data["spread"]], width)
