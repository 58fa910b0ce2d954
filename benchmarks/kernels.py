"""Why small matrices have Numba kernels: the same blocks through them and through NumPy."""

import numpy as np

from benchmarks.timing import heading, milliseconds, row


def _cholesky_by_columns(matrices):
    """NumPy's best for tiny matrices: a loop over the columns, vectorised along the batch."""
    lower = np.zeros_like(matrices)
    for j in range(matrices.shape[-1]):
        column = matrices[:, j:, j] - np.einsum("bik,bk->bi", lower[:, j:, :j], lower[:, j, :j])
        lower[:, j:, j] = column / np.sqrt(column[:, :1])
    return lower


def table(cases, engine):
    heading("One block of Cholesky factorisations (ms)", "N × D", "numpy.linalg", "NumPy along the batch", "kernel")
    for size in (cases.between(3, 6), cases.between(12, 32)):
        matrices = cases.gaussians((engine.rows_per_block(size**2),), size)[1]
        ways = (
            (np.linalg.cholesky, matrices),
            *((way, engine.arrange(matrices)) for way in (_cholesky_by_columns, engine.cholesky)),
        )
        row(
            f"{len(matrices):,} × {size}",
            *(milliseconds(lambda way=way, block=block: way(block)) for way, block in ways),
        )
