"""A long JSON array of numbers to an ndarray, with no Python object for a number."""

import re

import numpy as np
import orjson

from gaussnode.errors import Refusal, refusal
from gaussnode.settings import Limits
from gaussnode.wire import json_scan
from gaussnode.wire.documents import Array, Body, Cells, Unreadable, too_deep, too_large
from gaussnode.wire.lists import not_a_number, ragged

_NUMBER = re.compile(rb"[-+.0-9eE]+")
_CONSTANT = re.compile(rb"NaN|-?Infinity")
_OTHER_VALUES = {b'"': "a string", b"t": "a boolean", b"f": "a boolean"}
STRING = rb'"(?:[^"\\]++|\\.)*+"'
_VALID_NUMBER = rb"-?+(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?+(?:[eE][-+]?+[0-9]++)?+"
_CELL = rb"[ \t\r\n]*+(?:%s|true|false|null|%s)[ \t\r\n]*+" % (STRING, _VALID_NUMBER)
# A bounded number at a time, since a match holds the GIL.
_CELLS_AT_ONCE = 4096
_MANY_CELLS = re.compile(rb"(?:%s,){%d}+" % (_CELL, _CELLS_AT_ONCE))
_LAST_CELLS = re.compile(rb"(?:%s,)*+%s\]" % (_CELL, _CELL))
_NEAR_BYTES = 2**16
# A list this short that is not an array, such as `outputs`, is left to the plain parser.
_SHORT_LIST_BYTES = 2**14

Lifted = Array | Cells | Unreadable


def bare_constant(name: str) -> Refusal:
    advice = "Write null for a missing value; any other number must be finite."
    return refusal("malformed_body", f"The body has a bare {name}, which is not JSON. {advice}")


def read_array(body: Body, start: int, most_numbers: int, limits: Limits) -> tuple[Lifted, int] | None:
    """The array that opens at `start`, with null as NaN, and where it ends. None if it is a list of something else."""
    # Room for the shortest numbers, up to the next field if that is near. Pages that are not written are never mapped.
    next_field = body.find(b":", start, start + _NEAR_BYTES)
    values = np.empty(min(((len(body) if next_field < 0 else next_field) - start) // 2, most_numbers))
    axes = np.zeros((2, limits.max_nesting - 1), np.int64)
    status, at, depth, rank, count, hard = json_scan.scan(np.frombuffer(body, np.uint8), start, values, axes)
    if status == json_scan.DONE:
        values.resize(count, refcheck=False)
        if hard:
            _read_hard_numbers(body, values)
        return values.reshape(axes[0, :rank].tolist()), at
    if status == json_scan.TOO_DEEP:
        raise too_deep(limits.max_nesting)
    if status == json_scan.TOO_MANY and count == most_numbers:
        raise too_large("The request has too many numbers", limits.max_input_numbers, "max_input_numbers")
    if status == json_scan.NOT_A_VALUE and depth == 1 and (cells := _cells(body, start, limits)):
        return cells if cells[1] - start >= _SHORT_LIST_BYTES else None
    return _fault(body, start, at, status, tuple(axes[1, :depth].tolist()), rank)


def _cells(body: Body, start: int, limits: Limits) -> tuple[Cells, int] | None:
    """The flat list that opens at `start`, and where it ends."""
    at, length = start + 1, 0
    while many := _MANY_CELLS.match(body, at):
        at, length = many.end(), length + _CELLS_AT_ONCE
    if not (last := _LAST_CELLS.match(body, at)):
        return None

    def decode() -> list[object]:
        try:
            return list(orjson.loads(memoryview(body)[start : last.end()]))
        except orjson.JSONDecodeError as error:
            raise refusal("malformed_body", f"The list at byte {start} is not JSON: {error.msg}.") from None

    return Cells(decode, length, limits.max_structure_bytes), last.end()


def _read_hard_numbers(body: Body, values: Array) -> None:
    offsets = values.view(np.int64)
    for index in np.flatnonzero(offsets >= json_scan.HARD_NUMBER):
        digits = _NUMBER.match(body, offsets[index] - json_scan.HARD_NUMBER)
        assert digits is not None
        values[index] = float(digits[0])


def _fault(
    body: Body, start: int, at: int, status: int, index: tuple[int, ...], rank: int
) -> tuple[Unreadable, int] | None:
    """What is wrong at `at`, and the end of the array, so that validation can name its field."""
    end = len(body)
    for mark in (b":", b"}", b"{"):
        end = end if (place := body.find(mark, at, end)) < 0 else place
    stop, found = body.rfind(b"]", start, end) + 1, bytes(body[at : at + 1])
    if end - start < _SHORT_LIST_BYTES or body[end : end + 1] == b"{":
        return None
    if constant := _CONSTANT.match(body, at):
        raise bare_constant(constant[0].decode())
    if status == json_scan.RAGGED and stop:
        return ragged(index, rank), stop
    if status == json_scan.NOT_A_VALUE and stop and found in _OTHER_VALUES:
        return not_a_number(_OTHER_VALUES[found], index, rank), stop
    if status == json_scan.NOT_A_VALUE and found == b"]" and index[-1] == 0:
        return ragged(index[:-1], rank), stop
    raise refusal("malformed_body", f"The body is not JSON: mend the array at byte {at}.")
