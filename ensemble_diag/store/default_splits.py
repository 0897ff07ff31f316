"""Which split is meant when none is named: the one to score, the one to fit on, and the reference."""

from collections.abc import Iterable

import numpy as np

from ensemble_diag._messages import advice_for, listing, option
from ensemble_diag.store.access import split_data
from ensemble_diag.store.logit_store import LogitStore
from ensemble_diag.store.records import SplitData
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
    return min(names, key=lambda name: name != TEST, default=TEST)


def is_for_fitting(name: str) -> bool:
    """Return whether a split is a validation split by its name, or what `hold_out` left of a split."""
    return name in VALIDATION or name.endswith(FIT_PART)


def first_to_fit(names: Iterable[str]) -> str:
    return min(names, key=lambda name: (not is_for_fitting(name), name != VAL, name != TEST))


def first_shifted(names: Iterable[str], reference: str) -> str:
    return min(names, key=lambda name: (name == reference, is_for_fitting(name)), default="")


def first_to_report(store: LogitStore, fit: str | None) -> str:
    """A split with labels if there is one: `test` first, and the split to fit on last."""
    names = labelled_splits(store) or store.splits
    return first_to_score(
        [name for name in names if name != fit and (fit or not is_for_fitting(name))] or names
    )


def chosen_split(store: LogitStore, split: str | None) -> SplitData:
    """The named split, or else the only one, or `test`."""
    if split is None:
        if len(store.splits) > 1 and TEST not in store.splits:
            raise ValueError(
                f"Name one of the store's splits with {option('split')}: {listing(store.splits)}."
            )
        split = first_to_score(store.splits)
    return split_data(store, split)


def reference_split(store: LogitStore, name: str) -> SplitData:
    """The labelled split that a shift is measured from."""
    if name == TEST and name not in store.splits:  # the default, so no misspelling
        raise ValueError(f"There is no split 'test' to start from. {another_split(store, 'reference')}")
    reference = split_data(store, name)
    if reference.labels is None:
        raise ValueError(f"The reference split {name!r} has no labels. {another_split(store, 'reference')}")
    return reference


def labelled_splits(store: LogitStore) -> list[str]:
    return [name for name in store.splits if split_data(store, name).labels is not None]


def another_split(store: LogitStore, chooser: str) -> str:
    """What to do about a split without labels, which the option `chooser` names."""
    labelled = labelled_splits(store)
    return f"Name one of {listing(labelled)} with {option(chooser)}." if labelled else _give_labels()


def fit_split(store: LogitStore, fit: str | None) -> tuple[SplitData, np.ndarray]:
    """The named split, or else `val`, `test` or the only labelled one; and its labels."""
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
