"""What a request's headers and query ask for."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, cast, get_args
from urllib.parse import parse_qsl

import mimeparse

from gaussnode.engines.choice import Preference
from gaussnode.errors import refusal
from gaussnode.settings import Limits
from gaussnode.wire import json_codec, packing
from gaussnode.wire.documents import STREAM_MEDIA_TYPE, Body, Chunk, Document

JSON, NDJSON, CSV = "application/json", STREAM_MEDIA_TYPE, "text/csv"
PACKED = (packing.MEDIA_TYPE, "application/msgpack")


class Reading(NamedTuple):
    decode: Callable[[Body, Limits], Any]
    growth: int
    """The most bytes of arrays that a byte of the body can become."""


class Writing(NamedTuple):
    media_type: bytes
    encode: Callable[[Document], Iterable[Chunk]]
    bytes_per_number: int
    """What a number of the result takes at most, as a double and encoded."""
    streams: bool = False


def _unpack(body: Body, limits: Limits) -> Any:
    return packing.decode(body, limits.max_structure_bytes, limits.max_nesting, limits.max_input_numbers)


def _as_bytes(body: Body, limits: Limits) -> bytes:
    return bytes(body)


def progress_line(iteration: int, cost: float) -> bytes:
    return b"".join([*json_codec.encode({"iteration": iteration, "cost": cost}), b"\n"])


def _result_line(document: Document) -> Iterator[Chunk]:
    yield from json_codec.encode({"result": document})
    yield b"\n"


_READINGS = {JSON: Reading(json_codec.decode, 4), **dict.fromkeys(PACKED, Reading(_unpack, 2))}
_FILE_READINGS = dict.fromkeys((CSV, "text/tab-separated-values"), Reading(_as_bytes, 1))
_WRITINGS = {
    JSON: Writing(JSON.encode(), json_codec.encode, 33),
    **{name: Writing(name.encode(), packing.encode, 16) for name in PACKED},
    NDJSON: Writing(NDJSON.encode(), _result_line, 33, streams=True),
}


@lru_cache(maxsize=64)
def reading_for(content_type: bytes, content_encoding: bytes, takes_file: bool = False) -> Reading:
    if content_encoding.strip().lower() not in (b"", b"identity"):
        raise refusal("unsupported_media_type", "Compressed bodies are not read. Send packed arrays to save bytes.")
    readings = _FILE_READINGS if takes_file else _READINGS
    media_type = content_type.decode("latin-1").partition(";")[0].strip().lower() or next(iter(readings))
    if media_type not in readings:
        raise refusal("unsupported_media_type", f"Set Content-Type to {' or '.join(list(readings)[:2])}.")
    return readings[media_type]


@lru_cache(maxsize=64)
def writing_for(accept: bytes, can_stream: bool) -> Writing:
    """The offer with the highest quality; among equals, one that is named, and then the first named."""
    offers = [name for name, writing in _WRITINGS.items() if can_stream or not writing.streams]
    header = accept.decode("latin-1").lower() or "*/*"
    ranges = ",".join(each for each in header.split(",") if each.partition(";")[0].count("/") == 1)
    # mimeparse settles a tie for the last offer.
    offers.sort(key=lambda offer: (header + offer).index(offer))
    if not (best := ranges and mimeparse.best_match(offers[::-1], ranges)):
        raise refusal("not_acceptable", f"This route answers in {', '.join(offers)}. Accept one of them.")
    return _WRITINGS[best]


@lru_cache(maxsize=16)
def preference_in(query: bytes) -> Preference:
    match parse_qsl(query.decode("latin-1"), keep_blank_values=True):
        case []:
            return "auto"
        case [("engine", value)] if value in get_args(Preference):
            return cast("Preference", value)
    reason = "The only query parameter is `engine`, which is auto, cpu or gpu. Everything else goes in the body."
    raise refusal("invalid_request", reason)
