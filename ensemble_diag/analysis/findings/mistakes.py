"""Where the recipe goes wrong: by class, by pair of classes, by annotated column, and example by example."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from ensemble_diag.analysis.core.columns import Column
from ensemble_diag.analysis.findings.blend import Blend
from ensemble_diag.analysis.findings.estimates import Estimate
from ensemble_diag.analysis.findings.scope import Lack, Scope
from ensemble_diag.analysis.inspection import inspect
from ensemble_diag.store.records import GROUPS, OWN_FOLDS, SAMPLE_WEIGHT

SHOWN = 8  # of each list
MOST_VALUES = 50  # of a column that is broken down


class Part(NamedTuple):
    """Some of the examples."""

    name: str
    size: int
    accuracy: Estimate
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
    classes: list[Part]  # the worst first, as are the others
    pairs: list[Pair]
    columns: dict[str, list[Part]]
    examples: list[Example]  # none if ids are left out
    n_suspect: int


def find(scope: Scope, blend: Blend | Lack, *, example_ids: bool) -> Mistakes | Lack:
    if isinstance(blend, Lack):
        return blend
    split, classes, counts = scope.reference, scope.store.classes, scope.design.shares > 0
    assert split.labels is not None
    found = inspect(blend.as_store(test=slice(None)), **scope.local)
    predictions, suspect = found["prediction"].values.astype(int), found["suspect_label"].values & counts
    wrong = np.flatnonzero((predictions != split.labels) & counts)
    surest = wrong[np.argsort(-found["confidence"].values[wrong], kind="stable")][: SHOWN * example_ids]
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
    return Mistakes(
        len(wrong), by_class, pairs, _columns(scope, blend, example_ids), examples, int(suspect.sum())
    )


def _columns(scope: Scope, blend: Blend, example_ids: bool) -> dict[str, list[Part]]:
    """Groups, such as patients, are named only where examples are."""
    split, found = scope.reference, {}
    unshown = [SAMPLE_WEIGHT, OWN_FOLDS, *(() if example_ids else (GROUPS,))]
    seen = [split.columns[name] for name in unshown if name in split.columns]
    # A file's column of groups is also kept under its own heading, which says more.
    for name in sorted(split.columns, key=lambda name: name == GROUPS):
        if not any(np.array_equal(split.columns[name], other) for other in seen):
            seen.append(split.columns[name])
            column = Column.of([split], name)
            if 1 < len(column.values) <= min(MOST_VALUES, split.n_examples / 2):
                found[name] = _parts(scope, blend, column.cells[split.name], column.values)
    return found


def _parts(scope: Scope, blend: Blend, cells: np.ndarray, names: np.ndarray) -> list[Part]:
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
        found.append(Part(str(names[cell]), len(rows), Estimate.of_rate(right[rows], design), nll))
    return found
