"""Running a route: from a request's document to its job, and from that to the answer's. It knows no transport."""

from typing import Any, Literal

import numpy as np
from pydantic import Field, ValidationError, create_model

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.status import ItemRefusal
from gaussnode.batching.watch import Watch
from gaussnode.engines.protocol import Array, Device
from gaussnode.errors import MAX_OFFENDERS, Offender, Place
from gaussnode.operations.jobs.results import selected
from gaussnode.operations.route import BatchRoute, Job, Route
from gaussnode.operations.skipping import Skipping
from gaussnode.operations.validation import refusal_from
from gaussnode.settings import Limits
from gaussnode.wire.documents import Document
from gaussnode.wire.fields import is_finite


class Operation:
    def __init__(self, route: type[Route]) -> None:
        self.path, self.example, self.result, self.streams = route.path, route.example, route.result, route.streams
        names: Any = Literal[tuple(route.result.fields)]
        # Pydantic deep-copies a list for every request, and a tuple never.
        default = tuple(name for name, each in route.result.fields.items() if each.default)
        outputs = Field(default, min_length=1, description="The result fields wanted. Only these are computed.")
        self.request = create_model(route.__name__, __base__=route, outputs=(list[names], outputs))
        self.can_skip = issubclass(route, BatchRoute)
        self.model_header = (
            model.fields.constants() if (model := route.result.fields.get("model")) and model.fields else {}
        )

    def plan(self, document: Any, limits: Limits) -> Job:
        skips = type(document) is dict and type(on_error := document.get("on_error")) is str and on_error == "skip"
        try:
            request = self.request.__pydantic_validator__.validate_python(document, context=skips)
        except ValidationError as error:
            raise refusal_from(error, self.request) from None
        estimate, work, arguments, shapes, _ = request.prepare()
        if skips:
            estimate = estimate._replace(scratch=estimate.scratch + estimate.inputs + estimate.results)
        estimate.enforce(limits)
        return Job(estimate, work, arguments, shapes, request)

    def run(self, job: Job, device: Device, watch: Watch) -> Document:
        runner, request, document = Runner(device, watch), job.request, Document()
        skipping = Skipping(request, job.shapes.rows) if self.can_skip and request.on_error == "skip" else None

        def compute() -> Results:
            prepared = request.prepare() if skipping and not skipping.kept.all() else job
            results = selected(runner.compute(prepared.work, prepared.arguments), request.outputs)
            for path, value in results.items():
                if value.dtype.kind == "f" and not is_finite(value):
                    self._refuse_overflow(path, value)
            return results

        results = skipping.results(compute) if skipping else compute()
        for path, value in results.items():
            *parents, name = path.split("/")
            branch = document
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[name] = request.shaped(path, value, job.shapes)
        if "model" in document:
            document["model"] = self.model_header | document["model"]
        return document | skipping.document() if skipping else document

    def _refuse_overflow(self, path: str, value: Array) -> None:
        described = self.result.at(path)
        wrong = np.isinf(value) & (not described.unbounded) | np.isnan(value) & (described.item != "MaybeNumber")
        wrong = wrong if self.can_skip and wrong.ndim else wrong[None]
        items = np.flatnonzero(wrong.any(axis=tuple(range(1, wrong.ndim))))

        def offender(item: int) -> Offender:
            index = "".join(f"[{step}]" for step in np.unravel_index(wrong[item].argmax(), wrong.shape[1:]))
            reason = f"The result {path}{index} is beyond the range of a double. Rescale the inputs."
            return Offender("out_of_range", reason, Place(""), item if len(wrong) > 1 else None)

        if len(items):
            raise ItemRefusal(list(map(offender, items[:MAX_OFFENDERS].tolist())), items if len(wrong) > 1 else None)
