"""Read-only views of another backend, which `sel` and `hold_out` return. They copy no logits."""

from dataclasses import dataclass, replace

import numpy as np

from ensemble_diag.records import (
    SAMPLE_WEIGHT,
    Axes,
    Columns,
    Logits,
    Provenance,
)
from ensemble_diag.scores.arrays import frozen
from ensemble_diag.store.backend import Backend, LogitArray, ReadOnlyBackend
from ensemble_diag.store.hdf5 import rows_per_run

_RUNS_AT_ONCE = 16


@dataclass(frozen=True, eq=False)
class _SelectedRows:
    """Some rows of one model's logits, read when they are needed."""

    whole: Logits
    rows: np.ndarray

    @property
    def provenance(self) -> Provenance:
        return self.whole.provenance

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        rows = self.rows[start:stop]
        if isinstance(self.whole, LogitArray):
            out[...] = self.whole.values[rows]
        elif len(rows):  # A file is read in blocks of bounded size, skipping those with none of the rows.
            order = np.argsort(rows, kind="stable")
            stretch = rows[order] // (_RUNS_AT_ONCE * rows_per_run(out.shape[1]))
            for slots in np.split(order, np.flatnonzero(np.diff(stretch)) + 1):
                first, last = int(rows[slots[0]]), int(rows[slots[-1]])
                block = np.empty((last + 1 - first, out.shape[1]), np.float32)
                self.whole.read_into(first, last + 1, block)
                out[slots] = block[rows[slots] - first]


class RowView(ReadOnlyBackend):
    """Some rows of each split. Examples without ids take their row numbers as ids, to stay identifiable."""

    _whole: Backend
    _rows: dict[str, np.ndarray]

    def __init__(self, whole: Backend, rows: dict[str, np.ndarray]) -> None:
        super().__init__()
        if isinstance(whole, RowView):
            outer = whole._rows
            whole, rows = whole._whole, {split: outer[split][some] for split, some in rows.items()}
        self._whole = whole
        self._rows = {split: frozen(np.array(some, np.int64)) for split, some in rows.items()}
        self.path, self.train_counts = whole.path, whole.train_counts
        self.models, self.splits = dict(whole.models), {split: set(whole.splits[split]) for split in rows}
        for split in rows:
            self.columns(split)

    def axes(self, split: str | None) -> Axes:
        if split is None or split not in self._rows:
            return self._whole.axes(None)
        axes, rows = self._whole.axes(split), self._rows[split]
        ids = rows if axes.example_ids is None else frozen(axes.example_ids[rows])
        labels = None if axes.labels is None else frozen(axes.labels[rows])
        return replace(axes, n_examples=len(rows), example_ids=ids, labels=labels)

    def logits(self, split: str, model: str) -> Logits:
        return _SelectedRows(self._whole.logits(split, model), self._rows[split])

    def columns(self, split: str) -> Columns:
        rows = self._rows[split]
        columns = {name: frozen(values[rows]) for name, values in self._whole.columns(split).items()}
        if SAMPLE_WEIGHT in columns and not columns[SAMPLE_WEIGHT].any():
            raise ValueError(
                f"Every example chosen from split {split!r} has a {SAMPLE_WEIGHT} of zero, so nothing can be "
                "scored. Choose at least one with a weight above 0."
            )
        return columns


class SplitView(ReadOnlyBackend):
    """Splits of other backends, under new names."""

    def __init__(self, whole: Backend, parts: dict[str, tuple[Backend, str]]) -> None:
        """`parts` gives the backend that keeps each split, and its name there."""
        super().__init__()
        self._whole, self._parts = whole, parts
        self.path, self.train_counts, self.models = whole.path, whole.train_counts, dict(whole.models)
        self.splits = {split: set(backend.splits[name]) for split, (backend, name) in parts.items()}

    def axes(self, split: str | None) -> Axes:
        if split is None or split not in self._parts:
            return self._whole.axes(None)
        backend, name = self._parts[split]
        return backend.axes(name)

    def logits(self, split: str, model: str) -> Logits:
        backend, name = self._parts[split]
        return backend.logits(name, model)

    def columns(self, split: str) -> Columns:
        backend, name = self._parts[split]
        return backend.columns(name)
