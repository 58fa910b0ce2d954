"""What a Python program holds (arrays, data frames, lists) as a document that can be packed."""

import numbers
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gaussnode.errors import json_pointer, quoted, refusal
from gaussnode.wire.documents import Document
from gaussnode.wire.names import is_text, positions, wanted_names

Path = tuple[str | int, ...]


def sendable_request(route: str, fields: Document) -> Document:
    """The same request, with rows of data as a table if their columns have text labels."""
    fields = dict(fields)
    if route.startswith("volatility/") and hasattr(fields.get("y"), "columns"):
        # Time runs down a data frame, and along each series of a batch.
        fields["y"] = _floats(np.asarray(fields["y"]), ("y",), fields["y"].columns).T
    tables = {}
    for field, key in () if "-node/" in route else (("x", "names"), ("z", "z_names")):
        rows, wanted = fields.get(field), wanted_names(fields, key)
        labels = list(rows) if isinstance(rows, Mapping) else list(getattr(rows, "columns", ()))
        if any(isinstance(label, str) for label in labels):
            tables[field] = _table(fields.pop(field), labels, wanted, field)
        elif wanted and hasattr(rows, "iloc") and not hasattr(rows, "columns"):
            fields[field] = _row(rows, wanted, field)
    document: Document = sendable(fields) | tables
    return document


def _table(frame: Any, keys: list[Any], wanted: list[str] | None, field: str) -> Document:
    """A column that the model does not use is sent empty, so it may hold anything."""
    labels = list(map(str, keys))
    used = set(range(len(labels)) if wanted is None else positions(wanted, labels))
    if repeated := {labels[at] for at in used if at is not None} & {n for n, k in Counter(labels).items() if k > 1}:
        reason = f"More than one column is named {quoted(min(repeated))}. Rename or drop one."
        raise refusal("invalid_request", reason, f"/{field}")
    return {name: _column(frame[keys[at]], (field, name)) if at in used else [] for at, name in enumerate(labels)}


def _column(cells: Any, path: Path) -> Any:
    array = np.asarray(cells, None if hasattr(cells, "dtype") else object)
    if array.dtype.kind in "fiub" and not isinstance(cells, np.ma.MaskedArray):
        return _floats(array, path)
    if array.ndim != 1 or array.dtype.kind not in "OU" or not any(isinstance(each, str) for each in array):
        return sendable(cells, path)
    # NaN, None and pandas' NA are all gaps among text.
    gaps = (each is None or type(each).__name__ == "NAType" or each != each for each in array)
    return [None if gap else sendable(each) for gap, each in zip(gaps, array.tolist(), strict=True)]


def _row(series: Any, wanted: list[str], field: str) -> Any:
    """One row of a pandas frame, in the order of the model."""
    if not is_text(labels := list(series.index)):
        return series
    if None in (found := positions(wanted, labels)):
        reason = f"There is no column named {quoted(wanted[found.index(None)])}. Add it, as NaN if it is missing."
        raise refusal("shape_mismatch", reason, f"/{field}")
    return series.iloc[found]


def sendable(value: Any, path: Path = ()) -> Any:
    """The same document, with every array of numbers as a float array. Booleans in an array are 0 and 1."""
    if isinstance(value, Mapping):
        return {name: sendable(each, (*path, name)) for name, each in value.items()}
    if isinstance(value, np.generic):
        return value.item()
    if type(value).__name__ == "NAType":
        return None
    if path[-1:] in (("names",), ("indices",)) and hasattr(value, "tolist") and is_text(names := value.tolist()):
        return names  # Such as the `columns` of a frame.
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
