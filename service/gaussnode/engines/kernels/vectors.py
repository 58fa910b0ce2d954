"""A SIMD register as a Numba type, with the operators of a number.

Numba vectorises only innermost loops, and so keeps no tile of sums in registers. A kernel that is written on
these values says what shares a register, and LLVM splits them to fit the processor that it finds. All of the
engine's LLVM IR is in this file.
"""

import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, TypeAlias, cast

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 8
BYTES = 8 * LANES
# With AVX-512 the registers hold 32 vectors. With AVX2 or on ARM they hold 8, since each vector takes several.
HAS_AVX512 = "+avx512f" in (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES)

# Eight doubles, integers or truth values. A plain number beside one stands for itself in every lane.
Vector: TypeAlias = Any
# A place in memory: add a number of bytes to move it. An integer would not do, since LLVM may regroup a sum of
# integers, take an offset of 0 for a null pointer, and drop the store through it.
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


def _double_at(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    index = context.cast(builder, values[1], signature.args[1], types.intp)
    return builder.gep(builder.bitcast(values[0], ir.DoubleType().as_pointer()), [index])


def _set_double(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value = context.cast(builder, values[2], signature.args[2], types.float64)
    builder.store(value, _double_at(context, builder, signature, values), align=1)
    return context.get_dummy_value()


# address[i] is the i-th double from there.
type_callable(operator.getitem)(lambda _: lambda address, index: types.float64 if address == ADDRESS else None)
type_callable(operator.setitem)(lambda _: lambda address, index, value: types.void if address == ADDRESS else None)
lower_builtin(operator.getitem, _AddressType, types.Integer)(lambda *given: given[1].load(_double_at(*given), align=1))
lower_builtin(operator.setitem, _AddressType, types.Integer, types.Any)(_set_double)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, lanes: int = LANES) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector({element}, {lanes})")


_DOUBLES, _INTEGERS, _MASK = (_VectorType(each) for each in (types.float64, types.int64, types.boolean))
_INDEX = ir.IntType(32)
_IR_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)


@register_model(_VectorType)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.element).get_value_type(), kind.lanes))


def _shuffled(builder: Any, first: Any, second: Any, order: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INDEX, len(order)), list(order)))


def _in_every_lane(builder: Any, value: Any, lanes: int = LANES) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, _INDEX(0))
    return _shuffled(builder, one, one, [0] * lanes)


def _converted(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    if isinstance(wanted, _VectorType) and not isinstance(given, _VectorType):
        return _in_every_lane(builder, context.cast(builder, value, given, wanted.element), wanted.lanes)
    return context.cast(builder, value, given, wanted)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _define_operator(operation: Any, emitters: dict[Any, Callable[..., Any]], compares: bool = False) -> None:
    def kind_of(*operands: Any) -> Any:
        kind, *others = {each for each in operands if not isinstance(each, types.Number)} or [None]
        return kind if isinstance(kind, _VectorType) and kind.element in emitters and not others else None

    def result_of(left: Any, right: Any) -> Any:
        kind = kind_of(left, right)
        return _VectorType(types.boolean, kind.lanes) if kind and compares else kind

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind, pairs = kind_of(*signature.args), zip(values, signature.args, strict=True)
        return emitters[kind.element](builder, *(_converted(context, builder, *pair, kind) for pair in pairs))

    type_callable(operation)(lambda _: result_of)
    for operands in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
        lower_builtin(operation, *operands)(lower)


def _comparison(symbol: str) -> Callable[..., Any]:
    # As with numbers, NaN is unequal to everything, and neither less nor greater.
    compare = ir.IRBuilder.fcmp_unordered if symbol == "!=" else ir.IRBuilder.fcmp_ordered
    return lambda builder, left, right: compare(builder, symbol, left, right)


for _names, _emitters in {
    "add iadd": {types.float64: ir.IRBuilder.fadd, types.int64: ir.IRBuilder.add},
    "sub isub": {types.float64: ir.IRBuilder.fsub, types.int64: ir.IRBuilder.sub},
    "mul imul": {types.float64: ir.IRBuilder.fmul},
    "truediv": {types.float64: ir.IRBuilder.fdiv},
    "lshift": {types.int64: ir.IRBuilder.shl},
    "rshift": {types.int64: ir.IRBuilder.ashr},
    "and_": {types.boolean: ir.IRBuilder.and_},
    "or_ ior": {types.boolean: ir.IRBuilder.or_},
}.items():
    for _name in _names.split():
        _define_operator(getattr(operator, _name), _emitters)
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define_operator(getattr(operator, _name), {types.float64: _comparison(_symbol)}, compares=True)
type_callable(operator.neg)(lambda _: lambda value: value if isinstance(value, _VectorType) else None)
lower_builtin(operator.neg, _VectorType)(lambda _, builder, __, values: builder.fneg(*values))


def _instruction(result: Any, *kinds: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make `emit(builder, *values)` a function that kernels can call. Its vectors are as wide as those it is given."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def typed(_: Any, *given: Any) -> Any:
            lanes = max(getattr(each, "lanes", LANES) for each in given)
            returned, *wanted = (
                _VectorType(kind.element, lanes) if isinstance(kind, _VectorType) else kind for kind in (result, *kinds)
            )

            def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
                arguments = zip(cgutils.unpack_tuple(builder, packed[0]), given, wanted, strict=True)
                emitted = emit(builder, *(_converted(context, builder, *argument) for argument in arguments))
                return context.get_dummy_value() if result == types.void else emitted

            return (result(lanes) if isinstance(result, FunctionType) else returned)(
                types.StarArgTuple(given)
            ), generate

        typed.__name__ = emit.__name__
        return cast("Callable[..., Any]", intrinsic(typed))

    return define


def _pointer(builder: Any, address: Any) -> Any:
    return builder.bitcast(address, _IR_DOUBLES.as_pointer())


def _first_lanes(builder: Any, count: Any) -> Any:
    numbers = ir.Constant(ir.VectorType(count.type, LANES), list(range(LANES)))
    return builder.icmp_signed("<", numbers, _in_every_lane(builder, count))


@_instruction(_DOUBLES, ADDRESS)
def load(builder: Any, address: Any) -> Any:
    return builder.load(_pointer(builder, address), align=1)


@_instruction(types.void, ADDRESS, _DOUBLES)
def store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, _pointer(builder, address), align=1)


@_instruction(_DOUBLES, ADDRESS, types.intp)
def load_first(builder: Any, address: Any, count: Any) -> Any:
    """The lanes below `count`, and 0 in the others. No memory beyond them is touched."""
    arguments = (_pointer(builder, address), _INDEX(1), _first_lanes(builder, count), _IR_DOUBLES(None))
    return _call(builder, "llvm.masked.load.v8f64.p0", _IR_DOUBLES, *arguments)


@_instruction(types.void, ADDRESS, types.intp, _DOUBLES)
def store_first(builder: Any, address: Any, count: Any, value: Any) -> None:
    arguments = (value, _pointer(builder, address), _INDEX(1), _first_lanes(builder, count))
    _call(builder, "llvm.masked.store.v8f64.p0", ir.VoidType(), *arguments)


@_instruction(_DOUBLES, ADDRESS)
def load_repeated(builder: Any, address: Any) -> Any:
    """One double, in every lane."""
    return _in_every_lane(builder, builder.load(builder.bitcast(address, ir.DoubleType().as_pointer()), align=1))


@_instruction(types.void, ADDRESS)
def prefetch(builder: Any, address: Any) -> None:
    """Start to bring this address into the cache. It need not be a valid one."""
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), _pointer(builder, address), _INDEX(0), _INDEX(3), _INDEX(1))


def _short_loops(_: Any) -> Any:
    """Call it in a function whose loops go round a few times. LLVM then neither unrolls nor vectorises them."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        builder.function.attributes.add("optsize")
        return context.get_dummy_value()

    return types.void(), generate


short_loops = intrinsic(_short_loops)


@_instruction(_DOUBLES, _DOUBLES)
def repeated(builder: Any, value: Any) -> Any:
    return value


@_instruction(_MASK, types.intp)
def first_lanes(builder: Any, count: Any) -> Any:
    return _first_lanes(builder, count)


@_instruction(_DOUBLES, _MASK, _DOUBLES, _DOUBLES)
def where(builder: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    return builder.select(mask, chosen, otherwise)


@_instruction(types.boolean, _MASK)
def any_lane(builder: Any, mask: Any) -> Any:
    return _call(builder, "llvm.vector.reduce.or.v8i1", ir.IntType(1), mask)


@_instruction(types.float64, _DOUBLES)
def lane_sum(builder: Any, value: Any) -> Any:
    for half in (4, 2, 1):
        value = builder.fadd(value, _shuffled(builder, value, value, [lane ^ half for lane in range(LANES)]))
    return builder.extract_element(value, _INDEX(0))


@_instruction(_DOUBLES, _DOUBLES)
def sqrt(builder: Any, value: Any) -> Any:
    return _call(builder, f"llvm.sqrt.v{value.type.count}f64", value.type, value)


@_instruction(_DOUBLES, _DOUBLES)
def absolute(builder: Any, value: Any) -> Any:
    return _call(builder, f"llvm.fabs.v{value.type.count}f64", value.type, value)


@_instruction(_INTEGERS, _DOUBLES)
def bits_of(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, ir.VectorType(ir.IntType(64), value.type.count))


@_instruction(_DOUBLES, _INTEGERS)
def from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, ir.VectorType(ir.DoubleType(), bits.type.count))


@_instruction(lambda lanes: _VectorType(types.float64, 2 * lanes), _DOUBLES, _DOUBLES)
def doubled(builder: Any, first: Any, second: Any) -> Any:
    """One vector of twice the lanes."""
    return _shuffled(builder, first, second, range(2 * first.type.count))


@_instruction(lambda lanes: types.UniTuple(_VectorType(types.float64, lanes // 2), 2), _DOUBLES)
def halves(builder: Any, value: Any) -> Any:
    half = value.type.count // 2
    return cgutils.pack_array(builder, [_shuffled(builder, value, value, range(at, at + half)) for at in (0, half)])


@_instruction(types.UniTuple(_DOUBLES, LANES), *[_DOUBLES] * LANES)
def transposed(builder: Any, *given: Any) -> Any:
    """Eight vectors as the rows of a square, and back as its columns. Each round swaps one bit of both indices."""
    rows = list(given)
    for bit in (1, 2, 4):
        low = [lane - bit + LANES if lane & bit else lane for lane in range(LANES)]
        high = [lane + bit for lane in low]
        rows = [_shuffled(builder, rows[i & ~bit], rows[i | bit], high if i & bit else low) for i in range(LANES)]
    return cgutils.pack_array(builder, rows)
