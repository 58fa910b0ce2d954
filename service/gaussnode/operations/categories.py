"""A regression's table, where a column of text is a category: it becomes a column of 0 and 1 for each of its values."""

from collections import Counter
from typing import Any

import numpy as np

from gaussnode.errors import quoted
from gaussnode.operations.tables import Column, require_unicode, stacked, used_columns
from gaussnode.wire.documents import Array, too_large
from gaussnode.wire.fields import Rows
from gaussnode.wire.names import as_list, is_text, loosely
from gaussnode.wire.tables import Table, Text, length_of

Categories = dict[str, list[str]]


def rows_to_fit(table: Table) -> Rows:
    columns = used_columns(table, None)
    categories = {name: column.levels for name, column in columns.items() if isinstance(column, Text)}
    for name, levels in categories.items():
        require_unicode(table, name, "".join(levels))
    return _rows(table, columns, categories)


def rows_to_predict(table: Table, wanted: list[str], sent: Any) -> Rows:
    """`sent` is the model's categories, not yet validated."""
    listed = {name: as_list(levels) for name, levels in sent.items()} if type(sent) is dict else {}
    return _rows(table, used_columns(table, wanted), {name: each for name, each in listed.items() if is_text(each)})


def spans(names: list[str], categories: Categories) -> tuple[list[slice], int]:
    """The columns of the array that each category has, and the width of the array."""
    ends = np.cumsum([len(categories.get(name, [name])) for name in names]).tolist()
    found = [
        slice(end - len(categories[name]), end) for name, end in zip(names, ends, strict=True) if name in categories
    ]
    return found, ends[-1] if ends else 0


def _rows(table: Table, columns: dict[str, Column], categories: Categories) -> Rows:
    width, limit = spans(list(columns), categories)[1], table.limits.max_dimension
    if width > limit:
        widest = max(categories, key=lambda name: len(categories[name]))
        what = f"Each value of a text column counts as a column, and {quoted(widest)} has {len(categories[widest]):,}"
        raise too_large(what, limit, "max_dimension", "Leave it out, or group its values.")
    table.require_room(width * length_of(next(iter(columns.values()))))
    parts: list[Array] = []
    for name, column in columns.items():
        if name in categories:
            parts.extend(_indicators(table, name, column, categories[name]))
        elif isinstance(column, Text):
            reason = f"holds text, such as {quoted(column.levels[0])}, and the fit had numbers. Send numbers."
            raise table.fault("invalid_request", name, reason)
        else:
            parts.append(column)
    return Rows(stacked(parts), list(columns), categories)


def _indicators(table: Table, name: str, column: Column, levels: list[str]) -> Array:
    """(levels, N). A null is NaN in all of them, and a value that is no level is 0 in all."""
    if not isinstance(column, Text):
        if not np.isnan(column).all():
            reason = f"holds numbers, and the fit had text, such as {quoted(levels[0])}. Send it as text."
            raise table.fault("invalid_request", name, reason)
        return np.full((len(levels), len(column)), np.nan)
    alike, exact = Counter(map(loosely, levels)), {level: index for index, level in enumerate(levels)}
    near = {loosely(level): index for level, index in exact.items() if alike[loosely(level)] == 1}
    indices = np.array([exact.get(each, near.get(loosely(each), -1)) for each in column.levels])
    return np.where(column.codes < 0, np.nan, indices[column.codes] == np.arange(len(levels))[:, None])
