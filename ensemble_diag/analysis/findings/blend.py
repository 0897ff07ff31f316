"""The recipe, and how it scores on examples that took no part in making it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ensemble_diag._messages import warnings_to
from ensemble_diag.analysis.core.folds import cut
from ensemble_diag.analysis.findings.estimates import Changes
from ensemble_diag.analysis.findings.examples import changes, ensemble_scores, mean_scores
from ensemble_diag.analysis.findings.scope import Lack, Scope
from ensemble_diag.analysis.selection import select
from ensemble_diag.engine.jobs import Arrays
from ensemble_diag.engine.predictors import Adjustment, Predictors
from ensemble_diag.poolings import checked_pooling
from ensemble_diag.recipes import Recipe
from ensemble_diag.store.access import split_rows

_LONG_SEARCH = 10**8  # logits in the fit split, above which the search takes fewer steps
_FEWER_STEPS = 8


@dataclass(frozen=True)
class Blend:
    recipe: Recipe
    options: dict[str, Any]  # of `select`
    held_out: Arrays  # by example of the reference
    over_average: Changes  # the plain average of all the models' probabilities


def find(scope: Scope) -> Blend | Lack:
    if lack := scope.lack(Lack.LABELS, Lack.EXAMPLES, Lack.GROUPS):
        return lack
    options: dict[str, Any] = {"fit": scope.fit.name}
    if scope.target_prior:
        options["target_prior"] = scope.target_prior
    if scope.n_models * scope.fit.n_examples * scope.fit.n_classes > _LONG_SEARCH:
        options["steps"] = _FEWER_STEPS
    recipe = select(scope.store, **options, **scope.machine)
    held_out = _scores(scope, recipe) if scope.has_own_fit else _cross_fitted(scope, options)
    return Blend(recipe, options, held_out, changes(scope, held_out, ensemble_scores(scope, "prob")))


def _scores(scope: Scope, recipe: Recipe) -> Arrays:
    models = scope.store.models.index.get_indexer(recipe.members)
    blend = Predictors.of(np.array([0, len(models)]), models, np.array(recipe.weights))
    beta, tau = np.array([[1 / recipe.temperature]]), np.array([[recipe.tau]])
    adjustment = Adjustment(beta, tau, -np.array(recipe.log_prior_ratio))
    return mean_scores(scope, blend.under([checked_pooling(recipe.pooling)]).adjusted(adjustment))


def _cross_fitted(scope: Scope, options: dict[str, Any]) -> Arrays:
    """Each half of the examples under a recipe made on the other. `select` keeps no score by example."""
    half_of = cut(scope.reference, 2, np.random.default_rng(0))
    halves = (
        split_rows(scope.store, scope.reference.name, np.flatnonzero(half_of == half)) for half in (0, 1)
    )
    with warnings_to(lambda _: None):  # the whole split has given them
        first, second = (_scores(scope, select(half, **options, **scope.machine)) for half in halves)
    return {name: np.where(half_of == 0, second[name], first[name]) for name in first}
