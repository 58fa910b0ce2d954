"""What the fits of all models have in common."""

import math
from collections.abc import Callable
from time import monotonic
from typing import Annotated, Any

from pydantic import Field, PlainValidator, WithJsonSchema

from gaussnode.batching.blocks import Results, Runner
from gaussnode.engines.protocol import Array
from gaussnode.models.loop import Schedule
from gaussnode.operations.answers import Result
from gaussnode.operations.route import Route
from gaussnode.operations.schema import WHOLE
from gaussnode.operations.shapes import Shapes
from gaussnode.wire.fields import invalid

MODEL_VERSION = 2
# The work of a fit is estimated as so many sweeps. Its deadline bounds the rest.
TYPICAL_SWEEPS = 20
# About what a sweep's launches and transfers cost on a GPU, as so many array operations.
SWEEP_LAUNCHES = 330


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


def model_header(kind: str) -> dict[str, Result]:
    """The fields that every fitted model starts with."""
    return {
        "kind": Result("Which model this is.", always=True, constant=kind),
        "version": Result("The format of the model.", always=True, constant=MODEL_VERSION),
    }


class FitRequest(Route):
    streams, batch_axes = True, 0

    max_iterations: Annotated[int, Field(ge=1, le=100_000), WHOLE] = 1000
    """The most sweeps."""
    tolerance: Annotated[float, Field(ge=0)] = 1e-6
    """The fall of the cost, per observation and sweep, at which the fit has converged. 0 runs every sweep."""
    max_seconds: Annotated[float, Field(gt=0)] | None = None
    """After this, or the service's own limit, the fit returns its state with `converged: false`."""

    def scheduled(self, fit: Callable[..., Results]) -> Callable[..., Results]:
        """`fit`, with this request's schedule and deadline."""

        def formula(runner: Runner, *arguments: Any) -> Results:
            deadline, watch = monotonic() + (self.max_seconds or math.inf), runner.watch
            runner = runner._replace(watch=watch._replace(has_time=lambda: watch.has_time() and monotonic() < deadline))
            return fit(runner, *arguments, Schedule(self.max_iterations, self.tolerance))

        return formula

    def shaped(self, path: str, value: Array, shapes: Shapes) -> Array:
        return shapes.unbatched(value) if self.batch_axes else value

    @property
    def sweeps(self) -> int:
        return min(self.max_iterations + 1, TYPICAL_SWEEPS)


PROGRESS = {
    "cost": Result("What the fit lowers, in nats. The manual defines it for each model.", unbounded=True),
    "cost_trace": Result("The cost after each sweep. It never rises.", "I", unbounded=True),
    "iterations": Result("The sweeps that were run.", item="Integer"),
    "converged": Result("False if the fit ran out of sweeps or time first.", item="Boolean"),
}
