"""Fitting a graph, and naming what it says of each node."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from gaussnode.batching.blocks import Results, Runner
from gaussnode.engines.protocol import Array
from gaussnode.models.graph import fit as fitting
from gaussnode.models.graph import predictions
from gaussnode.models.graph.beliefs import Beliefs, Problem
from gaussnode.models.graph.blocks import Block, Source
from gaussnode.models.graph.costs import node_costs
from gaussnode.models.graph.gaussians import level_matrix, root_of, split
from gaussnode.models.graph.model import Graph, Variable
from gaussnode.models.graph.named import Axes, Axis, Named
from gaussnode.models.graph.start import Stored
from gaussnode.models.loop import Schedule
from gaussnode.operations.jobs.results import selected

Sources = Sequence[Source]


class Wanted(NamedTuple):
    outputs: Collection[str]
    posteriors: list[Variable]
    names: list[str]
    """Every node, delays included, in the order of the request."""


def lasting(graph: Graph) -> list[Variable]:
    """The variables of the state."""
    return [each for each in graph.variables if each.latent and (each.fixed or not graph.is_local(each))]


def state_sources(graph: Graph, blocks: list[Block], fixed: Sources) -> Iterator[tuple[Axes, Axis, list[Variable]]]:
    """The plates, draws and variables of each source in the state."""
    for block in blocks:
        for index, level in enumerate(block.levels):
            if kept := [
                each for earlier in block.levels[: index + 1] for each in earlier.variables if each in lasting(graph)
            ]:
                yield level.along, level.draws, kept
        for source in (each for each in fixed if not block.free and next(iter(each.loadings)) in block.variables):
            yield source.along, source.draws, list(source.loadings)


def fit(
    graph: Graph,
    blocks: list[Block],
    fixed: Sources,
    stored: Stored,
    wanted: Wanted,
    starts: int,
    seed: int,
    runner: Runner,
    schedule: Schedule,
) -> Results:
    problem = Problem(runner, graph, blocks, fixed)
    beliefs, outcome = fitting.fit(problem, stored, starts, seed, schedule)
    results = _nodes(beliefs, wanted) if "nodes" in wanted.outputs else {}
    results |= _state(beliefs) if "state" in wanted.outputs else {}
    return selected(results | outcome.single(runner.device), wanted.outputs)


def _whole(beliefs: Beliefs, named: Named, axes: Axes) -> Array:
    return beliefs.algebra.xp.asarray(beliefs.algebra.whole(named, axes), copy=True)


def _parameters(beliefs: Beliefs, variable: Variable) -> Results:
    """Of a belief that is not a Gaussian."""
    if belief := beliefs.conjugates.get(variable):
        return dict(zip(belief.fields, map(beliefs.algebra.xp.asarray, belief.parameters), strict=True))
    return {"probabilities": _whole(beliefs, predictions.probabilities(beliefs, variable), variable.axes)}


def _nodes(beliefs: Beliefs, wanted: Wanted) -> Results:
    costs = {variable.name: cost for variable, cost in node_costs(beliefs).items()}
    results = {f"nodes/{name}/cost": beliefs.algebra.number(costs.get(name, 0.0)).values for name in wanted.names}
    for variable in (each for each in beliefs.problem.graph.variables if each.is_uncertain):
        axes, is_wanted = variable.axes, variable in wanted.posteriors
        if variable.family == "gaussian":
            moments = predictions.gaussian_moments(beliefs, variable, None)
            posterior = own = {
                name: _whole(beliefs, each, axes) for name, each in zip(("mean", "variance"), moments, strict=True)
            }
            if is_wanted and variable.over:
                covariance = predictions.gaussian_moments(beliefs, variable, variable.over)[1]
                matrices = beliefs.algebra.whole(covariance, (*axes, variable.over.twin))
                posterior = {"mean": own["mean"], "covariance": 0.5 * (matrices + matrices.mT)}
        else:
            posterior = _parameters(beliefs, variable)
            own = {
                "mean": posterior["probabilities"]
                if variable.family == "categorical"
                else _whole(beliefs, beliefs.mean(variable), axes)
            }
        own = own | {f"posterior/{name}": each for name, each in posterior.items() if is_wanted}
        results |= {f"nodes/{variable.name}/{name}": each for name, each in own.items()}
    return results


def _state(beliefs: Beliefs) -> Results:
    problem, results = beliefs.problem, Results()
    for variable in lasting(problem.graph):
        is_gaussian = variable.family == "gaussian"
        fields = (
            {"mean": _whole(beliefs, beliefs.mean(variable), variable.axes)}
            if is_gaussian
            else _parameters(beliefs, variable)
        )
        results |= {f"state/nodes/{variable.name}/{name}": each for name, each in fields.items()}
    for index, (_, draws, variables) in enumerate(state_sources(problem.graph, problem.blocks, problem.fixed)):
        loadings = _loadings(beliefs, problem.block_of[variables[0]], draws)
        results |= {
            f"state/sources/{index}/loadings/{each.name}": _whole(beliefs, loadings[each], (*each.axes, draws))
            for each in variables
        }
    return results


def _loadings(beliefs: Beliefs, block: Block, draws: Axis) -> dict[Variable, Named]:
    spread = beliefs.spreads[block]
    if spread.sources:
        return next(each.loadings for each in spread.sources if each.draws is draws)
    # A chain keeps its covariances alone. Each step's own is all that another node can read of it.
    algebra, (level,) = beliefs.algebra, block.levels
    return split(
        algebra, level, root_of(algebra, level, level_matrix(algebra, level, level, spread.covariances), False)[0]
    )
