"""What a job that makes logits asks of a store, beyond `add`."""

from itertools import islice

import numpy as np

from ensemble_diag.store.ingest.admission import admit
from ensemble_diag.store.logit_store import LogitStore
from ensemble_diag.store.opening import open_backend
from ensemble_diag.store.records import Axes, Predictions, Provenance
from ensemble_diag.store.validation.alignment import aligned


def refresh(store: LogitStore) -> None:
    """Take in the models that other writers have added since the store was opened."""
    backend = store._writable_backend()
    if backend.path is not None:
        store._backend, store._table = open_backend(backend.path, writable=True), None


def holds(store: LogitStore, split: str, model: str) -> bool:
    """Whether the model is on the split by now, through this object or by another writer."""
    return store._writable_backend().has(split, model)


def splits_of(store: LogitStore, model: str) -> list[str]:
    """The splits on which this object knows the model to be."""
    return [split for split, models in store._backend.splits.items() if model in models]


def axes_of(store: LogitStore, split: str) -> Axes:
    """The rows and columns that the split has so far."""
    return store._writable_backend().axes(split)


def check_examples(store: LogitStore, split: str, given: Predictions, n_rows: int, n_columns: int) -> None:
    """Refuse now the labels, ids and classes that would be refused once there are logits."""
    blank = np.zeros((n_rows, n_columns), np.int8)
    aligned(blank, given, axes_of(store, split), f"{given.name} on split {split!r}")


def provenance_of(store: LogitStore, split: str, model: str) -> Provenance:
    return store._backend.logits(split, model).provenance


def first_provenances(store: LogitStore, split: str) -> list[Provenance]:
    """Those of a few models on the split, which is enough to tell what data it holds."""
    return [provenance_of(store, split, model) for model in islice(store._backend.splits.get(split, ()), 5)]


def add_predictions(store: LogitStore, split: str, given: Predictions, *, overwrite: bool) -> None:
    """As `store.add`, with provenance."""
    admit(store._writable_backend(), split, [given], overwrite=overwrite)
