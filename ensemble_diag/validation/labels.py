"""Convert labels of any usual form to column positions, and settle the class order and the positive class."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option, suggestion, warn
from ensemble_diag.records import Axes, Predictions
from ensemble_diag.scores.arrays import as_array, count_rows, is_whole
from ensemble_diag.validation.axes import transposed_advice

_IGNORED = -100  # PyTorch and Hugging Face ignore examples with this label.
_HIDDEN = (-1, _IGNORED)  # Public test sets have these in place of labels.
_MULTI_LABEL = "Multi-label data, where an example may have several classes or none, is not supported."
_REGRESSION = "Regression is not supported."


def check_task(given: Any, n_columns: int, owner: str) -> None:
    """Refuse the targets of another task, before its outputs are taken for faulty scores."""
    what = f"The labels of {owner}"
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


def checked_labels(given: Any, n_rows: int, classes: list[str], base: int | None, owner: str) -> np.ndarray:
    """Convert labels to int32 positions in `classes`, which names the columns of their scores."""
    if base not in (None, 0, 1):
        raise ValueError(f"label_base is the number of the first class, 0 or 1, not {base!r}.")
    what = f"The labels of {owner}"
    labels = as_array(given, what)
    if labels.ndim not in (1, 2) or labels.dtype.kind not in "fiubU":
        raise ValueError(
            f"{what} must be an array of class numbers or names, one for each example, "
            f"but have shape {labels.shape} and type {labels.dtype}."
        )
    if len(labels) != n_rows:
        advice = transposed_advice() if len(labels) == len(classes) else ""
        raise ValueError(
            f"The scores of {owner} have {n_rows:,} rows, but there are {len(labels):,} labels. "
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


def label_type(given: Any) -> str | None:
    """Say whether a vector of labels holds "number", "bool" or "text". It is None for any other labels."""
    labels = np.empty((0, 0)) if given is None else as_array(given, "The labels")
    if labels.shape[1:] not in ((), (1,)):
        return None
    return {"b": "bool", "U": "text"}.get(labels.dtype.kind, "number")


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
        unknown = words if words.any() else unknown  # One word turns the numbers into text too.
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
    """Convert numeric labels, which may be positions counted from `base`, class names, or -1 and 1."""
    if np.isnan(labels).all():
        raise _unlabelled("NaN", what)
    if (broken := ~is_whole(labels)).any():
        raise ValueError(
            f"{what} are not whole numbers in {count_rows(broken)}, such as {labels[broken][0]}. "
            "Every example needs a class number or a class name."
        )
    first = base or 0
    outside = (labels < first) | (labels >= first + len(classes))
    are_numbered = classes == [str(position) for position in range(len(classes))]
    by_name = _match_numeric_names(labels, classes) if base is None and not are_numbered else None
    if by_name is None:
        if labels[0] in _HIDDEN and (labels == labels[0]).all():
            raise _unlabelled(int(labels[0]), what)
        if not outside.any():
            return labels.astype(np.int64) - first
        if len(classes) == 2 and base is None and np.array_equal(np.unique(labels), [-1, 1]):
            return labels > 0
        raise _out_of_range(labels, outside, len(classes), base, what)
    if not outside.any() and (by_name != labels).any():
        raise ValueError(
            f"{what} are ambiguous: the classes are named by numbers, so a label could be a name or a column "
            f"position. For names pass labels.astype(str); for positions pass {option('label_base', 0)}."
        )
    return by_name


def _unlabelled(mark: object, what: str) -> ValueError:
    """Build the error for labels that are all one placeholder."""
    return ValueError(
        f"{what} are all {mark}, so the split is unlabelled, as public test sets often are. Add the scores "
        f"without labels: leave out {option('labels')}, ignore a file's own with "
        f"{option('label_column', '')}, and of a trainer's output pass only .predictions. Predictions and "
        "diversity need none."
    )


def _match_numeric_names(labels: np.ndarray, classes: list[str]) -> np.ndarray | None:
    """Read the labels as class names such as "10" and "20", or return None if some are not."""
    numbers = pd.Index(pd.to_numeric(classes, errors="coerce"), dtype=np.float64)
    if numbers.hasnans or not numbers.is_unique:
        return None
    positions = numbers.get_indexer(labels.astype(np.float64))
    return positions if positions.min() >= 0 else None


def _out_of_range(
    labels: np.ndarray, outside: np.ndarray, n_classes: int, base: int | None, what: str
) -> ValueError:
    """Build the error for labels that are out of range, with the likeliest cause."""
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


# The order of the classes.

_MOST_SHOWN = 12


def category_order(labels: Any) -> tuple[str, ...]:
    """Return the categories of labels that are an ordered Categorical, or else an empty tuple."""
    dtype = getattr(labels, "dtype", None)
    return (
        tuple(map(str, dtype.categories)) if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered else ()
    )


def in_category_order(classes: list[str] | None, categories: Sequence[str]) -> list[str] | None:
    """Return the classes in the order of the categories, or None if that is incomplete or no change."""
    ranked = _among(categories, classes or ())
    return ranked if classes and len(ranked) == len(classes) and ranked != classes else None


def warn_of_categories(classes: list[str], categories: Sequence[str]) -> None:
    """Warn if ordered categories rank the classes differently from the store."""
    if _among(categories, classes) != _among(classes, categories):
        warn(
            f"The labels are categories in the order {listing(categories)}, but the classes stay in the "
            f"order {listing(classes)}, which quadratic_kappa follows. To set it, give {option('classes')} "
            "with a new store's first model."
        )


def warn_of_renaming(own: Sequence[str], new: Sequence[str], advice: str) -> None:
    """Warn that classes are renamed by position, unless the old names only number the columns."""
    only_numbered = len({re.sub(r"\d+", "0", name) for name in own}) == 1
    if len(own) != len(new) or only_numbered or list(own) == list(new):
        return
    pairs = [f"{old!r} as {name!r}" for old, name in zip(own, new, strict=True)]
    more = f" and {len(pairs) - _MOST_SHOWN:,} more" if len(pairs) > _MOST_SHOWN else ""
    warn(
        f"{option('classes')} renames the columns from the left, and moves none: "
        f"{', '.join(pairs[:_MOST_SHOWN])}{more}. If a pair is wrong, list the new names in the columns' "
        f"order. {advice}"
    )


def _among(names: Sequence[str], others: Sequence[str]) -> list[str]:
    known = set(others)
    return [name for name in names if name in known]


# Finding the class that a heading or a word names, as for a lone column of scores.

_WORDS = (
    "p|pr|probs?|probas?|probability|probabilities|preds?|predict|predicted|predictions?|scores?|logits?"
    "|log|odds|pct|percent|conf|confidence|oof|class|label|target|y|is|of|for"
)
_SEPARATOR = r"[\s_.:=()\[\]'\"]"
_BEFORE = re.compile(rf"({_WORDS})({_SEPARATOR}{{1,3}}|-(?!\d)|(?=-?\d))")
_AFTER = re.compile(rf"({_SEPARATOR}|-)({_WORDS})$")
_UNNAMED = {"0": 0, "1": 1, "-1": 0, "false": 0, "true": 1, "no": 0, "yes": 1, "neg": 0, "negative": 0}
_POSITIVE = frozenset(("true", "yes", "positive", "pos"))
_NEGATIVE = frozenset(("false", "no", "negative", "neg", "0", "-1"))
_PAIRS = (("n", "y"), ("f", "t"))  # A single letter counts only together with its opposite.
_NEGATION = r"(not|non|no)[ -]?"


def named_class(heading: str | None, classes: Sequence[str] | None, base: int | None = None) -> int | None:
    """Return the position of the class that a heading such as "prob_cat" or "p0" names, or None."""
    if heading is None or heading == "0":  # pandas calls any single unnamed column 0.
        return None
    readings = [heading[:200].lower().strip()]
    while (word := _BEFORE.match(readings[-1]) or _AFTER.search(readings[-1])) is not None:
        readings.append((readings[-1][: word.start()] + readings[-1][word.end() :]).strip(" ()[]'\""))
    by_name = {_spelled(name): position for position, name in enumerate(classes or ())}
    by_position = {"1": 0, "2": 1} if base == 1 else {"0": 0, "1": 1}
    if base != 1 and set(by_name) <= {"0", "1"}:
        by_position = _UNNAMED
    for known in (by_name, by_position):
        for reading in map(_spelled, readings):
            if reading in known:
                return known[reading]
    return None


def find_class(name: str, classes: Sequence[str], first_label: int | None = None) -> int | None:
    """Return the position of the class with this name. Unnamed classes go by the labels' spelling."""
    spelled = _spelled(name)
    if list(classes) == ["0", "1"]:
        return ({"1": 0, "2": 1} if first_label == 1 else _UNNAMED).get(spelled)
    if name in classes:
        return classes.index(name)
    matches = [position for position, each in enumerate(classes) if _spelled(each) == spelled]
    return matches[0] if len(matches) == 1 else None


def conventional_positive(classes: Sequence[str]) -> int | None:
    """Return the position of the positive class if two names show it, as "yes" or "not_spam" does."""
    if len(classes) != 2:
        return None
    first, second = map(_spelled, classes)
    forwards, backwards = _is_positive(second, first), _is_positive(first, second)
    return None if forwards == backwards else int(forwards)


def _is_positive(name: str, other: str) -> bool:
    """Return whether `name` is conventionally the positive class when `other` is the second class."""
    if name in _POSITIVE or (other, name) in _PAIRS or re.fullmatch(_NEGATION + re.escape(name), other):
        return True
    return other in _NEGATIVE and (name in ("1", "+1") or not re.fullmatch(r"[-+\d.]+", name))


def with_classes_of_labels(given: Predictions) -> Predictions:
    """Take two classes from the labels, if the heading or the positive class tells the column's class."""
    if given.labels is None:
        return given
    labels = as_array(given.labels, "The labels")
    names = np.unique(labels).tolist() if labels.dtype.kind == "U" else []
    if len(names) != 2:
        return given
    by_name = named_class(given.column_name, names[::-1]) != named_class(given.column_name, names)
    is_known = by_name or given.positive_class is not None or conventional_positive(names) is not None
    return replace(given, classes=names) if is_known else given


def _spelled(name: str) -> str:
    """Normalise a class name, ignoring letter case, underscores and a final ".0"."""
    return re.sub(r"[\s_]+", " ", name.lower()).removesuffix(".0")


# Which of two classes is the positive one.


class PositiveClass(NamedTuple):
    """The position of the positive one of two classes, and what decided it.

    The source is "option" for `positive_class=`, "column" for a lone column of scores, "name" for the class
    names, and "position" if nothing did. It is None for a store or recipe that was made without a record.
    """

    position: int
    source: str | None


def positive_of(axes: Axes) -> PositiveClass:
    """Decide the positive class. The result has a meaning only if there are two classes."""
    if axes.positive_given is not None:
        return PositiveClass(axes.positive_given, "option")
    if axes.positive_scored is not None:
        return PositiveClass(axes.positive_scored, "column")
    if axes.class_names is None:
        return PositiveClass(1, "position")
    if not axes.positive_by_name:
        return PositiveClass(1, None)
    if (position := conventional_positive(axes.classes)) is not None:
        return PositiveClass(position, "name")
    return PositiveClass(0, "name") if axes.classes[0] == "1" else PositiveClass(1, "position")


def positive_name(axes: Axes) -> str | None:
    """Return the name of the positive class, or None unless there are two classes."""
    return axes.classes[positive_of(axes).position] if axes.n_classes == 2 else None


def checked_positive(given: Any, classes: Sequence[str], first_label: int | None = None) -> int:
    """Return the position of the class that `positive_class=` names."""
    if len(classes) != 2:
        raise ValueError(
            f"{option('positive_class')} is for two classes, but there are {len(classes):,}. Leave it out."
        )
    if (position := find_class(str(given), classes, first_label)) is None:
        raise ValueError(
            f"{option('positive_class', str(given))} is not one of the classes {listing(classes)}. "
            f"Give one of those, or name the classes with {option('classes')}."
        )
    return position
