"""Fitting a Gaussian to rows, summaries or both."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, PlainValidator, ValidationInfo, WithJsonSchema, model_validator

from gaussnode.beliefs import summary
from gaussnode.engines.protocol import Array
from gaussnode.errors import Place, refusal
from gaussnode.models.gaussian import em
from gaussnode.operations.answers import Fields, Result
from gaussnode.operations.estimate import (
    LAUNCHES,
    LIST_ENTRY_LAUNCHES,
    PASS,
    gaussian_estimate,
    list_work,
    matrix_scratch,
)
from gaussnode.operations.gaussians import GAUSSIAN, Form, Fraction
from gaussnode.operations.jobs import fitting
from gaussnode.operations.jobs.inputs import GivenSummary
from gaussnode.operations.names import NAMES, Named
from gaussnode.operations.route import BatchRoute, Job
from gaussnode.operations.schema import Matrix, NotNegative, Vector, values_of
from gaussnode.operations.shapes import Shapes
from gaussnode.wire.fields import Numbers, Tensor, invalid

TYPICAL_EM_STEPS = 20


def _shrinkage(value: Any, info: ValidationInfo) -> Tensor | str:
    if isinstance(value, str) and value != "auto":
        raise invalid(("invalid_request", 'Send a number from 0 to 1, or "auto".', ()))
    return value if isinstance(value, str) else Numbers(sign="fraction").validate(value, info)


Shrinkage = Annotated[
    Tensor | Literal["auto"],
    PlainValidator(_shrinkage),
    WithJsonSchema({"anyOf": [Numbers().json_schema(), {"type": "string", "enum": ["auto"]}]}),
]


class Summary(Named):
    """A summary as `fit` returned it."""

    count: NotNegative
    """The sum of the weights."""
    mean: Vector
    """(D)."""
    scatter: Matrix
    """(D, D): Σw(x − mean)(x − mean)ᵀ."""
    effective_count: NotNegative | None = None
    """What the rows are worth, if some had nulls."""
    gap_shrinkage: Fraction | None = None
    """How far its correlations are shrunk, if nulls were filled from a shrunk covariance."""
    weight: NotNegative | None = None
    """Scales the count and scatter: below 1, it forgets."""

    def given(self) -> GivenSummary:
        sums = summary.Summary(self.count.values, self.mean.values, self.scatter.values)
        weight = np.ones(1) if self.weight is None else self.weight.values
        of_gaps = values_of(self.effective_count), values_of(self.gap_shrinkage)
        return GivenSummary(sums, weight, self.scatter.place, *of_gaps)


SUMMARY = Fields(
    "SummaryOut",
    "The data before shrinkage and floor. A list of these in `summaries` merges them.",
    names=NAMES,
    count=Result("The sum of the weights.", always=True),
    mean=Result("(D).", "D", always=True),
    scatter=Result("(D, D).", "DD", always=True),
    effective_count=Result("What the rows are worth, if some had nulls."),
    gap_shrinkage=Result("How far its correlations are shrunk, if nulls were filled from a shrunk covariance."),
)


def _floor(floor: Tensor | None, dimension: int) -> Array | None:
    if floor is None:
        return None
    if floor.batch_axes and len(floor.values) != dimension:
        raise refusal("shape_mismatch", f"Send one number, or one for each of {dimension} columns.", "/variance_floor")
    return floor.values[None]


class FitRequest(BatchRoute):
    path, summary = "gaussian/fit", "The Gaussian that fits rows and summaries"
    example = {"x": [[1.0, 2.0], [2.0, 3.5], [3.0, None], [4.0, 4.5], [2.5, 2.0]], "outputs": ["gaussian", "summary"]}

    x: Annotated[Tensor, Numbers("ND", missing=True, table=True)] | None = None
    """(N, D): the rows. A null is a missing coordinate, which EM marginalises out."""
    weights: Annotated[Tensor, Numbers("N", sign="not_negative")] | None = None
    """(N): frequencies."""
    summaries: Annotated[list[Summary], Field(fail_fast=True)] = []
    """Summaries of other rows, to merge in."""
    ddof: NotNegative | None = None
    """The divisor of the scatter is the count less this. 0 by default."""
    shrinkage: Shrinkage | None = None
    """From 0 to 1, toward the diagonal; or "auto" for Ledoit-Wolf on the correlations. By default there is none,
    unless nulls leave no sound fit without it."""
    variance_floor: NotNegative | None = None
    """The least variance: a number, or (D)."""
    form: Form = "covariance"

    result = Fields(
        "FitResult",
        gaussian=Result("The estimate, with `fitted`.", fields=GAUSSIAN),
        count=Result("The sum of the weights, summaries included."),
        summary=Result("What a later fit needs of this data.", fields=SUMMARY, default=False),
        shrinkage=Result("The shrinkage that was used.", default=False),
    )

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if self.x is None:
            self.refuse_unused("weights", "without `x`. Give each summary a `weight` instead.")
            if not self.summaries:
                raise invalid(("invalid_request", "There is nothing to fit. Send `x`, `summaries` or both.", ("x",)))
        if self.summaries and isinstance(self.shrinkage, str):
            reason = (
                '"auto" needs every row, and a summary does not hold them. Send a number: a fit of rows gives '
                'the one that it chose in the output "shrinkage".'
            )
            raise invalid(("invalid_request", reason, ("shrinkage",)))
        return self

    def prepare(self) -> Job:
        # The summary of no rows has no dimension that anyone chose, so it must not hold the others to one.
        listed = [each if each.count.batch_axes or each.count.values[0] else None for each in self.summaries]
        if any(listed) or self.x is not None:
            self = self.model_copy(update={"summaries": listed})
        shapes, x = Shapes(self, apart=["variance_floor"]), self.x
        dimension, rows = shapes["D"], shapes.lengths.get("N", 0)
        has_missing = bool(x and x.has_missing and shapes.rows.length)
        shrinkage = np.zeros(1) if self.shrinkage is None else getattr(self.shrinkage, "values", None)
        ddof = np.zeros(1) if self.ddof is None else self.ddof.values
        options = fitting.Options(ddof, shrinkage, _floor(self.variance_floor, dimension), self.shrinkage is None)

        parts = 1 + len(self.summaries)
        estimate = gaussian_estimate(shapes, dimension, dimension, shapes.items * parts)
        step = shapes.items * rows * dimension * (dimension + 4 * PASS)
        work = TYPICAL_EM_STEPS * (4 * step + estimate.work) if has_missing else step + estimate.work
        # A large fit goes through its rows in a group for each count of nulls, and a batch of them one at a time.
        groups = 1 if em.is_small(rows, dimension) else shapes.items * min(dimension, 10)
        scratch = parts * matrix_scratch(dimension) // 3 + rows * (1 + 4 * dimension * has_missing)
        estimate = estimate._replace(
            results=estimate.results * (1 + ("summary" in self.outputs)),
            work=work + list_work(parts, shapes.items, dimension),
            scratch=estimate.scratch + scratch,
            launches=LAUNCHES * (1 + has_missing * TYPICAL_EM_STEPS * groups) + LIST_ENTRY_LAUNCHES * parts,
        )
        place = Place("/summaries") if x is None else x.place
        summaries = tuple(each.given() for each in self.summaries if each)
        data = x and (x.values if shapes.rows.length else x.values[:0])
        arguments = (data, values_of(self.weights), summaries, options, place, has_missing, self.form)
        return Job(estimate, fitting.fit, (*arguments, self.outputs), shapes)
