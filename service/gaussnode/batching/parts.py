"""Running some items of a batch one way and the rest another, such as the definite and the singular ones."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.items import batch_length, take_items
from gaussnode.batching.status import ItemRefusal, together
from gaussnode.engines.arrays import with_batch
from gaussnode.engines.protocol import Array

# From inputs to results that each have the batch axis.
Way = Callable[..., Results]


def with_fallback(
    runner: Runner, usual: Way, other: Way, may_switch: Callable[[], Array], inputs: Sequence[Any]
) -> Results:
    """`usual(*inputs)`, with `other` for each item that it refuses and that `may_switch` (B).

    So a batch that needs no fallback pays nothing, and an item's own numbers decide its way.
    """
    try:
        return usual(*inputs)
    except ItemRefusal as caught:
        # A new one has no traceback, which would keep all the factors of that attempt alive.
        refused: Results | ItemRefusal = ItemRefusal(caught.offenders, caught.items)
    switched = np.zeros(batch_length(tuple(inputs)), bool)
    allowed = np.broadcast_to(runner.to_host(may_switch()), switched.shape)
    while isinstance(refused, ItemRefusal):
        failed = np.flatnonzero(~switched) if refused.items is None else refused.items
        if not allowed[failed].any():
            break
        switched[failed] = allowed[failed]
        refused = _attempt(runner, usual, inputs, ~switched)
    if not switched.size:  # An empty batch, in which what is shared was refused.
        return other(*inputs)
    return _merged(runner, switched, refused, _attempt(runner, other, inputs, switched))


def in_parts(runner: Runner, usual: Way, other: Way, switched: Array, inputs: Sequence[Any]) -> Results:
    """`usual(*inputs)`, with `other` for the items that are `switched` (B)."""
    marks = runner.to_host(switched)
    if marks.all() or not marks.any():
        return (other if marks.any() else usual)(*inputs)
    return _merged(runner, marks, _attempt(runner, usual, inputs, ~marks), _attempt(runner, other, inputs, marks))


def _attempt(runner: Runner, way: Way, inputs: Sequence[Any], chosen: Array) -> Results | ItemRefusal:
    """The results of the items that are `chosen` (B, on the host), or their refusal as items of the whole batch."""
    if not (items := np.flatnonzero(chosen)).size:
        return {}
    try:
        return way(*(inputs if chosen.all() else take_items(runner.device, tuple(inputs), runner.to_device(items))))
    except ItemRefusal as refused:
        if chosen.all() or (refused.items is None and items.size > 1):
            return ItemRefusal(refused.offenders, refused.items)
        return refused.renumbered(items)


def _merged(runner: Runner, switched: Array, usual: Results | ItemRefusal, other: Results | ItemRefusal) -> Results:
    if isinstance(usual, ItemRefusal) or isinstance(other, ItemRefusal):
        refusals = [each for each in (usual, other) if isinstance(each, ItemRefusal)]
        shared = [each for each in refusals if each.items is None]
        offenders = sorted((offender for each in refusals for offender in each.offenders), key=lambda o: o.item or 0)
        raise shared[0] if shared else ItemRefusal(offenders, together(refusals).items)
    if not (usual and other):
        return usual or other
    device, marks, merged = runner.device, runner.to_device(switched), Results()
    for name, values in usual.items():
        whole = merged[name] = device.xp.empty((len(switched), *values.shape[1:]), dtype=values.dtype)
        whole[~marks] = with_batch(device, values, int((~switched).sum()))
        whole[marks] = with_batch(device, other[name], int(switched.sum()))
    return merged
