"""Many readings of a few states, as D readings that tell the same (Jungbacker and Koopman's collapse).

With the whitened observation matrix as QR, the whitened readings w give Qᵀw = Rx + N(0, I). The rest of w is noise.
"""

from typing import NamedTuple

import numpy as np

from gaussnode.beliefs.scalar import LOG_2PI
from gaussnode.engines.protocol import Array

# Each factorisation must leave this share of every column's norm on its diagonal. Otherwise its rounding could matter,
# and the readings are taken one at a time.
LEAST_PIVOT = 1e-3


class Collapsed(NamedTuple):
    whitening: Array
    basis: Array
    matrix: Array
    constant: float
    """Of each step's log-likelihood."""

    def readings(self, residuals: Array) -> tuple[Array, Array]:
        """From y − offset (B, steps, M) with no gap: the new readings, and the log-likelihood (B) of what they omit."""
        whitened = residuals * self.whitening if self.whitening.ndim == 1 else residuals @ self.whitening.T
        kept = whitened @ self.basis
        rest = whitened - kept @ self.basis.T
        return kept, residuals.shape[1] * self.constant - 0.5 * np.vecdot(rest, rest).sum(axis=1)


def lower_root(root: Array) -> Array:
    """The lower triangular root (…, n, n) of the same covariance, from one with at least n columns."""
    # Householder's QR keeps the digits of the small columns only if the large ones come first.
    order = np.argsort(-np.abs(root).max(axis=-2, keepdims=True), axis=-1, kind="stable")
    return np.asarray(np.linalg.qr(np.take_along_axis(root, order, -1).mT, "r")).mT


def _is_sound(upper: Array) -> bool:
    return bool((np.abs(upper.diagonal()) > LEAST_PIVOT * np.linalg.norm(upper, axis=0)).all())


def collapsed(matrix: Array, noise: Array) -> Collapsed | None:
    """For an observation `matrix` (M, D), and sds (M) or a root (M, M). None if it would not be as accurate."""
    upper: Array = noise if noise.ndim == 1 else lower_root(noise).T
    if not ((upper > 0).all() if noise.ndim == 1 else _is_sound(upper)):
        return None
    whitening: Array = 1 / upper if noise.ndim == 1 else np.linalg.inv(upper).T
    basis, triangle = np.linalg.qr(whitening[:, None] * matrix if noise.ndim == 1 else whitening @ matrix)
    sds = upper if noise.ndim == 1 else np.abs(upper.diagonal())
    constant = -np.log(sds).sum() - 0.5 * (matrix.shape[0] - matrix.shape[1]) * LOG_2PI
    return Collapsed(whitening, basis, triangle, constant) if _is_sound(triangle) else None
