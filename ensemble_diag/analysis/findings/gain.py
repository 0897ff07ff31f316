"""What ensembling gains over a single model."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from ensemble_diag.analysis.comparison import compare
from ensemble_diag.analysis.decomposition import decompose
from ensemble_diag.analysis.findings.estimates import Change, Changes, Estimate
from ensemble_diag.analysis.findings.examples import changes, ensemble_scores, mean_scores
from ensemble_diag.analysis.findings.scope import MEASURES, Lack, Scope
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.store.floors import has_zeros


@dataclass(frozen=True)
class Gain:
    over_members: dict[str, Changes]  # by group
    best_model: str  # on the fit split
    over_best: Changes
    comparison: xr.Dataset


@dataclass(frozen=True)
class UnlabelledGain:
    """Logit pooling lowers the members' NLL by their diversity, whatever the labels are."""

    diversity: Estimate


@dataclass(frozen=True)
class LoneModel:
    accuracy: Estimate
    nll: Estimate


def find(scope: Scope) -> Gain | UnlabelledGain | LoneModel | Lack:
    if scope.lack(Lack.LABELS):
        if lack := scope.lack(Lack.SECOND_MODEL):
            return lack
        # Only logit pooling has a gain that needs no labels, and the floor under a zero would decide it.
        return Lack.LABELS if has_zeros(scope.reference) else _unlabelled(scope)
    everyone = ensemble_scores(scope, scope.pooling)
    if scope.lack(Lack.SECOND_MODEL):
        return LoneModel(
            Estimate.of_rate(everyone["accuracy"], scope.design),
            Estimate.of_mean(everyone["nll"], scope.design),
        )

    comparison = compare(scope.store, scope.groups, baseline="single", pooling=scope.pooling, **scope.options)
    best = scope.best_model
    over_best = changes(scope, everyone, mean_scores(scope, Predictors.alone(np.array([best]))))
    return Gain(by_group(scope, comparison, "single"), scope.store.models.index[best], over_best, comparison)


def by_group(scope: Scope, comparison: xr.Dataset, before: str) -> dict[str, Changes]:
    """A comparison of groups with their own scores under the pooling `before`."""
    cells, levels = comparison.isel(split=0), scope.scores.sel(pooling=before)
    return {
        group: compared(scope, cells.sel(group=group), levels.sel(ensemble=group))
        for group in comparison["group"].values
    }


def compared(scope: Scope, cells: xr.Dataset, before: xr.Dataset) -> Changes:
    size = scope.reference.n_examples
    return {name: Change.compared(cells.sel(metric=name), before[name].item(), size) for name in MEASURES}


def _unlabelled(scope: Scope) -> UnlabelledGain:
    result = decompose(scope.store, scope.groups[:1], family=[], per="example", **scope.options)
    return UnlabelledGain(Estimate.of_mean(result["diversity"].values.ravel(), scope.design))
