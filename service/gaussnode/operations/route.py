"""What a route is: the model of its request, which also describes its answer and prepares its job."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from gaussnode.batching.blocks import Results
from gaussnode.engines.protocol import Array
from gaussnode.errors import refusal
from gaussnode.operations.answers import Fields
from gaussnode.operations.estimate import Estimate
from gaussnode.operations.names import met
from gaussnode.operations.schema import Input
from gaussnode.operations.shapes import PLAIN, Shapes
from gaussnode.operations.tables import rows_of
from gaussnode.wire.documents import Document
from gaussnode.wire.fields import Rows, Tensor
from gaussnode.wire.names import wanted_names
from gaussnode.wire.tables import Table

# The text that goes into a result, such as `names`. A key is a path, or a name for every field that has it.
Labels = Mapping[str, Any]
NO_LABELS: Labels = {}


class Job(NamedTuple):
    """`work(runner, *arguments)` runs on device arrays. Each of its results has a batch axis, or is one number."""

    estimate: Estimate
    work: Callable[..., Results]
    arguments: tuple[Any, ...]
    shapes: Shapes
    request: Any = None
    labels: Labels = NO_LABELS


class Route(Input, defer_build=True):
    path: ClassVar[str]
    summary: ClassVar[str]
    example: ClassVar[Document]
    result: ClassVar[Fields]
    batch_axes: ClassVar[int] = 1
    """The most batch axes that a result can have."""
    plans_slowly: ClassVar[bool] = False
    """Whether even a short request may take too long to check on the event loop."""
    streams: ClassVar[bool] = False
    cpu_only: ClassVar[bool] = False
    if TYPE_CHECKING:
        outputs: Sequence[str]  # `Operation` adds this field, from `result`.

    @classmethod
    def rows_from(cls, table: Table, document: Document) -> Rows:
        """A table of the request `document`, which is not yet validated."""
        return rows_of(table, wanted_names(document))

    def meet(self) -> Labels:
        """Put all that has names in one order, once and before `prepare`, and give the result's labels."""
        parts, names = [], None
        for field, value in self.__dict__.items():
            if type(value) in PLAIN:
                continue
            if type(value) is Tensor:
                names = value.table.names if value.table else names
            elif type(value) is list:
                listed = ((f"/{field}/{index}", each) for index, each in enumerate(value))
                parts += [part for part in listed if getattr(part[1], "names", None)]
            elif getattr(value, "names", None):
                parts.append((f"/{field}", value))
        names = met(parts) if parts else names
        return {"names": names} if names else NO_LABELS

    def prepare(self) -> Job:
        """Check that the arrays fit together, and describe the job."""
        raise NotImplementedError

    def shaped(self, path: str, value: Array, shapes: Shapes) -> Array:
        """One of the job's results, less each batch axis that no input had."""
        return shapes.unbatched(value) if value.ndim else value


class BatchRoute(Route):
    on_error: Literal["fail", "skip"] = "fail"
    """With "skip", an item whose values are at fault is null in the results, and is left out of sums."""


class PairedRoute(BatchRoute):
    pairing: Literal["elementwise", "all"] = "elementwise"
    """Pair item i with item i, or each of N with each of K to give [N][K]."""

    def is_all_pairs(self) -> bool:
        if self.pairing == "all" and self.on_error == "skip":
            reason = (
                'With "pairing": "all", one faulty input is in many pairs, so none can be skipped. Drop `on_error`.'
            )
            raise refusal("invalid_request", reason, "/on_error")
        return self.pairing == "all"
