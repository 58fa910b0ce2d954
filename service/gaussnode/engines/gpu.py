"""The CuPy engine. Importing this module needs CuPy."""

from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, TypeVar

import cupy
import cupyx.scipy.linalg
import cupyx.scipy.special
import scipy.special

from gaussnode.engines import composed, lapack
from gaussnode.engines.arrays import EPSILON, common_batch
from gaussnode.engines.protocol import Array, Triangle

T = TypeVar("T")

# The numbers in one temporary of a block: enough to fill the card, and 512 MiB.
BLOCK_NUMBERS = 2**26
# CuPy's batched QR is a loop over the batch, so a batch larger than this takes Gram-Schmidt in step.
QR_LOOP_LIMIT = 4
# CuPy's batched `eigh` and `svd` are Jacobi's method, for small matrices only. A vast batch overflows its workspace.
LARGEST_JACOBI, JACOBI_BATCH = 32, 2**18
# CuPy gives each sum of a reduction one block of threads, so a few sums longer than this go by a matrix product.
LONG_SUM = 2**14
# CuPy's `betainc` loses digits in proportion to its shapes: it keeps nine at a million.
LARGEST_BETA_SHAPE = 1e3


@cache
def fused(formula: Callable[..., T]) -> Callable[..., T]:
    def kernel(*arrays: Array) -> T:
        return formula(cupy, *arrays)

    compiled: Callable[..., T] = cupy.fuse(kernel_name=formula.__name__)(kernel)
    return compiled


def _to_device(array: Array) -> Array:
    """`cupy.asarray` would copy it through pinned memory, rounded up to a power of two and never given back."""
    copy: Array = cupy.empty(array.shape, array.dtype)
    copy.set(array)  # type: ignore[attr-defined]
    return copy


def _betainc(a: Array | float, b: Array | float, x: Array) -> Array:
    if not cupy.any(cupy.maximum(a, b) > LARGEST_BETA_SHAPE):
        result: Array = cupyx.scipy.special.betainc(a, b, x)
        return result
    return _to_device(scipy.special.betainc(*map(cupy.asnumpy, (a, b, x))))


class CupyEngine:
    name, threads = "cupy", 1
    xp = cupy
    special: Any = SimpleNamespace(**vars(cupyx.scipy.special) | {"betainc": _betainc})

    def upload(self, arrays: Sequence[Array]) -> list[Array]:
        return [_to_device(array) for array in arrays]

    def download(self, arrays: Sequence[Array]) -> list[Array]:
        return [cupy.asnumpy(array) for array in arrays]

    def rows_per_block(self, width: int) -> int:
        return max(1, BLOCK_NUMBERS // max(width, 1))

    def points_width(self, count: int, dimension: int) -> int:
        return count * dimension

    def arrange(self, block: Array) -> Array:
        return block

    def take(self, array: Array, items: Array) -> Array:
        return array.take(items, axis=0)

    def store(self, target: Array, block: Array) -> None:
        target[...] = block

    def fuse(self, formula: Callable[..., T]) -> Callable[..., T]:
        return lambda *arrays: fused(formula)(*cupy.broadcast_arrays(*arrays))

    def diagonal(self, matrices: Array) -> Array:
        return matrices.diagonal(0, -2, -1)

    def dot(self, left: Array, right: Array) -> Array:
        products = left * right
        length = products.shape[-1]
        result: Array = products @ cupy.ones(length) if length > LONG_SUM else products.sum(axis=-1)
        return result

    def matmul(self, left: Array, right: Array, triangle: Triangle = "") -> Array:
        if len(left) == len(right) == 1:
            result: Array = (left[0] @ right[0])[None]
            return result
        return left @ right

    def is_symmetric(self, matrices: Array) -> bool:
        return bool((matrices == matrices.mT).all())

    squared_norms = composed.squared_norms
    centred_sums = composed.centred_sums
    gram = composed.gram
    quadratic_features = composed.quadratic_features

    def cholesky(self, matrices: Array) -> Array:
        if not matrices.size:
            return matrices.copy()
        lower: Array = cupy.linalg.cholesky(matrices[0])[None] if len(matrices) == 1 else cupy.linalg.cholesky(matrices)
        # CuPy is silent about a failure and promises nothing of the factor, so check that it is one.
        # What is not is factorised again on the host, which finds the same pivot as the NumPy engine.
        diagonal = self.diagonal(matrices)
        rounding = 4 * (matrices.shape[-1] + 1) * EPSILON * diagonal
        sound = (self.diagonal(lower) > 0) & (abs(self.dot(lower, lower) - diagonal) <= rounding)
        failed = cupy.flatnonzero(~sound.all(axis=-1))
        if failed.size:
            lower[failed] = _to_device(lapack.cholesky(cupy.asnumpy(matrices[failed])))
        return lower

    def invert_lower(self, lower: Array) -> Array:
        return self.solve_lower(lower, cupy.eye(lower.shape[-1])[None])

    def solve_lower(self, lower: Array, columns: Array, transposed: bool = False) -> Array:
        count, (size, width) = common_batch(lower, columns), columns.shape[1:]
        if count * size * width == 0:
            result: Array = cupy.empty((count, size, width))
            return result

        def solve(factor: Array, right: Array) -> Array:
            options = {"trans": "T" if transposed else "N", "lower": True, "check_finite": False}
            result: Array = cupyx.scipy.linalg.solve_triangular(factor, right, **options)
            return result

        if len(lower) == 1:
            side_by_side = columns.transpose(1, 0, 2).reshape(size, count * width)
            return solve(lower[0], side_by_side).reshape(size, count, width).transpose(1, 0, 2)
        # The batched routine does not broadcast.
        return solve(lower, cupy.broadcast_to(columns, (count, size, width)))

    def triangularise(self, root: Array) -> Array:
        count, size, _ = root.shape
        if count > QR_LOOP_LIMIT:
            return composed.gram_schmidt(self, root)
        lower: Array = cupy.zeros((count, size, size))
        for item in range(count):
            # Zeros on top make Householder as safe as Gram-Schmidt, whatever the order of the columns.
            factor = cupy.linalg.qr(cupy.concatenate([lower[item], root[item].T]), mode="r").T
            lower[item] = factor * cupy.where(factor.diagonal() < 0, -1.0, 1.0) + 0.0
        return lower

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        count, size, _ = matrices.shape
        values, vectors = cupy.empty((count, size)), cupy.empty(matrices.shape)
        batches = [slice(start, start + JACOBI_BATCH) for start in range(0, count, JACOBI_BATCH)]
        for part in batches if size <= LARGEST_JACOBI else range(count):
            values[part], vectors[part] = cupy.linalg.eigh(matrices[part])
        return values, vectors

    def svd(self, matrices: Array) -> tuple[Array, Array, Array]:
        count, rows, columns = matrices.shape
        size = min(rows, columns)
        left, values = cupy.empty((count, rows, size)), cupy.empty((count, size))
        right = cupy.empty((count, columns, columns))
        batches = [slice(start, start + JACOBI_BATCH) for start in range(0, count, JACOBI_BATCH)]
        for part in batches if max(rows, columns) <= LARGEST_JACOBI else range(count):
            left[part], values[part], right[part] = cupy.linalg.svd(matrices[part], full_matrices=rows < columns)
        return left, values, right

    def sum_by_index(self, indices: Array, values: Array, length: int) -> Array:
        """`bincount` adds in whatever order its threads arrive, so its last bits differ from run to run."""
        order = cupy.argsort(indices)
        indices, values, reach = indices[order], values[order], 1
        # Each pass doubles the number of earlier values with its index that an entry has added up.
        while reach < len(values):
            values[reach:] += cupy.where(indices[reach:] == indices[:-reach], values[:-reach], 0.0)
            reach *= 2
        is_last = indices != cupy.concatenate([indices[1:], cupy.full(1, length)])
        sums: Array = cupy.zeros(length)
        sums[indices[is_last]] = values[is_last]
        return sums

    def is_healthy(self) -> bool:
        """False once an illegal access has poisoned the context, which only a new process mends."""
        try:
            # Unlike `synchronize`, this does not wait for the running kernels.
            _ = cupy.cuda.get_current_stream().done
        except cupy.cuda.runtime.CUDARuntimeError:
            return False
        return True

    def release_memory(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()
