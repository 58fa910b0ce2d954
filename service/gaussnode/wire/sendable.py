"""What a Python program holds (arrays, data frames, lists) as a document that can be packed."""

import numbers
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gaussnode.errors import json_pointer, refusal

Path = tuple[str | int, ...]


def sendable(value: Any, path: Path = ()) -> Any:
    """The same document, with every array of numbers as a float array. Booleans in an array are 0 and 1."""
    if isinstance(value, Mapping):
        return {name: sendable(each, (*path, name)) for name, each in value.items()}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(np.float64), np.nan)
    if hasattr(value, "__array__"):
        return _floats(np.asarray(value), path, getattr(value, "columns", None))
    if not isinstance(value, list | tuple | range):
        return value
    if all(isinstance(each, str | Mapping) for each in value):
        return [sendable(each, (*path, index)) for index, each in enumerate(value)]
    rows = [np.asarray(each).tolist() if hasattr(each, "__array__") else each for each in value]
    return _floats(np.array(rows, object), path)


def _floats(array: NDArray[Any], path: Path, columns: Sequence[object] | None = None) -> NDArray[Any]:
    if array.dtype.kind in "fiub":
        return array if array.dtype.kind == "f" else array.astype(np.float64)
    if array.dtype != object:
        raise refusal("invalid_request", f"This holds {array.dtype}. Convert it to numbers.", json_pointer(path))
    kinds = set(map(type, array.flat))
    # pandas has its own missing value, and this module does not import pandas.
    missing = {kind for kind in kinds if kind.__name__ == "NAType"}
    foreign = {kind for kind in kinds - missing if not issubclass(kind, numbers.Real | Decimal | np.bool_ | None)}
    if foreign:
        raise _not_an_array(array, foreign, path, columns)
    if missing:
        array = np.array([None if type(each) in missing else each for each in array.flat], object).reshape(array.shape)
    return array.astype(np.float64)


def _not_an_array(array: NDArray[Any], foreign: set[type], path: Path, columns: Sequence[object] | None) -> Exception:
    index, found = next((index, each) for index, each in np.ndenumerate(array) if type(each) in foreign)
    if isinstance(found, list | tuple):
        shapes = [np.shape(np.array(each, object)) for each in array]
        row = next((at for at, shape in enumerate(shapes) if shape != shapes[0]), index[0])
        reason = "The array is ragged. Give every row the length of the first."
        return refusal("shape_mismatch", reason, json_pointer((*path, row)))
    where = f"Column {columns[index[-1]]!r}" if columns is not None else "This row" if array.ndim > 1 else "This"
    reason = f"{where} holds a {type(found).__name__}. Convert it to numbers, or leave it out."
    return refusal("invalid_request", reason, json_pointer((*path, *index[:1])))
