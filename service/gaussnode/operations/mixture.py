"""Fitting a Gaussian mixture, and scoring points under one."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from gaussnode.engines.protocol import Array
from gaussnode.errors import refusal
from gaussnode.models.kmeans import SAMPLE_ROWS, overseeded
from gaussnode.models.mixture.background import Background
from gaussnode.models.mixture.score import Posterior
from gaussnode.models.mixture.start import DONORS
from gaussnode.operations.answers import Fields, Result
from gaussnode.operations.densities import PartialVector, missing_work, scoring_launches
from gaussnode.operations.estimate import PASS, Estimate, matrix_scratch, matrix_work, reading_scratch, reading_work
from gaussnode.operations.gaussians import Gaussian
from gaussnode.operations.iterative import PROGRESS, SWEEP_LAUNCHES, FitRequest, Version, model_header
from gaussnode.operations.jobs import mixture
from gaussnode.operations.jobs.inputs import GivenWishart
from gaussnode.operations.names import NAMES, Named
from gaussnode.operations.route import BatchRoute, Job
from gaussnode.operations.schema import WHOLE, Input, Seed
from gaussnode.operations.shapes import Shapes, shaped_like
from gaussnode.wire.fields import Numbers, Tensor, invalid

# What Python spends on each component and sweep, as operations.
COMPONENT_WORK = 200_000
PerComponent = Annotated[Tensor, Numbers(sign="positive")]


class MixturePrior(Input):
    """A Normal-Wishart for each component, in the data's units. With it, nothing is learned or set aside."""

    mean: Annotated[Tensor, Numbers("D", batch_axes=0)]
    """(D): m₀, where the means are expected."""
    mean_weight: Annotated[Tensor, Numbers(batch_axes=0, sign="positive")]
    """β₀: a mean has this times its component's precision."""
    dof: Annotated[Tensor, Numbers(batch_axes=0)]
    """ν₀ of the Wishart, above D − 1."""
    inverse_scale: Annotated[Tensor, Numbers("DD", batch_axes=0)]
    """(D, D): V₀. The expected precision is ν₀V₀⁻¹."""
    concentration: Annotated[float, Field(ge=1e-100, le=1e12)] = 1e-3
    """α₀ of the symmetric Dirichlet on the weights."""


COMPONENTS = Fields(
    "ComponentsOut",
    "A batch of K Gaussians, valid wherever a Gaussian is.",
    names=NAMES,
    mean=Result("(K, D).", "KD", always=True),
    covariance=Result("(K, D, D): the inverse of each expected precision.", "KDD", always=True),
)
MIXTURE_POSTERIOR = Fields(
    "MixturePosteriorOut",
    "With `gaussians`, the whole posterior: each Wishart's inverse scale is `dof` times the covariance.",
    concentration=Result("(K): the Dirichlet's. It is about the rows in each component.", "K", always=True),
    mean_weight=Result("(K): β.", "K", always=True),
    dof=Result("(K): ν.", "K", always=True),
)
BACKGROUND = Fields(
    "MixtureBackgroundOut",
    "A multivariate Cauchy, for the rows of no cluster.",
    weight=Result("Its share of the density. The components share the rest.", always=True),
    centre=Result("(D).", "D", always=True),
    scale=Result("(D).", "D", always=True),
)
MIXTURE_MODEL = Fields(
    "MixtureModelOut",
    "Heaviest component first.",
    **model_header("mixture"),
    names=NAMES,
    weights=Result("(K): they add up to 1.", "K", always=True),
    gaussians=Result("The components.", fields=COMPONENTS, always=True),
    posterior=Result("How sure the fit is of them.", fields=MIXTURE_POSTERIOR, always=True),
    point_variance=Result(
        "(D): what each row was taken to be uncertain by, as from rounding. The covariances include it.",
        "D",
        always=True,
    ),
    background=Result("Absent if a `prior` was sent.", fields=BACKGROUND),
)


class MixtureFitRequest(FitRequest):
    path, summary = "mixture/fit", "A Gaussian mixture that finds its own number of components"
    example = {
        "x": [[0.1, 1.0], [0.3, 1.4], [-0.2, 0.9], [0.0, 0.7], [9.2, 5.1], [8.8, 4.7], [9.1, 5.5], [9.4, 4.9]],
        "components": 3,
    }

    x: Annotated[Tensor, Numbers("ND", batch_axes=0, missing=True, table=True)]
    """(N, D): the rows. A null is a missing cell."""
    components: Annotated[int, Field(ge=1, lt=2**31), WHOLE]
    """The most components. Those that the data does not need are dropped."""
    weights: Annotated[Tensor, Numbers("N", batch_axes=0, sign="not_negative")] | None = None
    """(N): frequencies."""
    prior: MixturePrior | None = None
    """By default it is learned, and follows the data's units."""
    merge: bool = True
    """False keeps every component that has rows."""
    restarts: Annotated[int, Field(ge=0, lt=2**31), WHOLE] = 1
    """The starts to try, side by side; 0 and 1 both mean one. The lowest cost wins."""
    seed: Seed = 0
    """One seed gives one answer."""

    result = Fields(
        "MixtureFitResult",
        model=Result("Valid input for `score`, unchanged.", fields=MIXTURE_MODEL),
        outlier=Result("(N): the rows given to the background, and those with a fill value.", "N", item="Boolean"),
        **PROGRESS,
    )

    def prepare(self) -> Job:
        shapes, prior, starts = Shapes(self), self.prior, max(self.restarts, 1)
        rows, dimension = shapes["N"], shapes["D"]
        size, sample = min(overseeded(self.components), rows, SAMPLE_ROWS), min(rows, SAMPLE_ROWS)
        sweep = rows * size * (2 * dimension**2 + 10 * PASS) + size * (8 * matrix_work(dimension) + COMPONENT_WORK)
        sweep += missing_work(self.x, rows * size, grouped=True)
        clustering = 20 * size * sample * (dimension + PASS)
        work = starts * (self.sweeps * (sweep + 50 * COMPONENT_WORK) + clustering)
        per_component = 2 * (starts + 3) * matrix_scratch(dimension) + 3 * SAMPLE_ROWS
        scratch = rows * ((2 + 2 * self.x.has_missing) * dimension + 8 + starts) + size * per_component
        scratch += sample * (6 * dimension + 4 * DONORS * self.x.has_missing)
        results = size * (dimension + 2) ** 2 + self.max_iterations + rows
        given = prior and mixture.GivenPrior(
            prior.concentration,
            prior.mean.values,
            prior.mean_weight.values,
            GivenWishart(prior.dof.values, prior.inverse_scale.values, prior.inverse_scale.place, prior.dof.place),
        )
        weights = None if self.weights is None else self.weights.values[0]
        if weights is not None and not weights.sum() < 1e100:
            reason = "The weights are frequencies, and add up to over 1e100. Rescale them."
            raise refusal("out_of_range", reason, "/weights")

        arguments = (self.x.values[0], weights, self.components, given, self.merge, starts, self.seed)
        estimate = Estimate(dimension, shapes.numbers, results, work, scratch, starts * self.sweeps * SWEEP_LAUNCHES)
        return Job(estimate, self.scheduled(mixture.fit), arguments, shapes)


class MixturePosterior(Input):
    """As `fit` returned it."""

    concentration: PerComponent | None = None
    """(K). Scoring goes by `weights`."""
    mean_weight: PerComponent
    """(K): β."""
    dof: PerComponent
    """(K): ν, above D − 1."""


class MixtureBackground(Input):
    """A multivariate Cauchy, as `fit` returned it."""

    weight: Annotated[Tensor, Numbers(batch_axes=0, sign="fraction")]
    """Its share of the density. The components share the rest."""
    centre: Annotated[Tensor, Numbers("D", batch_axes=0)]
    """(D)."""
    scale: Annotated[Tensor, Numbers("D", batch_axes=0, sign="positive")]
    """(D)."""


class MixtureModel(Named):
    """A fit's model, or just `weights` and `gaussians`."""

    kind: Literal["mixture"] = "mixture"
    """Which model this is."""
    version: Version = 1
    weights: Annotated[Tensor, Numbers(sign="not_negative")]
    """(K): they are scaled to add up to 1."""
    gaussians: Gaussian
    """A batch of K, in any form."""
    posterior: MixturePosterior | None = None
    """With it the components are Student t, which allows for the fit's own uncertainty."""
    point_variance: Annotated[Tensor, Numbers("D", batch_axes=0, sign="not_negative")] | None = None
    """(D), as `fit` returned it. The covariances include it already."""
    background: MixtureBackground | None = None
    """For the rows of no cluster. Version 1 has none."""

    @model_validator(mode="after")
    def _has_one_list_of_names(self) -> Self:
        if self.names and self.gaussians.names not in (None, self.names):
            raise invalid(
                ("shape_mismatch", "These differ from the model's `names`. Make them the same.", ("gaussians", "names"))
            )
        return self


class ScoreRequest(BatchRoute):
    path, summary = "mixture/score", "Log-densities and components of points under a mixture"
    example = {
        "model": {"weights": [0.25, 0.75], "gaussians": {"mean": [[0.0], [2.0]], "variance": [[1.0], [4.0]]}},
        "x": [[1.0], [-3.0]],
        "outputs": ["log_density", "component"],
    }

    model: MixtureModel
    """The mixture."""
    x: PartialVector
    """(D): the points. A null is a missing coordinate, and is marginalised out."""

    result = Fields(
        "ScoreResult",
        log_density=Result("The predictive density, which integrates to 1.", unbounded=True),
        responsibilities=Result("(K): the chance of each component, if the point came from one.", "K", default=False),
        component=Result("The likeliest of them.", item="Integer", default=False),
        log_tail_probability=Result(
            "The log of the chance that a row of the point's cluster lies farther out.", unbounded=True, default=False
        ),
    )

    def prepare(self) -> Job:
        shapes, model, x = Shapes(self, ["x"], all_pairs=True), self.model, self.x
        count, dimension, given = shapes.columns.length, shapes["D"], model.gaussians.given()
        if not (count and model.weights.values.any()):
            raise refusal("not_positive", "No component has any weight. Give at least one some.", "/model/weights")
        posterior = model.posterior and Posterior(model.posterior.mean_weight.values, model.posterior.dof.values)
        if posterior and (posterior.dof <= dimension - 1).any():
            reason = f"A Wishart needs `dof` above D − 1 = {dimension - 1}."
            raise refusal("out_of_range", reason, "/model/posterior/dof")
        if (wide := model.background) and model.version == 1:
            reason = "A version 1 model has no `background`. Send `version`: 2, as the fit returned it."
            raise refusal("invalid_request", reason, "/model/version")
        background = wide and Background(wide.weight.values[0, ...], wide.centre.values[0], wide.scale.values[0])
        results = shapes.rows.length * sum(count if name == "responsibilities" else 1 for name in self.outputs)
        dense = given.form != "variance"
        work = reading_work(given) + shapes.items * (dimension * (dense * dimension + 4 * PASS) + 10 * PASS)
        work += shapes.items * 40 * PASS * ("log_tail_probability" in self.outputs)
        work += dense * missing_work(x, shapes.items, grouped=count <= 64)

        weights = np.broadcast_to(model.weights.values / model.weights.values.max(), count)
        scratch = reading_scratch(given, whole=True) + 4 * count * dimension + 3 * x.values.size * x.has_missing
        estimate = Estimate(dimension, shapes.numbers, results, work, scratch, scoring_launches(x, count))
        arguments = (x.values, x.place, weights, given, posterior, background, x.has_missing, self.outputs)
        return Job(estimate, mixture.score, arguments, shapes)

    def shaped(self, path: str, value: Array, shapes: Shapes) -> Array:
        return shaped_like(self.x, value)
