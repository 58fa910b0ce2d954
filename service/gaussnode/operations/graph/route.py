"""Fitting a graph of nodes that the request describes."""

from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from gaussnode.errors import quoted, refusal
from gaussnode.models.graph.blocks import blocks_of
from gaussnode.models.graph.model import Graph, Variable
from gaussnode.models.graph.named import Axis
from gaussnode.models.graph.start import Stored, randomised
from gaussnode.operations.answers import Fields, Result
from gaussnode.operations.graph.answer import NODE, STATE, state_labels
from gaussnode.operations.graph.estimate import estimate_of
from gaussnode.operations.graph.factors import factors_of
from gaussnode.operations.graph.nodes import MOST_NODES, Data, Name, Node
from gaussnode.operations.graph.state import GraphState, read_state
from gaussnode.operations.graph.variables import Variables
from gaussnode.operations.iterative import PROGRESS, FitRequest
from gaussnode.operations.jobs import graph as jobs
from gaussnode.operations.route import Job
from gaussnode.operations.schema import WHOLE, Seed
from gaussnode.operations.shapes import Shapes

# The pairs of terms in all the sums. Each gives products to plan and to compute.
MOST_PAIRS = 1000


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
    restarts: Annotated[int, Field(ge=0, le=1000), WHOLE] = 4
    """The most starts to try, if a product or a latent selector needs a random one."""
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
        factors = [each for each in factors if not each.variable.fixed]
        graph, is_joint = (
            Graph(list(variables.by_name.values()), factors, self._rows(variables)),
            self.coupling == "joint",
        )
        starts = max(self.restarts, 1) if randomised(graph, stored) else 1
        solving = blocks_of(graph, is_joint, fixed), fixed, stored, starts, self.seed
        plan = jobs.Plan(graph, *solving, self.outputs, self._posteriors(graph, variables), list(self.nodes))
        remedy = 'Send "coupling": "factorised", which keeps nodes apart. ' * is_joint
        remedy += "Use plates in place of a long `over`, or fewer rows or `restarts`."
        inputs = sum(each.values.size for each in self.data.values())
        estimate = estimate_of(plan, inputs, self.sweeps, self.max_iterations, remedy)
        shapes = Shapes(self, apart=list(type(self).model_fields))
        return Job(estimate, self.scheduled(partial(jobs.fit, plan)), (), shapes, labels=state_labels(plan))

    def _require_few_terms(self) -> None:
        inputs = (each for node in self.nodes.values() for each in (node, getattr(node, "first", None)))
        sums = (getattr(each, field, None) or () for each in inputs for field in ("mean", "log_precision"))
        if len(self.nodes) > MOST_NODES or sum(len(each) * (len(each) + 1) // 2 for each in sums) > MOST_PAIRS:
            reason = f"A graph may have {MOST_NODES} nodes, and {MOST_PAIRS:,} pairs of terms within its sums."
            raise refusal("too_large", f"{reason} Put nodes that are alike on one plate.", "/nodes")

    def _rows(self, variables: Variables) -> Axis | None:
        if self.rows is not None and self.rows not in variables.axes:
            reason = f"There is no plate named {quoted(self.rows)}. Name one of `plates`."
            raise refusal("invalid_request", reason, "/rows")
        for name in (self.rows, *(each.rows for each in (self.fixed, self.start) if each)):
            if name in variables.axes:
                return variables.axes[name]
        # An input's longest plate may be its features, so only nodes that have a density count.
        observed = (each for each in variables.by_name.values() if each.data is not None)
        observed = (each for each in observed if each.family == "gaussian" or variables.parents[each.name])
        return max((axis for each in observed for axis in each.plates), key=lambda axis: axis.size, default=None)

    def _posteriors(self, graph: Graph, variables: Variables) -> list[Variable]:
        if self.posteriors is None:
            return graph.lasting
        for index, name in enumerate(self.posteriors):
            if name not in variables.by_name or not variables.by_name[name].is_uncertain:
                reason = f"{quoted(name)} is not a node that is latent or has nulls, so it has no posterior. Drop it."
                raise refusal("invalid_request", reason, f"/posteriors/{index}")
        return [variables.by_name[name] for name in self.posteriors]
