"""The outcomes of scoring a batch of predictors, and the counts, ranks and bins that metrics are computed
from.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Flag, auto
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ensemble_diag.engine.batch import Examples, Scans
from ensemble_diag.engine.resources import Workers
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
    pad_examples,
    weighted_keys,
)

BINS = 15  # The number of equal-width confidence bins, as is usual for the ECE.
_EDGE_SLACK = 1e-6  # A confidence such as 0.4 stays in its bin even if it was rounded down.
_CHUNK = 150_000  # This many keys stay in cache between their sort and their scan.


class Needs(Flag):
    """The quantities that a metric needs a sweep to compute."""

    PREDICTIONS = auto()
    NLL = auto()
    BRIER = auto()
    RIGHT = auto()
    TOP5 = auto()
    ENTROPY = auto()
    RANKS = auto()
    RISK = auto()  # The sums for AURC and error AP, which make the scan of ranks slower.
    PROBABILITIES = auto()  # Every class probability, which only the NumPy path provides.

    @property
    def losses(self) -> int:
        """The number of losses to sum. They are in a fixed order, so this reaches to the last one needed."""
        last = {
            Needs.ENTROPY: ENTROPY,
            Needs.TOP5: TOP5,
            Needs.RIGHT: RIGHT,
            Needs.BRIER: BRIER,
            Needs.NLL: NLL,
        }
        return next((int(loss) + 1 for need, loss in last.items() if need in self), 0)


class Counts(NamedTuple):
    """The parts of the confusion matrix that metrics use. Arrays broadcast, with the class last."""

    hits: np.ndarray
    support: np.ndarray  # The weight of the examples that have the class as their label.
    predicted: np.ndarray  # The weight of the examples that are predicted as the class.
    squared_distance: np.ndarray  # The squared difference of label and prediction, summed by label.

    @property
    def shares(self) -> tuple[np.ndarray, np.ndarray]:
        """The class distributions of the labels and of the predictions."""
        true, predicted = (each / each.sum(-1, keepdims=True) for each in (self.support, self.predicted))
        return true, predicted


@dataclass(frozen=True)
class Outcomes:
    """The scores of a batch on every example. Arrays have an axis of predictors and then one of cells."""

    tallies: Tallies
    rows: np.ndarray  # The predictors' indices in the whole sweep.
    examples: Examples
    needs: Needs
    scans: Scans
    workers: Workers

    def __len__(self) -> int:
        return len(self.tallies.sums)

    @property
    def predictions(self) -> np.ndarray:
        return self.tallies.predictions[:, : len(self.examples)]

    def mean(self, loss: int) -> np.ndarray:
        """Return the weighted mean of a loss, such as `tallies.NLL`, in each cell."""
        return self.tallies.sums[:, loss] / self.examples.mass

    def of_examples(self, rows: np.ndarray) -> "Outcomes":
        """Restrict the predictions, sort keys and probabilities to a subset or a resample of the examples."""
        columns, tallies = pad_examples(rows), self.tallies
        chosen = {
            name: getattr(tallies, name).take(columns, axis=-1)
            for name in ("labels", "sort_keys", "predictions")
        }
        chosen["probabilities"] = tallies.probabilities.take(rows, axis=1)
        return replace(self, tallies=tallies._replace(**chosen), examples=self.examples.take(rows))

    @cached_property
    def counts(self) -> Counts:
        predictions, labels, examples = self.tallies.predictions, self.tallies.labels, self.examples
        weights = np.empty(0) if examples.weights is None else np.array(examples.weights, float)
        mistakes = np.zeros((len(predictions), 3, examples.n_classes))

        def count(rows: slice) -> None:
            self.scans.count_mistakes(predictions[rows], labels, weights, len(examples), mistakes[rows])

        self._in_chunks(count, 16 * _CHUNK)
        hits = examples.support - mistakes[:, MISSED]
        return Counts(hits, examples.support, hits + mistakes[:, MISTAKEN], mistakes[:, SQUARED_DISTANCE])

    @cached_property
    def _bounds(self) -> np.ndarray:
        """The boundaries of the groups of examples that are ranked together: each class, or all examples."""
        examples = self.examples
        if examples.per != "class":
            return np.array([0, len(examples)])
        return np.append(0, np.bincount(examples.labels, minlength=examples.n_classes).cumsum())

    @property
    def ranks(self) -> np.ndarray:
        """The sums of `Scans.scan_ranks`, with shape (sum, predictor, cell)."""
        return np.moveaxis(self._ranked[0], -1, 0)

    @property
    def bins(self) -> np.ndarray:
        """The confidence bins as (content, predictor, cell, bin), least confident first.

        Their weights are in multiples of `Examples.unit`.
        """
        return np.moveaxis(self._ranked[1][:, :, ::-1], -1, 0)

    @cached_property
    def _ranked(self) -> tuple[np.ndarray, np.ndarray]:
        shape = (len(self.tallies.sort_keys), len(self._bounds) - 1)
        ranks, bins = np.zeros((*shape, RISK + 1)), np.empty((*shape, BINS, 3))
        bin_ends = last_keys(1 + _EDGE_SLACK - np.arange(BINS)[::-1] / BINS)

        def scan(rows: slice, keys: np.ndarray, bounds: np.ndarray) -> None:
            self.scans.scan_ranks(keys, bounds, Needs.RISK in self.needs, ranks[rows])
            self.scans.fill_bins(keys, bounds, bin_ends, bins[rows])

        self.for_sorted_keys(scan)
        return ranks, bins

    def for_sorted_keys(self, use: Callable[[slice, np.ndarray, np.ndarray], None]) -> None:
        """Call `use(rows, keys, bounds)` for chunks of predictors, with keys sorted within each cell."""
        examples, bounds, by_class = self.examples, self._bounds, self.examples.per == "class"
        columns, weights = np.arange(self.tallies.sort_keys.shape[1]), None
        if by_class:
            columns[: len(examples)] = np.argsort(examples.labels, kind="stable")
        if examples.places is not None:
            weights = pad_examples(examples.places.astype(np.float32))[columns]

        def sort(rows: slice) -> None:
            keys = self.tallies.sort_keys[rows]
            keys = keys.take(columns, axis=1) if by_class else keys
            keys = keys.copy() if weights is None else weighted_keys(keys, weights)
            for start, stop in pairwise(bounds):
                keys[:, start:stop].sort()  # NumPy's vectorised sort is much faster than numba's.
            use(rows, keys, bounds)

        self._in_chunks(sort, _CHUNK * min(len(bounds) - 1, 8))

    def order_of_confidence(self, row: int) -> np.ndarray:
        """Return a positive number for each example that increases with one predictor's confidence."""
        return 2.0**31 - (self.tallies.sort_keys[row, : len(self.examples)] >> 1)

    def _in_chunks(self, work: Callable[[slice], None], chunk_size: int) -> None:
        step = max(chunk_size // len(self.examples), 1)
        self.workers.run(work, [slice(start, start + step) for start in range(0, len(self), step)])
