"""From a path to the form of store that it names."""

from pathlib import Path

import h5py
import numpy as np

from ensemble_diag.store.backend import Backend
from ensemble_diag.store.export import save_folder
from ensemble_diag.store.file_names import PathLike
from ensemble_diag.store.folder import FORMAT, FolderBackend


def is_store(path: PathLike) -> bool:
    """Whether this is a store of either form, as against a user's own HDF5 file or folder."""
    place = Path(path).expanduser()
    if place.is_dir():
        return (place / "store.json").is_file()
    try:
        with h5py.File(place, "r", locking=False) as file:
            return bool(np.array_equal(file.attrs.get("format"), FORMAT.encode()))
    except OSError:
        return False


def open_backend(path: PathLike, *, writable: bool) -> Backend:
    return FolderBackend(_folder_path(path), writable=writable)


def save_copy(backend: Backend, models: list[str], splits: list[str], path: PathLike) -> None:
    save_folder(backend, models, splits, _folder_path(path))


def _folder_path(path: PathLike) -> Path:
    folder = Path(path).expanduser().resolve()
    if folder.suffix.lower() in (".h5", ".nc"):
        raise ValueError(
            f"A store is a folder, not a single {folder.suffix} file. Give a path without that suffix."
        )
    return folder
