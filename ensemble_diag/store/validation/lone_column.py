"""Which of two classes a lone column of scores is for: the second, unless its heading names the first."""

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


def with_classes_of_labels(given: Predictions) -> Predictions:
    """Labels "cat" and "dog" beside a column "prob_cat" leave no doubt about the classes."""
    if given.labels is None:
        return given
    labels = as_array(given.labels, "The labels")
    names = np.unique(labels).tolist() if labels.dtype.kind == "U" else []
    found = len(names) == 2 and named_class(given.column_name, names) is not None
    by_name = found and named_class(given.column_name, names[::-1]) != named_class(given.column_name, names)
    return replace(given, classes=names) if by_name else given


def _spelled(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name.lower()).removesuffix(".0")
