"""Greedy selection with replacement (Caruana et al. 2004), along several paths in the same sweeps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ensemble_diag._progress import Progress
from ensemble_diag.analysis.blending.limits import Limit
from ensemble_diag.analysis.core.context import examples_of
from ensemble_diag.analysis.core.fitting import Evidence
from ensemble_diag.analysis.core.metrics import MetricSpec, by_path, needs_of
from ensemble_diag.engine.jobs import Arrays, Score
from ensemble_diag.engine.outcomes import Outcomes
from ensemble_diag.engine.predictors import Adjustment, Predictors
from ensemble_diag.engine.running import sweep

_ROUNDING = 1e-6  # a longer blend must gain more than this


@dataclass(frozen=True)
class Paths:
    """Searches side by side. Each has a pooling, a mask of the evidence and perhaps an adjustment."""

    poolings: np.ndarray
    masks: np.ndarray
    adjustment: Adjustment | None = None


def masked_scores(
    evidence: Evidence, predictors: Predictors, metrics: Sequence[MetricSpec], own: np.ndarray | None = None
) -> Arrays:
    """Each metric by (predictor, mask), or with `own` by predictor, on that mask of each.

    One that is no mean over examples takes the examples that a mask does not zero, with the split's weights.
    """
    found: Arrays = {}
    for lot in by_path(metrics):
        finish, needs = partial(_on_masks, lot, evidence.masks, own), needs_of(lot, for_sums=True)
        job = Score(examples_of(evidence.split), needs, finish, masks=evidence.masks, copies=2)
        found |= sweep(evidence.split, predictors, job, evidence.resources)
    rows = np.arange(len(predictors))
    return {metric.name: found[metric.name][... if own is None else (rows, own)] for metric in metrics}


def _on_masks(
    metrics: Sequence[MetricSpec], masks: np.ndarray, own: np.ndarray | None, outcomes: Outcomes
) -> Arrays:
    found = {metric.name: np.full((len(outcomes), len(masks)), np.nan) for metric in metrics}
    for metric in metrics:
        if metric.mean_of is not None:
            found[metric.name] = outcomes.tallies.sums[:, metric.mean_of] / masks.sum(1)
            continue
        for place, mask in enumerate(masks):
            rows = np.arange(len(outcomes)) if own is None else np.flatnonzero(own[outcomes.rows] == place)
            if len(rows):
                part = outcomes.of_predictors(rows).of_examples(np.flatnonzero(mask))
                found[metric.name][rows, place] = metric.formula(part)[:, 0]
    return found


def as_cost(metric: MetricSpec, values: np.ndarray) -> np.ndarray:
    """Lower is better, and what is undefined is worst."""
    return np.nan_to_num(-values if metric.higher_is_better else values, nan=1e300)


def greedy(
    evidence: Evidence, paths: Paths, metric: MetricSpec, steps: int, limit: Limit
) -> tuple[np.ndarray, np.ndarray]:
    """The model that each path picks at each step, and the cost after it, both by (path, step)."""
    models = np.flatnonzero(evidence.split.present)
    picks, costs = np.zeros((len(paths.poolings), steps), np.int64), np.zeros((len(paths.poolings), steps))
    with Progress("selecting", steps) as progress:
        for step in range(steps):
            offers = [_candidates(so_far, models, limit) for so_far in picks[:, :step]]
            path_of = np.repeat(np.arange(len(offers)), [len(offer) for offer in offers])
            adjustment = paths.adjustment and paths.adjustment.take(path_of)
            candidates = replace(
                sum(offers[1:], offers[0]), poolings=paths.poolings[path_of], adjustment=adjustment
            )
            scores = masked_scores(evidence, candidates, [metric], paths.masks[path_of])
            cost = as_cost(metric, scores[metric.name])
            for path in range(len(offers)):
                own = np.flatnonzero(path_of == path)
                best = own[cost[own].argmin()]
                picks[path, step] = candidates.models[candidates.offsets[best + 1] - 1]  # the model it adds
                costs[path, step] = cost[best]
            progress.update()
    return picks, costs


def _candidates(picks: np.ndarray, models: np.ndarray, limit: Limit) -> Predictors:
    """The blend so far with each model added. It comes last, so the engine pools the others once."""
    members, counts = np.unique(picks, return_counts=True)
    models = models[limit.offers(members, models)]
    table = np.column_stack([np.tile(members, (len(models), 1)), models])
    weights = np.tile(np.append(counts, 1.0), len(models))
    return Predictors.of(np.arange(len(models) + 1) * table.shape[1], table.ravel(), weights)


def best_prefix(picks: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """The shortest run of first picks with the least cost."""
    return picks[: np.argmax(costs <= costs.min() + _ROUNDING) + 1]
