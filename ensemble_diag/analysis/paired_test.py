"""`mcnemar`: the exact test of logit against prob accuracy."""

from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag.analysis.core.context import AnalysisContext, Names
from ensemble_diag.engine.jobs import Score
from ensemble_diag.engine.outcomes import Needs, Outcomes
from ensemble_diag.engine.predictors import LOGIT, PROB
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.engine.schedule import Arrays
from ensemble_diag.ensembles.resolved import EnsemblesLike
from ensemble_diag.store import StoreLike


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
    from scipy.special import bdtr

    context = AnalysisContext(store, ensembles, splits, Resources.checked(n_jobs, memory, client))
    counts = np.full((3, len(context.splits), len(context.ensembles)), np.nan)
    for place, split in enumerate(context.splits):
        rows = context.ensembles.within(split.present)
        if split.labels is not None and len(rows):
            job = Score(
                split.labels,
                context.n_classes,
                Needs.PREDICTIONS,
                None,
                _only_one_right,
                run_length=2,
                copies=2,
            )
            both = context.ensembles.take(rows).under([LOGIT, PROB])
            found = sweep(split, both, job, context.resources, split.name)
            logit, prob = found["logit"], found["prob"]
            p_value = np.minimum(2 * bdtr(np.minimum(logit, prob), logit + prob, 0.5), 1)
            counts[:, place, rows] = logit, prob, p_value
    by_name = zip(("logit_only", "prob_only", "p_value"), counts, strict=True)
    return context.result({name: (("split", "ensemble"), values) for name, values in by_name}, {})


def _only_one_right(outcomes: Outcomes) -> Arrays:
    right = outcomes.predictions == outcomes.labels
    logit, prob = right[0::2], right[1::2]
    return {"logit": np.count_nonzero(logit > prob, axis=1), "prob": np.count_nonzero(prob > logit, axis=1)}
