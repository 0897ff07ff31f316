"""Measure how much models differ, within each ensemble (`diversity`) or pair by pair (`pairwise`)."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import check_name
from ensemble_diag.analysis.context import AnalysisContext, Names
from ensemble_diag.analysis.metrics import METRICS, summed
from ensemble_diag.analysis.pair_counts import (
    MemberPairs,
    PairCounter,
    PairTable,
    all_pairs,
    max_pairs,
    model_blocks,
)
from ensemble_diag.analysis.recipe_scoring import EnsemblesLike, without_recipes
from ensemble_diag.analysis.scoring import ScoringPlan, score, stand_in_labels
from ensemble_diag.engine.jobs import Arrays
from ensemble_diag.engine.outcomes import Needs
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.tallies import ENTROPY
from ensemble_diag.poolings import PROB, SINGLE, VOTE
from ensemble_diag.store import SplitData, StoreLike, as_store

PAIRWISE: dict[str, Callable[[PairTable], np.ndarray]] = {
    "disagreement": lambda t: t.differ,
    "q_statistic": lambda t: (t.a * t.d - t.b * t.c) / (t.a * t.d + t.b * t.c),
    "correlation": lambda t: (
        (t.a * t.d - t.b * t.c) / np.sqrt((t.a + t.b) * (t.c + t.d) * (t.a + t.c) * (t.b + t.d))
    ),
    "double_fault": lambda t: t.d,
    "kappa": lambda t: 2 * (t.a * t.d - t.b * t.c) / ((t.a + t.b) * (t.b + t.d) + (t.a + t.c) * (t.c + t.d)),
}
MEASURES = (
    "disagreement",
    "mutual_information",
    *(name for name in PAIRWISE if name != "disagreement"),
    "improvement_rate",
    "disagreement_error_ratio",
)
_BY_EXAMPLE = ("disagreement", "mutual_information", "double_fault")  # These are defined for one example.
_ENTROPY = summed("entropy", "entropy (nats)", False, np.inf, Needs.ENTROPY, ENTROPY)
_SCORED = (_ENTROPY, METRICS["accuracy"])  # These are scored for each member and each pool.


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
    """Measure how much the members of each ensemble differ.

    Parameters
    ----------
    store : LogitStore, path or xarray.Dataset
        The saved predictions.
    ensembles : Ensembles, list, dict or Recipe, optional
        The ensembles, as for `evaluate`. The default is each family, and all the models together.
        A `Recipe` stands for its members and their weights.
    splits : str or list of str, optional
        The splits to use. The default is all of them.
    per : str, optional
        Break the results down by ``"class"``, ``"example"``, ``"frequency"`` or an annotated column.
    frequency : {"thirds", "thresholds"}
        How ``per="frequency"`` groups the classes by training count, as for `evaluate`.
    n_jobs : int, optional
        The number of threads. The default is one for each core.
    memory : int or str
        The limit on working memory, such as ``"2GB"``.
    client : dask.distributed.Client, optional
        A Dask cluster to do the work.

    Returns
    -------
    xarray.Dataset
        The measures below, over split and ensemble. ``disagreement`` and ``mutual_information`` need no
        labels. A pairwise measure is the unweighted mean over the pairs of members for which it is defined.

    Notes
    -----
    For a pair of models, a, b, c and d are the shares of the examples that both get right, that only the
    first does, that only the second does, and that neither does. M is the number of members, `err_single` is
    their mean error rate, and `err_vote` is the error rate of their vote.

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

    A zero denominator gives NaN, and so does an ensemble of one. A model that is listed twice counts as two
    members. `per="example"` breaks down only `disagreement`, `mutual_information` and `double_fault`.

    References
    ----------
    Kuncheva and Whitaker (2003), Measures of Diversity in Classifier Ensembles.
    Theisen et al. (2023), When are Ensembles Really Effective?

    Examples
    --------
    >>> store = ed.LogitStore.from_arrays(np.eye(2)[[[0, 0, 1, 1], [0, 1, 1, 1]]] * 3, [0, 0, 1, 1])
    >>> ed.diversity(store, [[0, 1]])["disagreement"].item()
    0.25
    """
    resources = Resources.checked(n_jobs, memory, client)
    context = AnalysisContext(store, without_recipes(ensembles)[0], splits, resources, per, frequency)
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
    """Compute one measure of diversity for every pair of the store's models.

    Parameters
    ----------
    store : LogitStore, path or xarray.Dataset
        The saved predictions.
    measure : {"disagreement", "q_statistic", "correlation", "double_fault", "kappa"}
        The measure. `diversity` gives the formulas.
    splits : str or list of str, optional
        The splits to use. The default is all of them.
    per : str, optional
        Break the results down by ``"class"``, ``"example"``, ``"frequency"`` or an annotated column.
    frequency : {"thirds", "thresholds"}
        How ``per="frequency"`` groups the classes by training count, as for `evaluate`.
    n_jobs : int, optional
        The number of threads. The default is one for each core.
    memory : int or str
        The limit on working memory, such as ``"2GB"``.
    client : dask.distributed.Client, optional
        A Dask cluster to do the work.

    Returns
    -------
    xarray.Dataset
        One variable, named after the measure, over split, model and other_model.

    References
    ----------
    Kuncheva and Whitaker (2003), Measures of Diversity in Classifier Ensembles.

    Examples
    --------
    >>> store = ed.LogitStore.from_arrays(np.eye(2)[[[0, 0, 1, 1], [0, 1, 1, 1]]] * 3, [0, 0, 1, 1])
    >>> ed.pairwise(store)["disagreement"].sel(split="test").values.tolist()
    [[0.0, 0.25], [0.25, 0.0]]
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
                rows, columns = first[some], second[some]
                square[rows, columns] = square[columns, rows] = _measure(measure, table)
    variable = context.stacked_variable(squares, ("model", "other_model"), per)
    return context.result({measure: variable}, {}, model=names, other_model=names)


def _breakdown(measure: str, per: str | None) -> str | None:
    """Return `per`, or None if the measure is not defined under that breakdown."""
    return None if per == "example" and measure not in _BY_EXAMPLE else per


def _measure(name: str, table: PairTable) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return PAIRWISE[name](table)


def _overall(by_cell: np.ndarray, measure: str, per: str | None, split: SplitData) -> np.ndarray:
    """Average over the examples if the measure is not defined for a single example."""
    return (
        by_cell if _breakdown(measure, per) == per else np.average(by_cell, -1, split.weights, keepdims=True)
    )


def _diversity_of_split(context: AnalysisContext, split: SplitData) -> Arrays:
    """Compute each measure on one split, as an (ensemble, cell) array."""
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
    # Members that make no mistake can show a tiny error, because weights sum to 1 only up to rounding.
    member_error = np.where((member_error > 1e-12) & (split.labels is not None), member_error, np.nan)
    with_replacement = (1 - 1 / context.resolved.sizes[:, None]) * found["disagreement"]
    return found | {
        "mutual_information": np.maximum(pooled_entropy - member_entropy, 0),
        "improvement_rate": 1 - vote_error / member_error,
        "disagreement_error_ratio": _overall(with_replacement, "ratio", context.per, split) / member_error,
    }


def _means_over_pairs(context: AnalysisContext, split: SplitData) -> Arrays:
    """Average each pairwise measure over the pairs for which it is defined, by (ensemble, cell)."""
    shapes = {
        name: (len(context.resolved), context.cells(split, _breakdown(name, context.per)))
        for name in PAIRWISE
    }
    totals = {name: np.zeros(shape) for name, shape in shapes.items()}
    defined = {name: np.zeros(shape) for name, shape in shapes.items()}
    counter = PairCounter(context, split, context.per, context.ensembles.distinct_models)
    for block in model_blocks(context):
        members = MemberPairs(context.resolved, block, max_pairs(context))
        for some, table in counter.tables(*members.pairs):
            values = {
                name: _measure(
                    name, PairTable(*(_overall(share, name, context.per, split) for share in table))
                )
                for name in PAIRWISE
            }
            finite = {name: np.isfinite(own) for name, own in values.items()}
            values = {name: np.nan_to_num(values.pop(name)) for name in PAIRWISE}
            for rows, counts in members.counts(some):
                for name in PAIRWISE:
                    totals[name][rows] += counts @ values[name]
                    defined[name][rows] += counts @ finite[name]
    whole = context.ensembles.over_members(np.logical_and, split.present[context.ensembles.models])
    with np.errstate(invalid="ignore"):
        return {name: np.where(whole[:, None], totals[name] / defined[name], np.nan) for name in PAIRWISE}
