"""Arrays whose batch lies along memory, so that one SIMD lane can work on each item."""

import math

import numpy as np

from gaussnode.engines.kernels import layouts
from gaussnode.engines.protocol import Array


def empty_batch(count: int, rows: int, columns: int) -> Array:
    return np.empty((rows, columns, count)).transpose(2, 0, 1)


def turn(block: Array) -> Array:
    count, width = len(block), math.prod(block.shape[1:])
    if block.dtype != np.float64 or not block.flags.c_contiguous:
        return np.moveaxis(np.moveaxis(block, 0, -1).copy(), -1, 0)
    turned = empty_batch(count, 1, width)[:, 0]
    layouts.transpose(block.reshape(count, width), turned.T, True)
    return turned.reshape(block.shape)


def lay(matrices: Array) -> Array:
    """As the kernels take a batch: along memory, or one shared item."""
    if len(matrices) == 1 or matrices.strides[0] == 8:
        return matrices
    return matrices[:1] if matrices.strides[0] == 0 else turn(matrices)
