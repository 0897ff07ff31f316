"""`confusion`: which classes are taken for which."""

from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag.analysis.core.context import AnalysisContext, Names, check_room, examples_of
from ensemble_diag.analysis.core.scoring import Scores, ScoringPlan
from ensemble_diag.analysis.core.served import EnsemblesLike
from ensemble_diag.engine.jobs import Arrays, Score
from ensemble_diag.engine.outcomes import Needs, Outcomes
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.poolings import SINGLE, VOTE, Poolings
from ensemble_diag.store import SplitData, StoreLike


def confusion(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    splits: Names | None = None,
    poolings: Poolings | None = None,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """The confusion matrix of each ensemble. The arguments are those of `evaluate`.

    Returns
    -------
    xarray.Dataset
        ``count`` over split, ensemble, pooling, ``class`` (the label) and ``predicted``. On a weighted split
        it is the sum of the weights, and under ``single`` the members' mean. A split without labels gives
        NaN. `summary` lists the most confused pairs. With several poolings, the attribute
        ``default_pooling`` names the one that `predict` would use, which `plot.confusion` draws.

    Notes
    -----
    A matrix of 1,000 classes takes 8 MB, which `memory` does not bound.
    """
    context = AnalysisContext(store, ensembles, splits, Resources.checked(n_jobs, memory, client))
    plan = ScoringPlan.of(context.ensembles, context.poolings(poolings, also=(SINGLE, VOTE)), context.served)
    matrices, classes = len(context.splits) * len(context.resolved) * len(plan.poolings), context.n_classes
    check_room(
        8 * classes**2 * (matrices + len(plan.models)),
        f"Each matrix has {classes:,} x {classes:,} cells. Ask for fewer ensembles, poolings or splits.",
    )
    context.try_out([], plan.poolings)
    counts = np.empty((len(context.splits), len(context.ensembles), len(plan.poolings), classes, classes))
    for split, into in zip(context.splits, counts, strict=True):
        into[:] = _of_split(context, split, plan)
    variable = ("split", "ensemble", "pooling", "class", "predicted"), counts, {"n_classes": classes}
    attrs = {"default_pooling": context.pooling(None).name} if len(plan.poolings) > 1 else {}
    return context.result({"count": variable}, attrs, pooling=plan.names, predicted=context.store.classes)


def _of_split(context: AnalysisContext, split: SplitData, plan: ScoringPlan) -> np.ndarray:
    everyone, classes = plan.everyone, context.n_classes
    counts, rows = np.full((len(everyone), classes**2), np.nan), everyone.within(split.present)
    if split.labels is not None and len(rows):
        job = Score(examples_of(split), Needs.PREDICTIONS, _counted)
        counts[rows] = sweep(split, everyone.take(rows), job, context.resources, split.name)["count"]
    arranged = plan.arrange(Scores.parted({"count": counts}, plan.models))["count"]
    return arranged.reshape(*arranged.shape[:2], classes, classes)


def _counted(outcomes: Outcomes) -> Arrays:
    examples = outcomes.examples
    starts = examples.labels.astype(np.int64) * examples.n_classes
    counts = np.empty((len(outcomes), examples.n_classes**2))
    for row, predictions in zip(counts, outcomes.predictions, strict=True):
        row[:] = np.bincount(starts + predictions, examples.weights, len(row))
    return {"count": counts}
