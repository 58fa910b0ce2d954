"""Going over some of the pairs of two batches."""

from collections.abc import Callable
from typing import Any

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.items import take_items
from gaussnode.engines.arrays import any_true
from gaussnode.engines.protocol import Array


def redo_pairs(
    runner: Runner, values: Array, where: Array, slower: Callable[..., Array], rows: Any, columns: Any, width: int
) -> Array:
    """Overwrite the `values` (N, K) that are marked in `where` with `slower(row, column)`."""
    device = runner.device

    def of_block(first: Array, second: Array) -> Results:
        return {"": slower(take_items(device, rows, first), take_items(device, columns, second))}

    if any_true(device, where):
        values[where] = runner.map(of_block, list(device.xp.nonzero(where)), width)[""]
    return values
