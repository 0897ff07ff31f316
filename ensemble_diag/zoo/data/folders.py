"""Folders of image files, with a folder for each class or without labels."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ensemble_diag._messages import listing
from ensemble_diag.zoo.data.classes import CLASS_LIST, IMAGENET, NUMBERS, SORTED_NAMES, Numbering, numbering
from ensemble_diag.zoo.data.image_set import FORMATS, Files, ImageSet


def read_folder(folder: Path, number: Callable[[Path, list[str]], Numbering] = numbering) -> ImageSet:
    """The images under `folder`, sorted by id. `number` gives the class folders their labels."""
    paths = sorted(_image_paths(folder))
    if not paths:
        raise ValueError(f"{folder} holds no images. Their names must end in {listing(FORMATS)}.")
    loose = [path for path in paths if "/" not in path]
    if len(loose) == len(paths):
        return ImageSet(Files(folder, np.array(paths)), np.arange(len(paths)), ids=np.array(paths))
    if loose:
        raise ValueError(
            f"{folder} has folders of images, and beside them images of no class: {listing(loose, most=3)}. "
            "Move each into the folder of its class, or away."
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
    real = folder.resolve()
    if real in above:
        raise ValueError(f"{folder} links back to a folder above it. Remove the link.")
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _image_paths(folder / entry.name, f"{prefix}{entry.name}/", above | {real})
        elif entry.name.lower().endswith(tuple(FORMATS)):
            yield prefix + entry.name


def _check_depth(folder: Path, paths: list[str], classes: Numbering) -> None:
    """Splits ("train", "val") and severities ("1" to "5") would pass for classes, but for their depth."""
    deep = next((path for path in paths if path.count("/") > 1), None)
    if deep and classes.rule in (SORTED_NAMES, NUMBERS):
        raise ValueError(
            f"{folder} has images more than one folder down, such as {deep!r}. Name the folder that holds "
            f"the class folders, perhaps {folder / deep.partition('/')[0]}. "
            f"If {listing(classes.labels, most=3)} are classes, list them in {folder / CLASS_LIST}."
        )


def _ids(paths: list[str], classes: Numbering) -> np.ndarray:
    """ImageNet's file names identify an image in any layout and under any corruption; elsewhere, paths do."""
    names = [path.rpartition("/")[2] for path in paths]
    return np.array(names if classes.rule == IMAGENET and len(set(names)) == len(names) else paths)
