"""`diversity` and `pairwise`: how much the members of an ensemble differ."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ensemble_diag._messages import check_name
from ensemble_diag.analysis.context import AnalysisContext, Names
from ensemble_diag.analysis.metrics import METRICS, summed
from ensemble_diag.analysis.recipe_scoring import EnsemblesLike, without_recipes
from ensemble_diag.analysis.scoring import ScoringPlan, predictions_of, score, stand_in_labels
from ensemble_diag.engine.batch import Examples
from ensemble_diag.engine.jobs import Arrays, CountPairs
from ensemble_diag.engine.outcomes import Needs
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.engine.tallies import ENTROPY, FIRST_WRONG
from ensemble_diag.ensembles.resolved import ResolvedEnsembles
from ensemble_diag.poolings import PROB, SINGLE, VOTE
from ensemble_diag.store import SplitData, StoreLike, as_store

# How pairs of models agree and err together, counted for as many pairs at a time as memory allows.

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


# `diversity` and `pairwise`: how much the members of an ensemble differ.


def _disagreement(t: PairTable) -> np.ndarray:
    return t.differ


def _q_statistic(t: PairTable) -> np.ndarray:
    return (t.a * t.d - t.b * t.c) / (t.a * t.d + t.b * t.c)


def _correlation(t: PairTable) -> np.ndarray:
    return (t.a * t.d - t.b * t.c) / np.sqrt((t.a + t.b) * (t.c + t.d) * (t.a + t.c) * (t.b + t.d))


def _double_fault(t: PairTable) -> np.ndarray:
    return t.d


def _kappa(t: PairTable) -> np.ndarray:
    return 2 * (t.a * t.d - t.b * t.c) / ((t.a + t.b) * (t.b + t.d) + (t.a + t.c) * (t.c + t.d))


PAIRWISE: dict[str, Callable[[PairTable], np.ndarray]] = {
    "disagreement": _disagreement,
    "q_statistic": _q_statistic,
    "correlation": _correlation,
    "double_fault": _double_fault,
    "kappa": _kappa,
}
MEASURES = (
    "disagreement",
    "mutual_information",
    *(name for name in PAIRWISE if name != "disagreement"),
    "improvement_rate",
    "disagreement_error_ratio",
)
_BY_EXAMPLE = ("disagreement", "mutual_information", "double_fault")


_ENTROPY = summed("entropy", "entropy (nats)", False, np.inf, Needs.ENTROPY, ENTROPY)
_SCORED = (_ENTROPY, METRICS["accuracy"])  # of each member, and of each pooling


def diversity(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    splits: Names | None = None,
    per: str | None = None,
    frequency: str = "thirds",
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Measure how the members of each ensemble differ. The arguments are those of `evaluate`.

    A `Recipe` stands for its members and their weights.

    Returns
    -------
    xarray.Dataset
        ``disagreement`` and ``mutual_information``, which need no labels; ``q_statistic``, ``correlation``,
        ``double_fault`` and ``kappa``; and the vote's ``improvement_rate`` and ``disagreement_error_ratio``.
        Pairwise measures are unweighted means over the pairs of members for which they are defined.

    Notes
    -----
    For a pair, a, b, c and d are the shares of the examples that both get right, only the first, only the
    second, and neither. M is the number of members.

    | variable | definition |
    |---|---|
    | `disagreement` | the share of examples on which a pair predicts different classes |
    | `mutual_information` | the entropy of the `prob` pool minus the members' mean entropy, in nats |
    | `q_statistic` | `(ad - bc) / (ad + bc)` |
    | `correlation` | `(ad - bc) / sqrt((a+b)(c+d)(a+c)(b+d))` |
    | `double_fault` | `d` |
    | `kappa` | `2(ad - bc) / ((a+b)(b+d) + (a+c)(c+d))` |
    | `improvement_rate` | `(err_single - err_vote) / err_single` |
    | `disagreement_error_ratio` | `(M - 1) / M * disagreement / err_single` |

    A zero denominator gives NaN, and so does an ensemble of one. A member that is listed twice is two
    members. `per="example"` breaks down `disagreement`, `mutual_information` and `double_fault`.

    References
    ----------
    Kuncheva and Whitaker (2003), Measures of Diversity in Classifier Ensembles.
    Theisen et al. (2023), When are Ensembles Really Effective?
    """
    context = AnalysisContext(
        store,
        without_recipes(ensembles)[0],
        splits,
        Resources.checked(n_jobs, memory, client),
        per,
        frequency,
    )
    model_values = len(_SCORED) * len(context.ensembles.distinct_models)
    context.check_size(1, [context.per] * len(MEASURES), model_values=model_values)
    by_split = [_diversity_of_split(context, split) for split in context.splits]
    variables = {
        name: context.variable(
            [found[name] for found in by_split], ("ensemble",), _breakdown(name, context.per)
        )
        for name in MEASURES
    }
    return context.result(variables, {})


def pairwise(
    store: StoreLike,
    *,
    measure: str = "disagreement",
    splits: Names | None = None,
    per: str | None = None,
    frequency: str = "thirds",
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """One measure for every pair of the store's models, over split, model and other_model.

    `measure` is ``disagreement``, ``q_statistic``, ``correlation``, ``double_fault`` or ``kappa``. The other
    arguments are those of `evaluate`.
    """
    check_name("measure", measure, PAIRWISE)
    store = as_store(store)
    names = store.models.index
    context = AnalysisContext(
        store, [names], splits, Resources.checked(n_jobs, memory, client), per, frequency
    )
    per = _breakdown(measure, context.per)
    context.check_size(len(names) ** 2, [per])
    # The splits are filled in place, since a square of thousands of models is large.
    cells = [context.cells(split, per) for split in context.splits]
    squares = np.full((len(cells), len(names), len(names), max(cells)), np.nan)
    for split, padded, width in zip(context.splits, squares, cells, strict=True):
        counter, square = PairCounter(context, split, per, np.arange(len(names))), padded[..., :width]
        for first, second in all_pairs(context, with_itself=True):
            for some, table in counter.tables(first, second):
                square[first[some], second[some]] = square[second[some], first[some]] = _measure(
                    measure, table
                )
    variable = context.stacked_variable(squares, ("model", "other_model"), per)
    return context.result({measure: variable}, {}, model=names, other_model=names)


def _breakdown(measure: str, per: str | None) -> str | None:
    return None if per == "example" and measure not in _BY_EXAMPLE else per


def _measure(name: str, table: PairTable) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return PAIRWISE[name](table)


def _overall(by_cell: np.ndarray, measure: str, per: str | None, split: SplitData) -> np.ndarray:
    """The mean over examples, for a measure that one example does not have."""
    return (
        by_cell if _breakdown(measure, per) == per else np.average(by_cell, -1, split.weights, keepdims=True)
    )


def _diversity_of_split(context: AnalysisContext, split: SplitData) -> Arrays:
    """Each measure as (ensemble, cell)."""
    found = _means_over_pairs(context, split)
    labels = (
        stand_in_labels(context, split) if split.labels is None and context.per != "class" else split.labels
    )
    plan = ScoringPlan.of(context.ensembles, [SINGLE, PROB, VOTE])
    scores = plan.arrange(score(context, split, labels, plan.models, plan.pooled, _SCORED))
    member_entropy, pooled_entropy, _ = np.moveaxis(scores["entropy"], 1, 0)
    member_error, _, vote_error = np.moveaxis(
        _overall(1 - scores["accuracy"], "error", context.per, split), 1, 0
    )
    # Weights that sum to 1 only up to rounding leave faultless members a trace of error.
    member_error = np.where((member_error > 1e-12) & (split.labels is not None), member_error, np.nan)
    with_replacement = (1 - 1 / context.resolved.sizes[:, None]) * found["disagreement"]
    return found | {
        "mutual_information": np.maximum(pooled_entropy - member_entropy, 0),
        "improvement_rate": 1 - vote_error / member_error,
        "disagreement_error_ratio": _overall(with_replacement, "ratio", context.per, split) / member_error,
    }


def _means_over_pairs(context: AnalysisContext, split: SplitData) -> Arrays:
    """Each pairwise measure as (ensemble, cell), over the pairs for which it is defined."""
    shapes = {
        name: (len(context.resolved), context.cells(split, _breakdown(name, context.per)))
        for name in PAIRWISE
    }
    totals = {name: np.zeros(shape) for name, shape in shapes.items()}
    defined = {name: np.zeros(shape) for name, shape in shapes.items()}
    counter = PairCounter(context, split, context.per, context.ensembles.distinct_models)
    for band in bands(context):
        meetings = Meetings(context.resolved, band, most_pairs(context))
        for some, table in counter.tables(*meetings.pairs):
            values = {
                name: _measure(
                    name, PairTable(*(_overall(share, name, context.per, split) for share in table))
                )
                for name in PAIRWISE
            }
            finite = {name: np.isfinite(own) for name, own in values.items()}
            values = {name: np.nan_to_num(values.pop(name)) for name in PAIRWISE}
            for rows, times in meetings.times(some):
                for name in PAIRWISE:
                    totals[name][rows] += times @ values[name]
                    defined[name][rows] += times @ finite[name]
    whole = context.ensembles.over_members(np.logical_and, split.present[context.ensembles.models])
    with np.errstate(invalid="ignore"):
        return {name: np.where(whole[:, None], totals[name] / defined[name], np.nan) for name in PAIRWISE}


# Which pairs of models meet in which ensembles, without ever listing all the meetings at once.


class Meetings:
    """Of each member that is in a band of models with the members after it. A repeat counts as a member."""

    def __init__(self, resolved: ResolvedEnsembles, band: range, most: int) -> None:
        self._band, self._most, self._n_models = band, most, len(resolved.meta)
        self._members, ends = (
            np.repeat(resolved.predictors.models, resolved.counts),
            np.cumsum(resolved.sizes),
        )
        self._places = np.flatnonzero((self._members >= band.start) & (self._members < band.stop))
        self._ensembles = np.searchsorted(ends, self._places, "right")
        self._later = ends[self._ensembles] - self._places - 1
        meet = np.zeros(len(band) * self._n_models, bool)
        for _, codes in self._listed():
            meet[codes] = True
        first, second = np.divmod(np.flatnonzero(meet), self._n_models)
        self.pairs, self._pair_of = (first + band.start, second), meet.cumsum() - 1

    def times(self, pairs: slice) -> Iterator[tuple[slice, Any]]:
        """Runs of ensembles, each with a sparse (ensemble, one of those `pairs`) of how often they meet."""
        from scipy.sparse import csr_array

        for some, codes in self._listed():
            rows = slice(self._ensembles[some][0], self._ensembles[some][-1] + 1)
            counts = np.bincount(self._ensembles[some] - rows.start, self._later[some]).astype(int)
            entries = np.ones(len(codes)), self._pair_of[codes], np.append(0, counts.cumsum())
            yield rows, csr_array(entries, (len(counts), len(self.pairs[0])))[:, pairs]

    def _listed(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of the members, and a code for the pair in each of their meetings."""
        before = np.cumsum(self._later) - self._later
        starts = np.flatnonzero(np.diff(before // self._most, prepend=-1))
        for some in map(slice, starts, [*starts[1:], None]):
            places, later = self._places[some], self._later[some]
            partners = np.arange(later.sum()) + np.repeat(
                places + 1 - (before[some] - before[some][0]), later
            )
            firsts = (self._members[places] - self._band.start) * self._n_models
            yield some, np.repeat(firsts, later) + self._members[partners]
