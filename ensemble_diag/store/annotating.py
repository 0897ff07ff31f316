"""Setting the columns that describe a split's examples, and showing them as a table."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from ensemble_diag.store.backends.base import Backend
from ensemble_diag.store.records import GROUPS, ID_NAME, OWN_FOLDS, SplitData, id_attributes
from ensemble_diag.store.validation.columns import checked_column, warn_of_cut_groups, warn_of_spellings


def annotate(backend: Backend, split: str, given: Mapping[str, Any]) -> None:
    """Add or replace columns: all of them, or none if one is bad. A None is passed over."""
    axes, where = backend.axes(split), f"split {split!r}"
    new = {name: checked_column(name, each, axes, where) for name, each in given.items() if each is not None}
    if not new:
        return
    together = {**backend.columns(split), **new}
    warn_of_spellings(new, together)
    if GROUPS in new or OWN_FOLDS in new:
        warn_of_cut_groups(together, split)
    backend.set_columns(split, new)


def example_table(data: SplitData, classes: list[Any] | None) -> pd.DataFrame:
    heading = id_attributes(data.provenances())[ID_NAME] or "example"
    ids = range(data.n_examples) if data.example_ids is None else data.example_ids
    table = pd.DataFrame(index=pd.Index(ids, name=heading, copy=True))
    if data.labels is not None:
        table["label"] = data.labels.copy() if classes is None else pd.Index(classes)[data.labels]
    for name, values in data.columns.items():
        column = pd.Series(values, table.index, copy=True)
        table[name] = column.mask(values == "") if values.dtype.kind == "U" else column
    return table
