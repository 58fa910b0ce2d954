"""Seeded fuzzing of the array readers against a plain reference: the same value, or both refuse."""

import decimal
import json
import math
import mmap
import random as stdlib_random
from decimal import Decimal

import msgspec
import numpy as np
import pytest

from gaussnode.errors import Refusal
from gaussnode.settings import Limits
from gaussnode.wire import json_arrays, json_codec, json_short, packing
from gaussnode.wire.documents import REPEATED, Unreadable, owned
from gaussnode.wire.lists import array_from_lists
from tests.support.gaussians import refused

LIMITS = Limits()
SPELLINGS = [
    "0",
    "-0.0",
    "1E+2",
    "1e-400",
    "5e-324",
    "1.7976931348623157e308",
    "1e999",
    "null",
    "18446744073709551616",
    "-" + "9" * 30,
    "0." + "3" * 40,
]
SPLINTERS = [
    *'[],.-+e0n ul:{}"\\',
    "[]",
    ",,",
    "null",
    "true",
    '"1"',
    "NaN",
    "-Infinity",
    "[1]",
    "],[",
    "{}",
    "\x00",
    "é",
]


def reference(value):
    """The shape and the numbers of nested lists, by plain recursion. It raises if they are not an array."""
    if value is None or type(value) in (int, float):
        return (), [math.nan if value is None else float(value)]
    if type(value) is not list:
        raise ValueError(value)
    parts = [reference(item) for item in value]
    (inner,) = {shape for shape, _ in parts} or {()}
    return (len(value), *inner), [number for _, numbers in parts for number in numbers]


def expected_of(decode):
    try:
        shape, numbers = reference(decode()["x"])
    except (ValueError, KeyError, TypeError, msgspec.DecodeError):
        return None
    return np.array(numbers).reshape(shape)


def got_of(decode):
    try:
        document = decode()
    except Refusal:
        return None
    value = document.get("x", "absent") if type(document) is dict else "absent"
    value = value if isinstance(value, np.ndarray | Unreadable) else array_from_lists(value)
    return None if isinstance(value, Unreadable) else owned(value)


def agree(got, expected, body):
    # No field takes an array of empty rows, so it does not matter which step refuses one.
    if expected is not None and not expected.size and got is None:
        return
    assert (got is None) == (expected is None), body
    if got is not None:
        np.testing.assert_array_equal(got, expected, strict=True, err_msg=str(body))


def text_of(random, shape, space):
    if not shape:
        return (
            random.choice(SPELLINGS)
            if random.random() < 0.05
            else repr(random.gauss(0, 1) * 10 ** random.randint(-30, 30))
        )
    return (
        f"[{space}" + f"{space},{space}".join(text_of(random, shape[1:], space) for _ in range(shape[0])) + f"{space}]"
    )


def no_constant(name):
    raise ValueError(name)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("short_list_bytes", [0, 2**14])
def test_json(monkeypatch, seed, short_list_bytes):
    monkeypatch.setattr(json_arrays, "_SHORT_LIST_BYTES", short_list_bytes)
    monkeypatch.setattr(json_short, "SHORT_BYTES", 0 if seed else 2**14)
    random, accepted = stdlib_random.Random(seed + short_list_bytes), 0
    for _ in range(1500):
        shape = random.choice([(40,), (3,), (9, 4), (30, 1), (1, 30), (4, 3, 3), (2, 1, 2, 8)])
        text = text_of(random, shape, random.choice(["", "", " ", "\r\n\t"]))
        for _ in range(random.choice([0, 1, 1, 2])):
            marks = [at for at, each in enumerate(text) if each in "[],"]
            at = random.choice(marks) + random.randint(0, 1) if random.random() < 0.8 else random.randrange(len(text))
            if random.random() < 0.3:  # Move a bracket or comma, which keeps their counts.
                other = random.choice(marks)
                text = (text[:at] + text[other] + text[at:]).replace("\0", "")
                other += other >= at
                text = text[:other] + text[other + 1 :]
            else:
                text = text[:at] + random.choice(["", *SPLINTERS]) + text[at + random.choice([0, 0, 1, 20]) :]
        body = (
            random.choice(['{"x":%s}', '\ufeff{"a":{"b":[1]}, "x" : %s ,"outputs":["u"]}']).replace("%s", text).encode()
        )
        expected = expected_of(lambda body=body: json.loads(body, parse_constant=no_constant, parse_int=float))
        # A very large body arrives as a memory map.
        held = bytearray(body) if seed < 2 else mmap.mmap(-1, len(body))
        held[:] = body
        agree(got_of(lambda held=held: json_codec.decode(held, LIMITS)), expected, body)
        accepted += expected is not None
    assert 300 < accepted < 1200


def test_every_number_is_rounded_as_python_rounds_it(random):
    doubles = random.integers(2**64, size=40_000, dtype=np.uint64).view(np.float64)
    doubles = [
        *doubles[np.isfinite(doubles)].tolist(),
        *(random.normal(size=40_000) * 10.0 ** random.integers(-9, 22, 40_000)).tolist(),
    ]
    texts = [format(each, style) for style in ("", ".17g", ".18e", ".6g", ".25E") for each in doubles]
    # Exactly halfway between two doubles, and that cut to 17, 18 and 19 digits, which is just beside it.
    with decimal.localcontext(prec=800):
        ties = [(Decimal(each) + Decimal(math.nextafter(each, 0))) / 2 for each in doubles[::4]]
    texts += [format(each, style) for each in ties for style in (".16e", ".17e", ".18e", "")]
    texts += [f"{whole}e{power}" for whole in (0, 1, 2**53 + 1, 2**63, 10**19 - 1, 2**64) for power in range(-345, 330)]
    texts += ["-0", "0e99999999999999999999", "1e00000000000000000001", "0." + "0" * 30 + "1", "1e18446744073709551617"]
    got = json_codec.decode(('{"x":[' + ",".join(texts) + "]}").encode(), LIMITS)["x"]
    assert got.tobytes() == np.array([float(each) for each in texts]).tobytes()


@pytest.mark.parametrize(
    "text", ["01", "-", "+1", "1.", ".5", "1e", "1e+", "-.5", "1.2.3", "1 2", "0x1", "1:", "nul", "--1", "1é"]
)
def test_what_is_not_a_json_number(text):
    for ending in (",1]}", "]}", ""):
        with refused("malformed_body"):
            json_codec.decode(('{"x":[' + "1.5," * 9000 + text + ending).encode(), LIMITS)


def unpack(body):
    return packing.decode(body, LIMITS.max_structure_bytes, LIMITS.max_nesting, LIMITS.max_input_numbers)


def plain_unpack(body):
    document = msgspec.msgpack.decode(body, type=dict[str, object])
    if type(value := document["x"]) is not dict:
        return document
    shape, dtype, data = (value[name] for name in ("shape", "dtype", "data"))
    if (
        len(value) != 3
        or type(data) is not bytes
        or type(shape) is not list
        or any(type(n) is not int or n < 0 for n in shape)
    ):
        raise ValueError(value)
    return {"x": np.frombuffer(data, {"float64": "<f8", "float32": "<f4"}[dtype]).reshape(shape).tolist()}


def test_messagepack(random):
    accepted = 0
    for _ in range(4000):
        array = random.normal(size=random.integers(1, 4, random.integers(1, 4))).astype(random.choice(["f4", "f8"]))
        body = bytearray(b"".join(packing.encode({"x": array if random.random() < 0.6 else array.tolist()})))
        for _ in range(random.integers(3)):
            at = random.integers(len(body))
            body[at : at + random.integers(2)] = random.bytes(random.integers(2))
        expected = expected_of(lambda body=body: plain_unpack(body))
        got = got_of(lambda body=body: unpack(body))
        agree(got if got is None or got.size else None, expected, body)
        accepted += expected is not None
    assert 1000 < accepted < 3500


@pytest.mark.parametrize("rows", [3, 5000])
@pytest.mark.parametrize(
    ("row", "code"),
    [
        ("[1]", "shape_mismatch"),
        ("[1,2,3]", "shape_mismatch"),
        ("[1,[2]]", "shape_mismatch"),
        ("7", "shape_mismatch"),
        ("[]", "shape_mismatch"),
        ('[1,"2"]', "invalid_request"),
        ("[false,2]", "invalid_request"),
    ],
)
def test_a_fault_is_found_in_its_row(rows, row, code):
    value = json_codec.decode(('{"x":[' + "[1.5,2.5]," * rows + row + ",[1,2]]}").encode(), LIMITS)["x"]
    fault = value if isinstance(value, Unreadable) else array_from_lists(value)
    assert (fault.code, fault.index[0], fault.rank) == (code, rows, 2)


@pytest.mark.parametrize("constant", ["NaN", "Infinity", "-Infinity"])
@pytest.mark.parametrize(
    "template", ['{"x":[%s,LONG]}', '{"x":[LONG,%s]}', '{"y":%s,"x":[LONG]}', '{"x":[LONG],"y":[%s]}']
)
def test_a_bare_constant_is_named(constant, template):
    with refused("malformed_body", says=constant.lstrip("-")):
        json_codec.decode((template % constant).replace("LONG", ",".join(["1.25"] * 500)).encode(), LIMITS)


def test_repeated_fields_are_seen_in_both_encodings():
    assert (
        json_codec.decode(b'{"a":{"b":1,"b":2}}', LIMITS)
        == unpack(b"\x81\xa1a\x82\xa1b\x01\xa1b\x02")
        == {"a": {"b": REPEATED}}
    )


def test_structure_and_nesting_are_bounded():
    for body in (
        b"[" * 100_000,
        b'{"x":' + b"[" * 5000 + b"1" + b"]" * 5000 + b"}",
        b'{"x":[' + b"{}," * 2_000_000 + b"{}]}",
    ):
        with refused("too_large"):
            json_codec.decode(body, LIMITS)
    claim = msgspec.msgpack.encode({"x": {"shape": [0, 2**40], "dtype": "float64", "data": b""}})
    for body in (b"\x91" * 100_000 + b"\x01", b"\x81\xa1x\xdd\x01\x00\x00\x00" + b"\x90" * 2**24, claim):
        with refused("too_large"):
            unpack(body)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (5,), (7, 3), (2, 3, 20), (40, 2, 2)])
def test_writers_round_trip(monkeypatch, random, shape):
    monkeypatch.setattr(json_codec, "SLICE_NUMBERS", 16)
    array = np.asfortranarray(random.choice([1 / 3, -5e-324, 1e300, np.inf, -np.inf, np.nan], shape)).reshape(shape)
    document = {"a": {"x": array}, "n": np.arange(20), "yes": np.array(True)}
    written = json.loads(b"".join(json_codec.encode(document)), parse_constant=no_constant)
    np.testing.assert_array_equal(np.array(written["a"]["x"], float), np.nan_to_num(array, nan=np.nan), strict=True)
    packed = unpack(b"".join(packing.encode(document)))
    np.testing.assert_array_equal(packed["a"]["x"], array, strict=True)
    assert (written["n"], written["yes"]) == (packed["n"], packed["yes"]) == (list(range(20)), True)


@pytest.mark.parametrize(
    "body",
    [
        '{"a": [1.5, 2], "b": {"c": [[0.1, -0.0], [1e-320, 18446744073709551615]]}, "d": [{"e": [2.5]}, 3], "f": []}',
        '{"a": [1.5, true], "b": [1.5, null], "c": [1.5, "2"], "d": [[1.5], [2.5, 3.5]], "e": [[], []], "f": [1, 2]}',
        '{"a": 1, "b": {"c": 1, "c": 2}}',
        '{"a": [{"b": 1, "b": 2}]}',
        '{"a": [[{"b": 1, "b": 2}]]}',
        '{"a": "b:c", "d": [1.5, null], "e": [1.5, "2"]}',
        '{"a": [1e999, 123456789012345678901234567890], "b": "\\ud800"}',
    ],
)
def test_a_short_body_reads_as_a_long_one(body):
    def as_lists(value):
        if isinstance(value, dict):
            return {name: as_lists(each) for name, each in value.items()}
        if isinstance(value, list | np.ndarray):
            return [*map(as_lists, value)]
        return float(value).hex() if isinstance(value, int | float) and not isinstance(value, bool) else value

    short, long = (json_codec.decode(body.encode() + space, Limits()) for space in (b"", b" " * json_short.SHORT_BYTES))
    assert as_lists(short) == as_lists(long)
