"""Refusals as RFC 9457 problem documents."""

import json
from http import HTTPStatus

from gaussnode.errors import Code, Refusal
from gaussnode.operations.schema import Schema
from gaussnode.wire.documents import Document

MEDIA_TYPE = b"application/problem+json"
RETRY_AFTER_SECONDS = 1

# Every other code is 422.
_STATUSES: dict[Code, int] = {
    "malformed_body": 400,
    "unauthorized": 401,
    "not_found": 404,
    "method_not_allowed": 405,
    "not_acceptable": 406,
    "upload_timeout": 408,
    "too_large": 413,
    "unsupported_media_type": 415,
    "headers_too_large": 431,
    "internal_error": 500,
    "overloaded": 503,
}
HEADERS: dict[Code, list[tuple[bytes, bytes]]] = {
    "unauthorized": [(b"www-authenticate", b"Bearer")],
    "overloaded": [(b"retry-after", b"%d" % RETRY_AFTER_SECONDS)],
}


class ProblemOffender(Schema):
    """One thing that is wrong."""

    pointer: str
    """A JSON Pointer into the request, down to the batch item."""
    code: Code
    """What kind of fault it is."""
    detail: str
    """What is wrong, and how to mend it."""


class Problem(ProblemOffender):
    """An RFC 9457 problem. `pointer`, `code` and `detail` are those of the first offender."""

    type: str
    """Always about:blank: `code` tells problems apart."""
    title: str
    """The phrase of the HTTP status."""
    status: int
    """The HTTP status."""
    errors: list[ProblemOffender]
    """Up to 100 offenders."""


def status_of(refused: Refusal) -> int:
    return _STATUSES.get(refused.code, 422)


def document_of(refused: Refusal) -> Document:
    status = status_of(refused)
    errors = [each.document() for each in refused.offenders]
    return {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, **errors[0], "errors": errors}


def encode(document: Document) -> bytes:
    # A pointer holds the client's field names, which may not be valid Unicode. This writer escapes them.
    return json.dumps(document).encode()
