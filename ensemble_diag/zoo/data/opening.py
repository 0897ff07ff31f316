"""From what a user calls the data to its images."""

from dataclasses import replace
from pathlib import Path

from ensemble_diag.zoo.data.arrays import read_npz
from ensemble_diag.zoo.data.folders import read_folder
from ensemble_diag.zoo.data.image_set import ImageSet


def open_images(data: str | Path, *, root: Path | None = None, download: bool = True) -> ImageSet:
    """The images of a folder or an .npz file."""
    path = Path(data).expanduser().absolute()
    images = read_folder(path) if path.is_dir() else read_npz(path)
    return replace(images, provenance={"data": str(path), **images.provenance})
