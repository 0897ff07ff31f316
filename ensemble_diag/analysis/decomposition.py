"""Decompose an ensemble's loss into bias, variance and the gain from pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import check_name, listing, option, warn
from ensemble_diag.analysis.context import AnalysisContext, Names
from ensemble_diag.analysis.metric_names import check_metric_name
from ensemble_diag.analysis.metrics import METRICS
from ensemble_diag.analysis.recipe_scoring import EnsemblesLike
from ensemble_diag.analysis.scoring import member_shares, score, stand_in_labels
from ensemble_diag.engine.batch import Batch, BlockShape, Examples, LogitBlock
from ensemble_diag.engine.jobs import Arrays, SweepJob
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.ensembles import builders
from ensemble_diag.poolings import LOGIT, PROB, VOTE, Pooling, Poolings, code_of, log_softmax
from ensemble_diag.store import SplitData, StoreLike, as_store, family_ids
from ensemble_diag.store.floors import has_zeros


@dataclass(frozen=True)
class _Loss:
    """A loss that can be decomposed, with the metric from which it is computed."""

    metric: str
    centroid: Pooling  # A family's bias is its loss under this pooling.
    convex_under: tuple[Pooling, ...]  # Under these poolings the gap cannot be negative.


_LOSSES = {
    "nll": _Loss("nll", LOGIT, (LOGIT, PROB)),
    "brier": _Loss("brier", PROB, (PROB,)),
    "zero_one": _Loss("accuracy", VOTE, ()),
}
_POOLED_TERMS = ("member_loss", "ensemble_loss", "gap", "bias", "variance", "residual")
_JENSEN_TERMS = {"diversity": LOGIT, "dependency": PROB}
TERMS = (*_POOLED_TERMS, *_JENSEN_TERMS)
_VALUES_PER_MODEL = 3  # A model's loss and its family's terms are held while a split is scored.


def decompose(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    splits: Names | None = None,
    loss: str = "nll",
    poolings: Poolings | None = None,
    family: Names | None = None,
    estimator: str = "plugin",
    per: str | None = None,
    frequency: str = "thirds",
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Explain each ensemble's loss as ``ensemble_loss = bias + variance - gap + residual``.

    Parameters
    ----------
    store : LogitStore, path or xarray.Dataset
        The saved predictions.
    ensembles : Ensembles, list, dict or Recipe, optional
        The ensembles, as for `evaluate`. The default is each family, and all the models together.
    splits : str or list of str, optional
        The splits to use. The default is all of them.
    loss : {"nll", "brier", "zero_one"}
        The loss to decompose.
    poolings : str, Pooling or list, optional
        The poolings to use, by default ``logit`` and ``prob``. ``single`` is not allowed, and ``vote`` is
        allowed only for ``zero_one``.
    family : str or list of str, optional
        The meta columns in which the models of a family are equal. The default is all but ``seed``, and
        ``[]`` makes the whole store one family. The default ensembles follow these families.
    estimator : {"plugin", "jackknife"}
        The jackknife corrects bias and variance for the small size of a family.
    per : str, optional
        Break the results down by ``"class"``, ``"example"``, ``"frequency"`` or an annotated column.
    frequency : {"thirds", "thresholds"}
        How ``per="frequency"`` groups the classes by training count, as for `evaluate`.
    n_jobs : int, optional
        The number of threads. The default is one for each core.
    memory : int or str
        The limit on working memory, such as ``"2GB"``.
    client : dask.distributed.Client, optional
        A Dask cluster to do the work.

    Returns
    -------
    xarray.Dataset
        The terms are over split, ensemble and pooling. ``member_loss`` is the members' mean loss, and ``gap``
        is how much lower ``ensemble_loss`` is. ``bias`` is the loss of the centroid of a member's family, and
        ``variance`` is how much higher the mean loss of the family's models is. ``residual`` is how much
        worse these members are than their families. For ``nll``, ``diversity`` is the gap under ``logit`` and
        ``dependency`` is the gap under ``prob``, so the larger of the two shows which pooling is better.

    Notes
    -----
    | `loss` | a family's centroid | variance |
    |---|---|---|
    | `nll` | its `logit` pool | the mean KL divergence from the centroid to a model |
    | `brier` | its `prob` pool | the mean squared distance from the centroid |
    | `zero_one` | its `vote` | mean error minus the centroid's, which can be negative |

    A family holds all of its models that have the split, whether or not they are in the ensemble.
    `attrs["family"]` records the rule. For a family of one, bias, variance and residual are NaN, with a
    warning. The gap can be negative for a recipe, for `zero_one`, and for `brier` under `logit`.

    With S seeds, the plug-in variance is too low by a factor of about (S - 1) / S, and the bias is too high
    by the same amount. The jackknife corrects both and keeps their sum. It is not defined for `zero_one`.

    Without labels, `nll` gives `diversity`, `variance` and the `gap` under `logit`, and `brier` gives
    `variance` and the `gap` under `prob`. The other terms are NaN.

    References
    ----------
    Wood et al. (2023), A Unified Theory of Diversity in Ensemble Learning, JMLR 24.
    Buchanan et al. (2023), The Effects of Ensembling on Long-Tailed Data.

    Examples
    --------
    >>> terms = ed.decompose(ed.demo_store(), splits="test")
    >>> np.allclose(terms.ensemble_loss, terms.bias + terms.variance - terms.gap + terms.residual)
    True
    """
    check_metric_name("loss", loss, _LOSSES, if_lacking="It has no decomposition.")
    check_name("estimator", estimator, ("plugin", "jackknife"))
    store, family = as_store(store), family if family is None or isinstance(family, str) else list(family)
    families, columns = family_ids(store, family)
    if ensembles is None and store.splits:
        ensembles = builders.families(store, family=columns)
    context = AnalysisContext(
        store, ensembles, splits, Resources.checked(n_jobs, memory, client), per, frequency
    )
    chosen = context.poolings(poolings, also=[VOTE], default=(LOGIT, PROB))
    _check_options(loss, chosen, estimator)
    relatives = _models_of_families(context, families)
    context.check_size(
        len(chosen), [context.per] * len(TERMS), model_values=_VALUES_PER_MODEL * len(relatives)
    )
    context.try_out([], chosen)
    _warn_of_lone_models(context, families)

    # Diversity and dependency always describe the members, even where the ensemble is a recipe.
    extra: list[Pooling] = [
        each for each in _JENSEN_TERMS.values() if loss == "nll" and (context.served or each not in chosen)
    ]
    column = {pooling: place for place, pooling in enumerate(chosen + extra)}
    by_split = [
        _decompose_split(context, split, _LOSSES[loss], chosen, extra, families, estimator == "jackknife")
        for split in context.splits
    ]
    variables = {
        name: context.variable(
            [terms[name][:, : len(chosen)] for terms in by_split], ("ensemble", "pooling"), context.per
        )
        for name in _POOLED_TERMS
    }
    if loss == "nll":
        for name, pooling in _JENSEN_TERMS.items():
            gaps = [terms["gap"][:, column[pooling]] for terms in by_split]
            variables[name] = context.variable(gaps, ("ensemble",), context.per)
    rule = f"models equal in {', '.join(columns)}" if columns else "all models"
    attrs = {"loss": loss, "estimator": estimator, "family": rule}
    if loss == "nll" and (floored := [each.name for each in context.splits if has_zeros(each, relatives)]):
        attrs["floor"] = (
            f"Some models give probabilities of exactly zero on {listing(floored)}. Their loss, and so the "
            "gaps, depend on the floor under those zeros: use compare to tell whether a pooling wins."
        )
    return context.result(variables, attrs, pooling=[each.name for each in chosen])


def _check_options(loss: str, chosen: list[Pooling], estimator: str) -> None:
    if VOTE in chosen and loss != "zero_one":
        plugin = f" with {option('estimator', 'plugin')}" if estimator == "jackknife" else ""
        raise ValueError(
            f"A vote has no probabilities, so its {loss} is not defined. Use "
            f"{option('loss', 'zero_one')}{plugin}, or another pooling."
        )
    if estimator == "jackknife" and loss == "zero_one":
        raise ValueError(
            f"The jackknife is not defined for {option('loss', 'zero_one')}. Use "
            f"{option('estimator', 'plugin')}."
        )


def _models_of_families(context: AnalysisContext, families: np.ndarray) -> np.ndarray:
    """Return the models of every family that has a member in some ensemble."""
    return np.flatnonzero(np.isin(families, families[context.ensembles.distinct_models]))


def _warn_of_lone_models(context: AnalysisContext, families: np.ndarray) -> None:
    used = context.ensembles.distinct_models
    lone = np.zeros(len(used), bool)
    for split in context.splits:
        lone |= split.present[used] & (
            np.bincount(families, split.present[: len(families)])[families[used]] == 1
        )
    if lone.any():
        warn(
            "Bias, variance and residual are NaN for ensembles with a model that is alone in its family: "
            f"{listing(context.resolved.meta.index[used[lone]], most=4)}. Add other seeds, or name fewer "
            f"columns with {option('family')} (with none, all models are one family)."
        )


def _decompose_split(
    context: AnalysisContext,
    split: SplitData,
    loss: _Loss,
    chosen: list[Pooling],
    extra: list[Pooling],
    families: np.ndarray,
    jackknife: bool,
) -> dict[str, np.ndarray]:
    """Compute each term on one split, as an (ensemble, pooling, cell) array.

    The `extra` poolings follow the `chosen` ones, and pool the members even of a recipe.
    """
    ensembles, models = context.ensembles, _models_of_families(context, families)
    present = models[split.present[models]]
    groups = [present[families[present] == family] for family in np.unique(families[present])]
    groups = [group for group in groups if len(group) > 1]
    poolings = chosen + extra
    pooled = context.served.pooled(ensembles, poolings, of_members=len(extra))
    is_recipe = (context.served.flags[:, None] & (np.arange(len(poolings)) < len(chosen)))[..., None]
    centroids = Predictors.unweighted(groups).under([loss.centroid])

    label_free = split.labels is None and bool(loss.convex_under) and context.per != "class"
    labels = stand_in_labels(context, split) if label_free else split.labels
    scores = score(context, split, labels, models, pooled + centroids, [METRICS[loss.metric]])
    model_loss, losses = scores.by_model[loss.metric], scores.by_predictor[loss.metric]
    if loss.metric == "accuracy":
        model_loss, losses = 1 - model_loss, 1 - losses

    rows = [np.searchsorted(models, group) for group in groups]
    centroid_loss = losses[len(pooled) :]
    if jackknife and groups:
        others = np.array([[len(group) - 1] for group in groups])
        if loss.centroid is PROB:  # The jackknife of a variance is its unbiased estimate.
            excess = (np.array([model_loss[own].mean(0) for own in rows]) - centroid_loss) / others
        else:
            excess = others * _leave_one_out_increase(context, split, labels, groups)
        centroid_loss = centroid_loss - excess
    bias, variance, family_loss = _family_terms(model_loss, rows, centroid_loss, loss)
    # A view would keep every model's losses until the last split is done.
    ensemble_loss = losses[: len(pooled)].reshape(len(ensembles), len(poolings), -1).copy()
    shares = member_shares(ensembles, models)
    member_loss = (shares @ model_loss)[:, None]
    is_convex = np.array([[pooling in loss.convex_under] for pooling in poolings]) & ~is_recipe
    min_gap = np.where(is_convex, 0, -np.inf)
    terms = {
        "member_loss": member_loss,
        "ensemble_loss": ensemble_loss,
        "gap": np.maximum(member_loss - ensemble_loss, min_gap),  # Only rounding can go below this.
        "bias": (shares @ bias)[:, None],
        "variance": (shares @ variance)[:, None],
        "residual": (shares @ (model_loss - family_loss))[:, None],
    }
    if label_free:
        is_centroid = (
            np.array([[code_of(pooling) == code_of(loss.centroid)] for pooling in poolings]) & ~is_recipe
        )
        gap = np.where(is_centroid, terms["gap"], np.nan)
        terms = dict.fromkeys(terms, np.array(np.nan)) | {"gap": gap, "variance": terms["variance"]}
    return {name: np.broadcast_to(values, ensemble_loss.shape) for name, values in terms.items()}


def _leave_one_out_increase(
    context: AnalysisContext, split: SplitData, labels: np.ndarray | None, groups: list[np.ndarray]
) -> np.ndarray:
    """Return the mean increase in a centroid's NLL without one model, by (family, cell)."""
    examples = None if labels is None else context.examples(split, labels, context.per)
    if examples is None:
        return np.array(np.nan)
    job = _LeaveOneOut(examples, context.resources.memory)
    return sweep(split, Predictors.unweighted(groups), job, context.resources, split.name)["increase"]


def _family_terms(
    model_loss: np.ndarray, groups: Sequence[np.ndarray], biases: np.ndarray, loss: _Loss
) -> np.ndarray:
    """Return the bias, variance and mean loss of each model's family.

    Each group lists the rows of `model_loss` that form one family.
    """
    terms = np.full((3, *model_loss.shape), np.nan)
    for group, bias in zip(groups, biases, strict=True):
        mean_loss = model_loss[group].mean(0)
        variance = np.maximum(mean_loss - bias, 0) if loss.convex_under else mean_loss - bias
        terms[:, group] = np.stack([bias, variance, mean_loss])[:, None]
    return terms


# The jackknife of a family's NLL, from one running sum of its logits.

_BLOCK_VALUES = 2**20  # With many models, a smaller block would spend its time on slicing their arrays.
_BYTES_PER_VALUE = 40  # The scratch space that `_nll_increase` needs for each logit.
_MAX_FLOAT32_MOVE = 2.0  # Float32 is accurate enough where no mean logit moves by more than this.


@dataclass(frozen=True)
class _LeaveOneOut(SweepJob):
    """Compute the mean increase in the NLL of a family's centroid when one model is left out.

    Each predictor is a family, and the result `increase` is a (family, cell) array. Leaving out the model
    with logits z moves the mean c of S models by `(c - z) / (S - 1)`. These moves sum to zero, so the true
    class's logit cancels in the mean and only the softmax normaliser changes. No labels are needed.
    """

    examples: Examples
    memory: int

    kernel = None

    def block_shape(self, path: type[Batch], models: int, examples: int, classes: int) -> BlockShape:
        shape = path.block_shape(models, examples, classes)
        values = min(_BLOCK_VALUES, self.memory // (8 * _BYTES_PER_VALUE))
        rows = min(max(values // (models * classes), 1), examples)
        return shape._replace(rows=rows, scratch_bytes=_BYTES_PER_VALUE * rows * models * classes)

    def bytes_each(self, block: BlockShape, n_examples: int, threads: int) -> int:
        return 200 + 8 * n_examples + 16 * self.examples.n_cells

    def __call__(self, batch: Batch) -> Arrays:
        families = np.split(
            np.searchsorted(batch.models, batch.predictors.models), batch.predictors.offsets[1:-1]
        )

        def work(block: LogitBlock, out: np.ndarray) -> None:
            rows = slice(block.first, block.first + block.size)
            for family, into in zip(families, out, strict=True):
                into[block.examples] = _nll_increase(
                    np.array([block.arrays[model][rows] for model in family.tolist()])
                )
            batch.advance(len(families), block)

        increase = np.empty((len(batch), batch.source.n_examples))
        batch.visit(work, increase)
        with np.errstate(invalid="ignore"):  # A cell may have no examples.
            return {"increase": np.array([self.examples.sums(own) for own in increase]) / self.examples.mass}


def _nll_increase(logits: np.ndarray) -> np.ndarray:
    """Compute that increase for each example, from (model, example, class) logits that it overwrites."""
    mean, others = logits.mean(0, dtype=float), len(logits) - 1
    log_probs = log_softmax(mean)
    # Examples on which the logits differ widely are done in float64. In float32 the exponentials could
    # overflow, and a class whose probability underflows could come to matter.
    far = np.flatnonzero((logits.max(0).astype(float) - logits.min(0)).max(1) > _MAX_FLOAT32_MOVE * others)
    moved = log_probs[far] + (mean[far] - logits[:, far]) / others
    top = moved.max(2, keepdims=True)
    exact = (top[..., 0] + np.log(np.exp(moved - top).sum(2))).mean(0)

    rounded = mean.astype(np.float32)
    logits[:, far] = rounded[far]
    moves = np.subtract(rounded, logits, out=logits)
    moves += (mean - rounded).astype(np.float32)
    moves *= np.float32(1 / others)
    # The change is tiny and will be multiplied by S, so it is never taken as a difference of two losses.
    probs = np.exp(log_probs).astype(np.float32)
    growth = np.matmul(np.expm1(moves, out=moves).transpose(1, 0, 2), probs[..., None])[..., 0]
    increase = np.log1p(growth).mean(1, dtype=float)
    increase[far] = exact
    return increase
