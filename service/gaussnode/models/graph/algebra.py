"""Sums, products and indexing of named arrays on an engine. What depends only on the axes is worked out once.

Every operation goes through `call`, so that a tape can record it.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, reduce
from operator import add, matmul, methodcaller, mul
from typing import NamedTuple

import numpy as np

from gaussnode.engines.protocol import Array, Device
from gaussnode.models.graph.named import Axes, Axis, Named, among, longest_last, shape_of, size_of, union, without
from gaussnode.models.graph.planning import steps_for
from gaussnode.models.graph.tape import call, on_one_tape

Layout = Callable[[Array], Array]
_METHODS = {"reshape": "reshape", "permute_dims": "transpose"}


class _Plan(NamedTuple):
    constants: list[int]
    """The operands that are data and have axes of their own to sum over. That is done once."""
    constant_axes: Axes
    steps: list[tuple[int, int | None, Callable[..., Array]]]
    axes: Axes
    repeats: int
    """How many times the sum runs over axes that no operand has."""
    smallest: int | None
    """The operand that is cheapest to scale, or None if the result is."""


class Algebra:
    """It lasts for one job."""

    def __init__(self, engine: Device) -> None:
        self.engine, self.xp = engine, engine.xp
        self._plans: dict[object, _Plan] = {}
        self._kept: dict[object, tuple[Named, Sequence[Named]]] = {}
        self._common = cache(lambda *axes: longest_last(union(*axes)))
        self._layout, self._bound = cache(_layout), cache(partial(_bound, self.xp))
        self.once = cache(lambda function, argument: function(self, argument))
        self.positions = cache(lambda axis: Named(engine.xp.arange(axis.size), (axis,), True))

    def number(self, value: float) -> Named:
        return Named(self.xp.full((), float(value)), ())

    def reshape(self, values: Array, shape: tuple[int, ...]) -> Array:
        return self._bound("reshape", shape)(values)

    def sum(self, values: Array, dimension: int | None = None) -> Array:
        return self._bound("sum", dimension)(values)

    def shaped(self, values: Array, axes: Axes) -> Named:
        """The same entries, with one dimension for each axis."""
        return Named(call(self._bound("reshape", shape_of(axes)), values), axes)

    def laid(self, named: Named, axes: Axes) -> Array:
        """The values with these axes in this order, of length 1 where it lacks one."""
        return named.values if named.axes == axes else self._arranged(named.values, named.axes, tuple(zip(axes)))

    def whole(self, named: Named, axes: Axes) -> Array:
        """The same, repeated along the axes that it lacks."""
        values = self.laid(named, axes)
        return values if len(named.axes) == len(axes) else call(self.xp.broadcast_to, values, shape_of(axes))

    def grouped(self, named: Named, *groups: Axes) -> Array:
        """With one dimension for each group of axes."""
        if len(named.axes) < sum(map(len, groups)):
            named = Named(self.whole(named, axes := union(*groups)), axes)
        return self._arranged(named.values, named.axes, groups)

    def _arranged(self, values: Array, axes: Axes, groups: tuple[Axes, ...]) -> Array:
        for step in self._layout(axes, groups):
            values = call(self._bound(*step), values)
        return values

    def apply(self, function: Callable[..., Array], *operands: Named) -> Named:
        """An elementwise function."""
        axes = self._common(*[each.axes for each in operands])
        return Named(call(function, *[self.laid(each, axes) if each.axes else each.values for each in operands]), axes)

    def total(self, parts: Sequence[Named]) -> Named:
        if len(parts) < 2:
            return parts[0] if parts else self.number(0)
        by_size = sorted(parts, key=lambda each: size_of(each.axes))
        return reduce(lambda first, second: self.apply(add, first, second), by_size)

    def equal(self, first: Named, second: Named) -> Named:
        """1 where they are, and 0 elsewhere."""
        return self.apply(lambda a, b: self.xp.astype(a == b, self.xp.float64), first, second)

    def contract(self, operands: Sequence[Named], keep: Axes, loop: Axes = (), scale: float = 1.0) -> Named:
        """`scale` times the product, summed over each axis of the operands or of `loop` that is not in `keep`."""
        operands = operands or [self.number(1)]
        key = (keep, loop, *[each[1:] for each in operands])
        plan = self._plans.get(key) or self._plans.setdefault(key, self._plan(operands, keep, loop))
        values = [each.values for each in operands]
        if plan.constants:
            kept = self._once([operands[index] for index in plan.constants], plan.constant_axes)
            values = [each for index, each in enumerate(values) if index not in plan.constants] + [kept]
        values = on_one_tape(values)
        if (scale := scale * plan.repeats) != 1 and plan.smallest is not None:
            values[plan.smallest], scale = call(mul, values[plan.smallest], scale), 1
        for first, second, function in plan.steps:
            values.append(function(values[first]) if second is None else function(values[first], values[second]))
        return Named(values[-1] if scale == 1 else call(mul, values[-1], scale), plan.axes)

    def _once(self, constants: Sequence[Named], axes: Axes) -> Array:
        key = (axes, *[(id(each.values), each.axes) for each in constants])
        if key not in self._kept:
            # Holding the operands keeps their ids from being used again.
            self._kept[key] = self.contract([Named(*each[:2]) for each in constants], axes), constants
        return self.laid(self._kept[key][0], axes)

    def _plan(self, operands: Sequence[Named], keep: Axes, loop: Axes) -> _Plan:
        repeats = size_of(without(loop, union(keep, *[each.axes for each in operands])))
        varying = union(keep, *[each.axes for each in operands if not each.constant])
        constants = [index for index, each in enumerate(operands) if each.constant and without(each.axes, varying)]
        axes = [each.axes for index, each in enumerate(operands) if index not in constants]
        constant_axes = among(self._common(*[operands[index].axes for index in constants]), union(keep, *axes))
        axes += [constant_axes] * bool(constants)
        smallest = min(range(len(axes)), key=lambda index: size_of(axes[index]))
        steps = []
        for first, second, kept, _ in steps_for(axes, keep):
            function, order = (
                self._sum(axes[first], kept) if second is None else self._product(axes[first], axes[second], kept)
            )
            steps.append((first, second, function))
            axes.append(order)
        is_smaller = size_of(axes[smallest]) < size_of(axes[-1])
        return _Plan(constants, constant_axes, steps, axes[-1], repeats, smallest if is_smaller else None)

    def _sum(self, axes: Axes, kept: Axes) -> tuple[Callable[..., Array], Axes]:
        dimensions = tuple(index for index, axis in enumerate(axes) if axis not in kept)
        return partial(call, self._bound("sum", dimensions)), kept

    def _product(self, first: Axes, second: Axes, kept: Axes) -> tuple[Callable[..., Array], Axes]:
        """A function of the two arrays, and the axes of its result."""
        summed, order, arranged = without(first, kept), longest_last(kept), self._arranged
        batch, left, right = among(among(first, second), kept), without(first, second), without(second, first)
        if not summed:
            return lambda x, y: self.apply(mul, Named(x, first), Named(y, second)).values, self._common(first, second)
        if not (left or right) or (
            size_of(batch) > max(size_of(summed), size_of(left + right)) and not (left and right)
        ):
            # Many small sums run faster along the batch than as a matrix product each.
            groups = (*zip(order), summed)
            return lambda x, y: call(self.engine.dot, arranged(x, first, groups), arranged(y, second, groups)), order
        if size_of(left) > size_of(right):
            function, order = self._product(second, first, kept)
            return lambda x, y: function(y, x), order
        lead, order = [batch] * bool(batch), batch + left + right
        a, b = (*lead, left, summed), (*lead, summed, right)
        # The engine's own product is the faster for many small matrices.
        product = self.engine.matmul if size_of(batch) > max(map(size_of, (left, summed, right))) * 4 else matmul

        def matrix_product(x: Array, y: Array) -> Array:
            values: Array = call(product, arranged(x, first, a), arranged(y, second, b))
            return values if len(left) == len(right) == 1 >= len(batch) else self.shaped(values, order).values

        return matrix_product, order


def _layout(axes: Axes, groups: tuple[Axes, ...]) -> list[tuple[str, tuple[int, ...]]]:
    """The functions, with their arguments, that give an array one dimension for each group."""
    order = [axes.index(axis) for group in groups for axis in group if axis in axes]
    shape = tuple([size_of(among(group, axes)) for group in groups])
    steps = [("permute_dims", tuple(order))] * (order != sorted(order))
    return steps + [("reshape", shape)] * (shape != tuple([axes[index].size for index in order]))


def _bound(xp: object, name: str, argument: tuple[int, ...] | int | None) -> Layout:
    """`reshape`, `permute_dims` or `sum`, as a function of the array. NumPy's own methods start four times as fast."""
    if xp is np:
        return partial(np.add.reduce, axis=argument) if name == "sum" else methodcaller(_METHODS[name], argument)
    function = getattr(xp, name)
    return partial(function, axis=argument) if name == "sum" else lambda values: function(values, argument)


class View:
    """An array as a term reads it: each axis is renamed, or picked along by an array of indices."""

    def __init__(self, algebra: Algebra, binding: Mapping[Axis, Axis | Named]) -> None:
        self.algebra = algebra
        uses = [axis for to in binding.values() for axis in ((to,) if isinstance(to, Axis) else to.axes)]
        # Two axes that get one name are a diagonal, which is picked out too.
        self.names = {axis: to for axis, to in binding.items() if isinstance(to, Axis) and uses.count(to) == 1}
        self.picked = without(binding, tuple(self.names))
        indices = [algebra.positions(to) if isinstance(to := binding[axis], Axis) else to for axis in self.picked]
        if self.picked:
            index = indices[0]
            for axis, later in zip(self.picked[1:], indices[1:], strict=True):
                index = algebra.apply(lambda a, b, size=axis.size: a * size + b, index, later)
            self.index, self.index_axes = algebra.grouped(index, index.axes), index.axes

    def gather(self, named: Named) -> Named:
        """`named` has exactly the axes that are bound."""
        if not self.picked:
            return named.renamed(self.names)
        algebra, rest = self.algebra, without(named.axes, self.picked)
        if self.index.shape[0] > size_of(rest):
            values = call(self._columns, algebra.grouped(named, rest, self.picked))
            axes = tuple(self.names[axis] for axis in rest) + self.index_axes
        else:
            values = call(algebra.engine.take, algebra.grouped(named, self.picked, rest), self.index)
            axes = self.index_axes + tuple(self.names[axis] for axis in rest)
        return algebra.shaped(values, axes)._replace(constant=named.constant)

    def _columns(self, values: Array) -> Array:
        return self.algebra.xp.take(values, self.index, axis=1)

    def scatter(self, named: Named) -> Named:
        """The transpose of `gather`: from a gradient by what was read, that by the array itself."""
        sources = {to: axis for axis, to in self.names.items()}
        if not self.picked:
            return named.renamed(sources)
        rest = without(named.axes, self.index_axes)
        sums = call(self._sums, self.algebra.grouped(named, rest + self.index_axes), size_of(rest))
        return self.algebra.shaped(sums, tuple(sources[axis] for axis in rest) + self.picked)

    def _sums(self, values: Array, count: int) -> Array:
        xp, length = self.algebra.xp, size_of(self.picked)
        cells = xp.reshape(length * xp.arange(count)[:, None] + self.index, (-1,)) if count > 1 else self.index
        return self.algebra.engine.sum_by_index(cells, values, count * length)
