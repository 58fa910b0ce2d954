"""A place in memory as a Numba type: add a number of bytes to move it.

An integer would not do. LLVM may regroup a sum of integers, take an offset of 0 for a null pointer, and drop the
store through it.
"""

import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Address: TypeAlias = Any


class _AddressType(types.Type):  # type: ignore[misc]
    pass


ADDRESS, _BYTE = _AddressType("Address"), ir.IntType(8)
register_model(_AddressType)(models.OpaqueModel)
type_callable(operator.add)(
    lambda _: lambda address, step: ADDRESS if address == ADDRESS and isinstance(step, types.Integer) else None
)


def _moved(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.intp)])


def _address_of(_: Any, array: Any) -> Any:
    """Of its first number."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.bitcast(context.make_array(array)(context, builder, values[0]).data, _BYTE.as_pointer())

    return ADDRESS(array), generate


def _as_integer(_: Any, address: Any) -> Any:
    return types.int64(address), lambda _, builder, __, values: builder.ptrtoint(values[0], ir.IntType(64))


lower_builtin(operator.add, _AddressType, types.Integer)(_moved)
address_of, as_integer = intrinsic(_address_of), intrinsic(_as_integer)
