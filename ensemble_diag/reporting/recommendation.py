"""Choose the one recipe that the report recommends, and score it against its rivals.

The other questions take the recipe and its held-out predictions from `Recommendation`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ensemble_diag._messages import warnings_to
from ensemble_diag.analysis.calibration import curves
from ensemble_diag.analysis.context import AnalysisContext, with_weights
from ensemble_diag.analysis.long_tail import example_weights
from ensemble_diag.analysis.metrics import METRICS
from ensemble_diag.analysis.rivals import RIVALS, Rivals, rivals_of
from ensemble_diag.analysis.sampling import Sampler
from ensemble_diag.blending.held_out import InMemory, Selection, with_only
from ensemble_diag.blending.problem import Problem
from ensemble_diag.blending.selection import RecipeAndFrontier, recipe_and_frontier
from ensemble_diag.engine.jobs import Arrays
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.recipes import Recipe
from ensemble_diag.recipes.labelled import BoundRecipe
from ensemble_diag.records import GROUPS, OWN_FOLDS, SAMPLE_WEIGHT, Logits
from ensemble_diag.reporting.estimates import Change, Changes, ReportedValue, Verdict
from ensemble_diag.reporting.scope import MEASURES, RESAMPLES, MissingInput, Scope, mean_scores
from ensemble_diag.store import LogitStore, SplitData, split_data

BEST, AVERAGE = RIVALS
NEEDS = (MissingInput.LABELS, MissingInput.EXAMPLES, MissingInput.GROUPS)
_BUDGETS = 4  # The number of budgets at which a cheaper blend is sought.
_MANY_EXAMPLES = 10_000  # A larger split gets one budget fewer, and its cascade is tried on this many.


class Cheaper(NamedTuple):
    """The cheapest blend that is not significantly worse than the best in cross-validation."""

    recipe: Recipe
    change: Change  # It is compared with the recipe, on the reference split.


class CascadeTrial(NamedTuple):
    """What `Recipe.with_cascade` achieves on the reference split."""

    mean_cost: float
    changed: float  # The share of predictions that differ from the whole recipe's.
    difference: float  # The cascade's score on the goal metric, minus that of the full recipe.
    n_examples: int


class Standing(NamedTuple):
    """The recipe's scores on one split, and its differences from each rival, by metric."""

    scores: dict[str, ReportedValue]
    over: dict[str, Changes]

    @property
    def defeats(self) -> dict[str, list[Change]]:
        """The differences in which the recipe is clearly worse, for each rival that has any."""
        # A recipe that was chosen for a metric such as recall gives up accuracy on purpose.
        goal = next(iter(self.scores))
        judged = list(self.scores) if goal in MEASURES else [goal]
        lost = {
            rival: [changes[name] for name in judged if changes[name].verdict == Verdict.WORSE]
            for rival, changes in self.over.items()
        }
        return {rival: changes for rival, changes in lost.items() if changes}


def recommend(scope: Scope) -> "Recommendation | MissingInput":
    """Select the recipe on the fit split, together with blends for a few smaller budgets."""
    if lack := scope.lack(*NEEDS):
        return lack
    options: dict[str, Any] = {
        "metric": scope.metric,
        "fit": scope.fit.name,
        "target_prior": scope.target_prior,
    }
    problem = Problem.checked(scope.store, scope.resources, cost=scope.cost, **options)
    n_budgets = _BUDGETS - 1 if scope.fit.n_examples > _MANY_EXAMPLES else _BUDGETS
    return Recommendation(scope, recipe_and_frontier(problem, n_budgets))


@dataclass(frozen=True, eq=False)
class Recommendation:
    """The recipe and the results about it. Each result is computed when a question first needs it."""

    scope: Scope
    selected: RecipeAndFrontier

    @property
    def recipe(self) -> Recipe:
        return self.selected.whole.recipe

    @property
    def frontier(self) -> xr.Dataset | None:
        points = self.selected.frontier
        return None if points is None else points.assign_attrs(cost=self.scope.cost_unit)

    @cached_property
    def cheaper(self) -> Cheaper | None:
        scope, cheapest = self.scope, self.selected.cheapest
        if cheapest.cost >= self.selected.whole.cost:
            return None
        standing = self._standing(scope.reference, self._on_reference(cheapest), {"": InMemory(self.logits)})
        return Cheaper(cheapest.recipe, standing.over[""][scope.goal.name])

    @cached_property
    def cascade(self) -> CascadeTrial | None:
        """The recipe's cascade, or None if it saves nothing or the examples are too few to fit one."""
        scope, split = self.scope, self.scope.reference
        if len(self.recipe.members) == 1:
            return None
        store = scope.store
        if split.n_examples > _MANY_EXAMPLES:
            is_drawn = np.random.default_rng(0).permutation(split.n_examples) < _MANY_EXAMPLES
            store = store.sel(split=split.name, example=is_drawn)
            split = split_data(store, split.name)
        with warnings_to(lambda _: None):  # The page offers it as a measurement, without a guarantee.
            try:
                fitted = self.recipe.with_cascade(store, cost=scope.cost, fit=split.name)
            except ValueError:
                return None
            assert fitted.cascade is not None
            if fitted.cascade["stages"][-1]["share"] == 1:
                return None
            own, whole = (BoundRecipe.of(each, store, split) for each in (fitted, self.recipe))
            change = self._standing(split, own, {"": whole}).over[""][scope.goal.name]
        return CascadeTrial(
            fitted.cascade["mean_cost"], fitted.cascade["changed"], change.value, split.n_examples
        )

    @property
    def rivals(self) -> dict[str, Recipe]:
        """The best single model and the plain average, as `select` recorded them and `compare` uses them."""
        return dict(zip(RIVALS, self._rivals.recipes, strict=True))

    @property
    def is_reweighted(self) -> bool:
        """Whether the recipe has a target prior, to which its comparisons are weighted."""
        return self._rivals.prior is not None

    def is_same_as(self, rival: str) -> bool:
        """Check whether the recipe has the same members, weights and pooling as this rival."""
        recipe, other = self.recipe, self.rivals.get(rival)
        if other is None or recipe.parts or recipe.members != other.members:
            return False
        return len(recipe.members) == 1 or (recipe.pooling == other.pooling and len(set(recipe.weights)) == 1)

    @property
    def best_model(self) -> str:
        return self.rivals[BEST].members[0]

    @cached_property
    def cross_validated(self) -> Changes:
        """The recipe's difference from each rival on the goal metric, as recorded in `recipe.scores`."""
        goal, rows = self.scope.goal, self.recipe.scores.drop(index="recipe")
        return {
            str(name): Change(
                row.gap, row.ci_low, row.ci_high, goal.name, row[goal.name], goal.higher_is_better
            )
            for name, row in rows.iterrows()
        }

    @cached_property
    def standings(self) -> dict[str, Standing]:
        """The comparisons with the rivals on each labelled split that has all models, except `fit`."""
        scope, found = self.scope, {}
        for split in (split_data(scope.store, name) for name in scope.store.splits):
            if split.name != scope.fit.name and split.labels is not None and split.present.all():
                own, *rivals = (
                    BoundRecipe.of(each, scope.store, split) for each in (self.recipe, *self.rivals.values())
                )
                source = InMemory(self.logits) if split.name == scope.reference.name else own
                found[split.name] = self._standing(split, source, dict(zip(RIVALS, rivals, strict=True)))
        return found

    @cached_property
    def logits(self) -> np.ndarray:
        """The recipe's logits on the reference split. They are cross-fitted if it was fitted there."""
        split = self.scope.reference
        found = np.empty((split.n_examples, split.n_classes), np.float32)
        self._on_reference(self.selected.whole).read_into(0, split.n_examples, found)
        return found

    @cached_property
    def held_out(self) -> Arrays:
        """The scores of `logits` on each example."""
        split = with_only(self.scope.reference, [InMemory(self.logits)])
        return mean_scores(self.scope, Predictors.alone(np.array([0])), split)

    def scores_on(self, split: SplitData) -> Arrays:
        """Score the recipe on each example of another split."""
        bound = BoundRecipe.of(self.recipe, self.scope.store, split)
        return mean_scores(self.scope, Predictors.alone(np.array([0])), with_only(split, [bound]))

    @cached_property
    def store(self) -> LogitStore:
        """A store whose one model, "recipe", gives `logits`, so that any analysis can take them."""
        return self._as_store({"test": slice(None)}, {})

    @cached_property
    def halves(self) -> LogitStore:
        """The data of `store` in two halves. Thresholds are fitted on ``val``, and measured on ``test``.

        They are fitted as if the examples were independent. The page says where that voids a guarantee.
        """
        first = self.scope.first_half
        ignored = {"val": (GROUPS, OWN_FOLDS, SAMPLE_WEIGHT), "test": (GROUPS, OWN_FOLDS)}
        return self._as_store({"val": first, "test": ~first}, ignored)

    @cached_property
    def curves(self) -> xr.Dataset:
        found = curves(self.store, poolings="logit", **self.scope.local)
        return found.assign_coords(split=[self.scope.reference.name], pooling=["recipe"])

    @cached_property
    def _rivals(self) -> Rivals:
        scope = self.scope
        both = scope.store.sel(split=list(dict.fromkeys([scope.fit.name, scope.reference.name])))
        return rivals_of(AnalysisContext(both, self.recipe, scope.fit.name, scope.resources), self.recipe)

    def _as_store(self, rows_by_split: dict[str, Any], ignored: dict[str, tuple[str, ...]]) -> LogitStore:
        split, store = self.scope.reference, LogitStore()
        assert split.labels is not None
        with warnings_to(lambda _: None):  # Any warnings have already been given for the members.
            for name, rows in rows_by_split.items():
                labels = split.labels[rows]
                store.add("recipe", self.logits[rows], labels=labels, split=name, kind="logits", label_base=0)
                if kept := [column for column in split.columns if column not in ignored.get(name, ())]:
                    store.annotate(name, **{column: split.columns[column][rows] for column in kept})
        return store

    def _on_reference(self, made: Selection) -> Logits:
        scope = self.scope
        return (
            BoundRecipe.of(made.recipe, scope.store, scope.reference) if scope.has_own_fit else made.held_out
        )

    def _standing(self, split: SplitData, own: Logits, rivals: dict[str, Logits]) -> Standing:
        """Compare as `compare` does, which weights the examples to the recipe's target prior."""
        from scipy import sparse

        if self.is_reweighted:
            split = with_weights(split, example_weights(split, self._rivals.prior, self.scope.store.classes))
        goal, count = self.scope.goal, 1 + len(rivals)
        metrics = [goal, *(METRICS[name] for name in ("nll", "accuracy") if name != goal.name)]
        sampler = Sampler(with_only(split, [own, *rivals.values()]), metrics, self.scope.resources, RESAMPLES)
        samples = sampler.samples(Predictors.alone(np.arange(count)), sparse.eye_array(count, format="csr"))
        scores = {
            each.name: ReportedValue.of_samples(each, samples[each.name][0], sampler.design)
            for each in metrics
        }
        over = {
            rival: {
                each.name: Change.of_pair(each, samples[each.name][0], samples[each.name][row], split)
                for each in metrics
            }
            for row, rival in enumerate(rivals, 1)
        }
        return Standing(scores, over)
