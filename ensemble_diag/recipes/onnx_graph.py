"""A small builder of ONNX graphs, with which formulas can be written much as they are in NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ensemble_diag._extras import require

# These are fixed, so that a new release of onnx writes files that old runtimes read.
_OPSET, _IR_VERSION = 18, 8
_PREFIX = "ensemble-diag:"  # This keeps inner names apart from those of users' models.


class Graph:
    """The nodes, constants, inputs and outputs of a model that is being built."""

    def __init__(self) -> None:
        self._onnx = require("onnx", extra="onnx", to="export a recipe to ONNX")
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def input(self, name: str, dtype: np.dtype, shape: Sequence[int | str]) -> Tensor:
        """Declare an input. A name in `shape` stands for an axis of any length."""
        self._inputs.append(self._onnx.helper.make_tensor_value_info(name, self.type_of(dtype), shape))
        return Tensor(self, name)

    def output(self, name: str, value: Tensor, dtype: np.dtype, shape: Sequence[int | str]) -> None:
        """Declare `value`, which has this type and shape, to be an output."""
        self._nodes.append(self._onnx.helper.make_node("Identity", [value.name], [name]))
        self._outputs.append(self._onnx.helper.make_tensor_value_info(name, self.type_of(dtype), shape))

    @property
    def output_names(self) -> list[str]:
        return [output.name for output in self._outputs]

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> Tensor:
        """Add a node with one output. Inputs that are not `Tensor`s become constants."""
        return self.ops(op_type, 1, *inputs, **attributes)[0]

    def ops(self, op_type: str, n_outputs: int, *inputs: Any, **attributes: Any) -> list[Tensor]:
        """Add a node with several outputs."""
        names = [each.name if isinstance(each, Tensor) else self._constant(each) for each in inputs]
        outputs = [f"{_PREFIX}{op_type}_{len(self._nodes)}_{position}" for position in range(n_outputs)]
        self._nodes.append(self._onnx.helper.make_node(op_type, names, outputs, **attributes))
        return [Tensor(self, name) for name in outputs]

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return self.op("Concat", *tensors, axis=axis)

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        return self.concat([self.op("Unsqueeze", each, [0]) for each in tensors], 0)

    def type_of(self, dtype: Any) -> int:
        """Return ONNX's code for a NumPy type."""
        return int(self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def serialised(self, description: str, metadata: dict[str, str]) -> bytes:
        """Check the model, and return the content of its file."""
        helper = self._onnx.helper
        graph = helper.make_graph(self._nodes, "recipe", self._inputs, self._outputs, self._constants)
        model = helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
            producer_name="ensemble-diag",
            doc_string=description,
        )
        helper.set_model_props(model, metadata)
        self._onnx.checker.check_model(model)
        return bytes(model.SerializeToString())

    def _constant(self, value: Any) -> str:
        name = f"{_PREFIX}constant_{len(self._constants)}"
        self._constants.append(self._onnx.numpy_helper.from_array(np.asarray(value), name))
        return name


def _operator(op_type: str, *, reflected: bool = False) -> Any:
    """Make the method for a binary operator. A constant on its other side is taken as float64."""

    def method(self: Tensor, other: Any) -> Tensor:
        other = other if isinstance(other, Tensor) else np.asarray(other, float)
        return self.graph.op(op_type, *((other, self) if reflected else (self, other)))

    return method


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a `Graph`. Arithmetic is in float64, and reductions keep their axis by default."""

    graph: Graph
    name: str

    __array_ufunc__ = None  # NumPy then leaves `array * tensor` to the methods below.
    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __truediv__, __matmul__ = _operator("Div"), _operator("MatMul")
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__ = _operator("And"), _operator("Or")
    maximum, minimum = _operator("Max"), _operator("Min")

    def __invert__(self) -> Tensor:
        return self.apply("Not")

    def __abs__(self) -> Tensor:
        return self.apply("Abs")

    def apply(self, op_type: str, *inputs: Any, **attributes: Any) -> Tensor:
        """Add a node whose first input is this tensor."""
        return self.graph.op(op_type, self, *inputs, **attributes)

    def cast(self, dtype: Any) -> Tensor:
        return self.apply("Cast", to=self.graph.type_of(dtype))

    def exp(self) -> Tensor:
        return self.apply("Exp")

    def log(self) -> Tensor:
        return self.apply("Log")

    def choose(self, if_true: Any, if_false: Any) -> Tensor:
        """Choose between two values by this boolean tensor, as `np.where` does."""
        sides = (
            each if isinstance(each, Tensor) else np.asarray(each, float) for each in (if_true, if_false)
        )
        return self.apply("Where", *sides)

    def sum(self, axis: int, keep: bool = True) -> Tensor:
        return self.apply("ReduceSum", [axis], keepdims=int(keep))

    def max(self, axis: int, keep: bool = True) -> Tensor:
        return self.apply("ReduceMax", [axis], keepdims=int(keep))

    def min(self, axis: int, keep: bool = True) -> Tensor:
        return self.apply("ReduceMin", [axis], keepdims=int(keep))

    def all(self, axis: int, keep: bool = True) -> Tensor:
        return self.cast(float).min(axis, keep) > 0

    def argmax(self) -> Tensor:
        """Find the first largest value in each row of a matrix."""
        return self.apply("ArgMax", axis=1, keepdims=0)

    def log_sum_exp(self, axis: int, keep: bool = True) -> Tensor:
        top = self.max(axis)
        total = top + (self - top).exp().sum(axis).log()
        return total if keep else total.apply("Squeeze", [axis])

    def log_softmax(self) -> Tensor:
        gaps = self - self.max(-1)
        return gaps - gaps.exp().sum(-1).log()
