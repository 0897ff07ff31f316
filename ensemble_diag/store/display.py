"""How a store is shown: as text, as HTML in a notebook, and as an xarray Dataset."""

import json
from html import escape
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag._messages import counted, listing
from ensemble_diag.readers.objects import DIMENSIONS, LABEL_CLASSES
from ensemble_diag.records import GROUPS, OWN_FOLDS, Axes, Columns, SplitData, id_attributes
from ensemble_diag.store.backend import Backend
from ensemble_diag.validation.labels import positive_name, positive_of

MOST_ROWS = 12


def as_text(backend: Backend, models: pd.DataFrame, splits: list[str]) -> str:
    """Describe a store for a terminal, without reading any logits."""
    if not splits:
        return _headline(backend, models, splits)
    tables = [
        table.reset_index().to_string(index=False, max_rows=MOST_ROWS)
        for table in (_split_table(backend, models, splits), models)
    ]
    return "\n\n".join([f"{_headline(backend, models, splits)}\n{_classes(backend)}", *tables])


def as_html(backend: Backend, models: pd.DataFrame, splits: list[str]) -> str:
    """Describe a store for a notebook, without reading any logits."""
    parts = [f"<p><strong>{escape(_headline(backend, models, splits))}</strong></p>"]
    if splits:
        parts.append(f"<p>{escape(_classes(backend))}</p>")
        for table in (_split_table(backend, models, splits), models):
            parts.append(table.reset_index().to_html(index=False, max_rows=MOST_ROWS, border=0, escape=True))
    return f"<div>{''.join(parts)}</div>"


def _headline(backend: Backend, models: pd.DataFrame, splits: list[str]) -> str:
    place = "in memory" if backend.path is None else f"at {backend.path}"
    if not splits:
        return f"LogitStore {place}: empty"
    counts = [counted(len(models), "model"), counted(len(splits), "split")]
    return f"LogitStore {place}: {', '.join(counts)}, {backend.axes(None).n_classes:,} classes"


def _classes(backend: Backend) -> str:
    axes, counts = backend.axes(None), backend.train_counts
    names = listing(axes.class_names) if axes.class_names else "unnamed"
    text = f"Classes: {names}{positive_clause(positive_name(axes))}"
    return text if counts is None else f"{text}; {counts.min():,} to {counts.max():,} training examples each"


def positive_clause(name: str | None) -> str:
    """Return the words that follow a list of classes to name the positive one."""
    return "" if name is None else f"; the positive class is {name!r}"


def _split_table(backend: Backend, models: pd.DataFrame, splits: list[str]) -> pd.DataFrame:
    rows = []
    for split in splits:
        axes = backend.axes(split)
        rows.append(
            {
                "examples": f"{axes.n_examples:,}",
                "models": len(backend.splits[split].intersection(models.index)),
                "labels": "no" if axes.labels is None else "yes",
                "ids": "no" if axes.example_ids is None else "yes",
                "columns": column_list(backend.columns(split)),
            }
        )
    table = pd.DataFrame(rows, index=pd.Index(splits, name="split"))
    return table if (table["columns"] != "").any() else table.drop(columns="columns")


def column_list(columns: Columns) -> str:
    """List the example columns, with the number of groups and of folds."""
    return ", ".join(
        f"{name} ({len(np.unique(values)):,})" if name in (GROUPS, OWN_FOLDS) else name
        for name, values in columns.items()
    )


# Export to xarray

_POSITIVE = "positive_class"  # This is a flag for each class, so it survives reordering and renaming.


def to_dataset(data: SplitData, models: pd.DataFrame, axes: Axes, counts: np.ndarray | None) -> xr.Dataset:
    """Copy one split to a Dataset that `from_xarray` reads back without guessing."""
    classes = axes.classes
    taken = {"logits", "labels", "train_counts", _POSITIVE, *data.columns}
    if clashes := taken.intersection(models.columns):
        raise ValueError(
            f"A Dataset needs the name of the meta column {listing(clashes)}. Rename the column."
        )
    models = models[data.present]
    logits = np.empty((len(models), data.n_examples, data.n_classes), dtype=np.float32)
    data.read(np.flatnonzero(data.present), 0, data.n_examples, logits)
    dataset = xr.Dataset(
        {"logits": (DIMENSIONS, logits, {"kind": "logits"})},
        coords={"model": models.index.tolist(), "class": classes},
        attrs={"split": data.name},
    )
    for column, values in models.items():
        dataset.coords[column] = "model", values.to_numpy(copy=True)
    if data.example_ids is not None:
        dataset.coords["example"] = "example", data.example_ids.copy(), id_attributes(data.provenances())
    if data.labels is not None:
        # The labels record their classes, so that they can be renumbered if only some classes are selected.
        dataset["labels"] = (
            "example",
            data.labels.copy(),
            {"label_base": 0, LABEL_CLASSES: json.dumps(classes)},
        )
    for name, column in data.columns.items():
        dataset.coords[name] = "example", column.copy()
    if counts is not None:
        dataset["train_counts"] = "class", counts.copy()
    position, source = positive_of(axes)
    by_names = positive_of(Axes(2, classes, positive_by_name=True)).position
    if len(classes) == 2 and (source == "option" or position != by_names):
        dataset[_POSITIVE] = "class", np.arange(2) == position
    return dataset


def positive_option(dataset: xr.Dataset | xr.DataArray, classes: Any) -> dict[str, Any]:
    """Return the `positive_class=` that `to_dataset` recorded. `classes` are the names to be given."""
    flags = dataset.get(_POSITIVE) if isinstance(dataset, xr.Dataset) else None
    if flags is None or flags.dims != ("class",) or flags.size != 2 or flags.sum() != 1:
        return {}
    names = np.ravel(range(2) if classes is None else classes)
    return {_POSITIVE: str(names[flags.to_numpy().argmax()])} if len(names) == 2 else {}
