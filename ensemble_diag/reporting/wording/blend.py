"""What should be shipped?"""

import shlex

from ensemble_diag.analysis.findings.blend import Blend
from ensemble_diag.analysis.findings.estimates import Verdict
from ensemble_diag.analysis.findings.scope import MEASURES, SKEWED, Scope, is_balanced
from ensemble_diag.reporting.wording import phrases as say
from ensemble_diag.reporting.wording.sections import Answer, Cell, Table

_SLIGHT_TAU, _SLIGHT_TEMPERATURE = 0.1, 1.15
_OTHER_POOLING = " Its pooling is judged with the fit in place, so it can differ from the answers above."
_TERMS = {
    "Recipe": "Members are added one at a time, repeats allowed, to lower the NLL. The weights count the "
    "repeats. Where a few examples could sway that search, it must clearly beat equal weights to be used. "
    "A temperature is then fitted to the blend.",
}
_TAU = {
    "Tau": "How far the prediction is moved towards the rare classes: 0 is not at all, and 1 undoes the "
    "training frequencies in full."
}


def write(scope: Scope, found: Blend) -> Answer:
    recipe, changes = found.recipe, found.over_average
    rival = (
        "the model as it is" if scope.n_models == 1 else "the plain average of every model's probabilities"
    )
    # A temperature alone cannot change accuracy.
    told = ["nll"] if scope.n_models == 1 and not recipe.tau else ["accuracy", "nll"]
    sentences = [
        f"{_description(scope, found)}.",
        f"That gives {say.percent(changes['accuracy'].after)} accuracy "
        f"and an NLL of {changes['nll'].after:.3f}.",
        f"Against {rival}, it {say.all_move(*(changes[metric] for metric in told))}.",
        *_target(scope),
    ]
    return Answer(
        _headline(scope, found),
        sentences,
        _basis(scope)
        + (_OTHER_POOLING if len(recipe.members) > 1 and recipe.pooling != scope.pooling else ""),
        _code(scope, found),
        [_score_table(scope, found), _weight_table(found)],
        _TERMS | (_TAU if recipe.tau else {}),
    )


def _headline(scope: Scope, found: Blend) -> str:
    recipe, count = found.recipe, len(found.recipe.members)
    verdicts = {found.over_average[metric].verdict for metric in ("accuracy", "nll")}
    if Verdict.BETTER not in verdicts:
        plain = "The model as it is" if scope.n_models == 1 else "The plain average of probabilities"
        outcome = "does worse" if Verdict.WORSE in verdicts else "brings no clear gain"
        return f"{plain}: a fitted recipe {outcome}."
    what = f"The averaged {say.AVERAGED[str(recipe.pooling)]} of {count:,} models"
    if count == 1:
        what = f"{say.quoted(recipe.members[0])} alone"
    fitted = {
        "calibrated": max(recipe.temperature, 1 / recipe.temperature) > _SLIGHT_TEMPERATURE,
        "tilted towards the rare classes": recipe.tau > _SLIGHT_TAU,
    }
    if any(fitted.values()):
        what += f", {say.series(words for words, holds in fitted.items() if holds)}"
    return f"{what}{', though one metric suffers' if Verdict.WORSE in verdicts else ''}."


def _description(scope: Scope, found: Blend) -> str:
    recipe, count = found.recipe, len(found.recipe.members)
    settings = f"at temperature {recipe.temperature:.2f}"
    if recipe.tau:
        settings += f" and tau {recipe.tau:.2f}".replace("-", say.MINUS)
    if count == 1:
        return f"The recipe uses {say.quoted(recipe.members[0])} {settings}"
    members = say.everyone(count) if count == scope.n_models else f"{count} of the {scope.n_models:,} models"
    weights = "equal" if len(set(recipe.weights)) == 1 else "fitted"
    outputs = say.AVERAGED[str(recipe.pooling)]
    return f"The recipe averages the {outputs} of {members} with {weights} weights, {settings}"


def _target(scope: Scope) -> list[str]:
    scored, fitted = say.quoted(scope.reference.name), say.quoted(scope.fit.name)
    if scope.target_prior:
        skewed = "the training set" if scope.skew >= SKEWED else fitted
        return [
            f"It aims at equally common classes, as in {scored} and unlike {skewed}. If your future data "
            "have another mix, give it as target_prior."
        ]
    if scope.skew < SKEWED:
        return []
    advice = "If every class matters equally, add target_prior='uniform'."
    if is_balanced(scope.reference):
        advice = "An adjustment for rare classes would need every training count to be above zero."
    return [f"It aims at the class mix of {fitted}. {advice}"]


def _basis(scope: Scope) -> str:
    scored = say.quoted(scope.reference.name)
    if scope.has_own_fit:
        return f"Chosen and fitted on {say.quoted(scope.fit.name)}, and scored on {scored}."
    return (
        f"The recipe is fitted on all of {scored}. The scores are cross-fitted: each half of the examples is "
        "scored by a recipe made from the other half only, which tends to understate the gain."
    )


def _code(scope: Scope, found: Blend) -> list[str]:
    keywords = ", ".join(f"{name}={value!r}" for name, value in found.options.items())
    if scope.left_out:  # the command cannot leave models out
        kept = f"store.sel(model=store.models.index.drop({scope.left_out!r}))"
        return [f"recipe = ed.select({kept}, {keywords})"]
    flags = " ".join(
        f"--{name.replace('_', '-')} {shlex.quote(str(value))}" for name, value in found.options.items()
    )
    return [f"recipe = ed.select(store, {keywords})", f"ensemble-diag select STORE {flags} -o recipe.json"]


def _score_table(scope: Scope, found: Blend) -> Table:
    changes = [found.over_average[metric] for metric in MEASURES]

    def levels(accuracy: float, *losses: float) -> list[Cell]:
        return [Cell(say.percent(accuracy)), *(Cell(f"{loss:.3f}") for loss in losses)]

    rows = [
        [Cell("as it is" if scope.n_models == 1 else "plain average"), *levels(*(c.before for c in changes))],
        [Cell("recipe"), *levels(*(change.after for change in changes))],
        [Cell("change"), *map(say.change_cell, changes)],
    ]
    caption = "Scores on examples that took no part in the choice or the fit."
    return Table(caption, ["Predictor", "Accuracy", "NLL", "Brier score"], rows)


def _weight_table(found: Blend) -> Table:
    """Models of one weight share a row, so that an equal blend of many is not a long table."""
    by_weight: dict[float, list[str]] = {}
    for member, weight in zip(found.recipe.members, found.recipe.weights, strict=True):
        by_weight.setdefault(weight, []).append(member)
    rows = [
        [Cell(say.series(by_weight[weight], most=25)), Cell(f"{weight:.3f}")]
        for weight in sorted(by_weight, reverse=True)
    ]
    return Table("The recipe's members.", ["Models", "Weight of each"], rows)
