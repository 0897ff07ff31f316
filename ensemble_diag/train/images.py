"""The images of a training recipe, which are decoded once, held in memory and served in batches."""

import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor
from torch.nn import functional as F

from ensemble_diag._machine import usable_memory
from ensemble_diag._messages import listing
from ensemble_diag._progress import Progress
from ensemble_diag.train.schema import Data, Training, TrainingRecipe
from ensemble_diag.zoo.datasets import long_tail_counts, open_images, shuffled_classes
from ensemble_diag.zoo.images import ImageSet


@dataclass(frozen=True, eq=False)
class DecodedImages:
    """An image set with its decoded pixels, and the standard deviation of any added noise."""

    images: ImageSet
    pixels: np.ndarray  # The type is uint8, and the shape is (example, height, width, 3).
    noise: float = 0.0

    @cached_property
    def digest(self) -> str:
        """A digest of the pixels and labels, which identifies the images wherever they are stored."""
        digest = hashlib.sha256(self.pixels.data)
        if self.images.labels is not None:
            digest.update(self.images.labels.astype("<i8").tobytes())
        return digest.hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class RecipeImages:
    """The training images of a recipe, the splits to score, and the training class counts."""

    train: DecodedImages
    splits: dict[str, DecodedImages]
    counts: np.ndarray
    class_names: list[str] | None

    @cached_property
    def statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and standard deviation in the training images, from 0 to 255."""
        levels = np.arange(256)
        frequencies = np.zeros((3, 256))
        for block in np.array_split(self.train.pixels, self.train.pixels.nbytes // 10**7 + 1):
            frequencies += [np.bincount(block[..., channel].ravel(), minlength=256) for channel in range(3)]
        frequencies /= frequencies.sum(axis=1, keepdims=True)
        mean = frequencies @ levels
        return mean, np.sqrt(np.maximum(frequencies @ levels**2 - mean**2, 1))  # A channel may be constant.


def load_images(recipe: TrainingRecipe, *, root: Path | None, download: bool) -> RecipeImages:
    """Open, check and decode the training set and every split of a recipe."""
    whole = open_images(recipe.data.train, root=root, download=download)
    if whole.labels is None:
        raise ValueError(f"The training images {recipe.data.train} have no labels. Give a labelled set.")
    n_classes = whole.n_classes or int(whole.labels.max()) + 1
    if n_classes < 2:
        raise ValueError(
            f"The training images {recipe.data.train} all have the same class. At least two are needed."
        )
    kept, held_out = training_and_validation_rows(whole.labels, n_classes, recipe.data)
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
            "completely out of view. Lower it."
        )
    _check_memory(len(kept) + sum(map(len, scored.values())), shape)
    splits = {name: _decode(images, f"split {name!r}", shape, size) for name, images in scored.items()}
    for name, split in recipe.splits.items():
        splits[name] = _with_noise(splits[name], split.noise, recipe.data.seed)
    train = _decode(whole.take(kept), "the training set", shape, size)
    return RecipeImages(train, splits, np.bincount(whole.labels[kept]), class_names)


def _check_classes(split: str, images: ImageSet, names: list[str] | None, n_classes: int) -> None:
    """Check that a split has the same classes as the training set, in the same order."""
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
            f"but may use only half the memory, {allowed / 1e9:.1f} GB. Lower `data.size` or "
            "`data.per_class`."
        )


def _decode(images: ImageSet, where: str, shape: tuple[int, int], size: int | None) -> DecodedImages:
    """Decode an image set into one array, resizing and cropping it if the recipe gives a size."""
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
    return DecodedImages(images, pixels)


def _with_noise(clean: DecodedImages, noise: float, seed: int) -> DecodedImages:
    """Add Gaussian noise and clip it to the range of a pixel. Every model sees the same noise."""
    if not noise:
        return clean
    generator, pixels = np.random.default_rng(seed), clean.pixels.copy()
    for image in pixels:
        image[:] = np.clip(image + generator.normal(0, 255 * noise, image.shape), 0, 255).round()
    return DecodedImages(replace(clean.images, name=None), pixels, noise)


def training_and_validation_rows(
    labels: np.ndarray, n_classes: int, data: Data
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows to train on, and the rows of a balanced validation set.

    Validation images come from the end of each shuffled class and training images from its start. The
    training set is therefore the usual long-tailed subset, except in a class that is too small to supply
    both.
    """
    classes = shuffled_classes(labels, n_classes, data.seed)
    sizes = np.array([len(rows) for rows in classes])
    if sizes.min() <= data.validation:
        raise ValueError(
            f"Class {sizes.argmin()} of {data.train} has {sizes.min():,} images"
            + (f", and `data.validation` holds out {data.validation:,}. Lower it." if sizes.min() else ".")
            + " Every class needs an image to train on."
        )
    kept = np.minimum(_class_counts(sizes, data), sizes - data.validation)
    return (
        np.sort(np.concatenate([rows[:count] for rows, count in zip(classes, kept, strict=True)])),
        np.sort(np.concatenate([rows[len(rows) - data.validation :] for rows in classes])),
    )


def _class_counts(sizes: np.ndarray, data: Data) -> np.ndarray:
    """Return the number of training images that the recipe asks for in each class."""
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
            f"{sizes[short[0]]:,}. Lower `data.per_class`, or leave out `data.imbalance` if the data are "
            "already imbalanced."
        )
    return counts


_CHANNELS_LAST = ("cpu", "cuda")  # On MPS, this layout breaks the gradients of batch norm.


class BatchLoader:
    """Serves batches that are shuffled, augmented and normalised on the device."""

    def __init__(self, data: RecipeImages, training: Training, device: torch.device) -> None:
        self.data, self.training, self.device = data, training, device
        self.layout = torch.channels_last if device.type in _CHANNELS_LAST else torch.contiguous_format
        self.prior = self._floats(data.counts / data.counts.sum())
        self._mean, self._std = map(self._floats, data.statistics)
        self._labels = torch.tensor(data.train.images.labels, dtype=torch.int64, device=device)
        self._padded = F.pad(torch.from_numpy(data.train.pixels), (0, 0, *[training.pad] * 4)).to(device)

    @property
    def n_batches(self) -> int:
        """The number of batches in an epoch. A last batch of one is dropped, as batch norm needs two."""
        return (len(self._labels) - 2) // self.training.batch_size + 1

    def epoch(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield inputs and labels. Random numbers are drawn on the CPU, so every device sees the same."""
        n_images, height, width, _ = self.data.train.pixels.shape
        order = torch.randperm(n_images).to(self.device)
        tops, lefts = torch.randint(2 * self.training.pad + 1, (2, n_images, 1)).to(self.device)
        flipped = (torch.rand(n_images, 1) < 0.5 * self.training.flip).to(self.device)
        down, across = (torch.arange(length, device=self.device) for length in (height, width))
        for rows in order.split(self.training.batch_size)[: self.n_batches]:
            ys = tops[rows] + down
            xs = lefts[rows] + torch.where(flipped[rows], across.flip(0), across)
            yield self._inputs(self._crops(rows, ys, xs)), self._labels[rows]

    def unaugmented(self, split: str) -> Iterator[Tensor]:
        """Yield the inputs of a split in order, without augmentation."""
        for pixels in torch.from_numpy(self.data.splits[split].pixels).split(self.training.batch_size):
            yield self._inputs(pixels.to(self.device))

    def forked_rng(self) -> AbstractContextManager[None]:
        """Return a context that restores the caller's random state when it ends."""
        return torch.random.fork_rng(range(torch.cuda.device_count()) if self.device.type == "cuda" else [])

    def _crops(self, rows: Tensor, ys: Tensor, xs: Tensor) -> Tensor:
        """Gather random crops with one flat index, which is faster than an index for each axis."""
        _, height, width, _ = self._padded.shape
        indices = (rows[:, None, None] * height + ys[:, :, None]) * width + xs[:, None]
        return self._padded.flatten(0, 2).index_select(0, indices.flatten()).unflatten(0, indices.shape)

    def _inputs(self, pixels: Tensor) -> Tensor:
        """Normalise pixels, and arrange them as (example, channel, height, width)."""
        # The statistics are repeated along a row, because a broadcast over three channels is not vectorised.
        mean, std = (values.repeat(pixels.shape[2], 1) for values in (self._mean, self._std))
        return ((pixels - mean) / std).permute(0, 3, 1, 2).contiguous(memory_format=self.layout)

    def _floats(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)
