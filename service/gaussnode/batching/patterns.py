"""Grouping rows by which of their coordinates are missing."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from gaussnode.batching.blocks import Results, Runner
from gaussnode.engines.protocol import Array, Device

# A pattern gets a group of its own when it has this many rows, and its block is worth sharing.
COMMON_PATTERN_ROWS = 32
WORTH_SHARING = 4


class Group(NamedTuple):
    """`rows` (N) that lack equally many coordinates: `columns`, (N, m) or shared (1, m), ascending."""

    rows: Array
    columns: Array


def group_rows(engine: Device, missing: Array) -> list[Group]:
    """Split the rows of `missing` (N, D) into groups that can each be handled as one batch."""
    xp = engine.xp
    counts = xp.count_nonzero(missing, axis=1)
    groups: list[Group] = []
    for count in engine.download([xp.unique_values(counts)])[0].tolist():
        rows = xp.nonzero(counts == count)[0]
        columns = xp.reshape(xp.nonzero(xp.take(missing, rows, axis=0))[1], (rows.shape[0], count))
        groups += _split_off_common(engine, Group(rows, columns))
    return groups


def _split_off_common(engine: Device, group: Group) -> Iterator[Group]:
    rows, columns = group
    while columns.shape[1] >= WORTH_SHARING and rows.shape[0]:
        alike = engine.xp.all(columns == columns[:1, :], axis=1)
        if int(engine.xp.count_nonzero(alike)) < max(COMMON_PATTERN_ROWS, rows.shape[0] // 64):
            break
        yield Group(rows[alike], columns[:1, :])
        rows, columns = rows[~alike], columns[~alike]
    if rows.shape[0]:
        yield Group(rows, columns)


def map_groups(
    runner: Runner,
    formula: Callable[[Array, Array], Results],
    groups: list[Group],
    width: Callable[[Group], int],
    summed: Collection[str] = (),
) -> Results:
    """`runner.map` of `formula(rows, columns)` over each group, with the rows back in their order."""
    xp = runner.device.xp
    parts = [runner.map(formula, group, width(group), summed) for group in groups]
    results: Results = {}
    order = None
    for name in parts[0]:
        pieces = [part[name] for part in parts]
        if name in summed:
            results[name] = sum(pieces[1:], pieces[0])
            continue
        if order is None:
            order = xp.argsort(xp.concat([group.rows for group in groups]))
        results[name] = xp.take(xp.concat(pieces), order, axis=0)
    return results
