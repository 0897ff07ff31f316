"""`select`: which models to ship, with what weights, pooling, temperature and logit adjustment."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import checked_count, listing, option, warn
from ensemble_diag.analysis.core import folds as folding
from ensemble_diag.analysis.core import long_tail
from ensemble_diag.analysis.core.fitting import SEPARABLE, Evidence, fit_temperatures, fit_with_tau
from ensemble_diag.analysis.core.greedy import Paths, as_cost, best_prefix, greedy, masked_scores
from ensemble_diag.analysis.core.metric_names import MetricLike, checked_metric
from ensemble_diag.analysis.core.metrics import METRICS, MetricSpec
from ensemble_diag.analysis.core.trial import try_metrics, try_poolings
from ensemble_diag.engine.jobs import Arrays
from ensemble_diag.engine.predictors import Adjustment, Predictors
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.poolings import PROB, Pooling, Poolings, checked_poolings, is_built_in
from ensemble_diag.recipes import Recipe
from ensemble_diag.store import LogitStore, SplitData, StoreLike, as_store, split_data
from ensemble_diag.store.access import class_labels
from ensemble_diag.store.default_splits import fit_split
from ensemble_diag.store.ingest.provenance import reading_of

_SMOOTH = ("nll", "brier")
_FLAWLESS = 1 - 1e-6  # a perfect accuracy, after rounding
_STANDARD_ERRORS = 2  # by which a noisy search must beat the equal blend


@dataclass(frozen=True)
class _Plan:
    """One way to make a recipe, carried out on each mask: on all examples first, then without each fold."""

    pooling: Pooling
    blends: Predictors

    @classmethod
    def of(cls, pooling: Pooling, members: Iterable[np.ndarray]) -> "_Plan":
        return cls(pooling, Predictors.unweighted(list(members)).under([pooling]))


def select(
    store: StoreLike,
    *,
    metric: MetricLike = "nll",
    fit: str | None = None,
    poolings: Poolings = ("logit", "prob"),
    steps: int = 25,
    max_models: int | None = None,
    target_prior: long_tail.Prior | None = None,
    folds: int = 5,
    seed: int = 0,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> Recipe:
    """Choose a blend of the store's models greedily, then fit its temperature and logit adjustment.

    The whole procedure is cross-fitted, which picks the pooling and gives ``recipe.scores``. The recipe
    itself is fitted on the whole split. With a target prior, or a metric other than nll and brier, a few
    examples can sway the search: its blend must then beat the equal one by two standard errors to be used.

    Parameters
    ----------
    store, n_jobs, memory, client
        As for :func:`evaluate`.
    metric
        What the blend is chosen for: a name, or a `Metric`.
    fit
        The only split that is scored. By default ``val``, else ``test`` or the only labelled one.
    poolings
        Those to try. A recipe with a `Pooling` of your own can be applied, but not saved.
    steps, max_models
        Each step adds one model, perhaps again; the best run of first steps is kept. `max_models` limits
        the number of different models.
    target_prior
        ``"uniform"``, or a share for each class: the mix that the recipe is meant for. With training counts
        it also brings a fitted ``tau``. It is uniform by default for ``balanced_accuracy``.
    folds, seed
        Of the cross-fitting. A split with folds of its own is cut by those, and no fold splits a group.

    References
    ----------
    Caruana et al. (2004), Ensemble Selection from Libraries of Models.
    Menon et al. (2021), Long-Tail Learning via Logit Adjustment.
    """
    for name, value, least in (("steps", steps, 1), ("folds", folds, 2), ("seed", seed, 0)):
        checked_count(name, value, least)
    checked_count("max_models", 1 if max_models is None else max_models, 1)
    tried = checked_poolings(poolings)
    store, resources = as_store(store), Resources.checked(n_jobs, memory, client)
    split, labels = fit_split(store, fit)
    goal, prior = _goal(store, metric, target_prior)
    tilt = _tilt(store, prior)
    try_poolings(split, Predictors.unweighted([np.flatnonzero(split.present)]), tried)
    try_metrics([split], [goal], resources)
    _warn_before_fitting(store, split, prior)

    weights = long_tail.example_weights(split, prior, store.classes)
    folded = folding.folds_of(split, folds, 1, seed)
    held_out = folding.held_out(folded.cuts[0])
    seen = Evidence(split, labels, np.vstack([np.ones(len(labels)), ~held_out]) * weights, resources)
    unseen = replace(seen, masks=held_out * weights)
    ranked = _ranked_models(seen, goal)

    equal = [_Plan.of(pooling, np.sort(ranked[:, :max_models])) for pooling in tried]
    searched = _search(seen, equal, goal, tilt, steps, max_models or ranked.shape[1])
    plans = _fitted(seen, [*equal, *searched], tilt)
    held = [_held_out(unseen, plan.blends, goal) for plan in plans]
    best = _choose(held, len(equal), goal, unseen, guarded=prior is not None or goal.name not in _SMOOTH)
    scores = _score_table(unseen, held[best], ranked, goal)
    if isinstance(metric, str):
        scores = scores.rename(columns={goal.name: metric})
    return _recipe(store, plans[best], scores, split, folded)


def _goal(
    store: LogitStore, metric: MetricLike, target_prior: long_tail.Prior | None
) -> tuple[MetricSpec, np.ndarray | None]:
    """The metric as the search scores it, and the class mix under which it does."""
    goal = checked_metric(metric, len(store.classes))
    if goal.own and goal.name in ("accuracy", *_SMOOTH):
        raise ValueError(
            f"A recipe's scores have a column {goal.name!r} already. Give your metric another name."
        )
    if metric == "balanced_accuracy":
        goal, target_prior = METRICS["accuracy"], "uniform" if target_prior is None else target_prior
    prior = None if target_prior is None else long_tail.checked_prior(target_prior, store.classes)
    if metric == "balanced_accuracy" and prior is not None and not np.allclose(prior, prior[0]):
        raise ValueError(
            f"balanced_accuracy is accuracy under a uniform {option('target_prior')}. For another, use "
            f"{option('metric', 'accuracy')}."
        )
    if prior is not None and goal.mean_of is None:
        means = [name for name, each in METRICS.items() if each.mean_of is not None]
        raise ValueError(
            f"{option('target_prior')} reweights examples, and {goal.name} is not a mean over them. "
            f"Use one of {listing(means)}."
        )
    return goal, prior


def _tilt(store: LogitStore, prior: np.ndarray | None) -> np.ndarray | None:
    """log(target / training), if there is any adjustment to fit."""
    if prior is None or store.train_counts is None:
        return None
    tilt = np.log(prior) - long_tail.log_train_prior(store, "The logit adjustment")
    return tilt if np.ptp(tilt) > 1e-6 else None


def _warn_before_fitting(store: LogitStore, split: SplitData, prior: np.ndarray | None) -> None:
    if not split.present.all():
        lacking = listing(store.models.index[~split.present])
        warn(f"Split {split.name!r} lacks {lacking}, which cannot be chosen.")
    if prior is None:
        long_tail.warn_of_other_mixes(split, [split_data(store, name) for name in store.splits])
    elif store.train_counts is None:
        warn(
            f"The store has no {option('train_counts')}, so the recipe has no logit adjustment towards the "
            "target prior."
        )


def _ranked_models(seen: Evidence, goal: MetricSpec) -> np.ndarray:
    """(mask, rank): the models from the best down."""
    models = np.flatnonzero(seen.split.present)
    cost = as_cost(goal, masked_scores(seen, Predictors.alone(models), [goal])[goal.name])
    return models[np.argsort(cost.T, axis=1, kind="stable")]


def _search(
    seen: Evidence, equal: Sequence[_Plan], goal: MetricSpec, tilt: np.ndarray | None, steps: int, most: int
) -> list[_Plan]:
    """A greedy plan for each pooling. On a long tail it runs with the equal blend's adjustment already in
    place, or it would only seek the least skewed model."""
    count, blends = len(seen.masks), _all_blends(equal)
    adjustment = None if tilt is None else _fit(seen, blends, tilt)
    paths = Paths(blends.poolings, np.tile(np.arange(count), len(equal)), adjustment)
    found = [best_prefix(*path) for path in zip(*greedy(seen, paths, goal, steps, most), strict=True)]
    return [_Plan.of(plan.pooling, found[place * count :][:count]) for place, plan in enumerate(equal)]


def _all_blends(plans: Sequence[_Plan]) -> Predictors:
    return sum((plan.blends for plan in plans[1:]), plans[0].blends)


def _fitted(seen: Evidence, plans: Sequence[_Plan], tilt: np.ndarray | None) -> list[_Plan]:
    """The plans, with a temperature and a tau on each blend."""
    blends = _all_blends(plans)
    blends = blends.adjusted(_fit(seen, blends, tilt))
    by_plan = np.arange(len(blends)).reshape(len(plans), -1)
    return [_Plan(plan.pooling, blends.take(rows)) for plan, rows in zip(plans, by_plan, strict=True)]


def _fit(seen: Evidence, blends: Predictors, tilt: np.ndarray | None) -> Adjustment:
    """The adjustment of each blend on its own mask. The blends cycle through the masks.

    With no mistake to learn from, the best fit is total certainty, which no new example would bear out.
    Such a blend keeps a temperature of 1.
    """
    rows = np.arange(len(blends))[:, None]
    own = rows, rows % len(seen.masks)
    betas, statuses = fit_temperatures(seen, blends)
    flawless = statuses == SEPARABLE
    betas[flawless] = 1
    if tilt is None:
        return Adjustment.scaling(betas[own], seen.split.n_classes)

    both = fit_with_tau(seen, blends, betas, tilt)
    betas, taus = np.where(flawless, 1, both.betas)[own], np.where(flawless, 0, both.taus)[own]
    # If it is tau that removes every mistake, dividing both by beta keeps the decisions.
    adjusted = blends.adjusted(Adjustment(betas, taus, tilt))
    accuracy = masked_scores(seen, adjusted, [METRICS["accuracy"]])["accuracy"][own]
    excess = np.where(accuracy > _FLAWLESS, np.maximum(betas, 1), 1)
    return Adjustment(betas / excess, taus / excess, tilt)


def _held_out(unseen: Evidence, blends: Predictors, goal: MetricSpec) -> Arrays:
    """The goal and the usual metrics on each fold, of the blend that was made without it."""
    metrics = [goal, *(METRICS[name] for name in ("accuracy", *_SMOOTH) if name != goal.name)]
    folds = np.arange(len(blends) - 1)
    return masked_scores(unseen, blends.take(folds + 1), metrics, folds)


def _mean(unseen: Evidence, by_fold: np.ndarray) -> float:
    defined, mass = np.isfinite(by_fold), unseen.masks.sum(1)
    return float(np.average(by_fold[defined], weights=mass[defined])) if defined.any() else np.nan


def _choose(held: Sequence[Arrays], equal: int, goal: MetricSpec, unseen: Evidence, *, guarded: bool) -> int:
    """The best of the plans, the first `equal` of which blend equally."""
    costs = as_cost(goal, np.array([_mean(unseen, scores[goal.name]) for scores in held]))
    searched = equal + int(costs[equal:].argmin())
    if not guarded:
        return searched
    plain = int(np.argmin([_mean(unseen, scores["nll"]) for scores in held[:equal]]))
    gaps = held[searched][goal.name] - held[plain][goal.name]
    gaps = gaps[np.isfinite(gaps)]
    error = gaps.std(ddof=1) / np.sqrt(len(gaps)) if len(gaps) > 1 else np.inf
    return searched if costs[plain] - costs[searched] > _STANDARD_ERRORS * error else plain


def _score_table(unseen: Evidence, chosen: Arrays, ranked: np.ndarray, goal: MetricSpec) -> pd.DataFrame:
    """The recipe's held-out scores, beside those of two rivals that are not adjusted."""
    rows = {
        "recipe": chosen,
        "best single model": _held_out(unseen, Predictors.alone(ranked[:, 0]), goal),
        "plain average": _held_out(unseen, _Plan.of(PROB, np.sort(ranked)).blends, goal),
    }
    means = [{name: _mean(unseen, by_fold) for name, by_fold in row.items()} for row in rows.values()]
    return pd.DataFrame(means, list(rows))


def _recipe(
    store: LogitStore, plan: _Plan, scores: pd.DataFrame, fit: SplitData, folded: folding.Folds
) -> Recipe:
    blend = plan.blends.take(np.array([0]))
    assert blend.adjustment is not None
    models, counts = np.unique(blend.models, return_counts=True)
    members = store.models.index[models].tolist()
    is_annotated = any(each is not None for each in (fit.weights, fit.groups, fit.folds))
    weighted = "" if fit.weights is None else ", with sample weights"
    return Recipe(
        members=members,
        weights=(counts / counts.sum()).tolist(),
        pooling=plan.pooling.name if is_built_in(plan.pooling) else plan.pooling,
        temperature=1 / blend.adjustment.betas.item(),
        tau=blend.adjustment.taus.item(),
        classes=store.classes,
        log_prior_ratio=(0.0 - blend.adjustment.tilt).tolist(),  # plain negation would write -0.0
        fit=fit.name,
        scores=scores,
        readings={name: reading_of(fit.provenance(at)) for name, at in zip(members, models, strict=True)},
        labels=class_labels(store),
        note=f"Scored on {folded.described}{weighted}." if is_annotated else "",
    )
