"""SciPy's BLAS and LAPACK on one large C-ordered matrix, with the GIL released.

`scipy.linalg`'s own wrappers hold the GIL, which would stall the event loop and every other thread.
Fortran sees a C-ordered matrix as its transpose, so our lower triangles are its upper ones.
"""

import ctypes
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numba.extending import get_cython_function_address

from gaussnode.engines.arrays import common_batch
from gaussnode.engines.kernels import layouts
from gaussnode.engines.protocol import Array

# The numbers in a slice of a wide matrix that QR takes at once, to stay in cache.
QR_SLICE = 2**15
QR_PANEL = 16


def _routine(library: str, name: str, arguments: int) -> Callable[..., None]:
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(address)

    def call(*values: Array | bytes | int | float) -> None:
        function(*[value.ctypes.data if isinstance(value, np.ndarray) else _by_reference(value) for value in values])

    return call


@lru_cache(maxsize=256, typed=True)
def _by_reference(value: bytes | int | float) -> object:
    if isinstance(value, bytes):
        return value
    return ctypes.byref(ctypes.c_int(value) if isinstance(value, int) else ctypes.c_double(value))


_lacpy = _routine("lapack", "dlacpy", 7)
_potrf = _routine("lapack", "dpotrf", 5)
_trtri = _routine("lapack", "dtrtri", 6)
_lauum = _routine("lapack", "dlauum", 5)
_tpqrt = _routine("lapack", "dtpqrt", 12)
_trsm = _routine("blas", "dtrsm", 11)
_trmm = _routine("blas", "dtrmm", 11)


def _stored(matrix: Array) -> tuple[Array, bool]:
    """A C-ordered array that holds the matrix or its transpose, and whether it is the transpose."""
    return (matrix.T, True) if matrix.flags.f_contiguous else (np.ascontiguousarray(matrix), False)


def cholesky(matrices: Array) -> Array:
    """Of a batch. A failed item has NaN at the pivot where LAPACK stopped."""
    # The upper triangle here is Fortran's lower one, for which OpenBLAS has the faster routine.
    size, status, upper = matrices.shape[1], np.zeros(1, np.intc), np.zeros(matrices.shape)
    for matrix, factor in zip(np.ascontiguousarray(matrices), upper, strict=True):
        _lacpy(b"L", size, size, matrix, size, factor, size)
        _potrf(b"L", size, factor, size, status)
        if status[0]:
            factor[status[0] - 1, status[0] - 1] = np.nan
    return upper.mT


def invert_lower(lower: Array) -> Array:
    """Of a batch, in row order, which is how points meet it."""
    size, status, inverses = lower.shape[1], np.zeros(1, np.intc), lower.copy()
    for inverse in inverses:
        _trtri(b"U", b"N", size, inverse, size, status)
        if status[0]:
            inverse.fill(np.nan)
    return inverses


def _triangular(routine: Callable[..., None], matrix: Array, is_lower: bool, columns: Array) -> Array:
    stored, transposed = _stored(matrix)
    triangle = b"U" if is_lower != transposed else b"L"
    result = columns.copy(order="K")
    size, count = result.shape
    if result.flags.f_contiguous:
        routine(b"L", triangle, b"N" if transposed else b"T", b"N", size, count, 1.0, stored, size, result, size)
    else:
        routine(b"R", triangle, b"T" if transposed else b"N", b"N", count, size, 1.0, stored, size, result, count)
    return result


def solve_triangular(matrix: Array, is_lower: bool, columns: Array) -> Array:
    return _triangular(_trsm, matrix, is_lower, columns)


def multiply_triangular(matrix: Array, is_lower: bool, columns: Array) -> Array:
    return _triangular(_trmm, matrix, is_lower, columns)


def triangular_gram(matrix: Array, is_lower: bool) -> Array:
    """matrix matrixᵀ, in a third of the work of a full one's."""
    # With the coordinates in reverse order, a lower triangle is an upper one.
    order = np.s_[::-1, ::-1] if is_lower else np.s_[:, :]
    upper, size = matrix[order].copy(), len(matrix)
    _lauum(b"L", size, upper, size, np.zeros(1, np.intc))
    layouts.mirror_upper(upper)
    return upper[order].copy() if is_lower else upper


def triangularise(root: Array) -> Array:
    """Householder QR of rootᵀ under a triangle of zeros, which makes it as safe as Gram-Schmidt in any order."""
    size, length = root.shape
    panel, step = min(size, QR_PANEL), max(2 * size, QR_SLICE // size)
    lower, reflectors, work = np.zeros((size, size)), np.empty(panel * size), np.empty(panel * size)
    for start in range(0, length, step):
        piece = root[:, start : start + step].copy()
        taken = piece.shape[1]
        _tpqrt(taken, size, 0, panel, lower, size, piece, taken, reflectors, panel, work, np.zeros(1, np.intc))
    lower *= np.where(lower.diagonal() < 0, -1.0, 1.0)
    return lower + 0.0


def each(routine: Callable[..., Array], shape: tuple[int, ...], *batches: Array) -> Array:
    """Apply a routine for single matrices to each item. `shape` is the result's, but for its batch."""
    count = common_batch(*batches)
    if count == 1 and all(shape):
        return routine(*(batch[0] for batch in batches))[None]
    results = np.empty((count, *shape[1:]))
    for item in range(count if results.size else 0):
        results[item] = routine(*(batch[item % len(batch)] for batch in batches))
    return results


def solve_each(lower: Array, columns: Array, transposed: bool) -> Array:
    factor = lower.mT if transposed else lower
    return each(lambda a, b: solve_triangular(a, not transposed, b), columns.shape, factor, columns)


def triangularise_each(root: Array) -> Array:
    return each(triangularise, (1, root.shape[1], root.shape[1]), root)
