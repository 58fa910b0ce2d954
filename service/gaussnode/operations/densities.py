"""Densities, moments, forms, statistics and divergences of Gaussians."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from gaussnode.maths.engine import Results
from gaussnode.maths.gaussian import density, divergence, family
from gaussnode.operations.gaussians import (
    EXAMPLE,
    Form,
    Gaussian,
    GaussianResult,
    gaussian_estimate,
    matrix_scratch,
    matrix_work,
    reading_scratch,
    reading_work,
)
from gaussnode.operations.operation import LAUNCHES, PASS, Estimate, Job, Operation
from gaussnode.operations.schema import (
    OUTPUTS,
    Input,
    LogOut,
    MatrixOut,
    NotNegative,
    NumberOut,
    Out,
    Pairing,
    Schema,
    Vector,
    VectorOut,
    by_default,
    values_of,
)
from gaussnode.operations.shapes import Shapes
from gaussnode.wire.fields import Numbers, Result, Tensor

PartialVector = Annotated[Tensor, Numbers("D", missing=True)]
LogDensityOutput = Literal[
    "log_density", "total", "mahalanobis_squared", "log_tail_probability", "observed_count", "z_scores", "imputed"
]


class LogDensityRequest(Input):
    x: PartialVector
    """(D): the points. A null is a missing coordinate, and is marginalised out."""
    gaussian: Gaussian
    """The distribution."""
    pairing: Pairing = "elementwise"
    outputs: Annotated[list[LogDensityOutput], OUTPUTS] = by_default("log_density")


class LogDensityResult(Schema):
    log_density: LogOut = None
    """In nats, over the coordinates seen."""
    total: Annotated[Out, Result(batch="own", unbounded=True)] = None
    """The log-densities summed over `x`: a number, or (K) for all pairs with a batch of Gaussians."""
    mahalanobis_squared: LogOut = None
    """The squared distance from the mean, in sds."""
    log_tail_probability: LogOut = None
    """The log of the chance that a normal point lies farther out."""
    observed_count: Annotated[Out, Result(item="Integer")] = None
    """The coordinates that are not null."""
    z_scores: Annotated[Out, Result("D", unbounded=True, item="MaybeNumber")] = None
    """(D): each coordinate's distance in sds from what the others predict; null where it is missing."""
    imputed: VectorOut = None
    """(D): `x` with each null replaced by its conditional mean."""


def missing_work(x: Tensor, items: int, grouped: bool) -> int:
    """What rows with nulls add. Grouped rows factorise only their missing block, unless that is unsafe."""
    if not x.has_missing:
        return 0
    return items * matrix_work(x.values.shape[-1]) // (16 if grouped else 1)


def scoring_launches(x: Tensor, gaussians: int) -> int:
    """Rows with nulls meet each Gaussian in turn, in a group for each count of nulls."""
    return LAUNCHES * (1 + x.has_missing * gaussians * min(x.values.shape[-1], 10) // 3)


def prepare_log_density(request: LogDensityRequest) -> Job:
    all_pairs, x, outputs = request.pairing == "all", request.x, request.outputs
    shapes = Shapes(request, ["x"], all_pairs)
    given, fitted, dimension = request.gaussian.given(), request.gaussian.fitted, shapes["D"]
    diagonal = given.form == "variance"
    work = reading_work(given) + shapes.items * len(outputs) * dimension * (2 * PASS + (0 if diagonal else dimension))
    work += 100 * PASS * shapes.items * ("log_tail_probability" in outputs)
    if not diagonal:
        grouped = shapes.rows.length >= density.WORTH_GROUPING * shapes.columns.length if all_pairs else given.shared
        work += missing_work(x, shapes.items, grouped)
    results = shapes.result_numbers(outputs, {"z_scores": dimension, "imputed": dimension, "total": 0})
    scratch = reading_scratch(given, all_pairs) + (x.values.size + 2 * results) * x.has_missing

    def finish(results: Results) -> Results:
        total = results.pop("total", None)
        results = shapes.finish(results)
        if total is not None:
            results["total"] = total[0, ...] if all_pairs and not shapes.columns.present else total
        return results

    launches = scoring_launches(x, shapes.columns.length if all_pairs else 1)
    arguments = (x.values, given, fitted and fitted.given(), all_pairs, x.has_missing, outputs)
    estimate = Estimate(dimension, shapes.numbers, results + shapes.columns.length, work, scratch, launches)
    return Job(estimate, density.log_density, arguments, finish)


MomentsOutput = Literal["mean", "covariance", "second_moment", "g", "entropy"]


class MomentsRequest(Input):
    gaussian: Gaussian
    """The distribution."""
    outputs: Annotated[list[MomentsOutput], OUTPUTS] = by_default("mean", "covariance", "second_moment", "g", "entropy")


class MomentsResult(Schema):
    mean: VectorOut = None
    """(D)."""
    covariance: MatrixOut = None
    """(D, D)."""
    second_moment: MatrixOut = None
    """(D, D): E[xxᵀ]."""
    g: LogOut = None
    """−μᵀΛμ/2 + ln|Λ|/2: minus the log-partition."""
    entropy: NumberOut = None
    """In nats."""


def prepare_moments(request: MomentsRequest) -> Job:
    shapes, outputs = Shapes(request), request.outputs
    given, dimension = request.gaussian.given(), shapes["D"]
    results = shapes.result_numbers(
        outputs, {"mean": dimension, "covariance": dimension**2, "second_moment": dimension**2}
    )
    matrices = "covariance" in outputs or "second_moment" in outputs
    dense = matrices or given.form != "variance"
    work = reading_work(given) + PASS * results + dense * shapes.items * dimension**2
    work += matrices * len(given.spread) * matrix_work(dimension)
    estimate = Estimate(dimension, shapes.numbers, results, work, dense * matrix_scratch(dimension))
    return Job(estimate, family.moments, (given, outputs), shapes.finish)


class ConvertRequest(Input):
    gaussian: Gaussian
    """The distribution, in any form."""
    form: Form = "covariance"
    outputs: Annotated[list[Literal["gaussian"]], OUTPUTS] = by_default("gaussian")


def prepare_convert(request: ConvertRequest) -> Job:
    shapes = Shapes(request)
    estimate = gaussian_estimate(shapes, shapes["D"], shapes["D"], shapes.items)
    arguments = (request.gaussian.given(), request.form)
    return Job(
        estimate, family.convert, arguments, lambda results: shapes.finish(request.gaussian.with_fitted(results))
    )


class StatisticsRequest(Input):
    x: Vector
    """(D): the points."""
    sum: bool = False
    """Return the weighted sums over the points."""
    weights: NotNegative | None = None
    """One for each point; only with `sum`."""
    outputs: Annotated[list[Literal["u1", "u2", "f"]], OUTPUTS] = by_default("u1", "u2", "f")

    @model_validator(mode="after")
    def _weights_need_a_sum(self) -> Self:
        if not self.sum:
            self.refuse_unused("weights", 'for single points. Set "sum": true, or drop it.')
        return self


class StatisticsResult(Schema):
    """With `sum`, no field has a batch axis."""

    u1: VectorOut = None
    """(D): x."""
    u2: MatrixOut = None
    """(D, D): xxᵀ."""
    f: NumberOut = None
    """−(D/2) ln 2π."""


def prepare_statistics(request: StatisticsRequest) -> Job:
    shapes, outputs, x = Shapes(request), request.outputs, request.x.values
    dimension = shapes["D"]
    per_point = sum({"u1": dimension, "u2": dimension**2, "f": 1}[name] for name in outputs)
    if request.sum:
        work = shapes.items * (PASS * dimension + 2 * per_point)
        estimate = Estimate(dimension, shapes.numbers, per_point, work, 4 * per_point)
        return Job(estimate, family.summed_statistics, (x, values_of(request.weights), outputs), dict)
    estimate = Estimate(dimension, shapes.numbers, shapes.items * per_point, PASS * shapes.items * per_point)
    return Job(estimate, family.statistics, (x, outputs), shapes.finish)


class KlRequest(Input):
    p: Gaussian
    """The distribution that the expectation is under."""
    q: Gaussian
    """The reference."""
    pairing: Pairing = "elementwise"
    outputs: Annotated[list[Literal["kl"]], OUTPUTS] = by_default("kl")


class KlResult(Schema):
    kl: LogOut
    """KL(p‖q) in nats: never negative, and with its leading digits when p ≈ q."""


def prepare_kl(request: KlRequest) -> Job:
    all_pairs = request.pairing == "all"
    shapes = Shapes(request, ["p"], all_pairs)
    p, q, dimension = request.p.given(), request.q.given(), shapes["D"]
    diagonal = p.form == q.form == "variance"
    # All pairs go by one matrix product, but those that are nearly equal are factorised after all.
    matrices = 1 if p.shared and q.shared else shapes.items // (8 if all_pairs else 1)
    work = reading_work(p) + reading_work(q) + shapes.items * dimension * 8 * PASS
    work += 0 if diagonal else shapes.items * dimension**2 + matrices * matrix_work(dimension)
    scratch = reading_scratch(q, all_pairs) + (0 if diagonal else matrix_scratch(dimension))
    estimate = Estimate(dimension, shapes.numbers, shapes.items, work, scratch)
    return Job(estimate, divergence.kl, (p, q, all_pairs), shapes.finish)


OPERATIONS = (
    Operation(
        "gaussian/log-density",
        "Log-densities and anomaly scores of points",
        LogDensityRequest,
        LogDensityResult,
        prepare_log_density,
        {"x": [[0.5, -1.0], [2.0, None]], "gaussian": EXAMPLE, "outputs": ["log_density", "log_tail_probability"]},
        batch_axes=2,
    ),
    Operation(
        "gaussian/moments",
        "Mean, covariance, second moment, log-normaliser and entropy",
        MomentsRequest,
        MomentsResult,
        prepare_moments,
        {"gaussian": {"phi1": [0.8, -1.4], "phi2": [[-1.0, -0.3], [-0.3, -0.5]]}},
    ),
    Operation(
        "gaussian/convert",
        "The same Gaussian in another form",
        ConvertRequest,
        GaussianResult,
        prepare_convert,
        {"gaussian": EXAMPLE, "form": "natural"},
    ),
    Operation(
        "gaussian/statistics",
        "Sufficient statistics of points, or their sums",
        StatisticsRequest,
        StatisticsResult,
        prepare_statistics,
        {"x": [[0.5, -1.0], [2.0, -3.5]], "sum": True},
    ),
    Operation(
        "gaussian/kl",
        "Kullback-Leibler divergence",
        KlRequest,
        KlResult,
        prepare_kl,
        {"p": EXAMPLE, "q": {"mean": [0.0, 0.0], "variance": [4.0, 4.0]}},
        batch_axes=2,
    ),
)
