"""Finding the models that give exact zeros, and viewing a store with those zeros raised to another floor.

A store keeps finite logits, so a probability of zero is raised to a floor on import. Logit pooling
depends on that arbitrary number. A class that every model masks on a row, as padding does, is not
counted as a zero here: it is negligible under any pooling, whatever the floor.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ensemble_diag.poolings import LOGIT, PROB, Pooling, log_softmax
from ensemble_diag.records import Axes, Columns, Logits, Provenance, SplitData
from ensemble_diag.scores.conversion import restore_zeros
from ensemble_diag.store.access import split_data
from ensemble_diag.store.backend import ReadOnlyBackend
from ensemble_diag.store.ingestion import zeros_below
from ensemble_diag.store.logit_store import LogitStore

_VALUES_PER_BLOCK = 1 << 16
_LOWEST_FLOOR, _HIGHEST_FLOOR = 1e-16, 1e-3
_MOST_ADDED = 0.01  # The most probability that a floor may add to one row, summed over its classes.


def default_pooling(store: LogitStore, models: np.ndarray | None = None) -> Pooling:
    """Choose the pooling when none is named: `prob` if these models have exact zeros, or else `logit`.

    `models` are positions in the store, by default all. Every split is checked, so that all the splits of a
    store are pooled in the same way.
    """
    return PROB if any(has_zeros(split_data(store, name), models) for name in store.splits) else LOGIT


def has_zeros(split: SplitData, models: np.ndarray | None = None) -> bool:
    """Return whether one of these models gives a class exactly zero probability where another does not.

    `models` are positions in the store, by default all; those that lack the split are ignored. Logits are
    read only if every model has zeros, to tell them from a shared mask.
    """
    thresholds = _thresholds(split, models)
    if None in thresholds.values():
        return any(below is not None for below in thresholds.values())
    return any((in_any != in_all).any() for in_any, in_all in _zeros_by_block(split, thresholds))


def other_floors(n_classes: int) -> tuple[float, float]:
    """Return the lowest and the highest floor that a user might reasonably have chosen."""
    return _LOWEST_FLOOR, min(_HIGHEST_FLOOR, _MOST_ADDED / n_classes)


def with_floor(store: LogitStore, floor: float, models: np.ndarray | None = None) -> LogitStore:
    """Return a read-only view in which each row that has a zero is clipped at `floor`.

    A class that all of `models` mask stays masked, and rows without any other zero are unchanged.
    """
    return LogitStore._over(_FloorView(store, floor, models), store._selection)


def _thresholds(split: SplitData, models: np.ndarray | None) -> dict[int, float | None]:
    """Map each model to the stored log-probability below which a cell is a zero, or to None."""
    present = np.flatnonzero(split.present) if models is None else np.unique(models[split.present[models]])
    return {model: zeros_below(split.provenance(model)) for model in present.tolist()}


def _zeros_by_block(split: SplitData, thresholds: dict[int, Any]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, for each block of rows, the cells that are zero in any model and those zero in all."""
    step = max(_VALUES_PER_BLOCK // split.n_classes, 1)
    for start in range(0, split.n_examples if thresholds else 0, step):
        stop = min(start + step, split.n_examples)
        block = np.empty((1, stop - start, split.n_classes), np.float32)
        counts = np.zeros(block.shape[1:], np.int32)
        for model, below in thresholds.items():
            split.read(np.array([model]), start, stop, block)
            restore_zeros(block[0], below)
            counts += np.isneginf(block[0])
        yield counts > 0, counts == len(thresholds)


def _shared_masks(split: SplitData, models: np.ndarray | None) -> np.ndarray | None:
    """Return the cells that all the models mask, as bits packed by row, or None if there are none."""
    thresholds = _thresholds(split, models)
    if not thresholds or None in thresholds.values():
        return None
    return np.vstack([np.packbits(in_all, axis=1) for _, in_all in _zeros_by_block(split, thresholds)])


@dataclass(frozen=True, eq=False)
class _Clipped:
    """One model's logits, with its zeros raised to another floor."""

    stored: Logits
    below: float  # Stored log-probabilities below this were exact zeros.
    floor: float
    masks: np.ndarray | None

    @property
    def provenance(self) -> Provenance:
        return self.stored.provenance

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        self.stored.read_into(start, stop, out)
        logits, masked = out.copy(), np.zeros(out.shape, bool)
        restore_zeros(logits, self.below)
        if self.masks is not None:
            masked = np.unpackbits(self.masks[start:stop], axis=1, count=out.shape[1]).astype(bool)
        rows = (np.isneginf(logits) & ~masked).any(axis=1)
        clipped = np.maximum(log_softmax(logits[rows]), np.log(self.floor))
        out[rows] = np.where(masked[rows], min(self.below, np.log(_LOWEST_FLOOR)) - 1, clipped)


class _FloorView(ReadOnlyBackend):
    def __init__(self, store: LogitStore, floor: float, models: np.ndarray | None) -> None:
        super().__init__()
        self._whole, self._floor = store._backend, floor
        self._masks = cache(lambda split: _shared_masks(split_data(store, split), models))
        self.path, self.train_counts = self._whole.path, self._whole.train_counts
        self.models, self.splits = self._whole.models, self._whole.splits

    def axes(self, split: str | None) -> Axes:
        return self._whole.axes(split)

    def columns(self, split: str) -> Columns:
        return self._whole.columns(split)

    def logits(self, split: str, model: str) -> Logits:
        stored = self._whole.logits(split, model)
        below = zeros_below(stored.provenance)
        return stored if below is None else _Clipped(stored, below, self._floor, self._masks(split))
