"""Some instructions of `vectors.py` in a form that Python can run too, for a small job that should not wait to compile.

Inside a kernel each is the instruction of that name. In Python it is hundreds of times slower.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba.core.registry import cpu_target
from numba.extending import typeof_impl

from gaussnode.engines.kernels import vectors
from gaussnode.engines.kernels.vectors import LANES, Address, Vector
from gaussnode.engines.protocol import Array

_REGISTER, _LANE_NUMBERS = ctypes.c_double * LANES, np.arange(LANES)


class _Instruction(partial[Any]):
    """Calls the Python function, and stands for the instruction of its name when Numba meets it."""


@typeof_impl.register(_Instruction)  # type: ignore[untyped-decorator]
def _type_in_a_kernel(instruction: _Instruction, _: object) -> object:
    return cpu_target.typing_context.resolve_value_type(getattr(vectors, instruction.func.__name__))


def _instruction(in_python: Callable[..., Any]) -> Callable[..., Any]:
    return _Instruction(in_python)


class _Address:
    __slots__ = ("place",)

    def __init__(self, place: int) -> None:
        self.place = place

    def __add__(self, step: int) -> "_Address":
        return _Address(self.place + int(step))

    def __getitem__(self, index: int) -> float:
        return ctypes.c_double.from_address(self.place + 8 * int(index)).value

    def __setitem__(self, index: int, value: float) -> None:
        ctypes.c_double.from_address(self.place + 8 * int(index)).value = value

    def register(self) -> Vector:
        return _Vector(LANES, buffer=memoryview(_REGISTER.from_address(self.place)))


class _Vector(np.ndarray[Any, Any]):
    """As with a number, `+=` makes a new one."""

    __iadd__, __isub__, __imul__ = np.ndarray.__add__, np.ndarray.__sub__, np.ndarray.__mul__  # type: ignore[assignment]


@_instruction
def address_of(array: Array) -> Address:
    return _Address(array.__array_interface__["data"][0])


@_instruction
def load(address: Address) -> Vector:
    return address.register().copy()


@_instruction
def load_first(address: Address, count: int) -> Vector:
    return np.array([address[lane] if lane < count else 0.0 for lane in range(LANES)]).view(_Vector)


@_instruction
def store(address: Address, value: Vector) -> None:
    address.register()[:] = value


@_instruction
def repeated(value: float) -> Vector:
    return np.full(LANES, value, np.float64).view(_Vector)


@_instruction
def first_lanes(count: int) -> Vector:
    return count > _LANE_NUMBERS


@_instruction
def where(mask: Vector, chosen: Vector, otherwise: Vector) -> Vector:
    return np.asarray(np.where(mask, chosen, otherwise)).view(_Vector)


@_instruction
def absolute(value: Vector) -> Vector:
    return abs(value)


@_instruction
def lane_sum(value: Vector) -> float:
    return float(sum(value.tolist()))


@_instruction
def short_loops() -> None:
    pass
