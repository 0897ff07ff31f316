"""The preprocessing that turns an image into a model's input, and the settings that record it.

A known preprocessing has two stages. Resizing and cropping happen on the CPU and give bytes, which models can
share. Each model then normalises those bytes on the device. A user's function does everything on the CPU.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from ensemble_diag._extras import require
from ensemble_diag._messages import check_name
from ensemble_diag.manifests.schema import INTERPOLATIONS

Transform = Callable[[Any], torch.Tensor]

IMAGENET_STATISTICS = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_SETTINGS = ("mean", "std", "resize", "crop", "interpolation")
_LARGEST_STATISTIC = 10  # A larger mean or standard deviation was measured on pixels from 0 to 255.


@dataclass(frozen=True, eq=False)
class Geometry:
    """The steps that resize and crop a PIL image. Calling it gives bytes (height, width, 3)."""

    steps: list[Any]

    def __call__(self, image: Any) -> torch.Tensor:
        for step in self.steps:
            image = step(image)
        return torch.from_numpy(np.array(image))

    def __eq__(self, other: object) -> bool:
        # Attributes are compared because a step's repr can omit one, such as the colour of a border.
        return isinstance(other, Geometry) and self._description() == other._description()

    def changes(self, image: Any) -> bool:
        """Return whether images of this size are changed. A step that keeps the size keeps the pixels."""
        return any(step(image).size != image.size for step in self.steps)

    def _description(self) -> list[tuple[type, dict[str, Any]]]:
        return [(type(step), vars(step)) for step in self.steps]


class Normaliser:
    """Turns a batch of bytes (example, height, width, 1 or 3) into a model's input, on the device."""

    def __init__(self, mean: list[float], std: list[float], device: torch.device) -> None:
        # 255 is a tensor because CUDA multiplies by the reciprocal of a Python number, which rounds
        # differently.
        self.scale, self.mean, self.std = (
            torch.tensor(values, dtype=torch.float32, device=device).reshape(-1, 1, 1)
            for values in ([255], mean, std)
        )

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        planes = pixels.permute(0, 3, 1, 2).expand(-1, 3, -1, -1)
        inputs = planes.to(torch.float32, memory_format=torch.contiguous_format)
        return inputs.div_(self.scale).sub_(self.mean).div_(self.std)


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """A model's preprocessing. Models whose transforms are equal can share their batches."""

    settings: dict[str, Any]  # These are recorded in the store.
    transform: Transform  # The stage on the CPU, which is a `Geometry` or the user's function.

    def normaliser(self, device: torch.device) -> Normaliser | None:
        """Return the stage on the device, or None if the transform gives the model's input itself."""
        if not isinstance(self.transform, Geometry):
            return None
        return Normaliser(self.settings["mean"], self.settings["std"], device)

    def uncropped(self) -> "Preprocessing":
        """Return the variant for already cropped images, which only resizes and normalises."""
        size = self.settings.get("crop") or self.settings.get("input_size", [None])[-1]
        if size is None:
            return self
        kept = {name: self.settings[name] for name in ("mean", "std", "interpolation")}
        return from_settings({**kept, "resize": size, "crop": size})


def from_user(given: Transform | Mapping[str, Any]) -> Preprocessing:
    """Build the preprocessing that the user gave as `preprocessing=`."""
    if isinstance(given, Mapping):
        return from_settings(given)
    if not callable(given):
        raise ValueError(
            "preprocessing= is a function from a PIL image to a tensor, or a dict such as "
            f"{{'mean': [0.5, 0.5, 0.5], 'std': [0.25, 0.25, 0.25]}}, not {given!r}."
        )
    return Preprocessing({"function": re.sub(r" at 0x\w+", "", repr(given))}, given)


def from_settings(given: Mapping[str, Any]) -> Preprocessing:
    """Build a preprocessing that optionally resizes and crops the centre, then scales to [0, 1] and
    normalises.
    """
    for name in given:
        check_name("preprocessing setting", name, _SETTINGS)
    mean, std = _by_channel("mean", given.get("mean", 0)), _by_channel("std", given.get("std", 1))
    if min(std) <= 0:
        raise ValueError(f"The std of a preprocessing must be above 0, but is {std}.")
    if max(mean + std) > _LARGEST_STATISTIC:
        raise ValueError(
            f"The mean {mean} and std {std} of a preprocessing seem to be for pixels from 0 to 255, but they "
            "are applied to pixels from 0 to 1. Divide both by 255."
        )
    settings: dict[str, Any] = {"mean": mean, "std": std}
    steps = []
    if sizes := {name: given[name] for name in ("resize", "crop") if given.get(name) is not None}:
        settings |= {**sizes, "interpolation": given.get("interpolation", "bilinear")}
        steps = _resize_and_crop(sizes, settings["interpolation"])
    return Preprocessing(settings, Geometry(steps))


def from_timm(pretrained_cfg: Mapping[str, Any]) -> Preprocessing:
    """Build timm's evaluation transform for a pretrained config, at the training size."""
    data = require("timm.data", extra="torch", to="run timm's models")
    config = data.resolve_data_config({}, pretrained_cfg=pretrained_cfg)
    settings = {name: list(value) if isinstance(value, tuple) else value for name, value in config.items()}
    to_tensor = require("torchvision.transforms", extra="torch", to="resize images").ToTensor
    steps = data.create_transform(**config, is_training=False).transforms
    return Preprocessing(
        settings, Geometry(list(takewhile(lambda step: not isinstance(step, to_tensor), steps)))
    )


def from_torchvision(weights: Any) -> Preprocessing:
    """Build the preprocessing that belongs to a set of torchvision weights."""
    preset = weights.transforms()
    sizes = {"resize": preset.resize_size[0], "crop": preset.crop_size[0]}
    return from_settings(
        {"mean": preset.mean, "std": preset.std, "interpolation": preset.interpolation.value, **sizes}
    )


def _by_channel(name: str, given: Any) -> list[float]:
    """Check a mean or a standard deviation, and return one value for each RGB channel."""
    values = np.atleast_1d(given)
    if values.shape not in ((1,), (3,)) or values.dtype.kind not in "fiu" or not np.isfinite(values).all():
        raise ValueError(f"The {name} of a preprocessing is one number, or three for RGB, not {given!r}.")
    return np.broadcast_to(values, 3).astype(float).tolist()


def _resize_and_crop(sizes: dict[str, Any], interpolation: str) -> list[Any]:
    """Check the sizes, and return torchvision's steps that resize and crop to them."""
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"The {name} of a preprocessing is a number of pixels, not {size!r}.")
    check_name("interpolation", interpolation, INTERPOLATIONS)
    transforms = require("torchvision.transforms", extra="torch", to="resize images")
    steps = {
        "resize": partial(transforms.Resize, interpolation=transforms.InterpolationMode(interpolation)),
        "crop": transforms.CenterCrop,
    }
    return [steps[name](size) for name, size in sizes.items()]
