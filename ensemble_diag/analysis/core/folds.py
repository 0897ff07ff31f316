"""Folds: which examples a fit may see."""

import numpy as np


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
