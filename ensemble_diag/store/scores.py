"""Checks of scores: logits, probabilities or log-probabilities in, finite float32 logits out."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ensemble_diag._messages import check_name
from ensemble_diag.scores.arrays import as_array, count_rows, is_whole
from ensemble_diag.store.limits import check_fits, check_limits

KINDS = ("auto", "logits", "probs", "log_probs")
LOG_FLOOR = float(np.log(1e-12))
SUM_TOLERANCE = 0.02  # rounded text and float16 sum to 1 only roughly
ROUNDING = 1e-6  # float32 arithmetic leaves a probability this far outside [0, 1]
LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class Scores:
    """Logits in a new array, and what was done to make them."""

    logits: np.ndarray
    kind: str
    floor: float | None = None  # the probability that zeros were raised to
    unnormalised: bool = False  # declared probabilities whose rows were far from summing to 1


def checked_scores(given: Any, kind: str, whose: str) -> Scores:
    """Turn one model's scores into logits. `whose` reads like "'resnet' on split 'test'"."""
    check_name("kind", kind, KINDS)
    what = f"The scores of {whose}"
    shape: tuple[int, ...] = getattr(given, "shape", ())
    if len(shape) == 2:  # before a lazy array is read
        check_limits(f"The array of {whose}", examples=shape[0], classes=shape[1])
        check_fits(f"The array of {whose}", shape)
    values = _matrix(given, what)
    _check_numbers(values, what)
    if values.shape[1] == 1:
        kind = _detect_binary_kind(values, what) if kind == "auto" else kind
        values = _with_first_class(values, kind)
    if kind == "auto":
        kind = _detect_kind(values, what)
    if kind == "log_probs" and values.max() > SUM_TOLERANCE:
        raise ValueError(
            f"{what} were declared log-probabilities, but go up to {values.max():.4g}. "
            'Log-probabilities are never positive: if these are logits, pass kind="logits".'
        )
    unnormalised = kind == "probs" and not _sums_to_one(values).all()
    if kind == "probs":
        values = _log_of_probabilities(values, what)
    values, floor = _floored(values, what)
    return Scores(np.array(values, dtype=np.float32, order="C"), kind, floor, unnormalised)


def _matrix(given: Any, what: str) -> np.ndarray:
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
    return values.reshape(len(values), -1).astype(np.result_type(values.dtype, np.float32), copy=False)


def _detect_binary_kind(column: np.ndarray, what: str) -> str:
    """One column is the score of the second of two classes."""
    if is_whole(column).all():
        raise ValueError(
            f"{what} are one column of whole numbers: one class, or predicted classes. Scores for at least "
            "two classes are needed. If these are the scores of the second of two classes, say so with "
            'kind="probs" or kind="logits".'
        )
    if _in_unit_interval(column):
        return "probs"
    if column.max() <= 0:
        raise ValueError(
            f"{what} are one column with no positive value, which is ambiguous. "
            'Say what it is with kind="logits" or kind="log_probs".'
        )
    return "logits"


def _with_first_class(second: np.ndarray, kind: str) -> np.ndarray:
    second = second.astype(np.float64)
    if kind == "logits":
        return np.hstack([np.zeros_like(second), second])
    with np.errstate(divide="ignore"):
        first = 1 - second if kind == "probs" else np.log(-np.expm1(np.minimum(second, 0)))
    return np.hstack([first, second])


def _check_numbers(values: np.ndarray, what: str) -> None:
    if values.min() >= -LARGEST and values.max() <= LARGEST:  # false for NaN too
        return
    faults = {
        "NaN": np.isnan(values),
        "+inf": np.isposinf(values),
        "numbers too large for float32": np.isfinite(values) & (np.abs(values) > LARGEST),
    }
    for fault, found in faults.items():
        if found.any():
            raise ValueError(
                f"{what} hold {fault} in {count_rows(found.any(axis=1))}. Nothing was added. "
                "If the model ran in float16, run it again in float32."
            )


def _in_unit_interval(values: np.ndarray) -> bool:
    return bool(values.min() >= -ROUNDING and values.max() <= 1 + ROUNDING)


def _sums_to_one(values: np.ndarray) -> np.ndarray:
    return np.abs(values.sum(axis=1, dtype=np.float64) - 1) <= SUM_TOLERANCE + ROUNDING


def _detect_kind(values: np.ndarray, what: str) -> str:
    if not _in_unit_interval(values):
        _check_no_column_counts(values, what)
        return "logits"
    stray = ~_sums_to_one(values)
    if stray.any():
        raise ValueError(
            f"{what} are ambiguous: all lie in [0, 1], like probabilities, but {count_rows(stray)} "
            'do not sum to 1. Say what they are with kind="logits" or kind="probs".'
        )
    return "probs"


def _check_no_column_counts(values: np.ndarray, what: str) -> None:
    """Labels or ids that were stacked beside the scores would pass for one more class."""
    sample = values[:: max(len(values) // 200, 1)]
    whole = is_whole(sample)
    counts = whole.all(axis=0) & (sample != sample[0]).any(axis=0)
    if len(sample) >= 30 and counts.any() and not counts.all() and whole[:, ~counts].mean() < 0.1:
        raise ValueError(
            f"{what} have only whole numbers in column {counts.argmax():,}, as labels or ids would. Leave it "
            'out (for files, with score_columns=), or pass kind="logits" if it holds scores too.'
        )


def _log_of_probabilities(values: np.ndarray, what: str) -> np.ndarray:
    if not _in_unit_interval(values):
        raise ValueError(
            f"{what} were declared probabilities, but run from {values.min():.4g} to {values.max():.4g}, "
            'outside [0, 1]. If they are not probabilities, pass kind="logits" or kind="log_probs".'
        )
    probabilities = np.maximum(values, 0, dtype=np.float64)
    totals = probabilities.sum(axis=1, keepdims=True)
    np.divide(probabilities, totals, out=probabilities, where=totals > 0)
    with np.errstate(divide="ignore"):
        return np.log(probabilities, out=probabilities)


def _floored(logits: np.ndarray, what: str) -> tuple[np.ndarray, float | None]:
    """Raise each -inf to the floor, which is never above a probability that the model really gave."""
    if logits.min() > -np.inf:
        return logits, None
    zero = np.isneginf(logits)
    if (hopeless := np.isneginf(logits.max(axis=1))).any():
        raise ValueError(
            f"{what} give every class a probability of zero (a logit of -inf) in {count_rows(hopeless)}. "
            "Each row needs a class that is possible."
        )
    normaliser = np.logaddexp.reduce(logits, axis=1, keepdims=True, dtype=np.float64)
    log_floor = np.min(logits - normaliser, where=~zero, initial=LOG_FLOOR)
    raised = np.maximum(normaliser + log_floor, -LARGEST)
    return np.where(zero, raised, logits), float(np.exp(log_floor))
