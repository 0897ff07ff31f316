"""`select(method="greedy")`: a searched blend, with its temperature and logit adjustment."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option, warn
from ensemble_diag.analysis.blending.greedy import Paths, as_cost, best_prefix, greedy, masked_scores
from ensemble_diag.analysis.blending.held_out import CrossFitted, Fitted, Selection
from ensemble_diag.analysis.blending.problem import SMOOTH, Problem
from ensemble_diag.analysis.core import folds as folding
from ensemble_diag.analysis.core import long_tail
from ensemble_diag.analysis.core.fitting import Evidence, fit_temperatures, fit_with_tau
from ensemble_diag.analysis.core.metrics import METRICS, MetricSpec
from ensemble_diag.analysis.core.temperature_search import SEPARABLE
from ensemble_diag.analysis.core.trial import try_poolings
from ensemble_diag.engine.jobs import Arrays
from ensemble_diag.engine.predictors import Adjustment, Predictors
from ensemble_diag.poolings import PROB, Pooling, is_built_in
from ensemble_diag.recipes import Recipe
from ensemble_diag.recipes.blending import Blend
from ensemble_diag.scores.reading import LOG_FLOOR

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


def greedy_recipe(problem: Problem, poolings: Sequence[Pooling]) -> Selection:
    split, goal, weights = problem.split, problem.goal, problem.weights
    tilt = _tilt(problem)
    try_poolings(split, Predictors.unweighted([problem.models]), poolings)

    held_out = folding.held_out(problem.fold_of)
    masks = np.vstack([np.ones(len(weights)), ~held_out]) * weights
    seen = Evidence(split, problem.labels, masks, problem.resources)
    unseen = replace(seen, masks=held_out * weights)
    ranked = _ranked_models(seen, goal)

    equal = [
        _Plan.of(pooling, (problem.limit.filled(own[:0], own) for own in ranked)) for pooling in poolings
    ]
    plans = _fitted(seen, [*equal, *_search(seen, equal, problem, tilt)], tilt)
    held = [_held_out(unseen, plan.blends, problem.metrics) for plan in plans]
    best = _choose(
        held, len(equal), goal, unseen, guarded=problem.prior is not None or goal.name not in SMOOTH
    )
    scores = _score_table(unseen, held[best], ranked, problem.metrics).rename(
        columns={goal.name: problem.goal_name}
    )
    by_fold = [_as_fitted(plans[best], mask) for mask in range(1, len(masks))]
    recipe = _recipe(problem, plans[best], scores, is_equal=best < len(equal))
    return Selection(recipe, CrossFitted(split, by_fold, problem.fold_of))


def _tilt(problem: Problem) -> np.ndarray | None:
    """log(target / training), if there is any adjustment to fit."""
    if problem.prior is None:
        return None
    if problem.goal.mean_of is None:
        means = [name for name, each in METRICS.items() if each.mean_of is not None]
        raise ValueError(
            f"{option('target_prior')} reweights examples, and {problem.goal.name} is not a mean over them. "
            f"Use one of {listing(means)}, or {option('method', 'stack')}."
        )
    if problem.store.train_counts is None:
        warn(
            f"The store has no {option('train_counts')}, so the recipe has no logit adjustment towards the "
            f"target prior. {option('method', 'stack')} needs none."
        )
        return None
    tilt = np.log(problem.prior) - long_tail.log_train_prior(problem.store, "The logit adjustment")
    return tilt if np.ptp(tilt) > 1e-6 else None


def _ranked_models(seen: Evidence, goal: MetricSpec) -> np.ndarray:
    """(mask, rank): the models from the best down."""
    models = np.flatnonzero(seen.split.present)
    cost = as_cost(goal, masked_scores(seen, Predictors.alone(models), [goal])[goal.name])
    return models[np.argsort(cost.T, axis=1, kind="stable")]


def _search(seen: Evidence, equal: Sequence[_Plan], problem: Problem, tilt: np.ndarray | None) -> list[_Plan]:
    """A greedy plan for each pooling. On a long tail it runs with the equal blend's adjustment already in
    place, or it would only seek the least skewed model."""
    count, blends = len(seen.masks), _all_blends(equal)
    adjustment = None if tilt is None else _fit(seen, blends, tilt)
    paths = Paths(blends.poolings, np.tile(np.arange(count), len(equal)), adjustment)
    searched = greedy(seen, paths, problem.goal, problem.steps, problem.limit)
    found = [best_prefix(*path) for path in zip(*searched, strict=True)]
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


def _held_out(unseen: Evidence, blends: Predictors, metrics: Sequence[MetricSpec]) -> Arrays:
    """Each metric on each fold, of the blend that was made without it."""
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


def _score_table(
    unseen: Evidence, chosen: Arrays, ranked: np.ndarray, metrics: Sequence[MetricSpec]
) -> pd.DataFrame:
    """The recipe's held-out scores, beside those of two rivals that are not adjusted."""
    rows = {
        "recipe": chosen,
        "best single model": _held_out(unseen, Predictors.alone(ranked[:, 0]), metrics),
        "plain average": _held_out(unseen, _Plan.of(PROB, np.sort(ranked)).blends, metrics),
    }
    means = [{name: _mean(unseen, by_fold) for name, by_fold in row.items()} for row in rows.values()]
    return pd.DataFrame(means, list(rows))


def _as_fitted(plan: _Plan, mask: int) -> Fitted:
    blend = plan.blends.take(np.array([mask])).merged()
    assert blend.adjustment is not None
    temperature, offsets = (
        1 / blend.adjustment.betas.item(),
        blend.adjustment.taus.item() * blend.adjustment.tilt,
    )
    floors = np.full((len(blend.models), 1, 1), LOG_FLOOR)
    return Fitted(
        blend.models, Blend(plan.pooling, blend.shares[:, None, None], floors, temperature, offsets)
    )


def _recipe(problem: Problem, plan: _Plan, scores: pd.DataFrame, *, is_equal: bool) -> Recipe:
    (models, blend), adjustment = _as_fitted(plan, 0), plan.blends.adjustment
    assert adjustment is not None
    why = "The greedy blend that did best on held-out folds."
    if is_equal:
        why = "The equal blend, since no searched one beat it by two standard errors on held-out folds."
    if problem.goal.mean_of is None:
        why += f" Each {problem.goal_name} is the mean of the folds' own."
    return problem.recipe(
        models,
        weights=blend.shares.ravel().tolist(),
        pooling=plan.pooling.name if is_built_in(plan.pooling) else plan.pooling,
        temperature=blend.temperature,
        offsets=blend.offsets.tolist(),
        scores=scores,
        note=f"{why} {problem.scored_on}",
    )
