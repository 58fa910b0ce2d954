"""Fitting what is normal: screen the rows, split them into groups while that predicts better, and measure the tail."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.batching.items import take_items
from gaussnode.beliefs.covariance.dense import Dense
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.engines.arrays import count_true
from gaussnode.engines.protocol import Array
from gaussnode.errors import refusal
from gaussnode.models import kmeans
from gaussnode.models.anomaly import tail
from gaussnode.models.anomaly.component import DOF, Component, Shrunk, log_density
from gaussnode.models.anomaly.rows import Rows
from gaussnode.models.anomaly.screening import Scales, screen
from gaussnode.models.columns import tally
from gaussnode.models.loop import Fit, Outcome, Schedule, converge

FEWEST_ROWS = 10
# Rows are held out in blocks, not at random: a row's neighbours in time would vouch for it.
BLOCKS = 10
MOST_COMPONENTS = 4
# A component has at least this many rows, this share of them, and as many as there are columns.
FEWEST_COMPONENT_ROWS, LEAST_COMPONENT_SHARE = 20, 0.05
# Splits are compared after so many steps of EM. One is kept if it gains so many standard errors over the blocks.
TRIAL_STEPS, CLEAR_GAIN = 5, 2.0
# Gaussian values, laid out at their median gap, would cover about this many sds.
RANGE_PER_SD = 2.6
# To k-means, no column is stretched more than twentyfold.
LEAST_SPREAD = 0.05


class Model(NamedTuple):
    """K Student t components over the standardised columns. `dof` is (1)."""

    scales: Scales
    weights: Array
    components: Gaussian
    dof: Array
    tail: tail.Tail


class HeldOut(NamedTuple):
    """Each row under each component (N, K), as fitted without the row's block. The arrays are on the host."""

    components: list[Shrunk]
    distance_squared: Array
    log_density: Array


class Split(Fit):
    """A component for each group of rows. `labels` (N, on the host) say which row is in which, and stay fixed."""

    def __init__(self, runner: Runner, z: Array, labels: Array, rounding_variance: Array, blocks: list[Rows]) -> None:
        xp, self.runner, self.blocks = runner.device.xp, runner, blocks
        self.members = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
        self.weights = np.bincount(labels) / len(labels)
        self.cost, self.constant_cost = math.inf, -float(len(labels) * self.weights @ np.log(self.weights))
        self.components = []
        for members in self.members:
            rows = xp.take(z, runner.to_device(members), axis=0) if len(self.members) > 1 else z
            # The mean of asinh z is one that far rows hardly move.
            start = xp.sinh(xp.mean(xp.asinh(xp.where(xp.isnan(rows), 0.0, rows)), axis=0))
            self.components.append(Component(Rows(runner, rows), start, rounding_variance))

    def sweep(self, active: Array) -> Array:
        for component in self.components:
            component.step()
        # At the optimum, rounding alone can raise the cost.
        self.cost = min(self.cost, self.constant_cost + sum(each.cost for each in self.components))
        return np.array([self.cost])

    def held_out(self) -> HeldOut:
        engine, xp, edges = self.runner.device, self.runner.device.xp, np.cumsum([0, *(b.count for b in self.blocks)])
        pairs = zip(self.components, self.members, strict=True)
        shrunk = [component.shrunk(members.searchsorted(edges)) for component, members in pairs]
        distances, half_log_dets = [], []
        for each in shrunk:
            found = [
                block.expected(take_items(engine, each.without_block, xp.full(1, number)))
                for number, block in enumerate(self.blocks)
            ]
            distances.append(xp.concat([block.distance_squared for block in found]))
            half_log_dets.append(xp.concat([block.half_log_det for block in found]))
        stacked, seen = xp.stack(distances), xp.concat([block.seen for block in self.blocks])
        logs = log_density(engine, stacked, seen, xp.stack(half_log_dets), xp.full(1, DOF))
        distance_squared, log_densities = engine.download([stacked.mT, logs.mT])
        return HeldOut(shrunk, distance_squared, log_densities + np.log(self.weights))


def fit(runner: Runner, x: Array, seed: int, schedule: Schedule) -> tuple[Model, Array, Outcome]:
    """The model of rows (N, D), and which rows were left out of it, whole or in part."""
    engine, xp, random = runner.device, runner.device.xp, np.random.default_rng(seed)
    has_values = ~xp.all(xp.isnan(x), axis=1)
    if (count := int(xp.count_nonzero(has_values))) < FEWEST_ROWS:
        reason = f"{count} rows with values cannot show what is normal. Send at least {FEWEST_ROWS}."
        raise refusal("degenerate_data", reason, "/x")
    screened = screen(runner, x[has_values], random)
    outliers = xp.zeros(x.shape[0], dtype=xp.bool)
    outliers[has_values] = screened.left_out | screened.lost_cells
    z, scales = screened.z[~screened.left_out], screened.scales

    split = _best_split(runner, z, screened.rounding_variance, random)
    varying = ~xp.isnan(z) & (scales.scale > 0)
    # The cost is for the data in its own units.
    log_scales = xp.log(xp.where(scales.scale > 0, scales.scale, 1.0))
    split.constant_cost += float(xp.sum(count_true(engine, varying.mT) * log_scales))
    outcome = converge([split], np.array([z.shape[0]]), schedule, runner.watch)
    return _calibrated(runner, scales, split, count_true(engine, varying)), outliers, outcome


def _best_split(runner: Runner, z: Array, rounding_variance: Array, random: np.random.Generator) -> Split:
    """One component, and one more at a time while that clearly predicts the held-out blocks better."""
    (count, dimension), xp = z.shape, runner.device.xp
    edges = np.linspace(0, count, min(BLOCKS, count) + 1).round().astype(int)
    blocks = [Rows(runner, z[start:stop, :]) for start, stop in pairwise(edges.tolist())]
    fewest = max(FEWEST_COMPONENT_ROWS, LEAST_COMPONENT_SHARE * count, dimension)

    def tried(labels: Array) -> tuple[Split, Array]:
        split = Split(runner, z, labels, rounding_variance, blocks)
        for _ in range(TRIAL_STEPS):
            split.sweep(np.ones(1, bool))
        split.cost = math.inf
        logs = np.logaddexp.reduce(split.held_out().log_density, axis=1)
        return split, np.add.reduceat(logs, edges[:-1]) / np.diff(edges)

    best, best_fits = tried(np.zeros(count, int))
    points = runner.to_host(xp.asinh(xp.where(xp.isnan(z), 0.0, z) / _local_spreads(runner, z)))
    for size in range(2, min(MOST_COMPONENTS, int(count / fewest)) + 1):
        labels = kmeans.nearest_centres(points, size, random, runner.watch.keep_going)
        groups = [np.flatnonzero(labels == label) for label in range(size)]
        # A group that lies within one block cannot be held out.
        if not all(len(rows) >= fewest and np.ptp(edges.searchsorted(rows[[0, -1]], "right")) for rows in groups):
            continue
        if not runner.watch.keep_going():
            break
        split, fits = tried(labels)
        gains = fits - best_fits
        if not gains.mean() > CLEAR_GAIN * gains.std(ddof=1) / math.sqrt(len(gains)):
            break
        best, best_fits = split, fits
    return best


def _local_spreads(runner: Runner, z: Array) -> Array:
    """About the sd of each column within its groups, to which the space between them adds nothing."""
    columns = (tally(runner.device, z[:, column]) for column in range(z.shape[1]))
    spreads = np.array([each.median_gap() * each.values.shape[0] / RANGE_PER_SD for each in columns])
    return runner.to_device(np.clip(spreads, LEAST_SPREAD, 1.0))


def _calibrated(runner: Runner, scales: Scales, split: Split, seen: Array) -> Model:
    """`seen` (N) counts each row's values in the columns that vary."""
    engine, xp, held_out = runner.device, runner.device.xp, split.held_out()
    own = np.take_along_axis(held_out.distance_squared, held_out.log_density.argmax(axis=1)[:, None], axis=1)
    degrees, factor = tail.fitted_student(own[:, 0], runner.to_host(seen))
    weights, dof, distances = engine.upload([split.weights, np.array([degrees]), held_out.distance_squared / factor])
    matrices = factor * xp.concat([each.whole.covariance.matrix() for each in held_out.components])
    components = Gaussian(xp.concat([each.whole.mean for each in held_out.components]), Dense(engine, matrices))
    varying = count_true(engine, scales.scale > 0)
    handicaps = tail.handicaps(engine, weights, components.covariance.half_log_det(), varying, dof)
    scores = xp.min(tail.component_scores(engine, distances, seen, dof, handicaps), axis=1)
    return Model(scales, weights, components, dof, tail.Tail(*engine.upload(tail.fitted_tail(runner.to_host(scores)))))
