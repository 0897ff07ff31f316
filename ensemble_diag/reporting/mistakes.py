"""Where the recipe goes wrong: by class, by pair of classes, by annotated column, and example by example."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from ensemble_diag._messages import counted
from ensemble_diag.analysis.context import ColumnBreakdown
from ensemble_diag.analysis.mistakes import inspect
from ensemble_diag.records import GROUPS, OWN_FOLDS, SAMPLE_WEIGHT
from ensemble_diag.reporting import wording as say
from ensemble_diag.reporting.answers import Answer, Cell, ReportTable
from ensemble_diag.reporting.estimates import ReportedValue
from ensemble_diag.reporting.recommendation import Recommendation
from ensemble_diag.reporting.scope import MissingInput, Scope

QUESTION = "Where does it go wrong?"

SHOWN = 8  # of each list
MOST_VALUES = 50  # of a column that is broken down


class ExampleSubset(NamedTuple):
    """Some of the examples."""

    name: str
    size: int
    accuracy: ReportedValue
    nll: float


class Pair(NamedTuple):
    label: str
    prediction: str
    share_of_class: float
    share_of_mistakes: float


class Example(NamedTuple):
    name: str
    label: str
    prediction: str
    confidence: float
    is_suspect: bool


@dataclass(frozen=True)
class Mistakes:
    count: int
    classes: list[ExampleSubset]  # the worst first, as are the others
    pairs: list[Pair]
    columns: dict[str, list[ExampleSubset]]
    examples: list[Example]  # none if ids are left out
    n_suspect: int


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    found = find(scope, blend)
    if isinstance(found, MissingInput):
        return found
    return write(scope, found)


def find(scope: Scope, blend: Recommendation | MissingInput) -> Mistakes | MissingInput:
    if isinstance(blend, MissingInput):
        return blend
    split, classes, counts = scope.reference, scope.store.classes, scope.design.shares > 0
    assert split.labels is not None
    found = inspect(blend.as_store(test=slice(None)), **scope.local)
    predictions, suspect = found["prediction"].values.astype(int), found["suspect_label"].values & counts
    wrong = np.flatnonzero((predictions != split.labels) & counts)
    surest = wrong[np.argsort(-found["confidence"].values[wrong], kind="stable")][: SHOWN * scope.example_ids]
    examples = [
        Example(
            f"row {row}" if split.example_ids is None else str(split.example_ids[row]),
            classes[split.labels[row]],
            classes[predictions[row]],
            found["confidence"].values[row],
            bool(suspect[row]),
        )
        for row in surest
    ]

    mass = pd.Series(scope.design.shares[wrong]).groupby([split.labels[wrong], predictions[wrong]]).sum()
    support, most = np.bincount(split.labels, scope.design.shares), mass.nlargest(SHOWN)
    pairs = [
        Pair(classes[label], classes[taken], own / support[label], own / mass.sum())
        for (label, taken), own in zip(most.index, most, strict=True)
    ]
    by_class = _parts(scope, blend, split.labels, np.array(classes))
    return Mistakes(len(wrong), by_class, pairs, _columns(scope, blend), examples, int(suspect.sum()))


def _columns(scope: Scope, blend: Recommendation) -> dict[str, list[ExampleSubset]]:
    """Groups, such as patients, are named only where examples are."""
    split, found = scope.reference, {}
    unshown = [SAMPLE_WEIGHT, OWN_FOLDS, *(() if scope.example_ids else (GROUPS,))]
    seen = [split.columns[name] for name in unshown if name in split.columns]
    # A file's column of groups is also kept under its own heading, which says more.
    for name in sorted(split.columns, key=lambda name: name == GROUPS):
        if not any(np.array_equal(split.columns[name], other) for other in seen):
            seen.append(split.columns[name])
            column = ColumnBreakdown.of([split], name)
            if 1 < len(column.values) <= min(MOST_VALUES, split.n_examples / 2):
                found[name] = _parts(scope, blend, column.cells[split.name], column.values)
    return found


def _parts(scope: Scope, blend: Recommendation, cells: np.ndarray, names: np.ndarray) -> list[ExampleSubset]:
    right, shares = blend.held_out["accuracy"], scope.design.shares
    mass = np.bincount(cells, shares)
    present = np.flatnonzero(mass > 0)
    found = []
    for cell in present[
        np.argsort(np.bincount(cells, shares * right)[present] / mass[present], kind="stable")
    ][:SHOWN]:
        rows = np.flatnonzero((cells == cell) & (shares > 0))
        design = scope.design.take(rows)
        nll = float(blend.held_out["nll"][rows] @ design.shares)
        found.append(
            ExampleSubset(str(names[cell]), len(rows), ReportedValue.of_rate(right[rows], design), nll)
        )
    return found


_TERMS = {
    "Suspect label": "The recipe is surer of another class than it usually is of that class's own examples "
    "(Northcutt et al. 2021). Some of these labels are wrong, and others are only hard."
}


def write(scope: Scope, found: Mistakes) -> Answer:
    if not found.count:
        return Answer(
            "It makes no mistake here.", [f"It gets all of {say.quoted(scope.reference.name)} right."]
        )
    worst, pair = found.classes[0], found.pairs[0]
    sentences = [
        f"The commonest mistake takes {say.quoted(pair.label)} for {say.quoted(pair.prediction)}: "
        f"{pair.share_of_mistakes:.0%} of all the mistakes.",
        *(
            f"By {say.quoted(name)}, it is worst on {say.quoted(parts[0].name)}, with "
            f"{say.rate(parts[0].accuracy)} right."
            for name, parts in list(found.columns.items())[:3]
        ),
    ]
    if found.n_suspect:
        sentences.append(
            f"{counted(found.n_suspect, 'label is', 'labels are')} worth a second look; ed.inspect "
            f"lists them."
        )
    tables = [_subset_table("The worst classes.", "Class", found.classes), _pairs(found)]
    tables += [
        _subset_table(f"By {say.quoted(name)}, from the worst up.", name, parts)
        for name, parts in found.columns.items()
    ]
    headline = (
        f"It is worst on the class {say.quoted(worst.name)}, with {say.percent(worst.accuracy.value)} right."
    )
    basis = "The worst of many is also the unluckiest, so expect it to do a little better on new examples."
    return Answer(
        headline,
        sentences,
        basis,
        tables=tables + ([_examples(found)] if found.examples else []),
        terms=_TERMS,
    )


def _subset_table(caption: str, heading: str, parts: list[ExampleSubset]) -> ReportTable:
    rows = [
        [
            Cell(each.name, counted(each.size, "example")),
            say.rate_cell(each.accuracy),
            Cell(f"{each.nll:.3f}"),
        ]
        for each in parts
    ]
    return ReportTable(caption, [heading, "Accuracy", "NLL"], rows)


def _pairs(found: Mistakes) -> ReportTable:
    rows = [
        [
            Cell(each.label, f"taken for {each.prediction}"),
            Cell(say.percent(each.share_of_class)),
            Cell(say.percent(each.share_of_mistakes)),
        ]
        for each in found.pairs
    ]
    return ReportTable("The most confused pairs.", ["Class", "Of its examples", "Of all mistakes"], rows)


def _examples(found: Mistakes) -> ReportTable:
    rows = [
        [
            Cell(each.name),
            Cell(each.label, "suspect" * each.is_suspect),
            Cell(each.prediction, say.percent(each.confidence)),
        ]
        for each in found.examples
    ]
    return ReportTable(
        "The examples to look at: its surest mistakes.",
        ["Example", "Label", "Predicted"],
        rows,
        has_names=True,
    )
