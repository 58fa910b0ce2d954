"""Small array helpers that the formulas share."""

import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from gaussnode.errors import MAX_OFFENDERS, Code, Offender, Place, Refusal
from gaussnode.maths.engine import Array, Engine

EPSILON = 2.0**-52
LOG_2PI = math.log(2 * math.pi)
SMALL_GRAM = 32

T = TypeVar("T")


class lazy(Generic[T]):
    """`functools.cached_property` without the lock that Python 3.11 shares among all instances."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        value = instance.__dict__[self.compute.__name__] = self.compute(instance)
        return value


class lazy_once(lazy[T]):
    """For what threads share and is costly: the others wait for the first. The instance has a reentrant `lock`."""

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        with instance.lock:
            known: dict[str, T] = instance.__dict__
            return known[self.compute.__name__] if self.compute.__name__ in known else super().__get__(instance)


_FINITE: WeakValueDictionary[int, Array] = WeakValueDictionary()


def mark_finite(array: Array) -> None:
    """Spare a large host result another pass through memory to check it. It is frozen, so the mark stays true."""
    if isinstance(array, np.ndarray):
        array.flags.writeable = False
        _FINITE[id(array)] = array


def is_marked_finite(array: Array) -> bool:
    return not array.flags.writeable and _FINITE.get(id(array)) is array


def any_true(engine: Engine, mask: Array) -> bool:
    return bool(engine.xp.count_nonzero(mask))


def all_true(engine: Engine, mask: Array) -> bool:
    return bool(engine.xp.count_nonzero(mask) == mask.size)


def to_host(engine: Engine, array: Array) -> Array:
    return engine.download([array])[0]


def to_device(engine: Engine, array: Array) -> Array:
    return engine.upload([array])[0]


def as_float(engine: Engine, array: Array) -> Array:
    converted: Array = engine.xp.astype(array, engine.xp.float64)
    return converted


def outer(left: Array, right: Array) -> Array:
    return left[..., :, None] * right[..., None, :]


def diagonal_matrix(engine: Engine, diagonal: Array) -> Array:
    xp = engine.xp
    matrices: Array = xp.where(xp.eye(diagonal.shape[-1], dtype=xp.bool), diagonal[..., None], 0.0)
    return matrices


def symmetrised(matrices: Array) -> Array:
    # Halving first keeps the sum from overflowing.
    return 0.5 * matrices + 0.5 * matrices.mT


def weighted_gram(engine: Engine, columns: Array, weights: Array) -> Array:
    """Σ w·ccᵀ over the columns (B, D, n), with weights (B, 1, n) that are not negative."""
    if columns.shape[1] > SMALL_GRAM or columns.shape[2] < SMALL_GRAM:
        return engine.gram(columns * engine.xp.sqrt(weights))
    # For few rows the square roots cost more than the half of the product that symmetry saves.
    return symmetrised(engine.matmul(columns * weights, columns.mT))


def with_batch(engine: Engine, array: Array, count: int) -> Array:
    if array.shape[0] == count:
        return array
    widened: Array = engine.xp.broadcast_to(array, (count, *array.shape[1:]))
    return widened


def common_batch(*arrays: Array) -> int:
    for array in arrays:
        if array.shape[0] != 1:
            return int(array.shape[0])
    return 1


def joined(engine: Engine, arrays: list[Array], axis: int) -> Array:
    """Concatenate along `axis`, after pairing up the batches."""
    count = common_batch(*arrays)
    whole: Array = engine.xp.concat([with_batch(engine, array, count) for array in arrays], axis=axis)
    return whole


def take_items(engine: Engine, array: Array, items: Array) -> Array:
    """Some items of a batch. A shared array stays shared."""
    return array if array.shape[0] == 1 else engine.take(array, items)


def take_coordinates(engine: Engine, array: Array, indices: Array) -> Array:
    """`array[:, indices]`, keeping a batch that lies along memory so."""
    permute, rest = engine.xp.permute_dims, range(1, array.ndim)
    taken: Array = permute(engine.xp.take(permute(array, (*rest, 0)), indices, axis=0), (len(rest), *range(len(rest))))
    return taken


def take_submatrices(engine: Engine, matrices: Array, indices: Array) -> Array:
    """These rows and columns, likewise."""
    xp, (count, size, _), kept = engine.xp, matrices.shape, indices.shape[0]
    cells = xp.reshape(indices[:, None] * size + indices[None, :], (-1,))
    taken = take_coordinates(engine, xp.reshape(matrices, (count, size * size)), cells)
    result: Array = xp.reshape(taken, (count, kept, kept))
    return result


def first_true(engine: Engine, mask: Array) -> int:
    return int(to_host(engine, mask).argmax())


def refine(engine: Engine, values: Array, where: Array, better: Callable[..., Array], *inputs: Array) -> Array:
    """Overwrite the few `values` that need it with a slower formula of the same `inputs`."""
    if any_true(engine, where):
        values[where] = better(*(engine.xp.broadcast_to(array, where.shape)[where] for array in inputs))
    return values


def offenders_among(
    engine: Engine, failed: Array, place: Place, explain: Callable[[int], tuple[Code, str]]
) -> list[Offender]:
    """An offender for each item of the batch that has a true anywhere in `failed`."""
    marks = to_host(engine, failed)
    items = np.flatnonzero(marks.any(axis=tuple(range(1, marks.ndim))))[:MAX_OFFENDERS].tolist()
    named = place.batched or len(marks) > 1
    return [Offender(*explain(item), place, item if named else None) for item in items]


def refuse_items(engine: Engine, failed: Array, place: Place, code: Code, reason: str) -> None:
    """Refuse each item with a true in `failed`. `{coordinate}` in the reason is where its first one is."""
    if not any_true(engine, failed):
        return

    def explain(item: int) -> tuple[Code, str]:
        return code, reason.format(coordinate=first_true(engine, failed[item, ...]))

    raise Refusal(offenders_among(engine, failed, place, explain))
