"""The pass over rows that have nulls. Each component believes a null to be Gaussian, given the rest of its row."""

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.items import take_items
from gaussnode.batching.patterns import Group, map_groups
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.beliefs.missing import Completion
from gaussnode.beliefs.scalar import LOG_2PI
from gaussnode.beliefs.summary import merge, recentred
from gaussnode.engines.protocol import Array
from gaussnode.models.mixture.assignment import SUMMED, Assignment, assign, shared_out
from gaussnode.models.mixture.data import Data


def assign_all(runner: Runner, data: Data, gaussians: Gaussian, offsets: Array, background: Array) -> Assignment:
    """`assign`, for rows with or without nulls."""
    engine, xp = runner.device, runner.device.xp
    if not data.groups:
        return assign(runner, data.columns, data.weights, gaussians, offsets, background)
    gapped = [group for group in data.groups if group.columns.shape[1]]
    rest = _assign_incomplete(runner, data, gapped, gaussians, offsets, background)
    if len(gapped) == len(data.groups):
        return rest
    (rows,) = (group.rows for group in data.groups if not group.columns.shape[1])
    weights = None if data.weights is None else xp.take(data.weights, rows)
    whole = assign(runner, xp.take(data.columns, rows, axis=1), weights, gaussians, offsets, xp.take(background, rows))
    outlier, complete = xp.zeros(background.shape[0], dtype=xp.bool), ~xp.any(xp.isnan(data.columns), axis=0)
    outlier[complete], outlier[~complete] = whole.outlier, rest.outlier
    return Assignment(merge(engine, whole.summary, rest.summary), whole.evidence + rest.evidence, outlier)


def _assign_incomplete(
    runner: Runner, data: Data, groups: list[Group], gaussians: Gaussian, offsets: Array, background: Array
) -> Assignment:
    engine, xp, (count, dimension) = runner.device, runner.device.xp, gaussians.mean.shape
    each = [take_items(engine, gaussians, xp.full(1, item)) for item in range(count)]

    def of_group(rows: Array, columns: Array) -> Results:
        points, weights = (
            engine.take(data.columns.mT, rows),
            None if data.weights is None else xp.take(data.weights, rows),
        )
        completions = [Completion(engine, one.covariance, points - one.mean, columns) for one in each]
        # A row's cost is that of its completion, less the log of the volume that its nulls may lie in.
        costs = [
            0.5 * one.covariance.distance_squared(one.deviations()) + one.missing_precision().half_log_det()
            for one in completions
        ]
        logs = (offsets + 0.5 * LOG_2PI * columns.shape[1])[:, None] - xp.stack(costs)
        shares, results = shared_out(engine, logs, xp.take(background, rows), weights)
        deviations = xp.stack([one.deviations() for one in completions])
        sums = engine.centred_sums(deviations, xp.zeros((1, dimension)), shares, True)
        uncertainty = xp.stack([one.summed_uncertainty(shares[item, :]) for item, one in enumerate(completions)])
        return results | sums._replace(second=sums.second + uncertainty)._asdict()

    def width(group: Group) -> int:
        return int(count * max(dimension, group.columns.shape[1] ** 2 * (group.columns.shape[0] > 1)))

    sums = map_groups(runner, of_group, groups, width, SUMMED)
    summary = recentred(engine, sums["total"], gaussians.mean, sums["first"], sums["second"])
    return Assignment(summary, sums["evidence"], sums["outlier"])
