"""Where does the recipe go wrong? Its mistakes are broken down by class, pair of classes and column."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ensemble_diag._messages import counted
from ensemble_diag.analysis.context import ColumnBreakdown
from ensemble_diag.analysis.long_tail import class_mix
from ensemble_diag.analysis.mistakes import inspect
from ensemble_diag.records import GROUPS, OWN_FOLDS, SAMPLE_WEIGHT
from ensemble_diag.reporting import wording as say
from ensemble_diag.reporting.answers import Answer, Cell, ReportTable
from ensemble_diag.reporting.estimates import ReportedValue
from ensemble_diag.reporting.recommendation import Recommendation
from ensemble_diag.reporting.scope import MissingInput, Scope

QUESTION = "Where does it go wrong?"

_SHOWN = 8  # Each table lists at most this many rows.
_MOST_VALUES = 50  # A column with more distinct values is not broken down.
# A task is noisy if the recipe's error rate exceeds this share of that of always guessing the majority class.
_NOISY = 0.25
_TERMS = {
    "Suspect label": "The recipe is more confident of another class than it usually is on that class's own "
    "examples (Northcutt et al. 2021). Some of these labels are wrong, and others are only hard."
}


class _Subset(NamedTuple):
    """The examples of one class, or those with one value in a column."""

    name: str
    size: int
    accuracy: ReportedValue
    nll: float


class _Pair(NamedTuple):
    label: str
    prediction: str
    share_of_class: float
    share_of_mistakes: float


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    """Find the recipe's worst classes, pairs of classes, values of columns and examples."""
    if isinstance(blend, MissingInput):
        return blend
    split = scope.reference
    assert split.labels is not None
    held_out = inspect(blend.store, **scope.local)
    predictions = held_out["prediction"].values.astype(int)
    wrong = np.flatnonzero((predictions != split.labels) & (scope.design.shares > 0))
    if not len(wrong):
        return Answer("It makes no mistake here.", [f"It gets all of {say.quoted(split.name)} right."])

    classes = _subsets(scope, blend, split.labels, np.array(scope.store.classes))
    pairs, columns = _pairs(scope, split.labels[wrong], predictions[wrong], wrong), _columns(scope, blend)
    sentences = [
        f"The commonest mistake takes {say.quoted(pairs[0].label)} for {say.quoted(pairs[0].prediction)}, "
        f"and makes up {pairs[0].share_of_mistakes:.0%} of all the mistakes.",
        *(
            f"By {say.quoted(name)}, it is worst on {say.quoted(parts[0].name)}, with "
            f"{say.rate(parts[0].accuracy)} right."
            for name, parts in list(columns.items())[:3]
        ),
    ]
    # The count must match the call that the page quotes, which applies the final recipe to every example.
    suspect = inspect(scope.store, blend.recipe, split=split.name, **scope.machine)["suspect_label"].values
    if _is_too_noisy(scope, wrong) or suspect.sum() > len(wrong):
        suspect = np.zeros_like(suspect)
        sentences.append("On this task, wrong labels cannot be told from examples that are only hard.")
    elif suspect.any():
        sentences.append(
            f"{counted(int(suspect.sum()), 'label is', 'labels are')} worth a second look, which "
            f"ed.inspect(store, recipe, split={split.name!r}) marks as suspect."
        )
    tables = [_subset_table("The worst classes.", "Class", classes), _pair_table(pairs)]
    for name, parts in columns.items():
        tables.append(_subset_table(f"By {say.quoted(name)}, with the worst first.", name, parts))
    if scope.example_ids:
        tables.append(_example_table(scope, wrong, predictions, held_out["confidence"].values, suspect))
    return Answer(
        f"It is worst on the class {say.quoted(classes[0].name)}, with "
        f"{say.percent(classes[0].accuracy.value)} right.",
        sentences,
        "The worst of many is partly unlucky, so expect it to do a little better on new examples.",
        tables=tables,
        terms=_TERMS if suspect.any() else {},
    )


def _is_too_noisy(scope: Scope, wrong: np.ndarray) -> bool:
    """Check whether the recipe makes too many errors to be useful for finding wrong labels."""
    guessing = 1 - class_mix(scope.reference)[0].max()
    return bool(scope.design.shares[wrong].sum() > _NOISY * guessing)


def _pairs(scope: Scope, labels: np.ndarray, predictions: np.ndarray, rows: np.ndarray) -> list[_Pair]:
    """Find the commonest pairs of label and prediction among the mistakes, which are at `rows`."""
    assert scope.reference.labels is not None
    classes, support = scope.store.classes, np.bincount(scope.reference.labels, scope.design.shares)
    mass = pd.Series(scope.design.shares[rows]).groupby([labels, predictions]).sum()
    most = mass.nlargest(_SHOWN)
    return [
        _Pair(classes[label], classes[taken], own / support[label], own / mass.sum())
        for (label, taken), own in zip(most.index, most, strict=True)
    ]


def _columns(scope: Scope, blend: Recommendation) -> dict[str, list[_Subset]]:
    """Break the scores down by each annotated column.

    Groups, such as patients, are included only if `example_ids` allows the page to name examples.
    """
    split, found = scope.reference, {}
    unshown = [SAMPLE_WEIGHT, OWN_FOLDS, *(() if scope.example_ids else (GROUPS,))]
    seen = [split.columns[name] for name in unshown if name in split.columns]
    # A file's column of groups is also kept under its own heading, which is the more informative name.
    for name in sorted(split.columns, key=lambda name: name == GROUPS):
        if not any(np.array_equal(split.columns[name], other) for other in seen):
            seen.append(split.columns[name])
            column = ColumnBreakdown.of([split], name)
            if 1 < len(column.values) <= min(_MOST_VALUES, split.n_examples / 2):
                found[name] = _subsets(scope, blend, column.cells[split.name], column.values)
    return found


def _subsets(scope: Scope, blend: Recommendation, cells: np.ndarray, names: np.ndarray) -> list[_Subset]:
    """Score the least accurate subsets. `cells` gives each example's position in `names`."""
    right, shares = blend.held_out["accuracy"], scope.design.shares
    mass = np.bincount(cells, shares)
    present = np.flatnonzero(mass > 0)
    found = []
    for cell in present[
        np.argsort(np.bincount(cells, shares * right)[present] / mass[present], kind="stable")
    ][:_SHOWN]:
        rows = np.flatnonzero((cells == cell) & (shares > 0))
        design = scope.design.take(rows)
        nll = float(blend.held_out["nll"][rows] @ design.shares)
        found.append(_Subset(str(names[cell]), len(rows), ReportedValue.of_rate(right[rows], design), nll))
    return found


def _subset_table(caption: str, heading: str, parts: list[_Subset]) -> ReportTable:
    rows = [
        [
            Cell(each.name, counted(each.size, "example")),
            say.rate_cell(each.accuracy),
            Cell(f"{each.nll:.3f}"),
        ]
        for each in parts
    ]
    return ReportTable(caption, [heading, "Accuracy", "NLL"], rows)


def _pair_table(pairs: list[_Pair]) -> ReportTable:
    rows = [
        [
            Cell(each.label, f"taken for {each.prediction}"),
            Cell(say.percent(each.share_of_class)),
            Cell(say.percent(each.share_of_mistakes)),
        ]
        for each in pairs
    ]
    return ReportTable("The most confused pairs.", ["Class", "Of its examples", "Of all mistakes"], rows)


def _example_table(
    scope: Scope, wrong: np.ndarray, predictions: np.ndarray, confidence: np.ndarray, suspect: np.ndarray
) -> ReportTable:
    split, classes = scope.reference, scope.store.classes
    assert split.labels is not None
    rows = [
        [
            Cell(f"row {row}" if split.example_ids is None else str(split.example_ids[row])),
            Cell(classes[split.labels[row]], "suspect" if suspect[row] else ""),
            Cell(classes[predictions[row]], say.percent(confidence[row])),
        ]
        for row in wrong[np.argsort(-confidence[wrong], kind="stable")][:_SHOWN]
    ]
    return ReportTable(
        "Its most confident mistakes.", ["Example", "Label", "Predicted"], rows, has_names=True
    )
