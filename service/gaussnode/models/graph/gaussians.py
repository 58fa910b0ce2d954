"""The belief about a block of Gaussians, and its solver: Cholesky elimination, a level at a time.

With one level the solver is dense, or diagonal. With two it is an arrowhead: the groups of the first level are
eliminated one by one, and leave a small dense Schur complement. Groups with the same precision share one factor.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import add, mul, neg, sub
from typing import NamedTuple, Protocol

from gaussnode.beliefs.scalar import LOG_2PI
from gaussnode.engines.protocol import Array, Engine
from gaussnode.models.graph.algebra import Algebra
from gaussnode.models.graph.blocks import Block, Level, Source
from gaussnode.models.graph.model import Variable
from gaussnode.models.graph.named import Axes, Axis, Named, among, size_of, twins, union, without
from gaussnode.models.graph.products import Pair
from gaussnode.models.graph.tape import call

Vectors = dict[Variable, Named]
# The gradients of the cost by the covariances. The precision is this plus its transpose.
HalfPrecision = Mapping[Pair, Named]


class Spread(NamedTuple):
    """All of a Gaussian belief but its mean. With no sources and no covariances, it is a point."""

    sources: Sequence[Source]
    entropy: Array | float
    half_precision: HalfPrecision | None
    covariances: dict[Pair, Named]
    """Those that have been asked for."""

    def covariance(self, algebra: Algebra, pair: Pair, along: Axes) -> Named:
        if pair not in self.covariances:
            self.covariances[pair] = covariance_of(algebra, () if pair.lagged else self.sources, *pair[:2], along)
        return self.covariances[pair]


def covariance_of(algebra: Algebra, sources: Sequence[Source], a: Variable, b: Variable, along: Axes) -> Named:
    """Only its diagonal `along` these plates."""
    parts, keep = [], union(a.axes, twins(without(b.axes, along)).values())
    for source in (each for each in sources if a in each.loadings and b in each.loadings):
        other = source.loadings[b].renamed(twins(without(b.axes, along + source.along)))
        same = [identity(algebra, axis) for axis in without(source.along, along)]
        parts.append(algebra.contract([source.loadings[a], other, *same], keep))
    return algebra.total(parts)


def identity(algebra: Algebra, axis: Axis) -> Named:
    return Named(algebra.xp.eye(axis.size), (axis, axis.twin))


class Solver(Protocol):
    spread: Spread

    def step(self, gradients: Vectors) -> Vectors:
        """Minus the covariance times the gradient, for each free variable."""


def packed(algebra: Algebra, grid: Sequence[Sequence[tuple[Named, Axes, Axes]]], rows: Axis, columns: Axis) -> Named:
    """One matrix from a grid of parts, each with the axes that make its rows and its columns."""
    along = union(*[without(part.axes, a + b) for row in grid for part, a, b in row])
    strips = [[algebra.grouped(part, *zip(along), a, b) for part, a, b in row] for row in grid]
    return Named(_joined(algebra, [_joined(algebra, row, -1) for row in strips], -2), (*along, rows, columns))


def _joined(algebra: Algebra, parts: list[Array], dimension: int) -> Array:
    return call(lambda *each: algebra.xp.concat(each, axis=dimension), *parts) if len(parts) > 1 else parts[0]


def level_vector(algebra: Algebra, level: Level, parts: Mapping[Variable, Named]) -> Named:
    along = among(level.along, union(*[parts[each].axes for each in level.variables]))
    values = [algebra.grouped(parts[each], *zip(along), without(each.axes, level.along)) for each in level.variables]
    return Named(_joined(algebra, values, -1), (*along, level.entries))


def level_matrix(algebra: Algebra, first: Level, second: Level, parts: Mapping[Pair, Named]) -> Named:
    """Rows for the entries of `first`, and columns for those of `second`, which is the same level or a later one."""

    def cell(a: Variable, b: Variable) -> tuple[Named, Axes, Axes]:
        part = parts.get(Pair(a, b)) or algebra.number(0)
        return part, without(a.axes, first.along), tuple(twins(without(b.axes, second.along)).values())

    grid = [[cell(a, b) for b in second.variables] for a in first.variables]
    return packed(algebra, grid, first.entries, second.entries.twin)


def split(algebra: Algebra, level: Level, named: Named) -> Vectors:
    """Each variable's part of an array over the level's entries."""
    others, parts, start = without(named.axes, (level.entries,)), {}, 0
    values = algebra.whole(named, (level.entries, *others))
    for each in level.variables:
        own = without(each.axes, level.along)
        part = values[start : (start := start + size_of(own)), ...]
        parts[each] = algebra.shaped(part, own + others)
    return parts


def root_of(algebra: Algebra, level: Level, matrix: Named, inverted: bool) -> tuple[Named, Named]:
    """R with RRᵀ the matrix or its inverse, and the logs of the Cholesky factor's pivots. NaN marks a failure."""
    along = without(matrix.axes, (level.entries, level.entries.twin))
    values = algebra.grouped(matrix, along, (level.entries,), (level.entries.twin,))
    both = call(partial(_root, algebra.engine, inverted), values)
    return algebra.shaped(both[0], (*along, level.entries, level.draws)), algebra.shaped(both[1], along)


def _root(engine: Engine, inverted: bool, matrices: Array) -> tuple[Array, Array]:
    xp = engine.xp
    if matrices.shape[-1] == 1:
        lower = xp.sqrt(matrices)
        return 1 / lower if inverted else lower, xp.log(lower)
    lower = engine.cholesky(matrices)
    return engine.invert_lower(lower).mT if inverted else lower, xp.sum(xp.log(engine.diagonal(lower)), axis=-1)


class Elimination:
    """For each level i, RᵢRᵢᵀ is its covariance given the later ones, and Yᵢⱼ = RᵢᵀΛᵢⱼ is its link to level j."""

    def __init__(
        self, algebra: Algebra, block: Block, half: HalfPrecision, unknown: Vectors, fixed: Sequence[Source]
    ) -> None:
        """`unknown` is 0 at the entries that were seen. `fixed` is the belief about the fixed variables."""
        self.algebra, self.levels = algebra, block.levels
        self.roots: list[Named] = []
        self.links: dict[tuple[int, int], Named] = {}
        count = len(self.levels)
        precision = {
            (i, j): level_matrix(algebra, self.levels[i], self.levels[j], half)
            for i in range(count)
            for j in range(i, count)
        }
        entropy: Array | float = 0.0
        for i, level in enumerate(self.levels):
            if level.variables[0].fixed:
                pairs = [Pair(a, b) for a in level.variables for b in level.variables]
                parts = {each: covariance_of(algebra, fixed, *each[:2], level.along) for each in pairs}
                self.roots.append(root_of(algebra, level, level_matrix(algebra, level, level, parts), False)[0])
                break
            root, own_entropy = self._factorised(level, precision[i, i], unknown)
            self.roots.append(root)
            entropy = call(add, entropy, own_entropy)
            for j in range(i + 1, count):
                later = self.levels[j]
                keep = (*level.along, level.draws, later.entries.twin)
                self.links[i, j] = algebra.contract([root, precision[i, j]], keep)
                for k in range(i + 1, j + 1):
                    rows, keep = self.levels[k].entries, (*later.along, self.levels[k].entries, later.entries.twin)
                    operands = [self.links[i, k].renamed({rows.twin: rows}), self.links[i, j]]
                    # A level's own matrix is still only half of its precision.
                    taken = algebra.contract(operands, keep, level.along, 0.5 if k == j else 1.0)
                    precision[k, j] = algebra.apply(sub, precision[k, j], taken)
        self.spread = Spread([self._source(index) for index in range(count)], entropy, half, {})

    def _factorised(self, level: Level, half: Named, unknown: Vectors) -> tuple[Named, Array]:
        algebra, entries = self.algebra, level.entries
        matrix = algebra.total([half, half.renamed({entries: entries.twin, entries.twin: entries})])
        mask, count = None, algebra.number(size_of(level.along) * entries.size)
        if not unknown.keys().isdisjoint(level.variables):
            # A seen entry gets a row and a column of the identity, and then a loading of 0.
            mask = level_vector(
                algebra, level, {each: unknown.get(each) or algebra.number(1) for each in level.variables}
            )
            both, count = (
                algebra.apply(mul, mask, mask.renamed({entries: entries.twin})),
                algebra.contract([mask], (), level.along),
            )
            matrix = algebra.apply(
                lambda a, b, c: algebra.xp.where(b > 0, a, c), matrix, both, identity(algebra, entries)
            )
        root, logs = root_of(algebra, level, matrix, True)
        entropy = call(sub, 0.5 * (LOG_2PI + 1) * count.values, algebra.contract([logs], (), level.along).values)
        return algebra.apply(mul, root, mask) if mask else root, entropy

    def _moved(self, index: int, pulls: list[Named], later: Mapping[int, Named], keep: Axes = ()) -> Named:
        """−Rᵢ(pulls + Σⱼ Yᵢⱼ·laterⱼ): how a level follows the later ones."""
        algebra, level = self.algebra, self.levels[index]
        for j, move in later.items():
            entries = self.levels[j].entries
            operands = [self.links[index, j], move.renamed({entries: entries.twin})]
            pulls = [*pulls, algebra.contract(operands, (*level.along, level.draws, *keep))]
        return algebra.contract([self.roots[index], algebra.total(pulls)], (*level.along, level.entries, *keep), (), -1)

    def _source(self, index: int) -> Source:
        level, loadings = self.levels[index], {index: self.roots[index]}
        for earlier in reversed(range(index)):
            loadings[earlier] = self._moved(earlier, [], loadings, (level.draws,))
        parts = (split(self.algebra, self.levels[at], each) for at, each in sorted(loadings.items()))
        return Source(level.along, level.draws, {variable: each for part in parts for variable, each in part.items()})

    def step(self, gradients: Vectors) -> Vectors:
        algebra, free = self.algebra, [level for level in self.levels if level.variables[0].free]
        pulls: list[Named] = []
        for j, level in enumerate(free):
            gradient = level_vector(algebra, level, gradients)
            for i in range(j):
                taken = algebra.contract(
                    [self.links[i, j], pulls[i]], (*level.along, level.entries.twin), free[i].along
                )
                gradient = algebra.total(
                    [gradient, algebra.apply(neg, taken.renamed({level.entries.twin: level.entries}))]
                )
            pulls.append(algebra.contract([self.roots[j], gradient], (*level.along, level.draws)))
        steps: dict[int, Named] = {}
        for index in reversed(range(len(free))):
            steps[index] = self._moved(index, [pulls[index]], steps)
        return {
            variable: each for at, step in steps.items() for variable, each in split(algebra, free[at], step).items()
        }
