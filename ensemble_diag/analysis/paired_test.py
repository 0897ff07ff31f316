"""`mcnemar`: the exact test of logit against prob accuracy."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import listing, option
from ensemble_diag.analysis.core.context import AnalysisContext, Names, examples_of
from ensemble_diag.analysis.core.design import Design
from ensemble_diag.analysis.core.inference import exact_p_value
from ensemble_diag.analysis.core.served import EnsemblesLike
from ensemble_diag.engine.jobs import Arrays, Score
from ensemble_diag.engine.outcomes import Needs, Outcomes
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.poolings import LOGIT, PROB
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

    The arguments are those of `evaluate`. The result has ``logit_only``, ``prob_only`` and the exact
    two-sided ``p_value``, by split and ensemble. It covers the choice of examples, not retraining.
    The test needs independent examples that count alike, so a split with groups or weights is refused.
    So is a recipe: use `compare` with `metrics="accuracy"`.
    """
    context = AnalysisContext(store, ensembles, splits, Resources.checked(n_jobs, memory, client))
    if context.served:
        raise ValueError(
            f"mcnemar tests logit against prob pooling, and a recipe ({context.served.listed}) has a "
            f"pooling of its own. Use compare with {option('baseline')} and {option('metrics', 'accuracy')}."
        )
    if unfit := [
        split.name for split in context.splits if split.weights is not None or not Design.of(split).is_simple
    ]:
        raise ValueError(
            f"McNemar's test needs independent examples that count alike, and {listing(unfit)} has groups or "
            f"sample weights. Use compare with {option('metrics', 'accuracy')}, which allows for both."
        )
    job_of = partial(Score, needs=Needs.PREDICTIONS, finish=_count, run_length=2, copies=2)
    counts = np.full((3, len(context.splits), len(context.ensembles)), np.nan)
    for place, split in enumerate(context.splits):
        rows = context.ensembles.within(split.present)
        if split.labels is not None and len(rows):
            pairs = context.ensembles.take(rows).under([LOGIT, PROB])
            logit, prob = sweep(split, pairs, job_of(examples_of(split)), context.resources, split.name)[
                "counts"
            ].T
            counts[:, place, rows] = logit, prob, exact_p_value(logit, prob)
    by_name = zip(("logit_only", "prob_only", "p_value"), counts, strict=True)
    return context.result({name: (("split", "ensemble"), values) for name, values in by_name}, {})


def _count(outcomes: Outcomes) -> Arrays:
    right = outcomes.predictions == outcomes.examples.labels
    first, second = right[0::2], right[1::2]
    return {"counts": np.column_stack([(first > second).sum(1), (second > first).sum(1)])}
