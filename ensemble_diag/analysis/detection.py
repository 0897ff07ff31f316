"""`detect`: how well uncertainty tells a shifted or novel split from the reference."""

from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import adding, check_name, checked_names, listing, option
from ensemble_diag.analysis.core.context import AnalysisContext, Names
from ensemble_diag.analysis.core.scoring import Scores, ScoringPlan, member_shares, stand_in_labels
from ensemble_diag.analysis.core.separation import SCORES, Entropies, Joined, Separate
from ensemble_diag.analysis.core.served import EnsemblesLike
from ensemble_diag.engine.jobs import Arrays
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.poolings import PROB, SINGLE, Poolings
from ensemble_diag.store import LogitStore, StoreLike, as_store

_VARIABLES = {
    "roc_auc": {"label": "ROC area", "higher_is_better": 1},
    "fpr_at_95": {"label": "share that passes when 95% of the reference does", "higher_is_better": 0},
}


def detect(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    reference: str = "test",
    splits: Names | None = None,
    poolings: Poolings | None = None,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """How well each uncertainty score tells other splits' examples from the reference's. It needs no labels.

    Parameters
    ----------
    store, ensembles, poolings, n_jobs, memory, client
        As for `evaluate`, but without ``vote``, which has no confidence.
    reference
        The split of ordinary examples. It is not a row of the result.
    splits
        By default all the others.

    Returns
    -------
    xarray.Dataset
        ``roc_auc``, the chance that an example of the split is less certain than one of the reference, and
        ``fpr_at_95``, the share of the split that passes when 95% of the reference does. They are over split,
        ensemble, pooling and ``score``: the ``confidence`` and the ``entropy`` of the pool, and the members'
        ``mutual_information``. That is the same under every pooling, and NaN under ``single`` or for one
        model.

    Notes
    -----
    Both use the examples' weights, and a tie counts half. At chance they are 0.5 and 0.95. Float32 cannot
    order scores below 2e-6 nats, so where more than 0.2% of the pairs of examples are both that sure, the
    ensemble is scored again in float64, which is much slower.

    References
    ----------
    Hendrycks and Gimpel (2017), A Baseline for Detecting Misclassified and Out-of-Distribution Examples in
    Neural Networks.
    """
    store, resources = as_store(store), Resources.checked(n_jobs, memory, client)
    names = _names(store, reference, splits) if store.splits else None
    context = AnalysisContext(store, ensembles, names, resources)
    poolings = context.poolings(poolings, also=[SINGLE])
    plan = ScoringPlan.of(context.ensembles, poolings, context.served)
    context.check_size(len(poolings) * len(SCORES) * len(_VARIABLES), [None])
    context.try_out([], poolings)
    first, *others = context.splits
    labels = stand_in_labels(context, first)
    by_split = [
        _of_split(context, plan, Joined(first, split), np.append(labels, stand_in_labels(context, split)))
        for split in others
    ]
    variables = {}
    for place, (name, attrs) in enumerate(_VARIABLES.items()):
        values = np.stack([areas[..., place] for areas in by_split])
        variables[name] = ("split", "ensemble", "pooling", "score"), values, attrs
    axes = {"split": [split.name for split in others], "pooling": plan.names, "score": SCORES}
    return context.result(variables, {"reference": reference}, **axes)


def _names(store: LogitStore, reference: str, splits: Names | None) -> list[str]:
    """The reference, and then the others."""
    if reference == "test" and reference not in store.splits:  # the default, so no misspelling
        raise ValueError(
            f"There is no split 'test' to start from. Name one of {listing(store.splits)} with "
            f"{option('reference')}."
        )
    check_name("split", reference, store.splits)
    asked = store.splits if splits is None else checked_names("split", splits, store.splits)
    if not (others := [name for name in asked if name != reference]):
        advice = f"Name one with {option('splits')}" if len(store.splits) > 1 else f"Add one with {adding()}"
        raise ValueError(
            f"There is no split to tell from the reference, {reference!r}. {advice}; it needs no labels."
        )
    return [reference, *others]


def _of_split(context: AnalysisContext, plan: ScoringPlan, both: Joined, labels: np.ndarray) -> np.ndarray:
    """As (ensemble, pooling, score, variable)."""
    ensembles, everyone = context.ensembles, plan.everyone
    pooling = [each for each in plan.poolings if each is not SINGLE]
    # Mutual information comes with the members' prob pool, which is added unless it is scored anyway.
    if PROB in pooling and not context.served:
        pools = len(plan.models) + np.arange(len(ensembles)) * len(pooling) + pooling.index(PROB)
    else:
        pools = len(everyone) + np.arange(len(ensembles) if pooling else 0)
        everyone += ensembles.under([PROB] if pooling else [])
    is_pool = np.isin(np.arange(len(everyone)), pools) & (everyone.sizes > 1)

    areas = np.full((len(everyone), len(SCORES), len(_VARIABLES)), np.nan)
    rows = everyone.within(both.first.present & both.second.present)
    for in_float64 in (False, True):
        if len(rows):
            found = _swept(context, both, labels, everyone.take(rows), is_pool[rows], in_float64)
            areas[rows], rows = found["areas"], rows[found["needs_float64"]]

    flat = areas[: len(plan.models) + len(plan.pooled)].reshape(-1, areas[0].size)
    arranged = plan.arrange(Scores.parted({"areas": flat}, plan.models))["areas"]
    arranged = arranged.reshape(len(ensembles), len(plan.poolings), *areas.shape[1:])
    for place, each in enumerate(plan.poolings):
        if each is not SINGLE:
            arranged[:, place, -1] = areas[pools, -1]
    return arranged


def _swept(
    context: AnalysisContext,
    both: Joined,
    labels: np.ndarray,
    predictors: Predictors,
    is_pool: np.ndarray,
    in_float64: bool,
) -> Arrays:
    from scipy.sparse import csr_array

    pools = predictors.take(np.flatnonzero(is_pool))
    models, entropies = pools.distinct_models, np.empty((0, both.n_examples), np.float32)
    shares = csr_array((len(predictors), 0), dtype=np.float32)
    if len(pools):
        job = Entropies(labels, in_float64)
        entropies = sweep(both, Predictors.alone(models), job, context.resources)["entropies"]
        own, offsets = member_shares(pools, models), np.append(0, np.cumsum(predictors.sizes * is_pool))
        shares = csr_array((own.data, own.indices, offsets), (len(predictors), len(models)), np.float32)
    separate = Separate(labels, in_float64, both.first.n_examples, both.weights, shares, entropies)
    return sweep(both, predictors, separate, context.resources, both.second.name)
