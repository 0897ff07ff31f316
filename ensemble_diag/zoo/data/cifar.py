"""CIFAR-10 and CIFAR-100 as published, in pickles."""

import hashlib
import io
import pickle
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ensemble_diag._messages import listing
from ensemble_diag.zoo.data.arrays import from_arrays
from ensemble_diag.zoo.data.fetching import Home
from ensemble_diag.zoo.data.image_set import ImageSet, Pixels


def read_cifar(home: Home) -> ImageSet:
    options = home.manifest.part.options
    pickles = _pickles(home, [*options.batches, *([options.meta] if options.meta else [])])
    batches = [pickles[name] for name in options.batches]
    columns = [batch.read("data", options.label_key) for batch in batches]
    pixels = Pixels(partial(_read_pixels, batches), _as_images([data for data, _ in columns]))
    labels = np.concatenate([labels for _, labels in columns])
    class_names = pickles[options.meta].read(options.names_key)[0] if options.meta else None
    return from_arrays(pixels, labels, class_names or home.manifest.class_names, batches[0].file)


@dataclass(frozen=True)
class _Pickle:
    file: Path
    algorithm: str
    digest: str

    def read(self, *keys: str | None) -> list[Any]:
        content = self.file.read_bytes()  # the bytes that are checked are the bytes that are unpickled
        if (found := hashlib.new(self.algorithm, content).hexdigest()) != self.digest:
            raise ValueError(
                f"{self.file} was not unpickled: its {self.algorithm} checksum is {found}, not "
                f"{self.digest}. Delete it, and run again to get it afresh."
            )
        try:
            table = _ArraysOnly(io.BytesIO(content), encoding="latin1").load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"{self.file} is no CIFAR file: {error}. Check its manifest.") from error
        if missing := [key for key in keys if key not in table]:
            raise ValueError(f"{self.file} has {listing(table)}, but not {missing[0]!r}. Check its manifest.")
        return [table[key] for key in keys]


def _pickles(home: Home, names: list[str]) -> dict[str, _Pickle]:
    digests: dict[str, tuple[str, str]] = {}
    for name, file in home.manifest.files.items():
        digests |= {member: ("md5", digest) for member, digest in file.members.items()}
        if digest := file.sha256 or file.md5:
            digests[name] = ("sha256" if file.sha256 else "md5", digest)
    if unchecked := [name for name in names if name not in digests]:
        raise ValueError(
            f"The manifest {home.manifest.path} has no checksum for {listing(unchecked)}, and no pickle is "
            "read without one. Add each md5 to the `members` of its archive."
        )
    return {
        name: _Pickle(file, *digests[name]) for name, file in zip(names, home.provide(*names), strict=True)
    }


def _number_type(code: str, *_flags: Any) -> np.dtype:
    """Python 2 wrote the flags as integers, which NumPy now warns of."""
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
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only NumPy arrays are allowed")
        return _ALLOWED[f"{module}.{name}"]


def _read_pixels(batches: list[_Pickle]) -> np.ndarray:
    return _as_images([batch.read("data")[0] for batch in batches])


def _as_images(batches: list[np.ndarray]) -> np.ndarray:
    """A row is the red plane, then the green, then the blue."""
    rows = np.concatenate(batches)
    return np.ascontiguousarray(rows.reshape(len(rows), 3, 32, 32).transpose(0, 2, 3, 1))
