"""Whether a column of a sheet is numbers or text, and its values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gaussnode.files.notation import CURRENCY, GAPS, GAPS_AMONG_NUMBERS, GROUP, NUMBER, NUMBER_LIKE, Mark
from gaussnode.files.sheet import Sheet, Strings
from gaussnode.wire.documents import Array
from gaussnode.wire.tables import Text

# Words among numbers are codes, and no slips, if they are over this share of the cells and have this many values.
CODES_SHARE, CODES_COUNT = 0.1, 10
# Digits that a double would not give back: 007, or more than it holds.
_IDENTIFIER = "0[0-9]{2,}|[0-9]{17,}|9[0-9]{15}"
_HEAD = 256
_EITHER_MARK = (
    "could have a decimal mark or a thousands separator. "
    "Save the file with decimal points and no thousands separators, or give the command line --decimal."
)


def values_of(sheet: Sheet, name: str) -> Array | Text:
    """Numbers, with NaN for a gap, or text. A column of numbers with a stray word in it is refused."""
    sheet.checkpoint()
    cells = sheet.columns[name]
    if _are_identifiers(cells):
        return text_of(sheet, name)
    if (plain := _plain_numbers(sheet, cells)) is not None:
        return plain
    return numbers_of(sheet, name) if _is_meant_as_numbers(cells) else text_of(sheet, name)


def text_of(sheet: Sheet, name: str) -> Text:
    coded = _with_nulls(sheet.columns[name], GAPS).combine_chunks().dictionary_encode()
    return Text(coded.dictionary.to_pylist(), coded.indices.fill_null(-1).to_numpy())


def cells_of(text: Text) -> Array:
    """Python strings, and None for a gap."""
    cells: Array = np.array([*text.levels, None], object)[text.codes]
    return cells


def numbers_of(sheet: Sheet, name: str) -> Array:
    if (plain := _plain_numbers(sheet, sheet.columns[name])) is not None:
        return plain
    cells = _with_nulls(sheet.columns[name], GAPS_AMONG_NUMBERS)
    digits = with_point(cells, decimal_mark(sheet, name))
    sheet.checkpoint()
    percent = pc.ends_with(cells, "%")
    if pc.any(percent).as_py() and not pc.all(percent).as_py():
        rarer = 2 * pc.sum(percent).as_py() < pc.count(cells).as_py()
        raise sheet.fault(name, _first(percent, rarer), "is among numbers with and without %. Write them all one way.")
    digits = pc.replace_substring(pc.replace_substring_regex(digits, f"{CURRENCY}|{GROUP}", ""), "%", "e-2")
    numbers: Array = digits.cast(pa.float64()).to_numpy()
    if np.isinf(numbers).any():
        raise sheet.fault(name, int(np.isinf(numbers).argmax()), "is beyond the range of a double. Rescale it.")
    return numbers


def with_point(numbers: Strings, mark: Mark) -> Strings:
    """The same digits, with a decimal point and no other point or comma."""
    ungrouped = pc.replace_substring(numbers, "," if mark == "." else ".", "")
    return pc.replace_substring(pc.replace_substring(ungrouped, ",", "."), "−", "-")


def decimal_mark(sheet: Sheet, name: str) -> Mark:
    """Of a column of numbers. Its own cells decide, and where they cannot, as with 1,234, the rest of the file does."""
    cells, layout = _with_nulls(sheet.columns[name], GAPS_AMONG_NUMBERS), sheet.layout
    fits = {mark: matching(cells, pattern) for mark, pattern in NUMBER.items()}
    marks = [mark for mark, fit in fits.items() if pc.all(fit, min_count=0).as_py()]
    if not marks:
        usual = max(fits, key=lambda mark: (pc.sum(fits[mark]).as_py(), mark in layout.marks))
        row = _first(fits[usual], False)
        if any(fit[row].as_py() for fit in fits.values()):
            raise sheet.fault(name, row, f"does not have the column's decimal mark, {usual!r}. Write it as the others.")
        raise sheet.fault(name, row, "is not a number, in a column of numbers. Mend it, or leave the cell empty.")
    sheet.checkpoint()
    if len(marks) == 1:
        # One 1,5 among the 1.234 of a file with decimal points is a slip, and does not make the others thousands.
        other: Mark = "." if marks == [","] else ","
        grouped = pc.and_(fits[other], pc.match_substring(cells, other))
        if other in layout.marks and pc.any(grouped).as_py():
            raise sheet.fault(name, _first(grouped, True), _EITHER_MARK)
        return marks[0]
    marked = pc.match_substring_regex(cells, "[.,]")
    if not pc.any(marked).as_py():
        return marks[0]
    if len(layout.marks) == 1:
        return next(iter(layout.marks))
    # The separator is the last witness: files have semicolons because their numbers have decimal commas.
    has_comma, has_semicolons = pc.any(pc.match_substring(cells, ",")).as_py(), layout.separator == ";"
    if has_comma and has_semicolons and not layout.marks:
        return ","
    if not has_comma and (not has_semicolons or pc.all(marked).as_py()):
        return "."
    raise sheet.fault(name, _first(marked, True), _EITHER_MARK)


def _plain_numbers(sheet: Sheet, cells: Strings) -> Array | None:
    """The quick way, for a column that has only the decimal mark of its file, and no other notation."""
    if len(sheet.layout.marks) != 1 and sheet.layout.separator == ";":
        return None
    parts: list[Array] = []
    # Arrow is slow to fail on a long piece of text, so the first is short.
    for piece in filter(len, (*cells[:_HEAD].chunks, *cells[_HEAD:].chunks)):
        piece = _with_nulls(piece, GAPS_AMONG_NUMBERS) if _may_have_gaps(piece) else piece
        try:
            pointed = _with_marks_swapped(piece) if sheet.layout.marks == {","} else piece
            parts.append(pointed.cast(pa.float64()).to_numpy(zero_copy_only=False))
        except pa.ArrowInvalid:
            return None
    numbers = np.concatenate(parts)
    return None if np.isinf(numbers).any() else numbers


def _may_have_gaps(piece: Strings) -> bool:
    """No gap ends with a digit."""
    _, offsets, characters = piece.buffers()
    ends = np.frombuffer(offsets, np.int32)[piece.offset :][: len(piece) + 1]
    if (ends[1:] == ends[:-1]).any():
        return True
    return bool((np.frombuffer(characters, np.uint8)[ends[1:] - 1] - np.uint8(ord("0")) > 9).any())


def _with_marks_swapped(piece: Strings) -> Strings:
    """Each byte keeps its place, which is much faster than replacing text cell by cell."""
    known, offsets, characters = piece.buffers()
    swapped = pa.py_buffer(characters.to_pybytes().translate(bytes.maketrans(b",.", b".,")))
    return pa.Array.from_buffers(pa.string(), len(piece), [known, offsets, swapped], offset=piece.offset)


def _are_identifiers(cells: Strings) -> bool:
    for part in (cells[:_HEAD], cells):
        if not pc.all(pc.ascii_is_decimal(_with_nulls(part, GAPS)), min_count=0).as_py():
            return False
    return bool(pc.any(matching(cells, _IDENTIFIER)).as_py())


def _is_meant_as_numbers(cells: Strings) -> bool:
    if not pc.any(matching(cells, "|".join(NUMBER.values()))).as_py():
        return False
    cells = _with_nulls(cells, GAPS_AMONG_NUMBERS).drop_null()
    words = cells.filter(pc.invert(matching(cells, NUMBER_LIKE)))
    are_codes = len(words) > CODES_SHARE * len(cells) and len(words.unique()) >= CODES_COUNT
    return 2 * len(words) <= len(cells) and not are_codes


def _with_nulls(cells: Strings, gaps: tuple[str, ...]) -> Strings:
    is_gap = pc.is_in(cells, pa.array(gaps))
    return pc.if_else(is_gap, None, cells) if pc.any(is_gap).as_py() else cells


def matching(cells: Strings, pattern: str) -> Strings:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def _first(flags: Strings, value: bool) -> int:
    return int(pc.index(flags, value).as_py())
