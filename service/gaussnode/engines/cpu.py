"""The NumPy engine: cache-sized blocks, spread over threads."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import scipy.special
from threadpoolctl import threadpool_limits

from gaussnode.engines import composed, lanes, lapack
from gaussnode.engines.fusion import fused
from gaussnode.maths.arrays import common_batch
from gaussnode.maths.elementwise import FUSED
from gaussnode.maths.engine import Array, Namespace

T = TypeVar("T")

# The numbers in one temporary of a block: half of a typical L2 cache. Fewer, and Python dominates.
BLOCK_NUMBERS = 2**16
# A matrix product needs about this many rows to reach its full rate, however wide they are.
PRODUCT_ROWS = 256
WIDE_BLOCK_NUMBERS = 2**18
# Matrices up to the first size always go to the lane kernels, and up to the second in a batch.
TINY, SMALL = 22, 48
# Rows with up to this many numbers are turned batch-last, so that NumPy's inner loops run along the batch.
SHORT_VECTOR = 48
# From this size a triangular product is faster than a full one.
TRIANGULAR_PAYS = 96
# OpenBLAS has a general product for few rows that is several times as fast as its symmetric one.
SYMMETRIC_PAYS = 20
# In seconds. On shorter tasks, threads lose more in passing the GIL than they gain.
SHORTEST_THREADED_TASK = 4e-4
_TRIANGLES = {"": lanes.FULL, "lower": lanes.LOWER, "upper": lanes.UPPER}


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
        self._local = threading.local()
        self._pool = ThreadPoolExecutor(threads, "gaussnode-block", self._start_worker) if threads > 1 else None

    def _start_worker(self) -> None:
        self._local.in_pool = True
        np.seterr(all="ignore")

    def upload(self, arrays: Sequence[Array]) -> list[Array]:
        return list(arrays)

    download = upload

    def rows_per_block(self, width: int) -> int:
        width = max(width, 1)
        rows = max(BLOCK_NUMBERS // width, min(PRODUCT_ROWS, WIDE_BLOCK_NUMBERS // width), 1)
        # An odd multiple of a cache line keeps the lanes of neighbouring entries out of each other's cache sets.
        return (rows // 16 * 16 + 8) if rows >= 16 else rows

    def arrange(self, block: Array) -> Array:
        if block.ndim == 1 or len(block) < 16 or max(block.shape[1:]) > SHORT_VECTOR or block.strides[0] <= 8:
            return block
        last = (*range(1, block.ndim), 0)
        turned = np.empty((*block.shape[1:], len(block)), block.dtype)
        if block.dtype == np.float64 and block.flags.c_contiguous:
            width = math.prod(block.shape[1:])
            lanes.transpose(block.reshape(len(block), width), turned.reshape(width, len(block)))
        else:
            turned[...] = block.transpose(last)
        return turned.transpose(-1, *range(block.ndim - 1))

    def store(self, target: Array, block: Array) -> None:
        turned = block.transpose(*range(1, block.ndim), 0)
        if block.ndim > 1 and block.shape == target.shape and block.dtype == np.float64 and turned.flags.c_contiguous:
            width = math.prod(block.shape[1:])
            lanes.transpose(turned.reshape(width, len(block)), target.reshape(len(block), width))
        else:
            target[...] = block

    def run_all(self, tasks: Sequence[Callable[[], T]]) -> Iterator[T]:
        waiting = deque(tasks)
        if self._pool is not None and len(tasks) > 1 and not hasattr(self._local, "in_pool"):
            yield from self._run_while_threads_pay(self._pool, waiting)
        yield from (task() for task in waiting)

    def _run_while_threads_pay(self, pool: ThreadPoolExecutor, waiting: deque[Callable[[], T]]) -> Iterator[T]:
        """Many short NumPy calls lose more in passing the GIL than threads gain, so time one task alone and compare."""
        alone = math.inf
        if len(waiting) > 4 * self.threads:
            started = time.perf_counter()
            yield waiting.popleft()()
            alone = time.perf_counter() - started
        # A few tasks at a time: results do not pile up, and one long request cannot fill the queue.
        running: deque[Future[T]] = deque()
        started, finished, paying = time.perf_counter(), 0, alone > SHORTEST_THREADED_TASK
        while running or (waiting and paying):
            while waiting and paying and len(running) <= self.threads:
                running.append(pool.submit(waiting.popleft()))
            yield running.popleft().result()
            finished += 1
            paying &= time.perf_counter() - started < alone * (finished + self.threads)

    def fuse(self, formula: Callable[..., T]) -> Callable[..., T]:
        return fused(formula)

    def diagonal(self, matrices: Array) -> Array:
        return matrices.diagonal(0, -2, -1)

    def dot(self, left: Array, right: Array) -> Array:
        along_memory = left.strides[-1] == 8 and left.shape[-1] >= 16
        sums: Array = np.vecdot(left, right) if along_memory or left.size < 64 else np.einsum("...i,...i", left, right)
        return sums

    def matmul(self, left: Array, right: Array, triangle: str = "") -> Array:
        count, (rows, inner), columns = common_batch(left, right), left.shape[1:], right.shape[2]
        if inner == 1:
            return left * right
        if count >= 8 and max(rows, inner, columns) <= SMALL and inner:
            return _small_products(left, right, triangle, count)
        if triangle and rows >= TRIANGULAR_PAYS and columns >= 8:
            return _each(lambda a, b: lapack.multiply_triangular(a, triangle == "lower", b), right.shape, left, right)
        if count == 1 and right.strides[1] == 8 and columns > 1:
            # Vectors that lie along memory stay so, for the sums over them that follow.
            return (right.mT @ left.mT).mT
        return left @ right

    def squared_norms(self, matrices: Array, triangle: str, centres: Array, rows: Array) -> Array:
        count = common_batch(matrices, centres)
        if rows.shape[1] > SHORT_VECTOR:
            return composed.squared_norms(self, matrices, triangle, centres, rows)
        norms, laid = np.empty((count, len(rows))), np.ascontiguousarray
        lanes.squared_norms(laid(matrices), _TRIANGLES[triangle], laid(centres), laid(rows.T), norms)
        return norms.T

    def norms_width(self, count: int, dimension: int) -> int:
        return count * dimension if dimension > SHORT_VECTOR else max(count, dimension)

    def gram(self, root: Array, triangle: str = "") -> Array:
        count, rows, inner = root.shape
        if count < 8 or max(rows, inner) > SMALL:
            return _each(_symmetric_product, (1, rows, rows), root)
        laid, products = _to_lanes(root), np.empty((rows, rows, count))
        lanes.row_products(laid, laid, _TRIANGLES[triangle], True, products)
        return products.transpose(2, 0, 1)

    def cholesky(self, matrices: Array) -> Array:
        if not _suits_lanes(matrices):
            return lapack.cholesky(matrices)
        laid = _to_lanes(matrices)
        lower = np.empty(laid.shape)
        lanes.cholesky(laid, lower)
        return lower.transpose(2, 0, 1)

    def invert_lower(self, lower: Array) -> Array:
        if not _suits_lanes(lower):
            return lapack.invert_lower(lower)
        laid = _to_lanes(lower)
        transposed = np.empty(laid.shape)
        lanes.invert_lower(laid, transposed)
        return transposed.transpose(2, 1, 0)

    def solve_lower(self, lower: Array, columns: Array, transposed: bool = False) -> Array:
        count = common_batch(lower, columns)
        if not _suits_lanes(lower, count) or columns.shape[2] > SMALL * count:
            factor = lower.mT if transposed else lower
            return _each(lambda a, b: lapack.solve_triangular(a, not transposed, b), columns.shape, factor, columns)
        vectors = _to_lanes(columns.mT, count)
        solutions = np.empty(vectors.shape)
        lanes.solve_lower(_to_lanes(lower, count), vectors, transposed, solutions)
        return solutions.transpose(2, 1, 0)

    def triangularise(self, root: Array) -> Array:
        count, rows, inner = root.shape
        if not _suits_lanes(root) or inner > 4 * SMALL * count:
            return _each(lapack.triangularise, (1, rows, rows), root)
        lower = np.zeros((rows, rows, count))
        lanes.triangularise(root.transpose(1, 2, 0).copy(), lower)
        return lower.transpose(2, 0, 1)

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        return np.linalg.eigh(matrices)

    def quadratic_features(self, columns: Array) -> Array:
        size, count = columns.shape
        features = np.empty(((size + 1) * (size + 2) // 2, count))
        lanes.quadratic_features(np.ascontiguousarray(columns), features)
        return features

    def sum_by_index(self, indices: Array, values: Array, length: int) -> Array:
        return np.bincount(indices, values, length)


def _suits_lanes(matrices: Array, count: int | None = None) -> bool:
    return bool(matrices.shape[1] <= (SMALL if (len(matrices) if count is None else count) >= 8 else TINY))


def _to_lanes(matrices: Array, count: int | None = None) -> Array:
    if count is not None and len(matrices) != count:
        matrices = np.broadcast_to(matrices, (count, *matrices.shape[1:]))
    return np.ascontiguousarray(matrices.transpose(1, 2, 0))


def _small_products(left: Array, right: Array, triangle: str, count: int) -> Array:
    # With one side shared, the batch-last layout makes the whole batch one matrix product.
    if len(left) == 1:
        flat: Array = left[0] @ _to_lanes(right).reshape(right.shape[1], -1)
        return flat.reshape(left.shape[1], right.shape[2], count).transpose(2, 0, 1)
    if len(right) == 1:
        stacked: Array = right[0].T @ _to_lanes(left)
        return stacked.transpose(2, 0, 1)
    products = np.empty((left.shape[1], right.shape[2], count))
    lanes.row_products(_to_lanes(left), _to_lanes(right.mT), _TRIANGLES[triangle], False, products)
    return products.transpose(2, 0, 1)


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
