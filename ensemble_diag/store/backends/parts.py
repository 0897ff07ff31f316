"""Splits of other backends, under names of their own."""

from typing import Any, NoReturn

from ensemble_diag.store.backends.base import Backend
from ensemble_diag.store.records import Axes, Columns, Logits


class Parts(Backend):
    writable = False

    def __init__(self, whole: Backend, parts: dict[str, tuple[Backend, str]]) -> None:
        """`parts` says where each split is kept, and what it is called there."""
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

    def stage(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("A view made by hold_out is read-only. Change the store that it came from.")

    settle = publish = change_columns = stage
