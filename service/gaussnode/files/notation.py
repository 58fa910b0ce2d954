"""How people write a number or a gap in a cell. Python and Arrow both read these patterns."""

import re
from collections.abc import Iterable
from typing import Literal

Mark = Literal[".", ","]
"""The decimal mark."""
MARKS: dict[str, Mark] = {"point": ".", "comma": ","}

GAPS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "\\N")
# Among text these may be real values, such as the category "None".
GAPS_AMONG_NUMBERS = (
    *GAPS,
    "na",
    "Na",
    "N/a",
    "n.a.",
    "NAN",
    "Null",
    "None",
    "none",
    "#NV",
    ".",
    "?",
    "-",
    "--",
    "–",
    "—",
)

CURRENCY, SPACE = "[$€£¥]", "[ \u00a0\u202f]"
GROUP = "[ \u00a0\u202f'’]"


def _number(mark: str, other: str) -> str:
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:(?:[{other}]|{GROUP})[0-9]{{3}})+)"
    digits = f"(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
    start = f"(?:[-+−]?(?:{CURRENCY}{SPACE}?)?|{CURRENCY}{SPACE}?[-−])"
    return f"{start}{digits}(?:[eE][-+]?[0-9]+|{SPACE}?(?:%|{CURRENCY}))?"


NUMBER: dict[Mark, str] = {".": _number(".", ","), ",": _number(",", ".")}
# What was meant as a number, though it may not be read as one: <0.5, (12), 3-, inf.
NUMBER_LIKE = f"[(<>≤≥~]? ?(?:{NUMBER['.']}|{NUMBER[',']})[-)]?|[-+]?(?i:inf|infinity)"

_NUMBERS = {mark: re.compile(pattern) for mark, pattern in NUMBER.items()}
# A longer cell is text, and matching it would only take time.
_LONGEST = 400


def marks_of(cell: str) -> list[Mark]:
    """The decimal marks under which this is a number. 12 and 1.234 are numbers under both."""
    return [mark for mark, pattern in _NUMBERS.items() if len(cell) < _LONGEST and pattern.fullmatch(cell)]


def is_word(cell: str) -> bool:
    return cell not in GAPS_AMONG_NUMBERS and not marks_of(cell)


def marks_shown(cells: Iterable[str]) -> set[Mark]:
    return {marks[0] for marks in map(marks_of, cells) if len(marks) == 1}
