"""Anderson acceleration (Walker and Ni, 2011): from the last few sweeps, a guess at where they are heading."""

import math
from typing import NamedTuple

import numpy as np

from gaussnode.engines.protocol import Array
from gaussnode.models.graph.algebra import Algebra
from gaussnode.models.graph.beliefs import Beliefs
from gaussnode.models.graph.model import Variable
from gaussnode.models.graph.named import Named

MEMORY = 6
RIDGE = 1e-10
# In squared sds. Sweeps that differ by less have nothing more to show.
LEAST_CHANGE = 1e-40


class Sweep(NamedTuple):
    after: Array
    change: Array


class Accelerator:
    """It extrapolates means, and the logs of the other beliefs' parameters. Covariances follow in the next sweep."""

    def __init__(self, variables: list[Variable]) -> None:
        self.gaussians = tuple(each for each in variables if each.family == "gaussian")
        self.conjugates = [each for each in variables if each.family != "gaussian"]
        self.history: list[Sweep] = []
        self.stretch = 1.0
        """How far to go on along the last sweep, while sweeps are speeding up and so point to no end."""
        self._points: dict[Beliefs, Array] = {}
        """The coordinates of the end of the last sweep, and of the guess from there."""
        self._shapes: list[tuple[int, ...]] = []

    def record(self, before: Beliefs, after: Beliefs) -> None:
        if self.gaussians or self.conjugates:
            start, end = self._points[before] if before in self._points else self._point(before), self._point(after)
            self.history, self._points = [*self.history[-MEMORY:], Sweep(end, end - start)], {after: end}

    def reject(self) -> None:
        self.history, self.stretch = self.history[-1:], 1.0

    def guess(self, beliefs: Beliefs) -> Beliefs | None:
        """`beliefs` are the end of the last sweep."""
        if len(self.history) < 2:
            return None
        algebra, runner, count = beliefs.algebra, beliefs.problem.runner, len(self.history)
        others = [part for each in self.conjugates for part in beliefs.conjugates[each].sharpness()]
        sharpness = _flat(algebra, beliefs.planned(_sharpness, self.gaussians) + others)
        ends, changes = (
            algebra.reshape(algebra.xp.concat(each), (count, -1)) for each in zip(*self.history, strict=True)
        )
        changes, jumps = changes * sharpness, ends[:-1, :] - ends[-1, :]
        last, differences = changes[-1, :], changes[:-1, :] - changes[-1, :]
        gram, pulls = runner.device.download([differences @ differences.mT, differences @ last])
        if not all(LEAST_CHANGE < each < math.inf for each in gram.diagonal().tolist()):
            return None
        gram.flat[::count] *= 1 + RIDGE
        jump = runner.to_device(np.linalg.solve(gram, -pulls)) @ jumps
        if not float((jump * sharpness) @ last) > 0:
            self.stretch *= 2
            jump = self.stretch * self.history[-1].change
        return self._at(beliefs, ends[-1, :] + jump)

    def _point(self, beliefs: Beliefs) -> Array:
        parts = [beliefs.means[each].values for each in self.gaussians]
        parts += [part for each in self.conjugates for part in beliefs.conjugates[each].coordinates()]
        self._shapes = [each.shape for each in parts]
        return _flat(beliefs.algebra, parts)

    def _at(self, beliefs: Beliefs, point: Array) -> Beliefs:
        moved, end = beliefs.copy(), 0
        parts = iter(
            [moved.algebra.reshape(point[end : (end := end + math.prod(each))], each) for each in self._shapes]
        )
        for variable in self.gaussians:
            moved.means[variable] = Named(next(parts), beliefs.means[variable].axes)
        for variable in self.conjugates:
            belief = beliefs.conjugates[variable]
            moved.conjugates[variable] = belief.at([next(parts) for _ in belief.parameters])
        self._points = {beliefs: self.history[-1].after, moved: point}
        return moved


def _sharpness(beliefs: Beliefs, gaussians: tuple[Variable, ...]) -> list[Array]:
    """One over each sd, laid out as the means are."""
    algebra, xp = beliefs.algebra, beliefs.algebra.xp

    def of_variance(variance: Array) -> Array:
        return xp.where(variance > 0, 1 / xp.sqrt(variance), 0.0)

    return [
        algebra.whole(algebra.apply(of_variance, beliefs.variance(each)), beliefs.mean(each).axes) for each in gaussians
    ]


def _flat(algebra: Algebra, arrays: list[Array]) -> Array:
    return algebra.xp.concat(arrays, axis=None)
