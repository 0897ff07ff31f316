"""Should it be calibrated?"""

from ensemble_diag.analysis.findings.calibration import Calibration, Scaling
from ensemble_diag.analysis.findings.estimates import Verdict
from ensemble_diag.analysis.findings.scope import POOLINGS, Scope
from ensemble_diag.reporting.wording import phrases as say
from ensemble_diag.reporting.wording.sections import Answer, Cell, Table

_VISIBLE_ECE = 0.01
_TERMS = {
    "Temperature": "One number that divides the pooled log-probabilities. Above 1 it softens them, and "
    "below 1 it sharpens them. It never changes the predicted class.",
    "ECE": "Expected calibration error: the mean gap between confidence and accuracy, over 15 bins of "
    "confidence. Chance alone keeps it above zero, so read small differences lightly.",
}
_HEADLINES = {
    Verdict.NEGLIGIBLE: "No need: a temperature changes the NLL too little to matter.",
    Verdict.UNCLEAR: "These data show no clear benefit.",
    Verdict.WORSE: "Not with this fit: it makes the probabilities worse.",
}


def write(scope: Scope, found: Calibration) -> Answer:
    own = found["all", scope.pooling]
    subject = "" if scope.n_models == 1 else f"With {say.AVERAGED[scope.pooling]} averaged, "
    sentences = [
        f"{subject}{'a' if subject else 'A'} temperature of {own.temperature:.2f} {say.moves(own.nll)}.",
        f"The gap between confidence and accuracy (ECE) goes from {say.percent(own.ece_before)} to "
        f"{say.percent(own.ece_after)}; accuracy itself cannot change.",
        *_others(scope, found),
    ]
    if own.status == "at_bound":
        sentences.append("The fit stopped at its limit: check that the labels match the predictions.")
    fault = "overconfident" if own.temperature > 1 else "underconfident"
    fault = f"slightly {fault}" if say.is_slight(own.nll) else fault
    headline = _HEADLINES.get(own.nll.verdict, f"Yes: {say.whole(scope)} is {fault}.")
    is_closer = own.nll.high < 0 and own.ece_before - own.ece_after > _VISIBLE_ECE
    if own.nll.verdict == Verdict.NEGLIGIBLE and is_closer:
        headline = "Optional: confidence gets closer to accuracy, but the NLL hardly changes."
    return Answer(headline, sentences, _basis(scope), tables=[_table(scope, found)], terms=_TERMS)


def _others(scope: Scope, found: Calibration) -> list[str]:
    """Where a temperature helps though it does not help the ensemble quoted."""
    if _helps(found["all", scope.pooling]):
        return []
    sentences = []
    [other] = set(POOLINGS) - {scope.pooling}
    if _helps(scaling := found["all", other]):
        sentences.append(
            f"If you average {say.AVERAGED[other]}, do calibrate: a temperature of {scaling.temperature:.2f} "
            f"{say.moves(scaling.nll)}."
        )
    if helped := [name for name in scope.shown.names[1:] if _helps(found[name, scope.pooling])]:
        sentences.append(f"It does help within {say.series(map(say.quoted, helped))}.")
    return sentences


def _helps(scaling: Scaling) -> bool:
    return scaling.nll.verdict == Verdict.BETTER


def _basis(scope: Scope) -> str:
    target = ", with every class counting equally" if scope.target_prior else ""
    if scope.has_own_fit:
        return f"Fitted on {say.quoted(scope.fit.name)}{target}."
    return f"Cross-fitted{target}: each fifth of the examples is scored at the temperature of the rest."


def _table(scope: Scope, found: Calibration) -> Table:
    rows = [
        [
            say.group_cell(scope, group, f"{pooling} pooling" if scope.n_models > 1 else ""),
            Cell(f"{scaling.temperature:.2f}", "" if scaling.status == "converged" else "no best fit"),
            say.change_cell(scaling.nll),
            Cell(say.percent(scaling.ece_before)),
            Cell(say.percent(scaling.ece_after)),
        ]
        for (group, pooling), scaling in found.items()
        if scope.n_models > 1 or pooling == scope.pooling
    ]
    return Table(
        f"What a temperature does, on examples that it was not fitted on.{say.families_shown(scope)}",
        ["Ensemble", "Temp.", "Change in NLL", "ECE before", "ECE after"],
        rows,
    )
