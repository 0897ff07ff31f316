"""Score ensembles under each way of pooling their members, and compute one ensemble's probabilities."""

from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import listing, option
from ensemble_diag.analysis.context import AnalysisContext, Names, example_coords, try_poolings
from ensemble_diag.analysis.long_tail import LogitAdjustment
from ensemble_diag.analysis.metric_names import Metrics, checked_metrics
from ensemble_diag.analysis.metrics import DEFAULT_METRICS, positive_attrs
from ensemble_diag.analysis.recipe_scoring import EnsemblesLike, Members
from ensemble_diag.analysis.scoring import ScoringPlan, metric_variables, score
from ensemble_diag.engine.jobs import Predict
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.ensembles.resolved import one_ensemble, resolve
from ensemble_diag.poolings import SINGLE, VOTE, PoolingLike, Poolings, checked_pooling, softmax
from ensemble_diag.recipes import labelled
from ensemble_diag.recipes.recipe import Recipe
from ensemble_diag.store import StoreLike, as_store
from ensemble_diag.store.default_splits import chosen_split
from ensemble_diag.store.floors import default_pooling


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
    """Score ensembles under each way of pooling their members.

    With weights w, member logits z and member probabilities p, ``logit`` pooling predicts `softmax(sum(w *
    z))` and ``prob`` pooling predicts `sum(w * p)`. ``vote`` predicts the class with the most weight, so it
    has only the metrics of the confusion matrix. ``single`` is the mean of the members' own metrics.

    Parameters
    ----------
    store
        A `LogitStore`, its path, or an xarray Dataset.
    ensembles
        An `Ensembles`, lists of model names or positions, or a dict from a name to members or weights.
        A `Recipe`, alone or in such a list or dict, is one ensemble and is scored as it is served.
        The default is each family of models, and ``all``.
    splits
        The splits to score. The default is all of them. A split without labels gives NaN.
    metrics
        Names of metrics, or `Metric` objects. ``"all"`` stands for every built-in metric that applies to
        the store's classes and to the poolings.
    poolings
        Any of ``single``, ``logit``, ``prob``, ``median`` and ``vote``, or `Pooling` objects. The default
        is the first three, or ``recipe`` if there are only recipes. A recipe has its own score under
        every pooling except ``single``.
    per
        ``"class"``, ``"example"`` or the name of a column from `annotate` adds that dimension to the
        metrics for which it has a meaning. ``"frequency"`` averages the classes' values over the head,
        medium and tail classes.
    frequency
        How training counts define those groups: ``thirds``, or ``thresholds`` of 100 and 20 examples.
    tau
        The strength of the logit adjustment. `tau * log(training frequency)` is subtracted from the pooled
        log-probabilities, or from each member's under ``single`` and ``vote``.
    n_jobs, memory
        The number of threads (by default one for each core) and the working memory. Neither changes the
        result.
    client
        A `dask.distributed.Client` whose workers do the work. They must see the store on disk. `n_jobs`
        (by default 1) and `memory` then apply to each task.

    Returns
    -------
    xarray.Dataset
        A variable for each metric, over split, ensemble and pooling.

    Notes
    -----
    **Ensembles** may be `[["a", "b"], [0, 2, 2]]`, an (ensemble, member) integer array, or `{"pair": ["a",
    "b"], "blend": {"a": 0.7, "b": 0.3}}`. Positions count from 0 in `store.models`. Order and duplicates are
    kept, and unnamed ensembles become `ensemble0`, `ensemble1` and so on. A repeated member counts twice.
    Weights must be finite and not negative, and are scaled to sum to 1; a member of weight zero is dropped.
    If a member lacks a split, its ensembles are NaN there, with one warning.

    **The result** keeps dimensions of length 1. Along `ensemble` it has the coordinates `size` (counting
    repeats), `members` (JSON text from model name to weight) and each meta column. A meta column holds the
    members' value as text, `mixed` if they differ, or an empty string if they have none. One that has the
    name of a variable appears as `meta_NAME`. The attributes `groups`, `sample_weight` and `folds` say
    which of those columns were used.

    **Breakdowns.** `per="class"` restricts each metric to the examples of one true class, so `accuracy`
    becomes recall and `f1` becomes each class's own. `balanced_accuracy`, the metrics from `roc_auc` down in
    the index, and your own metrics are not broken down. `per="example"` breaks down `accuracy`,
    `top5_accuracy`, `nll` and `brier`. The `example` coordinate holds the ids if all splits share them.
    Otherwise it counts rows, `example_id` holds each split's ids, and shorter splits are padded with NaN.

    **Frequency.** `thirds` sorts the classes by falling training count, and divides ten classes into 4, 3
    and 3. `thresholds` makes groups of over 100 examples, 20 to 100, and under 20. Classes with no value are
    left out, and an empty group is NaN. For `tau`, every count must be positive.

    **A recipe** without a name is called `recipe`, and its scores are those of `predict_proba`, in float32.
    `tau` is applied on top of its own offsets. If the split `recipe.fit` is scored, the attribute
    `in_sample` names it and tables and plots say so, because those scores are optimistic.

    References
    ----------
    Menon et al. (2021), Long-Tail Learning via Logit Adjustment.

    Examples
    --------
    >>> result = ed.evaluate(ed.demo_store(), {"trio": [0, 1, 2]}, splits="test", metrics="nll")
    >>> nll = result["nll"].sel(split="test", ensemble="trio")
    >>> bool(nll.sel(pooling="prob") < nll.sel(pooling="single"))
    True
    """
    context = AnalysisContext(
        store, ensembles, splits, Resources.checked(n_jobs, memory, client), per, frequency, tau
    )
    used = context.poolings(poolings, also=(SINGLE, VOTE))
    chosen = checked_metrics(metrics, context.store, for_votes=used == [VOTE])
    plan = ScoringPlan.of(context.ensembles, used, context.served)
    plan.check_size(context, chosen)
    context.try_out(chosen, plan.poolings)
    by_split = []
    for split in context.splits:
        scores = score(context, split, split.labels, plan.models, plan.pooled, chosen)
        by_split.append(plan.arrange(scores))
    variables = metric_variables(context, chosen, by_split)
    return context.result(variables, positive_attrs(chosen), pooling=plan.names)


def predict(
    store: StoreLike,
    members: Members = None,
    *,
    pooling: PoolingLike | None = None,
    split: str | None = None,
    tau: float = 0,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
) -> xr.DataArray:
    """Pool some models' predictions into probabilities.

    Parameters
    ----------
    store
        A `LogitStore`, its path, or an xarray Dataset.
    members
        Model names or positions, a dict from name to weight, or a `Recipe`. The default is every model.
    pooling
        ``logit``, ``prob``, ``median`` or a `Pooling`. A recipe has its own. The default is ``logit``, or
        ``prob`` if a member gives probabilities of exactly zero on any split, as trees and nearest
        neighbours do. Classes that all members mask, such as padding, do not count as zeros.
    split
        The split to predict. The default is ``test``, or the only split.
    tau
        The strength of the logit adjustment for the training class mix, as in `evaluate`.
    n_jobs, memory
        The number of threads and the working memory. Neither changes the result.

    Returns
    -------
    xarray.DataArray
        Float64 probabilities over example and class, with the examples' ids and the classes' names.
        The attribute ``pooling`` names the pooling that was used.

    Examples
    --------
    >>> probabilities = ed.predict(ed.demo_store(), [0, 1, 2], pooling="prob")
    >>> probabilities.dims
    ('example', 'class')
    """
    store, resources = as_store(store), Resources.checked(n_jobs, memory)
    adjustment = LogitAdjustment.of(store, tau)
    if isinstance(members, Recipe):
        if pooling is not None:
            raise ValueError(f"A recipe has its own pooling. Leave out {option('pooling')}.")
        found = labelled.of_store(members, store, split, resources.memory, in_store_order=True)
        return _adjusted(found, adjustment)
    if pooling in ("single", "vote"):
        raise ValueError(f"{option('pooling', pooling)} has no pooled probabilities. Use 'logit' or 'prob'.")
    chosen = None if pooling is None else checked_pooling(pooling)
    data = chosen_split(store, split)
    resolved = resolve(store, one_ensemble(store, members))
    if len(missing := resolved.predictors.models[~data.present[resolved.predictors.models]]):
        raise ValueError(
            f"Split {data.name!r} has no predictions of {listing(resolved.meta.index[missing])}. "
            f"Add them, or leave them out of {option('members')}."
        )
    chosen = chosen or default_pooling(store, resolved.predictors.models)
    try_poolings(data, resolved.predictors, [chosen])
    predictor = resolved.predictors.under([chosen])
    log_probs = sweep(data, predictor, Predict(), resources, data.name)["log_probs"][0]
    found = xr.DataArray(
        np.exp(log_probs, out=log_probs),
        dims=("example", "class"),
        coords={**example_coords([data]), "class": store.classes},
        name="probability",
        attrs={"split": data.name, "pooling": chosen.name, "members": resolved.coords()["members"][1][0]},
    )
    return _adjusted(found, adjustment)


def _adjusted(probabilities: xr.DataArray, adjustment: LogitAdjustment) -> xr.DataArray:
    if adjustment.class_offsets is not None:
        with np.errstate(divide="ignore"):
            logs = np.log(probabilities.values)
        probabilities.values = softmax(logs + adjustment.tau * adjustment.class_offsets)
    return probabilities.assign_attrs(adjustment.attrs)
