"""A short JSON body in about half the time. It takes only plain, valid ones, and leaves the rest to `json_codec`."""

from typing import Any

import numpy as np
import orjson

from gaussnode.wire.documents import Document

# Past this, finding the arrays and reading them with the kernel is the faster.
SHORT_BYTES = 2**11


def decode(body: bytes) -> Document | None:
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError:
        return None
    # NumPy would take a boolean among numbers for 0 or 1.
    has_booleans = b"true" in body or b"false" in body
    # orjson keeps the last of a repeated field, and each field has a colon.
    is_whole = type(document) is dict and _count_fields(document, not has_booleans) == body.count(b":")
    return document if is_whole else None


def _count_fields(document: Document, makes_arrays: bool) -> int:
    """Those of nested objects too. On the way, it replaces lists of floats with arrays."""
    count = len(document)
    for name, value in document.items():
        if type(value) is dict:
            count += _count_fields(value, makes_arrays)
        elif type(value) is not list or not value:
            continue
        elif type(value[0]) is dict:
            count += sum(_count_fields(each, makes_arrays) for each in value if type(each) is dict)
        elif makes_arrays and type(value[0]) is not str:
            document[name] = _as_floats(value)
    return count


def _as_floats(values: list[Any]) -> Any:
    try:
        array = np.array(values)
    except ValueError:
        return values
    return array if array.dtype == np.float64 and array.size else values
