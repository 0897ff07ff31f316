"""A reader for each layout that a manifest can name, and the check of what it read against the manifest."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ensemble_diag._messages import listing
from ensemble_diag.zoo.data import classes
from ensemble_diag.zoo.data.arrays import from_arrays, read_idx, read_npy, read_npz
from ensemble_diag.zoo.data.cifar import read_cifar
from ensemble_diag.zoo.data.fetching import Home
from ensemble_diag.zoo.data.folders import read_folder
from ensemble_diag.zoo.data.image_set import ImageSet, Pixels
from ensemble_diag.zoo.data.imagenet import read_imagenet
from ensemble_diag.zoo.data.long_tail import long_tailed

_SEVERITIES = 5


def read_part(home: Home) -> ImageSet:
    """The part of a data set that its manifest was loaded for."""
    manifest, options = home.manifest, home.manifest.part.options
    images = _with_classes(READERS[manifest.layout](home), home)
    if options.imbalance is not None:
        images = long_tailed(images, options.imbalance, options.seed)
        if options.counts and list(options.counts) != images.provenance["counts"]:
            raise _disagreement(home, f"leaves the class counts {images.provenance['counts']}", "others")
    _check_count(images, home)
    checksums = {
        name: manifest.files[name].sha256 or manifest.files[name].md5 for name in manifest.part.files
    }
    provenance = {"data": manifest.full_name, "part": manifest.part_name, "published_files": checksums}
    return replace(
        images,
        name=manifest.full_name,
        already_cropped=manifest.already_cropped,
        provenance=provenance | images.provenance,
    )


def _pair(read: Callable[[Path], np.ndarray], home: Home) -> ImageSet:
    options = home.manifest.part.options
    images, labels = home.provide(str(options.images), str(options.labels))
    return from_arrays(
        Pixels(partial(read, images)), np.array(read(labels)), home.manifest.class_names, images
    )


def _one_severity(home: Home) -> ImageSet:
    images = _pair(read_npy, home)
    if len(images) % _SEVERITIES:
        raise _disagreement(home, f"has {len(images):,} images of one corruption", "five equal blocks")
    blocks = np.arange(len(images)).reshape(_SEVERITIES, -1)
    return images.take(blocks[(home.manifest.part.options.severity or 1) - 1])


def _npz(home: Home) -> ImageSet:
    return read_npz(*home.provide(str(home.manifest.part.options.images)))


def _folders(number: Callable[[Path, list[str]], classes.Numbering], home: Home) -> ImageSet:
    options = home.manifest.part.options
    (folder,) = home.provide(str(options.folder))
    images = read_folder(folder, number)
    if images.labels is None or images.ids is None:
        raise _disagreement(home, f"has its images directly in {folder}", "a folder for each class")
    if not options.exclude:
        return images
    kept = images.take(
        np.flatnonzero([options.exclude not in path.rpartition("/")[2] for path in images.ids])
    )
    if not len(kept):
        raise _disagreement(home, f"has {options.exclude!r} in every file name", "others too")
    return replace(kept, provenance=kept.provenance | {"exclude": options.exclude})


def _named_folders(home: Home) -> ImageSet:
    if names := home.manifest.class_names:
        return _folders(partial(classes.by_list, class_names=names, rule="the manifest"), home)
    return _folders(classes.numbering, home)


READERS: dict[str, Callable[[Home], ImageSet]] = {
    "cifar-pickles": read_cifar,
    "npy-pair": partial(_pair, read_npy),
    "cifar-c": _one_severity,
    "idx": partial(_pair, read_idx),
    "class-folders": _named_folders,
    "numbered-folders": partial(_folders, classes.by_number),
    "wnid-folders": partial(_folders, classes.by_wordnet_id),
    "imagenet": read_imagenet,
    "npz": _npz,
}


def _with_classes(images: ImageSet, home: Home) -> ImageSet:
    """The manifest's classes, where the files have none. Where both have them, they must agree."""
    names, n_classes = list(home.manifest.class_names), home.manifest.n_classes
    if names and images.class_names not in (None, names):
        raise _disagreement(home, f"has the classes {listing(images.class_names or [])}", listing(names))
    if n_classes and images.n_classes not in (None, n_classes):
        raise _disagreement(home, f"has {images.n_classes:,} classes", f"{n_classes:,}")
    if n_classes and images.labels is not None and images.labels.max() >= n_classes:
        raise _disagreement(home, f"has the label {images.labels.max()}", f"0 to {n_classes - 1}")
    return replace(images, class_names=names or images.class_names, n_classes=n_classes or images.n_classes)


def _check_count(images: ImageSet, home: Home) -> None:
    """A partial copy under the data set's name would give figures that look comparable, and are not."""
    expected = home.manifest.part.n_images
    if expected in (None, len(images)):
        return
    found = f"has {len(images):,} images"
    if images.labels is not None and images.n_classes:
        empty = np.setdiff1d(np.arange(images.n_classes), images.labels)
        names = np.array(images.class_names)[empty] if images.class_names else empty
        found += f" (none of class {listing(names, most=5)})" if len(empty) else ""
    raise _disagreement(home, found, f"{expected:,}")


def _disagreement(home: Home, found: str, expected: str) -> ValueError:
    return ValueError(
        f"The data set {home.manifest.full_name!r} in {home.folder} {found}, but its manifest expects "
        f"{expected}. Remove the faulty copy so that it is unpacked or fetched again, or correct "
        f"{home.manifest.path}."
    )
