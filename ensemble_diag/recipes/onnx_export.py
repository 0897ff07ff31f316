"""Exporting a recipe as an ONNX model, from the members' scores to probabilities and decisions.

Each function repeats one step of serving, and names the NumPy code that it follows. The graph computes in
float64 and holds no infinities: a probability of zero is represented by a boolean flag and a finite logit.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ensemble_diag._extras import require
from ensemble_diag._messages import listing, option
from ensemble_diag.poolings import alpha_of
from ensemble_diag.recipes import display
from ensemble_diag.recipes.arithmetic import SMOOTHING, Blend, Stack, StackPart
from ensemble_diag.recipes.base import BaseRecipe
from ensemble_diag.recipes.cascade import LEAST_TERM, Cascade
from ensemble_diag.recipes.inputs import declared_reading
from ensemble_diag.scores.conversion import (
    LARGEST,
    LEAST_BFLOAT16,
    MASK_VALUES,
    SLACK,
    SUM_TOLERANCE,
    TOTAL_TOLERANCE,
    Kind,
    Reading,
    kind_of,
)

# These are fixed, so that a new release of onnx writes files that old runtimes read.
_OPSET, _IR_VERSION = 18, 8
_PREFIX = "ensemble-diag:"  # This keeps inner names apart from those of users' models.
_EXAMPLES = "example"  # The name of the batch axis.
_LOW = -1e100  # This stands for -inf. It lies below every float32, and can still be divided by a temperature.
_TINY_POWER = 1e-8  # Below this, a power mean is computed from its series, since dividing would lose digits.
_HALF = 0.5 - 1e-12  # This lets a weighted median count sums such as 0.1 + 0.4 as one half.


class _Logits(NamedTuple):
    """Logits, with a mask of the entries whose probability is zero. Those logits equal `_LOW`."""

    values: Tensor
    is_zero: Tensor


def exported(recipe: BaseRecipe, kind: Kind, dtype: Any) -> bytes:
    """Build the model, and return the content of its file."""
    if dtype not in ("float32", "float64", np.float32, np.float64):
        raise ValueError(f"{option('dtype')} must be 'float32' or 'float64', not {dtype!r}.")
    graph, dtype = Graph(), np.dtype(dtype)
    members = [_member_input(graph, recipe, name, kind_of(kind, name), dtype) for name in recipe.members]
    probabilities, stage_of = _served(recipe._cascade, members)
    _add_outputs(recipe, probabilities, dtype)
    metadata = {"classes": recipe._labels.tolist()}
    if recipe.cascade:
        graph.output("stage", stage_of, np.dtype(np.int64), [_EXAMPLES])
        metadata["stages"] = [stage["members"] for stage in recipe.cascade["stages"]]
    if taken := [name for name in recipe.members if name in ("", *graph.output_names)]:
        raise ValueError(
            f"An ONNX input is named after its member, and cannot be called {listing(taken)}: the outputs "
            f"are {listing(graph.output_names)}. Rename the model and select again."
        )
    texts = {key: json.dumps(value, ensure_ascii=False) for key, value in metadata.items()}
    return graph.serialised(" ".join(display.guarantees(recipe)), texts)


def _add_outputs(recipe: BaseRecipe, probabilities: Tensor, dtype: np.dtype) -> None:
    """Declare the probabilities and the decisions, as `BaseRecipe._in_sets` and `_answered` make them."""
    graph, matrix = probabilities.graph, (_EXAMPLES, len(recipe.classes))
    graph.output("probabilities", probabilities.cast(dtype), dtype, matrix)
    predicted = _predicted(recipe, probabilities)
    labels = recipe._labels.astype(object) if recipe._labels.dtype.kind == "U" else recipe._labels
    graph.output("label", graph.op("Gather", labels, predicted), labels.dtype, [_EXAMPLES])
    if recipe.sets:
        sets = probabilities >= recipe.sets["thresholds"]
        if recipe._has_rule:
            sets = sets | predicted.apply("Unsqueeze", [1]).apply("Equal", np.arange(len(recipe.classes)))
        sets = sets & (probabilities > 0) if recipe._blend.has_exact_zeros else sets
        graph.output("prediction_set", sets, np.dtype(bool), matrix)
    if recipe.abstention:
        chosen = probabilities.apply("GatherElements", predicted.apply("Unsqueeze", [1]), axis=1)
        threshold = recipe.abstention["threshold"]
        answered = chosen.apply("Squeeze", [1]) >= (2 if threshold is None else threshold)
        graph.output("answered", answered, np.dtype(bool), [_EXAMPLES])


def _predicted(recipe: BaseRecipe, probabilities: Tensor) -> Tensor:
    """Find the position of each example's class, as `BaseRecipe._predicted` does."""
    if recipe.operating_point:
        positive = recipe._positive_or_second
        is_positive = probabilities.apply("Gather", positive, axis=1) >= recipe.operating_point["threshold"]
        return (is_positive if positive else ~is_positive).cast(np.int64)
    if recipe.cost_matrix is None:
        return probabilities.argmax()
    gains = probabilities @ -recipe._costs
    return ((probabilities > 0).choose(gains, -1e308) if recipe._blend.has_exact_zeros else gains).argmax()


# From each member's scores to logits, as in `scores.conversion`.


def _member_input(graph: Graph, recipe: BaseRecipe, name: str, kind: str, dtype: np.dtype) -> _Logits:
    """Declare a member's input, and convert it to logits for every class."""
    reading = recipe.readings.get(name)
    if kind != "auto":
        reading = declared_reading(reading, kind)
    width = 1 if reading and reading.is_one_column else len(recipe.classes)
    scores = graph.input(name, dtype, (_EXAMPLES, width)).cast(float)
    if reading is None:  # A recipe of format 1 detects each row's kind from its sum.
        logs, is_probability = _log_of_probabilities(scores, Reading("probs"))
        logits, is_valid = is_probability.choose(logs, _unmasked(scores)), scores.max(1) >= -math.inf
    elif reading.is_probability:
        logits, is_valid = _log_of_probabilities(scores, reading)
    else:
        logits = _with_other_class(_unmasked(scores), reading)
        is_valid = scores.max(1) <= (SUM_TOLERANCE if reading.kind == "log_probs" else LARGEST)
    is_zero = logits <= _LOW
    is_valid = is_valid & (scores <= LARGEST).all(1) & ~is_zero.all(1)  # A comparison with NaN is false.
    # ONNX has no assertions, but an index out of range is an error, and the runtime then names the node.
    fault = f"Invalid scores of {name!r}: a row holds NaN or +inf, or is not of the kind that was fitted"
    zero = graph.op("Gather", [0.0], (~is_valid).cast(np.int64), name=fault)
    rounded = logits.maximum(-LARGEST).cast(np.float32).cast(float)
    return _Logits(is_zero.choose(_LOW, rounded) + zero, is_zero)


def _log_of_probabilities(scores: Tensor, reading: Reading) -> tuple[Tensor, Tensor]:
    """Return the logarithms of normalised probabilities, and which rows are valid probabilities."""
    shares = scores / 100 if reading.kind == "percent" else scores
    if reading.is_one_column:
        shares = _in_class_order(1 - shares, shares, reading)
    kept = shares.maximum(0)
    totals, sums = kept.sum(1), shares.sum(1)
    is_valid = shares.min(1) >= -SLACK * totals.maximum(1)
    sums_to_one = (abs(totals - 1) <= SLACK) | (abs(sums - 1) <= SLACK)
    if reading.row_total is not None:
        is_valid &= sums_to_one | (abs(sums / reading.row_total - 1) <= TOTAL_TOLERANCE)
    elif not reading.rescaled:
        is_valid &= sums_to_one
    return _log_or_low(kept / totals), is_valid


def _unmasked(scores: Tensor) -> Tensor:
    """Replace -inf, and the numbers that people write in its place, by `_LOW`."""
    # No two stand-ins share a binary exponent, so the exponent finds the only one that a score could equal.
    table = np.full(129, np.nan, np.float32)
    table[np.log2(-MASK_VALUES).round().astype(int)] = MASK_VALUES
    clipped = (scores > -LARGEST).choose(scores, -LARGEST).minimum(-1)
    exponents = ((0 - clipped).log() / math.log(2) + 0.5).cast(np.int64)
    is_stand_in = scores.graph.op("Gather", table, exponents).apply("Equal", clipped.cast(np.float32))
    return (is_stand_in | (scores <= LEAST_BFLOAT16)).choose(_LOW, scores)


def _with_other_class(logits: Tensor, reading: Reading) -> Tensor:
    """Add the other class's column to a single column of log-odds or log-probabilities."""
    if not reading.is_one_column:
        return logits
    if reading.kind == "logits":
        return _in_class_order(logits * 0, logits, reading)
    rest = (logits > -1e-5).choose(logits * (-1 - logits / 2), 1 - logits.exp())  # This is -expm1(logits).
    return _in_class_order(_log_or_low(rest), logits, reading)


def _in_class_order(other: Tensor, own: Tensor, reading: Reading) -> Tensor:
    return own.graph.concat([own, other] if reading.columns == "first" else [other, own], 1)


def _log_or_low(values: Tensor) -> Tensor:
    return (values > 0).choose(values.log(), _LOW)


# From the members' logits to probabilities, as in `cascade` and `arithmetic`.


def _served(cascade: Cascade, members: list[_Logits]) -> tuple[Tensor, Tensor]:
    """Compute every stage for every row, and return each row's probabilities and exit stage."""
    *early, last = cascade.stages
    probabilities = _probabilities(last.blend, members)
    stage_of = probabilities.max(1) * 0 + len(early)
    for number, stage in reversed(list(enumerate(early))):
        estimate = _probabilities(stage.blend, [members[position] for position in stage.members])
        leaves = _margins(estimate, cascade.regrets) >= stage.margin
        probabilities, stage_of = leaves.choose(estimate, probabilities), leaves.choose(number, stage_of)
    return probabilities, stage_of.apply("Squeeze", [1]).cast(np.int64)


def _margins(probabilities: Tensor, regrets: np.ndarray | None) -> Tensor:
    """Compute `cascade.margins`, as a column."""
    terms = probabilities if regrets is None else probabilities @ regrets
    pair, _ = terms.graph.ops("TopK", 2, terms, [2], axis=1, largest=int(regrets is None))
    logs = pair.maximum(LEAST_TERM).log()
    return logs.max(1) - logs.min(1)


def _probabilities(blend: Blend, members: list[_Logits]) -> Tensor:
    """Floor the members' zeros, pool them, and apply the temperature and the offsets."""
    graph = members[0].values.graph
    logits, is_zero = (graph.stack(tensors) for tensors in zip(*members, strict=True))
    floors = is_zero.choose(-_LOW, logits).min(2).minimum(logits.log_sum_exp(2) + blend.log_floors)
    log_probs = is_zero.choose(floors, logits).log_softmax()
    masked = is_zero.all(0, keep=False) if blend.masks else None
    scores = _without(_pooled(blend, log_probs, masked) / blend.temperature + blend.offsets, masked)
    logs = scores.log_softmax()
    # A runtime's exponential may stop at its smallest number instead of reaching 0.
    probabilities = (logs > -708).choose(logs.exp(), 0)
    if blend.has_exact_zeros:
        probabilities = probabilities.maximum(blend.least_probability)
    return probabilities if masked is None else masked.choose(0, probabilities)


def _pooled(blend: Blend, log_probs: Tensor, masked: Tensor | None) -> Tensor:
    """Pool (member, example, class) log-probabilities into (example, class) scores."""
    if isinstance(blend.pooling, Stack):
        parts = blend.pooling.parts
        shares = np.array([part.share for part in parts])
        logs = [_without(_part_scores(part, log_probs), masked).log_softmax() for part in parts]
        weighted = log_probs.graph.stack(logs) + np.log(shares / shares.sum())[:, None, None]
        return weighted.log_sum_exp(0, keep=False)
    if blend.pooling.name == "median":
        return _log_median(log_probs, blend.shares.ravel())
    alpha = alpha_of(blend.pooling.name)
    assert alpha is not None
    if abs(alpha) >= _TINY_POWER:
        return (alpha * log_probs + np.log(blend.shares)).log_sum_exp(0, keep=False) / alpha
    mean = _weighted(blend.shares, log_probs)
    if alpha == 0:
        return mean
    return mean + alpha / 2 * _weighted(blend.shares, (log_probs - mean) * (log_probs - mean))


def _part_scores(part: StackPart, log_probs: Tensor) -> Tensor:
    """Compute one part of a stack, as `Stack.__call__` does."""
    roots, n_classes = (log_probs / 2).exp(), len(part.bias)
    probs = roots * roots
    if part.pooling == "logit":
        pooled = _weighted(part.weights, log_probs.maximum(math.log(part.floor)))
    else:
        pooled = _weighted(part.weights, probs).maximum(part.floor).log()
    smoothed = ((1 - SMOOTHING) * probs + SMOOTHING / n_classes).log()
    scores = part.power * pooled + part.bias + _weighted(part.logs, smoothed) + _weighted(part.roots, roots)
    if part.crossed is None:
        return scores
    end_to_end = roots.apply("Transpose", perm=[1, 0, 2]).apply("Flatten", axis=1)
    return scores + end_to_end @ part.crossed.T


def _log_median(log_probs: Tensor, shares: np.ndarray) -> Tensor:
    """Take the weighted median of each class's probabilities, up to a constant factor."""
    graph = log_probs.graph
    ordered, order = graph.ops("TopK", 2, log_probs, [len(shares)], axis=0, largest=0)
    cumulative = graph.op("Gather", shares, order).apply("CumSum", 0)
    middle = [
        ordered.apply("GatherElements", (cumulative < level).cast(np.int64).sum(0), axis=0)
        for level in (_HALF, 1 - _HALF)
    ]
    return graph.concat(middle, 0).log_sum_exp(0, keep=False)


def _weighted(weights: np.ndarray, values: Tensor) -> Tensor:
    return (values * weights.reshape(-1, 1, 1)).sum(0, keep=False)


def _without(scores: Tensor, masked: Tensor | None) -> Tensor:
    return scores if masked is None else masked.choose(_LOW, scores)


# A small builder of graphs, with which the formulas above can be written much as they are in NumPy.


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
