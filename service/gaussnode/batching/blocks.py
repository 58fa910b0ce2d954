"""Running a formula over a batch, in blocks of the size that the device asks for."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from gaussnode.batching.items import arrays_in, batch_length, is_shared, map_leaves
from gaussnode.batching.status import ItemRefusal, together
from gaussnode.batching.threads import in_order
from gaussnode.batching.watch import Watch
from gaussnode.engines.arrays import with_batch
from gaussnode.engines.protocol import Array, Device
from gaussnode.errors import Refusal

T = TypeVar("T")
Results: TypeAlias = dict[str, Array]
Formula: TypeAlias = Callable[..., Results]
# The names of the results that are added up over the rows. None is all of them.
Summed: TypeAlias = Collection[str] | None

# Blocks form at most this many fixed groups, so the order of a sum does not depend on the number of threads.
STRIPES = 48
# Work on a small matrix for each item is many short NumPy calls, each of which passes the GIL to another thread.
# With at least so many items to a block, and up to so many blocks, one thread is faster than several.
SMALL_ITEMS, FEW_BLOCKS = 128, 24


class Runner(NamedTuple):
    """What one job runs on.

    An input that has a `read` method is checked and factorised by it: once if the batch shares it, and
    otherwise block by block, so that its factors never leave the cache.
    """

    device: Device
    watch: Watch = Watch()

    def compute(self, job: Formula, arguments: tuple[Any, ...]) -> Results:
        """`job(self, *arguments)` from host arrays to host arrays, with the work between on the device."""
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
        self, formula: Formula, inputs: Sequence[Any], width: int, summed: Summed = (), arrange: bool = True
    ) -> Results:
        """Give `formula` the same rows of each input, and join its results, or add up those `summed`.

        An input that has a `read` method reaches `formula` as the result of that method. `width`, the numbers for
        each row in the largest temporary, sizes the blocks. `arrange` lays each block out for elementwise work.
        """
        device, count = self.device, batch_length(tuple(inputs))
        if count == 1:
            return formula(*self.read(inputs))
        shared = iter(self.read(list(filter(is_shared, inputs))))
        inputs = [next(shared) if is_shared(given) else given for given in inputs]
        if count > (step := device.rows_per_block(width)):
            return self._in_blocks(formula, inputs, count, step, summed, arrange)
        results = formula(*self.read([map_leaves(device.arrange, given) for given in inputs] if arrange else inputs))
        if summed is None:
            return results
        return {name: value if name in summed else with_batch(device, value, count) for name, value in results.items()}

    def sum(self, formula: Formula, inputs: Sequence[Any], width: int, arrange: bool = True) -> Results:
        return self.map(formula, inputs, width, None, arrange)

    def _in_blocks(
        self, formula: Formula, inputs: Sequence[Any], count: int, step: int, summed: Summed, arrange: bool
    ) -> Results:
        device, joined, totals = self.device, Results(), Results()

        def cut(rows: slice, array: Array) -> Array:
            if array.shape[0] == 1:
                return array
            return device.arrange(array[rows, ...]) if arrange else array[rows, ...]

        def stripe(starts: range) -> tuple[Results, list[ItemRefusal]]:
            sums, refusals = Results(), list[ItemRefusal]()
            for rows in (slice(start, min(start + step, count)) for start in starts):
                self.watch.checkpoint()
                try:
                    results = formula(*self.read([map_leaves(partial(cut, rows), each) for each in inputs]))
                except ItemRefusal as refused:
                    if refused.items is None and rows.stop - rows.start > 1:
                        raise
                    refusals = [together([*refusals, refused.renumbered(np.arange(rows.start, rows.stop))])]
                    continue
                for name, value in results.items():
                    if summed is None or name in summed:
                        joined.setdefault(name, value)  # To hold its place in the answer.
                        _add(sums, {name: value})
                        continue
                    if name not in joined:
                        # Of two threads that come here together, both keep the first array.
                        joined.setdefault(name, device.xp.empty((count, *value.shape[1:]), dtype=value.dtype))
                    device.store(joined[name][rows, ...], value)
            return sums, refusals

        starts, refusals = range(0, count, step), list[ItemRefusal]()
        length = -(-len(starts) // STRIPES)
        stripes = [partial(stripe, starts[first : first + length]) for first in range(0, len(starts), length)]
        has_matrices = any(each.ndim == 3 and each.shape[0] > 1 for each in arrays_in(tuple(inputs)))
        is_brief = arrange and has_matrices and step >= SMALL_ITEMS and len(starts) <= FEW_BLOCKS
        for sums, refused in (each() for each in stripes) if is_brief else self.in_threads(stripes):
            _add(totals, sums)
            refusals += refused
        if refusals:
            raise together(refusals)
        return joined | totals


def _add(totals: Results, more: Results) -> None:
    for name, value in more.items():
        totals[name] = totals[name] + value if name in totals else value
