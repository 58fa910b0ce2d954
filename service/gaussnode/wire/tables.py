"""A table in a request, spelled as columns or as records. A column is looked at only if it is used."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gaussnode.errors import Code, Refusal, json_pointer, quoted, refusal
from gaussnode.settings import Limits
from gaussnode.wire.documents import Array, Cells, Unreadable, too_large

_NUMBER_TYPES = frozenset((int, float, bool, type(None)))


class Text(NamedTuple):
    """A column of text: its distinct values in order of first appearance, and each row's index in them, or −1."""

    levels: list[str]
    codes: Array


def is_table(value: Any) -> bool:
    return type(value) is dict or (type(value) is list and bool(value) and type(value[0]) is dict)


class Table:
    def __init__(self, sent: dict[str, Any] | list[Any], field: str, limits: Limits) -> None:
        self.sent, self.field, self.limits = sent, field, limits
        if isinstance(sent, list) and (stray := [row for row, each in enumerate(sent) if type(each) is not dict]):
            reason = "This row is not an object, and the first is. Send every row as an object, or none."
            raise refusal("shape_mismatch", reason, f"/{field}/{stray[0]}")
        self.names = list(sent if isinstance(sent, dict) else {name: None for row in sent for name in row})

    def fault(self, code: Code, name: str, reason: str, row: int | None = None) -> Refusal:
        steps: list[str | int] = [name[:100]] if row is None else [name[:100], row]
        path = steps if isinstance(self.sent, dict) else steps[::-1] * (row is not None)
        return refusal(code, f"Column {quoted(name)} {reason}", json_pointer([self.field, *path]))

    def columns(self, names: Sequence[str]) -> list[Array | Text]:
        """Each as numbers (N), with booleans as 0 and 1 and null as NaN, or as text. All have one length."""
        sent, limits = self.sent, self.limits
        if len(names) > limits.max_dimension:
            raise too_large(f"The table has {len(names):,} columns", limits.max_dimension, "max_dimension")
        if isinstance(sent, list) and len(sent) * len(names) > limits.max_structure_bytes:
            what = "The records, with the keys that they lack, have too many cells"
            raise too_large(what, limits.max_structure_bytes, "max_structure_bytes", "Send the table as columns.")
        found: list[Array | Text] = []
        for name in names:
            found.append(self._read(name, sent[name] if isinstance(sent, dict) else [row.get(name) for row in sent]))
            if (count := length_of(found[-1])) != length_of(found[0]):
                reason = f"has {count} rows, but {quoted(names[0])} has {length_of(found[0])}. Send null for a gap."
                raise self.fault("shape_mismatch", name, reason)
            self.require_room(count * len(names))
        return found

    def require_room(self, numbers: int) -> None:
        if numbers > self.limits.max_input_numbers:
            raise too_large(f"The table has {numbers:,} numbers", self.limits.max_input_numbers, "max_input_numbers")

    def _read(self, name: str, cells: Any) -> Array | Text:
        cells = cells.read() if isinstance(cells, Cells) else cells
        if isinstance(cells, Unreadable):
            raise self.fault(cells.code, name, f"cannot be read. {cells.reason}")
        if isinstance(cells, np.ndarray) and cells.ndim == 1:
            return cells
        if type(cells) is not list:
            reason = "is not a flat list. Send a list of cells for each column, or a list of records, even of one."
            raise self.fault("shape_mismatch", name, reason)
        kinds = set(map(type, cells))
        if kinds <= _NUMBER_TYPES:
            return np.array(cells, np.float64)
        if kinds <= {str, type(None)}:
            levels = [level for level in dict.fromkeys(cells) if level is not None]
            codes = {level: code for code, level in enumerate(levels)} | {None: -1}
            return Text(levels, np.fromiter(map(codes.__getitem__, cells), np.int64, len(cells)))
        raise self._mixed(name, cells)

    def _mixed(self, name: str, cells: list[Any]) -> Refusal:
        # The rarer kind of cell is the stray one.
        texts = sum(type(each) is str for each in cells)
        usual = {str, type(None)} if 2 * texts > sum(each is not None for each in cells) else _NUMBER_TYPES
        row, cell = next((row, each) for row, each in enumerate(cells) if type(each) not in usual)
        if isinstance(cell, Unreadable):
            return self.fault(cell.code, name, f"cannot be read. {cell.reason}", row)
        found = f"the text {quoted(cell)}" if type(cell) is str else "a number" if type(cell) in _NUMBER_TYPES else None
        reason = f"has {found or 'a nested value'} in row {row}. Send only numbers or only text, and null for a gap."
        return self.fault("invalid_request", name, reason, row)


def length_of(column: Array | Text) -> int:
    return len(column.codes if isinstance(column, Text) else column)
