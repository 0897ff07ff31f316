"""Objects that hold more than scores: DataFrames, Series, and what a Hugging Face trainer predicts."""

from dataclasses import replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from ensemble_diag.scores.arrays import as_array, count_rows
from ensemble_diag.store.records import ID_NAME, UNSCORED, Predictions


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
    is_unchunked = hasattr(given, "__arrow_c_array__") and hasattr(given, "to_pandas")
    return given.to_pandas() if is_unchunked else given  # narwhals knows only Arrow's chunked types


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
    return with_ids(given)


def id_name(ids: Any) -> dict[str, str]:
    """The provenance that records the heading of some ids, unless it is only pandas' mark for none."""
    name = getattr(ids, "name", None)
    return {} if name in (None, "", "Unnamed: 0", "__index_level_0__") else {ID_NAME: str(name)}


def cell_array(cells: pd.DataFrame | pd.Series) -> np.ndarray:
    """Cells in the type that their values call for. Lists of different lengths stay objects."""
    try:
        return np.array(cells.to_numpy(dtype=object).tolist())
    except ValueError:
        return cells.to_numpy()


def only_counts(index: pd.Index) -> bool:
    """Whether this is pandas' default index, which identifies nothing."""
    return bool(index.name is None and index.equals(pd.RangeIndex(len(index))))


def with_ids(given: Predictions) -> Predictions:
    """Labels that are indexed by the example ids go by id. The heading of the ids is noted."""
    if given.example_ids is None:
        return given
    named = id_name(given.example_ids)
    if isinstance(labels := given.labels, pd.DataFrame | pd.Series) and not only_counts(labels.index):
        given = labels_along(given, given.example_ids)
        named = named or (id_name(labels.index) if given.labels is not labels else {})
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


def labels_along(given: Predictions, ids: Any) -> Predictions:
    """With the labels in the order of `ids`, if their index holds each of those once. Otherwise as it is."""
    index = given.labels.index if isinstance(given.labels, pd.DataFrame | pd.Series) else None
    if index is None or not index.is_unique:
        return given
    wanted = as_array(ids.map(str) if isinstance(ids, pd.Index) else ids, "The example ids").astype(str)
    for known in (index.map(str), index.to_flat_index().astype(str)):  # they differ for dates
        if known.is_unique and (rows := known.get_indexer(wanted.ravel())).min(initial=0) >= 0:
            labels = cell_array(given.labels.iloc[rows])
            unscored = {UNSCORED: len(index) - len(rows)} if len(index) > len(rows) else {}
            return replace(given, labels=labels, provenance=given.provenance | unscored)
    return given
