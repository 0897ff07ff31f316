"""What the layers above ask of a store."""

import os
from pathlib import Path
from typing import TypeAlias

import numpy as np
import xarray as xr

from ensemble_diag.store.annotating import annotate_from_file
from ensemble_diag.store.logit_store import LogitStore, open_store
from ensemble_diag.store.readers.layout import FileLayout
from ensemble_diag.store.records import SplitData
from ensemble_diag.store.validation.positive_class import PositiveClass, positive_of

StoreLike: TypeAlias = LogitStore | str | os.PathLike[str] | xr.Dataset

_VALUES_PER_READ = 1 << 22


def as_store(given: StoreLike) -> LogitStore:
    """A store, from itself, its path or an xarray Dataset."""
    if isinstance(given, LogitStore):
        return given
    if isinstance(given, str | os.PathLike):
        return open_store(given)
    if isinstance(given, xr.Dataset | xr.DataArray):
        return LogitStore.from_xarray(given)
    raise ValueError(
        f"Expected a LogitStore, the path of one, or an xarray Dataset, but got {type(given).__name__}. "
        "Make a store with LogitStore.from_arrays or LogitStore.from_files."
    )


def split_data(store: LogitStore, split: str) -> SplitData:
    """One split's labels and sizes, and the means to read its logits in blocks."""
    return store._split_data(split)


def annotate_from(store: LogitStore, split: str, file: Path, layout: FileLayout) -> None:
    """As `store.annotate`, with the columns of a file."""
    annotate_from_file(store._writable_backend(), split_data(store, split), file, layout)


def class_labels(store: LogitStore) -> list[str] | None:
    """How the labels spelled classes that have no names, if not as 0, 1, 2, ..."""
    spelled = None if names_its_classes(store) else store._label_names()
    return spelled and list(map(str, spelled))


def positive_class_of(store: LogitStore) -> PositiveClass:
    """Return the position of the positive class of a two-class store, and what decided it."""
    return positive_of(store._backend.axes(None))


def names_its_classes(store: LogitStore) -> bool:
    """False where `store.classes` only counts the columns."""
    return store._backend.axes(None).class_names is not None


def accuracies(data: SplitData, models: np.ndarray) -> np.ndarray:
    """Of some models on a split, with no kernel to compile first. NaN without labels."""
    if data.labels is None:
        return np.full(len(models), np.nan)
    step = min(data.n_examples, max(1, _VALUES_PER_READ // data.n_classes))
    block = np.empty((1, step, data.n_classes), np.float32)
    right = np.zeros(len(models))
    weights = np.ones(data.n_examples) if data.weights is None else data.weights
    for row in range(len(models)):
        for start in range(0, data.n_examples, step):
            stop = min(start + step, data.n_examples)
            data.read(models[row : row + 1], start, stop, block)
            right[row] += weights[start:stop] @ (
                block[0, : stop - start].argmax(axis=1) == data.labels[start:stop]
            )
    return np.asarray(right / weights.sum())
