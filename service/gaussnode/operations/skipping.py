"""`"on_error": "skip"`: run the job again without the items that it refuses, and put nulls in their places.

So a clean batch pays nothing, every sum leaves out the failed items, and no formula knows of this.
"""

from collections.abc import Callable

import numpy as np
from pydantic import BaseModel

from gaussnode.batching.blocks import Results
from gaussnode.batching.status import ItemRefusal
from gaussnode.engines.protocol import Array
from gaussnode.errors import MAX_OFFENDERS, Offender, Place, Refusal, json_pointer
from gaussnode.operations.shapes import Batch, tensors_in
from gaussnode.wire.documents import Document


class Skipping:
    """The items of one request's `batch` that have failed so far. It starts with the faults that validation found."""

    def __init__(self, request: BaseModel, batch: Batch) -> None:
        self.members = [(tensor, tensor.values) for tensor in batch.members]
        self.kept, self.offenders = np.ones(batch.length, bool), list[Offender]()
        for pointer, tensor in tensors_in(request):
            if tensor.flawed_items is not None:
                found = [
                    Offender(code, reason, Place(pointer + json_pointer(index)), int(index[0]))
                    for code, reason, index in tensor.flaws
                ]
                if not any(tensor is member for member in batch.members):
                    raise Refusal([each._replace(item=None) for each in found])
                self.drop(ItemRefusal(found, np.flatnonzero(tensor.flawed_items)))

    def drop(self, refused: ItemRefusal) -> None:
        self.kept[refused.items] = False
        self.offenders = sorted(self.offenders + refused.offenders, key=lambda each: each.item or 0)[:MAX_OFFENDERS]

    def results(self, compute: Callable[[], Results]) -> Results:
        """`compute` runs the job on the request as it then stands."""

        def of_items(kept: Array) -> Results:
            for tensor, values in self.members:
                tensor.values, tensor.kept = (values, None) if kept.all() else (values[kept], kept)
            try:
                return compute()
            finally:  # If a GPU fails, the CPU starts from the whole request.
                for tensor, values in self.members:
                    tensor.values, tensor.kept = values, None

        while True:
            items = np.flatnonzero(self.kept)
            # A lone item, and its fault, look just like what the batch shares. An empty batch tells the two apart.
            is_lone = len(items) == 1 < len(self.kept)
            try:
                results = of_items(self.kept)
                break
            except ItemRefusal as refused:
                if refused.items is None and not is_lone:
                    raise
                self.drop(refused.renumbered(items))
        try:
            probe, length = (of_items(np.zeros_like(self.kept)), 0) if is_lone else (results, len(items))
        except ItemRefusal:  # A shared prior that is out of range with no data, whose results are all shared too.
            return results
        shared = {path for path, value in probe.items() if value.shape[:1] != (length,)}
        return {path: value if path in shared else self.with_nulls(value) for path, value in results.items()}

    def with_nulls(self, values: Array) -> Array:
        if self.kept.all():
            return values
        whole = np.full((len(self.kept), *values.shape[1:]), np.nan if values.dtype.kind == "f" else None)
        whole[self.kept] = values
        return whole

    def document(self) -> Document:
        return {"failed": np.flatnonzero(~self.kept), "errors": [each.document() for each in self.offenders]}
