"""Lattice rules: N points in a cube, k·z/N mod 1, which cover it more evenly than random ones."""

from functools import cache

import numpy as np
from scipy import fft

from gaussnode.engines.protocol import Array

# Primes that about double. Each is one more than a product of `_FACTORS`, which keeps the search's transforms fast.
SIZES = (127, 257, 541, 1009, 2017, 4051, 8101, 16001, 32401, 65537, 131221, 259201)
_FACTORS = (2, 3, 5, 7)
# Variables are in order of importance. For those after these, a search finds nothing better than chance does.
_SEARCHED = 128


def generator(size: int, dimension: int) -> Array:
    """z (dimension). Its first entries are the same for any dimension."""
    return _generator(size, 1 << max(dimension - 1, 3).bit_length())[:dimension]


@cache
def _generator(size: int, dimension: int) -> Array:
    """Each entry in turn minimises the worst error over smooth periodic functions (Nuyens and Cools, 2006).

    With candidates and points both in the order of a primitive root's powers, those errors are one convolution.
    """
    half = size // 2
    powers = _powers(size, half)
    kernel = 2 * np.pi**2 * ((powers / size - 0.5) ** 2 - 1 / 12)
    spectrum, products, best = fft.rfft(kernel), np.ones(half), 0
    entries = np.random.default_rng(size).integers(1, size, dimension)
    for axis in range(min(dimension, _SEARCHED)):
        if axis:
            errors = fft.irfft(spectrum * fft.rfft(products).conj(), half)
            # The first of those that tie, so that rounding does not choose.
            best = int(np.argmax(errors <= errors.min() + 1e-13 * np.ptp(errors)))
        entries[axis] = powers[best]
        products *= 1 + 0.1 / (1 + axis) * np.roll(kernel, -best)
    return entries


def _powers(prime: int, count: int) -> Array:
    """The first powers of a primitive root."""
    orders = [(prime - 1) // factor for factor in _FACTORS if (prime - 1) % factor == 0]
    root = next(each for each in range(2, prime) if all(pow(each, order, prime) != 1 for order in orders))
    powers = np.ones(1, np.int64)
    while len(powers) < count:
        powers = np.concatenate([powers, powers * pow(root, len(powers), prime) % prime])
    return powers[:count]
