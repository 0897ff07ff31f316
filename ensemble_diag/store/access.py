"""The package's internal interface to a store, for reading splits as arrays and adding collected logits."""

import os
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TypeAlias

import numpy as np
import xarray as xr

from ensemble_diag.readers.layout import FileLayout
from ensemble_diag.records import Axes, PathLike, Predictions, Provenance, SplitData
from ensemble_diag.store import disk
from ensemble_diag.store.admission import admit
from ensemble_diag.store.logit_store import LogitStore, open_store
from ensemble_diag.store.saving import absolute, names_single_file, open_backend
from ensemble_diag.store.selecting import annotate_from_file
from ensemble_diag.validation.alignment import aligned
from ensemble_diag.validation.labels import PositiveClass, positive_of

StoreLike: TypeAlias = LogitStore | str | os.PathLike[str] | xr.Dataset

_VALUES_PER_READ = 1 << 22


def as_store(given: StoreLike) -> LogitStore:
    """Return the store itself, or open one from a path or an xarray Dataset."""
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
    """Return one split's labels and sizes, with a method that reads its logits in blocks."""
    return store._split_data(split)


def annotate_from(store: LogitStore, split: str, file: Path, layout: FileLayout) -> None:
    """Annotate a split with the columns of a file."""
    annotate_from_file(store._writable_backend(), split_data(store, split), file, layout)


def class_labels(store: LogitStore) -> list[str] | None:
    """Return the original labels of unnamed classes, or None if they are named or count from 0."""
    spelled = None if names_its_classes(store) else store._label_names()
    return spelled and list(map(str, spelled))


def label_type_of(store: LogitStore, split: SplitData) -> str | None:
    """Return "int", "float" or "bool" if the split's labels had that type and the class names fit it."""
    names = class_labels(store) or store.classes
    recorded = (each["label_type"] for each in split.provenances() if each.get("label_type"))
    given = next(recorded, "text" if names_its_classes(store) else "number")
    if given == "text":
        return None
    if given == "bool" and set(names) in ({"0", "1"}, {"False", "True"}):
        return "bool"
    for number in (int, float):
        with suppress(ValueError):
            if all(str(number(name)) == name for name in names):
                return number.__name__
    return None


def positive_class_of(store: LogitStore) -> PositiveClass:
    """Return the position of the positive class of a two-class store, and what decided it."""
    return positive_of(store._backend.axes(None))


def names_its_classes(store: LogitStore) -> bool:
    """Return whether the classes have names, rather than only column numbers."""
    return store._backend.axes(None).class_names is not None


def accuracies(data: SplitData, models: np.ndarray) -> np.ndarray:
    """Compute the accuracy of some models without compiling a kernel. It is NaN without labels."""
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


# What `collect` and `train` need from a store


def refresh(store: LogitStore) -> None:
    """Reopen the store, to see the models that other writers have added since it was opened."""
    backend = store._writable_backend()
    if backend.path is not None:
        store._backend, store._table = open_backend(backend.path, writable=True), None


def holds(store: LogitStore, split: str, model: str) -> bool:
    """Return whether the split has the model, even if another writer has only just added it."""
    return store._writable_backend().has(split, model)


def splits_of(store: LogitStore, model: str) -> list[str]:
    """List the splits that this store object knows the model to have."""
    return [split for split, models in store._backend.splits.items() if model in models]


def axes_of(store: LogitStore, split: str) -> Axes:
    """Return what is known so far about the split's rows and columns."""
    return store._writable_backend().axes(split)


def check_examples(store: LogitStore, split: str, given: Predictions, n_rows: int, n_columns: int) -> None:
    """Refuse labels, ids and classes that do not fit the split, before any logits are computed."""
    blank = np.zeros((n_rows, n_columns), np.int8)
    aligned(blank, given, axes_of(store, split), f"{given.name} on split {split!r}")


def provenance_of(store: LogitStore, split: str, model: str) -> Provenance:
    return store._backend.logits(split, model).provenance


def first_provenances(store: LogitStore, split: str) -> list[Provenance]:
    """Return the provenance of a few of a split's models, which shows what data it holds."""
    return [provenance_of(store, split, model) for model in islice(store._backend.splits.get(split, ()), 5)]


def add_predictions(store: LogitStore, split: str, given: Predictions, *, overwrite: bool) -> None:
    """Add one model, as `store.add` does, with its provenance."""
    admit(store._writable_backend(), split, [given], overwrite=overwrite)


def filled_store(path: PathLike, fill: Callable[[LogitStore], None]) -> LogitStore:
    """Open or create the folder store at `path`, and let `fill` add to it.

    A new store is filled under a hidden name, so that bad input leaves no empty store behind. Creating it and
    deleting it again could take it away from another job.
    """
    place = absolute(path)
    if not names_single_file(place) and disk.can_write_in(place) and not disk.names_in(place, r"[^.].*"):
        with disk.draft_of(place) as draft:
            fill(open_store(draft, mode="a"))
            if disk.install_store(draft, place, joinable=True):
                return open_store(place, mode="a")
    store = open_store(place, mode="a")  # It already existed, or another job has just created it.
    disk.clear_abandoned(place)
    fill(store)
    return store
