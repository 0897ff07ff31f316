"""The images of a recipe, decoded once and held in memory."""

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


# Cuts a training set: a balanced validation set first, then a long tail.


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


# Batches for a network: shuffled, augmented and normalised on the device.

_CHANNELS_LAST = ("cpu", "cuda")  # on MPS, batch norm then gives wrong gradients or fails


class Feeder:
    def __init__(self, material: Material, training: Training, device: torch.device) -> None:
        self.material, self.training, self.device = material, training, device
        self.layout = torch.channels_last if device.type in _CHANNELS_LAST else torch.contiguous_format
        self.prior = self._floats(material.counts / material.counts.sum())
        self._mean, self._std = map(self._floats, material.statistics)
        self._labels = torch.tensor(material.train.images.labels, dtype=torch.int64, device=device)
        self._padded = F.pad(torch.from_numpy(material.train.pixels), (0, 0, *[training.pad] * 4)).to(device)

    @property
    def n_batches(self) -> int:
        """A last batch of one example is left out, since batch norm cannot train on it."""
        return (len(self._labels) - 2) // self.training.batch_size + 1

    def epoch(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Inputs and labels. The draws are made on the CPU, so that every device sees the same."""
        n_images, height, width, _ = self.material.train.pixels.shape
        order = torch.randperm(n_images).to(self.device)
        tops, lefts = torch.randint(2 * self.training.pad + 1, (2, n_images, 1)).to(self.device)
        flipped = (torch.rand(n_images, 1) < 0.5 * self.training.flip).to(self.device)
        down, across = (torch.arange(length, device=self.device) for length in (height, width))
        for rows in order.split(self.training.batch_size)[: self.n_batches]:
            ys = tops[rows] + down
            xs = lefts[rows] + torch.where(flipped[rows], across.flip(0), across)
            yield self._inputs(self._crops(rows, ys, xs)), self._labels[rows]

    def plain(self, split: str) -> Iterator[Tensor]:
        """The inputs of a split, in order and not augmented."""
        for pixels in torch.from_numpy(self.material.splits[split].pixels).split(self.training.batch_size):
            yield self._inputs(pixels.to(self.device))

    def own_generators(self) -> AbstractContextManager[None]:
        """Within this, seeding torch leaves the caller's random numbers as they were."""
        return torch.random.fork_rng(range(torch.cuda.device_count()) if self.device.type == "cuda" else [])

    def _crops(self, rows: Tensor, ys: Tensor, xs: Tensor) -> Tensor:
        """One flat index is three times as fast as an index for each axis."""
        _, height, width, _ = self._padded.shape
        places = (rows[:, None, None] * height + ys[:, :, None]) * width + xs[:, None]
        return self._padded.flatten(0, 2).index_select(0, places.flatten()).unflatten(0, places.shape)

    def _inputs(self, pixels: Tensor) -> Tensor:
        # Written out along a row, since a broadcast over three channels is not vectorised.
        mean, std = (values.repeat(pixels.shape[2], 1) for values in (self._mean, self._std))
        return ((pixels - mean) / std).permute(0, 3, 1, 2).contiguous(memory_format=self.layout)

    def _floats(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)
