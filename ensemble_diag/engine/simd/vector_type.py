"""Teaches numba a type of sixteen numbers, with its operators. `lanes` builds its functions on this."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from ensemble_diag.engine.padding import LANES
from ensemble_diag.engine.simd.jit import CHECKED

INDEX = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.is_float = isinstance(dtype, types.Float)
        super().__init__(f"Lanes({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), LANES))


class Span(types.Type):
    """A float32 pointer that knows how many numbers follow. numba would let no helper return an array."""

    dtype = types.float32


@register_model(Span)
class _SpanModel(models.StructModel):
    def __init__(self, manager: Any, span: Span) -> None:
        super().__init__(manager, span, [("data", types.CPointer(span.dtype)), ("nitems", types.intp)])


SPAN = Span("Span")
MASK, INTS = Vector(types.boolean), Vector(types.int32)
FLOATS, DOUBLES = Vector(types.float32), Vector(types.float64)


class Emitter:
    """Writes the LLVM instructions of one operation."""

    def __init__(self, context: Any, builder: Any, signature: Any, operands: Any) -> None:
        self.context, self.builder, self.operands = context, builder, operands
        self.kinds, self.result = signature.args, signature.return_type

    def llvm(self, kind: Any) -> Any:
        return self.context.get_value_type(kind)

    def operand(self, position: int, kind: Vector) -> Any:
        """An operand as a vector of this kind: converted, or spread if it is a scalar."""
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
        """The lanes in another order; a position past the last lane gives zero."""
        return self.builder.shuffle_vector(value, value.type(None), self.llvm(INTS)(order))

    def address(self, count: Any = 1, offset: Any = None) -> Any:
        """Of element `operands[1]`, plus any `offset`, of the array or pointer `operands[0]`.

        `count` is how many elements will be read or written from there.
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
        """`how` names an instruction, or is "<" for the smaller and ">" for the larger."""
        if how in ("<", ">"):
            return self.builder.select(self.compare(how, kind, left, right), left, right)
        return getattr(self.builder, "f" + how if kind.is_float else how)(left, right)


def first_vector(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, Vector)), None)


def operation(result: Callable[..., Any], emit: Callable[[Emitter], Any]) -> Callable[..., Any]:
    """Make a function for kernels: `result` maps its operands' types to its own, and `emit` is its code."""

    def function(*operands: Any) -> Any:
        raise TypeError("Lanes exist only inside compiled kernels.")

    _define(function, result, emit, [(types.VarArg(types.Any),)])
    return function


def _define(key: Any, result: Callable[..., Any], emit: Callable[[Emitter], Any], patterns: Any) -> None:
    type_callable(key)(lambda context: result)
    for pattern in patterns:
        lower_builtin(key, *pattern)(lambda *call: emit(Emitter(*call)))


def _define_operator(name: str, how: str, *, compares: bool) -> None:
    def result(left: Any, right: Any) -> Any:
        kind = first_vector(left, right)
        return MASK if kind and compares else kind

    def emit(code: Emitter) -> Any:
        kind = first_vector(*code.kinds)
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
