"""Fitting stochastic volatility."""

from typing import Annotated

from pydantic import Field

from gaussnode.models.volatility import fit as volatility
from gaussnode.operations.answers import Fields, Result
from gaussnode.operations.estimate import PASS, Estimate
from gaussnode.operations.iterative import PROGRESS, FitRequest, HeavyTails
from gaussnode.operations.route import BatchRoute, Job
from gaussnode.operations.schema import WHOLE
from gaussnode.operations.shapes import Shapes
from gaussnode.wire.fields import Numbers, Tensor

# The arrays of one number a step that the two rival fits keep, with their history.
STEP_ARRAYS = 48
# What Python spends on making each series ready, as operations.
SERIES_WORK = 8_000_000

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
    """A run of so many equal values is a gap. By default 5, or 20 in rounded data."""

    result = Fields(
        "VolatilityResult",
        "yₜ ~ N(mean, exp(−uₜ)), with u an AR(1) chain. In a batch, a finished trace repeats its last cost.",
        log_precision=Result("The chain u.", fields=PATH),
        std=Result("(T): the sd of y given the fit, tails included.", "T"),
        mean=Result("The mean of y."),
        persistence=Result("The chain's AR(1) coefficient, between 0 and 1."),
        innovation_std=Result("The sd of the chain's innovations."),
        forecast_std=Result("(horizon): the sd of y at each step ahead.", "H"),
        tail_dof=Result("The degrees of freedom of the noise; null if it is Gaussian.", item="MaybeNumber"),
        outlier=Result(
            "(T): with heavy tails, true where a value is likelier a glitch than noise. `std` leaves these out.",
            "T",
            item="Boolean",
        ),
        ignored=Result("(T): true where a value was taken as a gap.", "T", item="Boolean"),
        **PROGRESS,
    )

    def prepare(self) -> Job:
        shapes, y = Shapes(self), self.y
        steps = shapes.items * shapes["T"]
        results = 5 * steps + shapes.items * (min(self.horizon, 2**64) + self.max_iterations)
        work = self.sweeps * steps * 200 * PASS + shapes.items * SERIES_WORK

        arguments = (y.values, y.place, self.heavy_tails, self.horizon, self.stuck_run_length)
        estimate = Estimate(1, shapes.numbers, results, work, STEP_ARRAYS * steps)
        return Job(estimate, self.scheduled(volatility.fit), arguments, shapes)
