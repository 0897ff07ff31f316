"""Choose a split when none is named: the one to score, the one to fit on, and the reference."""

from collections.abc import Iterable

import numpy as np

from ensemble_diag._messages import advice_for, listing, option
from ensemble_diag.records import SplitData
from ensemble_diag.store.access import split_data
from ensemble_diag.store.logit_store import LogitStore
from ensemble_diag.store.selecting import FIT_PART

TEST, VAL = "test", "val"
VALIDATION = (VAL, "valid", "validation", "dev", "oof")  # the usual names of the split to fit on
GIVE_LABELS = (  # for commands
    "Give --labels with the predictions; a store takes them through `ensemble-diag import`, with --overwrite."
)


def _give_labels() -> str:
    python = (
        "Give labels= with the predictions; a store takes them through add or add_files, with overwrite=True."
    )
    return advice_for(python=python, command=GIVE_LABELS)


def first_to_score(names: Iterable[str]) -> str:
    """Choose the split to score by default: `test`, or else the first."""
    return min(names, key=lambda name: name != TEST, default=TEST)


def is_for_fitting(name: str) -> bool:
    """Return whether this is the name of a validation split, or of the fit part that `hold_out` makes."""
    return name in VALIDATION or name.endswith(FIT_PART)


def first_to_fit(names: Iterable[str]) -> str:
    """Choose the split to fit on by default: a validation split, or else `test`, or else the first."""
    return min(names, key=lambda name: (not is_for_fitting(name), name != VAL, name != TEST))


def first_shifted(names: Iterable[str], reference: str) -> str:
    """Choose the split to compare with the reference by default."""
    return min(names, key=lambda name: (name == reference, is_for_fitting(name)), default="")


def first_to_report(store: LogitStore, fit: str | None) -> str:
    """Choose the split that a report scores: a labelled one, with `test` first and the fit split last."""
    names = labelled_splits(store) or store.splits
    return first_to_score(
        [name for name in names if name != fit and (fit or not is_for_fitting(name))] or names
    )


def chosen_split(store: LogitStore, split: str | None) -> SplitData:
    """Return the named split, or else the only one, or else `test`."""
    if split is None:
        if len(store.splits) > 1 and TEST not in store.splits:
            raise ValueError(
                f"Name one of the store's splits with {option('split')}: {listing(store.splits)}."
            )
        split = first_to_score(store.splits)
    return split_data(store, split)


def default_reference(store: LogitStore, *, needs_labels: bool) -> str:
    """Choose the in-distribution split: `test`, or else the only labelled or the only validation split."""
    labelled = labelled_splits(store)
    usable = labelled if needs_labels else store.splits
    for names in ([TEST], labelled, VALIDATION):
        if len(found := [name for name in usable if name in names]) == 1:
            return found[0]
    if not usable:
        raise ValueError(f"The reference split needs labels, and no split has any. {_give_labels()}")
    raise ValueError(
        f"It is not clear which split is the reference. Name one of {listing(usable)} with "
        f"{option('reference')}."
    )


def reference_split(store: LogitStore, name: str | None) -> SplitData:
    """Return the labelled split from which a shift is measured."""
    reference = split_data(store, default_reference(store, needs_labels=True) if name is None else name)
    if reference.labels is None:
        raise ValueError(f"The reference split {name!r} has no labels. {another_split(store, 'reference')}")
    return reference


def labelled_splits(store: LogitStore) -> list[str]:
    return [name for name in store.splits if split_data(store, name).labels is not None]


def another_split(store: LogitStore, chooser: str) -> str:
    """Advise what to do when the option `chooser` names a split without labels."""
    labelled = labelled_splits(store)
    return f"Name one of {listing(labelled)} with {option(chooser)}." if labelled else _give_labels()


def fit_split(store: LogitStore, fit: str | None) -> tuple[SplitData, np.ndarray]:
    """Return the split to fit on, and its labels. The default is `val`, `test` or the only labelled one."""
    split = split_data(store, _default_fit(store) if fit is None else fit)
    if split.labels is None:
        raise ValueError(f"Split {split.name!r} has no labels to fit on. {another_split(store, 'fit')}")
    return split, split.labels


def _default_fit(store: LogitStore) -> str:
    labelled = labelled_splits(store)
    if any(map(is_for_fitting, store.splits)):
        return first_to_fit(store.splits)
    if TEST in labelled or len(labelled) == 1:
        return first_to_score(labelled)
    if labelled:
        raise ValueError(f"There is no split 'val' to fit on. {another_split(store, 'fit')}")
    raise ValueError(f"Fitting needs a split with labels, and the store has none. {_give_labels()}")
