"""A long JSON array of numbers to an ndarray, with no Python object for a number.

simdjson checks the syntax and converts the numbers, a slice at a time so that the GIL is soon free
again. It flattens whatever it is given, so the shape comes from the skeleton: the text less its numbers.
"""

import json
import math
import re
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from gaussnode.errors import Refusal, refusal
from gaussnode.maths.engine import Array
from gaussnode.settings import Limits
from gaussnode.wire.documents import Unreadable, too_deep, too_large
from gaussnode.wire.lists import not_a_number, ragged
from gaussnode.wire.skeleton import skeleton_of

try:
    import simdjson
except ModuleNotFoundError:  # It has no wheel for the newest Pythons.
    simdjson = None  # type: ignore[assignment]

SLICE_BYTES = 2**17
_FOREIGN = re.compile(rb"[^\[\],n]")
_KINDS = {b'"': "a string", b"t": "a boolean", b"f": "a boolean"}
_CONSTANTS = {b"N": "NaN", b"I": "Infinity"}

Body = bytes | bytearray


def bare_constant(name: str) -> Refusal:
    advice = "Write null for a missing value; any other number must be finite."
    return refusal("malformed_body", f"The body has a bare {name}, which is not JSON. {advice}")


def read_array(body: Body, start: int, stop: int, limits: Limits) -> Array | Unreadable:
    """The array that is `body[start:stop]`, from its first bracket to its last. null is NaN."""
    slices, view = list(_slices(body, start, stop)), memoryview(body)
    skeletons = [skeleton_of(view[first:last]) for first, last in slices]
    skeleton = b",".join(skeletons)
    bones = skeleton.replace(b"n", b"") if b"n" in skeleton else skeleton
    rank = len(bones) - len(bones.lstrip(b"["))
    if rank >= limits.max_nesting:
        raise too_deep(limits.max_nesting)
    shape = _shape_of(bones, rank)
    if bones != _regular_skeleton(shape):
        return _fault(bones, shape, start)
    if math.prod(shape) > limits.max_input_numbers:
        raise too_large("The request has too many numbers", limits.max_input_numbers, "max_input_numbers")
    values = np.empty(math.prod(shape))
    filled = depth = 0
    for (first, last), part in zip(slices, skeletons, strict=True):
        # Brackets reopened before a slice and closed after it make it a document of its own.
        closing = 0 if last == stop else rank - (len(part) - len(part.rstrip(b"]")))
        text = b"".join((b"[" * depth, view[first:last], b"]" * closing))
        has_nulls = b"n" in part
        numbers = _numbers(text.replace(b"null", b" 0  ") if has_nulls else text, first)
        if len(numbers) != _commas(part) + 1:
            return _without_numbers(body, first, last, filled, shape)
        values[filled : filled + len(numbers)] = numbers
        if has_nulls:
            values[filled + _null_positions(part)] = np.nan
        filled, depth = filled + len(numbers), closing
    return values.reshape(shape)


def _slices(body: Body, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Ranges that cover the text, less the comma between each and the next."""
    while (comma := body.find(b",", start + SLICE_BYTES, stop)) >= 0:
        yield start, comma
        start = comma + 1
    yield start, stop


def _commas(skeleton: bytes) -> int:
    # `bytes.count` takes a nanosecond a byte, which shows on long skeletons.
    return (
        skeleton.count(b",")
        if len(skeleton) < 2048
        else int(np.count_nonzero(np.frombuffer(skeleton, np.uint8) == ord(",")))
    )


def _shape_of(bones: bytes, rank: int) -> tuple[int, ...]:
    """The shape that the first item at each depth implies."""
    shape: list[int] = []
    for depth in range(1, rank + 1):
        end = bones.find(b"]" * depth) if depth < rank else -1
        entries = _commas(bones if end < 0 else bones[:end]) + 1
        shape.insert(0, -(-entries // math.prod(shape)))
    return tuple(shape)


def _regular_skeleton(shape: tuple[int, ...]) -> bytes:
    item = b""
    for length in reversed(shape):
        item = b"".join((b"[", (item + b",") * (length - 1), item, b"]"))
    return item


def _null_positions(skeleton: Body) -> Array:
    marks = np.frombuffer(skeleton.translate(None, b"[]"), np.uint8)
    places = np.flatnonzero(marks == ord("n"))
    return places - np.arange(len(places))


class _Parsers(threading.local):
    """One for each thread, which keeps its buffers between documents."""

    def __init__(self) -> None:
        self.own: Any = simdjson and simdjson.Parser()


_PARSERS = _Parsers()


def _numbers(text: bytes, offset: int) -> Array:
    if simdjson is not None and len(text) <= 2 * SLICE_BYTES + 1024:
        try:
            return np.frombuffer(_PARSERS.own.parse(text).as_buffer(of_type="d"))
        except (ValueError, RuntimeError):
            pass  # Bad syntax, or a number that only the plain parser takes, such as an integer past 64 bits.
    numbers: list[float] = []
    try:
        json.loads(text, parse_int=(keep := lambda digits: numbers.append(float(digits))), parse_float=keep)
    except ValueError as error:
        raise _malformed(offset + getattr(error, "pos", 0)) from None
    return np.array(numbers)


def _malformed(offset: int) -> Refusal:
    return refusal("malformed_body", f"The body is not JSON: mend the array at or soon after byte {offset}.")


def _index_of(entry: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(min(entry, math.prod(shape) - 1), shape)))


def _fault(bones: bytes, shape: tuple[int, ...], start: int) -> Unreadable:
    """Why a skeleton is not that of `shape`."""
    if foreign := _FOREIGN.search(bones):
        if foreign[0] in _CONSTANTS:
            raise bare_constant(_CONSTANTS[foreign[0]])
        if foreign[0] not in _KINDS:
            raise _malformed(start)
        return not_a_number(_KINDS[foreign[0]], _index_of(bones.count(b",", 0, foreign.start()), shape), len(shape))
    if bones.count(b"[") != bones.count(b"]") or b"][" in bones:
        raise _malformed(start)
    expected = _regular_skeleton(shape)
    common = min(len(bones), len(expected))
    differs = np.frombuffer(bones, np.uint8, common) != np.frombuffer(expected, np.uint8, common)
    index = _index_of(bones.count(b",", 0, int(differs.argmax())), shape)
    return ragged(index[:-1] or index, len(shape))


def _without_numbers(body: Body, first: int, last: int, filled: int, shape: tuple[int, ...]) -> Array | Unreadable:
    """A slice has fewer numbers than its skeleton has places: `[]` and `[1]` have the same skeleton."""
    empty = re.compile(rb"\[\s*\]").search(body, first, last)
    if empty is None:
        raise _malformed(first)
    index = _index_of(filled + body.count(b",", first, empty.start()), shape)
    if math.prod(shape) == 1:
        return np.empty((*shape[:-1], 0))
    return Unreadable("shape_mismatch", "The array has an empty row. Give every row its numbers.", index, len(shape))
