"""The CSV that `apply` writes: UTF-8, commas and decimal points, and no cell that a spreadsheet would run."""

import sys
from contextlib import suppress
from itertools import count
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gaussnode.cli.messages import note
from gaussnode.errors import Refusal, quoted
from gaussnode.files.columns import decimal_mark, matching, with_point
from gaussnode.files.notation import NUMBER
from gaussnode.files.sheet import Sheet, Strings
from gaussnode.wire.documents import Array
from gaussnode.wire.names import loosely

ROWS_AT_ONCE = 2**14
# Where semicolons are the custom, a spreadsheet splits this file at them and at line ends, even between quotes.
_FORMULA = r"(^\s*|[;\t\r\n])([-=+@－＝＋＠])"
_HARMLESS = "|".join(("-", *NUMBER.values()))


def write_answers(target: BinaryIO, sheet: Sheet, answers: dict[str, Array]) -> None:
    header = pa.array([*sheet.columns, *_free_names(list(answers), list(sheet.columns))])
    target.write(",".join(_as_cells(header).to_pylist()).encode() + b"\n")
    own = [_with_decimal_point(sheet, name) for name in sheet.columns]
    for start in range(0, sheet.length, ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        cells = [_as_cells(each[rows]) for each in own] + [_written(each[rows]) for each in answers.values()]
        lines = pc.binary_join_element_wise(*cells, ",", null_handling="replace")
        target.write("\n".join(lines.to_pylist()).encode() + b"\n")


def _free_names(wanted: list[str], own: list[str]) -> list[str]:
    """A result whose name the user's file has gets a number after it."""
    taken, names = set(map(loosely, own)), []
    for name in wanted:
        spellings = (f"{name}_{number}" if number > 1 else name for number in count(1))
        names.append(free := next(each for each in spellings if loosely(each) not in taken))
        taken.add(loosely(free))
        if free != name:
            note(f"The file has a column {quoted(name)}, so that result is {quoted(free)}.")
    return names


def _with_decimal_point(sheet: Sheet, name: str) -> Strings:
    """So that the answers and the numbers beside them have one decimal mark."""
    cells = sheet.columns[name]
    if "," in sheet.layout.marks or sheet.layout.separator == ";":
        with suppress(Refusal):
            if decimal_mark(sheet, name) == ",":
                return pc.if_else(matching(cells, NUMBER[","]), with_point(cells, ","), cells)
    return cells


def _written(values: Array) -> Strings:
    if values.dtype == object:
        return _as_cells(pa.array(values, pa.string()))
    if values.dtype.kind == "f":
        # As in JSON. To a spreadsheet, -inf is a formula.
        return pa.array(values.clip(-sys.float_info.max, sys.float_info.max), mask=np.isnan(values)).cast(pa.string())
    return pa.array(values).cast(pa.string())


def _as_cells(text: Strings) -> Strings:
    """An apostrophe makes a formula text. A number keeps its sign."""
    if not pc.any(pc.match_substring_regex(text, r"[^0-9.-]|.-|^-[^0-9]")).as_py():
        return text
    text = pc.if_else(matching(text, _HARMLESS), text, pc.replace_substring_regex(text, _FORMULA, r"\1'\2"))
    in_quotes = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, r'[",\r\n]'), in_quotes, text)
