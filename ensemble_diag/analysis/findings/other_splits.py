"""How the ensemble fares on the splits that are neither scored nor fitted on elsewhere."""

from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from ensemble_diag.analysis.core.design import Design
from ensemble_diag.analysis.distribution_shift import LEAST_MODELS, shift
from ensemble_diag.analysis.findings.blend import Blend
from ensemble_diag.analysis.findings.estimates import Change, Estimate
from ensemble_diag.analysis.findings.examples import across_floors, ensemble_scores, member_scores
from ensemble_diag.analysis.findings.scope import Lack, Scope
from ensemble_diag.store import LogitStore, SplitData, split_data


@dataclass(frozen=True)
class Measured:
    split: SplitData
    accuracy: Estimate
    from_reference: Change  # with the same models on both
    over_members: Change
    logit_minus_prob: Change
    is_recipe: bool  # whether the accuracy is the recipe's, or that of the models' plain average


@dataclass(frozen=True)
class Estimated:
    """A split without labels. Both numbers are NaN where no line can be fitted."""

    split: SplitData
    accuracy: float
    r2: float


@dataclass(frozen=True)
class OtherSplits:
    measured: list[Measured]  # the largest fall first
    estimated: list[Estimated]
    line: xr.Dataset | None  # what `shift` gives for the first measured split


def find(scope: Scope, blend: Blend | None) -> OtherSplits | Lack:
    if lack := scope.lack(Lack.SECOND_SPLIT, Lack.LABELS):
        return lack
    splits = [split_data(scope.store, name) for name in scope.other_splits]
    measured = [_measured(scope, split, blend) for split in splits if split.labels is not None]
    measured.sort(key=lambda each: each.from_reference.value)
    estimated = [_estimated(scope, split) for split in splits if split.labels is None]
    return OtherSplits(measured, estimated, _line(scope, measured[0].split) if measured else None)


def _measured(scope: Scope, split: SplitData, blend: Blend | None) -> Measured:
    right = ensemble_scores(scope, scope.pooling, split)["accuracy"]
    design = Design.for_intervals(split)
    if blend and (served := blend.by_example(split)):
        accuracy, at_home = Estimate.of_rate(served["accuracy"], design), blend.held_out
    else:
        served, accuracy = None, Estimate.of_rate(right, design)
        at_home = ensemble_scores(scope, scope.pooling, replace(scope.reference, present=split.present))

    def logit_minus_prob(store: LogitStore) -> Change:
        own = split_data(store, split.name)
        logit, prob = (ensemble_scores(scope, name, own)["accuracy"] for name in ("logit", "prob"))
        return Change.paired("accuracy", logit, prob, design)

    return Measured(
        split,
        accuracy,
        Change.between(accuracy, Estimate.of_rate(at_home["accuracy"], scope.design)),
        Change.paired("accuracy", right, member_scores(scope, split)["accuracy"], design),
        across_floors(scope, split, logit_minus_prob(scope.store), logit_minus_prob),
        served is not None,
    )


def _estimated(scope: Scope, split: SplitData) -> Estimated:
    if (line := _line(scope, split)) is None:
        return Estimated(split, np.nan, np.nan)
    there = line.sel(split=split.name, pooling=scope.pooling)
    return Estimated(split, there["estimated_accuracy"].item(), there["agreement_r2"].item())


def _line(scope: Scope, split: SplitData) -> xr.Dataset | None:
    if split.present.sum() < LEAST_MODELS:
        return None
    everyone, home = {"all": scope.store.models.index[split.present]}, scope.reference.name
    return shift(scope.store, everyone, splits=[home, split.name], reference=home, **scope.machine)
