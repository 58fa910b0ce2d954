"""Running a formula over a batch, in blocks of the size that the device asks for."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from gaussnode.batching.items import arrays_in, batch_length, map_leaves
from gaussnode.batching.status import ItemRefusal, together
from gaussnode.batching.threads import in_order
from gaussnode.batching.watch import Watch
from gaussnode.engines.arrays import with_batch
from gaussnode.engines.protocol import Array, Device
from gaussnode.errors import Refusal

T = TypeVar("T")
Results: TypeAlias = dict[str, Array]

# Blocks form at most this many fixed groups, so the order of a sum does not depend on the number of threads.
STRIPES = 48


class Runner(NamedTuple):
    """What one job runs on.

    An input that has a `read` method is checked and factorised by it: once if it says that it is `shared`, and
    otherwise block by block, so that its factors never leave the cache.
    """

    device: Device
    watch: Watch = Watch()

    def compute(self, job: Callable[..., Results], arguments: tuple[Any, ...]) -> Results:
        """`job(self, *arguments)` from host arrays to host arrays: one upload, and one download."""
        # Overflow is found in the results, where it can be named.
        with np.errstate(all="ignore"):
            if self.device.xp is np:
                return job(self, *arguments)
            uploaded = iter(self.device.upload(arrays_in(arguments)))
            results = job(self, *map_leaves(lambda _: next(uploaded), arguments))
            return dict(zip(results, self.device.download(list(results.values())), strict=True))

    def to_host(self, array: Array) -> Array:
        return self.device.download([array])[0]

    def to_device(self, array: Array) -> Array:
        return self.device.upload([array])[0]

    def read_whole(self, given: Any) -> Any:
        """An input that every row meets. A fault in it refuses the request, and cannot be skipped as one row's."""
        try:
            return self.read([map_leaves(self.device.arrange, given)])[0]
        except ItemRefusal as refused:
            raise Refusal(refused.offenders) from None

    def read(self, inputs: Sequence[Any]) -> list[Any]:
        """All are read before any is refused, so that one pass finds the faulty items of each."""
        ready, refusals = [], []
        for given in inputs:
            try:
                ready.append(given.read(self.device) if hasattr(given, "read") else given)
            except ItemRefusal as refused:
                refusals.append(ItemRefusal(refused.offenders, refused.items))
        if refusals:
            raise together(refusals)
        return ready

    def in_threads(self, tasks: Sequence[Callable[[], T]]) -> Iterator[T]:
        for result in in_order(tasks, self.device.threads):
            self.watch.checkpoint()
            yield result

    def map(
        self,
        formula: Callable[..., Results],
        inputs: Sequence[Any],
        width: int,
        summed: Collection[str] | None = (),
        arrange: bool = True,
    ) -> Results:
        """Give `formula` the same rows of each input, and join its results, or add up those `summed` (None is all).

        An input that has a `read` method reaches `formula` as the result of that method. `width`, the numbers for
        each row in the largest temporary, sizes the blocks. `arrange` lays each block out for elementwise work.
        """
        device, count = self.device, batch_length(tuple(inputs))
        if count == 1:
            return formula(*self.read(inputs))
        shared = iter(self.read([given for given in inputs if getattr(given, "shared", False)]))
        inputs = [next(shared) if getattr(given, "shared", False) else given for given in inputs]
        if count > (step := device.rows_per_block(width)):
            return _Blocks(self, formula, inputs, count, summed, arrange).run(step)
        results = formula(*self.read([map_leaves(device.arrange, given) for given in inputs] if arrange else inputs))
        if summed is None:
            return results
        return {name: value if name in summed else with_batch(device, value, count) for name, value in results.items()}

    def sum(self, formula: Callable[..., Results], inputs: Sequence[Any], width: int, arrange: bool = True) -> Results:
        return self.map(formula, inputs, width, None, arrange)


class _Blocks:
    def __init__(
        self,
        runner: Runner,
        formula: Callable[..., Results],
        inputs: Sequence[Any],
        count: int,
        summed: Collection[str] | None,
        arrange: bool,
    ) -> None:
        self.runner, self.formula, self.inputs = runner, formula, inputs
        self.count, self.summed, self.arrange = count, summed, arrange
        self.results: Results = {}

    def run(self, step: int) -> Results:
        blocks = [slice(start, min(start + step, self.count)) for start in range(0, self.count, step)]
        length = -(-len(blocks) // STRIPES)
        stripes = [partial(self.stripe, blocks[first : first + length]) for first in range(0, len(blocks), length)]
        totals: Results = {}
        refusals: list[ItemRefusal] = []
        for sums, refused in self.runner.in_threads(stripes):
            _add(totals, sums)
            refusals += refused
        if refusals:
            raise together(refusals)
        return self.results | totals

    def stripe(self, blocks: list[slice]) -> tuple[Results, list[ItemRefusal]]:
        device, sums, refusals = self.runner.device, Results(), list[ItemRefusal]()
        for rows in blocks:
            self.runner.watch.checkpoint()
            try:
                results = self.formula(
                    *self.runner.read([map_leaves(partial(self.cut, rows), each) for each in self.inputs])
                )
            except ItemRefusal as refused:
                if refused.items is None and rows.stop - rows.start > 1:
                    raise
                refusals = [together([*refusals, refused.renumbered(np.arange(rows.start, rows.stop))])]
                continue
            for name, value in results.items():
                is_sum = self.summed is None or name in self.summed
                if name not in self.results:
                    # Of two threads that come here together, both keep the first array. A sum only holds its place.
                    whole = value if is_sum else device.xp.empty((self.count, *value.shape[1:]), dtype=value.dtype)
                    self.results.setdefault(name, whole)
                if is_sum:
                    _add(sums, {name: value})
                else:
                    device.store(self.results[name][rows, ...], value)
        return sums, refusals

    def cut(self, rows: slice, array: Array) -> Array:
        if array.shape[0] == 1:
            return array
        return self.runner.device.arrange(array[rows, ...]) if self.arrange else array[rows, ...]


def _add(totals: Results, more: Results) -> None:
    for name, value in more.items():
        totals[name] = totals[name] + value if name in totals else value
