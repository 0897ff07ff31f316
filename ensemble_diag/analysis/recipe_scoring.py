"""Score recipes beside ordinary ensembles.

The engine knows only models and poolings. The output of each recipe is therefore appended to a split as one
more model, so that an analysis scores exactly what the recipe serves.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from ensemble_diag._messages import listing
from ensemble_diag.analysis.metrics import MetricSpec
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import Resources
from ensemble_diag.ensembles import resolved
from ensemble_diag.ensembles.collection import Ensembles, distinct, numbered
from ensemble_diag.poolings import LOGIT, Pooling
from ensemble_diag.recipes.labelled import BoundRecipe
from ensemble_diag.recipes.recipe import Recipe
from ensemble_diag.store import LogitStore, SplitData

EnsemblesLike: TypeAlias = (
    resolved.EnsemblesLike | Recipe | Iterable[Recipe | Iterable[Any]] | Mapping[str, Recipe | Iterable[Any]]
)
Members: TypeAlias = resolved.Members | Recipe

RECIPE = replace(LOGIT, name="recipe")  # The pooling label of a result that holds only recipes.
_SHARE_OF_MEMORY = 0.1  # This share of `memory=` holds the members' logits while they are blended.


def weights_of(recipe: Recipe) -> dict[str, float]:
    return dict(zip(recipe.members, recipe.weights, strict=True))


def without_recipes(given: Any) -> tuple[Any, dict[int, Recipe]]:
    """Replace each recipe by its members' weights. Return those ensembles, and the recipes by position."""
    given = [given] if isinstance(given, Recipe) else given
    if isinstance(given, Ensembles | np.ndarray | str | bytes) or not isinstance(given, Iterable):
        return given, {}
    entries = list(given.values() if isinstance(given, Mapping) else given)
    recipes = {row: entry for row, entry in enumerate(entries) if isinstance(entry, Recipe)}
    if not recipes:
        return given if isinstance(given, Mapping) else entries, {}
    unnamed = (RECIPE.name if row in recipes else name for row, name in enumerate(numbered(len(entries))))
    names = distinct(list(map(str, given) if isinstance(given, Mapping) else unnamed))
    for row, recipe in recipes.items():
        entries[row] = weights_of(recipe)
    return dict(zip(names, entries, strict=True)), recipes


@dataclass(frozen=True)
class Served:
    """The recipes among the ensembles of an analysis, and the extra models that hold their output."""

    store: LogitStore
    names: list[str]  # The names of all the ensembles.
    recipes: dict[int, Recipe] = field(default_factory=dict)  # By position in `names`.
    first_model: int = 0  # The position of the first appended model.

    def __bool__(self) -> bool:
        return bool(self.recipes)

    @property
    def is_all(self) -> bool:
        """Whether every ensemble is a recipe."""
        return len(self.recipes) == len(self.names)

    @property
    def flags(self) -> np.ndarray:
        """For each ensemble, whether it is a recipe."""
        return np.isin(np.arange(len(self.names)), list(self.recipes))

    @property
    def listed(self) -> str:
        """The recipes' names, for a message."""
        return listing(self.names[row] for row in self.recipes)

    def added_to(self, split: SplitData, resources: Resources) -> SplitData:
        """Append a model for each recipe. It is absent if the split lacks one of the recipe's members."""
        if not self:
            return split
        # A thread blends one block while the next is read ahead.
        memory = int(_SHARE_OF_MEMORY * resources.memory) // (2 * resources.threads)
        bound = [BoundRecipe.of(recipe, self.store, split, memory) for recipe in self.recipes.values()]
        present = np.append(split.present, [each.is_complete for each in bound])
        sources = [*split.sources, *(each if each.is_complete else None for each in bound)]
        return replace(split, present=present, sources=sources)

    def pooled(
        self, ensembles: Predictors, poolings: Sequence[Pooling], *, of_members: int = 0
    ) -> Predictors:
        """Return `ensembles.under(poolings)`, with each recipe's own output in its place under every pooling.

        Under the last `of_members` poolings, a recipe's members are pooled like those of any other ensemble.
        """
        pooled = ensembles.under(poolings)
        if not self:
            return pooled
        rows = np.arange(len(pooled)).reshape(len(ensembles), len(poolings))
        own = np.arange(len(self.recipes))
        rows[list(self.recipes), : len(poolings) - of_members] = len(pooled) + own[:, None]
        return (pooled + Predictors.alone(self.first_model + own)).take(rows.ravel())

    def was_fitted_on(self, split: SplitData) -> bool:
        return split.labels is not None and any(recipe.fit == split.name for recipe in self.recipes.values())

    def described(self, splits: Iterable[SplitData], *others: "Served") -> dict[str, str]:
        """Return the result's attributes that name the recipes, and the splits that these or `others` saw."""
        everyone = (self, *others)
        seen = {split.name: None for split in splits if any(each.was_fitted_on(split) for each in everyone)}
        attrs = {"in_sample": ", ".join(seen)} if seen else {}
        return attrs | ({"recipes": self.listed} if self and not self.is_all else {})


def as_decided(split: SplitData) -> SplitData:
    """Return the split in which each recipe with a decision rule is certain of the class that it predicts.

    The engine predicts the most probable class, so on this split it follows the rule. A split without such a
    recipe is returned unchanged.
    """
    deciding = {
        model: replace(source, decides=True)
        for model, source in enumerate(split.sources)
        if isinstance(source, BoundRecipe) and source.recipe._has_rule
    }
    if not deciding:
        return split
    return replace(split, sources=[deciding.get(model, source) for model, source in enumerate(split.sources)])


def by_rule(
    split: SplitData, batches: Iterable[list[MetricSpec]]
) -> Iterator[tuple[SplitData, list[MetricSpec]]]:
    """Pair batches of metrics with the split to sweep, so that the confusion matrix follows any rule."""
    decided = as_decided(split)
    for batch in batches:
        counted = [metric for metric in batch if metric.defined_for_votes and decided is not split]
        others = [metric for metric in batch if metric not in counted]
        yield from ((source, metrics) for source, metrics in ((decided, counted), (split, others)) if metrics)
