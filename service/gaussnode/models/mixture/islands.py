"""Cutting rows into islands: groups with a nearly empty valley between them along some direction. On the host.

k-means goes by distance, so it misses a gap in one direction among many of noise, or across a strong correlation.
"""

import heapq
from collections.abc import Callable, Iterator

import numpy as np

from gaussnode.engines.protocol import Array

# A direction is judged by this many of its quantiles, and a valley against so many of their spacings on each side.
QUANTILES, SIDES = 128, (2, 4, 8, 12, 20, 32)
# The depth of a valley that counts, and of one that ends the search. A false cut is merged later.
LEAST_DEPTH, CERTAIN_DEPTH = 0.0, 20.0
# Directions are fitted within the leading principal components: at most this many, and one for every so many rows.
MOST_AXES, ROWS_PER_AXIS = 64, 8
PURSUIT_STEPS = 12
# An island is searched on at most this many of its rows.
SEARCHED_ROWS = 1024


def islands(points: Array, steps: Array, most: int, keep_going: Callable[[], bool]) -> Array:
    """A label from 0 up for each column of (D, N), whose rounding `steps` (D) are no valleys. The deepest go first."""
    labels, fresh, count = np.zeros(points.shape[1], np.int64), [0], 1
    cuts: list[tuple[float, int, Array]] = []
    while count < most and keep_going():
        for label in fresh:
            rows = np.flatnonzero(labels == label)
            depth, beyond = _deepest_cut(points[:, rows], steps)
            if depth > LEAST_DEPTH and 0 < beyond.sum() < len(rows):
                heapq.heappush(cuts, (-depth, label, rows[beyond]))
        if not cuts:
            break
        _, label, moved = heapq.heappop(cuts)
        labels[moved], fresh, count = count, [label, count], count + 1
    return labels


def _deepest_cut(points: Array, steps: Array) -> tuple[float, Array]:
    if points.shape[1] < ROWS_PER_AXIS:
        return 0.0, points[0] > 0
    searched = points[:, :: -(-points.shape[1] // SEARCHED_ROWS)]
    deepest = 0.0, points[0] > 0
    for directions in _directions(searched):
        depth, best, threshold = _deepest_valley(directions @ searched, np.sqrt(directions**2 @ steps**2))
        if depth > deepest[0]:
            deepest = depth, directions[best] @ points > threshold
        if depth > CERTAIN_DEPTH:
            break
    return deepest


def _directions(points: Array) -> Iterator[Array]:
    """As rows (M, D): the columns and the leading principal axes; then where a search leads from those axes."""
    dimension, count = points.shape
    centred = points - points.mean(axis=1, keepdims=True)
    variances, axes = np.linalg.eigh(centred @ centred.T / count)
    leading = np.flatnonzero(variances > 1e-12 * variances[-1])[::-1][: min(MOST_AXES, count // ROWS_PER_AXIS)]
    whitening = (axes[:, leading] / np.sqrt(variances[leading])).T
    yield np.concatenate([np.eye(dimension), whitening])
    if (size := len(leading)) < 2:
        return
    whitened = whitening @ centred
    # Noise misleads a search among many axes, so some searches keep to the first 2, 4, 6 and so on.
    allowed = np.concatenate([np.ones((size, size)), np.tri(size)[1:-1:2]])
    found = np.eye(size)[np.arange(len(allowed)) % size]
    for _ in range(PURSUIT_STEPS):
        # FastICA's step (Hyvärinen 1999), which leads to the directions that are least Gaussian.
        squashed = np.tanh(found @ whitened)
        found = squashed @ whitened.T - (count - (squashed * squashed).sum(axis=1))[:, None] * found
        found *= allowed
        found /= np.sqrt((found * found).sum(axis=1))[:, None] + 1e-300
    yield found @ whitening


def _deepest_valley(projections: Array, resolution: Array) -> tuple[float, int, float]:
    """Its depth, which of the `projections` (M, N) it is in, and where.

    With one mode, no stretch is thinner than both its neighbours. The depth is the log-likelihood ratio of a
    spacing having a density of its own, against having that of the thinner side, less what chance gives the
    best of so many spacings.
    """
    stride = -(-projections.shape[1] // QUANTILES)
    marks = np.sort(projections, axis=1)[:, stride // 2 :: stride]
    best, floor = (0.0, 0, 0.0), resolution[:, None] + 1e-9
    for side in SIDES:
        if marks.shape[1] < 2 * side + 2:
            break
        spans = marks[:, side:] - marks[:, :-side]
        gaps = marks[:, side + 1 : -side] - marks[:, side : -side - 1] - floor
        ratios = gaps / (np.maximum(spans[:, : -side - 1], spans[:, side + 1 :]) + floor)
        which, where = np.unravel_index(ratios.argmax(), ratios.shape)
        if (ratio := side * ratios[which, where]) > 1:
            depth = stride * ((2 * side + 1) * np.log((ratio + 2 * side) / (2 * side + 1)) - np.log(ratio))
            depth -= np.log(marks.size)
            best = max(best, (depth, int(which), marks[which, where + side : where + side + 2].mean()))
    return best
