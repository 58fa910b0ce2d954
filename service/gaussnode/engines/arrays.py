"""Helpers for any array with a leading batch axis."""

from gaussnode.engines.protocol import Array, Engine

EPSILON = 2.0**-52


def any_true(engine: Engine, mask: Array) -> bool:
    return bool(engine.xp.count_nonzero(mask))


def all_true(engine: Engine, mask: Array) -> bool:
    return bool(engine.xp.count_nonzero(mask) == mask.size)


def count_true(engine: Engine, mask: Array) -> Array:
    """Along the last axis, as floats."""
    return engine.xp.astype(engine.xp.count_nonzero(mask, axis=-1), engine.xp.float64)


def nonzero_or_one(engine: Engine, sizes: Array) -> Array:
    """To divide by, where a size of 0 has only zeros to divide."""
    return engine.xp.where(sizes > 0, sizes, 1.0)


def share_of(engine: Engine, part: Array, whole: Array) -> Array:
    """part/whole, where a whole of 0 has parts of 0."""
    return part / nonzero_or_one(engine, whole)


def with_batch(engine: Engine, array: Array, count: int) -> Array:
    return array if array.shape[0] == count else engine.xp.broadcast_to(array, (count, *array.shape[1:]))


def common_batch(*arrays: Array) -> int:
    for array in arrays:
        if array.shape[0] != 1:
            return int(array.shape[0])
    return 1


def joined(engine: Engine, arrays: list[Array], axis: int) -> Array:
    """Concatenate along `axis`, after pairing up the batches."""
    count = common_batch(*arrays)
    return engine.xp.concat([with_batch(engine, array, count) for array in arrays], axis=axis)
