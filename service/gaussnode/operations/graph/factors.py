"""From the terms of a request's nodes to factors. What has no update is refused with its rewrite."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from gaussnode.errors import quoted
from gaussnode.models.graph.model import CategoricalFactor, GaussianFactor, Index, Reading, Sum, Term, Variable
from gaussnode.models.graph.named import Axes, Axis, without
from gaussnode.operations.graph import nodes as sent
from gaussnode.operations.graph.data import require_positive, require_probabilities
from gaussnode.operations.graph.variables import Path, Variables, fault, named

# Past this many, the products that make a term's variance are too many.
MOST_LATENT_FACTORS = 4


def factors_of(variables: Variables) -> Iterator[GaussianFactor | CategoricalFactor]:
    """It also decides which nulls are latent: a parent's are known by the time that its children read it."""
    for name, variable in variables.by_name.items():
        node = variables.nodes[name]
        if not (isinstance(node, sent.GaussianNode) or (isinstance(node, sent.CategoricalNode) and node.probabilities)):
            continue
        masks = _masks_for_nulls(variables, variable, node)
        parts: list[tuple[object, Path, list[Reading]]] = [(node, (name,), masks)]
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
                yield reader.categorical(getattr(inputs, "probabilities"), (*path, "probabilities"), own_masks)  # noqa: B009


def _masks_for_nulls(variables: Variables, variable: Variable, node: sent.AnyNode) -> list[Reading]:
    """A null is integrated out where that is exact, and is otherwise latent."""
    if variable.data is None or not (nulls := np.isnan(variable.data)).any():
        return []
    if variables.has_children(variable.name):
        variable.latent = True
        return []
    axes, precision = variable.axes[: nulls.ndim], getattr(node, "precision", None)
    if variable.over and precision and any(variables.nodes[each].type == "wishart" for each in precision.nodes):
        whole = nulls.all(axis=-1)
        variable.latent, nulls, axes = bool((nulls.any(axis=-1) & ~whole).any()), whole, variable.plates
    return [Variable(variable.name, "input", axes, data=np.asarray(1.0 * ~nulls)).whole] if nulls.any() else []


class _Reader:
    """Reads the terms of one factor, which share its latent selector."""

    def __init__(self, variables: Variables, owner: Variable) -> None:
        self.variables, self.owner, self.choice = variables, owner, Axis("choice", 0)
        self.selector: Reading | None = None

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
        factor.selector = self.selector
        return factor

    def categorical(self, term: sent.GraphTerm, path: Path, masks: list[Reading]) -> CategoricalFactor:
        readings, owner, over = self._term(term, path).readings, self.owner, self.owner.axes[-1]
        if (
            term.sum_over
            or term.constant != 1
            or [each.variable.family for each in readings] not in (["dirichlet"], ["input"])
        ):
            raise fault(
                path,
                "`probabilities` is one Dirichlet or one input, with no constant or `sum_over`. Use `select` to mix.",
            )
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
        return CategoricalFactor(owner, masks, self.selector, probabilities=probabilities)

    def _added(self, term: sent.GraphTerm, path: Path) -> Term:
        read = self._term(term, path)
        for at, (variable, _) in enumerate(read.readings):
            if variable.family not in ("input", "gaussian"):
                remedy = "Put it in `select`." if variable.family == "categorical" else "Use a Gaussian, or an input."
                raise fault(
                    (*path, "nodes", at),
                    f"{quoted(variable.name)} is a {variable.family}, and has no update here. {remedy}",
                )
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
            raise fault(
                path, f"{quoted(latents[0].name)} is in the mean too, and the cost needs the two independent. {remedy}"
            )
        return read

    def _precision(self, factor: GaussianFactor, term: sent.GraphTerm, path: Path) -> None:
        if term.sum_over or not term.constant >= 1e-100:
            raise fault(
                path, "A precision has a constant above 0, and no `sum_over`. To add terms, use `log_precision`."
            )
        factor.constant, over = term.constant, self.owner.over
        for at, reading in enumerate(self._term(term, path).readings):
            variable, place = reading.variable, (*path, "nodes", at)
            if variable.family == "input" and variable.data is not None:
                require_positive(variable, variable.data)
                factor.known.append(reading)
            elif variable.family not in ("gamma", "wishart"):
                raise fault(
                    place,
                    f"{quoted(variable.name)} is a {variable.family}. Use a Gamma, or put a Gaussian in `log_precision`.",
                )
            elif factor.precision:
                raise fault(
                    place, "A precision has at most one Gamma or Wishart. To combine several, use `log_precision`."
                )
            else:
                factor.precision = reading
        if factor.precision and factor.precision.variable.family == "wishart":
            wishart, binding = factor.precision
            others = [Reading(wishart, binding[:-2]), *factor.known]
            if over is None or binding[-2] != (over, over) or any(over in each.axes for each in others):
                reason = "A Wishart must have this node's `over`, and nothing else in the term may lie along that axis."
                raise fault(path, f"{reason} Give both one `over`, or use a Gamma for each coordinate.")

    def _term(self, term: sent.GraphTerm, path: Path) -> Term:
        axes, used = self.variables.axes, set[Axis]()
        summed = {
            named(axes, name, "plate", (*path, "sum_over", at)): Axis(name, axes[name].size)
            for at, name in enumerate(term.sum_over)
        }
        pickers = self._pickers(term, path)

        def index(axis: Axis, within: Axes = ()) -> Index:
            used.add(axis)
            if axis not in pickers or axis in within:
                return summed.get(axis, axis)
            selector = read(pickers[axis], (*within, axis))
            if not selector.variable.latent:
                return Reading(selector.variable, selector.binding[:-1])
            self._choose(selector, tuple(summed.values()), (*path, "select"))
            return self.choice

        def read(name: str, within: Axes = ()) -> Reading:
            variable, shown = self._shown(name)
            bound = [
                (own, index(axis, within) if axis else own) for own, axis in zip(variable.axes, shown, strict=True)
            ]
            if name in self.variables.delays and (chain := variable.chain):
                if dict(bound)[chain.along] is not chain.along:
                    raise fault(
                        path,
                        f"A delay is read step by step. Do not select or sum over {quoted(chain.along.name)} here.",
                    )
                bound = [
                    (own, Reading(chain.previous, ((own, own),)) if own is chain.along else to) for own, to in bound
                ]
            return Reading(variable, tuple(bound))

        readings = tuple(map(read, term.nodes))
        for field, listed in (("select", pickers), ("sum_over", summed)):
            for axis in (each for each in listed if each not in used or (field == "sum_over" and each in pickers)):
                raise fault(
                    (*path, field),
                    f"No node of this term is left with the plate {quoted(axis.name)}. Drop it from `{field}`.",
                )
        allowed = (*self.owner.axes, *summed.values(), self.choice)
        for each in (*readings, *filter(None, [self.selector])):
            wishart = each.variable.axes[-1:] * (each.variable.family == "wishart")
            for axis in without(each.axes, allowed + wishart):
                reason = f"The plate {quoted(axis.name)} of {quoted(each.variable.name)} is left over, and {quoted(self.owner.name)} lacks it."
                raise fault(
                    path, f"{reason} Put it in `sum_over`, `select` along it, or add it to `plates`.", "shape_mismatch"
                )
        return Term(term.constant, readings, tuple(summed.values()))

    def _shown(self, name: str) -> tuple[Variable, list[Axis | None]]:
        """The variable, and the name that a term knows each of its axes by. The last of some is not the term's."""
        delay = self.variables.delays.get(name)
        variable = self.variables.by_name[delay.of if delay else name]
        shown: list[Axis | None] = list(variable.axes)
        if variable.family in ("wishart", "categorical"):
            shown[-1] = None
        elif delay and delay.over:
            shown[-1] = self.variables.axes[delay.over]
        return variable, shown

    def _pickers(self, term: sent.GraphTerm, path: Path) -> dict[Axis, str]:
        """The selector that picks along each axis."""
        pickers: dict[Axis, str] = {}
        for at, name in enumerate(term.select):
            variable, delay = self._shown(name)[0], self.variables.delays.get(name)
            if variable.family != "categorical":
                raise fault((*path, "select", at), f"{quoted(name)} is no categorical. Put it in `nodes`.")
            over = self.variables.axes[delay.over] if delay and delay.over else variable.axes[-1]
            if over in pickers:
                reason = f"This and {quoted(pickers[over])} both pick along {quoted(over.name)}. Give each a term, or a plate, of its own."
                raise fault((*path, "select", at), reason)
            pickers[over] = name
        return pickers

    def _choose(self, selector: Reading, summed: Axes, path: Path) -> None:
        over = selector.variable.axes[-1]
        reading = Reading(selector.variable, (*selector.binding[:-1], (over, self.choice)))
        if self.selector not in (None, reading) or without(summed, without(summed, reading.axes)):
            reason = "A node may read one draw of one latent selector for each of its entries."
            raise fault(path, f"{reason} Join them into one categorical, or put a Gaussian between.")
        self.selector, self.choice.size = reading, over.size
