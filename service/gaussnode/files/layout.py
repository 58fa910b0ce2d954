"""Finding a file's separator and header from its first rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from gaussnode.errors import Refusal, refusal
from gaussnode.files.notation import GAPS_AMONG_NUMBERS, Mark, is_word, marks_of, marks_shown
from gaussnode.wire.documents import too_large

# On a tie the first wins, since the cells of a file hold commas more often than semicolons or tabs.
SEPARATORS = ("\t", ";", "|", ",", " ")
# For a file of one column: ASCII's own separator, which no cell holds.
NO_SEPARATOR = "\x1f"
SAMPLE_BYTES, SAMPLE_ROWS, SAMPLE_CELLS, FEWEST_ROWS = 2**20, 200, 20_000, 8
_YEARS = range(1800, 2200)


Checkpoint = Callable[[], None]


class Row(NamedTuple):
    line: int
    """Where it starts, from 1."""
    last_line: int
    cells: list[str]
    is_empty_cell: bool
    """Whether the whole line is a pair of quotes."""


class Layout(NamedTuple):
    separator: str
    header: Row | None
    width: int
    """The cells in a row of data."""
    marks: set[Mark]
    """The decimal marks that the first rows show beyond doubt."""

    @property
    def names(self) -> list[str]:
        """As they are written, so some may be empty."""
        return self.header.cells if self.header else [""] * self.width

    @property
    def lines_above(self) -> int:
        return self.header.last_line if self.header else 0


def rows_in(text: bytes, separator: str, checkpoint: Checkpoint, strict: bool = False) -> Iterator[Row]:
    """Each row that is not an empty line, with its place. It is slow, so it is for samples and for finding faults."""
    lines = io.TextIOWrapper(io.BytesIO(text), "utf-8", "replace", newline="")
    reader, line = csv.reader(lines, delimiter=separator, strict=strict), 1
    try:
        for count, cells in enumerate(reader):
            if not count % 256:
                checkpoint()
            if cells:
                yield Row(line, reader.line_num, [cell.strip() for cell in cells], cells == [""])
            line = reader.line_num + 1
    except csv.Error:
        fault = f"opens a quote that does not close its cell, or has a cell of over {csv.field_size_limit():,} letters"
        raise refusal("malformed_body", f'Line {line} {fault}. Write a quote inside a cell as "".') from None


def layout_of(text: bytes, most_columns: int) -> Layout:
    samples = {separator: _sample(text, separator) for separator in (*SEPARATORS, NO_SEPARATOR)}
    if not any(samples.values()):
        raise refusal("invalid_request", "The file is empty. It needs a line of column names, and then rows.")
    separator = _separator(samples)
    rows = samples[separator]
    width = _usual_width(rows)
    if width > most_columns:
        raise too_large(f"The file has at least {width:,} columns", most_columns, "max_dimension", "Drop some.")
    numeric = _numeric_columns(rows, width)
    header = _header(rows, width, numeric)
    data = [row.cells for row in rows if len(row.cells) == width and (not header or row.line > header.line)]
    return Layout(separator, header, width, marks_shown(cells[column] for cells in data for column in numeric))


def _sample(text: bytes, separator: str) -> list[Row]:
    rows: list[Row] = []
    cells = 0
    # A quote that does not close is reported when the whole file is read.
    with suppress(Refusal):
        for row in rows_in(text[:SAMPLE_BYTES], separator, lambda: None):
            rows += [row] * any(row.cells)
            if len(rows) == SAMPLE_ROWS or (
                (cells := cells + len(row.cells)) > SAMPLE_CELLS and len(rows) >= FEWEST_ROWS
            ):
                break
    # The last may be cut short.
    return rows[:-1] if len(text) > SAMPLE_BYTES and len(rows) > 1 else rows


def _later_half(rows: list[Row]) -> list[Row]:
    """Titles and headers are above it."""
    return rows[len(rows) // 2 :]


def _usual_width(rows: list[Row]) -> int:
    later, every = (Counter(len(row.cells) for row in part) for part in (_later_half(rows), rows))
    return max(later, key=lambda width: (later[width] + every[width] / 2, width), default=0)


def _separator(samples: dict[str, list[Row]]) -> str:
    """The one that leaves the most digits in numbers, and then the most rows of one width."""

    def merit(separator: str) -> tuple[int, float]:
        rows, width = samples[separator], _usual_width(samples[separator])
        numbers = (cell for row in rows for cell in row.cells[:100] if marks_of(cell))
        return sum(map(len, numbers)), sum(len(row.cells) == width for row in rows) / len(rows)

    def splits(separator: str) -> bool:
        rows, width = samples[separator], _usual_width(samples[separator])
        if separator == " ":
            return width > 1 and len(rows[0].cells) == width and bool(_numeric_columns(rows, width))
        if separator == "," and width > 1 and len(rows[0].cells) == 1 and _numeric_columns(samples[NO_SEPARATOR], 1):
            # 1,5 is one number, unless a header has two names for it.
            return any(len(row.cells) == width and all(map(is_word, row.cells[1:])) for row in rows[:50])
        return width > 1

    usual = list(filter(splits, SEPARATORS[:-1])) or list(filter(splits, SEPARATORS[-1:]))
    return max(usual, key=merit, default=NO_SEPARATOR)


def _numeric_columns(rows: list[Row], width: int) -> list[int]:
    columns = zip(*(row.cells for row in _later_half(rows) if len(row.cells) == width), strict=True)
    filled = ([cell for cell in cells if cell not in GAPS_AMONG_NUMBERS] for cells in columns)
    return [index for index, cells in enumerate(filled) if cells and 2 * sum(map(is_word, cells)) <= len(cells)]


def _header(rows: list[Row], width: int, numeric: list[int]) -> Row | None:
    """The fullest row above the numbers. A title has fewer cells, and a row of units comes later."""

    def fullness(row: Row) -> int:
        # pandas and R leave the first name empty.
        return min(width, 1 + sum(cell not in GAPS_AMONG_NUMBERS for cell in row.cells[1:]))

    def is_data(row: Row) -> bool:
        numbers = sum(bool(marks_of(row.cells[column])) for column in numeric if column < len(row.cells))
        is_full = len(row.cells) >= width and 2 * fullness(row) > width
        return 2 * numbers >= len(numeric) > 0 and (is_full or _has_fraction(row))

    first = next((index for index, row in enumerate(rows) if is_data(row)), len(rows))
    candidates = rows[:first] if numeric else rows[: len(rows) // 2 + 1]
    candidates += [row for row in rows[first : first + 1] if _names_with_numbers(row, numeric)]
    if not candidates:
        if not _has_fraction(rows[0]):
            reason = f"Line {rows[0].line} has numbers where the names of the columns belong. Add a line of names."
            raise refusal("invalid_request", reason)
        return None
    lines = {line for row in rows for line in (row.line, row.last_line)}

    def merit(row: Row) -> tuple[bool, int, int]:
        # A title, or `Author,Ann`, is as full as the header of a narrow table. Then an empty line parts them.
        is_parted = width <= 2 and bool(numeric) and row.line - 1 not in lines and row.last_line + 1 in lines
        opens_table = is_parted and all(map(is_word, filter(None, row.cells)))
        is_remark = row.cells[0].startswith(("# ", "sep="))
        return not is_remark, fullness(row), row.line if opens_table else -row.line

    return max(candidates, key=merit)


def _has_fraction(row: Row) -> bool:
    return any(marks_of(cell) and re.search("[.,][0-9]", cell) for cell in row.cells)


def _names_with_numbers(row: Row, numeric: list[int]) -> bool:
    """Such as `id,10,20`, the years of `country,2023,2024`, or pandas' `0,1,2`."""
    cells = [row.cells[column] for column in numeric if column < len(row.cells)]
    if any(map(is_word, cells)):
        return not _has_fraction(row)
    whole = [int(cell) for cell in cells if re.fullmatch("[0-9]{1,4}", cell)]
    are_years = all(each in _YEARS for each in whole) and whole == sorted(set(whole))
    return len(whole) == len(list(filter(None, cells))) > 1 and (are_years or whole == list(range(len(whole))))
