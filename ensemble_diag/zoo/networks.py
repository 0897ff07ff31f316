"""The CIFAR ResNets of He et al. (2016), and the loading of their checkpoints."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from ensemble_diag._messages import listing


class CifarResNet(nn.Module):
    """A ResNet with three stages of 16, 32 and 64 channels, and shortcuts without weights (option A)."""

    def __init__(self, depth: int, *, n_classes: int = 10) -> None:
        super().__init__()
        if depth < 8 or depth % 6 != 2:
            raise ValueError(f"The depth of a CIFAR ResNet is 6n + 2, such as 20, 32 or 110, not {depth}.")
        self.depth, blocks = depth, depth // 6
        self.conv1, self.bn1 = _convolution(3, 16), nn.BatchNorm2d(16)
        self.layer1 = _stage(16, 16, blocks)
        self.layer2 = _stage(16, 32, blocks)
        self.layer3 = _stage(32, 64, blocks)
        self.linear = nn.Linear(64, n_classes)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = F.relu(self.bn1(self.conv1(images)))
        features = self.layer3(self.layer2(self.layer1(features)))
        return self.linear(features.mean(dim=(2, 3)))


class _ResidualBlock(nn.Module):
    def __init__(self, narrow: int, wide: int) -> None:
        super().__init__()
        self.padding = (wide - narrow) // 2
        self.conv1, self.bn1 = _convolution(narrow, wide, 2 if self.padding else 1), nn.BatchNorm2d(wide)
        self.conv2, self.bn2 = _convolution(wide, wide), nn.BatchNorm2d(wide)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        change = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(features)))))
        if self.padding:  # The shortcut takes every second row and column, and adds channels of zeros.
            features = F.pad(features[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return F.relu(change + features)


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel_size=3, stride=stride, padding=1, bias=False)


def _stage(narrow: int, wide: int, blocks: int) -> nn.Sequential:
    return nn.Sequential(
        _ResidualBlock(narrow, wide), *(_ResidualBlock(wide, wide) for _ in range(blocks - 1))
    )


def load_checkpoint(path: Path) -> CifarResNet:
    """Load a CIFAR ResNet, inferring its depth and number of classes from the tensors."""
    state = _read_state(path)
    blocks = sum(bool(re.fullmatch(r"layer1\.\d+\.conv1\.weight", key)) for key in state)
    advice = "For another architecture, build the module yourself and pass it to collect in Python."
    if not blocks or "linear.weight" not in state:
        raise ValueError(
            f"{path} is not a checkpoint of a CIFAR ResNet, which has 'layer1.0.conv1.weight' and "
            f"'linear.weight'. It holds {listing(state, most=4) or 'no tensors'}. {advice}"
        )
    network = CifarResNet(6 * blocks + 2, n_classes=len(state["linear.weight"]))
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:200]
        raise ValueError(f"{path} does not fit a CIFAR ResNet-{network.depth}. {detail} {advice}") from error
    return network


def _read_state(path: Path) -> dict[str, Any]:
    """Read a state dict, which may be stored alone or under the key "state_dict"."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError, ValueError) as error:
        raise ValueError(
            f"{path} cannot be read as a checkpoint: it is damaged, or holds more than tensors and plain "
            "values. Save the weights with torch.save(model.state_dict(), path)."
        ) from error
    state = saved.get("state_dict", saved) if isinstance(saved, dict) else {}
    return {str(key).removeprefix("module."): value for key, value in state.items()}  # DataParallel adds it.
