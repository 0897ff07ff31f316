"""Fitting a recipe's thresholds on a store. Each function gives one field of its file."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ensemble_diag._messages import warn
from ensemble_diag.recipes import thresholds
from ensemble_diag.recipes.guarantees import FitExamples
from ensemble_diag.recipes.inputs import check_members
from ensemble_diag.recipes.labelled import BoundRecipe
from ensemble_diag.store import StoreLike, as_store

if TYPE_CHECKING:
    from ensemble_diag.recipes.recipe import Recipe


def fitted_sets(
    recipe: "Recipe", store: StoreLike, alpha: float, by_class: bool, **chosen: Any
) -> dict[str, Any]:
    alpha = thresholds.checked_share("alpha", alpha)
    examples = FitExamples.of(as_store(store), recipes=[recipe], **chosen).for_sets(recipe, by_class)
    probabilities, labels, columns = _predicted(recipe, examples)
    with np.errstate(divide="ignore"):
        losses = -np.log(probabilities[np.arange(len(labels)), labels])[None]
    found = thresholds.thresholds_for_sets(
        losses, examples.labels, len(columns), alpha, by_class, examples.prior
    )[0]
    found = found[columns] if by_class else found.repeat(len(recipe.classes))
    if shortage := examples.shortage_for_sets(alpha, by_class):
        warn(shortage)
    own = {"alpha": alpha, "by_class": bool(by_class), "thresholds": found.tolist()}
    return own | _origin(examples, examples.flaws(recipe, by_class=by_class))


def fitted_abstention(recipe: "Recipe", store: StoreLike, max_error: float, **chosen: Any) -> dict[str, Any]:
    max_error = thresholds.checked_share("max_error", max_error)
    examples = FitExamples.of(as_store(store), recipes=[recipe], **chosen).for_abstention(recipe)
    probabilities, labels, _ = _predicted(recipe, examples)
    confidence, wrong = probabilities.max(axis=1), probabilities.argmax(axis=1) != labels
    places = thresholds.candidate_places(len(labels))
    candidates = thresholds.confidence_thresholds(np.sort(1 - confidence)[places])
    passed = confidence >= candidates[:, None]
    counts = passed.sum(axis=1), (passed & wrong).sum(axis=1)
    found = float(thresholds.safest_threshold(candidates, *counts, max_error))
    if never := found == thresholds.NEVER:
        needed = float(thresholds.examples_for_abstention(*counts, max_error))
        warn(f"The recipe will answer nothing. {examples.shortage_for_abstention(max_error, needed)}")
    own = {"max_error": max_error, "threshold": None if never else found}
    return own | _origin(examples, examples.flaws(recipe))


def _predicted(recipe: "Recipe", examples: FitExamples) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give probabilities and labels in the recipe's order of classes, and each class's place in the store."""
    check_members(recipe.members, examples.store.models.index[examples.split.present])
    bound = BoundRecipe.of(recipe, examples.store, examples.split)
    return bound.probabilities()[examples.rows], np.argsort(bound.columns)[examples.labels], bound.columns


def _origin(examples: FitExamples, flaws: list[str]) -> dict[str, Any]:
    if flaws:
        warn(" ".join(["There is no guarantee.", *flaws]))
    return {
        "fit": examples.split.name,
        "n_examples": len(examples.rows),
        "one_per_group": bool(examples.one_per_group),
        "reweighted": examples.prior is not None,
        "void": " ".join(flaws) or None,
    }
