"""Which examples a fit may see: the split to fit on, and its folds."""

import numpy as np

from ensemble_diag._messages import listing
from ensemble_diag.store import LogitStore, SplitData, split_data

GIVE_LABELS = (
    "Give labels= with the predictions; a store takes them through add or add_files, with overwrite=True."
)


def labelled_splits(store: LogitStore) -> list[str]:
    return [name for name in store.splits if split_data(store, name).labels is not None]


def another_split(store: LogitStore, option: str) -> str:
    """What to do about a split without labels, which `option` chooses."""
    labelled = labelled_splits(store)
    return f"Name one of {listing(labelled)} with {option}=." if labelled else GIVE_LABELS


def fit_split(store: LogitStore, fit: str | None) -> tuple[SplitData, np.ndarray]:
    """The named split, or else `val`, `test` or the only labelled one; and its labels."""
    split = split_data(store, _default_fit(store) if fit is None else fit)
    if split.labels is None:
        raise ValueError(f"Split {split.name!r} has no labels to fit on. {another_split(store, 'fit')}")
    return split, split.labels


def _default_fit(store: LogitStore) -> str:
    if "val" in store.splits:
        return "val"
    labelled = labelled_splits(store)
    if "test" in labelled:
        return "test"
    if len(labelled) == 1:
        return labelled[0]
    if labelled:
        raise ValueError(f"There is no split 'val' to fit on. {another_split(store, 'fit')}")
    raise ValueError(f"Fitting needs a split with labels, and the store has none. {GIVE_LABELS}")


def cut(labels: np.ndarray, folds: int, rng: np.random.Generator) -> np.ndarray:
    """A fold for each example. Each class is dealt out evenly, so that few folds miss a rare one."""
    if len(labels) < 2:
        raise ValueError("Cross-fitting needs at least two examples, and the split to fit on has one.")
    shuffled = rng.permutation(len(labels))
    fold_of = np.empty(len(labels), np.int32)
    fold_of[shuffled[np.argsort(labels[shuffled], kind="stable")]] = np.arange(len(labels)) % folds
    return fold_of


def held_out(fold_of: np.ndarray) -> np.ndarray:
    """(fold, example): whether the example is in that fold."""
    return fold_of == np.arange(fold_of.max() + 1)[:, None]
