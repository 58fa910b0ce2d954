"""Running a route: from a request's document to its job, and from that to the answer's. It knows no transport."""

from typing import Any, Literal, get_args

import numpy as np
from pydantic import Field, ValidationError, create_model
from pydantic.fields import FieldInfo

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.status import ItemRefusal
from gaussnode.batching.watch import Watch
from gaussnode.engines.protocol import Array, Device
from gaussnode.errors import MAX_OFFENDERS, Offender, Place
from gaussnode.operations.jobs.results import selected
from gaussnode.operations.route import BatchRoute, Job, Labels, Route
from gaussnode.operations.skipping import Skipping
from gaussnode.operations.validation import refusal_from
from gaussnode.settings import Limits
from gaussnode.wire.documents import Document
from gaussnode.wire.fields import is_finite
from gaussnode.wire.tables import Table, is_table


class Operation:
    def __init__(self, route: type[Route]) -> None:
        self.path, self.example, self.result, self.streams = route.path, route.example, route.result, route.streams
        names: Any = Literal[tuple(route.result.fields)]
        # Pydantic deep-copies a list for every request, and a tuple never.
        default = tuple(name for name, each in route.result.fields.items() if each.default)
        outputs = Field(default, min_length=1, description="The result fields wanted. Only these are computed.")
        # Pydantic would search every loaded module for the source of this class, which has none.
        config = {"use_attribute_docstrings": False, "defer_build": False}
        self.request = create_model(
            route.__name__, __base__=route, __cls_kwargs__=config, outputs=(list[names], outputs)
        )
        self.can_skip, self.cpu_only = issubclass(route, BatchRoute), route.cpu_only
        self.plans_slowly = route.plans_slowly
        self.table_fields = [name for name, field in route.model_fields.items() if _takes_table(field)]
        leaves = route.result.leaves()
        self.constants = {path: each.constant for path, each in leaves.items() if each.constant is not None}
        self.label_paths = [path for path, each in leaves.items() if each.item in ("Text", "Categories")]

    def plan(self, document: Any, limits: Limits) -> Job:
        skips = type(document) is dict and type(on_error := document.get("on_error")) is str and on_error == "skip"
        for field in self.table_fields if type(document) is dict else ():
            if is_table(document.get(field)):
                document[field] = self.request.rows_from(Table(document[field], field, limits), document)
        try:
            request = self.request.__pydantic_validator__.validate_python(document, context=skips)
        except ValidationError as error:
            raise refusal_from(error, self.request) from None
        labels = request.meet()
        estimate, work, arguments, shapes, _, own_labels = request.prepare()
        if skips:
            estimate = estimate._replace(scratch=estimate.scratch + estimate.inputs + estimate.results)
        estimate.enforce(limits)
        return Job(estimate, work, arguments, shapes, request, own_labels or labels)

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
        if self.constants or job.labels:
            for path, text in selected(self._texts(job.labels), request.outputs).items():
                _place(document, path, text)
        for path, value in results.items():
            _place(document, path, request.shaped(path, value, job.shapes))
        return document | skipping.document() if skipping else document

    def _texts(self, labels: Labels) -> dict[str, Any]:
        """The results that are no job's."""
        named = {path: labels.get(path.rpartition("/")[2]) for path in self.label_paths}
        named |= {path: text for path, text in labels.items() if "/" in path}
        return self.constants | {path: text for path, text in named.items() if text}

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


def _takes_table(field: FieldInfo) -> bool:
    optional = [each for choice in get_args(field.annotation) for each in getattr(choice, "__metadata__", ())]
    return any(getattr(each, "table", False) for each in [*field.metadata, *optional])


def _place(document: Document, path: str, value: Any) -> None:
    *parents, name = path.split("/")
    for parent in parents:
        document = document.setdefault(parent, {})
    document[name] = value
