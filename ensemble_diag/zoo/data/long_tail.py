"""The long-tailed subsets of LDAM-DRW (Cao et al. 2019), image for image."""

from dataclasses import replace

import numpy as np

from ensemble_diag.zoo.data.image_set import ImageSet


def long_tail_counts(n_max: float, imbalance: float, n_classes: int) -> list[int]:
    return [int(n_max * imbalance ** (label / max(n_classes - 1, 1))) for label in range(n_classes)]


def shuffled_classes(labels: np.ndarray, n_classes: int, seed: int | None) -> list[np.ndarray]:
    """The rows of each class, in the order in which a subset takes them."""
    generator = np.random.RandomState(seed)  # default_rng would pick other images
    return [generator.permutation(np.flatnonzero(labels == label)) for label in range(n_classes)]


def long_tailed(images: ImageSet, imbalance: float, seed: int | None) -> ImageSet:
    """The subset. Its ids are rows of the whole set, unless that has ids."""
    if images.labels is None:
        raise ValueError("A long-tailed subset needs labels, and these images have none.")
    n_classes = images.n_classes or int(images.labels.max()) + 1
    counts = long_tail_counts(len(images) / n_classes, imbalance, n_classes)
    classes = shuffled_classes(images.labels, n_classes, seed)
    kept = [rows[:count] for rows, count in zip(classes, counts, strict=True)]
    recipe = {"imbalance": imbalance, "seed": seed, "counts": [len(rows) for rows in kept]}
    ids = np.arange(len(images)) if images.ids is None else images.ids
    return replace(images, ids=ids, provenance=images.provenance | recipe).take(np.concatenate(kept))
