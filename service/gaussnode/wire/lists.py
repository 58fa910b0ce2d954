"""The plain reader: nested Python lists to an array. The fast readers are held to it."""

from itertools import chain
from typing import Any

import numpy as np

from gaussnode.wire.documents import Array, Cells, Unreadable, owned

_NUMBER_TYPES = frozenset((int, float, type(None)))
_KINDS = {
    bool: "a boolean",
    str: "a string",
    dict: "an object",
    bytes: "binary data",
    np.ndarray: "a packed row among rows that differ",
}
_REMEDIES = {
    "a boolean": "Send 1 or 0.",
    "a string": "Send a number with no quotes, or null for one that is missing.",
    "an object": "Send numbers in lists: only rows of data may be a table.",
}
MAX_RANK = 32


def ragged(index: tuple[int, ...], rank: int) -> Unreadable:
    where = "".join(f"[{step}]" for step in index)
    reason = f"The array is ragged at {where}. Give every row the length and depth of the first."
    return Unreadable("shape_mismatch", reason, index, rank)


def not_a_number(kind: str, index: tuple[int, ...], rank: int) -> Unreadable:
    where = "Entry " + "".join(f"[{step}]" for step in index) if index else "This"
    return Unreadable("invalid_request", f"{where} is {kind}. {_REMEDIES.get(kind, 'Send a number.')}", index, rank)


def array_from_lists(value: Any) -> Array | Unreadable:
    """Numbers in nested lists as float64, with None as NaN."""
    value = value.read() if type(value) is Cells else value
    shape: list[int] = []
    level = [value]
    while level and type(level[0]) is list and len(shape) < MAX_RANK:
        shape.append(len(level[0]))
        if len(level) == 1:
            level = level[0]
        elif set(map(type, level)) == {list} and len(set(map(len, level))) == 1:
            level = list(chain.from_iterable(level))
        else:
            return _first_fault(value)
    if level and type(level[0]) is np.ndarray and len({getattr(item, "shape", None) for item in level}) == 1:
        return np.reshape([*map(owned, level)], (*shape, *level[0].shape))  # A list of packed rows.
    if not _NUMBER_TYPES.issuperset(map(type, level)):
        return _first_fault(value)
    return np.array(level, np.float64).reshape(shape)


def _first_fault(value: Any) -> Unreadable:
    shape: list[int] = []
    first = value
    while type(first) is list and len(shape) < MAX_RANK:
        shape.append(len(first))
        first = first[0] if first else None

    def search(item: Any, index: tuple[int, ...]) -> Unreadable | None:
        if type(item) is not list and type(item) not in _NUMBER_TYPES:
            if isinstance(item, Unreadable):
                return item
            return not_a_number(_KINDS.get(type(item), "not a number"), index, len(shape))
        if len(index) == len(shape):
            return ragged(index, len(shape)) if type(item) is list else None
        if type(item) is not list or len(item) != shape[len(index)]:
            return ragged(index, len(shape))
        return next(filter(None, (search(each, (*index, at)) for at, each in enumerate(item))), None)

    fault = search(value, ())
    assert fault is not None
    return fault
