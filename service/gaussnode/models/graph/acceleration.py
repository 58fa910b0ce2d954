"""Anderson acceleration (Walker and Ni, 2011): from the last few sweeps, a guess at where they are heading."""

from typing import NamedTuple

import numpy as np

from gaussnode.engines.protocol import Array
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
        self.variables = variables
        self.history: list[Sweep] = []
        self.stretch = 1.0
        """How far to go on along the last sweep, while sweeps are speeding up and so point to no end."""

    def record(self, before: Beliefs, after: Beliefs) -> None:
        if self.variables:
            end = _flat(after, self._coordinates(after))
            self.history = [*self.history[-MEMORY:], Sweep(end, end - _flat(before, self._coordinates(before)))]

    def reject(self) -> None:
        self.history, self.stretch = self.history[-1:], 1.0

    def guess(self, beliefs: Beliefs) -> Beliefs | None:
        """`beliefs` are the end of the last sweep."""
        if len(self.history) < 2:
            return None
        xp, runner, coordinates = beliefs.algebra.xp, beliefs.problem.runner, self._coordinates(beliefs)
        scales = [xp.broadcast_to(a, b.shape) for a, b in zip(self._sharpness(beliefs), coordinates, strict=True)]
        sharpness = _flat(beliefs, scales)
        ends, changes = (xp.stack(each) for each in zip(*self.history, strict=True))
        changes, jumps = changes * sharpness, ends[:-1, :] - ends[-1, :]
        last, differences = changes[-1, :], changes[:-1, :] - changes[-1, :]
        gram, pulls = runner.device.download([differences @ differences.mT, differences @ last])
        if not (np.isfinite(gram).all() and gram.diagonal().min() > LEAST_CHANGE):
            return None
        shares = np.linalg.solve(gram + RIDGE * np.diag(gram.diagonal()), -pulls)
        jump = runner.to_device(shares) @ jumps
        if not float((jump * sharpness) @ last) > 0:
            self.stretch *= 2
            jump = self.stretch * self.history[-1].change
        return self._at(beliefs, coordinates, ends[-1, :] + jump)

    def _coordinates(self, beliefs: Beliefs) -> list[Array]:
        means = [beliefs.means[each].values for each in self.variables if each in beliefs.means]
        return means + [
            part
            for each in self.variables
            if each in beliefs.conjugates
            for part in beliefs.conjugates[each].coordinates()
        ]

    def _sharpness(self, beliefs: Beliefs) -> list[Array]:
        xp, gaussians = beliefs.algebra.xp, [each for each in self.variables if each in beliefs.means]
        variances = (beliefs.algebra.laid(beliefs.variance(each), beliefs.means[each].axes) for each in gaussians)
        others = [
            part
            for each in self.variables
            if each in beliefs.conjugates
            for part in beliefs.conjugates[each].sharpness()
        ]
        return [xp.where(each > 0, 1 / xp.sqrt(each), 0.0) for each in variances] + others

    def _at(self, beliefs: Beliefs, like: list[Array], point: Array) -> Beliefs:
        moved, xp = beliefs.copy(), beliefs.algebra.xp
        ends = np.cumsum([each.size for each in like]).tolist()
        parts = (xp.reshape(point[end - each.size : end], each.shape) for each, end in zip(like, ends, strict=True))
        for variable in (each for each in self.variables if each in beliefs.means):
            moved.means[variable] = Named(next(parts), beliefs.means[variable].axes)
        for variable in (each for each in self.variables if each in beliefs.conjugates):
            belief = beliefs.conjugates[variable]
            moved.conjugates[variable] = belief.at([next(parts) for _ in belief.parameters])
        return moved


def _flat(beliefs: Beliefs, arrays: list[Array]) -> Array:
    xp = beliefs.algebra.xp
    return xp.concat([xp.reshape(each, (-1,)) for each in arrays])
