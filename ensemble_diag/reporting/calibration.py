"""Whether the recipe is calibrated, and what a temperature does for plain averages."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import xarray as xr

from ensemble_diag import plot
from ensemble_diag.analysis.calibration import calibrate
from ensemble_diag.analysis.evaluation import evaluate
from ensemble_diag.blending.offsets import needs_tuning
from ensemble_diag.reporting import wording as say
from ensemble_diag.reporting.answers import Answer, Cell, ReportTable
from ensemble_diag.reporting.estimates import Change, Verdict
from ensemble_diag.reporting.images import Figure
from ensemble_diag.reporting.recommendation import Recommendation
from ensemble_diag.reporting.scope import POOLINGS, MissingInput, Scope

QUESTION = "Is it calibrated?"


@dataclass(frozen=True)
class TemperatureEffect:
    temperature: float
    status: str
    nll: Change
    ece_before: float
    ece_after: float


@dataclass(frozen=True)
class Calibration:
    recipe: TemperatureEffect  # what one more temperature would do, cross-fitted on the reference
    is_tuned: bool  # whether the recipe's output is moved to suit a decision
    averages: dict[tuple[str, str], TemperatureEffect]  # by group and pooling
    curves: xr.Dataset  # of the recipe


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    found = find(scope, blend)
    if isinstance(found, MissingInput):
        return found
    return replace(write(scope, found), figures=list(_figures(scope, found)))


def find(scope: Scope, blend: Recommendation | MissingInput) -> Calibration | MissingInput:
    if isinstance(blend, MissingInput):
        return blend
    if scope.design.n_units < 2:
        return MissingInput.HALVES
    if lack := scope.lack(MissingInput.MISTAKES):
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


def _scaling(scope: Scope, before: xr.Dataset, after: xr.Dataset) -> TemperatureEffect:
    change = Change.paired("nll", after["nll"].values, before["nll"].values, scope.design)
    return TemperatureEffect(
        after["temperature"].item(), after["status"].item(), change, before["ece"].item(), after["ece"].item()
    )


_TERMS = {
    "Temperature": "One number that divides the pooled log-probabilities. Above 1 it softens them, and "
    "below 1 it sharpens them. It never changes the predicted class.",
    "ECE": "Expected calibration error: the mean gap between confidence and accuracy, over 15 bins of "
    "confidence. Chance alone keeps it above zero, so read small differences lightly.",
}


def write(scope: Scope, found: Calibration) -> Answer:
    own, plain = found.recipe, found.averages["all", scope.pooling]
    sentences = [
        f"The gap between the recipe's confidence and its accuracy (ECE) is {say.percent(own.ece_before)}.",
        f"Scaling it again on {say.quoted(scope.reference.name)} {say.moves(own.nll)}.",
    ]
    subject = (
        "the model as it is" if scope.n_models == 1 else f"a plain average of {say.AVERAGED[scope.pooling]}"
    )
    sentences.append(
        f"By comparison, {subject} has an ECE of {say.percent(plain.ece_before)}, and scaling it "
        f"{say.moves(plain.nll)}."
    )
    if plain.status == "at_bound":
        sentences.append("That fit stopped at its limit: check that the labels match the predictions.")
    return Answer(
        _headline(scope, found), sentences, _basis(scope), tables=[_table(scope, found)], terms=_TERMS
    )


def _headline(scope: Scope, found: Calibration) -> str:
    own = found.recipe
    if found.is_tuned:
        return f"It is not meant to be: its output is moved to suit {say.noun(scope, scope.goal.name)}."
    if own.nll.verdict == Verdict.UNCLEAR:
        return "These data show no clear need of a further temperature."
    if own.nll.verdict != Verdict.BETTER:
        return "Yes: the recipe needs no further temperature."
    fault = "overconfident" if own.temperature > 1 else "underconfident"
    return (
        f"On {say.quoted(scope.reference.name)} the recipe is {'slightly ' * say.is_slight(own.nll)}{fault}."
    )


def _basis(scope: Scope) -> str:
    target = ", with the examples weighted so that all classes count equally" if scope.target_prior else ""
    if scope.has_own_fit:
        return f"The plain averages' temperatures were fitted on {say.quoted(scope.fit.name)}{target}."
    return f"Cross-fitted{target}: each fold of the examples is scored at the temperature of the rest."


def _table(scope: Scope, found: Calibration) -> ReportTable:
    rows = [
        [
            say.group_cell(scope, group, f"{pooling} pooling" if scope.n_models > 1 else ""),
            Cell(f"{scaling.temperature:.2f}", "" if scaling.status == "converged" else "no best fit"),
            say.change_cell(scaling.nll),
            Cell(say.percent(scaling.ece_before)),
            Cell(say.percent(scaling.ece_after)),
        ]
        for (group, pooling), scaling in found.averages.items()
        if scope.n_models > 1 or pooling == scope.pooling
    ]
    return ReportTable(
        f"What a temperature does for a plain average, on examples that it was not fitted "
        f"on.{say.families_shown(scope)}",
        ["Ensemble", "Temp.", "Change in NLL", "ECE before", "ECE after"],
        rows,
    )


def _figures(scope: Scope, found: Calibration) -> Iterator[Figure]:
    yield Figure(
        "The recipe's confidence against its accuracy",
        "Below the diagonal it is too sure of itself, and above it not sure enough.",
        plot.reliability,
        found.curves,
    )
