"""Checks of labels: any of the forms that people keep them in, to column positions."""

import re
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import option, suggestion
from ensemble_diag.scores.arrays import as_array, count_rows, is_whole

_IGNORED = -100  # in torch and Hugging Face
_HIDDEN = (-1, _IGNORED)  # what public test sets have in place of labels
_MULTI_LABEL = "Multi-label data, where an example may have several classes or none, is not supported."
_REGRESSION = "Regression is not supported."


def check_task(given: Any, n_columns: int, whose: str) -> None:
    """Refuse the targets of another task, before its outputs are taken for faulty scores."""
    what = f"The labels of {whose}"
    rows = given.tolist() if isinstance(given, pd.Series | np.ndarray) and given.dtype == object else given
    listed = isinstance(rows, list | tuple) and all(isinstance(row, list | tuple | set) for row in rows)
    if listed and (len(set(map(len, rows))) > 1 or any(isinstance(row, set) for row in rows)):
        raise ValueError(
            f"{what} are collections of classes. {_MULTI_LABEL} Give one class for each example."
        )
    labels = as_array(given, what)
    if labels.dtype.kind not in "fiub" or not labels.size:
        return
    if labels.ndim == 2 and labels.shape[1] > 1:
        _check_one_hot(labels, what)
        return
    labels = labels.ravel()
    if (fractional := ~is_whole(labels) & np.isfinite(labels)).any():
        raise ValueError(
            f"{what} are not whole numbers in {count_rows(fractional)}, such as {labels[fractional][0]}. "
            f"Every example needs a class number or a class name. {_REGRESSION}"
        )
    if n_columns == 1 and (n_values := len(np.unique(labels))) > 5:
        raise ValueError(
            f"{what} take {n_values:,} values, which is out of range: one column of scores stands for two "
            f"classes. Give a score for every class. {_REGRESSION}"
        )


def _check_one_hot(labels: np.ndarray, what: str) -> None:
    stray = ((labels == 1).sum(axis=1) != 1) | ((labels != 0).sum(axis=1) != 1)
    if not stray.any():
        return
    if np.isin(labels, (0, 1)).all():
        advice = _MULTI_LABEL
    elif labels.min() >= 0 and (is_whole(labels).all() or np.allclose(labels.sum(axis=1), 1, atol=0.02)):
        advice = "For soft labels or vote counts, pass labels.argmax(axis=1)."
    else:
        advice = _REGRESSION
    raise ValueError(
        f"{what} are not one-hot in {count_rows(stray)}. Each example needs exactly one true class. {advice}"
    )


def checked_labels(given: Any, n_rows: int, classes: list[str], base: int | None, whose: str) -> np.ndarray:
    """Labels as int32 positions in `classes`, the names of the columns of the scores they came with."""
    if base not in (None, 0, 1):
        raise ValueError(f"label_base is the number of the first class, 0 or 1, not {base!r}.")
    what = f"The labels of {whose}"
    labels = as_array(given, what)
    if labels.ndim not in (1, 2) or labels.dtype.kind not in "fiubU":
        raise ValueError(
            f"{what} must be an array of class numbers or names, one for each example, "
            f"but have shape {labels.shape} and type {labels.dtype}."
        )
    if len(labels) != n_rows:
        advice = (
            f" If each row is a class, pass {option('axes', 'class,example')}."
            if len(labels) == len(classes)
            else ""
        )
        raise ValueError(
            f"The scores of {whose} have {n_rows:,} rows, but there are {len(labels):,} labels. "
            f"Give one label for each row, with examples along the first axis of the scores.{advice}"
        )
    if labels.ndim == 2 and labels.shape[1] != 1:
        return _from_one_hot(labels, len(classes), what).astype(np.int32)
    labels = labels.ravel()
    if labels.dtype.kind == "U":
        return _from_names(labels, classes, what).astype(np.int32)
    if labels.dtype.kind == "b":
        return _from_booleans(labels, classes, what).astype(np.int32)
    return _from_numbers(labels, classes, base, what).astype(np.int32)


def _from_one_hot(labels: np.ndarray, n_classes: int, what: str) -> np.ndarray:
    if labels.shape[1] != n_classes or labels.dtype.kind == "U":
        raise ValueError(
            f"{what} have shape {labels.shape}. Give one label for each example, "
            f"or one-hot rows of {n_classes:,} numbers."
        )
    _check_one_hot(labels, what)
    return labels.argmax(axis=1)


def _from_names(labels: np.ndarray, classes: list[str], what: str) -> np.ndarray:
    positions = pd.Index(classes).get_indexer(labels)
    if (unknown := positions < 0).any():
        words = unknown & np.isnan(pd.to_numeric(labels, errors="coerce"))
        unknown = words if words.any() else unknown  # one word makes text of the numbers beside it
        name = str(labels[unknown][0])
        if unknown.all() and name in map(str, _HIDDEN) and (labels == name).all():
            raise _unlabelled(name, what)
        if len(parts := re.split(r"[\s,;|]+", name.strip("[]() "))) > 1 and set(parts) <= set(classes):
            raise ValueError(
                f"{what} hold several classes in row {unknown.argmax():,}: {name!r}. {_MULTI_LABEL}"
            )
        raise ValueError(
            f"{what} hold {name!r} (row {unknown.argmax():,}), which is not a class. "
            f"{suggestion(name, classes)} {option('classes')} names the columns of the scores, in order."
        )
    return positions


def _from_booleans(labels: np.ndarray, classes: list[str], what: str) -> np.ndarray:
    if len(classes) != 2:
        raise ValueError(f"{what} are booleans, but there are {len(classes):,} classes. Give class numbers.")
    return ~labels if classes == ["True", "False"] else labels


def _from_numbers(labels: np.ndarray, classes: list[str], base: int | None, what: str) -> np.ndarray:
    if np.isnan(labels).all():
        raise _unlabelled("NaN", what)
    if (broken := ~is_whole(labels)).any():
        raise ValueError(
            f"{what} are not whole numbers in {count_rows(broken)}, such as {labels[broken][0]}. "
            "Every example needs a class number or a class name."
        )
    first = base or 0
    outside = (labels < first) | (labels >= first + len(classes))
    by_name = _match_numeric_names(labels, classes) if base is None else None
    if by_name is None:
        if labels[0] in _HIDDEN and (labels == labels[0]).all():
            raise _unlabelled(int(labels[0]), what)
        if len(classes) == 2 and base is None and np.array_equal(np.unique(labels), [-1, 1]):
            return labels > 0
        if outside.any():
            raise _out_of_range(labels, outside, len(classes), base, what)
        return labels.astype(np.int64) - first
    if not outside.any() and (by_name != labels).any():
        raise ValueError(
            f"{what} are ambiguous: the classes are named by numbers, so a label could be a name or a column "
            f"position. For names pass labels.astype(str); for positions pass {option('label_base', 0)}."
        )
    return by_name


def _unlabelled(mark: object, what: str) -> ValueError:
    return ValueError(
        f"{what} are all {mark}, so the split is unlabelled, as public test sets often are. Add the scores "
        f"without labels: leave out {option('labels')}, ignore a file's own with "
        f"{option('label_column', '')}, and of a trainer's output pass only .predictions. Predictions and "
        "diversity need none."
    )


def _match_numeric_names(labels: np.ndarray, classes: list[str]) -> np.ndarray | None:
    """Positions of the labels read as class names such as "10" and "20", if all of them can be."""
    numbers = pd.Index(pd.to_numeric(classes, errors="coerce"), dtype=np.float64)
    if numbers.hasnans or not numbers.is_unique:
        return None
    positions = numbers.get_indexer(labels.astype(np.float64))
    return positions if positions.min() >= 0 else None


def _out_of_range(
    labels: np.ndarray, outside: np.ndarray, n_classes: int, base: int | None, what: str
) -> ValueError:
    if base != 1 and labels.min() >= 1 and labels.max() == n_classes:
        return ValueError(
            f"{what} look 1-based: they run from {int(labels.min())} to {n_classes}, for {n_classes} "
            f"classes. If they count from 1, pass {option('label_base', 1)}."
        )
    if (ignored := labels == _IGNORED).any():
        return ValueError(
            f"{what} are {_IGNORED}, the usual mark of an example to ignore, in {count_rows(ignored)}. "
            "Leave those rows out of the scores and the labels, or put them in a split without labels."
        )
    first = base or 0
    return ValueError(
        f"{what} are out of range in {count_rows(outside)}, such as {int(labels[outside][0])}. "
        f"The scores have {n_classes:,} columns, so labels run from {first} to {first + n_classes - 1}. "
        "Check that labels and scores belong together, and leave out rows that have no label."
    )
