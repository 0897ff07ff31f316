"""Is it calibrated?"""

from ensemble_diag.analysis.findings.calibration import Calibration
from ensemble_diag.analysis.findings.estimates import Verdict
from ensemble_diag.analysis.findings.scope import Scope
from ensemble_diag.reporting.wording import phrases as say
from ensemble_diag.reporting.wording.sections import Answer, Cell, Table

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


def _table(scope: Scope, found: Calibration) -> Table:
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
    return Table(
        f"What a temperature does for a plain average, on examples that it was not fitted "
        f"on.{say.families_shown(scope)}",
        ["Ensemble", "Temp.", "Change in NLL", "ECE before", "ECE after"],
        rows,
    )
