"""Copying one split of a store to an xarray Dataset."""

import json

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag._messages import listing
from ensemble_diag.store.readers.arrays import COUNTED, DIMENSIONS
from ensemble_diag.store.records import SplitData, id_attributes


def to_dataset(
    data: SplitData, models: pd.DataFrame, classes: list[str], counts: np.ndarray | None
) -> xr.Dataset:
    """The models that have this split, in a form that `from_xarray` reads back without guessing."""
    taken = {"logits", "labels", "train_counts", *data.columns}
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
    return dataset
