"""`evaluate`: what each ensemble scores under each pooling."""

from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import checked_names
from ensemble_diag.analysis.core.context import AnalysisContext, Names
from ensemble_diag.analysis.core.long_tail import checked_tau, log_train_prior
from ensemble_diag.analysis.core.metrics import DEFAULT_METRICS, DEFAULT_POOLINGS, POOLINGS, checked_metrics
from ensemble_diag.analysis.core.scoring import ScoringPlan, metric_variables, score
from ensemble_diag.engine.predictors import Adjustment
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.ensembles.resolved import EnsemblesLike
from ensemble_diag.store import StoreLike


def evaluate(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    splits: Names | None = None,
    metrics: Names = DEFAULT_METRICS,
    poolings: Names = DEFAULT_POOLINGS,
    per: str | None = None,
    frequency: str = "thirds",
    tau: float = 0,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    r"""Score ensembles under each way of pooling their members.

    With logits :math:`z_m` and weights :math:`w_m`, ``logit`` predicts
    :math:`\operatorname{softmax}(\sum_m w_m z_m)` and ``prob`` predicts
    :math:`\sum_m w_m \operatorname{softmax}(z_m)`. ``vote`` takes the class with the most weight, and has
    only accuracy, balanced_accuracy and f1. ``single`` is the mean of the members' own metrics.

    Parameters
    ----------
    store
        A store, its path, or an xarray Dataset.
    ensembles
        An ``Ensembles``, lists of names or positions, or a dict of name to members or weights.
        By default each family, and ``all``.
    splits
        By default all of them. A split without labels gives NaN.
    metrics
        Names, or ``"all"``.
    poolings
        Any of ``single``, ``logit``, ``prob`` and ``vote``.
    per
        ``"class"`` or ``"example"`` adds that dimension to the metrics for which it has a meaning.
        ``"frequency"`` averages the classes' values over the head, the medium classes and the tail.
    frequency
        How training counts make those groups: ``thirds``, or the ``thresholds`` of 100 and 20 examples.
    tau
        Subtracts ``tau * log(training frequency)`` from the pooled log-probabilities (Menon et al. 2021),
        or from each member's under ``single`` and ``vote``.
    n_jobs, memory
        Threads (by default one a core) and working memory. Neither changes the result.
    client
        A ``dask.distributed.Client``, whose workers then do the work. They must see the store on disk.
        `n_jobs` (by default 1) and `memory` are then those of each task.

    Returns
    -------
    A variable for each metric, over split, ensemble and pooling.
    """
    context = AnalysisContext(
        store, ensembles, splits, Resources.checked(n_jobs, memory, client), per, frequency
    )
    chosen = checked_metrics(metrics, context.n_classes)
    plan = ScoringPlan.of(context.ensembles, checked_names("pooling", poolings, POOLINGS))
    plan.check_size(context, chosen)
    adjustment = None
    if tau := checked_tau(tau):
        ones = np.ones((len(plan.models) + len(plan.pooled), 1))
        adjustment = Adjustment(ones, tau * ones, -log_train_prior(context.store, "tau="))
    by_split = [
        plan.arrange(score(context, split, split.labels, plan.models, plan.pooled, chosen, adjustment))
        for split in context.splits
    ]
    return context.result(
        metric_variables(context, chosen, by_split), {"tau": tau} if tau else {}, pooling=plan.poolings
    )
