"""Holding one engine to another on every primitive."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gaussnode.engines.protocol import FUSABLE, Array, Device

Case = tuple[str, Callable[..., Any], list[Array]]


def first_disagreement(engine: Device, reference: Device) -> str | None:
    """The first primitive on which `engine` does not give the answers of `reference`."""
    for name, primitive, inputs in _cases():
        with np.errstate(all="ignore"):
            got, expected = (_run(each, primitive, inputs) for each in (engine, reference))
        for one, other in zip(got, expected, strict=True):
            if one.shape != other.shape or not np.allclose(one, other, rtol=1e-9, atol=1e-11, equal_nan=True):
                return name
    return None


def _run(engine: Device, primitive: Callable[..., Any], inputs: list[Array]) -> list[Array]:
    results = primitive(engine, *engine.upload(inputs))
    return engine.download(results if isinstance(results, tuple) else [results])


def _first_failed_pivot(engine: Device, matrices: Array) -> Array:
    xp = engine.xp
    failed = xp.astype(xp.isnan(engine.diagonal(engine.cholesky(matrices))), xp.int64)
    return xp.argmax(failed, axis=-1) + xp.max(failed, axis=-1)


def _stored(engine: Device, block: Array) -> Array:
    target: Array = engine.xp.zeros(block.shape)
    engine.store(target, engine.arrange(block))
    return target


def _squared_norms(engine: Device, lower: Array, centres: Array, rows: Array) -> tuple[Array, ...]:
    return tuple(engine.squared_norms(lower, kind)(centres[:, :, 0], rows) for kind in ("lower", "inverse of lower"))


def _centred_sums(engine: Device, rows: Array, centres: Array, weights: Array | None = None) -> tuple[Array, ...]:
    return (*engine.centred_sums(rows, centres, weights, True), *engine.centred_sums(rows, centres, weights, False))


def _rebuilt(engine: Device, matrices: Array) -> Array:
    values, vectors = engine.eigh(matrices)
    return engine.matmul(vectors * values[:, None, :], vectors.mT)


def _decomposed(engine: Device, matrices: Array) -> tuple[Array, ...]:
    left, values, right = engine.svd(matrices)
    return engine.matmul(left * values[:, None, :], right[:, : values.shape[1], :]), values, engine.gram(right)


def _sorted(engine: Device, values: Array) -> tuple[Array, ...]:
    xp = engine.xp
    return xp.sort(values), xp.take(values, xp.argsort(values)), xp.sort(xp.unique_values(values)), xp.argmax(values)


def _masked(engine: Device, values: Array) -> tuple[Array, ...]:
    xp, mask = engine.xp, engine.xp.isnan(values)
    filled = xp.where(mask, 0.0, values)
    filled[mask] = xp.arange(int(xp.count_nonzero(mask)), dtype=xp.float64)
    return filled, values[~mask], values[~xp.any(mask, axis=1)], *xp.nonzero(mask)


def _counted(engine: Device, values: Array) -> tuple[Array, ...]:
    xp, mask = engine.xp, engine.xp.isnan(values)
    total = xp.asarray(xp.count_nonzero(mask))
    return total, xp.count_nonzero(mask, axis=1), xp.any(mask, axis=0), xp.all(~mask, axis=1)


def _cases() -> Iterator[Case]:
    random = np.random.default_rng(0)
    for count, size in ((1, 3), (20, 5), (2, 70), (0, 4)):
        root = random.normal(size=(count, size, 2 * size))
        matrices = root @ root.mT
        lower = np.linalg.cholesky(matrices)
        broken = matrices.copy()
        broken[::2, size // 2, size // 2] = 1e-3 * broken[::2, size // 2, size // 2] - 1e-2
        yield "transfers", lambda engine, *arrays: arrays, [root, lower, np.arange(count)]
        yield "arrange and store", _stored, [root]
        yield "take", lambda engine, a, items: engine.take(a, items), [root, np.arange(count)[::-2].copy()]
        yield "diagonal", lambda engine, a: engine.diagonal(a), [matrices]
        for each in (matrices, lower):
            yield "is_symmetric", lambda engine, a: engine.xp.asarray(engine.is_symmetric(a)), [each]
        for weights in ([], [root[:, 0] * (root[:, 0] > 0)]):
            yield "centred_sums", _centred_sums, [root.mT, root[:1, :, 0], *weights]
        yield "dot", lambda engine, a, b: engine.dot(a, b), [root, root[:, ::-1].copy()]
        yield "gram", lambda engine, a: engine.gram(a), [root]
        yield "cholesky", lambda engine, a: engine.cholesky(a), [matrices]
        yield "a failed cholesky", _first_failed_pivot, [broken]
        yield "invert_lower", lambda engine, a: engine.invert_lower(a), [lower]
        yield "triangularise", lambda engine, a: engine.triangularise(a), [root]
        for pair in ([lower, root], [lower[:1], root], [lower, root[:1]]):
            yield "squared_norms", _squared_norms, [*pair, random.normal(size=(9, size))]
            yield "matmul", lambda engine, a, b: engine.matmul(a, b, "lower"), pair
            yield "solve_lower", lambda engine, a, b: (engine.solve_lower(a, b), engine.solve_lower(a, b, True)), pair
        if count:
            yield "eigh", _rebuilt, [matrices]
            yield from (("svd", _decomposed, [each]) for each in (root, root.mT))
    a, b, c, d = random.uniform(0.1, 9.0, size=(4, 50))
    gappy = np.where(random.uniform(size=(700, 5)) < 0.2, np.nan, random.normal(size=(700, 5)))
    yield "sorting", _sorted, [random.normal(size=3000).round(2)]
    yield "masks", _masked, [gappy]
    yield "counting", _counted, [gappy]
    yield "a long dot", lambda engine, x: engine.dot(x, x), [random.normal(size=(2, 20_000))]
    yield "quadratic_features", lambda engine, x: engine.quadratic_features(x), [np.stack([a, b, c])]
    yield "sum_by_index", lambda engine, i, v: engine.sum_by_index(i, v, 12), [a.astype(np.int64), b]
    for name, arguments in {
        "digamma": [a], "gammaln": [a], "betaln": [a, b], "gammainc": [a, b], "gammaincc": [a, b],
        "betainc": [a, b, c / 10],
    }.items():  # fmt: skip
        yield name, lambda engine, *arrays, name=name: getattr(engine.special, name)(*arrays), arguments
    for formula in FUSABLE:
        arguments = [a, b, c, d, a, b, c, d, a][: formula.__code__.co_argcount - 1]
        yield formula.__name__, lambda engine, *arrays, formula=formula: engine.fuse(formula)(*arrays), arguments
