"""What the fits of all models have in common."""

import math
from collections.abc import Callable
from time import monotonic
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, WithJsonSchema

from gaussnode.maths.engine import Engine, Results
from gaussnode.maths.models.loop import Schedule
from gaussnode.maths.watch import Watch
from gaussnode.operations.schema import WHOLE, Input, LogOut, Out, Schema
from gaussnode.wire.fields import Result, invalid

MODEL_VERSION = 1
# The work of a fit is estimated as so many sweeps. Its deadline bounds the rest.
TYPICAL_SWEEPS = 20
# The array operations of a mixture's sweep. A regression's, with its two rival fits, has about three times as many.
SWEEP_LAUNCHES = 330
Progress = Literal["cost", "cost_trace", "iterations", "converged"]


def _heavy_tails(value: Any) -> bool | str:
    if type(value) is bool or (type(value) is str and value == "auto"):
        return value
    raise invalid(("invalid_request", 'Send true, false or "auto".', ()))


HeavyTails = Annotated[
    bool | str,
    PlainValidator(_heavy_tails),
    WithJsonSchema({"anyOf": [{"type": "boolean"}, {"type": "string", "enum": ["auto"]}]}),
    Field(description='Student t noise, which outliers do not bend. "auto" keeps it if it lowers the cost.'),
]
Version = Annotated[int, Field(ge=1, le=MODEL_VERSION, description="The format of the model."), WHOLE]
VersionOut = Annotated[Out, Result(batch="none", item="Integer"), Field(description="The format of the model: 1.")]


class FitRequest(Input):
    max_iterations: Annotated[int, Field(ge=1, le=100_000), WHOLE] = 1000
    """The most sweeps."""
    tolerance: Annotated[float, Field(ge=0)] = 1e-6
    """The fall of the cost, per observation and sweep, at which the fit has converged. 0 runs every sweep."""
    max_seconds: Annotated[float, Field(gt=0)] | None = None
    """After this, or the service's own limit, the fit returns its state with `converged: false`."""

    def scheduled(self, fit: Callable[..., Results]) -> Callable[..., Results]:
        """`fit`, with this request's schedule and deadline."""

        def formula(engine: Engine, *arguments: Any) -> Results:
            watch: Watch = arguments[-1]
            deadline, has_time = monotonic() + (self.max_seconds or math.inf), watch.has_time
            watch = watch._replace(has_time=lambda: has_time() and monotonic() < deadline)
            return fit(engine, *arguments[:-1], Schedule(self.max_iterations, self.tolerance), watch)

        return formula

    @property
    def sweeps(self) -> int:
        return min(self.max_iterations + 1, TYPICAL_SWEEPS)


class FitProgress(Schema):
    cost: LogOut = None
    """Minus the evidence lower bound, in nats, with every constant kept."""
    cost_trace: Annotated[Out, Result("I", unbounded=True)] = None
    """The cost after each sweep. It never rises."""
    iterations: Annotated[Out, Result(item="Integer")] = None
    """The sweeps that were run."""
    converged: Annotated[Out, Result(item="Boolean")] = None
    """False if the fit ran out of sweeps or time first."""
