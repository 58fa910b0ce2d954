"""NumPy's normal draws, bit for bit. Numba's build of its method picks the sign with no branch to mispredict."""

import numba
import numpy as np
from numba import types

from gaussnode.engines.kernels.compiled import kernel
from gaussnode.engines.protocol import Array

# For fewer draws, handing the generator to a kernel costs more than it saves.
KERNEL_PAYS = 4096


@kernel(types.void, numba.typeof(np.random.default_rng()), types.Array(types.float64, 1, "C"), fastmath=False)
def _fill(generator: np.random.Generator, draws: Array) -> None:
    for index in range(len(draws)):
        draws[index] = generator.standard_normal()


def standard_normal(seed: int, count: int) -> Array:
    generator = np.random.Generator(np.random.SFC64(seed))
    if count < KERNEL_PAYS or not _fill.is_loaded:
        return generator.standard_normal(count)
    draws = np.empty(count)
    _fill(generator, draws)
    return draws
