"""Checking the data of an observed node."""

import numpy as np

from gaussnode.engines.protocol import Array
from gaussnode.errors import Code, quoted, refusal
from gaussnode.models.graph.model import Variable
from gaussnode.models.graph.named import shape_of
from gaussnode.wire.fields import Tensor

# Rounding may leave a sum of probabilities this far from 1, or a matrix this far from symmetric.
ROUNDING = 1e-6
# Beyond this, a sum of squares could overflow.
LARGEST = 1e100


def array_of(tensor: Tensor) -> Array:
    return tensor.values if tensor.batch_axes else tensor.values[0, ...]


def require(variable: Variable, wrong: Array, code: Code, reason: str) -> None:
    """Refuses the first entry of its data that is `wrong`."""
    if wrong.any():
        entry = "".join(f"[{at}]" for at in np.unravel_index(wrong.argmax(), wrong.shape))
        raise refusal(code, f"In `data`, {quoted(variable.name)}{entry} {reason}", f"/nodes/{variable.name}")


def checked_data(variable: Variable, tensor: Tensor, is_index: bool) -> Array:
    values, family = array_of(tensor), variable.family
    axes = variable.plates if family == "categorical" else variable.axes
    if values.shape != shape_of(axes):
        wanted = ", ".join(f"{axis.name.removesuffix('′')} = {axis.size}" for axis in axes)
        reason = f"Its data has shape {values.shape}. Send ({wanted}), or change `plates`: nothing is reshaped."
        raise refusal("shape_mismatch", reason, f"/nodes/{variable.name}")
    if tensor.has_missing and (is_index or family not in ("gaussian", "categorical")):
        remedy = "give the node `probabilities`" if is_index else "make the node a Gaussian"
        require(variable, np.isnan(values), "not_finite", f"is null. Fill it in, or {remedy} so that it is inferred.")
    # One quick pass clears most data.
    if not np.vdot(values, values) < LARGEST**2:
        require(variable, np.abs(values) > LARGEST, "out_of_range", f"is beyond ±{LARGEST:g}. Rescale it.")
    if family == "categorical":
        size = variable.axes[-1].size
        wrong = (values < 0) | (values >= size) | (values > np.floor(values))
        require(variable, wrong, "out_of_range", f"is no index. Send whole numbers from 0 to {size - 1}.")
    if family in ("gamma", "dirichlet"):
        require_positive(variable, values)
    if family == "dirichlet":
        require_probabilities(variable, values, -1)
    return _definite(variable, values) if family == "wishart" else values


def require_positive(variable: Variable, values: Array) -> None:
    require(variable, ~(values >= 1 / LARGEST), "not_positive", "must be above 0, as a precision or a Dirichlet is.")


def require_probabilities(variable: Variable, values: Array, dimension: int) -> None:
    wrong = (values < 0).any(dimension) | (np.abs(values.sum(dimension) - 1) > ROUNDING)
    require(variable, wrong, "out_of_range", "is not a set of probabilities. Send numbers from 0 that add up to 1.")


def _definite(variable: Variable, matrices: Array) -> Array:
    diagonal = matrices.diagonal(0, -2, -1)
    require(variable, ~(diagonal >= 1 / LARGEST), "not_positive_definite", "has a diagonal entry that is not above 0.")
    correlations = matrices / np.sqrt(diagonal[..., None] * diagonal[..., None, :])
    require(
        variable, np.abs(correlations - correlations.mT) > ROUNDING, "not_symmetric", "differs from its mirror entry."
    )
    least = np.linalg.eigvalsh(correlations)[..., 0]
    require(variable, least < 1e-14 * diagonal.shape[-1], "not_positive_definite", "is not positive definite.")
    symmetric: Array = 0.5 * (matrices + matrices.mT)
    return symmetric
