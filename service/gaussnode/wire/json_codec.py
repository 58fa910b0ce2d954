"""JSON bodies to documents, and back."""

import json
import math
import re
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from itertools import takewhile
from typing import Any

import numpy as np
import orjson

from gaussnode.errors import refusal
from gaussnode.settings import Limits
from gaussnode.wire import json_short
from gaussnode.wire.documents import Body, Chunk, object_from, too_deep, too_large
from gaussnode.wire.json_arrays import STRING, Lifted, bare_constant, read_array
from gaussnode.wire.json_scan import scan

# A field whose value is a list that runs on for a while with no object in it. Shorter ones read faster as lists.
LONG_ARRAY_BYTES = 512
_TEXT_CELLS = rb"(?:\s*+(?:%s|null)\s*+,){8}" % STRING
_LONG_ARRAY = re.compile(rb":[ \t\r\n]*+(?=\[(?:[^:{}]{%d}|%s))" % (LONG_ARRAY_BYTES, _TEXT_CELLS))
_STRINGS = re.compile(STRING)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_CHANGE = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
# The numbers written at once, between chances for another thread to run.
SLICE_NUMBERS = 2**15


def decode(body: Body, limits: Limits) -> Any:
    """Long arrays are read apart, and the constant NaN holds the place of each in what is left."""
    if len(body) <= min(json_short.SHORT_BYTES, limits.max_structure_bytes):
        body = bytes(body)
        if not _is_deep(body, limits.max_nesting) and (document := json_short.decode(body)):
            return document
    # The plain parser reads whatever is within the limit sooner than the kernel could be compiled.
    longest_plain = LONG_ARRAY_BYTES if scan.is_loaded else limits.max_structure_bytes
    structure, arrays = _lift_arrays(body, limits) if len(body) > longest_plain else (bytes(body), [])
    _require_shallow(structure, limits.max_nesting)
    lifted = _LIFTED.set(arrays[::-1])
    try:
        return _DECODER.decode(structure.decode(json.detect_encoding(structure), "surrogatepass"))
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}" if not arrays else _quoted(error)
        raise refusal("malformed_body", f"The body is not JSON: {error.msg.lower()} ({where}).") from None
    except UnicodeDecodeError:
        raise refusal("malformed_body", "The body is not UTF-8 text. Check its Content-Type.") from None
    except RecursionError:
        raise too_deep(limits.max_nesting) from None
    finally:
        _LIFTED.reset(lifted)


def _quoted(error: json.JSONDecodeError) -> str:
    return f"before {error.doc[error.pos : error.pos + 20]!a}"


def _integer(digits: str) -> int | float:
    return int(digits) if len(digits) < 19 else float(digits)


def _next_array(constant: str) -> Lifted:
    if constant != "NaN" or not _LIFTED.get():
        raise bare_constant(constant)
    return _LIFTED.get().pop()


# One decoder serves every request, since making one takes as long as reading a small body.
_LIFTED: ContextVar[list[Lifted]] = ContextVar("lifted")
_DECODER = json.JSONDecoder(object_pairs_hook=object_from, parse_int=_integer, parse_constant=_next_array)


def _lift_arrays(body: Body, limits: Limits) -> tuple[bytes, list[Lifted]]:
    pieces: list[bytes | bytearray] = []
    arrays: list[Lifted] = []
    kept_from = position = lifted = numbers = quotes = 0
    while match := _LONG_ARRAY.search(body, position, limits.max_structure_bytes + lifted + 1024):
        quotes += body[position : match.end()].replace(b"\\\\", b"").replace(b'\\"', b"").count(b'"')
        start = position = match.end()
        # After an odd number of quotes, it only looks like an array, and is part of a string.
        if quotes % 2 == 0 and (found := read_array(body, start, limits.max_input_numbers - numbers, limits)):
            pieces.append(body[kept_from:start])
            arrays.append(found[0])
            kept_from = position = found[1]
            lifted, numbers = lifted + position - start, numbers + getattr(found[0], "size", 0)
    if len(body) - lifted > limits.max_structure_bytes:
        if not body[-256:].rstrip().endswith(b"}") and body[-256:].strip():
            raise refusal("malformed_body", "The body is not a JSON object, or it is cut short.")
        remedy = "Send a table as columns, not records, and a batch as one array in each field."
        what = "The body is too large outside its arrays of numbers"
        raise too_large(what, limits.max_structure_bytes, "max_structure_bytes", remedy)
    return b"NaN".join([*pieces, body[kept_from:]]), arrays


def _require_shallow(structure: bytes, limit: int) -> None:
    if _is_deep(structure, limit) and _is_deep(_STRINGS.sub(b"", structure), limit):
        raise too_deep(limit)


def _is_deep(text: bytes, limit: int) -> bool:
    changes = text.translate(_DEPTH_CHANGE, _NOT_BRACKETS)
    return changes.count(1) > limit and np.frombuffer(changes, np.int8).cumsum(dtype=np.int32).max() > limit


def _numbers_in(value: Any) -> int:
    """An empty list takes as much room as a number."""
    if type(value) is dict:
        return sum(map(_numbers_in, value.values()))
    if type(value) is list:  # Of text, which is written whole.
        return 1
    return getattr(value, "size", 1) or math.prod(takewhile(bool, value.shape))


def _text(value: Any, numbers: int) -> bytes:
    ready = _ready(value)
    # orjson crashes the process if it cannot allocate. This raises MemoryError first.
    np.empty(64 * numbers + 4096)
    return orjson.dumps(ready, option=orjson.OPT_SERIALIZE_NUMPY)


def _ready(value: Any) -> Any:
    if type(value) is dict:
        return {name: _ready(each) for name, each in value.items()}
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.dtype == object:
        return value.tolist()
    if value.ndim == 0:
        number = value.item()
        return max(-sys.float_info.max, min(number, sys.float_info.max)) if number in (np.inf, -np.inf) else number
    if np.count_nonzero(np.isinf(value)):
        value = value.clip(-sys.float_info.max, sys.float_info.max)
    return np.ascontiguousarray(value) if value.size else value.tolist()


def encode(value: Any) -> Iterator[Chunk]:
    """A document in pieces. NaN is written as null, and an infinity as the largest double."""
    if (numbers := _numbers_in(value)) <= SLICE_NUMBERS:
        yield _text(value, numbers)
    elif type(value) is dict:
        for index, (name, each) in enumerate(value.items()):
            yield (b"," if index else b"{") + orjson.dumps(name) + b":"
            yield from encode(each)
        yield b"}"
    else:
        step = SLICE_NUMBERS * len(value) // numbers
        for start in range(0, len(value), step or 1):
            yield b"," if start else b"["
            if step:
                yield _text(value[start : start + step], SLICE_NUMBERS)[1:-1]
            else:
                yield from encode(value[start])
        yield b"]"
