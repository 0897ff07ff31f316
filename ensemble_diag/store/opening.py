"""From a path to the form of store that it names."""

from pathlib import Path

from ensemble_diag.store.backends import folder, hdf5, single_file
from ensemble_diag.store.backends.base import Backend
from ensemble_diag.store.backends.disk import DamagedFileError
from ensemble_diag.store.backends.saving import save_file, save_folder
from ensemble_diag.store.records import PathLike


def is_store(path: PathLike) -> bool:
    """Whether this is a store of either form, as against a user's own HDF5 file or folder."""
    place = absolute(path)
    if not place.is_file():
        return folder.looks_like_store(place)
    try:
        with hdf5.opened(place) as file:
            return single_file.states_format(file)
    except DamagedFileError:
        return False


def open_backend(path: PathLike, *, writable: bool) -> Backend:
    place = absolute(path)
    if not names_single_file(place):
        return folder.FolderBackend(place, writable=writable)
    if writable:
        single_file.refuse_writing(place)
    if not place.exists():
        raise ValueError(f"There is no store at {place}. Check the path.")
    return single_file.SingleFileBackend(place)


def save_copy(backend: Backend, models: list[str], splits: list[str], path: PathLike) -> None:
    place = absolute(path)
    (save_file if names_single_file(place) else save_folder)(backend, models, splits, place)


def absolute(path: PathLike) -> Path:
    return Path(path).expanduser().resolve()


def names_single_file(place: Path) -> bool:
    """By its suffix or, since downloads and links lose their suffixes, by what it holds."""
    return not place.is_dir() and (place.suffix.lower() in (".h5", ".nc") or is_store(place))
