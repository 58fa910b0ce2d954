"""Why a request is refused, with no word of HTTP."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

MAX_OFFENDERS = 100

Code = Literal[
    "malformed_body",
    "unauthorized",
    "not_found",
    "method_not_allowed",
    "not_acceptable",
    "upload_timeout",
    "unsupported_media_type",
    "too_large",
    "headers_too_large",
    "invalid_request",
    "shape_mismatch",
    "not_finite",
    "not_positive",
    "not_symmetric",
    "not_triangular",
    "not_positive_definite",
    "ill_conditioned",
    "out_of_range",
    "degenerate_data",
    "engine_unavailable",
    "internal_error",
    "overloaded",
]


@dataclass(slots=True, unsafe_hash=True)  # Not frozen: one is made for each array of each request.
class Place:
    """A field of the request. If it has a batch axis, pointers go down to the item."""

    pointer: str
    batched: bool = False


class Offender(NamedTuple):
    """One thing wrong at one place. `reason` says what, and how to mend it."""

    code: Code
    reason: str
    place: Place
    item: int | None = None

    @property
    def pointer(self) -> str:
        indexed = self.place.batched and self.item is not None
        return f"{self.place.pointer}/{self.item}" if indexed else self.place.pointer

    @property
    def detail(self) -> str:
        return self.reason if self.item is None else f"Batch item {self.item}: {self.reason}"

    def document(self) -> dict[str, str]:
        return {"pointer": self.pointer, "code": self.code, "detail": self.detail}


class Refusal(Exception):
    """The request cannot be answered as it stands."""

    def __init__(self, offenders: Sequence[Offender]) -> None:
        self.offenders = list(offenders[:MAX_OFFENDERS])
        super().__init__(self.offenders[0].detail)

    @property
    def code(self) -> Code:
        return self.offenders[0].code

    @property
    def pointer(self) -> str:
        return self.offenders[0].pointer


def refusal(code: Code, reason: str, pointer: str = "") -> Refusal:
    return Refusal([Offender(code, reason, Place(pointer))])


def quoted(text: str) -> str:
    """A user's text for a message: short, and with anything unprintable escaped."""
    return repr(text[:60]) + "…" * (len(text) > 60)


def json_pointer(path: Sequence[str | int]) -> str:
    pointer = "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)
    return pointer.encode(errors="replace").decode()  # A key may hold half of a surrogate pair.
