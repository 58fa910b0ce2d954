"""The namespace that an elementwise formula gets inside a CPU kernel.

The C library's exp and log take one number at a time. These take a vector, and are within two units of the last
place of NumPy's.
"""

import math

import numpy as np

from gaussnode.engines.kernels import vectors
from gaussnode.engines.kernels.compiled import inlined
from gaussnode.engines.kernels.vectors import Vector, bits_of, from_bits

# ln 2 in two parts. The first has 32 bits, so its product with any exponent is exact.
_LN2_HIGH = math.floor(math.log(2) * 2**32) / 2**32
_LN2_LOW = 1.9082149292705877e-10
# Adding this rounds a small double to an integer, and leaves that integer in its low bits.
_ROUNDER = 1.5 * 2**52
_ROUNDER_BITS, _ROOT_HALF_BITS = np.array([_ROUNDER, math.sqrt(0.5)]).view(np.int64).tolist()
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13, 1, -1))
_ATANH_SERIES = tuple(2 / power for power in range(25, 1, -2))

abs, sqrt, where = vectors.absolute, vectors.sqrt, vectors.where


@inlined
def minimum(value: Vector, bound: Vector) -> Vector:
    return where(value > bound, bound, value)


@inlined
def maximum(value: Vector, bound: Vector) -> Vector:
    return where(value < bound, bound, value)


@inlined
def _series(x: Vector, coefficients: tuple[float, ...]) -> Vector:
    """Twelve terms, highest first, in Estrin's order: its chains of dependent operations are the shortest."""
    a, b, c, d, e, f, g, h, i, j, k, m = coefficients
    square = x * x
    high, middle, low = (
        (a * x + b) * square + (c * x + d),
        (e * x + f) * square + (g * x + h),
        (i * x + j) * square + (k * x + m),
    )
    return (high * (square * square) + middle) * (square * square) + low


@inlined
def exp(x: Vector) -> Vector:
    """2ᵏ·exp(r), with |r| ≤ ln(2)/2."""
    x = minimum(maximum(x, -746.0), 710.0)
    rounded = x * (1 / math.log(2)) + _ROUNDER
    k = rounded - _ROUNDER
    r = (x - k * _LN2_HIGH) - k * _LN2_LOW
    power = bits_of(rounded) - _ROUNDER_BITS
    # 2ᵏ in two factors, each of which is a normal double even where the result is not.
    first, second = from_bits((power >> 1) + 1023 << 52), from_bits(power - (power >> 1) + 1023 << 52)
    return (1 + (r + r * r * _series(r, _EXP_SERIES))) * first * second


@inlined
def log(x: Vector) -> Vector:
    """k ln 2 + 2 atanh(f/(2 + f)), where x = 2ᵏ(1 + f) with 1 + f between √½ and √2."""
    subnormal = x < 2.0**-1022
    bits = bits_of(x * where(subnormal, 2.0**54, 1.0))
    power = (bits - _ROOT_HALF_BITS) >> 52
    f = from_bits(bits - (power << 52)) - 1
    k = from_bits(power + _ROUNDER_BITS) - where(subnormal, _ROUNDER + 54, _ROUNDER)
    s = f / (2 + f)
    finite = k * _LN2_HIGH + (f - (s * (f - s * s * _series(s * s, _ATANH_SERIES)) - k * _LN2_LOW))
    return where(x > 0, where(x < math.inf, finite, x), where(x == 0, -math.inf, math.nan))
