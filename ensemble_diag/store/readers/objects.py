"""Objects that hold more than scores: tables, lists of batches, and what a Hugging Face trainer predicts."""

from collections.abc import Sized
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import option
from ensemble_diag.scores.arrays import as_array, count_rows
from ensemble_diag.store.readers.descriptions import has_column
from ensemble_diag.store.readers.files.companions import LabelsFile, labels_in_memory, with_companions
from ensemble_diag.store.readers.files.containers import are_examples, container_predictions
from ensemble_diag.store.readers.files.entries import flattened
from ensemble_diag.store.readers.layout import FileLayout
from ensemble_diag.store.readers.tables.combining import combined
from ensemble_diag.store.readers.tables.frames import (
    are_records,
    as_table,
    in_pandas,
    index_ids,
    labels_along,
    only_counts,
    with_ids,
)
from ensemble_diag.store.readers.tables.long import pivoted
from ensemble_diag.store.readers.tables.roles import table_predictions
from ensemble_diag.store.records import COLUMN_ROLES, Axes, Predictions
from ensemble_diag.store.validation.class_order import category_order


def is_prediction_output(given: Any) -> bool:
    return isinstance(given, tuple) and hasattr(given, "predictions") and hasattr(given, "label_ids")


def table_parts(given: Predictions, layout: FileLayout) -> list[Predictions]:
    """Read scores or labels that are a table as their file would be read, with a part for each key."""
    where = "The DataFrame" if given.name is None else f"The DataFrame of {given.name!r}"
    scores, labels = given.scores, labels_in_memory(given.labels, layout)
    if isinstance(scores, list | tuple) and scores and all(isinstance(each, pd.DataFrame) for each in scores):
        scores = joined_batches(given, where).scores
    elif isinstance(scores, list) and all(isinstance(each, list) and are_records(each) for each in scores):
        scores = _joined_records(scores, repr(given.name))
    if (frame := as_table(scores)) is not None:
        given = replace(given, labels=in_pandas(labels), example_ids=in_pandas(given.example_ids))
        models = _frame_parts(frame, given, layout, where)
    elif named := [column for column in (layout.score_columns, layout.model_column) if column is not None]:
        raise ValueError(
            f"The scores of {given.name!r} are not a table, so they have no column {named[0]!r}."
        )
    elif isinstance(labels, LabelsFile):
        model = unwrapped(replace(given, labels=None), repr(given.name))
        given = replace(given, labels=labels, example_ids=None, classes=None)
        models = [with_companions(model, given, layout, f"The array of {given.name!r}")]
    else:
        return [given]
    return [part for model in models for part in pivoted(model, layout.split)]


def _frame_parts(
    frame: pd.DataFrame, given: Predictions, layout: FileLayout, where: str
) -> list[Predictions]:
    if isinstance(given.labels, LabelsFile):
        layout = layout.only_describing(
            lambda column: has_column(frame, column) or column not in given.labels.columns
        )
        if layout.label_column and not has_column(frame, layout.label_column):
            layout = replace(layout, label_column=None)
    try:
        parts = table_predictions(frame, where, layout, given.n_columns)
    except ValueError as error:
        advice = " A recipe takes no such options, so pass it only the ids and the scores."
        raise ValueError(f"{error}{advice if given.n_columns and '=' in str(error) else ''}") from None
    has_id_column = "id" in parts[0].provenance[COLUMN_ROLES]
    if given.example_ids is not None and not has_id_column:  # the caller's ids outrank an index
        parts = [replace(part, example_ids=None) for part in parts]
    if isinstance(given.labels, pd.Series) and given.labels.index.equals(frame.index):
        given = replace(given, labels=given.labels.array)
    if not only_counts(frame.index) and (parts[0].part.rows is None or frame.index.is_unique):
        given = labels_along(given, frame.index)
    return [with_companions(part, given, layout, where) for part in parts]


def unwrapped(given: Predictions, whose: str, *, axes: Axes | None = None) -> Predictions:
    """Return the same predictions, with whatever their objects know moved into fields of its own."""
    axes = axes or Axes()
    if is_prediction_output(given.scores):
        given = _from_prediction_output(given, whose)
    fields = ("scores", "labels", "example_ids")
    given = replace(given, **{field: in_pandas(getattr(given, field)) for field in fields})
    if (
        isinstance(given.scores, list | tuple)
        and "source" not in given.provenance
        and _are_batches(given, axes)
    ):
        given = joined_batches(given, whose, axes.n_examples)
    if given.classes is None:
        given = replace(given, categories=category_order(given.labels) or given.categories)
    if isinstance(given.scores, pd.Series):
        given = _from_series(given.scores, given)
    return with_ids(given)


def _joined_records(batches: list[list[Any]], whose: str) -> list[Any]:
    records = [record for batch in batches for record in batch]
    if records and records[0].keys() == {"label", "score"} and isinstance(records[0]["label"], str):
        raise ValueError(
            f"The scores of {whose} seem to have a record for each class, as a Hugging Face pipeline gives. "
            "Make one record of each row, with {each['label']: each['score'] for each in row}."
        )
    return records


def _are_batches(given: Predictions, axes: Axes) -> bool:
    """Return whether a list holds the outputs for batches, rather than a row of scores for each example."""
    items = given.scores
    first = flattened(items[0]) if items and not given.axes_given else {}
    if not first or not all(isinstance(item, Sized) for item in items):
        return False
    if list(first) != [""] or first[""].shape[1:]:
        return True
    if (axes.n_classes or 0) > 2:  # a vector cannot be a batch of binary scores
        return False
    lengths, n_rows = [len(item) for item in items], _n_labels(given) or axes.n_examples
    if n_rows is not None:
        return n_rows == sum(lengths) > len(items)
    return hasattr(items[0], "shape") and len(set(lengths)) > 1 and not are_examples(lengths, None)


def _n_labels(given: Predictions) -> int | None:
    """Count the labels, which may be in batches too."""
    return next((entry.shape[0] for entry in flattened(given.labels).values()), None)


def joined_batches(given: Predictions, whose: str, n_rows: int | None = None) -> Predictions:
    """Join one model's list of batches end to end, as if it had been read from a file."""
    if all(isinstance(batch, pd.DataFrame | pd.Series) for batch in given.scores):
        counting = all(only_counts(batch.index) for batch in given.scores)
        return replace(given, scores=pd.concat(given.scores, ignore_index=counting))
    where, entries = f"The list of {whose}", flattened(given.scores, as_pieces=True)
    if not all(entry.pieces for entry in entries.values()):
        raise ValueError(
            f"{where} holds batches that differ in their keys, columns or types. Save them alike."
        )
    if isinstance(labels := given.labels, list) and len(labels) == len(given.scores) and np.ndim(labels[0]):
        given = replace(given, labels=np.concatenate([as_array(each, "The labels") for each in labels]))
    n_rows = next((each.shape[0] for each in entries.values()), None) if given.axes_given else n_rows
    found = next(container_predictions(where, entries, FileLayout(), _n_labels(given) or n_rows))
    return replace(combined(found, given, where), provenance=given.provenance)


def _from_series(scores: pd.Series, given: Predictions) -> Predictions:
    if given.example_ids is None and (ids := index_ids(scores)) is not None:
        given = replace(given, example_ids=pd.Index(ids, name=scores.index.name))
    if len(scores) and isinstance(scores.iloc[0], list | np.ndarray):
        return replace(given, scores=scores.tolist())
    return replace(given, column_name=None if scores.name is None else str(scores.name))


def _from_prediction_output(given: Predictions, whose: str) -> Predictions:
    scores, labels = given.scores.predictions, given.scores.label_ids
    scores = scores[0] if isinstance(scores, tuple) else scores  # hidden states may follow the logits
    if given.labels is None or labels is None:
        return replace(given, scores=scores, labels=given.labels if labels is None else labels)
    stated = as_array(given.labels, f"The labels of {whose}")
    if stated.dtype.kind != "U" and stated.shape == np.shape(labels):
        different = (stated - (given.label_base or 0) != labels).reshape(len(stated), -1).any(axis=1)
        if different.any():
            raise ValueError(
                f"The label_ids of {whose} differ from {option('labels')} in {count_rows(different)}. If the "
                f"rows are in another order, give {option('example_ids')}; to use {option('labels')} as they "
                "are, pass only .predictions."
            )
    return replace(given, scores=scores)
