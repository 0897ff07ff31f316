"""Image sets in a fixed order, with their labels and ids, and the readers of folders and array files."""

import gzip
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from ensemble_diag._extras import require
from ensemble_diag._messages import listing

Image = require("PIL.Image", extra="torch", to="read images")

FORMATS = {
    ".avif": "AVIF", ".bmp": "BMP", ".gif": "GIF", ".jpeg": "JPEG", ".jpg": "JPEG", ".pgm": "PPM",
    ".png": "PNG", ".ppm": "PPM", ".tif": "TIFF", ".tiff": "TIFF", ".webp": "WEBP",
}  # fmt: skip
_DECODERS = tuple(dict.fromkeys(["JPEG", "PNG", *FORMATS.values()]))


class Pictures(Protocol):
    """A source of images that can be indexed by row."""

    def __getitem__(self, row: int) -> Any:
        """Return one image as a PIL image in RGB."""

    def stored_bytes(self, row: int) -> bytes:
        """Return one image as it is stored, without decoding it."""


@dataclass(frozen=True, eq=False)
class Files:
    """Images in files. The paths are kept in one array, which forked workers share without copying."""

    folder: Path
    paths: np.ndarray

    def __getitem__(self, row: int) -> Any:
        file = self.folder / self.paths[row]
        try:
            with Image.open(file, formats=_DECODERS) as image:
                if not image.mode.startswith(("I", "F")):
                    return image.convert("RGB")
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise ValueError(f"The image {file} cannot be read: {error}. Replace it or remove it.") from error
        raise ValueError(
            f"The image {file} has over 8 bits per pixel, which RGB would clip. Scale it to 8 bits."
        )

    def stored_bytes(self, row: int) -> bytes:
        with reading(file := self.folder / self.paths[row]):
            return file.read_bytes()


@dataclass(eq=False)
class Pixels:
    """Images in a uint8 array. The array is not pickled; a worker process calls `read` to get it again."""

    read: Callable[[], np.ndarray]
    array: np.ndarray | None = None

    def load(self) -> np.ndarray:
        if self.array is None:
            self.array = self.read()
        return self.array

    def __getitem__(self, row: int) -> Any:
        return Image.fromarray(np.ascontiguousarray(self.load()[row])).convert("RGB")

    def stored_bytes(self, row: int) -> bytes:
        return self.load()[row].tobytes()

    def __reduce__(self) -> tuple[Any, ...]:
        return Pixels, (self.read,)


@dataclass(frozen=True, eq=False, repr=False)
class ImageSet:
    """A sequence of images, in which example `i` is `pictures[rows[i]]`.

    `n_classes` is None if the data do not give the number of classes.
    """

    pictures: Pictures
    rows: np.ndarray
    labels: np.ndarray | None = None
    ids: np.ndarray | None = None
    class_names: list[str] | None = None
    n_classes: int | None = None
    name: str | None = None
    already_cropped: bool = False
    provenance: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"<ImageSet {self.name or self.provenance.get('data')}: {len(self):,} images>"

    def image(self, index: int) -> Any:
        """Return one example as a PIL image in RGB."""
        return self.pictures[int(self.rows[index])]

    def take(self, indices: np.ndarray) -> Self:
        """Return the subset of these examples, with their labels and ids."""
        labels, ids = (None if values is None else values[indices] for values in (self.labels, self.ids))
        return replace(self, rows=self.rows[indices], labels=labels, ids=ids)


# Images held in arrays: the .npz, .npy and IDX formats, and the checks that they share.

_KEYS = ("images", "labels", "class_names", "ids")
_DAMAGE = (OSError, EOFError, ValueError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


def read_npz(file: Path) -> ImageSet:
    """Read an .npz file with `images`, and optionally `labels`, `class_names` and `ids`."""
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
    """Check arrays of images and labels, and combine them. `file` is named in error messages."""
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
    """Turn any error that a damaged file causes into a ValueError that names the file."""
    try:
        yield
    except _DAMAGE as error:
        advice = (
            "Save plain arrays of numbers or text" if "pickle" in str(error) else "Save or fetch it again"
        )
        raise ValueError(f"{file} cannot be read: {str(error).rstrip('.')}. {advice}.") from error


def read_npy(file: Path) -> np.ndarray:
    """Map an array into memory, since a job may need only part of it, such as one severity of CIFAR-10-C."""
    with reading(file):
        return np.lib.format.open_memmap(file, mode="r")


def read_idx(file: Path) -> np.ndarray:
    """Read an array of bytes in MNIST's IDX format, which is gzipped if the name ends in ".gz"."""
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
            f"{file} has {n_images:,} images, but labels of shape {labels.shape}. Give one label for each "
            "image."
        )
    labels = labels.ravel()
    if labels.dtype.kind in "SU":
        return _label_indices(labels.astype(str).tolist(), names or [], file)
    limit = len(names) if names else np.iinfo(np.int32).max
    wrong = ~((labels >= 0) & (labels < limit) & (labels == np.floor(labels)))
    if wrong.any():
        raise ValueError(
            f"The labels of {file} must be whole numbers from 0{f' to {limit - 1}' if names else ' up'}, "
            f"but row {wrong.argmax():,} has {labels[wrong][0]}. If they count from 1, subtract 1."
        )
    return labels.astype(np.int64)


def _label_indices(labels: list[str], names: Sequence[str], file: Path) -> np.ndarray:
    """Convert labels that are class names into class indices."""
    indices = {name: index for index, name in enumerate(names)}
    if unknown := sorted(set(labels) - set(indices)):
        raise ValueError(
            f"The labels {listing(unknown, most=5)} of {file} are not among its class_names. "
            "Save class_names with every class, in the order of the model's outputs."
        )
    return np.array([indices[label] for label in labels], dtype=np.int64)


def _checked_ids(ids: np.ndarray, n_images: int, file: Path) -> np.ndarray:
    if ids.shape != (n_images,) or ids.dtype.kind not in "iuSU" or len(np.unique(ids)) < n_images:
        raise ValueError(
            f"The ids of {file} must be {n_images:,} distinct integers or strings, one for each image. They "
            f"are {ids.dtype} of shape {ids.shape}, with {len(np.unique(ids)):,} distinct values."
        )
    return ids.astype(str) if ids.dtype.kind == "S" else ids


# The rules that assign a label to each class folder.

CLASS_LIST, IMAGENET, NUMBERS, SORTED_NAMES = "classes.txt", "ImageNet-1k", "folder numbers", "sorted names"
_WORDNET_ID = re.compile(r"n[0-9]{8}")
_NUMBER = re.compile(r"[0-9]{1,9}")
_LIST_THEM = (
    f"list the classes in a {CLASS_LIST} in that folder, one per line in the order of the model's outputs"
)


@dataclass(frozen=True)
class Numbering:
    """The label of each class folder, and the name of the rule that assigned it."""

    rule: str
    labels: dict[str, int]
    class_names: list[str] | None


@cache
def imagenet_classes() -> tuple[str, ...]:
    """Return the WordNet ids of ImageNet-1k, in the order that pretrained models use."""
    timm_data = require("timm.data", extra="torch", to="number ImageNet's classes")
    return tuple(timm_data.ImageNetInfo("imagenet-1k").label_names())


def numbering(folder: Path, found: list[str]) -> Numbering:
    """Assign labels to the class folders `found` in `folder`, by the first rule that applies."""
    if (folder / CLASS_LIST).is_file():
        return by_list(folder, found, _read_class_list(folder / CLASS_LIST), rule=CLASS_LIST)
    if _all_or_none(_WORDNET_ID, "WordNet id", folder, found):
        return by_wordnet_id(folder, found)
    if _all_or_none(_NUMBER, "number", folder, found):
        return by_number(folder, found)
    return by_list(folder, found, sorted(found), rule=SORTED_NAMES)


def by_wordnet_id(folder: Path, found: list[str]) -> Numbering:
    """Label each folder with the ImageNet-1k index of its WordNet id."""
    return by_list(folder, found, imagenet_classes(), rule=IMAGENET)


def by_list(folder: Path, found: list[str], class_names: Sequence[str], *, rule: str) -> Numbering:
    """Label each folder with the position of its name in a list, whichever other folders are present."""
    indices = {name: index for index, name in enumerate(class_names)}
    if unknown := [name for name in found if name not in indices]:
        raise ValueError(
            f"{folder} has the folders {listing(unknown, most=5)}, which are not among the classes of "
            f"{rule} ({listing(class_names, most=3)}). Rename or move them"
            + (f", or {_LIST_THEM}." if rule == IMAGENET else ", or add them there.")
        )
    return Numbering(rule, {name: indices[name] for name in found}, list(class_names))


def by_number(folder: Path, found: list[str]) -> Numbering:
    """Label each folder with the number that is its name."""
    if words := [name for name in found if not _NUMBER.fullmatch(name)]:
        raise ValueError(f"The folders in {folder} should be named by class number, unlike {listing(words)}.")
    labels = {name: int(name) for name in found}
    if len(set(labels.values())) < len(labels):
        raise ValueError(f"Two folders in {folder} have the same number, as '1' and '01' do. Merge them.")
    return Numbering(NUMBERS, labels, None)


def _all_or_none(pattern: re.Pattern[str], what: str, folder: Path, found: list[str]) -> bool:
    """Return whether all the folder names match a pattern, and raise if only some of them do."""
    others = [name for name in found if not pattern.fullmatch(name)]
    if 0 < len(others) < len(found):
        raise ValueError(
            f"Some folders in {folder} are named by {what}, but not {listing(others, most=5)}, so their "
            f"labels are ambiguous. Move those folders elsewhere, or {_LIST_THEM}."
        )
    return not others


def _read_class_list(file: Path) -> list[str]:
    lines = file.read_text(encoding="utf-8-sig", errors="replace").rstrip().splitlines()
    names = [line.strip() for line in lines]
    if "" in names or len(set(names)) < len(names):
        raise ValueError(f"{file} has a blank or repeated line. Give each class one line of its own.")
    return names


# Folders of image files, with a folder for each class or without labels.


def read_folder(folder: Path, number: Callable[[Path, list[str]], Numbering] = numbering) -> ImageSet:
    """List the images under `folder`, sorted by id. `number` assigns labels to the class folders."""
    paths = sorted(_image_paths(folder))
    if not paths:
        raise ValueError(f"{folder} holds no images. Their names must end in {listing(FORMATS)}.")
    loose = [path for path in paths if "/" not in path]
    if len(loose) == len(paths):
        return ImageSet(Files(folder, np.array(paths)), np.arange(len(paths)), ids=np.array(paths))
    if loose:
        raise ValueError(
            f"{folder} has images that are outside its class folders: {listing(loose, most=3)}. "
            "Move each into the folder of its class, or remove it."
        )

    # An empty folder is a class too: leaving it out would renumber those after it.
    classes = number(folder, sorted(entry.name for entry in _visible(folder) if entry.is_dir()))
    _check_depth(folder, paths, classes)
    ids = _ids(paths, classes)
    images = ImageSet(
        Files(folder, np.array(paths)),
        np.arange(len(paths)),
        labels=np.array([classes.labels[path.partition("/")[0]] for path in paths], dtype=np.int64),
        ids=ids,
        class_names=classes.class_names,
        n_classes=len(classes.class_names) if classes.class_names else None,
        provenance={"labels_from": classes.rule},
    )
    return images.take(np.argsort(ids))


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
    except OSError as error:
        raise ValueError(f"The folder {folder} cannot be listed: {error.strerror}.") from error


def _image_paths(folder: Path, prefix: str = "", above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Yield the relative paths of all images under a folder, following links."""
    real = folder.resolve()
    if real in above:
        raise ValueError(f"{folder} links back to a folder above it. Remove the link.")
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _image_paths(folder / entry.name, f"{prefix}{entry.name}/", above | {real})
        elif entry.name.lower().endswith(tuple(FORMATS)):
            yield prefix + entry.name


def _check_depth(folder: Path, paths: list[str], classes: Numbering) -> None:
    """Refuse nested images, which suggest that the folders are splits or severities instead of classes."""
    deep = next((path for path in paths if path.count("/") > 1), None)
    if deep and classes.rule in (SORTED_NAMES, NUMBERS):
        raise ValueError(
            f"{folder} has images more than one folder down, such as {deep!r}. Name the folder that holds "
            f"the class folders, perhaps {folder / deep.partition('/')[0]}. "
            f"If {listing(classes.labels, most=3)} are classes, list them in {folder / CLASS_LIST}."
        )


def _ids(paths: list[str], classes: Numbering) -> np.ndarray:
    """Return the paths as ids, or for ImageNet the file names, which are the same in ImageNet-C."""
    names = [path.rpartition("/")[2] for path in paths]
    return np.array(names if classes.rule == IMAGENET and len(set(names)) == len(names) else paths)
