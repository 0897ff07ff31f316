"""ImageNet's validation set: a prepared copy with class folders, or the published images and devkit."""

import io
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from ensemble_diag.zoo.data.arrays import reading
from ensemble_diag.zoo.data.classes import by_wordnet_id, imagenet_classes
from ensemble_diag.zoo.data.fetching import Home
from ensemble_diag.zoo.data.folders import read_folder
from ensemble_diag.zoo.data.image_set import ImageSet

_META, _TRUTH = "data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt"


def read_imagenet(home: Home) -> ImageSet:
    options = home.manifest.part.options
    name, archive, devkit = str(options.folder), str(options.images), str(options.devkit)
    folder = home.folder / name
    if home.missing([name]):
        prepared = f"A prepared copy does as well: put it, or a link to it, at {folder}/<WordNet id>/. "
        home.fetch([archive, devkit], otherwise=prepared)
        home.unpack(archive, folder, unless=[name])
    images = read_folder(folder, by_wordnet_id)
    if images.labels is not None:
        return images

    labels = _devkit_labels(*home.provide(devkit))
    if len(labels) != len(images):
        raise ValueError(
            f"{folder} holds {len(images):,} images, but the devkit has labels for {len(labels):,}, and they "
            f"are matched by position. Remove that folder, and it is unpacked again from {archive}."
        )
    classes = list(imagenet_classes())
    provenance = {"labels_from": "devkit"}
    return replace(images, labels=labels, class_names=classes, n_classes=len(classes), provenance=provenance)


def _devkit_labels(devkit: Path) -> np.ndarray:
    """The devkit numbers the classes in its own way, which `meta.mat` maps to WordNet ids."""
    from scipy.io import loadmat

    places = {wnid: place for place, wnid in enumerate(imagenet_classes())}
    with reading(devkit), tarfile.open(devkit) as tar:
        synsets = loadmat(io.BytesIO(_member(tar, _META)), squeeze_me=True)["synsets"]
        wnids = dict(zip(map(int, synsets["ILSVRC2012_ID"]), map(str, synsets["WNID"]), strict=True))
        return np.array([places[wnids[int(line)]] for line in _member(tar, _TRUTH).split()], dtype=np.int64)


def _member(tar: tarfile.TarFile, ending: str) -> bytes:
    for entry in tar:
        if f"/{entry.name}".endswith(f"/{ending}") and (stream := tar.extractfile(entry)):
            return stream.read()
    raise ValueError(f"it has no {ending}")
