"""The images of a recipe, decoded once and held in memory."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import ImageOps

from ensemble_diag._machine import usable_memory
from ensemble_diag._messages import listing
from ensemble_diag._progress import Progress
from ensemble_diag.train.schema import TrainingRecipe
from ensemble_diag.train.subsets import cut
from ensemble_diag.zoo.data import ImageSet, open_images


@dataclass(frozen=True, eq=False)
class Decoded:
    images: ImageSet
    pixels: np.ndarray  # uint8 (example, height, width, 3)
    noise: float = 0.0

    @cached_property
    def digest(self) -> str:
        """Tells these images from others, wherever they are kept."""
        digest = hashlib.sha256(self.pixels.data)
        if self.images.labels is not None:
            digest.update(self.images.labels.astype("<i8").tobytes())
        return digest.hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class Material:
    """What a recipe's models learn from, and what they are scored on."""

    train: Decoded
    splits: dict[str, Decoded]
    counts: np.ndarray
    class_names: list[str] | None

    @cached_property
    def statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and standard deviation in the training images, from 0 to 255."""
        levels = np.arange(256)
        shares = np.zeros((3, 256))
        for block in np.array_split(self.train.pixels, self.train.pixels.nbytes // 10**7 + 1):
            shares += [np.bincount(block[..., channel].ravel(), minlength=256) for channel in range(3)]
        shares /= shares.sum(axis=1, keepdims=True)
        mean = shares @ levels
        return mean, np.sqrt(np.maximum(shares @ levels**2 - mean**2, 1))  # a channel may be constant


def load_material(recipe: TrainingRecipe, *, root: Path | None, download: bool) -> Material:
    whole = open_images(recipe.data.train, root=root, download=download)
    if whole.labels is None:
        raise ValueError(f"The training images {recipe.data.train} have no labels. Give a labelled set.")
    n_classes = whole.n_classes or int(whole.labels.max()) + 1
    if n_classes < 2:
        raise ValueError(f"The training images {recipe.data.train} are all of one class. It takes two.")
    kept, held_out = cut(whole.labels, n_classes, recipe.data)
    scored = {
        name: open_images(one.data, root=root, download=download) for name, one in recipe.splits.items()
    }
    if len(held_out):
        named = replace(whole, name=None, ids=np.arange(len(whole)) if whole.ids is None else whole.ids)
        scored = {"val": named.take(held_out), **scored}
    class_names = next(filter(None, (one.class_names for one in (whole, *scored.values()))), None)
    for name, images in scored.items():
        _check_classes(name, images, class_names, n_classes)

    size = recipe.data.size
    shape = (size, size) if size else whole.image(0).size[::-1]
    if recipe.training.pad >= min(shape):
        raise ValueError(
            f"`training.pad` = {recipe.training.pad} could shift an image of {shape[0]} x {shape[1]} pixels "
            "out of sight. Lower it."
        )
    _check_memory(len(kept) + sum(map(len, scored.values())), shape)
    splits = {name: _decoded(images, f"split {name!r}", shape, size) for name, images in scored.items()}
    for name, split in recipe.splits.items():
        splits[name] = _noisy(splits[name], split.noise, recipe.data.seed)
    train = _decoded(whole.take(kept), "the training set", shape, size)
    return Material(train, splits, np.bincount(whole.labels[kept]), class_names)


def _check_classes(split: str, images: ImageSet, names: list[str] | None, n_classes: int) -> None:
    advice = "A split must have the training set's classes, in the same order."
    if names and images.class_names not in (None, names):
        raise ValueError(
            f"The split {split!r} has the classes {listing(images.class_names or [])}, but the recipe's "
            f"other images have {listing(names)}. {advice}"
        )
    top_label = -1 if images.labels is None else images.labels.max()
    if images.n_classes not in (None, n_classes) or top_label >= n_classes:
        raise ValueError(
            f"The split {split!r} has {images.n_classes or top_label + 1:,} classes, but the training set "
            f"has {n_classes:,}. {advice}"
        )


def _check_memory(n_images: int, shape: tuple[int, int]) -> None:
    needed, allowed = n_images * shape[0] * shape[1] * 3, usable_memory() / 2
    if needed > allowed:
        raise ValueError(
            f"The recipe's {n_images:,} images of {shape[0]} x {shape[1]} pixels take {needed / 1e9:.1f} GB, "
            f"and may take half the memory, {allowed / 1e9:.1f} GB. Lower `data.size` or `data.per_class`."
        )


def _decoded(images: ImageSet, where: str, shape: tuple[int, int], size: int | None) -> Decoded:
    pixels = np.empty((len(images), *shape, 3), np.uint8)
    with Progress(f"Reading {where}", len(images)) as progress:
        for row in range(len(images)):
            image = ImageOps.fit(images.image(row), shape) if size else images.image(row)
            if image.size[::-1] != shape:
                raise ValueError(
                    f"Image {row:,} of {where} has {image.height} x {image.width} pixels, but the first "
                    f"training image has {shape[0]} x {shape[1]}. Set `data.size` to bring all to one size."
                )
            pixels[row] = image
            progress.update()
    return Decoded(images, pixels)


def _noisy(clean: Decoded, noise: float, seed: int) -> Decoded:
    """The same noise for every model, clipped as a camera would."""
    if not noise:
        return clean
    generator, pixels = np.random.default_rng(seed), clean.pixels.copy()
    for image in pixels:
        image[:] = np.clip(image + generator.normal(0, 255 * noise, image.shape), 0, 255).round()
    return Decoded(replace(clean.images, name=None), pixels, noise)
