"""The namespace that an elementwise formula gets inside a CPU kernel.

Numba's own exp and log call the C library for one number at a time, which stops a whole loop from using
SIMD registers. These are arithmetic alone, and within two units of the last place of NumPy's.
"""

import math

import numpy as np

from gaussnode.engines.compiled import inlined

# ln 2 in two parts. The first has 32 bits, so its product with any exponent is exact.
_LN2_HIGH = math.floor(math.log(2) * 2**32) / 2**32
_LN2_LOW = 1.9082149292705877e-10
# Adding this rounds a small double to an integer, and leaves that integer in its low bits.
_ROUNDER = 1.5 * 2**52
_ROUNDER_BITS, _ROOT_HALF_BITS = np.array([_ROUNDER, math.sqrt(0.5)]).view(np.int64).tolist()
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13, 1, -1))
_ATANH_SERIES = tuple(2 / power for power in range(25, 1, -2))

abs, sqrt = np.abs, np.sqrt


@inlined
def where(condition: bool, chosen: float, otherwise: float) -> float:
    return chosen if condition else otherwise


@inlined
def minimum(value: float, bound: float) -> float:
    return bound if value > bound else value


@inlined
def maximum(value: float, bound: float) -> float:
    return bound if value < bound else value


@inlined
def _series(x: float, coefficients: tuple[float, ...]) -> float:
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
def exp(x: float) -> float:
    """2ᵏ·exp(r), with |r| ≤ ln(2)/2."""
    x = minimum(maximum(x, -746.0), 710.0)
    rounded = x * (1 / math.log(2)) + _ROUNDER
    k = rounded - _ROUNDER
    r = (x - k * _LN2_HIGH) - k * _LN2_LOW
    power = np.float64(rounded).view(np.int64) - _ROUNDER_BITS
    # 2ᵏ in two factors, each of which is a normal double even where the result is not.
    first, second = np.int64((power >> 1) + 1023 << 52), np.int64(power - (power >> 1) + 1023 << 52)
    return float((1 + (r + r * r * _series(r, _EXP_SERIES))) * first.view(np.float64) * second.view(np.float64))


@inlined
def log(x: float) -> float:
    """k ln 2 + 2 atanh(f/(2 + f)), where x = 2ᵏ(1 + f) with 1 + f between √½ and √2."""
    subnormal = x < 2.0**-1022
    bits = np.float64(x * where(subnormal, 2.0**54, 1.0)).view(np.int64)
    power = (bits - _ROOT_HALF_BITS) >> 52
    f = np.int64(bits - (power << 52)).view(np.float64) - 1
    k = np.int64(power + _ROUNDER_BITS).view(np.float64) - where(subnormal, _ROUNDER + 54, _ROUNDER)
    s = f / (2 + f)
    finite = k * _LN2_HIGH + (f - (s * (f - s * s * _series(s * s, _ATANH_SERIES)) - k * _LN2_LOW))
    return where(x > 0, where(x < math.inf, finite, x), where(x == 0, -math.inf, math.nan))


@inlined
def log1p(x: float) -> float:
    total = 1 + x
    lost = (x - (total - 1)) / total
    return log(total) + where((total > 0) & (total < math.inf), lost, 0.0)
