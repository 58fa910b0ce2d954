"""The CPU engine on NumPy and LAPACK alone. It needs no compiler, so it serves until the kernels are ready."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import scipy.special
from threadpoolctl import threadpool_limits

from gaussnode.engines import composed, lapack
from gaussnode.engines.arrays import common_batch
from gaussnode.engines.protocol import Array, Namespace, Triangle

T = TypeVar("T")

# The numbers in one temporary of a block: 1 MiB. Fewer, and Python dominates; more, and they leave the L3 cache.
BLOCK_NUMBERS = 2**17
# A matrix product needs about this many rows to reach its full rate, however wide they are.
PRODUCT_ROWS = 256
WIDE_BLOCK_NUMBERS = 2**18


class PlainEngine:
    name = "numpy"
    xp: Namespace = np
    special = scipy.special

    gram = composed.gram
    squared_norms = composed.squared_norms
    centred_sums = composed.centred_sums
    quadratic_features = composed.quadratic_features

    def __init__(self, threads: int = 1) -> None:
        # The threads here are the only ones: BLAS starting its own inside each would oversubscribe.
        threadpool_limits(1, user_api="blas")
        self.threads = threads

    def upload(self, arrays: Sequence[Array]) -> list[Array]:
        return list(arrays)

    download = upload

    def rows_per_block(self, width: int) -> int:
        width = max(width, 1)
        rows = max(BLOCK_NUMBERS // width, min(PRODUCT_ROWS, WIDE_BLOCK_NUMBERS // width), 1)
        # An odd multiple of a cache line keeps the lanes of neighbouring entries out of each other's cache sets.
        return (rows // 16 * 16 + 8) if rows >= 8 else rows

    def points_width(self, count: int, dimension: int) -> int:
        return count * dimension

    def arrange(self, block: Array) -> Array:
        return block

    def take(self, array: Array, items: Array) -> Array:
        # `numpy.take` is the faster, but first copies all of an array that is not in row order.
        return self.arrange(array.take(items, axis=0) if array.flags.c_contiguous else array[items])

    def store(self, target: Array, block: Array) -> None:
        target[...] = block

    def fuse(self, formula: Callable[..., T]) -> Callable[..., T]:
        return lambda *arrays: formula(np, *np.broadcast_arrays(*arrays))

    def diagonal(self, matrices: Array) -> Array:
        return matrices.diagonal(0, -2, -1)

    def is_symmetric(self, matrices: Array) -> bool:
        return bool((matrices == matrices.mT).all())

    def dot(self, left: Array, right: Array) -> Array:
        by_rows = left.size < 256 or (left.strides[-1] == 8 and left.shape[-1] >= 16)
        result: Array = np.vecdot(left, right) if by_rows else np.einsum("...i,...i", left, right)
        return result

    def matmul(self, left: Array, right: Array, triangle: Triangle = "") -> Array:
        result: Array = left @ right
        return result

    def cholesky(self, matrices: Array) -> Array:
        try:
            return np.linalg.cholesky(matrices)
        except np.linalg.LinAlgError:
            return lapack.cholesky(matrices)

    def invert_lower(self, lower: Array) -> Array:
        return self.solve_lower(lower, np.eye(lower.shape[1])[None])

    def solve_lower(self, lower: Array, columns: Array, transposed: bool = False) -> Array:
        count, (size, width) = common_batch(lower, columns), columns.shape[1:]
        if count <= size:
            return lapack.solve_each(lower, columns, transposed)
        solved = np.empty((count, size, width))
        factor, given, into = lower, columns, solved
        if transposed:
            # With the coordinates in reverse order, an upper triangle is a lower one.
            factor, given, into = lower.mT[:, ::-1, ::-1], columns[:, ::-1], solved[:, ::-1]
        for row in range(size):
            known = (factor[:, row, None, :row] @ into[:, :row])[:, 0]
            into[:, row] = (given[:, row] - known) / factor[:, row, row, None]
        return solved

    def triangularise(self, root: Array) -> Array:
        count, size, _ = root.shape
        return lapack.triangularise_each(root) if count <= size else composed.gram_schmidt(self, root)

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        return np.linalg.eigh(matrices)

    def svd(self, matrices: Array) -> tuple[Array, Array, Array]:
        return np.linalg.svd(matrices, full_matrices=matrices.shape[1] < matrices.shape[2])

    def sum_by_index(self, indices: Array, values: Array, length: int) -> Array:
        return np.bincount(indices, values, length)
