"""Which latent Gaussians share one belief, and the order in which its solver eliminates them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations, product
from typing import NamedTuple

from gaussnode.errors import quoted, refusal
from gaussnode.models.graph.model import GaussianFactor, Graph, Reading, Term, Variable, axes_of
from gaussnode.models.graph.named import Axes, Axis, Named, among, size_of, union, without


class Source(NamedTuple):
    """Standard normal draws, which are independent `along` some plates. A variable adds them, times its loadings."""

    along: Axes
    draws: Axis
    loadings: dict[Variable, Named]


@dataclass(eq=False)
class Level:
    """Variables that are eliminated together. Given the later levels, they are independent `along` some plates."""

    variables: list[Variable]
    along: Axes

    @cached_property
    def entries(self) -> Axis:
        """All that one such group has."""
        return Axis("entry", sum(size_of(without(each.axes, self.along)) for each in self.variables))

    @cached_property
    def draws(self) -> Axis:
        return Axis("draw", self.entries.size)


@dataclass(eq=False)
class Block:
    variables: list[Variable]
    factors: list[GaussianFactor]
    levels: list[Level] = field(default_factory=list)
    """Fixed variables make the last. A block that is all fixed has none."""
    along: dict[tuple[Variable, Variable], Axes] = field(default_factory=dict)
    """For each pair, earlier level first: the plates along which only the diagonal of their covariance is held."""
    is_exact: bool = True
    """False if terms add up entries that the belief keeps independent, so that one step does not find the best mean."""

    @cached_property
    def is_conjugate(self) -> bool:
        logs = (factor.log_precision for factor in self.factors if factor.log_precision)
        return not any(variable in self.variables for each in logs for variable in each.latents)

    @cached_property
    def free(self) -> list[Variable]:
        return [each for each in self.variables if each.free]


def blocks_of(graph: Graph, is_joint: bool, fixed_sources: Sequence[Source]) -> list[Block]:
    blocks = []
    for variables in _groups(graph, is_joint, fixed_sources):
        factors = [each for each in graph.gaussian_factors() if not set(variables).isdisjoint(each.latents)]
        block = Block(variables, factors)
        sources = [each for each in fixed_sources if not set(variables).isdisjoint(each.loadings)]
        _lay_out(block, _aligned(block), is_joint, sources)
        blocks.append(block)
    return blocks


def _groups(graph: Graph, is_joint: bool, fixed_sources: Sequence[Source]) -> list[list[Variable]]:
    group = {each: [each] for each in graph.variables if each.family == "gaussian" and each.latent}
    apart = {each for each in group if each.chain}
    # The cost of a product, or of a mean beside its log-precision, needs them independent.
    rivals: list[tuple[Variable, Variable]] = []
    for factor in graph.gaussian_factors():
        rivals += product(factor.residual.latents, factor.log_precision.latents if factor.log_precision else ())
        # Joined to its parents, each row would hold a covariance with all of theirs, and still not be exact.
        apart.update([factor.variable] if factor.variable.has_nulls and factor.paired and _is_learned(factor) else [])
        for term in (term for each in factor.sums for term in each.terms):
            latents = [each for each in term.readings if each.variable.latent]
            # The nulls of an observed node are too few to be worth parting what it multiplies.
            unseen = {each.variable for each in latents if each.variable.data is None}
            apart.update(
                each.variable for each in latents if unseen - {each.variable} or among(each.axes, factor.choice)
            )
            rivals += combinations([each.variable for each in latents], 2)

    def join(first: Variable, second: Variable) -> bool:
        if group[first] is not group[second]:
            both = group[first] + group[second]
            if any(a in both and b in both for a, b in rivals):
                return False
            group.update(dict.fromkeys(both, both))
        return True

    for first, second in (pair for source in fixed_sources for pair in combinations(source.loadings, 2)):
        if not join(first, second):
            reason = f"It ties {quoted(first.name)} to {quoted(second.name)}, and this graph needs them independent."
            raise refusal("invalid_request", f'{reason} Fit it with "coupling": "factorised".', "/fixed")
    for each in (each for factor in graph.gaussian_factors() for each in factor.sums if is_joint):
        for first, second in combinations([variable for variable in each.latents if variable not in apart], 2):
            if first.free or second.free:
                join(first, second)
    distinct = {id(members): members for members in group.values()}
    return [[each for each in graph.variables if each in members] for members in distinct.values()]


def _is_learned(factor: GaussianFactor) -> bool:
    return factor.precision is not None and factor.precision.variable.latent


def _aligned(block: Block) -> dict[tuple[Variable, Variable], Axes]:
    """For each pair, the plates along which an entry of one meets only the same entry of the other."""
    aligned = {(a, b): among(a.plates, b.plates) for a, b in product(block.variables, repeat=2)}
    for factor, each in ((own, terms) for own in block.factors for terms in own.sums):
        readings = [(term, one) for term in each.terms for one in term.readings if one.variable in block.variables]
        for (term, first), (_, second) in product(readings, repeat=2):
            pair, paired = (first.variable, second.variable), factor.paired if each is factor.residual else None
            aligned[pair] = tuple(axis for axis in aligned[pair] if _meet(factor, term, first, second, axis, paired))
    return aligned


def _meet(factor: GaussianFactor, term: Term, first: Reading, second: Reading, axis: Axis, paired: Axis | None) -> bool:
    index = first.at(axis)
    if paired in axes_of(index) or among(axes_of(index), term.summed):
        return False
    is_own_step = factor.variable is first.variable and first.variable.chain and first.variable.chain.along is axis
    return bool(is_own_step) or index == second.at(axis)


def _lay_out(
    block: Block, aligned: dict[tuple[Variable, Variable], Axes], is_joint: bool, sources: list[Source]
) -> None:
    first, fixed = block.variables[0], [each for each in block.variables if each.fixed]
    if not block.free:
        for a, b in product(block.variables, repeat=2):
            both = [each.along for each in sources if a in each.loadings and b in each.loadings]
            block.along[a, b] = union(aligned[a, b], _common([among(a.plates, b.plates), *both]))
        return
    if first.chain and first.chain.along not in aligned[first, first]:
        reason = f"A node adds up different steps of this chain along {quoted(first.chain.along.name)}"
        remedy = "Read one step in each mean, and carry what you need of earlier ones in the chain's own state."
        raise refusal("invalid_request", f"{reason}. {remedy}", f"/nodes/{first.name}")
    if not is_joint:
        block.levels, block.is_exact = [Level([first], first.plates)], aligned[first, first] == first.plates
    else:
        shared = _common([*aligned.values(), *(each.along for each in sources)])
        head = min(_heads(block.free, aligned, shared), key=lambda each: _work(each, block.variables, shared))
        rest = [each for each in block.free if each not in head.variables]
        block.levels = [head, *(Level(variables, shared) for variables in (rest, fixed) if variables)]
    for index, level in enumerate(block.levels):
        for later in block.levels[index:]:
            block.along |= dict.fromkeys(product(level.variables, later.variables), later.along)


def _common(groups: Sequence[Axes]) -> Axes:
    return tuple(axis for axis in groups[0] if all(axis in each for each in groups))


def _heads(variables: list[Variable], aligned: dict[tuple[Variable, Variable], Axes], shared: Axes) -> Iterable[Level]:
    """Each set of plates that could be eliminated group by group, with the variables that would go with it."""
    tried: set[tuple[Variable, frozenset[Axis]]] = set()
    for first in variables:
        own = without(aligned[first, first], shared)
        for along in (shared + extra for count in range(len(own) + 1) for extra in combinations(own, count)):
            if (first, frozenset(along)) in tried:
                continue
            members = [first]
            for each in variables:
                if each is not first and all(not without(along, aligned[each, other]) for other in [each, *members]):
                    members.append(each)
            tried.update((each, frozenset(along)) for each in members)
            yield Level(members, along)


def _work(head: Level, variables: list[Variable], shared: Axes) -> int:
    size, rest = (
        head.entries.size,
        Level([each for each in variables if each not in head.variables], shared).entries.size,
    )
    return size_of(head.along) * size * (size + rest) ** 2 + size_of(shared) * rest**3
