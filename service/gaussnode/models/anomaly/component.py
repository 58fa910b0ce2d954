"""One group of normal rows as a multivariate Student t, and the same with each block of the rows held out."""

from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Results
from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.summary import recentred
from gaussnode.engines.linear import diagonal_matrix, outer, symmetrised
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
    without_block: Gaussian
    """A batch, with an item for each block."""


class Component:
    """EM in which each row's precision has a Gamma factor of its own, so that far rows weigh less."""

    def __init__(self, rows: Rows, start: Array, rounding_variance: Array) -> None:
        self.rows, self.engine, self.dof = rows, rows.runner.device, rows.runner.device.xp.full(1, DOF)
        self.rounding_variance = self.engine.xp.maximum(rounding_variance, LEAST_VARIANCE)
        # As though D more rows had shown the columns independent: without it, few rows have no best fit.
        self.point_variance = rounding_variance + rows.dimension / (rows.count + rows.dimension)
        self._expect(unit_gaussian(self.engine, start))

    def _expect(self, gaussian: Gaussian) -> None:
        xp, seen, self.gaussian, self.expected = self.engine.xp, self.rows.seen, gaussian, self.rows.expected(gaussian)
        misfit = self.expected.distance_squared + xp.sum(gaussian.precision.diagonal() * self.point_variance)
        self.weights = (DOF + seen) / (DOF + misfit)
        self.cost = -float(xp.sum(log_density(self.engine, misfit, seen, self.expected.half_log_det, self.dof)))

    def step(self) -> None:
        """Dividing by the sum of the weights, not the count, is the faster EM of Kent, Tyler and Vardi (1994)."""
        summary = summary_of(self.rows.runner, self.expected.rows, self.weights)
        self._expect(maximised(self.engine, summary, self._uncertainty(), self.point_variance))

    def _uncertainty(self) -> Array:
        return self.expected.uncertainty / self.engine.xp.mean(self.weights)

    def shrunk(self, edges: Array) -> Shrunk:
        """With the correlations shrunk as far as best predicts each block of rows, between `edges`, from the others."""
        runner, engine, xp, count = self.rows.runner, self.engine, self.engine.xp, len(edges) - 1
        means, matrices = self._without_each(edges)
        variances, tried = engine.diagonal(matrices[count:, ...]), runner.to_device(SHRINKAGES)
        rows, counted = self._in_blocks(self.expected.rows, edges, 1 + np.diff(edges).max() // SAMPLED_ROWS)

        def of_blocks(rows: Array, counted: Array, means: Array, matrices: Array) -> Results:
            return {"fit": self._held_out_fit(rows, counted, means, matrices, variances, tried)}

        width = (rows.shape[1] + rows.shape[2]) * max(rows.shape[2], len(SHRINKAGES))
        fits = runner.sum(of_blocks, [rows, counted, means[:count, :], matrices[:count, ...]], width, arrange=False)
        share = float(tried[xp.argmax(fits["fit"])])
        matrices = (1 - share) * matrices + share * diagonal_matrix(engine, variances)
        whole, others = (
            Gaussian(means[part, :], Dense(engine, matrices[part, ...])) for part in (slice(count, None), slice(count))
        )
        return Shrunk(whole, others)

    def _without_each(self, edges: Array) -> tuple[Array, Array]:
        """The location and the scale matrix without each block in turn, and last with them all."""
        engine, xp, centre = self.engine, self.engine.xp, self.gaussian.mean
        rows, counted = self._in_blocks(self.expected.rows, edges, 1)
        weights, (count, length, dimension) = self._in_blocks(self.weights, edges, 1)[0] * counted, rows.shape

        def of_blocks(block: Array, shares: Array) -> Results:
            return engine.centred_sums(block, centre, shares, True)._asdict()

        sums = self.rows.runner.map(of_blocks, [rows, weights], (length + dimension) * dimension, arrange=False)
        total, first, second = (xp.tensordot(1 - xp.eye(count + 1, count), each, axes=1) for each in sums.values())
        summary = recentred(engine, total, centre, first, symmetrised(second))
        mean, covariance = maximised(engine, summary, self._uncertainty(), self.rounding_variance)
        return mean, covariance.matrix()

    def _in_blocks(self, values: Array, edges: Array, stride: int) -> tuple[Array, Array]:
        """Every so many rows of each block as (B, n, …), padded to one length, and 1 (B, n) for each that is real."""
        places = edges[:-1, None] + np.arange(0, np.diff(edges).max(), stride)
        is_real = places < edges[1:, None]
        taken, counted = self.engine.upload([(places * is_real).ravel(), 1.0 * is_real])
        return self.engine.xp.reshape(
            self.engine.xp.take(values, taken, axis=0), places.shape + values.shape[1:]
        ), counted

    def _held_out_fit(
        self, rows: Array, counted: Array, means: Array, matrices: Array, variances: Array, shrinkages: Array
    ) -> Array:
        """The log-likelihood of blocks of `rows` under each shrinkage toward `variances`. One eigenbasis serves all."""
        engine, xp, scales = self.engine, self.engine.xp, self.engine.xp.sqrt(variances)
        values, vectors = engine.eigh(matrices / outer(scales, scales))
        axes = vectors / scales.mT
        spreads = (1 - shrinkages) * xp.maximum(values[:, :, None], 0.0) + shrinkages
        # Filled nulls and rounded values fit better than they should, unless their uncertainty counts too.
        blur = self.expected.uncertainty + diagonal_matrix(engine, self.rounding_variance)
        squares = ((rows - means[:, None, :]) @ axes) ** 2 + xp.sum(axes * (blur @ axes), axis=1, keepdims=True)
        half_log_dets, seen = 0.5 * xp.sum(xp.log(spreads), axis=1, keepdims=True), xp.full(1, float(rows.shape[2]))
        logs = log_density(engine, squares @ (1 / spreads), seen, half_log_dets, self.dof)
        return xp.sum(counted[:, None, :] @ logs, axis=(0, 1))
