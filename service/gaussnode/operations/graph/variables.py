"""From a request's nodes and data to variables, parents first. What cannot be fitted is refused with its rewrite."""

from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter
from itertools import product
from typing import TypeVar

import numpy as np

from gaussnode.errors import Code, Refusal, json_pointer, quoted, refusal
from gaussnode.models.graph.model import Chain, Variable
from gaussnode.models.graph.named import Axis
from gaussnode.operations.graph import nodes as sent
from gaussnode.operations.graph.data import checked_data
from gaussnode.wire.fields import Tensor

T = TypeVar("T")
Path = tuple[str | int, ...]


def fault(path: Path, reason: str, code: Code = "invalid_request") -> Refusal:
    return refusal(code, reason, json_pointer(("nodes", *path)))


def named(known: Mapping[str, T], name: str, noun: str, path: Path) -> T:
    if name not in known:
        near = get_close_matches(name, known, n=1)
        advice = f"Did you mean {quoted(near[0])}?" if near else f"Add it to `{noun}s`."
        raise fault(path, f"There is no {noun} named {quoted(name)}. {advice}")
    return known[name]


def terms_in(node: object, path: Path) -> Iterator[tuple[Path, sent.GraphTerm]]:
    for field in ("mean", "log_precision"):
        yield from (((*path, field, index), term) for index, term in enumerate(getattr(node, field, None) or ()))
    yield from (
        ((*path, field), term) for field in ("precision", "probabilities") if (term := getattr(node, field, None))
    )
    if first := getattr(node, "first", None):
        yield from terms_in(first, (*path, "first"))


class Variables:
    def __init__(
        self, plates: Mapping[str, int], nodes: Mapping[str, sent.AnyNode], data: Mapping[str, Tensor]
    ) -> None:
        self.nodes, self.axes = nodes, {name: Axis(name, size) for name, size in plates.items()}
        self.delays = {name: node for name, node in nodes.items() if isinstance(node, sent.DelayNode)}
        for name in data:
            if isinstance(named(nodes, name, "node", ()), sent.DelayNode):
                raise fault((name,), "A delay has no data of its own. Give it to the node that it delays.")
        self.parents = {name: self._parents(name, node) for name, node in nodes.items()}
        self.by_name = {name: self._variable(name, data.get(name)) for name in self._parents_first()}
        for name, delay in self.delays.items():
            self._make_chain(name, delay)
        self._require_use(data)

    def has_children(self, name: str) -> bool:
        return any(name in parents for parents in self.parents.values())

    def _parents(self, name: str, node: sent.AnyNode) -> list[str]:
        if isinstance(node, sent.DelayNode):
            if named(self.nodes, node.of, "node", (name, "of")).type not in ("gaussian", "categorical"):
                reason = "Only a Gaussian or a categorical has a delay. For more lags, widen its `over`."
                raise fault((name, "of"), reason)
            return [node.of]
        found = []
        for (path, term), field in product(terms_in(node, (name,)), ("nodes", "select")):
            for index, parent in enumerate(getattr(term, field)):
                named(self.nodes, parent, "node", (*path, field, index))
                delay = self.delays.get(parent)
                if delay and (delay.of != name or path[1] not in ("mean", "probabilities")):
                    reason = f"Only {quoted(delay.of)} may read its delay, in `mean` or `probabilities`."
                    raise fault((*path, field, index), f"{reason} Read that node itself, or shifted data as an input.")
                found.append(parent)
        return found

    def _parents_first(self) -> list[str]:
        # Sorted, so that the order of a JSON object's keys changes nothing.
        direct = {
            name: sorted(set(self.parents[name]) - self.delays.keys())
            for name in sorted(self.nodes.keys() - self.delays.keys())
        }
        try:
            return list(TopologicalSorter(direct).static_order())
        except CycleError as error:
            cycle = error.args[1]
            reason = f"These nodes form a cycle, which has no joint density: {' → '.join(map(quoted, cycle))}."
            raise fault((cycle[0],), f"{reason} Cut it, or let a node read its own `delay`.") from None

    def _variable(self, name: str, data: Tensor | None) -> Variable:
        node = self.nodes[name]
        assert not isinstance(node, sent.DelayNode)
        plates = tuple(named(self.axes, each, "plate", (name, "plates", at)) for at, each in enumerate(node.plates))
        over = named(self.axes, own, "plate", (name, "over")) if (own := getattr(node, "over", None)) else None
        if len({*plates, over}) <= len(plates):
            raise fault((name, "plates"), "A plate is here twice, or is `over` too. Add another of the same size.")
        prior = tuple(
            getattr(node, field) for field in ("concentration", "rate", "dof", "inverse_scale") if hasattr(node, field)
        )
        if over and node.type == "wishart" and not prior[0] > over.size - 1:
            raise fault((name, "dof"), f"A Wishart needs `dof` above D − 1 = {over.size - 1}.", "out_of_range")
        variable = Variable(name, node.type, plates, over, latent=data is None, prior=prior)
        is_index = isinstance(node, sent.CategoricalNode) and node.probabilities is None
        if data is None and (is_index or node.type == "input"):
            raise fault((name,), f"This has no data. Send it in `data`{', or give it `probabilities`' * is_index}.")
        if data is not None:
            variable.data, variable.has_nulls = checked_data(variable, data, is_index), data.has_missing
        return variable

    def _make_chain(self, name: str, delay: sent.DelayNode) -> None:
        variable, along = self.by_name[delay.of], named(self.axes, delay.along, "plate", (name, "along"))
        if name not in self.parents[delay.of]:
            raise fault((name,), f"Nothing reads this. Put it in a term of {quoted(delay.of)}, or drop it.")
        if along not in variable.plates:
            raise fault((name, "along"), f"This is not a plate of {quoted(delay.of)}. Add it to that node's `plates`.")
        if delay.over is not None:
            over = named(self.axes, delay.over, "plate", (name, "over"))
            if variable.over is None or over.size != variable.over.size or over in variable.plates:
                reason = (
                    f"This renames the `over` of {quoted(delay.of)}. Give it one, and name a new plate of that size."
                )
                raise fault((name, "over"), reason, "shape_mismatch")
        steps = np.zeros(1) if delay.starts is None else delay.starts.values[0]
        if 0 not in steps or (steps != steps.round()).any() or steps.min() < 0 or steps.max() >= along.size:
            raise fault((name, "starts"), f"Send steps from 0 to {along.size - 1}, 0 among them.", "out_of_range")
        starts = frozenset(steps.astype(int).tolist())
        if variable.chain and variable.chain[:2] != (along, starts):
            raise fault((name,), "A chain has one `along` and one `starts`. Give all its delays the same.")
        previous = Variable(name, "categorical", (along,), along, make=lambda: np.arange(-1, along.size - 1).clip(0))
        variable.chain = variable.chain or Chain(along, starts, previous)

    def _require_use(self, observed: Collection[str]) -> None:
        above = [name for name in observed if self.nodes[name].type != "input"]
        for name in above:
            above += [each for each in dict.fromkeys(self.parents[name]) if each not in above]
        for name in (each for each in self.nodes if each not in above):
            reason = "No observed node depends on this, so nothing could be learned. Drop it, or add a child with data"
            raise fault((name,), f"{reason}: to predict a node, send nulls as its data.")
        for name, variable in self.by_name.items():
            if bool(variable.chain) != bool(getattr(self.nodes[name], "first", None)):
                needs = "A chain needs `first`, its inputs at each start. Add it."
                has_none = "Only a chain has `first`. Read a `delay`, or drop this."
                raise fault((name, "first"), needs if variable.chain else has_none)
