"""Align a model's predictions with its split: columns by class name, and rows by example id."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option
from ensemble_diag.records import COUNTING_HEADER, Axes, Predictions, Provenance
from ensemble_diag.scores.arrays import as_array, count_rows, frozen
from ensemble_diag.validation.axes import transposed_advice
from ensemble_diag.validation.ids import OtherRowsError, checked_ids, positions_of, rows_by_id
from ensemble_diag.validation.labels import checked_labels


def aligned(
    logits: np.ndarray, given: Predictions, axes: Axes, owner: str
) -> tuple[np.ndarray, Axes, np.ndarray | None]:
    """Match one model's rows and columns to those of the split.

    Return three things: the logits in the split's order; the split's axes, with any ids, labels or class
    names that this model is the first to provide; and the split's labels in the order of the model's own rows
    and columns.
    """
    n_rows, n_columns = logits.shape
    names = None if given.classes is None else _checked_classes(given.classes, n_columns, owner)
    ids = None if given.example_ids is None else checked_ids(given.example_ids, n_rows, owner)
    axes, columns = _match_columns(axes, n_columns, names, owner)
    if names is None:
        check_header_only_counts(given.provenance, axes.classes, owner)
    axes, rows = _match_rows(axes, n_rows, ids, owner)

    if given.labels is not None:
        labels, base = given.labels, given.label_base
        if base is None and given.classes is not None and np.asarray(given.classes).dtype.kind in "iu":
            labels = _as_names(labels, names or [])
        labels = checked_labels(labels, n_rows, names or axes.classes, base, owner)
        if columns is not None:
            labels = np.argsort(columns).astype(np.int32)[labels]
        axes = _match_labels(axes, labels if rows is None else labels[rows], rows is not None, owner)

    if rows is not None and (rows[1:] > rows[:-1]).all():
        rows = None  # They are in order already, which saves copying them.
    own_labels = axes.labels
    if own_labels is not None:
        own_labels = own_labels if columns is None else np.asarray(columns)[own_labels]
        own_labels = own_labels if rows is None else own_labels[np.argsort(rows)]
    if columns is not None:
        logits = logits.take(columns, axis=1)
    return (logits if rows is None else logits.take(rows, axis=0)), axes, own_labels


def rows_in_split_order(given: Predictions, axes: Axes) -> np.ndarray:
    """Return the model's row for each of the split's examples, once it has been aligned with `axes`."""
    if given.example_ids is None or axes.example_ids is None:
        return np.arange(axes.shape[0])
    return positions_of(axes.example_ids, checked_ids(given.example_ids, axes.shape[0], repr(given.name)))


def check_header_only_counts(provenance: Provenance, classes: list[str], owner: str) -> None:
    """Refuse a header of 0, 1, 2, ... if it could also name these classes in another order."""
    positions = [str(position) for position in range(len(classes))]
    if provenance.get(COUNTING_HEADER) and classes != positions and set(classes) == set(positions):
        raise ValueError(
            f"The columns of {owner} are headed 0, 1, 2, ..., and the classes are {listing(classes)}, so the "
            "header could give names or positions. Say which class each column is, from the left, with "
            f"{option('classes')}; or give an array with no header, in the order of the classes."
        )


def _as_names(labels: Any, names: list[str]) -> Any:
    """Read integer labels as class names, where the classes are integers as in scikit-learn's `classes_`."""
    array = as_array(labels, "The labels")
    if array.ndim == 1 and array.dtype.kind in "iu" and np.isin(array.astype(str), names).all():
        return array.astype(str)
    return labels


def _checked_classes(given: Any, n_columns: int, owner: str) -> list[str]:
    names = as_array(given, f"The class names of {owner}")
    if names.shape != (n_columns,):
        raise ValueError(
            f"The scores of {owner} have {n_columns:,} columns, but {option('classes')} has shape "
            f"{names.shape}. Give a list with one name for each column."
        )
    index = pd.Index(names.astype(str))
    if not index.is_unique:
        raise ValueError(
            f"The class names of {owner} repeat {listing(index[index.duplicated()].unique())}. "
            "Give each column a name of its own."
        )
    return index.tolist()


def _match_columns(
    axes: Axes, n_columns: int, names: list[str] | None, owner: str
) -> tuple[Axes, np.ndarray | None]:
    """Return the updated axes, and the model's column for each class, or None if they are in order."""
    if names is not None and set(names) == set(axes.classes):
        order = None if names == axes.classes else pd.Index(names).get_indexer(axes.classes)
        return replace(axes, class_names=axes.classes), order
    if names is not None and axes.class_names is not None:
        theirs, ours = pd.Index(names), pd.Index(axes.class_names)
        raise ValueError(
            f"The classes of {owner} are not the store's. "
            f"Missing: {listing(ours.difference(theirs)) or 'none'}. "
            f"Not in the store: {listing(theirs.difference(ours)) or 'none'}. "
            "All models of a store share one set of classes."
        )
    if axes.n_classes not in (None, n_columns):
        advice = transposed_advice() if n_columns == axes.n_examples else ""
        raise ValueError(
            f"The scores of {owner} have {n_columns:,} columns, but the store has {axes.n_classes:,} "
            "classes. Scores are (example, class), and all models of a store share one set of "
            f"classes.{advice}"
        )
    return replace(axes, n_classes=n_columns, class_names=names or axes.class_names), None


def _match_rows(
    axes: Axes, n_rows: int, ids: np.ndarray | None, owner: str
) -> tuple[Axes, np.ndarray | None]:
    """Return the updated axes, and the model's row for each example, or None if ids cannot be used."""
    if ids is not None and axes.example_ids is not None:
        advice = (
            "Run the model on the split's own examples (drop_last=True loses some), "
            "or add these as a new split."
        )
        return axes, rows_by_id(
            axes.example_ids, ids, f"The example ids of {owner}", advice, allow_extra=False
        )
    if axes.n_examples not in (None, n_rows):
        raise OtherRowsError(
            f"The scores of {owner} have {n_rows:,} rows, but the split has {axes.n_examples:,} examples. "
            "Run the model on the split's own examples, or add these as a new split."
        )
    if ids is not None and axes.n_examples is not None and _shuffled_row_numbers(ids):
        raise ValueError(
            f"The example ids of {owner} number its rows in another order, but the split's other models have "
            "no ids to match them with. Sort the rows by id, or give ids with every model."
        )
    return replace(axes, n_examples=n_rows, example_ids=axes.example_ids if ids is None else ids), None


def _shuffled_row_numbers(ids: np.ndarray) -> bool:
    """Return whether the ids are the numbers 0 to N - 1 in another order."""
    numbers = np.arange(len(ids))
    return (
        ids.dtype.kind == "i" and np.array_equal(np.sort(ids), numbers) and not np.array_equal(ids, numbers)
    )


def _match_labels(axes: Axes, labels: np.ndarray, matched_by_id: bool, owner: str) -> Axes:
    """Give the split these labels if it has none, and otherwise require them to be equal."""
    if axes.labels is None:
        return replace(axes, labels=frozen(labels))
    if (different := labels != axes.labels).any():
        advice = (
            "Rows were matched by id, so either the ids or the labels are wrong."
            if matched_by_id
            else "If the rows are in another order, as after a shuffling loader, give "
            f"{option('example_ids')} with every model. If they are other examples, add them as a new "
            "split."
        )
        raise OtherRowsError(
            f"The labels of {owner} differ from the split's in {count_rows(different)}. {advice}"
        )
    return axes
