"""Sixteen numbers as one value inside a kernel.

Arithmetic on `Lanes` compiles to LLVM's vector instructions, which become one AVX-512 register, two of
AVX2 or four of NEON. So a kernel is vectorised because it says so, not because an optimiser agreed, and
its running state stays in registers. A scalar operand is spread over the lanes in their own type.

Arrays are addressed by flat position, whatever their shape. They must be C-contiguous. Bounds are checked
only where ENSEMBLE_DIAG_CHECKED=1, and then a miss raises IndexError.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types

from ensemble_diag.engine.padding import LANES, aligned, pad_examples, padded
from ensemble_diag.engine.simd.jit import CHECKED
from ensemble_diag.engine.simd.vector_type import (
    DOUBLES,
    FLOATS,
    INDEX,
    INTS,
    MASK,
    SPAN,
    Emitter,
    Vector,
    first_vector,
    operation,
)

__all__ = ["LANES", "aligned", "pad_examples", "padded"]

Lanes: TypeAlias = Any  # for annotations: the values exist only in compiled code


def _conversion(kind: Vector) -> Callable[..., Any]:
    return operation(lambda value: kind, lambda code: code.operand(0, kind))


def _reinterpretation(kind: Vector) -> Callable[..., Any]:
    return operation(lambda value: kind, lambda code: code.builder.bitcast(code.operands[0], code.llvm(kind)))


def _extreme(how: str) -> Callable[..., Any]:
    return operation(
        lambda left, right: left,
        lambda code: code.combine(how, code.result, code.operands[0], code.operand(1, code.result)),
    )


def _reduction(how: str) -> Callable[..., Any]:
    def emit(code: Emitter) -> Any:
        value = code.operands[0]
        for distance in (8, 4, 2, 1):
            value = code.combine(
                how, code.kinds[0], value, code.shuffle(value, [i ^ distance for i in range(LANES)])
            )
        return code.builder.extract_element(value, INDEX(0))

    return operation(lambda lanes: lanes.dtype, emit)


def _load(code: Emitter) -> Any:
    return code.builder.load(code.vector_address(code.result), align=1)


def _splat(code: Emitter) -> Any:
    return code.spread(code.builder.load(code.address()), code.result)


def _store(code: Emitter) -> Any:
    kind = Vector(code.kinds[0].dtype)
    code.builder.store(code.operand(2, kind), code.vector_address(kind), align=1)
    return code.context.get_dummy_value()


def _store_all(code: Emitter) -> Any:
    start = code.vector_address(code.kinds[2].dtype, LANES * code.kinds[2].count)
    for place in range(code.kinds[2].count):
        vector = code.builder.extract_value(code.operands[2], place)
        code.builder.store(vector, code.builder.gep(start, [INDEX(place)]), align=1)
    return code.context.get_dummy_value()


def _gather(code: Emitter) -> Any:
    """Lane by lane: on some processors the gather instruction is far slower."""
    value = code.llvm(code.result)(None)
    for lane in map(INDEX, range(LANES)):
        element = code.address(offset=code.builder.extract_element(code.operands[2], lane))
        value = code.builder.insert_element(value, code.builder.load(element), lane)
    return value


def _transpose(code: Emitter) -> Any:
    builder, vector, order = code.builder, code.llvm(FLOATS), code.llvm(INTS)
    offsets, wanted = (
        code.operands[2],
        code.compare("<", INTS, order(list(range(LANES))), code.operand(3, INTS)),
    )
    rows, count = [], code.operand(3, INTS)
    count = builder.extract_element(code.combine("<", INTS, count, order([LANES] * LANES)), INDEX(0))
    for lane in map(INDEX, range(LANES)):
        row = code.vector_address(FLOATS, count, builder.extract_element(offsets, lane))
        rows.append(
            code.call(f"llvm.masked.load.v{LANES}f32.p0", vector, row, INDEX(4), wanted, vector(None))
        )
    half = LANES // 2
    zips = [order([start + i // 2 + i % 2 * LANES for i in range(LANES)]) for start in (0, half)]
    for _ in range(LANES.bit_length() - 1):  # four perfect shuffles of sixteen rows are their transpose
        rows = [builder.shuffle_vector(rows[i], rows[i + half], lanes) for i in range(half) for lanes in zips]
    return code.context.make_tuple(builder, code.result, rows)


def _prefetch(code: Emitter) -> Any:
    address = code.builder.bitcast(code.address(count=0), ir.IntType(8).as_pointer())
    code.call(
        "llvm.prefetch.p0", ir.VoidType(), address, INDEX(0), INDEX(2), INDEX(1)
    )  # data, to read, into L2
    return code.context.get_dummy_value()


def _floats_at(code: Emitter) -> Any:
    builder = code.builder
    start = builder.inttoptr(code.operands[0], ir.FloatType().as_pointer())
    if not CHECKED:
        return start
    span = code.context.make_helper(builder, SPAN)
    span.data, span.nitems = start, code.context.cast(builder, code.operands[1], code.kinds[1], types.intp)
    return span._getvalue()


def _where(code: Emitter) -> Any:
    return code.builder.select(code.operands[0], code.operand(1, code.result), code.operand(2, code.result))


def _fma(code: Emitter) -> Any:
    operands = (code.operand(position, code.result) for position in range(3))
    return code.call(f"llvm.fmuladd.v{LANES}f{code.result.dtype.bitwidth}", code.llvm(code.result), *operands)


def _running_total(code: Emitter) -> Any:
    value = code.operands[0]
    for distance in (1, 2, 4, 8):
        earlier = code.shuffle(value, [LANES] * distance + list(range(LANES - distance)))
        value = code.combine("add", code.result, value, earlier)
    return value


def _flags(code: Emitter) -> Any:
    return code.builder.zext(
        code.builder.bitcast(code.operands[0], ir.IntType(LANES)), code.llvm(types.int64)
    )


# A scalar, a mask or other lanes as int32, float32 or float64 lanes.
ints, floats, doubles = map(_conversion, (INTS, FLOATS, DOUBLES))
bits_of, from_bits = map(_reinterpretation, (INTS, FLOATS))
lane_numbers = operation(lambda: INTS, lambda code: code.llvm(INTS)(list(range(LANES))))

load = operation(lambda array, position: Vector(array.dtype), _load)
splat = operation(lambda array, position: Vector(array.dtype), _splat)  # one element in every lane
store = operation(lambda array, position, lanes: types.none, _store)  # converts to the array's type
gather = operation(lambda array, position, offsets: Vector(array.dtype), _gather)
# The first `count` columns of sixteen float32 rows, each as lanes. The others are 0, and not read.
columns = operation(lambda array, position, row_offsets, count: types.UniTuple(FLOATS, LANES), _transpose)
store_all = operation(lambda array, position, vectors: types.none, _store_all)
item = operation(lambda array, position: array.dtype, lambda code: code.builder.load(code.address()))
prefetch = operation(lambda array, position: types.none, _prefetch)  # harmless at any address
# A pointer to `count` numbers. Only the checked mode keeps the count.
floats_at = operation(lambda address, count: SPAN if CHECKED else types.CPointer(types.float32), _floats_at)

where = operation(lambda mask, then, otherwise: first_vector(then, otherwise), _where)
minimum, maximum = map(_extreme, "<>")
fma = operation(lambda factor, other_factor, term: first_vector(factor, other_factor, term), _fma)

smallest, largest, total = map(_reduction, ("<", ">", "add"))
running_total = operation(lambda lanes: lanes, _running_total)
first_lane = operation(
    lambda lanes: lanes.dtype, lambda code: code.builder.extract_element(code.operands[0], INDEX(0))
)

# A mask as an integer with a bit for each lane, and what a loop over the set bits needs.
flags = operation(lambda mask: types.int64 if mask == MASK else None, _flags)
first_flag = operation(
    lambda flags: flags, lambda code: code.builder.cttz(code.operands[0], ir.IntType(1)(1))
)
count_flags = operation(lambda flags: flags, lambda code: code.builder.ctpop(code.operands[0]))
