"""What a route is: the model of its request, which also describes its answer and prepares its job."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from gaussnode.batching.blocks import Results
from gaussnode.engines.protocol import Array
from gaussnode.errors import refusal
from gaussnode.operations.answers import Fields
from gaussnode.operations.estimate import Estimate
from gaussnode.operations.schema import Input
from gaussnode.operations.shapes import Shapes
from gaussnode.wire.documents import Document


class Job(NamedTuple):
    """`work(runner, *arguments)` runs on device arrays. Each of its results has a batch axis, or is one number."""

    estimate: Estimate
    work: Callable[..., Results]
    arguments: tuple[Any, ...]
    shapes: Shapes
    request: Any = None


class Route(Input):
    path: ClassVar[str]
    summary: ClassVar[str]
    example: ClassVar[Document]
    result: ClassVar[Fields]
    batch_axes: ClassVar[int] = 1
    """The most batch axes that a result can have."""
    streams: ClassVar[bool] = False
    cpu_only: ClassVar[bool] = False
    if TYPE_CHECKING:
        outputs: Sequence[str]  # `Operation` adds this field, from `result`.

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
