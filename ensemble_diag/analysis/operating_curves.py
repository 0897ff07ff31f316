"""The ROC and precision-recall curves of two-class ensembles, and the point at which each one operates."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import option
from ensemble_diag.analysis.context import AnalysisContext, Names, examples_of
from ensemble_diag.analysis.metric_names import checked_metric
from ensemble_diag.analysis.metrics import positive_attrs
from ensemble_diag.analysis.recipe_scoring import EnsemblesLike, as_decided
from ensemble_diag.analysis.scoring import ScoringPlan
from ensemble_diag.engine.jobs import Arrays, Score
from ensemble_diag.engine.outcomes import Needs, Outcomes
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.poolings import LOGIT, PROB, Poolings
from ensemble_diag.store import SplitData, StoreLike
from ensemble_diag.store.access import positive_class_of

_RECALLS = np.arange(1, 201) / 200
_ALONG_CURVE = ("threshold", "precision", "false_positive_rate")
_AT_POINT = ("operating_recall", "operating_precision", "operating_false_positive_rate")
_TIE = 1e-5  # Log-odds this close are equal, since float32 must not part the equal probabilities of a forest.


def operating_curves(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    poolings: Poolings | None = None,
    splits: Names | None = None,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Trace the trade-off between recall, precision and false positives, for two classes.

    `plot.roc` and `plot.precision_recall` draw the result.

    Parameters
    ----------
    store : LogitStore or path
        The models' predictions.
    ensembles : optional
        The ensembles or recipes, as in `evaluate`.
    poolings : str, Pooling or list, optional
        By default ``logit`` and ``prob``. A recipe has its own.
    splits : str or list of str, optional
        The splits to score. By default all of them; one without labels gives NaN.
    n_jobs, memory, client
        The threads, memory budget and Dask cluster, as in `evaluate`.

    Returns
    -------
    xarray.Dataset
        ``threshold``, ``precision`` and ``false_positive_rate`` have the dimension ``recall``, in steps of
        0.005. They describe the highest threshold on the positive class's probability that reaches that
        recall. ``operating_recall``, ``operating_precision`` and ``operating_false_positive_rate`` describe
        the predictions that are really made: by a recipe's threshold or cost matrix, or else the most
        probable class. All rates use the sample weights.

    Notes
    -----
    A threshold read off these curves carries no guarantee. `Recipe.with_threshold` fits one that does.

    Examples
    --------
    >>> store = ed.LogitStore.from_arrays({"a": [0.1, 0.6, 0.4, 0.8]}, [0, 0, 1, 1])
    >>> ed.operating_curves(store, poolings="prob")["false_positive_rate"].sel(recall=1).item()
    0.5
    """
    context = AnalysisContext(store, ensembles, splits, Resources.checked(n_jobs, memory, client))
    if context.n_classes != 2:
        raise ValueError(
            f"ROC and precision-recall curves are for two classes, but the store has {context.n_classes:,}. "
            f"For the mean area over classes, use evaluate with {option('metrics', 'roc_auc')}."
        )
    chosen = context.poolings(poolings, also=[], default=(LOGIT, PROB))
    plan = ScoringPlan.of(context.ensembles, chosen, context.served)
    context.check_size(len(chosen) * len(_ALONG_CURVE) * len(_RECALLS), [None])
    context.try_out([], chosen)
    by_split = [_of_split(context, split, plan.pooled) for split in context.splits]
    shape = (len(context.ensembles), len(chosen), -1)
    variables = {
        name: context.variable(
            [found[name].reshape(shape) for found in by_split], ("ensemble", "pooling"), dim
        )
        for dim, names in (("recall", _ALONG_CURVE), (None, _AT_POINT))
        for name in names
    }
    attrs = positive_attrs([checked_metric("recall", context.store)])
    return context.result(variables, attrs, pooling=plan.names, recall=_RECALLS)


def _of_split(context: AnalysisContext, split: SplitData, predictors: Predictors) -> Arrays:
    """Compute each variable as (predictor, point), with NaN where the split cannot score a predictor."""
    lengths = dict.fromkeys(_ALONG_CURVE, len(_RECALLS)) | dict.fromkeys(_AT_POINT, 1)
    found = {name: np.full((len(predictors), length), np.nan) for name, length in lengths.items()}
    rows, positive = predictors.within(split.present), positive_class_of(context.store).position
    if split.labels is None or not len(rows) or not examples_of(split).support[positive]:
        return found
    for source, finish in ((split, _curves), (as_decided(split), _operating_points)):
        job = Score(examples_of(split), Needs.PROBABILITIES | Needs.PREDICTIONS, partial(finish, positive))
        for name, values in sweep(source, predictors.take(rows), job, context.resources, split.name).items():
            found[name][rows] = values
    return found


def _curves(positive: int, outcomes: Outcomes) -> Arrays:
    examples = outcomes.examples
    weights = np.ones(len(examples)) if examples.weights is None else examples.weights
    found = np.empty((len(_ALONG_CURVE), len(outcomes), len(_RECALLS)))
    for row, probabilities in enumerate(outcomes.tallies.probabilities):
        logs = np.log(np.maximum(probabilities, np.finfo(float).tiny))
        keys = logs[:, 1 - positive] - logs[:, positive]
        order = np.argsort(keys)
        is_positive = examples.labels[order] == positive
        true, false = (np.cumsum(weights[order] * side) for side in (is_positive, ~is_positive))
        first = np.searchsorted(true, _RECALLS * true[-1] * (1 - 1e-12))
        last = np.searchsorted(keys[order], keys[order][first] + _TIE, "right") - 1
        precision = true[last] / (true[last] + false[last])
        found[:, row] = probabilities[order[last], positive], precision, false[last] / false[-1]
    return dict(zip(_ALONG_CURVE, found, strict=True))


def _operating_points(positive: int, outcomes: Outcomes) -> Arrays:
    counts, own = outcomes.counts, slice(positive, positive + 1)
    true, predicted = counts.hits[:, own], counts.predicted[:, own]
    rates = (
        true / counts.support[positive],
        true / predicted,
        (predicted - true) / counts.support[1 - positive],
    )
    return dict(zip(_AT_POINT, rates, strict=True))
