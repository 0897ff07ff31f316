"""Explicit SIMD for numba kernels: a vector of sixteen numbers, called `Lanes`, and functions on it.

Arithmetic on `Lanes` compiles to LLVM's vector instructions, which use one AVX-512 register, two of AVX2 or
four of NEON. A kernel therefore does not depend on auto-vectorisation, and its running state stays in
registers. A scalar operand is broadcast to the vector's type.

Arrays must be C-contiguous, and are addressed by flat position whatever their shape. Bounds are checked only
if ENSEMBLE_DIAG_CHECKED=1, and then an access outside an array raises IndexError.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from ensemble_diag.engine.kernels.jit import CHECKED, inline
from ensemble_diag.engine.tallies import LANES

# The numba type of a vector, and its operators.

INDEX = ir.IntType(32)


class Vector(types.Type):
    """The numba type of `Lanes`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.is_float = isinstance(dtype, types.Float)
        super().__init__(f"Lanes({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), LANES))


class Span(types.Type):
    """The type of a float32 pointer with a length, for the checked mode. A helper cannot return an array."""

    dtype = types.float32


@register_model(Span)
class _SpanModel(models.StructModel):
    def __init__(self, manager: Any, span: Span) -> None:
        super().__init__(manager, span, [("data", types.CPointer(span.dtype)), ("nitems", types.intp)])


SPAN = Span("Span")
MASK, INTS = Vector(types.boolean), Vector(types.int32)
FLOATS, DOUBLES = Vector(types.float32), Vector(types.float64)


class _Emitter:
    """Writes the LLVM instructions of one operation."""

    def __init__(self, context: Any, builder: Any, signature: Any, operands: Any) -> None:
        self.context, self.builder, self.operands = context, builder, operands
        self.kinds, self.result = signature.args, signature.return_type

    def llvm(self, kind: Any) -> Any:
        return self.context.get_value_type(kind)

    def operand(self, position: int, kind: Vector) -> Any:
        """Return an operand as a vector of the given kind, converting or broadcasting it."""
        value, given, builder = self.operands[position], self.kinds[position], self.builder
        target = self.llvm(kind)
        if not isinstance(given, Vector):
            return self.spread(self.context.cast(builder, value, given, kind.dtype), kind)
        if given == kind:
            return value
        if given.is_float != kind.is_float:
            from_integer = builder.uitofp if given == MASK else builder.sitofp
            return (builder.fptosi if given.is_float else from_integer)(value, target)
        widen, narrow = (builder.fpext, builder.fptrunc) if kind.is_float else (builder.zext, builder.trunc)
        return (widen if given == MASK or kind.dtype.bitwidth > given.dtype.bitwidth else narrow)(
            value, target
        )

    def spread(self, scalar: Any, kind: Vector) -> Any:
        return self.shuffle(self.builder.insert_element(self.llvm(kind)(None), scalar, INDEX(0)), [0] * LANES)

    def shuffle(self, value: Any, order: list[int]) -> Any:
        """Reorder the lanes. A position past the last lane yields zero."""
        return self.builder.shuffle_vector(value, value.type(None), self.llvm(INTS)(order))

    def address(self, count: Any = 1, offset: Any = None) -> Any:
        """Return the address of element `operands[1] + offset` of the array or pointer `operands[0]`.

        `count` is the number of elements that will be read or written from there.
        """
        start, builder = self.operands[0], self.builder
        position = self.context.cast(builder, self.operands[1], self.kinds[1], types.intp)
        if isinstance(self.kinds[0], types.Array | Span):
            array = self.context.make_helper(builder, self.kinds[0], start)
            start = array.data
            if CHECKED:
                self._check(array, position, count, offset)
        start = builder.gep(start, [position])
        return start if offset is None else builder.gep(start, [offset])

    def vector_address(self, kind: Vector, count: Any = LANES, offset: Any = None) -> Any:
        return self.builder.bitcast(self.address(count, offset), self.llvm(kind).as_pointer())

    def _check(self, array: Any, position: Any, count: Any, offset: Any) -> None:
        builder, whole = self.builder, position.type
        first = position if offset is None else builder.add(position, builder.sext(offset, whole))
        count = whole(count) if isinstance(count, int) else builder.sext(count, whole)
        outside = builder.or_(
            builder.icmp_signed("<", first, whole(0)),
            builder.icmp_signed(">", builder.add(first, count), array.nitems),
        )
        where = self.context.fndesc.qualname
        with cgutils.if_unlikely(builder, builder.and_(outside, builder.icmp_signed(">", count, whole(0)))):
            message = f"In {where}, lanes reach outside an array of {self.kinds[0].dtype}."
            self.context.call_conv.return_user_exc(builder, IndexError, (message,))

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, signature, name), arguments
        )

    def compare(self, symbol: str, kind: Vector, left: Any, right: Any) -> Any:
        return (self.builder.fcmp_ordered if kind.is_float else self.builder.icmp_signed)(symbol, left, right)

    def combine(self, how: str, kind: Vector, left: Any, right: Any) -> Any:
        """Apply the instruction named `how`. "<" selects the smaller operand, and ">" the larger."""
        if how in ("<", ">"):
            return self.builder.select(self.compare(how, kind, left, right), left, right)
        return getattr(self.builder, "f" + how if kind.is_float else how)(left, right)


def _first_vector(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, Vector)), None)


def _operation(result: Callable[..., Any], emit: Callable[[_Emitter], Any]) -> Callable[..., Any]:
    """Define a function for kernels. `result` maps its operands' types to its own; `emit` writes its code."""

    def function(*operands: Any) -> Any:
        raise TypeError("Lanes exist only inside compiled kernels.")

    _define(function, result, emit, [(types.VarArg(types.Any),)])
    return function


def _define(key: Any, result: Callable[..., Any], emit: Callable[[_Emitter], Any], patterns: Any) -> None:
    type_callable(key)(lambda context: result)
    for pattern in patterns:
        lower_builtin(key, *pattern)(lambda *call: emit(_Emitter(*call)))


def _define_operator(name: str, how: str, *, compares: bool) -> None:
    def result(left: Any, right: Any) -> Any:
        kind = _first_vector(left, right)
        return MASK if kind and compares else kind

    def emit(code: _Emitter) -> Any:
        kind = _first_vector(*code.kinds)
        return (code.compare if compares else code.combine)(
            how, kind, code.operand(0, kind), code.operand(1, kind)
        )

    _define(
        getattr(operator, name),
        result,
        emit,
        [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)],
    )


_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_ARITHMETIC = {"add": "add", "iadd": "add", "sub": "sub", "mul": "mul", "truediv": "div"}
_BITWISE = {"and_": "and_", "or_": "or_", "xor": "xor", "lshift": "shl", "rshift": "ashr"}
for _name, _how in (_COMPARISONS | _ARITHMETIC | _BITWISE).items():
    _define_operator(_name, _how, compares=_name in _COMPARISONS)
_define(
    operator.invert,
    lambda mask: MASK if mask == MASK else None,
    lambda code: code.builder.not_(code.operands[0]),
    [(Vector,)],
)
if CHECKED:
    _define(
        operator.getitem,
        lambda span, position: span.dtype if span == SPAN else None,
        lambda code: code.builder.load(code.address()),
        [(Span, types.Integer)],
    )


# The functions on vectors. Their code generators come first, and their definitions follow.


Lanes: TypeAlias = Any  # This is only for annotations, since vectors exist only in compiled code.


def _conversion(kind: Vector) -> Callable[..., Any]:
    return _operation(lambda value: kind, lambda code: code.operand(0, kind))


def _reinterpretation(kind: Vector) -> Callable[..., Any]:
    return _operation(
        lambda value: kind, lambda code: code.builder.bitcast(code.operands[0], code.llvm(kind))
    )


def _extreme(how: str) -> Callable[..., Any]:
    return _operation(
        lambda left, right: left,
        lambda code: code.combine(how, code.result, code.operands[0], code.operand(1, code.result)),
    )


def _reduction(how: str) -> Callable[..., Any]:
    def emit(code: _Emitter) -> Any:
        value = code.operands[0]
        for distance in (8, 4, 2, 1):
            value = code.combine(
                how, code.kinds[0], value, code.shuffle(value, [i ^ distance for i in range(LANES)])
            )
        return code.builder.extract_element(value, INDEX(0))

    return _operation(lambda lanes: lanes.dtype, emit)


def _load(code: _Emitter) -> Any:
    return code.builder.load(code.vector_address(code.result), align=1)


def _splat(code: _Emitter) -> Any:
    return code.spread(code.builder.load(code.address()), code.result)


def _store(code: _Emitter) -> Any:
    kind = Vector(code.kinds[0].dtype)
    code.builder.store(code.operand(2, kind), code.vector_address(kind), align=1)
    return code.context.get_dummy_value()


def _store_all(code: _Emitter) -> Any:
    start = code.vector_address(code.kinds[2].dtype, LANES * code.kinds[2].count)
    for place in range(code.kinds[2].count):
        vector = code.builder.extract_value(code.operands[2], place)
        code.builder.store(vector, code.builder.gep(start, [INDEX(place)]), align=1)
    return code.context.get_dummy_value()


def _gather(code: _Emitter) -> Any:
    """Load the lanes one by one, because the gather instruction is much slower on some processors."""
    value = code.llvm(code.result)(None)
    for lane in map(INDEX, range(LANES)):
        element = code.address(offset=code.builder.extract_element(code.operands[2], lane))
        value = code.builder.insert_element(value, code.builder.load(element), lane)
    return value


def _transpose(code: _Emitter) -> Any:
    builder, vector, order = code.builder, code.llvm(FLOATS), code.llvm(INTS)
    rows, offsets, count = [], code.operands[2], code.operand(3, INTS)
    wanted = code.compare("<", INTS, order(list(range(LANES))), count)
    count = builder.extract_element(code.combine("<", INTS, count, order([LANES] * LANES)), INDEX(0))
    for lane in map(INDEX, range(LANES)):
        row = code.vector_address(FLOATS, count, builder.extract_element(offsets, lane))
        rows.append(
            code.call(f"llvm.masked.load.v{LANES}f32.p0", vector, row, INDEX(4), wanted, vector(None))
        )
    half = LANES // 2
    zips = [order([start + i // 2 + i % 2 * LANES for i in range(LANES)]) for start in (0, half)]
    for _ in range(LANES.bit_length() - 1):  # Four perfect shuffles transpose sixteen rows.
        rows = [builder.shuffle_vector(rows[i], rows[i + half], lanes) for i in range(half) for lanes in zips]
    return code.context.make_tuple(builder, code.result, rows)


def _prefetch(code: _Emitter) -> Any:
    address = code.builder.bitcast(code.address(count=0), ir.IntType(8).as_pointer())
    read, into_l2, data = INDEX(0), INDEX(2), INDEX(1)
    code.call("llvm.prefetch.p0", ir.VoidType(), address, read, into_l2, data)
    return code.context.get_dummy_value()


def _floats_at(code: _Emitter) -> Any:
    builder = code.builder
    start = builder.inttoptr(code.operands[0], ir.FloatType().as_pointer())
    if not CHECKED:
        return start
    span = code.context.make_helper(builder, SPAN)
    span.data, span.nitems = start, code.context.cast(builder, code.operands[1], code.kinds[1], types.intp)
    return span._getvalue()


def _where(code: _Emitter) -> Any:
    return code.builder.select(code.operands[0], code.operand(1, code.result), code.operand(2, code.result))


def _fma(code: _Emitter) -> Any:
    operands = (code.operand(position, code.result) for position in range(3))
    return code.call(f"llvm.fmuladd.v{LANES}f{code.result.dtype.bitwidth}", code.llvm(code.result), *operands)


def _running_total(code: _Emitter) -> Any:
    value = code.operands[0]
    for distance in (1, 2, 4, 8):
        earlier = code.shuffle(value, [LANES] * distance + list(range(LANES - distance)))
        value = code.combine("add", code.result, value, earlier)
    return value


def _flags(code: _Emitter) -> Any:
    return code.builder.zext(
        code.builder.bitcast(code.operands[0], ir.IntType(LANES)), code.llvm(types.int64)
    )


# Convert a scalar, a mask or a vector to int32, float32 or float64 lanes.
ints, floats, doubles = map(_conversion, (INTS, FLOATS, DOUBLES))
bits_of, from_bits = map(_reinterpretation, (INTS, FLOATS))
lane_numbers = _operation(lambda: INTS, lambda code: code.llvm(INTS)(list(range(LANES))))

load = _operation(lambda array, position: Vector(array.dtype), _load)
splat = _operation(lambda array, position: Vector(array.dtype), _splat)  # Load one element into every lane.
store = _operation(lambda array, position, lanes: types.none, _store)  # This converts to the array's type.
gather = _operation(lambda array, position, offsets: Vector(array.dtype), _gather)
# Load the first `count` columns of sixteen float32 rows, each as a vector. The other columns are 0.
columns = _operation(lambda array, position, row_offsets, count: types.UniTuple(FLOATS, LANES), _transpose)
store_all = _operation(lambda array, position, vectors: types.none, _store_all)
item = _operation(lambda array, position: array.dtype, lambda code: code.builder.load(code.address()))
prefetch = _operation(lambda array, position: types.none, _prefetch)  # This is safe at any address.
# Make a pointer to `count` numbers. Only the checked mode keeps the count.
floats_at = _operation(lambda address, count: SPAN if CHECKED else types.CPointer(types.float32), _floats_at)

where = _operation(lambda mask, then, otherwise: _first_vector(then, otherwise), _where)
minimum, maximum = map(_extreme, "<>")
fma = _operation(lambda factor, other_factor, term: _first_vector(factor, other_factor, term), _fma)

smallest, largest, total = map(_reduction, ("<", ">", "add"))
running_total = _operation(lambda lanes: lanes, _running_total)
first_lane = _operation(
    lambda lanes: lanes.dtype, lambda code: code.builder.extract_element(code.operands[0], INDEX(0))
)

# Convert a mask to an integer with a bit for each lane, find its lowest set bit, and count its set bits.
flags = _operation(lambda mask: types.int64 if mask == MASK else None, _flags)
first_flag = _operation(
    lambda flags: flags, lambda code: code.builder.cttz(code.operands[0], ir.IntType(1)(1))
)
count_flags = _operation(lambda flags: flags, lambda code: code.builder.ctpop(code.operands[0]))


# exp and log for float32 lanes, each with a relative error of about 2e-7.

_LN2 = math.log(2)
_MANTISSA_BITS = 23
# Adding this rounds to an integer, and leaves the biased exponent in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_BITS_OF_ROOT_HALF = 0x3F3504F3


@inline
def exp(x: Lanes) -> Lanes:
    """Compute exp(x) for x up to 88. Below -88 the result is exactly 0."""
    x = maximum(x, -88.0)
    rounded = fma(x, 1 / _LN2, _ROUNDER)
    r = fma(rounded - _ROUNDER, -_LN2, x)
    # The coefficients are a minimax fit.
    series = fma(fma(fma(r, 0.0083124777, 0.0418905504), r, 0.1666711569), r, 0.4999922812)
    return fma(fma(series, r, 1.0), r, 1.0) * from_bits(bits_of(rounded) << _MANTISSA_BITS)


@inline
def log(x: Lanes) -> Lanes:
    """Compute log(x) for positive x that is not subnormal."""
    exponent = (bits_of(x) - _BITS_OF_ROOT_HALF) >> _MANTISSA_BITS
    mantissa = from_bits(bits_of(x) - (exponent << _MANTISSA_BITS))
    s = (mantissa - 1.0) / (mantissa + 1.0)
    square = s * s
    twice_atanh = s * fma(fma(fma(fma(square, 2 / 9, 2 / 7), square, 2 / 5), square, 2 / 3), square, 2.0)
    return fma(floats(exponent), _LN2, twice_atanh)
