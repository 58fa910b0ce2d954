"""Fitting a graph, and naming what it says of each node."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from gaussnode.batching.blocks import Results, Runner
from gaussnode.engines.linear import symmetrised
from gaussnode.engines.protocol import Array
from gaussnode.models.graph import fit as fitting
from gaussnode.models.graph import predictions
from gaussnode.models.graph.beliefs import Beliefs, Problem
from gaussnode.models.graph.blocks import Block, Source
from gaussnode.models.graph.costs import node_costs
from gaussnode.models.graph.gaussians import level_matrix, root_of, split
from gaussnode.models.graph.model import Graph, Variable
from gaussnode.models.graph.named import Axes, Axis, Named
from gaussnode.models.graph.pooling import pooled
from gaussnode.models.graph.start import Stored
from gaussnode.models.loop import Schedule
from gaussnode.operations.jobs.results import selected


class Plan(NamedTuple):
    graph: Graph
    blocks: list[Block]
    fixed: Sequence[Source]
    stored: Stored
    starts: int
    seed: int
    outputs: Collection[str]
    posteriors: list[Variable]
    names: list[str]
    """Every node, delays included, in the order of the request."""

    def state_sources(self) -> Iterator[tuple[Axes, Axis, list[Variable]]]:
        """The plates, draws and variables of each source in the state."""
        for block in self.blocks:
            kept: list[Variable] = []
            for level in block.levels:
                if kept := kept + [each for each in level.variables if each in self.graph.lasting]:
                    yield level.along, level.draws, kept
            for along, draws, loadings in () if block.free else self.fixed:
                if next(iter(loadings)) in block.variables:
                    yield along, draws, list(loadings)


def fit(plan: Plan, runner: Runner, schedule: Schedule) -> Results:
    with closing(Problem(runner, *pooled(plan.graph, plan.blocks), plan.fixed)) as problem:
        beliefs, outcome = fitting.fit(problem, plan.stored, plan.starts, plan.seed, schedule)
        results = _nodes(beliefs, plan) if "nodes" in plan.outputs else {}
        results |= _state(beliefs, plan) if "state" in plan.outputs else {}
    return selected(results | outcome.single(runner.device), plan.outputs)


def _whole(beliefs: Beliefs, named: Named, axes: Axes) -> Array:
    return beliefs.algebra.xp.asarray(beliefs.algebra.whole(named, axes), copy=True)


def _mean(beliefs: Beliefs, variable: Variable) -> Array:
    """Of a variable that is latent, or is a categorical."""
    is_categorical = variable.family == "categorical"
    mean = predictions.probabilities(beliefs, variable) if is_categorical else beliefs.mean(variable)
    return _whole(beliefs, mean, variable.axes)


def _parameters(beliefs: Beliefs, variable: Variable) -> Results:
    """Of a Gaussian, only the mean."""
    if belief := beliefs.conjugates.get(variable):
        return dict(zip(belief.fields, map(beliefs.algebra.xp.asarray, belief.parameters), strict=True))
    return {"mean" if variable.family == "gaussian" else "probabilities": _mean(beliefs, variable)}


def _node(beliefs: Beliefs, graph: Graph, variable: Variable, has_posterior: bool) -> Results:
    if variable.family != "gaussian":
        own, posterior = {"mean": _mean(beliefs, variable)}, _parameters(beliefs, variable) if has_posterior else {}
    else:
        mean, variance = (
            _whole(beliefs, each, variable.axes) for each in predictions.gaussian_moments(beliefs, graph, variable)
        )
        posterior = own = {"mean": mean, "variance": variance}
        if has_posterior and (over := variable.over):
            covariance = predictions.gaussian_moments(beliefs, graph, variable, over)[1]
            posterior = {
                "mean": mean,
                "covariance": symmetrised(_whole(beliefs, covariance, (*variable.axes, over.twin))),
            }
    return own | {f"posterior/{name}": each for name, each in posterior.items() if has_posterior}


def _nodes(beliefs: Beliefs, plan: Plan) -> Results:
    costs = {variable.name: cost for variable, cost in node_costs(beliefs).items()}
    results = {f"nodes/{name}/cost": beliefs.algebra.number(costs.get(name, 0.0)).values for name in plan.names}
    for variable in (each for each in plan.graph.variables if each.is_uncertain):
        fields = _node(beliefs, plan.graph, variable, variable in plan.posteriors)
        results |= {f"nodes/{variable.name}/{name}": each for name, each in fields.items()}
    return results


def _state(beliefs: Beliefs, plan: Plan) -> Results:
    results = Results()
    for variable in plan.graph.lasting:
        results |= {
            f"state/nodes/{variable.name}/{name}": each for name, each in _parameters(beliefs, variable).items()
        }
    for index, (_, draws, variables) in enumerate(plan.state_sources()):
        loadings = _loadings(beliefs, beliefs.problem.block_of[variables[0]], draws)
        for each in variables:
            results[f"state/sources/{index}/loadings/{each.name}"] = _whole(
                beliefs, loadings[each], (*each.axes, draws)
            )
    return results


def _loadings(beliefs: Beliefs, block: Block, draws: Axis) -> dict[Variable, Named]:
    spread = beliefs.spreads[block]
    if spread.sources:
        return next(each.loadings for each in spread.sources if each.draws is draws)
    # A chain keeps its covariances alone. Each step's own is all that another node can read of it.
    algebra, (level,) = beliefs.algebra, block.levels
    covariance = level_matrix(algebra, level, level, spread.covariances)
    return split(algebra, level, root_of(algebra, level, covariance, inverted=False)[0])
