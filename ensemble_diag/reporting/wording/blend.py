"""What should be shipped?"""

from ensemble_diag._messages import counted
from ensemble_diag.analysis.findings.blend import AVERAGE, BEST, Blend
from ensemble_diag.analysis.findings.estimates import Verdict
from ensemble_diag.analysis.findings.scope import SKEWED, Scope
from ensemble_diag.recipes import Recipe
from ensemble_diag.reporting.wording import phrases as say
from ensemble_diag.reporting.wording.sections import Answer, Cell, Table

_TERMS = {
    "Recipe": "Which models to run, and how to combine their outputs: one small JSON file.",
    "Stack": "A mixture of blends, from the plain average to regressions on the members' probabilities. "
    "It is used only if it beats the simpler ones on held-out folds.",
    "NLL": "Negative log-likelihood, or log loss: it punishes confident mistakes hardest. Lower is better.",
}


def write(scope: Scope, found: Blend) -> Answer:
    goal, scored = scope.goal.name, say.quoted(scope.reference.name)
    where = f"On {scored}, which it never saw," if scope.has_own_fit else f"Cross-fitted on {scored},"
    levels = say.series(
        f"{say.noun(scope, name)} {say.level(name, each)}" for name, each in found.scores.items()
    )
    sentences = [f"{where} it gets {levels}."]
    for rival, words in _rivals(scope).items():
        sentences.append(f"Against {words}, it {say.moves(found.over[rival][goal], say.noun(scope, goal))}.")
    if scope.has_own_fit and any(each[goal].verdict == Verdict.WORSE for each in found.over.values()):
        sentences.append(
            f"So what was learnt on {say.quoted(scope.fit.name)} does not carry over. Check that the "
            f"two splits "
            "are alike, and fit on data like those you will meet before you ship it."
        )
    return Answer(
        f"Use {described(scope, found.recipe)}.",
        [*sentences, *_cheaper(scope, found)],
        " ".join([_basis(scope), *_target(scope)]),
        lead=_score_table(scope, found),
        terms={"Why this one": found.recipe.note} | _cheaper_term(found) | _TERMS,
    )


def described(scope: Scope, recipe: Recipe) -> str:
    count = len(recipe.members)
    members = (
        say.everyone(count) if count == scope.n_models else f"{count:,} of the {scope.n_models:,} models"
    )
    if count <= 3:
        members = say.series(map(say.quoted, recipe.members))
    if recipe.parts:
        return f"a stack of {members}" if count > 1 else f"{members}, recalibrated class by class"
    offsets = " and with offsets to the classes" if any(recipe.offsets) else ""
    fitted = f"at a temperature of {recipe.temperature:.2f}{offsets}"
    if count == 1:
        return f"{members} alone, {fitted}"
    average = "plain" if len(set(recipe.weights)) == 1 else "weighted"
    return f"the {average} average of the {say.AVERAGED[str(recipe.pooling)]} of {members}, {fitted}"


def _rivals(scope: Scope) -> dict[str, str]:
    if scope.n_models == 1:
        return {BEST: "the model as it is"}
    best = say.quoted(scope.store.models.index[scope.best_model])
    where = f" on {say.quoted(scope.fit.name)}" if scope.has_own_fit else ""
    return {
        BEST: f"the best single model{where}, {best}",
        AVERAGE: "the plain average of all the probabilities",
    }


def _cheaper(scope: Scope, found: Blend) -> list[str]:
    if (cheaper := found.cheaper) is None:
        return [] if found.frontier is None else ["No cheaper blend that was tried does as well."]
    cost = "" if scope.cost is None else f", at a cost of {cheaper.cost:g} in place of {found.cost:g}"
    what, moves = (
        described(scope, cheaper.recipe),
        say.moves(cheaper.change, say.noun(scope, scope.goal.name)),
    )
    if cheaper.change.verdict == Verdict.WORSE and scope.has_own_fit:
        return [
            f"The cheapest blend that came close on {say.quoted(scope.fit.name)} is {what}{cost}, but here "
            f"it {moves}."
        ]
    return [f"A cheaper blend ties with it: {what}{cost}. Using that {moves}."]


def _cheaper_term(found: Blend) -> dict[str, str]:
    if (cheaper := found.cheaper) is None:
        return {}
    members = say.series(map(say.quoted, cheaper.recipe.members), most=20)
    return {"The cheaper blend": f"What select gives for a budget of {cheaper.budget:g}. It uses {members}."}


def _target(scope: Scope) -> list[str]:
    scored, fitted = say.quoted(scope.reference.name), say.quoted(scope.fit.name)
    if scope.target_prior:
        skewed = "the training set" if scope.skew >= SKEWED else fitted
        return [f"It aims at equally common classes, as in {scored} and unlike {skewed}."]
    return (
        [f"It aims at the class mix of {fitted}."]
        if scope.skew >= SKEWED and scope.metric != "balanced_accuracy"
        else []
    )


def _basis(scope: Scope) -> str:
    scored = say.quoted(scope.reference.name)
    if scope.has_own_fit:
        return f"It was made on {say.quoted(scope.fit.name)} alone, so these scores are the file's own."
    return (
        f"The file is refitted on all of {scored}, so it has no held-out score of its own. The scores on "
        f"this page "
        "belong to recipes made the same way without each fold, which tends to understate the gain. The best "
        "single model was picked on the scored examples, which flatters it."
    )


def _score_table(scope: Scope, found: Blend) -> Table:
    count = len(found.recipe.members)
    rows = [
        [
            Cell("the recipe", counted(count, "model"), strong=True),
            *(Cell(say.number(name, each.value), strong=True) for name, each in found.scores.items()),
        ]
    ]
    names = {
        BEST: Cell(BEST, scope.store.models.index[scope.best_model]),
        AVERAGE: Cell(AVERAGE, counted(scope.n_models, "model")),
    }
    for rival in _rivals(scope):
        rows.append(
            [names[rival], *(Cell(say.number(name, each.before)) for name, each in found.over[rival].items())]
        )
    columns = ["Predictor", *(say.capital(say.noun(scope, name)) for name in found.scores)]
    return Table(
        f"Held-out scores on {say.quoted(scope.reference.name)}. The rivals are taken as they stand.",
        columns,
        rows,
    )
