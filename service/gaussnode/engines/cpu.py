"""The NumPy engine with its kernels: cache-sized blocks, spread over threads."""

import math

import numpy as np

from gaussnode.engines import matrices as on_matrices
from gaussnode.engines.arrays import common_batch
from gaussnode.engines.batch_last import empty_batch, turn
from gaussnode.engines.kernels import layouts, points
from gaussnode.engines.kernels.fusion import fused
from gaussnode.engines.kernels.panels import TILE
from gaussnode.engines.kernels.vectors import LANES
from gaussnode.engines.matrices import LARGEST_IN_LANES, TRIANGLES
from gaussnode.engines.plain import BLOCK_NUMBERS, WIDE_BLOCK_NUMBERS, PlainEngine
from gaussnode.engines.protocol import Array, LinearMap, Norms, Sums

# However much work a point is, a block has this many, to repay reading the matrices and adding up the sums.
SHARE_ROWS = 1024
# Vectors with up to this many numbers are turned batch-last, so that NumPy's inner loops run along the batch.
SHORT_VECTOR = 48
# Past this many columns, their products are summed faster with a coordinate to each lane.
WIDEST_SUMMED = 176
# Every few points meet all the matrices that the kernel is given, so it gets no more than stay in the cache.
CACHED_NUMBERS = 2**20
_NO_WEIGHTS = np.empty((1, 0))


class NumpyEngine(PlainEngine):
    fuse = staticmethod(fused)
    is_symmetric = staticmethod(on_matrices.is_symmetric)
    matmul = staticmethod(on_matrices.matmul)
    gram = staticmethod(on_matrices.gram)
    cholesky = staticmethod(on_matrices.cholesky)
    invert_lower = staticmethod(on_matrices.invert_lower)
    solve_lower = staticmethod(on_matrices.solve_lower)
    triangularise = staticmethod(on_matrices.triangularise)

    def arrange(self, block: Array) -> Array:
        # Larger matrices are turned only to go through the kernels, and a batch read whole may never do so.
        longest = LARGEST_IN_LANES if block.ndim == 3 and block.size <= 2 * WIDE_BLOCK_NUMBERS else SHORT_VECTOR
        if block.ndim == 1 or len(block) < 8 or block.strides[0] <= 8 or max(block.shape[1:]) > longest:
            return block
        return turn(block)

    def store(self, target: Array, block: Array) -> None:
        if block.shape == target.shape and block.dtype == np.float64 and block.strides[0] == 8 and target[0].size > 1:
            width = math.prod(block.shape[1:])
            turned = block.transpose(*range(1, block.ndim), 0).reshape(width, len(block))
            layouts.transpose(turned, target.reshape(len(block), width), False)
        else:
            target[...] = block

    def squared_norms(self, matrices: Array, kind: LinearMap) -> Norms:
        # In any other order, each entry of a row may be in a cache line of its own.
        in_row_order = np.ascontiguousarray(matrices)

        def of_rows(centres: Array, rows: Array) -> Array:
            norms = np.empty((common_batch(matrices, centres), len(rows)))
            laid, step = _along_memory(rows), max(CACHED_NUMBERS // rows.shape[1] ** 2, 1)
            for items in (slice(start, start + step) for start in range(0, len(norms), step)):
                maps, own = (each if len(each) == 1 else each[items] for each in (in_row_order, centres))
                points.squared_norms(maps, TRIANGLES[kind], own, laid, norms[items])
            return norms.T

        return of_rows

    def points_width(self, count: int, dimension: int) -> int:
        # The kernels need no room for a point, so this only makes blocks of enough work to share among threads.
        return max(count, min(max(dimension // 8, count * dimension**2 // 512), BLOCK_NUMBERS // SHARE_ROWS))

    def centred_sums(self, rows: Array, centres: Array, weights: Array | None, full: bool) -> Sums:
        count, size = common_batch(rows, centres, *([] if weights is None else [weights])), rows.shape[2]
        if full and count and size > WIDEST_SUMMED:
            return _wide_sums(rows, centres, weights, count)
        sums = empty_batch(count, size + 1 if full else 2, size + 1)
        shares = _NO_WEIGHTS if weights is None else np.ascontiguousarray(weights)
        points.centred_sums(_along_memory(rows), centres, shares, full, sums)
        return Sums(sums[:, 0, 0], sums[:, 0, 1:], sums[:, 1:, 1:])

    def quadratic_features(self, columns: Array) -> Array:
        size, count = columns.shape
        features = np.empty(((size + 1) * (size + 2) // 2, count))
        points.quadratic_features(np.ascontiguousarray(columns), features)
        return features


def _along_memory(rows: Array) -> Array:
    return rows if 8 in rows.strides[-2:] else rows.copy()


def _wide_sums(rows: Array, centres: Array, weights: Array | None, count: int) -> Sums:
    size, tile = rows.shape[2], TILE * LANES
    padded, shares = (size // tile + 1) * tile, _NO_WEIGHTS if weights is None else weights
    inputs = [each if each.strides[-1] == 8 else each.copy() for each in (rows, centres)] + [shares]
    # A longer row keeps the rows out of each other's cache sets.
    sums = np.zeros((count, padded, padded + LANES))
    for item, own in enumerate(sums):
        points.wide_sums(*(each[item % len(each)] for each in inputs), own)
        layouts.mirror_upper(own[:size, :size])
    # The kernel takes the root of each weight, which would leave a count of rows inexact.
    total = sums[:, size, size] if weights is None else np.broadcast_to(weights.sum(axis=1), count)
    return Sums(total, sums[:, :size, size], sums[:, :size, :size])
