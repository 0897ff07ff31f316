"""From what a user calls the data to its images."""

from dataclasses import replace
from pathlib import Path

from ensemble_diag._messages import suggestion, warn
from ensemble_diag.manifests import load, names
from ensemble_diag.zoo.data.arrays import read_npz
from ensemble_diag.zoo.data.fetching import Home, data_root
from ensemble_diag.zoo.data.folders import read_folder
from ensemble_diag.zoo.data.image_set import ImageSet
from ensemble_diag.zoo.data.layouts import read_part


def open_images(data: str | Path, *, root: Path | None = None, download: bool = True) -> ImageSet:
    """The images of a folder, of an .npz file, or of a manifest given as "NAME", "NAME:PART" or a path.

    A manifest's data are kept in a folder of `root`, and are downloaded if they are not there.
    """
    path = Path(data).expanduser().absolute()
    if _is_manifest(data):
        manifest = load(data, "dataset")
        home = Home(manifest, data_root(root) / manifest.directory, download)
        if path.is_dir() and path.resolve() != home.folder.resolve():
            warn(f"{data!r} is taken as the data set of that name. For the folder here, write './{data}'.")
        return read_part(home)
    if not path.exists():
        raise ValueError(
            f"{str(data)!r} is no folder or file, and no data set has that name. "
            f"{suggestion(data, names('dataset'))}"
        )
    if not path.is_dir() and path.suffix.lower() != ".npz":
        raise ValueError(f"{path} cannot serve as data. Give a folder of images, an .npz file or a manifest.")
    images = read_folder(path) if path.is_dir() else read_npz(path)
    return replace(images, provenance={"data": str(path), **images.provenance})


def _is_manifest(data: str | Path) -> bool:
    text = str(data)
    if text.endswith(".toml") or text.rpartition(":")[0].endswith(".toml"):
        return True
    return isinstance(data, str) and text.partition(":")[0] in names("dataset")
