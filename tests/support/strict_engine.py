"""A stand-in for a second device. Its arrays refuse to mix with the host's, or to do what is not standard."""

from functools import partial

import array_api_strict as strict
import numpy as np
import scipy.linalg
import scipy.special

from gaussnode.engines.protocol import Sums

DEVICE = strict.Device("device1")
CREATORS = {"arange", "asarray", "empty", "eye", "full", "ones", "zeros"}


def down(array):
    assert array.device == DEVICE
    return np.array(np.asarray(array.to_device(strict.Device("CPU_DEVICE"))))


def up(array):
    assert isinstance(array, np.ndarray | np.generic)
    return strict.asarray(np.array(array), device=DEVICE)


def on_host(function):
    def primitive(*arguments, **options):
        results = function(*(down(each) if hasattr(each, "device") else each for each in arguments), **options)
        return tuple(map(up, results)) if isinstance(results, tuple) else up(np.asarray(results))

    return staticmethod(primitive)


class Namespace:
    def __getattr__(self, name):
        found = getattr(strict, name)
        if name == "empty":
            return lambda shape, dtype=strict.float64: strict.full(shape, 12345, dtype=dtype, device=DEVICE)
        return partial(found, device=DEVICE) if name in CREATORS else found


class Special:
    def __getattr__(self, name):
        return on_host(getattr(scipy.special, name))


def cholesky(matrices):
    lower = np.zeros(matrices.shape)
    for j in range(matrices.shape[-1]):
        column = matrices[:, j:, j] - np.einsum("bik,bk->bi", lower[:, j:, :j], lower[:, j, :j])
        lower[:, j:, j] = column / np.sqrt(np.where(column[:, :1] > 0, column[:, :1], np.nan))
    return lower


def solve_lower(lower, columns, transposed=False):
    if transposed:
        return solve_lower(lower.mT[:, ::-1, ::-1], columns[:, ::-1])[:, ::-1]
    solved = np.zeros(np.broadcast_shapes(lower.shape[:1], columns.shape[:1]) + columns.shape[1:])
    for i in range(lower.shape[-1]):
        solved[:, i] = (columns[:, i] - (lower[:, i, :i, None] * solved[:, :i]).sum(axis=1)) / lower[:, i, i, None]
    return solved


def triangularise(root):
    count, size, _ = root.shape
    lower = np.linalg.qr(np.concatenate([np.zeros((count, size, size)), root.mT], axis=1), mode="r").mT
    return lower * np.where(lower.diagonal(0, 1, 2) < 0, -1.0, 1.0)[:, None, :]


def require_triangle(matrices, triangle):
    if triangle:
        assert not np.nan_to_num(np.triu(matrices, 1) if triangle == "lower" else np.tril(matrices, -1)).any()


def dot(left, right):
    return (left * right).sum(axis=-1)


def matmul(left, right, triangle=""):
    assert left.ndim == right.ndim == 3
    require_triangle(left, triangle)
    return left @ right


def gram(root, triangle=""):
    product = matmul(root, root.mT, triangle)
    return np.tril(product) + np.tril(product, -1).mT


def squared_norms(matrices, triangle, centres, rows):
    columns = rows.T - centres[:, :, None]
    mapped = solve_lower(matrices, columns) if triangle == "inverse of lower" else matmul(matrices, columns, triangle)
    norms = (mapped**2).sum(axis=1).T
    return np.where(np.isnan(norms), np.inf, norms)


def centred_sums(rows, centres, weights, full):
    weights = np.ones((1, rows.shape[1])) if weights is None else weights
    deviations = np.where(weights[..., None] > 0, rows - centres[:, None, :], 0.0)
    weighted = weights[..., None] * deviations
    products = np.tril(weighted.mT @ deviations) + np.tril(weighted.mT @ deviations, -1).mT
    total = np.broadcast_to(weights.sum(axis=1), len(deviations))
    return total, weighted.sum(axis=1), products if full else products.diagonal(0, 1, 2)[:, None]


def quadratic_features(columns):
    rows, others = np.tril_indices(len(columns))
    return np.concatenate([np.ones((1, columns.shape[1])), columns, columns[rows] * columns[others]])


class StrictEngine:
    name, threads = "cupy", 1
    xp = Namespace()
    special = Special()

    diagonal = on_host(lambda matrices: matrices.diagonal(0, -2, -1))
    dot = on_host(dot)
    matmul = on_host(matmul)
    gram = on_host(gram)
    cholesky = on_host(cholesky)
    invert_lower = on_host(lambda lower: solve_lower(lower, np.eye(lower.shape[-1])[None]))
    solve_lower = on_host(solve_lower)
    triangularise = on_host(triangularise)
    eigh = on_host(lambda matrices: tuple(np.linalg.eigh(matrices)))
    svd = on_host(lambda matrices: tuple(np.linalg.svd(matrices, matrices.shape[1] < matrices.shape[2])))
    quadratic_features = on_host(quadratic_features)
    sum_by_index = on_host(np.bincount)

    def __init__(self):
        self.uploads, self.downloads = [], []

    def upload(self, arrays):
        self.uploads.append(sum(array.size for array in arrays))
        return [up(array) for array in arrays]

    def download(self, arrays):
        self.downloads.append(sum(array.size for array in arrays))
        return [down(array) for array in arrays]

    def rows_per_block(self, width):
        return max(1, 2**20 // max(width, 1))

    def points_width(self, count, dimension):
        return count * dimension

    def arrange(self, block):
        return block

    def take(self, array, items):
        return strict.take(array, items, axis=0)

    def store(self, target, block):
        target[...] = block

    def squared_norms(self, matrices, kind):
        return partial(on_host(squared_norms), matrices, kind)

    def is_symmetric(self, matrices):
        return bool((down(matrices) == down(matrices).mT).all())

    def centred_sums(self, *arguments):
        return Sums(*on_host(centred_sums)(*arguments))

    def fuse(self, formula):
        def kernel(*arrays):
            assert all(array.device == DEVICE for array in arrays)
            return formula(self.xp, *strict.broadcast_arrays(*arrays))

        return kernel

    def is_healthy(self):
        return True

    def release_memory(self):
        pass
