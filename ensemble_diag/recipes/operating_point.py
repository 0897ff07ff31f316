"""Fitting the decision threshold of a two-class recipe, so that it meets a target with 95% confidence.

Recall and the false positive rate each concern one class, so their thresholds are order statistics of that
class's scores, and hold under any class mix. Precision is tested on a grid of thresholds, as abstention is.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ensemble_diag._messages import counted, listing, option
from ensemble_diag.recipes import thresholds
from ensemble_diag.recipes.base import BaseRecipe, call_name
from ensemble_diag.recipes.guarantees import FitExamples, held_out_predictions, origin_of
from ensemble_diag.store import LogitStore, StoreLike, as_store
from ensemble_diag.store.access import positive_class_of


def fitted_operating_point(
    recipe: BaseRecipe, store: StoreLike, targets: Mapping[str, float | None], **options: Any
) -> dict[str, Any]:
    """Fit the threshold for the one target that is not None. `options` are those of `FitExamples.of`."""
    target, level = _checked_target(recipe, targets)
    examples = FitExamples.of(as_store(store), recipes=[recipe], **options)
    if target == "precision":
        examples = examples.for_abstention(recipe)
    probabilities, labels, columns = held_out_predictions(recipe, examples)
    _check_positive_class(recipe, examples.store, columns)
    scores, is_positive = probabilities[:, recipe._positive_or_second], labels == recipe._positive_or_second

    fit = _precision_threshold if target == "precision" else _order_threshold
    threshold = fit(recipe, examples, scores, is_positive, target, level)
    predicted = scores >= threshold
    rates = {
        "recall": predicted[is_positive],
        "precision": is_positive[predicted],
        "false_positive_rate": predicted[~is_positive],
    }
    own: dict[str, Any] = {"target": target, "level": level, "threshold": threshold}
    own |= {name: float(hits.mean()) if len(hits) else None for name, hits in rates.items()}
    if recipe._has_declared_mix:
        assert recipe.class_mix is not None
        own["precision"] = thresholds.precision_at(own, recipe.class_mix[recipe._positive_or_second])
    return own | origin_of(examples, examples.flaws(recipe, by_class=target != "precision"))


def _checked_target(recipe: BaseRecipe, targets: Mapping[str, float | None]) -> tuple[str, float]:
    if len(recipe.classes) != 2:
        raise ValueError(
            f"A threshold decides between two classes, but the recipe has {len(recipe.classes):,}. Use "
            f"{call_name('with_cost_matrix')} to favour some classes, or {call_name('with_sets')} to cover "
            "each of them."
        )
    if (ruled_out := recipe._blend.ruled_out) is not None:
        raise ValueError(
            "A threshold decides between two classes, but the recipe's class mix rules out "
            f"{listing(recipe._labels[ruled_out])}. Start from a recipe that gives both a positive share."
        )
    given = [name for name, level in targets.items() if level is not None]
    if len(given) != 1:
        raise ValueError(
            f"A threshold can meet one target, but {len(given)} were given. Give exactly one of "
            f"{', '.join(map(option, targets))}, as in {option('recall', 0.9)}."
        )
    return given[0], thresholds.checked_share(given[0], targets[given[0]])


def _check_positive_class(recipe: BaseRecipe, store: LogitStore, columns: np.ndarray) -> None:
    """Refuse a store whose explicitly given positive class differs from the recipe's."""
    stored, own = positive_class_of(store), recipe._positive_or_second
    if stored.source == "option" and stored.position != columns[own]:
        raise ValueError(
            f"The recipe's positive class is {recipe.classes[own]!r}, but the store was given "
            f"{option('positive_class', store.positive_class)}. Select the recipe again on this store."
        )


def _order_threshold(
    recipe: BaseRecipe,
    examples: FitExamples,
    scores: np.ndarray,
    is_positive: np.ndarray,
    target: str,
    level: float,
) -> float:
    """Place the threshold so that it misclassifies as many examples of one class as the target allows."""
    for_recall = target == "recall"
    own, miss_rate = np.sort(scores[is_positive == for_recall]), 1 - level if for_recall else level
    name = recipe._labels[recipe._positive_or_second if for_recall else 1 - recipe._positive_or_second]
    misses = thresholds.allowed_misses(len(own), miss_rate)
    if misses < 0:
        needed = counted(thresholds.examples_for_rate(miss_rate), "example")
        raise ValueError(
            f"To guarantee {option(target, level)} takes at least {needed} of class {listing([name])}, and "
            f"split {examples.split.name!r} gives {len(own):,}. Hold out more examples, or relax the target."
        )
    threshold = float(
        thresholds.nudged(own[misses], -1) if for_recall else thresholds.nudged(own[~misses], 1)
    )
    if threshold > 1:
        raise ValueError(
            f"No threshold can guarantee {option(target, level)}: too many examples of class "
            f"{listing([name])} in split {examples.split.name!r} are predicted wrongly with probability 1. "
            "Relax the target."
        )
    return threshold


def _precision_threshold(
    recipe: BaseRecipe,
    examples: FitExamples,
    scores: np.ndarray,
    is_positive: np.ndarray,
    target: str,
    level: float,
) -> float:
    """Choose the lowest candidate threshold whose lower confidence bound on the precision meets `level`."""
    share = 1.0 if recipe.class_mix is None else recipe.class_mix[recipe._positive_or_second]
    places = thresholds.precision_places(len(scores), share, level)
    candidates = thresholds.nudged(np.sort(scores)[~places], -1)
    predicted = scores >= candidates[:, None]
    counts = predicted.sum(axis=1), (predicted & ~is_positive).sum(axis=1)
    threshold = float(thresholds.safest_threshold(candidates, *counts, 1 - level))
    if threshold != thresholds.NEVER:
        return threshold

    drawn = "" if examples.prior is None else " that follow the recipe's class mix"
    start = (
        f"No threshold can guarantee {option(target, level)} from the {counted(len(scores), 'example')} of "
        f"split {examples.split.name!r}{drawn}."
    )
    # The search measures growth against the last candidate, which need not include every example.
    needed = thresholds.examples_for_abstention(*counts, 1 - level) * len(scores) / counts[0][-1]
    if np.isfinite(needed):
        raise ValueError(
            f"{start} At the same rates it would take about {needed:,.0f}. Hold out more examples, or lower "
            "the target."
        )
    raise ValueError(
        f"{start} The proof takes at least "
        f"{thresholds.examples_for_rate(1 - level, thresholds.CANDIDATE_RISK):,} predicted positives, and "
        f"the best precision with so many is {np.max(1 - counts[1] / counts[0]):.3g}. Lower the target, or "
        "hold out more examples."
    )
