"""Which models are best, and which are amiss?"""

from ensemble_diag.analysis.findings.models import MOST_COMPARED, Fault, Model, Models
from ensemble_diag.analysis.findings.scope import Scope
from ensemble_diag.reporting.wording import phrases as say
from ensemble_diag.reporting.wording.sections import Answer, Cell, Table

_MARKS = {
    Fault.LEAKED: "suspiciously good",
    Fault.CHANCE: "at chance",
    Fault.PERMUTED: "classes mixed up",
    Fault.COPY: "a copy",
    Fault.HURTS: "weak",
}
_TERMS = {
    "Weight": "Its share of the recipe. In a stack, this sums up how far the output moves with the model's.",
    "Adds": "What the equal ensemble of the models would lose without it: above zero it helps, and below "
    "zero it hurts. A model with a close twin adds little.",
    "Bold": "The leader, and the models that cannot be told from it, after Holm's correction over all pairs.",
}


def write(scope: Scope, found: Models) -> Answer:
    leader, tied = found.ranked[0], sum(model.is_tied for model in found.ranked) - 1
    others = {0: "", 1: ", and one other ties with it"}.get(tied, f", and {tied:,} others tie with it")
    sentences = [text for fault in Fault for text in _faults(found, fault)] or [
        "No model looks weak, copied or suspicious."
    ]
    if any(Fault.HURTS in model.faults and model.weight for model in found.ranked):
        sentences.append("The recipe can still use a weak model, with a weight or a correction of its own.")
    picked = scope.store.models.index[scope.best_model]
    basis = (
        f"On {say.quoted(scope.fit.name)}, where choices are made, {say.quoted(picked)} leads."
        if picked != leader.name
        else ""
    )
    headline = f"{say.quoted(leader.name)} leads in {say.noun(scope, scope.goal.name)}{others}."
    return Answer(headline, sentences, basis, tables=[_table(scope, found)], terms=_TERMS)


def _faults(found: Models, fault: Fault) -> list[str]:
    if not (models := [model for model in found.ranked if fault in model.faults]):
        return []
    names, is_one = say.series(say.quoted(model.name) for model in models), len(models) == 1
    is_, about = (
        "is" if is_one else "are",
        say.series(dict.fromkeys(say.quoted(model.faults[fault]) for model in models)),
    )
    return [
        {
            Fault.LEAKED: f"{names} {is_} suspiciously good on {about}: did training see it?",
            Fault.CHANCE: f"{names} {is_} no more accurate than guessing: check the rows and classes.",
            Fault.PERMUTED: f"{names} {is_} worse than guessing on some classes: check the order of classes.",
            Fault.COPY: f"{names} {'is a copy' if is_one else 'are copies'} of {about}.",
            Fault.HURTS: f"{names} {is_} weak: {'it' if is_one else 'each'} makes an equal average worse.",
        }[fault]
    ]


def _table(scope: Scope, found: Models) -> Table:
    def row(model: Model) -> list[Cell]:
        name = Cell(model.name, ", ".join(_MARKS[fault] for fault in model.faults), model.is_tied)
        weight = [] if model.weight is None else [Cell(f"{model.weight:.3f}" if model.weight else "unused")]
        adds = Cell("") if model.adds is None else say.estimate_cell(model.adds, "+z.4f")
        return [name, say.estimate_cell(model.score, "z.3f"), *weight, adds]

    weight = [] if found.ranked[0].weight is None else ["Weight"]
    some = (
        f" What a model adds is found among the best {MOST_COMPARED}."
        if scope.n_models > MOST_COMPARED
        else ""
    )
    columns = ["Model", say.capital(say.noun(scope, scope.goal.name)), *weight, "Adds"]
    return Table(
        f"Every model on {say.quoted(scope.reference.name)}, from the best down.{some}",
        columns,
        [*map(row, found.ranked)],
    )
