"""Traces of products of covariances."""

from gaussnode.beliefs.covariance.base import Definite
from gaussnode.beliefs.covariance.diagonal import Diagonal
from gaussnode.engines.protocol import Array


def relative_trace(spread: Definite, noise: Definite) -> Array:
    """tr(noise⁻¹ spread) for each item, as a sum of squares."""
    engine = noise.engine
    if isinstance(spread, Diagonal) or isinstance(noise, Diagonal):
        return engine.dot(spread.diagonal(), noise.inverse.diagonal())
    whitened = noise.whiten_columns(spread.root())
    return engine.xp.sum(engine.dot(whitened, whitened), axis=-1)


def traces_of_all_pairs(rows: Definite, columns: Definite) -> tuple[Array, Array]:
    """tr(AₙBₖ) as (N, K), by one matrix product. Its terms can cancel, so it also gives a bound on their size."""
    xp, dimension = rows.engine.xp, rows.dimension
    size = xp.matmul(rows.diagonal(), columns.diagonal().mT)
    if isinstance(rows, Diagonal) or isinstance(columns, Diagonal):
        return size, size
    left, right = (xp.reshape(side.matrix(), (side.batch, dimension**2)) for side in (rows, columns))
    return xp.matmul(left, right.mT), size
