"""The one recommendation: a recipe, its scores on examples that it never saw, and its cost."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ensemble_diag._messages import warnings_to
from ensemble_diag.analysis.blending.held_out import Selection, with_only
from ensemble_diag.analysis.blending.problem import Problem
from ensemble_diag.analysis.blending.stack import fit_recipe
from ensemble_diag.analysis.confidence import curves
from ensemble_diag.analysis.core.metrics import METRICS
from ensemble_diag.analysis.core.sampling import Sampler
from ensemble_diag.analysis.findings.estimates import Change, Changes, Estimate
from ensemble_diag.analysis.findings.examples import mean_scores, pooled
from ensemble_diag.analysis.findings.scope import RESAMPLES, Lack, Scope
from ensemble_diag.analysis.frontiers import checked_budgets, compared
from ensemble_diag.engine.jobs import Arrays
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.recipes import Recipe
from ensemble_diag.recipes.labelled import BoundRecipe
from ensemble_diag.store import LogitStore, SplitData
from ensemble_diag.store.records import Logits

BEST, AVERAGE = "best single model", "plain average"
NEEDS = (Lack.LABELS, Lack.EXAMPLES, Lack.GROUPS)
_BUDGETS = 4  # on the frontier; each is a selection of its own


class Cheaper(NamedTuple):
    """The cheapest blend that the folds cannot tell from the recipe."""

    recipe: Recipe
    budget: float
    cost: float
    change: Change  # from the recipe, on the reference


@dataclass(frozen=True, eq=False)
class Blend:
    scope: Scope
    recipe: Recipe
    options: dict[str, Any]  # of `select`
    cost: float
    source: Logits  # what it gives on the reference: cross-fitted, if it was fitted there
    scores: dict[str, Estimate]  # by metric, the goal first
    over: dict[str, Changes]  # by rival and metric
    frontier: xr.Dataset | None
    cheaper: Cheaper | None

    def by_example(self, split: SplitData) -> Arrays | None:
        """None on a split that lacks a member."""
        source = self.source
        if split.name != self.scope.reference.name:
            source = bound = BoundRecipe.of(self.recipe, self.scope.store, split)
            if not bound.is_complete:
                return None
        return mean_scores(self.scope, Predictors.alone(np.array([0])), with_only(split, [source]))

    @cached_property
    def held_out(self) -> Arrays:
        return self.by_example(self.scope.reference) or {}

    @cached_property
    def logits(self) -> np.ndarray:
        split = self.scope.reference
        found = np.empty((split.n_examples, split.n_classes), np.float32)
        self.source.read_into(0, split.n_examples, found)
        return found

    @cached_property
    def curves(self) -> xr.Dataset:
        found = curves(self.as_store(test=slice(None)), poolings="logit", **self.scope.local)
        return found.assign_coords(split=[self.scope.reference.name], pooling=["recipe"])

    def as_store(self, **rows_by_split: np.ndarray | slice) -> LogitStore:
        """Its predictions on some of the reference as a store's one model, which any analysis can take."""
        split, store = self.scope.reference, LogitStore()
        assert split.labels is not None
        with warnings_to(lambda _: None):  # they would be of the members, and have been given
            for name, rows in rows_by_split.items():
                store.add(
                    "recipe",
                    self.logits[rows],
                    labels=split.labels[rows],
                    split=name,
                    kind="logits",
                    label_base=0,
                )
                if split.columns:
                    store.annotate(name, **{column: values[rows] for column, values in split.columns.items()})
        return store


def find(scope: Scope) -> Blend | Lack:
    if lack := scope.lack(*NEEDS):
        return lack
    options: dict[str, Any] = {
        "metric": scope.metric,
        "fit": scope.fit.name,
        "target_prior": scope.target_prior,
    }
    problem = Problem.checked(scope.store, scope.resources, cost=scope.cost, **options)
    *smaller, whole = checked_budgets(problem, None, _BUDGETS)
    made = {whole: fit_recipe(problem)}

    def cost_of(recipe: Recipe) -> float:
        return problem.cost_of(scope.store.models.index.get_indexer(recipe.members))

    recipe = made[whole].recipe
    for budget in (each for each in smaller if each < cost_of(recipe)):
        made[budget] = fit_recipe(replace(problem, limit=replace(problem.limit, budget=budget)))
    frontier = compared(problem, made).assign_attrs(cost=scope.cost_unit) if len(made) > 1 else None
    cheapest = whole if frontier is None else frontier.attrs["cheapest"]

    sources = [_on_reference(scope, made[budget]) for budget in dict.fromkeys([whole, cheapest])]
    scores, over = _scored(scope, sources)
    cheaper = None
    if cheapest != whole:
        change = over.pop("cheaper")[scope.goal.name].reversed()
        cheaper = Cheaper(made[cheapest].recipe, cheapest, cost_of(made[cheapest].recipe), change)
    defaults = {"metric": "nll", "target_prior": None}
    given = {name: value for name, value in options.items() if value != defaults.get(name)}
    return Blend(scope, recipe, given, cost_of(recipe), sources[0], scores, over, frontier, cheaper)


def _on_reference(scope: Scope, made: Selection) -> Logits:
    return BoundRecipe.of(made.recipe, scope.store, scope.reference) if scope.has_own_fit else made.held_out


def _scored(scope: Scope, sources: list[Logits]) -> tuple[dict[str, Estimate], dict[str, Changes]]:
    """The first source's scores, and its change from each rival and from the second source."""
    from scipy import sparse

    count, reference = scope.n_models, scope.reference
    split = with_only(reference, [*(each for each in reference.sources if each is not None), *sources])
    recipe, *others = (Predictors.alone(np.array([count + place])) for place in range(len(sources)))
    rivals = {
        BEST: Predictors.alone(np.array([scope.best_model])),
        AVERAGE: pooled([np.arange(count)], "prob"),
    }
    rivals |= dict(zip(["cheaper"], others, strict=False))
    metrics = [scope.goal, *(METRICS[name] for name in ("nll", "accuracy") if name != scope.goal.name)]
    sampler, predictors = Sampler(split, metrics, scope.resources, RESAMPLES), sum(rivals.values(), recipe)
    samples = sampler.samples(predictors, sparse.eye_array(len(predictors), format="csr"))
    scores = {each.name: Estimate.of_samples(each, samples[each.name][0], scope.design) for each in metrics}
    return scores, {
        rival: {
            each.name: Change.of_pair(each, samples[each.name][0], samples[each.name][row], reference)
            for each in metrics
        }
        for row, rival in enumerate(rivals, 1)
    }
