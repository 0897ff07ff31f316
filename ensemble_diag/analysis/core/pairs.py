"""How pairs of models agree and err together, counted for as many pairs at a time as memory allows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ensemble_diag.analysis.core.context import AnalysisContext
from ensemble_diag.analysis.core.scoring import predictions_of
from ensemble_diag.engine.examples import Examples
from ensemble_diag.engine.jobs import CountPairs
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.running import sweep
from ensemble_diag.engine.tallies import FIRST_WRONG
from ensemble_diag.store import SplitData

_BYTES_PER_PAIR = 400  # of its places, and of the predictor that stands for it in a sweep
_BYTES_PER_CELL = 200  # of a pair's counts, its table and what a formula makes of it
_MOST_PAIRS = 2**19
_SPARSEST = 16  # a matrix product may count this many times the pairs that are wanted


class PairTable(NamedTuple):
    """Shares of the examples, by (pair, cell). The letters are Kuncheva and Whitaker's (2003)."""

    differ: np.ndarray
    a: np.ndarray  # both right
    b: np.ndarray  # only the first
    c: np.ndarray  # only the second
    d: np.ndarray  # neither


def most_pairs(context: AnalysisContext, cells: int = 1) -> int:
    return min(max(context.resources.memory // (_BYTES_PER_PAIR + _BYTES_PER_CELL * cells), 1), _MOST_PAIRS)


def bands(context: AnalysisContext) -> list[range]:
    """Runs of the store's models, few enough that their pairs with every model can be listed."""
    count = len(context.resolved.meta)
    step = max(most_pairs(context) // count, 1)
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


def all_pairs(context: AnalysisContext, *, with_itself: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The first and second models of each pair of the store's, a band at a time."""
    for band in bands(context):
        first, second = np.triu_indices(len(band), band.start + (not with_itself), len(context.resolved.meta))
        if len(first):
            yield first + band.start, second


@dataclass(frozen=True)
class PairCounter:
    context: AnalysisContext
    split: SplitData
    per: str | None
    models: np.ndarray  # all that may be asked for, ascending

    def tables(self, first: np.ndarray, second: np.ndarray) -> Iterator[tuple[slice, PairTable]]:
        step = most_pairs(self.context, self.context.cells(self.split, self.per))
        for some in (slice(start, start + step) for start in range(0, len(first), step)):
            yield some, self.table(first[some], second[some])

    def table(self, first: np.ndarray, second: np.ndarray) -> PairTable:
        """NaN for a pair that lacks the split, and for what needs labels that are not there."""
        split, examples = self.split, self._examples
        rows = np.flatnonzero(split.present[first] & split.present[second])
        counts, sizes = np.full((4, len(first), self.context.cells(split, self.per)), np.nan), np.ones(1)
        if examples is not None and len(rows) and (split.labels is not None or self.per != "class"):
            counts[:, rows], sizes = self._counts(examples, first[rows], second[rows]), examples.mass
        if split.labels is None:
            counts[FIRST_WRONG:] = np.nan
        differ, first_wrong, second_wrong, both = counts
        table = (
            differ,
            sizes - first_wrong - second_wrong + both,
            second_wrong - both,
            first_wrong - both,
            both,
        )
        with np.errstate(invalid="ignore"):  # differences of weights leave a trace where there is no example
            return PairTable(*(np.where(count < 1e-13 * sizes, 0, count) / sizes for count in table))

    @cached_property
    def _examples(self) -> Examples | None:
        split = self.split
        labels = np.zeros(split.n_examples, np.int32) if split.labels is None else split.labels
        return self.context.examples(split, labels, self.per)

    @cached_property
    def _present(self) -> np.ndarray:
        return self.models[self.split.present[self.models]]

    @cached_property
    def _predictions(self) -> np.ndarray:
        return predictions_of(self.context, self.split, self._present)

    def _counts(self, examples: Examples, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """(count, pair, cell): from products of matrices if the pairs are dense, or else pair by pair."""
        resources = self.context.resources
        (left, rows), (right, columns) = _distinct(first), _distinct(second)
        held = len(self._present) * len(examples) * np.min_scalar_type(examples.n_classes - 1).itemsize
        if not self.per and len(left) * len(right) <= _SPARSEST * len(first) and 4 * held <= resources.memory:
            places = np.searchsorted(self._present, left), np.searchsorted(self._present, right)
            found = _products(self._predictions, *places, examples, most_pairs(self.context) * 8)
            return found[:, rows, columns, None]
        members = np.stack([first, second], 1).ravel()
        pairs = Predictors.of(2 * np.arange(len(first) + 1), members, np.ones(len(members)))
        counts = sweep(self.split, pairs, CountPairs(examples), resources, self.split.name)["counts"]
        return np.moveaxis(counts, 1, 0)


def _distinct(models: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `np.unique` with its inverse, but with no sort."""
    occurs = np.bincount(models) > 0
    return np.flatnonzero(occurs), (occurs.cumsum() - 1)[models]


def _products(
    predictions: np.ndarray, left: np.ndarray, right: np.ndarray, examples: Examples, most_values: int
) -> np.ndarray:
    """The counts of `CountPairs` as (count, left model, right model)."""
    counts = np.zeros((4, len(left), len(right)))
    differ, first_wrong, second_wrong, both_wrong = counts
    # Without weights the sums are small whole numbers, which float32 holds exactly.
    weights = np.ones(len(examples), np.float32) if examples.weights is None else examples.weights
    step = max(most_values // (len(left) + len(right)), 1)
    for some in (slice(start, start + step) for start in range(0, len(examples), step)):
        first, second, mass = predictions[left, some], predictions[right, some], weights[some]
        errs, other_errs = ((each != examples.labels[some]).astype(mass.dtype) for each in (first, second))
        first_wrong += (errs @ mass)[:, None]
        second_wrong += other_errs @ mass
        both_wrong += (errs * mass) @ other_errs.T
        differ += mass.sum()
        # Each round takes one of the classes that are predicted for an example. Most examples have few.
        waiting = np.ones(first.shape, bool)
        while len(mass):
            taken = first[waiting.argmax(0), np.arange(len(mass))]
            differ -= ((first == taken) * mass) @ (second == taken).astype(mass.dtype).T
            waiting &= first != taken
            more = waiting.any(0)
            first, second, waiting, mass = first[:, more], second[:, more], waiting[:, more], mass[more]
    return counts
