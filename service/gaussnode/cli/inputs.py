"""From the user's file to the columns that a model takes."""

import argparse
import calendar
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gaussnode.cli.calls import OWN_LIMITS
from gaussnode.cli.messages import Failure, listed, note
from gaussnode.errors import quoted
from gaussnode.files.columns import cells_of, numbers_of, values_of
from gaussnode.files.notation import MARKS, is_word
from gaussnode.files.sheet import Sheet, read_sheet
from gaussnode.operations.names import matched
from gaussnode.wire.documents import Array, Document
from gaussnode.wire.tables import Text

Columns = dict[str, Array | Text]

# Each value of a category is a column of the fit, whose time grows with their square.
MOST_LEVELS = 500
_MONTH = f"({'|'.join([*calendar.month_name[1:], *calendar.month_abbr[1:]])})"
_TIME = re.compile(
    r"\d[-/.]\d\d?[-/.]\d\d|\d:\d\d"  # 2024-01-31, 1/31/24, 9:30
    r"|^\d{4}([-/ ]?(q\d|w\d\d)|[-/][01]\d)$"  # 2024Q1, 2024-W05, 2024-01
    rf"|\d[- ]?{_MONTH}\b|\b{_MONTH}[- ]\d",  # 31 Jan 2024, Jan-24
    re.IGNORECASE,
)
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[ _.-])(id|index|idx|row|rownames|no\.?|nr\.?)|^(#|unnamed: 0|column_1))$|[a-z]I[dD]$"
)
_TIME_NAME = re.compile(r"(^|[ _.-])(time|timestamp|datetime|date|epoch|year|ts|t)($|[ _.(-])", re.IGNORECASE)
# Fewer values than this may rise by chance.
_FEWEST_IN_ORDER = 10
_BOOLEANS = {"true": 1.0, "false": 0.0}


def sheet_from(options: argparse.Namespace) -> Sheet:
    body = sys.stdin.buffer.read() if options.file == "-" else Path(options.file).read_bytes()
    sheet = read_sheet(body, OWN_LIMITS, mark=MARKS.get(options.decimal))
    if sheet.layout.header is None:
        note(f"The file has no header, so its columns are {listed(list(sheet.columns))}.")
    return sheet


def found(sheet: Sheet, wanted: Sequence[str]) -> list[str]:
    """The file's own spelling of each name."""
    names = list(sheet.columns)
    return [names[position] for position in matched(wanted, names, "", "column", f"The file has {listed(names)}.")]


def values(sheet: Sheet, name: str) -> Array | Text:
    """As the reader types them, but with true and false as 1 and 0, as they are in a table."""
    column = values_of(sheet, name)
    if isinstance(column, Text) and column.levels and all(level.lower() in _BOOLEANS for level in column.levels):
        numbers: Array = np.array([*(_BOOLEANS[level.lower()] for level in column.levels), np.nan])[column.codes]
        return numbers
    return column


def numbers(sheet: Sheet, name: str) -> Array:
    """For a column that has to be numbers, even if they are written like 007."""
    column = values(sheet, name)
    if not isinstance(column, Text):
        return column
    if all(map(is_word, column.levels[:100])):
        raise sheet.fault(name, int((column.codes >= 0).argmax()), "is text, and the model needs numbers here.")
    return numbers_of(sheet, name)


def usable(sheet: Sheet, kind: str, skipped: Sequence[str | None] = (), categories: bool = False) -> Columns:
    """The columns that a model takes by default. The others are named on stderr."""
    used, unused = Columns(), defaultdict[str, list[str]](list)
    for name in sheet.columns:
        if name not in skipped:
            column = values(sheet, name)
            if isinstance(column, Text):
                reason = _text_unfit(column, categories)
            else:
                reason = _numbers_unfit(name, column, takes_time=kind == "regression")
            if reason:
                unused[reason].append(name)
            else:
                used[name] = column
    if unused:
        note(
            "Left out " + "; ".join(f"{listed(names, len(names))} ({reason})" for reason, names in unused.items()) + "."
        )
    return used


def _text_unfit(column: Text, categories: bool) -> str | None:
    sample = [level[:60] for level in column.levels[:100]]
    if 2 * sum(bool(_TIME.search(level)) for level in sample) > len(sample):
        return "dates or times"
    if not categories:
        return "text"
    if len(column.levels) > min(MOST_LEVELS, max(2, np.count_nonzero(column.codes >= 0) / 2)):
        return "text with too many values for a category"
    return None


def _numbers_unfit(name: str, column: Array, takes_time: bool) -> str | None:
    """Row numbers and times only grow, so every later row would look strange. A regression may follow a trend."""
    known = column[~np.isnan(column)]
    if not len(known):
        return "empty"
    if _IDENTIFIER_NAME.search(name) and (known == known.round()).all() and len(np.unique(known)) == len(known):
        return "row numbers or identifiers"
    if takes_time or len(known) < _FEWEST_IN_ORDER:
        return None
    if known[0] in (0, 1) and (known[1:] == known[:-1] + 1).all():
        return "row numbers or identifiers"
    in_order = (known[1:] >= known[:-1]).all() or (known[1:] <= known[:-1]).all()
    return "dates or times" if in_order and _TIME_NAME.search(name) else None


def as_table(columns: Columns) -> Document:
    return {name: cells_of(each).tolist() if isinstance(each, Text) else each for name, each in columns.items()}


def series_name(sheet: Sheet, options: argparse.Namespace, stored: str | None = None) -> str:
    """The one column that a volatility model follows."""
    if options.y and options.columns:
        raise Failure("A volatility model follows one column. Name it with --y, and drop --columns.")
    wanted = [options.y] if options.y else options.columns or ([stored] if stored else None)
    names = found(sheet, wanted) if wanted else list(usable(sheet, "volatility"))
    if len(names) != 1:
        raise Failure(
            f"A volatility model follows one column. Name it with --y: {listed(names or list(sheet.columns))}."
        )
    return names[0]


def log_returns(sheet: Sheet, name: str, prices: Array) -> Array:
    """The first row has none, and nor has the row after a gap."""
    if (prices <= 0).any():
        raise sheet.fault(name, int((prices <= 0).argmax()), "is no price, and has no log. Drop --returns, or mend it.")
    return np.diff(np.log(prices), prepend=np.nan)


def prices_refused(name: str) -> Failure:
    return Failure(f"{quoted(name)} looks like prices or levels, and this model is for their changes. Add --returns.")
