"""Matrix algebra that is built from an engine's own."""

from collections.abc import Callable

from gaussnode.engines.protocol import Array, Engine, Triangle


def outer(left: Array, right: Array) -> Array:
    return left[..., :, None] * right[..., None, :]


def diagonal_matrix(engine: Engine, diagonal: Array) -> Array:
    xp = engine.xp
    return xp.where(xp.eye(diagonal.shape[-1], dtype=xp.bool), diagonal[..., None], 0.0)


def symmetrised(matrices: Array) -> Array:
    # Halving first keeps the sum from overflowing.
    halves = 0.5 * matrices
    return halves + halves.mT


def weighted_gram(engine: Engine, columns: Array, weights: Array) -> Array:
    """Σ w·ccᵀ over the columns (B, D, n), with weights (B, 1, n) that are not negative."""
    return engine.gram(columns * engine.xp.sqrt(weights))


def take_coordinates(engine: Engine, array: Array, indices: Array) -> Array:
    """`array[:, indices]`, by a way that keeps the order of the axes in memory."""
    permute, rest = engine.xp.permute_dims, range(1, array.ndim)
    return permute(engine.xp.take(permute(array, (*rest, 0)), indices, axis=0), (len(rest), *range(len(rest))))


def take_submatrices(engine: Engine, matrices: Array, indices: Array) -> Array:
    """These rows and columns, likewise."""
    xp, (count, size, _), kept = engine.xp, matrices.shape, indices.shape[0]
    cells = xp.reshape(indices[:, None] * size + indices[None, :], (-1,))
    taken = take_coordinates(engine, xp.reshape(matrices, (count, size * size)), cells)
    return xp.reshape(taken, (count, kept, kept))


def on_vectors(engine: Engine, transform: Callable[[Array], Array], batch: int, vectors: Array) -> Array:
    """Apply a batch of linear maps to vectors, so that vectors which share a map meet it as one matrix."""
    if vectors.ndim == 3:
        permute = engine.xp.permute_dims
        return permute(transform(permute(vectors, (1, 2, 0))), (2, 0, 1))
    if batch == 1:
        return transform(vectors.mT[None, ...])[0, ...].mT
    return transform(vectors[..., None])[..., 0]


def matvec(engine: Engine, matrices: Array, vectors: Array, triangle: Triangle = "") -> Array:
    return on_vectors(engine, lambda columns: engine.matmul(matrices, columns, triangle), matrices.shape[0], vectors)
