"""Logit pooling against prob pooling. Every change here is logit minus prob."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

import xarray as xr

from ensemble_diag import plot
from ensemble_diag.analysis.comparison import compare
from ensemble_diag.analysis.decomposition import decompose
from ensemble_diag.analysis.inference import LEVEL
from ensemble_diag.recipes import Recipe
from ensemble_diag.reporting import wording as say
from ensemble_diag.reporting.answers import Answer, Cell, ReportTable
from ensemble_diag.reporting.estimates import FEW, Change, Changes, Verdict
from ensemble_diag.reporting.gain import by_group, compared
from ensemble_diag.reporting.images import Figure
from ensemble_diag.reporting.recommendation import Recommendation
from ensemble_diag.reporting.scope import (
    MEASURES,
    MOST_FAMILIES,
    POOLINGS,
    MissingInput,
    Scope,
    across_floors,
)

QUESTION = "In a plain average, logits or probabilities?"

_MOST_SEEDS = 10  # of a family, that are left out in turn
_WINNERS = {Verdict.BETTER: "logit", Verdict.WORSE: "prob"}


@dataclass(frozen=True)
class Retrained:
    """All ensembles of `size` among `size + 1` of a family's models: the intervals cover their training."""

    size: int
    changes: Changes


@dataclass(frozen=True)
class PoolingFindings:
    differences: dict[str, Changes]  # by group
    diversity: dict[str, float]
    dependency: dict[str, float]
    calibrated: Change | None  # in the NLL of all models, each pooling at its own temperature
    retrained: dict[str, Retrained]
    comparison: xr.Dataset

    @property
    def has_zeros(self) -> bool:
        return "floor_decides" in self.comparison

    def decided_by_floor(self, group: str) -> list[str]:
        """The metrics in which the winner depends on the floor under the members' exact zeros."""
        if not self.has_zeros:
            return []
        decided = self.comparison["floor_decides"].isel(split=0).sel(group=group)
        return decided["metric"].values[decided.values].tolist()

    @property
    def family_winners(self) -> set[str]:
        """The poolings that win in some family, by more than the luckiest of so many families would."""
        p_values = self.comparison["p_value"].isel(split=0).drop_sel(group="all").to_pandas()
        return {
            pooling
            for name, row in p_values.iterrows()
            for pooling, metrics in wins(self.differences[name]).items()
            if row[metrics].min() < LEVEL / len(p_values)
        }


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    made = blend if isinstance(blend, Recommendation) else None
    found = find(scope)
    if isinstance(found, MissingInput):
        return found
    return replace(write(scope, found, made), figures=list(_figures(scope, found)))


def find(scope: Scope) -> PoolingFindings | MissingInput:
    if lack := scope.lack(MissingInput.SECOND_MODEL, MissingInput.LABELS):
        return lack
    comparison = compare(scope.store, scope.groups, **scope.options)
    differences = by_group(scope, comparison, "prob")
    nll = scope.scores["nll"].to_pandas()
    diversity, dependency = ((nll["single"] - nll[name]).clip(0).to_dict() for name in ("logit", "prob"))
    calibrated = None
    if not scope.lack(MissingInput.EXAMPLES, MissingInput.GROUPS, MissingInput.MISTAKES):
        calibrated = across_floors(
            scope, scope.reference, _calibrated(scope), lambda store: _calibrated(replace(scope, store=store))
        )
    return PoolingFindings(differences, diversity, dependency, calibrated, _retrained(scope), comparison)


def _calibrated(scope: Scope) -> Change:
    logit, prob = scope.calibrated["nll"].values[0]
    return Change.paired("nll", logit, prob, scope.design)


def winner(change: Change) -> str | None:
    return _WINNERS.get(change.verdict)


def wins(changes: Changes) -> dict[str, list[str]]:
    """The metrics that each pooling wins, for those that win any."""
    found: dict[str, list[str]] = {}
    for metric, change in changes.items():
        if pooling := winner(change):
            found.setdefault(pooling, []).append(metric)
    return found


def _retrained(scope: Scope) -> dict[str, Retrained]:
    """Only within a family are the models draws from one way of training."""
    found = {}
    for name, members in [*scope.shown.items()][1 if scope.family else 0 :]:
        if len(seeds := list(members)[:_MOST_SEEDS]) >= 3:
            subsets = list(combinations(seeds, len(seeds) - 1))
            cells = compare(scope.store, subsets, by=[], **scope.options).isel(split=0, group=0)
            before = scope.scores.sel(pooling="prob", ensemble=name)
            found[name] = Retrained(len(seeds) - 1, compared(scope, cells, before))
    return found


_TERMS = {
    "Logit pooling": "Average the raw scores, then take the softmax. One member can all but veto a class.",
    "Prob pooling": "Take each member's softmax, then average. No member can veto a class.",
    "Diversity": "How far the members' predictions lie from their logit average. It is exactly the NLL that "
    "logit pooling saves.",
    "Dependency": "How unevenly the members back the true class. It is exactly the NLL that prob pooling "
    "saves.",
}


def write(scope: Scope, found: PoolingFindings, blend: Recommendation | None) -> Answer:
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


def _headline(found: PoolingFindings) -> str:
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


def _of_floor(found: PoolingFindings) -> list[str]:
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


def _reason(found: PoolingFindings) -> list[str]:
    diversity, dependency = (f"{term['all']:.3f}" for term in (found.diversity, found.dependency))
    if (won := winner(found.differences["all"]["nll"])) is None:
        return []
    return [
        f"{say.AVERAGED[won].capitalize()} win in NLL because the members' diversity ({diversity}), which "
        f"logits save, is {'more' if won == 'logit' else 'less'} than their dependency ({dependency}), "
        "which probabilities save."
    ]


def _after_scaling(found: PoolingFindings) -> list[str]:
    """Worth a sentence only where it changes the answer."""
    after = found.calibrated
    if after is None or winner(after) == winner(found.differences["all"]["nll"]):
        return []
    return [f"Once each pooling has its own temperature, averaging logits {say.moves(after)}."]


def _families(found: PoolingFindings) -> list[str]:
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


def _basis(found: PoolingFindings) -> str:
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


def _table(scope: Scope, found: PoolingFindings) -> ReportTable:
    return ReportTable(
        "Logit minus prob pooling, for these very models. Logit wins where accuracy is above zero, or a loss "
        f"below it.{say.families_shown(scope)}",
        _COLUMNS,
        [[say.group_cell(scope, name), *_cells(found.differences[name])] for name in scope.shown.names],
    )


def _retrained_table(scope: Scope, found: PoolingFindings) -> ReportTable:
    return ReportTable(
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


def _reason_table(scope: Scope, found: PoolingFindings) -> ReportTable:
    rows = []
    for name in scope.shown.names:
        won = winner(found.differences[name]["nll"])
        terms = {"logit": found.diversity[name], "prob": found.dependency[name]}
        cells = [Cell(f"{value:.3f}", strong=pooling == won) for pooling, value in terms.items()]
        rows.append([say.group_cell(scope, name), *cells])
    return ReportTable(
        "Why: the NLL that each pooling saves. Logit wins in NLL exactly when diversity is the larger."
        + (" Both depend on the floor under the members' exact zeros." if found.has_zeros else ""),
        ["Ensemble", "Diversity (logit)", "Dependency (prob)"],
        rows,
    )


def _figures(scope: Scope, found: PoolingFindings) -> Iterator[Figure]:
    if len(scope.groups) > 1 and scope.reference.n_examples >= FEW:  # a lone interval needs no figure
        shown = found.comparison.sel(group=scope.shown.names)
        for metric, side in (("accuracy", "right"), ("nll", "left")):
            yield Figure(
                f"Logit minus prob pooling, in {say.METRICS[metric]}",
                f"Logit wins to the {side} of zero. Colour marks an interval that excludes zero, however "
                "small the difference.",
                plot.intervals,
                shown,
                {"metric": metric},
            )
    yield Figure(
        "What each pooling saves, class by class",
        "For all the models together. Logit pooling has the lower NLL on a class where diversity lies above "
        "dependency.",
        plot.class_diversity,
        decompose(scope.store, scope.groups[:1], family=[], per="class", **scope.options),
    )
