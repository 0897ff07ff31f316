"""Finding the class that a heading or a word names, as for a lone column of scores."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ensemble_diag.scores.arrays import as_array
from ensemble_diag.store.records import Predictions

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
_PAIRS = (("n", "y"), ("f", "t"))  # single letters say nothing unless both are there
_NEGATION = r"(not|non|no)[ -]?"


def named_class(heading: str | None, classes: Sequence[str] | None, base: int | None = None) -> int | None:
    """The position of the class that a heading such as "prob_cat" or "p0" names, if it names one."""
    if heading is None or heading == "0":  # pandas heads any lone column 0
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
    return re.sub(r"[\s_]+", " ", name.lower()).removesuffix(".0")
