"""Look at an ensemble's mistakes, example by example (`inspect`) or class by class (`confusion`)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import listing, option
from ensemble_diag.analysis.context import AnalysisContext, Names, check_room, examples_of
from ensemble_diag.analysis.long_tail import LogitAdjustment
from ensemble_diag.analysis.recipe_scoring import EnsemblesLike, Members, as_decided, without_recipes
from ensemble_diag.analysis.scoring import ScoringPlan, SplitScores, predictions_of, stand_in_labels
from ensemble_diag.engine.batch import Batch, BlockShape, Examples, LogitBlock
from ensemble_diag.engine.jobs import Arrays, Contrast, Score, SweepJob
from ensemble_diag.engine.outcomes import Needs, Outcomes
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.engine.tallies import ENTROPY, PROBABILITY_TIE, RIGHT
from ensemble_diag.ensembles.resolved import one_ensemble, resolve
from ensemble_diag.poolings import PROB, SINGLE, VOTE, PoolingLike, Poolings, log_softmax
from ensemble_diag.recipes.recipe import Recipe
from ensemble_diag.records import ID_NAME
from ensemble_diag.store import LogitStore, SplitData, StoreLike, as_store
from ensemble_diag.store.default_splits import chosen_split

_VARIABLES = (
    *("label", "prediction", "confidence", "loss"),
    *("members_right", "mutual_information", "suspect_label"),
)
_TOLERANCE = 1e-6  # A relative tolerance, so that equal float32 probabilities reach their own mean.


def inspect(
    store: StoreLike,
    members: Members = None,
    *,
    pooling: PoolingLike | None = None,
    split: str | None = None,
    tau: float = 0,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """List one ensemble's prediction for each example, to find confident mistakes and suspect labels.

    Parameters
    ----------
    store : LogitStore, path or xarray.Dataset
        The saved predictions.
    members : list, dict or Recipe, optional
        The ensemble, as for `predict`. The default is all the models.
    pooling : str or Pooling, optional
        How members are pooled, as for `predict`.
    split : str, optional
        The split to list. The default is ``test``, or the only split.
    tau : float
        The strength of a logit adjustment for the training class mix, as for `evaluate`.
    n_jobs : int, optional
        The number of threads. The default is one for each core.
    memory : int or str
        The limit on working memory, such as ``"2GB"``.
    client : dask.distributed.Client, optional
        A Dask cluster to do the work.

    Returns
    -------
    xarray.Dataset
        The variables are over ``example``, with the ids and the annotated columns as coordinates. They are
        the ``prediction``, its ``confidence``, and the members' ``mutual_information``. A labelled split also
        has the ``label``, the ``loss`` (NLL), the number of correct members (``members_right``) and
        ``suspect_label``. `summary` gives a table sorted by falling loss, or else by rising confidence.

    Notes
    -----
    Let ``t[c]`` be the weighted mean probability of class c over the examples labelled c. Among the classes
    whose probability reaches their ``t``, take the most probable. If it is not the label, the label is
    suspect.

    ``members_right`` and ``mutual_information`` describe the members as they are stored, whatever `tau` is.
    ``members_right`` ignores the members' weights, and the attribute ``size`` is the number of members. A
    column with the name of a variable becomes ``example_NAME``. The table's `to_csv` puts an apostrophe
    before text that a spreadsheet would run as a formula. The pooled probabilities are never all in memory.

    References
    ----------
    Northcutt et al. (2021), Confident Learning: Estimating Uncertainty in Dataset Labels, JAIR 70.

    Examples
    --------
    >>> worst = ed.summary(ed.inspect(ed.demo_store())).iloc[0]
    >>> worst["prediction"] == worst["label"]
    False
    """
    store, resources = as_store(store), Resources.checked(n_jobs, memory, client)
    if isinstance(members, Recipe) and pooling is not None:
        raise ValueError(f"A recipe has its own pooling. Leave out {option('pooling')}.")
    if pooling in ("single", "vote"):
        raise ValueError(f"{option('pooling', pooling)} has no pooled probabilities. Use 'logit' or 'prob'.")
    ensemble = one_ensemble(store, members)  # type: ignore[arg-type]
    context = AnalysisContext(store, ensemble, _complete_split(store, members, split), resources)
    (data,), chosen = context.splits, [context.pooling(pooling)]
    context.try_out([], chosen)

    pooled = LogitAdjustment.of(store, tau).applied_to(context.served.pooled(context.ensembles, chosen))
    classes = np.array(store.classes, object)
    labels = stand_in_labels(context, data) if data.labels is None else data.labels
    found = sweep(data, pooled, _ByExample(partial(_prediction_and_loss, labels), 3), resources, data.name)
    prediction, confidence, loss = found["values"]
    if (decided := as_decided(data)) is not data:
        prediction = predictions_of(context, decided, pooled.models)[0]
        job = _ByExample(partial(_prediction_and_loss, prediction), 3)
        confidence = np.exp(-sweep(data, pooled, job, resources)["values"][2])
    columns = {"prediction": classes[prediction.astype(int)], "confidence": confidence}
    right, columns["mutual_information"] = _member_statistics(context, data, labels)
    if data.labels is not None:
        job = _ByExample(partial(_is_suspect, labels, _log_thresholds(data, labels, np.exp(-loss))), 1)
        suspect = sweep(data, pooled, job, resources, data.name)["values"][0] > 0
        columns |= {"label": classes[labels], "loss": loss, "members_right": right, "suspect_label": suspect}

    attrs = {"split": data.name, "pooling": chosen[0].name, "size": int(context.resolved.counts.sum())}
    attrs["members"] = context.resolved.coords()["members"][1][0]
    variables = {name: (("example",), columns[name]) for name in _VARIABLES if name in columns}
    return _with_example_columns(
        context.result(variables, attrs | LogitAdjustment.of(context.store, tau).attrs).drop_vars("split"),
        data,
    )


def _complete_split(store: LogitStore, members: Any, split: str | None) -> str:
    """Return the name of the split to inspect, after checking that every member has predictions on it."""
    data, names = chosen_split(store, split), store.models.index
    used = resolve(store, without_recipes(one_ensemble(store, members))[0]).predictors.models
    needed = names.isin(members.members if isinstance(members, Recipe) else names[used])
    if len(missing := names[needed & ~data.present]):
        raise ValueError(
            f"Split {data.name!r} has no predictions of {listing(missing)}. Add them, or leave them out of "
            f"{option('members')}."
        )
    return data.name


@dataclass(frozen=True)
class _ByExample(SweepJob):
    """Reduce one predictor's float64 log-probabilities to a few values for each example, block by block."""

    reduce: Callable[[slice, np.ndarray], Any]
    n_values: int

    kernel = "log_probs"

    def bytes_each(self, block: BlockShape, n_examples: int, threads: int) -> int:
        # The scratch space, of which this kernel uses little, also covers a block's float64 arrays.
        return 8 * self.n_values * n_examples + 2 * block.scratch_bytes * threads // block.models

    def __call__(self, batch: Batch) -> Arrays:
        def work(block: LogitBlock, out: np.ndarray) -> None:
            log_probs = np.empty((1, block.size, batch.source.n_classes))
            batch.write_log_probs(block._replace(start=0), log_probs)
            if adjustment := batch.predictors.adjustment:
                log_probs = log_softmax(log_probs + adjustment.taus.item() * adjustment.class_offsets)
            out[:, block.examples] = self.reduce(block.examples, log_probs[0])

        values = np.empty((self.n_values, batch.source.n_examples))
        batch.visit(work, values)
        return {"values": values}


def _prediction_and_loss(labels: np.ndarray, rows: slice, log_probs: np.ndarray) -> list[np.ndarray]:
    """Return the predicted class, the confidence and the NLL of each example in a block."""
    top = log_probs.max(1)
    predictions = (log_probs >= top[:, None] - PROBABILITY_TIE).argmax(1)
    return [predictions, np.exp(top), 0 - log_probs[np.arange(len(top)), labels[rows]]]


def _log_thresholds(split: SplitData, labels: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Return the log of each class's mean probability `own`, or infinity if it has no examples."""
    weights = np.ones(len(labels)) if split.weights is None else split.weights
    total, support = (np.bincount(labels, each, split.n_classes) for each in (weights * own, weights))
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(support > 0, np.log(total / support) - _TOLERANCE, np.inf)


def _is_suspect(labels: np.ndarray, thresholds: np.ndarray, rows: slice, log_probs: np.ndarray) -> np.ndarray:
    """Mark the suspect labels of a block. A label that ties with the most probable class is not suspect."""
    log_probs[log_probs < thresholds] = -np.inf
    return log_probs.max(1) > log_probs[np.arange(len(log_probs)), labels[rows]] + PROBABILITY_TIE


def _member_statistics(
    context: AnalysisContext, split: SplitData, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of correct members, and their mutual information, for each example."""
    from scipy.sparse import csr_array

    ensemble = context.ensembles
    coefficients = csr_array(np.array([[*context.resolved.counts, 0], [*-ensemble.shares, 1]], float))
    job = Contrast(Examples(labels, context.n_classes), Needs.RIGHT | Needs.ENTROPY, coefficients)
    predictors = Predictors.alone(ensemble.models) + ensemble.under([PROB])
    losses = sweep(split, predictors, job, context.resources, split.name)["losses"]
    return losses[0, RIGHT].round().astype(np.int64), np.maximum(losses[1, ENTROPY], 0)


def _with_example_columns(result: xr.Dataset, split: SplitData) -> xr.Dataset:
    """Add the ids and the split's columns as coordinates. A name that is taken gets a prefix."""
    heading = result["example"].attrs.get(ID_NAME, "")
    taken = {"example", *_VARIABLES, *split.columns}
    if heading and heading not in taken and "/" not in heading:  # A netCDF name cannot contain a slash.
        result.coords[heading] = "example", result["example"].values
    for name, values in split.columns.items():
        own = name
        while own in (*_VARIABLES, *result.coords) or (own != name and own in taken):
            own = f"example_{own}"
        result.coords[own] = "example", values.astype(object) if values.dtype.kind == "U" else values.copy()
    return result


# Confusion matrices.


def confusion(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    splits: Names | None = None,
    poolings: Poolings | None = None,
    tau: float = 0,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Compute the confusion matrix of each ensemble.

    Parameters
    ----------
    store : LogitStore, path or xarray.Dataset
        The saved predictions.
    ensembles : Ensembles, list, dict or Recipe, optional
        The ensembles, as for `evaluate`. The default is each family, and all the models together.
    splits : str or list of str, optional
        The splits to use. The default is all of them.
    poolings : str, Pooling or list, optional
        The poolings to use, as for `evaluate`.
    tau : float
        The strength of a logit adjustment for the training class mix, as for `evaluate`.
    n_jobs : int, optional
        The number of threads. The default is one for each core.
    memory : int or str
        The limit on working memory, such as ``"2GB"``.
    client : dask.distributed.Client, optional
        A Dask cluster to do the work.

    Returns
    -------
    xarray.Dataset
        ``count`` is over split, ensemble, pooling, ``class`` (the label) and ``predicted``. On a weighted
        split it is the sum of the weights, under ``single`` it is the members' mean, and without labels it
        is NaN. `summary` lists the most confused pairs. With several poolings, the attribute
        ``default_pooling`` names the one that `predict` would use, which `plot.confusion` draws.

    Notes
    -----
    A matrix of 1,000 classes takes 8 MB, which `memory` does not bound.

    Examples
    --------
    >>> store = ed.LogitStore.from_arrays(np.eye(2)[[[0, 1, 1, 1]]] * 3, [0, 0, 1, 1])
    >>> ed.confusion(store, [[0]], poolings="logit")["count"].squeeze().values.tolist()
    [[1.0, 1.0], [0.0, 2.0]]
    """
    context = AnalysisContext(store, ensembles, splits, Resources.checked(n_jobs, memory, client))
    plan = ScoringPlan.of(context.ensembles, context.poolings(poolings, also=(SINGLE, VOTE)), context.served)
    matrices, classes = len(context.splits) * len(context.resolved) * len(plan.poolings), context.n_classes
    check_room(
        8 * classes**2 * (matrices + len(plan.models)),
        f"Each matrix has {classes:,} x {classes:,} cells. Ask for fewer ensembles, poolings or splits.",
    )
    everyone = LogitAdjustment.of(context.store, tau).applied_to(plan.everyone)
    context.try_out([], plan.poolings)
    counts = np.empty((len(context.splits), len(context.ensembles), len(plan.poolings), classes, classes))
    for split, into in zip(context.splits, counts, strict=True):
        into[:] = _confusion_of_split(context, split, plan, everyone)
    variable = ("split", "ensemble", "pooling", "class", "predicted"), counts, {"n_classes": classes}
    attrs = {"default_pooling": context.pooling(None).name} if len(plan.poolings) > 1 else {}
    return context.result(
        {"count": variable},
        attrs | LogitAdjustment.of(context.store, tau).attrs,
        pooling=plan.names,
        predicted=context.store.classes,
    )


def _confusion_of_split(
    context: AnalysisContext, split: SplitData, plan: ScoringPlan, everyone: Predictors
) -> np.ndarray:
    """Compute the matrices of one split, as (ensemble, pooling, class, predicted)."""
    classes = context.n_classes
    counts, rows = np.full((len(everyone), classes**2), np.nan), everyone.within(split.present)
    if split.labels is not None and len(rows):
        job = Score(examples_of(split), Needs.PREDICTIONS, _count_cells)
        counts[rows] = sweep(as_decided(split), everyone.take(rows), job, context.resources, split.name)[
            "count"
        ]
    arranged = plan.arrange(SplitScores.parted({"count": counts}, plan.models))["count"]
    return arranged.reshape(*arranged.shape[:2], classes, classes)


def _count_cells(outcomes: Outcomes) -> Arrays:
    """Count each predictor's confusion matrix, flattened to one row."""
    examples = outcomes.examples
    starts = examples.labels.astype(np.int64) * examples.n_classes
    counts = np.empty((len(outcomes), examples.n_classes**2))
    for row, predictions in zip(counts, outcomes.predictions, strict=True):
        row[:] = np.bincount(starts + predictions, examples.weights, len(row))
    return {"count": counts}
