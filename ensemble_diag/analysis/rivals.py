"""The rivals of a recipe: the best single model and the plain average, which one would ship in its place.

A fair rival is treated exactly as the recipe was. `select` therefore records the two as it fitted them for
its own table of scores. They are fitted here only if the recipe has no such record, or the store lacks their
models. Either way they then get the recipe's class mix and its decision rule.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ensemble_diag._messages import counted, warnings_to
from ensemble_diag.analysis import long_tail, temperatures
from ensemble_diag.analysis.context import AnalysisContext, with_weights
from ensemble_diag.analysis.masks import fitted_readings
from ensemble_diag.analysis.metric_names import checked_metric
from ensemble_diag.analysis.metrics import METRICS
from ensemble_diag.analysis.scoring import score
from ensemble_diag.analysis.temperatures import CONVERGED
from ensemble_diag.engine.predictors import Adjustment, Predictors
from ensemble_diag.poolings import PROB
from ensemble_diag.recipes.arithmetic import Blend, log_of_shares
from ensemble_diag.recipes.base import FITTED_BY
from ensemble_diag.recipes.labelled import BoundRecipe
from ensemble_diag.recipes.recipe import Recipe
from ensemble_diag.store import LogitStore, SplitData, split_data

RIVALS = ("best single model", "plain average")


@dataclass(frozen=True)
class Rivals:
    """A recipe for each of `RIVALS`, and sentences that say how they were made."""

    recipes: list[Recipe]
    description: str
    prior: np.ndarray | None  # The recipe's target prior, to which the comparison must be weighted.


def with_rivals(recipe: Recipe, store: LogitStore, fits: Iterable[tuple[np.ndarray, Blend]]) -> Recipe:
    """Record each of `RIVALS` in the recipe, given the store positions of its models, and its blend."""
    rivals = [
        {
            "members": store.models.index[models].tolist(),
            "temperature": float(blend.temperature),
            "offsets": blend.offsets.tolist(),
            "class_mix": recipe.class_mix,
        }
        for models, blend in fits
    ]
    return recipe._replace(rivals=rivals)


def rivals_of(context: AnalysisContext, recipe: Recipe) -> Rivals:
    """Make the rivals, from models that have every split that the recipe's members have."""
    store = context.store
    splits = {name: split_data(store, name) for name in store.splits}
    members = store.models.index.get_indexer(recipe.members)
    complete = {name: split for name, split in splits.items() if split.present[members].all()}
    is_usable = np.all(
        [np.ones(len(store.models), bool), *(each.present for each in complete.values())], axis=0
    )
    fit = complete.get(recipe.fit)
    fit = fit if fit and fit.labels is not None else None
    columns = BoundRecipe.of(recipe, store, splits[store.splits[0]]).columns
    prior = None
    if recipe.class_mix is not None and recipe.class_mix_examples is None:
        prior = np.array(recipe.class_mix)[np.argsort(columns)]

    usable = set(store.models.index[is_usable])
    if recipe.rivals and all(usable.issuperset(each["members"]) for each in recipe.rivals):
        blends = [_moved(each, recipe) for each in recipe.rivals]
        how = f"Both were fitted as for the recipe's own table of scores, on split {recipe.fit!r}."
    else:
        blends, how = _fitted(context, recipe, np.flatnonzero(is_usable), fit, prior, columns)
    if prior is not None:
        mix = long_tail.prior_attrs(prior, store.classes)["target_prior"]
        how += f" Both aim at the recipe's target prior ({mix}), and the scores are weighted to it."
    if recipe.operating_point:
        how += " Each has a threshold for the recipe's target, or the recipe's own if none could be fitted."
    if recipe.cost_matrix is not None:
        how += " Both decide by the recipe's cost matrix."
    single, average = recipes = [_as_recipe(store, recipe, each, fit) for each in blends]
    return Rivals(
        recipes,
        f"The best single model is {single.members[0]!r}, and the plain average is the mean probability of "
        f"{counted(len(average.members), 'model')}. {how}",
        prior,
    )


def _moved(recorded: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """Move a recorded rival by Bayes' rule, if the recipe has since been moved to another class mix."""
    before = np.array(recorded["class_mix"])
    if recipe.class_mix is None or np.array_equal(before, recipe.class_mix):
        return recorded
    shift = log_of_shares(np.array(recipe.class_mix)) - np.log(np.where(before > 0, before, 1))
    return recorded | {"offsets": (recorded["offsets"] + shift).tolist()}


def _as_recipe(store: LogitStore, recipe: Recipe, blend: dict[str, Any], fit: SplitData | None) -> Recipe:
    """Put a rival's members, temperature and offsets in place of the recipe's, and keep its decision rule."""
    names = blend["members"]
    readings = {name: recipe.readings[name] for name in names if name in recipe.readings}
    if fit:
        readings = dict(zip(names, fitted_readings(fit, store.models.index.get_indexer(names)), strict=True))
    rival = recipe._replace(
        **{name: blend[name] for name in ("members", "temperature", "offsets")},
        **dict.fromkeys(["parts", *FITTED_BY.keys() - {"operating_point"}]),
        weights=[1 / len(names)] * len(names),
        pooling=PROB.name,
        readings=readings,
    )
    if point := recipe.operating_point:
        options = {name: point[name] for name in ("fit", "one_per_group")}
        with suppress(ValueError), warnings_to(lambda _: None):
            return rival.with_threshold(store, **{point["target"]: point["level"]}, **options)
    return rival


def _fitted(
    context: AnalysisContext,
    recipe: Recipe,
    models: np.ndarray,
    fit: SplitData | None,
    prior: np.ndarray | None,
    columns: np.ndarray,
) -> tuple[list[dict[str, Any]], str]:
    """Choose and calibrate rivals among `models`. `columns` locates the recipe's classes in the store."""
    store = context.store
    predictors = Predictors.alone(models) + Predictors.unweighted([models]).under([PROB])
    if fit is None:
        adjustment = Adjustment.scaling(np.ones((len(predictors), 1)), context.n_classes)
        heaviest = store.models.index.get_loc(recipe.members[np.argmax(recipe.weights)])
        best = int(np.searchsorted(models, heaviest))
        how = (
            f"The store lacks the recipe's fit split {recipe.fit!r}, so neither is calibrated, and the best "
            "model is taken to be the member with the largest weight."
        )
    else:
        # A recipe does not keep a user's own metric, so NLL stands in for that.
        name = next(iter(recipe.scores.columns), None)
        goal = checked_metric(name if name in METRICS else "nll", store)
        weights = long_tail.example_weights(fit, prior, store.classes)
        adjustment = _calibration(context, fit, predictors, weights, prior)
        weighted = fit if prior is None else with_weights(fit, weights)
        found = score(context, weighted, fit.labels, models[:0], predictors, [goal], adjustment)
        costs = found.by_predictor[goal.name][:-1, 0] * (-1 if goal.higher_is_better else 1)
        best = int(np.where(np.isnan(costs), np.inf, costs).argmin())
        how = f"The model was chosen by {goal.name}, and each got a temperature, on split {fit.name!r}."

    is_plain = recipe.parts is None and not np.ptp(recipe.weights)
    is_plain &= len(recipe.members) == 1 or recipe._pooling_name == PROB.name
    blends = []
    for row, used in ((best, models[best : best + 1]), (-1, models)):
        names, temperature = store.models.index[used].tolist(), float(1 / adjustment.betas[row, 0])
        # Without a target prior, a recipe's offsets are a decision rule that was tuned for its metric.
        offsets = (
            recipe.offsets
            if prior is None
            else (adjustment.taus[row, 0] * adjustment.class_offsets[columns]).tolist()
        )
        if is_plain and set(names) == set(recipe.members):  # The recipe is this very rival.
            temperature, offsets = recipe.temperature, recipe.offsets
        blends.append({"members": names, "temperature": temperature, "offsets": offsets})
    return blends, how


def _calibration(
    context: AnalysisContext,
    fit: SplitData,
    predictors: Predictors,
    weights: np.ndarray,
    prior: np.ndarray | None,
) -> Adjustment:
    """Fit each predictor's temperature and, under a target prior, its logit adjustment towards that prior."""
    assert fit.labels is not None
    data = temperatures.FitData(fit, fit.labels, weights[None], context.resources)
    betas, statuses = temperatures.fit_temperatures(data, predictors)
    # A temperature at its limit, as on a split without mistakes, would make the rival needlessly bad.
    betas = np.where(statuses == CONVERGED, betas, 1.0)
    if prior is not None:
        counts = context.store.train_counts
        seen = np.maximum(np.bincount(fit.labels, minlength=len(prior)) if counts is None else counts, 0.5)
        class_offsets = np.log(np.maximum(prior, 1e-12) * seen.sum() / seen)
        if np.ptp(class_offsets) > 1e-6:
            found = temperatures.fit_with_tau(data, predictors, betas, class_offsets)
            fitted = statuses == CONVERGED
            return Adjustment(
                np.where(fitted, found.betas, 1.0), np.where(fitted, found.taus, 1.0), class_offsets
            )
    return Adjustment.scaling(betas, fit.n_classes)
