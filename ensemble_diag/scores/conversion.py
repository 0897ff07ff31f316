"""From scores of a known kind to float32 logits. Each row is converted alone, and a zero becomes -inf.

Arrays are (model, example, column), and `whose` has a phrase for each model, such as "'vgg' on split 'val'".
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from ensemble_diag.scores.arrays import as_array, count_rows
from ensemble_diag.scores.declaring import Whose
from ensemble_diag.scores.reading import SUM_TOLERANCE, TOTAL_TOLERANCE, Reading, in_words

LARGEST = float(np.finfo(np.float32).max)
SLACK = SUM_TOLERANCE + 1e-6  # so that a sum of exactly 0.98 passes in float32 too

# What people write for -inf to mask a class. Other values this low are real, as naive Bayes gives them.
_LEAST_FLOAT16 = -65504.0
_MASKS = np.array([_LEAST_FLOAT16, -(2.0**31), -(2.0**32), *-(10.0 ** np.arange(9, 39))], np.float32)
_LEAST_BFLOAT16 = -3.38e38  # rounded up; the least float32 and float64 lie below it


def as_matrix(given: Any, whose: str) -> np.ndarray:
    """One model's scores as (example, column) floats."""
    what = f"The scores of {whose}"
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
        _check_numbers(values[None], [whose], "float16 overflows at 65,504: run the model again in float32.")
    return values.reshape(len(values), -1).astype(np.result_type(values.dtype, np.float32), copy=False)


def checked_values(values: np.ndarray, whose: Sequence[str | Whose]) -> np.ndarray:
    """The scores with masks as -inf, once they are known to hold no NaN or +inf."""
    if values.min() > _LEAST_FLOAT16 and values.max() <= LARGEST:  # false for NaN too
        return values
    _check_numbers(values, whose, "Predict those examples again, or leave them out for every model.")
    masked = (values <= _LEAST_BFLOAT16) | np.isin(np.maximum(values, -LARGEST).astype(np.float32), _MASKS)
    return np.where(masked, -np.inf, values)


def to_logits(values: np.ndarray, reading: Reading, whose: Sequence[Whose]) -> np.ndarray:
    """Logits for every class, in a new array, from what `checked_values` gave."""
    if reading.is_probability:
        logits = _log_of_probabilities(values, reading, whose)
    else:
        if reading.kind == "log_probs" and values.max() > SUM_TOLERANCE:
            positive = (values > SUM_TOLERANCE).any(-1)
            _refuse(
                positive,
                whose,
                f"are declared log-probabilities, but go up to {values.max():.4g}",
                "Log-probabilities are never positive: if these are logits, pass "
                f"{whose[_first(positive)].kind('logits')}.",
            )
        logits = _with_other_class(values, reading) if values.shape[-1] == 1 else values
        if logits.min() == -np.inf:
            _check_some_class_is_possible(logits.max(-1) == -np.inf, whose)
    return np.array(logits, dtype=np.float32, order="C")


def _log_of_probabilities(values: np.ndarray, reading: Reading, whose: Sequence[Whose]) -> np.ndarray:
    given = values / np.float64(100) if reading.kind == "percent" else values.astype(np.float64, copy=False)
    if values.shape[-1] == 1:
        if given.min() < -SLACK or given.max() > 1 + SLACK:
            _refuse_range((given < -SLACK) | (given > 1 + SLACK), values, reading, whose)
        given = _in_class_order(1 - given, given, reading)
    lowest = given.min()
    probabilities = np.maximum(given, 0) if lowest < 0 else given
    totals = probabilities.sum(-1, keepdims=True)
    if lowest < 0 and (negative := given < -SLACK * np.maximum(totals, 1)).any():
        _refuse_range(negative, values, reading, whose)
    if np.abs(totals - 1).max() > SLACK:
        _check_some_class_is_possible(totals[..., 0] == 0, whose)
        if (odd := have_other_totals(given, reading)).any():
            own, total = whose[_first(odd)], reading.row_total or (100 if reading.kind == "percent" else 1)
            _refuse(
                odd,
                whose,
                f"are declared {in_words(reading.kind)}, but do not sum to {total:.4g}",
                f"To divide each row by its sum, pass {own.kind('probs')}. If they are logits, pass "
                f"{own.kind('logits')}.",
            )
    probabilities = probabilities / totals
    with nullcontext() if lowest > 0 else np.errstate(divide="ignore"):  # errstate is slow beside one row
        return np.log(probabilities, out=probabilities)


def have_other_totals(shares: np.ndarray, reading: Reading) -> np.ndarray:
    """Which rows sum neither to 1 nor to what the reading allows."""
    sums = shares.sum(-1)
    odd: np.ndarray = np.abs(sums - 1) > SLACK
    if reading.row_total is None:
        return odd & (not reading.rescaled)
    return odd & (np.abs(sums / reading.row_total - 1) > TOTAL_TOLERANCE)


def _with_other_class(column: np.ndarray, reading: Reading) -> np.ndarray:
    if reading.kind == "logits":
        return _in_class_order(np.zeros_like(column), column, reading)
    with np.errstate(divide="ignore"):
        return _in_class_order(np.log(-np.expm1(np.minimum(column, 0, dtype=np.float64))), column, reading)


def _in_class_order(other: np.ndarray, own: np.ndarray, reading: Reading) -> np.ndarray:
    return np.concatenate([own, other] if reading.columns == "first" else [other, own], axis=-1)


def _check_numbers(values: np.ndarray, whose: Sequence[str | Whose], advice: str) -> None:
    rows = values.reshape(*values.shape[:2], -1)
    _refuse(np.isnan(rows).any(-1), whose, "hold NaN", advice)
    _refuse(np.isposinf(rows).any(-1), whose, "hold +inf", advice)
    _refuse((rows > LARGEST).any(-1), whose, "hold numbers too large for float32", advice)


def _check_some_class_is_possible(hopeless: np.ndarray, whose: Sequence[Whose]) -> None:
    _refuse(
        hopeless,
        whose,
        "give every class a probability of zero (a logit of -inf)",
        "If those examples were never predicted, predict them, or leave them out for every model.",
    )


def _refuse_range(outside: np.ndarray, values: np.ndarray, reading: Reading, whose: Sequence[Whose]) -> None:
    at = _first(outside.any(-1))
    own, advice = values[at], f"If they are logits, pass {whose[at].kind('logits')}."
    if own.shape[1] == 1 and own.max() > 1 and own.min() >= -SLACK * own.max():
        scaled = (
            f"For percentages pass {whose[at].kind('percent')}"
            if own.max() <= 102
            else "Divide them by their scale"
        )
        advice = f"{scaled}: one column does not show its scale. {advice}"
    fault = f"are declared {in_words(reading.kind)}, but run from {own.min():.4g} to {own.max():.4g}"
    _refuse(outside.any(-1), whose, f"{fault}, and are out of range", advice)


def _first(faulty: Any) -> int:
    """The first model that has a faulty row."""
    return int(faulty.any(-1).argmax())


def _refuse(faulty: Any, whose: Sequence[str | Whose], fault: str, advice: str) -> None:
    """Name the first model that has a faulty row, if any has."""
    for rows, name in zip(faulty, whose, strict=True):
        if rows.any():
            raise ValueError(f"The scores of {name} {fault} in {count_rows(rows)}. {advice}")
