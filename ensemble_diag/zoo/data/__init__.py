"""Images and their labels, from a folder, an .npz file or a manifest."""

from ensemble_diag.zoo.data.image_set import ImageSet
from ensemble_diag.zoo.data.opening import open_images

__all__ = ["ImageSet", "open_images"]
