"""Which models a stack's parts pool: the best one, a greedy blend, and all that the limit allows."""

from typing import NamedTuple

import numpy as np

from ensemble_diag.analysis.blending.features import Features
from ensemble_diag.analysis.blending.greedy import as_cost, best_prefix, masked_scores
from ensemble_diag.analysis.blending.problem import SMOOTH, Problem
from ensemble_diag.analysis.core.fitting import Evidence
from ensemble_diag.engine.predictors import Predictors

_POWERS = 2 ** np.arange(-4, 3.1, 0.75)  # inverse temperatures


class Pools(NamedTuple):
    """Weights for each of the problem's models."""

    single: np.ndarray
    equal: np.ndarray
    greedy: np.ndarray


def pools_of(problem: Problem, features: Features, masks: np.ndarray) -> list[Pools]:
    """For each of `masks`, which are over all the split's examples."""
    weights, limit = (masks[:, features.rows] * features.weights).astype(np.float32), problem.limit
    models, found = problem.models, []
    losses = _calibrated_losses(features, weights)
    for own, loss, cost in zip(weights, losses, _costs(problem, masks, losses), strict=True):
        picks = _greedy(problem, features.true_probs[:, own > 0], own[own > 0])
        members = limit.filled(np.unique(models[picks]), models[np.argsort(loss, kind="stable")])
        chosen = (
            [np.where(np.isin(models, members), cost, np.inf).argmin()],
            np.searchsorted(models, members),
            picks,
        )
        found.append(Pools(*(np.bincount(some, minlength=len(models)) / len(some) for some in chosen)))
    return found


def _costs(problem: Problem, masks: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """(mask, model), by which the best single model is known. Lower is better."""
    if problem.goal.name in SMOOTH and problem.prior is None:
        return losses
    evidence = Evidence(problem.aimed, problem.labels, masks * problem.weights, problem.resources)
    return as_cost(
        problem.goal,
        masked_scores(evidence, Predictors.alone(problem.models), [problem.goal])[problem.goal.name].T,
    )


def _calibrated_losses(features: Features, weights: np.ndarray) -> np.ndarray:
    """(mask, model): the NLL at the best temperature, from a parabola through the least on a grid."""
    losses = np.zeros((len(_POWERS), len(weights), features.n_models))
    for block in features:
        logs = 2 * np.log(block.roots)
        logs -= logs.max(1, keepdims=True)
        for into, power in zip(losses, _POWERS.tolist(), strict=True):
            mass = np.exp(np.maximum(power * logs, -30) + block.log_counts).sum(1)
            into += weights[:, block.rows] @ (np.log(mass) - power * block.at_true(logs)).T
    least = losses.argmin(0)
    low, middle, high = (
        np.take_along_axis(losses, least.clip(1, len(_POWERS) - 2)[None] + side, 0)[0] for side in (-1, 0, 1)
    )
    is_inside = (least > 0) & (least < len(_POWERS) - 1)
    return losses.min(0) - is_inside * (high - low) ** 2 / (8 * np.maximum(low + high - 2 * middle, 1e-12))


def _greedy(problem: Problem, true_probs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The picks for NLL. The best model may eat a whole budget, so the cheaper ones get a search too."""
    limit, costs = problem.limit, problem.limit.costs[problem.models]
    caps = [np.inf] if limit.allows(problem.models) else limit.budget / np.array([1, 2, 4])
    starts = np.unique([costs <= cap for cap in caps], axis=0)
    paths = [_path(problem, true_probs, weights, start) for start in starts if start.any()]
    return best_prefix(*min(paths, key=lambda path: path[1].min()))


def _path(
    problem: Problem, true_probs: np.ndarray, weights: np.ndarray, tried: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    models, picks, losses = problem.models, np.zeros(problem.steps, int), np.zeros(problem.steps)
    total, weights = np.full(true_probs.shape[1], 1e-12, np.float32), weights / weights.sum()
    is_free = problem.limit.allows(models)
    for step in range(problem.steps):
        loss = np.log(step + 1) - np.log(total + true_probs) @ weights
        if not is_free:
            loss[~(tried & problem.limit.offers(np.unique(models[picks[:step]]), models))] = np.inf
        picks[step], losses[step] = loss.argmin(), loss.min()
        total += true_probs[picks[step]]
    return picks, losses
