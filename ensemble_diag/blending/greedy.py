"""Greedy ensemble selection with replacement (Caruana et al., 2004), for the NLL.

Each step adds the model that most lowers the NLL of the equally weighted picks, and the best prefix of the
picks is kept. One search serves every pooling; only the way in which it scores its candidates differs.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ensemble_diag.analysis.context import examples_of
from ensemble_diag.analysis.metrics import METRICS, MetricSpec, needs_of
from ensemble_diag.analysis.temperatures import FitData
from ensemble_diag.blending.problem import Limit
from ensemble_diag.engine.jobs import Arrays, Score
from ensemble_diag.engine.outcomes import Outcomes
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.running import log_mixture_summer, sweep
from ensemble_diag.engine.tallies import padded
from ensemble_diag.poolings import Pooling

_ROUNDING = 1e-6  # A longer blend must gain more than this.
_MIN_PROBABILITY = 1e-12  # This keeps the NLL finite where every pick gives the true class a zero.
_BUDGET_SHARES = np.array([1, 0.5, 0.25])  # Each search allows one model at most this share of the budget.
_WORST = 1e30  # An undefined loss counts as this, which still beats a model that is not allowed.

# Takes the (search, step) picks so far, and gives the (search, model) NLL with each model added to them.
StepLosses = Callable[[np.ndarray], np.ndarray]


def select_probabilities(true_probs: np.ndarray, weights: np.ndarray, limit: Limit, steps: int) -> np.ndarray:
    """Return the picks under prob pooling, from the (model, example) probabilities of the true class.

    The NLL of a prob pool depends on nothing else, so a step costs one logarithm for each model and example.
    """
    kept, eligible = np.flatnonzero(weights > 0), _eligible_models(limit)
    # Examples of no weight pad the others to whole vectors.
    shares = np.pad(weights[kept] / weights.sum(), (0, padded(len(kept)) - len(kept))).astype(np.float32)
    true_probs = true_probs.take(np.resize(kept, len(shares)), axis=1).astype(np.float32, copy=False)
    sum_logs = log_mixture_summer(true_probs.size * len(eligible) * steps)
    pools = np.full((len(eligible), len(shares)), _MIN_PROBABILITY, np.float32)

    def losses(picks: np.ndarray) -> np.ndarray:
        if picks.size:  # Each call has one pick more than the last.
            pools[:] += true_probs[picks[:, -1]]
        sums = np.zeros(eligible.shape)
        for pool, out, own, so_far in zip(pools, sums, eligible, picks, strict=True):
            allowed = own & limit.can_add(so_far)  # Once a budget is spent, only the members are scored.
            found = np.empty(np.count_nonzero(allowed))
            sum_logs(true_probs if allowed.all() else true_probs[allowed], pool, shares, found)
            out[allowed] = found
        return math.log(picks.shape[1] + 1) - sums

    return _best_prefix(*search(losses, eligible, limit, steps))


def select_logits(gaps: np.ndarray, weights: np.ndarray, steps: int) -> np.ndarray:
    """Return the picks under logit pooling.

    `gaps` holds each wrong class's logit minus the true class's, by (model, wrong class, example).
    """
    gaps = gaps.compress(weights > 0, axis=2)
    shares = (weights[weights > 0] / weights.sum()).astype(np.float32)
    total, scratch = np.zeros_like(gaps[0]), np.empty_like(gaps)

    def losses(picks: np.ndarray) -> np.ndarray:
        if picks.size:  # Each call has one pick more than the last.
            total[:] += gaps[picks[0, -1]]
        np.multiply(np.add(gaps, total, out=scratch), 1 / (picks.size + 1), out=scratch)
        return np.log(1 + np.exp(scratch, out=scratch).sum(1))[None] @ shares

    return _best_prefix(*search(losses, np.ones((1, len(gaps)), bool), Limit(np.zeros(len(gaps))), steps))


def select_pooled(data: FitData, pooling: Pooling, limit: Limit, steps: int) -> list[np.ndarray]:
    """Return the picks on each of the masks under any pooling. Each step is one sweep for all masks."""
    eligible, n_masks = _eligible_models(limit), len(data.masks)
    losses = partial(pooled_losses, data, pooling, np.repeat(np.arange(n_masks), len(eligible)))
    picks, path_losses = search(losses, np.tile(eligible, (n_masks, 1)), limit, steps)
    return list(map(_best_prefix, np.split(picks, n_masks), np.split(path_losses, n_masks)))


def search(
    losses: StepLosses, eligible: np.ndarray, limit: Limit, steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Run one search for each row of `eligible`, and return the (search, step) picks and losses."""
    picks, found = np.zeros((len(eligible), steps), np.int64), np.zeros((len(eligible), steps))
    for step in range(steps):
        allowed = eligible & np.array([limit.can_add(so_far) for so_far in picks[:, :step]])
        offers = np.where(allowed, np.fmin(losses(picks[:, :step]), _WORST), np.inf)
        picks[:, step], found[:, step] = offers.argmin(1), offers.min(1)
    return picks, found


def pooled_losses(data: FitData, pooling: Pooling, mask_of: np.ndarray, picks: np.ndarray) -> np.ndarray:
    """Score each search's picks with each model added, on that search's mask."""
    models, offers = np.flatnonzero(data.split.present), []
    for own in picks:
        # The added model comes last, so the engine pools the others once.
        members, counts = np.unique(models[own], return_counts=True)
        table = np.column_stack([np.tile(members, (len(models), 1)), models])
        weights = np.tile(np.append(counts, 1.0), len(models))
        offers.append(Predictors.of(np.arange(len(models) + 1) * table.shape[1], table.ravel(), weights))
    found = masked_scores(data, sum(offers[1:], offers[0]).under([pooling]), METRICS["nll"])
    return found.reshape(len(picks), len(models), -1)[np.arange(len(picks)), :, mask_of]


def masked_scores(data: FitData, predictors: Predictors, metric: MetricSpec) -> np.ndarray:
    """Return the metric by (predictor, mask).

    A metric that is not a mean over examples is computed on the examples that the mask keeps, with the
    split's own weights.
    """
    finish, needs = partial(_score_on_masks, metric, data.masks), needs_of([metric], for_sums=True)
    job = Score(examples_of(data.split), needs, finish, masks=data.masks, copies=2)
    return sweep(data.split, predictors, job, data.resources)[metric.name]


def as_cost(metric: MetricSpec, values: np.ndarray) -> np.ndarray:
    """Turn scores into costs, so that lower is better and an undefined score is the worst."""
    return np.nan_to_num(-values if metric.higher_is_better else values, nan=_WORST)


def _score_on_masks(metric: MetricSpec, masks: np.ndarray, outcomes: Outcomes) -> Arrays:
    if metric.mean_of is not None:
        return {metric.name: outcomes.tallies.sums[:, metric.mean_of] / np.sum(masks, 1)}
    by_mask = [metric.formula(outcomes.of_examples(np.flatnonzero(mask)))[:, 0] for mask in masks]
    return {metric.name: np.stack(by_mask, 1)}


def _eligible_models(limit: Limit) -> np.ndarray:
    """List the sets of models to search. The best model may use up a budget, so try cheaper sets too."""
    caps = [np.inf] if limit.is_open else limit.budget * _BUDGET_SHARES
    sets = np.unique([limit.affordable(cap) for cap in caps], axis=0)
    return sets[sets.any(1)]


def _best_prefix(picks: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Return the shortest run of first picks with the lowest loss, from the best of several searches."""
    best = losses.min(1).argmin()
    return picks[best, : np.argmax(losses[best] <= losses[best].min() + _ROUNDING) + 1]
