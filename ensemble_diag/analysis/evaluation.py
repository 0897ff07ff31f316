"""`evaluate`: what each ensemble scores under each pooling."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from ensemble_diag._messages import checked_names
from ensemble_diag.analysis.metrics import (
    DEFAULT_METRICS,
    DEFAULT_POOLINGS,
    POOLINGS,
    Metric,
    checked_metrics,
)
from ensemble_diag.analysis.scores import POOLING_CODES, breakdown, member_mean, score
from ensemble_diag.analysis.study import Names, Study
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.ensembles.roster import EnsemblesLike
from ensemble_diag.store import SplitData, StoreLike


def evaluate(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    splits: Names | None = None,
    metrics: Names = DEFAULT_METRICS,
    poolings: Names = DEFAULT_POOLINGS,
    per: str | None = None,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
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
    n_jobs, memory
        Threads (by default one a core) and working memory. Neither changes the result.

    Returns
    -------
    A variable for each metric, over split, ensemble and pooling.
    """
    study = Study(store, ensembles, splits, Resources.checked(n_jobs, memory), per)
    chosen = checked_metrics(metrics, study.n_classes)
    poolings = checked_names("pooling", poolings, POOLINGS)
    by_split = [_evaluate_split(study, split, chosen, poolings) for split in study.splits]
    variables = {
        metric.name: study.variable(
            [found.pop(metric.name) for found in by_split], ("ensemble", "pooling"), breakdown(metric, per)
        )
        for metric in chosen
    }
    return study.result(variables, {}, pooling=poolings)


def _evaluate_split(
    study: Study, split: SplitData, metrics: Sequence[Metric], poolings: Sequence[str]
) -> dict[str, np.ndarray]:
    """Each metric as (ensemble, pooling, cell)."""
    ensembles = study.ensembles
    codes = [POOLING_CODES[pooling] for pooling in poolings if pooling != "single"]
    models = ensembles.distinct_models if "single" in poolings else ensembles.models[:0]
    scores = score(study, split, split.labels, models, ensembles.under(codes), metrics)
    found = {}
    for metric in metrics:
        pooled = scores.predictors.pop(metric.name)
        found[metric.name] = pooled.reshape(len(ensembles), len(codes), pooled.shape[-1])
        if "single" in poolings:
            single = member_mean(ensembles, scores.models[metric.name])
            found[metric.name] = np.insert(found[metric.name], poolings.index("single"), single, axis=1)
    return found
