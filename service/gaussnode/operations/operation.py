"""What an operation is, and how its job is run. Nothing here knows of a transport."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, get_args

import numpy as np
from pydantic import BaseModel, ValidationError

from gaussnode.errors import refusal
from gaussnode.maths.arrays import is_marked_finite
from gaussnode.maths.engine import Array, Engine, Results
from gaussnode.maths.rows import CHECKPOINT, compute
from gaussnode.maths.watch import Watch
from gaussnode.operations.validation import refusal_from
from gaussnode.settings import Limits
from gaussnode.wire.documents import Document, too_large
from gaussnode.wire.fields import Result, is_finite

# What an elementwise pass over one number costs, in the floating-point operations of a matrix product.
PASS = 20
# The array operations of a typical job that does not iterate.
LAUNCHES = 150


class Estimate(NamedTuple):
    """From shapes alone. The limits, admission, running inline and the choice of engine all read it."""

    dimension: int
    inputs: int
    results: int
    work: float
    scratch: int = 0
    """Numbers held at once beside the inputs and results, apart from cache-sized blocks."""
    launches: int = LAUNCHES
    """About how many kernels a GPU would run. Each costs microseconds, however little it does."""

    def memory(self, bytes_per_result: int) -> int:
        return 8 * self.scratch + bytes_per_result * self.results

    def enforce(self, limits: Limits) -> None:
        if self.dimension > limits.max_dimension:
            what = f"The dimension is {self.dimension:,}"
            raise too_large(what, limits.max_dimension, "max_dimension", "If this is a batch, add its axis.")
        if self.inputs > limits.max_input_numbers:
            raise too_large(f"The request has {self.inputs:,} numbers", limits.max_input_numbers, "max_input_numbers")
        if self.results > limits.max_result_numbers:
            what, remedy = f"The result would have {self.results:,} numbers", "Split the batch, or narrow `outputs`."
            raise too_large(what, limits.max_result_numbers, "max_result_numbers", remedy)
        if self.work > limits.max_work:
            raise too_large(f"The work would be about {self.work:.3g} operations", limits.max_work, "max_work")
        if 8 * self.scratch > limits.max_scratch_bytes:
            what = f"The work would need about {8 * self.scratch:,} bytes"
            raise too_large(what, limits.max_scratch_bytes, "max_scratch_bytes")


class Job(NamedTuple):
    """`formula(engine, *arguments)` on device arrays, then `finish` on its results as host arrays."""

    estimate: Estimate
    formula: Callable[..., Results]
    arguments: tuple[Any, ...]
    finish: Callable[[Results], Results]
    watched: bool = False
    """Whether the formula iterates, and so takes a `Watch` as its last argument."""
    cpu_only: bool = False


@dataclass(frozen=True)
class Operation:
    """One route: `prepare` checks the shapes of a valid request and describes its job."""

    path: str
    summary: str
    request: type[BaseModel]
    result: type[BaseModel]
    prepare: Callable[[Any], Job]
    example: Document
    batch_axes: int = 1
    """The most batch axes that a result can have."""
    streams: bool = False

    def plan(self, document: Any, limits: Limits) -> Job:
        try:
            request = self.request.__pydantic_validator__.validate_python(document)
        except ValidationError as error:
            raise refusal_from(error, self.request) from None
        job = self.prepare(request)
        job.estimate.enforce(limits)
        return job

    def run(self, job: Job, engine: Engine, watch: Watch) -> Document:
        CHECKPOINT.set(watch.checkpoint)
        arguments = (*job.arguments, watch) if job.watched else job.arguments
        results = job.finish(compute(engine, job.formula, arguments))
        document: Document = {}
        for path, value in results.items():
            if value.dtype.kind == "f" and not is_marked_finite(value) and not is_finite(value):
                self._check_non_finite(path, value)
            *parents, name = path.split("/")
            branch = document
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[name] = value
        return document

    @cached_property
    def _result_fields(self) -> dict[str, Result]:
        return dict(_result_fields(self.result, ""))

    def _check_non_finite(self, path: str, value: Array) -> None:
        described = self._result_fields.get(path, Result())
        wrong = np.isinf(value) & (not described.unbounded) | np.isnan(value) & (described.item != "MaybeNumber")
        if wrong.any():
            index = "".join(f"[{step}]" for step in np.unravel_index(wrong.argmax(), wrong.shape))
            reason = f"The result {path}{index} is beyond the range of a double. Rescale the inputs."
            raise refusal("out_of_range", reason)


def _result_fields(annotation: Any, path: str) -> Iterator[tuple[str, Result]]:
    if isinstance(annotation, Result):
        yield path, annotation
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            for part in (field.annotation, *field.metadata):
                yield from _result_fields(part, f"{path}/{name}".lstrip("/"))
    else:
        for part in get_args(annotation):
            yield from _result_fields(part, path)
