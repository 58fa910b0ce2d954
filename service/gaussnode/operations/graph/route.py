"""Fitting a graph of nodes that the request describes."""

from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from gaussnode.errors import quoted, refusal
from gaussnode.models.graph.acceleration import MEMORY
from gaussnode.models.graph.blocks import Block, blocks_of
from gaussnode.models.graph.model import Graph, Variable
from gaussnode.models.graph.named import Axis, size_of
from gaussnode.models.graph.size import size_of_sweep
from gaussnode.models.graph.start import Stored, starts_for
from gaussnode.operations.answers import Fields, Result
from gaussnode.operations.estimate import Estimate
from gaussnode.operations.graph.factors import factors_of
from gaussnode.operations.graph.nodes import MOST_NODES, Data, Name, Node
from gaussnode.operations.graph.state import GraphState, GraphStateNode, axis_names, read_state
from gaussnode.operations.graph.variables import Variables
from gaussnode.operations.iterative import PROGRESS, FitRequest, model_header
from gaussnode.operations.jobs import graph as jobs
from gaussnode.operations.route import Job
from gaussnode.operations.schema import WHOLE, Seed
from gaussnode.operations.shapes import Shapes

# What Python spends on one contraction, as operations and as launches.
CONTRACTION_WORK, CONTRACTION_LAUNCHES = 2_000_000, 8
# The pairs of terms in all the sums. Each gives products to plan and to compute.
MOST_PAIRS = 1000


def _array(description: str) -> Result:
    return Result(description, batch="any")


_POSTERIOR = {
    name: _array(each.description or "") for name, each in GraphStateNode.model_fields.items() if name != "axes"
}
NODE = Fields(
    "GraphNodeOut",
    "An array has the node's plates, and then its `over`.",
    cost=Result("Its share of the whole.", unbounded=True, always=True),
    mean=_array("Its expectation, or a categorical's probabilities, if it is latent or has nulls."),
    variance=_array("Of a Gaussian. A seen entry has 0, and a null's includes the noise."),
    posterior=Result(
        "Its marginals, if it is among `posteriors`.",
        fields=Fields(
            "GraphPosteriorOut",
            **_POSTERIOR,
            variance=_array("Of a Gaussian with no `over`."),
            covariance=_array("Of a Gaussian, along its `over`."),
        ),
    ),
)
_STATE_NODE = Fields(
    "GraphStateNodeOut", axes=Result("Its plates, and then its `over`.", "A", item="Text"), **_POSTERIOR
)
_SOURCE = Fields(
    "GraphStateSourceOut",
    along=Result("The plates along which each entry has draws of its own.", "A", item="Text"),
    loadings=_array("For each node: its axes, and then one for the draws.")._replace(by_name=True, always=True),
)
STATE = Fields(
    "GraphStateOut",
    "The whole posterior of the latent nodes that do not lie along the rows.",
    **model_header("graph"),
    rows=Result("The plate that was taken as the rows.", item="Text"),
    nodes=Result("Each node's own parameters.", fields=_STATE_NODE, by_name=True),
    sources=Result("Standard normal draws, which give the Gaussians their covariances.", fields=_SOURCE, by_name=True),
)


class GraphFitRequest(FitRequest):
    path, summary = "graph/fit", "Variational message passing on a model of your own"
    plans_slowly = True
    example = {
        "plates": {"row": 6},
        "nodes": {
            "mu": {"type": "gaussian", "precision": {"constant": 1e-6}},
            "tau": {"type": "gamma", "concentration": 0.001, "rate": 0.001},
            "y": {"type": "gaussian", "plates": ["row"], "mean": [{"nodes": ["mu"]}], "precision": {"nodes": ["tau"]}},
        },
        "data": {"y": [4.5, 5.1, 6.2, 3.9, 5.6, None]},
    }

    plates: Annotated[dict[Name, Annotated[int, Field(ge=1, lt=2**31), WHOLE]], Field(max_length=MOST_NODES)] = {}
    """The size of each named axis."""
    nodes: Annotated[dict[Name, Node], Field(min_length=1)]
    """The model."""
    data: dict[Name, Data]
    """The values of each input and observed node: its plates, and then its `over`. A null is predicted."""
    coupling: Literal["joint", "factorised"] = "joint"
    """"joint" keeps one Gaussian over the latent Gaussians that are added together. "factorised" keeps each apart."""
    restarts: Annotated[int, Field(ge=0, le=1000), WHOLE] | None = None
    """The starts that race. By default 4 with a latent selector or a product of three latent nodes, and otherwise 1."""
    seed: Seed = 0
    """One seed gives one answer."""
    posteriors: Annotated[list[Name], Field(max_length=MOST_NODES)] | None = None
    """The nodes whose `posterior` is wanted. By default, the latent ones that do not lie along the rows."""
    start: GraphState | None = None
    """A `state` to resume from."""
    fixed: GraphState | None = None
    """A `state` whose nodes stay as they are, to score or predict new rows."""
    rows: Name | None = None
    """The plate that new data would resize. By default that of the state, or the longest of an observed node."""

    result = Fields(
        "GraphFitResult",
        nodes=Result("For each node.", fields=NODE, by_name=True),
        state=Result("Valid as `start` or `fixed`, unchanged.", fields=STATE),
        **PROGRESS,
    )

    def prepare(self) -> Job:
        self._require_few_terms()
        variables = Variables(self.plates, self.nodes, self.data)
        factors, stored = list(factors_of(variables)), Stored()
        for variable in read_state(self.fixed, variables.by_name, "fixed", stored) if self.fixed else ():
            variable.fixed = True
        fixed = list(stored.sources)
        if self.start:
            read_state(self.start, variables.by_name, "start", stored)
        graph = Graph(
            list(variables.by_name.values()),
            [each for each in factors if not each.variable.fixed],
            self._rows(variables),
        )
        blocks, starts = blocks_of(graph, self.coupling == "joint", fixed), starts_for(graph, stored, self.restarts)
        wanted = jobs.Wanted(self.outputs, self._posteriors(graph, variables), list(self.nodes))
        work = partial(jobs.fit, graph, blocks, fixed, stored, wanted, starts, self.seed)
        shapes = Shapes(self, apart=list(type(self).model_fields))
        estimate = self._estimate(graph, blocks, fixed, wanted, starts)
        return Job(estimate, self.scheduled(work), (), shapes, labels=_state_labels(graph, blocks, fixed))

    def _require_few_terms(self) -> None:
        inputs = (each for node in self.nodes.values() for each in (node, getattr(node, "first", None)))
        sums = (getattr(each, field, None) or () for each in inputs for field in ("mean", "log_precision"))
        if len(self.nodes) > MOST_NODES or sum(len(each) * (len(each) + 1) // 2 for each in sums) > MOST_PAIRS:
            reason = f"A graph may have {MOST_NODES} nodes, and {MOST_PAIRS:,} pairs of terms within its sums."
            raise refusal("too_large", f"{reason} Put nodes that are alike on one plate.", "/nodes")

    def _rows(self, variables: Variables) -> Axis | None:
        if self.rows is not None and self.rows not in variables.axes:
            raise refusal(
                "invalid_request", f"There is no plate named {quoted(self.rows)}. Name one of `plates`.", "/rows"
            )
        for name in (self.rows, *(each.rows for each in (self.fixed, self.start) if each)):
            if name in variables.axes:
                return variables.axes[name]
        # An input's longest plate may be its features.
        observed = [each for each in variables.by_name.values() if each.data is not None and each.family == "gaussian"]
        observed += [
            each for each in variables.by_name.values() if each.data is not None and variables.parents[each.name]
        ]
        return max((axis for each in observed for axis in each.plates), key=lambda axis: axis.size, default=None)

    def _posteriors(self, graph: Graph, variables: Variables) -> list[Variable]:
        if self.posteriors is None:
            return jobs.lasting(graph)
        for index, name in enumerate(self.posteriors):
            if name not in variables.by_name or not variables.by_name[name].is_uncertain:
                reason = f"{quoted(name)} is not a node that is latent or has nulls, so it has no posterior. Drop it."
                raise refusal("invalid_request", reason, f"/posteriors/{index}")
        return [variables.by_name[name] for name in self.posteriors]

    def _estimate(
        self, graph: Graph, blocks: list[Block], fixed: jobs.Sources, wanted: jobs.Wanted, starts: int
    ) -> Estimate:
        size, inputs = size_of_sweep(graph, blocks), sum(each.values.size for each in self.data.values())
        results = self.max_iterations
        for variable in (each for each in graph.variables if each.is_uncertain and "nodes" in self.outputs):
            matrix = variable.over.size if variable.over and variable.family == "gaussian" else 1
            results += size_of(variable.axes) * (2 + (variable in wanted.posteriors) * (1 + matrix))
        if "state" in self.outputs:
            results += 2 * sum(size_of(each.axes) for each in jobs.lasting(graph))
            results += sum(
                size_of(each.axes) * draws.size
                for _, draws, kept in jobs.state_sources(graph, blocks, fixed)
                for each in kept
            )
        sweeps, means = starts * self.sweeps, sum(size_of(each.axes) for each in graph.variables if each.free)
        work = sweeps * (size.work + CONTRACTION_WORK * size.contractions)
        scratch = 2 * inputs + 4 * size.widest + (starts + 3) * size.held + (starts + 3) * (MEMORY + 1) * 2 * means
        remedy = 'Send "coupling": "factorised", which keeps nodes apart.' if self.coupling == "joint" else ""
        remedy = f"{remedy} Use plates in place of a long `over`, or fewer rows or `restarts`.".lstrip()
        launches = sweeps * CONTRACTION_LAUNCHES * size.contractions
        return Estimate(size.dimension, inputs, results, work, scratch, launches, remedy=remedy)


def _state_labels(graph: Graph, blocks: list[Block], fixed: jobs.Sources) -> dict[str, object]:
    labels: dict[str, object] = {"state/rows": graph.rows and graph.rows.name}
    labels |= {f"state/nodes/{each.name}/axes": axis_names(each) for each in jobs.lasting(graph)}
    sources = enumerate(jobs.state_sources(graph, blocks, fixed))
    return labels | {f"state/sources/{index}/along": [axis.name for axis in each[0]] for index, each in sources}
