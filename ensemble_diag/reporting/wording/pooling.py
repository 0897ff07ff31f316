"""Average logits or probabilities?"""

import math

from ensemble_diag.analysis.findings.blend import Blend
from ensemble_diag.analysis.findings.estimates import Changes, Verdict
from ensemble_diag.analysis.findings.pooling import Pooling, winner, wins
from ensemble_diag.analysis.findings.scope import MEASURES, MOST_FAMILIES, POOLINGS, Scope
from ensemble_diag.recipes import Recipe
from ensemble_diag.reporting.wording import phrases as say
from ensemble_diag.reporting.wording.sections import Answer, Cell, Table

_TERMS = {
    "Logit pooling": "Average the raw scores, then take the softmax. One member can all but veto a class.",
    "Prob pooling": "Take each member's softmax, then average. No member can veto a class.",
    "Diversity": "How far the members' predictions lie from their logit average. It is exactly the NLL that "
    "logit pooling saves.",
    "Dependency": "How unevenly the members back the true class. It is exactly the NLL that prob pooling "
    "saves.",
}


def write(scope: Scope, found: Pooling, blend: Blend | None) -> Answer:
    if scope.are_copies:
        return Answer("It makes no difference.", ["The models are all but identical, so the poolings agree."])
    changes = found.differences["all"]
    sentences = [
        f"Averaging logits in place of probabilities {say.all_move(*changes.values())}.",
        *_of_floor(found),
        *_reason(found),
        *_after_scaling(found),
        *_families(found),
        *([_of_recipe(blend.recipe)] if blend else []),
    ]
    tables = [_table(scope, found), _reason_table(scope, found)]
    if found.retrained:
        tables.append(_retrained_table(scope, found))
    return Answer(_headline(found), sentences, _basis(found), tables=tables, terms=_TERMS)


def _of_recipe(recipe: Recipe) -> str:
    if len(recipe.members) == 1:
        return "The recipe has one member, so it needs neither."
    if recipe.parts:
        return "The recipe need not choose: its stack draws on both."
    return f"The recipe averages {say.AVERAGED[str(recipe.pooling)]}, as chosen with a temperature in place."


def _headline(found: Pooling) -> str:
    changes = found.differences["all"]
    won = wins(changes)
    if len(won) == 2:
        sides = (f"{say.AVERAGED[pooling]} for {_named(won[pooling])}" for pooling in POOLINGS)
        return f"It depends on the metric: {', '.join(sides)}."
    dissent = found.family_winners - set(won)
    if not won and found.decided_by_floor("all"):
        return "Inconclusive: the winner depends on the floor under the members' exact zeros."
    if not won:
        is_tie = all(change.verdict == Verdict.NEGLIGIBLE for change in changes.values())
        answer = "The difference is too small to matter" if is_tie else "These data cannot tell"
        if found.calibrated and (calibrated := winner(found.calibrated)):
            return f"{answer} as they stand, but {say.AVERAGED[calibrated]} win once calibrated."
        return answer + (", except within some families." if dissent else ".")
    [(pooling, metrics)] = won.items()
    answer = say.AVERAGED[pooling].capitalize()
    if all(say.is_slight(changes[metric]) for metric in metrics):
        answer += f", for a slightly better {_named(metrics)}"
    elif "accuracy" not in metrics:
        answer += f", for a better {_named(metrics)}"
    if "accuracy" not in metrics and found.calibrated and winner(found.calibrated) not in (None, pooling):
        return f"{answer}, unless you calibrate."
    return answer + (", though not in every family." if dissent else ".")


def _named(metrics: list[str]) -> str:
    return say.series(say.METRICS[name] for name in metrics)


def _of_floor(found: Pooling) -> list[str]:
    """Why some differences have no winner, however many examples there are."""
    if metrics := found.decided_by_floor("all"):
        where = f"In {_named(metrics)}"
    elif groups := [name for name in found.differences if found.decided_by_floor(name)]:
        where = f"For {say.series(map(say.quoted, groups))}"
    else:
        return []
    return [
        f"{where} the comparison is inconclusive, because it depends on the floor to which the members' "
        "exact zeros are raised; the intervals span the reasonable floors. Averaging probabilities needs no "
        "floor, so it is the safer choice."
    ]


def _reason(found: Pooling) -> list[str]:
    diversity, dependency = (f"{term['all']:.3f}" for term in (found.diversity, found.dependency))
    if (won := winner(found.differences["all"]["nll"])) is None:
        return []
    return [
        f"{say.AVERAGED[won].capitalize()} win in NLL because the members' diversity ({diversity}), which "
        f"logits save, is {'more' if won == 'logit' else 'less'} than their dependency ({dependency}), "
        "which probabilities save."
    ]


def _after_scaling(found: Pooling) -> list[str]:
    """Worth a sentence only where it changes the answer."""
    after = found.calibrated
    if after is None or winner(after) == winner(found.differences["all"]["nll"]):
        return []
    return [f"Once each pooling has its own temperature, averaging logits {say.moves(after)}."]


def _families(found: Pooling) -> list[str]:
    families = {name: changes for name, changes in found.differences.items() if name != "all"}
    if not families:
        return []
    sentences = [f"Within families, accuracy {_tally(families, 'accuracy')}; NLL {_tally(families, 'nll')}."]
    if len(families) > MOST_FAMILIES:
        sentences.append("Chance alone can produce a winner in about one family in twenty.")
    return sentences


def _tally(families: dict[str, Changes], metric: str) -> str:
    parts = []
    for pooling in POOLINGS:
        if names := [name for name, changes in families.items() if winner(changes[metric]) == pooling]:
            where = (
                say.series(map(say.quoted, names))
                if len(names) <= 2
                else f"{len(names):,} of {len(families):,}"
            )
            parts.append(f"{say.AVERAGED[pooling]} in {where}")
    return f"favours {', and '.join(parts)}" if parts else "favours neither"


def _basis(found: Pooling) -> str:
    if not found.retrained or math.isnan(found.differences["all"]["nll"].low):
        return ""
    pairs = [
        (found.differences[name][metric], again.changes[metric])
        for name, again in found.retrained.items()
        for metric in MEASURES
    ]
    held = [winner(again) == winner(first) for first, again in pairs if winner(first)]
    if not held:
        return ""
    what = "clear difference" if len(held) == 1 else f"{len(held)} clear differences"
    what = f"the {what}{'' if 'all' in found.retrained else ' within families'}"
    if len(held) == 1:
        outcome = f"{what} {'remains' if held[0] else 'is no longer clear'}"
    else:
        outcome = f"{sum(held) or 'none'} of {what} {'remains' if sum(held) == 1 else 'remain'}"
        outcome = f"{what} remain" if all(held) else outcome
    return f"With intervals that also cover retraining the models, {outcome}."


_COLUMNS = ["Ensemble", "Accuracy, points", "NLL", "Brier score"]


def _table(scope: Scope, found: Pooling) -> Table:
    return Table(
        "Logit minus prob pooling, for these very models. Logit wins where accuracy is above zero, or a loss "
        f"below it.{say.families_shown(scope)}",
        _COLUMNS,
        [[say.group_cell(scope, name), *_cells(found.differences[name])] for name in scope.shown.names],
    )


def _retrained_table(scope: Scope, found: Pooling) -> Table:
    return Table(
        "The same, with intervals that also cover retraining. Each model is left out in turn, and the "
        "models are taken as draws from one way of training.",
        _COLUMNS,
        [
            [
                say.group_cell(scope, name, f"each {again.size} of {again.size + 1} models"),
                *_cells(again.changes),
            ]
            for name, again in found.retrained.items()
        ],
    )


def _cells(changes: Changes) -> list[Cell]:
    return [say.change_cell(changes[metric]) for metric in MEASURES]


def _reason_table(scope: Scope, found: Pooling) -> Table:
    rows = []
    for name in scope.shown.names:
        won = winner(found.differences[name]["nll"])
        terms = {"logit": found.diversity[name], "prob": found.dependency[name]}
        cells = [Cell(f"{value:.3f}", strong=pooling == won) for pooling, value in terms.items()]
        rows.append([say.group_cell(scope, name), *cells])
    return Table(
        "Why: the NLL that each pooling saves. Logit wins in NLL exactly when diversity is the larger."
        + (" Both depend on the floor under the members' exact zeros." if found.has_zeros else ""),
        ["Ensemble", "Diversity (logit)", "Dependency (prob)"],
        rows,
    )
