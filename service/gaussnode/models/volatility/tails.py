"""The Student t's cost averaged over an uncertain log-precision, by three-point Gauss-Hermite quadrature.

Taking each point's factor as independent of its log-precision would be simpler, but it halves the
innovation sd of a series with heavy tails.
"""

import numpy as np

from gaussnode.engines.protocol import Array, Engine
from gaussnode.models import student

_SHARES = np.array([1, 4, 1]) / 6
_LARGEST_MISFIT = 1e140


class Tails:
    """`misfit` is ⟨exp u⟩R and `variance` is Var u, both (B, T). With no `dof` the noise is Gaussian."""

    def __init__(self, engine: Engine, misfit: Array, variance: Array, dof: Array | None) -> None:
        self.engine, self.misfit, self.dof = engine, misfit, dof
        if dof is not None:
            up = np.exp(np.sqrt(3 * np.minimum(variance, 1e4)))
            down = 1 / up
            # Scaled to average 1, so that a very large ν gives exactly the Gaussian's cost.
            middle = 6 / (down + 4 + up)
            self.factors = np.concatenate([down * middle, middle, up * middle], axis=1)
            self.nodes = np.tile(np.minimum(misfit, 1e300), 3) * self.factors

    def _average(self, values: Array) -> Array:
        result: Array = _SHARES @ values.reshape(len(values), 3, -1)
        return result

    def tempered(self) -> Array:
        return self.misfit if self.dof is None else self._average(student.tempered(self.engine, self.nodes, self.dof))

    def derivatives(self) -> tuple[Array, Array]:
        """The first and second derivatives of `tempered` by ⟨u⟩."""
        if self.dof is None:
            return (np.minimum(self.misfit, _LARGEST_MISFIT),) * 2
        weights = student.point_weights(self.nodes, self.dof)
        first = weights * self.nodes
        return self._average(first), self._average(first * weights) * (self.dof / (self.dof + 1))[:, None]

    def point_weights(self) -> Array | float:
        """What multiplies ⟨exp u⟩ in a point's pull on the mean."""
        return 1.0 if self.dof is None else self._average(student.point_weights(self.nodes, self.dof) * self.factors)

    def improved_dof(self, weights: Array) -> Array:
        assert self.dof is not None
        shares = np.concatenate([share * weights for share in _SHARES], axis=1)
        return student.improved_dof(self.engine, self.nodes, shares, self.dof)
