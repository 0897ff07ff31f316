"""`evaluate`: what each ensemble scores under each pooling."""

from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import option
from ensemble_diag.analysis.core.context import AnalysisContext, Names
from ensemble_diag.analysis.core.long_tail import checked_tau, log_train_prior
from ensemble_diag.analysis.core.metric_names import Metrics, checked_metrics
from ensemble_diag.analysis.core.metrics import DEFAULT_METRICS
from ensemble_diag.analysis.core.scoring import ScoringPlan, metric_variables, score
from ensemble_diag.analysis.core.served import EnsemblesLike
from ensemble_diag.engine.predictors import Adjustment
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.poolings import SINGLE, VOTE, Poolings
from ensemble_diag.store import StoreLike


def evaluate(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    splits: Names | None = None,
    metrics: Metrics = DEFAULT_METRICS,
    poolings: Poolings | None = None,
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
    only the metrics of the confusion matrix. ``single`` is the mean of the members' own metrics.

    Parameters
    ----------
    store
        A store, its path, or an xarray Dataset.
    ensembles
        An ``Ensembles``, lists of names or positions, or a dict of name to members or weights.
        A `Recipe`, alone or in such a list or dict, is one ensemble, scored as it is served.
        By default each family, and ``all``.
    splits
        By default all of them. A split without labels gives NaN.
    metrics
        Names, ``"all"``, or `Metric` objects.
    poolings
        Any of ``single``, ``logit``, ``prob``, ``median`` and ``vote``, or `Pooling` objects. By default
        the first three, or ``recipe`` if there are only recipes. A recipe has its own value under all but
        ``single``.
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
    chosen = checked_metrics(metrics, context.store.classes)
    plan = ScoringPlan.of(context.ensembles, context.poolings(poolings, also=(SINGLE, VOTE)), context.served)
    plan.check_size(context, chosen)
    context.try_out(chosen, plan.poolings)
    adjustment = None
    if tau := checked_tau(tau):
        ones = np.ones((len(plan.models) + len(plan.pooled), 1))
        adjustment = Adjustment(ones, tau * ones, -log_train_prior(context.store, option("tau")))
    by_split = []
    for split in context.splits:
        scores = score(context, split, split.labels, plan.models, plan.pooled, chosen, adjustment)
        by_split.append(plan.arrange(scores))
    return context.result(
        metric_variables(context, chosen, by_split), {"tau": tau} if tau else {}, pooling=plan.names
    )
