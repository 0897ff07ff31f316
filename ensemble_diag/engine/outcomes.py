"""What a batch of predictors did on every example, and the counts and sums that metrics are made of."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Flag, auto
from functools import cached_property
from itertools import pairwise

import numpy as np

from ensemble_diag.engine.kernels.counting import ORDERED_PAIRS, RISK, count_mistakes, fill_bins, scan_ranks
from ensemble_diag.engine.kernels.scratch import BRIER, ENTROPY, NLL, RIGHT, TOP5, Tallies
from ensemble_diag.engine.kernels.sort_keys import last_keys
from ensemble_diag.engine.simd.lanes import pad_examples
from ensemble_diag.engine.workers import Workers

BINS = 15
_EDGE_SLACK = 1e-6  # keeps a confidence of 0.4 that was rounded down on its edge
_CHUNK = 150_000  # keys that are sorted and scanned in one go, while they are in cache


class Needs(Flag):
    """What a metric needs from the kernel."""

    PREDICTIONS = auto()
    NLL = auto()
    BRIER = auto()
    RIGHT = auto()
    TOP5 = auto()
    ENTROPY = auto()
    RANKS = auto()
    RISK = auto()  # the part of the scan of ranks that few metrics use

    @property
    def losses(self) -> int:
        """How many of the kernel's sums are kept."""
        last = {
            Needs.ENTROPY: ENTROPY,
            Needs.TOP5: TOP5,
            Needs.RIGHT: RIGHT,
            Needs.BRIER: BRIER,
            Needs.NLL: NLL,
        }
        return next((int(loss) + 1 for need, loss in last.items() if need in self), 0)


@dataclass(frozen=True)
class Outcomes:
    """Arrays have a row for each predictor, then an axis of cells: one, or one for each class or example."""

    tallies: Tallies
    n_examples: int
    n_classes: int
    per: str | None
    needs: Needs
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
        """The predictions and keys of a subset or a resample."""
        columns, tallies = pad_examples(examples), self.tallies
        chosen = {
            name: getattr(tallies, name).take(columns, axis=-1)
            for name in ("labels", "sort_keys", "predictions")
        }
        return replace(self, tallies=tallies._replace(**chosen), n_examples=len(examples), per=None)

    @cached_property
    def mistakes(self) -> np.ndarray:
        """Two counts for each predictor and class: its examples that were missed, and others taken for it."""
        predictions, labels = self.tallies.predictions, self.tallies.labels
        counts = np.zeros((2, len(predictions), self.n_classes), np.int32)

        def count(rows: slice) -> None:
            count_mistakes(predictions[rows], labels, self.n_examples, counts[0, rows], counts[1, rows])

        self._in_chunks(count, 16 * _CHUNK)
        return counts

    @cached_property
    def ranked_counts(self) -> np.ndarray:
        """How many examples are ranked together in each cell. A single example has no ranking."""
        return self.support if self.per == "class" else np.array([self.n_examples])

    @property
    def ranks(self) -> np.ndarray:
        """(sum, predictor, cell), as `counting.scan_ranks` gives them."""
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
            scan_ranks(keys, bounds, Needs.RISK in self.needs, ranks[rows])
            fill_bins(keys, bounds, bin_ends, bins[rows])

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

    def ordered_pairs_by_prediction(self) -> np.ndarray:
        """Pairs of a right and a wrong example with one prediction, the right surer; ties count half."""
        pairs = np.empty(len(self.predictions))

        def count(rows: slice) -> None:
            for row in range(len(pairs))[rows]:
                keys, predictions = self.tallies.sort_keys[row, : self.n_examples], self.predictions[row]
                parts = [np.sort(keys[predictions == prediction]) for prediction in range(self.n_classes)]
                ranks = np.zeros((1, self.n_classes, RISK + 1))
                scan_ranks(np.concatenate(parts)[None], np.cumsum([0, *map(len, parts)]), False, ranks)
                pairs[row] = ranks[..., ORDERED_PAIRS].sum()

        self._in_chunks(count, _CHUNK)
        return pairs

    def _in_chunks(self, work: Callable[[slice], None], chunk_size: int) -> None:
        step = max(chunk_size // self.n_examples, 1)
        self.workers.run(work, [slice(start, start + step) for start in range(0, len(self), step)])
