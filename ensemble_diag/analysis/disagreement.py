"""`diversity` and `pairwise`: how much the members of an ensemble differ."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ensemble_diag._messages import check_name
from ensemble_diag.analysis.core.context import AnalysisContext, Names
from ensemble_diag.analysis.core.metrics import METRICS, summed
from ensemble_diag.analysis.core.scoring import ScoringPlan, score, stand_in_labels
from ensemble_diag.analysis.core.served import EnsemblesLike, without_recipes
from ensemble_diag.engine.jobs import Arrays, CountPairs
from ensemble_diag.engine.outcomes import Needs
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.engine.tallies import ENTROPY, FIRST_WRONG
from ensemble_diag.ensembles.resolved import ResolvedEnsembles
from ensemble_diag.poolings import PROB, SINGLE, VOTE
from ensemble_diag.store import SplitData, StoreLike, as_store


class PairTable(NamedTuple):
    """Shares of the examples, by (pair, cell). The letters are Kuncheva and Whitaker's (2003)."""

    differ: np.ndarray
    a: np.ndarray  # both right
    b: np.ndarray  # only the first
    c: np.ndarray  # only the second
    d: np.ndarray  # neither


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
_BYTES_PER_CELL = 160  # of a pair's counts, its table and what a formula makes of it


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
    """Measure how the members of each ensemble differ. The arguments are those of :func:`evaluate`.

    A `Recipe` stands for its members and their weights.

    Returns
    -------
    ``disagreement`` and ``mutual_information``, which need no labels; ``q_statistic``, ``correlation``,
    ``double_fault`` and ``kappa``; and the vote's ``improvement_rate`` and ``disagreement_error_ratio``.
    Pairwise measures are unweighted means over the pairs of members for which they are defined.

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
    arguments are those of :func:`evaluate`.
    """
    check_name("measure", measure, PAIRWISE)
    store = as_store(store)
    names = store.models.index
    context = AnalysisContext(
        store, [names], splits, Resources.checked(n_jobs, memory, client), per, frequency
    )
    per = _breakdown(measure, context.per)
    context.check_size(len(names) ** 2, [per])
    first, second = np.triu_indices(len(names))
    by_split = []
    for split in context.splits:
        square = np.empty((len(names), len(names), context.cells(split, per)))
        for some, table in _pair_tables(context, split, first, second, per):
            square[first[some], second[some]] = square[second[some], first[some]] = _measure(measure, table)
        by_split.append(square)
    variable = context.variable(by_split, ("model", "other_model"), per)
    return context.result({measure: variable}, {}, model=names, other_model=names)


def pair_table(
    context: AnalysisContext, split: SplitData, first: np.ndarray, second: np.ndarray, per: str | None
) -> PairTable:
    """NaN for a pair that lacks the split, and for what needs labels that are not there."""
    pairs = Predictors.of(
        2 * np.arange(len(first) + 1), np.stack([first, second], 1).ravel(), np.ones(2 * len(first))
    )
    labels = np.zeros(split.n_examples, np.int32) if split.labels is None else split.labels
    examples, rows = context.examples(split, labels, per), pairs.within(split.present)
    counts, sizes = np.full((len(pairs), 4, context.cells(split, per)), np.nan), np.ones(1)
    if examples is not None and len(rows) and (split.labels is not None or per != "class"):
        counts[rows] = sweep(split, pairs.take(rows), CountPairs(examples), context.resources, split.name)[
            "counts"
        ]
        sizes = examples.mass
    if split.labels is None:
        counts[:, FIRST_WRONG:] = np.nan
    differ, first_wrong, second_wrong, both = np.moveaxis(counts, 1, 0)
    table = differ, sizes - first_wrong - second_wrong + both, second_wrong - both, first_wrong - both, both
    with np.errstate(invalid="ignore"):  # differences of weights leave a trace where there is no example
        return PairTable(*(np.where(count < 1e-13 * sizes, 0, count) / sizes for count in table))


def _pair_tables(
    context: AnalysisContext, split: SplitData, first: np.ndarray, second: np.ndarray, per: str | None
) -> Iterator[tuple[slice, PairTable]]:
    """As many pairs at a time as memory allows."""
    step = max(context.resources.memory // (_BYTES_PER_CELL * context.cells(split, per)), 1)
    for some in (slice(start, start + step) for start in range(0, len(first), step)):
        yield some, pair_table(context, split, first[some], second[some], per)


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
    first, second, times = _member_pairs(context.resolved)
    shapes = {
        name: (len(context.resolved), context.cells(split, _breakdown(name, context.per)))
        for name in PAIRWISE
    }
    totals = {name: np.zeros(shape) for name, shape in shapes.items()}
    defined = {name: np.zeros(shape) for name, shape in shapes.items()}
    for some, table in _pair_tables(context, split, first, second, context.per):
        meetings = times[:, some]
        for name in PAIRWISE:
            values = _measure(
                name, PairTable(*(_overall(share, name, context.per, split) for share in table))
            )
            totals[name] += meetings @ np.nan_to_num(values)
            defined[name] += meetings @ np.isfinite(values)
    whole = context.ensembles.over_members(np.logical_and, split.present[context.ensembles.models])
    with np.errstate(invalid="ignore"):
        return {name: np.where(whole[:, None], totals[name] / defined[name], np.nan) for name in PAIRWISE}


def _member_pairs(resolved: ResolvedEnsembles) -> tuple[np.ndarray, np.ndarray, Any]:
    """The pairs of models that meet in some ensemble, and a sparse (ensemble, pair) of how often."""
    from scipy.sparse import csr_array

    members, starts = (
        np.repeat(resolved.predictors.models, resolved.counts),
        np.cumsum(resolved.sizes) - resolved.sizes,
    )
    rows, codes = [], []
    for size in np.unique(resolved.sizes):
        alike = np.flatnonzero(resolved.sizes == size)
        first, second = (members[starts[alike, None] + place] for place in np.triu_indices(size, 1))
        rows.append(np.repeat(alike, first.shape[1]))
        codes.append((first * len(resolved.meta) + second).ravel())
    pairs, columns = np.unique(np.concatenate(codes), return_inverse=True)
    times = csr_array((np.ones(len(columns)), (np.concatenate(rows), columns)), (len(resolved), len(pairs)))
    return *np.divmod(pairs, len(resolved.meta)), times
