"""k-means, on the host."""

import math
from collections.abc import Callable

import numpy as np

from gaussnode.engines.protocol import Array
from gaussnode.models.host import INDICES, MATRIX, VECTOR, WHOLE, host_step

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
) -> tuple[Array, Array]:
    """A label from 0 up for each column of (D, N), and their centres (K, D). Few distinct points get fewer labels."""
    points = np.ascontiguousarray(points)
    centres = points.T[_seeds(points, weights, seeds, random, keep_going)]
    for step in range(LLOYD_STEPS + 1):
        last, (labels, centres, totals) = centres, _centres(points, weights, _nearest(points, centres))
        if step == 1:
            centres = _merged_down(centres, totals, clusters)
        elif step and centres.tobytes() == last.tobytes():
            break
    return labels, centres


def nearest_centres(
    points: Array, size: int, random: np.random.Generator, keep_going: Callable[[], bool], runs: int = 1
) -> Array:
    """For each of the `points` (N, D), the nearest of up to `size` centres, from the best of `runs` on a sample."""
    rows, weights = sample_rows(len(points), None, random)
    sample = on_a_grid(np.ascontiguousarray(points[rows].T))
    found = [cluster(sample, weights, size, overseeded(size), random, keep_going) for _ in range(runs)]
    # The sum of squares within the clusters is the total less that of their centres.
    centres = max(found, key=lambda each: round(float(np.bincount(each[0]) @ np.vecdot(each[1], each[1])), 6))[1]
    return _nearest(points.T, centres)


def _seeds(
    points: Array, weights: Array, count: int, random: np.random.Generator, keep_going: Callable[[], bool]
) -> list[int]:
    """Greedy k-means++: draw a few candidates by squared distance, and keep the best."""
    chosen: list[int] = []
    norms, nearest, mass = np.einsum("dn,dn->n", points, points), np.full(len(weights), np.inf), weights.cumsum()
    while len(chosen) < count and (not chosen or (mass[-1] > 0 and keep_going())):
        seed, nearest, mass = _next_seed(points, norms, weights, random.random(2 + int(math.log(count))), nearest, mass)
        chosen.append(seed)
    return chosen


@host_step(MATRIX, *[VECTOR] * 5)
def _next_seed(
    points: Array, norms: Array, weights: Array, draws: Array, nearest: Array, mass: Array
) -> tuple[int, Array, Array]:
    """With each point's squared distance to the `nearest` seed, and the cumulative `mass` of those, once it is one."""
    best, least = 0, np.inf
    for draw in draws:
        candidate = min(int(np.searchsorted(mass, draw * mass[-1], "right")), len(mass) - 1)
        products = points[:, candidate].copy() @ points
        total = np.minimum(norms[candidate] + norms - 2 * products, nearest) @ weights
        if total < least:
            best, least = candidate, total
    # By differences, so that a copy of the seed is at exactly 0.
    distances = np.zeros(len(weights))
    for row in points:
        distances = distances + (row - row[best]) ** 2
    nearest = np.minimum(nearest, distances)
    return best, nearest, np.cumsum(weights * nearest)


def _nearest(points: Array, centres: Array) -> Array:
    """The first of the nearest `centres` (K, D) to each of the `points` (D, N). `argmax` is three times as slow."""
    closeness, from_last = centres @ points, np.arange(len(centres) - 1, -1, -1, dtype=np.int16)
    closeness -= 0.5 * np.vecdot(centres, centres)[:, None]
    places: Array = ((closeness == closeness.max(axis=0)) * from_last[:, None]).max(axis=0)
    return len(centres) - 1 - places.astype(np.int64)


@host_step(MATRIX, VECTOR, INDICES)
def _centres(points: Array, weights: Array, labels: Array) -> tuple[Array, Array, Array]:
    """The labels numbered again without those that have no weight, and the mean and the weight of each."""
    totals = np.bincount(labels, weights)
    used = np.nonzero(totals > 0)[0]
    centres = np.empty((len(used), len(points)))
    for column in range(len(points)):
        sums = np.bincount(labels, weights * points[column])
        for k, label in enumerate(used):
            centres[k, column] = sums[label] / totals[label]
    return labels if len(used) == len(totals) else np.searchsorted(used, labels), centres, totals[used]


@host_step(MATRIX, VECTOR, WHOLE)
def _merged_down(centres: Array, totals: Array, count: int) -> Array:
    """Ward's rule: join the pair that adds least to the sum of squares."""
    centres, totals = centres.copy(), totals.copy()
    left, ones = list(range(len(totals))), np.ones(centres.shape[1])
    while len(left) > count:
        least, first, second = np.inf, left[0], left[1]
        for at, a in enumerate(left):
            added = (centres - centres[a]) ** 2 @ ones / (1 / totals[a] + 1 / totals)
            for b in left[at + 1 :]:
                if added[b] < least:
                    least, first, second = added[b], a, b
        totals[first] += totals[second]
        np.add(centres[first], (centres[second] - centres[first]) * (totals[second] / totals[first]), centres[first])
        left.remove(second)
    kept: Array = centres[np.array(left)]
    return kept
