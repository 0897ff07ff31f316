"""Images held in arrays: the .npz, .npy and IDX formats, and the checks that they share."""

import gzip
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ensemble_diag._messages import listing
from ensemble_diag.zoo.data.image_set import ImageSet, Pixels

_KEYS = ("images", "labels", "class_names", "ids")
_DAMAGE = (OSError, EOFError, ValueError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


def read_npz(file: Path) -> ImageSet:
    with reading(file), file.open("rb") as stream, np.lib.npyio.NpzFile(stream) as contents:
        keys = list(contents)
        small = {key: contents[key] for key in _KEYS[1:] if key in keys}
    if "images" not in keys or ("labels" not in keys and not set(keys) <= set(_KEYS)):
        raise ValueError(
            f"{file} holds {listing(keys) or 'nothing'}. Save np.savez(file, images=..., labels=...), "
            "with class_names= and ids= if you have them."
        )
    names = small.get("class_names")
    if names is not None and (names.ndim != 1 or len(np.unique(names)) < len(names)):
        raise ValueError(f"The class_names of {file} must be a list with a different name for each class.")
    class_names = None if names is None else names.astype(str).tolist()
    images = from_arrays(Pixels(partial(_npz_images, file)), small.get("labels"), class_names, file)
    return replace(images, ids=_checked_ids(small["ids"], len(images), file)) if "ids" in small else images


def from_arrays(
    pixels: Pixels, labels: np.ndarray | None, class_names: Sequence[str] | None, file: Path
) -> ImageSet:
    n_images = len(_checked_pixels(pixels.load(), file))
    return ImageSet(
        pixels,
        np.arange(n_images),
        labels=None if labels is None else _checked_labels(labels, n_images, class_names, file),
        class_names=list(class_names) if class_names else None,
        n_classes=len(class_names) if class_names else None,
    )


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Name the file in whatever its reader finds wrong with it."""
    try:
        yield
    except _DAMAGE as error:
        advice = (
            "Save plain arrays of numbers or text" if "pickle" in str(error) else "Save or fetch it again"
        )
        raise ValueError(f"{file} cannot be read: {str(error).rstrip('.')}. {advice}.") from error


def read_npy(file: Path) -> np.ndarray:
    """The array, mapped: a block of CIFAR-10-C is a fifth of its file."""
    with reading(file):
        return np.lib.format.open_memmap(file, mode="r")


def read_idx(file: Path) -> np.ndarray:
    """An array of bytes in the IDX format of MNIST, gzipped if its name says so."""
    with reading(file):
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        if len(content) < 4 or not content.startswith(b"\0\0\x08"):
            raise ValueError("it is not an IDX file of unsigned bytes")
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def _npz_images(file: Path) -> np.ndarray:
    with reading(file), np.load(file) as contents:
        images = contents["images"]
    return images[..., 0] if images.ndim == 4 and images.shape[3] == 1 else images


def _checked_pixels(pixels: np.ndarray, file: Path) -> np.ndarray:
    if pixels.dtype != np.uint8:
        raise ValueError(
            f"The images of {file} are {pixels.dtype}. Save them as uint8, from 0 to 255 and not normalised: "
            "each model applies its own preprocessing."
        )
    if pixels.ndim < 3 or pixels.shape[3:] not in ((), (3,)) or pixels.size == 0:
        channels_first = pixels.ndim == 4 and pixels.shape[1] in (1, 3)
        raise ValueError(
            f"The images of {file} have shape {pixels.shape}. Give (image, height, width) for grey or "
            "(image, height, width, 3) for RGB"
            + (", as images.transpose(0, 2, 3, 1) does." if channels_first else ".")
        )
    return pixels


def _checked_labels(labels: np.ndarray, n_images: int, names: Sequence[str] | None, file: Path) -> np.ndarray:
    if labels.shape not in ((n_images,), (n_images, 1)):
        raise ValueError(
            f"{file} has {n_images:,} images, but labels of shape {labels.shape}. Give one label an image."
        )
    labels = labels.ravel()
    if labels.dtype.kind in "SU":
        return _places(labels.astype(str).tolist(), names or [], file)
    limit = len(names) if names else np.iinfo(np.int32).max
    wrong = ~((labels >= 0) & (labels < limit) & (labels == np.floor(labels)))
    if wrong.any():
        raise ValueError(
            f"The labels of {file} must be whole numbers from 0{f' to {limit - 1}' if names else ' up'}, "
            f"but row {wrong.argmax():,} has {labels[wrong][0]}. If they count from 1, subtract 1."
        )
    return labels.astype(np.int64)


def _places(labels: list[str], names: Sequence[str], file: Path) -> np.ndarray:
    places = {name: place for place, name in enumerate(names)}
    if strangers := sorted(set(labels) - set(places)):
        raise ValueError(
            f"The labels {listing(strangers, most=5)} of {file} are not among its class_names. "
            "Save class_names with every class, in the order of the model's outputs."
        )
    return np.array([places[label] for label in labels], dtype=np.int64)


def _checked_ids(ids: np.ndarray, n_images: int, file: Path) -> np.ndarray:
    if ids.shape != (n_images,) or ids.dtype.kind not in "iuSU" or len(np.unique(ids)) < n_images:
        raise ValueError(
            f"The ids of {file} must be {n_images:,} different integers or texts, one an image. They are "
            f"{ids.dtype} of shape {ids.shape}, with {len(np.unique(ids)):,} different values."
        )
    return ids.astype(str) if ids.dtype.kind == "S" else ids
