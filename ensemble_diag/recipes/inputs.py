"""Converting the members' new scores to logits, in the way that they were read when the recipe was fitted.

`ArrayReader` does this for plain arrays with NumPy alone. The functions below it are shared with `labelled`,
so that tables and files are read by the same rules.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ensemble_diag._messages import listing, option, warn
from ensemble_diag.scores.arrays import as_array, count_rows, is_ragged, padded
from ensemble_diag.scores.conversion import (
    COLUMNS,
    OTHERS,
    SLACK,
    Kind,
    ModelLabel,
    Reading,
    as_matrix,
    checked_values,
    for_model,
    in_words,
    kind_of,
    to_logits,
)
from ensemble_diag.scores.detection import ENOUGH_ROWS, are_probabilities, sums_to_one, surely_probabilities

# These types carry no names or ids, and `np.array` can stack them directly.
_PLAIN = frozenset((np.ndarray, list, float, np.float32, np.float64))
_USUAL_TOTALS = np.array([100, 255])  # Percentages and 8-bit probabilities sum to these.


class ArrayReader:
    """Converts the members' arrays to logits. Members with the same `Reading` are converted together."""

    def __init__(
        self, members: list[str], readings: Mapping[str, Reading], classes: list[str], positive: int | None
    ) -> None:
        self._members, self._classes, self._positive = members, classes, positive
        groups: dict[object, list[int]] = {}
        for at, name in enumerate(members):
            groups.setdefault(replace(readings[name], log_floor=0) if name in readings else at, []).append(at)
        self._groups = list(groups.values())
        self._readings = list(map(readings.get, members))
        self._quoted = [ModelLabel(repr(name), name if len(members) > 1 else None) for name in members]

    def logits(self, arrays: Sequence[Any], kind: Kind) -> np.ndarray:
        """Convert one array for each member to (member, example, class) logits, with -inf for a zero."""
        groups = self._groups if isinstance(kind, str) else [[at] for at in range(len(arrays))]
        parts = [part for group in groups for part in self._stacks(arrays, group)]
        if len(parts) == 1:
            return self._converted(*parts[0], kind)
        logits = np.empty((len(arrays), parts[0][1].shape[1], len(self._classes)), np.float32)
        for group, values in parts:
            if values.shape[1] != logits.shape[1]:
                raise ValueError(
                    f"The scores of {self._quoted[group[0]]} have {values.shape[1]:,} rows, but those of "
                    f"{self._quoted[0]} have {logits.shape[1]:,}. Give every member's scores for the same "
                    "examples."
                )
            logits[group] = self._converted(group, values, kind)
        return logits

    def _stacks(self, arrays: Sequence[Any], group: list[int]) -> list[tuple[list[int], np.ndarray]]:
        """Stack a group's scores as (member, example, column): all at once if possible, or one by one."""
        given = [arrays[at] for at in group]
        if _PLAIN.issuperset(map(type, given)):
            with suppress(ValueError):  # Any error is raised again below, with the member's name.
                values = np.array(given)
                if values.dtype.char in "fd":
                    return [(group, values.reshape(len(group), *self._rows(values[0], group[0]).shape))]
        return [([at], self._rows(arrays[at], at)[None]) for at in group]

    def _rows(self, given: Any, at: int) -> np.ndarray:
        return as_rows(given, self._members[at], self._readings[at], self._classes)

    def _converted(self, group: list[int], values: np.ndarray, kinds: Kind) -> np.ndarray:
        """Check a group's stacked scores, and convert them to logits."""
        owner, reading, classes = [self._quoted[at] for at in group], self._readings[group[0]], self._classes
        if max(values.shape[2], 2) != len(classes):
            raise ValueError(
                f"The recipe is for the {len(classes):,} classes {listing(classes)}, but the scores of "
                f"{owner[0]} have shape {values.shape[1:]}. Give a row for each example, and a column for "
                "each class."
            )
        values = checked_values(values, owner)
        kind = kinds if isinstance(kinds, str) else kind_of(kinds, self._members[group[0]])
        if kind != "auto" or reading is None:
            reading = chosen_reading(values[0], reading, kind, owner[0])
        elif (values.shape[1] >= ENOUGH_ROWS) if values.shape[2] == 1 else not reading.is_probability:
            # The sum of the first row rules out probabilities for most members, at almost no cost.
            for at, total in enumerate(values[:, 0].sum(-1).tolist()):
                if abs(total - 1) <= SLACK or abs(total / 100 - 1) <= SLACK or values.shape[2] == 1:
                    _check_same_kind(values[at], reading, owner[at])
        if values.shape[2] == 1:
            reading = for_lone_column(reading, self._positive)
        return to_logits(values, reading, owner)


def by_member(scores: Any, members: list[str]) -> list[Any]:
    """List the members' scores, from a dict or table of name to scores, or from a stack in order."""
    if isinstance(scores, Mapping) or hasattr(scores, "columns"):
        names = scores if isinstance(scores, Mapping) else getattr(scores, "column_names", scores.columns)
        check_members(members, names)
        return [scores[name] for name in members]
    stacked = isinstance(scores, list | tuple) or (
        len(getattr(scores, "shape", ())) and not hasattr(scores, "dims")
    )
    if not stacked or len(scores) != len(members):
        found = f"{len(scores):,} along its first axis" if stacked else f"a {type(scores).__name__}"
        raise ValueError(
            f"The recipe needs a dict of model name to scores, or a stack of its {len(members):,} members in "
            f"the order {listing(members)}, but got {found}. Stores and Datasets go to predict_proba."
        )
    return list(scores)


def check_members(members: list[str], given: Any, how: str = "") -> None:
    """Check that every member is among the `given` names. `how` extends the advice in the error."""
    if missing := [name for name in members if name not in given]:
        raise ValueError(
            f"The recipe needs the scores of {listing(missing)}, and has {listing(given) or 'none'}. "
            f"Give each model the name that it had when the recipe was made{how}."
        )


def is_labelled(scores: Any) -> bool:
    """Check whether scores carry names or ids of their own, which an array would lose."""
    if type(scores) in _PLAIN or hasattr(scores, "detach"):  # A torch tensor has a `name`, which is None.
        return False
    return any(hasattr(scores, mark) for mark in ("columns", "name", "label_ids"))


def as_rows(given: Any, name: str, reading: Reading | None, classes: list[str]) -> np.ndarray:
    """Shape one member's scores as (example, column).

    A vector is one example, unless the member gives one column.
    """
    plain = type(given) is np.ndarray and given.dtype.char in "fd" and given.size
    if not plain:
        if reading and reading.masks and is_ragged(given):
            rows = padded(given, f"The scores of {name!r}", len(classes))
            given = rows.filled(0 if reading.is_probability else -np.inf)
        given = as_array(_in_class_order(given, name, classes), f"The scores of {name!r}")
    values: np.ndarray = with_padding(given, reading, len(classes))
    if values.ndim < 2:
        n_classes = len(classes)
        one_example = _is_one_example(values, name, reading, n_classes)
        if one_example and values.size != n_classes == 2:
            raise ValueError(
                f"The recipe was fitted on two columns of {name!r}, but its scores have shape "
                f"{values.shape}. Give both columns, or the positive class's alone with the shape "
                "(examples, 1)."
            )
        values = values.reshape((1, -1) if one_example else (-1, 1))
    return values if plain and values.ndim == 2 else as_matrix(values, repr(name))


def with_padding(values: np.ndarray, reading: Reading | None, n_classes: int) -> np.ndarray:
    """Pad rows that all have fewer columns than there are classes, if the member was fitted with masks."""
    if not (reading and reading.masks and values.ndim and 1 < values.shape[-1] < n_classes):
        return values
    widths = [(0, 0)] * (values.ndim - 1) + [(0, n_classes - values.shape[-1])]
    return np.pad(values.astype(np.float64), widths, constant_values=0 if reading.is_probability else -np.inf)


def _in_class_order(given: Any, name: str, classes: list[str]) -> Any:
    """Convert a dict of class to score, or a list of them, to rows. Other inputs are left unchanged."""
    rows = [given] if isinstance(given, Mapping) else given
    if not (isinstance(rows, list | tuple) and rows and isinstance(rows[0], Mapping)):
        return given
    ordered = []
    for at, row in enumerate(rows):
        named = {str(key): score for key, score in row.items()} if isinstance(row, Mapping) else {}
        if named.keys() != set(classes) or len(row) != len(classes):
            raise ValueError(
                f"The recipe is for the {len(classes):,} classes {listing(classes)}, but row {at:,} of "
                f"{name!r} names {listing(map(str, row)) if named else 'none'}. Give a dict with one score "
                "for each class."
            )
        ordered.append([named[each] for each in classes])
    return ordered


def _is_one_example(values: np.ndarray, name: str, reading: Reading | None, n_classes: int) -> bool:
    """Decide whether a vector is one example's scores, or one score for each of several examples."""
    if expected := n_columns(reading, n_classes):
        return expected > 1
    if values.size != 2 or values.dtype.kind not in "fiub":
        return False
    if values.min() >= 0 and sums_to_one(values):
        return True
    raise ValueError(
        f"The two scores of {name!r} may be one example or two, since the recipe does not record whether "
        "that model gives one column or two. Give them the shape (2, 1), or (1, 2) for one example."
    )


def warn_if_overruled(kind: Kind, readings: Mapping[str, Reading]) -> None:
    """Warn if one `kind` is declared for members that gave different kinds at the fit."""
    named = kind if isinstance(kind, Mapping) else {}
    shared = kind_of(kind, OTHERS)
    if shared == "auto":
        return
    rest = {name: reading for name, reading in readings.items() if name not in named}
    overruled = [name for name, reading in rest.items() if not _is_read_alike(reading, shared)]
    if overruled and not all(_is_read_alike(each, rest[overruled[0]].kind) for each in rest.values()):
        warn(
            f"{option('kind', shared)} is for every member, so it overrules the kind that the recipe "
            f"remembers for {listing(overruled)} ({in_words(rest[overruled[0]].kind)}), where others gave "
            "another. Name only the models whose kind has changed, as in "
            f"{for_model(overruled[0], shared)}."
        )


def _is_read_alike(reading: Reading, kind: str) -> bool:
    return (
        kind == reading.kind
        if reading.is_one_column
        else reading.is_probability == Reading(kind).is_probability
    )


def chosen_reading(values: np.ndarray, remembered: Reading | None, kind: str, owner: ModelLabel) -> Reading:
    """Choose how to read checked (example, column) scores: as declared, or else as they were at the fit.

    The other rows of a batch may cause a warning or an error, but never change how a row is read.
    """
    if kind != "auto":
        return declared_reading(remembered, kind)
    if remembered is None:
        return Reading(_kind_by_row(values, owner))
    _check_same_kind(values, remembered, owner)
    return remembered


def declared_reading(remembered: Reading | None, kind: str) -> Reading:
    """Read scores as the declared kind. Declared probabilities are divided by their sum, whatever it is."""
    return replace(remembered or Reading(kind), kind=kind, rescaled=True, row_total=None)


def for_lone_column(reading: Reading, positive: int | None) -> Reading:
    """Assign a single column to the class that it had during fitting, or else to the positive class."""
    if reading.is_one_column or positive is None:
        return reading
    return replace(reading, columns=COLUMNS[1 + positive])


def _check_same_kind(values: np.ndarray, remembered: Reading, owner: ModelLabel) -> None:
    """Warn or raise if scores look like probabilities, but the recipe was fitted on another kind.

    The opposite mistake needs no check here, because it raises an error when the rows are converted.
    """
    lone = values.shape[1] == 1
    if remembered.kind == "probs" or (remembered.is_probability and not lone):
        return
    if surely_probabilities(values):
        found = "probs"
    elif not lone and surely_probabilities(values / 100):
        found = "percent"
    else:
        return
    fact = (
        f"The scores of {owner} look like {in_words(found)}, but the recipe was fitted on "
        f"{in_words(remembered.kind)}."
    )
    advice = (
        f"If they are {in_words(found)}, pass {owner.kind(found)}; if not, {owner.kind(remembered.kind)}."
    )
    if not lone and len(values) >= ENOUGH_ROWS:
        raise ValueError(f"{fact} {advice}")
    # A single column or a few rows can look like probabilities by chance, which must not stop a service.
    warn(f"{fact} They were read as {in_words(remembered.kind)}. {advice}")


def _kind_by_row(values: np.ndarray, owner: ModelLabel) -> str:
    """Detect a member's kind of scores if the recipe does not record it, as in all recipes of format 1.

    A row is probabilities if it lies within [0, 1] and sums to 1, and logits otherwise. Scores are refused
    where that rule is unsafe.
    """
    probable, positive = are_probabilities(values), values.min(axis=1) >= 0
    totals = values.sum(axis=1, keepdims=True, dtype=np.float64)
    if values.shape[1] == 1:
        doubt = "one column does not show it"
    elif probable.all():
        return "probs"
    elif probable.any():
        doubt = f"they look like probabilities in {count_rows(probable)} and like logits in the others"
    elif (scaled := positive & (np.abs(totals / _USUAL_TOTALS - 1) <= SLACK).any(axis=1)).any():
        doubt = f"they sum to 100 or 255 in {count_rows(scaled)}, as scaled probabilities do"
    elif len(values) >= ENOUGH_ROWS and positive.all():
        doubt = "they are never negative, like probabilities or votes, but do not sum to 1"
    else:
        return "logits"
    raise ValueError(
        f"The recipe does not record the kind of the scores of {owner}, and {doubt}. Say what they are with "
        f"{option('kind', 'logits')} or {owner.kind('probs')}, or select again."
    )


def n_columns(reading: Reading | None, n_classes: int) -> int | None:
    """Return the number of columns of scores that a member gives, if that is known."""
    if reading and reading.is_one_column:
        return 1
    return n_classes if n_classes > 2 or (reading and reading.columns) else None
