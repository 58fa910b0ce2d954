"""From the terms of a request's nodes to factors. What has no update is refused with its rewrite."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from gaussnode.engines.protocol import Array
from gaussnode.errors import quoted
from gaussnode.models.graph.model import CategoricalFactor, GaussianFactor, Index, Reading, Sum, Term, Variable
from gaussnode.operations.graph import nodes as sent
from gaussnode.operations.graph.data import require_positive, require_probabilities
from gaussnode.operations.graph.terms import Choice, TermReader
from gaussnode.operations.graph.variables import Path, Variables, fault

# Past this many, the products that make a term's variance are too many.
MOST_LATENT_FACTORS = 4


def factors_of(variables: Variables) -> Iterator[GaussianFactor | CategoricalFactor]:
    """It also decides which nulls are latent: a parent's are known by the time that its children read it."""
    for name, variable in variables.by_name.items():
        node = variables.nodes[name]
        if not (isinstance(node, sent.GaussianNode) or (isinstance(node, sent.CategoricalNode) and node.probabilities)):
            continue
        masks = _masks_for_nulls(variables, variable, node)
        parts: list[tuple[Any, Path, list[Reading]]] = [(node, (name,), masks)]
        if chain := variable.chain:
            # Made on demand, so that nothing is as long as a plate before the size of the graph is checked.
            starts, others = (
                Variable(name, "input", (chain.along,), make=make).whole for make in (chain.is_start, chain.is_later)
            )
            parts = [(node, (name,), [others]), (node.first, (name, "first"), [starts])]
        for inputs, path, own_masks in parts:
            reader = _Reader(variables, variable)
            if isinstance(inputs, sent.GaussianInputs):
                yield reader.gaussian(inputs, path, own_masks)
            else:
                yield reader.categorical(inputs.probabilities, (*path, "probabilities"), own_masks)


def _masks_for_nulls(variables: Variables, variable: Variable, node: sent.AnyNode) -> list[Reading]:
    """A null is integrated out where that is exact, and is otherwise latent."""
    if variable.data is None or not variable.has_nulls:
        return []
    if variables.has_children(variable.name):
        variable.latent = True
        return []
    nulls: Array = np.isnan(variable.data)
    axes, precision = variable.axes[: nulls.ndim], getattr(node, "precision", None)
    if variable.over and precision and any(variables.nodes[each].type == "wishart" for each in precision.nodes):
        whole = np.asarray(nulls.all(axis=-1))
        variable.latent, nulls, axes = bool((nulls.any(axis=-1) & ~whole).any()), whole, variable.plates
    return [Variable(variable.name, "input", axes, data=np.asarray(1.0 * ~nulls)).whole] if nulls.any() else []


class _Reader:
    """Reads the terms of one factor, which share its latent selector."""

    def __init__(self, variables: Variables, owner: Variable) -> None:
        self.variables, self.owner, self.choice = variables, owner, Choice()

    def gaussian(self, inputs: sent.GaussianInputs, path: Path, masks: list[Reading]) -> GaussianFactor:
        means = [self._added(term, (*path, "mean", index)) for index, term in enumerate(inputs.mean)]
        residual = Sum([Term(1.0, (self.owner.whole,)), *(each._replace(constant=-each.constant) for each in means)])
        factor = GaussianFactor(self.owner, masks, residual=residual)
        if inputs.precision:
            self._precision(factor, inputs.precision, (*path, "precision"))
        else:
            terms = enumerate(inputs.log_precision or [sent.GraphTerm(constant=0)])
            factor.log_precision = Sum(
                [self._log_precision(term, (*path, "log_precision", at), residual) for at, term in terms]
            )
        factor.selector = self.choice.selector
        return factor

    def categorical(self, term: sent.GraphTerm, path: Path, masks: list[Reading]) -> CategoricalFactor:
        readings, owner, over = self._term(term, path).readings, self.owner, self.owner.axes[-1]
        families = [each.variable.family for each in readings]
        if term.sum_over or term.constant != 1 or families not in (["dirichlet"], ["input"]):
            raise fault(path, "This is one Dirichlet or one input, with no constant or `sum_over`. Mix by `select`.")
        (variable, binding), own = readings[0], [axis for axis, to in readings[0].binding if to is over]
        if own != [over] or variable.over not in (None, over):
            reason = (
                f"{quoted(variable.name)} must lie over {quoted(over.name)}, as this node does. Give both one `over`."
            )
            raise fault(path, reason, "shape_mismatch")
        if variable.data is not None:
            require_probabilities(variable, variable.data, variable.axes.index(over))
        value: Index = over if owner.latent else Reading(owner, owner.whole.binding[:-1])
        probabilities = Reading(variable, tuple((axis, value if axis is over else to) for axis, to in binding))
        return CategoricalFactor(owner, masks, self.choice.selector, probabilities=probabilities)

    def _added(self, term: sent.GraphTerm, path: Path) -> Term:
        read = self._term(term, path)
        for at, (variable, _) in enumerate(read.readings):
            if variable.family not in ("input", "gaussian"):
                reason = f"{quoted(variable.name)} is a {variable.family}, and has no update here."
                raise fault((*path, "nodes", at), f"{reason} Use a Gaussian, or an input.")
        latents = Counter(each.variable for each in read.readings if each.variable.latent)
        for variable in (each for each, count in latents.items() if count > 1):
            reason = f"{quoted(variable.name)} is multiplied by itself, and the cost needs independent factors."
            raise fault((*path, "nodes"), f"{reason} Use a second Gaussian whose mean is this one.")
        if len(latents) > MOST_LATENT_FACTORS:
            reason = f"A term may multiply {MOST_LATENT_FACTORS} latent nodes. Put a Gaussian between them."
            raise fault((*path, "nodes"), reason)
        return read

    def _log_precision(self, term: sent.GraphTerm, path: Path, residual: Sum) -> Term:
        read = self._added(term, path)
        latents = [each.variable for each in read.readings if each.variable.latent]
        remedy = "Put a Gaussian between: one whose mean is this term, and which the log-precision reads."
        if len(latents) > 1 or any(each.chain for each in latents):
            raise fault(path, f"With a product of latent nodes or a chain here, ⟨exp⟩ can be infinite. {remedy}")
        if latents and latents[0] in residual.latents:
            reason = f"{quoted(latents[0].name)} is in the mean too, and the cost needs the two independent."
            raise fault(path, f"{reason} {remedy}")
        return read

    def _precision(self, factor: GaussianFactor, term: sent.GraphTerm, path: Path) -> None:
        if term.sum_over or not term.constant >= 1e-100:
            raise fault(path, "A precision has a constant above 0, and no `sum_over`. Or use `log_precision`.")
        factor.constant, over = term.constant, self.owner.over
        for at, reading in enumerate(self._term(term, path).readings):
            variable, place = reading.variable, (*path, "nodes", at)
            if variable.family == "input" and variable.data is not None:
                require_positive(variable, variable.data)
                factor.known.append(reading)
            elif variable.family not in ("gamma", "wishart"):
                reason = f"{quoted(variable.name)} is a {variable.family}, and has no update here."
                raise fault(place, f"{reason} Use a Gamma, or put a Gaussian in `log_precision`.")
            elif factor.precision:
                raise fault(place, "A precision has at most one Gamma or Wishart. For several, use `log_precision`.")
            else:
                factor.precision = reading
        if factor.precision and factor.precision.variable.family == "wishart":
            wishart, binding = factor.precision
            others = [Reading(wishart, binding[:-2]), *factor.known]
            if over is None or binding[-2] != (over, over) or any(over in each.axes for each in others):
                reason = "A Wishart must have this node's `over`, and nothing else in the term may lie along that axis."
                raise fault(path, f"{reason} Give both one `over`, or use a Gamma for each coordinate.")

    def _term(self, term: sent.GraphTerm, path: Path) -> Term:
        return TermReader(self.variables, self.owner, self.choice, term, path).read()
