"""Densities, moments, forms, statistics and divergences of Gaussians."""

from typing import Annotated, Self

import numpy as np
from pydantic import model_validator

from gaussnode.engines.protocol import Array
from gaussnode.operations.answers import Fields, Result
from gaussnode.operations.estimate import (
    LAUNCHES,
    PASS,
    Estimate,
    covariance_work,
    gaussian_estimate,
    matrix_scratch,
    matrix_work,
    reading_scratch,
    reading_work,
    sized_for,
)
from gaussnode.operations.gaussians import EXAMPLE, GAUSSIAN_RESULT, Form, Gaussian, linear_if_low_rank
from gaussnode.operations.jobs import divergences, family, scores, support
from gaussnode.operations.jobs.inputs import GivenGaussian
from gaussnode.operations.route import BatchRoute, Job, PairedRoute
from gaussnode.operations.schema import NotNegative, values_of
from gaussnode.operations.shapes import Shapes, shaped_like
from gaussnode.wire.fields import Numbers, Tensor

PartialVector = Annotated[Tensor, Numbers("D", missing=True, table=True)]
# With `allow_singular`, up to this dimension a `variance` beside a factor counts as 0 where a full matrix's would.
FULL_SPECTRUM = 512
# Finding a support costs about as much as reading its covariance so many times.
SUPPORT_PASSES = 4


def missing_work(x: Tensor, items: int, grouped: bool) -> int:
    """What rows with nulls add. Grouped rows factorise only their missing block, unless that is unsafe."""
    if not x.has_missing:
        return 0
    return items * matrix_work(x.values.shape[-1]) // (16 if grouped else 1)


def scoring_launches(x: Tensor, gaussians: int) -> int:
    """Rows with nulls meet each Gaussian in turn, in a group for each count of nulls."""
    return LAUNCHES * (1 + x.has_missing * gaussians * min(x.values.shape[-1], 10) // 3)


class LogDensityRequest(PairedRoute):
    path, summary = "gaussian/log-density", "Log-densities and anomaly scores of points"
    example = {"x": [[0.5, -1.0], [2.0, None]], "gaussian": EXAMPLE, "outputs": ["log_density", "log_tail_probability"]}
    batch_axes = 2

    x: PartialVector
    """(D): the points. A null is a missing coordinate, and is marginalised out."""
    gaussian: Gaussian
    """The distribution."""
    allow_singular: bool = False
    """Score a singular Gaussian by its density on its support, which is −∞ off it. Otherwise it is refused."""

    result = Fields(
        "LogDensityResult",
        log_density=Result("In nats, over the coordinates seen.", unbounded=True),
        total=Result(
            "The log-densities summed over `x`: a number, or (K) for all pairs with a batch of Gaussians.",
            batch="own",
            unbounded=True,
            default=False,
        ),
        mahalanobis_squared=Result("The squared distance from the mean, in sds.", unbounded=True, default=False),
        log_tail_probability=Result(
            "The log of the chance that a normal point lies farther out.", unbounded=True, default=False
        ),
        observed_count=Result("The coordinates that are not null.", item="Integer", default=False),
        z_scores=Result(
            "(D): each coordinate's distance in sds from what the others predict; null where it is missing.",
            "D",
            unbounded=True,
            item="MaybeNumber",
            default=False,
        ),
        imputed=Result("(D): `x` with each null replaced by its conditional mean.", "D", default=False),
    )

    def _given(self) -> GivenGaussian:
        """A `covariance_factor` stays low-rank unless the answer needs its whole spectrum."""
        given = self.gaussian.given()
        if given.fitted and given.fitted.is_shrunk and "log_tail_probability" in self.outputs:
            return given
        if self.allow_singular and given.variance is not None and given.variance.any():
            return linear_if_low_rank(given) if given.dimension > FULL_SPECTRUM and given.variance.all() else given
        return linear_if_low_rank(given)

    def prepare(self) -> Job:
        all_pairs, x, outputs = self.is_all_pairs(), self.x, self.outputs
        shapes = Shapes(self, ["x"], all_pairs)
        given, dimension = self._given(), shapes["D"]
        diagonal = given.form == "variance"
        per_output = 2 * PASS * dimension + (0 if diagonal else given.matrix_size * (1 + 3 * given.is_linear))
        work = reading_work(given) + shapes.items * len(outputs) * per_output
        work += 100 * PASS * shapes.items * ("log_tail_probability" in outputs)
        if given.is_linear:
            work += x.has_missing * shapes.items * covariance_work(given)
        elif not diagonal:
            grouped = shapes.rows.length >= scores.WORTH_GROUPING * shapes.columns.length if all_pairs else given.shared
            work += missing_work(x, shapes.items, grouped)
        if self.allow_singular and not diagonal:
            work += SUPPORT_PASSES * (shapes.items if x.has_missing else given.matrices) * covariance_work(given)
        results = shapes.result_numbers(outputs, {"z_scores": dimension, "imputed": dimension, "total": 0})
        scratch = reading_scratch(given, all_pairs) + (x.values.size + 2 * results) * x.has_missing
        if "log_tail_probability" in outputs and given.fitted and given.fitted.is_shrunk and not diagonal:
            # Four powers of the precision, and three traces for each item.
            work += 3 * reading_work(given) + 2 * missing_work(x, shapes.items, grouped)
            scratch += reading_scratch(given, all_pairs) + 6 * shapes.items

        launches = scoring_launches(x, shapes.columns.length if all_pairs else 1)
        arguments = (x.values, given, all_pairs, x.has_missing, outputs, self.allow_singular)
        estimate = Estimate(dimension, shapes.numbers, results + shapes.columns.length, work, scratch, launches)
        return Job(sized_for(estimate, given), support.log_density, arguments, shapes)

    def shaped(self, path: str, value: Array, shapes: Shapes) -> Array:
        if path != "total":
            return shapes.unbatched(value)
        return shaped_like(self.gaussian, value) if shapes.all_pairs else value


class MomentsRequest(BatchRoute):
    path, summary = "gaussian/moments", "Mean, covariance, second moment, log-normaliser and entropy"
    example = {"gaussian": {"phi1": [0.8, -1.4], "phi2": [[-1.0, -0.3], [-0.3, -0.5]]}}

    gaussian: Gaussian
    """The distribution."""

    result = Fields(
        "MomentsResult",
        mean=Result("(D).", "D"),
        covariance=Result("(D, D).", "DD"),
        second_moment=Result("(D, D): E[xxᵀ].", "DD"),
        g=Result("−μᵀΛμ/2 + ln|Λ|/2: minus the log-partition.", unbounded=True),
        entropy=Result("In nats."),
    )

    def prepare(self) -> Job:
        shapes, outputs = Shapes(self), self.outputs
        given, dimension = self.gaussian.given(), shapes["D"]
        sizes = {"mean": dimension, "covariance": dimension**2, "second_moment": dimension**2}
        results = shapes.result_numbers(outputs, sizes)
        matrices = "covariance" in outputs or "second_moment" in outputs
        given = given if matrices else linear_if_low_rank(given)
        dense = matrices or not (given.form == "variance" or given.is_linear)
        work = reading_work(given) + PASS * results + dense * shapes.items * dimension**2
        work += matrices * given.matrices * matrix_work(dimension)
        work += given.is_linear * shapes.items * 4 * given.matrix_size
        estimate = Estimate(
            dimension, shapes.numbers, results, work, max(dense * matrix_scratch(dimension), reading_scratch(given))
        )
        return Job(sized_for(estimate, given), family.moments, (given, outputs), shapes)


class ConvertRequest(BatchRoute):
    path, summary = "gaussian/convert", "The same Gaussian in another form"
    example = {"gaussian": EXAMPLE, "form": "natural"}

    gaussian: Gaussian
    """The distribution, in any form."""
    form: Form = "covariance"

    result = GAUSSIAN_RESULT

    def prepare(self) -> Job:
        shapes = Shapes(self)
        estimate = gaussian_estimate(shapes, shapes["D"], shapes["D"], shapes.items)
        arguments = (self.gaussian.given(), self.form)
        return Job(estimate, family.convert, arguments, shapes)


class StatisticsRequest(BatchRoute):
    path, summary = "gaussian/statistics", "Sufficient statistics of points, or their sums"
    example = {"x": [[0.5, -1.0], [2.0, -3.5]], "sum": True}

    x: Annotated[Tensor, Numbers("D", table=True)]
    """(D): the points."""
    sum: bool = False
    """Return the weighted sums over the points."""
    weights: NotNegative | None = None
    """One for each point; only with `sum`."""

    result = Fields(
        "StatisticsResult",
        "With `sum`, no field has a batch axis.",
        u1=Result("(D): x.", "D"),
        u2=Result("(D, D): xxᵀ.", "DD"),
        f=Result("−(D/2) ln 2π."),
    )

    @model_validator(mode="after")
    def _weights_need_a_sum(self) -> Self:
        if not self.sum:
            self.refuse_unused("weights", 'for single points. Set "sum": true, or drop it.')
        return self

    def prepare(self) -> Job:
        shapes, outputs, x = Shapes(self), self.outputs, self.x.values
        dimension = shapes["D"]
        per_point = sum({"u1": dimension, "u2": dimension**2, "f": 1}[name] for name in outputs)
        if self.sum:
            work = shapes.items * (PASS * dimension + 2 * per_point)
            estimate = Estimate(dimension, shapes.numbers, per_point, work, 4 * per_point)
            return Job(estimate, family.summed_statistics, (x, values_of(self.weights), outputs), shapes)
        estimate = Estimate(dimension, shapes.numbers, shapes.items * per_point, PASS * shapes.items * per_point)
        return Job(estimate, family.statistics, (x, outputs), shapes)

    def shaped(self, path: str, value: Array, shapes: Shapes) -> Array:
        return value[0, ...] if self.sum else shapes.unbatched(value)


def _as_low_rank(given: GivenGaussian) -> GivenGaussian:
    """Variances alone are a factor of zeros."""
    if given.form == "variance":
        given = given._replace(
            form="covariance_factor", spread=np.zeros((1, given.dimension, 1)), variance=given.spread
        )
    return linear_if_low_rank(given)


class KlRequest(PairedRoute):
    path, summary = "gaussian/kl", "Kullback-Leibler divergence"
    example = {"p": EXAMPLE, "q": {"mean": [0.0, 0.0], "variance": [4.0, 4.0]}}
    batch_axes = 2

    p: Gaussian
    """The distribution that the expectation is under. If it is singular, the divergence is +∞."""
    q: Gaussian
    """The reference."""

    result = Fields(
        "KlResult",
        kl=Result(
            "KL(p‖q) in nats: never negative, and with its leading digits when p ≈ q.", unbounded=True, always=True
        ),
    )

    def prepare(self) -> Job:
        all_pairs = self.is_all_pairs()
        shapes = Shapes(self, ["p"], all_pairs)
        p, q, dimension = self.p.given(), self.q.given(), shapes["D"]
        diagonal = p.form == q.form == "variance"
        job = divergences.kl_of_all_pairs if all_pairs else divergences.kl
        if not diagonal and (low_p := _as_low_rank(p)).is_linear and (low_q := _as_low_rank(q)).is_linear:
            pairs = 1 if p.shared and q.shared and not all_pairs else shapes.items
            work = 3 * pairs * (covariance_work(low_p) + covariance_work(low_q)) + shapes.items * 4 * low_q.matrix_size
            scratch = 3 * (reading_scratch(low_p) + reading_scratch(low_q)) + reading_scratch(low_q, all_pairs)
            estimate = Estimate(dimension, shapes.numbers, shapes.items, work, scratch)
            return Job(sized_for(estimate, low_p, low_q), job, (low_p, low_q), shapes)
        # All pairs go by one matrix product, but those that are nearly equal are factorised after all.
        matrices = 1 if p.shared and q.shared else shapes.items // (8 if all_pairs else 1)
        work = reading_work(p) + reading_work(q) + shapes.items * dimension * 8 * PASS
        work += 0 if diagonal else shapes.items * dimension**2 + matrices * matrix_work(dimension)
        scratch = reading_scratch(q, all_pairs) + (0 if diagonal else matrix_scratch(dimension))
        estimate = Estimate(dimension, shapes.numbers, shapes.items, work, scratch)
        return Job(estimate, job, (p, q), shapes)
