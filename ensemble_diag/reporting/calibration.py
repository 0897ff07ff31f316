"""Is the recipe calibrated, and what does a temperature do for a plain average?"""

from dataclasses import dataclass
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


_TERMS = {
    "Temperature": "One number that divides the pooled log-probabilities. Above 1 it softens them, and "
    "below 1 it sharpens them. It never changes the predicted class.",
    "ECE": "Expected calibration error: the mean gap between confidence and accuracy, over 15 bins of "
    "confidence. Chance alone keeps it above zero, so small differences mean little.",
}


@dataclass(frozen=True)
class _Scaling:
    """The effect of temperature scaling, measured on examples that the temperature was not fitted on."""

    temperature: float
    status: str
    nll: Change
    ece_before: float
    ece_after: float


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    """Test whether one more temperature, cross-fitted on the reference, would improve the recipe."""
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
    before, after = (
        each(blend.store, poolings="logit", **options, **scope.local).isel(split=0, ensemble=0, pooling=0)
        for each in (evaluate, calibrate)
    )
    own, average = _scaling(scope, before, after), averages["all", scope.pooling]
    subject = (
        "the model as it is" if scope.n_models == 1 else f"a plain average of {say.AVERAGED[scope.pooling]}"
    )
    sentences = [
        f"The gap between the recipe's confidence and its accuracy (ECE) is {say.percent(own.ece_before)}.",
        f"With a further temperature from {say.quoted(scope.reference.name)}, it is {say.differs(own.nll)}.",
        f"By comparison, {subject} has an ECE of {say.percent(average.ece_before)}, and with a temperature "
        f"it is {say.differs(average.nll)}.",
    ]
    if average.status == "at_bound":
        sentences.append("That fit stopped at its limit, so check that the labels match the predictions.")
    figure = Figure(
        "The recipe's confidence against its accuracy",
        "It is overconfident below the diagonal, and underconfident above it.",
        plot.reliability,
        blend.curves,
    )
    headline, tables = _headline(scope, blend, own), [_table(scope, averages)]
    return Answer(headline, sentences, _basis(scope), tables=tables, figures=[figure], terms=_TERMS)


def _scaling(scope: Scope, before: xr.Dataset, after: xr.Dataset) -> _Scaling:
    change = Change.paired("nll", after["nll"].values, before["nll"].values, scope.design)
    return _Scaling(
        after["temperature"].item(), after["status"].item(), change, before["ece"].item(), after["ece"].item()
    )


def _headline(scope: Scope, blend: Recommendation, own: _Scaling) -> str:
    if (needs_tuning(scope.goal) and any(blend.recipe.offsets)) or scope.metric == "balanced_accuracy":
        return f"It is not meant to be, because it is tuned for {say.noun(scope, scope.goal.name)}."
    if own.nll.verdict == Verdict.UNCLEAR:
        return "These data show no clear need of a further temperature."
    if own.nll.verdict != Verdict.BETTER:
        return "Yes, the recipe needs no further temperature."
    fault = "overconfident" if own.temperature > 1 else "underconfident"
    return f"On {say.quoted(scope.reference.name)} the recipe is {'slightly ' * own.nll.is_slight}{fault}."


def _basis(scope: Scope) -> str:
    target = ", with the examples weighted so that all classes count equally" if scope.target_prior else ""
    if scope.has_own_fit:
        return f"The plain averages' temperatures were fitted on {say.quoted(scope.fit.name)}{target}."
    return f"Each fold of the examples is scored at a temperature that was fitted on the others{target}."


def _table(scope: Scope, averages: dict[tuple[str, str], _Scaling]) -> ReportTable:
    rows = [
        [
            say.group_cell(scope, group, f"{pooling} pooling" if scope.n_models > 1 else ""),
            Cell(f"{scaling.temperature:.2f}", "" if scaling.status == "converged" else "no best fit"),
            say.change_cell(scaling.nll),
            Cell(say.percent(scaling.ece_before)),
            Cell(say.percent(scaling.ece_after)),
        ]
        for (group, pooling), scaling in averages.items()
        if scope.n_models > 1 or pooling == scope.pooling
    ]
    return ReportTable(
        f"What a temperature does for a plain average, on examples that it was not fitted "
        f"on.{say.families_shown(scope)}",
        ["Ensemble", "Temp.", "NLL after", "ECE before", "ECE after"],
        rows,
    )
