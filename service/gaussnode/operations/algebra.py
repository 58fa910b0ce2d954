"""Operations that make one Gaussian from others, and draws from one."""

import secrets
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from gaussnode.errors import refusal
from gaussnode.maths.engine import Array, Results
from gaussnode.maths.gaussian import algebra, observation, product
from gaussnode.operations.gaussians import (
    EXAMPLE,
    LIST_ENTRY_LAUNCHES,
    Form,
    Gaussian,
    GaussianOut,
    GaussianResult,
    gaussian_estimate,
    list_work,
    matrix_scratch,
    matrix_work,
    reading_scratch,
    reading_work,
)
from gaussnode.operations.operation import LAUNCHES, PASS, Estimate, Job, Operation
from gaussnode.operations.schema import OUTPUTS, WHOLE, Input, LogOut, Out, Schema, Seed, by_default, values_of
from gaussnode.operations.shapes import Shapes
from gaussnode.wire.fields import Numbers, Result, Tensor

Indices = Annotated[Tensor, Numbers("M", batch_axes=0)]
Observed = Annotated[Tensor, Numbers("M")]
Design = Annotated[Tensor, Numbers("MD")]
NoiseCovariance = Annotated[Tensor, Numbers("MM")]
OnlyGaussian = Annotated[list[Literal["gaussian"]], OUTPUTS]
PosteriorOutputs = Annotated[list[Literal["gaussian", "log_evidence"]], OUTPUTS]


class PosteriorResult(Schema):
    gaussian: GaussianOut | None = None
    """In the form that was asked for."""
    log_evidence: LogOut = None
    """The log-density of what was observed, under the Gaussian that was sent."""


def _coordinates(indices: Tensor, dimension: int) -> Array:
    values = indices.values[0]
    _, firsts = np.unique(values, return_index=True)
    for wrong, code, reason in (
        (values != np.floor(values), "invalid_request", "An index is a whole number."),
        ((values < 0) | (values >= dimension), "out_of_range", f"An index is from 0 to {dimension - 1}."),
        (~np.isin(np.arange(len(values)), firsts), "invalid_request", "This index is repeated. List it once."),
    ):
        if wrong.any():
            raise refusal(code, reason, f"/indices/{wrong.argmax()}")  # type: ignore[arg-type]
    result: Array = values.astype(np.int64)
    return result


class MarginalRequest(Input):
    gaussian: Gaussian
    """The joint distribution."""
    indices: Indices
    """(M): the coordinates to keep, 0-based and distinct, in the order wanted."""
    form: Form = "covariance"
    outputs: OnlyGaussian = by_default("gaussian")


def prepare_marginal(request: MarginalRequest) -> Job:
    shapes = Shapes(request)
    given, indices = request.gaussian.given(), _coordinates(request.indices, shapes["D"])
    worked = len(indices) if given.form == "variance" else shapes["D"]
    estimate = gaussian_estimate(shapes, worked, len(indices), 1 if given.shared else shapes.items)
    estimate = estimate._replace(dimension=shapes["D"])
    arguments = (given, indices, request.form)
    return Job(
        estimate, algebra.marginal, arguments, lambda results: shapes.finish(request.gaussian.with_fitted(results))
    )


class ConditionRequest(Input):
    gaussian: Gaussian
    """The joint distribution."""
    indices: Indices
    """(M): the coordinates that are known, 0-based and distinct. At least one other must be left."""
    values: Observed
    """(M): their values."""
    form: Form = "covariance"
    outputs: PosteriorOutputs = by_default("gaussian", "log_evidence")


def prepare_condition(request: ConditionRequest) -> Job:
    shapes = Shapes(request)
    given, dimension = request.gaussian.given(), shapes["D"]
    known = _coordinates(request.indices, dimension)
    if len(known) == dimension:
        reason = "These are all the coordinates. Leave at least one, or use log-density for the evidence alone."
        raise refusal("out_of_range", reason, "/indices")
    order = np.concatenate([known, np.setdiff1d(np.arange(dimension), known)])
    returned = (dimension - len(known)) * ("gaussian" in request.outputs)
    estimate = gaussian_estimate(shapes, dimension, returned, 1 if given.shared else shapes.items)
    return Job(
        estimate, algebra.condition, (given, order, request.values.values, request.form, request.outputs), shapes.finish
    )


class AffineRequest(Input):
    gaussian: Gaussian
    """The distribution of x."""
    matrix: Design
    """(M, D): A in Ax + b + noise."""
    offset: Observed | None = None
    """(M): b."""
    noise_covariance: NoiseCovariance | None = None
    """(M, M): it may be semidefinite."""
    form: Form = "covariance"
    outputs: OnlyGaussian = by_default("gaussian")


def prepare_affine(request: AffineRequest) -> Job:
    shapes, noise = Shapes(request), request.noise_covariance
    estimate = gaussian_estimate(shapes, max(shapes["D"], shapes["M"]), shapes["M"], shapes.items)
    given_noise = noise and algebra.GivenSemidefinite(noise.values, noise.place)
    arguments = (request.gaussian.given(), request.matrix.values, values_of(request.offset), given_noise, request.form)
    return Job(estimate, algebra.affine, arguments, shapes.finish)


class ObserveRequest(Input):
    gaussian: Gaussian
    """The prior on x."""
    matrix: Design
    """(M, D): A in y = Ax + noise."""
    y: Annotated[Tensor, Numbers("M", missing=True)]
    """(M): the readings. A null is one that is missing."""
    noise_covariance: NoiseCovariance | None = None
    """(M, M), positive definite. Send this or `noise_variance`."""
    noise_variance: Annotated[Tensor, Numbers("M", sign="positive")] | None = None
    """(M): independent noise, for which the cost is linear in M."""
    form: Form = "covariance"
    outputs: PosteriorOutputs = by_default("gaussian", "log_evidence")

    @model_validator(mode="after")
    def _has_one_noise(self) -> Self:
        self.one_of(("noise_covariance",), ("noise_variance",), among=("noise_covariance", "noise_variance"))
        return self


def prepare_observe(request: ObserveRequest) -> Job:
    shapes, y, noise = Shapes(request), request.y, request.noise_covariance or request.noise_variance
    assert noise is not None
    dimension, readings = shapes["D"], shapes["M"]
    correlated = readings * (request.noise_covariance is not None)
    estimate = gaussian_estimate(shapes, dimension, dimension * ("gaussian" in request.outputs), shapes.items)
    work = shapes.items * readings * dimension * (4 * dimension + 8 * PASS + correlated)
    work += (shapes.items if y.has_missing else len(noise.values)) * matrix_work(correlated)
    estimate = estimate._replace(
        dimension=max(dimension, correlated),
        work=estimate.work + work,
        scratch=estimate.scratch + 4 * readings * (dimension + 1) + matrix_scratch(correlated),
    )
    given_noise = observation.GivenNoise(noise.values, noise.place)
    arguments = (request.matrix.values, y.values, given_noise, y.has_missing, request.form, request.outputs)
    return Job(estimate, observation.observe, (request.gaussian.given(), *arguments), shapes.finish)


class ProductRequest(Input):
    factors: Annotated[list[Gaussian], Field(min_length=1, fail_fast=True)]
    """The Gaussians to multiply. One in the natural form may be singular or indefinite."""
    powers: Annotated[Tensor, Numbers("F")] | None = None
    """One for each factor, 1 by default; −1 divides."""
    form: Form = "covariance"
    outputs: OnlyGaussian = by_default("gaussian")


def prepare_product(request: ProductRequest) -> Job:
    shapes, count = Shapes(request), len(request.factors)
    if request.powers is not None and len(request.powers.values) and shapes["F"] != count:
        raise refusal("shape_mismatch", f"There are {count} factors. Send one power for each.", "/powers")
    powers = np.ones((1, count)) if request.powers is None else request.powers.values.reshape(-1, count)
    estimate = gaussian_estimate(shapes, shapes["D"], shapes["D"], shapes.items * count)
    estimate = estimate._replace(
        work=estimate.work + list_work(count, shapes.items, shapes["D"]),
        scratch=count * matrix_scratch(shapes["D"]),
        launches=LAUNCHES + LIST_ENTRY_LAUNCHES * count,
    )
    factors = tuple(factor.given() for factor in request.factors)
    return Job(estimate, product.product, (factors, powers, request.form), shapes.finish)


class SampleRequest(Input):
    gaussian: Gaussian
    """The distribution."""
    count: Annotated[int, Field(ge=0), WHOLE]
    """The draws from each Gaussian."""
    seed: Seed | None = None
    """One seed gives the same draws on both engines and from every form. By default it is random."""
    outputs: Annotated[list[Literal["x", "seed"]], OUTPUTS] = by_default("x", "seed")


class SampleResult(Schema):
    x: Annotated[Out, Result("ND")] = None
    """(count, D)."""
    seed: Annotated[Out, Result(batch="none", item="Integer")] = None
    """The seed that gives these draws."""


def prepare_sample(request: SampleRequest) -> Job:
    shapes = Shapes(request)
    given, dimension = request.gaussian.given(), shapes["D"]
    seed = secrets.randbits(53) if request.seed is None else request.seed
    numbers = shapes.items * min(request.count, 2**64) * dimension
    work = 2 * reading_work(given) + numbers * (8 * PASS + dimension * (given.form != "variance"))

    def finish(results: Results) -> Results:
        everything = shapes.finish(results) | {"seed": np.array(seed)}
        return {name: everything[name] for name in request.outputs}

    estimate = Estimate(dimension, shapes.numbers, numbers, work, numbers + reading_scratch(given))
    return Job(estimate, algebra.sample, (given, request.count, seed), finish)


_JOINT = {"mean": [1.0, 2.0, 3.0], "covariance": [[4.0, 1.0, 0.5], [1.0, 3.0, -1.0], [0.5, -1.0, 2.0]]}
OPERATIONS = (
    Operation(
        "gaussian/marginal",
        "The distribution of some coordinates",
        MarginalRequest,
        GaussianResult,
        prepare_marginal,
        {"gaussian": _JOINT, "indices": [2, 0]},
    ),
    Operation(
        "gaussian/condition",
        "The other coordinates, given the values of some",
        ConditionRequest,
        PosteriorResult,
        prepare_condition,
        {"gaussian": _JOINT, "indices": [2, 0], "values": [1.0, 2.0]},
    ),
    Operation(
        "gaussian/affine",
        "The distribution of Ax + b + noise",
        AffineRequest,
        GaussianResult,
        prepare_affine,
        {"gaussian": EXAMPLE, "matrix": [[1.0, 0.1], [0.0, 1.0]], "noise_covariance": [[0.0, 0.0], [0.0, 0.01]]},
    ),
    Operation(
        "gaussian/observe",
        "The posterior given y = Ax + noise",
        ObserveRequest,
        PosteriorResult,
        prepare_observe,
        {"gaussian": EXAMPLE, "matrix": [[1.0, 0.0]], "y": [1.4], "noise_variance": [0.25]},
    ),
    Operation(
        "gaussian/product",
        "The normalised product or quotient of Gaussians",
        ProductRequest,
        GaussianResult,
        prepare_product,
        {"factors": [EXAMPLE, {"phi1": [3.0, 3.0], "phi2": [[-0.5, -0.5], [-0.5, -0.5]]}]},
    ),
    Operation(
        "gaussian/sample",
        "Random draws",
        SampleRequest,
        SampleResult,
        prepare_sample,
        {"gaussian": EXAMPLE, "count": 3, "seed": 1},
    ),
)
