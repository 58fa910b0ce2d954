"""What both encodings decode to: dicts, lists and scalars, with arrays as arrays."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from mmap import mmap
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gaussnode.errors import Code, Refusal, refusal

STREAM_MEDIA_TYPE = "application/x-ndjson"
Array: TypeAlias = NDArray[Any]
Document: TypeAlias = dict[str, Any]
Body: TypeAlias = bytes | bytearray | mmap
Chunk: TypeAlias = bytes | memoryview


@dataclass(frozen=True)
class Unreadable:
    """A value that is well formed but cannot be used. Validation, which knows the field, reports it.

    `index` is the fault's place in an array of so many axes (`rank`).
    """

    code: Code
    reason: str
    index: tuple[int, ...] = ()
    rank: int = 0


@dataclass(frozen=True)
class Cells:
    """A long flat list that is not all numbers, such as a column of text. It stays bytes unless it is used."""

    decode: Callable[[], list[Any]]
    length: int
    most: int

    def read(self) -> list[Any]:
        if self.length > self.most:
            raise too_large("A list that is not all numbers has too many cells", self.most, "max_structure_bytes")
        return self.decode()


REPEATED = Unreadable("invalid_request", "This field is given more than once. Send it once.")


def owned(values: Array) -> Array:
    """A view of a body becomes float64 of its own: its bytes lie at any alignment, and the body can then be freed."""
    if values.flags.writeable or not values.flags.c_contiguous:
        return values
    with np.errstate(invalid="ignore"):
        return values.astype(np.float64)


def object_from(pairs: Iterable[tuple[str, Any]]) -> Document:
    document: Document = {}
    for name, value in pairs:
        document[name] = REPEATED if name in document else value
    return document


def too_large(what: str, limit: float, setting: str, remedy: str = "Split the request.") -> Refusal:
    shown = f"{limit:,}" if isinstance(limit, int) else f"{limit:.3g}"
    return refusal("too_large", f"{what}, and the limit (GAUSSNODE_{setting.upper()}) is {shown}. {remedy}")


def too_deep(limit: int) -> Refusal:
    return too_large("The body is nested too deeply", limit, "max_nesting", "No field has more than three axes.")


def even_pieces(chunks: Iterable[Chunk], size: int) -> Iterator[bytes]:
    """The same bytes, with small chunks joined and large ones cut."""
    pending: list[Chunk] = []
    room = size
    for whole in chunks:
        chunk = memoryview(whole)
        while len(chunk) >= room:
            yield b"".join([*pending, chunk[:room]])
            pending, chunk, room = [], chunk[room:], size
        pending.append(chunk)
        room -= len(chunk)
    if room < size:
        yield b"".join(pending)
