"""Reading one term: which axis or index each axis of its nodes is bound to."""

from gaussnode.errors import quoted
from gaussnode.models.graph.model import Index, Reading, Term, Variable
from gaussnode.models.graph.named import Axes, Axis, among, without
from gaussnode.operations.graph.nodes import GraphTerm
from gaussnode.operations.graph.variables import Path, Variables, fault, named


class Choice:
    """The one latent selector that the terms of a factor may share, and the axis of its values."""

    def __init__(self) -> None:
        self.axis = Axis("choice", 0)
        self.selector: Reading | None = None


class TermReader:
    def __init__(self, variables: Variables, owner: Variable, choice: Choice, term: GraphTerm, path: Path) -> None:
        self.variables, self.owner, self.choice, self.term, self.path = variables, owner, choice, term, path
        plates = (
            named(variables.axes, name, "plate", (*path, "sum_over", at)) for at, name in enumerate(term.sum_over)
        )
        # Each term sums over a copy of the plate, which no other term has.
        self.summed = {plate: Axis(plate.name, plate.size) for plate in plates}
        self.pickers: dict[Axis, str] = {}
        self.used: set[Axis] = set()
        for at, name in enumerate(term.select):
            self._add_picker(name, (*path, "select", at))

    def read(self) -> Term:
        for at, name in enumerate(self.term.nodes):
            if self._found(name)[0].family == "categorical":
                raise fault((*self.path, "nodes", at), f"{quoted(name)} is a categorical. Put it in `select`.")
        readings, summed = tuple(map(self._reading, self.term.nodes)), tuple(self.summed.values())
        idle = [("select", axis) for axis in self.pickers if axis not in self.used]
        idle += [("sum_over", axis) for axis in self.summed if axis not in self.used or axis in self.pickers]
        for field, axis in idle:
            reason = f"No node of this term is left with the plate {quoted(axis.name)}. Drop it from `{field}`."
            raise fault((*self.path, field), reason)
        for variable, binding in (*readings, *filter(None, [self.choice.selector])):
            plates = Reading(variable, binding[:-2] if variable.family == "wishart" else binding).axes
            for axis in without(plates, (*self.owner.axes, *summed, self.choice.axis)):
                reason = f"The plate {quoted(axis.name)} of {quoted(variable.name)} is left over: this node lacks it."
                remedy = "Put it in `sum_over`, `select` along it, or add it to `plates`."
                raise fault(self.path, f"{reason} {remedy}", "shape_mismatch")
        return Term(self.term.constant, readings, summed)

    def _found(self, name: str) -> tuple[Variable, Axis | None]:
        """The variable behind a name, and what the term calls its `over`."""
        delay = self.variables.delays.get(name)
        variable = self.variables.by_name[delay.of if delay else name]
        return variable, self.variables.axes[delay.over] if delay and delay.over else variable.over

    def _add_picker(self, name: str, path: Path) -> None:
        variable, over = self._found(name)
        if variable.family != "categorical" or over is None:
            raise fault(path, f"{quoted(name)} is no categorical. Put it in `nodes`.")
        if over in self.pickers:
            reason = f"This and {quoted(self.pickers[over])} both pick along {quoted(over.name)}."
            raise fault(path, f"{reason} Give each a term, or a plate, of its own.")
        self.pickers[over] = name

    def _reading(self, name: str, within: Axes = ()) -> Reading:
        """`within` are the axes whose selectors are being read: a selector's own plates may be picked along too."""
        variable, over = self._found(name)
        bound = dict(variable.whole.binding) | {plate: self._index(plate, within) for plate in variable.plates}
        if variable.over and over and variable.family != "categorical":
            bound[variable.over] = self._index(over, within)
        if name in self.variables.delays and (chain := variable.chain):
            kept = variable.plates if variable.family == "categorical" else (chain.along,)
            for plate in (each for each in kept if bound[each] is not each):
                raise fault(
                    self.path, f"A delay is read as it lies. Do not select or sum over {quoted(plate.name)} here."
                )
            bound[chain.along] = Reading(chain.previous, ((chain.along, chain.along),))
        return Reading(variable, tuple(bound.items()))

    def _index(self, axis: Axis, within: Axes) -> Index:
        self.used.add(axis)
        if axis not in self.pickers:
            return self.summed.get(axis, axis)
        if axis in within:
            raise fault((*self.path, "select"), "These pick along each other's plates. Give one a plate of its own.")
        variable, (*plates, (over, _)) = self._reading(self.pickers[axis], (*within, axis))
        if not variable.latent:
            return Reading(variable, tuple(plates))
        selector = Reading(variable, (*plates, (over, self.choice.axis)))
        if self.choice.selector not in (None, selector) or among(selector.axes, tuple(self.summed.values())):
            reason = "A node may read one draw of one latent selector for each of its entries."
            raise fault((*self.path, "select"), f"{reason} Join them into one categorical, or put a Gaussian between.")
        self.choice.selector, self.choice.axis.size = selector, over.size
        return self.choice.axis
