"""`diversity` and `pairwise`: how much the members of an ensemble differ."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import check_name
from ensemble_diag.analysis.core.context import AnalysisContext, Names
from ensemble_diag.analysis.core.meetings import Meetings
from ensemble_diag.analysis.core.metrics import METRICS, summed
from ensemble_diag.analysis.core.pairs import PairCounter, PairTable, all_pairs, bands, most_pairs
from ensemble_diag.analysis.core.scoring import ScoringPlan, score, stand_in_labels
from ensemble_diag.analysis.core.served import EnsemblesLike, without_recipes
from ensemble_diag.engine.jobs import Arrays
from ensemble_diag.engine.outcomes import Needs
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.tallies import ENTROPY
from ensemble_diag.poolings import PROB, SINGLE, VOTE
from ensemble_diag.store import SplitData, StoreLike, as_store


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
