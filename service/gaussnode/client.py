"""A Python client: NumPy arrays in and out, packed on the wire. It imports nothing of the server."""

import json
import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, Self

import httpx
import numpy as np
from tqdm.auto import tqdm

from gaussnode.errors import Refusal
from gaussnode.loopback import is_loopback
from gaussnode.wire import packing
from gaussnode.wire.documents import STREAM_MEDIA_TYPE, Document, even_pieces
from gaussnode.wire.sendable import sendable_request

Progress = Callable[[int, float], None]
_CHUNK_BYTES = 2**20


class GaussnodeError(Exception):
    """The service refused a request. `code` says why, `pointer` where, and `errors` lists every offender."""

    def __init__(self, problem: Mapping[str, Any]) -> None:
        super().__init__(problem)
        self.status: int = problem["status"]
        self.code: str = problem["code"]
        self.detail: str = problem["detail"]
        self.pointer: str = problem.get("pointer", "")
        self.errors: list[dict[str, str]] = problem.get("errors", [])

    def __str__(self) -> str:
        return f"{self.code}{' at ' if self.pointer else ''}{self.pointer}: {self.detail}"


class Client:
    """`Client(url).post("gaussian/log-density", x=rows, gaussian={...})`. It is safe to share among threads.

    A 503 is tried again up to `retries` times, after the wait that the service asks for. `timeout` is in seconds.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        *,
        retries: int = 5,
        timeout: float = 120.0,
    ) -> None:
        headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        base = httpx.URL(url.rstrip("/") + "/v1/")
        # Given a transport, httpx ignores HTTP_PROXY. A proxy cannot reach this machine, and would see the key.
        direct = httpx.HTTPTransport() if is_loopback(base.host) or base.host in ("0.0.0.0", "::") else None
        self._http = httpx.Client(base_url=base, headers=headers, timeout=timeout, transport=direct)
        self._retries = retries

    def post(
        self,
        route: str,
        /,
        *,
        engine: Literal["auto", "cpu", "gpu"] = "auto",
        progress: bool | Progress = False,
        **fields: Any,
    ) -> Document:
        """Send `fields` (arrays, data frames, lists or dicts of them; NaN is null) and return the result.

        For a model's fit, `progress` shows a bar if true, or is called with each iteration and its cost.
        """
        path, attempt = route.removeprefix("/").removeprefix("v1/"), 0
        try:
            chunks = packing.encode(sendable_request(path, fields))
        except Refusal as refused:
            offender = refused.offenders[0].document()
            raise GaussnodeError({"status": 422, **offender, "errors": [offender]}) from None
        headers = {
            "Content-Type": packing.MEDIA_TYPE,
            "Content-Length": str(sum(map(len, chunks))),
            # The first is for a fit, and any other route answers in the second.
            "Accept": f"{STREAM_MEDIA_TYPE}, {packing.MEDIA_TYPE}" if progress else packing.MEDIA_TYPE,
        }
        while True:
            body = even_pieces(chunks, _CHUNK_BYTES)
            with self._http.stream("POST", path, params={"engine": engine}, content=body, headers=headers) as response:
                if response.headers.get("content-type") == STREAM_MEDIA_TYPE:
                    return _follow(response, progress)
                if response.is_success and response.headers.get("content-type") == packing.MEDIA_TYPE:
                    result: Document = _with_arrays(packing.decode_result(_content(response)))
                    return result
                response.read()
            if response.status_code != httpx.codes.SERVICE_UNAVAILABLE or attempt == self._retries:
                return _result(response)
            attempt += 1
            wait = response.headers.get("retry-after", "")
            # Clients that were refused together should not all come back together.
            time.sleep((int(wait) if wait.isdigit() else 1) * random.uniform(1, 1.5**attempt))

    def info(self) -> Document:
        """The service's version, engines and limits."""
        return _result(self._http.get("info"))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _content(response: httpx.Response) -> memoryview:
    """The body in one buffer of NumPy's, whose huge pages make it several times as fast to fill."""
    if "content-length" not in response.headers or "content-encoding" in response.headers:
        return memoryview(response.read())
    content, size = np.empty(int(response.headers["content-length"]), np.uint8).data, 0
    for piece in response.iter_raw():
        content[size : size + len(piece)] = piece
        size += len(piece)
    return content


def _result(response: httpx.Response) -> Document:
    media_type = response.headers.get("content-type", "")
    if media_type == "application/problem+json":
        raise GaussnodeError(response.json())
    if not response.is_success:  # From a proxy, or from something that is not this service.
        raise GaussnodeError({"status": response.status_code, "code": "http_error", "detail": response.reason_phrase})
    document: Document = response.json()
    return document


def _with_arrays(value: Any) -> Any:
    """A result with its lists of numbers as NumPy arrays, and null as NaN."""
    if isinstance(value, dict):
        arrays = {name: each if name == "errors" else _with_arrays(each) for name, each in value.items()}
        return arrays | {"failed": np.array(value["failed"], np.int64)} if value.get("failed") == [] else arrays
    if isinstance(value, list) and not (value and isinstance(value[0], str)):
        array = np.array(value)
        return array.astype(np.float64) if array.dtype == object else array
    return np.nan if value is None else value


@contextmanager
def _bar() -> Iterator[Progress]:
    with tqdm(unit=" sweeps") as bar:

        def show(iteration: int, cost: float) -> None:
            bar.set_postfix_str(f"cost {cost:.9g}", refresh=False)
            bar.update(iteration - bar.n)

        yield show


def _follow(response: httpx.Response, progress: bool | Progress) -> Document:
    with nullcontext(progress) if callable(progress) else _bar() as report:
        for line in map(json.loads, response.iter_lines()):
            if "error" in line:
                raise GaussnodeError(line["error"])
            if "result" in line:
                result: Document = _with_arrays(line["result"])
                return result
            report(line["iteration"], line["cost"])
    raise httpx.RemoteProtocolError("The stream ended before its result.")
