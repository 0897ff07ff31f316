"""Count how often pairs of models disagree or err together, for as many pairs at a time as memory allows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ensemble_diag.analysis.context import AnalysisContext
from ensemble_diag.analysis.scoring import predictions_of
from ensemble_diag.engine.batch import Examples
from ensemble_diag.engine.jobs import CountPairs
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.running import sweep
from ensemble_diag.engine.tallies import FIRST_WRONG
from ensemble_diag.ensembles.resolved import ResolvedEnsembles
from ensemble_diag.store import SplitData

_BYTES_PER_PAIR = 400  # A pair's indices, and the predictor that stands for it in a sweep.
_BYTES_PER_CELL = 200  # A pair's counts, its table, and the temporary arrays of a formula.
_MAX_PAIRS = 2**19  # This bounds a batch of pairs however much memory is allowed.
_MAX_WASTE = 16  # A matrix product is used if it counts at most this many times the pairs that are wanted.


class PairTable(NamedTuple):
    """The shares of the examples with each joint outcome of two models, as (pair, cell) arrays.

    The letters are those of Kuncheva and Whitaker (2003).
    """

    differ: np.ndarray  # The two models predict different classes.
    a: np.ndarray  # Both are right.
    b: np.ndarray  # Only the first is right.
    c: np.ndarray  # Only the second is right.
    d: np.ndarray  # Both are wrong.


def max_pairs(context: AnalysisContext, cells: int = 1) -> int:
    """Return how many pairs fit in working memory at once."""
    return min(max(context.resources.memory // (_BYTES_PER_PAIR + _BYTES_PER_CELL * cells), 1), _MAX_PAIRS)


def model_blocks(context: AnalysisContext) -> list[range]:
    """Split the models into blocks so small that their pairs with all models fit in memory."""
    count = len(context.resolved.meta)
    step = max(max_pairs(context) // count, 1)
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


def all_pairs(context: AnalysisContext, *, with_itself: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the first and the second models of all pairs in the store, one block at a time."""
    for block in model_blocks(context):
        first, second = np.triu_indices(
            len(block), block.start + (not with_itself), len(context.resolved.meta)
        )
        if len(first):
            yield first + block.start, second


@dataclass(frozen=True)
class PairCounter:
    """Compute the `PairTable` of any pairs of models on one split, under the breakdown `per`."""

    context: AnalysisContext
    split: SplitData
    per: str | None
    models: np.ndarray  # Every model that a pair may name, in ascending order.

    def tables(self, first: np.ndarray, second: np.ndarray) -> Iterator[tuple[slice, PairTable]]:
        """Yield slices of the given pairs that fit in memory, each with its table."""
        step = max_pairs(self.context, self.context.cells(self.split, self.per))
        for some in (slice(start, start + step) for start in range(0, len(first), step)):
            yield some, self.table(first[some], second[some])

    def table(self, first: np.ndarray, second: np.ndarray) -> PairTable:
        """Return the table of some pairs. It is NaN where a model or the needed labels are missing."""
        split, examples = self.split, self._examples
        rows = np.flatnonzero(split.present[first] & split.present[second])
        counts, sizes = np.full((4, len(first), self.context.cells(split, self.per)), np.nan), np.ones(1)
        if examples is not None and len(rows) and (split.labels is not None or self.per != "class"):
            counts[:, rows], sizes = self._counts(examples, first[rows], second[rows]), examples.mass
        if split.labels is None:
            counts[FIRST_WRONG:] = np.nan
        differ, first_wrong, second_wrong, both = counts
        both_right = sizes - first_wrong - second_wrong + both
        table = differ, both_right, second_wrong - both, first_wrong - both, both
        with np.errstate(invalid="ignore"):  # Subtracting weights leaves rounding error in an empty cell.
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
        """Return (count, pair, cell), by matrix products if the pairs are dense, or else pair by pair."""
        resources = self.context.resources
        (left, rows), (right, columns) = _unique(first), _unique(second)
        held = len(self._present) * len(examples) * np.min_scalar_type(examples.n_classes - 1).itemsize
        if (
            not self.per
            and len(left) * len(right) <= _MAX_WASTE * len(first)
            and 4 * held <= resources.memory
        ):
            places = np.searchsorted(self._present, left), np.searchsorted(self._present, right)
            found = _count_by_products(self._predictions, *places, examples, max_pairs(self.context) * 8)
            return found[:, rows, columns, None]
        members = np.stack([first, second], 1).ravel()
        pairs = Predictors.of(2 * np.arange(len(first) + 1), members, np.ones(len(members)))
        counts = sweep(self.split, pairs, CountPairs(examples), resources, self.split.name)["counts"]
        return np.moveaxis(counts, 1, 0)


def _unique(models: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct models and the inverse index, like `np.unique` but without sorting."""
    occurs = np.bincount(models) > 0
    return np.flatnonzero(occurs), (occurs.cumsum() - 1)[models]


def _count_by_products(
    predictions: np.ndarray, left: np.ndarray, right: np.ndarray, examples: Examples, max_values: int
) -> np.ndarray:
    """Return the counts of the job `CountPairs` as a (count, left model, right model) array."""
    counts = np.zeros((4, len(left), len(right)))
    differ, first_wrong, second_wrong, both_wrong = counts
    # Without weights the sums are small whole numbers, which float32 holds exactly.
    weights = np.ones(len(examples), np.float32) if examples.weights is None else examples.weights
    step = max(max_values // (len(left) + len(right)), 1)
    for some in (slice(start, start + step) for start in range(0, len(examples), step)):
        first, second, mass = predictions[left, some], predictions[right, some], weights[some]
        wrong, other_wrong = ((each != examples.labels[some]).astype(mass.dtype) for each in (first, second))
        first_wrong += (wrong @ mass)[:, None]
        second_wrong += other_wrong @ mass
        both_wrong += (wrong * mass) @ other_wrong.T
        differ += mass.sum()
        # Each round subtracts the pairs that agree on one more class of each example. Few rounds are needed,
        # because the models predict only a few distinct classes for most examples.
        uncounted = np.ones(first.shape, bool)
        while len(mass):
            taken = first[uncounted.argmax(0), np.arange(len(mass))]
            differ -= ((first == taken) * mass) @ (second == taken).astype(mass.dtype).T
            uncounted &= first != taken
            more = uncounted.any(0)
            first, second, uncounted, mass = first[:, more], second[:, more], uncounted[:, more], mass[more]
    return counts


class MemberPairs:
    """Count how often each ensemble contains each pair of models, for one block of first models.

    Each member that lies in the block is paired with the later members of its ensemble. A model that is
    listed twice is two members. The occurrences are never all listed at once.

    Attributes
    ----------
    pairs : tuple of numpy.ndarray
        The first and the second model of each distinct pair.
    """

    def __init__(self, resolved: ResolvedEnsembles, block: range, max_pairs: int) -> None:
        self._block, self._max_pairs, self._n_models = block, max_pairs, len(resolved.meta)
        self._members = np.repeat(resolved.predictors.models, resolved.counts)
        self._positions = np.flatnonzero((self._members >= block.start) & (self._members < block.stop))
        ends = np.cumsum(resolved.sizes)
        self._ensembles = np.searchsorted(ends, self._positions, "right")
        self._n_later = ends[self._ensembles] - self._positions - 1
        occurs = np.zeros(len(block) * self._n_models, bool)
        for _, codes in self._occurrences():
            occurs[codes] = True
        first, second = np.divmod(np.flatnonzero(occurs), self._n_models)
        self.pairs, self._pair_of_code = (first + block.start, second), occurs.cumsum() - 1

    def counts(self, pairs: slice) -> Iterator[tuple[slice, Any]]:
        """Yield slices of the ensembles, each with a sparse (ensemble, pair) array of counts."""
        from scipy.sparse import csr_array

        for some, codes in self._occurrences():
            rows = slice(self._ensembles[some][0], self._ensembles[some][-1] + 1)
            counts = np.bincount(self._ensembles[some] - rows.start, self._n_later[some]).astype(int)
            entries = np.ones(len(codes)), self._pair_of_code[codes], np.append(0, counts.cumsum())
            yield rows, csr_array(entries, (len(counts), len(self.pairs[0])))[:, pairs]

    def _occurrences(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield slices of the block's members, each with an integer code for every pair that they start."""
        before = np.cumsum(self._n_later) - self._n_later
        starts = np.flatnonzero(np.diff(before // self._max_pairs, prepend=-1))
        for some in map(slice, starts, [*starts[1:], None]):
            positions, n_later = self._positions[some], self._n_later[some]
            offsets = positions + 1 - (before[some] - before[some][0])
            partners = np.arange(n_later.sum()) + np.repeat(offsets, n_later)
            firsts = (self._members[positions] - self._block.start) * self._n_models
            yield some, np.repeat(firsts, n_later) + self._members[partners]
