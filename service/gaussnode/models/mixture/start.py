"""Where a mixture starts: a sample of the rows is cut into islands, and those by k-means, on the host."""

import numpy as np

from gaussnode.batching.blocks import Runner
from gaussnode.beliefs.summary import Summary
from gaussnode.engines.protocol import Array
from gaussnode.models import kmeans
from gaussnode.models.mixture.data import Data
from gaussnode.models.mixture.islands import islands

# A null borrows its value from the nearest of this many rows.
DONORS = 256
# Groups with fewer rows than this, on average, are too vague to be merged with the right neighbours.
GROUP_ROWS = 8
# Values further out than this many sds are drawn in, so that a few wild ones do not choose the directions searched.
LINEAR_REACH = 4.0
# A stray is FAR times as far out as three rows in four, with at most MOST_STRAYS rows within NEAR of that distance.
FAR, NEAR, MOST_STRAYS = 4.0, 1 / 3, 3


def first_summary(
    runner: Runner, data: Data, size: int, merges: bool, drops_strays: bool, random: np.random.Generator
) -> Summary:
    """Of at most `size` groups of the rows, and some spare ones if the fit `merges`."""
    rows, weights = kmeans.sample_rows(
        data.columns.shape[1], None if data.weights is None else runner.to_host(data.weights), random
    )
    sample = runner.to_host(runner.device.xp.take(data.columns, runner.to_device(rows), axis=1))
    sample = _without_nulls(sample, random) if data.groups else sample
    if drops_strays and (strays := _strays(sample)).any():
        sample, weights = sample.compress(~strays, axis=1), weights[~strays]
    points = kmeans.on_a_grid(LINEAR_REACH * np.arcsinh(sample / LINEAR_REACH))
    # With a sign of their own, ties fall the same way even if a column was negated.
    points *= np.where(points.sum(axis=1, keepdims=True) < 0, -1.0, 1.0)
    labels = islands(points, data.steps, min(size + merges, kmeans.OVERSEEDED), runner.watch.keep_going)
    seeds = kmeans.overseeded(size)
    if merges:
        size = seeds = min(seeds, max(int(data.total // GROUP_ROWS), labels.max() + 3))
    if labels.max() + 1 < size:
        # One more coordinate puts the islands too far apart for a centre to serve two.
        points = np.vstack([points, 100 * np.ptp(points, axis=1).sum() * labels])
        labels = kmeans.cluster(points, weights, size, min(seeds, len(weights)), random, runner.watch.keep_going)[0]
    groups = [
        _summary(sample.compress(ours, axis=1), weights[ours])
        for ours in labels == np.arange(labels.max() + 1)[:, None]
    ]
    return Summary(*map(np.array, zip(*groups, strict=True)))


def _without_nulls(columns: Array, random: np.random.Generator) -> Array:
    """Each null takes the value of a near row. A column's mean would lie between clusters, and look like another."""
    seen, donors = ~np.isnan(columns), random.permutation(columns.shape[1])[:DONORS]
    filled, present = np.where(seen, columns, 0.0), seen.astype(float)
    tamed = np.arcsinh(filled)
    squares = (tamed**2).T @ present[:, donors] - 2 * tamed.T @ tamed[:, donors] + present.T @ tamed[:, donors] ** 2
    # The mean over the columns that both have, and one more at the distance of two unrelated rows.
    distances = np.round((squares + 2) / (present.T @ present[:, donors] + 1), 9)
    for column, has in zip(filled, seen, strict=True):
        if has[donors].any():
            column[~has] = column[donors[np.where(has[donors], distances[~has], np.inf).argmin(axis=1)]]
    return filled


def _strays(columns: Array) -> Array:
    """Marks the rows that are far from the centre and from each other, which would each take a seed of k-means."""
    squares = np.einsum("dn,dn->n", columns, columns)
    usual = np.partition(squares, rank := 3 * len(squares) // 4)[rank]
    strays: Array = squares > FAR**2 * max(usual, 1.0)
    if not np.count_nonzero(strays):
        return strays
    far, own = columns[:, strays], squares[strays]
    neighbours = (own[:, None] - 2 * far.T @ far + own < NEAR**2 * own[:, None]).sum(axis=1)
    strays[strays] = neighbours <= MOST_STRAYS
    return strays


def _summary(columns: Array, weights: Array) -> tuple[Array, Array, Array]:
    total = weights.sum()
    mean = columns @ weights / total
    deviations = (columns - mean[:, None]) * np.sqrt(weights)
    return total, mean, deviations @ deviations.T
