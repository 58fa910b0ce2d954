"""PyTorch and jitted JAX behind one small face, so that a peer's formula is written once for both."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

jax.config.update("jax_enable_x64", True)
torch.set_num_threads(1)


@dataclass(frozen=True)
class Library:
    xp: Any
    solve_lower: Callable
    digamma: Callable
    gammaln: Callable
    logsumexp: Callable
    ndtr: Callable
    ndtri: Callable
    gradient: Callable
    eye: Callable

    def cholesky(self, matrices):
        return self.xp.linalg.cholesky(matrices)

    def half_log_det(self, lower):
        return self.xp.log(self.xp.einsum("...ii->...i", lower)).sum(-1)

    def inverse(self, lower):
        if self.xp is torch:
            return torch.cholesky_inverse(lower)
        inverted = self.solve_lower(lower, jnp.broadcast_to(self.eye(lower), lower.shape))
        return inverted.mT @ inverted

    def whiten(self, lower, vectors):
        if lower.ndim == 2 and vectors.ndim == 2:
            return self.solve_lower(lower, vectors.T).T
        return self.solve_lower(lower, vectors[..., None])[..., 0]


TORCH = Library(
    torch,
    partial(torch.linalg.solve_triangular, upper=False),
    torch.digamma,
    torch.lgamma,
    torch.logsumexp,
    torch.special.ndtr,
    torch.special.ndtri,
    torch.func.grad,
    lambda like: torch.eye(like.shape[-1], dtype=torch.float64, device=like.device),
)
JAX = Library(
    jnp,
    partial(jax.scipy.linalg.solve_triangular, lower=True),
    jax.scipy.special.digamma,
    jax.scipy.special.gammaln,
    jax.nn.logsumexp,
    jax.scipy.special.ndtr,
    jax.scipy.special.ndtri,
    jax.grad,
    lambda like: jnp.eye(like.shape[-1]),
)


def in_torch(function, *arrays, gpu=False):
    """On the CPU the inputs are tensors before the clock starts. On a GPU the transfers count."""
    tensors = [torch.from_numpy(np.asarray(array)) for array in arrays]
    if gpu:
        return lambda: [each.cpu() for each in function(*(tensor.cuda() for tensor in tensors))][0]  # noqa: RUF015
    return lambda: function(*tensors)[0]


def in_jax(function, *arrays, gpu=False):
    compiled = jax.jit(function)
    if gpu:
        return lambda: jax.device_get(compiled(*arrays))[0]
    resident = [jnp.asarray(array) for array in arrays]
    return lambda: jax.block_until_ready(compiled(*resident))[0]


def in_both(formula, *arrays, gpu=False):
    """Peers for `formula(library, *arrays)`, which gives a tuple with the answer to compare first."""
    return {
        "PyTorch": in_torch(partial(formula, TORCH), *arrays, gpu=gpu),
        "JAX": in_jax(partial(formula, JAX), *arrays, gpu=gpu),
    }
