"""What does plain averaging gain over a single model?"""

from dataclasses import replace

import numpy as np
import xarray as xr

from ensemble_diag import plot
from ensemble_diag.analysis.comparison import compare
from ensemble_diag.analysis.decomposition import decompose
from ensemble_diag.analysis.disagreement import pairwise
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.poolings import PROB
from ensemble_diag.reporting import wording as say
from ensemble_diag.reporting.answers import Answer, Cell, ReportTable, unanswered
from ensemble_diag.reporting.estimates import Change, Changes, ReportedValue, Verdict
from ensemble_diag.reporting.images import Figure
from ensemble_diag.reporting.models import MOST_MAPPED, heat_map
from ensemble_diag.reporting.recommendation import Recommendation
from ensemble_diag.reporting.scope import MEASURES, MissingInput, Scope, mean_scores
from ensemble_diag.store.floors import default_pooling, has_zeros

QUESTION = "What does plain averaging gain?"

_TERMS = {
    "Ensemble": "Several models whose outputs are averaged into one prediction. The models are its members.",
    "Brier score": "The squared error of the probabilities, from 0 to 2. Lower is better.",
}


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    """Compare the unweighted average of all models with its average member and with its best member."""
    if scope.lack(MissingInput.LABELS):
        if lack := scope.lack(MissingInput.SECOND_MODEL):
            return lack
        # Only the gain of logit pooling can be computed without labels. If there are exact zeros, that gain
        # would depend on the floor to which they are raised.
        return MissingInput.LABELS if has_zeros(scope.reference) else _without_labels(scope)
    if scope.lack(MissingInput.SECOND_MODEL):
        return _of_one_model(scope)

    comparison = compare(scope.store, scope.groups, baseline="single", pooling=scope.pooling, **scope.options)
    by_members = by_group(scope, comparison, "single")
    accuracy, nll = by_members["all"]["accuracy"], by_members["all"]["nll"]
    if scope.are_copies:
        alike = f"The models' predictions are almost identical, with {say.percent(accuracy.after)} accuracy."
        return Answer("It gains nothing that matters.", [alike])

    models, best = scope.store.models.index, scope.leaderboard["rank"].values.argmin()
    alone = mean_scores(scope, Predictors.alone(np.array([best])))
    over_best = Change.paired("accuracy", scope.average_scores["accuracy"], alone["accuracy"], scope.design)
    sentences = [
        f"Averaging the {say.AVERAGED[scope.pooling]} of {say.everyone(scope.n_models)} gives "
        f"{say.percent(accuracy.after)} accuracy, against {say.percent(accuracy.before)} for the average "
        "model.",
        f"That is {say.differs(accuracy)}, and {say.differs(nll)}.",
        f"Compared with the leading model, {say.quoted(models[best])}, it is {say.differs(over_best)}.",
        *_families(by_members),
    ]
    family = (
        {"Family": f"The models that share their {say.names(scope.family, most=8)}."} if scope.family else {}
    )
    return Answer(
        _headline(accuracy, nll, over_best),
        sentences,
        _basis(scope),
        tables=[_table(scope, by_members)],
        figures=[_decomposition(scope)],
        terms=_TERMS | family,
    )


def by_group(scope: Scope, comparison: xr.Dataset, before: str) -> dict[str, Changes]:
    """Read a result of `compare` by group. `before` is the pooling whose scores were subtracted."""
    cells, levels = comparison.isel(split=0), scope.scores.sel(pooling=before)
    return {
        group: compared(scope, cells.sel(group=group), levels.sel(ensemble=group))
        for group in comparison["group"].values
    }


def compared(scope: Scope, cells: xr.Dataset, before: xr.Dataset) -> Changes:
    """Read one group's cells of a result of `compare`, for each of `MEASURES`."""
    size = scope.reference.n_examples
    return {name: Change.compared(cells.sel(metric=name), before[name].item(), size) for name in MEASURES}


def _of_one_model(scope: Scope) -> Answer:
    accuracy = ReportedValue.of_rate(scope.average_scores["accuracy"], scope.design)
    nll = ReportedValue.of_mean(scope.average_scores["nll"], scope.design)
    lacking = unanswered(MissingInput.SECOND_MODEL)
    alone = f"The model has {say.rate(accuracy)} accuracy and an NLL of {say.loss(nll)}."
    return replace(lacking, sentences=[alone, *lacking.sentences])


def _without_labels(scope: Scope) -> Answer:
    """Report the members' diversity, which is what logit pooling gains in NLL whatever the labels are."""
    result = decompose(scope.store, scope.groups[:1], family=[], per="example", **scope.options)
    diversity = ReportedValue.of_mean(result["diversity"].values.ravel(), scope.design)
    sentences = [
        f"Averaging the logits of {say.everyone(scope.n_models)} gives an NLL {say.loss(diversity)} "
        "below that of the average model. This gain is the models' diversity, which does not depend on the "
        "true classes.",
        "The gain in accuracy, and whether the ensemble beats the best model, would need labels.",
    ]
    some = scope.store.models.index[:: -(-scope.n_models // MOST_MAPPED)].tolist()
    pairs = pairwise(scope.store.sel(model=some), **scope.options)
    return Answer(
        f"It gains {diversity.value:.3f} in NLL, whatever the labels are.",
        sentences,
        figures=[heat_map(scope, pairs, "only")],
        terms={"Ensemble": _TERMS["Ensemble"]},
    )


def _headline(accuracy: Change, nll: Change, over_best: Change) -> str:
    def compared_with(change: Change, rival: str) -> str:
        side = "less" if change.is_behind else "more"
        return f"A plain average is {100 * abs(change.value):.1f} points {side} accurate than the {rival}"

    if over_best.is_clear:
        return f"{compared_with(over_best, 'leading model')}."
    if accuracy.verdict == Verdict.BETTER:
        return f"{compared_with(accuracy, 'average model')}, but not clearly more than the leader."
    if accuracy.verdict == Verdict.WORSE:
        return f"{compared_with(accuracy, 'average model')}."
    if nll.verdict == Verdict.BETTER:
        return "It has better probabilities than the average model, with no clear gain in accuracy."
    if accuracy.verdict == nll.verdict == Verdict.NEGLIGIBLE:
        return "It gains nothing that matters."
    return "These data show no clear gain."


def _families(by_members: dict[str, Changes]) -> list[str]:
    """Describe the families that gain the most and the least."""
    gains = {name: changes["accuracy"] for name, changes in by_members.items() if name != "all"}
    ranked = sorted(gains, key=lambda name: -gains[name].value)
    return [
        f"The average of the family {say.quoted(name)}, compared with its members, is "
        f"{say.differs(gains[name])}."
        for name in dict.fromkeys(ranked[:1] + ranked[-1:])
    ]


def _basis(scope: Scope) -> str:
    where = say.quoted(scope.fit.name) if scope.has_own_fit else "the scored examples, which is optimistic"
    pooling = f"The pooling was chosen by NLL on {where}."
    if default_pooling(scope.store) is PROB:
        pooling = "Probabilities are averaged because some are exactly zero."
    return f"{pooling} The leading model was picked on the scored examples, which flatters it."


def _table(scope: Scope, by_members: dict[str, Changes]) -> ReportTable:
    rows = []
    for name in scope.shown.names:
        changes = by_members[name]
        detail = f"{len(scope.groups[name]):,} models, {say.percent(changes['accuracy'].after)} right"
        rows.append([Cell(name, detail), *(say.change_cell(changes[metric]) for metric in MEASURES)])
    return ReportTable(
        f"Each ensemble, compared with the mean of its own members.{say.families_shown(scope)}",
        ["Ensemble", "Accuracy, points", "NLL", "Brier score"],
        rows,
    )


def _decomposition(scope: Scope) -> Figure:
    """Plot bias and variance.

    The ensemble `all` is left out if some model is alone in its family, since that model has no variance.
    """
    groups, family = scope.shown, scope.family
    if len(groups) == 1:
        family = []
    elif scope.groups.sizes[1:].sum() < scope.n_models:
        groups = groups[1:]
    return Figure(
        "Where the loss comes from",
        f"Bias is the NLL that {'the models of a family' if family else 'the models'} share, and variance "
        "what one of them loses beyond it. The gap is what pooling recovers.",
        plot.decomposition,
        decompose(scope.store, groups, family=family, **scope.options),
        {"pooling": scope.pooling},
    )
