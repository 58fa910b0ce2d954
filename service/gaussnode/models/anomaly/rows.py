"""Standardised rows with nulls, and the two steps of EM on them."""

from typing import NamedTuple

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.patterns import Group, group_rows, map_groups
from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.missing import Completion
from gaussnode.beliefs.summary import Summary
from gaussnode.engines.arrays import any_true, count_true, with_batch
from gaussnode.engines.linear import diagonal_matrix
from gaussnode.engines.protocol import Array, Engine
from gaussnode.models.gaussian.estimate import summarise

# No column is taken to follow from the others more closely than this share of its variance.
LEAST_SHARE = 1e-8


class Expected(NamedTuple):
    """What one Gaussian says of N rows, each over the coordinates that it has."""

    rows: Array
    """(N, D), with each null replaced by its conditional mean."""
    distance_squared: Array
    half_log_det: Array
    uncertainty: Array
    """(D, D): the covariance of the nulls given the rest of their row, averaged over the rows."""


class Rows:
    def __init__(self, runner: Runner, values: Array) -> None:
        """`values` is (N, D), with N > 0."""
        self.runner, self.values, (self.count, self.dimension) = runner, values, values.shape
        missing = runner.device.xp.isnan(values)
        self.seen = count_true(runner.device, ~missing)
        self.groups = group_rows(runner.device, missing) if any_true(runner.device, missing) else None

    def expected(self, gaussian: Gaussian) -> Expected:
        """The E step."""
        engine, xp, (mean, covariance) = self.runner.device, self.runner.device.xp, gaussian
        self.runner.watch.checkpoint()
        if self.groups is None:
            logs, certain = with_batch(engine, covariance.half_log_det(), self.count), xp.zeros((self.dimension,) * 2)
            return Expected(self.values, covariance.distance_between(self.values, mean), logs, certain)

        def of_group(rows: Array, columns: Array) -> Results:
            completion = Completion(engine, covariance, xp.take(self.values, rows, axis=0) - mean, columns)
            completed = completion.deviations() + mean
            found = (completed, covariance.distance_between(completed, mean), completion.half_log_det())
            uncertainty = completion.summed_uncertainty(xp.full(1, 1 / self.count))
            return dict(zip(Expected._fields, (*found, uncertainty), strict=True))

        def width(group: Group) -> int:
            return int(max(self.dimension, group.columns.shape[1] ** 2 * (group.columns.shape[0] > 1)))

        return Expected(**map_groups(self.runner, of_group, self.groups, width, ("uncertainty",)))


def summary_of(runner: Runner, rows: Array, weights: Array) -> Summary:
    """Of complete rows (N, D)."""
    return summarise(runner, rows[None, ...], weights[None, :])


def maximised(engine: Engine, summary: Summary, uncertainty: Array, point_variance: Array) -> Gaussian:
    """The M step, where each row is also uncertain by `point_variance` (D)."""
    matrix = summary.scatter / summary.total[:, None, None] + uncertainty
    added = engine.xp.maximum(point_variance, LEAST_SHARE * engine.diagonal(matrix))
    return Gaussian(summary.mean, Dense(engine, matrix + diagonal_matrix(engine, added)))


def unit_gaussian(engine: Engine, mean: Array) -> Gaussian:
    return Gaussian(mean[None, :], Dense(engine, engine.xp.eye(mean.shape[0])[None, ...]))
