"""From a table in a request to the array of rows that a route takes."""

import numpy as np

from gaussnode.errors import quoted, refusal
from gaussnode.operations.names import matched
from gaussnode.wire.documents import Array
from gaussnode.wire.fields import Rows
from gaussnode.wire.tables import Table, Text

Column = Array | Text


def used_columns(table: Table, wanted: list[str] | None) -> dict[str, Column]:
    """The `wanted` columns under those names, or else all of them."""
    names = table.names
    if wanted is not None:
        remedy = "Rename that column, or send this one with null for each value that is missing."
        names = [names[position] for position in matched(wanted, names, f"/{table.field}", "column", remedy)]
    if not names:
        raise refusal("shape_mismatch", "This table has no columns. Send at least one.", f"/{table.field}")
    for name in names:
        require_unicode(table, name, name)
    return dict(zip(wanted or names, table.columns(names), strict=True))


def require_unicode(table: Table, name: str, text: str) -> None:
    """JSON can spell half of a surrogate pair, which no answer could hold."""
    if text.encode(errors="replace").decode() != text:
        raise table.fault("invalid_request", name, "has text that is not valid Unicode. Send it as UTF-8.")


def rows_of(table: Table, wanted: list[str] | None) -> Rows:
    """For a route that takes only numbers."""
    columns = used_columns(table, wanted)
    for name, column in columns.items():
        if isinstance(column, Text):
            reason = f"holds text, such as {quoted(column.levels[0])}. Send numbers with no quotes, or leave it out."
            raise table.fault("invalid_request", name, reason)
    return Rows(stacked([each for each in columns.values() if not isinstance(each, Text)]), list(columns))


def stacked(columns: list[Array]) -> Array:
    """(N, D). Each column stays contiguous, which is the quicker copy and the layout that blocks are given anyway."""
    with np.errstate(invalid="ignore"):
        return np.stack(columns, dtype=np.float64).T
