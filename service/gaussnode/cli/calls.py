"""Calling a route, in this process or on a service."""

import math
import os
from collections.abc import Callable
from importlib import import_module

from gaussnode.cli.messages import Failure
from gaussnode.errors import Refusal
from gaussnode.settings import Limits
from gaussnode.wire.documents import Document

Progress = Callable[[int, float], None]
# Less estimated work than this is done before the kernels could be loaded, let alone compiled.
KERNELS_PAY = 1e10
# The other limits share a service among its users, and this machine is the user's own.
OWN_LIMITS = Limits.model_construct(
    max_structure_bytes=2**62,
    max_input_numbers=2**62,
    max_result_numbers=2**62,
    max_scratch_bytes=2**62,
    max_work=math.inf,
)


class Refused(Failure):
    """A route's refusal. `pointer` is the field at fault."""

    def __init__(self, code: str, pointer: str, detail: str) -> None:
        field = pointer.split("/")[1] if pointer else ""
        if code == "unauthorized":
            detail = "The service needs a valid key. Put it in the variable GAUSSNODE_API_KEY."
        elif field == "model":
            detail = f"The model is faulty at {pointer}. {detail}"
        elif field not in ("", "x", "y", "z"):
            detail = f"--{field.replace('_', '-')}: {detail}"
        super().__init__(detail)
        self.code, self.field = code, field


def call(url: str | None, route: str, fields: Document, progress: Progress | None = None) -> Document:
    return _in_process(route, fields, progress) if url is None else _on_service(url, route, fields, progress)


def _in_process(route: str, fields: Document, progress: Progress | None) -> Document:
    from joblib import cpu_count

    from gaussnode.batching.watch import Watch
    from gaussnode.engines.cpu import NumpyEngine
    from gaussnode.engines.plain import PlainEngine
    from gaussnode.operations.operation import Operation

    # The catalogue would load every route, which takes longer than a small fit.
    module = import_module(f"gaussnode.operations.{route.partition('/')[0]}")
    operation = Operation(next(each for each in vars(module).values() if getattr(each, "path", None) == route))
    try:
        job = operation.plan(dict(fields), OWN_LIMITS)
        engine = (NumpyEngine if job.estimate.work > KERNELS_PAY else PlainEngine)(cpu_count())
        return operation.run(job, engine, Watch(report=progress))
    except Refusal as refused:
        raise Refused(refused.code, refused.pointer, str(refused)) from None


def _on_service(url: str, route: str, fields: Document, progress: Progress | None) -> Document:
    import httpx

    from gaussnode.client import Client, GaussnodeError

    key = os.environ.get("GAUSSNODE_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise Failure("GAUSSNODE_API_KEY holds a character that no key has. Copy it again.")
    advice = "Check --url, which looks like http://127.0.0.1:8000."
    try:
        with Client(url, key) as client:
            return client.post(route, progress=progress or False, **fields)
    except GaussnodeError as error:
        if error.code in ("http_error", "not_found"):
            raise Failure(f"The service answered {error.status}. {advice}") from None
        raise Refused(error.code, error.pointer, error.detail) from None
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise Failure(f"No gaussnode service answered: {str(error).rstrip('.')}. {advice}") from None
