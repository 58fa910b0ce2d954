"""The NumPy engine: cache-sized blocks, spread over threads."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import scipy.special
from threadpoolctl import threadpool_limits

from gaussnode.engines import composed, lapack
from gaussnode.engines.kernels import draws, layouts, panels, points, streams, tiles
from gaussnode.engines.kernels.fusion import fused
from gaussnode.engines.threads import Helpers
from gaussnode.maths.arrays import common_batch
from gaussnode.maths.elementwise import FUSED
from gaussnode.maths.engine import Array, Namespace, Sums

T = TypeVar("T")

# The numbers in one temporary of a block: 1 MiB. Fewer, and Python dominates; more, and they leave the L3 cache.
BLOCK_NUMBERS = 2**17
# A matrix product needs about this many rows to reach its full rate, however wide they are.
PRODUCT_ROWS = 256
WIDE_BLOCK_NUMBERS = 2**18
# However much work a point is, a block has this many, to repay reading the matrices and adding up the sums.
SHARE_ROWS = 1024
# Up to these sizes, a batch and a lone matrix are faster in the kernels than in LAPACK.
LARGEST_IN_LANES, LARGEST_ALONE = 176, 32
# Up to this size, a batch is factorised with no panel.
LARGEST_STREAMED = 10
# Past these, LAPACK's QR and BLAS's symmetric product are the faster.
LARGEST_GRAM_SCHMIDT, WIDEST_SUMMED = 58, 176
# Vectors with up to this many numbers are turned batch-last, so that NumPy's inner loops run along the batch.
SHORT_VECTOR = 48
# From this size a triangular product is faster than a full one: of a lone matrix, and in a batch.
TRIANGULAR_PAYS, SKIPPING_PAYS = 96, 24
# OpenBLAS has a general product for few rows that is several times as fast as its symmetric one.
SYMMETRIC_PAYS = 20
_TRIANGLES = {"": panels.FULL, "lower": panels.LOWER, "upper": panels.UPPER}
_NO_WEIGHTS = np.empty((1, 0))


class NumpyEngine:
    name = "numpy"
    xp: Namespace = np
    special = scipy.special

    def __init__(self, threads: int = 1) -> None:
        # The threads here are the only ones: BLAS starting its own inside each would oversubscribe.
        threadpool_limits(1, user_api="blas")
        for formula in FUSED:
            fused(formula)  # Compiled now, so that no request waits for it.
        self.threads = threads
        self._helpers = Helpers(threads - 1) if threads > 1 else None

    def upload(self, arrays: Sequence[Array]) -> list[Array]:
        return list(arrays)

    download = upload

    def rows_per_block(self, width: int) -> int:
        width = max(width, 1)
        rows = max(BLOCK_NUMBERS // width, min(PRODUCT_ROWS, WIDE_BLOCK_NUMBERS // width), 1)
        # An odd multiple of a cache line keeps the lanes of neighbouring entries out of each other's cache sets.
        return (rows // 16 * 16 + 8) if rows >= 8 else rows

    def arrange(self, block: Array) -> Array:
        # Larger matrices are turned only to go through the kernels, and a batch read whole may never do so.
        longest = LARGEST_IN_LANES if block.ndim == 3 and block.size <= 2 * WIDE_BLOCK_NUMBERS else SHORT_VECTOR
        if block.ndim == 1 or len(block) < 8 or block.strides[0] <= 8 or max(block.shape[1:]) > longest:
            return block
        return _turned(block)

    def take(self, array: Array, items: Array) -> Array:
        # `numpy.take` is the faster, but first copies all of an array that is not in row order.
        return self.arrange(array.take(items, axis=0) if array.flags.c_contiguous else array[items])

    def store(self, target: Array, block: Array) -> bool:
        if block.shape == target.shape and block.dtype == np.float64:
            if block.flags.c_contiguous:
                return layouts.copy(block.reshape(-1), target.reshape(-1))
            if block.strides[0] == 8:
                width = math.prod(block.shape[1:])
                turned = block.transpose(*range(1, block.ndim), 0).reshape(width, len(block))
                return layouts.transpose(turned, target.reshape(len(block), width), False)
        target[...] = block
        return False

    def store_outer(self, target: Array, vectors: Array) -> bool:
        if vectors.shape[1] == 1:
            return self.store(target, (vectors * vectors)[:, :, None])
        return points.outer_products(np.ascontiguousarray(vectors), target)

    def run_all(self, tasks: Sequence[Callable[[], T]]) -> Iterator[T]:
        return self._helpers.run_all(tasks) if self._helpers and len(tasks) > 1 else (task() for task in tasks)

    def fuse(self, formula: Callable[..., T]) -> Callable[..., T]:
        return fused(formula)

    def fuse_into(
        self, formula: Callable[..., Any], length: int, arrays: Sequence[Array], targets: dict[int, Array]
    ) -> Array:
        return fused(formula).into(length, arrays, targets)

    def diagonal(self, matrices: Array) -> Array:
        return matrices.diagonal(0, -2, -1)

    def is_symmetric(self, matrices: Array) -> bool:
        return layouts.is_symmetric(matrices if 8 in matrices.strides[::2] else np.ascontiguousarray(matrices))

    def log_diagonal_sums(self, matrices: Array) -> Array:
        if not _is_laid(matrices):
            return composed.log_diagonal_sums(self, matrices)
        sums = np.empty(len(matrices))
        streams.log_diagonal_sums(matrices, sums[:, None, None])
        return sums

    def least_determinant(self, lower: Array, matrices: Array) -> float:
        if _is_laid(lower) and _is_laid(matrices):
            return streams.least_determinant(lower, matrices)
        return composed.least_determinant(self, lower, matrices)

    def dot(self, left: Array, right: Array, triangle: str = "") -> Array:
        if left.size < 256 or (left.strides[-1] == 8 and left.shape[-1] >= 16):
            sums: Array = np.vecdot(left, right)
        elif left.ndim in (2, 3) and left.shape == right.shape and left.strides[0] == right.strides[0] == 8:
            sums = np.empty(left.shape[:-1], order="F")
            as_matrices = np.s_[:, None] if left.ndim == 2 else np.s_[:]
            streams.paired_products(
                left[as_matrices], right[as_matrices], _TRIANGLES[triangle], sums[as_matrices][..., None]
            )
        else:
            sums = np.einsum("...i,...i", left, right)
        return sums

    def matmul(self, left: Array, right: Array, triangle: str = "") -> Array:
        count, (rows, inner), columns = common_batch(left, right), left.shape[1:], right.shape[2]
        if count >= 8 and inner and max(rows, inner, columns) <= LARGEST_IN_LANES:
            return _batched_products(left, right, _TRIANGLES[triangle], count)
        if inner == 1:
            return left * right
        if triangle and rows >= TRIANGULAR_PAYS and columns >= 8:
            return _each(lambda a, b: lapack.multiply_triangular(a, triangle == "lower", b), right.shape, left, right)
        if count == 1 and right.strides[1] == 8 and columns > 1:
            # Vectors that lie along memory stay so, for the sums over them that follow.
            return (right.mT @ left.mT).mT
        return left @ right

    def squared_norms(self, matrices: Array, triangle: str, centres: Array, rows: Array) -> Array:
        norms = np.empty((common_batch(matrices, centres), len(rows)))
        if len(matrices) > 1 and _is_laid(matrices) and len(rows) > SHORT_VECTOR:
            # Batch-last, each entry of a matrix would be in a cache line of its own.
            matrices = np.ascontiguousarray(matrices)
        points.squared_norms(matrices, _TRIANGLES[triangle], centres, _either_way(rows), norms)
        return norms.T

    def points_width(self, count: int, dimension: int) -> int:
        # The kernels need no room for a point, so this only makes blocks of enough work to share among threads.
        return max(count, min(max(dimension // 8, count * dimension**2 // 512), BLOCK_NUMBERS // SHARE_ROWS))

    def centred_sums(self, rows: Array, centres: Array, weights: Array | None, full: bool) -> Sums:
        count, size = common_batch(rows, centres, *([] if weights is None else [weights])), rows.shape[2]
        if full and size > WIDEST_SUMMED:
            return _wide_sums(self, rows, centres, weights, count)
        sums = _batch_last(count, size + 1 if full else 2, size + 1)
        shares = _NO_WEIGHTS if weights is None else np.ascontiguousarray(weights)
        points.centred_sums(_either_way(rows), centres, shares, full, sums)
        return Sums(sums[:, 0, 0], sums[:, 0, 1:], sums[:, 1:, 1:])

    def gram(self, root: Array, triangle: str = "") -> Array:
        count, rows, inner = root.shape
        if not _suits_lanes(count, max(rows, inner)):
            if triangle and rows >= TRIANGULAR_PAYS:
                return _each(lambda each: lapack.triangular_gram(each, triangle == "lower"), root.shape, root)
            return _each(_symmetric_product, (1, rows, rows), root)
        laid, products = _laid(root), _batch_last(count, rows, rows)
        tiles.row_products(laid, laid, _TRIANGLES[triangle], True, 0.0, laid, products)
        return products

    def add_gram(self, base: Array, sign: float, root: Array) -> Array:
        count, (rows, inner) = common_batch(base, root), root.shape[1:]
        if not _suits_lanes(count, max(rows, inner)):
            return composed.add_gram(self, base, sign, root)
        laid, sums = _laid(root), _batch_last(count, rows, rows)
        tiles.row_products(laid, laid, panels.FULL, True, sign, _laid(base), sums)
        return sums

    def cholesky(self, matrices: Array) -> Array:
        count, size, _ = matrices.shape
        if not _suits_lanes(count, size):
            return lapack.cholesky(matrices)
        lower = _batch_last(count, size, size)
        (streams if size <= LARGEST_STREAMED else tiles).cholesky(_laid(matrices), lower)
        return lower

    def invert_lower(self, lower: Array) -> Array:
        count, size, _ = lower.shape
        if not _suits_lanes(count, size):
            return lapack.invert_lower(lower)
        inverse = _batch_last(count, size, size)
        tiles.invert_lower(_laid(lower), inverse.mT)
        return inverse

    def solve_lower(self, lower: Array, columns: Array, transposed: bool = False) -> Array:
        count, (size, width) = common_batch(lower, columns), columns.shape[1:]
        if not _suits_lanes(count, size if width == 1 else max(size, width)):
            factor = lower.mT if transposed else lower
            return _each(lambda a, b: lapack.solve_triangular(a, not transposed, b), columns.shape, factor, columns)
        solutions = _batch_last(count, size, width)
        factor, given, into = _laid(lower), _laid(columns).mT, solutions.mT
        if transposed:
            # With the coordinates in reverse order, an upper triangle is a lower one.
            factor, given, into = factor.mT[:, ::-1, ::-1], given[:, :, ::-1], into[:, :, ::-1]
        (streams if width == 1 else tiles).solve_lower(factor, given, into)
        return solutions

    def triangularise(self, root: Array) -> Array:
        count, rows, inner = root.shape
        if not _suits_lanes(count, max(rows, inner // 4)) or rows > LARGEST_GRAM_SCHMIDT:
            return _each(lapack.triangularise, (1, rows, rows), root)
        lower = _batch_last(count, rows, rows)
        tiles.triangularise(_laid(root), lower)
        return lower

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        return np.linalg.eigh(matrices)

    def quadratic_features(self, columns: Array) -> Array:
        size, count = columns.shape
        features = np.empty(((size + 1) * (size + 2) // 2, count))
        points.quadratic_features(np.ascontiguousarray(columns), features)
        return features

    def standard_normal(self, seed: int, count: int) -> Array:
        return draws.standard_normal(seed, count)

    def sum_by_index(self, indices: Array, values: Array, length: int) -> Array:
        return np.bincount(indices, values, length)


def _suits_lanes(count: int, size: int) -> bool:
    return size <= (LARGEST_IN_LANES if count >= 4 else LARGEST_ALONE)


def _batch_last(count: int, rows: int, columns: int) -> Array:
    if count == 1:
        return np.empty((1, rows, columns))
    # A vector that straddles two cache lines takes twice as long to load.
    memory, strides = np.empty(count * rows * columns + 7), (8, 8 * count * columns, 8 * count)
    return np.ndarray((count, rows, columns), np.float64, memory, layouts.bytes_to_line(memory), strides)


def _turned(block: Array) -> Array:
    count, width = len(block), math.prod(block.shape[1:])
    if block.dtype != np.float64 or not block.flags.c_contiguous:
        return np.moveaxis(np.moveaxis(block, 0, -1).copy(), -1, 0)
    turned = _batch_last(count, 1, width)[:, 0]
    layouts.transpose(block.reshape(count, width), turned.T, True)
    return turned.reshape(block.shape)


def _is_laid(matrices: Array) -> bool:
    return len(matrices) == 1 or matrices.strides[0] == 8


def _laid(matrices: Array) -> Array:
    """As the kernels take a batch: along memory, or one shared item."""
    if _is_laid(matrices):
        return matrices
    return matrices[:1] if matrices.strides[0] == 0 else _turned(matrices)


def _either_way(rows: Array) -> Array:
    return rows if 8 in rows.strides[-2:] else rows.copy()


def _wide_sums(engine: NumpyEngine, rows: Array, centres: Array, weights: Array | None, count: int) -> Sums:
    """An item at a time, so that only one item's deviations are held."""

    def item_of(array: Array, item: int) -> Array:
        result: Array = array[item % len(array)][None]
        return result

    size = rows.shape[2]
    sums = Sums(np.empty(count), np.empty((count, size)), np.empty((count, size, size)))
    for item in range(count):
        shares = None if weights is None else item_of(weights, item)
        one = composed.centred_sums(engine, item_of(rows, item), item_of(centres, item), shares, True)
        if count == 1:
            return one
        sums.total[item], sums.first[item], sums.second[item] = (each[0] for each in one)
    return sums


def _batched_products(left: Array, right: Array, triangle: int, count: int) -> Array:
    left, right = _laid(left), _laid(right)
    products = _batch_last(count, left.shape[1], right.shape[2])
    # With one side shared, the batch-last layout makes the whole batch a few matrix products. They skip no zeros.
    by_blas = len(left) != len(right) and not (triangle and min(right.shape[1:]) > SKIPPING_PAYS)
    if by_blas and len(left) == 1:
        np.matmul(left, right.transpose(2, 1, 0), out=products.transpose(2, 1, 0))
    elif by_blas:
        np.matmul(right.mT, left.transpose(1, 2, 0), out=products.transpose(1, 2, 0))
    elif right.shape[2] == 1:
        streams.paired_products(left, right.mT, triangle, products)
    else:
        tiles.row_products(left, right.mT, triangle, False, 0.0, left, products)
    return products


def _symmetric_product(root: Array) -> Array:
    # NumPy takes the symmetric BLAS routine only if it can use the array where it lies.
    laid = root if root.flags.forc else root.copy(order="K")
    if len(laid) > SYMMETRIC_PAYS:
        return laid @ laid.T
    product = laid @ laid.copy(order="K").T
    result: Array = np.maximum(product, product.T)
    return result


def _each(routine: Callable[..., Array], shape: tuple[int, ...], *batches: Array) -> Array:
    """Apply a routine for single matrices to each item. `shape` is the result's, but for its batch."""
    count = common_batch(*batches)
    if count == 1 and all(shape):
        return routine(*(batch[0] for batch in batches))[None]
    results = np.empty((count, *shape[1:]))
    for item in range(count if results.size else 0):
        results[item] = routine(*(batch[item % len(batch)] for batch in batches))
    return results
