"""k-means, on the host."""

import math
from collections.abc import Callable

import numpy as np

from gaussnode.engines.protocol import Array

SAMPLE_ROWS = 5000
LLOYD_STEPS = 5
# Up to this many clusters, seed half as many again and merge down: k-means++ alone can miss a cluster.
OVERSEEDED = 64


def sample_rows(count: int, weights: Array | None, random: np.random.Generator) -> tuple[Array, Array]:
    """Some rows, and weights for them that add up to those of all."""
    if count <= SAMPLE_ROWS:
        return np.arange(count), np.ones(count) if weights is None else weights
    total = count if weights is None else weights.sum()
    rows = random.choice(count, SAMPLE_ROWS, weights is not None, None if weights is None else weights / total)
    return np.sort(rows), np.full(SAMPLE_ROWS, total / SAMPLE_ROWS)


def on_a_grid(points: Array) -> Array:
    """Standardised points less their last digits, so that ties fall the same way whatever units the data came in."""
    rounded: Array = np.round(points * 2.0**24) / 2.0**24
    return rounded


def overseeded(clusters: int) -> int:
    return clusters + (clusters // 2 + 1) * (clusters <= OVERSEEDED)


def cluster(
    points: Array,
    weights: Array,
    clusters: int,
    seeds: int,
    random: np.random.Generator,
    keep_going: Callable[[], bool],
) -> Array:
    """A label from 0 up for each column of (D, N). There are fewer labels if there are too few distinct points."""
    centres = _seeds(points, weights, seeds, random, keep_going)
    for step in range(LLOYD_STEPS + 1):
        labels = (points.T @ centres - 0.5 * (centres * centres).sum(axis=0)).argmax(axis=1)
        totals = np.bincount(labels, weights)
        used = totals > 0
        centres = np.stack([np.bincount(labels, weights * row)[used] for row in points]) / totals[used]
        if step == 1:
            centres = _merge_down(centres, totals[used], clusters)
    result: Array = (np.cumsum(used) - 1)[labels]
    return result


def nearest_centres(
    points: Array, size: int, random: np.random.Generator, keep_going: Callable[[], bool], runs: int = 1
) -> Array:
    """For each of the `points` (N, D), the nearest of up to `size` centres, from the best of `runs` on a sample."""
    rows, weights = sample_rows(len(points), None, random)
    sample, found = on_a_grid(points[rows].T), []
    for _ in range(runs):
        labels = cluster(sample, weights, size, overseeded(size), random, keep_going)
        centres = np.stack([points[rows[labels == label]].mean(axis=0) for label in range(labels.max() + 1)])
        found.append((float(((sample.T - centres[labels]) ** 2).sum()), centres))
    centres = min(found, key=lambda each: round(each[0], 6))[1]
    nearest: Array = (points @ centres.T - 0.5 * (centres * centres).sum(axis=1)).argmax(axis=1)
    return nearest


def _seeds(
    points: Array, weights: Array, count: int, random: np.random.Generator, keep_going: Callable[[], bool]
) -> Array:
    """Greedy k-means++: draw a few candidates by squared distance, and keep the best."""
    norms = np.einsum("dn,dn->n", points, points)
    chosen: list[int] = []
    nearest, mass = np.full(len(weights), np.inf), weights
    while len(chosen) < count and (not chosen or (mass.sum() > 0 and keep_going())):
        cumulative = mass.cumsum()
        candidates = cumulative.searchsorted(cumulative[-1] * random.random(2 + int(math.log(count))), "right")
        candidates = candidates.clip(max=len(weights) - 1)
        distances = np.minimum(norms[candidates, None] - 2 * points[:, candidates].T @ points + norms, nearest)
        chosen.append(candidates[(distances @ weights).argmin()])
        deviations = points - points[:, chosen[-1], None]
        nearest = np.minimum(nearest, np.einsum("dn,dn->n", deviations, deviations))
        mass = weights * nearest
    return points[:, chosen]


def _merge_down(centres: Array, totals: Array, count: int) -> Array:
    """Ward's rule: join the pair that adds least to the sum of squares."""
    while len(totals) > count:
        gaps = ((centres[:, :, None] - centres[:, None]) ** 2).sum(axis=0)
        added = gaps / (1 / totals[:, None] + 1 / totals) + np.diag(np.full(len(totals), np.inf))
        first, second = np.unravel_index(added.argmin(), added.shape)
        totals[first] += totals[second]
        centres[:, first] += (centres[:, second] - centres[:, first]) * (totals[second] / totals[first])
        centres, totals = np.delete(centres, second, axis=1), np.delete(totals, second)
    return centres
