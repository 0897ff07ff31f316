"""Objects that hold more than scores: DataFrames, Series, and what a Hugging Face trainer predicts."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag.scores.arrays import as_array, count_rows
from ensemble_diag.store.records import Predictions


def is_prediction_output(given: Any) -> bool:
    return isinstance(given, tuple) and hasattr(given, "predictions") and hasattr(given, "label_ids")


def unwrapped(given: Predictions, whose: str) -> Predictions:
    """The same predictions, with whatever their objects know moved into fields of its own."""
    if is_prediction_output(given.scores):
        given = _from_prediction_output(given, whose)
    if isinstance(given.scores, pd.DataFrame):
        from ensemble_diag.store.readers import frame_predictions  # the readers build on this module

        given = frame_predictions(given.scores, given)
    elif isinstance(given.scores, pd.Series) and given.example_ids is None:
        given = replace(given, example_ids=index_ids(given.scores))
    return _labels_by_id(given)


def index_ids(table: Any) -> np.ndarray | None:
    """The index of a pandas object as example ids, unless it only counts the rows or repeats itself."""
    if not isinstance(table, pd.DataFrame | pd.Series) or table.index.equals(pd.RangeIndex(len(table))):
        return None
    index = table.index
    return (index if index.dtype.kind in "iu" else index.map(str)).to_numpy() if index.is_unique else None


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
                f"The label_ids of {whose} differ from labels= in {count_rows(different)}. If the rows are "
                "in another order, give example_ids=; to use labels= as they are, pass only .predictions."
            )
    return replace(given, scores=scores)


def _labels_by_id(given: Predictions) -> Predictions:
    """Labels that are indexed by the scores' ids go by id, whatever their order."""
    ids = index_ids(given.labels)
    if ids is None or given.example_ids is None:
        return given
    rows = pd.Index(ids.astype(str)).get_indexer(np.asarray(given.example_ids).astype(str).ravel())
    return replace(given, labels=given.labels.iloc[rows]) if (rows >= 0).all() else given
