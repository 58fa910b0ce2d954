"""Stochastic volatility: fitting a series, and scoring what came next."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from gaussnode.models.volatility.model import State
from gaussnode.operations.answers import Fields, Result
from gaussnode.operations.estimate import PASS, Estimate
from gaussnode.operations.iterative import MODEL_VERSION, PROGRESS, FitRequest, HeavyTails, model_header
from gaussnode.operations.jobs import volatility
from gaussnode.operations.route import BatchRoute, Job, Labels
from gaussnode.operations.schema import WHOLE, Input, NotNegative, Number, Positive
from gaussnode.operations.shapes import Shapes
from gaussnode.wire.fields import Numbers, Tensor

# The arrays of one number a step that a fit holds at once, and the numbers that it holds for each series.
STEP_ARRAYS, SERIES_NUMBERS = 24, 400
# What Python spends on making each series ready, and on solving for the widths of its intervals, as operations.
SERIES_WORK = 8_000_000
# One step of the filter, as operations.
STEP_WORK = 100 * PASS

Fraction = Annotated[Tensor, Numbers(sign="fraction")]


class VolatilityState(Input):
    """The filter after the last step."""

    mean: Number
    """Of the belief about u, allowing that the last value may be a glitch. The next value updates this belief."""
    variance: NotNegative
    """Of that belief."""
    mean_if_real: Number
    """Of the belief about u if the last value is real. Forecasts come from this belief."""
    variance_if_real: NotNegative
    """Of that belief."""
    glitch_probability: Fraction
    """The chance that the last value is a glitch."""
    level: Number
    """What the log-precision u reverts to."""
    last_value: Number
    """The last value that was not null."""
    run_length: Positive
    """How many equal values end with it."""


class VolatilityModel(Input):
    """As `fit` or `score` returned it."""

    kind: Literal["volatility"] = "volatility"
    """Which model this is."""
    version: Annotated[int, Field(ge=2, le=MODEL_VERSION), WHOLE] = 2
    """The format of the model."""
    y_name: str | None = None
    """The name of y's column in a file, for `gaussnode apply`."""
    mean: Number
    """The mean of y."""
    scale: Positive
    """The typical size of a move, which sets that of a glitch."""
    persistence: Fraction
    """The chain's AR(1) coefficient, between 0 and 1."""
    innovation_std: Positive
    """The sd of the chain's innovations."""
    tail_dof: Annotated[Tensor, Numbers(missing=True)] | None = None
    """The degrees of freedom of the noise; null if it is Gaussian."""
    glitch_share: Fraction
    """The share of values that are glitches."""
    rounding_step: NotNegative
    """The step to which y is rounded, or 0."""
    stuck_run_length: Positive
    """From this length on, a run of equal values teaches nothing."""
    state: VolatilityState
    """What is known after the last step."""

    def given(self) -> volatility.Model:
        fields = {name: each.values[:, None] for name, each in vars(self).items() if isinstance(each, Tensor)}
        state = {name: each.values[:, None] for name, each in vars(self.state).items()}
        beliefs = State(*map(state.pop, State._fields))
        return volatility.Model(**{"tail_dof": np.full((1, 1), np.nan)} | fields | state, state=beliefs)


def _described(model: type[Input]) -> dict[str, Result]:
    """Its fields as results."""
    return {name: Result(field.description or "", always=True) for name, field in model.model_fields.items()}


_FIELDS = _described(VolatilityModel) | model_header("volatility")
_FIELDS["y_name"] = _FIELDS["y_name"]._replace(batch="none", item="Text", always=False)
_FIELDS["tail_dof"] = _FIELDS["tail_dof"]._replace(item="MaybeNumber")
_FIELDS["state"] = _FIELDS["state"]._replace(fields=Fields("VolatilityStateOut", **_described(VolatilityState)))
MODEL = Fields("VolatilityModelOut", "The parameters, and the state after the last step.", **_FIELDS)
MODEL_NUMBERS = len(volatility.Model._fields) + len(State._fields)

PATH = Fields(
    "PathOut",
    "The marginals of the chain u. It is a smoother: each step has seen the whole series.",
    mean=Result("(T).", "T", always=True),
    variance=Result("(T).", "T", always=True),
)


class VolatilityRequest(FitRequest, BatchRoute):
    path, summary = "volatility/fit", "The changing noise level of a series"
    example = {"y": [0.1, -0.2, 0.15, None, -0.1, 0.9, -1.4, 2.1, -0.8, 1.2, -0.3, 0.2], "horizon": 2}
    batch_axes, cpu_only = 1, True

    y: Annotated[Tensor, Numbers("T", missing=True)]
    """(T): returns or residuals, evenly spaced in time. A null is a gap; pad shorter series of a batch with them."""
    heavy_tails: HeavyTails = "auto"
    horizon: Annotated[int, Field(ge=0), WHOLE] = 0
    """The steps ahead to forecast."""
    stuck_run_length: Annotated[int, Field(ge=2), WHOLE] | None = None
    """A run of so many equal values is a gap. By default, a run too long to be chance."""

    result = Fields(
        "VolatilityResult",
        "yₜ ~ N(mean, exp(−uₜ)), with u an AR(1) chain. In a batch, a finished trace repeats its last cost.",
        model=Result("Valid input for `score`, unchanged.", fields=MODEL),
        log_precision=Result("The chain u.", fields=PATH),
        std=Result("(T): the sd of y given the fit, tails included.", "T"),
        mean=Result("The mean of y."),
        persistence=Result("The chain's AR(1) coefficient, between 0 and 1."),
        innovation_std=Result("The sd of the chain's innovations."),
        forecast_std=Result("(horizon): the sd of y at each step ahead.", "H"),
        tail_dof=Result("The degrees of freedom of the noise; null if it is Gaussian.", item="MaybeNumber"),
        outlier=Result(
            "(T): true where a value is likelier a glitch or a fill value than noise. `std` leaves these out.",
            "T",
            item="Boolean",
        ),
        ignored=Result("(T): true where a value was taken as a gap.", "T", item="Boolean"),
        **PROGRESS
        | {"cost": PROGRESS["cost"]._replace(description="−ln p(y | parameters) − ln p(parameters), in nats.")},
    )

    def prepare(self) -> Job:
        shapes, y = Shapes(self), self.y
        steps = shapes.items * shapes["T"]
        results = 5 * steps + shapes.items * (min(self.horizon, 2**64) + self.max_iterations + MODEL_NUMBERS)
        work = self.sweeps * steps * 2 * STEP_WORK + shapes.items * SERIES_WORK

        arguments = (y.values, y.place, self.heavy_tails, self.horizon, self.stuck_run_length)
        estimate = Estimate(1, shapes.numbers, results, work, STEP_ARRAYS * steps + SERIES_NUMBERS * shapes.items)
        return Job(estimate, self.scheduled(volatility.fit), arguments, shapes)


class VolatilityScoreRequest(BatchRoute):
    path, summary = "volatility/score", "Forecasts a step ahead, and the density of what came"
    example = {
        "model": {
            "kind": "volatility",
            "version": 2,
            "mean": 0.0,
            "scale": 0.5,
            "persistence": 0.95,
            "innovation_std": 0.25,
            "tail_dof": 9.0,
            "glitch_share": 0.001,
            "rounding_step": 0.0,
            "stuck_run_length": 5,
            "state": {
                "mean": 0.8,
                "variance": 0.3,
                "mean_if_real": 0.8,
                "variance_if_real": 0.3,
                "glitch_probability": 0.0,
                "level": 1.2,
                "last_value": 0.2,
                "run_length": 1,
            },
        },
        "y": [0.4, -2.5, 1.1],
    }
    cpu_only = True

    model: VolatilityModel
    """The fitted model, or the one that the last call returned."""
    y: Annotated[Tensor, Numbers("T", missing=True)]
    """(T): the values that came next. A null is a gap."""
    level: Annotated[float, Field(gt=0, lt=1)] = 0.95
    """The chance that a value lies between `lower` and `upper`."""

    result = Fields(
        "VolatilityScoreResult",
        "The forecast of each value, from earlier steps only.",
        std=Result("(T): its sd.", "T"),
        lower=Result("(T): the lower end of the central interval.", "T"),
        upper=Result("(T): the upper end.", "T"),
        log_density=Result("(T): that of the value that came; null at a gap.", "T", unbounded=True, item="MaybeNumber"),
        model=Result("The model, with its state moved on to the last of these steps.", fields=MODEL),
    )

    def meet(self) -> Labels:
        return {"y_name": self.model.y_name}

    def prepare(self) -> Job:
        shapes = Shapes(self)
        steps = shapes.items * shapes["T"]
        results, work = 4 * steps + MODEL_NUMBERS * shapes.items, 10 * STEP_WORK * steps + SERIES_WORK * shapes.items
        arguments = (self.model.given(), self.y.values, self.level, self.outputs)
        return Job(Estimate(1, shapes.numbers, results, work, 2 * results), volatility.score, arguments, shapes)
