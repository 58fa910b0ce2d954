"""A Gaussian over a whole path, with a tridiagonal precision. Its recursions are sequential, so on the host."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from gaussnode.engines.protocol import Array

FREQUENCIES = 40


class Chain(NamedTuple):
    """The precision of B paths: `coupling` (B) times the sum of squared steps, plus diag(`anchor`) (B, T).

    It is positive definite whenever both are positive.
    """

    coupling: Array
    anchor: Array

    def _bands(self) -> tuple[Array, Array]:
        """The B matrices end to end, as one for LAPACK."""
        coupling = self.coupling[:, None]
        diagonal = self.anchor + 2 * coupling
        diagonal[:, [0, -1]] -= coupling
        beside = np.repeat(-coupling, self.anchor.shape[1], axis=1)
        beside[:, -1] = 0.0
        return diagonal.reshape(-1), beside.reshape(-1)[:-1]

    def moments(self) -> tuple[Array, Array, Array]:
        """Var uₜ (B, T), Σ Cov(uₜ, uₜ₊₁) and ln|Q|/2, from the LDLᵀ pivots taken from either end."""
        diagonal, beside = self._bands()
        forward = lapack.dpttrf(diagonal, beside)[0]
        backward = lapack.dpttrf(diagonal[::-1], beside[::-1])[0][::-1]
        variance = (1 / (forward + backward - diagonal)).reshape(self.anchor.shape)
        forward = forward.reshape(self.anchor.shape)
        covariance = self.coupling * (variance[:, 1:] / forward[:, :-1]).sum(axis=1)
        return variance, covariance, 0.5 * np.log(forward).sum(axis=1)

    def solve(self, right: Array) -> Array:
        solved: Array = lapack.dptsv(*self._bands(), right.reshape(-1, 1), True, True)[2]
        return solved.reshape(right.shape)

    def times(self, path: Array) -> Array:
        steps = self.coupling[:, None] * np.diff(path, axis=1)
        product = self.anchor * path
        product[:, 1:] += steps
        product[:, :-1] -= steps
        return product

    def toward(self, target: "Chain", length: float) -> "Chain":
        return Chain(*((1 - length) * ours + length * theirs for ours, theirs in zip(self, target, strict=True)))

    def is_sound(self) -> Array:
        """Which are far enough from overflow and singularity to factorise: one that fails would spoil the next."""
        least = self.anchor.min(axis=1)
        result: Array = (self.anchor.max(axis=1) < 1e150) & (self.coupling < 1e15 * least) & (least > 1e-150)
        return result


def stationary(precision: Array, persistence: Array, steps: int) -> Chain:
    """An AR(1) chain: τ·tridiag(−φ; 1, 1 + φ², …, 1)."""
    anchor = np.repeat((precision * (1 - persistence) ** 2)[:, None], steps, axis=1)
    anchor[:, [0, -1]] = (precision * (1 - persistence))[:, None]
    return Chain(precision * persistence, anchor)


def whittle_information(precision: Array, persistence: Array, noise_precision: Array, steps: int) -> Array:
    """The Fisher information (B, 2, 2) in ln τ and ln(1 − φ) of an AR(1) chain seen in white noise, by its spectrum."""
    edges = np.concatenate([[0.0], np.geomspace(1 / steps, np.pi, FREQUENCIES)])
    versine, phi = 1 - np.cos(0.5 * (edges[1:] + edges[:-1])), persistence[:, None]
    gain = (1 - phi) ** 2 + 2 * phi * versine
    signal_share = noise_precision[:, None] / (noise_precision[:, None] + precision[:, None] * gain)
    slopes = np.stack([signal_share, signal_share * 2 * (1 - phi) * (1 - phi - versine) / gain], axis=1)
    result: Array = (slopes * np.diff(edges)) @ slopes.mT * (steps / (2 * np.pi))
    return result
