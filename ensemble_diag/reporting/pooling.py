"""Should a plain average take logits or probabilities? Every difference here is logit minus prob pooling."""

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

_MOST_SEEDS = 10  # At most this many of a family's models are left out in turn.
_TERMS = {
    "Logit pooling": "Average the raw scores, then take the softmax. One member can almost veto a class.",
    "Prob pooling": "Take each member's softmax, then average. No member can veto a class.",
    "Diversity": "How far the members' predictions lie from their logit average. It is exactly the NLL that "
    "logit pooling saves.",
    "Dependency": "How unevenly the members support the true class. It is exactly the NLL that prob pooling "
    "saves.",
}
_WINNERS = {Verdict.BETTER: "logit", Verdict.WORSE: "prob"}


@dataclass(frozen=True)
class _Retrained:
    """Differences over all ensembles of `size` out of `size + 1` models.

    Their intervals also cover the variation from retraining the models.
    """

    size: int
    changes: Changes


@dataclass(frozen=True)
class _Findings:
    differences: dict[str, Changes]  # By group.
    diversity: dict[str, float]
    dependency: dict[str, float]
    calibrated: Change | None  # The difference in NLL for all models, once each pooling has its temperature.
    retrained: dict[str, _Retrained]
    comparison: xr.Dataset

    @property
    def has_zeros(self) -> bool:
        return "floor_decides" in self.comparison

    def decided_by_floor(self, group: str) -> list[str]:
        """List the metrics whose winner depends on the floor under the members' exact zeros."""
        if not self.has_zeros:
            return []
        decided = self.comparison["floor_decides"].isel(split=0).sel(group=group)
        return decided["metric"].values[decided.values].tolist()

    @property
    def family_winners(self) -> set[str]:
        """The poolings that win in some family, after a Bonferroni correction over the families."""
        p_values = self.comparison["p_value"].isel(split=0).drop_sel(group="all").to_pandas()
        return {
            pooling
            for name, row in p_values.iterrows()
            for pooling, metrics in _wins(self.differences[name]).items()
            if row[metrics].min() < LEVEL / len(p_values)
        }


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    """Compare the two poolings for all models and for each family, and explain which wins."""
    if lack := scope.lack(MissingInput.SECOND_MODEL, MissingInput.LABELS):
        return lack
    if scope.are_copies:
        return Answer("It makes no difference.", ["The models are almost identical, so the poolings agree."])
    found = _find(scope)
    differences = say.series(map(say.differs, found.differences["all"].values()))
    sentences = [
        f"Compared with averaging probabilities, averaging logits is {differences}.",
        *_of_floor(found),
        *_reason(found),
        *_after_scaling(found),
        *_families(found),
    ]
    if isinstance(blend, Recommendation):
        sentences.append(_of_recipe(blend.recipe))
    tables = [_table(scope, found), _reason_table(scope, found)]
    if found.retrained:
        tables.append(_retrained_table(scope, found))
    figures = list(_figures(scope, found))
    return Answer(_headline(found), sentences, _basis(found), tables=tables, figures=figures, terms=_TERMS)


def _find(scope: Scope) -> _Findings:
    comparison = compare(scope.store, scope.groups, **scope.options)
    differences = by_group(scope, comparison, "prob")
    nll = scope.scores["nll"].to_pandas()
    diversity, dependency = ((nll["single"] - nll[name]).clip(0).to_dict() for name in ("logit", "prob"))
    calibrated = None
    if not scope.lack(MissingInput.EXAMPLES, MissingInput.GROUPS, MissingInput.MISTAKES):
        calibrated = across_floors(
            scope, scope.reference, _calibrated(scope), lambda store: _calibrated(replace(scope, store=store))
        )
    return _Findings(differences, diversity, dependency, calibrated, _retrained(scope), comparison)


def _calibrated(scope: Scope) -> Change:
    logit, prob = scope.calibrated["nll"].values[0]
    return Change.paired("nll", logit, prob, scope.design)


def _winner(change: Change) -> str | None:
    return _WINNERS.get(change.verdict)


def _wins(changes: Changes) -> dict[str, list[str]]:
    """List the metrics that each pooling wins, leaving out a pooling that wins none."""
    found: dict[str, list[str]] = {}
    for metric, change in changes.items():
        if pooling := _winner(change):
            found.setdefault(pooling, []).append(metric)
    return found


def _retrained(scope: Scope) -> dict[str, _Retrained]:
    """Compute intervals that cover retraining, by leaving out each model of a family in turn.

    This is done within families, because only there are the models repeated runs of one training method.
    """
    found = {}
    for name, members in [*scope.shown.items()][1 if scope.family else 0 :]:
        if len(seeds := list(members)[:_MOST_SEEDS]) >= 3:
            subsets = list(combinations(seeds, len(seeds) - 1))
            cells = compare(scope.store, subsets, by=[], **scope.options).isel(split=0, group=0)
            before = scope.scores.sel(pooling="prob", ensemble=name)
            found[name] = _Retrained(len(seeds) - 1, compared(scope, cells, before))
    return found


def _of_recipe(recipe: Recipe) -> str:
    if len(recipe.members) == 1:
        return "The recipe has one member, so it needs neither."
    if recipe.parts:
        return "The recipe need not choose: a stack fits its own way of pooling."
    return f"The recipe averages {say.AVERAGED[str(recipe.pooling)]}, and applies a temperature."


def _headline(found: _Findings) -> str:
    changes = found.differences["all"]
    won = _wins(changes)
    if len(won) == 2:
        sides = (f"{say.AVERAGED[pooling]} for {_named(won[pooling])}" for pooling in POOLINGS)
        return f"It depends on the metric: {', '.join(sides)}."
    dissent = found.family_winners - set(won)
    if not won and found.decided_by_floor("all"):
        return "The winner depends on the floor under the members' exact zeros."
    if not won:
        is_tie = all(change.verdict == Verdict.NEGLIGIBLE for change in changes.values())
        answer = "The difference is too small to matter" if is_tie else "These data cannot tell"
        if found.calibrated and (calibrated := _winner(found.calibrated)):
            return f"{answer} as they stand, but {say.AVERAGED[calibrated]} win once calibrated."
        return answer + (", except within some families." if dissent else ".")
    [(pooling, metrics)] = won.items()
    answer = f"{say.AVERAGED[pooling].capitalize()} are better"
    if all(changes[metric].is_slight for metric in metrics):
        answer += f" in {_named(metrics)}, but only slightly"
    elif "accuracy" not in metrics:
        answer += f" in {_named(metrics)}"
    if "accuracy" not in metrics and found.calibrated and _winner(found.calibrated) not in (None, pooling):
        return f"{answer}, unless you calibrate."
    return answer + (", though not in every family." if dissent else ".")


def _named(metrics: list[str]) -> str:
    return say.series(say.METRICS[name] for name in metrics)


def _of_floor(found: _Findings) -> list[str]:
    """Explain why some differences have no winner, however many examples there are."""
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


def _reason(found: _Findings) -> list[str]:
    diversity, dependency = (f"{term['all']:.3f}" for term in (found.diversity, found.dependency))
    if (won := _winner(found.differences["all"]["nll"])) is None:
        return []
    return [
        f"{say.AVERAGED[won].capitalize()} win in NLL because the members' diversity ({diversity}), which "
        f"logits save, is {'more' if won == 'logit' else 'less'} than their dependency ({dependency}), "
        "which probabilities save."
    ]


def _after_scaling(found: _Findings) -> list[str]:
    """Mention temperature scaling if it changes the winner."""
    after = found.calibrated
    if after is None or _winner(after) == _winner(found.differences["all"]["nll"]):
        return []
    return [f"Once each pooling has its own temperature, averaging logits is {say.differs(after)}."]


def _families(found: _Findings) -> list[str]:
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
        if names := [name for name, changes in families.items() if _winner(changes[metric]) == pooling]:
            where = (
                say.series(map(say.quoted, names))
                if len(names) <= 2
                else f"{len(names):,} of {len(families):,}"
            )
            parts.append(f"{say.AVERAGED[pooling]} in {where}")
    return f"favours {', and '.join(parts)}" if parts else "favours neither"


def _basis(found: _Findings) -> str:
    """Say how many of the clear differences stay clear when the intervals also cover retraining."""
    if not found.retrained or math.isnan(found.differences["all"]["nll"].low):
        return ""
    pairs = [
        (found.differences[name][metric], again.changes[metric])
        for name, again in found.retrained.items()
        for metric in MEASURES
    ]
    held = [_winner(again) == _winner(first) for first, again in pairs if _winner(first)]
    if not held:
        return ""
    what = "clear difference" if len(held) == 1 else f"{len(held)} clear differences"
    what = f"the {what}{'' if 'all' in found.retrained else ' within families'}"
    if len(held) == 1:
        outcome = f"{what} {'remains' if held[0] else 'is no longer clear'}"
    else:
        outcome = f"{sum(held) or 'none'} of {what} {'remains' if sum(held) <= 1 else 'remain'}"
        outcome = f"{what} remain" if all(held) else outcome
    return f"With intervals that also cover retraining the models, {outcome}."


_COLUMNS = ["Ensemble", "Accuracy, points", "NLL", "Brier score"]


def _table(scope: Scope, found: _Findings) -> ReportTable:
    return ReportTable(
        f"Averaging logits, compared with averaging probabilities.{say.families_shown(scope)}",
        _COLUMNS,
        [[say.group_cell(scope, name), *_cells(found.differences[name])] for name in scope.shown.names],
    )


def _retrained_table(scope: Scope, found: _Findings) -> ReportTable:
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


def _reason_table(scope: Scope, found: _Findings) -> ReportTable:
    rows = [
        [
            say.group_cell(scope, name),
            Cell(f"{found.diversity[name]:.3f}"),
            Cell(f"{found.dependency[name]:.3f}"),
        ]
        for name in scope.shown.names
    ]
    return ReportTable(
        "The NLL that each pooling saves. Logit wins in NLL exactly when diversity is the larger."
        + (" Both depend on the floor under the members' exact zeros." if found.has_zeros else ""),
        ["Ensemble", "Diversity (logit)", "Dependency (prob)"],
        rows,
    )


def _figures(scope: Scope, found: _Findings) -> Iterator[Figure]:
    if len(scope.groups) > 1 and scope.reference.n_examples >= FEW:  # A single interval needs no figure.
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
