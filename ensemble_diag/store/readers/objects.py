"""Objects that hold more than scores: DataFrames, Series, and what a Hugging Face trainer predicts."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import option
from ensemble_diag.scores.arrays import as_array, count_rows
from ensemble_diag.store.readers.layout import FileLayout
from ensemble_diag.store.readers.tables.frames import in_pandas, index_ids, with_ids
from ensemble_diag.store.readers.tables.roles import frame_predictions
from ensemble_diag.store.records import Predictions
from ensemble_diag.store.validation.class_order import category_order


def is_prediction_output(given: Any) -> bool:
    return isinstance(given, tuple) and hasattr(given, "predictions") and hasattr(given, "label_ids")


def unwrapped(given: Predictions, whose: str, layout: FileLayout | None = None) -> Predictions:
    """The same predictions, with whatever their objects know moved into fields of its own."""
    if is_prediction_output(given.scores):
        given = _from_prediction_output(given, whose)
    fields = ("scores", "labels", "example_ids")
    given = replace(given, **{field: in_pandas(getattr(given, field)) for field in fields})
    if given.classes is None:
        given = replace(given, categories=category_order(given.labels) or given.categories)
    if isinstance(given.scores, pd.DataFrame):
        given = frame_predictions(given.scores, given, layout or FileLayout())
    elif isinstance(given.scores, pd.Series):
        given = _from_series(given.scores, given)
    return with_ids(given)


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
