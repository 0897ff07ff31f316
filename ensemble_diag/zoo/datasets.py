"""Opening a data set by name or path, with a reader for each layout that a manifest can describe."""

import hashlib
import io
import pickle
import tarfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ensemble_diag._messages import listing, suggestion, warn
from ensemble_diag.manifests import load, names
from ensemble_diag.zoo import images as classes
from ensemble_diag.zoo.downloads import DatasetFolder, data_root
from ensemble_diag.zoo.images import (
    ImageSet,
    Pixels,
    by_wordnet_id,
    from_arrays,
    imagenet_classes,
    read_folder,
    read_idx,
    read_npy,
    read_npz,
    reading,
)


def open_images(data: str | Path, *, root: Path | None = None, download: bool = True) -> ImageSet:
    """Open a folder, an .npz file, or a manifest given as "NAME", "NAME:PART" or a path.

    A manifest's data are kept in a folder under `root`, and are downloaded if they are missing.
    """
    path = Path(data).expanduser().absolute()
    if _is_manifest(data):
        manifest = load(data, "dataset")
        location = DatasetFolder(manifest, data_root(root) / manifest.directory, download)
        if path.is_dir() and path.resolve() != location.folder.resolve():
            warn(f"{data!r} is taken as the data set of that name. For the folder here, write './{data}'.")
        return read_part(location)
    if not path.exists():
        raise ValueError(
            f"{str(data)!r} is not a folder, a file or the name of a data set. "
            f"{suggestion(data, names('dataset'))}"
        )
    if not path.is_dir() and path.suffix.lower() != ".npz":
        raise ValueError(
            f"{path} cannot be used as data. Give a folder of images, an .npz file or a manifest."
        )
    images = read_folder(path) if path.is_dir() else read_npz(path)
    return replace(images, provenance={"data": str(path), **images.provenance})


def _is_manifest(data: str | Path) -> bool:
    text = str(data)
    if text.endswith(".toml") or text.rpartition(":")[0].endswith(".toml"):
        return True
    return isinstance(data, str) and text.partition(":")[0] in names("dataset")


# CIFAR-10 and CIFAR-100, which are published as pickles.


def _read_cifar(location: DatasetFolder) -> ImageSet:
    options = location.manifest.part.options
    pickles = _pickles(location, [*options.batches, *([options.meta] if options.meta else [])])
    batches = [pickles[name] for name in options.batches]
    columns = [batch.read("data", options.label_key) for batch in batches]
    pixels = Pixels(partial(_read_pixels, batches), _as_images([data for data, _ in columns]))
    labels = np.concatenate([labels for _, labels in columns])
    class_names = pickles[options.meta].read(options.names_key)[0] if options.meta else None
    return from_arrays(pixels, labels, class_names or location.manifest.class_names, batches[0].file)


@dataclass(frozen=True)
class _Pickle:
    """A pickle file that is read only if it matches its published checksum."""

    file: Path
    algorithm: str
    digest: str

    def read(self, *keys: str | None) -> list[Any]:
        content = (
            self.file.read_bytes()
        )  # Reading once ensures that the checked bytes are the unpickled ones.
        if (found := hashlib.new(self.algorithm, content).hexdigest()) != self.digest:
            raise ValueError(
                f"{self.file} was not unpickled: its {self.algorithm} checksum is {found}, not "
                f"{self.digest}. Delete it, and run again to download it."
            )
        try:
            table = _ArraysOnly(io.BytesIO(content), encoding="latin1").load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"{self.file} is not a CIFAR file: {error}. Check its manifest.") from error
        if missing := [key for key in keys if key not in table]:
            raise ValueError(f"{self.file} has {listing(table)}, but not {missing[0]!r}. Check its manifest.")
        return [table[key] for key in keys]


def _pickles(location: DatasetFolder, names: list[str]) -> dict[str, _Pickle]:
    """Fetch the named pickles, and pair each with its checksum from the manifest."""
    digests: dict[str, tuple[str, str]] = {}
    for name, file in location.manifest.files.items():
        digests |= {member: ("md5", digest) for member, digest in file.members.items()}
        if digest := file.sha256 or file.md5:
            digests[name] = ("sha256" if file.sha256 else "md5", digest)
    if unchecked := [name for name in names if name not in digests]:
        raise ValueError(
            f"The manifest {location.manifest.path} has no checksum for {listing(unchecked)}, and no pickle "
            "is read without one. Add each md5 to the `members` of its archive."
        )
    return {
        name: _Pickle(file, *digests[name])
        for name, file in zip(names, location.provide(*names), strict=True)
    }


def _number_type(code: str, *_flags: Any) -> np.dtype:
    """Build an integer dtype. The flags are dropped because NumPy warns about those that Python 2 wrote."""
    dtype = np.dtype(code, copy=True)
    if dtype.kind not in "iu":
        raise pickle.UnpicklingError(f"it holds an array of {dtype}, and only integers are allowed")
    return dtype


_RECONSTRUCT = np.empty(0).__reduce__()[0]
_ALLOWED = {
    "numpy.core.multiarray._reconstruct": _RECONSTRUCT,
    "numpy._core.multiarray._reconstruct": _RECONSTRUCT,
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": _number_type,
}


class _ArraysOnly(pickle.Unpickler):
    """An unpickler that builds only plain values and NumPy arrays of integers."""

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only NumPy arrays are allowed")
        return _ALLOWED[f"{module}.{name}"]


def _read_pixels(batches: list[_Pickle]) -> np.ndarray:
    return _as_images([batch.read("data")[0] for batch in batches])


def _as_images(batches: list[np.ndarray]) -> np.ndarray:
    """Reshape CIFAR rows, which hold the red, green and blue planes in turn, into RGB images."""
    rows = np.concatenate(batches)
    return np.ascontiguousarray(rows.reshape(len(rows), 3, 32, 32).transpose(0, 2, 3, 1))


# ImageNet's validation set: a prepared copy with class folders, or the published images and devkit.

_META, _TRUTH = "data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt"


def _read_imagenet(location: DatasetFolder) -> ImageSet:
    options = location.manifest.part.options
    name, archive, devkit = str(options.folder), str(options.images), str(options.devkit)
    folder = location.folder / name
    if location.missing([name]):
        prepared = f"A prepared copy also works: put it, or a link to it, at {folder}/<WordNet id>/. "
        location.fetch([archive, devkit], otherwise=prepared)
        location.unpack(archive, folder, unless=[name])
    images = read_folder(folder, by_wordnet_id)
    if images.labels is not None:
        return images

    labels = _devkit_labels(*location.provide(devkit))
    if len(labels) != len(images):
        raise ValueError(
            f"{folder} holds {len(images):,} images, but the devkit has labels for {len(labels):,}, and they "
            f"are matched by position. Remove that folder, and it is unpacked again from {archive}."
        )
    classes = list(imagenet_classes())
    provenance = {"labels_from": "devkit"}
    return replace(images, labels=labels, class_names=classes, n_classes=len(classes), provenance=provenance)


def _devkit_labels(devkit: Path) -> np.ndarray:
    """Read the devkit's labels, and map its class numbers to ImageNet-1k indices through WordNet ids."""
    from scipy.io import loadmat

    places = {wnid: place for place, wnid in enumerate(imagenet_classes())}
    with reading(devkit), tarfile.open(devkit) as tar:
        synsets = loadmat(io.BytesIO(_member(tar, _META)), squeeze_me=True)["synsets"]
        wnids = dict(zip(map(int, synsets["ILSVRC2012_ID"]), map(str, synsets["WNID"]), strict=True))
        return np.array([places[wnids[int(line)]] for line in _member(tar, _TRUTH).split()], dtype=np.int64)


def _member(tar: tarfile.TarFile, ending: str) -> bytes:
    """Read the member of an archive whose path has the given ending."""
    for entry in tar:
        if f"/{entry.name}".endswith(f"/{ending}") and (stream := tar.extractfile(entry)):
            return stream.read()
    raise ValueError(f"it has no {ending}")


# A reader for each layout that a manifest can name, and the check of what it read against the manifest.

_SEVERITIES = 5


def read_part(location: DatasetFolder) -> ImageSet:
    """Read the part of a data set that its manifest was loaded for, and check it against the manifest."""
    manifest, options = location.manifest, location.manifest.part.options
    images = _with_classes(READERS[manifest.layout](location), location)
    if options.imbalance is not None:
        images = long_tailed(images, options.imbalance, options.seed)
        if options.counts and list(options.counts) != images.provenance["counts"]:
            raise _mismatch_error(
                location, f"leaves the class counts {images.provenance['counts']}", "others"
            )
    _check_count(images, location)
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


def _pair(read: Callable[[Path], np.ndarray], location: DatasetFolder) -> ImageSet:
    """Read a layout that has one file of images and one of labels."""
    options = location.manifest.part.options
    images, labels = location.provide(str(options.images), str(options.labels))
    return from_arrays(
        Pixels(partial(read, images)), np.array(read(labels)), location.manifest.class_names, images
    )


def _one_severity(location: DatasetFolder) -> ImageSet:
    """Read one of the five equal blocks of a CIFAR-10-C corruption."""
    images = _pair(read_npy, location)
    if len(images) % _SEVERITIES:
        raise _mismatch_error(location, f"has {len(images):,} images of one corruption", "five equal blocks")
    blocks = np.arange(len(images)).reshape(_SEVERITIES, -1)
    return images.take(blocks[(location.manifest.part.options.severity or 1) - 1])


def _npz(location: DatasetFolder) -> ImageSet:
    return read_npz(*location.provide(str(location.manifest.part.options.images)))


def _folders(number: Callable[[Path, list[str]], classes.Numbering], location: DatasetFolder) -> ImageSet:
    """Read a layout with a folder for each class, leaving out the files that the manifest excludes."""
    options = location.manifest.part.options
    (folder,) = location.provide(str(options.folder))
    images = read_folder(folder, number)
    if images.labels is None or images.ids is None:
        raise _mismatch_error(location, f"has its images directly in {folder}", "a folder for each class")
    if not options.exclude:
        return images
    kept = images.take(
        np.flatnonzero([options.exclude not in path.rpartition("/")[2] for path in images.ids])
    )
    if not len(kept):
        raise _mismatch_error(location, f"has {options.exclude!r} in every file name", "others too")
    return replace(kept, provenance=kept.provenance | {"exclude": options.exclude})


def _named_folders(location: DatasetFolder) -> ImageSet:
    if names := location.manifest.class_names:
        return _folders(partial(classes.by_list, class_names=names, rule="the manifest"), location)
    return _folders(classes.numbering, location)


READERS: dict[str, Callable[[DatasetFolder], ImageSet]] = {
    "cifar-pickles": _read_cifar,
    "npy-pair": partial(_pair, read_npy),
    "cifar-c": _one_severity,
    "idx": partial(_pair, read_idx),
    "class-folders": _named_folders,
    "numbered-folders": partial(_folders, classes.by_number),
    "wnid-folders": partial(_folders, classes.by_wordnet_id),
    "imagenet": _read_imagenet,
    "npz": _npz,
}


def _with_classes(images: ImageSet, location: DatasetFolder) -> ImageSet:
    """Take the classes from the manifest if the files have none, and otherwise check that they agree."""
    names, n_classes = list(location.manifest.class_names), location.manifest.n_classes
    if names and images.class_names not in (None, names):
        raise _mismatch_error(
            location, f"has the classes {listing(images.class_names or [])}", listing(names)
        )
    if n_classes and images.n_classes not in (None, n_classes):
        raise _mismatch_error(location, f"has {images.n_classes:,} classes", f"{n_classes:,}")
    if n_classes and images.labels is not None and images.labels.max() >= n_classes:
        raise _mismatch_error(location, f"has the label {images.labels.max()}", f"0 to {n_classes - 1}")
    return replace(images, class_names=names or images.class_names, n_classes=n_classes or images.n_classes)


def _check_count(images: ImageSet, location: DatasetFolder) -> None:
    """Refuse a partial copy of a data set, whose scores would wrongly look comparable to published ones."""
    expected = location.manifest.part.n_images
    if expected in (None, len(images)):
        return
    found = f"has {len(images):,} images"
    if images.labels is not None and images.n_classes:
        empty = np.setdiff1d(np.arange(images.n_classes), images.labels)
        names = np.array(images.class_names)[empty] if images.class_names else empty
        found += f" (none of class {listing(names, most=5)})" if len(empty) else ""
    raise _mismatch_error(location, found, f"{expected:,}")


def _mismatch_error(location: DatasetFolder, found: str, expected: str) -> ValueError:
    return ValueError(
        f"The data set {location.manifest.full_name!r} in {location.folder} {found}, but its manifest "
        f"expects {expected}. Remove the faulty copy so that it is unpacked or fetched again, or correct "
        f"{location.manifest.path}."
    )


# Long-tailed subsets, with exactly the images that LDAM-DRW (Cao et al. 2019) selects.


def long_tail_counts(n_max: float, imbalance: float, n_classes: int) -> list[int]:
    """Return class sizes that decay exponentially from `n_max` to `n_max * imbalance`."""
    return [int(n_max * imbalance ** (label / max(n_classes - 1, 1))) for label in range(n_classes)]


def shuffled_classes(labels: np.ndarray, n_classes: int, seed: int | None) -> list[np.ndarray]:
    """Return the rows of each class, in the order in which a subset selects them."""
    generator = np.random.RandomState(seed)  # default_rng would select different images.
    return [generator.permutation(np.flatnonzero(labels == label)) for label in range(n_classes)]


def long_tailed(images: ImageSet, imbalance: float, seed: int | None) -> ImageSet:
    """Return a long-tailed subset. If the images have no ids, their rows in the full set become the ids."""
    if images.labels is None:
        raise ValueError("A long-tailed subset needs labels, and these images have none.")
    n_classes = images.n_classes or int(images.labels.max()) + 1
    counts = long_tail_counts(len(images) / n_classes, imbalance, n_classes)
    classes = shuffled_classes(images.labels, n_classes, seed)
    kept = [rows[:count] for rows, count in zip(classes, counts, strict=True)]
    recipe = {"imbalance": imbalance, "seed": seed, "counts": [len(rows) for rows in kept]}
    ids = np.arange(len(images)) if images.ids is None else images.ids
    return replace(images, ids=ids, provenance=images.provenance | recipe).take(np.concatenate(kept))
