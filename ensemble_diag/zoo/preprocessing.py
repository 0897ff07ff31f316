"""The preprocessing that turns an image into a model's input, and the settings that record it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from ensemble_diag._extras import require
from ensemble_diag._messages import check_name
from ensemble_diag.manifests.schema import INTERPOLATIONS

Transform = Callable[[Any], torch.Tensor]

IMAGENET_STATISTICS = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_SETTINGS = ("mean", "std", "resize", "crop", "interpolation")


@dataclass(frozen=True)
class Preprocessing:
    """A transform and its settings. Two instances that compare equal give the same tensors."""

    settings: dict[str, Any]  # These are recorded in the store.
    transform: Transform = field(compare=False)
    identity: int | None = None  # The id of a user's callable, since two callables may have the same repr.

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
    return Preprocessing({"function": re.sub(r" at 0x\w+", "", repr(given))}, given, id(given))


def from_settings(given: Mapping[str, Any]) -> Preprocessing:
    """Build a preprocessing that optionally resizes and crops the centre, then scales to [0, 1] and
    normalises.
    """
    for name in given:
        check_name("preprocessing setting", name, _SETTINGS)
    mean, std = _by_channel("mean", given.get("mean", 0)), _by_channel("std", given.get("std", 1))
    if min(std) <= 0:
        raise ValueError(f"The std of a preprocessing must be above 0, but is {std}.")
    settings: dict[str, Any] = {"mean": mean, "std": std}
    steps = []
    if sizes := {name: given[name] for name in ("resize", "crop") if given.get(name) is not None}:
        settings |= {**sizes, "interpolation": given.get("interpolation", "bilinear")}
        steps = _geometry(sizes, settings["interpolation"])
    statistics = (np.array(values, np.float32).reshape(3, 1, 1) for values in (mean, std))
    return Preprocessing(settings, partial(_apply, steps, *statistics))


def from_timm(pretrained_cfg: Mapping[str, Any]) -> Preprocessing:
    """Build timm's evaluation transform for a pretrained config, at the training size."""
    data = require("timm.data", extra="torch", to="run timm's models")
    config = data.resolve_data_config({}, pretrained_cfg=pretrained_cfg)
    settings = {name: list(value) if isinstance(value, tuple) else value for name, value in config.items()}
    return Preprocessing(settings, data.create_transform(**config, is_training=False))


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


def _geometry(sizes: dict[str, Any], interpolation: str) -> list[Any]:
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


def _apply(steps: list[Any], mean: np.ndarray, std: np.ndarray, image: Any) -> torch.Tensor:
    for step in steps:
        image = step(image)
    pixels = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
    return torch.from_numpy((pixels / 255 - mean) / std)
