"""`mcnemar`: the exact test of logit against prob accuracy."""

from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag.analysis.core.context import AnalysisContext, Names
from ensemble_diag.analysis.core.inference import exact_p_value
from ensemble_diag.engine.jobs import Arrays, Score
from ensemble_diag.engine.outcomes import Needs, Outcomes
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.ensembles.resolved import EnsemblesLike
from ensemble_diag.poolings import LOGIT, PROB
from ensemble_diag.store import SplitData, StoreLike


def mcnemar(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    splits: Names | None = None,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Count the examples that only one pooling gets right, and test the counts against a fair coin.

    The arguments are those of :func:`evaluate`. The result has ``logit_only``, ``prob_only`` and the exact
    two-sided ``p_value``, by split and ensemble. It covers the choice of examples, not retraining.
    """
    context = AnalysisContext(store, ensembles, splits, Resources.checked(n_jobs, memory, client))
    counts = np.full((3, len(context.splits), len(context.ensembles)), np.nan)
    for place, split in enumerate(context.splits):
        rows = context.ensembles.within(split.present)
        if split.labels is not None and len(rows):
            logit, prob = only_one_right(context, split, context.ensembles.take(rows).under([LOGIT, PROB]))
            counts[:, place, rows] = logit, prob, exact_p_value(logit, prob)
    by_name = zip(("logit_only", "prob_only", "p_value"), counts, strict=True)
    return context.result({name: (("split", "ensemble"), values) for name, values in by_name}, {})


def only_one_right(context: AnalysisContext, split: SplitData, pairs: Predictors) -> np.ndarray:
    """(2, pair): the examples that only the first, and only the second, of two neighbours gets right."""
    assert split.labels is not None
    job = Score(split.labels, context.n_classes, Needs.PREDICTIONS, None, _count, run_length=2, copies=2)
    return sweep(split, pairs, job, context.resources, split.name)["counts"].T


def _count(outcomes: Outcomes) -> Arrays:
    right = outcomes.predictions == outcomes.labels
    first, second = right[0::2], right[1::2]
    return {"counts": np.column_stack([(first > second).sum(1), (second > first).sum(1)])}
