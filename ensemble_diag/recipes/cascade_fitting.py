"""Fitting a recipe's cascade on a store: which examples to use, and what happens to its other thresholds.

The stages are chosen on the split that the recipe was fitted on, and their level is tested on held-out
examples. A cascade changes the probabilities that are served, so the recipe's other thresholds are fitted
again on its output.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ensemble_diag._messages import counted, option, warn, warnings_to
from ensemble_diag.recipes import thresholds
from ensemble_diag.recipes.base import BaseRecipe
from ensemble_diag.recipes.cascade_search import CascadePlan, is_safe, regrets_of, sample_for_search
from ensemble_diag.recipes.guarantees import FitExamples, fitted_abstention, fitted_sets, origin_of
from ensemble_diag.recipes.inputs import check_members
from ensemble_diag.recipes.labelled import BoundRecipe
from ensemble_diag.recipes.model_costs import Cost, checked_costs
from ensemble_diag.recipes.operating_point import fitted_operating_point
from ensemble_diag.store import LogitStore, SplitData, StoreLike, as_store, split_data
from ensemble_diag.store.selecting import share_examples

AnyRecipe = TypeVar("AnyRecipe", bound=BaseRecipe)

_BACK_OFF = 10  # If a level fails after the decision threshold is refitted, go down this many levels.
_LEAST_PROBABILITY = 1e-300  # This keeps the NLL finite.


def with_cascade(
    recipe: AnyRecipe, store: StoreLike, cost: Cost, max_change: float, **options: Any
) -> AnyRecipe:
    """Return the recipe with a cascade. `options` are those of `FitExamples.of`."""
    max_change = thresholds.checked_share("max_change", max_change)
    store, seed = as_store(store), options["seed"]
    examples = FitExamples.of(store, recipes=[recipe], **options)
    check_members(recipe.members, store.models.index[examples.split.present])
    models = store.models.index.get_indexer(recipe.members)
    costs = checked_costs(store, cost, models)
    n_held = len(examples.rows)
    search_split, search_rows, examples = _divided(recipe, examples, models)
    _check_size(examples := examples.for_abstention(recipe), n_held, max_change)

    with warnings_to(lambda _: None):  # The final fit of the threshold will repeat any warnings.
        whole = _refitted(recipe._replace(cascade=None), store, seed, "operating_point")
    sample = sample_for_search(whole, search_rows, seed)
    logits = np.concatenate([*BoundRecipe.of(whole, store, search_split).member_blocks(sample)], axis=1)
    plan = CascadePlan.fit(whole, logits, costs, max_change)

    bound = BoundRecipe.of(whole, store, examples.split)
    target, trace = bound.probabilities(examples.rows), plan.trace(bound.member_blocks(examples.rows))
    predicted, origin = whole._predicted(target), origin_of(examples, examples.flaws(recipe))
    regrets = regrets_of(whole)
    shared = {"max_change": max_change, "regrets": None if regrets is None else regrets.tolist()} | origin

    def candidates() -> Iterator[list[dict[str, Any]]]:
        for level in plan.safe_levels(trace, predicted, max_change)[::-_BACK_OFF].tolist():
            yield plan.stage_fields(level, plan.exits(trace, level))
        yield replace(plan, stages=[]).stage_fields(0, np.zeros(1, int))

    for stages in candidates():
        fields = shared | {
            "stages": stages,
            "mean_cost": sum(each["share"] * each["cost"] for each in stages),
        }
        found = whole._replace(cascade=fields | {"changed": 0.0, "scores": {"cascade": {}}})
        try:
            with warnings_to(lambda _: None):
                found = _refitted(found, store, seed, "operating_point")
        except ValueError:  # The target cannot be met at this level, but can be without early exits.
            continue
        served = replace(bound, recipe=found).probabilities(examples.rows)
        changed = found._predicted(served) != predicted
        if is_safe(changed, predicted, max_change):
            break

    labels = np.argsort(bound.columns)[examples.labels]
    scores = {"cascade": _scores(found, served, labels), "all members": _scores(whole, target, labels)}
    found = found._replace(cascade=fields | {"changed": float(changed.mean()), "scores": scores})
    if stages[-1]["share"] == 1:
        warn(f"The cascade saves nothing. {_why_no_saving(recipe, max_change)}")
    for name in ("operating_point", "sets", "abstention"):
        if (fitted := getattr(found, name)) and not _has_split(found, store, fitted["fit"]):
            found = found._voided([name], f"A cascade was fitted on a store without split {fitted['fit']!r}.")
        found = _refitted(found, store, seed, name)
    return found


def _divided(
    recipe: BaseRecipe, examples: FitExamples, models: np.ndarray
) -> tuple[SplitData, np.ndarray, FitExamples]:
    """Return the split and rows on which to choose the stages, and other examples on which to test them.

    The stages are chosen on the recipe's fit split. If the store lacks that split, or it shares examples with
    the held-out split, a third of the held-out examples are used instead.
    """
    store = examples.store
    if _has_split(recipe, store, recipe.fit) and not share_examples(recipe.fit, examples.split.name):
        split = split_data(store, recipe.fit)
        rows = np.arange(split.n_examples) if split.weights is None else np.flatnonzero(split.weights)
        return split, rows, examples
    aside = np.random.default_rng(examples.seed).permutation(len(examples.rows)) % 3 == 2
    rest = replace(examples, rows=examples.rows[~aside], labels=examples.labels[~aside])
    return examples.split, examples.rows[aside], rest


def _has_split(recipe: BaseRecipe, store: LogitStore, name: str) -> bool:
    """Tell whether the store has this split, with every member of the recipe."""
    members = store.models.index.get_indexer(recipe.members)
    return name in store.splits and bool(split_data(store, name).present[members].all())


def _check_size(examples: FitExamples, n_held: int, max_change: float) -> None:
    """Check that enough `examples` are left to test the cascade on, of the `n_held` that were held out."""
    needed, count = thresholds.examples_for_rate(max_change), len(examples.rows)
    if count >= needed:
        return
    unit, use = "group" if examples.one_per_group else "example", ""
    if count < n_held:
        needed = math.ceil(needed * n_held / max(count, 1))
        why = "the stages are chosen on the others"
        if examples.prior is not None:
            why = "they must follow the recipe's class mix"
        use = f" Only {count:,} of those can test the cascade, since {why}."
    advice = f"Hold out more {unit}s"
    if count > 1:
        least = math.ceil(1e3 * (1 - thresholds.RISK ** (1 / count))) / 1e3
        advice += f", or use {option('max_change', least)} or more"
    raise ValueError(
        f"To guarantee {option('max_change', max_change)} takes at least {counted(needed, unit)}, and split "
        f"{examples.split.name!r} gives {n_held:,}.{use} {advice}."
    )


def _refitted(recipe: AnyRecipe, store: LogitStore, seed: int, name: str) -> AnyRecipe:
    """Refit the threshold `name` with its original settings, if it exists and its split is in the store."""
    old = getattr(recipe, name)
    if not old or not _has_split(recipe, store, old["fit"]):
        return recipe
    options = {"fit": old["fit"], "one_per_group": old["one_per_group"], "seed": seed}
    if name == "operating_point":
        new = fitted_operating_point(recipe, store, {old["target"]: old["level"]}, **options)
    elif name == "sets":
        new = fitted_sets(recipe, store, old["alpha"], old["by_class"], **options)
    else:
        new = fitted_abstention(recipe, store, old["max_error"], **options)
    return recipe._replace(**{name: new})


def _scores(recipe: BaseRecipe, probabilities: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    true = probabilities[np.arange(len(labels)), labels]
    return {
        "accuracy": float(np.mean(recipe._predicted(probabilities) == labels)),
        "nll": float(-np.log(np.maximum(true, _LEAST_PROBABILITY)).mean()),
        "brier": float(np.mean((probabilities**2).sum(axis=1) - 2 * true + 1)),
    }


def _why_no_saving(recipe: BaseRecipe, max_change: float) -> str:
    if len(recipe.members) == 1:
        return "The recipe has one member, so there is none to skip."
    return (
        f"No example can leave early within {option('max_change', max_change)}. Raise it, or hold out more "
        "examples."
    )
