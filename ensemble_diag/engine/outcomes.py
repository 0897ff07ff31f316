"""What a batch of predictors did on every example, and the counts and sums that metrics are made of."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Flag, auto
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ensemble_diag.engine.batch import Scans
from ensemble_diag.engine.padding import pad_examples
from ensemble_diag.engine.tallies import (
    BRIER,
    ENTROPY,
    MISSED,
    MISTAKEN,
    NLL,
    RIGHT,
    RISK,
    SQUARED_DISTANCE,
    TOP5,
    Tallies,
    last_keys,
)
from ensemble_diag.engine.workers import Workers

BINS = 15
_EDGE_SLACK = 1e-6  # keeps a confidence of 0.4 that was rounded down on its edge
_CHUNK = 150_000  # keys that are sorted and scanned in one go, while they are in cache


class Needs(Flag):
    """What a metric needs from a sweep."""

    PREDICTIONS = auto()
    NLL = auto()
    BRIER = auto()
    RIGHT = auto()
    TOP5 = auto()
    ENTROPY = auto()
    RANKS = auto()
    RISK = auto()  # the part of the scan of ranks that few metrics use
    PROBABILITIES = auto()  # all of them, which no kernel gives

    @property
    def losses(self) -> int:
        """How many of the sums are kept."""
        last = {
            Needs.ENTROPY: ENTROPY,
            Needs.TOP5: TOP5,
            Needs.RIGHT: RIGHT,
            Needs.BRIER: BRIER,
            Needs.NLL: NLL,
        }
        return next((int(loss) + 1 for need, loss in last.items() if need in self), 0)


class Counts(NamedTuple):
    """What metrics use of the confusion matrix. The last axis is the class, and the others broadcast."""

    hits: np.ndarray
    support: np.ndarray  # examples that have the class as their label
    predicted: np.ndarray  # and as their prediction
    squared_distance: np.ndarray  # between the places of label and prediction, summed by label

    @property
    def shares(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the labels, and of the predictions."""
        true, predicted = (each / each.sum(-1, keepdims=True) for each in (self.support, self.predicted))
        return true, predicted


@dataclass(frozen=True)
class Outcomes:
    """Arrays have a row for each predictor, then an axis of cells: one, or one for each class or example."""

    tallies: Tallies
    rows: np.ndarray  # the predictors' places in the whole sweep
    n_examples: int
    n_classes: int
    per: str | None
    needs: Needs
    scans: Scans
    workers: Workers

    def __len__(self) -> int:
        return len(self.tallies.sums)

    @property
    def labels(self) -> np.ndarray:
        return self.tallies.labels[: self.n_examples]

    @property
    def predictions(self) -> np.ndarray:
        return self.tallies.predictions[:, : self.n_examples]

    @cached_property
    def support(self) -> np.ndarray:
        return np.bincount(self.labels, minlength=self.n_classes)

    def mean(self, loss: int) -> np.ndarray:
        counts = {None: self.n_examples, "class": self.support, "example": 1}[self.per]
        return self.tallies.sums[:, loss] / counts

    def of_examples(self, examples: np.ndarray) -> "Outcomes":
        """The predictions, sort keys and probabilities of a subset or a resample."""
        columns, tallies = pad_examples(examples), self.tallies
        chosen = {
            name: getattr(tallies, name).take(columns, axis=-1)
            for name in ("labels", "sort_keys", "predictions")
        }
        chosen["probabilities"] = tallies.probabilities.take(examples, axis=1)
        return replace(self, tallies=tallies._replace(**chosen), n_examples=len(examples), per=None)

    def of_predictors(self, places: np.ndarray) -> "Outcomes":
        arrays = {
            name: getattr(self.tallies, name)
            for name in ("sums", "sort_keys", "predictions", "probabilities")
        }
        chosen = {name: array[places] for name, array in arrays.items() if len(array)}
        return replace(self, tallies=self.tallies._replace(**chosen), rows=self.rows[places])

    @cached_property
    def counts(self) -> Counts:
        predictions, labels = self.tallies.predictions, self.tallies.labels
        mistakes = np.zeros((len(predictions), 3, self.n_classes))

        def count(rows: slice) -> None:
            self.scans.count_mistakes(predictions[rows], labels, self.n_examples, mistakes[rows])

        self._in_chunks(count, 16 * _CHUNK)
        hits = self.support - mistakes[:, MISSED]
        return Counts(hits, self.support, hits + mistakes[:, MISTAKEN], mistakes[:, SQUARED_DISTANCE])

    @cached_property
    def ranked_counts(self) -> np.ndarray:
        """How many examples are ranked together in each cell. A single example has no ranking."""
        return self.support if self.per == "class" else np.array([self.n_examples])

    @property
    def ranks(self) -> np.ndarray:
        """(sum, predictor, cell), as `Scans.scan_ranks` gives them."""
        return np.moveaxis(self._ranked[0], -1, 0)

    @property
    def bins(self) -> np.ndarray:
        """(content, predictor, cell, bin), from the least confident bin up."""
        return np.moveaxis(self._ranked[1][:, :, ::-1], -1, 0)

    @cached_property
    def _ranked(self) -> tuple[np.ndarray, np.ndarray]:
        shape = (len(self.tallies.sort_keys), len(self.ranked_counts))
        ranks, bins = np.zeros((*shape, RISK + 1)), np.empty((*shape, BINS, 3))
        bin_ends = last_keys(1 + _EDGE_SLACK - np.arange(BINS)[::-1] / BINS)

        def scan(rows: slice, keys: np.ndarray, bounds: np.ndarray) -> None:
            self.scans.scan_ranks(keys, bounds, Needs.RISK in self.needs, ranks[rows])
            self.scans.fill_bins(keys, bounds, bin_ends, bins[rows])

        self.for_sorted_keys(scan)
        return ranks, bins

    def for_sorted_keys(self, use: Callable[[slice, np.ndarray, np.ndarray], None]) -> None:
        """Call `use(rows, keys, bounds)` for chunks of predictors, their keys sorted within each cell."""
        bounds = np.concatenate([[0], np.cumsum(self.ranked_counts)])
        columns = np.arange(self.tallies.sort_keys.shape[1])
        if self.per == "class":
            columns[: self.n_examples] = np.argsort(self.labels, kind="stable")

        def sort(rows: slice) -> None:
            chunk = self.tallies.sort_keys[rows]
            keys = chunk.take(columns, axis=1) if self.per == "class" else chunk.copy()
            for start, stop in pairwise(bounds):
                keys[:, start:stop].sort()  # NumPy's vectorised sort is far ahead of numba's
            use(rows, keys, bounds)

        self._in_chunks(sort, _CHUNK * min(len(bounds) - 1, 8))

    def order_of_second_class(self, row: int) -> np.ndarray:
        """Of two classes: a number for each example that rises with the probability of the second."""
        sureness = 2.0**31 - (self.tallies.sort_keys[row, : self.n_examples] >> 1)
        return sureness * (2.0 * self.predictions[row] - 1)

    def _in_chunks(self, work: Callable[[slice], None], chunk_size: int) -> None:
        step = max(chunk_size // self.n_examples, 1)
        self.workers.run(work, [slice(start, start + step) for start in range(0, len(self), step)])
