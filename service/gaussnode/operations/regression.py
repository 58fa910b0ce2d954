"""Regression whose noise changes: fitting and predicting."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from gaussnode.engines.protocol import Array
from gaussnode.errors import refusal
from gaussnode.operations.answers import Fields, Result
from gaussnode.operations.categories import rows_to_fit, rows_to_predict
from gaussnode.operations.estimate import PASS, Estimate, matrix_scratch, matrix_work
from gaussnode.operations.iterative import PROGRESS, SWEEP_LAUNCHES, FitRequest, HeavyTails
from gaussnode.operations.jobs import regression
from gaussnode.operations.jobs.inputs import GivenGaussian
from gaussnode.operations.regression_model import REGRESSION_MODEL, RegressionModel
from gaussnode.operations.route import NO_LABELS, BatchRoute, Job, Labels
from gaussnode.operations.schema import values_of
from gaussnode.operations.shapes import Shapes
from gaussnode.operations.tables import rows_of
from gaussnode.wire.documents import Document
from gaussnode.wire.fields import Numbers, Rows, Tensor, invalid
from gaussnode.wire.names import wanted_names
from gaussnode.wire.tables import Table

# The arrays of one number a row that a fit keeps, and its copies of the columns.
ROW_ARRAYS, COLUMN_COPIES = 56, 12


def _gap_work(rows: Array, has_missing: bool) -> int:
    """Each row with nulls factorises a matrix of their number."""
    return int(((np.isnan(rows).sum(axis=1) + 4.0) ** 3).sum()) if has_missing else 0


class RegressionFitRequest(FitRequest):
    path, summary = "regression/fit", "Linear regression whose noise depends on the inputs"
    example = {"x": [[0], [1], [2], [3], [4], [5], [6], [7]], "y": [1.0, 3.1, 4.8, 7.4, 8.3, 12.1, 11.5, 17.2]}

    x: Annotated[Tensor, Numbers("NP", batch_axes=0, missing=True, table=True)]
    """(N, P): what the mean depends on. An intercept is added. A null is filled from the rest of its row."""
    y: Annotated[Tensor, Numbers("N", batch_axes=0, missing=True)]
    """(N): the responses. A row with a null here is left out."""
    z: Annotated[Tensor, Numbers("NQ", batch_axes=0, missing=True, table=True)] | None = None
    """(N, Q): what the noise depends on; `x` by default. An intercept is added."""
    weights: Annotated[Tensor, Numbers("N", batch_axes=0, sign="not_negative")] | None = None
    """(N): how many times each row counts."""
    heavy_tails: HeavyTails = "auto"

    result = Fields(
        "RegressionFitResult",
        model=Result("Valid input for `predict`, unchanged.", fields=REGRESSION_MODEL),
        outlier=Result("(N): whether y was left out, as a fill value or a gross error.", "N", item="Boolean"),
        **PROGRESS,
    )

    @classmethod
    def rows_from(cls, table: Table, document: Document) -> Rows:
        return rows_to_fit(table)

    def meet(self) -> Labels:
        labels: dict[str, object] = {}
        for prefix, tensor in (("model/", self.x), ("model/z_", self.z)):
            if tensor and tensor.table:
                labels |= {f"{prefix}names": tensor.table.names, f"{prefix}categories": tensor.table.categories}
        return labels

    def prepare(self) -> Job:
        shapes, z = Shapes(self), self.z
        rows, sizes = shapes["N"], (1 + shapes["P"], 1 + shapes["Q" if z else "P"])
        sweep = sum(rows * (size * (6 * size + 4 * PASS) + 20 * PASS) + 24 * matrix_work(size) for size in sizes)
        sweep += _gap_work(self.x.values[0], self.x.has_missing)
        results = 2 * sum(size * (size + 8) for size in sizes) + self.max_iterations + rows
        scratch = rows * (ROW_ARRAYS + COLUMN_COPIES * max(sizes)) + 12 * matrix_scratch(max(sizes))

        arrays = (each and each.values[0] for each in (self.x, self.y, z, self.weights))
        arguments, work, launches = (*arrays, self.heavy_tails), self.sweeps * sweep, 2 * self.sweeps * SWEEP_LAUNCHES
        estimate = Estimate(max(sizes), shapes.numbers, results, work, scratch, launches)
        return Job(estimate, self.scheduled(regression.fit), arguments, shapes)


def _require_columns(coefficients: GivenGaussian, inputs: Tensor) -> None:
    columns = coefficients.vector.shape[1] - 1
    if not len(inputs.values):
        inputs.values = inputs.values.reshape(0, columns)
    if inputs.values.shape[1] != columns:
        reason = f"The model has {columns} columns, and this has {inputs.values.shape[1]}. Send whole rows."
        raise refusal("shape_mismatch", reason, inputs.place.pointer)


class PredictRequest(BatchRoute):
    path, summary = "regression/predict", "Predictions and intervals from a regression"
    example = {
        "model": {
            "version": 1,
            "weights": {"mean": [1.0, 2.0], "covariance": [[0.02, -0.005], [-0.005, 0.006]]},
            "noise_weights": {"mean": [3.9, -0.7], "covariance": [[0.8, -0.15], [-0.15, 0.04]]},
            "has_z": False,
        },
        "x": [[2.5], [8.0]],
    }

    model: RegressionModel
    """The fitted model."""
    x: Annotated[Tensor, Numbers("P", missing=True, table=True)]
    """(P): the inputs. A null is filled from the rest of its row, and widens the interval."""
    z: Annotated[Tensor, Numbers("Q", missing=True, table=True)] | None = None
    """(Q): if and only if the fit had one."""
    y: Annotated[Tensor, Numbers(missing=True)] | None = None
    """Responses to score."""
    level: Annotated[float, Field(gt=0, lt=1)] = 0.95
    """The chance that a new y lies between `lower` and `upper`."""

    result = Fields(
        "PredictResult",
        "Of a new y, allowing for the noise and for the uncertainty of both sets of weights.",
        mean=Result("Its expectation."),
        variance=Result("Its variance."),
        lower=Result("The lower end of the central interval."),
        upper=Result("The upper end."),
        log_density=Result("That of `y`, if it was sent; 0 for a null.", unbounded=True),
        extrapolated=Result("Whether the row lies outside the training range of a column.", item="Boolean"),
    )

    @classmethod
    def rows_from(cls, table: Table, document: Document) -> Rows:
        prefix = "z_" if table.field == "z" else ""
        model = document.get("model")
        if type(model) is not dict or (wanted := wanted_names(document, f"{prefix}names")) is None:
            return rows_of(table, None)
        return rows_to_predict(table, wanted, model.get(f"{prefix}categories"))

    def meet(self) -> Labels:
        return NO_LABELS

    @model_validator(mode="after")
    def _has_what_it_needs(self) -> Self:
        if not self.model.has_z:
            self.refuse_unused("z", "by a model that was fitted without one. Drop it.")
        elif self.z is None:
            raise invalid(("invalid_request", "This model was fitted with a `z`. Send one for each x.", ("z",)))
        if self.y is None and "log_density" in self.outputs and "outputs" in self.model_fields_set:
            raise invalid(("invalid_request", "`log_density` is that of a response. Send `y`.", ("y",)))
        return self

    def prepare(self) -> Job:
        shapes, model, x, z = Shapes(self, apart=["model"]), self.model.given(), self.x, self.z or self.x
        _require_columns(model.weights, x)
        _require_columns(model.noise_weights, z)
        outputs = [name for name in self.outputs if name != "log_density" or self.y is not None]
        size = 1 + max(x.values.shape[1], z.values.shape[1])
        quadrature = (400 if model.tail_dof is None or model.shape else 4000) * PASS
        work = 3 * matrix_work(size) + shapes.items * (2 * size * (size + PASS) + quadrature)
        work += _gap_work(x.values, x.has_missing)
        estimate = Estimate(size, shapes.numbers, shapes.items * len(outputs), work, 3 * matrix_scratch(size))
        arguments = (model, x.values, values_of(self.z), values_of(self.y), (x.place, z.place), self.level, outputs)
        return Job(estimate, regression.predict, arguments, shapes)
