"""The NumPy engine's primitives on batches of matrices. Each chooses among a kernel, NumPy and LAPACK by size."""

import numpy as np

from gaussnode.engines import lapack
from gaussnode.engines.arrays import common_batch
from gaussnode.engines.batch_last import empty_batch, lay
from gaussnode.engines.kernels import layouts, panels, points, streams, tiles
from gaussnode.engines.protocol import Array, Triangle

# Up to these sizes, a batch and a lone matrix are faster in the kernels than in LAPACK.
LARGEST_IN_LANES, LARGEST_ALONE = 176, 32
# Up to this size, a batch is factorised with no panel.
LARGEST_STREAMED = 10
# Past this, LAPACK's QR is the faster.
LARGEST_GRAM_SCHMIDT = 58
# From this size, a lone triangular product is faster than a full one.
TRIANGULAR_PAYS = 96
TRIANGLES = {"": panels.FULL, "lower": panels.LOWER, "upper": panels.UPPER, "inverse of lower": points.SOLVE}


def is_symmetric(matrices: Array) -> bool:
    return bool(layouts.is_symmetric(matrices if 8 in matrices.strides[::2] else np.ascontiguousarray(matrices)))


def matmul(left: Array, right: Array, triangle: Triangle = "") -> Array:
    count, (rows, inner), columns = common_batch(left, right), left.shape[1:], right.shape[2]
    if count >= 8 and inner and max(rows, inner, columns) <= LARGEST_IN_LANES:
        return _batched_products(left, right, TRIANGLES[triangle], count)
    if triangle and rows >= TRIANGULAR_PAYS and columns >= 8:
        return lapack.each(lambda a, b: lapack.multiply_triangular(a, triangle == "lower", b), right.shape, left, right)
    return left @ right


def gram(root: Array, triangle: Triangle = "") -> Array:
    count, rows, inner = root.shape
    if not _suits_lanes(count, max(rows, inner)):
        if triangle and rows >= TRIANGULAR_PAYS:
            return lapack.each(lambda each: lapack.triangular_gram(each, triangle == "lower"), root.shape, root)
        return lapack.each(_symmetric_product, (1, rows, rows), root)
    laid, products = lay(root), empty_batch(count, rows, rows)
    tiles.row_products(laid, laid, TRIANGLES[triangle], True, products)
    return products


def cholesky(matrices: Array) -> Array:
    count, size, _ = matrices.shape
    if not _suits_lanes(count, size):
        return lapack.cholesky(matrices)
    lower = empty_batch(count, size, size)
    (streams if size <= LARGEST_STREAMED else tiles).cholesky(lay(matrices), lower)
    return lower


def invert_lower(lower: Array) -> Array:
    count, size, _ = lower.shape
    if not _suits_lanes(count, size):
        return lapack.invert_lower(lower)
    inverse = empty_batch(count, size, size)
    tiles.invert_lower(lay(lower), inverse.mT)
    return inverse


def solve_lower(lower: Array, columns: Array, transposed: bool = False) -> Array:
    count, (size, width) = common_batch(lower, columns), columns.shape[1:]
    if not _suits_lanes(count, size if width == 1 else max(size, width)):
        return lapack.solve_each(lower, columns, transposed)
    solutions = empty_batch(count, size, width)
    factor, given, into = lay(lower), lay(columns).mT, solutions.mT
    if transposed:
        # With the coordinates in reverse order, an upper triangle is a lower one.
        factor, given, into = factor.mT[:, ::-1, ::-1], given[:, :, ::-1], into[:, :, ::-1]
    (streams if width == 1 else tiles).solve_lower(factor, given, into)
    return solutions


def triangularise(root: Array) -> Array:
    count, rows, inner = root.shape
    if not _suits_lanes(count, max(rows, inner // 4)) or rows > LARGEST_GRAM_SCHMIDT:
        return lapack.triangularise_each(root)
    lower = empty_batch(count, rows, rows)
    tiles.triangularise(lay(root), lower)
    return lower


def _suits_lanes(count: int, size: int) -> bool:
    return size <= (LARGEST_IN_LANES if count >= 4 else LARGEST_ALONE)


def _batched_products(left: Array, right: Array, triangle: int, count: int) -> Array:
    left, right = lay(left), lay(right)
    products = empty_batch(count, left.shape[1], right.shape[2])
    # With one side shared, the batch-last layout makes the whole batch a few matrix products.
    by_blas = len(left) != len(right)
    if by_blas and len(left) == 1:
        np.matmul(left, right.transpose(2, 1, 0), out=products.transpose(2, 1, 0))
    elif by_blas:
        np.matmul(right.mT, left.transpose(1, 2, 0), out=products.transpose(1, 2, 0))
    elif right.shape[2] == 1:
        streams.times_vectors(left, right.mT, products)
    else:
        tiles.row_products(left, right.mT, triangle, False, products)
    return products


def _symmetric_product(root: Array) -> Array:
    # NumPy takes the symmetric BLAS routine only if it can use the array where it lies.
    laid = root if root.flags.forc else root.copy(order="K")
    return laid @ laid.T
