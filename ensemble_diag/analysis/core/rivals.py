"""What one would ship in place of a recipe: the best single model, and the plain average."""

from dataclasses import dataclass, replace

import numpy as np

from ensemble_diag._messages import counted
from ensemble_diag.analysis.core import fitting, long_tail
from ensemble_diag.analysis.core.context import AnalysisContext
from ensemble_diag.analysis.core.metric_names import checked_metric
from ensemble_diag.analysis.core.metrics import METRICS, MetricSpec
from ensemble_diag.analysis.core.scoring import score
from ensemble_diag.analysis.core.temperature_search import CONVERGED
from ensemble_diag.engine.predictors import Adjustment, Predictors
from ensemble_diag.poolings import PROB
from ensemble_diag.recipes.labelled import BoundRecipe
from ensemble_diag.recipes.recipe import Recipe
from ensemble_diag.store import LogitStore, SplitData, split_data
from ensemble_diag.store.ingest.provenance import reading_of
from ensemble_diag.store.records import SAMPLE_WEIGHT

RIVALS = ("best single model", "plain average")


@dataclass(frozen=True)
class Rivals:
    """A recipe for each of `RIVALS`, and a sentence that says how they were made."""

    recipes: tuple[Recipe, Recipe]
    description: str


def rivals_of(context: AnalysisContext, recipe: Recipe) -> Rivals:
    """Choose and calibrate the rivals on the recipe's fit split, for its metric and its target prior.

    They are made of the models that have every split that the recipe's members have. If the store lacks the
    fit split, nothing is fitted, and the member with the largest weight stands for the best model.
    """
    store = context.store
    splits = {name: split_data(store, name) for name in store.splits}
    members = store.models.index.get_indexer(recipe.members)
    complete = {name: split for name, split in splits.items() if split.present[members].all()}
    is_usable = np.ones(len(store.models), bool)
    for split in complete.values():
        is_usable &= split.present
    models = np.flatnonzero(is_usable)
    predictors = Predictors.alone(models) + Predictors.unweighted([models]).under([PROB])

    fit = complete.get(recipe.fit)
    if fit is None or fit.labels is None:
        adjustment = Adjustment.scaling(np.ones((len(predictors), 1)), context.n_classes)
        best = int(np.searchsorted(models, members[np.argmax(recipe.weights)]))
        how = (
            f"The store lacks the recipe's fit split {recipe.fit!r}, so neither is calibrated, and the best "
            "model is taken to be the member with the largest weight."
        )
    else:
        prior, goal = _target_prior(store, recipe, fit), _goal(store, recipe)
        weights = long_tail.example_weights(fit, prior, store.classes)
        adjustment = _calibration(context, fit, predictors, weights, prior)
        weighted = fit if prior is None else replace(fit, columns={**fit.columns, SAMPLE_WEIGHT: weights})
        found = score(context, weighted, fit.labels, models[:0], predictors, [goal], adjustment)
        costs = found.by_predictor[goal.name][:-1, 0] * (-1 if goal.higher_is_better else 1)
        best = int(np.where(np.isnan(costs), np.inf, costs).argmin())
        how = f"The model was chosen by {goal.name}, and each got a temperature, on split {fit.name!r}."
        if prior is not None:
            how += " Like the recipe, both aim at its target prior; the scores are not weighted to it."

    def rival(row: int, used: np.ndarray) -> Recipe:
        names = store.models.index[used].tolist()
        sources = [] if fit is None else zip(names, map(fit.provenance, used), strict=True)
        return Recipe(
            members=names,
            weights=[1 / len(used)] * len(used),
            pooling=PROB.name,
            temperature=float(1 / adjustment.betas[row, 0]),
            offsets=(adjustment.taus[row, 0] * adjustment.tilt).tolist(),
            classes=store.classes,
            fit=recipe.fit,
            scores={},
            readings={name: reading_of(provenance) for name, provenance in sources},
        )

    single, average = rival(best, models[best : best + 1]), rival(-1, models)
    return Rivals(
        (single, average),
        f"The best single model is {single.members[0]!r}, and the plain average is the mean probability of "
        f"{counted(len(models), 'model')}. {how}",
    )


def _goal(store: LogitStore, recipe: Recipe) -> MetricSpec:
    """The metric that the recipe was chosen by. A recipe does not keep a user's own, so NLL stands in."""
    name = next(iter(recipe.scores.columns), None)
    return checked_metric(name if name in METRICS else "nll", store)


def _target_prior(store: LogitStore, recipe: Recipe, fit: SplitData) -> np.ndarray | None:
    """The class mix that the recipe was declared to be for, in the store's order of classes."""
    if recipe.class_mix is None or recipe.class_mix_examples is not None:
        return None
    prior = np.empty(fit.n_classes)
    prior[BoundRecipe.of(recipe, store, fit).columns] = recipe.class_mix
    return prior


def _calibration(
    context: AnalysisContext,
    fit: SplitData,
    predictors: Predictors,
    weights: np.ndarray,
    prior: np.ndarray | None,
) -> Adjustment:
    """Each predictor's temperature and, under a target prior, its logit adjustment towards that prior."""
    assert fit.labels is not None
    evidence = fitting.Evidence(fit, fit.labels, weights[None], context.resources)
    betas, statuses = fitting.fit_temperatures(evidence, predictors)
    # A temperature at its limit, as on a split without mistakes, would make the rival a straw man.
    betas = np.where(statuses == CONVERGED, betas, 1.0)
    if prior is not None:
        counts = context.store.train_counts
        seen = np.maximum(np.bincount(fit.labels, minlength=len(prior)) if counts is None else counts, 0.5)
        tilt = np.log(np.maximum(prior, 1e-12) * seen.sum() / seen)
        if np.ptp(tilt) > 1e-6:
            found = fitting.fit_with_tau(evidence, predictors, betas, tilt)
            fitted = statuses == CONVERGED
            return Adjustment(np.where(fitted, found.betas, 1.0), np.where(fitted, found.taus, 1.0), tilt)
    return Adjustment.scaling(betas, fit.n_classes)
