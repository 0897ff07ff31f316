"""Copying logits out of a store: to an xarray Dataset, or to a new folder."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag._messages import listing
from ensemble_diag.store import disk
from ensemble_diag.store.backend import Backend
from ensemble_diag.store.folder import FolderBackend
from ensemble_diag.store.in_memory import DIMENSIONS
from ensemble_diag.store.records import SplitData


def to_dataset(
    data: SplitData, models: pd.DataFrame, classes: list[str], counts: np.ndarray | None
) -> xr.Dataset:
    """The models that have this split, in a form that `from_xarray` reads back without guessing."""
    if clashes := {"logits", "labels", "train_counts"}.intersection(models.columns):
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
        dataset.coords["example"] = data.example_ids.copy()
    if data.labels is not None:
        dataset["labels"] = "example", data.labels.copy(), {"label_base": 0}
    if counts is not None:
        dataset["train_counts"] = "class", counts.copy()
    return dataset


def save_folder(source: Backend, models: list[str], splits: list[str], path: Path) -> None:
    """Build the copy beside `path` and rename it, so that a failure leaves no half of a store."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ValueError(
            f"{path} already exists. Save to a new or empty folder, "
            'or extend a store with open_store(path, mode="a").'
        )
    draft = disk.temporary_name(path.parent)
    try:
        _copy(source, models, splits, FolderBackend(draft, writable=True))
        if path.exists():
            path.rmdir()
        draft.rename(path)
        disk.sync_folder(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _copy(source: Backend, models: list[str], splits: list[str], target: Backend) -> None:
    axes = {split: source.axes(split) for split in splits}
    for split in splits:
        target.settle(split, axes[split])
    for model in models:
        for split in splits:
            if model in source.splits[split]:
                held = source.logits(split, model)
                logits = np.empty(axes[split].shape, dtype=np.float32)
                held.read_into(0, len(logits), logits)
                with target.stage(split, model, logits, held.provenance) as staged:
                    target.publish(split, model, staged, source.models[model], overwrite=False)
    target.set_train_counts(source.train_counts)
