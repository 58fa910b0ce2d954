"""Operations that make one Gaussian from others, and draws from one."""

import secrets
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, PlainValidator, ValidationInfo, WithJsonSchema, model_validator

from gaussnode.engines.protocol import Array
from gaussnode.errors import refusal
from gaussnode.operations.answers import Fields, Result
from gaussnode.operations.estimate import (
    LAUNCHES,
    LIST_ENTRY_LAUNCHES,
    PASS,
    Estimate,
    gaussian_estimate,
    list_work,
    matrix_scratch,
    matrix_work,
    reading_scratch,
    reading_work,
)
from gaussnode.operations.gaussians import EXAMPLE, GAUSSIAN, GAUSSIAN_RESULT, Form, Gaussian
from gaussnode.operations.jobs import algebra
from gaussnode.operations.jobs.inputs import GivenNoise, GivenSemidefinite
from gaussnode.operations.names import matched
from gaussnode.operations.route import NO_LABELS, BatchRoute, Job, Labels
from gaussnode.operations.schema import WHOLE, Seed, values_of
from gaussnode.operations.shapes import Shapes, tensors_in
from gaussnode.wire.fields import Numbers, Tensor
from gaussnode.wire.names import as_list, is_text

_JOINT = {"mean": [1.0, 2.0, 3.0], "covariance": [[4.0, 1.0, 0.5], [1.0, 3.0, -1.0], [0.5, -1.0, 2.0]]}

_NUMBERED = Numbers("M", batch_axes=0)


def _indices(value: Any, info: ValidationInfo) -> Tensor | list[str]:
    return names if is_text(names := as_list(value)) else _NUMBERED.validate(value, info)


Indices = Annotated[
    Tensor | list[str],
    PlainValidator(_indices),
    WithJsonSchema({"anyOf": [_NUMBERED.json_schema(), {"type": "array", "items": {"type": "string"}}]}),
]
Observed = Annotated[Tensor, Numbers("M")]
Design = Annotated[Tensor, Numbers("MD")]
NoiseCovariance = Annotated[Tensor, Numbers("MM")]
_NOISE_FIELDS = ("noise_covariance", "noise_variance")
_NOISES = tuple((name,) for name in _NOISE_FIELDS)

POSTERIOR_RESULT = Fields(
    "PosteriorResult",
    gaussian=Result("In the form that was asked for.", fields=GAUSSIAN),
    log_evidence=Result("The log-density of what was observed, under the Gaussian that was sent.", unbounded=True),
)


def _numbered(indices: Tensor | list[str], names: list[str] | None) -> Tensor:
    if isinstance(indices, Tensor):
        return indices
    if names is None:
        raise refusal("invalid_request", "The Gaussian has no `names`. Give it some, or send numbers.", "/indices")
    distinct = list(dict.fromkeys(indices))
    found = matched(distinct, names, "/indices", "coordinate", "Send the Gaussian's names, or numbers.")
    numbers = dict(zip(distinct, found, strict=True))
    return Tensor(np.array([[numbers[name] for name in indices]], np.float64), "M", 0, False)


def _coordinates(indices: Tensor | list[str], dimension: int) -> Array:
    assert isinstance(indices, Tensor)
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


class MarginalRequest(BatchRoute):
    path, summary = "gaussian/marginal", "The distribution of some coordinates"
    example = {"gaussian": _JOINT, "indices": [2, 0]}

    gaussian: Gaussian
    """The joint distribution."""
    indices: Indices
    """(M): the coordinates to keep, distinct and 0-based or by name, in the order wanted."""
    form: Form = "covariance"

    result = GAUSSIAN_RESULT

    def meet(self) -> Labels:
        self.indices = _numbered(self.indices, names := self.gaussian.names)
        return {"names": [names[each] for each in _coordinates(self.indices, len(names))]} if names else NO_LABELS

    def prepare(self) -> Job:
        shapes = Shapes(self)
        given, indices = self.gaussian.given(), _coordinates(self.indices, shapes["D"])
        has_factor = given.form == "covariance_factor"
        worked = len(indices) if given.form == "variance" or has_factor else shapes["D"]
        estimate = gaussian_estimate(shapes, worked, len(indices), 1 if given.shared else shapes.items)
        if has_factor:
            work = estimate.work + given.matrices * 4 * worked**2 * given.spread.shape[2]
            estimate = estimate._replace(low_rank_dimension=shapes["D"], work=work)
        else:
            estimate = estimate._replace(dimension=shapes["D"])
        arguments = (given, indices, self.form)
        return Job(estimate, algebra.marginal, arguments, shapes)


class ConditionRequest(BatchRoute):
    path, summary = "gaussian/condition", "The other coordinates, given the values of some"
    example = {"gaussian": _JOINT, "indices": [2, 0], "values": [1.0, 2.0]}

    gaussian: Gaussian
    """The joint distribution."""
    indices: Indices
    """(M): the coordinates that are known, distinct and 0-based or by name. At least one other must be left."""
    values: Observed
    """(M): their values."""
    form: Form = "covariance"

    result = POSTERIOR_RESULT

    def meet(self) -> Labels:
        self.indices = _numbered(self.indices, names := self.gaussian.names)
        known = set(_coordinates(self.indices, len(names)).tolist()) if names else set()
        return {"names": [name for index, name in enumerate(names or ()) if index not in known]}

    def prepare(self) -> Job:
        shapes = Shapes(self)
        given, dimension = self.gaussian.given(), shapes["D"]
        known = _coordinates(self.indices, dimension)
        if len(known) == dimension:
            reason = "These are all the coordinates. Leave at least one, or use log-density for the evidence alone."
            raise refusal("out_of_range", reason, "/indices")
        order = np.concatenate([known, np.setdiff1d(np.arange(dimension), known)])
        returned = (dimension - len(known)) * ("gaussian" in self.outputs)
        estimate = gaussian_estimate(shapes, dimension, returned, 1 if given.shared else shapes.items)
        arguments = (given, order, self.values.values, self.form, self.outputs, self.values.place)
        return Job(estimate, algebra.condition, arguments, shapes)


class AffineRequest(BatchRoute):
    path, summary = "gaussian/affine", "The distribution of Ax + b + noise"
    example = {"gaussian": EXAMPLE, "matrix": [[1.0, 0.1], [0.0, 1.0]], "noise_covariance": [[0.0, 0.0], [0.0, 0.01]]}

    gaussian: Gaussian
    """The distribution of x."""
    matrix: Design
    """(M, D): A in Ax + b + noise."""
    offset: Observed | None = None
    """(M): b."""
    noise_covariance: NoiseCovariance | None = None
    """(M, M): it may be singular."""
    noise_variance: Annotated[Tensor, Numbers("M", sign="not_negative")] | None = None
    """(M): independent noise, in place of `noise_covariance`."""
    form: Form = "covariance"

    result = GAUSSIAN_RESULT

    @model_validator(mode="after")
    def _has_at_most_one_noise(self) -> Self:
        if self.noise_covariance and self.noise_variance:
            self.one_of(*_NOISES, among=_NOISE_FIELDS)
        return self

    def meet(self) -> Labels:
        return NO_LABELS  # Its coordinates are new ones.

    def prepare(self) -> Job:
        shapes, noise = Shapes(self), self.noise_covariance or self.noise_variance
        estimate = gaussian_estimate(shapes, max(shapes["D"], shapes["M"]), shapes["M"], shapes.items)
        given_noise = noise and GivenSemidefinite(noise.values, noise.place)
        arguments = (self.gaussian.given(), self.matrix.values, values_of(self.offset), given_noise, self.form)
        return Job(estimate, algebra.affine, arguments, shapes)


class ObserveRequest(BatchRoute):
    path, summary = "gaussian/observe", "The posterior given y = Ax + b + noise"
    example = {"gaussian": EXAMPLE, "matrix": [[1.0, 0.0]], "y": [1.4], "noise_variance": [0.25]}

    gaussian: Gaussian
    """The prior on x."""
    matrix: Design
    """(M, D): A in y = Ax + b + noise."""
    y: Annotated[Tensor, Numbers("M", missing=True)]
    """(M): the readings. A null is one that is missing."""
    offset: Observed | None = None
    """(M): b."""
    noise_covariance: Annotated[Tensor, Numbers("MM", missing=True)] | None = None
    """(M, M): it may be singular, and null in the row and column of a null reading. Send this or `noise_variance`."""
    noise_variance: Annotated[Tensor, Numbers("M", missing=True, sign="not_negative")] | None = None
    """(M): independent noise, for which the cost is linear in M. 0 is exact, and a null reading's may be null."""
    form: Form = "covariance"

    result = Fields(
        "ObserveResult",
        **POSTERIOR_RESULT.fields,
        innovation=Result(
            "(M): `y` less what the prior predicts; null where it is missing.", "M", item="MaybeNumber", default=False
        ),
        mahalanobis_squared=Result("The squared size of the innovation, in sds.", unbounded=True, default=False),
    )

    @model_validator(mode="after")
    def _has_one_noise(self) -> Self:
        self.one_of(*_NOISES, among=_NOISE_FIELDS)
        return self

    def prepare(self) -> Job:
        shapes, y, noise = Shapes(self), self.y, self.noise_covariance or self.noise_variance
        assert noise is not None
        dimension, readings = shapes["D"], shapes["M"]
        correlated = readings * (self.noise_covariance is not None)
        estimate = gaussian_estimate(shapes, dimension, dimension * ("gaussian" in self.outputs), shapes.items)
        work = shapes.items * readings * dimension * (4 * dimension + 8 * PASS + correlated)
        work += (shapes.items if y.has_missing else len(noise.values)) * matrix_work(correlated)
        # With its nulls filled, each item may have a noise of its own.
        filled = noise.has_missing * 2 * shapes.items * (correlated**2 or readings)
        estimate = estimate._replace(
            dimension=max(dimension, correlated),
            results=estimate.results + shapes.items * readings * ("innovation" in self.outputs),
            work=estimate.work + work,
            scratch=estimate.scratch + 4 * readings * (dimension + 1) + matrix_scratch(correlated) + filled,
        )
        given_noise = GivenNoise(noise.values, noise.place)
        arguments = (self.matrix.values, y.values, given_noise, self.form, self.outputs, values_of(self.offset))
        return Job(estimate, algebra.observe, (self.gaussian.given(), *arguments, y.place, noise.has_missing), shapes)


class ProductRequest(BatchRoute):
    path, summary = "gaussian/product", "The normalised product or quotient of Gaussians"
    example = {"factors": [EXAMPLE, {"phi1": [3.0, 3.0], "phi2": [[-0.5, -0.5], [-0.5, -0.5]]}]}

    factors: Annotated[list[Gaussian], Field(min_length=1, fail_fast=True)]
    """The Gaussians to multiply. One in the natural form may be singular or indefinite."""
    powers: Annotated[Tensor, Numbers("F")] | None = None
    """One for each factor, 1 by default; −1 divides."""
    form: Form = "covariance"

    result = GAUSSIAN_RESULT

    def prepare(self) -> Job:
        shapes, count = Shapes(self), len(self.factors)
        if self.powers is not None and len(self.powers.values) and shapes["F"] != count:
            raise refusal("shape_mismatch", f"There are {count} factors. Send one power for each.", "/powers")
        powers = self.powers and self.powers.values.reshape(-1, count)
        estimate = gaussian_estimate(shapes, shapes["D"], shapes["D"], shapes.items * count)
        estimate = estimate._replace(
            work=estimate.work + list_work(count, shapes.items, shapes["D"]),
            scratch=count * matrix_scratch(shapes["D"]),
            launches=LAUNCHES + LIST_ENTRY_LAUNCHES * count,
        )
        factors = tuple(factor.given() for factor in self.factors)
        return Job(estimate, algebra.multiply, (factors, powers, self.form), shapes)


class SampleRequest(BatchRoute):
    path, summary = "gaussian/sample", "Random draws"
    example = {"gaussian": EXAMPLE, "count": 3, "seed": 1}

    gaussian: Gaussian
    """The distribution."""
    count: Annotated[int, Field(ge=0), WHOLE]
    """The draws from each Gaussian."""
    seed: Seed | None = None
    """One seed gives the same draws on both engines and from every form but a factor. By default it is random."""

    result = Fields(
        "SampleResult",
        x=Result("(count, D).", "ND"),
        seed=Result("The seed that gives these draws.", batch="none", item="Integer"),
    )

    def prepare(self) -> Job:
        shapes = Shapes(self)
        given, dimension = self.gaussian.given(), shapes["D"]
        # Kept in the request, which is prepared again if items are skipped.
        self.seed = seed = secrets.randbits(53) if self.seed is None else self.seed
        kept = next((tensor.kept for _, tensor in tensors_in(self) if tensor.kept is not None), None)
        numbers = shapes.items * min(self.count, 2**64) * dimension
        if given.form == "covariance_factor":
            normals = numbers // dimension * algebra.normals_per_draw(given)
            work = 8 * PASS * normals + numbers * (2 * PASS + 2 * given.spread.shape[2])
            estimate = Estimate(1, shapes.numbers, numbers, work, normals, low_rank_dimension=dimension)
        else:
            work = 2 * reading_work(given) + numbers * (8 * PASS + dimension * (given.form != "variance"))
            estimate = Estimate(dimension, shapes.numbers, numbers, work, numbers + reading_scratch(given))
        return Job(estimate, algebra.sample, (given, self.count, seed, kept), shapes)
