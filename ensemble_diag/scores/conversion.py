"""Convert scores of a known kind to float32 logits, and raise zero probabilities to a floor."""

import math
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ensemble_diag._messages import advice_for, check_name, option, suggestion
from ensemble_diag.scores.arrays import as_array, count_rows

KINDS = ("auto", "logits", "probs", "log_probs", "percent")
COLUMNS = ("all", "first", "second")
PADDED = "padded"  # This provenance key says that the only zeros are the padding of shorter rows.
LOG_FLOOR = math.log(1e-12)
SUM_TOLERANCE = 0.02  # Probabilities in rounded text or float16 sum to 1 only roughly.
TOTAL_TOLERANCE = 0.05  # This is relative to a row total, and looser than the test that finds the total.


@dataclass(frozen=True)
class Reading:
    """How one model's scores are interpreted. A store records it, and a recipe applies it to new scores."""

    kind: str
    columns: str | None = None  # This is "all", or the "first" or "second" of two classes, if known.
    rescaled: bool = False  # Whether these are probabilities whose rows need not sum to 1.
    log_floor: float = LOG_FLOOR  # A zero probability is raised to the exponential of this.
    row_total: float | None = None  # The sum of the rescaled rows, if they all have the same one.
    normalized: bool | None = None  # Whether the logits were log-probabilities, if known.
    masks: bool = False  # Whether a zero rules its class out, as padding does. Fitting a recipe decides it.

    @property
    def is_one_column(self) -> bool:
        return self.columns in ("first", "second")

    @property
    def is_probability(self) -> bool:
        return self.kind in ("probs", "percent")

    def swapped(self) -> "Reading":
        """Return the reading of a single column after the two classes have changed places."""
        return replace(self, columns="second" if self.columns == "first" else "first")

    def agrees_with(self, other: "Reading") -> bool:
        """Return whether two readings are compatible.

        Log-probabilities of every class count as logits, and percentages count as probabilities.
        """
        if self.is_one_column and other.is_one_column and not self.is_probability:
            return self.kind == other.kind
        return self.is_probability == other.is_probability


def in_words(kind: str) -> str:
    """Name a kind for a message."""
    words = {"probs": "probabilities", "log_probs": "log-probabilities", "percent": "percentages"}
    return words.get(kind, kind)


# The option `kind=`: one kind for every model, or a dict of model name to kind.

Kind = str | Mapping[str, str]
OTHERS = "*"  # This key stands for the models that a dict does not name.


def check_kind(kind: Kind, models: Collection[str]) -> None:
    """Check the option `kind=`, and that a dict names only these models."""
    if not isinstance(kind, Mapping):
        check_name("kind", kind, KINDS)
        return
    for name, each in kind.items():
        check_name("kind", each, KINDS)
        if name != OTHERS and name not in models:
            raise ValueError(
                f"{option('kind')} names {name!r}, which is not one of the models. "
                f"{suggestion(name, map(str, models))}"
            )


def kind_of(kind: Kind, model: str) -> str:
    """Return the kind that the option `kind=` declares for one model."""
    return kind.get(model, kind.get(OTHERS, "auto")) if isinstance(kind, Mapping) else kind


def for_model(model: str, kind: str) -> str:
    """Write the option that declares one model's kind, for a message."""
    return advice_for(python=f"kind={ {model: kind}!r}", command=f"--kind {shlex.quote(f'{model}={kind}')}")


@dataclass(frozen=True)
class ModelLabel:
    """The phrase by which messages name a model, such as "'vgg' on split 'val'"."""

    phrase: str
    among_others: str | None = None  # The model's name, if the same call reads other models.

    def __str__(self) -> str:
        return self.phrase

    def kind(self, kind: str) -> str:
        """Write the option that declares this model's kind, for a message."""
        if self.among_others is None:
            return option("kind", kind)
        return f"{option('kind', kind)} (for this model alone, {for_model(self.among_others, kind)})"


# Converting scores to logits. Each row is converted independently, and a zero probability becomes -inf.
# The arrays are (model, example, column), and `owner` names each model for messages.

LARGEST = float(np.finfo(np.float32).max)
SLACK = SUM_TOLERANCE + 1e-6  # A sum of exactly 0.98 must pass in float32 too.

# People write these values for -inf to mask a class. Other values this low are real, as from naive Bayes.
_LEAST_FLOAT16 = -65504.0
MASK_VALUES = np.array([_LEAST_FLOAT16, -(2.0**31), -(2.0**32), *-(10.0 ** np.arange(9, 39))], np.float32)
LEAST_BFLOAT16 = -3.38e38  # This is rounded up, so that the least float32 and float64 also lie below it.


def as_matrix(given: Any, owner: str) -> np.ndarray:
    """Convert one model's scores to an (example, column) array of floats."""
    what = f"The scores of {owner}"
    values = as_array(given, what)
    if values.dtype.kind not in "fiub":
        raise ValueError(f"{what} must be real numbers, but have the type {values.dtype}.")
    if values.size == 0:
        raise ValueError(f"{what} are empty: their shape is {values.shape}.")
    if values.ndim not in (1, 2):
        raise ValueError(
            f"{what} have shape {values.shape}, but one model's scores are (example, class): "
            "a row for each example and a column for each class."
        )
    if values.dtype == np.float16 and not (values < np.inf).all():
        _check_numbers(values[None], [owner], "float16 overflows at 65,504: run the model again in float32.")
    return values.reshape(len(values), -1).astype(np.result_type(values.dtype, np.float32), copy=False)


def checked_values(values: np.ndarray, owner: Sequence[str | ModelLabel]) -> np.ndarray:
    """Refuse NaN and +inf, and replace the usual stand-ins for a masked class by -inf."""
    if values.min() > _LEAST_FLOAT16 and values.max() <= LARGEST:  # A NaN also makes this false.
        return values
    _check_numbers(values, owner, "Predict those examples again, or leave them out for every model.")
    masked = (values <= LEAST_BFLOAT16) | np.isin(
        np.maximum(values, -LARGEST).astype(np.float32), MASK_VALUES
    )
    return np.where(masked, -np.inf, values)


def to_logits(values: np.ndarray, reading: Reading, owner: Sequence[ModelLabel]) -> np.ndarray:
    """Convert the result of `checked_values` to a new array with a logit for every class."""
    if reading.is_probability:
        logits = _log_of_probabilities(values, reading, owner)
    else:
        if reading.kind == "log_probs" and values.max() > SUM_TOLERANCE:
            positive = (values > SUM_TOLERANCE).any(-1)
            _refuse(
                positive,
                owner,
                f"are declared log-probabilities, but go up to {values.max():.4g}",
                "Log-probabilities are never positive: if these are logits, pass "
                f"{owner[_first(positive)].kind('logits')}.",
            )
        logits = _with_other_class(values, reading) if values.shape[-1] == 1 else values
        if logits.min() == -np.inf:
            _check_some_class_is_possible(logits.max(-1) == -np.inf, owner)
    return np.array(logits, dtype=np.float32, order="C")


def _log_of_probabilities(values: np.ndarray, reading: Reading, owner: Sequence[ModelLabel]) -> np.ndarray:
    """Check probabilities, normalise each row, and take the logarithm."""
    given = values / np.float64(100) if reading.kind == "percent" else values.astype(np.float64, copy=False)
    if values.shape[-1] == 1:
        if given.min() < -SLACK or given.max() > 1 + SLACK:
            _refuse_range((given < -SLACK) | (given > 1 + SLACK), values, reading, owner)
        given = _in_class_order(1 - given, given, reading)
    lowest = given.min()
    probabilities = np.maximum(given, 0) if lowest < 0 else given
    totals = probabilities.sum(-1, keepdims=True)
    if lowest < 0 and (negative := given < -SLACK * np.maximum(totals, 1)).any():
        _refuse_range(negative, values, reading, owner)
    if np.abs(totals - 1).max() > SLACK:
        _check_some_class_is_possible(totals[..., 0] == 0, owner)
        if (odd := have_other_totals(given, reading)).any():
            own, total = owner[_first(odd)], reading.row_total or (100 if reading.kind == "percent" else 1)
            _refuse(
                odd,
                owner,
                f"are declared {in_words(reading.kind)}, but do not sum to {total:.4g}",
                f"To divide each row by its sum, pass {own.kind('probs')}. If they are logits, pass "
                f"{own.kind('logits')}.",
            )
    probabilities = probabilities / totals
    with nullcontext() if lowest > 0 else np.errstate(divide="ignore"):  # errstate is slow.
        return np.log(probabilities, out=probabilities)


def have_other_totals(probabilities: np.ndarray, reading: Reading) -> np.ndarray:
    """Mark the rows that sum neither to 1 nor to the total that the reading allows."""
    sums = probabilities.sum(-1)
    odd: np.ndarray = np.abs(sums - 1) > SLACK
    if reading.row_total is None:
        return odd & (not reading.rescaled)
    return odd & (np.abs(sums / reading.row_total - 1) > TOTAL_TOLERANCE)


def _with_other_class(column: np.ndarray, reading: Reading) -> np.ndarray:
    """Expand one column of log-odds or log-probabilities to the logits of two classes."""
    if reading.kind == "logits":
        return _in_class_order(np.zeros_like(column), column, reading)
    with np.errstate(divide="ignore"):
        return _in_class_order(np.log(-np.expm1(np.minimum(column, 0, dtype=np.float64))), column, reading)


def _in_class_order(other: np.ndarray, own: np.ndarray, reading: Reading) -> np.ndarray:
    return np.concatenate([own, other] if reading.columns == "first" else [other, own], axis=-1)


def _check_numbers(values: np.ndarray, owner: Sequence[str | ModelLabel], advice: str) -> None:
    rows = values.reshape(*values.shape[:2], -1)
    _refuse(np.isnan(rows).any(-1), owner, "hold NaN", advice)
    _refuse(np.isposinf(rows).any(-1), owner, "hold +inf", advice)
    _refuse((rows > LARGEST).any(-1), owner, "hold numbers too large for float32", advice)


def _check_some_class_is_possible(all_zero: np.ndarray, owner: Sequence[ModelLabel]) -> None:
    _refuse(
        all_zero,
        owner,
        "give every class a probability of zero (a logit of -inf)",
        "If those examples were never predicted, predict them, or leave them out for every model.",
    )


def _refuse_range(
    outside: np.ndarray, values: np.ndarray, reading: Reading, owner: Sequence[ModelLabel]
) -> None:
    """Raise the error for declared probabilities that lie outside their range."""
    at = _first(outside.any(-1))
    own, advice = values[at], f"If they are logits, pass {owner[at].kind('logits')}."
    if own.shape[1] == 1 and own.max() > 1 and own.min() >= -SLACK * own.max():
        scaled = "Divide them by their scale"
        if own.max() <= 102:
            scaled = f"For percentages pass {owner[at].kind('percent')}"
        advice = f"{scaled}: one column does not show its scale. {advice}"
    fault = f"are declared {in_words(reading.kind)}, but run from {own.min():.4g} to {own.max():.4g}"
    _refuse(outside.any(-1), owner, f"{fault}, and are out of range", advice)


def _first(faulty: Any) -> int:
    """Return the position of the first model that has a faulty row."""
    return int(faulty.any(-1).argmax())


def _refuse(faulty: Any, owner: Sequence[str | ModelLabel], fault: str, advice: str) -> None:
    """Raise an error that names the first model with a faulty row, if there is one."""
    for rows, name in zip(faulty, owner, strict=True):
        if rows.any():
            raise ValueError(f"The scores of {name} {fault} in {count_rows(rows)}. {advice}")


# Zero probabilities: raised to a floor for the store, and found there again for a recipe.

# A stored zero lies this far below every real value, in nats, so that the two can be told apart.
GAP = 2e-7
# For the engine, a masked class lies this far below its row, so it has probability 0 at temperatures to 100.
_MASK_DEPTH = 1e4
_LEAST_LOGIT = -1e30


def floored(logits: np.ndarray) -> tuple[np.ndarray, float | None]:
    """Raise each -inf to a floor below every real score of the model. Also return the log of that floor."""
    if logits.min() > -np.inf:
        return logits, None
    zero, normaliser = np.isneginf(logits), _normaliser(logits)
    log_floor = float(np.min(logits - normaliser, where=~zero, initial=LOG_FLOOR))
    level = (normaliser + log_floor - GAP).astype(np.float32)
    rounded_up = level - normaliser >= log_floor - GAP * 0.75
    level[rounded_up] = np.nextafter(level[rounded_up], np.float32(-np.inf))
    return np.where(zero, level, logits), log_floor


def restore_zeros(logits: np.ndarray, below: float) -> None:
    """Undo `floored` in place, taking any log-probability under `below` for a zero."""
    logits[logits - _normaliser(logits) < below] = -np.inf


def floored_by_row(logits: np.ndarray, log_floor: np.ndarray) -> np.ndarray:
    """Raise each -inf to a known floor, but never above a real value in the same row."""
    zero = logits == -np.inf
    least = logits.min(-1, keepdims=True, where=~zero, initial=np.inf)
    return np.where(zero, np.minimum(least, _normaliser(logits) + log_floor), logits)


def finite_logits(logits: np.ndarray) -> np.ndarray:
    """Replace each -inf by a logit so low that its class stays masked, since the engine needs finite ones."""
    if logits.min() > _LEAST_LOGIT:
        return logits
    masked, logits = logits == -np.inf, np.maximum(logits, _LEAST_LOGIT)
    least = logits.min(-1, keepdims=True, where=~masked, initial=np.inf)
    return np.where(masked, least - _MASK_DEPTH, logits)


def _normaliser(logits: np.ndarray) -> np.ndarray:
    top = logits.max(-1, keepdims=True).astype(np.float64)
    return top + np.log(np.exp(logits - top).sum(-1, keepdims=True))
