"""Regression whose noise changes: fitting and predicting."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from gaussnode.errors import refusal
from gaussnode.operations.answers import Fields, Result
from gaussnode.operations.estimate import PASS, Estimate, matrix_scratch, matrix_work
from gaussnode.operations.gaussians import GAUSSIAN, Gaussian
from gaussnode.operations.iterative import PROGRESS, SWEEP_LAUNCHES, FitRequest, HeavyTails, Version, model_header
from gaussnode.operations.jobs import regression
from gaussnode.operations.jobs.inputs import GivenGaussian
from gaussnode.operations.route import BatchRoute, Job
from gaussnode.operations.schema import Input, Number, values_of
from gaussnode.operations.shapes import Shapes
from gaussnode.wire.fields import Numbers, Tensor, invalid

# The arrays of one number a row that the two rival fits keep, with their history.
ROW_ARRAYS = 64

REGRESSION_MODEL = Fields(
    "RegressionModelOut",
    "y ~ N((1, x)·weights, exp(−(1, z)·noise_weights)), in the data's units. A Gaussian has `covariance`, or "
    "`covariance_cholesky` if columns far from their origin need the digits.",
    **model_header("regression"),
    weights=Result("(P + 1), intercept first.", fields=GAUSSIAN, always=True),
    noise_weights=Result(
        "(Q + 1), intercept first: the coefficients of the log-precision.", fields=GAUSSIAN, always=True
    ),
    has_z=Result("Whether the fit had a `z` of its own.", item="Boolean", always=True),
    tail_dof=Result("The degrees of freedom of the noise, if it has heavy tails."),
)


class RegressionFitRequest(FitRequest):
    path, summary = "regression/fit", "Linear regression whose noise depends on the inputs"
    example = {"x": [[0], [1], [2], [3], [4], [5], [6], [7]], "y": [1.0, 3.1, 4.8, 7.4, 8.3, 12.1, 11.5, 17.2]}

    x: Annotated[Tensor, Numbers("NP", batch_axes=0)]
    """(N, P): what the mean depends on. An intercept is added."""
    y: Annotated[Tensor, Numbers("N", batch_axes=0)]
    """(N): the responses."""
    z: Annotated[Tensor, Numbers("NQ", batch_axes=0)] | None = None
    """(N, Q): what the noise depends on; `x` by default. An intercept is added."""
    heavy_tails: HeavyTails = "auto"

    result = Fields(
        "RegressionFitResult",
        model=Result("Valid input for `predict`, unchanged.", fields=REGRESSION_MODEL),
        **PROGRESS,
    )

    def prepare(self) -> Job:
        shapes, z = Shapes(self), self.z
        rows, sizes = shapes["N"], (1 + shapes["P"], 1 + shapes["Q" if z else "P"])
        sweep = sum(rows * (size * (6 * size + 4 * PASS) + 20 * PASS) + 8 * matrix_work(size) for size in sizes)
        results = sum(size * (size + 1) for size in sizes) + self.max_iterations
        scratch = rows * (ROW_ARRAYS + sum(sizes) + max(sizes)) + 12 * matrix_scratch(max(sizes))

        arguments = (self.x.values[0], self.y.values[0], z and z.values[0], self.heavy_tails)
        work, launches = self.sweeps * sweep, 3 * self.sweeps * SWEEP_LAUNCHES
        estimate = Estimate(max(sizes), shapes.numbers, results, work, scratch, launches)
        return Job(estimate, self.scheduled(regression.fit), arguments, shapes)


class RegressionModel(Input):
    """As `fit` returned it."""

    kind: Literal["regression"] = "regression"
    """Which model this is."""
    version: Version = 1
    weights: Gaussian
    """(P + 1), intercept first."""
    noise_weights: Gaussian
    """(Q + 1), intercept first."""
    has_z: bool = False
    """Whether the fit had a `z` of its own."""
    tail_dof: Annotated[float, Field(gt=2, le=1e6)] | None = None
    """The degrees of freedom of the noise, if it has heavy tails."""


def _coefficients(gaussian: Gaussian, pointer: str, inputs: Tensor) -> GivenGaussian:
    shapes = Shapes(gaussian, pointer=pointer)
    if shapes.rows.present:
        reason = "A model has one Gaussian here, with no batch axis. Send it as `fit` returned it."
        raise refusal("shape_mismatch", reason, pointer)
    columns = shapes["D"] - 1
    if not len(inputs.values):
        inputs.values = inputs.values.reshape(0, columns)
    if inputs.values.shape[1] != columns:
        reason = f"The model has {columns} columns, and this has {inputs.values.shape[1]}. Send whole rows."
        raise refusal("shape_mismatch", reason, inputs.place.pointer)
    return gaussian.given()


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
    x: Annotated[Tensor, Numbers("P")]
    """(P): the inputs."""
    z: Annotated[Tensor, Numbers("Q")] | None = None
    """(Q): if and only if the fit had one."""
    y: Number | None = None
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
        log_density=Result("That of `y`, if it was sent.", unbounded=True),
    )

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
        shapes, model, x, z = Shapes(self, apart=["model"]), self.model, self.x, self.z or self.x
        beliefs = (
            _coefficients(model.weights, "/model/weights", x),
            _coefficients(model.noise_weights, "/model/noise_weights", z),
        )
        outputs = [name for name in self.outputs if name != "log_density" or self.y is not None]
        size = max(belief.vector.shape[1] for belief in beliefs)
        quadrature = (400 if model.tail_dof is None else 4000) * PASS
        work = 2 * matrix_work(size) + shapes.items * (2 * size * (size + PASS) + quadrature)
        estimate = Estimate(size, shapes.numbers, shapes.items * len(outputs), work, 2 * matrix_scratch(size))
        arguments = (*beliefs, model.tail_dof, x.values, z.values, values_of(self.y), z.place, self.level, outputs)
        return Job(estimate, regression.predict, arguments, shapes)
