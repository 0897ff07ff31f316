"""`decompose`: an ensemble's loss as bias, variance and the gap that pooling opens."""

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
    metric: str
    centroid: Pooling  # the pooling of a family that has its bias
    convex_under: tuple[Pooling, ...]  # the poolings whose gap cannot be negative


_LOSSES = {
    "nll": _Loss("nll", LOGIT, (LOGIT, PROB)),
    "brier": _Loss("brier", PROB, (PROB,)),
    "zero_one": _Loss("accuracy", VOTE, ()),
}
_POOLED_TERMS = ("member_loss", "ensemble_loss", "gap", "bias", "variance", "residual")
_JENSEN_TERMS = {"diversity": LOGIT, "dependency": PROB}
TERMS = (*_POOLED_TERMS, *_JENSEN_TERMS)
_VALUES_PER_MODEL = 3  # its loss, and its family's terms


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
    """Explain each ensemble's loss: ``ensemble_loss = bias + variance - gap + residual``.

    ``gap`` is what pooling gains over ``member_loss``, the members' mean loss. ``bias`` is the loss of the
    centroid of a member's family, and ``variance`` what the family's models lose beyond that. ``residual``
    is how much worse these members happen to be than their families. For ``nll``, the gap under ``logit``
    is the ``diversity`` and the gap under ``prob`` the ``dependency``: the larger one wins.

    Parameters
    ----------
    store, ensembles, splits, per, frequency, n_jobs, memory, client
        As for `evaluate`. Without labels, only the terms that need none are given.
    loss
        ``nll``, ``brier`` or ``zero_one``.
    poolings
        Any but ``single`` and ``vote``; for ``zero_one`` also ``vote``. By default ``logit`` and ``prob``.
        A recipe's gap is its members' loss less its own, and may be negative.
    family
        The meta columns in which the models of a family are equal. By default all but ``seed``;
        ``[]`` makes the whole store one family. The default ensembles are these families, and all models.
    estimator
        ``plugin``, or ``jackknife``, which corrects bias and variance for the small size of a family.

    Notes
    -----
    | `loss` | a family's centroid | variance |
    |---|---|---|
    | `nll` | its `logit` pool | the mean KL divergence from the centroid to a model |
    | `brier` | its `prob` pool | the mean squared distance from the centroid |
    | `zero_one` | its `vote` | mean error minus the centroid's, which can be negative |

    A family is taken from the whole store, whether or not its models are in the ensemble, and on each split
    it is those that have the split. `attrs["family"]` records the rule. A family of one has no bias, variance
    or residual: they are NaN, with a warning. The Brier gap under `logit`, and any 0-1 gap, can be negative.

    With S seeds, the plug-in variance is low by about a factor (S - 1) / S, and the bias high by as much. The
    jackknife corrects both and keeps their sum. It is not defined for `zero_one`.

    Without labels, `nll` gives `diversity`, the `gap` under `logit` and `variance`; `brier` gives the `gap`
    under `prob` and `variance`.

    References
    ----------
    Wood et al. (2023), A Unified Theory of Diversity in Ensemble Learning, JMLR 24.
    Buchanan et al. (2023), The Effects of Ensembling on Long-Tailed Data.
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
    model_values = _VALUES_PER_MODEL * len(_relatives(context, families))
    context.check_size(len(chosen), [context.per] * len(TERMS), model_values=model_values)
    context.try_out([], chosen)
    _warn_of_lone_models(context, families)

    # The Jensen terms are of the members, even where a recipe stands in for each chosen pooling.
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
    relatives = _relatives(context, families)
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
            f"A vote has no probabilities, so no {loss}. Use {option('loss', 'zero_one')}{plugin}, or "
            f"another pooling."
        )
    if estimator == "jackknife" and loss == "zero_one":
        raise ValueError(
            f"The jackknife is not defined for {option('loss', 'zero_one')}. Use "
            f"{option('estimator', 'plugin')}."
        )


def _relatives(context: AnalysisContext, families: np.ndarray) -> np.ndarray:
    """The models of every family that has one in some ensemble."""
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
    """Each term as (ensemble, pooling, cell)."""
    ensembles, models = context.ensembles, _relatives(context, families)
    present = models[split.present[models]]
    groups = [present[families[present] == family] for family in np.unique(families[present])]
    groups = [group for group in groups if len(group) > 1]
    poolings = chosen + extra
    pooled = context.served.pooled(ensembles, poolings, of_members=len(extra))
    is_served = (context.served.flags[:, None] & (np.arange(len(poolings)) < len(chosen)))[..., None]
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
        if loss.centroid is PROB:  # the jackknife of a variance is its unbiased estimate
            excess = (np.array([model_loss[own].mean(0) for own in rows]) - centroid_loss) / others
        else:
            excess = others * _rise_without_one(context, split, labels, groups)
        centroid_loss = centroid_loss - excess
    bias, variance, family_loss = _family_terms(model_loss, rows, centroid_loss, loss)
    # A view would keep every model's losses until the last split is done.
    ensemble_loss = losses[: len(pooled)].reshape(len(ensembles), len(poolings), -1).copy()
    shares = member_shares(ensembles, models)
    member_loss = (shares @ model_loss)[:, None]
    is_convex = np.array([[pooling in loss.convex_under] for pooling in poolings]) & ~is_served
    least_gap = np.where(is_convex, 0, -np.inf)
    terms = {
        "member_loss": member_loss,
        "ensemble_loss": ensemble_loss,
        "gap": np.maximum(member_loss - ensemble_loss, least_gap),  # only rounding can cross it
        "bias": (shares @ bias)[:, None],
        "variance": (shares @ variance)[:, None],
        "residual": (shares @ (model_loss - family_loss))[:, None],
    }
    if label_free:
        is_centroid = (
            np.array([[code_of(pooling) == code_of(loss.centroid)] for pooling in poolings]) & ~is_served
        )
        gap = np.where(is_centroid, terms["gap"], np.nan)
        terms = dict.fromkeys(terms, np.array(np.nan)) | {"gap": gap, "variance": terms["variance"]}
    return {name: np.broadcast_to(values, ensemble_loss.shape) for name, values in terms.items()}


def _rise_without_one(
    context: AnalysisContext, split: SplitData, labels: np.ndarray | None, groups: list[np.ndarray]
) -> np.ndarray:
    """(family, cell): the mean NLL of its centroids with a model left out, less that of its own."""
    examples = None if labels is None else context.examples(split, labels, context.per)
    if examples is None:
        return np.array(np.nan)
    job = LeaveOneOut(examples, context.resources.memory)
    return sweep(split, Predictors.unweighted(groups), job, context.resources, split.name)["rise"]


def _family_terms(
    model_loss: np.ndarray, groups: Sequence[np.ndarray], biases: np.ndarray, loss: _Loss
) -> np.ndarray:
    """The bias, variance and mean loss of each model's family. A group is some rows of `model_loss`."""
    terms = np.full((3, *model_loss.shape), np.nan)
    for group, bias in zip(groups, biases, strict=True):
        mean_loss = model_loss[group].mean(0)
        variance = np.maximum(mean_loss - bias, 0) if loss.convex_under else mean_loss - bias
        terms[:, group] = np.stack([bias, variance, mean_loss])[:, None]
    return terms


# What leaving out each model does to the NLL of a family's centroid, from one running sum of its logits.

_VALUES = 2**20  # in a block; with many models, a smaller one spends its time on slicing their arrays
_BYTES_PER_VALUE = 40
_LONGEST_MOVE = 2.0  # of a logit, that float32 is trusted with


@dataclass(frozen=True)
class LeaveOneOut(SweepJob):
    """Each predictor is a family. Gives `rise` as (family, cell): the mean of that change over its models.

    Without one of S models the mean logits c move by `(c - z) / (S - 1)`. These moves sum to zero, so the
    true class's own cancel, and only the normaliser's change is left. It needs no labels.
    """

    examples: Examples
    memory: int

    kernel = None

    def block_shape(self, path: type[Batch], models: int, examples: int, classes: int) -> BlockShape:
        shape = path.block_shape(models, examples, classes)
        values = min(_VALUES, self.memory // (8 * _BYTES_PER_VALUE))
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
                into[block.examples] = _rise(
                    np.array([block.arrays[model][rows] for model in family.tolist()])
                )
            batch.advance(len(families), block)

        rise = np.empty((len(batch), batch.source.n_examples))
        batch.visit(work, rise)
        with np.errstate(invalid="ignore"):  # a cell with no examples
            return {"rise": np.array([self.examples.sums(own) for own in rise]) / self.examples.mass}


def _rise(logits: np.ndarray) -> np.ndarray:
    """By example, from a (model, example, class) array that may be overwritten."""
    mean, others = logits.mean(0, dtype=float), len(logits) - 1
    log_probs = log_softmax(mean)
    # Far apart, logits may overflow float32, and a class that is too rare for it may come to matter.
    far = np.flatnonzero((logits.max(0).astype(float) - logits.min(0)).max(1) > _LONGEST_MOVE * others)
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
    rise = np.log1p(growth).mean(1, dtype=float)
    rise[far] = exact
    return rise
