"""Running a formula over a batch, in blocks of the size that the engine asks for."""

import math
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from gaussnode.errors import MAX_OFFENDERS, Offender, Refusal
from gaussnode.maths.arrays import mark_finite, with_batch
from gaussnode.maths.engine import Array, Engine, Results

# Sums are grouped by stripe and not by thread, so the thread count cannot change a result.
STRIPES = 48
_SHARED = (1,)
# What to call between the blocks of the job that this thread is running.
CHECKPOINT: ContextVar[Callable[[], None]] = ContextVar("checkpoint", default=lambda: None)


def arrays_in(tree: Any) -> list[Array]:
    """The arrays in a nest of tuples, in order."""
    if not isinstance(tree, tuple):
        return [tree] if hasattr(tree, "shape") else []
    found: list[Array] = []
    for branch in tree:
        if isinstance(branch, tuple):
            found += arrays_in(branch)
        elif hasattr(branch, "shape"):
            found.append(branch)
    return found


def map_arrays(change: Callable[[Array], Array], tree: Any) -> Any:
    """The same nest of tuples, with each array changed."""
    if isinstance(tree, tuple):
        return tuple.__new__(type(tree), [branch if branch is None else map_arrays(change, branch) for branch in tree])
    return change(tree) if hasattr(tree, "shape") else tree


def compute(engine: Engine, formula: Callable[..., Results], arguments: tuple[Any, ...]) -> Results:
    """`formula(engine, *arguments)` from host arrays to host arrays: one upload, and one download."""
    # Overflow is found in the results, where it can be named.
    with np.errstate(all="ignore"):
        if engine.xp is np:
            return formula(engine, *arguments)
        uploaded = iter(engine.upload(arrays_in(arguments)))
        results = formula(engine, *map_arrays(lambda _: next(uploaded), arguments))
        return dict(zip(results, engine.download(list(results.values())), strict=True))


def selected(results: Results, outputs: Collection[str] | None) -> Results:
    """The results that lie under these top-level names, or all of them."""
    return {path: value for path, value in results.items() if outputs is None or path.partition("/")[0] in outputs}


def batch_length(tree: Any) -> int:
    for branch in tree if isinstance(tree, tuple) else (tree,):
        if isinstance(branch, tuple):
            if (length := batch_length(branch)) != 1:
                return length
        elif (length := getattr(branch, "shape", _SHARED)[0]) != 1:
            return int(length)
    return 1


def read(engine: Engine, given: Any) -> Any:
    """Check and factorise an input that has a `read` method. Anything else is ready as it is."""
    return given.read(engine) if hasattr(given, "read") else given


def read_whole(engine: Engine, given: Any) -> Any:
    return read(engine, map_arrays(engine.arrange, given))


def read_if_shared(engine: Engine, given: Any) -> Any:
    return given.read(engine) if hasattr(given, "read") and given.shared else given


def map_rows(
    engine: Engine,
    formula: Callable[..., Results],
    inputs: Sequence[Any],
    width: int,
    summed: Collection[str] = (),
    arrange: bool = True,
) -> Results:
    """Give `formula` the same rows of each input, and join its results, or add up those in `summed`.

    An input with a `read` method is read once if the batch shares its matrix, and otherwise block by
    block, so that its factors never leave the cache. `width` is the numbers a row in the widest temporary.
    Rows that only primitives read need no `arrange`.
    """
    count = batch_length(tuple(inputs))
    if count == 1:
        return formula(*[read(engine, given) for given in inputs])
    inputs, step = [read_if_shared(engine, given) for given in inputs], engine.rows_per_block(width)
    if count > step:
        return _BlockRun(engine, formula, inputs, count, summed, arrange).in_blocks(step)
    results = formula(*[read_whole(engine, given) if arrange else read(engine, given) for given in inputs])
    return {name: value if name in summed else with_batch(engine, value, count) for name, value in results.items()}


def sum_rows(
    engine: Engine, formula: Callable[..., Results], inputs: Sequence[Any], width: int, arrange: bool = True
) -> Results:
    """`map_rows` for a formula whose results are all sums over its rows."""
    return map_rows(engine, formula, inputs, width, _EVERY_NAME, arrange)


def map_items(
    engine: Engine, formula: Callable[..., Any], arrays: Sequence[Array], kept: Collection[int]
) -> tuple[dict[int, Array], Array]:
    """An elementwise formula over `arrays` (B or 1): the results numbered in `kept`, and the sum of every result.

    Each is written straight to its place, so the arrays pass through memory once.
    """
    count = batch_length(tuple(arrays))
    results = {index: engine.xp.empty(count) for index in kept}

    def of_block(given: tuple[Array, ...], targets: tuple[Array, ...]) -> Results:
        return {"sums": engine.fuse_into(formula, batch_length(given), given, dict(zip(results, targets, strict=True)))}

    if count <= engine.rows_per_block(1):
        return results, engine.fuse_into(formula, count, arrays, results)
    sums = sum_rows(engine, of_block, [tuple(arrays), tuple(results.values())], 1, False)["sums"]
    for index, result in results.items():
        if math.isfinite(sums[index]):
            mark_finite(result)
    return results, sums


class _EveryName(frozenset[str]):
    def __contains__(self, name: object) -> bool:
        return True


_EVERY_NAME = _EveryName()


class _BlockRun:
    def __init__(
        self,
        engine: Engine,
        formula: Callable[..., Results],
        inputs: Sequence[Any],
        count: int,
        summed: Collection[str],
        arranged: bool,
    ) -> None:
        self.engine, self.formula, self.inputs = engine, formula, inputs
        self.count, self.summed, self.arranged = count, summed, arranged
        self.varying = [batch_length(given) != 1 for given in inputs]
        self.joined: Results = {}
        self.names: list[str] = []
        self.refused, self.checkpoint = False, CHECKPOINT.get()
        self.unproved: set[str] = set()

    def block(self, start: int, stop: int) -> Results:
        engine = self.engine

        def cut(array: Array) -> Array:
            if array.shape[0] == 1:
                return array
            return engine.arrange(array[start:stop, ...]) if self.arranged else array[start:stop, ...]

        pairs = zip(self.inputs, self.varying, strict=True)
        return self.formula(*[read(engine, map_arrays(cut, given)) if varies else given for given, varies in pairs])

    def in_blocks(self, step: int) -> Results:
        starts = range(0, self.count, step)
        share = -(-len(starts) // STRIPES)
        stripes = [partial(self.stripe, starts[first : first + share], step) for first in range(0, len(starts), share)]
        totals: Results = {}
        offenders: list[Offender] = []
        for sums, found in self.engine.run_all(stripes):
            offenders += found
            if not self.refused:
                totals = {name: totals[name] + value for name, value in sums.items()} if totals else sums
        if offenders:
            raise Refusal(offenders)
        for name in self.joined.keys() - self.unproved:
            mark_finite(self.joined[name])
        return {name: totals[name] if name in totals else self.joined[name] for name in self.names}

    def stripe(self, starts: range, step: int) -> tuple[Results, list[Offender]]:
        sums: Results = {}
        offenders: list[Offender] = []
        for start in starts:
            stop = min(start + step, self.count)
            CHECKPOINT.set(self.checkpoint)
            self.checkpoint()
            try:
                results = self.block(start, stop)
            except Refusal as refused:
                if refused.code in ("too_large", "overloaded"):
                    raise
                self.refused = True
                offenders += [offender.shifted(start) for offender in refused.offenders]
                if len(offenders) >= MAX_OFFENDERS:
                    break
            else:
                if not self.refused:
                    self.keep(results, start, stop, sums)
        return sums, offenders

    def keep(self, results: Results, start: int, stop: int, sums: Results) -> None:
        self.names = list(results)
        for name, value in results.items():
            if name in self.summed:
                sums[name] = sums[name] + value if name in sums else value
                continue
            if name not in self.joined:
                # Of two threads that come here together, both keep the first array.
                self.joined.setdefault(name, self.engine.xp.empty((self.count, *value.shape[1:]), dtype=value.dtype))
            if not self.engine.store(self.joined[name][start:stop, ...], value):
                self.unproved.add(name)
