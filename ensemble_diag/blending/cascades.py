"""The cascades of a frontier: what one blend would cost and score at several values of `max_change`.

Each fold is served by a cascade of the blend that was selected without it, whose stages are also chosen
without it. One level for all folds is then set on those held-out predictions, by the test that
`Recipe.with_cascade` applies. That test uses no labels.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ensemble_diag._messages import counted, option
from ensemble_diag._progress import Progress
from ensemble_diag.blending.held_out import CrossFitted, Selection, score_held_out
from ensemble_diag.blending.problem import Problem
from ensemble_diag.recipes.cascade import Cascade
from ensemble_diag.recipes.cascade_search import LEVELS, CascadePlan, Trace, is_safe, sample_for_search
from ensemble_diag.recipes.labelled import BoundRecipe
from ensemble_diag.recipes.thresholds import checked_share, examples_for_rate
from ensemble_diag.scores.conversion import finite_logits

_DEFAULT_MAX_CHANGES = (0.001, 0.003, 0.01, 0.03)
_PLANNED_CHANGE = 0.01  # All the values of max_change share the order of members that suits this one.


def checked_max_changes(problem: Problem, given: Any) -> list[float]:
    """Return the `given` values in order, or else those defaults that the split is large enough to test."""
    weights = problem.weights
    size = round(weights.sum() ** 2 / (weights @ weights))
    if given is None:
        return [share for share in _DEFAULT_MAX_CHANGES if examples_for_rate(share) <= size]
    shares = sorted({checked_share("max_changes", share) for share in np.ravel(given).tolist()})
    if shares and size < (needed := examples_for_rate(shares[0])):
        raise ValueError(
            f"To test {option('max_changes', shares[0])} takes at least {counted(needed, 'example')}, and "
            f"split {problem.split.name!r} gives {size:,}. Allow more predictions to change."
        )
    return shares


def cross_fitted_cascades(
    problem: Problem, selection: Selection, max_changes: list[float], progress: Progress
) -> Iterator[tuple[float, np.ndarray]]:
    """Yield the mean cost of the selection's cascade, and the samples of its goal, for each `max_change`."""
    folds = []
    for fold in range(len(selection.held_out.by_fold)):
        folds.append(_Fold.fit(problem, selection, fold))
        progress.update()
    weights = np.concatenate([problem.weights[fold.rows] for fold in folds])
    whole = np.concatenate([fold.whole for fold in folds])

    def changed(level: float) -> np.ndarray:
        return np.concatenate([fold.plan.changed(fold.trace, fold.whole, level) for fold in folds])

    passed = 0
    for max_change in max_changes:  # They ascend, so a level that has passed once need not be tested again.
        while passed < len(LEVELS) and is_safe(changed(LEVELS[passed]), whole, max_change, weights):
            passed += 1
        level = LEVELS[passed - 1] if passed else -np.inf
        costs = np.concatenate([fold.plan.stage_costs[fold.plan.exits(fold.trace, level)] for fold in folds])
        served = _CrossFittedCascade(
            problem.split,
            selection.held_out.by_fold,
            problem.fold_of,
            [(fold.bound, fold.plan.cascade(level)) for fold in folds],
        )
        progress.update()
        yield float(np.average(costs, weights=weights)), score_held_out(problem, served).samples


@dataclass(frozen=True, eq=False)
class _Fold:
    """The stages that were chosen without a fold, and what they and the whole blend predict on it."""

    bound: BoundRecipe
    plan: CascadePlan
    rows: np.ndarray
    trace: Trace
    whole: np.ndarray

    @classmethod
    def fit(cls, problem: Problem, selection: Selection, fold: int) -> "_Fold":
        models, blend = selection.held_out.by_fold[fold]
        recipe = problem.recipe(models, blend, selection.recipe.scores, "")
        bound = BoundRecipe.of(recipe, problem.store, problem.split)
        others = np.flatnonzero((problem.fold_of != fold) & (problem.weights > 0))
        sample = sample_for_search(recipe, others, problem.seed, len(selection.held_out.by_fold))
        logits = np.concatenate([*bound.member_blocks(sample)], axis=1)
        costs = problem.limit.costs[np.searchsorted(problem.models, models)]
        plan = CascadePlan.fit(recipe, logits, costs, _PLANNED_CHANGE)
        rows = np.flatnonzero(problem.fold_of == fold)
        whole = recipe._predicted(bound.probabilities(rows))
        return cls(bound, plan, rows, plan.trace(bound.member_blocks(rows)), whole)


@dataclass(frozen=True, eq=False)
class _CrossFittedCascade(CrossFitted):
    """A source of logits that gives each example the prediction of its fold's cascade."""

    cascades: list[tuple[BoundRecipe, Cascade]]

    def log_probs(self, rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), self.split.n_classes), np.float32)
        for fold, (bound, cascade) in enumerate(self.cascades):
            if (own := self.fold_of[rows] == fold).any():
                blocks = map(cascade.log_probabilities, bound.member_blocks(rows[own]))
                found[own] = finite_logits(np.concatenate([*blocks]))
        return found
