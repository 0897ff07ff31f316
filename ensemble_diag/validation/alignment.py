"""Alignment of a model with its split: columns by class name, rows by example id."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option, warn
from ensemble_diag.records import COUNTING_HEADER, Axes, Predictions, Provenance
from ensemble_diag.scores.arrays import as_array, count_rows, frozen, is_whole
from ensemble_diag.scores.detection import ENOUGH_ROWS, sums_to_one
from ensemble_diag.validation.labels import checked_labels


class OtherRowsError(ValueError):
    """A model's rows are not those of its split."""


def aligned(
    logits: np.ndarray, given: Predictions, axes: Axes, whose: str
) -> tuple[np.ndarray, Axes, np.ndarray | None]:
    """Match one model's rows and columns to those of the split.

    Return the logits in the split's order, the split's axes with whatever this model is first to bring, and
    the split's labels in the order of the model's own rows, as positions among its own columns.
    """
    n_rows, n_columns = logits.shape
    names = None if given.classes is None else _checked_classes(given.classes, n_columns, whose)
    ids = None if given.example_ids is None else _checked_ids(given.example_ids, n_rows, whose)
    axes, columns = _match_columns(axes, n_columns, names, whose)
    if names is None:
        check_header_only_counts(given.provenance, axes.classes, whose)
    axes, rows = _match_rows(axes, n_rows, ids, whose)

    if given.labels is not None:
        labels, base = given.labels, given.label_base
        if base is None and _names_are_numbers(given):
            labels = _as_names(labels, names or [])
        labels = checked_labels(labels, n_rows, names or axes.classes, base, whose)
        if columns is not None:
            labels = np.argsort(columns).astype(np.int32)[labels]
        axes = _match_labels(axes, labels if rows is None else labels[rows], rows is not None, whose)

    own_labels = axes.labels
    if own_labels is not None:
        own_labels = own_labels if columns is None else np.asarray(columns)[own_labels]
        own_labels = own_labels if rows is None else own_labels[np.argsort(rows)]
    if columns is not None:
        logits = logits.take(columns, axis=1)
    return (logits if rows is None else logits.take(rows, axis=0)), axes, own_labels


def rows_in_split_order(given: Predictions, axes: Axes) -> np.ndarray:
    """Its row for each of the split's examples, for predictions that have been aligned with `axes`."""
    if given.example_ids is None or axes.example_ids is None:
        return np.arange(axes.shape[0])
    return positions_of(axes.example_ids, _checked_ids(given.example_ids, axes.shape[0], repr(given.name)))


def check_header_only_counts(provenance: Provenance, classes: list[str], whose: str) -> None:
    """A header of 0, 1, 2, ... gives positions, unless it could name these classes in another order."""
    positions = [str(position) for position in range(len(classes))]
    if provenance.get(COUNTING_HEADER) and classes != positions and set(classes) == set(positions):
        raise ValueError(
            f"The columns of {whose} are headed 0, 1, 2, ..., and the classes are {listing(classes)}, so the "
            "header could give names or positions. Say which class each column is, from the left, with "
            f"{option('classes')}; or give an array with no header, in the order of the classes."
        )


def _names_are_numbers(given: Predictions) -> bool:
    return given.classes is not None and np.asarray(given.classes).dtype.kind in "iu"


def _as_names(labels: Any, names: list[str]) -> Any:
    """With classes given as integers, as in scikit-learn's `classes_`, integer labels are those classes."""
    array = as_array(labels, "The labels")
    if array.ndim == 1 and array.dtype.kind in "iu" and np.isin(array.astype(str), names).all():
        return array.astype(str)
    return labels


def _checked_classes(given: Any, n_columns: int, whose: str) -> list[str]:
    names = as_array(given, f"The class names of {whose}")
    if names.shape != (n_columns,):
        raise ValueError(
            f"The scores of {whose} have {n_columns:,} columns, but {option('classes')} has shape "
            f"{names.shape}. Give a list with one name for each column."
        )
    index = pd.Index(names.astype(str))
    if not index.is_unique:
        raise ValueError(
            f"The class names of {whose} repeat {listing(index[index.duplicated()].unique())}. "
            "Give each column a name of its own."
        )
    return index.tolist()


def _checked_ids(given: Any, n_rows: int, whose: str) -> np.ndarray:
    what = f"The example ids of {whose}"
    ids = as_array(given, what)
    if ids.shape != (n_rows,):
        raise ValueError(
            f"{what} have shape {ids.shape}, but the scores have {n_rows:,} rows. Give one id a row."
        )
    if ids.dtype.kind == "f" and (broken := ~is_whole(ids)).any():
        raise ValueError(f"{what} must be whole numbers or text, but are not in {count_rows(broken)}.")
    fits_int64 = ids.dtype.kind in "fiu" and max(int(ids.max()), -int(ids.min())) < 2**63
    ids = ids.astype(np.int64 if fits_int64 else str)
    if (repeated := pd.Index(ids).duplicated()).any():
        raise ValueError(
            f"{what} repeat {show_ids(np.unique(ids[repeated]))}. Keep one row for each id; "
            "a distributed sampler repeats examples to even out its workers. If a file's ids name groups of "
            f"examples, such as patients, say so with {option('group_column')}. If it holds several models "
            f"or splits, name the column that tells them apart with {option('model_column')} or "
            f"{option('split_column')}."
        )
    return frozen(ids)


def show_ids(ids: Any) -> str:
    more = f" and {len(ids) - 5:,} more" if len(ids) > 5 else ""
    return ", ".join(f"id {one!r}" for one in ids[:5].tolist()) + more


def _match_columns(
    axes: Axes, n_columns: int, names: list[str] | None, whose: str
) -> tuple[Axes, np.ndarray | None]:
    """The model's column for each of the store's classes, or None to take them as they stand."""
    if names is not None and set(names) == set(axes.classes):
        order = None if names == axes.classes else pd.Index(names).get_indexer(axes.classes)
        return replace(axes, class_names=axes.classes), order
    if names is not None and axes.class_names is not None:
        theirs, ours = pd.Index(names), pd.Index(axes.class_names)
        raise ValueError(
            f"The classes of {whose} are not the store's. "
            f"Missing: {listing(ours.difference(theirs)) or 'none'}. "
            f"Not in the store: {listing(theirs.difference(ours)) or 'none'}. "
            "All models of a store share one set of classes."
        )
    if axes.n_classes not in (None, n_columns):
        advice = (
            f" If each row is a class, pass {option('axes', 'class,example')}."
            if n_columns == axes.n_examples
            else ""
        )
        raise ValueError(
            f"The scores of {whose} have {n_columns:,} columns, but the store has {axes.n_classes:,} "
            "classes. Scores are (example, class), and all models of a store share one set of "
            f"classes.{advice}"
        )
    return replace(axes, n_classes=n_columns, class_names=names or axes.class_names), None


def _match_rows(
    axes: Axes, n_rows: int, ids: np.ndarray | None, whose: str
) -> tuple[Axes, np.ndarray | None]:
    """The model's row for each of the split's examples, or None where ids cannot tell."""
    if ids is not None and axes.example_ids is not None:
        return axes, _rows_by_id(ids, axes.example_ids, whose)
    if axes.n_examples not in (None, n_rows):
        raise OtherRowsError(
            f"The scores of {whose} have {n_rows:,} rows, but the split has {axes.n_examples:,} examples. "
            "Run the model on the split's own examples, or add these as a new split."
        )
    if ids is not None and axes.n_examples is not None and _shuffled_row_numbers(ids):
        raise ValueError(
            f"The example ids of {whose} number its rows in another order, but the split's other models have "
            "no ids to match them with. Sort the rows by id, or give ids with every model."
        )
    return replace(axes, n_examples=n_rows, example_ids=axes.example_ids if ids is None else ids), None


def _shuffled_row_numbers(ids: np.ndarray) -> bool:
    numbers = np.arange(len(ids))
    return (
        ids.dtype.kind == "i" and np.array_equal(np.sort(ids), numbers) and not np.array_equal(ids, numbers)
    )


def positions_of(wanted: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Where each wanted id is among `ids`, or -1."""
    if ids.dtype.kind != wanted.dtype.kind:  # 7 in one file and "7" in another are one example
        ids, wanted = ids.astype(str), wanted.astype(str)
    return np.asarray(pd.Index(ids).get_indexer(wanted))


def _rows_by_id(ids: np.ndarray, wanted: np.ndarray, whose: str) -> np.ndarray:
    if ids.dtype.kind != wanted.dtype.kind:  # so that the message spells them alike
        ids, wanted = ids.astype(str), wanted.astype(str)
    rows = positions_of(wanted, ids)
    if len(ids) == len(wanted) and rows.min() >= 0:
        return rows
    missing, extra = wanted[rows < 0], np.delete(ids, rows[rows >= 0])
    raise OtherRowsError(
        f"The example ids of {whose} are not the split's. Missing: {show_ids(missing) or 'none'}. "
        f"Not in the split: {show_ids(extra) or 'none'}. Run the model on the split's own examples "
        "(drop_last=True loses some), or add these as a new split."
    )


def _match_labels(axes: Axes, labels: np.ndarray, matched_by_id: bool, whose: str) -> Axes:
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
            f"The labels of {whose} differ from the split's in {count_rows(different)}. {advice}"
        )
    return axes


# The option `axes=`, and the signs that an array needed it.


def _ask() -> str:
    return (
        f"Name the axes in order, as in {option('axes', 'example,class,model')}, "
        f"{option('axes', 'example,model,class')} or {option('axes', 'model,class,example')}."
    )


def axis_names(axes: str | Sequence[str] | None) -> list[str]:
    """The option as a list, which is empty if it was not given."""
    if axes is None:
        return []
    names = re.findall(r"\w+", axes) if isinstance(axes, str) else list(axes)
    unique = set(names)
    known = unique <= {"model", "batch", "example", "class"} and not {"model", "batch"} <= unique
    if not known or "example" not in unique or len(unique) < len(names):
        raise ValueError(
            f"{option('axes')} names each axis of the scores once, in order, as in 'model,example,class', "
            f"'example,model' or 'batch,example,class'. It cannot be {axes!r}."
        )
    return names


def check_axes(shape: tuple[int, ...], axes: list[str], where: str) -> None:
    if axes and len(axes) != len(shape):
        raise ValueError(f"{where} has shape {shape}, but {option('axes')} names {len(axes)} axes.")


def by_example(values: np.ndarray, axes: list[str], where: str) -> np.ndarray:
    """One model's part of an array with these axes, as (example, class)."""
    if not axes:
        return values
    kept = [axis for axis in axes if axis != "model"]
    check_axes(values.shape, kept, where)
    values = values.transpose([kept.index(axis) for axis in ("batch", "example", "class") if axis in kept])
    return values.reshape(-1, *values.shape[2:]) if "batch" in kept else values


def check_models_come_first(stack: Any, labels: Any, *, named: bool) -> None:
    """For an array that is about to be read as (model, example, class). `named` if its models were listed."""
    shape = tuple(getattr(stack, "shape", ()))
    if len(shape) != 3 or not min(shape) or hasattr(stack, "dims"):
        return
    start = f"The logits have shape {shape}, which is read as (model, example, class)"
    n_labels = len(labels) if hasattr(labels, "__len__") else None
    if n_labels != shape[1] and n_labels in shape:
        raise ValueError(f"{start}, but there are {n_labels:,} labels. {_ask()}")
    for axis in (0, 1):
        corner = as_array(stack[:, :8, :8] if axis == 0 else stack[:8, :, :8], "The logits")
        if corner.dtype.kind != "f" or min(corner.shape) < 2 or corner.min() < 0 or not np.ptp(corner):
            continue
        along_last = sums_to_one(as_array(stack[:8, :8], "The logits")).all()
        if sums_to_one(np.moveaxis(corner, axis, -1)).all() and not along_last:
            raise ValueError(f"{start}, but they sum to 1 along axis {axis}, as classes do. {_ask()}")
    if labels is None and not named and shape[0] >= ENOUGH_ROWS and shape[0] > shape[1]:
        warn(
            f"{start}: more models than examples. {_ask()} If that reading is right, say so with "
            f"{option('axes', 'model,example,class')}."
        )


def check_columns_are_classes(values: np.ndarray, labels: Any, whose: str, *, logits: bool) -> None:
    """With two classes, one column falls as the other rises. Columns that rise together are models.

    Rows of `logits` may be shifted by anything, so for scores that are declared so it is only a warning.
    """
    labels = as_array(labels, f"The labels of {whose}").ravel()
    if values.shape[1] < 2 or len(labels) != len(values) or len(values) < ENOUGH_ROWS:
        return
    step = max(len(values) // 20_000, 1)
    codes, distinct = pd.factorize(labels[::step])
    if len(distinct) != 2 or values.shape[1] > 1000 or not np.isfinite(sample := values[::step]).all():
        return
    sample = sample.astype(np.float64)
    leads = _separation(sample, codes == 1)
    together = _separation(sample.mean(axis=1, keepdims=True), codes == 1).item()
    leads, together = leads * np.sign(together), abs(together)
    # A row's shift may follow its label too, but then a difference of two columns tells the classes better.
    apart = abs(_separation(sample[:, [leads.argmax()]] - sample[:, [leads.argmin()]], codes == 1).item())
    if together > 4 and leads.min() > -2 and np.median(leads) > 3 and together > apart:
        doubt = (
            f"The scores of {whose} have {values.shape[1]:,} columns, which all rise with the same one of "
            "two labels, as if each were a model. If so, give the array to from_arrays or from_files with "
            f"{option('axes', 'example,model')}. If each is a class, pass {option('axes', 'example,class')}."
        )
        if not logits:
            raise ValueError(doubt)
        warn(doubt)


def _separation(columns: np.ndarray, second: np.ndarray) -> np.ndarray:
    """How many standard errors each column's mean differs by between two groups of rows."""
    error = columns.std(axis=0) * np.sqrt(1 / second.sum() + 1 / (~second).sum())
    return (columns[second].mean(axis=0) - columns[~second].mean(axis=0)) / np.maximum(error, 1e-12)
