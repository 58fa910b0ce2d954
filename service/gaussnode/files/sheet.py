"""A file's bytes as named columns of cells, still as they were written. Arrow splits them, and guesses nothing."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

import charset_normalizer
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gaussnode.errors import Refusal, quoted, refusal
from gaussnode.files.layout import SAMPLE_BYTES, Checkpoint, Layout, Row, layout_of, rows_in
from gaussnode.files.notation import Mark
from gaussnode.settings import Limits
from gaussnode.wire.documents import too_large

Strings: TypeAlias = Any
"""An Arrow array of text."""

# Arrow needs a row to fit in a block, and a letter may take four bytes.
BLOCK_BYTES, LONGEST_ROW = 2**22, 2**19
# Spreadsheets, archives and Parquet start so, and no text has a zero byte.
_NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")
_TOTALS = ("total", "totals", "grand total", "sum", "summe", "gesamt")


@dataclass
class Sheet:
    """A place in a message is a line and column of the file, from 1."""

    text: bytes
    layout: Layout
    names: list[str]
    columns: dict[str, Strings]
    """With no outer spaces. A column with no name and no cells is left out."""
    checkpoint: Checkpoint

    @property
    def length(self) -> int:
        return len(next(iter(self.columns.values())))

    def fault(self, name: str, row: int, reason: str) -> Refusal:
        line = next(islice(_data_rows(self.text, self.layout, self.checkpoint), row, None)).line
        place = f"Line {line}, column {self.names.index(name) + 1} ({quoted(name)})"
        return refusal("invalid_request", f"{place}: {quoted(self.columns[name][row].as_py())} {reason}")


def read_sheet(body: bytes, limits: Limits, checkpoint: Checkpoint = lambda: None, mark: Mark | None = None) -> Sheet:
    """`mark` settles the numbers that could have either decimal mark."""
    text = _as_utf8(body)
    layout = layout_of(text, limits.max_dimension)
    if (tight := _without_spaces_before_quotes(text, layout.separator)) is not text:
        text, layout = tight, layout_of(tight, limits.max_dimension)
    layout = layout._replace(marks={mark}) if mark else layout
    columns = _columns(text, layout, limits, checkpoint)
    given = layout.names
    if any(given[layout.width :]) or any(_has_text(cells) for cells in columns[len(given) :]):
        # The header is not as wide as the rows, so this refuses one of them.
        all(_even_rows(text, layout, checkpoint))
    given = (given + [""] * layout.width)[: layout.width]
    names = [name or f"column_{number}" for number, name in enumerate(given, 1)]
    _require_distinct(names, layout)
    kept = {name: cells for name, own, cells in zip(names, given, columns, strict=True) if own or _has_text(cells)}
    if not (kept and len(columns[0])):
        raise refusal("invalid_request", f"The file has no rows below its header, on line {layout.lines_above}.")
    sheet = Sheet(text, layout, names, kept, checkpoint)
    _refuse_totals(sheet)
    return sheet


def _as_utf8(body: bytes) -> bytes:
    # The first of these that can decode it. With a sample of one byte, none wins by how its text looks.
    found = charset_normalizer.from_bytes(
        body, 1, 1, threshold=1e9, cp_isolation=["utf_8", "utf_16", "cp1252"], preemptive_behaviour=False
    ).best()
    # Files that were joined have a byte order mark at the start of each part.
    if found is None or body.startswith(_NOT_TEXT) or b"\0" in (text := str(found).replace("\ufeff", "").encode()):
        raise refusal(
            "malformed_body", "The file is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV, in UTF-8."
        )
    return text


def _without_spaces_before_quotes(text: bytes, separator: str) -> bytes:
    """In `1, "a, b"` the quote is meant to open the cell."""
    opening = re.compile(re.escape(separator).encode() + rb' {1,40}"(?=[^"\r\n,;\t|])')
    return opening.sub(separator.encode() + b'"', text) if opening.search(text, 0, SAMPLE_BYTES) else text


def _columns(text: bytes, layout: Layout, limits: Limits, checkpoint: Checkpoint) -> list[Strings]:
    start = re.compile(rb"(?:[^\r\n]*+(?:\r\n?|\n|$)){%d}+" % layout.lines_above).match(text)
    assert start is not None
    try:
        columns = _split(memoryview(text)[start.end() :], layout, limits, checkpoint)
    except pa.ArrowInvalid:
        # A row has another length. It may be only blank.
        even = io.StringIO()
        csv.writer(even, delimiter=layout.separator).writerows(_even_rows(text, layout, checkpoint))
        columns = _split(memoryview(even.getvalue().encode()), layout, limits, checkpoint)
    if b'"' in text and any(_has_line_end(piece) for cells in columns for piece in cells.chunks):
        _require_closed_quotes(text, layout, checkpoint)
    return columns


def _split(data: memoryview, layout: Layout, limits: Limits, checkpoint: Checkpoint) -> list[Strings]:
    pieces: list[list[Strings]] = [[] for _ in range(layout.width)]
    count = 0
    for batch in _batches(data, layout):
        checkpoint()
        if (count := count + batch.num_rows * layout.width) > limits.max_result_numbers:
            raise too_large("The file has too many cells", limits.max_result_numbers, "max_result_numbers")
        for piece, cells in zip(pieces, _tidied(batch.columns), strict=True):
            piece.append(cells)
    return [pa.chunked_array(piece, pa.string()) for piece in pieces]


def _batches(data: memoryview, layout: Layout) -> Iterator[Any]:
    if not re.search(rb"[^\r\n]", data):
        return
    # Arrow's threads get no Python object, since letting go of one as Python exits aborts the process.
    own, names = pa.allocate_buffer(len(data)), list(map(str, range(layout.width)))
    memoryview(own).cast("B")[:] = data
    yield from pyarrow.csv.open_csv(
        pa.BufferReader(own),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=BLOCK_BYTES, column_names=names),
        pyarrow.csv.ParseOptions(delimiter=layout.separator, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
    )


def _tidied(written: list[Strings]) -> list[Strings]:
    """With no outer spaces, and no blank rows. In a file of one column, "" is a gap, as pandas writes it."""
    columns = list(map(pc.utf8_trim_whitespace, written))
    filled = pc.equal(written[0], "") if len(columns) == 1 else pa.repeat(False, len(columns[0]))
    for cells in columns:
        filled = pc.or_(filled, pc.not_equal(cells, ""))
        if not filled.false_count:
            return columns
    return [cells.filter(filled) for cells in columns]


def _has_text(cells: Strings) -> bool:
    return bool(pc.any(pc.not_equal(cells, "")).as_py())


def _has_line_end(cells: Strings) -> bool:
    return bool(cells.buffers()[2] and re.search(rb"[\r\n]", cells.buffers()[2]))


def _data_rows(text: bytes, layout: Layout, checkpoint: Checkpoint) -> Iterator[Row]:
    for row in rows_in(text, layout.separator, checkpoint):
        if row.line > layout.lines_above and (any(row.cells) or (layout.width == 1 and row.is_empty_cell)):
            yield row


def _require_closed_quotes(text: bytes, layout: Layout, checkpoint: Checkpoint) -> None:
    """A stray quote would swallow the rows below it."""
    for _ in rows_in(text, layout.separator, checkpoint, strict=True):
        pass


def _even_rows(text: bytes, layout: Layout, checkpoint: Checkpoint) -> Iterator[list[str]]:
    """The slow way, which refuses a ragged row by its line. Arrow does not say which it is."""
    names = layout.names
    for row in _data_rows(text, layout, checkpoint):
        count, source, expected = len(row.cells), "most rows have", layout.width
        if layout.header and (any(row.cells[len(names) :]) or any(names[count:])):
            source, expected = f"the header on line {layout.header.line} has", len(names)
        if count != expected:
            if row.last_line > row.line:
                _require_closed_quotes(text, layout, checkpoint)
            reason = f"Line {row.line} has {count} cell{'s' * (count > 1)}, but {source} {expected}."
            remedy = (
                "is missing. Add it, or delete the line" if count < expected else "is extra. Quote it, or delete it"
            )
            raise refusal("shape_mismatch", f"{reason} Column {min(count, expected) + 1} {remedy}.")
        if sum(map(len, row.cells)) + count > LONGEST_ROW:
            raise refusal("too_large", f"Line {row.line} has over {LONGEST_ROW:,} letters. Shorten it.")
        yield row.cells


def _require_distinct(names: list[str], layout: Layout) -> None:
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        first, second, *_ = (number for number, each in enumerate(names, 1) if each == name)
        reason = f"{quoted(name)} is also the name of column {first}. Rename one."
        raise refusal("invalid_request", f"Line {layout.lines_above}, column {second}: {reason}")


def _refuse_totals(sheet: Sheet) -> None:
    name, cells = next(iter(sheet.columns.items()))
    last = cells[-1].as_py()
    if (
        len(sheet.columns) > 1
        and last.casefold().rstrip(":") in _TOTALS
        and pc.index(cells, last).as_py() == len(cells) - 1
    ):
        raise sheet.fault(name, len(cells) - 1, "starts a row of totals, which is not data. Delete that row.")
