"""One group of normal rows as a multivariate Student t, and the same with each block of the rows held out."""

from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.summary import merge
from gaussnode.engines.linear import diagonal_matrix, outer
from gaussnode.engines.protocol import Array, Engine
from gaussnode.models.anomaly.rows import Rows, maximised, summary_of, unit_gaussian

# The usual choice for a robust fit (Lange, Little and Taylor 1989). The data's own tail is measured afterwards.
DOF = 4.0
# The shrinkages that are tried, from independent columns down to about 1e-6.
SHRINKAGES = np.array([1.0, 0.8, 0.6, 0.45, *(0.3 * 0.6 ** np.arange(26))])
# The shrinkage is chosen on up to about this many rows of each block.
SAMPLED_ROWS = 1000
# A column that is constant within a group, and is not rounded, keeps this much standardised variance.
LEAST_VARIANCE = 1e-12


def log_density(engine: Engine, distance_squared: Array, seen: Array, half_log_det: Array, dof: Array) -> Array:
    """Of a Student t over so many `seen` coordinates, from the terms of its scale matrix."""
    xp, gammaln = engine.xp, engine.special.gammaln
    constant = gammaln(0.5 * (dof + seen)) - gammaln(0.5 * dof) - 0.5 * seen * xp.log(np.pi * dof)
    result: Array = constant - half_log_det - 0.5 * (dof + seen) * xp.log1p(distance_squared / dof)
    return result


class Shrunk(NamedTuple):
    """The location and scale matrix of a component: from all its rows, and without each block in turn."""

    whole: Gaussian
    without_block: list[Gaussian]


class Component:
    """EM in which each row's precision has a Gamma factor of its own, so that far rows weigh less."""

    def __init__(self, rows: Rows, start: Array, rounding_variance: Array) -> None:
        self.rows, self.engine, self.dof = rows, rows.runner.device, rows.runner.device.xp.full(1, DOF)
        self.rounding_variance = self.engine.xp.maximum(rounding_variance, LEAST_VARIANCE)
        # As though D more rows had shown the columns independent: without it, few rows have no best fit.
        self.point_variance = rounding_variance + rows.dimension / (rows.count + rows.dimension)
        self._expect(unit_gaussian(self.engine, start))

    def _expect(self, gaussian: Gaussian) -> None:
        xp, seen, self.expected = self.engine.xp, self.rows.seen, self.rows.expected(gaussian)
        misfit = self.expected.distance_squared + xp.sum(gaussian.precision.diagonal() * self.point_variance)
        self.weights = (DOF + seen) / (DOF + misfit)
        self.cost = -float(xp.sum(log_density(self.engine, misfit, seen, self.expected.half_log_det, self.dof)))

    def step(self) -> None:
        """Dividing by the sum of the weights, not the count, is the faster EM of Kent, Tyler and Vardi (1994)."""
        summary = summary_of(self.rows.runner, self.expected.rows, self.weights)
        self._expect(maximised(self.engine, summary, self._uncertainty(), self.point_variance))

    def _uncertainty(self) -> Array:
        return self.expected.uncertainty / self.engine.xp.mean(self.weights)

    def shrunk(self, edges: list[int]) -> Shrunk:
        """With the correlations shrunk as far as best predicts each block of rows, between `edges`, from the others."""
        runner, engine, xp, completed = self.rows.runner, self.engine, self.engine.xp, self.expected.rows
        blocks = [slice(*pair) for pair in pairwise(edges)]
        parts = {
            number: summary_of(runner, completed[block, :], self.weights[block])
            for number, block in enumerate(blocks)
            if block.stop > block.start
        }

        def fitted_without(held_out: int | None) -> Gaussian:
            summary = reduce(partial(merge, engine), [part for number, part in parts.items() if number != held_out])
            return maximised(engine, summary, self._uncertainty(), self.rounding_variance)

        whole, others = fitted_without(None), [fitted_without(number) for number in range(len(blocks))]
        variances, tried = whole.covariance.diagonal(), runner.to_device(SHRINKAGES)
        fits = (self._held_out_fit(completed[blocks[number], :], others[number], variances, tried) for number in parts)
        share = float(tried[xp.argmax(sum(fits, xp.zeros(1)))])

        def shrink(gaussian: Gaussian) -> Gaussian:
            matrix = (1 - share) * gaussian.covariance.matrix() + share * diagonal_matrix(engine, variances)
            return Gaussian(gaussian.mean, Dense(engine, matrix))

        return Shrunk(shrink(whole), list(map(shrink, others)))

    def _held_out_fit(self, rows: Array, gaussian: Gaussian, variances: Array, shrinkages: Array) -> Array:
        """The log-likelihood of `rows` under each shrinkage toward `variances`. One eigenbasis serves them all."""
        engine, xp, scales = self.engine, self.engine.xp, self.engine.xp.sqrt(variances)
        self.rows.runner.watch.checkpoint()
        rows = rows[:: 1 + rows.shape[0] // SAMPLED_ROWS, :]
        values, vectors = engine.eigh(gaussian.covariance.matrix() / outer(scales, scales))
        axes = vectors[0, ...] / scales.mT
        spreads = (1 - shrinkages) * xp.maximum(values.mT, 0.0) + shrinkages
        # Filled nulls and rounded values fit better than they should, unless their uncertainty counts too.
        blur = self.expected.uncertainty + diagonal_matrix(engine, self.rounding_variance)
        squares = xp.matmul(rows - gaussian.mean, axes) ** 2 + xp.sum(axes * xp.matmul(blur, axes), axis=0)
        half_log_dets, seen = 0.5 * xp.sum(xp.log(spreads), axis=0), xp.full(1, float(self.rows.dimension))
        return xp.sum(log_density(engine, xp.matmul(squares, 1 / spreads), seen, half_log_dets, self.dof), axis=0)
