"""Setting the columns that describe a split's examples, and showing them as a table."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import option
from ensemble_diag.store.backends.base import Backend
from ensemble_diag.store.readers.descriptions import as_columns
from ensemble_diag.store.readers.example_columns import checked_column, fold_order, warn_of_columns
from ensemble_diag.store.readers.files.companions import read_descriptions
from ensemble_diag.store.readers.layout import FileLayout
from ensemble_diag.store.records import ID_NAME, Provenance, SplitData, id_attributes


def annotate(backend: Backend, split: str, given: Mapping[str, Any]) -> None:
    """Add or replace columns: all of them, or none if one is bad. A None is passed over."""
    if not (given := {name: each for name, each in given.items() if each is not None}):
        return
    axes, where, origin = backend.axes(split), f"split {split!r}", _origin(backend, split)
    new = {name: checked_column(name, each, axes, where, origin=origin) for name, each in given.items()}
    warn_of_columns(new, backend.columns(split), split)
    backend.set_columns(split, new)


def _origin(backend: Backend, split: str) -> Provenance:
    """The provenance of the split's first model, whose order its rows have."""
    first = next(name for name in backend.models if name in backend.splits[split])
    return backend.logits(split, first).provenance


def annotate_from_file(backend: Backend, data: SplitData, file: Path, layout: FileLayout) -> None:
    """Rows go by id, or by position if neither side has ids or `id_column` is ""."""
    found, ids = read_descriptions(file, layout, id_attributes(data.provenances())[ID_NAME])
    in_order = fold_order(_origin(backend, data.name))
    in_order += f"If its rows are in the order of the examples, pass {option('id_column', '')}."
    if ids is None and data.example_ids is not None and layout.id_column != "":
        raise ValueError(
            f"The examples of split {data.name!r} have ids, but none were found in {file}. Name them with "
            f"{option('id_column')}. {in_order}"
        )
    if ids is not None and data.example_ids is None:
        if not np.array_equal(ids, np.arange(len(ids))):
            raise ValueError(f"{file} has ids, but split {data.name!r} has none to match. {in_order}")
        ids = None
    axes, new = backend.axes(data.name), {}
    for each in found:
        if ids is not None and len(ids) != len(each.cells):
            raise ValueError(f"{file} has {len(ids):,} ids, but {len(each.cells):,} of {each.heading!r}.")
        for name, values in as_columns(each).items():
            given = values if ids is None else pd.Series(values, pd.Index(ids, name="id"))
            new[name] = checked_column(name, given, axes, each.file, each.heading)
    annotate(backend, data.name, new)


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
