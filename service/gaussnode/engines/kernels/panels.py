"""Panels: matrices of vectors, and the products of their rows.

Kernels go by addresses, so that their inner loops hold no reference counts and no checks. Their callers in
`cpu.py` answer for the shapes.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba import types
from numba.extending import overload

from gaussnode.engines.kernels.compiled import inlined
from gaussnode.engines.kernels.vectors import (
    BYTES,
    HAS_AVX512,
    LANES,
    Address,
    Vector,
    address_of,
    as_integer,
    load,
    load_first,
    load_repeated,
    repeated,
    store,
    store_first,
    transposed,
)
from gaussnode.engines.protocol import Array

FULL, LOWER, UPPER = 0, 1, 2
# A tile of TILE × TILE sums takes one load for every two multiply-adds.
TILE = 4
# How many bytes early a stream from main memory is asked for. Masked loads do not start the processor's own prefetch.
AHEAD = 4096
Four = tuple[Vector, Vector, Vector, Vector]
Tile = tuple[Four, Four, Four, Four]
Rows = tuple[int, int, int, int]


# One of the three kinds below. In a kernel, `panel[i, j]` is a vector.
Panel: TypeAlias = Any


class _Owned(NamedTuple):
    """In the kernel's own memory."""

    address: Address
    row_bytes: int


class _Items(NamedTuple):
    """The next eight of the items `left` in an array whose batch lies along memory. 0 left is one shared item."""

    address: Address
    row_bytes: int
    column_bytes: int
    left: int


class _Shared(NamedTuple):
    """A matrix of doubles, in every lane."""

    address: Address
    row_bytes: int
    column_bytes: int


@inlined
def _place(panel: _Items | _Shared, at: tuple[int, int]) -> Address:
    return panel.address + at[0] * panel.row_bytes + at[1] * panel.column_bytes


_GETTERS: dict[type, Callable[..., Vector]] = {
    _Owned: lambda panel, at: load(panel.address + at[0] * panel.row_bytes + at[1] * BYTES),
    _Items: lambda panel, at: (
        load_lanes(_place(panel, at), panel.left) if panel.left else load_repeated(_place(panel, at))
    ),
    _Shared: lambda panel, at: load_repeated(_place(panel, at)),
}
_SETTERS: dict[type, Callable[..., None]] = {
    _Owned: lambda panel, at, value: store(panel.address + at[0] * panel.row_bytes + at[1] * BYTES, value),
    _Items: lambda panel, at, value: store_lanes(_place(panel, at), max(panel.left, 1), value),
}
overload(operator.getitem, jit_options={"forceinline": True})(
    lambda panel, at: (
        _GETTERS.get(getattr(panel, "instance_class", object)) if isinstance(at, types.BaseTuple) else None
    )
)
overload(operator.setitem, jit_options={"forceinline": True})(
    lambda panel, at, value: _SETTERS.get(getattr(panel, "instance_class", object))
)


@inlined
def lanes_of(matrices: Array, start: int) -> Panel:
    """The items of (B, rows, columns) from `start`."""
    _, row_bytes, column_bytes = matrices.strides
    count = 0 if len(matrices) == 1 else len(matrices) - start
    return _Items(address_of(matrices) + (8 * start if count else 0), row_bytes, column_bytes, count)


@inlined
def shared(matrices: Array, item: int) -> Panel:
    """One item of (B, rows, columns), or the only one, in every lane."""
    item_bytes, row_bytes, column_bytes = matrices.strides
    return _Shared(address_of(matrices) + min(item, len(matrices) - 1) * item_bytes, row_bytes, column_bytes)


@inlined
def along_rows(matrix: Array) -> Panel:
    """A matrix whose rows lie along memory, with each eight columns as a vector."""
    return _Owned(address_of(matrix), matrix.strides[0])


@inlined
def by_lane(panel: Panel, row: int) -> Panel:
    """One row of a panel, as a shared matrix with a row for each lane."""
    return _Shared(panel.address + row * panel.row_bytes, 8, BYTES)


@inlined
def new_panel(rows: int, columns: int) -> tuple[Panel, Array]:
    """A panel, and the memory that holds it: hand that to `release` after the panel's last use."""
    # It starts on a cache line, and an odd length keeps the rows out of each other's cache sets.
    memory = np.empty((rows * (columns | 1) + 1) * LANES)
    return _Owned(address_of(memory) + -as_integer(address_of(memory)) % BYTES, (columns | 1) * BYTES), memory


@inlined
def release(memory: Array) -> None:
    """Numba frees an array after its last mention, and does not count an address as one."""
    memory[0] = 0.0


@inlined
def below(panel: Panel, rows: int) -> Panel:
    return _Owned(panel.address + rows * panel.row_bytes, panel.row_bytes)


@inlined
def load_lanes(address: Address, count: int) -> Vector:
    return load(address) if count >= LANES else load_first(address, count)


@inlined
def store_lanes(address: Address, count: int, value: Vector) -> None:
    if count >= LANES:
        store(address, value)
    else:
        store_first(address, count, value)


@inlined
def load_square(address: Address, step: int, rows: int, columns: int) -> tuple[Vector, ...]:
    """The columns of up to 8 × 8 doubles whose rows lie `step` bytes apart. Rows past the last repeat it."""
    last = rows - 1
    square: tuple[Vector, ...] = transposed(
        load_first(address, columns),
        load_first(address + min(1, last) * step, columns),
        load_first(address + min(2, last) * step, columns),
        load_first(address + min(3, last) * step, columns),
        load_first(address + min(4, last) * step, columns),
        load_first(address + min(5, last) * step, columns),
        load_first(address + min(6, last) * step, columns),
        load_first(address + min(7, last) * step, columns),
    )
    return square


@inlined
def four_from(first: int, stop: int) -> Rows:
    """The rows of a tile. At an edge the last one repeats, so its sums are made and stored again, alike."""
    return first, min(first + 1, stop - 1), min(first + 2, stop - 1), min(first + 3, stop - 1)


@inlined
def zeros() -> Four:
    return repeated(0.0), repeated(0.0), repeated(0.0), repeated(0.0)


@inlined
def add_times(sums: Four, factor: Vector, values: Four) -> Four:
    a, b, c, d = values
    return sums[0] + factor * a, sums[1] + factor * b, sums[2] + factor * c, sums[3] + factor * d


@inlined
def _whole_tile(left: Panel, i: Rows, right: Panel, j: Rows, start: int, stop: int) -> Tile:
    a = b = c = d = zeros()
    for k in range(start, stop):
        column = right[j[0], k], right[j[1], k], right[j[2], k], right[j[3], k]
        a, b = add_times(a, left[i[0], k], column), add_times(b, left[i[1], k], column)
        c, d = add_times(c, left[i[2], k], column), add_times(d, left[i[3], k], column)
    return a, b, c, d


@inlined
def _quarter(left: Panel, i: tuple[int, int], right: Panel, j: tuple[int, int], start: int, stop: int) -> Four:
    a, b, c, d = zeros()
    for k in range(start, stop):
        upper, lower, first, second = left[i[0], k], left[i[1], k], right[j[0], k], right[j[1], k]
        a, b, c, d = a + upper * first, b + upper * second, c + lower * first, d + lower * second
    return a, b, c, d


@inlined
def _tile_by_quarters(left: Panel, i: Rows, right: Panel, j: Rows, start: int, stop: int) -> Tile:
    a, b = _quarter(left, i[:2], right, j[:2], start, stop), _quarter(left, i[2:], right, j[:2], start, stop)
    c, d = _quarter(left, i[:2], right, j[2:], start, stop), _quarter(left, i[2:], right, j[2:], start, stop)
    return a[:2] + c[:2], a[2:] + c[2:], b[:2] + d[:2], b[2:] + d[2:]


# Σₖ left[i, k]·right[j, k], for four rows of each. Either way, the sums in hand fill half of the registers.
tile_products = _whole_tile if HAS_AVX512 else _tile_by_quarters


@inlined
def row_product(left: Panel, i: int, right: Panel, j: int, start: int, stop: int) -> Vector:
    total = repeated(0.0)
    for k in range(start, stop):
        total += left[i, k] * right[j, k]
    return total


@inlined
def get_four(panel: Panel, i: int, j: Rows) -> Four:
    return panel[i, j[0]], panel[i, j[1]], panel[i, j[2]], panel[i, j[3]]


@inlined
def put_four(panel: Panel, i: int, j: Rows, values: Four) -> None:
    panel[i, j[0]], panel[i, j[1]], panel[i, j[2]], panel[i, j[3]] = values
