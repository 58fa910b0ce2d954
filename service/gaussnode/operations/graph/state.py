"""The `state` of a graph: the posterior of the nodes that outlast its rows, as it is sent back."""

from collections.abc import Mapping
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from gaussnode.engines.protocol import Array
from gaussnode.errors import Code, Refusal, json_pointer, quoted, refusal
from gaussnode.models.graph.blocks import Source
from gaussnode.models.graph.families import CONJUGATES
from gaussnode.models.graph.model import Variable
from gaussnode.models.graph.named import Axis, Named, shape_of
from gaussnode.models.graph.start import Stored
from gaussnode.operations.graph.data import LARGEST, ROUNDING, array_of
from gaussnode.operations.graph.nodes import MOST_NODES, MOST_PLATES, AnyArray, Name, Part, Plates
from gaussnode.operations.iterative import MODEL_VERSION
from gaussnode.operations.schema import WHOLE

FIELDS = {"gaussian": ("mean",), "categorical": ("probabilities",)} | {
    name: each.fields for name, each in CONJUGATES.items()
}


class GraphStateNode(Part):
    """The fields of its posterior. A Gaussian's spread is in `sources`."""

    axes: Annotated[list[Name], Field(max_length=MOST_PLATES + 1)] = []
    """Its plates, and then its `over`."""
    mean: AnyArray | None = None
    """Of a Gaussian."""
    concentration: AnyArray | None = None
    """Of a Gamma or a Dirichlet."""
    rate: AnyArray | None = None
    """Of a Gamma."""
    dof: AnyArray | None = None
    """Of a Wishart."""
    inverse_scale: AnyArray | None = None
    """Of a Wishart."""
    probabilities: AnyArray | None = None
    """Of a categorical."""


class GraphStateSource(Part):
    """Standard normal draws. A Gaussian node is its mean, plus the draws of each source times its loadings."""

    along: Plates = []
    """The plates along which each entry has draws of its own."""
    loadings: Annotated[dict[Name, AnyArray], Field(max_length=MOST_NODES)]
    """For each node: its axes, and then one for the draws."""


class GraphState(Part):
    """As a fit returned it."""

    kind: Literal["graph"] = "graph"
    """What this is."""
    version: Annotated[int, Field(ge=2, le=MODEL_VERSION), WHOLE] = 2
    """The format of the state."""
    rows: Name | None = None
    """The plate that the fit took as its rows."""
    nodes: Annotated[dict[Name, GraphStateNode], Field(max_length=MOST_NODES)] = {}
    """The latent nodes that do not lie along the rows."""
    sources: Annotated[dict[Name, GraphStateSource], Field(max_length=3 * MOST_NODES)] = {}
    """The covariances of the Gaussians among them, within and between nodes."""


def axis_names(variable: Variable) -> list[str]:
    return [axis.name for axis in (*variable.plates, variable.over) if axis]


def read_state(state: GraphState, variables: Mapping[str, Variable], field: str, stored: Stored) -> list[Variable]:
    """Adds to `stored` the variables that it lacks, and gives them."""

    def fault(code: Code, reason: str, *path: str) -> Refusal:
        return refusal(
            code, f"{reason} Send the state as a fit of this graph returned it.", json_pointer((field, *path))
        )

    added: dict[str, Variable] = {}
    for name, node in state.nodes.items():
        if (variable := variables.get(name)) is None or variable.data is not None:
            raise fault("invalid_request", f"This graph has no latent node named {quoted(name)}.", "nodes", name)
        fields = FIELDS[variable.family]
        if node.model_fields_set - {"axes"} != set(fields) or node.axes != axis_names(variable):
            reason = f"This is not a {variable.family} with the axes ({', '.join(axis_names(variable))})."
            raise fault("shape_mismatch", reason, "nodes", name)
        arrays = [array_of(getattr(node, each)) for each in fields]
        for each, array in zip(fields, arrays, strict=True):
            if array.shape != (shape := shape_of(variable.plates if each == "dof" else variable.axes)):
                reason = f"This has shape {array.shape}, and the node has {shape}. To fit it afresh, delete it here."
                raise fault("shape_mismatch", reason, "nodes", name, each)
            if not _is_possible(each, array, variable):
                raise fault("out_of_range", f"No {variable.family} has this `{each}`.", "nodes", name, each)
        if variable not in stored.parameters:
            stored.parameters[variable], added[name] = arrays, variable
    for key, source in state.sources.items():
        draws, loadings = Axis("draw", 0), {}
        for name, tensor in (each for each in source.loadings.items() if each[0] in state.nodes):
            own, array = variables[name], array_of(tensor)
            draws.size = draws.size or (array.shape or (0,))[-1]
            fits = own.family == "gaussian" and set(source.along) <= {axis.name for axis in own.plates}
            if not (
                fits and draws.size and array.shape == shape_of((*own.axes, draws)) and _is_possible("mean", array, own)
            ):
                raise fault(
                    "shape_mismatch",
                    "These are not the loadings of a Gaussian in it.",
                    "sources",
                    key,
                    "loadings",
                    name,
                )
            if name in added:
                loadings[own] = Named(array, (*own.axes, draws))
        if loadings:
            along = tuple(axis for axis in next(iter(loadings)).plates if axis.name in source.along)
            stored.sources.append(Source(along, draws, loadings))
    return list(added.values())


def _is_possible(field: str, values: Array, variable: Variable) -> bool:
    if not (np.abs(values) < LARGEST**2).all():
        return False
    if field == "probabilities":
        return bool((values >= 0).all() and (np.abs(values.sum(axis=-1) - 1) < ROUNDING).all())
    if field == "inverse_scale":
        try:
            return bool(np.isfinite(np.linalg.cholesky(values)).all())
        except np.linalg.LinAlgError:
            return False
    return field == "mean" or bool((values > (variable.axes[-1].size - 1 if field == "dof" else 0)).all())
