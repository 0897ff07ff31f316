"""Reading the members' new scores as they were read when the recipe was fitted."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ensemble_diag._messages import listing, warn
from ensemble_diag.scores.arrays import as_array
from ensemble_diag.scores.conversion import as_matrix, checked_values, to_logits
from ensemble_diag.scores.kinds import are_probabilities, detect_kind, sums_to_one, surely_probabilities
from ensemble_diag.scores.reading import Reading, in_words


def by_member(scores: Any, members: list[str]) -> list[Any]:
    """From a dict or a table of name to scores, or from a stack in the members' order."""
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


def check_members(members: list[str], given: Any) -> None:
    if missing := [name for name in members if name not in given]:
        raise ValueError(
            f"The recipe needs the scores of {listing(missing)}, and has {listing(given) or 'none'}. "
            "Give each model the name that it had when the recipe was made."
        )


def is_labelled(scores: Any) -> bool:
    """Whether these carry names or ids of their own, which an array would lose."""
    return not isinstance(scores, np.ndarray | list | float) and any(
        hasattr(scores, mark) for mark in ("columns", "name", "label_ids")
    )


def as_rows(
    given: Any, name: str, reading: Reading | None, n_classes: int, flexible: bool = False
) -> np.ndarray:
    """As (example, column). A vector is one example, unless the member gives one column."""
    plain = type(given) is np.ndarray and given.dtype.char in "fd" and given.size
    values: np.ndarray = given if plain else as_array(given, f"The scores of {name!r}")
    if values.ndim < 2:
        one_example = _is_one_example(values, name, reading, n_classes)
        if one_example and values.size != n_classes == 2:
            one_example = False
            if not flexible:  # or a batch of two would be taken for one example
                raise ValueError(
                    f"The recipe was fitted on two columns of {name!r}, but its scores have shape "
                    f"{values.shape}. Give both columns, or the second class's alone with the shape "
                    "(examples, 1)."
                )
        values = values.reshape((1, -1) if one_example else (-1, 1))
    return values if plain and values.ndim == 2 else as_matrix(values, repr(name))


def _is_one_example(values: np.ndarray, name: str, reading: Reading | None, n_classes: int) -> bool:
    if n_classes > 2 or (reading and reading.columns):
        return not (reading and reading.is_one_column)
    if values.size != 2 or values.dtype.kind not in "fiub":
        return False
    if values.min() >= 0 and sums_to_one(values):
        return True
    warn(
        f"The two scores of {name!r} were read as two examples, since the recipe does not record whether "
        "that model gives one column or two. Give them the shape (2, 1), or (1, 2) for one example."
    )
    return False


def chosen_reading(
    values: np.ndarray, remembered: Reading | None, kind: str, whose: str, *, flexible: bool
) -> Reading:
    """How to read checked (example, column) values: as declared, or else as remembered.

    If `flexible`, scores that are plainly of another kind are read as that, with a warning.
    """
    if kind != "auto" or remembered is None:
        kind = detect_kind(values, whose) if kind == "auto" else kind
        return replace(remembered or Reading(kind), kind=kind, rescaled=True)
    if not remembered.is_probability and surely_probabilities(values):
        found = "probs"
    elif flexible and _are_no_probabilities(values, remembered):
        found = detect_kind(values, whose)
    else:
        return remembered
    read_as = found if flexible else remembered.kind
    if found != remembered.kind:
        warn(
            f"The scores of {whose} look like {in_words(found)}, but the recipe was fitted on "
            f"{in_words(remembered.kind)}. They were read as {in_words(read_as)}. Say what they are with "
            "kind=."
        )
    return replace(remembered, kind=read_as, rescaled=True)


def _are_no_probabilities(values: np.ndarray, reading: Reading) -> bool:
    if reading.kind != "probs" or len(values) < 2:
        return False
    fitting = values.min(axis=1) >= 0 if reading.rescaled else are_probabilities(values)
    return bool(fitting.mean() < 0.5)


def member_logits(
    arrays: Sequence[Any],
    members: list[str],
    readings: Sequence[Reading | None],
    kind: str,
    classes: list[str],
) -> np.ndarray:
    """(member, example, class) logits, with -inf for a zero. Members that are alike are converted at once."""
    groups: dict[object, list[int]] = {}
    rows = [as_rows(*each, len(classes)) for each in zip(arrays, members, readings, strict=True)]
    for at, (values, reading) in enumerate(zip(rows, readings, strict=True)):
        alike = at if reading is None else (reading.kind, reading.columns, reading.rescaled, values.shape)
        groups.setdefault(alike, []).append(at)
    logits = np.empty((len(members), len(rows[0]), len(classes)), np.float32)
    for group in groups.values():
        names, reading = [repr(members[at]) for at in group], readings[group[0]]
        _check_shape(rows[group[0]].shape, names[0], len(rows[0]), members[0], classes)
        values = checked_values(np.array([rows[at] for at in group]), names)
        if kind != "auto" or reading is None:
            reading = chosen_reading(values[0], reading, kind, names[0], flexible=False)
        elif not reading.is_probability:
            for suspect in np.flatnonzero(values.min(axis=(1, 2)) >= 0):
                chosen_reading(values[suspect], reading, kind, names[suspect], flexible=False)
        logits[group] = to_logits(values, reading, names)
    return logits


def _check_shape(shape: tuple[int, ...], whose: str, n_rows: int, first: str, classes: list[str]) -> None:
    if max(shape[1], 2) != len(classes):
        raise ValueError(
            f"The recipe is for the {len(classes):,} classes {listing(classes)}, but the scores of {whose} "
            f"have shape {shape}. Give a row for each example, and a column for each class."
        )
    if shape[0] != n_rows:
        raise ValueError(
            f"The scores of {whose} have {shape[0]:,} rows, but those of {first!r} have {n_rows:,}. "
            "Give every member's scores for the same examples."
        )
