"""Whether the recipe is calibrated, and what a temperature does for plain averages."""

from dataclasses import dataclass
from typing import Any

import xarray as xr

from ensemble_diag.analysis.blending.decision import needs_tuning
from ensemble_diag.analysis.calibration import calibrate
from ensemble_diag.analysis.evaluation import evaluate
from ensemble_diag.analysis.findings.blend import Blend
from ensemble_diag.analysis.findings.estimates import Change
from ensemble_diag.analysis.findings.scope import POOLINGS, Lack, Scope


@dataclass(frozen=True)
class Scaling:
    temperature: float
    status: str
    nll: Change
    ece_before: float
    ece_after: float


@dataclass(frozen=True)
class Calibration:
    recipe: Scaling  # what one more temperature would do, cross-fitted on the reference
    is_tuned: bool  # whether the recipe's output is moved to suit a decision
    averages: dict[tuple[str, str], Scaling]  # by group and pooling
    curves: xr.Dataset  # of the recipe


def find(scope: Scope, blend: Blend | Lack) -> Calibration | Lack:
    if isinstance(blend, Lack):
        return blend
    if scope.design.n_units < 2:
        return Lack.HALVES
    if lack := scope.lack(Lack.MISTAKES):
        return lack
    options: dict[str, Any] = {"metrics": ["nll", "ece"], "per": "example"}
    plain = evaluate(scope.store, scope.shown, poolings=POOLINGS, **options, **scope.options).isel(split=0)
    averages = {
        (group, pooling): _scaling(
            scope, *(each.sel(ensemble=group, pooling=pooling) for each in (plain, scope.calibrated))
        )
        for group in scope.shown.names
        for pooling in POOLINGS
    }
    store = blend.as_store(test=slice(None))
    before, after = (
        each(store, poolings="logit", **options, **scope.local).isel(split=0, ensemble=0, pooling=0)
        for each in (evaluate, calibrate)
    )
    is_tuned = (needs_tuning(scope.goal) and any(blend.recipe.offsets)) or scope.metric == "balanced_accuracy"
    return Calibration(_scaling(scope, before, after), is_tuned, averages, blend.curves)


def _scaling(scope: Scope, before: xr.Dataset, after: xr.Dataset) -> Scaling:
    change = Change.paired("nll", after["nll"].values, before["nll"].values, scope.design)
    return Scaling(
        after["temperature"].item(), after["status"].item(), change, before["ece"].item(), after["ece"].item()
    )
