"""Does it hold on other data? This covers the splits that are neither the reference nor the fit split."""

import math
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from ensemble_diag import plot
from ensemble_diag._messages import counted
from ensemble_diag.analysis.distribution_shift import GOOD_LINE, LEAST_MODELS, is_trusted, shift
from ensemble_diag.analysis.inference import Design
from ensemble_diag.reporting import wording as say
from ensemble_diag.reporting.answers import Answer, Cell, ReportTable
from ensemble_diag.reporting.estimates import Change, ReportedValue, Verdict
from ensemble_diag.reporting.images import Figure
from ensemble_diag.reporting.recommendation import AVERAGE, Recommendation, Standing
from ensemble_diag.reporting.scope import MissingInput, Scope, across_floors, ensemble_scores, member_scores
from ensemble_diag.store import LogitStore, SplitData, split_data

QUESTION = "Does it hold on other data?"


_MOST_TOLD = 2  # At most this many splits are described in the text. The tables list them all.
_LINE = {
    "Agreement line": "How often pairs of models agree on one split, against the other. Accuracy tends to "
    f"follow the same line where it fits well (R² above {GOOD_LINE}), but models can also agree on mistakes."
}


@dataclass(frozen=True)
class _Measured:
    """The measured results on a split with labels."""

    split: SplitData
    accuracy: ReportedValue  # This is the recipe's or, if the split lacks a member, the plain average's.
    from_reference: Change  # That accuracy minus the same predictor's on the reference split.
    over_members: Change  # The plain average against its members.
    logit_minus_prob: Change
    standing: Standing | None  # The recipe against its rivals.


@dataclass(frozen=True)
class _Estimated:
    """The estimated accuracy on a split without labels. Both numbers are NaN if no line can be fitted."""

    split: SplitData
    accuracy: float
    r2: float


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    """Measure the accuracy on each other split, or estimate it on a split without labels."""
    if lack := scope.lack(MissingInput.SECOND_SPLIT, MissingInput.LABELS):
        return lack
    made = blend if isinstance(blend, Recommendation) else None
    splits = [split_data(scope.store, name) for name in scope.other_splits]
    measured = [_measured(scope, split, made) for split in splits if split.labels is not None]
    measured.sort(key=lambda each: each.from_reference.value)
    estimated = [_estimated(scope, split) for split in splits if split.labels is None]

    sentences = [text for each in measured[:_MOST_TOLD] for text in _describe_measured(scope, each)]
    if len(measured) > _MOST_TOLD:
        sentences.append(_overall(scope, measured))
    sentences += [_describe_estimated(each) for each in estimated[:_MOST_TOLD]]
    tables = [_table(scope, measured)] if measured else []
    has_lines = any(not math.isnan(each.accuracy) for each in estimated)
    if has_lines or len(estimated) > _MOST_TOLD:
        tables.append(_estimate_table(scope, estimated))
    return Answer(
        _headline(measured, estimated),
        sentences,
        "Intervals between splits assume that their examples are independent." if measured else "",
        tables=tables,
        figures=_figures(scope, measured[0].split) if measured else [],
        terms=_LINE if has_lines else {},
        is_given=bool(measured) or any(map(_is_trusted, estimated)),
    )


def _measured(scope: Scope, split: SplitData, blend: Recommendation | None) -> _Measured:
    right = ensemble_scores(scope, scope.pooling, split)["accuracy"]
    design = Design.for_intervals(split)
    standing = blend.standings.get(split.name) if blend else None
    if blend and standing:
        own, at_home = blend.scores_on(split)["accuracy"], blend.held_out
    else:
        own = right
        at_home = ensemble_scores(scope, scope.pooling, replace(scope.reference, present=split.present))
    accuracy = ReportedValue.of_rate(own, design)

    def logit_minus_prob(store: LogitStore) -> Change:
        floored = split_data(store, split.name)
        logit, prob = (ensemble_scores(scope, name, floored)["accuracy"] for name in ("logit", "prob"))
        return Change.paired("accuracy", logit, prob, design)

    return _Measured(
        split,
        accuracy,
        Change.between(accuracy, ReportedValue.of_rate(at_home["accuracy"], scope.design)),
        Change.paired("accuracy", right, member_scores(scope, split)["accuracy"], design),
        across_floors(scope, split, logit_minus_prob(scope.store), logit_minus_prob),
        standing,
    )


def _estimated(scope: Scope, split: SplitData) -> _Estimated:
    if (line := _line(scope, split)) is None:
        return _Estimated(split, np.nan, np.nan)
    there = line.sel(split=split.name, pooling=scope.pooling)
    return _Estimated(split, there["estimated_accuracy"].item(), there["agreement_r2"].item())


def _line(scope: Scope, split: SplitData) -> xr.Dataset | None:
    """Fit the lines of `shift` between the reference and this split, if there are enough models."""
    if split.present.sum() < LEAST_MODELS:
        return None
    everyone, home = {"all": scope.store.models.index[split.present]}, scope.reference.name
    return shift(scope.store, everyone, splits=[home, split.name], reference=home, **scope.machine)


def _headline(measured: list[_Measured], estimated: list[_Estimated]) -> str:
    if not measured:
        if trusted := [each for each in estimated if _is_trusted(each)]:
            worst = min(trusted, key=lambda each: each.accuracy)
            return f"Accuracy on {say.quoted(worst.split.name)} is estimated at {worst.accuracy:.0%}."
        return "This needs labels on the other data."
    headline = "Accuracy holds."
    if falls := [each for each in measured if each.from_reference.verdict == Verdict.WORSE]:
        points = f"{'up to ' if len(falls) > 1 else ''}{-100 * falls[0].from_reference.value:.1f} points"
        headline = f"Accuracy falls by {points} on {say.quoted(falls[0].split.name)}."
    elif any(each.from_reference.verdict == Verdict.UNCLEAR for each in measured):
        headline = "These data show no clear fall in accuracy."
    if lost := [each.split.name for each in measured if each.standing and each.standing.defeats]:
        headline += f" The recipe loses to a simpler choice on {say.names(lost, most=2)}."
    return headline


def _describe_measured(scope: Scope, each: _Measured) -> list[str]:
    count = int(each.split.present.sum())
    subject = say.whole(scope)
    if each.standing:
        subject = "the recipe"
    elif count < scope.n_models:
        subject = "the one model that has it" if count == 1 else f"the ensemble of the {count:,} that have it"
    sentences = [
        f"On {say.quoted(each.split.name)} {subject} gets {say.percent(each.accuracy.value)} right, against "
        f"{say.percent(each.from_reference.before)} on {say.quoted(scope.reference.name)}, so it is "
        f"{say.differs(each.from_reference)}."
    ]
    if count > 1:
        if each.standing:
            difference = say.differs(each.standing.over[AVERAGE]["accuracy"])
            sentences.append(f"Compared with the plain average from the first table, it is {difference}.")
        sentences.append(
            f"Compared with the average model, their ensemble is {say.differs(each.over_members)}."
        )
        if each.logit_minus_prob.is_clear:
            difference = say.differs(each.logit_minus_prob)
            sentences.append(f"Compared with averaging probabilities, averaging logits is {difference}.")
    return sentences


def _overall(scope: Scope, measured: list[_Measured]) -> str:
    falls = sum(each.from_reference.verdict == Verdict.WORSE for each in measured)
    gains = sum(each.over_members.verdict == Verdict.BETTER for each in measured)
    helped = f", and ensembling clearly helps on {gains:,}" if scope.n_models > 1 else ""
    return f"Of all {len(measured):,} other labelled splits, accuracy clearly falls on {falls:,}{helped}."


def _is_trusted(each: _Estimated) -> bool:
    return is_trusted(each.r2, each.split.present.sum())


def _describe_estimated(each: _Estimated) -> str:
    start = f"{say.quoted(each.split.name)} has no labels"
    if math.isnan(each.accuracy) or math.isnan(each.r2):
        return f"{start}, and an estimate there would need more models, or more varied ones."
    if not _is_trusted(each):
        fault = f"fits too poorly (R² {each.r2:.3f}, where {GOOD_LINE} is needed)"
        fault = "rests on too few models" if each.r2 > GOOD_LINE else fault
        return f"{start}, and the line through the models' agreements {fault} to estimate accuracy there."
    return (
        f"{start}; how often the models agree suggests about {each.accuracy:.0%} accuracy "
        f"for their plain average (R² {each.r2:.2f}). This is a rule of thumb, with no interval."
    )


def _split_cell(scope: Scope, split: SplitData) -> Cell:
    count = int(split.present.sum())
    models = f", {counted(count, 'model')}" if count < scope.n_models else ""
    return Cell(split.name, counted(split.n_examples, "example") + models)


def _table(scope: Scope, measured: list[_Measured]) -> ReportTable:
    columns = ["Split", "Accuracy", "Against the scored split", "Recipe against average"]
    width = len(columns) if scope.n_models > 1 and any(each.standing for each in measured) else 3
    rows = [
        [
            _split_cell(scope, each.split),
            say.rate_cell(each.accuracy),
            say.change_cell(each.from_reference),
            say.change_cell(each.standing.over[AVERAGE]["accuracy"]) if each.standing else Cell(""),
        ][:width]
        for each in measured
    ]
    return ReportTable("Accuracy on each split. Differences are in points.", columns[:width], rows)


def _estimate_table(scope: Scope, estimated: list[_Estimated]) -> ReportTable:
    rows = [
        [
            _split_cell(scope, each.split),
            Cell(f"{each.accuracy:.0%}" if _is_trusted(each) else "none"),
            Cell("no line" if math.isnan(each.r2) else f"{each.r2:.3f}"),
        ]
        for each in estimated
    ]
    return ReportTable(
        "Splits without labels, by the agreement line.", ["Split", "Estimated accuracy", "R²"], rows
    )


def _figures(scope: Scope, split: SplitData) -> list[Figure]:
    if (line := _line(scope, split)) is None:
        return []
    title = f"Accuracy on {say.quoted(split.name)} against {say.quoted(scope.reference.name)}"
    caption = (
        "Each model (“single”) and their ensemble has a point. If the accuracy line fits well (R² near 1), a "
        "point above it is more robust than its accuracy suggests. The agreement line estimates the same "
        "trend without labels, from how often pairs of models agree."
    )
    return [Figure(title, caption, plot.accuracy_line, line, {"split": split.name})]
