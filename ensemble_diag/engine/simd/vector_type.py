"""Teaches numba a type of sixteen numbers, with its operators. `lanes` builds its functions on this."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from ensemble_diag.engine.padding import LANES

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

    def address(self) -> Any:
        """The address of element `operands[1]` of the array or pointer `operands[0]`."""
        start = self.operands[0]
        if isinstance(self.kinds[0], types.Array):
            start = self.context.make_array(self.kinds[0])(self.context, self.builder, start).data
        return self.builder.gep(
            start, [self.context.cast(self.builder, self.operands[1], self.kinds[1], types.intp)]
        )

    def vector_address(self, kind: Vector) -> Any:
        return self.builder.bitcast(self.address(), self.llvm(kind).as_pointer())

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
