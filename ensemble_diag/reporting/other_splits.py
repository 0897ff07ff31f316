"""How the ensemble fares on the splits that are neither scored nor fitted on elsewhere."""

import math
from collections.abc import Iterator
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
from ensemble_diag.reporting.recommendation import Recommendation
from ensemble_diag.reporting.scope import MissingInput, Scope, across_floors, ensemble_scores, member_scores
from ensemble_diag.store import LogitStore, SplitData, split_data

QUESTION = "Does it hold on other data?"


@dataclass(frozen=True)
class Measured:
    split: SplitData
    accuracy: ReportedValue
    from_reference: Change  # with the same models on both
    over_members: Change
    logit_minus_prob: Change
    is_recipe: bool  # whether the accuracy is the recipe's, or that of the models' plain average


@dataclass(frozen=True)
class Estimated:
    """A split without labels. Both numbers are NaN where no line can be fitted."""

    split: SplitData
    accuracy: float
    r2: float


@dataclass(frozen=True)
class OtherSplits:
    measured: list[Measured]  # the largest fall first
    estimated: list[Estimated]
    line: xr.Dataset | None  # what `shift` gives for the first measured split


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    made = blend if isinstance(blend, Recommendation) else None
    found = find(scope, made)
    if isinstance(found, MissingInput):
        return found
    return replace(write(scope, found), figures=list(_figures(scope, found)))


def find(scope: Scope, blend: Recommendation | None) -> OtherSplits | MissingInput:
    if lack := scope.lack(MissingInput.SECOND_SPLIT, MissingInput.LABELS):
        return lack
    splits = [split_data(scope.store, name) for name in scope.other_splits]
    measured = [_measured(scope, split, blend) for split in splits if split.labels is not None]
    measured.sort(key=lambda each: each.from_reference.value)
    estimated = [_estimated(scope, split) for split in splits if split.labels is None]
    return OtherSplits(measured, estimated, _line(scope, measured[0].split) if measured else None)


def _measured(scope: Scope, split: SplitData, blend: Recommendation | None) -> Measured:
    right = ensemble_scores(scope, scope.pooling, split)["accuracy"]
    design = Design.for_intervals(split)
    if blend and (served := blend.by_example(split)):
        accuracy, at_home = ReportedValue.of_rate(served["accuracy"], design), blend.held_out
    else:
        served, accuracy = None, ReportedValue.of_rate(right, design)
        at_home = ensemble_scores(scope, scope.pooling, replace(scope.reference, present=split.present))

    def logit_minus_prob(store: LogitStore) -> Change:
        own = split_data(store, split.name)
        logit, prob = (ensemble_scores(scope, name, own)["accuracy"] for name in ("logit", "prob"))
        return Change.paired("accuracy", logit, prob, design)

    return Measured(
        split,
        accuracy,
        Change.between(accuracy, ReportedValue.of_rate(at_home["accuracy"], scope.design)),
        Change.paired("accuracy", right, member_scores(scope, split)["accuracy"], design),
        across_floors(scope, split, logit_minus_prob(scope.store), logit_minus_prob),
        served is not None,
    )


def _estimated(scope: Scope, split: SplitData) -> Estimated:
    if (line := _line(scope, split)) is None:
        return Estimated(split, np.nan, np.nan)
    there = line.sel(split=split.name, pooling=scope.pooling)
    return Estimated(split, there["estimated_accuracy"].item(), there["agreement_r2"].item())


def _line(scope: Scope, split: SplitData) -> xr.Dataset | None:
    if split.present.sum() < LEAST_MODELS:
        return None
    everyone, home = {"all": scope.store.models.index[split.present]}, scope.reference.name
    return shift(scope.store, everyone, splits=[home, split.name], reference=home, **scope.machine)


_MOST_TOLD = 2  # splits that get sentences of their own
_LINE = {
    "Agreement line": "How often pairs of models agree on one split, against the other. Accuracy tends to "
    f"follow the same line where it fits well (R² above {GOOD_LINE}), but models can also agree on mistakes."
}


def write(scope: Scope, found: OtherSplits) -> Answer:
    sentences = [text for each in found.measured[:_MOST_TOLD] for text in _describe_measured(scope, each)]
    if len(found.measured) > _MOST_TOLD:
        sentences.append(_overall(scope, found.measured))
    sentences += [_describe_estimated(each) for each in found.estimated[:_MOST_TOLD]]
    if len(found.estimated) > _MOST_TOLD:
        sentences.append(f"The evidence lists all {len(found.estimated):,} splits without labels.")
    tables = [_table(scope, found.measured)] if found.measured else []
    lines = [each for each in found.estimated if not math.isnan(each.accuracy)]
    if lines or len(found.estimated) > _MOST_TOLD:
        tables.append(_estimate_table(scope, found.estimated))
    basis = "Intervals between splits take their examples to be independent." if found.measured else ""
    is_given = bool(found.measured) or any(map(_is_trusted, found.estimated))
    return Answer(
        _headline(found), sentences, basis, tables=tables, terms=_LINE if lines else {}, is_given=is_given
    )


def _headline(found: OtherSplits) -> str:
    if not found.measured:
        if trusted := [each for each in found.estimated if _is_trusted(each)]:
            worst = min(trusted, key=lambda each: each.accuracy)
            return f"Accuracy on {say.quoted(worst.split.name)} is estimated at {worst.accuracy:.0%}."
        return "This needs labels on the other data."
    if falls := [each for each in found.measured if each.from_reference.verdict == Verdict.WORSE]:
        worst_fall, extent = falls[0], "up to " if len(falls) > 1 else ""
        return (
            f"Accuracy falls by {extent}{-100 * worst_fall.from_reference.value:.1f} points"
            f"{',' if extent else ''} on {say.quoted(worst_fall.split.name)}."
        )
    if any(each.from_reference.verdict == Verdict.UNCLEAR for each in found.measured):
        return "These data show no clear fall in accuracy."
    return "Accuracy holds."


def _describe_measured(scope: Scope, each: Measured) -> list[str]:
    count = int(each.split.present.sum())
    subject = say.whole(scope)
    if each.is_recipe:
        subject = "the recipe"
    elif count < scope.n_models:
        subject = "the one model that has it" if count == 1 else f"the ensemble of the {count:,} that have it"
    sentences = [
        f"On {say.quoted(each.split.name)} {subject} gets {say.percent(each.accuracy.value)} right, against "
        f"{say.percent(each.from_reference.before)} on {say.quoted(scope.reference.name)}: "
        f"a change of {say.signed(each.from_reference)}."
    ]
    if count > 1:
        sentences.append(f"There, plain averaging {say.moves(each.over_members)}.")
        if each.logit_minus_prob.verdict in (Verdict.BETTER, Verdict.WORSE):
            sentences.append(
                f"Averaging logits in place of probabilities {say.moves(each.logit_minus_prob)}."
            )
    return sentences


def _overall(scope: Scope, measured: list[Measured]) -> str:
    falls = sum(each.from_reference.verdict == Verdict.WORSE for each in measured)
    gains = sum(each.over_members.verdict == Verdict.BETTER for each in measured)
    helped = f", and ensembling clearly helps on {gains:,}" if scope.n_models > 1 else ""
    return f"Of all {len(measured):,} other labelled splits, accuracy clearly falls on {falls:,}{helped}."


def _is_trusted(each: Estimated) -> bool:
    return is_trusted(each.r2, each.split.present.sum())


def _describe_estimated(each: Estimated) -> str:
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


def _table(scope: Scope, measured: list[Measured]) -> ReportTable:
    columns = ["Split", "Accuracy", "Change", "Averaging gains", "Logit minus prob"]
    width = len(columns) if scope.n_models > 1 else 3
    rows = [
        [
            _split_cell(scope, each.split),
            say.rate_cell(each.accuracy),
            *map(say.change_cell, (each.from_reference, each.over_members, each.logit_minus_prob)),
        ][:width]
        for each in measured
    ]
    caption = f"Accuracy on each split, and its change from {say.quoted(scope.reference.name)}, in points."
    return ReportTable(caption, columns[:width], rows)


def _estimate_table(scope: Scope, estimated: list[Estimated]) -> ReportTable:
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


def _figures(scope: Scope, found: OtherSplits) -> Iterator[Figure]:
    if found.line is not None:
        name = found.measured[0].split.name
        yield Figure(
            f"Accuracy on {say.quoted(name)} against {say.quoted(scope.reference.name)}",
            "A point for each model (“single”) and for the ensemble. Where the accuracy line fits well (R² "
            "near 1), a point above it is more robust than its accuracy would suggest. The agreement line is "
            "its stand-in without labels, from how often pairs of models agree.",
            plot.accuracy_line,
            found.line,
            {"split": name},
        )
