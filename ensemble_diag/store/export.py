"""Copying one split of a store to an xarray Dataset."""

import json
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag._messages import listing
from ensemble_diag.store.readers.arrays import COUNTED, DIMENSIONS
from ensemble_diag.store.records import Axes, SplitData, id_attributes
from ensemble_diag.store.validation.positive_class import positive_of

_POSITIVE = "positive_class"  # a flag for each class, so that it follows a reordering or a renaming


def to_dataset(data: SplitData, models: pd.DataFrame, axes: Axes, counts: np.ndarray | None) -> xr.Dataset:
    """The models that have this split, in a form that `from_xarray` reads back without guessing."""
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
        # With the classes that they count, the labels can follow a selection of them.
        dataset["labels"] = "example", data.labels.copy(), {"label_base": 0, COUNTED: json.dumps(classes)}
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
