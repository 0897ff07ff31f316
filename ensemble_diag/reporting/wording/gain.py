"""What does ensembling gain?"""

from ensemble_diag.analysis.findings.estimates import Changes, Verdict
from ensemble_diag.analysis.findings.gain import Gain, LoneModel, UnlabelledGain
from ensemble_diag.analysis.findings.scope import MEASURES, Lack, Scope
from ensemble_diag.poolings import PROB
from ensemble_diag.reporting.wording import phrases as say
from ensemble_diag.reporting.wording.sections import Answer, Cell, Table, unanswered
from ensemble_diag.store.floors import default_pooling

_TERMS = {
    "Ensemble": "Several models whose outputs are averaged into one prediction. The models are its members.",
    "NLL": "Negative log-likelihood, or log loss: it punishes confident mistakes hardest. Lower is better.",
    "Brier score": "The squared error of the probabilities, from 0 to 2. Lower is better.",
}
_UNLABELLED_TERMS = {name: _TERMS[name] for name in ("Ensemble", "NLL")}


def write(scope: Scope, found: Gain | UnlabelledGain | LoneModel) -> Answer:
    if isinstance(found, UnlabelledGain):
        return _unlabelled(scope, found)
    if isinstance(found, LoneModel):
        lacking = unanswered(Lack.SECOND_MODEL)
        alone = f"The model has {say.rate(found.accuracy)} accuracy and an NLL of {say.loss(found.nll)}."
        return Answer(lacking.headline, [alone, *lacking.sentences], is_given=False)

    changes, best = found.over_members["all"], found.over_best
    accuracy = changes["accuracy"]
    if scope.are_copies:
        alike = f"The models' predictions are all but identical, with {say.percent(accuracy.after)} accuracy."
        return Answer("Nothing that matters.", [alike])
    sentences = [
        f"Averaging the {say.AVERAGED[scope.pooling]} of {say.everyone(scope.n_models)} gives "
        f"{say.percent(accuracy.after)} accuracy, against "
        f"{say.percent(accuracy.before)} for the average model.",
        f"It {say.all_move(accuracy, changes['nll'])}.",
        f"Against the best single model, {say.quoted(found.best_model)}, it {say.moves(best['accuracy'])}.",
        *_families(found),
    ]
    headline = _headline(changes)
    if best["accuracy"].verdict == Verdict.WORSE:
        headline = (
            f"It is {-100 * best['accuracy'].value:.1f} points less accurate than the best model alone."
        )
    elif best["accuracy"].verdict == Verdict.BETTER:
        headline = f"{100 * best['accuracy'].value:.1f} points of accuracy over the best single model."
    elif accuracy.verdict == Verdict.BETTER:
        headline = f"{headline[:-1]}, but no clear gain over the best."
    terms = _TERMS | ({"Family": _family_term(scope)} if len(scope.groups) > 1 else {})
    return Answer(headline, sentences, _basis(scope), tables=[_table(scope, found)], terms=terms)


def _headline(changes: Changes) -> str:
    accuracy, nll = changes["accuracy"], changes["nll"]
    if accuracy.verdict == Verdict.BETTER:
        return f"{100 * accuracy.value:.1f} points of accuracy over the average model."
    if accuracy.verdict == Verdict.WORSE:
        return f"It loses {-100 * accuracy.value:.1f} points of accuracy to the average model."
    if nll.verdict == Verdict.BETTER:
        return "Better probabilities, with no clear gain in accuracy."
    if accuracy.verdict == nll.verdict == Verdict.NEGLIGIBLE:
        return "Nothing that matters."
    return "These data show no clear gain."


def _families(found: Gain) -> list[str]:
    gains = {name: changes["accuracy"] for name, changes in found.over_members.items() if name != "all"}
    if not gains:
        return []
    least, *_, most = sorted([*gains, *gains], key=lambda name: gains[name].value)
    if len(gains) == 1:
        return [f"Within the family {say.quoted(most)}, it {say.moves(gains[most])}."]
    return [
        f"Within a family the gain runs from {say.signed(gains[least])} for {say.quoted(least)} "
        f"to {say.signed(gains[most])} for {say.quoted(most)}."
    ]


def _basis(scope: Scope) -> str:
    best = f"best model (by {say.noun(scope, scope.goal.name)})"
    if default_pooling(scope.store) is PROB:
        chosen = f"Probabilities are averaged because some are exactly zero. The {best} was picked on"
    else:
        chosen = f"The pooling (by NLL) and the {best} were picked on"
    if scope.has_own_fit:
        return f"{chosen} {say.quoted(scope.fit.name)}."
    return f"{chosen} the scored examples, which is a little optimistic."


def _family_term(scope: Scope) -> str:
    return f"The models that share their {say.series(map(say.quoted, scope.family), most=8)}."


def _table(scope: Scope, found: Gain) -> Table:
    rows = []
    for name in scope.shown.names:
        changes = found.over_members[name]
        level = Cell(say.percent(changes["accuracy"].after), f"NLL {changes['nll'].after:.3f}")
        rows.append([say.group_cell(scope, name), level, *(say.change_cell(changes[m]) for m in MEASURES)])
    return Table(
        f"Each ensemble, and its change from the mean of its own members.{say.families_shown(scope)}",
        ["Ensemble", "Accuracy", "Change, points", "Change in NLL", "Change in Brier"],
        rows,
    )


def _unlabelled(scope: Scope, found: UnlabelledGain) -> Answer:
    sentences = [
        f"Averaging the logits of {say.everyone(scope.n_models)} gives an NLL {say.loss(found.diversity)} "
        "below that of the average model. This gain is the models' diversity, which does not depend on the "
        "true classes.",
        "The gain in accuracy, and whether the ensemble beats the best model, would need labels.",
    ]
    headline = f"{found.diversity.value:.3f} in NLL, whatever the labels are."
    return Answer(headline, sentences, terms=_UNLABELLED_TERMS)
