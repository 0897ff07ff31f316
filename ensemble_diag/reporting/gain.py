"""What ensembling gains over a single model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from ensemble_diag import plot
from ensemble_diag.analysis.comparison import compare
from ensemble_diag.analysis.decomposition import decompose
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.poolings import PROB
from ensemble_diag.reporting import wording as say
from ensemble_diag.reporting.answers import Answer, Cell, ReportTable, unanswered
from ensemble_diag.reporting.estimates import Change, Changes, ReportedValue, Verdict
from ensemble_diag.reporting.images import Figure
from ensemble_diag.reporting.models import heat_map, unlabelled_likeness
from ensemble_diag.reporting.recommendation import Recommendation
from ensemble_diag.reporting.scope import MEASURES, MissingInput, Scope, changes, ensemble_scores, mean_scores
from ensemble_diag.store.floors import default_pooling, has_zeros

QUESTION = "What does plain averaging gain?"


@dataclass(frozen=True)
class Gain:
    over_members: dict[str, Changes]  # by group
    best_model: str  # on the fit split
    over_best: Changes
    comparison: xr.Dataset


@dataclass(frozen=True)
class UnlabelledGain:
    """Logit pooling lowers the members' NLL by their diversity, whatever the labels are."""

    diversity: ReportedValue


@dataclass(frozen=True)
class LoneModel:
    accuracy: ReportedValue
    nll: ReportedValue


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    found = find(scope)
    if isinstance(found, MissingInput):
        return found
    return replace(write(scope, found), figures=list(_figures(scope, found)))


def find(scope: Scope) -> Gain | UnlabelledGain | LoneModel | MissingInput:
    if scope.lack(MissingInput.LABELS):
        if lack := scope.lack(MissingInput.SECOND_MODEL):
            return lack
        # Only logit pooling has a gain that needs no labels, and the floor under a zero would decide it.
        return MissingInput.LABELS if has_zeros(scope.reference) else _unlabelled(scope)
    everyone = ensemble_scores(scope, scope.pooling)
    if scope.lack(MissingInput.SECOND_MODEL):
        return LoneModel(
            ReportedValue.of_rate(everyone["accuracy"], scope.design),
            ReportedValue.of_mean(everyone["nll"], scope.design),
        )

    comparison = compare(scope.store, scope.groups, baseline="single", pooling=scope.pooling, **scope.options)
    best = scope.best_model
    over_best = changes(scope, everyone, mean_scores(scope, Predictors.alone(np.array([best]))))
    return Gain(by_group(scope, comparison, "single"), scope.store.models.index[best], over_best, comparison)


def by_group(scope: Scope, comparison: xr.Dataset, before: str) -> dict[str, Changes]:
    """A comparison of groups with their own scores under the pooling `before`."""
    cells, levels = comparison.isel(split=0), scope.scores.sel(pooling=before)
    return {
        group: compared(scope, cells.sel(group=group), levels.sel(ensemble=group))
        for group in comparison["group"].values
    }


def compared(scope: Scope, cells: xr.Dataset, before: xr.Dataset) -> Changes:
    size = scope.reference.n_examples
    return {name: Change.compared(cells.sel(metric=name), before[name].item(), size) for name in MEASURES}


def _unlabelled(scope: Scope) -> UnlabelledGain:
    result = decompose(scope.store, scope.groups[:1], family=[], per="example", **scope.options)
    return UnlabelledGain(ReportedValue.of_mean(result["diversity"].values.ravel(), scope.design))


_TERMS = {
    "Ensemble": "Several models whose outputs are averaged into one prediction. The models are its members.",
    "NLL": "Negative log-likelihood, or log loss: it punishes confident mistakes hardest. Lower is better.",
    "Brier score": "The squared error of the probabilities, from 0 to 2. Lower is better.",
}
_UNLABELLED_TERMS = {name: _TERMS[name] for name in ("Ensemble", "NLL")}


def write(scope: Scope, found: Gain | UnlabelledGain | LoneModel) -> Answer:
    if isinstance(found, UnlabelledGain):
        return _describe_unlabelled(scope, found)
    if isinstance(found, LoneModel):
        lacking = unanswered(MissingInput.SECOND_MODEL)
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


def _table(scope: Scope, found: Gain) -> ReportTable:
    rows = []
    for name in scope.shown.names:
        changes = found.over_members[name]
        level = Cell(say.percent(changes["accuracy"].after), f"NLL {changes['nll'].after:.3f}")
        rows.append([say.group_cell(scope, name), level, *(say.change_cell(changes[m]) for m in MEASURES)])
    return ReportTable(
        f"Each ensemble, and its change from the mean of its own members.{say.families_shown(scope)}",
        ["Ensemble", "Accuracy", "Change, points", "Change in NLL", "Change in Brier"],
        rows,
    )


def _describe_unlabelled(scope: Scope, found: UnlabelledGain) -> Answer:
    sentences = [
        f"Averaging the logits of {say.everyone(scope.n_models)} gives an NLL {say.loss(found.diversity)} "
        "below that of the average model. This gain is the models' diversity, which does not depend on the "
        "true classes.",
        "The gain in accuracy, and whether the ensemble beats the best model, would need labels.",
    ]
    headline = f"{found.diversity.value:.3f} in NLL, whatever the labels are."
    return Answer(headline, sentences, terms=_UNLABELLED_TERMS)


def _figures(scope: Scope, found: object) -> Iterator[Figure]:
    if isinstance(found, Gain):
        yield _decomposition(scope)
    elif scope.n_models > 1:
        yield heat_map(scope, unlabelled_likeness(scope), "just")


def _decomposition(scope: Scope) -> Figure:
    """A model that is alone in its family has no variance, so `all` is then left out, or made one family."""
    groups, family = scope.shown, scope.family
    if len(groups) == 1:
        family = []
    elif scope.groups.sizes[1:].sum() < scope.n_models:
        groups = groups[1:]
    return Figure(
        "Where the loss comes from",
        f"Bias is the NLL that {'the models of a family' if family else 'the models'} share, and variance "
        "what one of them loses beyond it. The gap is what pooling wins back.",
        plot.decomposition,
        decompose(scope.store, groups, family=family, **scope.options),
        {"pooling": scope.pooling},
    )
