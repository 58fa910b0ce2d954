"""One pass over a JSON array of numbers, as a Numba kernel: syntax, shape and values together.

Reading is most of a bulk request. simdjson is the fastest library for it, but it flattens ragged arrays,
refuses null and holds the GIL, and making up for those left it at half this speed.
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from gaussnode.compiling import compiled_for
from gaussnode.wire.documents import Array

DONE, RAGGED, NOT_A_VALUE, BAD_SYNTAX, TOO_DEEP, TOO_MANY = range(6)
# A number that cannot be rounded with certainty here is left as this NaN plus its offset in the text.
HARD_NUMBER = 0x7FFC << 48

_OPEN, _CLOSE, _COMMA, _MINUS, _PLUS, _POINT, _ZERO, _LOWER_E = b"[],-+.0e"
_NULL = np.uint64(int.from_bytes(b"null", "little"))
_EACH_BYTE = 0x0101010101010101
_WHOLE_TENS = np.array([10**power for power in range(20)], np.uint64)
_WIDEST_EXPONENT = 280
# Each power of ten as the sum of two doubles.
_TENS = np.array(
    [
        (float(exact), float(exact - Fraction(float(exact))))
        for exact in (Fraction(10) ** power for power in range(-_WIDEST_EXPONENT, _WIDEST_EXPONENT + 1))
    ]
)


@intrinsic  # type: ignore[untyped-decorator]
def _load(_: Any, text: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.gep(context.make_array(text)(context, builder, arguments[0]).data, [arguments[1]])
        return builder.load(builder.bitcast(first, ir.IntType(64).as_pointer()), align=1)

    return types.uint64(text, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _trailing_zeros(_: Any, word: Any) -> Any:
    return types.int64(word), lambda context, builder, _, given: builder.cttz(given[0], ir.IntType(1)(0))


@intrinsic  # type: ignore[untyped-decorator]
def _multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return types.float64(a, b, c), lambda context, builder, _, given: builder.fma(*given)


_helper = register_jitable(forceinline=True, _nrt=False)


@_helper  # type: ignore[untyped-decorator]
def _byte(text: Array, at: int) -> int:
    return int(text[np.uint64(at)]) if at < len(text) else 0


@_helper  # type: ignore[untyped-decorator]
def _word(text: Array, at: int) -> Any:
    """The next eight bytes, first in the lowest place, with zeros past the end."""
    if at + 8 <= len(text):
        return _load(text, at)
    word = np.uint64(0)
    for index in range(len(text) - at):
        word |= np.uint64(text[at + index]) << np.uint64(8 * index)
    return word


@_helper  # type: ignore[untyped-decorator]
def _digits(text: Array, at: int, whole: Any, fits: bool) -> tuple[int, Any, bool]:
    """Append the digits from `at` to `whole`, eight at a time, and say if it still `fits` 19 of them."""
    u = np.uint64
    while True:
        word = _word(text, at) ^ u(_ZERO * _EACH_BYTE)
        count = _trailing_zeros(((word + u(0x76 * _EACH_BYTE)) | word) & u(0x80 * _EACH_BYTE)) >> 3
        # In two shifts, since one of 64 places is undefined. Then pairs, fours and eights of digits are joined.
        word = word << u(32 - 4 * count) << u(32 - 4 * count)
        word = (word * u(10) + (word >> u(8))) & u(0x00FF00FF00FF00FF)
        word = (word * u(100) + (word >> u(16))) & u(0x0000FFFF0000FFFF)
        word = (word * u(10_000) + (word >> u(32))) & u(0xFFFFFFFF)
        fits &= whole < _WHOLE_TENS[u(19 - count)]
        whole = whole * _WHOLE_TENS[u(count)] + word
        if count < 8:
            return at + count, whole, fits
        at += 8


@_helper  # type: ignore[untyped-decorator]
def _rounded(whole: Any, exponent: int) -> float:
    """whole·10^exponent, worked to 102 bits. NaN if that is too near a tie to say which double is nearest."""
    high, low = float(whole & ~np.uint64(0x7FF)), float(whole & np.uint64(0x7FF))
    first = high + low
    second = low - (first - high)
    ten, rest_of_ten = (
        _TENS[np.uint64(exponent + _WIDEST_EXPONENT), 0],
        _TENS[np.uint64(exponent + _WIDEST_EXPONENT), 1],
    )
    product = first * ten
    rest = _multiply_add(first, ten, -product) + (first * rest_of_ten + second * ten)
    above, below = product + (rest + product * 2.0**-98), product + (rest - product * 2.0**-98)
    return float(above) if above == below else math.nan


@_helper  # type: ignore[untyped-decorator]
def _number(text: Array, start: int) -> tuple[int, float]:
    """Where the number at `start` ends, or −1 if there is none, and its value, or NaN if it is hard."""
    negative = int(_byte(text, start) == _MINUS)
    first = at = start + negative
    if _byte(text, first + 1) == _POINT and _ZERO <= _byte(text, first) <= _ZERO + 9:
        at, whole, fits = first + 1, np.uint64(_byte(text, first) - _ZERO), True
    else:
        at, whole, fits = _digits(text, first, np.uint64(0), True)
        if at == first or (at > first + 1 and _byte(text, first) == _ZERO):
            return -1, 0.0
    exponent = 0
    if _byte(text, at) == _POINT:
        first = at + 1
        at, whole, fits = _digits(text, first, whole, fits)
        exponent = first - at
        if at == first:
            return -1, 0.0
    if _byte(text, at) | 0x20 == _LOWER_E:
        sign = _byte(text, at + 1)
        first = at + 1 + int(sign == _MINUS or sign == _PLUS)  # noqa: SIM109
        at, power, fits = _digits(text, first, np.uint64(0), fits)
        if at == first:
            return -1, 0.0
        fits &= power < np.uint64(1000)
        exponent += int(np.int64(power)) * (-1 if sign == _MINUS else 1)
    return at, (1 - 2 * negative) * _rounded(whole, exponent) if fits and abs(
        exponent
    ) <= _WIDEST_EXPONENT else math.nan


@_helper  # type: ignore[untyped-decorator]
def _past_space(text: Array, at: int) -> int:
    while _byte(text, at) <= 32 and _byte(text, at) in (32, 10, 13, 9):
        at += 1
    return at


_TEXT = types.Array(types.uint8, 1, "C", readonly=True)


@compiled_for(
    types.UniTuple(types.int64, 6)(_TEXT, types.int64, types.float64[::1], types.int64[:, ::1]),
    nogil=True,
    error_model="numpy",
)
def scan(text: Array, at: int, values: Array, axes: Array) -> tuple[int, int, int, int, int, int]:
    """Read the array that opens at `at` into `values`, and its shape into `axes[0]`, which starts as zeros.

    Gives a status, where it stopped, the depth there (`axes[1]` is the index), the rank, the count of
    numbers, and how many were hard. The first list at each depth sets the length of the others.
    """
    shape, index = axes[0], axes[1]
    status = depth = rank = count = hard = 0
    while True:
        at = _past_space(text, at)
        if _byte(text, at) == _OPEN:
            if depth == len(shape) or (rank and depth == rank):
                status = RAGGED if rank else TOO_DEEP
                break
            index[depth] = 0
            depth, at = depth + 1, at + 1
            continue
        end, value = _number(text, at)
        if end < 0:
            if _word(text, at) & np.uint64(0xFFFFFFFF) != _NULL:
                status = NOT_A_VALUE
                break
            end, value = at + 4, math.nan
        elif value != value:
            value, hard = np.int64(HARD_NUMBER + at).view(np.float64), hard + 1
        rank = rank or depth
        if depth != rank or count == len(values):
            status = RAGGED if depth != rank else TOO_MANY
            break
        values[np.uint64(count)] = value
        count, at = count + 1, _past_space(text, end)
        while _byte(text, at) == _CLOSE:
            depth -= 1
            shape[depth] = shape[depth] or index[depth] + 1
            if depth == 0 or shape[depth] != index[depth] + 1:
                return RAGGED if depth else DONE, at + 1, depth, rank, count, hard
            at = _past_space(text, at + 1)
        if _byte(text, at) != _COMMA:
            status = BAD_SYNTAX
            break
        index[np.uint64(depth - 1)] += 1
        at += 1
    return status, at, depth, rank or depth, count, hard
