"""Divide a split into cross-validation folds. No fold divides a group, and every fold has some weight."""

from dataclasses import dataclass

import numpy as np

from ensemble_diag._messages import counted, option, warn
from ensemble_diag.analysis.inference import Design
from ensemble_diag.readers.example_columns import divided_groups_note
from ensemble_diag.store import SplitData
from ensemble_diag.store.selecting import cutting_order

DEFAULT_FOLDS = 5
MOST_OWN = 50  # Each fold costs a fit, so a split's own folds are merged if it has more than this.


@dataclass(frozen=True)
class Folds:
    """One or more divisions of a split into folds, and a phrase that describes them to the user."""

    cuts: list[np.ndarray]  # Each gives the fold of every example, counting from 0.
    described: str


def folds_of(split: SplitData, folds: int, repeats: int, seed: int, most_own: int = MOST_OWN) -> Folds:
    """Return the split's own folds if it has some, or else `repeats` different cuts."""
    own = _own_folds(split)
    if own is not None and (count := int(own.max()) + 1) <= most_own:
        if folds not in (count, DEFAULT_FOLDS) or repeats > 1:
            warn(
                f"Split {split.name!r} has {count} folds of its own, which are used once, whatever "
                f"{option('folds')} and {option('repeats')} say."
            )
        return Folds([np.maximum(own, 0)], f"the split's own {count} folds")
    if own is None and split.folds is not None:
        warn(f"All of split {split.name!r} is in one fold, so new folds are cut.")
    design = Design.of(split)
    cuts = [cut(split, folds, seed * repeats + repeat) for repeat in range(repeats)]
    count = int(cuts[0].max()) + 1
    if own is not None:
        described = f"{count} random folds that keep the split's own {own.max() + 1:,} whole"
    elif design.groups is not None:
        described = f"{count} random folds that keep {counted(design.n_units, 'group')} whole"
    else:
        described = f"{count} stratified folds"
    return Folds(cuts, described)


def cut(split: SplitData, folds: int, seed: int) -> np.ndarray:
    """Assign each example to a fold, spreading each class evenly so that few folds lack a rare one.

    Groups and the split's own folds are kept whole. Other examples are divided into contiguous blocks.
    """
    labels, design = split.labels, Design.of(split)
    assert labels is not None
    if design.n_units < 2:
        unit = "example" if design.groups is None else "group"
        raise ValueError(f"Cross-fitting needs at least two {unit}s, and the split to fit on has one.")
    own = _own_folds(split)
    if own is not None or design.groups is not None:
        units = design.unit_of if own is None else own
        return _deal(units, labels, design.shares, folds, np.random.default_rng(seed))
    rows = cutting_order(split, np.flatnonzero(design.shares > 0), seed)
    fold_of = np.zeros(len(labels), np.int32)
    fold_of[rows] = np.arange(len(rows)) * min(folds, len(rows)) // len(rows)
    return fold_of


def held_out(fold_of: np.ndarray) -> np.ndarray:
    """Return a (fold, example) array that tells whether each example is in each fold."""
    return fold_of == np.arange(fold_of.max() + 1)[:, None]


def _own_folds(split: SplitData) -> np.ndarray | None:
    """Return the split's own folds, numbered as in `Design.unit_of`, if at least two have any weight."""
    if split.folds is None:
        return None
    if fault := divided_groups_note(split.columns, split.name):
        raise ValueError(fault)
    own = Design(split.n_examples, split.weights, split.folds).unit_of.astype(np.int32)
    return own if own.max() > 0 else None


def _deal(
    unit_of: np.ndarray, labels: np.ndarray, shares: np.ndarray, folds: int, rng: np.random.Generator
) -> np.ndarray:
    """Assign each unit, roughly from the heaviest down, to the fold that has the least of its classes."""
    from scipy.sparse import csr_array

    rows = np.flatnonzero(unit_of >= 0)
    of_class = shares[rows] / np.bincount(labels, shares)[labels[rows]]
    table = csr_array((of_class, (unit_of[rows], labels[rows])))
    mass = np.bincount(unit_of[rows], shares[rows])
    folds = min(folds, len(mass))
    filled, totals = np.zeros((folds, table.shape[1])), np.zeros(folds)
    fold_of = np.zeros(len(mass) + 1, np.int32)  # The last entry serves the examples of unit -1.
    for turn, unit in enumerate(np.argsort(-mass * rng.uniform(0.5, 1, len(mass)))):
        span = slice(table.indptr[unit], table.indptr[unit + 1])
        classes, amounts = table.indices[span], table.data[span]
        overlap = filled[:, classes] @ amounts / table.shape[1] + totals * mass[unit]
        fold = fold_of[unit] = turn if turn < folds else overlap.argmin()
        filled[fold, classes] += amounts
        totals[fold] += mass[unit]
    return fold_of[unit_of]
