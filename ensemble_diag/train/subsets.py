"""Cuts a training set: a balanced validation set first, then a long tail."""

import numpy as np

from ensemble_diag.train.schema import Data
from ensemble_diag.zoo.data.long_tail import long_tail_counts, shuffled_classes


def cut(labels: np.ndarray, n_classes: int, data: Data) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on, and those held out.

    A class is held out from its far end, so the rest is the usual subset. Only a class that the tail would
    take nearly whole is left short by it.
    """
    classes = shuffled_classes(labels, n_classes, data.seed)
    sizes = np.array([len(rows) for rows in classes])
    if sizes.min() <= data.validation:
        raise ValueError(
            f"Class {sizes.argmin()} of {data.train} has {sizes.min():,} images"
            + (f", and `data.validation` holds out {data.validation:,}. Lower it." if sizes.min() else ".")
            + " Every class needs an image to train on."
        )
    kept = np.minimum(_wanted(sizes, data), sizes - data.validation)
    return (
        np.sort(np.concatenate([rows[:count] for rows, count in zip(classes, kept, strict=True)])),
        np.sort(np.concatenate([rows[len(rows) - data.validation :] for rows in classes])),
    )


def _wanted(sizes: np.ndarray, data: Data) -> np.ndarray:
    if data.imbalance is None:
        return np.minimum(sizes, data.per_class or sizes)
    counts = np.array(long_tail_counts(data.per_class or sizes.max(), data.imbalance, len(sizes)))
    if counts.min() == 0:
        raise ValueError(
            f"`data.imbalance` = {data.imbalance} leaves the last class no image, since the first has only "
            f"{counts[0]:,}. Raise it."
        )
    if (short := np.flatnonzero(counts > sizes)).size:
        raise ValueError(
            f"The long tail needs {counts[short[0]]:,} images of class {short[0]}, but {data.train} has "
            f"{sizes[short[0]]:,}. Lower `data.per_class`, or leave out `data.imbalance` if it has a tail."
        )
    return counts
