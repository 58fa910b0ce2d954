"""Fitting stochastic volatility."""

from typing import Annotated, Literal

from pydantic import Field

from gaussnode.errors import refusal
from gaussnode.maths.engine import Results
from gaussnode.maths.models import volatility
from gaussnode.maths.rows import selected
from gaussnode.operations.iterative import FitProgress, FitRequest, HeavyTails, Progress
from gaussnode.operations.operation import PASS, Estimate, Job, Operation
from gaussnode.operations.schema import OUTPUTS, WHOLE, NumberOut, Out, Schema
from gaussnode.operations.shapes import Shapes
from gaussnode.wire.fields import Numbers, Result, Tensor

# The arrays of one number a step that the two rival fits keep, with their history.
STEP_ARRAYS = 48
# What Python spends on making each series ready, as operations.
SERIES_WORK = 8_000_000
PerStep = Annotated[Out, Result("T")]
Output = Literal[
    "log_precision",
    "std",
    "mean",
    "persistence",
    "innovation_std",
    "forecast_std",
    "tail_dof",
    "outlier",
    "ignored",
    Progress,
]


class VolatilityRequest(FitRequest):
    y: Annotated[Tensor, Numbers("T", missing=True)]
    """(T): returns or residuals, evenly spaced in time. A null is a gap; pad shorter series of a batch with them."""
    heavy_tails: HeavyTails = "auto"
    horizon: Annotated[int, Field(ge=0), WHOLE] = 0
    """The steps ahead to forecast."""
    stuck_run_length: Annotated[int, Field(ge=2), WHOLE] | None = None
    """A run of so many equal values is a gap. By default 5, or 20 in rounded data."""
    outputs: Annotated[list[Output] | None, OUTPUTS] = None


class PathOut(Schema):
    """The marginals of the chain u. It is a smoother: each step has seen the whole series."""

    mean: PerStep
    """(T)."""
    variance: PerStep
    """(T)."""


class VolatilityResult(FitProgress):
    """yₜ ~ N(mean, exp(−uₜ)), with u an AR(1) chain. In a batch, a finished trace repeats its last cost."""

    log_precision: PathOut | None = None
    """The chain u."""
    std: PerStep = None
    """(T): the sd of y given the fit, tails included."""
    mean: NumberOut = None
    """The mean of y."""
    persistence: NumberOut = None
    """The chain's AR(1) coefficient, between 0 and 1."""
    innovation_std: NumberOut = None
    """The sd of the chain's innovations."""
    forecast_std: Annotated[Out, Result("H")] = None
    """(horizon): the sd of y at each step ahead."""
    tail_dof: Annotated[Out, Result(item="MaybeNumber")] = None
    """The degrees of freedom of the noise; null if it is Gaussian."""
    outlier: Annotated[Out, Result("T", item="Boolean")] = None
    """(T): with heavy tails, true where a value is likelier a glitch than noise. `std` leaves these out."""
    ignored: Annotated[Out, Result("T", item="Boolean")] = None
    """(T): true where a value was taken as a gap."""


def prepare_fit(request: VolatilityRequest) -> Job:
    shapes, y = Shapes(request), request.y
    if not shapes.rows.length:
        raise refusal("degenerate_data", "There is no series to fit. Send at least one.", "/y")
    steps = shapes.items * shapes["T"]
    results = 5 * steps + shapes.items * (min(request.horizon, 2**64) + request.max_iterations)
    work = request.sweeps * steps * 200 * PASS + shapes.items * SERIES_WORK

    def finish(results: Results) -> Results:
        return shapes.finish(selected(results, request.outputs))

    arguments = (y.values, y.place, request.heavy_tails, request.horizon, request.stuck_run_length)
    estimate = Estimate(1, shapes.numbers, results, work, STEP_ARRAYS * steps)
    return Job(estimate, request.scheduled(volatility.fit), arguments, finish, watched=True, cpu_only=True)


OPERATIONS = (
    Operation(
        "volatility/fit",
        "The changing noise level of a series",
        VolatilityRequest,
        VolatilityResult,
        prepare_fit,
        {"y": [0.1, -0.2, 0.15, None, -0.1, 0.9, -1.4, 2.1, -0.8, 1.2, -0.3, 0.2], "horizon": 2},
        streams=True,
    ),
)
