"""The interface of a store's storage backends, and the backend that keeps logits in memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ensemble_diag.records import Axes, Changes, Columns, Logits, Meta, Provenance
from ensemble_diag.scores.arrays import frozen


class Backend(ABC):
    """Storage for logits that have already been checked.

    A model is added in three steps, so that nothing changes until every model of a call is known to be good.
    `stage` writes its logits to a hidden place, `settle` records the axes of its split, and `publish` makes
    it visible.
    """

    path: Path | None = None
    writable = True

    def __init__(self) -> None:
        self.models: dict[str, Meta] = {}  # The models are in the order in which they were first added.
        self.splits: dict[str, set[str]] = {}  # The models of each split. The splits are in the order added.
        self.train_counts: np.ndarray | None = None
        self.revision = 0  # This is incremented whenever `models` changes.

    @abstractmethod
    def axes(self, split: str | None) -> Axes:
        """Return what is known about a split's rows and columns.

        For None or a new split, only the classes are known.
        """

    @abstractmethod
    def logits(self, split: str, model: str) -> Logits:
        """Return a handle to a model's logits, which reads nothing until it is asked for rows."""

    @abstractmethod
    def stage(
        self, split: str, model: str, logits: np.ndarray, provenance: Provenance
    ) -> AbstractContextManager[Any]:
        """Hold logits for `publish`, and release them when the context ends."""

    @abstractmethod
    def settle(self, split: str, axes: Axes) -> bool:
        """Record what is new in `axes`. Return False if another writer has just recorded something else."""

    @abstractmethod
    def publish(self, split: str, model: str, staged: Any, meta: Meta | None, overwrite: bool) -> bool:
        """Make staged logits visible. Return False if another writer has just taken the name."""

    @abstractmethod
    def columns(self, split: str) -> Columns:
        """Return the current columns that describe the split's examples."""

    @abstractmethod
    def change_columns(self, split: str, changes: Changes) -> bool:
        """Apply all the changes at once. Return False if another writer has made changes since `columns`."""

    def set_columns(self, split: str, changes: Changes) -> None:
        """Apply changes to the columns, retrying after any that other writers have made."""
        while changes and not self.change_columns(split, changes):
            self.columns(split)

    def has(self, split: str, model: str) -> bool:
        """Return whether the split has the model, even if another writer has only just added it."""
        return model in self.splits.get(split, ())

    def set_train_counts(self, counts: np.ndarray | None) -> None:
        self.train_counts = counts

    def _enrol(self, split: str, model: str, meta: Meta) -> None:
        self.models[model] = meta
        self.splits.setdefault(split, set()).add(model)
        self.revision += 1


class ReadOnlyBackend(Backend):
    """A backend that refuses every change: a view of another backend, or a single file."""

    writable = False

    def stage(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("This store is read-only. Change the store that it came from.")

    settle = publish = change_columns = stage


def changed(columns: Columns, changes: Changes) -> Columns:
    """Return the columns after some changes, in which None removes a column."""
    return {name: values for name, values in {**columns, **changes}.items() if values is not None}


@dataclass(frozen=True, eq=False)
class LogitArray:
    """One model's logits on one split, in memory."""

    values: np.ndarray
    provenance: Provenance

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        out[...] = self.values[start:stop]


class MemoryBackend(Backend):
    """A backend that keeps everything in dictionaries."""

    def __init__(self) -> None:
        super().__init__()
        self._classes = Axes()
        self._axes: dict[str | None, Axes] = {}
        self._logits: dict[tuple[str, str], LogitArray] = {}
        self._columns: dict[str, Columns] = {}

    def columns(self, split: str) -> Columns:
        return self._columns.get(split, {})

    def change_columns(self, split: str, changes: Changes) -> bool:
        self._columns[split] = changed(self.columns(split), changes)
        return True

    def axes(self, split: str | None) -> Axes:
        rows = self._axes.get(split, self._classes)
        return replace(rows, **self._classes.of_classes)

    def logits(self, split: str, model: str) -> Logits:
        return self._logits[split, model]

    @contextmanager
    def stage(
        self, split: str, model: str, logits: np.ndarray, provenance: Provenance
    ) -> Iterator[LogitArray]:
        yield LogitArray(frozen(logits), provenance)

    def settle(self, split: str, axes: Axes) -> bool:
        self._classes = Axes(**axes.of_classes)
        self._axes[split] = axes
        return True

    def publish(self, split: str, model: str, staged: LogitArray, meta: Meta | None, overwrite: bool) -> bool:
        self._logits[split, model] = staged
        self._enrol(split, model, self.models.get(model, {}) if meta is None else meta)
        return True
