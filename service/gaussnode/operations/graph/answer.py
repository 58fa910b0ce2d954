"""What a graph's fit answers."""

from gaussnode.operations.answers import Fields, Result
from gaussnode.operations.graph.state import GraphStateNode, axis_names
from gaussnode.operations.iterative import model_header
from gaussnode.operations.jobs.graph import Plan


def _array(description: str) -> Result:
    return Result(description, batch="any", unbounded=True)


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


def state_labels(plan: Plan) -> dict[str, object]:
    """The names in the state, by their paths."""
    labels: dict[str, object] = {"state/rows": plan.graph.rows and plan.graph.rows.name}
    labels |= {f"state/nodes/{each.name}/axes": axis_names(each) for each in plan.graph.lasting}
    for index, (along, _, _) in enumerate(plan.state_sources()):
        labels[f"state/sources/{index}/along"] = [axis.name for axis in along]
    return labels
