"""Which items of a batch have failed, and why. A formula returns this beside its value, and its caller refuses."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gaussnode.engines.arrays import any_true
from gaussnode.engines.protocol import Array, Device, Engine
from gaussnode.errors import MAX_OFFENDERS, Code, Offender, Place, Refusal


class Fault(NamedTuple):
    """An item has this fault if it has a true anywhere in `where` (B, …). Its value then means nothing."""

    where: Array
    code: Code
    reason: str | Callable[[int, int], str]
    """Text may name the first true, as {coordinate}, or {row} and {column}. A function gets the item and that index."""


# Statuses add up with +, and an item is refused for its first fault.
Status: TypeAlias = tuple[Fault, ...]
OK: Status = ()


def failing(engine: Engine, where: Array, code: Code, reason: str | Callable[[int, int], str]) -> Status:
    return (Fault(where, code, reason),) if any_true(engine, where) else OK


def overflowing(engine: Engine, values: Array) -> Status:
    reason = "The result is beyond the range of a double. Rescale the inputs."
    return failing(engine, ~engine.xp.isfinite(values), "out_of_range", reason)


def only_among(engine: Engine, status: Status, items: Array) -> Status:
    """The status of the items marked in `items` (B), with all the others sound."""
    masks = (fault.where & items[(..., *[None] * (fault.where.ndim - 1))] for fault in status)
    return sum((failing(engine, mask, *fault[1:]) for mask, fault in zip(masks, status, strict=True)), OK)


class ItemRefusal(Refusal):
    """For faults in values. `items` lists every item at fault, and is None if the batch was of one, or shared it."""

    def __init__(self, offenders: Sequence[Offender], items: Array | None) -> None:
        super().__init__(offenders)
        self.items = items

    def renumbered(self, numbers: Array) -> "ItemRefusal":
        """For a part of a batch, whose items have these `numbers` in the whole."""
        offenders = [each._replace(item=int(numbers[each.item or 0])) for each in self.offenders]
        return ItemRefusal(offenders, numbers if self.items is None else numbers[self.items])


def together(refusals: Iterable[ItemRefusal]) -> ItemRefusal:
    """One refusal for several of one batch. A shared fault stands alone."""
    offenders, items = [], []
    for each in refusals:
        if each.items is None:
            return each
        offenders += each.offenders
        items.append(each.items)
    return ItemRefusal(offenders, np.concatenate(items))


def require(device: Device, status: Status, place: Place) -> None:
    """Refuse the items that have failed, as faults of the request's field at `place`."""
    if not status:
        return
    faults = [each for each in status if each.where.shape[0] == 1][:1] or status
    marks = [mask.reshape(len(mask), -1) for mask in device.download([each.where for each in faults])]
    failed = np.array([mask.any(axis=1) for mask in marks])
    items, is_batch = np.flatnonzero(failed.any(axis=0)), failed.shape[1] > 1

    def offender(item: int) -> Offender:
        first = failed[:, item].argmax()
        (where, code, reason), index = faults[first], int(marks[first][item].argmax())
        row, column = divmod(index, where.shape[-1])
        text = reason(item, index) if callable(reason) else reason.format(coordinate=index, row=row, column=column)
        return Offender(code, text, place, item if is_batch or place.batched else None)

    raise ItemRefusal([offender(item) for item in items[:MAX_OFFENDERS].tolist()], items if is_batch else None)
