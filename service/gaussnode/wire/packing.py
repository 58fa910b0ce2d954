"""MessagePack bodies to documents, and back. The server and the client share it."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from gaussnode.errors import refusal
from gaussnode.wire.documents import Body, Cells, Chunk, Document, Unreadable, object_from, owned, too_deep, too_large

MEDIA_TYPE = "application/vnd.msgpack"
_DTYPES = {"float64": "<f8", "float32": "<f4"}
_PACKED_FIELDS = frozenset(("shape", "dtype", "data"))
_MAX_RANK = 8

# Raw values are views of the body, so nothing is built or copied before its size is known.
_fields = msgspec.msgpack.Decoder(dict[str, msgspec.Raw]).decode
_items = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_binary = msgspec.msgpack.Decoder(memoryview).decode
_flat = msgspec.msgpack.Decoder(list[str | float | bool | None]).decode
_plain = msgspec.msgpack.Decoder().decode
_pack = msgspec.msgpack.encode

_MAPS = frozenset((*range(0x80, 0x90), 0xDE, 0xDF))
_LISTS = frozenset((*range(0x90, 0xA0), 0xDC, 0xDD))
_BINARY = frozenset((0xC4, 0xC5, 0xC6))
_BYTES_OR_TEXT = _BINARY | {*range(0xA0, 0xC0), 0xD9, 0xDA, 0xDB}
# A list this long that starts with text, a boolean or null is taken for a column of a table.
_LONG_LIST, _NOT_NUMBERS = 1024, frozenset((*range(0xA0, 0xC1), 0xC2, 0xC3, 0xD9, 0xDA, 0xDB))
# The most that unpacked values cost in memory and time is set by their count, not their bytes.
_BYTES_CHARGED_PER_VALUE = 8


def decode(body: Body, max_structure_bytes: int, max_nesting: int, max_numbers: int) -> Any:
    try:
        return _Reader(max_structure_bytes, max_nesting, max_numbers).read(memoryview(body), 1)
    except RecursionError:
        raise too_deep(max_nesting) from None
    except (msgspec.DecodeError, UnicodeDecodeError, IndexError) as error:
        raise refusal("malformed_body", f"The body is not MessagePack with string keys: {error}.") from None


def decode_result(value: memoryview) -> Any:
    """What the service sent, with no limits. Each packed array is copied once, and all else is read as it is."""
    if value[0] not in _MAPS:
        return _plain(value)
    fields = _fields(value)
    if _is_packed(fields):
        return owned(_view(_binary(fields["data"]), _plain(fields["dtype"]), _plain(fields["shape"])))
    return {name: decode_result(memoryview(item)) for name, item in fields.items()}


def _is_packed(fields: dict[str, msgspec.Raw]) -> bool:
    """A table's columns or a graph's plates may have these names too, but none of those is bytes or text."""
    if "data" not in fields or not _PACKED_FIELDS.issuperset(fields):
        return False
    return any(memoryview(each)[0] in _BYTES_OR_TEXT for each in fields.values())


def _cells(value: memoryview) -> list[Any]:
    try:
        return _flat(value)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise refusal("invalid_request", f"A long list must hold only numbers, text and nulls: {error}.") from None


def _declared_length(value: memoryview) -> int:
    """The entries in a map or a list, by its header."""
    if value[0] < 0xA0:
        return value[0] & 0x0F
    return int.from_bytes(value[1 : 5 if value[0] & 1 else 3], "big")


class _Reader:
    def __init__(self, max_structure_bytes: int, max_nesting: int, max_numbers: int) -> None:
        self.max_structure_bytes, self.max_nesting, self.max_numbers = max_structure_bytes, max_nesting, max_numbers
        self.structure_bytes = self.numbers = 0

    def read(self, value: memoryview, depth: int) -> Any:
        is_map = value[0] in _MAPS
        if not is_map and value[0] not in _LISTS:
            if len(value) > _BYTES_CHARGED_PER_VALUE + 1:
                self.charge(len(value))
            return _plain(value)
        if depth > self.max_nesting:
            raise too_deep(self.max_nesting)
        length = _declared_length(value)
        if length > len(value):
            raise msgspec.DecodeError("it is cut short")
        if not is_map and length > _LONG_LIST and value[5 if value[0] & 1 else 3] in _NOT_NUMBERS:
            return Cells(partial(_cells, value), length, self.max_structure_bytes)
        self.charge(_BYTES_CHARGED_PER_VALUE * length)
        if not is_map:
            return [self.read(memoryview(item), depth + 1) for item in _items(value)]
        fields = _fields(value)
        if len(fields) < length:
            return self.with_repeats(value, length, depth)
        if _is_packed(fields):
            return self.unpack(fields, depth)
        return {name: self.read(memoryview(item), depth + 1) for name, item in fields.items()}

    def with_repeats(self, value: memoryview, length: int, depth: int) -> Document:
        """Read a map as the list of its keys and values, which is the only way to see a repeated key."""
        header = 1 if value[0] < 0xA0 else 5 if value[0] & 1 else 3
        entries = _items(b"\xdd" + (2 * length).to_bytes(4, "big") + value[header:])
        pairs = zip(entries[::2], entries[1::2], strict=True)
        return object_from((_plain(name), self.read(memoryview(item), depth + 1)) for name, item in pairs)

    def charge(self, size: int) -> None:
        self.structure_bytes += size
        if self.structure_bytes > self.max_structure_bytes:
            what = "The body holds too much outside packed arrays"
            remedy = "Pack arrays as {shape, dtype, data}, and send a table as columns, not records."
            raise too_large(what, self.max_structure_bytes, "max_structure_bytes", remedy)

    def unpack(self, fields: dict[str, msgspec.Raw], depth: int) -> NDArray[np.float64] | Unreadable:
        shape, dtype = (self.read(memoryview(fields.get(name, b"\xc0")), depth + 1) for name in ("shape", "dtype"))
        sizes = type(shape) is list and len(shape) <= _MAX_RANK and all(type(n) is int and n >= 0 for n in shape)
        if not (sizes and type(dtype) is str and dtype in _DTYPES and memoryview(fields["data"])[0] in _BINARY):
            reason = 'A packed array is {"shape": a list of sizes, "dtype": "float64" or "float32", "data": bin}.'
            return Unreadable("invalid_request", reason)
        if 0 in shape:
            # It takes no bytes, however long its other axes claim to be. So it costs what its lists would.
            self.charge(_BYTES_CHARGED_PER_VALUE * (math.prod(shape[: shape.index(0)]) + sum(shape)))
        self.numbers += math.prod(size or 1 for size in shape)
        if self.numbers > self.max_numbers:
            raise too_large("The packed shapes claim too many numbers", self.max_numbers, "max_input_numbers")
        data, needed = _binary(fields["data"]), math.prod(shape) * int(_DTYPES[dtype][-1])
        if len(data) != needed:
            reason = f"Shape {shape} of {dtype} takes {needed} bytes, but `data` has {len(data)}. Mend one of them."
            return Unreadable("shape_mismatch", reason)
        return _view(data, dtype, shape)


def _view(data: memoryview, dtype: str, shape: list[int]) -> NDArray[Any]:
    """Whoever uses it makes it `owned`. So a table's columns are copied once, and only if they are used."""
    return np.frombuffer(data.toreadonly(), _DTYPES[dtype]).reshape(shape)


def encode(document: Document) -> list[Chunk]:
    """Float arrays are packed. Their bytes are not copied: the chunks refer to them."""
    return list(_pieces(document))


def _pieces(value: Any) -> Iterator[Chunk]:
    if isinstance(value, dict):
        yield b"\xdf" + len(value).to_bytes(4, "big")
        for name, each in value.items():
            yield _pack(name)
            yield from _pieces(each)
    elif isinstance(value, list | tuple) and not set(map(type, value)) <= {str, type(None)}:
        yield b"\xdd" + len(value).to_bytes(4, "big")
        for each in value:
            yield from _pieces(each)
    elif not isinstance(value, np.ndarray | np.generic):
        yield _pack(value)
    elif value.ndim == 0 or value.dtype.kind != "f":
        yield _pack(value.tolist())
    else:
        dtype = "float32" if value.dtype == np.float32 else "float64"
        data = np.ascontiguousarray(value, _DTYPES[dtype]).reshape(-1).view(np.uint8).data
        # The header of the map with empty `data`, less that empty bin, and then a bin of the real length.
        yield _pack({"shape": value.shape, "dtype": dtype, "data": b""})[:-2] + b"\xc6" + len(data).to_bytes(4, "big")
        yield data
