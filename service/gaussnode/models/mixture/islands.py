"""Cutting rows into islands: groups with a nearly empty valley between them along some direction. On the host.

k-means goes by distance, so it misses a gap in one direction among many of noise, or across a strong correlation.
"""

import heapq
from collections.abc import Callable, Iterator

import numpy as np

from gaussnode.engines.protocol import Array
from gaussnode.models.host import MATRIX, VECTOR, host_step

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
            depth, beyond = _deepest_cut(points.take(rows, axis=1), steps)
            if depth > LEAST_DEPTH and 0 < np.count_nonzero(beyond) < len(rows):
                heapq.heappush(cuts, (-depth, label, rows[beyond]))
        if not cuts:
            break
        _, label, moved = heapq.heappop(cuts)
        labels[moved], fresh, count = count, [label, count], count + 1
    return labels


def _deepest_cut(points: Array, steps: Array) -> tuple[float, Array]:
    if points.shape[1] < ROWS_PER_AXIS:
        return 0.0, points[0] > 0
    searched = np.ascontiguousarray(points[:, :: -(-points.shape[1] // SEARCHED_ROWS)])
    deepest = 0.0, points[0] > 0
    for directions in _directions(searched):
        projections = directions @ searched
        projections.sort()
        depth, best, threshold = _deepest_valley(projections, directions, steps)
        if depth > deepest[0]:
            deepest = depth, directions[best] @ points > threshold
        if depth > CERTAIN_DEPTH:
            break
    return deepest


def _directions(points: Array) -> Iterator[Array]:
    """As rows (M, D): the columns and the leading principal axes; then where a search leads from those axes."""
    directions, whitened = _principal_axes(points)
    yield directions
    if len(whitened) >= 2:
        yield _pursued(whitened) @ directions[len(points) :]


@host_step(MATRIX)
def _principal_axes(points: Array) -> tuple[Array, Array]:
    """The columns and then the leading axes, as rows; and the points on those axes, each with a variance of 1."""
    dimension, count = points.shape
    centred = points - (points @ np.full(count, 1 / count)).reshape(-1, 1)
    scatters, axes = np.linalg.eigh(centred @ centred.T)
    size = min(np.sum(scatters > 1e-12 * scatters[-1]), MOST_AXES, count // ROWS_PER_AXIS)
    directions = np.eye(dimension + size, dimension)
    for axis in range(size):
        np.multiply(axes[:, -1 - axis], np.sqrt(count / scatters[-1 - axis]), directions[dimension + axis])
    return directions, directions[dimension:] @ centred


@host_step(MATRIX)
def _pursued(whitened: Array) -> Array:
    """FastICA (Hyvärinen 1999) from each axis, which leads to the directions that are least Gaussian.

    Noise misleads a search among many axes, so more searches keep to the first 2, 4, 6 and so on.
    """
    size, ones = len(whitened), np.ones(whitened.shape[1])
    found, allowed = np.zeros((size + (size - 1) // 2, size)), np.zeros((size + (size - 1) // 2, size))
    for search in range(len(found)):
        found[search, search % size] = 1.0
        allowed[search, : size if search < size else 2 * (search - size + 1)] = 1.0
    for _ in range(PURSUIT_STEPS):
        # u/√(1 + u²) has the shape of the usual tanh, and compiles to a tenth of its time.
        projected = found @ whitened
        damping = 1 / np.sqrt(1 + projected * projected)
        slopes = (damping * damping * damping) @ ones
        found = ((projected * damping) @ whitened.T - slopes.reshape(-1, 1) * found) * allowed
        found = found / (np.sqrt((found * found) @ ones[:size]) + 1e-300).reshape(-1, 1)
    return found


@host_step(MATRIX, MATRIX, VECTOR)
def _deepest_valley(projections: Array, directions: Array, steps: Array) -> tuple[float, int, float]:
    """Its depth, which of the sorted `projections` (M, N) on the `directions` it is in, and where.

    With one mode, no stretch is thinner than both its neighbours. The depth is the log-likelihood ratio of a
    spacing having a density of its own, against having that of the thinner side, less what chance gives the
    best of so many spacings.
    """
    stride = -(-projections.shape[1] // QUANTILES)
    marks, best = np.ascontiguousarray(projections[:, stride // 2 :: stride].T), (0.0, 0, 0.0)
    floor = np.sqrt((directions * directions) @ (steps * steps)) + 1e-9
    for side in SIDES:
        if len(marks) < 2 * side + 2:
            break
        spans, gaps = marks[side:] - marks[:-side], marks[side + 1 : -side] - marks[side : -side - 1]
        ratios = (gaps - floor) / (np.maximum(spans[: -side - 1], spans[side + 1 :]) + floor)
        where, which = divmod(np.argmax(ratios), len(floor))
        ratio = max(side * np.max(ratios), 1.0)
        depth = stride * ((2 * side + 1) * np.log((ratio + 2 * side) / (2 * side + 1)) - np.log(ratio))
        depth -= np.log(marks.size)
        if depth > best[0]:
            best = depth, int(which), (marks[where + side, which] + marks[where + side + 1, which]) / 2
    return best
