"""A data set as a network is run on it: pictures in a fixed order, and what is known about them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from ensemble_diag._extras import require

Image = require("PIL.Image", extra="torch", to="read images")

FORMATS = {
    ".avif": "AVIF", ".bmp": "BMP", ".gif": "GIF", ".jpeg": "JPEG", ".jpg": "JPEG", ".pgm": "PPM",
    ".png": "PNG", ".ppm": "PPM", ".tif": "TIFF", ".tiff": "TIFF", ".webp": "WEBP",
}  # fmt: skip
_DECODERS = tuple(dict.fromkeys(["JPEG", "PNG", *FORMATS.values()]))


class Pictures(Protocol):
    def __getitem__(self, row: int) -> Any:
        """One picture, as a PIL image in RGB."""


@dataclass(frozen=True, eq=False)
class Files:
    """Pictures in files. Their paths are one array, which forked workers share without copying it."""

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
            f"The image {file} has over 8 bits a pixel, which RGB would clip. Scale it to 8 bits."
        )


@dataclass(eq=False)
class Pixels:
    """Pictures in a uint8 array. A pickle leaves the array behind, and its reader calls `read` for it."""

    read: Callable[[], np.ndarray]
    array: np.ndarray | None = None

    def load(self) -> np.ndarray:
        if self.array is None:
            self.array = self.read()
        return self.array

    def __getitem__(self, row: int) -> Any:
        return Image.fromarray(np.ascontiguousarray(self.load()[row])).convert("RGB")

    def __reduce__(self) -> tuple[Any, ...]:
        return Pixels, (self.read,)


@dataclass(frozen=True, eq=False, repr=False)
class ImageSet:
    """Example `i` is picture `rows[i]`. `n_classes` is None where only a model's head can tell."""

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
        """One example as a PIL image in RGB."""
        return self.pictures[int(self.rows[index])]

    def take(self, indices: np.ndarray) -> Self:
        """These examples, with their labels and ids."""
        labels, ids = (None if values is None else values[indices] for values in (self.labels, self.ids))
        return replace(self, rows=self.rows[indices], labels=labels, ids=ids)
