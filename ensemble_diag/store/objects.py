"""Objects that hold more than scores: DataFrames, Series, and what a Hugging Face trainer predicts."""

from dataclasses import replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from ensemble_diag.scores.arrays import as_array, count_rows
from ensemble_diag.store.records import ID_NAME, Predictions


def is_prediction_output(given: Any) -> bool:
    return isinstance(given, tuple) and hasattr(given, "predictions") and hasattr(given, "label_ids")


def as_table(given: Any) -> pd.DataFrame | None:
    """A table of pandas, polars, Arrow or another library as a pandas DataFrame. None for anything else."""
    table = _in_pandas(given)
    return table if isinstance(table, pd.DataFrame) else None


def _in_pandas(given: Any) -> Any:
    """Another library's table or column as pandas', and anything else as it is."""
    if given is None or isinstance(given, pd.DataFrame | pd.Series | np.ndarray):
        return given
    found = nw.from_native(given, allow_series=True, pass_through=True)
    if isinstance(found, nw.LazyFrame):
        raise ValueError(
            f"A {type(given).__name__} is a lazy table, whose rows are not computed yet. "
            "Compute them first, as with .collect() in polars, and pass the result."
        )
    if isinstance(found, nw.Series):
        values = found.to_numpy()  # polars' own to_pandas needs pyarrow
        return pd.Series(list(values) if values.ndim > 1 else values, name=found.name or None)
    if isinstance(found, nw.DataFrame):
        return pd.DataFrame({column.name: _in_pandas(column) for column in found.iter_columns()})
    if found is given and hasattr(given, "__arrow_c_array__") and hasattr(given, "schema"):  # a record batch
        return _in_pandas(nw.from_arrow(given, backend="pyarrow"))
    return given


def unwrapped(given: Predictions, whose: str) -> Predictions:
    """The same predictions, with whatever their objects know moved into fields of its own."""
    if is_prediction_output(given.scores):
        given = _from_prediction_output(given, whose)
    fields = ("scores", "labels", "example_ids")
    given = replace(given, **{field: _in_pandas(getattr(given, field)) for field in fields})
    if isinstance(given.scores, pd.DataFrame):
        from ensemble_diag.store.readers import frame_predictions  # the readers build on this module

        given = frame_predictions(given.scores, given)
    elif isinstance(given.scores, pd.Series):
        given = _from_series(given.scores, given)
    return _labels_by_id(_with_plain_ids(given))


def id_name(ids: Any) -> dict[str, str]:
    """The provenance that records the heading of some ids, unless it is only pandas' mark for none."""
    name = getattr(ids, "name", None)
    return {} if name in (None, "", "Unnamed: 0", "__index_level_0__") else {ID_NAME: str(name)}


def _with_plain_ids(given: Predictions) -> Predictions:
    if given.example_ids is None:
        return given
    indexed = index_ids(given.labels) is not None
    named = id_name(given.example_ids) or (id_name(given.labels.index) if indexed else {})
    return replace(given, provenance=named | given.provenance)


def _from_series(scores: pd.Series, given: Predictions) -> Predictions:
    if given.example_ids is None and (ids := index_ids(scores)) is not None:
        given = replace(given, example_ids=pd.Index(ids, name=scores.index.name))
    if len(scores) and isinstance(scores.iloc[0], list | np.ndarray):
        return replace(given, scores=scores.tolist())
    return replace(given, column_name=None if scores.name is None else str(scores.name))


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
