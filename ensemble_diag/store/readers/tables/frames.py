"""Any library's table as pandas', and what its index says of the rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from ensemble_diag.scores.arrays import as_array
from ensemble_diag.store.readers.layout import ID_NAMES, LABEL_NAMES, SCORE_NAMES, plain
from ensemble_diag.store.records import ID_NAME, UNSCORED, Predictions


def as_table(given: Any) -> pd.DataFrame | None:
    """Convert a table of any library, or a list of records, to a DataFrame. Return None for anything else."""
    table = in_pandas(given)
    return table if isinstance(table, pd.DataFrame) else None


def in_pandas(given: Any) -> Any:
    """Convert a table, a column or a list of records to pandas, and return anything else as it is."""
    if given is None or isinstance(given, pd.DataFrame | pd.Series | np.ndarray):
        return given
    if are_records(given):
        table = pd.json_normalize([{str(key): _cell(cell) for key, cell in row.items()} for row in given])
        orders = {tuple(row) for row in given if row.keys() == given[0].keys()}
        return table.sort_index(axis=1) if len(orders) > 1 else table  # no one row may decide the order
    if type(given).__module__.startswith("pyarrow") and hasattr(given, "to_pandas"):
        return given.to_pandas(integer_object_nulls=True)  # floats would round large integers
    found = nw.from_native(given, allow_series=True, pass_through=True)
    if isinstance(found, nw.LazyFrame):
        raise ValueError(
            f"A {type(given).__name__} is a lazy table, whose rows are not computed yet. "
            "Compute them first, as with .collect() in polars, and pass the result."
        )
    if isinstance(found, nw.DataFrame):
        return pd.DataFrame({column.name: in_pandas(column) for column in found.iter_columns()})
    if not isinstance(found, nw.Series):
        return given
    if isinstance(found.dtype, nw.Enum):
        values = pd.Categorical(found.to_list(), found.dtype.categories, ordered=True)
    elif found.dtype.is_integer() and found.null_count():
        values = np.array(found.to_list(), object)
    else:
        values = found.to_numpy()  # polars' own to_pandas needs pyarrow
    return pd.Series(list(values) if values.ndim > 1 else values, name=found.name or None)


def are_records(given: Any) -> bool:
    """Return whether this is a list with a dict for each example, rather than for each batch."""
    if not isinstance(given, list | tuple) or not given or not all(isinstance(x, Mapping) for x in given):
        return False
    named = [np.array(_cell(cell), object) for key, cell in given[0].items() if plain(key) in SCORE_NAMES]
    if any(getattr(cell, "ndim", 0) > 1 for cell in named or given[0].values()):
        return False
    keys = [key for key in given[0] if plain(key) in (*LABEL_NAMES, *ID_NAMES)]
    cells = (_cell(row.get(key)) for key in keys for row in given)
    return not any(isinstance(cell, list) and np.count_nonzero(cell) != 1 for cell in cells)  # not one-hot


def _cell(value: Any) -> Any:
    """Convert an array or a tensor to Python values, and unpack a list that holds only one."""
    value = value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value
    return _cell(value[0]) if isinstance(value, list) and len(value) == 1 else value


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


def index_ids(table: Any) -> np.ndarray | None:
    """The index of a pandas object as example ids, unless it only counts the rows or repeats itself."""
    if not isinstance(table, pd.DataFrame | pd.Series) or table.index.equals(pd.RangeIndex(len(table))):
        return None
    index = table.index
    return (index if index.dtype.kind in "iu" else index.map(str)).to_numpy() if index.is_unique else None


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
